//! What a session borrows for one call: its connection, the transport, and the shard's shared state.
//!
//! Every request from a session to the core starts here, so each takes credit, and none skips the
//! checks on a publish or the audit. It is up to the session to ask [`Context::has_credit`] first.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant, SystemTime};

use foldhash::HashSet;
use millrace_core::{
    Account, ApiError, Caller, ConnectionId, ErrorCode, EventRefs, FeedId, FeedRequest, FeedUpdate,
    Filter, Millis, Now, Parser, Request, RequestId, Resource, ShardId, Stats,
};

use super::{AnySession, Attachment, Core};
use crate::api::{Format, RouteTable};
use crate::auth::{Authenticator, CheckDone, Credential, LoginAttempt, LoginError};
use crate::config::{Config, Port};
use crate::connection::{Connection, Ending, Weight};
use crate::connection_list::ConnectionList;
use crate::forward::{GatewayMessage, HttpRequest, ReplyAddress, Signal};
use crate::memory::STEP_BYTES;
use crate::message::{FrontendMessage, Notifier, Outgoing};
use crate::observer::{Observer, Protocol, RequestRecord, Traffic};
use crate::pacing::Pacing;
use crate::requests::{PendingRequest, RequestTable};
use crate::transport::Transport;

/// A connection with this much output waiting is not read, since more requests would add to it.
const UNSENT_BYTES_MAX: usize = 1 << 20;

/// The work of parsing and starting a small request. Each of its bytes adds a unit.
const REQUEST_WORK: usize = 400;
/// What a request such as a subscribe will cost its store. It is charged in advance, so that the store
/// gets few of them in one turn.
const COSTLY_REQUEST_WORK: usize = 8000;
/// What each byte of a refused request may have cost, since it may be a filter that does not compile.
const REFUSED_BYTE_WORK: usize = 25;

/// The work of a login, which may verify the signature of a token.
const LOGIN_WORK: usize = 20_000;

/// The state that all sessions of a shard share.
pub(crate) struct ShardState {
    pub(crate) id: ShardId,
    pub(crate) now: Now,
    turn_began: Instant,
    /// The value of the `Date` header, and the Unix second that it is for.
    date: (String, u64),
    pub(crate) is_draining: bool,
    /// True while the core has more messages than it handles in a turn.
    pub(crate) is_overloaded: bool,
    pub(crate) pacing: Pacing,
    pub(crate) authenticator: Authenticator,
    pub(crate) observer: Observer,
    pub(crate) parser: Parser,
    /// An empty buffer for the body of the next HTTP answer.
    pub(super) body_buffer: Vec<u8>,
    pub(crate) requests: RequestTable,
    /// The connections to resume at the end of the turn.
    pub(crate) scheduled: VecDeque<ConnectionId>,
    /// The native connections that take no events until their clients give them more credit.
    pub(crate) out_of_credit: HashSet<ConnectionId>,
    /// When each connection that has wills is next pinged.
    pub(crate) heartbeats: BTreeSet<(Millis, u64)>,
    pub(crate) outgoing: Vec<Outgoing>,
    notifier: Notifier,
}

impl ShardState {
    pub(crate) fn new(
        id: ShardId,
        authenticator: Authenticator,
        observer: Observer,
        notifier: Notifier,
        stats: Arc<Stats>,
    ) -> Self {
        Self {
            id,
            now: Now::default(),
            turn_began: Instant::now(),
            date: (String::new(), u64::MAX),
            is_draining: false,
            is_overloaded: false,
            pacing: Pacing::new(stats),
            authenticator,
            observer,
            parser: Parser::default(),
            body_buffer: Vec::new(),
            requests: RequestTable::default(),
            scheduled: VecDeque::new(),
            out_of_credit: HashSet::default(),
            heartbeats: BTreeSet::new(),
            outgoing: Vec::new(),
            notifier,
        }
    }

    pub(crate) fn begin_turn(&mut self, now: Now, instant: Instant) {
        (self.now, self.turn_began) = (now, instant);
        self.authenticator.refresh();
        self.pacing.begin_turn();
        let second = now.unix_ms / 1000;
        if second != self.date.1 {
            let time = SystemTime::UNIX_EPOCH + Duration::from_secs(second);
            self.date = (httpdate::fmt_http_date(time), second);
        }
    }

    pub(super) fn date(&self) -> &str {
        &self.date.0
    }

    pub(crate) fn traffic(&self) -> &Traffic {
        &self.observer.metrics().traffic
    }

    /// Has a connection resumed at the end of the turn, when the core is not running.
    pub(super) fn schedule(&mut self, conn: &mut Connection) {
        if !std::mem::replace(&mut conn.is_scheduled, true) {
            self.scheduled.push_back(conn.id);
        }
    }

    /// Schedules a connection if it is blocked, because it may now be able to go on.
    pub(super) fn unblock(&mut self, conn: &mut Connection) {
        if std::mem::take(&mut conn.is_blocked) {
            self.schedule(conn);
        }
    }

    /// Sets the time of a connection's next heartbeat anew, if it has wills.
    pub(crate) fn schedule_heartbeat(&mut self, conn: &mut Connection) {
        let Some(wills) = &mut conn.wills else { return };
        let next = wills.next_beat(self.now.steady);
        if let Some(earlier) = std::mem::replace(&mut wills.beat_at, next) {
            self.heartbeats.remove(&(earlier, conn.id.0));
        }
        self.heartbeats.extend(next.map(|at| (at, conn.id.0)));
    }

    pub(super) fn signal_gateway(&mut self, conn: ConnectionId, signal: Signal) {
        self.outgoing.push(Outgoing::Gateway(GatewayMessage::Signal(self.id, conn, signal)));
    }

    /// Sends a page of the connection list to the next of so many `shards`.
    pub(crate) fn pass_on(&mut self, mut list: ConnectionList, shards: usize) {
        let to = list.advance(shards);
        self.outgoing.push(Outgoing::Shard(to, FrontendMessage::ConnectionList(list)));
    }
}

pub(crate) struct Context<'a, T> {
    pub(super) config: &'a Config,
    pub(super) routes: &'a RouteTable,
    pub(super) shard: &'a mut ShardState,
    pub(super) conn: &'a mut Connection,
    pub(super) transport: &'a mut T,
    /// The session that takes over the connection when the present call returns.
    pub(super) next_session: Option<AnySession>,
}

impl<T: Transport> Context<'_, T> {
    pub(super) fn caller(&self) -> &Caller {
        &self.conn.login.principal().caller
    }

    pub(super) fn write(&mut self, fill: impl FnOnce(&mut Vec<u8>)) {
        self.transport.write(self.conn.id, fill);
    }

    /// Writes something that the client waits for, and that must not stay in a batch of events.
    pub(super) fn write_now(&mut self, fill: impl FnOnce(&mut Vec<u8>)) {
        self.write(fill);
        self.transport.end_batch(self.conn.id);
    }

    /// Begins the connection's next wait, against which its timeouts are measured.
    pub(super) fn restart_wait(&mut self) {
        self.conn.waiting_since = self.shard.now.steady;
    }

    /// Hands the connection over to another session.
    pub(super) fn upgrade(&mut self, session: AnySession, protocol: Protocol) {
        self.shard.observer.metrics().on_upgrade(self.conn.protocol, protocol);
        (self.next_session, self.conn.protocol) = (Some(session), protocol);
        self.restart_wait();
        self.shard.unblock(self.conn);
    }

    /// Ends the session. The client gets what has been written, and nothing after it.
    pub(super) fn finish(&mut self) {
        self.transport.shut_down_output(self.conn.id);
        self.conn.ending = Some(Ending::Finish);
        // Whatever blocked the connection, it must now be read until the client closes it.
        self.shard.schedule(self.conn);
    }

    /// Ends the session, and closes the connection without waiting for the client.
    pub(super) fn close(&mut self) {
        self.conn.ending = Some(Ending::Close);
        self.shard.schedule(self.conn);
    }

    /// Whether the session has called [`Self::upgrade`], [`Self::finish`] or [`Self::close`].
    pub(super) fn has_session_ended(&self) -> bool {
        self.next_session.is_some() || self.conn.ending.is_some()
    }

    /// Counts and audits an error that the session reports without having started a request.
    pub(super) fn observe_error(&self, error: &ApiError, is_publish: bool) {
        self.shard.observer.on_error(self.conn.login.principal().into(), error, is_publish);
    }

    /// Whether the connection has some of its part of the turn left. If not, it is resumed in the next.
    pub(super) fn may_continue(&mut self) -> bool {
        self.shard.pacing.may_continue(self.conn.id, &mut self.conn.usage)
    }

    /// Charges for a request or a frame of so many bytes that has been parsed.
    pub(super) fn charge_request(&self, bytes: usize) {
        self.shard.pacing.charge(REQUEST_WORK + bytes);
    }

    /// Charges for a request of so many bytes that was refused before it started.
    pub(super) fn charge_refusal(&self, bytes: usize) {
        // No filter is longer.
        self.shard.pacing.charge(REFUSED_BYTE_WORK * bytes.min(64 << 10));
    }

    /// Whether the connection may start another request. If not, it is resumed when it may.
    ///
    /// While the shard is overloaded, or the user is short of memory, a connection gets one request at
    /// a time.
    pub(super) fn has_credit(&mut self) -> bool {
        let Connection { id, ref credit, ref memory, .. } = *self.conn;
        let lacks_memory = || credit.memory_bytes() >= STEP_BYTES && !memory.has_room();
        if credit.is_in_use()
            && (credit.is_exhausted() || self.shard.is_overloaded || lacks_memory())
        {
            return false;
        }
        (self.transport.unsent_bytes(id) < UNSENT_BYTES_MAX || self.transport.has_room(id))
            && self.may_continue()
    }

    /// Refuses something that would take `bytes` more than the user has room for. An operator is never
    /// refused.
    pub(super) fn check_memory(&mut self, bytes: usize) -> Result<(), ApiError> {
        let Connection { port, memory, login, .. } = &mut *self.conn;
        let account = memory.account(&login.principal().caller, &self.config.broker.accounts);
        if *port == Port::Admin { Ok(()) } else { account.check(Resource::Memory, bytes as u64) }
    }

    /// Registers a request, whose answer comes back with `tag`.
    fn add_request(
        &mut self,
        tag: u64,
        weight: Weight,
        is_publish: bool,
        record: Option<Box<RequestRecord>>,
    ) -> RequestId {
        self.conn.credit.take(weight);
        self.shard.pacing.charge(if weight.is_costly { COSTLY_REQUEST_WORK } else { 0 });
        let (conn, began, weight) = (self.conn.id, self.shard.turn_began, Some(weight));
        let request = PendingRequest { conn, tag, is_publish, began, record, weight, charge: None };
        self.shard.requests.add(request)
    }

    /// Registers a request that has no body and no audit line, such as a poll.
    pub(super) fn add_read(&mut self, tag: u64) -> RequestId {
        self.add_request(tag, Weight::default(), false, None)
    }

    /// Refuses events from an address that may not publish, or without the signature that they need.
    pub(super) fn check_events(&self, events: EventRefs<'_>) -> Result<(), ApiError> {
        match self.conn.port {
            Port::Admin => Ok(()),
            _ => self.shard.authenticator.check_publish(self.conn.login.principal().peer, events),
        }
    }

    /// Starts a request in the core. `bytes` is its size on the wire.
    pub(super) fn submit(&mut self, tag: u64, bytes: usize, request: Request, core: &mut Core) {
        let checked = request.events().map_or(Ok(()), |(_, events)| self.check_events(events));
        self.submit_checked(tag, bytes, request, checked, core);
    }

    /// Like [`Self::submit`], given the result of [`Self::check_events`] for all the request's events.
    pub(super) fn submit_checked(
        &mut self,
        tag: u64,
        bytes: usize,
        request: Request,
        mut checked: Result<(), ApiError>,
        core: &mut Core,
    ) {
        let record = self.shard.observer.on_request(self.conn.login.principal().into(), &request);
        let is_publish = matches!(request, Request::Publish { .. } | Request::PublishLite(_));
        let is_costly = (request.events().is_none() || matches!(request, Request::Will(..)))
            && !matches!(
                request,
                Request::Ack(_) | Request::UpdateDelivery { .. } | Request::Reply { .. }
            );
        let filter_bytes = match &request {
            Request::Subscribe(subscription) => {
                subscription.filter.as_ref().map_or(0, Filter::memory_bytes)
            }
            _ => 0,
        };
        let weight = Weight { bytes: bytes + filter_bytes / 2, is_costly };
        let request_id = self.add_request(tag, weight, is_publish, record);
        match &request {
            Request::Subscribe(subscription) => self.charge_filter(subscription.filter.as_ref()),
            Request::RequestReply { event, .. } if checked.is_ok() => {
                let bytes = Request::waiting_bytes(event);
                checked = self.check_memory(bytes);
                let Connection { memory, login, .. } = &mut *self.conn;
                let account =
                    memory.account(&login.principal().caller, &self.config.broker.accounts);
                self.shard
                    .requests
                    .attach(request_id, account.charge(Resource::Memory, bytes as u64));
            }
            _ => {}
        }
        match checked {
            Ok(()) => core.request(request_id, self.caller(), request),
            Err(error) => self.shard.requests.refuse(request_id, error),
        }
    }

    fn charge_filter(&self, filter: Option<&Filter>) {
        self.shard.pacing.charge(filter.map_or(0, Filter::compile_work));
    }

    /// Counts a feed's memory against the connection's user, unless there is no room for it. Returns the
    /// bytes to [release](Self::release_memory) when it ends.
    pub(super) fn admit_feed(
        &mut self,
        request: &FeedRequest,
        core: &Core,
    ) -> Result<usize, ApiError> {
        if request.options.marks_batches && self.config.broker.config.mirroring.is_some() {
            let message = "batches is not possible with a backend as the store, which keeps no batch together";
            return Err(ApiError::new(ErrorCode::Unsupported, message));
        }
        self.charge_filter(request.selection.filter.as_ref());
        let bytes = core.feed_bytes(request);
        self.admit_memory(bytes).map(|()| bytes)
    }

    /// Counts `bytes` against the connection's user, unless there is no room for them.
    pub(super) fn admit_memory(&mut self, bytes: usize) -> Result<(), ApiError> {
        self.check_memory(bytes)?;
        self.conn.memory.held_bytes += bytes;
        self.conn.update_memory(&self.config.broker.accounts);
        Ok(())
    }

    pub(super) fn release_memory(&mut self, bytes: usize) {
        self.conn.memory.held_bytes -= bytes;
        self.conn.update_memory(&self.config.broker.accounts);
    }

    /// Counts `bytes` against the connection's user, in place of what `counted` says was counted before.
    pub(super) fn hold_memory(&mut self, counted: &mut usize, bytes: usize) {
        if bytes != *counted {
            self.conn.memory.held_bytes += bytes;
            self.release_memory(std::mem::replace(counted, bytes));
        }
    }

    /// Opens a feed that has been [admitted](Self::admit_feed). Its events will be written in `format`.
    pub(super) fn open_feed(
        &mut self,
        tag: u64,
        bytes: usize,
        format: Format,
        mut request: FeedRequest,
        core: &mut Core,
    ) -> FeedId {
        request.account = request.options.rewrites().then(|| self.account());
        if request.conflates() {
            self.transport.limit_send_queue(self.conn.id);
        }
        let record = self.shard.observer.on_feed(&request);
        let request_id = self.add_request(tag, Weight { bytes, is_costly: true }, false, record);
        core.open_feed(request_id, self.conn.id, format, self.caller(), request)
    }

    /// Starts to change an open feed.
    pub(super) fn update_feed(
        &mut self,
        tag: u64,
        feed: FeedId,
        update: FeedUpdate,
        core: &mut Core,
    ) {
        if update.interval_ms > Some(0) {
            self.transport.limit_send_queue(self.conn.id);
        }
        let request_id = self.add_request(tag, Weight { bytes: 0, is_costly: true }, false, None);
        core.update_feed(request_id, feed, update);
    }

    /// The account of the connection's user.
    pub(super) fn account(&mut self) -> Account {
        let Connection { memory, login, .. } = &mut *self.conn;
        memory.account(&login.principal().caller, &self.config.broker.accounts).clone()
    }

    /// Sends a request to the gateway.
    pub(super) fn forward(&mut self, tag: u64, request: HttpRequest, is_publish: bool) {
        let request_id = self.add_request(
            tag,
            Weight { bytes: request.body.len(), is_costly: false },
            is_publish,
            None,
        );
        let from = ReplyAddress { shard: self.shard.id, conn: self.conn.id, request_id };
        let request = Box::new((self.conn.login.principal().clone(), request));
        self.shard.outgoing.push(Outgoing::Gateway(GatewayMessage::Request(from, request)));
    }

    /// Logs the connection in, unless it is logged in with this credential already. While the result
    /// is pending the session must block, and call this again when it is resumed.
    pub(super) fn authenticate(
        &mut self,
        credential: Credential<&[u8]>,
    ) -> Poll<Result<(), ApiError>> {
        let (id, shard) = (self.conn.id, &*self.shard);
        let attempt = login_attempt(credential, self.conn, shard, self.transport);
        let resume_when_checked = || -> CheckDone {
            let notify = Arc::clone(&shard.notifier);
            Box::new(move |result| notify(FrontendMessage::LoginChecked(id, result)))
        };
        let result =
            self.conn.login.authenticate(&shard.authenticator, &attempt, resume_when_checked);
        if !matches!(result, Poll::Ready(Ok(false))) {
            shard.pacing.charge(LOGIN_WORK);
        }
        if let Poll::Ready(Ok(true)) = result {
            shard.observer.on_login(self.conn.login.principal().into());
        }
        result.map_ok(drop)
    }

    /// Logs the connection's user in again. Returns whether its rights have changed, in which case
    /// the session must call [`Self::apply_rights`].
    pub(super) fn renew_login(
        &mut self,
        credential: Credential<&[u8]>,
    ) -> Result<bool, LoginError> {
        self.shard.pacing.charge(LOGIN_WORK);
        let attempt = login_attempt(credential, self.conn, self.shard, self.transport);
        self.conn.login.renew(&self.shard.authenticator, &attempt)
    }

    /// Gives what a session has open the connection's present rights.
    pub(super) fn apply_rights(&mut self, attachments: Vec<Attachment>, core: &mut Core) {
        let caller = &self.conn.login.principal().caller;
        self.shard.pacing.charge(attachments.len() * REQUEST_WORK);
        for attachment in attachments {
            attachment.set_rights(self.conn.id, caller, core, self.shard);
        }
    }
}

fn login_attempt<'a>(
    credential: Credential<&'a [u8]>,
    conn: &Connection,
    shard: &ShardState,
    transport: &'a mut impl Transport,
) -> LoginAttempt<'a> {
    LoginAttempt {
        credential,
        uid: transport.peer_uid(conn.id),
        certificate: transport.peer_certificate(conn.id),
        port: conn.port,
        peer: conn.login.principal().peer,
        unix_ms: shard.now.unix_ms,
    }
}
