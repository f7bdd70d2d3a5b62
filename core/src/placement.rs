//! Which log a topic is in, and which shard runs that log. Every shard has the placement, so that it
//! can route without asking another.
//!
//! The policies give a topic its set of logs, and its pin or hash an *index* within that. The logs of
//! one index are on one shard, so a topic's shard does not depend on the policies.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;
use xxhash_rust::xxh3::xxh3_64;

use crate::ids::InstanceId;
use crate::sets::SetMask;
use crate::{DeliveryId, LogId, Name, Pattern, SetId, Sets, ShardId, Topics};

/// The map from topics to shards.
#[derive(Clone, Debug)]
pub struct Placement {
    /// How many logs each set has.
    logs: usize,
    sets: Sets,
    open_sets: SetMask,
    shards: usize,
    has_adapter: bool,
    instance_id: Option<InstanceId>,
    has_multicast: bool,
    has_gateway: bool,
    task_reply_bytes_max: Option<usize>,
    pins: Vec<(Pattern, LogId)>,
    /// Topics that were created under other pins, and keep the index of the log that has their events.
    overrides: Arc<HashMap<Box<str>, usize>>,
}

impl Placement {
    /// Places new topics by the first of `pins` that matches, or else by hash. `stored` has the topics of
    /// each log of the default set, in order, and those stay where they are.
    pub fn new<'a>(
        stored: impl ExactSizeIterator<Item = impl Iterator<Item = &'a Name>>,
        shards: usize,
        pins: Vec<(Pattern, LogId)>,
    ) -> Self {
        let placement = Self {
            logs: stored.len(),
            sets: Sets::default(),
            open_sets: Sets::default().open(),
            shards,
            has_adapter: false,
            instance_id: None,
            has_multicast: false,
            has_gateway: false,
            task_reply_bytes_max: None,
            pins,
            overrides: Arc::default(),
        };
        placement.with_sets(Sets::default(), (0..).map(LogId).zip(stored))
    }

    /// Adds the sets of the policy file's tables. `stored` has the topics of their logs, each of which
    /// must be in the right set.
    #[must_use]
    pub fn with_sets<'a>(
        mut self,
        sets: Sets,
        stored: impl Iterator<Item = (LogId, impl Iterator<Item = &'a Name>)>,
    ) -> Self {
        for (log, topics) in stored {
            let index = self.index_of_log(log);
            for topic in topics {
                if !topic.is_pattern() && self.index_of(topic) != index {
                    Arc::make_mut(&mut self.overrides).insert(topic.source_key().into(), index);
                }
            }
        }
        self.switched_to(sets)
    }

    /// The same placement under other tables.
    #[must_use]
    pub fn switched_to(&self, sets: Sets) -> Self {
        Self { open_sets: sets.open(), sets, ..self.clone() }
    }

    pub(crate) fn sets(&self) -> &Sets {
        &self.sets
    }

    pub(crate) fn set_of(&self, topic: &Name) -> SetId {
        self.sets.set_of(topic)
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

    /// Adds a shard without logs, which sends the multicast lines.
    #[must_use]
    pub fn with_multicast(self) -> Self {
        Self { has_multicast: true, ..self }
    }

    /// The shard of the multicast lines.
    pub fn multicast(&self) -> Option<ShardId> {
        let before = self.shards + self.adapter().into_iter().chain(self.relay()).count();
        self.has_multicast.then_some(ShardId(before as u16))
    }

    /// Adds a last shard without logs, for the gateway.
    #[must_use]
    pub fn with_gateway(self) -> Self {
        Self { has_gateway: true, ..self }
    }

    /// The gateway's shard.
    pub fn gateway(&self) -> Option<ShardId> {
        let others = [self.adapter(), self.relay(), self.multicast()];
        let before = self.shards + others.iter().flatten().count();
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
        relay.unwrap_or(ShardId(log.0 % self.logs as u16 % self.shards as u16))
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
        self.set_of(topic).log(self.index_of(topic), self.logs)
    }

    /// The log that stores the wills for a topic. It is on the topic's shard, and outlives a table in memory.
    pub(crate) fn log_of_wills(&self, topic: &Name) -> LogId {
        SetId::DEFAULT.log(self.index_of(topic), self.logs)
    }

    /// The log of a topic that an earlier placement gave `log`.
    pub(crate) fn log_beside(&self, log: LogId, topic: &Name) -> LogId {
        self.set_of(topic).log(self.index_of_log(log), self.logs)
    }

    fn index_of(&self, topic: &Name) -> usize {
        let key = topic.source_key();
        let is_match = |(pattern, _): &&(Pattern, LogId)| pattern.matches(Name::in_key(key));
        let pinned = || self.pins.iter().find(is_match).map(|(_, log)| usize::from(log.0));
        let hashed = || (xxh3_64(key.as_bytes()) % self.logs as u64) as usize;
        self.overrides.get(key).copied().or_else(pinned).unwrap_or_else(hashed)
    }

    fn index_of_log(&self, log: LogId) -> usize {
        usize::from(log.0) % self.logs
    }

    /// The logs that store a subscription to these topics, in order.
    pub fn logs_of(&self, topics: &Topics) -> Vec<LogId> {
        match topics.single() {
            Some(topic) => vec![self.log_of(topic)],
            None => self.logs_in(self.sets.subscribing(topics)).collect(),
        }
    }

    /// The logs that these topics may be in, in order.
    pub fn logs_holding(&self, topics: &Topics) -> Vec<LogId> {
        match topics.single() {
            Some(topic) => vec![self.log_of(topic)],
            None => self.logs_in(self.sets.holding(topics)).collect(),
        }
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
        self.open_sets.contains(SetId::of(log, self.logs))
    }

    /// Every log, in order. The numbers have gaps where a table has been removed.
    pub fn logs(&self) -> impl Iterator<Item = LogId> + use<> {
        self.logs_in(self.open_sets)
    }

    pub(crate) fn log_after(&self, log: LogId) -> Option<LogId> {
        self.logs().find(|next| *next > log)
    }

    fn logs_in(&self, sets: SetMask) -> impl Iterator<Item = LogId> + use<> {
        let logs = self.logs;
        sets.iter().flat_map(move |set| set.logs(logs))
    }

    /// Every shard, in order.
    pub fn shards(&self) -> impl Iterator<Item = ShardId> + use<> {
        let own = (0..self.shards as u16).map(ShardId);
        own.chain(self.adapter()).chain(self.relay()).chain(self.multicast()).chain(self.gateway())
    }

    /// The shards that have clients, or feeds of their own.
    pub fn client_shards(&self) -> impl Iterator<Item = ShardId> + use<> {
        (0..self.shards as u16).map(ShardId).chain(self.multicast()).chain(self.gateway())
    }
}
