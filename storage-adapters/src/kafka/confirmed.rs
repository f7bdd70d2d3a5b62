//! The writes that Kafka has just confirmed, which tell a tail of records that are on their way to it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use millrace_core::BackendOffset;

/// A record that has not been fetched by then holds up no other partition.
const KEPT_FOR: Duration = Duration::from_secs(1);

/// By partition, the offset after the last write and when that was confirmed.
type Ends = BTreeMap<u32, (u64, Instant)>;

#[derive(Default)]
pub(super) struct Confirmed(Mutex<HashMap<Arc<str>, Ends>>);

impl Confirmed {
    fn topics(&self) -> MutexGuard<'_, HashMap<Arc<str>, Ends>> {
        self.0.lock().expect("no holder panics")
    }

    pub(super) fn note<'a>(
        &self,
        topic: Arc<str>,
        origins: impl Iterator<Item = &'a BackendOffset>,
    ) {
        let now = Instant::now();
        let ends = origins.map(|origin| (origin.partition, (origin.offset + 1, now)));
        self.topics().entry(topic).or_default().extend(ends);
    }

    pub(super) fn ends_of(&self, topic: &str) -> BTreeMap<u32, u64> {
        let topics = self.topics();
        topics.get(topic).into_iter().flatten().map(|(id, (end, _))| (*id, *end)).collect()
    }

    pub(super) fn forget_old(&self, now: Instant) {
        self.topics().retain(|_, ends| {
            ends.retain(|_, (_, at)| now < *at + KEPT_FOR);
            !ends.is_empty()
        });
    }
}
