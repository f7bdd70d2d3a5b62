//! The writes that Kafka has just confirmed. They let a tail know of records that it is about to
//! fetch.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use millrace_core::BackendOffset;

/// How long a write is remembered. A record that is not fetched by then no longer delays other
/// partitions.
const RETENTION: Duration = Duration::from_secs(1);

/// For each partition, the offset after the last write, and when that write was confirmed.
type Ends = BTreeMap<u32, (u64, Instant)>;

#[derive(Default)]
pub(super) struct RecentWrites(Mutex<HashMap<Arc<str>, Ends>>);

impl RecentWrites {
    fn topics(&self) -> MutexGuard<'_, HashMap<Arc<str>, Ends>> {
        self.0.lock().expect("no holder panics")
    }

    pub(super) fn record<'a>(
        &self,
        topic: Arc<str>,
        offsets: impl Iterator<Item = &'a BackendOffset>,
    ) {
        let now = Instant::now();
        let ends = offsets
            .map(|backend_offset| (backend_offset.partition, (backend_offset.offset + 1, now)));
        self.topics().entry(topic).or_default().extend(ends);
    }

    pub(super) fn ends_of(&self, topic: &str) -> BTreeMap<u32, u64> {
        let topics = self.topics();
        topics.get(topic).into_iter().flatten().map(|(id, (end, _))| (*id, *end)).collect()
    }

    pub(super) fn expire(&self, now: Instant) {
        self.topics().retain(|_, ends| {
            ends.retain(|_, (_, at)| now < *at + RETENTION);
            !ends.is_empty()
        });
    }
}
