//! What a session borrows for one call: its connection, the transport, and the shard's shared state.
//!
//! Every request from a session to the core starts here, so each takes credit, and none skips the
//! checks on a publish or the audit. It is up to the session to ask [`Context::has_credit`] first.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant, SystemTime};

use millrace_core::{
    ApiError, Caller, ConnectionId, FeedId, FeedRequest, Now, Parser, Request, RequestId, ShardId,
};

use super::{AnySession, Attachment, Core};
use crate::api::{Format, RouteTable};
use crate::auth::{Authenticator, CheckDone, Credential, LoginAttempt, LoginError};
use crate::config::{Config, Port};
use crate::connection::{Connection, Ending};
use crate::connection_list::ConnectionList;
use crate::forward::{GatewayMessage, HttpRequest, ReplyAddress, Signal};
use crate::message::{FrontendMessage, Notifier, Outgoing};
use crate::observer::{Observer, Protocol, RequestRecord, Traffic};
use crate::requests::{PendingRequest, RequestTable};
use crate::transport::Transport;

/// A connection with this much output waiting is not read, since more requests would add to it.
const UNSENT_BYTES_MAX: usize = 1 << 20;

/// The state that all sessions of a shard share.
pub(crate) struct ShardState {
    pub(crate) id: ShardId,
    pub(crate) now: Now,
    turn_began: Instant,
    /// The value of the `Date` header, and the Unix second that it is for.
    date: (String, u64),
    pub(crate) is_draining: bool,
    pub(crate) authenticator: Authenticator,
    pub(crate) observer: Observer,
    pub(crate) parser: Parser,
    /// An empty buffer for the body of the next HTTP answer.
    pub(super) body_buffer: Vec<u8>,
    pub(crate) requests: RequestTable,
    /// The connections to resume at the end of the turn.
    pub(crate) scheduled: VecDeque<ConnectionId>,
    pub(crate) outgoing: Vec<Outgoing>,
    notifier: Notifier,
}

impl ShardState {
    pub(crate) fn new(
        id: ShardId,
        authenticator: Authenticator,
        observer: Observer,
        notifier: Notifier,
    ) -> Self {
        Self {
            id,
            now: Now::default(),
            turn_began: Instant::now(),
            date: (String::new(), u64::MAX),
            is_draining: false,
            authenticator,
            observer,
            parser: Parser::default(),
            body_buffer: Vec::new(),
            requests: RequestTable::default(),
            scheduled: VecDeque::new(),
            outgoing: Vec::new(),
            notifier,
        }
    }

    pub(crate) fn begin_turn(&mut self, now: Now, instant: Instant) {
        (self.now, self.turn_began) = (now, instant);
        self.authenticator.refresh();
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

    /// Whether the connection may start another request. If not, it is resumed when it may.
    pub(super) fn has_credit(&mut self) -> bool {
        let (id, credit) = (self.conn.id, &self.conn.credit);
        if credit.is_in_use() && (credit.is_exhausted() || self.shard.requests.is_full()) {
            return false;
        }
        self.transport.unsent_bytes(id) < UNSENT_BYTES_MAX || self.transport.has_room(id)
    }

    /// Registers a request that holds `bytes` of credit. Its answer comes back with `tag`.
    fn add_request(
        &mut self,
        tag: u64,
        bytes: usize,
        is_publish: bool,
        record: Option<Box<RequestRecord>>,
    ) -> RequestId {
        self.conn.credit.take(bytes);
        let (conn, began, credit_bytes) = (self.conn.id, self.shard.turn_began, Some(bytes));
        self.shard.requests.add(PendingRequest {
            conn,
            tag,
            is_publish,
            began,
            record,
            credit_bytes,
        })
    }

    /// Registers a request that has no body and no audit line, such as a poll.
    pub(super) fn add_read(&mut self, tag: u64) -> RequestId {
        self.add_request(tag, 0, false, None)
    }

    /// Starts a request in the core. `bytes` is its size on the wire.
    pub(super) fn submit(&mut self, tag: u64, bytes: usize, request: Request, core: &mut Core) {
        let principal = self.conn.login.principal();
        let checked = match request.events() {
            Some((_, events)) if self.conn.port != Port::Admin => {
                self.shard.authenticator.check_publish(principal.peer, events)
            }
            _ => Ok(()),
        };
        let record = self.shard.observer.on_request(principal.into(), &request);
        let is_publish = matches!(request, Request::Publish { .. } | Request::PublishLite(_));
        let request_id = self.add_request(tag, bytes, is_publish, record);
        match checked {
            Ok(()) => core.request(request_id, self.caller(), request),
            Err(error) => self.shard.requests.refuse(request_id, error),
        }
    }

    /// Opens a feed in the core, whose events will be written in `format`.
    pub(super) fn open_feed(
        &mut self,
        tag: u64,
        bytes: usize,
        format: Format,
        request: FeedRequest,
        core: &mut Core,
    ) -> FeedId {
        if request.conflates() {
            self.transport.limit_send_queue(self.conn.id);
        }
        let request_id = self.add_request(tag, bytes, false, self.shard.observer.on_feed(&request));
        core.open_feed(request_id, self.conn.id, format, self.caller(), request)
    }

    /// Sends a request to the gateway.
    pub(super) fn forward(&mut self, tag: u64, request: HttpRequest, is_publish: bool) {
        let request_id = self.add_request(tag, request.body.len(), is_publish, None);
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
        let attempt = login_attempt(credential, self.conn, self.shard, self.transport);
        self.conn.login.renew(&self.shard.authenticator, &attempt)
    }

    /// Gives what a session has open the connection's present rights.
    pub(super) fn apply_rights(&mut self, attachments: Vec<Attachment>, core: &mut Core) {
        let caller = &self.conn.login.principal().caller;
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
        certificate: transport.peer_certificate(conn.id),
        port: conn.port,
        peer: conn.login.principal().peer,
        unix_ms: shard.now.unix_ms,
    }
}
