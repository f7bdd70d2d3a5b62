//! Corrections to the arrival times that a log stored while the wall clock was wrong.
//!
//! Stored events never change. When the clock is set far back, the log records where that happened,
//! and no earlier event counts as having arrived later than the new time. Corrected times never go
//! down along the log, so they can be searched, and what is oldest still expires first.
//!
//! It may be the new time that is wrong, as on a machine that boots in 1970. A step is therefore
//! undone when the clock jumps forward by as much, or else every event would then look ancient.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, RwLock};

use rkyv::{Archive, Deserialize, Serialize};

use crate::Position;

/// Beyond this many steps, the smallest is dropped.
const STEPS_MAX: usize = 64;

/// The frame that holds all corrections of a log.
#[derive(Archive, Serialize, Deserialize, Clone, Debug)]
pub(crate) struct ClockRecord {
    /// The time that the next event must not precede.
    pub(crate) time_ms: u64,
    /// Oldest first.
    pub(crate) steps: Vec<Step>,
}

/// One step back of the clock: it read `to_ms` while the newest event had the time `from_ms`.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug)]
pub(crate) struct Step {
    /// The end of the log when the step was found.
    at: u64,
    from_ms: u64,
    to_ms: u64,
    /// Where the log ended when the step was undone, or zero.
    undone_at: u64,
}

impl Step {
    fn size_ms(&self) -> u64 {
        self.from_ms.saturating_sub(self.to_ms)
    }

    fn apply(&self, end: Position, time_ms: u64) -> u64 {
        match self.undone_at {
            0 if end.0 <= self.at => time_ms.min(self.to_ms),
            until if self.at < end.0 && end.0 <= until => time_ms.max(self.from_ms),
            _ => time_ms,
        }
    }
}

/// Maps the stored arrival times of one log to corrected ones, from which ages are counted. Clones
/// share their state, and so see later corrections too.
#[derive(Clone, Debug, Default)]
pub struct ClockCorrections(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    /// No step affects an event beyond this position, so new events never take the lock.
    affected_end: AtomicU64,
    steps: RwLock<Vec<Step>>,
}

impl ClockCorrections {
    /// Returns the corrected arrival time of the event that ends at `end` and was stored with
    /// `time_ms`.
    #[inline]
    pub fn arrival_ms(&self, end: Position, time_ms: u64) -> u64 {
        if !self.affects(end) {
            return time_ms;
        }
        self.read(|steps| steps.iter().fold(time_ms, |time_ms, step| step.apply(end, time_ms)))
    }

    /// Whether the event that ends at `end` is older than the latest correction.
    #[inline]
    pub(crate) fn affects(&self, end: Position) -> bool {
        end.0 <= self.0.affected_end.load(Ordering::Acquire)
    }

    pub(crate) fn steps(&self) -> Vec<Step> {
        self.read(<[Step]>::to_vec)
    }

    pub(crate) fn restore(&self, stored: Vec<Step>) {
        self.update(|steps| *steps = stored);
    }

    pub(crate) fn step_back(&self, tail: Position, from_ms: u64, to_ms: u64) {
        self.update(|steps| {
            if steps.len() >= STEPS_MAX {
                let smallest = (0..steps.len()).min_by_key(|index| steps[*index].size_ms());
                steps.remove(smallest.expect("there are steps"));
            }
            steps.push(Step { at: tail.0, from_ms, to_ms, undone_at: 0 });
        });
    }

    /// Undoes the step that a forward jump of the clock reverts, if there is one, and all later
    /// steps. Returns the latest time that the log had before them.
    pub(crate) fn undo(&self, tail: Position, before_ms: u64, now_ms: u64) -> Option<u64> {
        // The clock need not have been exact before the step, so a tenth less is enough.
        let is_reverted = |step: &Step| {
            step.undone_at == 0
                && before_ms < step.from_ms
                && now_ms.saturating_sub(before_ms) >= step.size_ms() - step.size_ms() / 10
        };
        let first = self.read(|steps| steps.iter().position(is_reverted))?;
        self.update(|steps| {
            let active = steps[first..].iter_mut().filter(|step| step.undone_at == 0);
            active.for_each(|step| step.undone_at = tail.0);
            steps[first..].iter().map(|step| step.from_ms).max()
        })
    }

    fn read<T>(&self, read: impl FnOnce(&[Step]) -> T) -> T {
        read(&self.0.steps.read().expect("nothing panics under the lock"))
    }

    fn update<T>(&self, update: impl FnOnce(&mut Vec<Step>) -> T) -> T {
        let mut steps = self.0.steps.write().expect("nothing panics under the lock");
        let result = update(&mut steps);
        let affected_end = steps.iter().map(|step| step.at.max(step.undone_at)).max();
        self.0.affected_end.store(affected_end.unwrap_or(0), Ordering::Release);
        result
    }
}
