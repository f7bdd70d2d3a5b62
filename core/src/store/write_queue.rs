//! Writes that cannot be carried out yet. Each waits for one thing, and is then tried again.

use millrace_wal::AppendError;

use crate::ApiError;
use crate::log_errors::for_append_error;
use crate::message::{Context, ReturnTo, Write};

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

/// One queue for each [`WaitFor`].
#[derive(Default)]
pub(super) struct WriteQueue([Vec<(Write, ReturnTo)>; 3]);

impl WriteQueue {
    pub(super) fn is_waiting_for_room(&self) -> bool {
        !self.0[WaitFor::Room as usize].is_empty()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Write> {
        self.0.iter().flatten().map(|(write, _)| write)
    }

    pub(super) fn push(&mut self, wait: WaitFor, write: Write, to: ReturnTo) {
        self.0[wait as usize].push((write, to));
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
        std::mem::take(&mut self.0[wait as usize])
    }
}
