//! What the caller tells a compaction about its topics.
//!
//! The caller only appends to lists. Grouping and sorting them is left to the helper thread.

use std::ops::RangeInclusive;
use std::sync::Arc;

use foldhash::HashMap;

use crate::Offset;

/// The events that compaction must keep, and those that it must treat apart. All others compete
/// for their topic's fair share.
#[derive(Debug, Default)]
pub struct RetainSet {
    entries: List<(Arc<str>, Entry)>,
    owners: List<(u64, u64)>,
}

/// A list in chunks, so that the caller never waits for all of it to be copied.
#[derive(Debug)]
struct List<T>(Vec<Vec<T>>);

impl<T> Default for List<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> List<T> {
    const CHUNK_LEN: usize = 1024;

    fn push(&mut self, item: T) {
        match self.0.last_mut() {
            Some(last) if last.len() < Self::CHUNK_LEN => last.push(item),
            _ => self.0.push(vec![item]),
        }
    }

    fn len(&self) -> usize {
        self.0.last().map_or(0, |last| (self.0.len() - 1) * Self::CHUNK_LEN + last.len())
    }

    fn into_items(self) -> impl Iterator<Item = T> {
        self.0.into_iter().flatten()
    }
}

#[derive(Debug)]
enum Entry {
    Range(u64, u64),
    Event(u64),
    DeadLetters(u64, u64),
    DeletedThrough(u64),
}

impl RetainSet {
    /// Keeps the events with these offsets, which are somebody's backlog.
    pub fn add_range(&mut self, topic: &Arc<str>, offsets: RangeInclusive<Offset>) {
        self.entries.push((Arc::clone(topic), Entry::Range(offsets.start().0, offsets.end().0)));
    }

    /// Keeps one event.
    pub fn add_event(&mut self, topic: &Arc<str>, offset: Offset) {
        self.entries.push((Arc::clone(topic), Entry::Event(offset.0)));
    }

    /// Keeps these dead letters until their age, as far as they fit in their owners' shares. Their
    /// topic has no share of its own.
    pub fn add_dead_letters(&mut self, topic: &Arc<str>, offsets: RangeInclusive<Offset>) {
        let entry = Entry::DeadLetters(offsets.start().0, offsets.end().0);
        self.entries.push((Arc::clone(topic), entry));
    }

    /// Says whose share holds the dead letters of a group. A group without an owner counts as gone.
    pub fn add_owner(&mut self, group: u64, owner: u64) {
        self.owners.push((group, owner));
    }

    /// Leaves a topic's events up to this offset out of its fair share.
    pub fn add_deleted(&mut self, topic: &Arc<str>, through: Offset) {
        self.entries.push((Arc::clone(topic), Entry::DeletedThrough(through.0)));
    }

    pub(super) fn len(&self) -> usize {
        self.entries.len() + self.owners.len()
    }

    pub(super) fn into_rules(self) -> Rules {
        let mut topics = HashMap::<_, TopicRules>::default();
        for (topic, entry) in self.entries.into_items() {
            let rules = topics.entry(topic).or_default();
            match entry {
                Entry::Range(first, last) => rules.backlog.0.push((first, last)),
                Entry::Event(offset) => rules.events.0.push((offset, offset)),
                Entry::DeadLetters(first, last) => rules.dead_letters.0.push((first, last)),
                Entry::DeletedThrough(offset) => {
                    rules.deleted_through = offset.max(rules.deleted_through)
                }
            }
        }
        for TopicRules { backlog, events, dead_letters, .. } in topics.values_mut() {
            [backlog, events, dead_letters].into_iter().for_each(Offsets::merge);
        }
        Rules { topics, owners: self.owners.into_items().collect() }
    }
}

/// A [`RetainSet`] in the form in which it is looked up.
pub(super) struct Rules {
    pub(super) topics: HashMap<Arc<str>, TopicRules>,
    pub(super) owners: HashMap<u64, u64>,
}

#[derive(Default)]
pub(super) struct TopicRules {
    pub(super) backlog: Offsets,
    pub(super) events: Offsets,
    pub(super) dead_letters: Offsets,
    pub(super) deleted_through: u64,
}

/// The first and the last offset of each range. Once merged, they are in order and do not overlap.
#[derive(Default)]
pub(super) struct Offsets(Vec<(u64, u64)>);

impl Offsets {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The ranges that reach `offset` or lie beyond it.
    pub(super) fn reaching(&self, offset: u64) -> &[(u64, u64)] {
        &self.0[self.0.partition_point(|(_, last)| *last < offset)..]
    }

    /// Merges ranges that overlap or touch, as those of many groups on one topic do.
    fn merge(&mut self) {
        self.0.sort_unstable();
        self.0.dedup_by(|(first, last), (_, earlier_last)| {
            let overlaps = *first <= earlier_last.saturating_add(1);
            if overlaps {
                *earlier_last = (*earlier_last).max(*last);
            }
            overlaps
        });
    }
}
