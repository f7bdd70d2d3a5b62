//! One log: a sequence of segments with one writer.
//!
//! Everything below `synced` survives a power cut. From there to `tail` it survives only the death
//! of the process. The space beyond the tail is preallocated, and an append that finds none is told
//! to retry: it never waits.
//!
//! [`Log`] appends frames and queues jobs. Each submodule owns one part of its state, and returns
//! the work that this part needs.

mod checkpoint;
mod clock;
mod config;
mod epochs;
mod page_cache;
mod preallocation;
mod retention;
mod segments;
mod successor;
mod sync;

use std::collections::VecDeque;
use std::sync::Arc;
use std::{io, iter};

use rkyv::util::AlignedVec;

use self::checkpoint::Checkpoints;
pub use self::clock::CLOCK_TOLERANCE_MS;
use self::clock::LogClock;
pub use self::config::Config;
use self::epochs::Epochs;
use self::page_cache::PageCache;
use self::preallocation::Preallocator;
use self::retention::{FileList, Retention};
use self::segments::{ReadPlan, Segments};
pub use self::successor::Successor;
use self::sync::SyncTracker;
use crate::frame::{self, Header};
use crate::job::{Work, WorkResult};
use crate::record::{self, Layout, Published, Record, SegmentStart, kind};
use crate::segment::Segment;
use crate::tail_tracker::TailTracker;
use crate::{
    AppendError, ClockCorrections, CompactionReport, Corruption, Disk, Epoch, Event, Job,
    JobOutcome, JobResult, Mark, OpenError, Position, ReadRequest, Replayed, RetainSet,
    ScanRequest, ScanResult, StoredEvent, recovery,
};

/// When publishes are answered before their sync, this is what holds them to the disk's pace.
const UNSYNCED_SEGMENTS_MAX: u32 = 3;

/// A log in memory takes no events while it is this many segments over its budget.
const EXCESS_SEGMENTS_MAX: u64 = 2;

/// The writing and reading end of one log.
pub struct Log {
    disk: Arc<dyn Disk>,
    config: Config,
    tail: Mark,
    appended_bytes: u64,
    replayed_from: Position,
    /// Whether the next frame belongs to the same batch as the last.
    in_batch: bool,
    failure: Option<io::Error>,
    jobs: VecDeque<Work>,
    /// In memory, the definitions that have been appended and not yet taken.
    definitions: Vec<Record>,
    segments: Segments,
    syncs: SyncTracker,
    preallocator: Preallocator,
    page_cache: PageCache,
    checkpoints: Checkpoints,
    retention: Retention,
    clock: LogClock,
    epochs: Epochs,
    tail_tracker: TailTracker,
}

impl Log {
    /// Recovers a log, and passes its last checkpoint and everything after it to `replay`. This is
    /// the only call that blocks. The new epoch is derived from `random`.
    pub fn open(
        disk: Arc<dyn Disk>,
        config: Config,
        random: u32,
        replay: impl FnMut(Replayed<'_>),
    ) -> Result<Self, OpenError> {
        let recovered = recovery::recover(&disk, replay)?;
        Ok(Self::resume(disk, config, random, recovered))
    }

    fn resume(
        disk: Arc<dyn Disk>,
        config: Config,
        random: u32,
        mut recovered: recovery::Recovered,
    ) -> Self {
        let segment_bytes = config.segment_bytes_now();
        let retention = Retention::new(config.clone(), &mut recovered);
        let (tail, corrections) = (recovered.tail, recovered.corrections);
        let mut log = Self {
            tail,
            appended_bytes: 0,
            replayed_from: recovered.replayed_from,
            in_batch: false,
            failure: None,
            jobs: VecDeque::new(),
            definitions: Vec::new(),
            segments: Segments::new(recovered.files),
            syncs: SyncTracker::new(tail.position),
            preallocator: Preallocator::new(
                &config,
                segment_bytes,
                disk.page_bytes(),
                corrections.clone(),
            ),
            page_cache: PageCache::new(config.page_cache_bytes),
            checkpoints: Checkpoints::new(recovered.head, recovered.replayed_bytes),
            retention,
            clock: LogClock::new(corrections, recovered.time_ms),
            epochs: Epochs::new(recovered.epochs, random),
            tail_tracker: TailTracker::open(&*disk, tail.position, random),
            disk,
            config,
        };
        log.retention.measure(&log.segments);
        if !log.segments.sealed().is_empty() && recovered.freed_bytes > 0 {
            log.preallocator.reclaim_reserve(&log.disk, tail.position, recovered.freed_bytes);
        }
        if log.is_in_memory() {
            // Each run begins with an empty log, so even its start belongs to one run.
            log.tail.epoch = log.epochs.current();
        }
        log
    }

    /// Applies a new retention age, and the present size of the budget.
    pub fn reconfigure(&mut self, retention_ms: u64) {
        self.retention.set_age(retention_ms);
        self.preallocator.set_segment_bytes(self.config.segment_bytes_now());
    }

    /// Whether the log has no disk. Whatever is appended to it then counts as synced at once.
    pub fn is_in_memory(&self) -> bool {
        self.config.size_budget.is_in_memory
    }

    /// Starts a clean stop, in which the `head` file records the log's end. Without that, a tail
    /// that is lost while the broker is stopped, as in an interrupted copy, would go unnoticed.
    pub fn close(&mut self) {
        self.checkpoints.close();
        self.tail_tracker.close();
    }

    /// Whether everything is synced and, if the disk allows, recorded in the `head` file.
    pub fn is_closed(&self) -> bool {
        self.synced() == self.tail.position && self.checkpoints.is_closed(self.synced())
    }

    /// The end of everything appended so far.
    pub fn tail(&self) -> Mark {
        self.tail
    }

    /// How much this run has appended.
    pub fn appended_bytes(&self) -> u64 {
        self.appended_bytes
    }

    /// Everything below this position survives a power cut.
    pub fn synced(&self) -> Position {
        self.syncs.synced()
    }

    /// Where [`Self::open`] began its replay: at a checkpoint, or without `head`, at a segment.
    pub fn replayed_from(&self) -> Position {
        self.replayed_from
    }

    /// The end of the newest event that is past retention. Every later event is still in the log.
    /// Of the earlier ones, only those that compaction kept are.
    pub fn retention_floor(&self) -> Position {
        self.retention.floor()
    }

    /// Why the log has stopped. After a failed write or sync the disk's content is unknown, and a
    /// second sync could succeed without writing it, so the log accepts nothing more.
    pub fn failure(&self) -> Option<&io::Error> {
        self.failure.as_ref()
    }

    /// Why the last attempt to preallocate space failed, if it did.
    pub fn allocation_error(&self) -> Option<AppendError> {
        self.preallocator.error()
    }

    /// Whether everything before `mark` is part of this log's history.
    pub fn contains(&self, mark: Mark) -> bool {
        self.epochs.contains(mark, self.tail.position)
            && !(self.is_in_memory() && mark == Mark::default())
    }

    /// Whether a reader at `position` may have been sent later events that a power cut then lost.
    pub fn may_have_lost_after(&self, position: Position) -> bool {
        self.tail_tracker.is_uncertain(position)
    }

    /// A number that stays the same from run to run for as long as no offset can be used again. It changes
    /// when events may have been lost, and in a copy of the log.
    pub fn history(&self) -> u32 {
        self.tail_tracker.history()
    }

    /// An alias of this run's epoch that no later run accepts. It is for a mark that stays correct
    /// only if nothing after it is lost.
    pub fn volatile_epoch(&self) -> Epoch {
        self.epochs.volatile()
    }

    /// The corrected arrival time of the newest event. The next event must not be earlier.
    pub fn time_ms(&self) -> u64 {
        self.clock.time_ms()
    }

    /// The corrections to apply to this log's stored arrival times.
    pub fn corrections(&self) -> &ClockCorrections {
        self.clock.corrections()
    }

    /// Whether [`Self::set_clock`] with this reading would set [`Self::time_ms`] back to it.
    pub fn is_ahead_of(&self, now_ms: u64) -> bool {
        self.clock.is_ahead_of(now_ms)
    }

    /// Applies a reading of the wall clock. Call it in every turn, before any age is computed.
    pub fn set_clock(&mut self, now_ms: u64) {
        if let Some(by_ms) = self.clock.set(now_ms, self.tail.position, &*self.disk) {
            self.retention.on_clock_set_back(now_ms, by_ms);
        }
    }

    /// Reserves space for a batch of events that takes at most `bytes`.
    pub fn reserve(&mut self, bytes: usize) -> Result<(), AppendError> {
        let unsynced_segments = self.tail.position.segment() - self.synced().segment();
        let excess_max = EXCESS_SEGMENTS_MAX * self.preallocator.segment_bytes() as u64;
        let is_ahead = unsynced_segments > UNSYNCED_SEGMENTS_MAX
            || (self.is_in_memory() && self.retention.excess() > excess_max);
        if is_ahead && self.failure.is_none() {
            return Err(AppendError::WouldBlock);
        }
        self.append_corrections()?;
        self.ensure_space(bytes, self.preallocator.reserve_bytes())
    }

    /// Reserves space for records, which may use the part that is held back from events.
    pub fn reserve_for_records(&mut self, bytes: usize) -> Result<(), AppendError> {
        self.ensure_space(bytes, 0)
    }

    fn ensure_space(&mut self, bytes: usize, held_back: usize) -> Result<(), AppendError> {
        if self.failure.is_some() {
            return Err(AppendError::Failed);
        }
        assert!(bytes <= self.config.batch_bytes_max, "the caller bounds its batches");
        let (needed, segment_bytes) = (bytes + held_back, self.preallocator.segment_bytes());
        if self.segments.active().is_none_or(|writer| writer.len() >= segment_bytes) {
            self.try_roll(needed);
        }
        // Records may overrun a full segment while the next is not ready. Events may not.
        let fits = self.segments.active().is_some_and(|writer| {
            writer.free_bytes() >= needed && (held_back == 0 || writer.len() < segment_bytes)
        });
        if fits { Ok(()) } else { Err(self.preallocator.on_shortfall(bytes)) }
    }

    /// Moves on to the next segment, if that is ready to take `bytes`.
    fn try_roll(&mut self, bytes: usize) {
        let Some(next) = self.preallocator.take_spare(self.segments.active(), bytes) else {
            return;
        };
        if let Some(sealed) = self.segments.roll(next) {
            if !self.is_in_memory() {
                self.page_cache.on_sealed(&sealed, self.time_ms());
                self.jobs.push_back(self.syncs.start(sealed));
            }
            self.retention.on_sealed(&self.segments, self.time_ms());
        }
        let start = SegmentStart { previous_end: self.tail.position.0, time_ms: self.time_ms() };
        self.append(kind::SEGMENT_START, &record::encode(&start), false);
    }

    /// Appends an event into space that [`Self::reserve`] has just granted. With `continued`, it
    /// forms a batch with the next frame, and cannot be read until that is appended.
    pub fn append_event(&mut self, event: &Event<'_>, continued: bool) -> StoredEvent {
        // The writer chooses between the kinds of event.
        let header =
            Header { event_flags: event.flags, ..self.header(kind::JSON_EVENT, continued) };
        let stored = self.segments.writer().append_event(header, event);
        self.clock.advance_to(event.time_ms);
        self.retention.on_event(self.time_ms());
        self.on_appended(header);
        stored
    }

    /// Appends records as one batch, or as the end of a batch of events that reserved space for
    /// them. On a full disk, records may use the space that is held back from events.
    pub fn append_records(&mut self, records: &[Record]) -> Result<(), AppendError> {
        let frames: Vec<_> = records.iter().map(Record::encode).collect();
        if !self.in_batch {
            self.reserve_for_records(batch_bytes(&frames))?;
        }
        self.append_batch(&frames);
        if self.is_in_memory() {
            self.definitions.extend(records.iter().filter(|it| it.is_definition()).cloned());
        }
        Ok(())
    }

    /// Ends a batch of events with the numbers that their publisher gave them. The batch must have
    /// reserved [`Published::STORED_BYTES`] for that.
    pub fn append_published(&mut self, record: &Published) {
        debug_assert!(self.in_batch);
        record.with_archive(|kind, archive| self.append(kind, archive, false));
    }

    /// The records of groups, members and rate limits that a log in memory has been given since the
    /// last call, so that the caller can store them elsewhere.
    pub fn take_definitions(&mut self) -> Vec<Record> {
        std::mem::take(&mut self.definitions)
    }

    /// Appends a frame that records how far the log is synced, if no frame says so yet. Without
    /// it, corruption in the last commit would pass for a torn tail. After a power cut, it also
    /// sets this run's cursors apart from those of the last run.
    pub fn stamp(&mut self) {
        let is_due = self.may_have_lost_after(self.tail.position) || self.syncs.is_stamp_due();
        if is_due && self.reserve_for_records(frame::HEADER_BYTES).is_ok() {
            self.append(kind::STAMP, &[], false);
        }
    }

    /// Appends the clock's corrections, unless the log already holds them.
    fn append_corrections(&mut self) -> Result<(), AppendError> {
        if self.clock.is_dirty()
            && let Some(archive) = self.clock.encode()
        {
            self.reserve_for_records(frame::bytes_for(archive.len()))?;
            self.append(kind::CLOCK, &archive, false);
            self.clock.on_recorded();
        }
        Ok(())
    }

    /// Appends one batch with all that a start must know of the log before it. Returns its start.
    fn append_layout(&mut self, files: FileList) -> Result<Position, AppendError> {
        let FileList { first_uncompacted, floor, kept } = files;
        let epochs = self.epochs.earlier().to_vec();
        let layout = Layout { first_uncompacted, kept, epochs, time_ms: self.time_ms() };
        let mut frames = vec![(kind::LAYOUT, record::encode(&layout))];
        if first_uncompacted > 1 {
            frames.push((kind::RETENTION_FLOOR, record::encode(&floor.0)));
        }
        frames.extend(self.clock.encode().map(|archive| (kind::CLOCK, archive)));
        self.reserve_for_records(batch_bytes(&frames))?;
        let start = self.tail.position;
        self.append_batch(&frames);
        Ok(start)
    }

    fn append_batch(&mut self, frames: &[(u8, AlignedVec)]) {
        for (index, (kind, archive)) in frames.iter().enumerate() {
            self.append(*kind, archive, index + 1 < frames.len());
        }
    }

    fn append(&mut self, kind: u8, archive: &[u8], continued: bool) {
        let header = self.header(kind, continued);
        self.segments.writer().append(header, archive);
        self.on_appended(header);
    }

    fn header(&self, kind: u8, continued: bool) -> Header {
        let (synced, epoch) = (self.synced(), self.epochs.current());
        Header { synced, epoch, kind, continued, ..Header::default() }
    }

    fn on_appended(&mut self, header: Header) {
        let writer = self.segments.writer();
        let segment = writer.segment();
        let start = self.tail.position.max(segment.position(0));
        let end = segment.position(writer.len());
        self.tail = Mark { epoch: header.epoch, position: end };
        self.in_batch = header.continued;
        self.appended_bytes += (end.at() - start.at()) as u64;
        self.checkpoints.on_appended(header.kind, end.at() - start.at());
        self.syncs.on_appended(header, end);
        if !header.continued {
            self.tail_tracker.record_end(end);
            if self.config.size_budget.is_in_memory {
                self.syncs.skip_to(end);
            }
        }
        if let Err(error) = segment.mapping.check()
            && self.failure.is_none()
        {
            // The outcome of this sync is what makes the caller answer the waiting publishers.
            self.jobs.push_back(self.syncs.start(Arc::clone(segment)));
            self.fail(error);
        }
    }

    /// Asks for everything appended so far to be synced. Call it again after [`JobOutcome::Synced`].
    pub fn request_sync(&mut self) {
        if self.failure.is_none()
            && let Some(writer) = self.segments.active()
            && let Some(work) = self.syncs.request(writer.segment(), self.tail.position)
        {
            self.jobs.push_back(work);
        }
    }

    /// Reads the next events of a topic. The active segment answers at once. For older events it
    /// returns `None`, and the answer follows as a [`JobOutcome::Read`] with `token`.
    pub fn read(&mut self, query: ReadRequest, token: u64) -> Option<Vec<StoredEvent>> {
        self.start_read(self.segments.read(query, token))
    }

    /// Reads about `bytes_max` in log order. As with [`Self::read`], `None` means that the answer
    /// follows, as a [`JobOutcome::Scanned`].
    pub fn scan(
        &mut self,
        mut request: ScanRequest,
        bytes_max: usize,
        token: u64,
    ) -> Option<Result<ScanResult, Corruption>> {
        request.skip_to(self.retention.first_uncompacted());
        self.start_read(self.segments.scan(request, bytes_max, token))
    }

    /// Takes the job of the read or scan that has just returned `None`, for a caller that runs reads
    /// in an order of its own.
    pub fn take_read_job(&mut self) -> Job {
        Job(self.jobs.pop_back().expect("a read has just queued its job"))
    }

    fn start_read<T>(&mut self, plan: ReadPlan<T>) -> Option<T> {
        match plan {
            ReadPlan::Ready(answer) => Some(answer),
            ReadPlan::Blocking(work) => {
                self.jobs.push_back(work);
                None
            }
        }
    }

    /// Begins a checkpoint if one is due. If so, the caller appends all of its state, over as many
    /// turns as it likes, and then calls [`Self::end_checkpoint`].
    pub fn begin_checkpoint(&mut self) -> bool {
        if self.is_in_memory() || !self.checkpoints.is_due(self.preallocator.segment_bytes()) {
            return false;
        }
        let files = self.retention.file_list(&self.segments);
        let Ok(start) = self.append_layout(files) else { return false };
        self.checkpoints.begin(start);
        true
    }

    /// Ends the checkpoint, once all state has been appended.
    pub fn end_checkpoint(&mut self) {
        self.checkpoints.end(self.tail.position);
        self.request_sync();
    }

    /// Whether the log is over its budget, so that planning a compaction should not be put off.
    pub fn is_over_budget(&self) -> bool {
        self.retention.excess() > 0
    }

    /// If a compaction is due, returns where it ends. The caller must then work out, at its own
    /// pace, which events before that it must retain, and call [`Self::begin_compaction`].
    pub fn plan_compaction(&mut self, now_ms: u64) -> Option<Position> {
        if !self.retention.is_idle() || self.failure.is_some() {
            return None;
        }
        self.retention.plan(&self.segments, &mut self.checkpoints, now_ms)
    }

    /// Begins the planned compaction.
    pub fn begin_compaction(&mut self, end: Position, retained: RetainSet, now_ms: u64) {
        let segment_bytes = self.preallocator.segment_bytes();
        let work = self.retention.begin(&self.segments, end, retained, segment_bytes, now_ms);
        self.jobs.push_back(work);
    }

    /// Whether a compaction is planned or running. While one is, the caller must not come to need an
    /// old event that it did not need before.
    pub fn is_compacting(&self) -> bool {
        !self.retention.is_idle() && self.failure.is_none()
    }

    /// Switches to the compacted files, if they are ready.
    pub fn end_compaction(&mut self) -> Option<CompactionReport> {
        if let Some(files) = self.retention.pending_file_list() {
            self.append_layout(files).ok()?;
        }
        let report = self.retention.commit(&mut self.segments, self.tail.position)?;
        if report.has_retired {
            self.request_sync();
        }
        Some(report)
    }

    /// Retries what has failed, and starts what is due by time. Call it several times a second.
    pub fn maintain(&mut self, now_ms: u64) {
        // Without space, the next event or the next call appends them.
        let _ = self.append_corrections();
        self.stamp();
        self.preallocator.retry();
        self.checkpoints.retry();
        if self.retention.is_roll_due(now_ms) && self.failure.is_none() {
            self.preallocator.request_roll();
            self.try_roll(frame::HEADER_BYTES);
        }
        self.jobs.extend(self.retention.poll_release());
        self.retention.report_size(&self.segments);
    }

    /// Returns the next job to run.
    pub fn poll_job(&mut self) -> Option<Job> {
        if self.jobs.is_empty() && self.failure.is_none() {
            let (synced, tail) = (self.synced(), self.tail.position);
            // A file may only be truncated when no other job is writing it.
            let is_idle = |it: &Segment| it.end() <= synced && !self.preallocator.is_growing(it);
            self.jobs.extend(iter::from_fn(|| self.segments.poll_finish(is_idle)));
            while let Some(number) = self.page_cache.poll_eviction(synced) {
                self.jobs.extend(self.segments.eviction(number));
            }
            self.jobs.extend(self.preallocator.poll_work(&self.disk, &self.segments, tail));
            if let Some(head) = self.checkpoints.poll_head(synced) {
                self.jobs.push_back(Work::WriteHead { disk: Arc::clone(&self.disk), head });
            }
            self.jobs.extend(iter::from_fn(|| self.retention.poll_removal(synced)));
        }
        self.jobs.pop_front().map(Job)
    }

    /// Applies the result of a job.
    pub fn complete(&mut self, result: JobResult) -> JobOutcome {
        match result.0 {
            WorkResult::Synced(result) => {
                self.on_synced(result);
                return JobOutcome::Synced;
            }
            WorkResult::Created(result) => {
                self.preallocator.on_created(result.map(|writer| *writer), &*self.disk);
                return JobOutcome::Allocated;
            }
            WorkResult::Grown(result) => {
                self.preallocator.on_grown(result, &*self.disk);
                return JobOutcome::Allocated;
            }
            WorkResult::Read { found: Ok(events), query, token } if events.is_empty() => {
                if let Some(events) = self.read(query, token) {
                    return JobOutcome::Read { token, found: Ok(events) };
                }
            }
            WorkResult::Read { found, token, .. } => {
                if let Ok([first, ..]) = found.as_deref() {
                    self.page_cache.on_read(first.mark().position);
                }
                return JobOutcome::Read { token, found };
            }
            WorkResult::Scanned { found, token } => {
                found.iter().for_each(|scan| self.page_cache.on_read(scan.end.position));
                return JobOutcome::Scanned { token, found };
            }
            WorkResult::HeadWritten(head) => self.checkpoints.on_head_written(head, &*self.disk),
            WorkResult::Compacted(files) => self.retention.on_compacted(*files, &self.segments),
            WorkResult::StillHeld(files) => self.retention.on_still_held(files),
            WorkResult::Nothing => {}
        }
        JobOutcome::None
    }

    fn on_synced(&mut self, result: io::Result<Position>) {
        let is_healthy = self.failure.is_none();
        self.syncs.on_finished(result.as_ref().ok().copied().filter(|_| is_healthy));
        if is_healthy && let Err(error) = result {
            self.fail(error);
        }
    }

    fn fail(&mut self, error: io::Error) {
        tracing::error!(log = self.disk.path(""), %error, "a write or sync failed; this log takes no more writes");
        self.failure = Some(error);
    }

    /// Syncs, and runs every job on this thread until none is left. For tools and tests.
    pub fn run_jobs(&mut self) -> Vec<JobOutcome> {
        let mut outcomes = Vec::new();
        loop {
            self.request_sync();
            let Some(job) = self.poll_job() else { return outcomes };
            outcomes.push(self.complete(job.run()));
        }
    }
}

fn batch_bytes(frames: &[(u8, AlignedVec)]) -> usize {
    frames.iter().map(|(_, archive)| frame::bytes_for(archive.len())).sum()
}
