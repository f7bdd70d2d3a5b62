//! Encodes events.
//!
//! ```text
//! | head | subject? | id? | attributes? | cursor? | data? |
//! ```

use super::attributes::AttributeList;
use super::head::{Cursor, Head, flag};
use super::names::{NameKind, SentNames, Slot};
use super::time::{Time, TimeText};
use super::wire::{put_bytes, put_number};
use super::{Frame, NAME_BYTES_MAX};
use crate::{Data, Encoding};

/// An event's `id`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Id<'a> {
    /// A prefix that many events have, followed by a number in decimal.
    Numbered(&'a str, u64),
    /// Any other.
    Text(&'a str),
}

impl<'a> Id<'a> {
    /// Appends the id's text.
    #[inline]
    pub fn write(self, out: &mut String) {
        let (Self::Numbered(text, _) | Self::Text(text)) = self;
        out.push_str(text);
        if let Self::Numbered(_, number) = self {
            out.push_str(itoa::Buffer::new().format(number));
        }
    }

    /// Splits an id such as `quote-17` or `q17`. One that ends in digits only by chance, as a UUID
    /// may, is left whole.
    #[inline]
    pub fn of(id: &'a str) -> Self {
        let digits = id.bytes().rev().take_while(u8::is_ascii_digit).count();
        let zeros = id[id.len() - digits..]
            .bytes()
            .take(digits.saturating_sub(1))
            .take_while(|it| *it == b'0');
        let start = &id[..id.len() - digits];
        let (prefix, number) = id.split_at(start.len() + zeros.count());
        let is_common = start.len() <= 8 || !start.ends_with(|it: char| it.is_ascii_alphanumeric());
        number
            .parse()
            .ok()
            .filter(|_| is_common)
            .map_or(Self::Text(id), |it| Self::Numbered(prefix, it))
    }
}

/// Where the broker has an event that it sends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Place<'a> {
    /// The event's offset in its topic, or in a backend's partition.
    pub offset: u64,
    /// That partition.
    pub partition: Option<u32>,
    /// For a delivery, which attempt it is, counted from 1. For a feed's event, zero.
    pub attempt: u32,
    /// For a feed's event, its cursor. One in bytes must end with `offset`.
    pub cursor: Option<Cursor<'a>>,
}

/// An event to encode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EventFields<'a> {
    /// Its topic.
    pub topic: &'a str,
    /// Its `id`.
    pub id: Id<'a>,
    /// Its `subject`.
    pub subject: Option<&'a str>,
    /// Its `time`, unless that is among the other attributes.
    pub time: Option<Time>,
    /// The attributes that other events are likely to have too, such as `source` and `type`.
    pub shared: AttributeList<'a>,
    /// The remaining attributes.
    pub own: AttributeList<'a>,
    /// Its data.
    pub data: Data<'a>,
    /// Absent in a publish.
    pub place: Option<Place<'a>>,
}

impl EventFields<'_> {
    /// The size of its names, which [`Block::expanded_bytes`] counts beside its own.
    #[inline]
    fn names_bytes(&self) -> [usize; 4] {
        let prefix = if let Id::Numbered(prefix, _) = self.id { prefix } else { "" };
        [self.topic.len(), self.shared.bytes(), prefix.len(), self.subject.map_or(0, str::len)]
    }

    /// Whether each of its names fits a slot. If only `shared` does not, move that into `own`.
    #[inline]
    pub fn has_short_names(&self) -> bool {
        self.names_bytes().iter().all(|bytes| *bytes <= NAME_BYTES_MAX)
    }

    /// An upper bound on what it adds to [`Block::expanded_bytes`].
    #[inline]
    pub fn expanded_bytes_max(&self) -> usize {
        const NUMBERS_BYTES_MAX: usize = 128;
        let id = if let Id::Text(id) = self.id { id } else { "" };
        let names: usize = self.names_bytes().iter().sum();
        NUMBERS_BYTES_MAX + names + id.len() + self.own.bytes() + self.data.bytes.len()
    }
}

/// The events of one frame. Only the head of the first depends on what a connection has been sent
/// before, so the same block serves many readers, or the same publisher on its next connection.
#[derive(Clone, Debug, Default)]
pub struct Block {
    first: Head,
    last: Head,
    /// All that follows the first head.
    body: Vec<u8>,
    slots: Vec<Slot>,
    len: usize,
    names_bytes: usize,
}

impl Block {
    /// How many events it has.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has none.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The bytes that follow what [`Self::write_start`] appends.
    #[inline]
    pub fn body(&self) -> &[u8] {
        &self.body
    }

    /// The slots that its events refer to, some of them more than once.
    #[inline]
    pub fn slots(&self) -> &[Slot] {
        &self.slots
    }

    /// Its size if each event had its names written out.
    #[inline]
    pub fn expanded_bytes(&self) -> usize {
        self.body.len() + self.names_bytes
    }

    /// Appends a frame up to where [`Self::body`] goes on. The frame's own `events` must be empty.
    /// `previous` is the head of the last event before the block, and becomes that of its own last.
    #[inline]
    pub fn write_start(&self, frame: Frame<'_>, previous: &mut Head, out: &mut Vec<u8>) {
        frame.write_with(out, self.body.len(), |out| self.first.write(previous, out));
        *previous = self.last;
    }

    /// The memory that it holds.
    pub fn memory_bytes(&self) -> usize {
        self.body.capacity() + self.slots.capacity() * size_of::<Slot>()
    }

    /// Removes all events, and keeps the memory.
    pub fn clear(&mut self) {
        self.body.clear();
        self.slots.clear();
        (self.len, self.names_bytes) = (0, 0);
    }
}

/// Gives names their slots, and adds events to blocks.
#[derive(Debug, Default)]
pub struct Encoder {
    names: SentNames,
    times: TimeText,
    /// The head of the last event, whose names the next is likely to have.
    last: Head,
}

impl Encoder {
    /// Whether one more event is sure to find slots for its names.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.names.has_room_for(1, usize::MAX)
    }

    /// The same for so many events, whose names have at most `bytes` together.
    #[inline]
    pub fn has_room_for(&self, events: usize, bytes: usize) -> bool {
        self.names.has_room_for(events, bytes)
    }

    /// How many slots are taken. They are those from zero on.
    #[inline]
    pub fn slots(&self) -> usize {
        self.names.len()
    }

    /// The frame that tells the other side what is in a slot.
    pub fn definition(&self, slot: Slot) -> Frame<'_> {
        self.names.definition(slot)
    }

    /// Frees all slots. Earlier blocks then cannot be sent any more, and [`Frame::Forget`] must be.
    pub fn forget(&mut self) {
        self.names.clear();
    }

    /// Reads a `time` attribute, if it is in the notation that a [`Time`] can stand for.
    #[inline]
    pub fn parse_time(&mut self, text: &str) -> Option<Time> {
        self.times.parse(text)
    }

    /// The text for which a [`Time`] stands, unless it is out of range.
    pub fn write_time(&mut self, time: Time) -> Option<&str> {
        self.times.write(time).ok()
    }

    /// Adds an event to a block. It panics unless [`Self::has_room`] and
    /// [`EventFields::has_short_names`].
    #[inline]
    pub fn encode(&mut self, event: &EventFields<'_>, block: &mut Block) {
        let mut head = self.head_of(event);
        let subject =
            event.subject.map(|it| self.names.slot_of(NameKind::Text, it.as_bytes(), None));
        head.flags |= subject.map_or(0, |_| flag::SUBJECT);

        let names = |head: &Head| {
            (head.topic, head.attributes, head.has(flag::NUMBERED_ID).then_some(head.id_prefix))
        };
        if block.is_empty() || names(&head) != names(&block.last) {
            let (topic, attributes, id_prefix) = names(&head);
            block.slots.extend([topic, attributes].into_iter().chain(id_prefix));
        }
        block.slots.extend(subject);
        match block.len {
            0 => block.first = head,
            _ => head.write(&block.last, &mut block.body),
        }
        (block.last, self.last) = (head, head);
        block.len += 1;
        block.names_bytes += event.names_bytes().iter().sum::<usize>();

        let out = &mut block.body;
        if let Some(subject) = subject {
            put_number(out, subject);
        }
        if let Id::Text(id) = event.id {
            put_bytes(out, id.as_bytes());
        }
        if head.has(flag::ATTRIBUTES) {
            put_bytes(out, event.own.0);
        }
        match event.place.and_then(|place| place.cursor) {
            Some(Cursor::Bytes(bytes)) => out.extend_from_slice(&bytes[1..4]),
            Some(Cursor::Text(text)) => put_bytes(out, text.as_bytes()),
            None => {}
        }
        if event.data.encoding != Encoding::None {
            put_bytes(out, event.data.bytes);
        }
    }

    #[inline]
    fn head_of(&mut self, event: &EventFields<'_>) -> Head {
        let Self { names, last, .. } = self;
        let mut head = Head {
            flags: event.data.encoding as u8
                | if event.own.bytes() > 0 { flag::ATTRIBUTES } else { 0 },
            topic: names.slot_of(NameKind::Text, event.topic.as_bytes(), Some(last.topic)),
            attributes: names.slot_of(NameKind::Attributes, event.shared.0, Some(last.attributes)),
            ..Head::default()
        };
        if let Id::Numbered(prefix, number) = event.id {
            head.id_prefix = names.slot_of(NameKind::Text, prefix.as_bytes(), Some(last.id_prefix));
            (head.flags, head.id_number) = (head.flags | flag::NUMBERED_ID, number);
        }
        if let Some(time) = event.time {
            (head.flags, head.time_ticks, head.time_digits) =
                (head.flags | flag::TIME, time.ticks, time.digits);
        }
        if let Some(place) = &event.place {
            (head.flags, head.offset, head.attempt) =
                (head.flags | flag::PLACE, place.offset, place.attempt);
            head.partition = place.partition.map_or(0, |partition| partition.saturating_add(1));
            place.cursor.iter().for_each(|cursor| cursor.add_to(&mut head));
        }
        head
    }
}
