//! The newest event, the snapshot and the recent history of each subject of one log.
//!
//! `current` lists, in the order of the log, every event that is some subject's newest or snapshot,
//! or a ghost of one. `history` lists every event that is in some subject's history. A subject lives
//! while it has a snapshot or a history.

mod drops;
mod evicted;
mod expiry;
mod ghosts;
mod stored;
mod subjects;
#[cfg(test)]
mod tests;
mod trail;
mod walk;

use millrace_wal::{ArchivedEvent, Corrections, Offset, Position};

pub(crate) use self::drops::Cause;
use self::evicted::Evicted;
pub(crate) use self::ghosts::Role;
use self::ghosts::{Ghost, Ghosts};
use self::subjects::{Held, SubjectId, Subjects};
use self::trail::{Entry, Trails};
pub(crate) use self::walk::{Depth, Walk};
use crate::event::{flag, subject_of};

/// What an event does to its subject's snapshot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Effect {
    Replace { json_len: u32 },
    Keep,
    Delete,
}

/// An event that a walk has chosen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Pick {
    pub(crate) topic: usize,
    pub(crate) offset: Offset,
    pub(crate) position: Position,
}

#[derive(Default)]
pub(crate) struct Cache {
    /// The most history that one subject has.
    history_max: usize,
    subjects: Subjects,
    current: Trails,
    history: Trails,
    ghosts: Ghosts,
    /// No history reaches back to this.
    history_from: Position,
    /// No snapshot lies at or before this.
    snapshots_from: Position,
    /// Each subject that had an event beyond this is known.
    known_from: Position,
    tally: expiry::Tally,
    pub(crate) evicted: Evicted,
    /// Those of the log, without which a stored time may be from a wrong clock.
    pub(crate) corrections: Corrections,
}

impl Cache {
    pub(crate) fn new(history_max: usize) -> Self {
        Self { history_max, ..Self::default() }
    }

    pub(crate) fn subjects(&self) -> usize {
        self.subjects.len()
    }

    /// Takes in the log's next event, whose frame ends at `position`.
    pub(crate) fn note(&mut self, topic: usize, event: &ArchivedEvent<'_>, position: Position) {
        let effect = match (flag(event, "emdelete"), flag(event, "emretain")) {
            // A snapshot would keep a dead letter beyond the retention age.
            _ if event.letter().is_some() => Effect::Keep,
            (Some(true), _) => Effect::Delete,
            (_, Some(false)) => Effect::Keep,
            _ => Effect::Replace { json_len: event.json().len() as u32 },
        };
        let held = Held { position, offset: event.offset(), time_ms: event.time_ms() };
        self.insert(topic, subject_of(event), held, effect);
    }

    fn insert(&mut self, topic: usize, name: &str, held: Held, effect: Effect) {
        let id = self.subject(topic, name);
        let subject = &mut self.subjects[id];
        let newest = std::mem::replace(&mut subject.newest, held);
        if newest.position > subject.history_from {
            subject.older.get_or_insert_default().push_back(newest);
        }
        let entry = Entry { position: held.position, subject: id };
        self.current.push(topic, entry);
        self.history.push(topic, entry);
        self.tally.history_events += 1;
        self.tally.new_events += 1;
        // The newest stays in any case: it is what keeps a subject without a snapshot alive.
        if subject.history_len() > self.history_max.max(1) {
            self.shorten_history(id);
        }

        let ghost = |replaced| Ghost { held: replaced, subject: id, topic, replaced_by: held };
        self.ghosts.offer(Role::Newest, ghost(newest));
        let snapshot = self.subjects[id].snapshot;
        if effect != Effect::Keep {
            self.ghosts.offer(Role::Snapshot, ghost(snapshot));
            if !snapshot.is_some() {
                self.evicted.remove(topic, name);
            }
        }
        // One at a time, since a sweep must not meet a death that it has not been told of.
        self.release(id, topic, newest);
        match effect {
            Effect::Replace { json_len } => self.set_snapshot(id, held, json_len),
            Effect::Delete => self.set_snapshot(id, Held::default(), 0),
            Effect::Keep => {}
        }
    }

    fn arrival_ms(&self, held: Held) -> u64 {
        self.corrections.arrival_ms(held.position, held.time_ms)
    }

    fn subject(&mut self, topic: usize, name: &str) -> SubjectId {
        let known = self.subjects.find(topic, name);
        known.unwrap_or_else(|| self.subjects.insert(topic, name, self.history_from))
    }

    fn set_snapshot(&mut self, id: SubjectId, held: Held, json_len: u32) {
        let subject = &mut self.subjects[id];
        self.tally.snapshot_bytes -= expiry::snapshot_bytes(subject);
        let replaced = std::mem::replace(&mut subject.snapshot, held);
        subject.snapshot_json_len = json_len;
        self.tally.snapshot_bytes += expiry::snapshot_bytes(subject);
        let topic = subject.topic();
        self.release(id, topic, replaced);
    }

    /// Takes an event that has lost a role off `current`, unless it has another.
    fn release(&mut self, subject: SubjectId, topic: usize, held: Held) {
        let is_alive = |Entry { position, subject }| {
            self.subjects.get(subject).is_some_and(|subject| subject.is_current(position))
                || self.ghosts.contains(subject, position)
        };
        if held.is_some() && !is_alive(Entry { position: held.position, subject }) {
            self.current.bury(topic, is_alive);
        }
    }

    /// Drops the oldest event of a subject's history.
    fn shorten_history(&mut self, id: SubjectId) {
        let subject = &mut self.subjects[id];
        subject.history_from = subject.history(0).position;
        if let Some(older) = &mut subject.older {
            older.pop_front();
            older.shrink_to(4 * older.len());
        }
        subject.older.take_if(|older| older.is_empty());
        self.tally.history_events -= 1;
        let topic = subject.topic();
        self.history.bury(topic, |entry| is_in_history(&self.subjects, entry));
    }

    /// Whether its subject is known to have a later event.
    pub(crate) fn is_outdated(&self, topic: usize, event: &ArchivedEvent<'_>) -> bool {
        let id = self.subjects.find(topic, subject_of(event));
        id.is_some_and(|id| self.subjects[id].newest.offset > event.offset())
    }
}

/// A subject's slot is used again only when all its history has expired, and its next holder's
/// history starts beyond that.
fn is_in_history(subjects: &Subjects, Entry { position, subject }: Entry) -> bool {
    subjects.get(subject).is_some_and(|subject| position > subject.history_from)
}
