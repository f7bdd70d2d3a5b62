//! The events of one publish, in memory that is used again for a later one.

use std::cell::RefCell;
use std::ops::Range;
use std::slice;
use std::sync::Arc;

use millrace_protocol::ApiError;

use crate::buffers::{Boundary, Buffers, Summary};
use crate::{AttributeSet, Data, EventBuf, EventRef, Json, Parser, Value, batch, invalid};

/// How much memory a thread keeps for later batches.
const POOL_BYTES_MAX: usize = 2 << 20;

/// Validated events, in order. Once its thread has warmed up, a batch allocates nothing.
#[derive(Debug)]
pub struct Events(Option<Box<Batch>>);

#[derive(Debug, Default)]
struct Batch {
    buffers: Buffers,
    entries: Vec<Entry>,
    sets: Vec<Arc<AttributeSet>>,
    json_bytes: usize,
    repaired: usize,
    numbering: Option<Numbering>,
}

#[derive(Clone, Copy, Debug)]
struct Entry {
    start: Boundary,
    end: Boundary,
    summary: Summary,
    /// The index of its shared attributes in `sets`, if it has any.
    set: Option<u32>,
}

/// The numbers that a publisher has given the events of a batch, so that it can safely resend them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Numbering {
    /// Tells the publisher from all others, of any user.
    pub publisher: [u8; 16],
    /// The number of the first event. The others follow without a gap.
    pub first: u64,
    /// The publisher has been answered for every number below this.
    pub floor: u64,
    /// Whether the publisher has made the events a batch. Otherwise they only came in one frame.
    pub is_atomic: bool,
}

#[derive(Default)]
struct Pool {
    #[expect(clippy::vec_box, reason = "the boxes are what is used again")]
    batches: Vec<Box<Batch>>,
    bytes: usize,
}

thread_local!(static POOL: RefCell<Pool> = RefCell::default());

impl Batch {
    fn memory_bytes(&self) -> usize {
        size_of::<Self>()
            + self.buffers.capacity_bytes()
            + self.entries.capacity() * size_of::<Entry>()
    }

    #[inline]
    fn add(&mut self, summary: Summary, set: Option<u32>) {
        let start = self.entries.last().map(|last| last.end).unwrap_or_default();
        self.entries.push(Entry { start, end: self.buffers.end(), summary, set });
        self.json_bytes += summary.json_len as usize;
        self.repaired += usize::from(summary.is_repaired);
    }

    fn copy(&self, entry: &Entry) -> EventBuf {
        let mut event = EventBuf::from(self.event(entry));
        event.summary = entry.summary;
        event
    }

    #[inline(always)]
    fn event(&self, entry: &Entry) -> EventRef<'_> {
        let shared = entry.set.map(|set| self.sets[set as usize].attributes()).unwrap_or_default();
        EventRef { shared, ..self.buffers.event(entry.start, entry.end, entry.summary) }
    }
}

impl Events {
    /// An empty batch for events of about so many bytes. It takes over the memory of an earlier batch,
    /// unless that is much more, since a batch may have to wait and is counted by its size.
    pub fn with_capacity(bytes: usize) -> Self {
        let reused = POOL.with_borrow_mut(|pool| {
            let batch = pool.batches.pop()?;
            pool.bytes -= batch.memory_bytes();
            Some(batch).filter(|batch| batch.memory_bytes() <= 8 * bytes + 1024)
        });
        Self(Some(reused.unwrap_or_default()))
    }

    /// Validates one event in the JSON format, as [`EventBuf::new`] does.
    pub fn of_event(event: Json<'_>, bytes_max: usize) -> Result<Self, ApiError> {
        let mut events = Self::with_capacity(event.span().len());
        events.push_json(event, bytes_max)?;
        Ok(events)
    }

    /// Validates an array of events, each of at most `bytes_max`.
    pub fn of_array(array: Json<'_>, bytes_max: usize) -> Result<Self, ApiError> {
        let elements =
            array.elements().ok_or_else(|| invalid("a batch must be a JSON array of events"))?;
        let mut events = Self::with_capacity(array.span().len());
        for (index, event) in elements.enumerate() {
            batch::check_count(index)?;
            events.push_json(event, bytes_max).map_err(|error| batch::at_index(index, error))?;
        }
        Ok(events)
    }

    #[inline]
    fn batch(&self) -> &Batch {
        self.0.as_deref().expect("only dropping takes the batch")
    }

    #[inline]
    fn batch_mut(&mut self) -> &mut Batch {
        self.0.as_deref_mut().expect("only dropping takes the batch")
    }

    /// Validates and adds an event in the JSON format.
    #[inline]
    pub fn push_json(&mut self, event: Json<'_>, bytes_max: usize) -> Result<(), ApiError> {
        let batch = self.batch_mut();
        let summary = batch.buffers.push_json(event, bytes_max)?;
        batch.add(summary, None);
        Ok(())
    }

    /// Adds a copy of an event.
    pub fn push(&mut self, event: &EventBuf) {
        let batch = self.batch_mut();
        batch.buffers.push_copy(event.view());
        batch.add(event.summary, None);
    }

    /// Validates and adds a binary event, which has the attributes of `set` and its `own`. It is
    /// refused or repaired just as by [`EventBuf::from_attributes`].
    #[inline]
    pub fn push_binary<'a>(
        &mut self,
        parser: &mut Parser,
        set: &'a Arc<AttributeSet>,
        own: impl Iterator<Item = (&'a str, Value<'a>)> + Clone,
        data: Data<'_>,
        bytes_max: usize,
    ) -> Result<(), ApiError> {
        let batch = self.batch_mut();
        let start = batch.buffers.end();
        let json_len = set.write_event(&mut batch.buffers, parser, own.clone(), data);
        let Some(json_len) = json_len.filter(|len| *len <= bytes_max) else {
            batch.buffers.truncate(start);
            let all = set.attributes().iter().chain(own);
            self.push(&EventBuf::through_json(parser, all, data, bytes_max)?);
            return Ok(());
        };
        if batch.sets.last().is_none_or(|last| !Arc::ptr_eq(last, set)) {
            batch.sets.push(Arc::clone(set));
        }
        batch.add(Summary::of_binary(json_len, data.encoding), Some(batch.sets.len() as u32 - 1));
        Ok(())
    }

    /// Replaces the last event with a changed copy of it.
    pub fn change_last(&mut self, change: impl FnOnce(&mut EventBuf)) {
        let batch = self.batch_mut();
        let Some(entry) = batch.entries.pop() else { return };
        let mut event = batch.copy(&entry);
        batch.buffers.truncate(entry.start);
        batch.json_bytes -= event.json_len();
        batch.repaired -= usize::from(event.is_repaired());
        change(&mut event);
        self.push(&event);
    }

    /// How many events there are.
    #[inline]
    pub fn len(&self) -> usize {
        self.batch().entries.len()
    }

    /// Whether there is none.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The event at an index, which must be below [`Self::len`].
    #[inline]
    pub fn at(&self, index: usize) -> EventRef<'_> {
        self.batch().event(&self.batch().entries[index])
    }

    /// The last event.
    #[inline]
    pub fn last(&self) -> Option<EventRef<'_>> {
        Some(self.at(self.len().checked_sub(1)?))
    }

    /// The events, in order.
    #[inline]
    pub fn iter(&self) -> EventRefs<'_> {
        self.part(0..self.len())
    }

    /// The events at some indexes, which must be below [`Self::len`].
    #[inline]
    pub fn part(&self, indexes: Range<usize>) -> EventRefs<'_> {
        EventRefs(Source::Batch(self.batch(), self.batch().entries[indexes].iter()))
    }

    /// Copies of the events, in order.
    pub fn to_owned_events(&self) -> impl Iterator<Item = EventBuf> {
        self.batch().entries.iter().map(|entry| self.batch().copy(entry))
    }

    /// The length of all the events' JSON.
    #[inline]
    pub fn json_bytes(&self) -> usize {
        self.batch().json_bytes
    }

    /// How many events were invalid as they were sent, and have been rewritten.
    pub fn repaired(&self) -> usize {
        self.batch().repaired
    }

    /// The publisher's numbers for the events, if it gave any.
    #[inline]
    pub fn numbering(&self) -> Option<Numbering> {
        self.batch().numbering
    }

    /// Records the publisher's numbers for the events.
    pub fn set_numbering(&mut self, numbering: Numbering) {
        self.batch_mut().numbering = Some(numbering);
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        let Some(mut batch) = self.0.take() else { return };
        batch.buffers.truncate(Boundary::default());
        batch.entries.clear();
        batch.sets.clear();
        (batch.json_bytes, batch.repaired, batch.numbering) = Default::default();
        // A thread that is ending has no pool any more.
        let _ = POOL.try_with(|pool| {
            let mut pool = pool.borrow_mut();
            if pool.bytes + batch.memory_bytes() <= POOL_BYTES_MAX {
                pool.bytes += batch.memory_bytes();
                pool.batches.push(batch);
            }
        });
    }
}

impl From<EventBuf> for Events {
    fn from(event: EventBuf) -> Self {
        Self::from_iter([event])
    }
}

impl FromIterator<EventBuf> for Events {
    fn from_iter<I: IntoIterator<Item = EventBuf>>(all: I) -> Self {
        let mut all = all.into_iter().peekable();
        let mut events = Self::with_capacity(all.peek().map_or(0, EventBuf::json_len));
        all.for_each(|event| events.push(&event));
        events
    }
}

/// Goes through [`Events`], or through events that own their memory.
#[derive(Clone, Debug)]
pub struct EventRefs<'a>(Source<'a>);

#[derive(Clone, Debug)]
enum Source<'a> {
    Batch(&'a Batch, slice::Iter<'a, Entry>),
    Owned(slice::Iter<'a, EventBuf>),
}

impl<'a> From<&'a [EventBuf]> for EventRefs<'a> {
    fn from(events: &'a [EventBuf]) -> Self {
        Self(Source::Owned(events.iter()))
    }
}

impl<'a> From<&'a EventBuf> for EventRefs<'a> {
    fn from(event: &'a EventBuf) -> Self {
        slice::from_ref(event).into()
    }
}

impl<'a> Iterator for EventRefs<'a> {
    type Item = EventRef<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        match &mut self.0 {
            Source::Batch(batch, entries) => entries.next().map(|entry| batch.event(entry)),
            Source::Owned(events) => events.next().map(EventBuf::view),
        }
    }

    #[inline]
    fn size_hint(&self) -> (usize, Option<usize>) {
        match &self.0 {
            Source::Batch(_, entries) => entries.size_hint(),
            Source::Owned(events) => events.size_hint(),
        }
    }
}

impl ExactSizeIterator for EventRefs<'_> {}
