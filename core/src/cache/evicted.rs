//! The subjects whose snapshots were dropped for lack of room, and that have had no event since.
//!
//! A topic's snapshot is whole again once each of them has been published, deleted or expired. Only
//! their hashes are kept, since the point of dropping them was to make room.

use std::collections::{BTreeMap, BTreeSet};

use millrace_wal::{Offset, Position, record};
use xxhash_rust::xxh3::xxh3_64;

use super::subjects::Location;

/// Beyond this many hashes in a log, a topic only remembers that it lacks some subjects.
const SUBJECTS_MAX: usize = 1 << 20;

#[derive(Default)]
pub(crate) struct Evicted {
    topics: BTreeMap<usize, Missing>,
    /// The same topics, by their `newest`.
    by_age: BTreeSet<(Position, usize)>,
    subjects: usize,
}

#[derive(Default)]
struct Missing {
    subjects: BTreeSet<u64>,
    /// The topic lacks further subjects, whose hashes were not kept.
    has_others: bool,
    /// The last snapshot that was dropped.
    newest: Location,
}

fn hash(subject: &str) -> u64 {
    xxh3_64(subject.as_bytes())
}

impl Evicted {
    pub(super) fn add(&mut self, topic: usize, subject: &str, snapshot: Location) {
        self.extend(topic, [hash(subject)], false, snapshot);
    }

    fn extend(
        &mut self,
        topic: usize,
        hashes: impl IntoIterator<Item = u64>,
        has_others: bool,
        newest: Location,
    ) {
        let missing = self.topics.entry(topic).or_default();
        missing.has_others |= has_others;
        for hash in hashes {
            match self.subjects < SUBJECTS_MAX {
                true => self.subjects += usize::from(missing.subjects.insert(hash)),
                false => missing.has_others = true,
            }
        }
        if newest.position > missing.newest.position {
            self.by_age.remove(&(std::mem::replace(&mut missing.newest, newest).position, topic));
            self.by_age.insert((newest.position, topic));
        }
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
            self.by_age.remove(&(missing.newest.position, topic));
            self.subjects -= missing.subjects.len();
        }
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

    /// Each topic with the last snapshot that it lost, oldest first.
    pub(super) fn oldest(&self) -> impl Iterator<Item = (usize, Location)> {
        self.by_age.iter().map(|(_, topic)| (*topic, self.topics[topic].newest))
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
        self.extend(topic, stored.subjects.iter().copied(), stored.has_others, newest);
    }
}
