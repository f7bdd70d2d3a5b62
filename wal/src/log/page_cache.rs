//! Keeps a log that is written fast from filling the page cache.
//!
//! Such a log would push out all that others have cached, and then make each new page wait for the
//! kernel to reclaim an old one. On a virtual machine, a page that has long been free costs more still:
//! several times as much as all else that an append does. So the log gives its own older pages back, and
//! its next segments get those.
//!
//! A slow log pays little for its pages, and leaves them to the kernel. So does a fast one while
//! somebody reads that far back.

use std::collections::VecDeque;

use crate::Position;
use crate::segment::Segment;

/// A log is fast if it writes all that it may cache within this time.
const FAST_MS_MAX: u64 = 10_000;

pub(super) struct PageCache {
    bytes_max: u64,
    /// The newest sealed segments, oldest first.
    cached: VecDeque<CachedSegment>,
    cached_bytes: u64,
    /// The oldest sealed segment that has been read since the last one was sealed.
    oldest_read: Option<u32>,
    /// The segments to evict, once they are on disk.
    due: VecDeque<u32>,
}

struct CachedSegment {
    number: u32,
    bytes: u64,
    sealed_ms: u64,
}

impl PageCache {
    pub(super) fn new(bytes_max: u64) -> Self {
        let (cached, cached_bytes, oldest_read, due) = Default::default();
        Self { bytes_max, cached, cached_bytes, oldest_read, due }
    }

    /// Notes that a helper thread has read up to here.
    pub(super) fn on_read(&mut self, position: Position) {
        let segment = position.segment();
        self.oldest_read = Some(self.oldest_read.map_or(segment, |oldest| oldest.min(segment)));
    }

    pub(super) fn on_sealed(&mut self, segment: &Segment, now_ms: u64) {
        self.add(segment.id.segment, segment.len() as u64, now_ms);
    }

    fn add(&mut self, number: u32, bytes: u64, now_ms: u64) {
        self.cached.push_back(CachedSegment { number, bytes, sealed_ms: now_ms });
        self.cached_bytes += bytes;
        let oldest_read = self.oldest_read.take();
        while let Some(oldest) = self.cached.pop_front_if(|oldest| {
            self.cached_bytes > self.bytes_max || oldest.sealed_ms + FAST_MS_MAX < now_ms
        }) {
            self.cached_bytes -= oldest.bytes;
            let is_fast = now_ms <= oldest.sealed_ms + FAST_MS_MAX;
            if is_fast && oldest_read.is_none_or(|read| read > oldest.number) {
                self.due.push_back(oldest.number);
            }
        }
    }

    /// The number of the next segment to evict. `synced` is how far the log is on disk.
    pub(super) fn poll_eviction(&mut self, synced: Position) -> Option<u32> {
        self.due.pop_front_if(|number| *number < synced.segment())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Seals six segments, of which two fit the cache. Returns those that are evicted.
    fn evicted(interval_ms: u64, reader_at: Option<u32>, synced_segment: u32) -> Vec<u32> {
        let mut cache = PageCache::new(200);
        for number in 1..=6 {
            reader_at.into_iter().for_each(|segment| cache.on_read(Position::new(segment, 0)));
            cache.add(number, 100, u64::from(number) * interval_ms);
        }
        std::iter::from_fn(|| cache.poll_eviction(Position::new(synced_segment, 0))).collect()
    }

    #[test]
    fn a_fast_log_evicts_what_is_synced_and_behind_all_readers() {
        assert_eq!(evicted(100, None, 7), [1, 2, 3, 4]);
        assert_eq!(evicted(100, None, 3), [1, 2]);
        assert_eq!(evicted(100, Some(2), 7), [1]);
    }

    #[test]
    fn a_slow_log_evicts_nothing() {
        assert_eq!(evicted(6000, None, 7), [0; 0]);
    }
}
