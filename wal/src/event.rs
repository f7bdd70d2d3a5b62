//! The record of one event. It holds the JSON ready to send and a table of the attributes, so that
//! routing, filtering and delivery neither parse nor serialise.

use std::borrow::Cow;
use std::ops::Range;

use rkyv::with::{InlineAsBox, Niche};
use rkyv::{Archive, Serialize};

use crate::{Offset, frame};

/// An event on its way into the log.
#[derive(Archive, Serialize, Debug)]
#[rkyv(attr(doc = "An event as it lies in the log."), attr(allow(missing_docs)))]
pub struct Event<'a> {
    /// Its number in its topic.
    pub offset: u64,
    /// When it arrived, in Unix milliseconds. Never less than [`Log::time_ms`](crate::Log::time_ms).
    pub time_ms: u64,
    /// The JSON bytes of all earlier events of the topic, so that a backlog is one subtraction.
    pub bytes_before: u64,
    /// The topic's key.
    #[rkyv(with = InlineAsBox)]
    pub topic: &'a str,
    /// The JSON on one line, followed by those attribute names and values that it holds only escaped.
    #[rkyv(with = InlineAsBox)]
    pub text: &'a str,
    /// Every attribute; `data` is none.
    #[rkyv(with = InlineAsBox)]
    pub attributes: &'a [Attribute],
    /// How much of `text` is the JSON.
    pub json_len: u32,
    /// Present on a dead letter.
    #[rkyv(with = Niche)]
    pub letter: Option<Box<DeadLetter>>,
}

impl Event<'_> {
    /// An upper bound on what an event of these sizes takes in the log.
    pub const fn stored_bytes_max(topic: usize, text: usize, attributes: usize) -> usize {
        const PADDING_MAX: usize = 4 * frame::ALIGN;
        frame::HEADER_BYTES
            + size_of::<ArchivedEvent<'_>>()
            + size_of::<ArchivedDeadLetter>()
            + PADDING_MAX
            + topic
            + text
            + attributes * size_of::<ArchivedAttribute>()
    }
}

/// Where a dead letter came from.
#[derive(Archive, Serialize, Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeadLetter {
    /// The group that failed to process it.
    pub group: u64,
    /// Its offset in the topic that it came from.
    pub offset: u64,
    /// The original event is this much of the letter's JSON, and a closing brace.
    pub original_len: u32,
}

/// The value of an attribute.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Value<'a> {
    /// A string, without JSON's escapes.
    Text(&'a str),
    /// CloudEvents integers have 32 bits.
    Integer(i32),
    /// `true` or `false`.
    Boolean(bool),
}

impl<'a> Value<'a> {
    /// Its canonical string, as CloudEvents defines that.
    pub fn to_text(self) -> Cow<'a, str> {
        match self {
            Self::Text(text) => text.into(),
            Self::Integer(integer) => integer.to_string().into(),
            Self::Boolean(boolean) => boolean.to_string().into(),
        }
    }
}

/// Points to an attribute's name and value in an event's text.
#[derive(Archive, Serialize, Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attribute {
    name_at: u32,
    /// Where a text starts, or else the value itself.
    value: u32,
    value_len: u16,
    name_len: u8,
    kind: u8,
}

const _: () = assert!(size_of::<ArchivedAttribute>() == 12);
const _: () = assert!(size_of::<ArchivedEvent<'_>>() == 56);

impl Attribute {
    /// The longest name that the table can hold.
    pub const NAME_BYTES_MAX: usize = u8::MAX as usize;
    /// The longest value that the table can hold.
    pub const VALUE_BYTES_MAX: usize = u16::MAX as usize;

    const TEXT: u8 = 0;
    const INTEGER: u8 = 1;
    const BOOLEAN: u8 = 2;

    /// An attribute whose value is the given part of the text.
    pub fn text(name: Range<usize>, value: Range<usize>) -> Self {
        let value_len = value.len().try_into().expect("the caller checked VALUE_BYTES_MAX");
        Self { value_len, ..Self::new(name, Self::TEXT, value.start as u32) }
    }

    /// An attribute whose value is an integer.
    pub fn integer(name: Range<usize>, value: i32) -> Self {
        Self::new(name, Self::INTEGER, value.cast_unsigned())
    }

    /// An attribute whose value is a boolean.
    pub fn boolean(name: Range<usize>, value: bool) -> Self {
        Self::new(name, Self::BOOLEAN, value.into())
    }

    fn new(name: Range<usize>, kind: u8, value: u32) -> Self {
        let name_len = name.len().try_into().expect("the caller checked NAME_BYTES_MAX");
        Self { name_at: name.start as u32, value, value_len: 0, name_len, kind }
    }

    /// The name, out of the text that the attribute was made for.
    pub fn name(self, text: &str) -> &str {
        part(text, self.name_at, self.name_len.into())
    }

    /// Whether that is `name`. Most are told apart by their length alone.
    #[inline]
    pub fn is_named(self, text: &str, name: &str) -> bool {
        usize::from(self.name_len) == name.len() && self.name(text) == name
    }

    /// The value, out of the text that the attribute was made for.
    pub fn value(self, text: &str) -> Value<'_> {
        match self.kind {
            Self::INTEGER => Value::Integer(self.value.cast_signed()),
            Self::BOOLEAN => Value::Boolean(self.value != 0),
            _ => Value::Text(part(text, self.value, self.value_len.into())),
        }
    }
}

fn part(text: &str, at: u32, len: usize) -> &str {
    text.get(at as usize..at as usize + len).unwrap_or_default()
}

impl ArchivedEvent<'_> {
    /// Its number in its topic.
    pub fn offset(&self) -> Offset {
        Offset(self.offset.to_native())
    }

    /// What the clock said when it arrived, in Unix milliseconds. Count its age from
    /// [`StoredEvent::arrival_ms`](crate::StoredEvent::arrival_ms).
    pub fn time_ms(&self) -> u64 {
        self.time_ms.to_native()
    }

    /// The JSON bytes of its topic up to and including this event.
    pub fn bytes_through(&self) -> u64 {
        self.bytes_before.to_native().saturating_add(self.json_len.to_native().into())
    }

    /// The topic's key.
    pub fn topic(&self) -> &str {
        &self.topic
    }

    /// The CloudEvent, on one line.
    pub fn json(&self) -> &str {
        part(&self.text, 0, self.json_len.to_native() as usize)
    }

    /// The attribute of this name.
    pub fn attribute(&self, name: &str) -> Option<Value<'_>> {
        let found = self.table().find(|attribute| attribute.is_named(&self.text, name))?;
        Some(found.value(&self.text))
    }

    /// Every attribute, by name.
    pub fn attributes(&self) -> impl Iterator<Item = (&str, Value<'_>)> {
        self.table().map(|attribute| (attribute.name(&self.text), attribute.value(&self.text)))
    }

    /// Where it came from, if it is a dead letter.
    pub fn letter(&self) -> Option<DeadLetter> {
        self.letter.as_ref().map(|letter| DeadLetter {
            group: letter.group.into(),
            offset: letter.offset.into(),
            original_len: letter.original_len.into(),
        })
    }

    pub(crate) fn table(&self) -> impl Iterator<Item = Attribute> {
        self.attributes.iter().map(|stored| Attribute {
            name_at: stored.name_at.into(),
            value: stored.value.into(),
            value_len: stored.value_len.into(),
            name_len: stored.name_len,
            kind: stored.kind,
        })
    }
}
