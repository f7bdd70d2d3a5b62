//! The files that make up a log, and which of them a read has to look in.
//!
//! The active segment was just written and so is in memory: it is read at once. A sealed one may
//! have to come from the disk, so a read of it is returned as work for a helper thread.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::file_id::FileId;
use crate::job::{SealedSegments, Work};
use crate::segment::{Segment, Writer};
use crate::{Corruption, Position, ReadRequest, ScanRequest, ScanResult, StoredEvent};

pub(super) struct Segments {
    /// Absent until this run's first append: a run never writes into another run's segment.
    active: Option<Writer>,
    /// Oldest first: the files that compaction kept, then the uncompacted segments.
    sealed: SealedSegments,
    /// The sealed segments that are not yet truncated and indexed, oldest first.
    unfinished: VecDeque<Arc<Segment>>,
}

/// How a read is answered.
pub(super) enum ReadPlan<T> {
    Ready(T),
    Blocking(Work),
}

impl Segments {
    pub(super) fn new(files: Vec<Segment>) -> Self {
        let sealed: Vec<_> = files.into_iter().map(Arc::new).collect();
        let unfinished = sealed.last().cloned().into_iter().collect();
        Self { active: None, sealed: Arc::new(sealed), unfinished }
    }

    pub(super) fn active(&self) -> Option<&Writer> {
        self.active.as_ref()
    }

    /// The segment to append to, once space has been reserved in it.
    pub(super) fn writer(&mut self) -> &mut Writer {
        self.active.as_mut().expect("space was reserved")
    }

    pub(super) fn sealed(&self) -> &SealedSegments {
        &self.sealed
    }

    /// Makes `next` the active segment. Seals and returns the previous one, if there was one.
    pub(super) fn roll(&mut self, next: Writer) -> Option<Arc<Segment>> {
        let segment = self.active.replace(next)?.seal();
        self.unfinished.push_back(Arc::clone(&segment));
        Arc::make_mut(&mut self.sealed).push(Arc::clone(&segment));
        Some(segment)
    }

    /// Whether the job that truncates and indexes this sealed segment has been queued.
    pub(super) fn is_finished(&self, segment: &Segment) -> bool {
        self.unfinished.front().is_none_or(|oldest| segment.id < oldest.id)
    }

    /// Returns the work that finishes the oldest unfinished segment, if that one `is_idle`.
    pub(super) fn poll_finish(&mut self, is_idle: impl FnOnce(&Segment) -> bool) -> Option<Work> {
        self.unfinished.pop_front_if(|segment| is_idle(segment)).map(Work::Finish)
    }

    /// The work that evicts a sealed segment from the page cache, unless retention has replaced it.
    pub(super) fn eviction(&self, number: u32) -> Option<Work> {
        let id = FileId::original(number);
        let segment = self.sealed.iter().rev().find(|segment| segment.id == id)?;
        Some(Work::Evict(Arc::clone(segment)))
    }

    pub(super) fn replace_oldest(&mut self, count: usize, files: Vec<Arc<Segment>>) {
        Arc::make_mut(&mut self.sealed).splice(..count, files);
    }

    pub(super) fn read(&self, query: ReadRequest, token: u64) -> ReadPlan<Vec<StoredEvent>> {
        let first_run = self.active().and_then(|writer| writer.index().runs(&query.topic).next());
        let is_past_sealed = first_run.is_some_and(|run| run.first <= query.from.0)
            || self.sealed.last().is_none_or(|last| last.id.segment < query.hint.segment());
        if is_past_sealed {
            ReadPlan::Ready(self.active().map_or_else(Vec::new, |writer| query.read_active(writer)))
        } else {
            ReadPlan::Blocking(Work::Read { sealed: Arc::clone(&self.sealed), query, token })
        }
    }

    pub(super) fn scan(
        &self,
        request: ScanRequest,
        bytes_max: usize,
        token: u64,
    ) -> ReadPlan<Result<ScanResult, Corruption>> {
        let sealed_end = self.sealed.last().map_or(Position(0), |last| last.end());
        let is_past_sealed = match request {
            ScanRequest::After(mark) => mark.position >= sealed_end,
            ScanRequest::Addresses(_) => request.first_segment() > sealed_end.segment(),
        };
        if is_past_sealed && let Some(writer) = self.active() {
            return ReadPlan::Ready(request.read_active(writer, bytes_max));
        }
        let sealed = Arc::clone(&self.sealed);
        ReadPlan::Blocking(Work::Scan { sealed, request, bytes_max, token })
    }
}
