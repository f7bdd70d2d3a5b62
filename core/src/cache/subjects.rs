//! What is known of each subject of one log. It holds where events are, never their bytes.

use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::ops::{Index, IndexMut};

use foldhash::fast::RandomState;
use hashbrown::HashTable;
use millrace_wal::{Offset, Position};
use slab::Slab;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SubjectId(u32);

/// An event in the log. The default stands for none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Held {
    /// The end of its frame.
    pub(super) position: Position,
    pub(super) offset: Offset,
    pub(super) time_ms: u64,
}

impl Held {
    pub(super) fn is_some(&self) -> bool {
        self.position != Position::default()
    }
}

pub(super) struct Subject {
    /// Empty for the events that have none.
    pub(super) name: Box<str>,
    topic: u32,
    pub(super) snapshot_json_len: u32,
    pub(super) snapshot: Held,
    pub(super) newest: Held,
    /// Its history is its events beyond this, and there is no hole in it.
    pub(super) history_from: Position,
    /// Its history but the newest, oldest first.
    #[expect(clippy::box_collection, reason = "a subject with one event pays for a pointer only")]
    pub(super) older: Option<Box<VecDeque<Held>>>,
}

const _: () = assert!(size_of::<Subject>() == 88);

impl Subject {
    pub(super) fn topic(&self) -> usize {
        self.topic as usize
    }

    /// Whether the event at `position` is its newest or its snapshot.
    pub(super) fn is_current(&self, position: Position) -> bool {
        position == self.newest.position || position == self.snapshot.position
    }

    pub(super) fn history_len(&self) -> usize {
        self.older.as_ref().map_or(0, |older| older.len())
            + usize::from(self.newest.position > self.history_from)
    }

    /// Its history, by number from the oldest.
    pub(super) fn history(&self, index: usize) -> Held {
        *self.older.as_ref().and_then(|older| older.get(index)).unwrap_or(&self.newest)
    }

    /// How much of its history lies at or before `position`.
    pub(super) fn history_through(&self, position: Position) -> usize {
        match &self.older {
            _ if self.newest.position <= position => self.history_len(),
            Some(older) => older.partition_point(|held| held.position <= position),
            None => 0,
        }
    }
}

#[derive(Default)]
pub(super) struct Subjects {
    slots: Slab<Subject>,
    /// With each one's hash, so that growing reads no names.
    by_name: HashTable<(SubjectId, u32)>,
    hasher: RandomState,
}

/// The table takes its tag from the high bits and its slot from the low ones.
fn spread(hash: u32) -> u64 {
    u64::from(hash) << 32 | u64::from(hash)
}

impl Subjects {
    pub(super) fn len(&self) -> usize {
        self.slots.len()
    }

    pub(super) fn get(&self, id: SubjectId) -> Option<&Subject> {
        self.slots.get(id.0 as usize)
    }

    pub(super) fn find(&self, topic: usize, name: &str) -> Option<SubjectId> {
        let is_it =
            |(id, _): &(SubjectId, u32)| self[*id].topic() == topic && *self[*id].name == *name;
        self.by_name.find(spread(self.hash(topic, name)), is_it).map(|(id, _)| *id)
    }

    /// Adds a subject that has no events yet.
    pub(super) fn insert(&mut self, topic: usize, name: &str, history_from: Position) -> SubjectId {
        let id = SubjectId(self.slots.insert(Subject {
            name: name.into(),
            topic: topic as u32,
            snapshot_json_len: 0,
            snapshot: Held::default(),
            newest: Held::default(),
            history_from,
            older: None,
        }) as u32);
        let hash = self.hash(topic, name);
        self.by_name.insert_unique(spread(hash), (id, hash), |(_, hash)| spread(*hash));
        id
    }

    pub(super) fn remove(&mut self, id: SubjectId) -> Subject {
        let subject = self.slots.remove(id.0 as usize);
        let hash = spread(self.hash(subject.topic(), &subject.name));
        self.by_name
            .find_entry(hash, |(other, _)| *other == id)
            .expect("a subject is listed")
            .remove();
        subject
    }

    fn hash(&self, topic: usize, name: &str) -> u32 {
        self.hasher.hash_one((topic, name)) as u32
    }
}

impl Index<SubjectId> for Subjects {
    type Output = Subject;

    fn index(&self, id: SubjectId) -> &Subject {
        &self.slots[id.0 as usize]
    }
}

impl IndexMut<SubjectId> for Subjects {
    fn index_mut(&mut self, id: SubjectId) -> &mut Subject {
        &mut self.slots[id.0 as usize]
    }
}
