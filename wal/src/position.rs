//! Offsets, positions, epochs and marks: the numbers that locate an event.

use std::{fmt, ops};

/// The number of an event in its topic, starting at 1. Zero comes before the first event.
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

/// A position in one log: a segment's number in the high half, and a byte of it in the low half.
/// Segments count from 1, so zero comes before everything.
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

/// Identifies one run of one log, from a start to the next. It is random, and never zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Epoch(pub u32);

/// A position together with the epoch that wrote it. A crash can lose positions, but the next run
/// has another epoch, so a mark never refers to two histories.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Mark {
    /// The run that wrote the last byte before `position`.
    pub epoch: Epoch,
    /// The end of a frame.
    pub position: Position,
}
