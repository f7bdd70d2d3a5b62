//! Why an event was refused.

use std::fmt;

/// The kind of an [`EventError`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventErrorCode {
    /// The input is not JSON.
    InvalidJson,
    /// The input is not a CloudEvent, and cannot be repaired to one.
    InvalidEvent,
    /// The input is not one of EventMesh's binary frames.
    InvalidFrame,
    /// An event, a batch or a frame is over its limit.
    TooLarge,
}

/// Why an input is not a valid event.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EventError {
    /// The kind of error, for programs.
    pub code: EventErrorCode,
    /// A sentence for the publisher, which names the member or the limit.
    pub message: String,
}

impl EventError {
    pub(crate) fn new(code: EventErrorCode, message: impl Into<String>) -> Self {
        Self { code, message: message.into() }
    }
}

impl fmt::Display for EventError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for EventError {}

pub(crate) fn invalid(message: impl Into<String>) -> EventError {
    EventError::new(EventErrorCode::InvalidEvent, message)
}
