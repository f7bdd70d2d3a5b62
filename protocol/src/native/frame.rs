//! The frames.
//!
//! ```text
//! | length of the rest | kind | fields |
//! ```

use std::ops::Range;

use super::attributes::{AttributeList, WholeEvent};
use super::names::Slot;
use super::wire::{CUT_SHORT, Malformed, Reader, put_bytes, put_number, put_signed, to_text};
use crate::{ApiError, ErrorCode};

mod kind {
    pub(super) const HELLO: u8 = 1;
    pub(super) const WELCOME: u8 = 2;
    pub(super) const ERROR: u8 = 3;
    pub(super) const PING: u8 = 4;
    pub(super) const PONG: u8 = 5;
    pub(super) const MESSAGE: u8 = 6;
    pub(super) const DEFINE_TEXT: u8 = 7;
    pub(super) const DEFINE_ATTRIBUTES: u8 = 8;
    pub(super) const FORGET: u8 = 9;
    pub(super) const PUBLISH: u8 = 10;
    pub(super) const PUBLISH_ATOMIC: u8 = 11;
    pub(super) const ACCEPTED: u8 = 12;
    pub(super) const REFUSED: u8 = 13;
    pub(super) const CREDIT: u8 = 14;
    pub(super) const DELIVERIES: u8 = 15;
    /// The kinds from here to `EVENTS_LAST` add an `EventKind`, and four for a feed's first frame.
    pub(super) const EVENTS: u8 = 16;
    pub(super) const EVENTS_LAST: u8 = 23;
    pub(super) const ACK: u8 = 24;
    pub(super) const NACK: u8 = 25;
    pub(super) const EXTEND: u8 = 26;
    /// A receiver skips a frame of this kind or a higher one, unless it knows it.
    pub(super) const OPTIONAL: u8 = 128;
}

/// One frame. `docs/protocol.md` says who sends each, and what its fields mean.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the fields are those of the protocol's description")]
pub enum Frame<'a> {
    /// The client's first frame.
    Hello { version: u32, publisher: [u8; 16], credit: u64 },
    /// The broker's first frame.
    Welcome(Welcome),
    /// Why the broker closes the connection.
    Error(Failure<'a>),
    /// Asks for a pong.
    Ping,
    /// Answers a ping.
    Pong,
    /// A command, an answer or a notice as on `/ws`, perhaps with an event in place of its `event`.
    Message { json: &'a str, event: Option<WholeEvent<'a>> },
    /// Puts a topic, a subject or the start of some ids into a slot.
    DefineText { slot: Slot, text: &'a str },
    /// Puts attributes into a slot.
    DefineAttributes { slot: Slot, attributes: AttributeList<'a> },
    /// Empties all slots of its direction.
    Forget,
    /// Events to store. The first has the number after the connection's last, plus `skip`. The client
    /// has had an answer for each earlier number, except perhaps for the last `unanswered`.
    Publish { is_atomic: bool, skip: u64, unanswered: u64, events: &'a [u8] },
    /// Every event below this number is stored, unless it has been refused.
    Accepted { end: u64 },
    /// Some events are not stored.
    Refused { first: u64, count: u64, failure: Failure<'a> },
    /// The client takes so many more bytes of events and deliveries.
    Credit { bytes: u64 },
    /// Deliveries, with consecutive numbers, for the `clientId` that the command `subscribe` opened.
    Deliveries { subscribe: i64, first: u64, events: &'a [u8] },
    /// Events of a feed. With `is_first`, no event comes before them.
    Events { feed: i64, kind: EventKind, is_first: bool, events: &'a [u8] },
    /// Settles the deliveries with these numbers. An `id` of zero asks for no answer.
    Ack { id: i64, ranges: Ranges<'a> },
    /// Hands a delivery back.
    Nack { id: i64, number: u64, delay_ms: u64, requeue: bool },
    /// Asks for more time. A `timeout_ms` of zero stands for the subscription's own.
    Extend { id: i64, number: u64, timeout_ms: u64 },
    /// A frame of a later version, which may be ignored.
    Optional { kind: u8 },
}

/// What the broker allows on a connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Welcome {
    /// The version that both sides speak.
    pub version: u32,
    /// Whether the broker remembers a publisher's numbers, so that resending stores nothing twice.
    pub remembers_numbers: bool,
    /// The longest frame that the client may send, also with its names written out.
    pub frame_bytes_max: u32,
    /// The client's credit: how many `PUBLISH` frames may be unanswered.
    pub credit_frames: u32,
    /// How many bytes those may have together, with their names written out.
    pub credit_bytes: u32,
    /// The broker sends some frame at least this often.
    pub keepalive_ms: u32,
}

/// An error, as the HTTP API would report it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Failure<'a> {
    /// The HTTP status.
    pub status: u16,
    /// The name that programs go by, such as `rate_limited`.
    pub code: &'a str,
    /// The explanation for people.
    pub message: &'a str,
}

impl<'a> From<&'a ApiError> for Failure<'a> {
    fn from(error: &'a ApiError) -> Self {
        Self { status: error.code.status(), code: error.code.name(), message: &error.message }
    }
}

impl<'a> Failure<'a> {
    fn read(rest: &mut Reader<'a>) -> Result<Self, Malformed> {
        Ok(Self { status: rest.number()?, code: rest.text()?, message: rest.text()? })
    }

    fn write(&self, out: &mut Vec<u8>) {
        put_number(out, self.status);
        [self.code, self.message].iter().for_each(|text| put_bytes(out, text.as_bytes()));
    }
}

/// Why a feed is sent an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventKind {
    /// It has just been published.
    Live = 0,
    /// It is the state of its subject.
    Snapshot = 1,
    /// It is one of the last few that the feed asked for.
    History = 2,
    /// It came after the cursor from which the feed resumed.
    Recovered = 3,
}

/// Ranges of numbers, as they are on the wire. The bytes are known to be well formed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ranges<'a>(&'a [u8]);

impl<'a> Ranges<'a> {
    /// Encodes ranges in `buffer`.
    pub fn new(ranges: impl Iterator<Item = Range<u64>>, buffer: &'a mut Vec<u8>) -> Self {
        buffer.clear();
        ranges.flat_map(|it| [it.start, it.end - it.start]).for_each(|it| put_number(buffer, it));
        Self(buffer)
    }

    fn read(bytes: &'a [u8]) -> Result<Self, Malformed> {
        let mut rest = Reader(bytes);
        while !rest.0.is_empty() {
            Self::read_range(&mut rest)?;
        }
        Ok(Self(bytes))
    }

    fn read_range(rest: &mut Reader<'_>) -> Result<Range<u64>, Malformed> {
        let (first, count): (u64, _) = (rest.number()?, rest.number()?);
        Ok(first..first.saturating_add(count))
    }

    /// The ranges.
    pub fn iter(self) -> impl Iterator<Item = Range<u64>> + use<'a> {
        let mut rest = Reader(self.0);
        std::iter::from_fn(move || Self::read_range(&mut rest).ok())
    }
}

impl<'a> Frame<'a> {
    /// Takes the first frame off `input`. Returns `None`, and takes nothing, until that is complete.
    #[inline]
    pub fn read(input: &mut &'a [u8], bytes_max: usize) -> Result<Option<Self>, ApiError> {
        let mut rest = Reader(input);
        let len: usize = match rest.number() {
            Err(CUT_SHORT) => return Ok(None),
            len => len?,
        };
        if len > bytes_max {
            return Err(ApiError::new(
                ErrorCode::TooLarge,
                format!("a frame may have {bytes_max} bytes"),
            ));
        }
        let Some((frame, rest)) = rest.0.split_at_checked(len) else { return Ok(None) };
        *input = rest;
        Ok(Some(Self::parse(frame)?))
    }

    #[inline]
    fn parse(frame: &'a [u8]) -> Result<Self, Malformed> {
        let it = &mut Reader(frame);
        // What follows the known fields of a frame is left for later versions.
        Ok(match it.byte()? {
            kind::HELLO => {
                Self::Hello { version: it.number()?, publisher: it.array()?, credit: it.number()? }
            }
            kind::WELCOME => Self::Welcome(Welcome {
                version: it.number()?,
                remembers_numbers: it.byte()? & 1 != 0,
                frame_bytes_max: it.number()?,
                credit_frames: it.number()?,
                credit_bytes: it.number()?,
                keepalive_ms: it.number()?,
            }),
            kind::ERROR => Self::Error(Failure::read(it)?),
            kind::PING => Self::Ping,
            kind::PONG => Self::Pong,
            kind::MESSAGE => {
                let (json, event) = (it.text()?, it.rest());
                Self::Message {
                    json,
                    event: (!event.is_empty()).then(|| WholeEvent::read(event)).transpose()?,
                }
            }
            kind::DEFINE_TEXT => Self::DefineText { slot: it.number()?, text: to_text(it.rest())? },
            kind::DEFINE_ATTRIBUTES => Self::DefineAttributes {
                slot: it.number()?,
                attributes: AttributeList::read(it.rest())?,
            },
            kind::FORGET => Self::Forget,
            kind @ (kind::PUBLISH | kind::PUBLISH_ATOMIC) => Self::Publish {
                is_atomic: kind == kind::PUBLISH_ATOMIC,
                skip: it.number()?,
                unanswered: it.number()?,
                events: it.rest(),
            },
            kind::ACCEPTED => Self::Accepted { end: it.number()? },
            kind::REFUSED => Self::Refused {
                first: it.number()?,
                count: it.number()?,
                failure: Failure::read(it)?,
            },
            kind::CREDIT => Self::Credit { bytes: it.number()? },
            kind::DELIVERIES => {
                Self::Deliveries { subscribe: it.signed()?, first: it.number()?, events: it.rest() }
            }
            kind @ kind::EVENTS..=kind::EVENTS_LAST => {
                use EventKind::{History, Live, Recovered, Snapshot};
                let (kind, is_first) =
                    ([Live, Snapshot, History, Recovered][usize::from(kind & 3)], kind & 4 != 0);
                Self::Events { feed: it.signed()?, kind, is_first, events: it.rest() }
            }
            kind::ACK => Self::Ack { id: it.signed()?, ranges: Ranges::read(it.rest())? },
            kind::NACK => Self::Nack {
                id: it.signed()?,
                number: it.number()?,
                delay_ms: it.number()?,
                requeue: it.byte()? & 1 != 0,
            },
            kind::EXTEND => {
                Self::Extend { id: it.signed()?, number: it.number()?, timeout_ms: it.number()? }
            }
            kind @ kind::OPTIONAL.. => Self::Optional { kind },
            _ => return Err(Malformed("a frame is of no known kind")),
        })
    }

    /// Appends the frame.
    pub fn write(&self, out: &mut Vec<u8>) {
        self.write_with(out, 0, |_| {});
    }

    /// Appends the frame and what `more` adds to it. Its length also counts `later_bytes` after that.
    #[inline]
    pub(super) fn write_with(
        &self,
        out: &mut Vec<u8>,
        later_bytes: usize,
        more: impl FnOnce(&mut Vec<u8>),
    ) {
        let start = out.len();
        self.write_fields(out);
        more(out);
        let end = out.len();
        put_number(out, (end - start + later_bytes) as u64);
        let length_bytes = out.len() - end;
        out[start..].rotate_right(length_bytes);
    }

    #[inline]
    fn write_fields(&self, out: &mut Vec<u8>) {
        let mut start = |kind, signed: Option<i64>, numbers: &[u64]| {
            out.push(kind);
            signed.into_iter().for_each(|number| put_signed(out, number));
            numbers.iter().for_each(|number| put_number(out, *number));
        };
        match *self {
            Self::Hello { version, publisher, credit } => {
                start(kind::HELLO, None, &[version.into()]);
                out.extend_from_slice(&publisher);
                put_number(out, credit);
            }
            Self::Welcome(it) => {
                let fields = [
                    it.version,
                    it.remembers_numbers.into(),
                    it.frame_bytes_max,
                    it.credit_frames,
                    it.credit_bytes,
                    it.keepalive_ms,
                ];
                start(kind::WELCOME, None, &fields.map(u64::from));
            }
            Self::Error(failure) => {
                start(kind::ERROR, None, &[]);
                failure.write(out);
            }
            Self::Ping => start(kind::PING, None, &[]),
            Self::Pong => start(kind::PONG, None, &[]),
            Self::Message { json, event } => {
                start(kind::MESSAGE, None, &[]);
                put_bytes(out, json.as_bytes());
                event.iter().for_each(|event| event.write(out));
            }
            Self::DefineText { slot, text } => {
                start(kind::DEFINE_TEXT, None, &[slot.into()]);
                out.extend_from_slice(text.as_bytes());
            }
            Self::DefineAttributes { slot, attributes } => {
                start(kind::DEFINE_ATTRIBUTES, None, &[slot.into()]);
                out.extend_from_slice(attributes.0);
            }
            Self::Forget => start(kind::FORGET, None, &[]),
            Self::Publish { is_atomic, skip, unanswered, events } => {
                start(kind::PUBLISH + u8::from(is_atomic), None, &[skip, unanswered]);
                out.extend_from_slice(events);
            }
            Self::Accepted { end } => start(kind::ACCEPTED, None, &[end]),
            Self::Refused { first, count, failure } => {
                start(kind::REFUSED, None, &[first, count]);
                failure.write(out);
            }
            Self::Credit { bytes } => start(kind::CREDIT, None, &[bytes]),
            Self::Deliveries { subscribe, first, events } => {
                start(kind::DELIVERIES, Some(subscribe), &[first]);
                out.extend_from_slice(events);
            }
            Self::Events { feed, kind, is_first, events } => {
                start(kind::EVENTS + kind as u8 + 4 * u8::from(is_first), Some(feed), &[]);
                out.extend_from_slice(events);
            }
            Self::Ack { id, ranges } => {
                start(kind::ACK, Some(id), &[]);
                out.extend_from_slice(ranges.0);
            }
            Self::Nack { id, number, delay_ms, requeue } => {
                start(kind::NACK, Some(id), &[number, delay_ms, requeue.into()])
            }
            Self::Extend { id, number, timeout_ms } => {
                start(kind::EXTEND, Some(id), &[number, timeout_ms])
            }
            Self::Optional { kind } => start(kind, None, &[]),
        }
    }
}
