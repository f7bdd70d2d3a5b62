//! The newest event, the snapshot and the recent history of each subject of one log.
//!
//! `current` lists, in the order of the log, every event that is some subject's newest or snapshot,
//! or is kept as a superseded one. `history` lists every event that is in some subject's history. A
//! subject is kept while it has a snapshot or a history. The oldest always expires first.
//!
//! Snapshots outlive a restart: a checkpoint lists those that are older than itself, and replaying
//! the events after it gives the rest, and as much history as those events make.

mod drops;
mod event_list;
mod evicted;
mod subjects;
mod superseded;
#[cfg(test)]
mod tests;
mod walk;

use millrace_wal::{ArchivedEvent, ClockCorrections, Offset, Position, record};

pub(crate) use self::drops::{DropCause, DueDrops};
use self::event_list::{Entry, EventLists};
use self::evicted::Evicted;
use self::subjects::{Location, Subject, SubjectId, Subjects};
pub(crate) use self::superseded::Role;
use self::superseded::{SupersededEvent, SupersededEvents};
use self::walk::Walker;
pub(crate) use self::walk::{Depth, FoundEvent, Walk};
use crate::event::{flag, subject_of};
use crate::{LogSet, Stats, backend};

/// About what an event takes in its subject's history and in two lists, with the slack of each.
const HISTORY_EVENT_BYTES: u64 = 96;

/// How many entries one call looks at when it expires history or drops snapshots.
const STEPS_MAX: usize = 4096;

/// How many topics one set of drops may name.
const DROP_TOPICS_MAX: usize = 512;

/// What an event does to its subject's snapshot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Effect {
    Replace { json_len: u32 },
    Keep,
    Delete,
}

#[derive(Default)]
struct Usage {
    history_events: u64,
    snapshot_bytes: u64,
    /// How many events have come since the last expiry.
    new_events: usize,
    /// What was last reported to the budgets that all logs share.
    reported_history_bytes: u64,
    reported_snapshot_bytes: u64,
}

#[derive(Default)]
pub(crate) struct Cache {
    /// The most events in one subject's history.
    history_max: usize,
    subjects: Subjects,
    current: EventLists,
    history: EventLists,
    superseded: SupersededEvents,
    evicted: Evicted,
    /// No history has an event at or before this position.
    history_from: Position,
    /// No snapshot lies at or before this position.
    snapshots_from: Position,
    /// Every subject that has had an event beyond this position is in `subjects`.
    known_from: Position,
    size_budget: Usage,
    /// The log's corrections, without which a stored time may be from a wrong clock.
    corrections: ClockCorrections,
}

impl Cache {
    pub(crate) fn new(history_max: usize) -> Self {
        Self { history_max, ..Self::default() }
    }

    pub(crate) fn history_max(&self) -> usize {
        self.history_max
    }

    pub(crate) fn subject_count(&self) -> usize {
        self.subjects.len()
    }

    pub(crate) fn evicted(&self) -> &Evicted {
        &self.evicted
    }

    pub(crate) fn evicted_mut(&mut self) -> &mut Evicted {
        &mut self.evicted
    }

    /// Adds the log's next event, whose frame ends at `position`.
    pub(crate) fn add(&mut self, topic: usize, event: &ArchivedEvent<'_>, position: Position) {
        let effect = match (flag(event, "emdelete"), flag(event, "emretain")) {
            // A snapshot would keep a dead letter beyond the retention age.
            _ if event.dead_letter().is_some() => Effect::Keep,
            _ if backend::is_late(event) => Effect::Keep,
            (Some(true), _) => Effect::Delete,
            (_, Some(false)) => Effect::Keep,
            _ => Effect::Replace { json_len: event.json().len() as u32 },
        };
        let location = Location { position, offset: event.offset(), time_ms: event.time_ms() };
        self.insert(topic, subject_of(event), location, effect);
    }

    fn insert(&mut self, topic: usize, name: &str, new: Location, effect: Effect) {
        let id = self.find_or_add_subject(topic, name);
        let subject = &mut self.subjects[id];
        let previous = subject.push(new);
        let entry = Entry { position: new.position, subject: id };
        self.current.push(topic, entry);
        self.history.push(topic, entry);
        self.size_budget.history_events += 1;
        self.size_budget.new_events += 1;
        // The newest event always stays, since it is what keeps a subject that has no snapshot.
        if subject.history_len() > self.history_max.max(1) {
            self.shorten_history(id);
        }

        let superseded =
            |location| SupersededEvent { location, subject: id, topic, replaced_by: new };
        self.superseded.insert_if_needed(Role::Newest, superseded(previous));
        let snapshot = self.subjects[id].snapshot();
        if effect != Effect::Keep {
            self.superseded.insert_if_needed(Role::Snapshot, superseded(snapshot));
            if !snapshot.is_some() {
                self.evicted.remove(topic, name);
            }
        }
        // The old newest is released before the snapshot changes, because a sweep of the list must
        // not meet a dead entry that has not been counted.
        self.release(id, topic, previous);
        match effect {
            Effect::Replace { json_len } => self.set_snapshot(id, new, json_len),
            Effect::Delete => self.set_snapshot(id, Location::default(), 0),
            Effect::Keep => {}
        }
    }

    fn find_or_add_subject(&mut self, topic: usize, name: &str) -> SubjectId {
        let known = self.subjects.find(topic, name);
        known.unwrap_or_else(|| self.subjects.insert(topic, name, self.history_from))
    }

    fn remove_if_empty(&mut self, id: SubjectId) {
        if !self.subjects[id].snapshot().is_some() && self.subjects[id].history_len() == 0 {
            let subject = self.subjects.remove(id);
            self.known_from = self.known_from.max(subject.newest().position);
            self.release(id, subject.topic(), subject.newest());
        }
    }

    fn set_snapshot(&mut self, id: SubjectId, new: Location, json_len: u32) {
        let subject = &mut self.subjects[id];
        self.size_budget.snapshot_bytes -= subject.snapshot_bytes();
        let replaced = subject.replace_snapshot(new, json_len);
        self.size_budget.snapshot_bytes += subject.snapshot_bytes();
        let topic = subject.topic();
        self.release(id, topic, replaced);
    }

    /// Takes an event that has lost a role out of `current`, unless it still has another.
    fn release(&mut self, subject: SubjectId, topic: usize, event: Location) {
        let is_alive = |Entry { position, subject }| {
            self.subjects.get(subject).is_some_and(|subject| subject.is_current(position))
                || self.superseded.contains(subject, position)
        };
        if event.is_some() && !is_alive(Entry { position: event.position, subject }) {
            self.current.note_dead(topic, is_alive);
        }
    }

    fn shorten_history(&mut self, id: SubjectId) {
        let subject = &mut self.subjects[id];
        subject.pop_oldest();
        self.size_budget.history_events -= 1;
        let topic = subject.topic();
        self.history.note_dead(topic, |it| self.subjects.is_in_history(it.subject, it.position));
    }

    fn arrival_ms(&self, event: Location) -> u64 {
        self.corrections.arrival_ms(event.position, event.time_ms)
    }

    /// Takes one step of a walk. Returns its events, in the order of the log, and how far it came.
    pub(crate) fn walk(&self, walk: &Walk<'_>) -> (Vec<FoundEvent>, Position) {
        let Self { subjects, superseded, current, history, .. } = self;
        Walker { walk, subjects, superseded }.step(current, history)
    }

    /// Keeps what a walk to `end` should see, because that walk takes more than one step.
    pub(crate) fn keep_for_walk(&mut self, end: Position) {
        self.superseded.keep_through(end);
    }

    /// Whether the newest event is known of every subject that has had one beyond `position`.
    pub(crate) fn knows_newest_after(&self, position: Position) -> bool {
        position >= self.known_from
    }

    /// Whether every event of a subject beyond `position` is in its history.
    pub(crate) fn has_history_after(&self, topic: usize, name: &str, position: Position) -> bool {
        let subject = self.subjects.find(topic, name).map(|id| &self.subjects[id]);
        position >= subject.map_or(self.known_from, Subject::history_from).max(self.history_from)
    }

    /// Whether the event's subject is known to have a later event.
    pub(crate) fn is_outdated(&self, topic: usize, event: &ArchivedEvent<'_>) -> bool {
        let id = self.subjects.find(topic, subject_of(event));
        id.is_some_and(|id| self.subjects[id].newest().offset > event.offset())
    }

    pub(crate) fn has_snapshot(&self, topic: usize, name: &str) -> bool {
        self.subjects.find(topic, name).is_some_and(|id| self.subjects[id].snapshot().is_some())
    }

    /// Drops a slice of the history that is over its size or, if `now_ms` is given, too old. History
    /// before `retention_floor` goes too, since retention may have removed it. Returns whether more is due.
    pub(crate) fn expire(
        &mut self,
        set: &LogSet,
        now_ms: Option<u64>,
        retention_floor: Position,
        stats: &Stats,
    ) -> bool {
        let (config, size_budget) = (&set.config, &mut self.size_budget);
        let steps = STEPS_MAX + std::mem::take(&mut size_budget.new_events);
        let history_bytes = size_budget.history_events * HISTORY_EVENT_BYTES;
        let history_events_max =
            set.history.allowance(history_bytes, &mut size_budget.reported_history_bytes)
                / HISTORY_EVENT_BYTES;

        let has_more_history = (0..steps).all(|_| {
            let is_over = self.size_budget.history_events > history_events_max;
            (is_over || now_ms.is_some())
                && self.expire_oldest(|position, arrival_ms| {
                    let is_old = position <= retention_floor
                        || now_ms.is_some_and(|now| arrival_ms + config.cache_expiry_ms <= now);
                    stats.history_evicted.add((is_over && !is_old).into());
                    is_over || is_old
                })
        });
        for _ in 0..steps {
            let (subjects, now_ms) = (self.subjects.len(), now_ms.unwrap_or(0));
            match self.superseded.pop_expired(subjects, now_ms, &self.corrections) {
                Some(event) => self.release(event.subject, event.topic, event.location),
                None => return has_more_history,
            }
        }
        true
    }

    /// Moves past the oldest entry of `history`, unless it is alive and not due. Returns whether it did.
    fn expire_oldest(&mut self, is_due: impl FnOnce(Position, u64) -> bool) -> bool {
        let Some(Entry { position, subject }) = self.history.after(None, self.history_from).next()
        else {
            return false;
        };
        let is_alive = self.subjects.is_in_history(subject, position);
        if is_alive && !is_due(position, self.arrival_ms(self.subjects[subject].history(0))) {
            return false;
        }
        self.history_from = position;
        if is_alive {
            self.shorten_history(subject);
            self.remove_if_empty(subject);
        }
        true
    }

    /// How much of `snapshot.size` this log may use.
    pub(crate) fn snapshot_allowance(&mut self, set: &LogSet) -> u64 {
        let Usage { snapshot_bytes, reported_snapshot_bytes, .. } = &mut self.size_budget;
        set.snapshots.allowance(*snapshot_bytes, reported_snapshot_bytes)
    }

    /// Finds the snapshots that arrived at or before `expired_ms`, and those beyond `bytes_max`.
    pub(crate) fn find_due_drops(&self, expired_ms: Option<u64>, bytes_max: u64) -> DueDrops {
        let (mut due, mut bytes) = (DueDrops::default(), self.size_budget.snapshot_bytes);
        if expired_ms.is_none() && bytes <= bytes_max {
            return due;
        }
        let is_old = |event: Location| expired_ms.is_some_and(|ms| self.arrival_ms(event) <= ms);
        let evicted = self.evicted.oldest().take_while(|(_, event)| is_old(*event));
        for (topic, event) in evicted.take(DROP_TOPICS_MAX) {
            due.extend_through(topic, DropCause::Expired, event.offset);
        }
        for (step, entry) in self.current.after(None, self.snapshots_from).enumerate() {
            if step == STEPS_MAX || due.through.len() >= DROP_TOPICS_MAX {
                break;
            }
            if let Some(subject) = self.snapshot_at(entry) {
                let cause = match is_old(subject.snapshot()) {
                    true => DropCause::Expired,
                    false if bytes > bytes_max => DropCause::Evicted,
                    false => return due,
                };
                bytes -= subject.snapshot_bytes();
                due.subjects.push((entry.subject, cause));
                due.extend_through(subject.topic(), cause, subject.snapshot().offset);
            }
            (due.reached, due.has_more) = (entry.position, step + 1 == STEPS_MAX);
        }
        due.has_more |= due.through.len() >= DROP_TOPICS_MAX;
        due
    }

    /// Drops what [`Self::find_due_drops`] found. No snapshot may have changed since.
    pub(crate) fn drop_due(&mut self, due: &DueDrops) {
        self.snapshots_from = self.snapshots_from.max(due.reached);
        due.subjects.iter().for_each(|(subject, cause)| self.drop_snapshot(*subject, *cause));
    }

    /// Drops a slice of one topic's snapshots, of those beyond `after` and up to `through`. Returns
    /// where to go on, unless that was all.
    pub(crate) fn drop_through(
        &mut self,
        topic: usize,
        cause: DropCause,
        after: Position,
        through: Offset,
    ) -> Option<Position> {
        let entries = Vec::from_iter(self.current.after(Some(topic), after).take(STEPS_MAX));
        for entry in &entries {
            match self.snapshot_at(*entry).map(|subject| subject.snapshot().offset) {
                Some(offset) if offset > through => return None,
                Some(_) => self.drop_snapshot(entry.subject, cause),
                None => {}
            }
        }
        entries.get(STEPS_MAX - 1).map(|last| last.position)
    }

    fn drop_snapshot(&mut self, id: SubjectId, cause: DropCause) {
        let subject = &self.subjects[id];
        if cause == DropCause::Evicted {
            self.evicted.add(subject.topic(), subject.name(), subject.snapshot());
        }
        self.set_snapshot(id, Location::default(), 0);
        self.remove_if_empty(id);
    }

    /// The subject whose snapshot an entry of `current` is.
    fn snapshot_at(&self, Entry { position, subject }: Entry) -> Option<&Subject> {
        self.subjects.get(subject).filter(|subject| subject.snapshot().position == position)
    }

    /// Visits the subjects whose snapshots are among the next `steps` entries between `after` and
    /// `end`. Returns where to go on, unless that was all.
    pub(crate) fn visit_snapshots(
        &self,
        after: Position,
        end: Position,
        steps: usize,
        mut visit: impl FnMut(&Subject),
    ) -> Option<Position> {
        let entries = self.current.after(None, after).take_while(|it| { it.position } <= end);
        for (step, entry) in (1..).zip(entries) {
            self.snapshot_at(entry).into_iter().for_each(&mut visit);
            if step == steps {
                return Some(entry.position);
            }
        }
        None
    }

    /// Adds a snapshot from a checkpoint, unless the replay has brought a later one.
    pub(crate) fn restore(&mut self, topic: usize, stored: &record::Snapshot) {
        let (position, offset) = (Position(stored.position), Offset(stored.offset));
        let snapshot = Location { position, offset, time_ms: stored.time_ms };
        let id = self.find_or_add_subject(topic, &stored.subject);
        if self.subjects[id].snapshot().position < position {
            self.subjects[id].start_after(snapshot);
            self.current.push(topic, Entry { position, subject: id });
            self.set_snapshot(id, snapshot, stored.json_len);
        }
    }

    /// Ends a replay that began at `start`.
    pub(crate) fn finish_replay(&mut self, start: Position, corrections: &ClockCorrections) {
        self.current.sort();
        (self.history_from, self.known_from) = (start, start);
        self.corrections = corrections.clone();
    }
}
