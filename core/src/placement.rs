//! Which log a topic is in, and which shard runs that log. Fixed while the broker runs, so any shard
//! can route without asking.

use foldhash::HashMap;
use xxhash_rust::xxh3::xxh3_64;

use crate::{Name, Pattern, Store};

/// Numbers the logs of a data directory, from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LogId(pub u16);

/// Numbers the shards of a running broker, from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ShardId(pub u16);

/// The map from topics to shards.
#[derive(Debug)]
pub struct Placement {
    logs: usize,
    shards: usize,
    has_adapter: bool,
    pins: Vec<(Pattern, LogId)>,
    /// Topics that were created under other pins, and stay where their events are.
    strays: HashMap<Box<str>, LogId>,
}

impl Placement {
    /// Places new topics by the first of `pins` that matches, or else by hash. `stores` are all the
    /// broker's logs, whose topics stay where they are.
    pub fn new(stores: &[Store], shards: usize, pins: Vec<(Pattern, LogId)>) -> Self {
        let mut placement = Self {
            logs: stores.len(),
            shards,
            has_adapter: false,
            pins,
            strays: HashMap::default(),
        };
        for store in stores {
            for topic in store.topic_names() {
                if !topic.is_pattern() && placement.log_of(topic) != store.id() {
                    placement.strays.insert(topic.source_key().into(), store.id());
                }
            }
        }
        placement
    }

    /// Adds a shard that has no logs and no connections, for the adapter.
    #[must_use]
    pub fn with_adapter(self) -> Self {
        Self { has_adapter: true, ..self }
    }

    /// The adapter's shard, which is numbered after the others.
    pub fn adapter(&self) -> Option<ShardId> {
        self.has_adapter.then_some(ShardId(self.shards as u16))
    }

    /// The shard that runs `log`.
    pub fn shard_of(&self, log: LogId) -> ShardId {
        ShardId(log.0 % self.shards as u16)
    }

    /// A topic's dead letters share its log, so that moving an event there is one atomic append.
    pub fn log_of(&self, topic: &Name) -> LogId {
        let key = topic.source_key();
        let pinned = || {
            self.pins
                .iter()
                .find(|(pattern, _)| pattern.matches(Name::in_key(key)))
                .map(|(_, log)| log)
        };
        let hashed = || LogId((xxh3_64(key.as_bytes()) % self.logs as u64) as u16);
        self.strays.get(key).or_else(pinned).copied().unwrap_or_else(hashed)
    }

    /// The shard where a request waits for the reply with this correlation id.
    pub(crate) fn switchboard_of(&self, correlation: &Name) -> ShardId {
        ShardId((xxh3_64(correlation.key().as_bytes()) % self.shards as u64) as u16)
    }

    pub(crate) fn has_log(&self, log: LogId) -> bool {
        usize::from(log.0) < self.logs
    }

    pub(crate) fn logs(&self) -> impl Iterator<Item = LogId> + use<> {
        (0..self.logs as u16).map(LogId)
    }

    pub(crate) fn shards(&self) -> impl Iterator<Item = ShardId> + use<> {
        (0..self.shards as u16).map(ShardId).chain(self.adapter())
    }

    /// Where `log` is among the logs of its shard.
    pub(crate) fn index_in_shard(&self, log: LogId) -> usize {
        usize::from(log.0) / self.shards
    }
}
