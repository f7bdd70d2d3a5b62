//! Writes that cannot be carried out yet. Each waits for one thing, and is then tried again.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Bound;

use millrace_wal::AppendError;

use crate::log_errors::for_append_error;
use crate::message::{Context, ReturnTo, Write};
use crate::{ApiError, Name};

/// What a write waits for.
#[derive(Clone, Copy)]
pub(crate) enum WaitFor {
    /// Room in the log, or the end of a long append. Later writes queue up behind it, so that they keep their order.
    Room,
    /// The end of a compaction. The write would make old events needed again, and the compaction
    /// may already have dropped them.
    Compaction,
    /// The next maintenance interval. Only a mirror's batches wait for that.
    Maintenance,
    /// The slow part of merging. Later writes to the same topic queue up behind it.
    Preparation,
}

/// Why a write did not happen.
pub(crate) enum WriteError {
    Refused(ApiError),
    Wait(WaitFor),
}

impl From<ApiError> for WriteError {
    fn from(error: ApiError) -> Self {
        Self::Refused(error)
    }
}

impl From<AppendError> for WriteError {
    fn from(append_error: AppendError) -> Self {
        for_append_error(append_error).map_or(Self::Wait(WaitFor::Room), Self::Refused)
    }
}

#[derive(Default)]
pub(super) struct WriteQueue {
    /// One queue for each [`WaitFor`] but the last.
    queues: [Vec<(Write, ReturnTo)>; 3],
    /// No queue of these is empty.
    unprepared: BTreeMap<Name, VecDeque<(Write, ReturnTo)>>,
}

impl WriteQueue {
    pub(super) fn is_waiting_for_room(&self) -> bool {
        !self.queues[WaitFor::Room as usize].is_empty()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Write> {
        self.queues
            .iter()
            .flatten()
            .chain(self.unprepared.values().flatten())
            .map(|(write, _)| write)
    }

    pub(super) fn push(&mut self, wait: WaitFor, write: Write, to: ReturnTo) {
        match (wait, write.appends_to()) {
            (WaitFor::Preparation, Some(topic)) => {
                self.unprepared.entry(topic.clone()).or_default().push_back((write, to))
            }
            _ => self.queues[wait as usize].push((write, to)),
        }
    }

    pub(super) fn has_unprepared(&self) -> bool {
        !self.unprepared.is_empty()
    }

    /// Whether a write would overtake one that waits for its preparation.
    #[inline]
    pub(super) fn is_behind_unprepared(&self, write: &Write) -> bool {
        self.has_unprepared()
            && !matches!(write, Write::Publish { progress, .. } if progress.is_prepared)
            && write.appends_to().is_some_and(|topic| self.unprepared.contains_key(topic))
    }

    /// The next topic whose writes wait for a preparation, going round.
    pub(super) fn next_unprepared(&self, after: Bound<&Name>) -> Option<&Name> {
        let later = self.unprepared.range::<Name, _>((after, Bound::Unbounded));
        later.chain(&self.unprepared).next().map(|(topic, _)| topic)
    }

    pub(super) fn pop_unprepared(&mut self, topic: &Name) -> (Write, ReturnTo) {
        let queue = self.unprepared.get_mut(topic).expect("the topic has waiting writes");
        let first = queue.pop_front().expect("no queue is empty");
        if queue.is_empty() {
            self.unprepared.remove(topic);
        }
        first
    }

    pub(super) fn put_back_unprepared(&mut self, topic: Name, write: Write, to: ReturnTo) {
        self.unprepared.entry(topic).or_default().push_front((write, to));
    }

    /// Answers a write that was refused, or queues one that has to wait.
    pub(super) fn on_error(
        &mut self,
        write: Write,
        to: ReturnTo,
        error: WriteError,
        cx: &mut Context,
    ) {
        match error {
            WriteError::Refused(error) => cx.answer(to, Err(error)),
            WriteError::Wait(wait) => self.push(wait, write, to),
        }
    }

    /// Removes the writes that wait for this, in the order they came.
    pub(super) fn take(&mut self, wait: WaitFor) -> Vec<(Write, ReturnTo)> {
        std::mem::take(&mut self.queues[wait as usize])
    }
}
