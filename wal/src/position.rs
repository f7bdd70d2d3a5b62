//! The numbers that say where something is.

use std::{fmt, ops};

/// Counts events in one topic: 1, 2, 3. Zero stands before the first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Offset(pub u64);

impl Offset {
    /// The offset after this one.
    #[must_use]
    pub fn next(self) -> Self {
        self + 1
    }

    /// The offset before this one, or zero.
    #[must_use]
    pub fn previous(self) -> Self {
        Self(self.0.saturating_sub(1))
    }
}

impl ops::Add<u64> for Offset {
    type Output = Self;

    fn add(self, events: u64) -> Self {
        Self(self.0.saturating_add(events))
    }
}

impl fmt::Display for Offset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A place in one log: a segment's number in the high half, a byte of it in the low half.
/// Segments count from 1, so zero stands before everything.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Position(pub u64);

impl Position {
    pub(crate) fn new(segment: u32, at: usize) -> Self {
        Self(u64::from(segment) << 32 | at as u64)
    }

    pub(crate) fn segment(self) -> u32 {
        (self.0 >> 32) as u32
    }

    pub(crate) fn at(self) -> usize {
        self.0 as u32 as usize
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.segment(), self.at())
    }
}

/// Names one run of one log, from a start to the next. Drawn at random; never zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Epoch(pub u32);

/// Everything before `position`, as the run `epoch` wrote it. A crash can take back positions, but
/// the next run has another epoch, so a mark never names two histories.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Mark {
    /// The run that wrote the last byte before `position`.
    pub epoch: Epoch,
    /// The end of a frame.
    pub position: Position,
}
