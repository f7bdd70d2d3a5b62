//! The state that every connection has, whatever its protocol.

use millrace_core::{ConnectionId, Millis};

use crate::auth::ClientLogin;
use crate::config::Port;
use crate::observer::Protocol;

/// A connection with this many unanswered requests, or bytes in them, is not read until some are answered.
const REQUESTS_MAX: usize = 1024;
const REQUEST_BYTES_MAX: usize = 4 << 20;

pub(crate) struct Connection {
    pub(crate) id: ConnectionId,
    pub(crate) port: Port,
    pub(crate) protocol: Protocol,
    pub(crate) login: ClientLogin,
    pub(crate) credit: Credit,
    pub(crate) opened_at: Millis,
    /// When the present wait began: for a request, for the next keep-alive, or for the client to close.
    pub(crate) waiting_since: Millis,
    /// Input that was read and could not be used yet. On most connections it is never allocated.
    pub(crate) leftover: Vec<u8>,
    /// The incomplete input in `leftover` and in the session, as of the last read.
    pub(crate) buffered_bytes: usize,
    /// The client has closed its half of the connection.
    pub(crate) has_input_ended: bool,
    /// The session waits for an answer or for room, and must be resumed when either comes.
    pub(crate) is_blocked: bool,
    /// The connection is in the list of those to resume at the end of the turn.
    pub(crate) is_scheduled: bool,
    /// Set by the session. The front end acts on it as soon as the core is not running.
    pub(crate) ending: Option<Ending>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Ending {
    /// Sends what has been written, and waits for the client to close.
    Finish,
    /// Closes at once.
    Close,
}

/// Counts a connection's unanswered requests.
#[derive(Default)]
pub(crate) struct Credit {
    requests: usize,
    bytes: usize,
}

impl Connection {
    pub(crate) fn new(id: ConnectionId, port: Port, login: ClientLogin, now: Millis) -> Self {
        Self {
            id,
            port,
            protocol: Protocol::Http,
            login,
            credit: Credit::default(),
            opened_at: now,
            waiting_since: now,
            leftover: Vec::new(),
            buffered_bytes: 0,
            has_input_ended: false,
            is_blocked: false,
            is_scheduled: false,
            ending: None,
        }
    }
}

impl Credit {
    pub(crate) fn is_in_use(&self) -> bool {
        self.requests > 0
    }

    pub(crate) fn is_exhausted(&self) -> bool {
        self.requests >= REQUESTS_MAX || self.bytes >= REQUEST_BYTES_MAX
    }

    pub(crate) fn take(&mut self, bytes: usize) {
        self.requests += 1;
        self.bytes += bytes;
    }

    pub(crate) fn release(&mut self, bytes: usize) {
        self.requests -= 1;
        self.bytes -= bytes;
    }
}
