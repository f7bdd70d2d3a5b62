//! One shard's front end: it passes what happens to a connection on to that connection's session.

use std::mem;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use millrace_core::{ApiError, Caller, ConnectionId, ErrorCode, Millis, Name, Now, Shard, ShardId};
use serde_json::{Value, json};

use crate::api::{Format, RouteTable};
use crate::auth::{Authenticator, ClientLogin};
use crate::config::{Config, Port};
use crate::connection::{Connection, Ending};
use crate::connection_list::ConnectionList;
use crate::forward::ResponsePart;
use crate::message::{FrontendMessage, Notifier, Outgoing};
use crate::observer::{Observer, Protocol, Tracer};
use crate::session::{
    AnySession, Attachment, Context, Core, Flow, Push, Session, SessionTable, ShardState,
    review_login,
};
use crate::sink::{Encodings, Sink};
use crate::transport::Transport;

/// A blocked connection is still read up to this much, so that its closing is noticed.
const LEFTOVER_BYTES_MAX: usize = 128 << 10;

/// The most incomplete input on one shard. Beyond it, a connection whose buffer grows past
/// [`SMALL_BUFFER_BYTES`] is closed.
const SHARD_BUFFERED_BYTES_MAX: usize = 1 << 30;
const SMALL_BUFFER_BYTES: usize = 16 << 10;

/// How long a client gets to read its last answer and close.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(10);

/// No timeout needs to be exact, so no connection has a timer. Instead a slice of the connections is
/// checked at this interval, which covers all of them in at most [`CHECK_ROUND_MS_MAX`].
const CHECK_INTERVAL_MS: u64 = 100;
const CHECK_ROUND_MS_MAX: u64 = 1000;

/// One shard's connections, and the core that they talk to.
///
/// In each turn, the owner calls [`Self::begin_turn`], reports what has happened with the `on_*`
/// methods, and calls [`Self::check_timeouts`], [`Self::run_core`] and [`Self::end_turn`]. It then
/// passes on [`Self::outgoing`] and the core's messages, and flushes the transport.
///
/// `S` is the transport's [`Shared`](Transport::Shared).
pub struct Frontend<S> {
    core: Core,
    sessions: SessionTable,
    encodings: Encodings<S>,
    /// The incomplete input of all connections.
    buffered_bytes: usize,
    check_due: Millis,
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
        let shard = ShardState::new(id, authenticator, observer, notifier);
        Self {
            core,
            sessions: SessionTable::new(config, routes, shard),
            encodings: Encodings::default(),
            buffered_bytes: 0,
            check_due: Millis(0),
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
    }

    /// Handles leftover and new input as far as the connection's credit goes, and keeps the rest.
    pub fn on_bytes(&mut self, id: ConnectionId, new: &mut [u8], transport: &mut impl Transport) {
        let Some(entry) = self.sessions.get(id) else { return };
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

        let is_draining = self.sessions.shard.is_draining;
        let Some(entry) = self.sessions.get(id) else { return };
        let conn = &mut entry.conn;
        if !conn.has_input_ended
            && (flow == Flow::NeedsInput || leftover.len() < LEFTOVER_BYTES_MAX)
        {
            transport.want_input(id);
        }
        let buffered = leftover.len() + entry.session.as_ref().map_or(0, Session::buffered_bytes);
        let before = mem::replace(&mut conn.buffered_bytes, buffered);
        self.buffered_bytes = self.buffered_bytes - before + buffered;
        let is_ending = conn.has_input_ended || is_draining;
        conn.is_blocked = flow == Flow::Blocked || is_ending;
        if !leftover.is_empty() {
            conn.leftover = leftover;
        }

        if buffered > before.max(SMALL_BUFFER_BYTES)
            && self.buffered_bytes > SHARD_BUFFERED_BYTES_MAX
        {
            self.sessions.shard.traffic().closed_overloaded.add(1);
            let message = "the broker holds too many incomplete requests";
            let error = ApiError::new(ErrorCode::Overloaded, message);
            self.with_session(id, transport, |session, cx, _| session.on_error(error, cx));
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

    /// Handles a connection that had no room for output, and has some again.
    pub fn on_drained(&mut self, id: ConnectionId, transport: &mut impl Transport) {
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
            self.buffered_bytes -= conn.buffered_bytes;
            self.sessions.shard.observer.metrics().on_close(conn.protocol);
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
        let now = self.sessions.shard.now.steady;
        if now < self.check_due {
            return;
        }
        self.check_due = now.after(CHECK_INTERVAL_MS);
        let Config { request_timeout, idle_timeout, keepalive_interval, stall_timeout, .. } =
            *self.sessions.config;
        let shortest = request_timeout.min(idle_timeout).min(keepalive_interval).min(stall_timeout);
        let round_ms =
            (shortest.as_millis() as u64 / 4).clamp(CHECK_INTERVAL_MS, CHECK_ROUND_MS_MAX);
        let slots = self.sessions.slots();
        for _ in 0..slots.div_ceil((round_ms / CHECK_INTERVAL_MS) as usize) {
            self.last_checked_slot = (self.last_checked_slot + 1) % slots;
            if let Some(id) = self.sessions.id_in(self.last_checked_slot) {
                self.with_session(id, transport, review_login);
                self.check_timeout(id, now, transport);
            }
        }
    }

    /// Runs the core, which writes answers and events. Returns when the next turn is due.
    pub fn run_core(&mut self, transport: &mut impl Transport<Shared = S>) -> Millis {
        let mut sink =
            Sink { sessions: &mut self.sessions, encodings: &mut self.encodings, transport };
        let error_due = sink.send_due_errors().unwrap_or(Millis(u64::MAX));
        self.core.turn(&mut sink).min(error_due).min(self.check_due)
    }

    /// Does the work that came up while the core ran. Returns whether there was any, in which case
    /// the next turn is due at once.
    pub fn end_turn(&mut self, transport: &mut impl Transport) -> bool {
        // A connection that is scheduled again meanwhile waits for the next turn.
        let scheduled = self.sessions.shard.scheduled.len();
        for _ in 0..scheduled {
            if let Some(id) = self.sessions.take_scheduled() {
                self.resume(id, transport);
            }
        }
        let ShardState { observer, parser, is_draining, .. } = &mut self.sessions.shard;
        if !*is_draining && let Some(publish) = observer.tracer().poll_publish(parser) {
            self.core.request(Tracer::REQUEST_ID, &Caller::default(), publish);
            return true;
        }
        scheduled > 0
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
        let Some(entry) = self.sessions.get(id) else { return };
        let Some(session) = entry.session.take() else { return };
        entry.conn.waiting_since = now;
        for attachment in session.attachments() {
            attachment.close(id, &mut self.core, &mut self.sessions.shard);
        }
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
            "tls": self.sessions.config.has_tls,
            "user": principal.caller.name().map(Name::as_str).filter(|name| !name.is_empty()),
            "tenant": principal.caller.tenant().map(|tenant| tenant.name()),
            "feeds": attachments.filter(|it| matches!(it, Attachment::Feed(_))).count(),
            "unsentBytes": transport.unsent_bytes(conn.id),
            "ageSeconds": (shard.now.steady.0 - conn.opened_at.0) / 1000,
        }))
    }
}
