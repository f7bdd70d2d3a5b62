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
