//! Which log a topic is in, and which shard runs that log. The placement is fixed while the broker
//! runs, so any shard can route without asking another.

use std::collections::BTreeMap;

use foldhash::HashMap;
use xxhash_rust::xxh3::xxh3_64;

use crate::ids::InstanceId;
use crate::{DeliveryId, LogId, Name, Pattern, ShardId, Topics};

/// The map from topics to shards.
#[derive(Debug)]
pub struct Placement {
    logs: usize,
    shards: usize,
    has_adapter: bool,
    instance_id: Option<InstanceId>,
    has_gateway: bool,
    task_reply_bytes_max: Option<usize>,
    pins: Vec<(Pattern, LogId)>,
    /// Topics that were created under other pins, and stay in the log that has their events.
    overrides: HashMap<Box<str>, LogId>,
}

impl Placement {
    /// Places new topics by the first of `pins` that matches, or else by hash. `stored` has the topics of
    /// each of the broker's logs, in order, and those stay where they are.
    pub fn new<'a>(
        stored: impl ExactSizeIterator<Item = impl Iterator<Item = &'a Name>>,
        shards: usize,
        pins: Vec<(Pattern, LogId)>,
    ) -> Self {
        let mut placement = Self {
            logs: stored.len(),
            shards,
            has_adapter: false,
            instance_id: None,
            has_gateway: false,
            task_reply_bytes_max: None,
            pins,
            overrides: HashMap::default(),
        };
        for (log, topics) in placement.logs().zip(stored) {
            for topic in topics {
                if !topic.is_pattern() && placement.log_of(topic) != log {
                    placement.overrides.insert(topic.source_key().into(), log);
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

    /// Adds a shard for the [`Relay`](crate::relay::Relay) of an instance of a cluster.
    #[must_use]
    pub fn with_relay(self, instance_id: InstanceId) -> Self {
        Self { instance_id: Some(instance_id), ..self }
    }

    /// The relay's shard.
    pub fn relay(&self) -> Option<ShardId> {
        self.instance_id.map(|_| ShardId(self.shards as u16 + u16::from(self.has_adapter)))
    }

    /// Adds a last shard without logs, for the gateway.
    #[must_use]
    pub fn with_gateway(self) -> Self {
        Self { has_gateway: true, ..self }
    }

    /// The gateway's shard.
    pub fn gateway(&self) -> Option<ShardId> {
        let before =
            self.shards + usize::from(self.has_adapter) + usize::from(self.instance_id.is_some());
        self.has_gateway.then_some(ShardId(before as u16))
    }

    /// Redirects the replies to A2A tasks to
    /// [`Lite::task_replies`](crate::lite::Lite::task_replies), in entries of at most this size.
    #[must_use]
    pub fn with_tasks(self, entry_bytes_max: usize) -> Self {
        Self { task_reply_bytes_max: Some(entry_bytes_max), ..self }
    }

    pub(crate) fn task_reply_bytes_max(&self) -> Option<usize> {
        self.task_reply_bytes_max
    }

    /// The shard that runs `log`.
    pub fn shard_of(&self, log: LogId) -> ShardId {
        let relay = self.relay().filter(|_| log.0 >= LogId::FIRST_ALIAS);
        relay.unwrap_or(ShardId(log.0 % self.shards as u16))
    }

    /// The log that settles a delivery, or `None` if there is no such log. The id comes from a
    /// client, and may be invalid.
    pub(crate) fn log_of_delivery(&self, id: &DeliveryId) -> Option<LogId> {
        if id.instance_id == self.instance_id {
            self.has_log(id.log).then_some(id.log)
        } else {
            (self.instance_id.is_some() && id.instance_id.is_some()).then_some(LogId::REMOTE)
        }
    }

    /// The log of a topic. Its dead letters share that log, so that dead-lettering an event is one
    /// atomic append.
    pub fn log_of(&self, topic: &Name) -> LogId {
        let key = topic.source_key();
        let is_match = |(pattern, _): &&(Pattern, LogId)| pattern.matches(Name::in_key(key));
        let pinned = || self.pins.iter().find(is_match).map(|(_, log)| log);
        let hashed = || LogId((xxh3_64(key.as_bytes()) % self.logs as u64) as u16);
        self.overrides.get(key).or_else(pinned).copied().unwrap_or_else(hashed)
    }

    /// The logs that these topics may be in.
    pub(crate) fn logs_of(&self, topics: &Topics) -> Vec<LogId> {
        topics.single().map_or_else(|| self.logs().collect(), |topic| vec![self.log_of(topic)])
    }

    /// The shard where a request waits for the reply with this correlation id.
    pub(crate) fn reply_router_of(&self, correlation: &Name) -> ShardId {
        ShardId((xxh3_64(correlation.key().as_bytes()) % self.shards as u64) as u16)
    }

    /// Groups deliveries by the log that settles them, and drops those that have no such log.
    pub(crate) fn group_by_log(
        &self,
        ids: impl IntoIterator<Item = DeliveryId>,
    ) -> impl Iterator<Item = (LogId, Vec<DeliveryId>)> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for id in ids {
            groups.entry((id.instance_id, id.log)).or_default().push(id);
        }
        groups.into_values().filter_map(|ids| Some((self.log_of_delivery(&ids[0])?, ids)))
    }

    pub(crate) fn has_log(&self, log: LogId) -> bool {
        usize::from(log.0) < self.logs
    }

    pub(crate) fn logs(&self) -> impl Iterator<Item = LogId> + use<> {
        (0..self.logs as u16).map(LogId)
    }

    /// Every shard, in order.
    pub fn shards(&self) -> impl Iterator<Item = ShardId> + use<> {
        let own = (0..self.shards as u16).map(ShardId);
        own.chain(self.adapter()).chain(self.relay()).chain(self.gateway())
    }

    /// The shards that have clients.
    pub(crate) fn client_shards(&self) -> impl Iterator<Item = ShardId> + use<> {
        (0..self.shards as u16).map(ShardId).chain(self.gateway())
    }

    /// The index of `log` among the logs of its shard.
    pub(crate) fn index_in_shard(&self, log: LogId) -> usize {
        usize::from(log.0) / self.shards
    }
}
