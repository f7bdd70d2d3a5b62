//! The log's time. It follows the wall clock, and makes a correction when that is set far back.
//!
//! A correction applies at once, and is appended before the next event. If a crash comes first, the
//! next start finds the same times and makes it again.

use rkyv::util::AlignedVec;

use crate::corrections::ClockRecord;
use crate::{ClockCorrections, Disk, Position, record};

/// While the clock is at most this far behind the newest event, new events get that event's time.
pub const CLOCK_TOLERANCE_MS: u64 = 1000;

pub(super) struct LogClock {
    corrections: ClockCorrections,
    /// The corrected arrival time of the newest event.
    time_ms: u64,
    /// The last reading of the wall clock. At a start, the time of the newest event.
    reading_ms: u64,
    /// Whether the latest correction has yet to be appended.
    is_dirty: bool,
}

impl LogClock {
    pub(super) fn new(corrections: ClockCorrections, time_ms: u64) -> Self {
        Self { corrections, time_ms, reading_ms: time_ms, is_dirty: false }
    }

    pub(super) fn corrections(&self) -> &ClockCorrections {
        &self.corrections
    }

    pub(super) fn time_ms(&self) -> u64 {
        self.time_ms
    }

    pub(super) fn is_ahead_of(&self, now_ms: u64) -> bool {
        self.time_ms > now_ms.saturating_add(CLOCK_TOLERANCE_MS)
    }

    pub(super) fn advance_to(&mut self, time_ms: u64) {
        self.time_ms = self.time_ms.max(time_ms);
    }

    /// Applies a reading of the wall clock. If that is behind the last reading, or far behind the
    /// newest event, returns how many milliseconds the readings went back, which may be zero.
    pub(super) fn set(&mut self, now_ms: u64, tail: Position, disk: &dyn Disk) -> Option<u64> {
        let previous_ms = std::mem::replace(&mut self.reading_ms, now_ms);
        if now_ms.saturating_sub(previous_ms) > CLOCK_TOLERANCE_MS
            && let Some(time_ms) = self.corrections.undo(tail, previous_ms, now_ms)
        {
            tracing::info!(log = disk.path(""), "the clock has returned to its earlier time");
            self.advance_to(time_ms);
            self.is_dirty = true;
        }
        let needs_correction = self.is_ahead_of(now_ms);
        if needs_correction {
            tracing::warn!(
                log = disk.path(""),
                by_ms = self.time_ms - now_ms,
                "the clock was set back; events with later times count as having arrived now"
            );
            self.corrections.step_back(tail, self.time_ms, now_ms);
            self.time_ms = now_ms;
            self.is_dirty = true;
        }
        (needs_correction || now_ms < previous_ms).then(|| previous_ms.saturating_sub(now_ms))
    }

    pub(super) fn is_dirty(&self) -> bool {
        self.is_dirty
    }

    pub(super) fn on_recorded(&mut self) {
        self.is_dirty = false;
    }

    /// Encodes all corrections, or returns `None` if there has never been one.
    pub(super) fn encode(&self) -> Option<AlignedVec> {
        let steps = self.corrections.steps();
        (!steps.is_empty()).then(|| record::encode(&ClockRecord { time_ms: self.time_ms, steps }))
    }
}
