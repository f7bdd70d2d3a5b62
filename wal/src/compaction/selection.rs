//! The events of one old file that a compaction keeps. They are chosen and measured by the index,
//! so that few of them have to be read.

use std::sync::Arc;

use super::retain_set::Offsets;
use crate::index::{Index, Run};
use crate::read::count_older;
use crate::segment::Segment;

/// One old file, as far as its index tells.
#[derive(Clone, Copy)]
pub(super) struct OldFile<'a> {
    pub(super) segment: &'a Arc<Segment>,
    pub(super) index: &'a Index,
    ages: Ages,
}

/// Which of a file's events are within the retention age.
#[derive(Clone, Copy)]
enum Ages {
    All,
    None,
    Since(u64),
}

impl<'a> OldFile<'a> {
    /// Events that arrived before `since_ms` are past their age.
    pub(super) fn new(segment: &'a Arc<Segment>, index: &'a Index, since_ms: u64) -> Self {
        let frame_starts = || index.frame_starts().iter().map(|at| at.to_native() as usize);
        let arrival_ms = |at: Option<usize>| Some(segment.event(at?).ok()?.arrival_ms());
        let ages = match (arrival_ms(frame_starts().min()), arrival_ms(frame_starts().max())) {
            (Some(oldest_ms), _) if oldest_ms >= since_ms => Ages::All,
            (_, Some(newest_ms)) if newest_ms < since_ms => Ages::None,
            _ => Ages::Since(since_ms),
        };
        Self { segment, index, ages }
    }

    /// The end of a run that is within the retention age.
    pub(super) fn within_age(self, run: Run<'a>) -> Run<'a> {
        let older = match self.ages {
            Ages::All => 0,
            Ages::None => run.len(),
            Ages::Since(since_ms) => {
                count_older(run.frame_starts, since_ms, |at| self.segment.event(at as usize))
            }
        };
        run.part(older..run.len())
    }
}

/// The parts of a run that have these offsets, oldest first.
pub(super) fn parts_in<'a>(run: Run<'a>, offsets: &Offsets) -> impl Iterator<Item = Run<'a>> {
    let parts =
        offsets.reaching(run.first).iter().map(move |&(first, last)| run.within(first, last));
    parts.take_while(|part| part.len() > 0)
}

pub(super) struct Selection<'a> {
    pub(super) file: OldFile<'a>,
    /// One for each of the index's frame starts.
    is_kept: Vec<bool>,
    /// The size of the events to keep, taking each at the mean size of its run.
    pub(super) bytes: u64,
    /// How many dead letters are left out only because their owner has too many.
    pub(super) evicted_dead_letters: usize,
}

impl<'a> Selection<'a> {
    pub(super) fn new(file: OldFile<'a>) -> Self {
        let is_kept = vec![false; file.index.frame_starts().len()];
        Self { file, is_kept, bytes: 0, evicted_dead_letters: 0 }
    }

    /// Keeps a run of this file. Returns how many bytes that adds.
    pub(super) fn keep(&mut self, run: Run<'_>) -> u64 {
        let bytes = run.bytes_of(self.count_left_out(run));
        self.is_kept[run.start..][..run.len()].fill(true);
        self.bytes += bytes;
        bytes
    }

    pub(super) fn count_left_out(&self, run: Run<'_>) -> usize {
        self.is_kept[run.start..][..run.len()].iter().filter(|is_kept| !**is_kept).count()
    }

    pub(super) fn is_empty(&self) -> bool {
        !self.is_kept.contains(&true)
    }

    pub(super) fn is_most_of_file(&self) -> bool {
        self.bytes >= self.file.segment.len() as u64 / 4 * 3
    }

    /// Where the frames to keep start, in the order of the log.
    pub(super) fn frame_starts(&self) -> Vec<u32> {
        let all = self.file.index.frame_starts().iter().zip(&self.is_kept);
        let mut kept = Vec::from_iter(all.filter(|it| *it.1).map(|it| it.0.to_native()));
        kept.sort_unstable();
        kept
    }
}
