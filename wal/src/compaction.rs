//! Compaction: finds the events of expired files that are still needed, and rewrites the files to
//! hold little else.

use std::io;
use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use foldhash::HashMap;
use rkyv::rend::u32_le;

use crate::file_id::FileId;
use crate::index::Run;
use crate::read::count_older;
use crate::segment::{Segment, Writer};
use crate::{Corruption, Offset, Position};

/// The events that compaction must keep.
#[derive(Debug, Default)]
pub struct RetainSet {
    topics: HashMap<Arc<str>, Vec<RetainedRange>>,
    /// Single events, of which there may be millions. Each topic's are in rising order.
    singles: HashMap<Arc<str>, Vec<u64>>,
}

#[derive(Debug)]
struct RetainedRange {
    offsets: RangeInclusive<u64>,
    not_before_ms: u64,
}

impl RetainSet {
    /// Keeps the events with these offsets that arrived at `not_before_ms` or later.
    pub fn add_range(
        &mut self,
        topic: &Arc<str>,
        offsets: RangeInclusive<Offset>,
        not_before_ms: u64,
    ) {
        let offsets = offsets.start().0..=offsets.end().0;
        let ranges = self.topics.entry(Arc::clone(topic)).or_default();
        ranges.push(RetainedRange { offsets, not_before_ms });
    }

    /// Keeps one event. Calls for one topic must come in rising order of offset.
    pub fn add_event(&mut self, topic: &Arc<str>, offset: Offset) {
        match self.singles.get_mut(topic) {
            Some(offsets) => offsets.push(offset.0),
            None => drop(self.singles.insert(Arc::clone(topic), vec![offset.0])),
        }
    }

    pub(crate) fn count(&self) -> usize {
        self.topics.len() + self.singles.values().map(Vec::len).sum::<usize>()
    }

    /// The indexes into `run` of the single events that are needed.
    fn singles_in(&self, topic: &str, run: Run<'_>) -> impl Iterator<Item = usize> {
        let offsets = self.singles.get(topic).map_or(&[][..], Vec::as_slice);
        let offsets = &offsets[offsets.partition_point(|offset| *offset < run.first)..];
        let indexes = offsets.iter().map(move |offset| (offset - run.first) as usize);
        indexes.take_while(move |index| *index < run.frame_starts.len())
    }

    /// Merges ranges that overlap or touch, as those of many groups on one topic do.
    fn merge(&mut self) {
        for ranges in self.topics.values_mut() {
            ranges.sort_unstable_by_key(|range| (range.not_before_ms, *range.offsets.start()));
            ranges.dedup_by(|later, earlier| {
                let (start, end) = (*earlier.offsets.start(), *earlier.offsets.end());
                let overlaps = later.not_before_ms == earlier.not_before_ms
                    && *later.offsets.start() <= end.saturating_add(1);
                if overlaps {
                    earlier.offsets = start..=end.max(*later.offsets.end());
                }
                overlaps
            });
        }
    }

    fn plan_file<'a>(&self, file: &'a Arc<Segment>) -> Result<FilePlan<'a>, Corruption> {
        let mut plan = FilePlan { file, frame_starts: Vec::new(), bytes: 0 };
        let mut needed = Vec::new();
        for (topic, run) in file.index()?.all_runs() {
            let ranges = self.topics.get(topic).into_iter().flatten();
            needed.extend(
                ranges.map(|range| range.indexes_in(run, file)).filter(|part| !part.is_empty()),
            );
            needed.extend(self.singles_in(topic, run).map(|index| index..index + 1));
            needed.sort_unstable_by_key(|part| part.start);
            let mut covered = 0;
            for part in needed.drain(..) {
                let frame_starts =
                    &run.frame_starts[part.start.max(covered)..part.end.max(covered)];
                covered = covered.max(part.end);
                plan.bytes += run.bytes as usize * frame_starts.len() / run.frame_starts.len();
                plan.frame_starts.push(frame_starts);
            }
        }
        Ok(plan)
    }
}

impl RetainedRange {
    /// The indexes into `run` of the events that are needed.
    fn indexes_in(&self, run: Run<'_>, file: &Arc<Segment>) -> Range<usize> {
        let index = |offset: u64| {
            offset.saturating_sub(run.first).min(run.frame_starts.len() as u64) as usize
        };
        let (start, end) =
            (index(*self.offsets.start()), index(self.offsets.end().saturating_add(1)));
        let frame_starts = run.frame_starts.get(start..end).unwrap_or_default();
        start + count_older(frame_starts, self.not_before_ms, |at| file.event(at as usize))..end
    }
}

/// The frames to keep of one file.
struct FilePlan<'a> {
    file: &'a Arc<Segment>,
    frame_starts: Vec<&'a [u32_le]>,
    /// Their size, estimated from the index so that the events need not be read.
    bytes: usize,
}

impl FilePlan<'_> {
    fn is_mostly_needed(&self) -> bool {
        self.bytes >= self.file.len() / 4 * 3
    }
}

/// The end of the newest event in some uncompacted segments. A corrupt segment counts as having
/// events up to its end.
pub(crate) fn events_end(segments: &[Arc<Segment>]) -> Option<Position> {
    let end_in = |segment: &Arc<Segment>| -> Result<_, Corruption> {
        let lasts = segment.index()?.all_runs().filter_map(|(_, run)| run.frame_starts.last());
        let last = lasts.map(|frame_start| frame_start.to_native() as usize).max();
        last.map(|at| Ok(segment.event(at)?.mark().position)).transpose()
    };
    let mut newest_first = segments.iter().rev();
    newest_first.find_map(|it| end_in(it).unwrap_or_else(|_| Some(it.end())))
}

/// Returns the files that replace `files`, which hold at least what is needed of them, in order.
///
/// It cannot fail: a file that cannot be read or rewritten stays as it is. Small files are merged,
/// or one idle subscriber would leave a file behind for every segment ever written.
pub(crate) fn compact(
    files: &[Arc<Segment>],
    mut retained: RetainSet,
    segment_bytes: usize,
) -> Vec<Arc<Segment>> {
    retained.merge();
    let mut kept = Vec::new();
    let mut merging = Vec::new();
    for file in files {
        let stays_unchanged = match retained.plan_file(file) {
            Ok(plan) if plan.frame_starts.is_empty() => continue,
            Ok(plan) if plan.is_mostly_needed() && file.len() >= segment_bytes / 8 => true,
            Ok(plan) => {
                merging.push(plan);
                false
            }
            Err(corruption) => {
                tracing::error!(%corruption, "retention leaves a damaged file alone");
                true
            }
        };
        if stays_unchanged
            || merging.iter().map(|plan| plan.bytes).sum::<usize>() >= segment_bytes / 2
        {
            merge(&mut merging, &mut kept);
        }
        if stays_unchanged {
            kept.push(Arc::clone(file));
        }
    }
    merge(&mut merging, &mut kept);
    kept
}

fn merge(plans: &mut Vec<FilePlan<'_>>, kept: &mut Vec<Arc<Segment>>) {
    let is_worthwhile =
        plans.len() > 1 || plans.first().is_some_and(|only| !only.is_mostly_needed());
    if let Some(FilePlan { file: last, .. }) = plans.last().filter(|_| is_worthwhile) {
        let id = FileId { rewrite: last.id.rewrite + 1, ..last.id };
        match rewrite(plans, last, id) {
            Ok(file) => {
                kept.push(file);
                plans.clear();
            }
            Err(error) => {
                tracing::warn!(file = last.disk.path(&id.name()), %error, "cannot rewrite old segments");
                // A leftover is removed at the next start.
                let _ = last.disk.remove(&id.name());
            }
        }
    }
    kept.extend(plans.drain(..).map(|plan| Arc::clone(plan.file)));
}

fn rewrite(plans: &[FilePlan<'_>], last: &Segment, id: FileId) -> io::Result<Arc<Segment>> {
    let events = plans
        .iter()
        .flat_map(|plan| {
            let mut frame_starts = plan.frame_starts.concat();
            frame_starts.sort_unstable();
            frame_starts.into_iter().map(|at| plan.file.event(at.to_native() as usize))
        })
        .collect::<Result<Vec<_>, _>>()
        .map_err(io::Error::other)?;
    let len: usize = events.iter().map(|event| event.stored_bytes()).sum();
    let capacity = len.next_multiple_of(last.disk.page_bytes());
    let mut writer = Writer::create(&last.disk, &last.corrections, id, capacity)?;
    last.disk.grow(&id.name(), &writer.segment().mapping, 0..capacity)?;
    events.iter().for_each(|event| writer.copy(event));
    let file = writer.seal();
    file.sync()?;
    file.mapping.allow_read_ahead();
    file.disk.rewrite_and_truncate(&file.name, len..len)?;
    file.index().map_err(io::Error::other)?;
    Ok(file)
}
