//! Models the state of one event in one group.

use std::fmt;

use millrace_core::{DeliveryId, Name, Offset};

use super::clock::Moment;
use super::topic_model::{CreatedBy, Entry, TopicModel};
use crate::coverage::{Case, Coverage};

/// An event, or the replay of one of its dead letters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct TaskId {
    pub(super) offset: Offset,
    pub(super) dead_letter: Option<Offset>,
}

impl TaskId {
    pub(super) fn original(offset: Offset) -> Self {
        Self { offset, dead_letter: None }
    }

    /// The entry of the event, or of the dead letter for a replay. `topics` are the event's topic
    /// and its dead-letter topic.
    pub(super) fn entry<'a>(
        self,
        topics: (&Name, &Name),
        topic_model: &'a TopicModel,
    ) -> Option<&'a Entry> {
        match self.dead_letter {
            Some(dead_letter) => topic_model.get(topics.1, dead_letter),
            None => topic_model.get(topics.0, self.offset),
        }
    }
}

impl fmt::Display for TaskId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "event {}", self.offset)?;
        self.dead_letter
            .map_or(Ok(()), |dead_letter| write!(f, " (replayed from dead letter {dead_letter})"))
    }
}

#[derive(Default)]
pub(super) struct Task {
    /// The serial of the event, or of the dead letter for a replay.
    pub(super) serial: u64,
    /// The task has to end in an ack or a dead letter.
    pub(super) must_settle: bool,
    pub(super) id: Option<DeliveryId>,
    /// The delivered attempts that the broker must remember, each with its time.
    pub(super) attempts: Vec<(u32, u64)>,
    /// How many acks may have settled the task.
    pub(super) acks_possible: u32,
    /// When an ack that the broker must remember was confirmed.
    pub(super) acked: Option<Moment>,
    /// A crash was allowed to lose the ack.
    pub(super) is_ack_in_doubt: bool,
    pub(super) is_rejected: bool,
    /// The offset of the task's dead letter, and when that was appended.
    pub(super) dead_letter: Option<(Offset, Moment)>,
    pub(super) responses_in_flight: u32,
    pub(super) last_response: Moment,
}

/// A worker's response to a delivery.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Response {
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
        self.must_settle && self.acks_possible == 0 && self.dead_letter.is_none()
    }

    /// Whether no ack or nack can have reached the broker since `moment`.
    pub(super) fn is_untouched_since(&self, moment: Moment) -> bool {
        self.responses_in_flight == 0 && self.last_response < moment
    }

    /// Forgets what a crash was allowed to lose. Returns whether the task's event is still stored.
    pub(super) fn recover(
        &mut self,
        id: TaskId,
        topics: (&Name, &Name),
        topic_model: &TopicModel,
        stored_before_ms: u64,
        coverage: &mut Coverage,
    ) -> bool {
        let Some(entry) = id.entry(topics, topic_model) else { return false };
        self.must_settle &=
            !matches!(entry.created_by, CreatedBy::DeadLetter { replayed: None, .. })
                || id.dead_letter.is_none();
        self.dead_letter.take_if(|(dead_letter, _)| *dead_letter > topic_model.head(topics.1));
        self.attempts.retain(|(_, ms)| *ms < stored_before_ms);
        self.is_ack_in_doubt |= self.acked.take_if(|acked| acked.ms >= stored_before_ms).is_some();
        coverage.add(Case::AckKept, self.acked.is_some().into());
        self.responses_in_flight = 0;
        true
    }
}
