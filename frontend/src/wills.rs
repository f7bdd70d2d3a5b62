//! A connection as a publisher that has left wills: their topics, and its heartbeats.
//!
//! The wills themselves are in the logs. The connection is pinged at each heartbeat, and any input answers that.

use foldhash::HashMap;
use millrace_core::{ApiError, ConnectionId, ErrorCode, Millis, Name, ShardId, WillOwner};

const TOPICS_MAX: usize = 1024;

/// A connection is closed once this many pings in a row have had no answer.
const UNANSWERED_PINGS_MAX: u8 = 3;

/// Unless a will says otherwise, the heartbeat is the keep-alive interval, up to this.
pub(crate) const HEARTBEAT_MS: u64 = 5000;

#[derive(Default)]
pub(crate) struct ConnectionWills {
    /// Each topic, with the number of its last will.
    topics: HashMap<Name, u64>,
    will_count: u64,
    heartbeat_ms: u64,
    /// When the connection's entry in the shard's heartbeats is due, if it has one.
    pub(crate) beat_at: Option<Millis>,
    unanswered_pings: u8,
}

pub(crate) fn owner(shard: ShardId, conn: ConnectionId) -> WillOwner {
    WillOwner(u128::from(shard.0) << 64 | u128::from(conn.0))
}

impl ConnectionWills {
    /// Notes a will that may be about to be stored. The heartbeat is that of the latest.
    pub(crate) fn add(&mut self, topic: &Name, heartbeat_ms: u64) -> Result<(), ApiError> {
        if self.topics.len() == TOPICS_MAX && !self.topics.contains_key(topic) {
            let message = format!("a connection may have wills for {TOPICS_MAX} topics");
            return Err(ApiError::new(ErrorCode::LimitReached, message));
        }
        self.will_count += 1;
        self.topics.insert(topic.clone(), self.will_count);
        self.heartbeat_ms = heartbeat_ms;
        Ok(())
    }

    pub(crate) fn will_count(&self) -> u64 {
        self.will_count
    }

    /// Forgets a topic, unless it has had another will since there were `will_count`.
    pub(crate) fn on_withdrawn(&mut self, topic: &Name, will_count: u64) {
        if self.topics.get(topic).is_some_and(|last| *last <= will_count) {
            self.topics.remove(topic);
        }
    }

    pub(crate) fn into_topics(self) -> impl Iterator<Item = Name> {
        self.topics.into_keys()
    }

    /// When the next heartbeat is due, unless there is no will.
    pub(crate) fn next_beat(&self, now: Millis) -> Option<Millis> {
        (!self.topics.is_empty()).then(|| now.after(self.heartbeat_ms))
    }

    pub(crate) fn on_input(&mut self) {
        self.unanswered_pings = 0;
    }

    /// Counts a ping. Returns false if too many have had no answer. Pings are counted in place of time, so that
    /// a pause of the broker is held against nobody.
    pub(crate) fn on_beat(&mut self) -> bool {
        self.unanswered_pings += 1;
        self.unanswered_pings <= UNANSWERED_PINGS_MAX
    }
}
