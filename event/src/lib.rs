//! CloudEvents: how they are parsed, validated, repaired and converted.
//!
//! An event is kept in the form in which it was published. In *JSON form* it stays text from the
//! socket to the log and out again, and every number keeps its digits. A *binary* event has its data
//! as plain bytes, and is converted for the readers that want JSON. Either has a table of
//! [`Attribute`]s, so that nothing has to parse it to route or filter it.
//!
//! [`EventRef`] borrows an event of either form, [`EventBuf`] owns one, and [`Events`] holds those of
//! one publish.
//!
//! | Source | Constructor |
//! |---|---|
//! | the JSON format | [`EventBuf::new`], [`Events::of_array`], [`BatchReader`] |
//! | the native protocol | [`Events::push_binary`] |
//! | HTTP's binary mode | [`EventBuf::from_binary`] |
//! | attributes and bytes, as in gRPC, Kafka or a [`Frame`] | [`EventBuf::from_parts`] |
//!
//! [`Parts::of`] converts the other way.

#![forbid(unsafe_code)]

mod attribute;
mod batch;
mod binary;
mod buf;
mod buffers;
mod builder;
mod events;
mod frame;
mod json;
mod login;
mod member;
mod parts;
mod render;
mod repair;
mod set;
#[cfg(test)]
mod tests;
mod timestamp;
mod validate;
mod view;

pub use attribute::{Attribute, Attributes};
pub use batch::{BATCH_EVENTS_MAX, BatchReader};
pub use buf::EventBuf;
pub use events::{EventRefs, Events, Numbering};
pub use frame::{Frame, FrameKind};
pub use json::{Json, Parser};
pub use login::is_login;
use millrace_protocol::{ApiError, ErrorCode};
pub use millrace_protocol::{Data, Encoding, Value};
pub use parts::{Parts, into_bytes};
pub use set::AttributeSet;
pub use timestamp::parse_time;
pub use validate::{has_control, is_json};
pub use view::EventRef;

fn invalid(message: impl Into<String>) -> ApiError {
    ApiError::new(ErrorCode::InvalidEvent, message)
}
