//! One shard's front end: it passes what happens to a connection on to that connection's session.

use std::collections::VecDeque;
use std::mem;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use millrace_core::{
    Caller, Charge, ConnectionId, FeedId, LOOKUP_WORK, Millis, Name, Now, SEND_WORK, Shard, ShardId,
};
use serde_json::{Value, json};

use crate::api::{Format, RouteTable};
use crate::auth::{Authenticator, ClientLogin};
use crate::config::{Config, Port};
use crate::connection::{Connection, Ending};
use crate::connection_list::ConnectionList;
use crate::fan_out::FanOut;
use crate::forward::ResponsePart;
use crate::memory::STEP_BYTES;
use crate::message::{FrontendMessage, Notifier, Outgoing};
use crate::observer::{Observer, Protocol, Tracer};
use crate::session::{
    AnySession, Attachment, Context, Core, Entry, Flow, Push, Session, SessionTable, ShardState,
    review_login,
};
use crate::sink::Sink;
use crate::transport::Transport;
use crate::wills;

/// A blocked connection is still read up to this much, so that its closing is noticed.
const LEFTOVER_BYTES_MAX: usize = 128 << 10;

/// One that has only yielded is read when it has less than this left.
const YIELDED_LEFTOVER_BYTES_MAX: usize = 4 << 10;

/// A reader whose socket is full holds less than this, unless its events are large.
const ORDINARY_BACKLOG_BYTES_MAX: usize = 128 << 10;

/// The work of the system calls that read from a connection, and that open or close one.
const READ_WORK: usize = 2000;
const OPEN_WORK: usize = 10_000;

/// The feeds of a connection that has more than this are closed over several turns.
const FEEDS_CLOSED_AT_ONCE_MAX: usize = 4;

/// How long a client gets to read its last answer and close.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(10);

/// No timeout needs to be exact, so no connection has a timer. Instead a slice of the connections is
/// checked at this interval, which covers all of them in at most [`CHECK_ROUND_MS_MAX`].
const CHECK_INTERVAL_MS: u64 = 100;
const CHECK_ROUND_MS_MAX: u64 = 1000;

/// One shard's connections, and the core that they talk to.
///
/// In each turn, the owner calls [`Self::begin_turn`], reports what has happened with the `on_*`
/// methods, and calls [`Self::resume_yielded`], [`Self::check_timeouts`], [`Self::run_core`] and
/// [`Self::end_turn`]. It then passes on [`Self::outgoing`] and the core's messages, and flushes the
/// transport.
///
/// `S` is the transport's [`Shared`](Transport::Shared).
pub struct Frontend<S> {
    core: Core,
    sessions: SessionTable,
    fan_out: FanOut<S>,
    /// The feeds of sessions that have ended, with the charge for their memory. What they are still
    /// sent is discarded.
    closing_feeds: VecDeque<(Vec<FeedId>, Option<Charge>)>,
    check_due: Millis,
    /// How many slots are due to be checked.
    checks_left: usize,
    last_checked_slot: usize,
}

impl<S: Clone> Frontend<S> {
    /// Creates the front end of the shard `id`. `notifier` must lead to its [`Self::on_message`].
    pub fn new(
        id: ShardId,
        core: Shard<Format>,
        config: Arc<Config>,
        routes: Arc<RouteTable>,
        authenticator: Authenticator,
        observer: Observer,
        notifier: Notifier,
    ) -> Self {
        let shard =
            ShardState::new(id, authenticator, observer, notifier, Arc::clone(core.stats()));
        Self {
            core,
            sessions: SessionTable::new(config, routes, shard),
            fan_out: FanOut::default(),
            closing_feeds: VecDeque::new(),
            check_due: Millis(0),
            checks_left: 0,
            last_checked_slot: 0,
        }
    }

    /// The core, for its messages and disk jobs.
    pub fn core(&mut self) -> &mut Shard<Format> {
        &mut self.core
    }

    /// Takes the messages for other threads.
    pub fn outgoing(&mut self) -> impl Iterator<Item = Outgoing> {
        self.sessions.shard.outgoing.drain(..)
    }

    /// Whether any request waits for its answer.
    pub fn has_requests(&self) -> bool {
        !self.sessions.shard.requests.is_empty()
    }

    /// Whether any connection is open.
    pub fn has_connections(&self) -> bool {
        self.sessions.shard.traffic().connections.get() > 0
    }

    /// Sets the time for all calls until the next, and picks up reloaded access rules.
    pub fn begin_turn(&mut self, now: Now, instant: Instant) {
        self.core.set_time(now);
        self.sessions.shard.begin_turn(now, instant);
    }

    /// Adds a connection, which speaks HTTP until it upgrades.
    pub fn on_open(&mut self, id: ConnectionId, port: Port, peer: SocketAddr) {
        let shard = &self.sessions.shard;
        let login = ClientLogin::new(peer, shard.authenticator.proxies());
        shard.observer.metrics().on_open(Protocol::Http);
        let conn = Connection::new(id, port, login, shard.now.steady);
        self.sessions.insert(conn, AnySession::first());
        self.sessions.shard.pacing.charge_input(OPEN_WORK);
    }

    /// Whether the turn has time for more input. What the owner leaves must come first in the next.
    pub fn takes_input(&self) -> bool {
        self.sessions.shard.pacing.takes_new_input()
    }

    /// Lets the connections go on that had used up their part of the last turn.
    pub fn resume_yielded(&mut self, transport: &mut impl Transport) {
        for _ in 0..self.sessions.shard.pacing.yielded() {
            let Some(id) = self.sessions.shard.pacing.next_yielded() else { return };
            if let Some(entry) = self.sessions.get(id) {
                entry.conn.usage.on_resumed();
                self.resume(id, transport);
            }
        }
    }

    /// After [`Self::run_core`], takes more input if the turn has many sends to make, so that its events
    /// share them. Returns whether the core must run again.
    pub fn extend_turn(&mut self, transport: &mut impl Transport) -> bool {
        let pacing = &mut self.sessions.shard.pacing;
        let has_input = pacing.extend(transport.pending_sends()) && pacing.yielded() > 0;
        if has_input {
            self.resume_yielded(transport);
        }
        has_input
    }

    /// Handles leftover and new input as far as the connection's credit goes, and keeps the rest.
    pub fn on_bytes(&mut self, id: ConnectionId, new: &mut [u8], transport: &mut impl Transport) {
        let Some((entry, shard, _)) = self.sessions.get_with_shared(id) else { return };
        let began = shard.pacing.begin(&mut entry.conn.usage);
        shard.pacing.charge(if new.is_empty() { LOOKUP_WORK } else { READ_WORK + new.len() / 8 });
        entry.conn.wills.iter_mut().filter(|_| !new.is_empty()).for_each(|wills| wills.on_input());
        let mut leftover = mem::take(&mut entry.conn.leftover);
        let flow = if leftover.is_empty() {
            let (used, flow) = self.parse(id, new, transport);
            leftover.extend_from_slice(&new[used..]);
            flow
        } else {
            leftover.extend_from_slice(new);
            let (used, flow) = self.parse(id, &mut leftover, transport);
            leftover.drain(..used);
            flow
        };

        let Some((entry, shard, accounts)) = self.sessions.get_with_shared(id) else { return };
        let conn = &mut entry.conn;
        shard.pacing.end(&mut conn.usage, began);
        let has_yielded = conn.usage.has_yielded();
        let leftover_max =
            if has_yielded { YIELDED_LEFTOVER_BYTES_MAX } else { LEFTOVER_BYTES_MAX };
        if !conn.has_input_ended && (flow == Flow::NeedsInput || leftover.len() < leftover_max) {
            transport.want_input(id);
        }
        let incomplete = entry.session.as_ref().map_or(0, Session::buffered_bytes);
        let before = mem::replace(&mut conn.buffered_bytes, leftover.len() + incomplete);
        conn.update_memory(accounts);
        let is_ending = conn.has_input_ended || shard.is_draining;
        conn.is_blocked = (flow == Flow::Blocked && !has_yielded) || is_ending;
        if !leftover.is_empty() {
            conn.leftover = leftover;
        }

        // Waiting would not help, since a request frees its memory only once it is complete.
        if incomplete > STEP_BYTES
            && conn.buffered_bytes > before
            && conn.port != Port::Admin
            && let Err(error) = conn.memory.check()
        {
            shard.traffic().closed_overloaded.add(1);
            self.with_session(id, transport, |session, cx, _| session.on_error(error, cx));
            self.resume(id, transport);
        } else if is_ending {
            self.wind_down(id, flow, transport);
        }
    }

    /// Handles a client that has closed its half of the connection.
    pub fn on_input_end(&mut self, id: ConnectionId, transport: &mut impl Transport) {
        let Some(entry) = self.sessions.get(id) else { return };
        if entry.session.as_ref().is_none_or(Session::allows_half_close)
            || !entry.conn.leftover.is_empty()
        {
            entry.conn.has_input_ended = true;
            self.resume(id, transport);
        } else {
            self.close(id, transport);
        }
    }

    /// Counts the output that waits for a connection against its user's memory. If that is unusually
    /// much and the user has no room for it, the connection is closed.
    pub fn on_backlog(&mut self, id: ConnectionId, transport: &mut impl Transport) {
        let Some((entry, shard, accounts)) = self.sessions.get_with_shared(id) else { return };
        let conn = &mut entry.conn;
        conn.memory.unsent_bytes =
            if transport.has_room(id) { 0 } else { transport.unsent_bytes(id) };
        conn.update_memory(accounts);
        if conn.memory.unsent_bytes > ORDINARY_BACKLOG_BYTES_MAX
            && conn.port != Port::Admin
            && conn.memory.check().is_err()
        {
            shard.traffic().closed_overloaded.add(1);
            self.close(id, transport);
        }
    }

    /// Handles a connection that had no room for output, and has some again.
    pub fn on_drained(&mut self, id: ConnectionId, transport: &mut impl Transport) {
        if let Some(entry) = self.sessions.get(id) {
            entry.conn.memory.unsent_bytes = 0;
        }
        self.resume(id, transport);
        self.core.on_writable(id);
        self.with_session(id, transport, |session, cx, _| session.on_push(Push::Drained, cx));
    }

    /// Handles a message from another thread.
    pub fn on_message(&mut self, message: FrontendMessage, transport: &mut impl Transport) {
        match message {
            FrontendMessage::LoginChecked(id, result) => {
                // The keys that the login waited for may have come since the turn began.
                self.sessions.shard.authenticator.refresh();
                if let Some(entry) = self.sessions.get(id) {
                    entry.conn.login.on_checked(result);
                    self.resume(id, transport);
                }
            }
            FrontendMessage::ConnectionList(list) => self.on_connection_list(list, transport),
            FrontendMessage::Response(
                to,
                part @ (ResponsePart::Events(_) | ResponsePart::StreamEnd),
            ) => {
                let push = Push::Forwarded(part);
                self.with_session(to.conn, transport, |session, cx, _| session.on_push(push, cx));
            }
            FrontendMessage::Response(to, part) => {
                self.sessions.respond(to.request_id, part, transport)
            }
        }
    }

    /// Closes a connection at once, and ends its feeds, polls and streams.
    pub fn close(&mut self, id: ConnectionId, transport: &mut impl Transport) {
        self.end_session(id);
        if let Some(conn) = self.sessions.remove(id) {
            self.sessions.shard.pacing.charge_input(OPEN_WORK);
            self.sessions.shard.observer.metrics().on_close(conn.protocol);
            self.sessions.shard.out_of_credit.remove(&id);
            transport.close(id);
        }
    }

    /// Refuses new requests from now on, and ends each connection once it has its answers.
    pub fn drain(&mut self, transport: &mut impl Transport) {
        self.core.drain();
        self.sessions.shard.is_draining = true;
        for slot in 0..self.sessions.slots() {
            if let Some(id) = self.sessions.id_in(slot) {
                self.resume(id, transport);
            }
        }
    }

    /// Checks the next slice of connections for timeouts, keep-alives and expired logins, if that is due.
    pub fn check_timeouts(&mut self, transport: &mut impl Transport) {
        let (now, slots) = (self.sessions.shard.now.steady, self.sessions.slots());
        if now >= self.check_due {
            self.check_due = now.after(CHECK_INTERVAL_MS);
            let Config { request_timeout, idle_timeout, keepalive_interval, stall_timeout, .. } =
                *self.sessions.config;
            let shortest =
                request_timeout.min(idle_timeout).min(keepalive_interval).min(stall_timeout);
            let round_ms =
                (shortest.as_millis() as u64 / 4).clamp(CHECK_INTERVAL_MS, CHECK_ROUND_MS_MAX);
            let due = slots.div_ceil((round_ms / CHECK_INTERVAL_MS) as usize);
            self.checks_left = slots.min(self.checks_left + due);
        }
        self.send_heartbeats(transport);
        let slice = self.sessions.shard.pacing.background_slice();
        while self.checks_left > 0 && !slice.is_over(self.core.stats()) {
            self.checks_left -= 1;
            self.last_checked_slot = (self.last_checked_slot + 1) % slots;
            if let Some(id) = self.sessions.id_in(self.last_checked_slot) {
                let unsent = transport.unsent_bytes(id);
                self.with_session(id, transport, review_login);
                self.check_timeout(id, now, transport);
                let sends = usize::from(transport.unsent_bytes(id) > unsent);
                self.core.stats().charge(LOOKUP_WORK + sends * SEND_WORK);
            }
        }
    }

    /// Pings a slice of the connections whose heartbeats are due, and closes those that have stopped answering.
    fn send_heartbeats(&mut self, transport: &mut impl Transport) {
        let (now, slice) =
            (self.sessions.shard.now.steady, self.sessions.shard.pacing.background_slice());
        while let Some(&(at, id)) = self.sessions.shard.heartbeats.first()
            && at <= now
            && !slice.is_over(self.core.stats())
        {
            self.core.stats().charge(SEND_WORK);
            self.sessions.shard.heartbeats.pop_first();
            let Some((Entry { conn, .. }, shard, _)) =
                self.sessions.get_with_shared(ConnectionId(id))
            else {
                continue;
            };
            let Some(wills) = &mut conn.wills else { continue };
            // Its answer may be among what the broker has not read yet.
            if conn.is_blocked || conn.usage.has_yielded() {
                wills.on_input();
            }
            if wills.on_beat() {
                shard.schedule_heartbeat(conn);
                self.with_session(ConnectionId(id), transport, |session, cx, _| {
                    session.on_push(Push::Heartbeat, cx)
                });
            } else {
                shard.traffic().closed_silent.add(1);
                self.close(ConnectionId(id), transport);
            }
        }
    }

    /// Runs the core, which writes answers and events. Returns when the next turn is due.
    pub fn run_core(&mut self, transport: &mut impl Transport<Shared = S>) -> Millis {
        let mut sink = Sink { sessions: &mut self.sessions, fan_out: &mut self.fan_out, transport };
        let error_due = sink.send_due_errors().unwrap_or(Millis(u64::MAX));
        let due = self.core.turn(&mut sink).min(error_due).min(self.check_due);
        let due = self.sessions.shard.heartbeats.first().map_or(due, |(at, _)| due.min(*at));
        self.sessions.shard.is_overloaded = self.core.is_overloaded();
        due
    }

    /// Does the work that came up while the core ran. Returns whether the next turn is due
    /// at once.
    pub fn end_turn(&mut self, transport: &mut impl Transport) -> bool {
        // A connection that is scheduled again meanwhile waits for the next turn.
        let scheduled = self.sessions.shard.scheduled.len();
        for _ in 0..scheduled {
            if let Some(id) = self.sessions.take_scheduled() {
                self.resume(id, transport);
            }
        }
        let has_closed_feeds = self.close_feeds();
        let ShardState { observer, parser, is_draining, pacing, .. } = &mut self.sessions.shard;
        if !*is_draining && let Some(publish) = observer.tracer().poll_publish(parser) {
            self.core.request(Tracer::REQUEST_ID, &Caller::default(), publish);
            return true;
        }
        scheduled > 0 || has_closed_feeds || pacing.yielded() > 0 || self.checks_left > 0
    }

    /// Closes a slice of the feeds whose sessions have ended. Returns whether there were any.
    fn close_feeds(&mut self) -> bool {
        let has_feeds = !self.closing_feeds.is_empty();
        let slice = self.sessions.shard.pacing.background_slice();
        while !slice.is_over(self.core.stats())
            && let Some((feeds, _)) = self.closing_feeds.front_mut()
        {
            match feeds.pop() {
                Some(feed) => self.core.close_feed(feed),
                None => _ = self.closing_feeds.pop_front(),
            }
        }
        has_feeds
    }

    fn resume(&mut self, id: ConnectionId, transport: &mut impl Transport) {
        self.on_bytes(id, &mut [], transport);
    }

    /// Returns how many bytes were used, and why no more were.
    fn parse(
        &mut self,
        id: ConnectionId,
        bytes: &mut [u8],
        transport: &mut impl Transport,
    ) -> (usize, Flow) {
        let mut used = 0;
        loop {
            let rest = &mut bytes[used..];
            match self
                .with_session(id, transport, |session, cx, core| session.on_bytes(rest, cx, core))
            {
                Some((more, Flow::SessionEnded)) => used += more,
                Some((more, flow)) => return (used + more, flow),
                None => return (bytes.len(), Flow::NeedsInput),
            }
        }
    }

    /// Calls a connection's session, if it still has one, and ends the connection if the session asks.
    fn with_session<T: Transport, R>(
        &mut self,
        id: ConnectionId,
        transport: &mut T,
        call: impl FnOnce(&mut AnySession, &mut Context<'_, T>, &mut Core) -> R,
    ) -> Option<R> {
        let result =
            self.sessions.call(id, transport, |session, cx| call(session, cx, &mut self.core));
        match self.sessions.get(id)?.conn.ending.take() {
            Some(Ending::Finish) => self.end_session(id),
            Some(Ending::Close) => self.close(id, transport),
            None => {}
        }
        result
    }

    /// Drops a connection's session, and ends what that has open in the core or the gateway.
    fn end_session(&mut self, id: ConnectionId) {
        let now = self.sessions.shard.now.steady;
        let Some((entry, shard, _)) = self.sessions.get_with_shared(id) else { return };
        let Some(session) = entry.session.take() else { return };
        if let Some(wills) = entry.conn.wills.take() {
            wills.beat_at.inspect(|at| _ = shard.heartbeats.remove(&(*at, id.0)));
            let (owner, caller) =
                (wills::owner(shard.id, id), &entry.conn.login.principal().caller);
            wills.into_topics().for_each(|topic| self.core.publish_wills(topic, owner, caller));
        }
        entry.conn.waiting_since = now;
        let (charge, attachments) = (entry.conn.memory.take_held(), session.attachments());
        let (closes_later, mut feeds) = (attachments.len() > FEEDS_CLOSED_AT_ONCE_MAX, Vec::new());
        for attachment in attachments {
            match attachment {
                Attachment::Feed(feed) if closes_later => feeds.push(feed),
                _ => attachment.close(id, &mut self.core, &mut self.sessions.shard),
            }
        }
        self.closing_feeds.extend((!feeds.is_empty()).then_some((feeds, charge)));
    }

    /// Ends a connection whose client or broker is leaving, once it has all its answers.
    fn wind_down(&mut self, id: ConnectionId, flow: Flow, transport: &mut impl Transport) {
        let Some(entry) = self.sessions.get(id) else { return };
        let (conn, has_input_ended) = (&entry.conn, entry.conn.has_input_ended);
        match &entry.session {
            None if has_input_ended && transport.unsent_bytes(id) == 0 => self.close(id, transport),
            None => {}
            // Nobody would read the answer to a poll, or a stream.
            Some(session)
                if has_input_ended && session.is_waiting() && conn.leftover.is_empty() =>
            {
                self.close(id, transport);
            }
            Some(_) if conn.credit.is_in_use() || (has_input_ended && flow == Flow::Blocked) => {}
            Some(_) => {
                _ = self.with_session(id, transport, |session, cx, _| session.on_wind_down(cx))
            }
        }
    }

    fn check_timeout(&mut self, id: ConnectionId, now: Millis, transport: &mut impl Transport) {
        let Some(entry) = self.sessions.get(id) else { return };
        let waited = Duration::from_millis(now.0 - entry.conn.waiting_since.0);
        if let Some(stalled) = transport.stalled_for(id) {
            // The other waits begin when the client has read what it was sent.
            entry.conn.waiting_since = now;
            if stalled >= self.sessions.config.stall_timeout {
                self.sessions.shard.traffic().closed_stalled.add(1);
                self.close(id, transport);
            }
        } else if entry.session.is_some() {
            self.with_session(id, transport, |session, cx, _| session.on_tick(waited, cx));
        } else if waited >= CLOSE_TIMEOUT {
            self.close(id, transport);
        }
    }

    fn on_connection_list(&mut self, mut list: ConnectionList, transport: &mut impl Transport) {
        if list.is_complete() {
            let (request_id, response) = list.into_response();
            let part = ResponsePart::Whole(Box::new(response));
            return self.sessions.respond(request_id, part, transport);
        }
        list.fill(self.sessions.slots(), |slot| self.describe(slot, transport));
        self.sessions.shard.pass_on(list, self.sessions.config.shards);
    }

    fn describe(&self, slot: usize, transport: &mut impl Transport) -> Option<Value> {
        let (shard, entry) = (&self.sessions.shard, self.sessions.entry_in(slot)?);
        let (conn, principal) = (&entry.conn, entry.conn.login.principal());
        let attachments = entry.session.iter().flat_map(Session::attachments);
        Some(json!({
            "shard": shard.id.0,
            "remote": principal.peer,
            "proxy": conn.login.proxy(),
            "port": match conn.port {
                Port::Traffic => "traffic",
                Port::Admin => "admin",
                Port::A2a => "a2a",
            },
            "transport": conn.protocol.name(),
            "tls": self.sessions.config.has_tls && transport.peer_uid(conn.id).is_none(),
            "user": principal.caller.name().map(Name::as_str).filter(|name| !name.is_empty()),
            "tenant": principal.caller.tenant().map(|tenant| tenant.name()),
            "feeds": attachments.filter(|it| matches!(it, Attachment::Feed(_))).count(),
            "unsentBytes": transport.unsent_bytes(conn.id),
            "ageSeconds": (shard.now.steady.0 - conn.opened_at.0) / 1000,
        }))
    }
}
