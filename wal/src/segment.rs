//! One file of frames, and the handle that lets any thread read an event out of it.

#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::{fmt, io, iter};

use foldhash::HashMap;
use millrace_event::{Data, Encoding, EventBuf, Value};

use crate::disk::{Appender, Mapping};
use crate::event_frames::{
    ArchivedBinaryEvent, ArchivedJsonEvent, ArchivedShared, BinaryEvent, Shared, with_json_form,
};
use crate::file_id::FileId;
use crate::frame::{self, Content, Flat, Frame, FrameError, Header};
use crate::index::{Index, OpenIndex, OpenTopic};
use crate::record::kind;
use crate::{ClockCorrections, Corruption, Disk, Epoch, Event, EventFlags, Mark, Offset, Position};

/// An event is appended no further than this from its shared frame. Reading it then takes few pages,
/// and damage to that frame costs few events.
const SHARED_DISTANCE_MAX: usize = 64 << 10;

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
        if self.could_hold(at, frame.header().position)
            && (self.id.rewrite == 0 || frame.is_of_event())
        {
            Ok(frame)
        } else {
            Err(FrameError::Corrupt("the frame belongs elsewhere"))
        }
    }

    /// Validates and decodes what [`Self::frame`] has returned for `at`.
    pub(crate) fn content<'a>(
        &'a self,
        at: usize,
        frame: Frame<'a>,
    ) -> Result<Content<'a>, FrameError> {
        frame.content(|distance| self.frame(at.checked_sub(distance)?).ok())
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
        match self.frame(at).and_then(|frame| self.content(at, frame)) {
            Ok(Content::Event(_)) => {
                Ok(StoredEvent { segment: Arc::clone(self), at: at as u32, content: None })
            }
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

    /// Serialises an event straight into the mapping.
    pub(crate) fn append_event(&mut self, header: Header, event: &Event<'_>) -> StoredEvent {
        // After the frame, this atomic increment would wait for the checksum and for all its stores.
        let handle = Arc::clone(&self.segment);
        let (start, segment) = (self.len(), &*self.segment);
        let topic = self.index.topic_mut(event.topic);
        let pending = &mut self.pending;
        let at = self.appender.write(|free| {
            let mut frames = Frames { segment, published: start - *pending, free, pending };
            let at = event.binary.and_then(|data| frames.append_binary(header, event, data, topic));
            at.unwrap_or_else(|| {
                let header = Header { kind: kind::JSON_EVENT, ..header };
                with_json_form(event, |json| frames.append(header, json))
            })
        });
        topic.add(event.offset.0, at, self.appender.len() + self.pending - start);
        self.advance(0, header.continued);
        StoredEvent { segment: handle, at: at as u32, content: None }
    }

    /// Appends events of other segments, in the order in which those have them. Each keeps its header
    /// and its size, and with them its mark.
    pub(crate) fn copy(&mut self, events: &[StoredEvent]) {
        let mut copied = HashMap::default();
        for stored in events {
            let (start, event, frame) = (self.len(), stored.view(), stored.frame());
            let mut at = start;
            if let Some(((id, shared), data)) = stored.shared_frame().zip(event.binary) {
                let shared_at = *copied.entry(id).or_insert_with(|| self.copy_frame(shared));
                at = self.len();
                let bytes = self.appender.write(|free| {
                    let archive = BinaryEvent::of(&event, data, at - shared_at);
                    let len = frame::serialize(&archive, &mut free[frame::HEADER_BYTES..]);
                    frame.header().seal(free, len)
                });
                self.advance(bytes, false);
            } else {
                self.copy_frame(frame);
            }
            let bytes = self.len() - start;
            self.index.topic_mut(event.topic).add(event.offset.0, at, bytes);
        }
    }

    /// How much [`Self::copy`] appends for these events.
    pub(crate) fn copy_bytes(events: &[StoredEvent]) -> usize {
        let shared = HashMap::from_iter(events.iter().filter_map(StoredEvent::shared_frame));
        let frames = events.iter().map(StoredEvent::frame).chain(shared.into_values());
        frames.map(|frame| frame.bytes().len()).sum()
    }

    fn copy_frame(&mut self, frame: Frame<'_>) -> usize {
        let (at, bytes) = (self.len(), frame.bytes());
        self.appender.write(|free| free[..bytes.len()].copy_from_slice(bytes));
        self.advance(bytes.len(), false);
        at
    }

    fn advance(&mut self, bytes: usize, continued: bool) {
        self.pending += bytes;
        if !continued {
            self.appender.publish(std::mem::take(&mut self.pending));
        }
    }

    /// The event at `at`, which must be a value that `index` holds.
    pub(crate) fn event(&self, at: u32) -> StoredEvent {
        StoredEvent { segment: Arc::clone(&self.segment), at, content: None }
    }

    /// Seals the segment, which can only be read from now on.
    pub(crate) fn seal(self) -> Arc<Segment> {
        *self.segment.open_index.lock().expect("nothing panics under the lock") = Some(self.index);
        self.segment
    }
}

/// The free space of the active segment, while one event is appended to it.
struct Frames<'a> {
    segment: &'a Segment,
    /// Where in the segment `free` begins.
    published: usize,
    free: &'a mut [u8],
    /// How much of `free` is taken.
    pending: &'a mut usize,
}

impl Frames<'_> {
    fn len(&self) -> usize {
        self.published + *self.pending
    }

    /// Returns where the frame starts.
    #[inline]
    fn append(&mut self, header: Header, archive: &impl Flat) -> usize {
        let (at, frame) = (self.len(), &mut self.free[*self.pending..]);
        let len = frame::serialize(archive, &mut frame[frame::HEADER_BYTES..]);
        *self.pending += Header { position: self.segment.position(at), ..header }.seal(frame, len);
        at
    }

    /// Appends a binary event, after a shared frame unless a recent one has the same. Returns `None`
    /// if its data cannot be stored as it is.
    fn append_binary(
        &mut self,
        header: Header,
        event: &Event<'_>,
        data: Data<'_>,
        topic: &mut OpenTopic,
    ) -> Option<usize> {
        let (before, recent) = (*self.pending, topic.shared_frames);
        let found = recent.into_iter().map(|at| at as usize).find(|at| self.can_share(*at, event));
        let shared_at = found.unwrap_or_else(|| {
            self.append(
                Header { kind: kind::SHARED, continued: true, ..header },
                &Shared::of(event),
            )
        });
        let data_position = self.segment.position(self.len() + frame::HEADER_BYTES);
        // JSON has no zero bytes, of which every header has some.
        if data.encoding != Encoding::Json && frame::could_pass_for_frame(data.bytes, data_position)
        {
            // The JSON form is longer than the shared frame that it overwrites.
            *self.pending = before;
            return None;
        }
        if found.is_none() {
            topic.shared_frames.rotate_right(1);
            topic.shared_frames[0] = shared_at as u32;
        }
        let archive = BinaryEvent::of(event, data, self.len() - shared_at);
        Some(self.append(Header { kind: kind::BINARY_EVENT, ..header }, &archive))
    }

    /// Whether the shared frame of the event's topic at `at` is near, and has the event's attributes.
    #[inline]
    fn can_share(&self, at: usize, event: &Event<'_>) -> bool {
        // A segment's first frame is no shared frame, so zero stands for none.
        if at == 0 || self.len() - at > SHARED_DISTANCE_MAX + 4 * event.shared.bytes() {
            return false;
        }
        let frame = Frame::trusted(match at.checked_sub(self.published) {
            Some(at) => &self.free[at..],
            None => &self.segment.mapping.bytes()[at..],
        });
        // SAFETY: `append_binary` has serialised a shared frame at `at`, and notes only those that stay.
        let shared = unsafe { rkyv::access_unchecked::<ArchivedShared<'_>>(frame.archive()) };
        match event.shared.table {
            // Comparing empty slices, which point to no page, is slow.
            [] => shared.attributes().table.is_empty(),
            _ => shared.attributes() == event.shared,
        }
    }
}

/// An event in the log. It is cheap to clone and to send to another core, and keeps its segment
/// mapped while it lives.
#[derive(Clone)]
pub struct StoredEvent {
    segment: Arc<Segment>,
    at: u32,
    /// What a reader is sent in place of the stored CloudEvent.
    content: Option<Arc<EventBuf>>,
}

enum Archive<'a> {
    Json(&'a ArchivedJsonEvent<'static>),
    Binary(&'a ArchivedBinaryEvent<'static>),
}

impl StoredEvent {
    /// The mark at the end of this event.
    #[inline]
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
        self.segment.corrections.arrival_ms(self.mark().position, self.view().time_ms)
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

    /// The same place in the log, with another CloudEvent in it.
    #[must_use]
    pub fn with_content(&self, content: EventBuf) -> Self {
        Self { content: Some(Arc::new(content)), ..self.original() }
    }

    /// Whether this comes from [`Self::with_content`].
    #[inline]
    pub fn has_other_content(&self) -> bool {
        self.content.is_some()
    }

    /// The event as it is stored.
    #[must_use]
    pub fn original(&self) -> Self {
        Self { segment: Arc::clone(&self.segment), at: self.at, content: None }
    }

    /// How the event relates to those around it.
    #[inline]
    pub fn flags(&self) -> EventFlags {
        self.frame().header().event_flags
    }

    /// Borrows the event.
    #[inline(always)]
    pub fn view(&self) -> Event<'_> {
        let stored = match self.archive() {
            Archive::Json(event) => event.view(self.flags()),
            Archive::Binary(event) => {
                // SAFETY: What `archive` says of an event also holds for the shared frame that it points to.
                let shared = unsafe { rkyv::access_unchecked(self.shared_of(event).1.archive()) };
                event.view(shared, self.flags())
            }
        };
        match &self.content {
            None => stored,
            Some(content) => Event { content: content.view(), ..stored },
        }
    }

    /// The event's offset in its topic.
    #[inline]
    pub fn offset(&self) -> Offset {
        self.offset_and_json_len().0
    }

    /// The topic's key.
    #[inline]
    pub fn topic(&self) -> &str {
        self.view().topic
    }

    /// The length of the event's JSON.
    #[inline]
    pub fn json_len(&self) -> usize {
        self.content.as_ref().map_or_else(|| self.offset_and_json_len().1, |it| it.json_len())
    }

    /// The attribute of this name.
    #[inline]
    pub fn attribute(&self, name: &str) -> Option<Value<'_>> {
        self.view().attribute(name)
    }

    /// The event's subject, or an empty string if it has none.
    #[inline]
    pub fn subject(&self) -> &str {
        self.view().subject()
    }

    #[inline]
    fn offset_and_json_len(&self) -> (Offset, usize) {
        match self.archive() {
            Archive::Json(event) => event.offset_and_json_len(),
            Archive::Binary(event) => event.offset_and_json_len(),
        }
    }

    #[inline(always)]
    fn archive(&self) -> Archive<'_> {
        let frame = self.frame();
        // SAFETY: A `StoredEvent` is made only in this file: for an event that `Segment::event` has
        // validated, or one that `Writer` wrote itself. Published bytes never change.
        unsafe {
            match frame.header().kind {
                kind::BINARY_EVENT => Archive::Binary(rkyv::access_unchecked(frame.archive())),
                _ => Archive::Json(rkyv::access_unchecked(frame.archive())),
            }
        }
    }

    /// The shared frame that this event's archive points to, and where it starts.
    #[inline(always)]
    fn shared_of(&self, event: &ArchivedBinaryEvent<'_>) -> (usize, Frame<'_>) {
        let at = self.at as usize - event.shared_distance();
        (at, Frame::trusted(&self.segment.mapping.bytes()[at..]))
    }

    /// The shared frame of a binary event, with what tells it from every other one.
    fn shared_frame(&self) -> Option<((FileId, usize), Frame<'_>)> {
        let Archive::Binary(event) = self.archive() else { return None };
        let (at, frame) = self.shared_of(event);
        Some(((self.segment.id, at), frame))
    }

    /// The size of the event's own frame.
    pub(crate) fn stored_bytes(&self) -> usize {
        self.frame().bytes().len()
    }

    #[inline]
    fn frame(&self) -> Frame<'_> {
        Frame::trusted(&self.segment.mapping.bytes()[self.at as usize..])
    }
}

impl fmt::Debug for StoredEvent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "event {} of {:?}", self.offset(), self.topic())
    }
}
