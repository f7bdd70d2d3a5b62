//! RocketMQ's remoting protocol: bytes in, bytes out. All integers are big-endian.

mod frame;
mod message;
mod receipt;
mod route;
#[cfg(test)]
mod tests;

use bytes::{Buf, Bytes, TryGetError};

pub use frame::{Keys, REQUEST_BYTES_MAX, Request, Response};
pub use message::{Message, OutboundMessage};
pub use receipt::ReceiptHandle;
pub use route::{BrokerQueues, Cluster, topic_list};

/// The request codes.
#[expect(missing_docs, reason = "each name says what the code means")]
pub mod request_code {
    pub const PULL: i32 = 11;
    pub const GROUP_OFFSET: i32 = 14;
    pub const SET_GROUP_OFFSET: i32 = 15;
    pub const CREATE_TOPIC: i32 = 17;
    pub const OFFSET_AT_TIME: i32 = 29;
    pub const END_OFFSET: i32 = 30;
    pub const HEARTBEAT: i32 = 34;
    pub const ROUTE: i32 = 105;
    pub const CLUSTERS: i32 = 106;
    pub const CREATE_GROUP: i32 = 200;
    pub const TOPICS: i32 = 206;
    pub const SEND: i32 = 310;
    pub const SEND_BATCH: i32 = 320;
    pub const POP: i32 = 200_050;
    pub const ACK: i32 = 200_051;
    pub const SET_INVISIBLE_TIME: i32 = 200_053;
}

/// The response codes.
#[expect(missing_docs, reason = "each name says what the code means")]
pub mod response_code {
    pub const OK: i32 = 0;
    pub const ERROR: i32 = 1;
    pub const BUSY: i32 = 2;
    pub const UNKNOWN_REQUEST: i32 = 3;
    pub const MESSAGE_REFUSED: i32 = 13;
    pub const STORE_UNAVAILABLE: i32 = 14;
    pub const NO_PERMISSION: i32 = 16;
    pub const NO_TOPIC: i32 = 17;
    pub const NOTHING_NEW: i32 = 19;
    pub const PULL_AGAIN: i32 = 20;
    pub const OFFSET_MOVED: i32 = 21;
    pub const NOT_FOUND: i32 = 22;
    pub const NO_GROUP: i32 = 26;
    pub const POLL_EXPIRED: i32 = 210;
    pub const GOING_AWAY: i32 = 1500;
}

/// Why bytes from a server cannot be decoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct DecodeError(&'static str);

impl DecodeError {
    /// A message's body is longer than the reader allows.
    pub const TOO_LONG: Self = Self("a body is too long");
}

const TRUNCATED: DecodeError = DecodeError("a field is cut short");

impl From<TryGetError> for DecodeError {
    fn from(_: TryGetError) -> Self {
        TRUNCATED
    }
}

fn take(bytes: &mut Bytes, len: usize) -> Result<Bytes, DecodeError> {
    if len <= bytes.len() { Ok(bytes.split_to(len)) } else { Err(TRUNCATED) }
}

/// Takes a field that follows its length, which has `width` bytes.
fn take_counted(bytes: &mut Bytes, width: usize) -> Result<Bytes, DecodeError> {
    let len = bytes.try_get_uint(width)?;
    take(bytes, len as usize)
}
