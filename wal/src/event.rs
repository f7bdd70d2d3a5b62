//! The record of one event. It holds the JSON ready to send and a table of the attributes, so that
//! routing, filtering and delivery neither parse nor serialise.

use millrace_event::{ArchivedAttribute, Attribute, Value};
use rkyv::with::{InlineAsBox, Niche};
use rkyv::{Archive, Serialize};

use crate::{Offset, frame};

/// An event on its way into the log.
#[derive(Archive, Serialize, Debug)]
#[rkyv(attr(doc = "An event as it is stored in the log."), attr(allow(missing_docs)))]
pub struct Event<'a> {
    /// The event's offset in its topic.
    pub offset: u64,
    /// When the event arrived, in Unix milliseconds. Never less than [`Log::time_ms`](crate::Log::time_ms).
    pub time_ms: u64,
    /// The JSON bytes of all earlier events of the topic, so that a backlog is one subtraction.
    pub bytes_before: u64,
    /// The topic's key.
    #[rkyv(with = InlineAsBox)]
    pub topic: &'a str,
    /// The JSON on one line, followed by the unescaped form of any attribute that has escapes.
    #[rkyv(with = InlineAsBox)]
    pub text: &'a str,
    /// Every attribute. `data` is not an attribute.
    #[rkyv(with = InlineAsBox)]
    pub attributes: &'a [Attribute],
    /// How much of `text` is the JSON.
    pub json_len: u32,
    /// Set if the event is a dead letter.
    #[rkyv(with = Niche)]
    pub dead_letter: Option<Box<DeadLetter>>,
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
    /// The original event's offset in its topic.
    pub offset: u64,
    /// The original event is this much of the dead letter's JSON, plus a closing brace.
    pub original_len: u32,
}

const _: () = assert!(size_of::<ArchivedEvent<'_>>() == 56);

impl ArchivedEvent<'_> {
    /// The event's offset in its topic.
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
        str::get(&self.text, ..self.json_len.to_native() as usize).unwrap_or_default()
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

    /// Where the event came from, if it is a dead letter.
    pub fn dead_letter(&self) -> Option<DeadLetter> {
        let stored = self.dead_letter.as_ref()?;
        let (group, offset) = (stored.group.into(), stored.offset.into());
        Some(DeadLetter { group, offset, original_len: stored.original_len.into() })
    }

    pub(crate) fn table(&self) -> impl Iterator<Item = Attribute> {
        self.attributes.iter().map(Attribute::from)
    }
}
