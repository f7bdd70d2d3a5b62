//! A checkpoint writes all state into the log again, a slice in each turn, so that a start need not
//! read what came before it.

use std::ops::Bound;

use millrace_wal::record::{self, Record, Span};
use millrace_wal::{Offset, Position};

use crate::Name;
use crate::group::{GroupId, MemberId};
use crate::store::dedup::{Dedup, DedupCursor};
use crate::store::feeds::Snapshots;
use crate::store::memory_definitions::MemoryDefinitions;
use crate::store::mirrors::Mirrors;
use crate::store::publishers::{Publishers, PublishersCursor};
use crate::store::subscriptions::Subscriptions;
use crate::store::subscriptions::records;
use crate::store::topics::{TopicCatalog, TopicId};
use crate::store::wills::Wills;

/// How many small items go into one batch of records.
const ITEMS: usize = 128;

/// What a checkpoint writes next, and from where. The stages come in this order.
#[derive(Clone)]
pub(super) enum Stage {
    /// The snapshots between these positions. Later ones follow from their events.
    Snapshots {
        after: Position,
        end: Position,
    },
    /// The merged states, from the subject with this id.
    States(usize),
    /// The wills, from this id.
    Wills(u64),
    Topics(TopicId),
    /// The removed topics, after this name.
    Removed(Option<Name>),
    /// The subjects that snapshots lack, from this topic and hash.
    Evicted((TopicId, u64)),
    /// The replayed dead letters, from this topic and offset.
    Replayed(TopicId, u64),
    /// What is stored for logs in memory, after this id.
    MemoryDefinitions(Option<u64>),
    Mirrors(TopicId),
    Groups(Bound<GroupId>),
    /// A group's unsettled events from this offset, and then its members from this one.
    Unsettled(GroupId, Offset),
    Members(GroupId, MemberId),
    Publishers(PublishersCursor),
    /// The events that deduplication remembers.
    Dedup(DedupCursor),
}

impl Stage {
    pub(super) fn first(tail: Position) -> Self {
        Self::Snapshots { after: Position::default(), end: tail }
    }
}

/// The state that a checkpoint writes.
pub(crate) struct CheckpointSource<'a> {
    pub(crate) topics: &'a TopicCatalog,
    pub(crate) subscriptions: &'a mut Subscriptions,
    pub(crate) snapshots: &'a Snapshots,
    pub(crate) mirrors: &'a Mirrors,
    pub(crate) memory_definitions: &'a MemoryDefinitions,
    pub(crate) dedup: &'a Dedup,
    pub(crate) publishers: &'a Publishers,
    pub(crate) wills: &'a Wills,
}

impl CheckpointSource<'_> {
    /// All records at once, for a log that ends at `tail`.
    pub(crate) fn read_all(mut self, tail: Position) -> Vec<Record> {
        let (mut all, mut next) = (Vec::new(), Some(Stage::first(tail)));
        while let Some(stage) = next {
            let records;
            (records, next) = self.read(stage);
            all.extend(records);
        }
        all
    }

    /// The next records of a stage, and what follows them.
    pub(super) fn read(&mut self, stage: Stage) -> (Vec<Record>, Option<Stage>) {
        let topics = self.topics;
        let (records, next) = match stage {
            Stage::Snapshots { after, end } => {
                let (records, reached) = self.snapshot_records(after, end);
                (records, reached.map_or(Stage::States(0), |after| Stage::Snapshots { after, end }))
            }
            Stage::States(from) => {
                let (records, next) = self.state_records(from);
                (records, next.map_or(Stage::Wills(0), Stage::States))
            }
            Stage::Wills(from) => match self.wills.checkpoint_record(from) {
                Some((record, next)) => (vec![record], next.map_or(Stage::Topics(0), Stage::Wills)),
                None => (Vec::new(), Stage::Topics(0)),
            },
            Stage::Topics(from) if from == topics.len() => (Vec::new(), Stage::Removed(None)),
            Stage::Topics(from) => {
                let end = topics.len().min(from + ITEMS / 8);
                let records = (from..end).flat_map(|id| {
                    let drops = self.snapshots.checkpoint_records(id, topics.name(id));
                    topics.checkpoint_records(id).chain(drops)
                });
                (records.collect(), Stage::Topics(end))
            }
            Stage::Removed(after) => {
                let (slice, next) = topics.tombstones().checkpoint_slice(after.as_ref(), ITEMS);
                let next =
                    if next.is_some() { Stage::Removed(next) } else { Stage::Evicted((0, 0)) };
                (Vec::from_iter(slice.map(Record::RemovedTopics)), next)
            }
            Stage::Evicted(from) => {
                let key_of = |id| topics.name(id).key().to_string();
                match self.snapshots.cache().evicted().checkpoint_slice(from, ITEMS, key_of) {
                    Some((slice, next)) => {
                        (vec![Record::SubjectsEvicted(slice)], Stage::Evicted(next))
                    }
                    None => (Vec::new(), Stage::Replayed(0, 0)),
                }
            }
            Stage::Replayed(topic, from) => match topics.dead_letter_topics(topic).next() {
                Some(id) => self.replayed_records(id, if id == topic { from } else { 0 }),
                None => (Vec::new(), Stage::MemoryDefinitions(None)),
            },
            Stage::MemoryDefinitions(after) => {
                match self.memory_definitions.checkpoint_records(after) {
                    Some((records, id)) => (records, Stage::MemoryDefinitions(Some(id))),
                    None => (Vec::new(), Stage::Mirrors(0)),
                }
            }
            Stage::Mirrors(from) => match self.mirrors.iter_from(from).next() {
                Some((id, it)) => (it.checkpoint_records(topics.name(id)), Stage::Mirrors(id + 1)),
                None => (Vec::new(), Stage::Groups(Bound::Unbounded)),
            },
            Stage::Groups(after) => {
                let next =
                    self.subscriptions.statuses(topics).range((after, Bound::Unbounded)).next();
                match next.map(|status| status.id) {
                    Some(id) => (self.group_records(id), Stage::Unsettled(id, Offset(0))),
                    None => (Vec::new(), Stage::Publishers(PublishersCursor::default())),
                }
            }
            Stage::Unsettled(id, _) if self.subscriptions.statuses(topics).get(id).is_none() => {
                (Vec::new(), Stage::Groups(Bound::Excluded(id)))
            }
            Stage::Unsettled(id, from) => {
                let (record, next) =
                    self.subscriptions.statuses(topics).checkpoint_progress(id, from);
                let members = Stage::Members(id, MemberId::FIRST);
                (vec![record], next.map_or(members, |next| Stage::Unsettled(id, next)))
            }
            Stage::Members(id, from) => {
                let (records, next) = self.subscriptions.member_records(id, from, ITEMS / 4);
                let next = next.map(|next| Stage::Members(id, next));
                (records, next.unwrap_or(Stage::Groups(Bound::Excluded(id))))
            }
            Stage::Publishers(from) => match self.publishers.checkpoint_slice(from, ITEMS) {
                (records, Some(next)) => (records, Stage::Publishers(next)),
                (records, None) => (records, Stage::Dedup(self.dedup.begin_checkpoint())),
            },
            Stage::Dedup(from) => {
                let (records, next) = self.dedup.checkpoint_slice(from, ITEMS, topics);
                return (records, next.map(Stage::Dedup));
            }
        };
        (records, Some(next))
    }

    fn snapshot_records(&self, after: Position, end: Position) -> (Vec<Record>, Option<Position>) {
        let mut records = Vec::new();
        let reached = self.snapshots.cache().visit_snapshots(after, end, ITEMS / 2, |subject| {
            if subject.snapshot_offset() <= self.topics.deleted_through(subject.topic()) {
                return;
            }
            let (topic, snapshot) =
                (&**self.topics.name(subject.topic()).key(), subject.snapshot_record());
            match records.last_mut() {
                Some(Record::Snapshots(last)) if last.topic == topic => last.events.push(snapshot),
                _ => {
                    let (topic, events) = (topic.to_owned(), vec![snapshot]);
                    records.push(Record::Snapshots(record::Snapshots { topic, events }));
                }
            }
        });
        (records, reached)
    }

    fn state_records(&self, from: usize) -> (Vec<Record>, Option<usize>) {
        let ((states, next), mut records) =
            (self.snapshots.cache().checkpoint_states(from, ITEMS), Vec::new());
        for (id, state) in states
            .into_iter()
            .filter(|(id, state)| Offset(state.offset) > self.topics.deleted_through(*id))
        {
            let topic = &**self.topics.name(id).key();
            match records.last_mut() {
                Some(Record::MergedStates(last)) if last.topic == topic => last.states.push(state),
                _ => records.push(Record::MergedStates(record::MergedStates {
                    topic: topic.to_owned(),
                    states: vec![state],
                })),
            }
        }
        (records, next)
    }

    fn replayed_records(&self, id: TopicId, from: u64) -> (Vec<Record>, Stage) {
        let ranges = self.topics.replayed(id).overlapping(from..=u64::MAX).take(ITEMS);
        let replayed =
            Vec::from_iter(ranges.map(|it| Span { first: *it.start(), last: *it.end() }));
        let Some(last) = replayed.last() else { return (Vec::new(), Stage::Replayed(id + 1, 0)) };
        let next = Stage::Replayed(id, last.last + 1);
        (vec![Record::Topic(record::Topic { replayed, ..self.topics.record(id) })], next)
    }

    /// The records that define a group, if it has any of its own.
    fn group_records(&self, id: GroupId) -> Vec<Record> {
        let entry = self.subscriptions.groups().get(id).filter(|it| it.is_stored());
        let Some(group) = entry.map(|entry| entry.group()) else { return Vec::new() };
        let definition = Record::Group(group.definition().clone());
        [definition].into_iter().chain(records::selection_records(group)).collect()
    }
}
