//! What has become of one event in one group.

use std::fmt;

use millrace_core::{DeliveryId, Name, Offset};

use super::ledger::{Entry, Ledger, Origin};
use super::{Moment, Oracle};
use crate::coverage::{Coverage, Seen};

/// An event, or the replay of one of its dead letters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct TaskId {
    pub(super) offset: Offset,
    pub(super) letter: Option<Offset>,
}

impl TaskId {
    pub(super) fn original(offset: Offset) -> Self {
        Self { offset, letter: None }
    }

    /// The entry of the event or else of the letter, given their two topics.
    pub(super) fn entry<'a>(self, topics: (&Name, &Name), ledger: &'a Ledger) -> Option<&'a Entry> {
        match self.letter {
            Some(letter) => ledger.get(topics.1, letter),
            None => ledger.get(topics.0, self.offset),
        }
    }
}

impl fmt::Display for TaskId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "event {}", self.offset)?;
        self.letter.map_or(Ok(()), |letter| write!(f, " (replayed from letter {letter})"))
    }
}

#[derive(Default)]
pub(super) struct Task {
    /// That of the event, or of the letter.
    pub(super) serial: u64,
    /// It has to end in an ack or a dead letter.
    pub(super) is_owed: bool,
    pub(super) id: Option<DeliveryId>,
    /// The attempts that were delivered and that the broker must remember, each with its time.
    pub(super) attempts: Vec<(u32, u64)>,
    /// How many acks may have settled it.
    acks_possible: u32,
    /// When an ack that the broker must remember was confirmed.
    pub(super) acked: Option<Moment>,
    /// A crash was free to lose its ack.
    pub(super) is_ack_in_doubt: bool,
    pub(super) is_rejected: bool,
    /// Its dead letter, and when that was appended.
    pub(super) letter: Option<(Offset, Moment)>,
    verdicts_under_way: u32,
    last_verdict: Moment,
}

/// What a worker says of a delivery.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Ack,
    Nack { delay_ms: u64 },
    Reject,
    Extend { timeout_ms: u64 },
}

impl Task {
    pub(super) fn new(entry: &Entry) -> Self {
        Self { serial: entry.serial, ..Self::default() }
    }

    pub(super) fn is_open(&self) -> bool {
        self.is_owed && self.acks_possible == 0 && self.letter.is_none()
    }

    /// Whether no ack or nack can have reached the broker since `moment`.
    pub(super) fn is_untouched_since(&self, moment: Moment) -> bool {
        self.verdicts_under_way == 0 && self.last_verdict < moment
    }

    /// Forgets what a crash was free to lose. Returns whether its event is still there.
    pub(super) fn recover(
        &mut self,
        id: TaskId,
        topics: (&Name, &Name),
        ledger: &Ledger,
        stored_before_ms: u64,
        coverage: &mut Coverage,
    ) -> bool {
        let Some(entry) = id.entry(topics, ledger) else { return false };
        self.is_owed &= !matches!(entry.origin, Origin::DeadLetter { replayed: None, .. })
            || id.letter.is_none();
        self.letter.take_if(|(letter, _)| *letter > ledger.head(topics.1));
        self.attempts.retain(|(_, ms)| *ms < stored_before_ms);
        self.is_ack_in_doubt |= self.acked.take_if(|acked| acked.ms >= stored_before_ms).is_some();
        coverage.add(Seen::AckKept, self.acked.is_some().into());
        self.verdicts_under_way = 0;
        true
    }
}

impl Oracle {
    /// A verdict that names its attempt has no say over another.
    pub(crate) fn on_verdict_sent(
        &mut self,
        verdict: Verdict,
        ids: &[DeliveryId],
        attempt: Option<u32>,
    ) {
        for id in ids {
            let Some((turns, id, task)) = self.ids.task_of(id, &mut self.roster) else { continue };
            let left_ms = if let Verdict::Extend { timeout_ms } = verdict { timeout_ms } else { 0 };
            for lease in turns.leases_of(id, attempt) {
                lease.until_ms = lease.until_ms.min(self.now.ms + left_ms);
            }
            task.verdicts_under_way += 1;
            task.acks_possible += u32::from(verdict == Verdict::Ack);
            task.is_rejected |= verdict == Verdict::Reject;
        }
    }

    /// The broker says how many of `ids` it knew, but not which.
    pub(crate) fn on_verdict_answered(
        &mut self,
        verdict: Verdict,
        ids: &[DeliveryId],
        (attempt, sent_ms): (Option<u32>, u64),
        count: usize,
    ) {
        let (now, mut known) = (self.moment(), 0);
        for id in ids {
            let Some((turns, task_id, task)) = self.ids.task_of(id, &mut self.roster) else {
                continue;
            };
            known += 1;
            // Two verdicts that are under way together may be carried out in either order.
            let was_alone = task.verdicts_under_way == 1 && task.last_verdict.ms < sent_ms;
            (task.verdicts_under_way, task.last_verdict) = (task.verdicts_under_way - 1, now);
            match verdict {
                Verdict::Ack if count == 0 => task.acks_possible -= 1,
                Verdict::Ack if count == ids.len() => {
                    assert!(task.acked.replace(now).is_none(), "{id} is settled by two acks");
                    assert!(task.letter.is_none(), "{id} is both acked and a dead letter");
                    self.coverage.note(Seen::Acked);
                }
                Verdict::Nack { delay_ms: 1.. } => self.coverage.add(Seen::Delayed, count as u64),
                Verdict::Extend { timeout_ms } if count == 1 && was_alone => {
                    // Only a lease that was sure to be running is known to be the one that it extended.
                    for lease in turns.leases_of(task_id, attempt).filter(|it| it.until_ms > now.ms)
                    {
                        lease.until_ms = sent_ms + timeout_ms;
                        self.coverage.note(Seen::Extended);
                    }
                }
                _ => {}
            }
        }
        assert!(count <= known, "an id from a lost history settles another delivery: {ids:?}");
    }
}
