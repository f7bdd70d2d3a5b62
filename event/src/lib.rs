//! CloudEvents: how they are parsed, validated, repaired and converted.
//!
//! An event stays JSON text from the socket to the log and out again. A [`Parser`] validates that
//! text, and [`EventBuf`] puts it on one line with a table of [`Attribute`]s, so that nothing later
//! has to parse it to route or filter it. Every number keeps its digits.
//!
//! | Source | Constructor |
//! |---|---|
//! | the JSON format | [`EventBuf::new`], [`EventBuf::batch`], [`BatchReader`] |
//! | HTTP's binary mode | [`EventBuf::from_binary`] |
//! | attributes and bytes, as in gRPC, Kafka or a [`Frame`] | [`EventBuf::from_parts`] |
//!
//! [`Parts::of`] converts the other way.

#![forbid(unsafe_code)]

mod attribute;
mod batch;
mod binary;
mod buf;
mod builder;
mod frame;
mod json;
mod login;
mod member;
mod parts;
mod repair;
#[cfg(test)]
mod tests;
mod timestamp;
mod validate;

pub use attribute::{ArchivedAttribute, Attribute, Value};
pub use batch::{BATCH_EVENTS_MAX, BatchReader};
pub use buf::EventBuf;
pub use frame::{Frame, FrameKind};
pub use json::{Json, Parser};
pub use login::is_login;
use millrace_protocol::{ApiError, ErrorCode};
pub use parts::{Parts, into_bytes};
pub use timestamp::parse_time;
pub use validate::{has_control, is_json};

fn invalid(message: impl Into<String>) -> ApiError {
    ApiError::new(ErrorCode::InvalidEvent, message)
}
