//! Decides which segments have expired, and removes them in an order that any crash leaves
//! recoverable.
//!
//! A compaction job first copies the events that stay into new files. Then a `Layout`
//! record names the files that make up the log from now on. Only when that is synced are the old
//! files removed.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use super::checkpoint::Checkpoints;
use super::config::Config;
use super::segments::Segments;
use crate::budget::LogSize;
use crate::compaction::{Compacted, Compaction, Compactor};
use crate::job::Work;
use crate::record::KeptFile;
use crate::recovery::Recovered;
use crate::segment::Segment;
use crate::{ClockCorrections, CompactionReport, Position, RetainSet};

/// How often the kept files are compacted again, to drop events that are no longer needed.
const RECOMPACT_INTERVAL_MS: u64 = 1000;

/// That interval grows by a millisecond for so many entries of a compaction, which bounds its cost.
const ENTRIES_PER_INTERVAL_MS: u64 = 50;

pub(super) struct Retention {
    config: Config,
    corrections: ClockCorrections,
    /// All segments from this one on exist as they were written.
    first_uncompacted: u32,
    /// The end of the newest event before that segment.
    floor: Position,
    /// For each uncompacted sealed segment, the uncorrected time of the newest event up to its end.
    times_ms: VecDeque<u64>,
    /// The time of the first event in the active segment.
    active_since_ms: Option<u64>,
    stage: Stage,
    /// When the last compaction began, and how long after that the next is due even if no segment
    /// has expired.
    compacted_at_ms: u64,
    recompact_after_ms: u64,
    /// Whether a segment was sealed since then, so that other logs do not yet know of its topics.
    has_sealed: bool,
    /// Files to remove once the log is synced up to the given position.
    retired: VecDeque<(Position, Vec<Arc<Segment>>)>,
    /// Files that are removed, but stay mapped because someone holds an event of theirs.
    held: Vec<Arc<Segment>>,
    /// The size of the sealed files, as of the last change to their list.
    sealed_size: LogSize,
    reported: LogSize,
}

enum Stage {
    Idle(Box<Compactor>),
    /// The caller is finding out what it needs.
    Planned(Box<Compactor>),
    Compacting,
    /// The job is done, and its result waits for [`Retention::commit`].
    Ready(Replacement),
}

/// The oldest `replaced` sealed files give way to `kept`.
struct Replacement {
    replaced: usize,
    kept: Vec<Arc<Segment>>,
    /// The replaced files that are not among `kept`.
    dropped: Vec<Arc<Segment>>,
    /// How many of the replaced files were uncompacted segments.
    expired: usize,
    floor: Position,
    compactor: Box<Compactor>,
    report: CompactionReport,
}

/// Retention's part of a `Layout` record: which files make up the log.
pub(super) struct FileList {
    pub(super) first_uncompacted: u32,
    pub(super) floor: Position,
    pub(super) kept: Vec<KeptFile>,
}

impl FileList {
    fn new(first_uncompacted: u32, floor: Position, kept: &[Arc<Segment>]) -> Self {
        let describe = |file: &Arc<Segment>| KeptFile {
            segment: file.id.segment,
            rewrite: file.id.rewrite,
            len: file.len() as u32,
        };
        Self { first_uncompacted, floor, kept: kept.iter().map(describe).collect() }
    }
}

impl Retention {
    pub(super) fn new(config: Config, log: &mut Recovered) -> Self {
        let kept = &log.files[..log.files.len() - log.times_ms.len()];
        let compactor =
            Compactor::new(&config.size_budget, kept.iter().map(Segment::size_bytes).sum());
        Self {
            config,
            corrections: log.corrections.clone(),
            first_uncompacted: log.first_uncompacted,
            floor: log.retention_floor,
            times_ms: mem::take(&mut log.times_ms),
            active_since_ms: None,
            stage: Stage::Idle(compactor),
            compacted_at_ms: 0,
            recompact_after_ms: 0,
            has_sealed: !log.files.is_empty(),
            retired: VecDeque::new(),
            held: Vec::new(),
            sealed_size: LogSize::default(),
            reported: LogSize::default(),
        }
    }

    pub(super) fn set_age(&mut self, retention_ms: u64) {
        self.config.retention_ms = retention_ms;
        self.recompact_after_ms = 0;
    }

    pub(super) fn first_uncompacted(&self) -> u32 {
        self.first_uncompacted
    }

    pub(super) fn floor(&self) -> Position {
        self.floor
    }

    pub(super) fn is_idle(&self) -> bool {
        matches!(self.stage, Stage::Idle(_))
    }

    pub(super) fn file_list(&self, segments: &Segments) -> FileList {
        FileList::new(self.first_uncompacted, self.floor, self.split(segments).0)
    }

    pub(super) fn on_event(&mut self, time_ms: u64) {
        self.active_since_ms.get_or_insert(time_ms);
    }

    pub(super) fn on_sealed(&mut self, segments: &Segments, time_ms: u64) {
        self.times_ms.push_back(time_ms);
        (self.active_since_ms, self.has_sealed) = (None, true);
        self.measure(segments);
    }

    pub(super) fn on_clock_set_back(&mut self, now_ms: u64, by_ms: u64) {
        self.active_since_ms = self.active_since_ms.map(|since| since.min(now_ms));
        self.compacted_at_ms = self.compacted_at_ms.saturating_sub(by_ms);
    }

    /// Whether the active segment should be sealed for its age. A quiet log would otherwise keep
    /// it, and the events in it, for ever.
    pub(super) fn is_roll_due(&self, now_ms: u64) -> bool {
        let span_ms = self.config.retention_ms / 4;
        self.active_since_ms.is_some_and(|since| since.saturating_add(span_ms) <= now_ms)
    }

    /// How many bytes of sealed segments are over the size budget.
    pub(super) fn excess(&self) -> u64 {
        let sealed_bytes = self.sealed_size.total - self.sealed_size.kept;
        self.config.size_budget.excess(self.reported).min(sealed_bytes)
    }

    /// Plans a compaction and returns where it ends, if one is due. If an expired segment has to
    /// stay for now, as one does that a start would replay, requests a checkpoint.
    pub(super) fn plan(
        &mut self,
        segments: &Segments,
        checkpoints: &mut Checkpoints,
        now_ms: u64,
    ) -> Option<Position> {
        let (kept, uncompacted) = self.split(segments);
        let expired = self.count_expired(uncompacted, now_ms);
        let is_removable = |segment: &&Arc<Segment>| {
            (self.config.size_budget.is_in_memory
                || segment.id.segment < checkpoints.replay_start().segment())
                && segments.is_finished(segment)
        };
        let removable = uncompacted[..expired].iter().take_while(is_removable).count();
        if removable < expired {
            let (segment, time_ms) = (&uncompacted[removable], self.times_ms[removable]);
            checkpoints.request(self.is_past_age(segment, time_ms, now_ms));
        }
        // Once the shares of topics matter, each log must count its own, whether or not it is over.
        let budget = &self.config.size_budget;
        let must_count = self.has_sealed && budget.total() > budget.room_for_topics();
        let may_repeat = now_ms >= self.compacted_at_ms + self.recompact_after_ms;
        let is_due = removable > 0 || (may_repeat && (must_count || !kept.is_empty()));
        if is_due {
            self.stage = match mem::replace(&mut self.stage, Stage::Compacting) {
                Stage::Idle(compactor) => Stage::Planned(compactor),
                _ => panic!("a log has one compaction at a time"),
            };
        }
        is_due.then(|| Position::new(self.first_uncompacted + removable as u32, 0))
    }

    /// Returns the work that compacts all files before `end`.
    pub(super) fn begin(
        &mut self,
        segments: &Segments,
        end: Position,
        retained: RetainSet,
        segment_bytes: usize,
        now_ms: u64,
    ) -> Work {
        let Stage::Planned(compactor) = mem::replace(&mut self.stage, Stage::Compacting) else {
            panic!("a compaction is planned before it begins");
        };
        (self.compacted_at_ms, self.has_sealed) = (now_ms, false);
        let sealed = Arc::clone(segments.sealed());
        Work::Compact(Box::new(Compaction {
            compactor,
            kept_before: self.split(segments).0.len(),
            replaced: sealed.partition_point(|file| file.id.segment < end.segment()),
            sealed,
            retained,
            since_ms: now_ms.saturating_add(1).saturating_sub(self.config.retention_ms),
            segment_bytes,
        }))
    }

    pub(super) fn on_compacted(&mut self, compacted: Compacted, segments: &Segments) {
        let Compacted { compactor, replaced, kept, events_end, entries, is_partial, report } =
            compacted;
        let interval_ms = RECOMPACT_INTERVAL_MS + entries as u64 / ENTRIES_PER_INTERVAL_MS;
        self.recompact_after_ms = if is_partial { 0 } else { interval_ms };
        let is_dropped =
            |file: &&Arc<Segment>| kept.binary_search_by_key(&file.id, |kept| kept.id).is_err();
        let dropped = segments.sealed()[..replaced].iter().filter(is_dropped).cloned().collect();
        let expired = replaced - self.split(segments).0.len();
        let floor = events_end.unwrap_or(self.floor);
        self.stage = Stage::Ready(Replacement {
            replaced,
            kept,
            dropped,
            expired,
            floor,
            compactor,
            report,
        });
    }

    /// The list that must be appended before [`Self::commit`], if a compaction has changed it.
    pub(super) fn pending_file_list(&self) -> Option<FileList> {
        let Stage::Ready(Replacement { kept, dropped, expired, floor, .. }) = &self.stage else {
            return None;
        };
        (*expired > 0 || !dropped.is_empty())
            .then(|| FileList::new(self.first_uncompacted + *expired as u32, *floor, kept))
    }

    /// Applies a finished compaction, if there is one. The files that it retires are removed once
    /// the log is synced up to `tail`.
    pub(super) fn commit(
        &mut self,
        segments: &mut Segments,
        tail: Position,
    ) -> Option<CompactionReport> {
        let replacement = match mem::replace(&mut self.stage, Stage::Compacting) {
            Stage::Ready(replacement) => replacement,
            stage => {
                self.stage = stage;
                return None;
            }
        };
        let Replacement { replaced, kept, dropped, expired, floor, compactor, report } =
            replacement;
        self.stage = Stage::Idle(compactor);
        self.first_uncompacted += expired as u32;
        self.floor = floor;
        self.times_ms.drain(..expired);
        if !dropped.is_empty() {
            segments.replace_oldest(replaced, kept);
            dropped.iter().for_each(|file| file.retire());
            self.retired.push_back((tail, dropped));
        }
        self.measure(segments);
        Some(report)
    }

    /// Returns the removal of retired files whose `Layout` record is now synced.
    pub(super) fn poll_removal(&mut self, synced: Position) -> Option<Work> {
        let (_, files) = self.retired.pop_front_if(|(end, _)| *end <= synced)?;
        Some(Work::Remove(files))
    }

    /// Returns the work that unmaps removed files, if any are still mapped.
    pub(super) fn poll_release(&mut self) -> Option<Work> {
        (!self.held.is_empty()).then(|| Work::Release(mem::take(&mut self.held)))
    }

    pub(super) fn on_still_held(&mut self, mut files: Vec<Arc<Segment>>) {
        self.held.append(&mut files);
    }

    /// Adds up the sealed files, whose list has changed.
    pub(super) fn measure(&mut self, segments: &Segments) {
        let bytes = |files: &[Arc<Segment>]| files.iter().map(|it| it.size_bytes()).sum::<u64>();
        let (kept, uncompacted) = self.split(segments);
        let kept = bytes(kept);
        self.sealed_size = LogSize { total: kept + bytes(uncompacted), kept };
        self.report_size(segments);
    }

    /// Brings this log's part of the shared size budget up to date.
    pub(super) fn report_size(&mut self, segments: &Segments) {
        let active_bytes = segments.active().map_or(0, |writer| writer.len() as u64);
        let size = LogSize { total: self.sealed_size.total + active_bytes, ..self.sealed_size };
        self.config.size_budget.update(mem::replace(&mut self.reported, size), size);
    }

    /// Splits the sealed files into those that compaction kept, and the uncompacted segments.
    fn split<'a>(&self, segments: &'a Segments) -> (&'a [Arc<Segment>], &'a [Arc<Segment>]) {
        segments.sealed().split_at(segments.sealed().len() - self.times_ms.len())
    }

    /// Counts the oldest segments that are past the retention age or over the size budget.
    fn count_expired(&self, uncompacted: &[Arc<Segment>], now_ms: u64) -> usize {
        let mut excess = self.excess();
        let is_expired = |(segment, time_ms): &(&Arc<Segment>, &u64)| {
            let is_expired = excess > 0 || self.is_past_age(segment, **time_ms, now_ms);
            excess = excess.saturating_sub(segment.size_bytes());
            is_expired
        };
        uncompacted.iter().zip(&self.times_ms).take_while(is_expired).count()
    }

    fn is_past_age(&self, segment: &Segment, time_ms: u64, now_ms: u64) -> bool {
        let arrival_ms = self.corrections.arrival_ms(segment.end(), time_ms);
        arrival_ms.saturating_add(self.config.retention_ms) <= now_ms
    }
}
