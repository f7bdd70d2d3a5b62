//! A log's limits.

use std::sync::Arc;

use crate::SizeBudget;

/// The size and age limits of a log.
#[derive(Clone, Debug)]
pub struct Config {
    /// A segment takes no new batch once it is this long. A small budget makes it shorter.
    pub segment_bytes: usize,
    /// The largest batch that will be appended.
    pub batch_bytes_max: usize,
    /// How much of its sealed segments a log that is written fast leaves in the page cache.
    pub page_cache_bytes: u64,
    /// Events older than this are removed, unless the caller retains them.
    pub retention_ms: u64,
    /// The size budget, shared with the other logs of the set.
    pub size_budget: Arc<SizeBudget>,
}

impl Config {
    /// The length of a segment under the present budget. Retention frees whole segments, so a log's
    /// share must hold several. In memory they cost little, and exceeding the budget costs much.
    pub(super) fn segment_bytes_now(&self) -> usize {
        let segments = if self.size_budget.is_in_memory { 16 } else { 4 };
        let bytes_max = (self.size_budget.bytes_per_log() / segments).max(4096);
        bytes_max.min(self.segment_bytes as u64) as usize
    }
}
