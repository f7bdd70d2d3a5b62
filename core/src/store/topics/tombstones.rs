//! What a log remembers of its removed topics, so that no name ever has the same offset twice.
//!
//! The last few thousand are remembered by name. Of the others only the highest offset is kept, and
//! every topic that is not remembered starts above that. Lite topics come and go all the time and show
//! clients no offsets, so they are never remembered by name, and have a highest offset of their own.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use millrace_wal::record::{RemovedTopics, TopicRemoved};
use millrace_wal::{Offset, Position};

use crate::Name;

const NAMES_MAX: usize = 4096;

#[derive(Clone, Copy, Default)]
pub(crate) struct Tombstone {
    /// The topic's last offset.
    pub(crate) through: Offset,
    /// A reader below this position has not seen the deletion.
    pub(crate) position: Position,
}

impl Tombstone {
    fn new(through: u64, position: u64) -> Self {
        Self { through: Offset(through), position: Position(position) }
    }

    fn cover(&mut self, other: Self) {
        self.through = self.through.max(other.through);
        self.position = self.position.max(other.position);
    }
}

#[derive(Default)]
pub(crate) struct Tombstones {
    by_name: BTreeMap<Name, Tombstone>,
    by_position: BTreeSet<(Position, Name)>,
    /// It covers all that are no longer remembered by name.
    forgotten: Tombstone,
    lite_through: Offset,
}

impl Tombstones {
    pub(crate) fn get(&self, topic: &Name) -> Option<Tombstone> {
        self.by_name.get(topic).copied()
    }

    pub(crate) fn forgotten(&self) -> Tombstone {
        self.forgotten
    }

    /// The topics whose deletion a reader at `position` has not seen.
    pub(crate) fn after(&self, position: Position) -> impl Iterator<Item = &Name> {
        let later = self.by_position.iter().rev().take_while(move |(at, _)| *at > position);
        later.map(|(_, topic)| topic)
    }

    /// The tombstones in the order of their names, from the first or after a name.
    pub(crate) fn beyond(&self, after: Option<&Name>) -> impl Iterator<Item = (&Name, &Tombstone)> {
        let start = after.map_or(Bound::Unbounded, Bound::Excluded);
        self.by_name.range::<Name, _>((start, Bound::Unbounded))
    }

    /// No earlier topic of this name has had an offset above this one.
    pub(super) fn used_through(&self, topic: &Name) -> Offset {
        match topic.is_internal() {
            true if topic.is_lite() && topic.is_private() => self.lite_through,
            true => Offset(0),
            false => self.get(topic).unwrap_or(self.forgotten).through,
        }
    }

    pub(super) fn add(&mut self, record: &TopicRemoved) {
        let topic = Name::from_key(&record.topic);
        let new = Tombstone::new(record.through, record.position);
        if topic.is_lite() {
            self.lite_through = self.lite_through.max(new.through);
        } else if !topic.is_internal() && new.through > Offset(0) {
            let tombstone = self.by_name.entry(topic.clone()).or_default();
            self.by_position.remove(&(tombstone.position, topic.clone()));
            tombstone.cover(new);
            self.by_position.insert((tombstone.position, topic));
        }
        if self.by_name.len() > NAMES_MAX {
            let (_, oldest) = self.by_position.pop_first().expect("there are many");
            self.forgotten.cover(self.by_name.remove(&oldest).expect("it was listed"));
        }
    }

    /// A checkpoint record with up to `max` of the names beyond `after`, and where to go on. The last
    /// record covers whatever was forgotten before the others came to it.
    pub(crate) fn checkpoint_slice(
        &self,
        after: Option<&Name>,
        max: usize,
    ) -> (Option<RemovedTopics>, Option<Name>) {
        let slice = Vec::from_iter(self.beyond(after).take(max));
        let topics = slice.iter().map(|(topic, it)| TopicRemoved {
            topic: topic.key().to_string(),
            through: it.through.0,
            position: it.position.0,
        });
        let record = RemovedTopics {
            topics: topics.collect(),
            others_through: self.forgotten.through.0,
            others_position: self.forgotten.position.0,
            lite_through: self.lite_through.0,
        };
        let is_needed = !self.by_name.is_empty() || self.lite_through > Offset(0);
        (is_needed.then_some(record), slice.get(max - 1).map(|(topic, _)| (*topic).clone()))
    }

    pub(super) fn restore(&mut self, record: &RemovedTopics) {
        record.topics.iter().for_each(|removed| self.add(removed));
        self.forgotten.cover(Tombstone::new(record.others_through, record.others_position));
        self.lite_through = self.lite_through.max(Offset(record.lite_through));
    }

    /// A salvage shortens the log, and no reader could ever pass a position beyond its end.
    pub(super) fn finish_replay(&mut self, tail: Position) {
        for tombstone in self.by_name.values_mut().chain([&mut self.forgotten]) {
            tombstone.position = tombstone.position.min(tail);
        }
        self.by_position =
            self.by_name.iter().map(|(name, it)| (it.position, name.clone())).collect();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_offset_is_used_twice_however_many_topics_are_removed() {
        let (mut rng, mut tombstones) = (fastrand::Rng::with_seed(1), Tombstones::default());
        let mut heads = BTreeMap::new();
        for position in 1..30_000 {
            let topic = Name::from_key(&rng.usize(..2 * NAMES_MAX).to_string());
            let start = tombstones.used_through(&topic).0;
            let through = start + rng.u64(1..100);
            let head = heads.insert(topic.clone(), through).unwrap_or(0);
            assert!(start >= head && (start == head || position > NAMES_MAX as u64));
            tombstones.add(&TopicRemoved { topic: topic.key().to_string(), through, position });
            if position % 5000 == 0 {
                let (mut restored, mut after) = (Tombstones::default(), None);
                loop {
                    let (record, next) = tombstones.checkpoint_slice(after.as_ref(), 100);
                    restored.restore(&record.unwrap());
                    let Some(next) = next else { break };
                    after = Some(next);
                }
                tombstones = restored;
            }
        }
        assert_eq!(
            (tombstones.by_name.len(), tombstones.by_position.len()),
            (NAMES_MAX, NAMES_MAX)
        );
    }
}
