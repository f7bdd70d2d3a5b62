//! Checks that intervals, positions and heartbeats do not come too early.

use std::collections::BTreeMap;

use super::view::{LogView, ReaderOptions};
use crate::oracle::log_model::{Key, LogEvent};

/// The least time from one `position` to the next.
const POSITION_MS: u64 = 1000;

/// When one connection was last sent each kind of output.
#[derive(Default)]
pub(super) struct Timing {
    /// When the feed opened, or was last sent an event or a cursor.
    pub(super) sent_ms: u64,
    position_ms: Option<u64>,
    /// How many batches of events the connection has been sent.
    pub(super) batches: u64,
    /// When each subject last had a live event, and in which batch.
    subjects: BTreeMap<Key, (u64, u64)>,
}

impl Timing {
    pub(super) fn on_paced_event(&mut self, event: &LogEvent, view: LogView<'_>) {
        let now_ms = view.oracle.now_ms();
        let last = self.subjects.insert(event.key.clone(), (now_ms, self.batches));
        // If the cache has dropped a subject, the broker can conflate it only within one page.
        if let Some((last_ms, _)) =
            last.filter(|(_, batch)| *batch == self.batches || view.must_be_cached(event))
        {
            let (gap, interval) = (now_ms - last_ms, u64::from(view.options.interval_ms));
            assert!(gap >= interval, "{event} comes {gap} ms into an interval of {interval}");
        }
    }

    pub(super) fn on_position(&mut self, options: &ReaderOptions, now_ms: u64) {
        assert!(options.interest.topic().is_none(), "a feed of one topic is sent a position");
        let last_ms = self.position_ms.replace(now_ms);
        assert!(last_ms.is_none_or(|ms| ms + POSITION_MS <= now_ms), "positions come too often");
    }

    pub(super) fn on_heartbeat(&self, options: &ReaderOptions, now_ms: u64) {
        let (quiet, wanted) = (now_ms - self.sent_ms, u64::from(options.heartbeat_ms));
        assert!((1..=quiet).contains(&wanted), "a heartbeat of {wanted} ms comes after {quiet}");
    }
}
