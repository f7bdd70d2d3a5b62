//! The size budget that a set of logs shares, and how it is divided.
//!
//! | Of the budget | Holds |
//! |---|---|
//! | whatever it takes | the old events that the caller needs |
//! | up to a quarter | old dead letters, which count as needed |
//! | half of the rest | the newest events of each topic, up to a fair share |
//! | all that is left | the newest segments, whole |
//!
//! The rest is never less than a quarter. It is for the caller to keep its needs within the other
//! three; if they are more, the logs exceed the budget.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::SharedSizes;

/// The size budget of a set of logs, and how much of it they use.
#[derive(Debug, Default)]
pub struct SizeBudget {
    bytes: AtomicU64,
    logs: u64,
    pub(crate) is_in_memory: bool,
    total: AtomicU64,
    kept: AtomicU64,
    needed: AtomicU64,
    pub(crate) topics: SharedSizes,
    pub(crate) dead_letter_owners: SharedSizes,
}

/// What one log has added to the shared [`SizeBudget`], in bytes.
#[derive(Clone, Copy, Default)]
pub(crate) struct LogSize {
    pub(crate) total: u64,
    pub(crate) kept: u64,
}

impl SizeBudget {
    /// Creates a budget of `bytes`, to be shared by `logs` logs.
    pub fn new(bytes: u64, logs: usize) -> Self {
        Self { bytes: bytes.into(), logs: logs as u64, ..Self::default() }
    }

    /// Says whether the logs are in memory. They then need no sync and no checkpoint, and wait for
    /// retention rather than exceed the budget.
    #[must_use]
    pub fn in_memory(self, is_in_memory: bool) -> Self {
        Self { is_in_memory, ..self }
    }

    /// Changes the budget. Each log must then get [`Log::reconfigure`](crate::Log::reconfigure).
    pub fn set_bytes(&self, bytes: u64) {
        self.bytes.store(bytes, Relaxed);
    }

    /// The bytes in all logs.
    pub fn total(&self) -> u64 {
        self.total.load(Relaxed)
    }

    /// The part of [`Self::total`] that retention has kept of the segments that it removed.
    pub fn kept(&self) -> u64 {
        self.kept.load(Relaxed)
    }

    /// What each log has if all are equally busy.
    pub(crate) fn bytes_per_log(&self) -> u64 {
        self.bytes.load(Relaxed) / self.logs
    }

    pub(crate) fn room_for_dead_letters(&self) -> u64 {
        self.bytes.load(Relaxed) / 4
    }

    /// The room in which topics have fair shares. As it is only half of the rest, equally busy topics
    /// find their shares within the newest segments, and nothing of theirs is copied.
    pub(crate) fn room_for_topics(&self) -> u64 {
        self.rest() / 2
    }

    fn rest(&self) -> u64 {
        let bytes = self.bytes.load(Relaxed);
        bytes.saturating_sub(self.needed.load(Relaxed)).max(bytes / 4)
    }

    /// How many bytes of whole segments a log of this size should remove. A busy log may use what
    /// the others leave, and is pushed back to an equal share as they grow.
    pub(crate) fn excess(&self, size: LogSize) -> u64 {
        let limit = self.needed.load(Relaxed).saturating_add(self.rest());
        let share = limit.saturating_sub(self.kept()) / self.logs;
        self.total().saturating_sub(limit).min((size.total - size.kept).saturating_sub(share))
    }

    pub(crate) fn update(&self, old: LogSize, new: LogSize) {
        self.total.fetch_add(new.total.wrapping_sub(old.total), Relaxed);
        self.kept.fetch_add(new.kept.wrapping_sub(old.kept), Relaxed);
    }

    pub(crate) fn update_needed(&self, old_bytes: u64, new_bytes: u64) {
        self.needed.fetch_add(new_bytes.wrapping_sub(old_bytes), Relaxed);
    }
}
