//! What a feed may be sent only so often.

use std::collections::BTreeMap;

use super::{View, Wish};
use crate::oracle::journal::{Fact, Key};

/// The least time from one `position` to the next.
const POSITION_MS: u64 = 1000;

/// All of it is about one connection.
#[derive(Default)]
pub(super) struct Pace {
    /// When the feed opened, or was last sent an event or a cursor.
    pub(super) sent_ms: u64,
    position_ms: Option<u64>,
    /// How many runs of events it has been sent.
    pub(super) runs: u64,
    /// When each subject last had a live event, and in which run.
    subjects: BTreeMap<Key, (u64, u64)>,
}

impl Pace {
    pub(super) fn on_paced_event(&mut self, fact: &Fact, view: View<'_>) {
        let now_ms = view.oracle.now.ms;
        let last = self.subjects.insert(fact.key.clone(), (now_ms, self.runs));
        // Of a subject that the cache has forgotten, the broker sees only one page at a time.
        if let Some((last_ms, _)) =
            last.filter(|(_, run)| *run == self.runs || view.remembers(fact))
        {
            let (gap, interval) = (now_ms - last_ms, u64::from(view.wish.interval_ms));
            assert!(gap >= interval, "{fact} comes {gap} ms into an interval of {interval}");
        }
    }

    pub(super) fn on_position(&mut self, wish: &Wish, now_ms: u64) {
        assert!(wish.interest.topic().is_none(), "a feed of one topic is sent a position");
        let last_ms = self.position_ms.replace(now_ms);
        assert!(last_ms.is_none_or(|ms| ms + POSITION_MS <= now_ms), "positions come too often");
    }

    pub(super) fn on_heartbeat(&self, wish: &Wish, now_ms: u64) {
        let (quiet, wanted) = (now_ms - self.sent_ms, u64::from(wish.heartbeat_ms));
        assert!((1..=quiet).contains(&wanted), "a heartbeat of {wanted} ms comes after {quiet}");
    }
}
