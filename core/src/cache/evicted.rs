//! The subjects whose snapshots were dropped for lack of room, and that have had no event since.
//!
//! A topic's snapshot is whole again once each of them has been published, deleted or expired. Only
//! their hashes are kept, since the point of dropping them was to make room. A topic whose hashes do not
//! fit, or whose snapshots were turned off, only remembers that it lacks some subjects.

use std::collections::{BTreeMap, BTreeSet, btree_set};

use millrace_wal::{Offset, Position, record};
use xxhash_rust::xxh3::xxh3_64;

use super::subjects::Location;
use crate::{LOOKUP_WORK, Slice, Stats, Step};

/// The most hashes in a log, however much memory there is, since each checkpoint lists them.
const SUBJECTS_MAX: u64 = 1 << 20;
/// What a hash takes in a tree whose nodes are half full.
const HASH_BYTES: u64 = 24;
/// How many hashes are freed for the work of one lookup.
const FREED_PER_STEP: usize = 32;

#[derive(Default)]
pub(crate) struct Evicted {
    topics: BTreeMap<usize, Missing>,
    /// The same topics, by their `listed_at`.
    by_age: BTreeSet<(Position, usize)>,
    subjects: usize,
    subjects_max: usize,
    /// The topics that have become whole since [`Self::pop_whole`] was last called.
    whole: BTreeSet<usize>,
    /// The hashes that are no longer needed, and too many to free at once.
    discarded: Vec<btree_set::IntoIter<u64>>,
}

#[derive(Default)]
struct Missing {
    subjects: BTreeSet<u64>,
    /// The topic lacks subjects whose hashes were not kept, and so `subjects` is empty.
    has_others: bool,
    /// The last snapshot that was dropped.
    newest: Location,
    /// The position of `newest` or of an earlier one, since `by_age` is corrected only when it is read.
    listed_at: Position,
}

fn hash(subject: &str) -> u64 {
    xxh3_64(subject.as_bytes())
}

impl Evicted {
    pub(super) fn set_bytes_max(&mut self, bytes: u64) {
        self.subjects_max = (bytes / HASH_BYTES).min(SUBJECTS_MAX) as usize;
    }

    pub(super) fn add(&mut self, topic: usize, subject: &str, snapshot: Location) {
        self.extend(topic, &[hash(subject)], false, snapshot);
    }

    /// Notes an event that would have been a snapshot. Returns whether its topic was whole until now.
    pub(super) fn add_unnamed(&mut self, topic: usize, event: Location) -> bool {
        let count = self.topics.len();
        self.extend(topic, &[], true, event);
        self.topics.len() > count
    }

    fn extend(&mut self, topic: usize, hashes: &[u64], has_others: bool, newest: Location) {
        let missing = self.topics.entry(topic).or_insert_with(|| {
            self.by_age.insert((newest.position, topic));
            Missing { listed_at: newest.position, ..Missing::default() }
        });
        if newest.position > missing.newest.position {
            missing.newest = newest;
        }
        missing.has_others |= has_others || self.subjects + hashes.len() > self.subjects_max;
        if !missing.has_others {
            self.subjects += hashes.iter().filter(|hash| missing.subjects.insert(**hash)).count();
        } else if !missing.subjects.is_empty() {
            let hashes = std::mem::take(&mut missing.subjects);
            self.discard(hashes);
        }
    }

    fn discard(&mut self, hashes: BTreeSet<u64>) {
        self.subjects -= hashes.len();
        if hashes.len() > FREED_PER_STEP {
            self.discarded.push(hashes.into_iter());
        }
    }

    pub(super) fn free_discarded(&mut self, slice: Slice, stats: &Stats) -> Step {
        while let Some(hashes) = self.discarded.last_mut() {
            if slice.is_over(stats) {
                return Step::More;
            }
            stats.charge(LOOKUP_WORK);
            if hashes.nth(FREED_PER_STEP).is_none() {
                self.discarded.pop();
            }
        }
        Step::Done
    }

    /// Notes that an event has set or deleted a subject's snapshot.
    pub(super) fn remove(&mut self, topic: usize, subject: &str) {
        let Some(missing) = self.topics.get_mut(&topic) else { return };
        self.subjects -= usize::from(missing.subjects.remove(&hash(subject)));
        if missing.subjects.is_empty() && !missing.has_others {
            self.remove_topic(topic, Offset(u64::MAX));
        }
    }

    /// Counts a topic as whole again if all that it lacks lies at or before `through`, up to which its
    /// snapshots would be gone by now in any case.
    pub(crate) fn remove_topic(&mut self, topic: usize, through: Offset) {
        if self.topics.get(&topic).is_some_and(|missing| missing.newest.offset <= through) {
            let missing = self.topics.remove(&topic).expect("it was just found");
            self.by_age.remove(&(missing.listed_at, topic));
            self.discard(missing.subjects);
            self.whole.insert(topic);
        }
    }

    pub(crate) fn pop_whole(&mut self) -> Option<usize> {
        self.whole.pop_first()
    }

    /// Whether a topic may lack this subject or, if none is given, lacks any.
    pub(crate) fn lacks(&self, topic: usize, subject: Option<&str>) -> bool {
        self.topics.get(&topic).is_some_and(|missing| {
            missing.has_others || subject.is_none_or(|it| missing.subjects.contains(&hash(it)))
        })
    }

    pub(crate) fn topics(&self) -> impl ExactSizeIterator<Item = usize> {
        self.topics.keys().copied()
    }

    /// Visits the topics whose last lost snapshot `is_old`, with that snapshot's offset.
    pub(super) fn visit_expired(
        &mut self,
        is_old: impl Fn(Location) -> bool,
        slice: Slice,
        stats: &Stats,
        mut visit: impl FnMut(usize, Offset),
    ) -> Step {
        let mut from = (Position::default(), 0);
        while let Some(&(position, topic)) = self.by_age.range(from..).next() {
            if slice.is_over(stats) {
                return Step::More;
            }
            stats.charge(2 * LOOKUP_WORK);
            let missing = self.topics.get_mut(&topic).expect("a listed topic lacks subjects");
            if position != missing.newest.position {
                missing.listed_at = missing.newest.position;
                self.by_age.remove(&(position, topic));
                self.by_age.insert((missing.listed_at, topic));
            } else if is_old(missing.newest) {
                visit(topic, missing.newest.offset);
                from = (position, topic + 1);
            } else {
                break;
            }
        }
        Step::Done
    }

    /// A checkpoint record with up to `max` hashes of one topic from `from` on, and where to go on.
    pub(crate) fn checkpoint_slice(
        &self,
        from: (usize, u64),
        max: usize,
        key_of: impl FnOnce(usize) -> String,
    ) -> Option<(record::SubjectsEvicted, (usize, u64))> {
        let (&topic, missing) = self.topics.range(from.0..).next()?;
        let mut hashes =
            missing.subjects.range(if topic == from.0 { from.1 } else { 0 }..).copied();
        let Location { position, offset, time_ms } = missing.newest;
        let record = record::SubjectsEvicted {
            topic: key_of(topic),
            subjects: hashes.by_ref().take(max).collect(),
            has_others: missing.has_others,
            offset: offset.0,
            position: position.0,
            time_ms,
        };
        Some((record, hashes.next().map_or((topic + 1, 0), |hash| (topic, hash))))
    }

    pub(crate) fn restore(&mut self, topic: usize, stored: &record::SubjectsEvicted) {
        let (position, offset) = (Position(stored.position), Offset(stored.offset));
        let newest = Location { position, offset, time_ms: stored.time_ms };
        self.extend(topic, &stored.subjects, stored.has_others, newest);
    }
}
