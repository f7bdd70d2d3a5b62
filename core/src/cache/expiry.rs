//! Keeps the cache within its ages and sizes. The oldest always goes first.

use millrace_wal::Position;

use super::subjects::{Subject, SubjectId};
use super::{Cache, is_in_history};
use crate::{Broker, Stats};

/// About what an event takes in its subject's history and on two trails, with the slack of each.
const HISTORY_EVENT_BYTES: u64 = 96;

/// About what a snapshot takes in the log beside its JSON.
const SNAPSHOT_OVERHEAD_BYTES: u64 = 160;

/// How many entries of each kind are looked at in one turn, beyond one for each new event.
const STEPS_MAX: usize = 4096;

#[derive(Default)]
pub(super) struct Tally {
    pub(super) history_events: u64,
    pub(super) snapshot_bytes: u64,
    /// Since the last expiry.
    pub(super) new_events: usize,
    /// What the two budgets were last told.
    reported_history_bytes: u64,
    reported_snapshot_bytes: u64,
}

pub(super) fn snapshot_bytes(subject: &Subject) -> u64 {
    u64::from(subject.snapshot.is_some())
        * (u64::from(subject.snapshot_json_len) + SNAPSHOT_OVERHEAD_BYTES)
}

impl Cache {
    /// How much of `snapshot.size` this log may use.
    pub(crate) fn snapshot_allowance(&mut self, broker: &Broker) -> u64 {
        let Tally { snapshot_bytes, reported_snapshot_bytes, .. } = &mut self.tally;
        broker.snapshots.allowance(*snapshot_bytes, reported_snapshot_bytes)
    }

    /// Drops a slice of the history that is over its size and, with `now_ms`, too old. History before
    /// `whole_from` goes too, since retention may have taken it. Returns whether more is due.
    pub(crate) fn expire(
        &mut self,
        broker: &Broker,
        now_ms: Option<u64>,
        whole_from: Position,
        stats: &Stats,
    ) -> bool {
        let (config, tally) = (&broker.config, &mut self.tally);
        let steps = STEPS_MAX + std::mem::take(&mut tally.new_events);
        let history_bytes = tally.history_events * HISTORY_EVENT_BYTES;
        let history_events_max =
            broker.history.allowance(history_bytes, &mut tally.reported_history_bytes)
                / HISTORY_EVENT_BYTES;

        let more_history = in_steps(steps, || {
            let is_over = self.tally.history_events > history_events_max;
            (is_over || now_ms.is_some())
                && self.expire_history(|position, arrival_ms| {
                    let is_old = position <= whole_from
                        || now_ms.is_some_and(|now| arrival_ms + config.cache_expiry_ms <= now);
                    stats.history_evicted.add((is_over && !is_old).into());
                    is_over || is_old
                })
        });
        let more_ghosts = in_steps(steps, || {
            let ghost = self.ghosts.pop_expired(
                self.subjects.len(),
                now_ms.unwrap_or(0),
                &self.corrections,
            );
            ghost.map(|ghost| self.release(ghost.subject, ghost.topic, ghost.held)).is_some()
        });
        more_history || more_ghosts
    }

    /// Passes the oldest entry of `history`, unless it is alive and not due. Returns whether it did.
    pub(super) fn expire_history(&mut self, is_due: impl FnOnce(Position, u64) -> bool) -> bool {
        let Some(entry) = self.history.all.after(self.history_from).next() else { return false };
        let is_alive = is_in_history(&self.subjects, entry);
        if is_alive
            && !is_due(entry.position, self.arrival_ms(self.subjects[entry.subject].history(0)))
        {
            return false;
        }
        self.history_from = entry.position;
        if is_alive {
            self.shorten_history(entry.subject);
            self.forget_if_empty(entry.subject);
        }
        true
    }

    pub(super) fn forget_if_empty(&mut self, id: SubjectId) {
        if !self.subjects[id].snapshot.is_some() && self.subjects[id].history_len() == 0 {
            let subject = self.subjects.remove(id);
            self.known_from = self.known_from.max(subject.newest.position);
            self.release(id, subject.topic(), subject.newest);
        }
    }
}

/// Takes steps while there are any. Returns whether it had to stop early.
fn in_steps(steps: usize, mut step: impl FnMut() -> bool) -> bool {
    (0..steps).all(|_| step())
}
