//! Encodes events and deliveries for the native protocol.
//!
//! A shard has one table of names for all its readers, so that they can be sent the same bytes. Each
//! connection is told only the names that its own events have. A table that is full makes way for a
//! new one, of the next *generation*.

use std::ops::Range;

use millrace_core::{BackendOffset, Delivery, EventBatch, EventRef, Name, Offset, Parser, Value};
use millrace_protocol::native::{
    AttributeListBuf, Block, Cursor, Encoder, EventFields, Id, NAME_BYTES_MAX, Place,
};
use millrace_wal::Event;

/// A block ends when it has this much, which keeps the frames small that a client has to buffer.
const BLOCK_BYTES: usize = 64 << 10;
/// How many blocks keep their memory for later events.
const SPARE_BLOCKS: usize = 8;

/// Extensions that differ from event to event, and so would only fill the table.
const UNSHARED: [&str; 8] = [
    "time",
    "traceparent",
    "tracestate",
    "emcorrelationid",
    "emsignature",
    "partitionkey",
    "sequence",
    "sequenceid",
];

/// The blocks of the events that are being sent, until [`Self::clear`].
#[derive(Default)]
pub(crate) struct Blocks {
    /// The tables that the blocks refer to. New names go into the last.
    tables: Vec<Encoder>,
    first_generation: u64,
    /// Each with the index of its table. Those from `len` on are spare.
    blocks: Vec<(usize, Block)>,
    len: usize,
    scratch: Scratch,
}

#[derive(Default)]
struct Scratch {
    parser: Parser,
    shared: AttributeListBuf,
    /// The address of the stored attributes that `shared` was made from, while their batch is borrowed.
    shared_from: Option<usize>,
    own: AttributeListBuf,
    data: Vec<u8>,
}

/// A block, with the table that has its names.
#[derive(Clone, Copy)]
pub(crate) struct NamedBlock<'a> {
    pub(crate) block: &'a Block,
    pub(crate) names: &'a Encoder,
    pub(crate) generation: u64,
}

impl Blocks {
    pub(crate) fn get(&self, index: usize) -> NamedBlock<'_> {
        let (table, block) = &self.blocks[index];
        NamedBlock {
            block,
            names: &self.tables[*table],
            generation: self.first_generation + *table as u64,
        }
    }

    pub(crate) fn clear(&mut self) {
        if std::mem::take(&mut self.len) > 0 {
            self.blocks.truncate(SPARE_BLOCKS);
            self.blocks.retain(|(_, block)| block.body().len() < 4 * BLOCK_BYTES);
            self.first_generation += self.tables.drain(..self.tables.len() - 1).count() as u64;
        }
    }

    /// Encodes the events of a feed, except for the first `skip`. Returns the indexes of their blocks.
    pub(crate) fn add_events(&mut self, batch: EventBatch<'_>, skip: usize) -> Range<usize> {
        let (first, mut text, mut key, mut topic) = (self.len, String::new(), "", "");
        self.scratch.shared_from = None;
        for stored in &batch.events[skip..] {
            let event = stored.view();
            if event.topic != key {
                (key, topic) = (event.topic, Name::in_key(event.topic));
            }
            let mut place = place_of(&event, event.offset);
            place.cursor = if batch.is_under_pattern {
                None
            } else if place.partition.is_some() || batch.has_backend_offsets(&event) {
                batch.write_cursor(stored, &mut text);
                Some(Cursor::Text(&text))
            } else {
                Some(Cursor::Bytes(batch.cursor(stored).to_bytes()))
            };
            self.add(first, topic, event.content, place);
        }
        first..self.len
    }

    /// Encodes deliveries. Returns the indexes of their blocks.
    pub(crate) fn add_deliveries(&mut self, deliveries: &[Delivery]) -> Range<usize> {
        let (first, mut name, mut topic) = (self.len, None, "");
        self.scratch.shared_from = None;
        for delivery in deliveries {
            if name.replace(&delivery.topic) != Some(&delivery.topic) {
                topic = delivery.topic.as_str();
            }
            let place = Place {
                attempt: delivery.attempt,
                ..place_of(&delivery.event(), delivery.offset())
            };
            self.add(first, topic, delivery.content(&mut None), place);
        }
        first..self.len
    }

    /// Adds an event to the last block, if that is `first` or a later one and has room.
    #[inline]
    fn add(&mut self, first: usize, topic: &str, event: EventRef<'_>, place: Place<'_>) {
        let is_table_full = !self.tables.last().is_some_and(Encoder::has_room);
        if is_table_full {
            self.tables.push(Encoder::default());
        }
        let table = self.tables.len() - 1;
        if is_table_full
            || self.len == first
            || self.blocks[self.len - 1].1.body().len() >= BLOCK_BYTES
        {
            self.len += 1;
            self.blocks.resize_with(self.blocks.len().max(self.len), Default::default);
            self.blocks[self.len - 1].0 = table;
            self.blocks[self.len - 1].1.clear();
        }
        let encoder = &mut self.tables[table];
        let fields = self.scratch.fields_of(topic, event, place, encoder);
        encoder.encode(&fields, &mut self.blocks[self.len - 1].1);
    }
}

/// An event that came from a backend is known by the backend's offset, and not by the local one.
#[inline]
fn place_of(event: &Event<'_>, own: Offset) -> Place<'static> {
    let backend = BackendOffset::of(event);
    let (offset, partition) = backend.map_or((own.0, None), |it| (it.offset, Some(it.partition)));
    Place { offset, partition, ..Place::default() }
}

impl Scratch {
    /// Sorts an event's attributes into those that repeat and those that do not. A native publisher
    /// has done that already.
    #[inline]
    fn fields_of<'a>(
        &'a mut self,
        topic: &'a str,
        event: EventRef<'a>,
        place: Place<'a>,
        encoder: &mut Encoder,
    ) -> EventFields<'a> {
        let Self { parser, shared, shared_from, own, data } = self;
        let (mut id, mut subject, mut time) = ("", None, None);
        let is_sorted = !event.shared.table.is_empty();
        let from = is_sorted.then(|| event.shared.table.as_ptr().addr());
        let is_known = is_sorted && *shared_from == from;
        own.clear();
        if !is_known {
            *shared_from = from;
            shared.clear();
            event.shared.iter().for_each(|(name, value)| shared.push(name, value));
        }
        for (name, value) in (EventRef { shared: Default::default(), ..event }).attributes() {
            match (name, value) {
                ("id", Value::Text(text)) => id = text,
                ("subject", Value::Text(text)) => subject = Some(text),
                ("time", Value::Text(text)) if let Some(it) = encoder.parse_time(text) => {
                    time = Some(it)
                }
                _ if is_sorted || UNSHARED.contains(&name) => own.push(name, value),
                _ => shared.push(name, value),
            }
        }
        if shared.as_list().bytes() > NAME_BYTES_MAX {
            own.append(shared.as_list());
            shared.clear();
            *shared_from = None;
        }
        let (shared, own, data) = (shared.as_list(), own.as_list(), event.data(parser, data));
        EventFields { topic, id: Id::of(id), subject, time, shared, own, data, place: Some(place) }
    }
}
