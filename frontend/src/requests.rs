//! The requests of a shard's connections that have not been answered yet.
//!
//! An entry only says whose a request is. How to answer it is up to that connection's session. An
//! entry outlives its connection, since every request gets exactly one answer.

use std::collections::VecDeque;
use std::time::Instant;

use millrace_core::{ApiError, ConnectionId, Millis, RequestId};
use slab::Slab;

use crate::observer::RequestRecord;

/// With this many bytes unanswered on the whole shard, each connection gets one request at a time.
const SHARD_BYTES_MAX: usize = 64 << 20;

pub(crate) struct PendingRequest {
    pub(crate) conn: ConnectionId,
    /// The session's own number for the request.
    pub(crate) tag: u64,
    pub(crate) is_publish: bool,
    pub(crate) began: Instant,
    pub(crate) record: Option<Box<RequestRecord>>,
    /// The credit that it holds. A request whose event is stored, and that only waits for a reply, holds none.
    pub(crate) credit_bytes: Option<usize>,
}

#[derive(Default)]
pub(crate) struct RequestTable {
    pending: Slab<PendingRequest>,
    bytes: usize,
    /// The errors with which the front end itself answers requests, in the order in which they are due.
    errors: VecDeque<(Millis, RequestId, ApiError)>,
}

impl RequestTable {
    pub(crate) fn is_empty(&self) -> bool {
        self.pending.is_empty()
    }

    pub(crate) fn is_full(&self) -> bool {
        self.bytes >= SHARD_BYTES_MAX
    }

    pub(crate) fn add(&mut self, request: PendingRequest) -> RequestId {
        self.bytes += request.credit_bytes.unwrap_or(0);
        RequestId(self.pending.insert(request))
    }

    /// Takes the credit that a request still holds, and returns it with the connection that it is from.
    pub(crate) fn take_credit(&mut self, id: RequestId) -> Option<(ConnectionId, usize)> {
        let request = &mut self.pending[id.0];
        let bytes = request.credit_bytes.take()?;
        self.bytes -= bytes;
        Some((request.conn, bytes))
    }

    /// Removes a request whose credit has been taken.
    pub(crate) fn remove(&mut self, id: RequestId) -> PendingRequest {
        self.pending.remove(id.0)
    }

    /// Has a request answered with an error in this turn.
    pub(crate) fn refuse(&mut self, id: RequestId, error: ApiError) {
        self.errors.push_front((Millis(0), id, error));
    }

    /// Has a request answered with an error at `due`, which must not be before any earlier one.
    pub(crate) fn refuse_at(&mut self, due: Millis, id: RequestId, error: ApiError) {
        self.errors.push_back((due, id, error));
    }

    pub(crate) fn poll_error(&mut self, now: Millis) -> Option<(RequestId, ApiError)> {
        self.errors.pop_front_if(|(due, ..)| *due <= now).map(|(_, id, error)| (id, error))
    }

    pub(crate) fn next_error_due(&self) -> Option<Millis> {
        self.errors.front().map(|(due, ..)| *due)
    }
}
