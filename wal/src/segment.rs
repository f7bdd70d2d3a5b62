//! One file of frames, and the handle that lets any thread read an event out of it.

#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::{fmt, io, iter, ops};

use rkyv::rancor::Failure;
use rkyv::ser::Positional;
use rkyv::ser::writer::Buffer;

use crate::disk::{Appender, Mapping};
use crate::file_id::FileId;
use crate::frame::{self, Content, Frame, FrameError, Header};
use crate::index::{Index, OpenIndex};
use crate::record::kind;
use crate::{ArchivedEvent, ClockCorrections, Corruption, Disk, Epoch, Event, Mark, Position};

pub(crate) struct Segment {
    pub(crate) id: FileId,
    pub(crate) name: String,
    pub(crate) disk: Arc<dyn Disk>,
    pub(crate) mapping: Mapping,
    /// The clock corrections of the segment's log.
    pub(crate) corrections: ClockCorrections,
    /// How much is on disk. Only the thread that syncs uses it.
    synced: AtomicUsize,
    /// Whether retention has dropped the file from the log.
    retired: AtomicBool,
    /// The index as the writer left it, until a helper thread turns it into `index`.
    open_index: Mutex<Option<OpenIndex>>,
    index: OnceLock<Result<Index, Corruption>>,
}

impl Segment {
    fn new(
        disk: &Arc<dyn Disk>,
        corrections: &ClockCorrections,
        id: FileId,
        mapping: Mapping,
    ) -> Self {
        Self {
            id,
            name: id.name(),
            disk: Arc::clone(disk),
            mapping,
            corrections: corrections.clone(),
            synced: AtomicUsize::new(0),
            retired: AtomicBool::new(false),
            open_index: Mutex::new(None),
            index: OnceLock::new(),
        }
    }

    pub(crate) fn open(
        disk: &Arc<dyn Disk>,
        corrections: &ClockCorrections,
        id: FileId,
    ) -> io::Result<Self> {
        Ok(Self::new(disk, corrections, id, disk.open(&id.name())?))
    }

    pub(crate) fn len(&self) -> usize {
        self.mapping.bytes().len()
    }

    /// What the file counts against the size budget. An index counts if it has to stay in memory.
    pub(crate) fn size_bytes(&self) -> u64 {
        let index = self.index.get().into_iter().flatten();
        (self.len() + index.map(Index::heap_bytes).sum::<usize>()) as u64
    }

    pub(crate) fn position(&self, at: usize) -> Position {
        Position::new(self.id.segment, at)
    }

    pub(crate) fn end(&self) -> Position {
        self.position(self.len())
    }

    pub(crate) fn corruption(&self, at: usize, problem: &'static str) -> Corruption {
        Corruption { file: self.disk.path(&self.name), at, problem }
    }

    /// The frame that starts at `at`, if it is valid and belongs there.
    pub(crate) fn frame(&self, at: usize) -> Result<Frame<'_>, FrameError> {
        let frame = Frame::verify(self.mapping.bytes().get(at..).unwrap_or_default())?;
        if self.could_hold(at, frame.header().position) {
            Ok(frame)
        } else {
            Err(FrameError::Corrupt("the frame belongs elsewhere"))
        }
    }

    /// Yields every valid frame from `at` on, with the byte at which it starts. Skips corrupt
    /// bytes.
    pub(crate) fn valid_frames(&self, mut at: usize) -> impl Iterator<Item = (usize, Frame<'_>)> {
        let bytes = self.mapping.bytes();
        iter::from_fn(move || {
            loop {
                let start = at;
                let claimed = Frame::peek_position(bytes.get(start..)?)?;
                at += frame::ALIGN;
                if self.could_hold(start, claimed)
                    && let Ok(frame) = self.frame(start)
                {
                    at = start + frame.bytes().len();
                    return Some((start, frame));
                }
            }
        })
    }

    fn could_hold(&self, at: usize, position: Position) -> bool {
        match self.id.rewrite {
            0 => position == self.position(at),
            _ => (1..=self.id.segment).contains(&position.segment()),
        }
    }

    /// The event at `at`, validated. Reading it may wait for the disk.
    pub(crate) fn event(self: &Arc<Self>, at: usize) -> Result<StoredEvent, Corruption> {
        match self.frame(at).and_then(Frame::content) {
            Ok(Content::Event(_)) => Ok(StoredEvent { segment: Arc::clone(self), at: at as u32 }),
            Ok(_) => Err(self.corruption(at, "the frame should hold an event")),
            Err(error) => Err(self.corruption(at, error.problem())),
        }
    }

    /// The index of a sealed segment. The first call loads or builds it, and so may block.
    pub(crate) fn index(&self) -> Result<&Index, Corruption> {
        let index = self.index.get_or_init(|| {
            let open = self.open_index.lock().expect("nothing panics under the lock").take();
            Index::load_or_build(self, open)
        });
        index.as_ref().map_err(Corruption::clone)
    }

    /// Syncs everything published so far. Returns the position at which that ends.
    pub(crate) fn sync(&self) -> io::Result<Position> {
        let range = self.synced.load(Ordering::Relaxed)..self.len();
        self.mapping.check()?;
        if !range.is_empty() {
            self.disk.sync(&self.name, &self.mapping, range.clone())?;
            self.synced.store(range.end, Ordering::Relaxed);
        }
        Ok(self.position(range.end))
    }

    pub(crate) fn retire(&self) {
        self.retired.store(true, Ordering::Relaxed);
    }
}

/// The writing end of the active segment.
pub(crate) struct Writer {
    segment: Arc<Segment>,
    appender: Appender,
    /// Bytes of a batch that is not complete, and so not published.
    pending: usize,
    /// Only `append_event` adds to it, so each entry points to a valid event.
    index: OpenIndex,
}

impl Writer {
    pub(crate) fn create(
        disk: &Arc<dyn Disk>,
        corrections: &ClockCorrections,
        id: FileId,
        capacity: usize,
    ) -> io::Result<Self> {
        let appender = Appender::new(disk.create(&id.name(), capacity)?);
        let segment = Arc::new(Segment::new(disk, corrections, id, appender.mapping().clone()));
        Ok(Self { segment, appender, pending: 0, index: OpenIndex::default() })
    }

    pub(crate) fn segment(&self) -> &Arc<Segment> {
        &self.segment
    }

    pub(crate) fn len(&self) -> usize {
        self.appender.len() + self.pending
    }

    pub(crate) fn free_bytes(&self) -> usize {
        self.appender.free_bytes() - self.pending
    }

    pub(crate) fn index(&self) -> &OpenIndex {
        &self.index
    }

    /// Appends a frame that is not an event. The header's position is filled in here.
    pub(crate) fn append(&mut self, header: Header, archive: &[u8]) {
        let header = Header { position: self.segment.position(self.len()), ..header };
        let bytes = self.appender.write(|free| header.write(&mut free[self.pending..], archive));
        self.advance(bytes, header.continued);
    }

    /// Serialises an event straight into the mapping. Returns where its frame starts.
    pub(crate) fn append_event(&mut self, header: Header, event: &Event<'_>) -> u32 {
        let at = self.len();
        let header = Header { position: self.segment.position(at), kind: kind::EVENT, ..header };
        let bytes = self.appender.write(|free| {
            let frame = &mut free[self.pending..];
            let archive = Buffer::from(&mut frame[frame::HEADER_BYTES..]);
            let written = rkyv::api::high::to_bytes_in::<_, Failure>(event, archive);
            let archive_len = written.expect("space was reserved for the event").pos();
            header.seal(frame, archive_len)
        });
        self.index.add(event.topic, event.offset, at, bytes);
        self.advance(bytes, header.continued);
        at as u32
    }

    /// Appends an event of another segment as it is.
    pub(crate) fn copy(&mut self, event: &StoredEvent) {
        let frame = event.frame().bytes();
        self.index.add(event.topic(), event.offset().0, self.len(), frame.len());
        self.appender.write(|free| free[self.pending..][..frame.len()].copy_from_slice(frame));
        self.advance(frame.len(), false);
    }

    fn advance(&mut self, bytes: usize, continued: bool) {
        self.pending += bytes;
        if !continued {
            self.appender.publish(std::mem::take(&mut self.pending));
        }
    }

    /// The event at `at`, which must be a value that `append_event` returned or `index` holds.
    pub(crate) fn event(&self, at: u32) -> StoredEvent {
        StoredEvent { segment: Arc::clone(&self.segment), at }
    }

    /// Seals the segment, which can only be read from now on.
    pub(crate) fn seal(self) -> Arc<Segment> {
        *self.segment.open_index.lock().expect("nothing panics under the lock") = Some(self.index);
        self.segment
    }
}

/// An event in the log. It is cheap to clone and to send to another core, and keeps its segment
/// mapped while it lives.
#[derive(Clone)]
pub struct StoredEvent {
    segment: Arc<Segment>,
    at: u32,
}

impl StoredEvent {
    /// The mark at the end of this event.
    pub fn mark(&self) -> Mark {
        self.frame().mark()
    }

    /// The mark at the start of this event.
    pub fn mark_before(&self) -> Mark {
        let Header { epoch, position, .. } = self.frame().header();
        Mark { epoch, position }
    }

    /// When it arrived, in Unix milliseconds, corrected if the clock has since been set back.
    /// Along the log, this never goes down.
    pub fn arrival_ms(&self) -> u64 {
        self.segment.corrections.arrival_ms(self.mark().position, self.time_ms())
    }

    /// Whether the clock was corrected after it arrived, so that [`Self::arrival_ms`] may have changed.
    pub fn is_corrected(&self) -> bool {
        self.segment.corrections.affects(self.mark().position)
    }

    /// The epoch of the run that wrote the event.
    pub fn epoch(&self) -> Epoch {
        self.frame().header().epoch
    }

    /// Whether retention has dropped this copy, whose space comes free when the last handle goes.
    pub fn is_retired(&self) -> bool {
        self.segment.retired.load(Ordering::Relaxed)
    }

    /// The event's serialised bytes, which do not depend on where it is stored.
    pub fn archive(&self) -> &[u8] {
        self.frame().archive()
    }

    pub(crate) fn stored_bytes(&self) -> usize {
        self.frame().bytes().len()
    }

    fn frame(&self) -> Frame<'_> {
        Frame::trusted(&self.segment.mapping.bytes()[self.at as usize..])
    }
}

impl ops::Deref for StoredEvent {
    type Target = ArchivedEvent<'static>;

    fn deref(&self) -> &Self::Target {
        // SAFETY: A `StoredEvent` is made only in this file: for an archive that `Segment::event`
        // has validated, or one that `Writer` wrote itself. Published bytes never change.
        unsafe { rkyv::access_unchecked(self.frame().archive()) }
    }
}

impl fmt::Debug for StoredEvent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "event {} of {:?}", self.offset(), self.topic())
    }
}
