//! Simulated time, and how much of the past the broker must have synced by now.

use crate::plan::UNIX_MS_AT_START;

/// A point in the run. Steps order what happens within one millisecond.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Moment {
    step: u64,
    pub(crate) ms: u64,
    pub(crate) unix_ms: u64,
}

#[derive(Default)]
pub(crate) struct Clock {
    pub(crate) now: Moment,
    /// When the broker last started.
    pub(super) started: Moment,
    /// The broker has had time to sync whatever it answered before this time.
    pub(super) stored_before_ms: u64,
    /// The latest time that the wall clock has ever shown.
    pub(super) unix_ms_max: u64,
    delayed_until_ms: u64,
    wall_clock_lag_ms: u64,
}

impl Clock {
    /// Advances by a millisecond. `sync_deadline_ms` is `None` if the broker cannot sync at all.
    pub(super) fn tick(&mut self, sync_deadline_ms: Option<u64>) {
        self.now.ms += 1;
        self.now.unix_ms = UNIX_MS_AT_START + self.now.ms - self.wall_clock_lag_ms;
        self.unix_ms_max = self.unix_ms_max.max(self.now.unix_ms);
        if let Some(since_ms) = sync_deadline_ms.map(|ms| self.now.ms.saturating_sub(ms))
            && since_ms >= self.delayed_until_ms
        {
            self.stored_before_ms = since_ms;
        }
    }

    /// Returns a moment that is later than all earlier ones.
    pub(crate) fn moment(&mut self) -> Moment {
        self.now.step += 1;
        self.now
    }

    /// Until `ms`, the broker is not expected to store anything on time.
    pub(crate) fn allow_delay_until(&mut self, ms: u64) {
        self.delayed_until_ms = self.delayed_until_ms.max(ms);
    }

    pub(crate) fn is_delayed(&self) -> bool {
        self.now.ms < self.delayed_until_ms
    }

    pub(crate) fn set_wall_clock_back(&mut self, ms: u64) {
        self.wall_clock_lag_ms += ms;
    }
}
