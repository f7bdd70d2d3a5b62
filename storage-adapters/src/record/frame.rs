//! EventMesh's binary frame of an event. Numbers are big-endian.
//!
//! ```text
//! | 0xEF | version 1 | kind 3 | flags u8 | sequence u32 | attributes u16 | payload length u32 |
//! | name length u16 | name | value length u32 | value |   once for each attribute
//! | payload |
//! ```

use super::Header;
use crate::{Fault, FaultKind};

const EVENT: [u8; 3] = [0xEF, 1, 3];
/// The flags and the sequence number, which only frames of streams use.
const UNUSED: [u8; 5] = [0; 5];

// EventMesh reads no frame beyond these.
const ATTRIBUTES_MAX: usize = 64;
const VALUE_BYTES_MAX: usize = 4096;
const PAYLOAD_BYTES_MAX: usize = 8 << 20;

pub(super) fn encode(attributes: &[Header<'_>], payload: &[u8]) -> Result<Vec<u8>, Fault> {
    if attributes.len() > ATTRIBUTES_MAX
        || attributes.iter().any(|(_, value)| value.len() > VALUE_BYTES_MAX)
        || payload.len() > PAYLOAD_BYTES_MAX
    {
        let message = format!(
            "an EventMesh frame holds {ATTRIBUTES_MAX} attributes of {VALUE_BYTES_MAX} bytes, \
             and {PAYLOAD_BYTES_MAX} bytes of data"
        );
        return Err(Fault { kind: FaultKind::TooLarge, message });
    }
    let mut frame = Vec::with_capacity(payload.len() + 256);
    frame.extend(EVENT);
    frame.extend(UNUSED);
    frame.extend((attributes.len() as u16).to_be_bytes());
    frame.extend((payload.len() as u32).to_be_bytes());
    for (name, value) in attributes {
        frame.extend((name.len() as u16).to_be_bytes());
        frame.extend_from_slice(name.as_bytes());
        frame.extend((value.len() as u32).to_be_bytes());
        frame.extend_from_slice(value);
    }
    frame.extend_from_slice(payload);
    Ok(frame)
}

/// The attributes and the payload, if the bytes are exactly one frame of an event.
pub(super) fn decode(frame: &[u8]) -> Option<(Vec<Header<'_>>, &[u8])> {
    let mut rest = frame.strip_prefix(&EVENT)?.get(UNUSED.len()..)?;
    let count = take_len::<2>(&mut rest)?;
    let payload_len = take_len::<4>(&mut rest)?;
    let attribute = |_| {
        let name = str::from_utf8(take_field::<2>(&mut rest)?).ok()?;
        Some((name.into(), take_field::<4>(&mut rest)?.into()))
    };
    let attributes = (0..count).map(attribute).collect::<Option<_>>()?;
    (rest.len() == payload_len).then_some((attributes, rest))
}

fn take_len<const BYTES: usize>(rest: &mut &[u8]) -> Option<usize> {
    Some(rest.split_off(..BYTES)?.iter().fold(0, |len, &byte| len << 8 | usize::from(byte)))
}

fn take_field<'a, const LEN_BYTES: usize>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let len = take_len::<LEN_BYTES>(rest)?;
    rest.split_off(..len)
}
