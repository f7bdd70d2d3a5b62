//! The writes that the backend has confirmed, and that a mirror has yet to fetch.
//!
//! Such a write can be hidden for long: Kafka shows no record that follows an open transaction.
//! The mirror then knows of no lag, and yet lacks an event whose publisher has had its 202.

use std::collections::BTreeMap;

use millrace_core::{BackendOffset, Millis};

use super::lag_tracker::GRACE_MS;

/// A write that the backend has lost unnoticed would be awaited for ever, so a mirror gives up after
/// the longest that Kafka lets a transaction stay open by default.
pub(super) const WAIT_MS_MAX: u64 = 15 * 60 * 1000;

/// The same limit where the backend keeps the position. A record that it has handed to a broken
/// connection comes again within this time, but under another offset.
pub(super) const WAIT_MS_MAX_WITHOUT_POSITION: u64 = 30_000;

#[derive(Default)]
pub(super) struct AwaitedWrites {
    partitions: BTreeMap<u32, Awaited>,
}

/// Timing only the last write would never find one overdue while more keep coming.
struct Awaited {
    timed: Write,
    last: Write,
}

#[derive(Clone, Copy)]
struct Write {
    offset: u64,
    confirmed_at: Millis,
}

impl AwaitedWrites {
    pub(super) fn is_empty(&self) -> bool {
        self.partitions.is_empty()
    }

    pub(super) fn add(&mut self, BackendOffset { partition, offset }: BackendOffset, now: Millis) {
        let write = Write { offset, confirmed_at: now };
        let awaited =
            self.partitions.entry(partition).or_insert(Awaited { timed: write, last: write });
        awaited.last = write;
        // The backend reuses the offsets of writes that it has lost.
        awaited.timed.offset = awaited.timed.offset.min(offset);
    }

    /// The last awaited write of each partition.
    pub(super) fn last_offsets(&self) -> Vec<BackendOffset> {
        let last = |(&partition, awaited): (_, &Awaited)| BackendOffset {
            partition,
            offset: awaited.last.offset,
        };
        self.partitions.iter().map(last).collect()
    }

    pub(super) fn remove_fetched(&mut self, is_fetched: impl Fn(BackendOffset) -> bool) {
        self.partitions.retain(|&partition, Awaited { timed, last }| {
            if is_fetched(BackendOffset { partition, offset: timed.offset }) {
                *timed = *last;
            }
            !is_fetched(BackendOffset { partition, offset: last.offset })
        });
    }

    /// Gives up on the partitions whose last write has been awaited for `wait_ms_max`. Returns
    /// whether there were any.
    pub(super) fn expire(&mut self, wait_ms_max: u64, now: Millis) -> bool {
        let before = self.partitions.len();
        self.partitions.retain(|_, awaited| now < awaited.last.confirmed_at.after(wait_ms_max));
        self.partitions.len() < before
    }

    /// Whether a write has been awaited for too long. The time before `since` does not count.
    pub(super) fn is_overdue(&self, since: Millis, now: Millis) -> bool {
        self.partitions.values().any(|it| it.timed.confirmed_at.max(since).after(GRACE_MS) <= now)
    }
}
