//! What Millrace and its clients agree on, whatever the transport.

#![forbid(unsafe_code)]

mod error;

pub use error::{ApiError, ErrorCode};
