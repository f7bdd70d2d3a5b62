//! Finds the records that arrive after a newer one of their subject.
//!
//! Within a partition the backend's order counts, and between partitions only timestamps can. A
//! record comes late if its transaction was open, its broker was away or its queue was read last.

use std::hash::BuildHasher;
use std::num::NonZeroU64;

use foldhash::HashMap;
use foldhash::quality::RandomState;

/// At least this many subjects are remembered, over all mirrors, and at most twice as many. That
/// takes up to 26 MB.
const GENERATION_LEN: usize = 450_000;

#[derive(Default)]
pub(super) struct SubjectTimes {
    hasher: RandomState,
    /// The record that is each subject's snapshot, by the hash of its mirror and its subject.
    recent: HashMap<u64, Stamp>,
    /// What `recent` held when it was last full.
    older: HashMap<u64, Stamp>,
}

/// Where and when a record was stored.
#[derive(Clone, Copy)]
pub(super) struct Stamp {
    pub(super) partition: u32,
    pub(super) time_ms: Option<NonZeroU64>,
}

impl SubjectTimes {
    /// Makes a record its subject's newest and returns true, unless another partition has had a
    /// newer one. `mirror` tells apart the mirrors, and one mirror's rebuilds.
    pub(super) fn advance(&mut self, mirror: u64, subject: &str, new: Stamp) -> bool {
        let key = self.hasher.hash_one((mirror, subject));
        let last = self.recent.get(&key).or_else(|| self.older.get(&key));
        if last.is_some_and(|last| {
            last.partition != new.partition && new.time_ms.is_some() && new.time_ms < last.time_ms
        }) {
            return false;
        }
        self.recent.insert(key, new);
        if self.recent.len() == GENERATION_LEN {
            std::mem::swap(&mut self.recent, &mut self.older);
            self.recent.clear();
        }
        true
    }
}
