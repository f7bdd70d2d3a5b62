//! Decides whether a mirror lags its backend by too much for readers to treat it as current.
//!
//! A busy mirror always lags a little, so the size of the lag is not the measure. What counts is
//! how long the mirror takes to store the backlog that it was last known to have.

use millrace_core::Millis;

/// A mirror that takes longer than this over its backlog is stale.
pub(super) const GRACE_MS: u64 = 2000;

pub(super) struct LagTracker {
    /// How many records of the backlog measured at `since` are still to be fetched.
    backlog: u64,
    /// When the backlog was measured. `None` while there is no backlog.
    since: Option<Millis>,
    /// The previous backlog took too long, and none has been stored in time since.
    was_late: bool,
}

impl LagTracker {
    /// Creates the tracker of a mirror that has not yet caught up.
    pub(super) fn new(now: Millis) -> Self {
        Self { backlog: 0, since: Some(now), was_late: false }
    }

    pub(super) fn is_late(&self, now: Millis) -> bool {
        self.was_late || self.is_overdue(now)
    }

    fn is_overdue(&self, now: Millis) -> bool {
        self.since.is_some_and(|since| since.after(GRACE_MS) <= now)
    }

    /// Marks the mirror as late until it has caught up.
    pub(super) fn set_late(&mut self) {
        self.was_late = true;
    }

    /// Counts records that are on their way into the log.
    pub(super) fn on_fetched(&mut self, records: u64, now: Millis) {
        self.backlog = self.backlog.saturating_sub(records);
        self.since.get_or_insert(now);
    }

    /// Records that the fetched records are stored and `lag` more remain. Call it only once the
    /// mirror has caught up.
    pub(super) fn on_stored(&mut self, lag: u64, now: Millis) {
        if self.backlog.min(lag) == 0 {
            self.was_late = lag > 0 && self.is_overdue(now);
            (self.backlog, self.since) = (lag, (lag > 0).then_some(now));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Stores 100 records about once a second, and returns whether the mirror is late after each
    /// time.
    fn is_late_at(lags: &[u64]) -> Vec<bool> {
        let mut tracker = LagTracker::new(Millis(0));
        let step = |(second, lag): (u64, &u64)| {
            let now = Millis(second * 1050);
            tracker.on_fetched(100, now);
            tracker.on_stored(*lag, now);
            tracker.is_late(now)
        };
        (0..).zip(lags).map(step).collect()
    }

    #[test]
    fn a_steady_small_lag_is_current_and_a_steady_large_one_never_is() {
        assert_eq!(is_late_at(&[80; 9]), [false; 9]);
        assert_eq!(is_late_at(&[300; 9])[2..], [true; 7]);
        assert_eq!(is_late_at(&[300, 200, 100, 0]), [false, false, true, false]);
    }
}
