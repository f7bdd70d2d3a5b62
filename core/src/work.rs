//! Measures the work of a turn, so that no turn is long.
//!
//! The core has no clock of its own, so work is counted. One unit is about a nanosecond on a current
//! server. Whatever is done for each topic, group, subject, event or filter is charged where it is
//! done. A walk over any of those takes a [`Slice`], stops when that is over, and goes on in a later
//! turn. A client that only publishes or reads therefore waits for a few slices at most.

use crate::Stats;

/// The work of one slice. It is less than a round trip over loopback takes.
pub const SLICE_WORK: usize = 40_000;
/// The work of finding, adding or removing one item in a large table.
pub const LOOKUP_WORK: usize = 100;
/// The work of sending to one connection, which is nearly all the kernel's.
pub const SEND_WORK: usize = 5000;

/// An amount of work that a walk may do before it lets the turn go on.
#[derive(Clone, Copy, Debug)]
pub struct Slice {
    /// The value of the shard's work counter at which the slice is over.
    ends_at: u64,
}

/// Whether a walk has reached its end.
#[must_use]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// The slice ended first, and the walk needs another.
    More,
    /// The walk has ended.
    Done,
}

impl Slice {
    /// Begins a slice of the usual size.
    pub fn new(stats: &Stats) -> Self {
        Self::of(SLICE_WORK, stats)
    }

    /// Begins a slice of `work` units.
    pub fn of(work: usize, stats: &Stats) -> Self {
        Self { ends_at: stats.work.get() + work as u64 }
    }

    /// How much of the slice is left.
    pub fn left(self, stats: &Stats) -> usize {
        self.ends_at.saturating_sub(stats.work.get()) as usize
    }

    /// The same, or as a negative number by how much the slice was exceeded.
    pub fn balance(self, stats: &Stats) -> isize {
        self.ends_at.wrapping_sub(stats.work.get()) as isize
    }

    /// Whether the shard has done that much work since the slice began.
    pub fn is_over(self, stats: &Stats) -> bool {
        stats.work.get() >= self.ends_at
    }
}

impl Stats {
    /// Counts work that the shard has done.
    pub fn charge(&self, work: usize) {
        self.work.add(work);
    }
}
