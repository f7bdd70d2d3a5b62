//! A page of `/admin/connections`. Only a shard knows its connections, so the page goes from shard
//! to shard until it is full, and then back to the one that has the request.

use millrace_core::{RequestId, ShardId};
use serde_json::Value;

use crate::response::Response;

/// A shard adds at most this many rows in one turn, from at most this many slots.
const STEP_ROWS_MAX: usize = 16;
const STEP_SLOTS_MAX: usize = 1024;

/// A page of the connection list while it is being filled.
pub struct ConnectionList {
    requester: ShardId,
    request_id: RequestId,
    /// The next connection to list: a shard in the upper half, and a slot in the lower. It is `None`
    /// after the last shard.
    next: Option<u64>,
    rows_max: usize,
    rows: Vec<Value>,
}

impl ConnectionList {
    pub(crate) fn new(
        requester: ShardId,
        request_id: RequestId,
        from: u64,
        rows_max: usize,
    ) -> Self {
        Self { requester, request_id, next: Some(from), rows_max, rows: Vec::new() }
    }

    pub(crate) fn is_complete(&self) -> bool {
        self.next.is_none() || self.rows.len() >= self.rows_max
    }

    /// Returns the shard that the page goes to next.
    pub(crate) fn advance(&mut self, shards: usize) -> ShardId {
        self.next.take_if(|next| *next >> 32 >= shards as u64);
        match self.next {
            Some(next) if !self.is_complete() => ShardId((next >> 32) as u16),
            _ => self.requester,
        }
    }

    /// Adds the next few connections of the present shard, which has so many `slots`.
    pub(crate) fn fill(&mut self, slots: usize, mut describe: impl FnMut(usize) -> Option<Value>) {
        let Some(from) = self.next else { return };
        let (shard, first) = (from >> 32, from as u32 as usize);
        let rows_max = self.rows_max.min(self.rows.len() + STEP_ROWS_MAX);
        for slot in first..slots {
            if self.rows.len() == rows_max || slot - first == STEP_SLOTS_MAX {
                self.next = Some(shard << 32 | slot as u64);
                return;
            }
            self.rows.extend(describe(slot));
        }
        self.next = Some((shard + 1) << 32);
    }

    pub(crate) fn into_response(self) -> (RequestId, Response) {
        (self.request_id, Response::ok(self.rows.into()).with_next_page(self.next))
    }
}
