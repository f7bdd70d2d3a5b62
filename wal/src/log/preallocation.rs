//! Allocates file space ahead of the tail and creates the next segment early, so that an append
//! never waits for the file system.
//!
//! Events may not use the last part of that space, the reserve. It lets acks and retention go on
//! being recorded when the disk is full. Space that a log frees goes to whoever asks first, so a
//! log never rolls to a segment with a smaller reserve, and a start reclaims its reserve at once.

use std::io;
use std::sync::Arc;

use super::config::Config;
use super::segments::Segments;
use crate::file_id::FileId;
use crate::job::{self, Work};
use crate::record::ArchivedSegmentStart;
use crate::segment::{Segment, Writer};
use crate::{AppendError, ClockCorrections, Disk, Position, frame};

const SEGMENT_START_BYTES: usize = frame::bytes_for(size_of::<ArchivedSegmentStart>());

pub(super) struct Preallocator {
    corrections: ClockCorrections,
    page_bytes: usize,
    segment_bytes: usize,
    /// The size of a new segment's mapping, which its file can never outgrow.
    capacity_bytes: usize,
    /// How much space to keep allocated for events, in addition to the reserve.
    ahead_bytes: usize,
    reserve_bytes: usize,
    /// The next segment, created before it is needed.
    spare: Option<Writer>,
    /// The size of the largest append that is waiting for space.
    waiting_bytes: usize,
    /// The segment that a job is creating or growing.
    growing: Option<FileId>,
    status: Status,
    /// Whether retention wants the active segment sealed, however short it is.
    is_roll_requested: bool,
}

/// How the last allocation went.
#[derive(Clone, Copy)]
enum Status {
    Ok,
    Failed(AppendError),
    /// It failed, and another attempt is allowed.
    Retrying(AppendError),
}

impl Preallocator {
    /// The mappings are large enough for any size up to `config.segment_bytes`.
    pub(super) fn new(
        config: &Config,
        segment_bytes: usize,
        page_bytes: usize,
        corrections: ClockCorrections,
    ) -> Self {
        let (ahead_bytes, reserve_bytes) = ahead_and_reserve(config.segment_bytes, page_bytes);
        let slack_bytes = 2 * (ahead_bytes + reserve_bytes + page_bytes);
        let (ahead_bytes, reserve_bytes) = ahead_and_reserve(segment_bytes, page_bytes);
        Self {
            corrections,
            page_bytes,
            segment_bytes,
            capacity_bytes: config.segment_bytes + config.batch_bytes_max + slack_bytes,
            ahead_bytes,
            reserve_bytes,
            spare: None,
            waiting_bytes: 0,
            growing: None,
            status: Status::Ok,
            is_roll_requested: false,
        }
    }

    /// Creates the next segment while the log opens, out of the space that recovery freed. This
    /// blocks. It takes no more than was freed, since the other logs are doing the same.
    pub(super) fn reclaim_reserve(
        &mut self,
        disk: &Arc<dyn Disk>,
        tail: Position,
        freed_bytes: usize,
    ) {
        let id = next_segment(tail);
        let created = Writer::create(disk, &self.corrections, id, self.capacity_bytes);
        self.on_created(created, &**disk);
        if let Some(spare) = &self.spare {
            let to = freed_bytes.min(self.reserve_bytes);
            self.on_grown(job::grow(spare.segment(), to, self.reserve_bytes), &**disk);
        }
    }

    pub(super) fn segment_bytes(&self) -> usize {
        self.segment_bytes
    }

    pub(super) fn set_segment_bytes(&mut self, bytes: usize) {
        self.segment_bytes = bytes;
        (self.ahead_bytes, self.reserve_bytes) = ahead_and_reserve(bytes, self.page_bytes);
    }

    pub(super) fn reserve_bytes(&self) -> usize {
        self.reserve_bytes
    }

    pub(super) fn is_growing(&self, segment: &Segment) -> bool {
        self.growing == Some(segment.id)
    }

    /// Why the last allocation failed, if it did.
    pub(super) fn error(&self) -> Option<AppendError> {
        match self.status {
            Status::Ok => None,
            Status::Failed(error) | Status::Retrying(error) => Some(error),
        }
    }

    pub(super) fn retry(&mut self) {
        if let Status::Failed(error) = self.status {
            self.status = Status::Retrying(error);
        }
    }

    /// Handles an append that found too little space, and returns the error for its caller.
    pub(super) fn on_shortfall(&mut self, bytes: usize) -> AppendError {
        if let Some(error) = self.error() {
            return error;
        }
        self.waiting_bytes = self.waiting_bytes.max(bytes);
        AppendError::WouldBlock
    }

    pub(super) fn request_roll(&mut self) {
        self.is_roll_requested = true;
    }

    /// Takes the next segment, if it has space for `bytes` and no less of a reserve than `active`.
    pub(super) fn take_spare(&mut self, active: Option<&Writer>, bytes: usize) -> Option<Writer> {
        let reserve_bytes = active.map_or(0, Writer::free_bytes).min(self.reserve_bytes);
        let needed_bytes = reserve_bytes.max(SEGMENT_START_BYTES + bytes);
        let spare = self.spare.take_if(|spare| spare.free_bytes() >= needed_bytes)?;
        self.is_roll_requested = false;
        Some(spare)
    }

    /// Returns the next allocation to make, if any. Only one is in flight at a time.
    pub(super) fn poll_work(
        &mut self,
        disk: &Arc<dyn Disk>,
        segments: &Segments,
        tail: Position,
    ) -> Option<Work> {
        if self.growing.is_some() || matches!(self.status, Status::Failed(_)) {
            return None;
        }
        let plan = self.plan_active(segments).or_else(|| self.plan_spare(disk, segments, tail));
        let Some((id, work)) = plan else {
            // The usual space is there, so an append that was refused is worth trying again.
            self.status = Status::Ok;
            return None;
        };
        self.growing = Some(id);
        Some(work)
    }

    fn plan_active(&self, segments: &Segments) -> Option<(FileId, Work)> {
        let writer = segments.active().filter(|writer| writer.len() < self.segment_bytes)?;
        self.plan_growth(writer, self.ahead_bytes.min(self.segment_bytes - writer.len()))
    }

    fn plan_spare(
        &self,
        disk: &Arc<dyn Disk>,
        segments: &Segments,
        tail: Position,
    ) -> Option<(FileId, Work)> {
        let needs_spare = match segments.active() {
            Some(writer) => {
                self.is_roll_requested || writer.len() + self.ahead_bytes >= self.segment_bytes
            }
            // A log that was never used gets no segment until its first append.
            None => self.waiting_bytes > 0 || !segments.sealed().is_empty(),
        };
        if !needs_spare {
            return None;
        }
        if let Some(spare) = &self.spare {
            return self.plan_growth(spare, self.ahead_bytes);
        }
        let (disk, corrections) = (Arc::clone(disk), self.corrections.clone());
        let id = next_segment(tail);
        Some((id, Work::Create { disk, corrections, id, capacity: self.capacity_bytes }))
    }

    /// Tops a segment up to `lead_bytes` of space for events, once half of the usual space is used.
    /// Topping up sooner would cost a job for every few pages.
    fn plan_growth(&self, writer: &Writer, lead_bytes: usize) -> Option<(FileId, Work)> {
        let overhead = self.reserve_bytes + SEGMENT_START_BYTES;
        let low_water = overhead + self.waiting_bytes.max(lead_bytes.min(self.ahead_bytes / 2));
        if writer.free_bytes() >= low_water {
            return None;
        }
        let high_water = overhead + self.waiting_bytes.max(lead_bytes);
        let to = (writer.len() + high_water).next_multiple_of(self.page_bytes);
        let segment = Arc::clone(writer.segment());
        Some((segment.id, Work::Grow { segment, to, reserve: self.reserve_bytes }))
    }

    pub(super) fn on_created(&mut self, result: io::Result<Writer>, disk: &dyn Disk) {
        match result {
            Ok(spare) => {
                self.growing = None;
                self.spare = Some(spare);
            }
            Err(error) => self.on_grown(Err(error), disk),
        }
    }

    pub(super) fn on_grown(&mut self, result: io::Result<()>, disk: &dyn Disk) {
        self.growing = None;
        // An append that still lacks space sets this again when it is retried.
        self.waiting_bytes = 0;
        let append_error = result.as_ref().err().map(AppendError::from_io);
        if append_error != self.error() {
            let log = disk.path("");
            match result {
                Ok(()) => tracing::info!(log, "the disk has room again"),
                Err(error) => {
                    tracing::error!(log, %error, "cannot grow the log; publishes are refused until it can");
                }
            }
        }
        self.status = append_error.map_or(Status::Ok, Status::Failed);
    }
}

fn ahead_and_reserve(segment_bytes: usize, page_bytes: usize) -> (usize, usize) {
    let sixteenth = (segment_bytes / 16).next_multiple_of(page_bytes);
    (sixteenth.min(2 << 20), sixteenth.min(1 << 20))
}

fn next_segment(tail: Position) -> FileId {
    FileId::original(tail.segment() + 1)
}
