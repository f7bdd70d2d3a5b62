//! The state that every connection has, whatever its protocol.

use millrace_core::{Accounts, ConnectionId, Millis};

use crate::auth::ClientLogin;
use crate::config::Port;
use crate::memory::ConnectionMemory;
use crate::observer::Protocol;
use crate::pacing::TurnUsage;
use crate::wills::ConnectionWills;

/// A connection with this many unanswered requests, or bytes in them, is not read until some are answered.
const REQUESTS_MAX: u32 = 1024;
const REQUEST_BYTES_MAX: usize = 4 << 20;

/// The same for requests that cost a store much more than their size, such as a subscribe. A store on
/// another shard handles its messages in order, so this many may be ahead of another client's.
const COSTLY_REQUESTS_MAX: u32 = 64;

/// The memory of an unanswered request, beside its body.
const REQUEST_OVERHEAD_BYTES: usize = 300;

pub(crate) struct Connection {
    pub(crate) id: ConnectionId,
    pub(crate) port: Port,
    pub(crate) protocol: Protocol,
    pub(crate) login: ClientLogin,
    pub(crate) credit: Credit,
    pub(crate) usage: TurnUsage,
    pub(crate) memory: ConnectionMemory,
    pub(crate) wills: Option<Box<ConnectionWills>>,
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
    requests: u32,
    costly_requests: u32,
    bytes: usize,
}

/// What one request takes of its connection's credit.
#[derive(Clone, Copy, Default)]
pub(crate) struct Weight {
    /// Its size on the wire.
    pub(crate) bytes: usize,
    pub(crate) is_costly: bool,
}

impl Connection {
    pub(crate) fn new(id: ConnectionId, port: Port, login: ClientLogin, now: Millis) -> Self {
        Self {
            id,
            port,
            protocol: Protocol::Http,
            login,
            credit: Credit::default(),
            usage: TurnUsage::default(),
            memory: ConnectionMemory::default(),
            wills: None,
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

    /// Brings up to date what the connection counts against its user's account.
    pub(crate) fn update_memory(&mut self, accounts: &Accounts) {
        let input_bytes = self.buffered_bytes + self.credit.memory_bytes();
        self.memory.update(input_bytes, &self.login.principal().caller, accounts);
    }
}

impl Credit {
    pub(crate) fn is_in_use(&self) -> bool {
        self.requests > 0
    }

    pub(crate) fn is_exhausted(&self) -> bool {
        self.requests >= REQUESTS_MAX
            || self.costly_requests >= COSTLY_REQUESTS_MAX
            || self.bytes >= REQUEST_BYTES_MAX
    }

    /// A small event takes about twice its size once it has been parsed.
    pub(crate) fn memory_bytes(&self) -> usize {
        2 * self.bytes + self.requests as usize * REQUEST_OVERHEAD_BYTES
    }

    pub(crate) fn take(&mut self, weight: Weight) {
        self.requests += 1;
        self.costly_requests += u32::from(weight.is_costly);
        self.bytes += weight.bytes;
    }

    pub(crate) fn release(&mut self, weight: Weight) {
        self.requests -= 1;
        self.costly_requests -= u32::from(weight.is_costly);
        self.bytes -= weight.bytes;
    }
}
