//! The requests of a shard's connections that have not been answered yet.
//!
//! An entry only says whose a request is. How to answer it is up to that connection's session. An
//! entry outlives its connection, since every request gets exactly one answer.

use std::collections::VecDeque;
use std::time::Instant;

use millrace_core::{ApiError, Charge, ConnectionId, Millis, RequestId};
use slab::Slab;

use crate::connection::Weight;
use crate::observer::RequestRecord;

pub(crate) struct PendingRequest {
    pub(crate) conn: ConnectionId,
    /// The session's own number for the request.
    pub(crate) tag: u64,
    pub(crate) is_publish: bool,
    pub(crate) began: Instant,
    pub(crate) record: Option<Box<RequestRecord>>,
    /// The credit that it holds. A request whose event is stored, and that only waits for a reply, holds none.
    pub(crate) weight: Option<Weight>,
    /// The memory of a request that waits for a reply, which it does even after its connection closes.
    pub(crate) charge: Option<Box<Charge>>,
}

#[derive(Default)]
pub(crate) struct RequestTable {
    pending: Slab<PendingRequest>,
    /// The errors with which the front end itself answers requests, in the order in which they are due.
    errors: VecDeque<(Millis, RequestId, ApiError)>,
}

impl RequestTable {
    pub(crate) fn is_empty(&self) -> bool {
        self.pending.is_empty()
    }

    pub(crate) fn add(&mut self, request: PendingRequest) -> RequestId {
        RequestId(self.pending.insert(request))
    }

    /// Takes the credit that a request still holds, and returns it with the connection that it is from.
    pub(crate) fn take_credit(&mut self, id: RequestId) -> Option<(ConnectionId, Weight)> {
        let request = &mut self.pending[id.0];
        Some((request.conn, request.weight.take()?))
    }

    /// Keeps a charge until the request is answered.
    pub(crate) fn attach(&mut self, id: RequestId, charge: Charge) {
        self.pending[id.0].charge = Some(Box::new(charge));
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
