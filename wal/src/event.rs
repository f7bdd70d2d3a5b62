//! An event as the log takes it in and gives it out, whichever frames hold it.

use std::ops::Deref;

use millrace_event::EventRef;

use crate::Offset;

/// A CloudEvent, with its place in a topic.
#[derive(Clone, Copy, Debug)]
pub struct Event<'a> {
    /// The event's offset in its topic.
    pub offset: Offset,
    /// What the clock said when it arrived, in Unix milliseconds. When it is appended, this must not
    /// be less than [`Log::time_ms`](crate::Log::time_ms). Count its age from
    /// [`StoredEvent::arrival_ms`](crate::StoredEvent::arrival_ms).
    pub time_ms: u64,
    /// The JSON bytes of all earlier events of the topic, so that a backlog is one subtraction.
    pub bytes_before: u64,
    /// The topic's key.
    pub topic: &'a str,
    /// The CloudEvent.
    pub content: EventRef<'a>,
    /// Set if the event is a dead letter, which is always in JSON form.
    pub dead_letter: Option<DeadLetter>,
    /// How it relates to the events around it.
    pub flags: EventFlags,
}

/// What the header of an event's frame says about the event.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct EventFlags {
    /// The topic's next event was published in the same batch.
    pub has_more: bool,
    /// Whether its data is a patch.
    pub merge: Merge,
}

/// What an event's data is to the merged state of its subject. The numbers are stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Merge {
    /// It is no patch.
    #[default]
    None = 0,
    /// It is a patch on the empty object.
    Start = 1,
    /// It is a patch on the state.
    Patch = 2,
    /// It is a backend's patch that could not be applied, so the state is not known any more.
    Lost = 3,
}

impl EventFlags {
    #[inline]
    pub(crate) fn to_bits(self) -> u8 {
        u8::from(self.has_more) | (self.merge as u8) << 1
    }

    #[inline]
    pub(crate) fn from_bits(bits: u8) -> Self {
        let merge =
            [Merge::None, Merge::Start, Merge::Patch, Merge::Lost][usize::from(bits >> 1 & 3)];
        Self { has_more: bits & 1 != 0, merge }
    }
}

impl Event<'_> {
    /// The JSON bytes of its topic up to and including this event.
    #[inline]
    pub fn bytes_through(&self) -> u64 {
        self.bytes_before.saturating_add(self.json_len as u64)
    }
}

impl<'a> Deref for Event<'a> {
    type Target = EventRef<'a>;

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.content
    }
}

/// Where a dead letter came from.
#[derive(rkyv::Archive, rkyv::Serialize, Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeadLetter {
    /// The group that failed to process it.
    pub group: u64,
    /// The original event's offset in its topic.
    pub offset: u64,
    /// The original event is this much of the dead letter's JSON, plus a closing brace.
    pub original_len: u32,
}
