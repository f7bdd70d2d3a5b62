//! The sequence numbers that a line has sent, and that have not arrived.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

/// How long a missing packet gets to come on another line, or out of order, before it is requested.
const REORDER_WAIT: Duration = Duration::from_millis(1);
/// How long an answer gets to come.
const ANSWER_WAIT: Duration = Duration::from_millis(25);
/// Only so many of the oldest gaps are requested at a time.
const REQUESTED_MAX: usize = 64;

#[derive(Default)]
pub(super) struct Gaps {
    /// By their first numbers. No two overlap.
    gaps: BTreeMap<u64, Gap>,
}

#[derive(Clone, Copy)]
struct Gap {
    end: u64,
    request_at: Instant,
    is_requested: bool,
}

impl Gaps {
    pub(super) fn first(&self) -> Option<Range<u64>> {
        self.gaps.first_key_value().map(|(start, gap)| *start..gap.end)
    }

    /// Adds numbers that are in no gap yet.
    pub(super) fn add(&mut self, missing: Range<u64>, now: Instant) {
        if missing.is_empty() {
            return;
        }
        match self.gaps.range_mut(..missing.start).next_back() {
            Some((_, gap)) if gap.end == missing.start => gap.end = missing.end,
            _ => {
                let gap =
                    Gap { end: missing.end, request_at: now + REORDER_WAIT, is_requested: false };
                self.gaps.insert(missing.start, gap);
            }
        }
    }

    /// Takes out numbers that have arrived. Returns whether any of them was missing.
    pub(super) fn fill(&mut self, arrived: Range<u64>, now: Instant) -> bool {
        let mut has_filled = false;
        while let Some((&start, &gap)) = self.gaps.range(..arrived.end).next_back()
            && gap.end > arrived.start
            && !arrived.is_empty()
        {
            has_filled = true;
            self.gaps.remove(&start);
            if start < arrived.start {
                self.gaps.insert(start, Gap { end: arrived.start, ..gap });
            }
            if arrived.end < gap.end {
                // An answer is one packet, so the rest of a gap is requested as soon as that has come.
                let request_at = if gap.is_requested { now } else { gap.request_at };
                self.gaps.insert(arrived.end, Gap { request_at, ..gap });
            }
        }
        has_filled
    }

    /// The next gap that is due to be requested.
    pub(super) fn poll_request(&mut self, now: Instant) -> Option<Range<u64>> {
        let (start, gap) =
            self.gaps.iter_mut().take(REQUESTED_MAX).find(|it| it.1.request_at <= now)?;
        (gap.request_at, gap.is_requested) = (now + ANSWER_WAIT, true);
        Some(*start..gap.end)
    }

    pub(super) fn next_request_at(&self) -> Option<Instant> {
        self.gaps.values().take(REQUESTED_MAX).map(|gap| gap.request_at).min()
    }
}
