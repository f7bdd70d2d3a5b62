//! The numbers by which a native client settles its deliveries. They count up on each connection, so
//! one range acks any number of deliveries.

use std::collections::BTreeMap;
use std::ops::Range;

use millrace_core::{ApiError, Delivery, DeliveryId, ErrorCode};

/// Beyond this many runs, the oldest is forgotten. Its deliveries then time out, and come again.
const RUNS_MAX: usize = 1 << 18;
/// The most deliveries that one frame settles. It is the most that one subscription has in flight.
const ACKS_MAX: usize = 100_000;

/// The deliveries that have been sent and not settled.
#[derive(Default)]
pub(super) struct Deliveries {
    /// By the number of the first delivery in each.
    runs: BTreeMap<u64, Run>,
    next: u64,
}

/// Deliveries with consecutive numbers, of one group's events with consecutive offsets.
#[derive(Clone, Copy)]
struct Run {
    first: DeliveryId,
    attempt: u32,
    len: u64,
}

impl Deliveries {
    /// Numbers some deliveries. Returns the number of the first.
    pub(super) fn add(&mut self, deliveries: &[Delivery]) -> u64 {
        let first = self.next;
        let is_next = |a: &Delivery, b: &Delivery| (a.id.later(1), a.attempt) == (b.id, b.attempt);
        for run in deliveries.chunk_by(is_next) {
            let run = Run { first: run[0].id, attempt: run[0].attempt, len: run.len() as u64 };
            self.runs.insert(self.next, run);
            self.next += run.len;
            if self.runs.len() > RUNS_MAX {
                self.runs.pop_first();
            }
        }
        first
    }

    /// The id and the attempt of a delivery.
    pub(super) fn get(&self, number: u64) -> Result<(DeliveryId, u32), ApiError> {
        let found =
            self.runs.range(..=number).next_back().filter(|(start, run)| number - *start < run.len);
        found
            .map(|(start, run)| (run.first.later(number - start), run.attempt))
            .ok_or_else(DeliveryId::unknown)
    }

    /// Removes the deliveries that have these numbers, and returns their ids.
    pub(super) fn take(
        &mut self,
        ranges: impl Iterator<Item = Range<u64>>,
    ) -> Result<Vec<DeliveryId>, ApiError> {
        let mut ids = Vec::new();
        for (index, range) in ranges.filter(|range| !range.is_empty()).enumerate() {
            self.split_at(range.start);
            self.split_at(range.end);
            for (_, run) in self.runs.extract_if(range, |_, _| true) {
                ids.extend((0..run.len).map(|index| run.first.later(index)));
                if ids.len() > ACKS_MAX {
                    break;
                }
            }
            if index.max(ids.len()) > ACKS_MAX {
                let message =
                    format!("one frame may settle {ACKS_MAX} deliveries; these will come again");
                return Err(ApiError::new(ErrorCode::TooLarge, message));
            }
        }
        Ok(ids)
    }

    /// Makes sure that no run has both `number` and the one before it.
    fn split_at(&mut self, number: u64) {
        if let Some((start, run)) = self.runs.range_mut(..number).next_back()
            && let len = number - start
            && len < run.len
        {
            let rest = Run { first: run.first.later(len), len: run.len - len, ..*run };
            run.len = len;
            self.runs.insert(number, rest);
        }
    }

    pub(super) fn memory_bytes(&self) -> usize {
        self.runs.len() * 2 * size_of::<(u64, Run)>()
    }
}
