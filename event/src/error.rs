//! Why an event was refused.

pub use millrace_protocol::{ApiError as EventError, ErrorCode as EventErrorCode};

pub(crate) fn invalid(message: impl Into<String>) -> EventError {
    EventError::new(EventErrorCode::InvalidEvent, message)
}
