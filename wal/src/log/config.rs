//! A log's limits, and the size budget that all logs of a broker share.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

/// The size and age limits of a log.
#[derive(Clone, Debug)]
pub struct Config {
    /// A segment takes no new batch once it is this long.
    pub segment_bytes: usize,
    /// The largest batch that will be appended.
    pub batch_bytes_max: usize,
    /// Events older than this are removed, unless the caller retains them.
    pub retention_ms: u64,
    /// The size budget, shared with the broker's other logs.
    pub size_budget: Arc<SizeBudget>,
}

/// The size budget of a broker, and how much of it all its logs use.
#[derive(Debug)]
pub struct SizeBudget {
    budget: u64,
    logs: u64,
    total: AtomicU64,
    kept: AtomicU64,
}

/// What one log has added to the shared [`SizeBudget`], in bytes.
#[derive(Clone, Copy, Default)]
pub(super) struct LogSize {
    pub(super) total: u64,
    pub(super) kept: u64,
}

impl SizeBudget {
    /// Creates a budget of `budget` bytes, to be shared by `logs` logs.
    pub fn new(budget: u64, logs: usize) -> Self {
        Self { budget, logs: logs as u64, total: 0.into(), kept: 0.into() }
    }

    /// The bytes in all logs.
    pub fn total(&self) -> u64 {
        self.total.load(Ordering::Relaxed)
    }

    /// The part of [`Self::total`] that is past retention but still needed.
    pub fn kept(&self) -> u64 {
        self.kept.load(Ordering::Relaxed)
    }

    pub(super) fn is_full(&self) -> bool {
        self.kept() >= self.budget
    }

    /// How many bytes a log of this size should remove. A busy log may use what the others leave,
    /// and is pushed back to an equal share as they grow.
    pub(super) fn excess(&self, size: LogSize) -> u64 {
        let over_share = size.total.saturating_sub(self.budget / self.logs);
        self.total().saturating_sub(self.budget).min(over_share)
    }

    pub(super) fn update(&self, old: LogSize, new: LogSize) {
        self.total.fetch_add(new.total.wrapping_sub(old.total), Ordering::Relaxed);
        self.kept.fetch_add(new.kept.wrapping_sub(old.kept), Ordering::Relaxed);
    }
}
