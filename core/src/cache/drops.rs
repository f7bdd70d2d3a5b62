//! Snapshots that leave the cache without an event. The store records each drop before it is made.

use std::collections::BTreeMap;

use millrace_wal::Offset;

use super::Cache;
use super::event_list::Entry;
use super::subjects::{Location, Subject, SubjectId};
use crate::budget::Excess;
use crate::{LOOKUP_WORK, Slice, Stats, Step};

/// The work of passing an entry that is no snapshot, of dropping a snapshot, and of recording a drop.
const SKIP_WORK: usize = 20;
pub(super) const DROP_WORK: usize = 2 * LOOKUP_WORK;
const RECORD_WORK: usize = 10 * LOOKUP_WORK;

/// Why snapshots are dropped. The numbers are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum DropCause {
    /// Their topic was deleted.
    Deleted = 0,
    /// They are older than `snapshot.expiry`.
    Expired = 1,
    /// There is no room for them, or none are kept. Their subjects are still part of the state, which is then incomplete.
    Evicted = 2,
    /// Their mirror reads them again from its backend.
    Rebuilt = 3,
}

impl DropCause {
    pub(crate) fn from_stored(number: u8) -> Self {
        let mut causes = [Self::Deleted, Self::Expired, Self::Rebuilt].into_iter();
        causes.find(|it| *it as u8 == number).unwrap_or(Self::Evicted)
    }
}

/// The snapshots to drop next.
pub(crate) struct DueDrops {
    pub(crate) cause: DropCause,
    /// The oldest go first, so one offset for each topic describes them all.
    pub(crate) through: BTreeMap<usize, Offset>,
    subjects: Vec<SubjectId>,
    /// Whether another search would find more.
    pub(crate) step: Step,
}

impl DueDrops {
    fn new(cause: DropCause) -> Self {
        Self { cause, through: BTreeMap::new(), subjects: Vec::new(), step: Step::Done }
    }

    pub(crate) fn count(&self) -> usize {
        self.subjects.len()
    }

    /// The work is charged here, so that a slice also covers the drops that it finds.
    fn add(&mut self, id: SubjectId, subject: &Subject, stats: &Stats) {
        stats.charge(DROP_WORK);
        self.subjects.push(id);
        self.extend_through(subject.topic(), subject.snapshot().offset, stats);
    }

    fn extend_through(&mut self, topic: usize, offset: Offset, stats: &Stats) {
        let through = self.through.entry(topic).or_insert_with(|| {
            stats.charge(RECORD_WORK);
            offset
        });
        *through = offset.max(*through);
    }
}

impl Cache {
    /// Finds a slice of the snapshots that arrived at or before `expired_ms`.
    pub(crate) fn find_expired(
        &mut self,
        expired_ms: u64,
        slice: Slice,
        stats: &Stats,
    ) -> DueDrops {
        let mut due = DueDrops::new(DropCause::Expired);
        let is_old =
            |it: Location| self.corrections.arrival_ms(it.position, it.time_ms) <= expired_ms;
        for entry in self.current.after(None, self.snapshots_from) {
            match self.subjects.with_snapshot_at(entry.subject, entry.position) {
                Some(subject) if !is_old(subject.snapshot()) => break,
                Some(subject) => due.add(entry.subject, subject, stats),
                None if due.subjects.is_empty() => self.snapshots_from = entry.position,
                None => {}
            }
            stats.charge(SKIP_WORK);
            if slice.is_over(stats) {
                return DueDrops { step: Step::More, ..due };
            }
        }
        // A topic is whole again only now that none of its expired snapshots is left.
        let whole_again = |topic, through| due.extend_through(topic, through, stats);
        due.step = self.evicted.visit_expired(is_old, slice, stats, whole_again);
        due
    }

    /// Finds the oldest snapshots of the topic that has to make room, if there is one.
    pub(crate) fn find_evictions(&mut self, slice: Slice, stats: &Stats) -> Option<DueDrops> {
        let in_log = match self.keeps_snapshots() {
            true => self.snapshot_usage.excess(),
            false => self.snapshot_usage.excess().or(self.snapshot_usage.excess_over(0)),
        };
        let in_memory = self.subject_usage.excess();
        let lacks_memory = in_memory.is_some();
        let Excess { topic, mut bytes } = in_memory.or(in_log)?;
        let (mut due, from) =
            (DueDrops::new(DropCause::Evicted), &mut self.topics[topic].snapshots_from);
        for entry in self.current.after(Some(topic), *from) {
            match self.subjects.with_snapshot_at(entry.subject, entry.position) {
                Some(subject) => {
                    due.add(entry.subject, subject, stats);
                    let (state_memory, state_in_log) = self.states.bytes_of(entry.subject);
                    bytes = bytes.saturating_sub(match lacks_memory {
                        true => subject.memory_bytes() + state_memory,
                        false => subject.snapshot_bytes() + state_in_log,
                    });
                }
                None if due.subjects.is_empty() => *from = entry.position,
                None => {}
            }
            stats.charge(SKIP_WORK);
            if bytes == 0 || slice.is_over(stats) {
                break;
            }
        }
        Some(due)
    }

    /// Lets the other logs go on without this one, which cannot record its evictions.
    pub(crate) fn stand_aside(&mut self) {
        self.snapshot_usage.stand_aside();
        self.subject_usage.stand_aside();
    }

    /// Drops what a search found. No snapshot may have changed since.
    pub(crate) fn drop_due(&mut self, due: &DueDrops) {
        due.subjects.iter().for_each(|subject| self.drop_snapshot(*subject, due.cause));
    }

    /// Drops a slice of one topic's snapshots, of those up to `through`.
    pub(crate) fn drop_through(
        &mut self,
        topic: usize,
        cause: DropCause,
        through: Offset,
        slice: Slice,
        stats: &Stats,
    ) -> Step {
        while !slice.is_over(stats) {
            stats.charge(DROP_WORK);
            let from = self.topics.get_or_default(topic).snapshots_from;
            let Some(Entry { position, subject }) = self.current.after(Some(topic), from).next()
            else {
                return Step::Done;
            };
            match self.subjects.with_snapshot_at(subject, position).map(Subject::snapshot_offset) {
                Some(offset) if offset > through => return Step::Done,
                Some(_) => self.drop_snapshot(subject, cause),
                None => {}
            }
            self.topics[topic].snapshots_from = position;
        }
        Step::More
    }

    /// Drops a slice of a removed topic's snapshots and history.
    pub(crate) fn drop_topic(&mut self, topic: usize, slice: Slice, stats: &Stats) -> Step {
        match self.drop_through(topic, DropCause::Deleted, Offset(u64::MAX), slice, stats) {
            Step::More => Step::More,
            Step::Done => self.shrink_history(topic, 0, slice, stats).1,
        }
    }

    fn drop_snapshot(&mut self, id: SubjectId, cause: DropCause) {
        let subject = &self.subjects[id];
        if cause == DropCause::Evicted {
            self.evicted.add(subject.topic(), subject.name(), subject.snapshot());
        }
        self.remove_state(id);
        self.set_snapshot(id, Location::default(), 0);
        self.remove_if_empty(id);
    }
}
