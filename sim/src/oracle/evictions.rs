//! Checks that snapshots are evicted only for lack of room, and from the topic that holds the most.

use std::collections::BTreeMap;

use millrace_core::{Config, Name, Offset};

#[derive(Default)]
struct TopicSnapshots {
    /// What each snapshot counts against `snapshot.size`.
    sizes: BTreeMap<Offset, u64>,
    bytes: u64,
    evicted_through: Offset,
}

/// The snapshots of one log.
#[derive(Default)]
pub(super) struct Evictions {
    /// Known only for a set of one log. Others report their use to each other with a delay.
    bytes_max: Option<u64>,
    topics: BTreeMap<Name, TopicSnapshots>,
}

impl Evictions {
    pub(super) fn new(config: &Config) -> Self {
        Self { bytes_max: (config.logs == 1).then_some(config.snapshot_bytes), ..Self::default() }
    }

    pub(super) fn clear(&mut self) {
        self.topics.clear();
    }

    pub(super) fn add(&mut self, topic: &Name, offset: Offset, bytes: u64) {
        let snapshots = self.topics.entry(topic.clone()).or_default();
        snapshots.sizes.insert(offset, bytes);
        snapshots.bytes += bytes;
    }

    pub(super) fn remove(&mut self, topic: &Name, offset: Offset) {
        if let Some(snapshots) = self.topics.get_mut(topic) {
            snapshots.bytes -= snapshots.sizes.remove(&offset).unwrap_or(0);
        }
    }

    /// Checks a record that is about to evict a topic's snapshots up to `through`.
    pub(super) fn check(&self, topic: &Name, through: Offset) {
        let TopicSnapshots { sizes, .. } = &self.topics[topic];
        assert!(sizes.contains_key(&through), "event {through} of {topic:?} is no snapshot");
        // The last of them must still have been needed, and its topic still among the largest.
        let freed: u64 = sizes.range(..through).map(|(_, bytes)| bytes).sum();
        let held = self.topics[topic].bytes - freed;
        let others = || self.topics.iter().filter(|it| it.0 != topic).map(|it| it.1.bytes);
        let largest = others().max().unwrap_or(0);
        assert!(held * 17 / 16 >= largest, "{topic:?} pays with {held} bytes, beside {largest}");
        let total = held + others().sum::<u64>();
        assert!(self.bytes_max.is_none_or(|max| total > max), "{topic:?} pays though {total} fit");
    }

    pub(super) fn drop_through(&mut self, topic: &Name, through: Offset, is_eviction: bool) {
        let Some(snapshots) = self.topics.get_mut(topic) else { return };
        while let Some(oldest) = snapshots.sizes.first_entry().filter(|it| *it.key() <= through) {
            snapshots.bytes -= oldest.remove();
        }
        if is_eviction {
            snapshots.evicted_through = through;
        }
    }

    pub(super) fn is_evicted(&self, topic: &Name, snapshot: Offset) -> bool {
        self.topics.get(topic).is_some_and(|it| snapshot <= it.evicted_through)
    }

    pub(super) fn has_any(&self) -> bool {
        self.topics.values().any(|it| it.evicted_through > Offset(0))
    }
}
