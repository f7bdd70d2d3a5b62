//! Reports an invalid event to its publisher.

use millrace_event::{EventError, EventErrorCode};

use crate::{ApiError, ErrorCode};

impl From<EventError> for ApiError {
    fn from(error: EventError) -> Self {
        let code = match error.code {
            EventErrorCode::InvalidJson => ErrorCode::InvalidJson,
            EventErrorCode::InvalidEvent => ErrorCode::InvalidEvent,
            EventErrorCode::InvalidFrame => ErrorCode::InvalidFrame,
            EventErrorCode::TooLarge => ErrorCode::TooLarge,
        };
        Self::new(code, error.message)
    }
}
