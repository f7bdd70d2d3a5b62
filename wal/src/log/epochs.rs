//! This run's epoch and where earlier runs ended, which together tell whether a mark is valid.

use crate::record::EpochEnd;
use crate::{Epoch, Mark, Position};

/// How many earlier runs are remembered. Marks from older ones are no longer valid.
const EPOCHS_MAX: usize = 1024;

pub(super) struct Epochs {
    current: Epoch,
    /// Where earlier runs ended, oldest first.
    earlier: Vec<EpochEnd>,
}

impl Epochs {
    /// Takes as this run's epoch the first number from `random` on that is neither zero nor in use.
    pub(super) fn new(mut earlier: Vec<EpochEnd>, random: u32) -> Self {
        earlier.drain(..earlier.len().saturating_sub(EPOCHS_MAX));
        let is_unused = |epoch: &u32| *epoch != 0 && earlier.iter().all(|old| old.epoch != *epoch);
        let current = (0..=u32::MAX).map(|step| random.wrapping_add(step)).find(is_unused);
        Self { current: Epoch(current.expect("only a few epochs are taken")), earlier }
    }

    pub(super) fn current(&self) -> Epoch {
        self.current
    }

    /// An alias of the current epoch. It is never stored, so no later run accepts it.
    pub(super) fn volatile(&self) -> Epoch {
        Epoch(!self.current.0)
    }

    pub(super) fn earlier(&self) -> &[EpochEnd] {
        &self.earlier
    }

    /// Whether `mark` lies within what its run wrote. The current run has written up to `tail`.
    pub(super) fn contains(&self, mark: Mark, tail: Position) -> bool {
        let end = match self.earlier.iter().find(|old| old.epoch == mark.epoch.0) {
            Some(old) => Position(old.end),
            None if mark.epoch == self.current || mark.epoch == self.volatile() => tail,
            // The start of an empty log is in every history.
            None => return mark == Mark::default(),
        };
        mark.position <= end
    }
}
