//! RocketMQ 5's Lite Topics. A carrier topic maps to a parent topic. An entry maps to a message to
//! that parent, which names its lite topic in a property and has the bare event or frame as its
//! body. The attributes that Millrace adds to the entry's envelope travel in further properties.

use millrace_core::lite::{Content, ENVELOPE_ATTRIBUTES, Entry};
use millrace_core::{ApiError, EventBuf, Parser};

use super::error::Result;
use super::wire::{Message, OutboundMessage};
use crate::{BackendError, ErrorKind, OutgoingEvent};

/// The message property that names the lite topic.
pub(super) const PROPERTY: &str = "__LITE_TOPIC";
/// The room that a file name of 255 bytes has beside `%LMQ%`, two separators and the longest
/// parent.
const NAME_BYTES_MAX: usize = 255 - 7 - 127;
/// The topic attributes with which a parent is created.
pub(super) const ATTRIBUTES: &str = "+message.type=LITE";

/// Returns the index of a lite topic's queue among its parent's. RocketMQ's own consumers look for
/// it only on that queue's broker, so this must match their choice: Guava's consistent hash of
/// Java's hash code.
pub(super) fn queue_of(lite: &str, queues: usize) -> usize {
    let code =
        (lite.encode_utf16()).fold(0_i32, |sum, it| sum.wrapping_mul(31).wrapping_add(it.into()));
    let (mut state, mut index) = (i64::from(code) as u64, 0);
    loop {
        state = state.wrapping_mul(2_862_933_555_777_941_757).wrapping_add(1);
        let fraction = f64::from(((state >> 33) as i32).wrapping_add(1)) / f64::from(1_u32 << 31);
        let next = (index + 1) as f64 / fraction;
        if !(0.0..queues as f64).contains(&next) {
            return index;
        }
        index = next as usize;
    }
}

/// Returns the properties and the body of an entry's message.
pub(super) fn write(envelope: &OutgoingEvent) -> Result<(String, Vec<u8>)> {
    let (lite, mut message) = (
        envelope.key().unwrap_or_default(),
        OutboundMessage { body: Default::default(), properties: String::new() },
    );
    // The broker joins parent and name with `$`, keeps lists with commas, and names a directory after it.
    if lite.len() > NAME_BYTES_MAX || lite.contains(['$', ',', '/']) {
        let message =
            format!("on RocketMQ 5, lite may have {NAME_BYTES_MAX} bytes, and no $, / or comma");
        return Err(BackendError { kind: ErrorKind::Invalid, message });
    }
    message.push_property(PROPERTY, &lite);
    for name in ENVELOPE_ATTRIBUTES {
        if let Some(value) = envelope.attribute(name) {
            message.push_property(name, &value.to_text());
        }
    }
    let (Content::Event(body) | Content::Frame(body)) =
        Entry::unwrap(&mut Parser::default(), envelope.view())?;
    Ok((message.properties, body))
}

/// Returns the envelope of the entry in a message. `as_event` reads a body that is not a frame.
pub(super) fn read(
    lite: &str,
    message: &Message,
    body: &[u8],
    as_event: impl FnOnce() -> Result<EventBuf, ApiError>,
) -> Result<EventBuf, ApiError> {
    let parser = &mut Parser::default();
    let entry = Entry::of_frame(parser, lite, body, usize::MAX)
        .or_else(|_| Entry::of_event(parser, lite, as_event()?, usize::MAX));
    let mut envelope = entry?.into_envelope();
    let notes = Vec::from_iter(
        ENVELOPE_ATTRIBUTES.iter().filter_map(|it| Some((*it, message.property(it)?))),
    );
    if !notes.is_empty() {
        envelope.extend(parser, &notes);
    }
    Ok(envelope)
}
