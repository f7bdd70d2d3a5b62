//! The archives in which events are stored. Their fields and the order of those are the format.
//!
//! An event in JSON form is one frame, which holds the text ready to send. A binary event is one
//! frame too, but its topic and the attributes that it has in common with others are in an earlier
//! *shared* frame of the same file, to which any number of events point.

use millrace_event::{Attribute, Attributes, Data, Encoding, EventBuf, EventRef, Parser};
use rkyv::with::{InlineAsBox, Niche};
use rkyv::{Archive, Serialize};

use crate::event::ArchivedDeadLetter;
use crate::{DeadLetter, Event, EventFlags, Offset, frame};

#[derive(Archive, Serialize)]
pub(crate) struct JsonEvent<'a> {
    offset: u64,
    time_ms: u64,
    bytes_before: u64,
    #[rkyv(with = InlineAsBox)]
    topic: &'a str,
    /// The JSON on one line, followed by the unescaped form of any attribute that has escapes.
    #[rkyv(with = InlineAsBox)]
    text: &'a str,
    #[rkyv(with = InlineAsBox)]
    table: &'a [Attribute],
    /// How much of `text` is the JSON.
    json_len: u32,
    #[rkyv(with = Niche)]
    dead_letter: Option<Box<DeadLetter>>,
}

#[derive(Archive, Serialize)]
pub(crate) struct Shared<'a> {
    #[rkyv(with = InlineAsBox)]
    topic: &'a str,
    #[rkyv(with = InlineAsBox)]
    text: &'a str,
    #[rkyv(with = InlineAsBox)]
    table: &'a [Attribute],
}

#[derive(Archive, Serialize)]
pub(crate) struct BinaryEvent<'a> {
    offset: u64,
    time_ms: u64,
    bytes_before: u64,
    /// As the first field with contents, it lies right after the frame's header.
    #[rkyv(with = InlineAsBox)]
    data: &'a [u8],
    #[rkyv(with = InlineAsBox)]
    text: &'a str,
    #[rkyv(with = InlineAsBox)]
    table: &'a [Attribute],
    json_len: u32,
    /// How many bytes before this frame its shared frame starts, plus the number of the encoding.
    shared_and_encoding: u32,
}

const _: () = assert!(size_of::<ArchivedJsonEvent<'_>>() == 56);
const _: () = assert!(size_of::<ArchivedShared<'_>>() == 24);
const _: () = assert!(size_of::<ArchivedBinaryEvent<'_>>() == 56);

/// An upper bound on what an event takes in the log, with a topic's key of `topic_len` bytes.
#[inline]
pub fn stored_bytes_max(topic_len: usize, event: EventRef<'_>) -> usize {
    // A binary event may have to be stored in JSON form.
    let json_len = if event.binary.is_some() { event.json_len } else { 0 };
    EVENT_OVERHEAD_MAX + topic_len + event.shared.bytes() + event.own.bytes() + json_len
}

/// What an event takes in the log at most, beside its topic, its text and its table of attributes.
pub const EVENT_OVERHEAD_MAX: usize = 2 * frame::HEADER_BYTES
    + size_of::<ArchivedJsonEvent<'_>>()
    + size_of::<ArchivedDeadLetter>()
    + 3 * frame::ALIGN;

const _: () = assert!(size_of::<ArchivedShared<'_>>() <= size_of::<ArchivedDeadLetter>());

/// Calls `with` for the JSON form of an event, to which a binary one has to be converted.
pub(crate) fn with_json_form<T>(event: &Event<'_>, with: impl FnOnce(&JsonEvent<'_>) -> T) -> T {
    let converted = event.binary.map(|_| EventBuf::in_json_form(&mut Parser::default(), **event));
    let Attributes { text, table } = converted.as_ref().map_or(event.own, |it| it.view().own);
    with(&JsonEvent {
        offset: event.offset.0,
        time_ms: event.time_ms,
        bytes_before: event.bytes_before,
        topic: event.topic,
        text,
        table,
        json_len: event.json_len as u32,
        dead_letter: event.dead_letter.map(Box::new),
    })
}

impl ArchivedJsonEvent<'_> {
    #[inline]
    pub(crate) fn offset_and_json_len(&self) -> (Offset, usize) {
        (Offset(self.offset.into()), self.json_len.to_native() as usize)
    }

    #[inline]
    pub(crate) fn view(&self, flags: EventFlags) -> Event<'_> {
        let dead_letter = self.dead_letter.as_ref().map(|stored| DeadLetter {
            group: stored.group.into(),
            offset: stored.offset.into(),
            original_len: stored.original_len.into(),
        });
        Event {
            offset: Offset(self.offset.into()),
            time_ms: self.time_ms.into(),
            bytes_before: self.bytes_before.into(),
            topic: &self.topic,
            content: EventRef {
                shared: Attributes::default(),
                own: Attributes { text: &self.text, table: &self.table },
                binary: None,
                json_len: self.json_len.to_native() as usize,
            },
            dead_letter,
            flags,
        }
    }
}

impl<'a> Shared<'a> {
    pub(crate) fn of(event: &Event<'a>) -> Self {
        Self { topic: event.topic, text: event.shared.text, table: event.shared.table }
    }
}

impl ArchivedShared<'_> {
    #[inline]
    pub(crate) fn attributes(&self) -> Attributes<'_> {
        Attributes { text: &self.text, table: &self.table }
    }
}

impl<'a> BinaryEvent<'a> {
    /// The frame of an event whose shared frame starts `distance` bytes before it.
    #[inline]
    pub(crate) fn of(event: &Event<'a>, data: Data<'a>, distance: usize) -> Self {
        Self {
            offset: event.offset.0,
            time_ms: event.time_ms,
            bytes_before: event.bytes_before,
            data: data.bytes,
            text: event.own.text,
            table: event.own.table,
            json_len: event.json_len as u32,
            shared_and_encoding: distance as u32 + data.encoding as u32,
        }
    }
}

impl ArchivedBinaryEvent<'_> {
    #[inline]
    pub(crate) fn offset_and_json_len(&self) -> (Offset, usize) {
        (Offset(self.offset.into()), self.json_len.to_native() as usize)
    }

    /// How many bytes before this frame its shared frame starts.
    #[inline]
    pub(crate) fn shared_distance(&self) -> usize {
        self.shared_and_encoding.to_native() as usize / frame::ALIGN * frame::ALIGN
    }

    #[inline]
    pub(crate) fn view<'a>(
        &'a self,
        shared: &'a ArchivedShared<'_>,
        flags: EventFlags,
    ) -> Event<'a> {
        let encoding = Encoding::from_bits(self.shared_and_encoding.to_native() as u8);
        Event {
            offset: Offset(self.offset.into()),
            time_ms: self.time_ms.into(),
            bytes_before: self.bytes_before.into(),
            topic: &shared.topic,
            content: EventRef {
                shared: shared.attributes(),
                own: Attributes { text: &self.text, table: &self.table },
                binary: Some(Data { encoding, bytes: &self.data }),
                json_len: self.json_len.to_native() as usize,
            },
            dead_letter: None,
            flags,
        }
    }
}
