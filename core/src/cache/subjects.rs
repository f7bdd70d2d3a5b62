//! What is known of each subject of one log. It holds where events are, never their bytes.

use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::ops::{Index, IndexMut};

use foldhash::fast::RandomState;
use millrace_wal::{Offset, Position, record};

use crate::tables::{ChunkedSlab, HashIndex};

/// About what a snapshot takes in the log beside its JSON.
const SNAPSHOT_OVERHEAD_BYTES: u64 = 160;

/// About what a subject takes beside its name: its slot, its place in the index, the allocation of its
/// name, and its entries in two lists, with the slack of each.
const SUBJECT_BYTES: u64 = 176;

/// Says that an event has deleted the subject's snapshot.
pub(super) const DELETED: u32 = u32::MAX;
/// Says that events which are not retained have followed that one.
const DELETION_HIDDEN: u32 = u32::MAX - 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SubjectId(u32);

impl SubjectId {
    pub(super) fn at(index: usize) -> Self {
        Self(index as u32)
    }

    pub(super) fn index(self) -> usize {
        self.0 as usize
    }
}

/// Where an event is in the log. The default stands for no event.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Location {
    /// The end of the event's frame.
    pub(super) position: Position,
    pub(super) offset: Offset,
    pub(super) time_ms: u64,
}

impl Location {
    pub(super) fn is_some(&self) -> bool {
        self.position != Position::default()
    }
}

pub(crate) struct Subject {
    /// Empty for the events that have no subject.
    name: Box<str>,
    topic: u32,
    /// Without a snapshot, it is [`DELETED`], [`DELETION_HIDDEN`] or zero.
    snapshot_json_len: u32,
    snapshot: Location,
    newest: Location,
    /// The history is all of the subject's events beyond this position.
    history_from: Position,
    /// The history without `newest`, oldest first.
    #[expect(clippy::box_collection, reason = "a subject with one event pays for a pointer only")]
    older: Option<Box<VecDeque<Location>>>,
}

const _: () = assert!(size_of::<Subject>() == 88);

impl Subject {
    pub(super) fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn topic(&self) -> usize {
        self.topic as usize
    }

    pub(super) fn newest(&self) -> Location {
        self.newest
    }

    pub(super) fn snapshot(&self) -> Location {
        self.snapshot
    }

    pub(crate) fn snapshot_offset(&self) -> Offset {
        self.snapshot.offset
    }

    /// Notes an event that is not retained.
    pub(super) fn hide_deletion(&mut self) {
        self.snapshot_json_len = self.snapshot_json_len.min(DELETION_HIDDEN);
    }

    /// Whether its snapshot has been deleted by another event than its newest.
    pub(super) fn has_hidden_deletion(&self) -> bool {
        self.snapshot_json_len == DELETION_HIDDEN
    }

    /// What the snapshot counts towards `snapshot.size`.
    pub(super) fn snapshot_bytes(&self) -> u64 {
        u64::from(self.snapshot.is_some())
            * (u64::from(self.snapshot_json_len) + SNAPSHOT_OVERHEAD_BYTES)
    }

    /// The memory that the subject takes without its history.
    pub(super) fn memory_bytes(&self) -> u64 {
        SUBJECT_BYTES + self.name.len() as u64
    }

    pub(crate) fn snapshot_record(&self) -> record::Snapshot {
        let Location { position, offset, time_ms } = self.snapshot;
        let (subject, json_len) = (self.name.to_string(), self.snapshot_json_len);
        record::Snapshot { subject, offset: offset.0, position: position.0, time_ms, json_len }
    }

    pub(super) fn replace_snapshot(&mut self, new: Location, json_len: u32) -> Location {
        self.snapshot_json_len = json_len;
        std::mem::replace(&mut self.snapshot, new)
    }

    /// Adds an event, and returns the one that was the newest.
    pub(super) fn push(&mut self, new: Location) -> Location {
        let previous = std::mem::replace(&mut self.newest, new);
        if previous.position > self.history_from {
            self.older.get_or_insert_default().push_back(previous);
        }
        previous
    }

    /// Drops the oldest event of the history.
    pub(super) fn pop_oldest(&mut self) {
        self.history_from = self.history(0).position;
        if let Some(older) = &mut self.older {
            older.pop_front();
            older.shrink_to(4 * older.len());
        }
        self.older.take_if(|older| older.is_empty());
    }

    /// Notes an event from before the replay. It is in no history, even if later events are.
    pub(super) fn start_after(&mut self, event: Location) {
        if !self.newest.is_some() {
            self.newest = event;
        }
        self.history_from = self.history_from.max(event.position);
    }

    pub(super) fn history_from(&self) -> Position {
        self.history_from
    }

    /// Whether the event at `position` is the newest or the snapshot.
    pub(super) fn is_current(&self, position: Position) -> bool {
        position == self.newest.position || position == self.snapshot.position
    }

    pub(super) fn history_len(&self) -> usize {
        self.older.as_ref().map_or(0, |older| older.len())
            + usize::from(self.newest.position > self.history_from)
    }

    /// An event of the history, where index 0 is the oldest.
    pub(super) fn history(&self, index: usize) -> Location {
        *self.older.as_ref().and_then(|older| older.get(index)).unwrap_or(&self.newest)
    }

    /// How many events of the history lie at or before `position`.
    pub(super) fn history_through(&self, position: Position) -> usize {
        match &self.older {
            _ if self.newest.position <= position => self.history_len(),
            Some(older) => older.partition_point(|location| location.position <= position),
            None => 0,
        }
    }
}

#[derive(Default)]
pub(super) struct Subjects {
    slots: ChunkedSlab<Subject>,
    by_name: HashIndex,
    hasher: RandomState,
}

impl Subjects {
    pub(super) fn len(&self) -> usize {
        self.slots.len()
    }

    pub(super) fn get(&self, id: SubjectId) -> Option<&Subject> {
        self.slots.get(id.0)
    }

    /// The subject, if its snapshot is the event at `position`.
    pub(super) fn with_snapshot_at(&self, id: SubjectId, position: Position) -> Option<&Subject> {
        self.get(id).filter(|subject| subject.snapshot.position == position)
    }

    /// An id is reused only when all of its subject's history has expired, and the next subject's
    /// history starts beyond that, so a stale id gives the right answer too.
    pub(super) fn is_in_history(&self, id: SubjectId, position: Position) -> bool {
        self.get(id).is_some_and(|subject| position > subject.history_from)
    }

    pub(super) fn find(&self, topic: usize, name: &str) -> Option<SubjectId> {
        // An empty string points to no page, and `memcmp` then takes 100 ns on a processor with AVX-512.
        let is_named = |own: &str| if name.is_empty() { own.is_empty() } else { own == name };
        let is_match = |id| self.slots[id].topic() == topic && is_named(&self.slots[id].name);
        self.by_name.find(self.hash(topic, name), is_match).map(SubjectId)
    }

    /// Adds a subject that has no events yet.
    pub(super) fn insert(&mut self, topic: usize, name: &str, history_from: Position) -> SubjectId {
        let id = self.slots.insert(Subject {
            name: name.into(),
            topic: topic as u32,
            snapshot_json_len: 0,
            snapshot: Location::default(),
            newest: Location::default(),
            history_from,
            older: None,
        });
        self.by_name.insert(self.hash(topic, name), id);
        SubjectId(id)
    }

    pub(super) fn remove(&mut self, id: SubjectId) -> Subject {
        let subject = self.slots.remove(id.0);
        self.by_name.remove(self.hash(subject.topic(), &subject.name), id.0);
        subject
    }

    fn hash(&self, topic: usize, name: &str) -> u32 {
        self.hasher.hash_one((topic, name)) as u32
    }
}

impl Index<SubjectId> for Subjects {
    type Output = Subject;

    fn index(&self, id: SubjectId) -> &Subject {
        &self.slots[id.0]
    }
}

impl IndexMut<SubjectId> for Subjects {
    fn index_mut(&mut self, id: SubjectId) -> &mut Subject {
        &mut self.slots[id.0]
    }
}
