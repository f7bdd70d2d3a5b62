//! The native protocol's frames, and the compact form of the events in them. `docs/protocol.md` has
//! the byte layouts and the rules.
//!
//! Both ends use this one codec, which has no I/O and, once warmed up, allocates nothing.
//!
//! | Step | Sending | Receiving |
//! |---|---|---|
//! | frames | [`Frame::write`] | [`Frame::read`] |
//! | the events in a frame | [`Encoder`], into a [`Block`] | [`Decoder`] |
//! | an event by itself | [`WholeEvent::write`] | [`WholeEvent::read`] |

mod attributes;
mod decoder;
mod encoder;
mod frame;
mod head;
mod names;
#[cfg(test)]
mod tests;
mod time;
mod wire;

pub use self::attributes::{AttributeList, AttributeListBuf, WholeEvent};
pub use self::decoder::{Decoded, Decoder};
pub use self::encoder::{Block, Encoder, EventFields, Id, Place};
pub use self::frame::{EventKind, Failure, Frame, Ranges, Welcome};
pub use self::head::{Cursor, Head};
pub use self::names::Slot;
pub use self::time::Time;
pub use self::wire::Malformed;

/// The newest version of the protocol that this build speaks.
pub const VERSION: u32 = 1;

/// The value of the `Upgrade` header on `GET /native`.
pub const UPGRADE: &str = "millrace";
/// The subprotocol under which `/ws` carries the same frames.
pub const WEBSOCKET_SUBPROTOCOL: &str = "millrace.v1";

/// The most events in one `PUBLISH` frame.
pub const BATCH_EVENTS_MAX: usize = 512;

/// The longest text or list of attributes that can be given a slot.
pub const NAME_BYTES_MAX: usize = u16::MAX as usize;
/// The most that one side may define before it sends `FORGET`.
pub const NAMES_BYTES_MAX: usize = 2 << 20;

/// How long a broker remembers the numbers of a publisher from which it has not heard.
pub const PUBLISHER_IDLE_MS: u64 = 15 * 60 * 1000;
