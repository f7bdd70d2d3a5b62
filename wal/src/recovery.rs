//! Recovery: opens a log after any kind of stop.
//!
//! Unsynced pages reach the disk in any order, so a good frame after a bad one proves nothing. A
//! stamp does: each frame records how far the log was synced when it was written. If any stamp lies
//! beyond the first bad frame, that frame was once on disk and has been corrupted since, and the
//! log refuses to open. Otherwise it was never reported as durable, and is cut off as a torn tail.
//!
//! [`analyze`] only reads. Files are changed after it has accepted the entire log, in an order that
//! leaves every step recoverable.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::corrections::Step;
use crate::file_id::FileId;
use crate::frame::{Content, Frame, FrameError};
use crate::head::Head;
use crate::record::{EpochEnd, Layout, Record, SegmentStart};
use crate::segment::Segment;
use crate::{ClockCorrections, Corruption, Disk, Event, Mark, OpenError, Position};

/// An event or record that the log held when it was opened.
pub enum Replayed<'a> {
    /// An event, and the mark at its end.
    Event(Event<'a>, Mark),
    /// Any other record.
    Record(Record),
}

pub(crate) struct Recovered {
    /// Oldest first: the files that compaction kept, then the uncompacted segments.
    pub(crate) files: Vec<Segment>,
    pub(crate) first_uncompacted: u32,
    /// The end of the newest event before that segment.
    pub(crate) retention_floor: Position,
    /// For each uncompacted segment, the time of the newest event up to its end.
    pub(crate) times_ms: VecDeque<u64>,
    pub(crate) epochs: Vec<EpochEnd>,
    pub(crate) tail: Mark,
    pub(crate) head: Head,
    pub(crate) replayed_from: Position,
    pub(crate) replayed_bytes: usize,
    pub(crate) time_ms: u64,
    pub(crate) corrections: ClockCorrections,
    /// The space that the last run had preallocated beyond the tail, which recovery frees.
    pub(crate) freed_bytes: usize,
}

/// A log that can be opened, and what opening it has to repair.
pub(crate) struct Analysis {
    pub(crate) log: Recovered,
    /// The highest stamp. What lies beyond it may be in the page cache only.
    stamp: Position,
    /// Whether anything was written beyond the tail.
    pub(crate) is_torn: bool,
}

pub(crate) fn recover(
    disk: &Arc<dyn Disk>,
    replay: impl FnMut(Replayed<'_>),
) -> Result<Recovered, OpenError> {
    let Analysis { log, stamp, is_torn } = analyze(disk, replay)?;
    let tail = log.tail.position;
    if is_torn {
        tracing::warn!(log = disk.path(""), %tail, "cutting off a torn tail, which no sync had covered");
    }
    // A file that a killed process removed could come back, and leave a gap after the removals below.
    disk.sync_folder().map_err(OpenError::io(&**disk, ""))?;
    let names = disk.list().map_err(OpenError::io(&**disk, ""))?;
    let remove = |name: String| disk.remove(&name).map_err(OpenError::io(&**disk, &name));
    let is_orphan = |id: &FileId| log.files.binary_search_by_key(id, |file| file.id).is_err();
    let orphans = FileId::parse_all(&names, "seg").into_iter().filter(is_orphan);
    let (newer, older): (Vec<_>, Vec<_>) = orphans.partition(|id| id.segment > tail.segment());

    // Newest first, so that a crash here leaves no gap in the numbers.
    newer.iter().rev().try_for_each(|id| remove(id.name()))?;
    let first_unsynced = stamp.segment().max(log.first_uncompacted);
    for file in log.files.iter().filter(|file| file.id.segment >= first_unsynced) {
        let from = stamp.max(file.position(0)).at().min(file.len());
        disk.rewrite_and_truncate(&file.name, from..file.len())
            .map_err(OpenError::io(&**disk, &file.name))?;
    }
    // Only now is the `Layout` record that drops these files sure to be on disk.
    older.iter().try_for_each(|id| remove(id.name()))?;
    let mut orphan_indexes = FileId::parse_all(&names, "idx").into_iter().filter(is_orphan);
    orphan_indexes.try_for_each(|id| remove(id.index_name()))?;
    Ok(log)
}

pub(crate) fn analyze(
    disk: &Arc<dyn Disk>,
    replay: impl FnMut(Replayed<'_>),
) -> Result<Analysis, OpenError> {
    let names = disk.list().map_err(OpenError::io(&**disk, ""))?;
    let ids = FileId::parse_all(&names, "seg");
    let folder = Folder { disk, corrections: ClockCorrections::default(), ids: &ids };
    let head = Head::read(&**disk).unwrap_or_default();

    // Without a checkpoint's address, the unbroken run of newest segments is sure to hold one.
    let mut numbers = ids.iter().filter(|id| id.rewrite == 0).map(|id| id.segment).rev();
    let newest = numbers.next().unwrap_or(0);
    let run_start =
        numbers.zip((1..newest).rev()).take_while(|(found, expected)| found == expected).last();
    let start = match head.checkpoint.segment() {
        0 => Position::new(run_start.map_or(newest.max(1), |(number, _)| number), 0),
        _ => head.checkpoint,
    };
    let segments = folder.open_original(start.segment()..=newest)?;

    let mut replayer = Replayer::new(replay, start, head.synced);
    let error = replayer.run(&segments)?;
    let (stamp, is_torn) = replayer.scan_beyond_tail(&segments);
    if stamp > replayer.tail.position {
        let missing = || folder.missing(FileId::original(newest + 1));
        return Err(error.filter(|_| stamp.segment() <= newest).unwrap_or_else(missing).into());
    }
    let Replayer { tail, layout, retention_floor, epochs, time_ms, steps, replayed_bytes, .. } =
        replayer;
    let in_pages = |bytes: usize| bytes.next_multiple_of(disk.page_bytes());
    let newest = segments.into_iter().filter(|file| file.id.segment >= tail.position.segment());
    let allocated: usize = newest.map(|file| in_pages(file.len())).sum();
    let freed_bytes = allocated.saturating_sub(in_pages(tail.position.at()));
    folder.corrections.restore(steps);

    let (first_uncompacted, kept) =
        layout.map_or((1, Vec::new()), |layout| (layout.first_uncompacted, layout.kept));
    let mut files = Vec::new();
    for kept in kept {
        let file = folder.open(FileId { segment: kept.segment, rewrite: kept.rewrite })?;
        files.push(truncate(file, kept.len as usize)?);
    }
    let last = if tail.position.at() == 0 { start.segment() - 1 } else { tail.position.segment() };
    let mut uncompacted = folder.open_original(first_uncompacted..=last)?.into_iter().peekable();
    let mut times_ms = VecDeque::new();
    while let Some(segment) = uncompacted.next() {
        let end = match uncompacted.peek() {
            Some(next) => read_segment_start(next).map_err(|error| open_error(next, 0, error))?,
            None => SegmentStart { previous_end: tail.position.0, time_ms },
        };
        times_ms.push_back(end.time_ms);
        files.push(truncate(segment, Position(end.previous_end).at())?);
    }
    let tail = if files.is_empty() { Mark::default() } else { tail };
    let log = Recovered {
        files,
        first_uncompacted,
        retention_floor,
        times_ms,
        epochs,
        tail,
        head,
        replayed_from: start,
        replayed_bytes,
        time_ms,
        corrections: folder.corrections,
        freed_bytes,
    };
    Ok(Analysis { log, stamp, is_torn })
}

struct Folder<'a> {
    disk: &'a Arc<dyn Disk>,
    corrections: ClockCorrections,
    ids: &'a [FileId],
}

impl Folder<'_> {
    fn open(&self, id: FileId) -> Result<Segment, OpenError> {
        self.ids.binary_search(&id).map_err(|_| self.missing(id))?;
        Segment::open(self.disk, &self.corrections, id)
            .map_err(OpenError::io(&**self.disk, &id.name()))
    }

    fn open_original(&self, numbers: impl Iterator<Item = u32>) -> Result<Vec<Segment>, OpenError> {
        numbers.map(|number| self.open(FileId::original(number))).collect()
    }

    fn missing(&self, id: FileId) -> Corruption {
        Corruption { file: self.disk.path(&id.name()), at: 0, problem: "the file is missing" }
    }
}

fn truncate(mut file: Segment, len: usize) -> Result<Segment, Corruption> {
    if file.len() < len {
        return Err(file.corruption(file.len(), "the file has been cut short"));
    }
    file.mapping.shorten(len);
    Ok(file)
}

pub(crate) fn read_segment_start(segment: &Segment) -> Result<SegmentStart, FrameError> {
    match segment.content(0, segment.frame(0)?)? {
        Content::SegmentStart(begin) => Ok(begin),
        _ => Err(FrameError::Corrupt("the segment lacks its first frame")),
    }
}

fn open_error(segment: &Segment, at: usize, error: FrameError) -> OpenError {
    match error {
        FrameError::Corrupt(problem) => segment.corruption(at, problem).into(),
        FrameError::NewerFormat(version) => {
            OpenError::NewerFormat { file: segment.disk.path(&segment.name), version }
        }
    }
}

/// Replays frames in order, one complete batch at a time.
struct Replayer<F> {
    replay: F,
    /// The end of the last complete batch.
    tail: Mark,
    stamp: Position,
    layout: Option<Layout>,
    retention_floor: Position,
    epochs: Vec<EpochEnd>,
    time_ms: u64,
    steps: Vec<Step>,
    replayed_bytes: usize,
}

impl<F: FnMut(Replayed<'_>)> Replayer<F> {
    fn new(replay: F, position: Position, stamp: Position) -> Self {
        let tail = Mark { position, ..Mark::default() };
        Self {
            replay,
            tail,
            stamp,
            layout: None,
            retention_floor: Position::default(),
            epochs: Vec::new(),
            time_ms: 0,
            steps: Vec::new(),
            replayed_bytes: 0,
        }
    }

    /// Replays as far as the log is unbroken. Returns what stopped it, which may be just its end.
    fn run(&mut self, segments: &[Segment]) -> Result<Option<Corruption>, OpenError> {
        let mut at = self.tail.position.at();
        for (index, segment) in segments.iter().enumerate() {
            let (stop, problem) = self.run_segment(segment, std::mem::take(&mut at))?;
            let Some(next) = segments.get(index + 1) else {
                return Ok(Some(segment.corruption(stop, problem)));
            };
            match read_segment_start(next) {
                Ok(begin) if begin.previous_end == self.tail.position.0 => {}
                Err(error @ FrameError::NewerFormat(_)) => return Err(open_error(next, 0, error)),
                // Nothing but unused space follows, so if something is wrong it is in the next segment.
                Err(error) if segment.mapping.bytes().iter().skip(stop).all(|byte| *byte == 0) => {
                    return Ok(Some(next.corruption(0, error.problem())));
                }
                _ => return Ok(Some(segment.corruption(stop, problem))),
            }
        }
        Ok(None)
    }

    /// Returns where the first bad frame is, and what is wrong with it.
    fn run_segment(
        &mut self,
        segment: &Segment,
        mut at: usize,
    ) -> Result<(usize, &'static str), OpenError> {
        let mut batch = Vec::new();
        loop {
            let frame = match segment.frame(at) {
                Ok(frame) => frame,
                Err(FrameError::Corrupt(problem)) => return Ok((at, problem)),
                Err(error) => return Err(open_error(segment, at, error)),
            };
            // The checksum holds, so an undecodable frame is an error and never a torn write.
            let content = segment.content(at, frame);
            batch.push((frame, content.map_err(|error| open_error(segment, at, error))?));
            at += frame.bytes().len();
            if !frame.header().continued {
                batch.drain(..).for_each(|(frame, content)| self.apply(frame, content));
            }
        }
    }

    fn apply(&mut self, frame: Frame<'_>, content: Content<'_>) {
        self.tail = frame.mark();
        self.stamp = self.stamp.max(frame.header().synced);
        self.replayed_bytes += frame.bytes().len();
        match content {
            Content::Event(event) => {
                self.time_ms = self.time_ms.max(event.time_ms);
                (self.replay)(Replayed::Event(event, self.tail));
            }
            Content::Record(record) => (self.replay)(Replayed::Record(record)),
            Content::Layout(layout) => {
                self.time_ms = self.time_ms.max(layout.time_ms);
                self.epochs.clone_from(&layout.epochs);
                // This is an upper bound. The next frame usually gives the exact floor.
                if layout.first_uncompacted > 1 {
                    self.retention_floor = Position::new(layout.first_uncompacted, 0);
                }
                self.layout = Some(layout);
            }
            Content::RetentionFloor(end) => self.retention_floor = end,
            Content::ClockRecord(clock) => {
                (self.time_ms, self.steps) = (clock.time_ms, clock.steps)
            }
            // A segment's first frame can show the time of a correction that a crash then lost.
            Content::SegmentStart(_) | Content::Stamp | Content::Shared => {}
        }
        let run = EpochEnd { epoch: self.tail.epoch.0, end: self.tail.position.0 };
        self.epochs.pop_if(|last| last.epoch == run.epoch);
        self.epochs.push(run);
    }

    /// Returns the highest stamp anywhere, and whether anything at all lies beyond the tail.
    fn scan_beyond_tail(&self, segments: &[Segment]) -> (Position, bool) {
        let (tail, mut stamp, mut is_torn) = (self.tail.position, self.stamp, false);
        for segment in segments.iter().filter(|segment| segment.id.segment >= tail.segment()) {
            let from = tail.max(segment.position(0)).at();
            let rest = segment.mapping.bytes().get(from..).unwrap_or_default();
            if rest.iter().any(|byte| *byte != 0) {
                is_torn = true;
                let stamps = segment.valid_frames(from).map(|(_, frame)| frame.header().synced);
                stamp = stamps.fold(stamp, Position::max);
            }
        }
        (stamp, is_torn)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::FaultyDisk;

    #[test]
    fn a_log_opens_after_one_recovery_is_killed_and_the_next_loses_power() {
        for seed in 0..200 {
            let faulty = Arc::new(FaultyDisk::new(seed));
            let disk: Arc<dyn Disk> = faulty.clone();
            for segment in [1, 2] {
                disk.create(&FileId::original(segment).name(), 4096).unwrap();
            }
            faulty.halt_after(seed % 5, || recover(&disk, |_| {}).is_ok());
            faulty.kill();
            faulty.halt_after(seed / 5 % 5, || recover(&disk, |_| {}).is_ok());
            faulty.cut_power();
            let files = recover(&disk, |_| {}).map(|log| log.files.len());
            assert_eq!(files.map_err(|error| error.to_string()), Ok(0), "seed {seed}");
        }
    }
}
