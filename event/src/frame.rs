//! EventMesh's binary frame, which agents send and its backends store. Numbers are big-endian.
//!
//! ```text
//! | 0xEF | version 1 | kind u8 | flags u8 | sequence i32 | attributes u16 | payload length u32 |
//! | name length u16 | name | value length u32 | value |   once for each attribute
//! | payload |
//! ```

use std::borrow::Cow;

use millrace_protocol::{ApiError, ErrorCode};

use crate::Parts;

const MAGIC_AND_VERSION: [u8; 2] = [0xEF, 1];

// EventMesh reads no frame beyond these.
const ATTRIBUTES_MAX: usize = 64;
const NAME_BYTES_MAX: usize = 256;
const VALUE_BYTES_MAX: usize = 4096;
const PAYLOAD_BYTES_MAX: usize = 8 << 20;

/// What a frame holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrameKind {
    /// A prompt for an agent.
    Prompt = 1,
    /// A piece of an agent's answer.
    Chunk = 2,
    /// A CloudEvent.
    Event = 3,
}

/// One frame.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frame<'a> {
    /// What the frame holds.
    pub kind: FrameKind,
    /// The flags, which only chunks use.
    pub flags: u8,
    /// A chunk's number within its answer.
    pub sequence: i32,
    /// The frame's attributes and payload.
    pub parts: Parts<'a>,
}

impl<'a> Frame<'a> {
    /// Creates a frame with no flags and no sequence number.
    pub fn new(kind: FrameKind, parts: Parts<'a>) -> Self {
        Self { kind, flags: 0, sequence: 0, parts }
    }

    /// Decodes one frame from the front of `input`, and advances past it.
    pub fn decode(input: &mut &'a [u8]) -> Result<Self, ApiError> {
        if take(input)? != MAGIC_AND_VERSION {
            return Err(malformed("it must begin with the bytes EF 01"));
        }
        let [kind, flags] = take(input)?;
        let kinds = [FrameKind::Prompt, FrameKind::Chunk, FrameKind::Event];
        let kind = kinds.into_iter().find(|known| *known as u8 == kind);
        let kind = kind.ok_or_else(|| malformed("its kind must be 1, 2 or 3"))?;
        let sequence = i32::from_be_bytes(take(input)?);
        let count = u16::from_be_bytes(take(input)?).into();
        let payload_len = u32::from_be_bytes(take(input)?) as usize;
        check_limits(count, payload_len, [])?;
        let mut attribute = || {
            let name_len = u16::from_be_bytes(take(input)?).into();
            let name = take_text(input, name_len)?;
            let value_len = u32::from_be_bytes(take(input)?) as usize;
            Ok((name, take_text(input, value_len)?))
        };
        let attributes = (0..count).map(|_| attribute()).collect::<Result<_, ApiError>>()?;
        let payload = input.split_off(..payload_len).ok_or_else(cut_short)?;
        let data = (!payload.is_empty()).then_some(payload.into());
        let frame = Self { kind, flags, sequence, parts: Parts { attributes, data } };
        frame.check().map(|()| frame)
    }

    /// Refuses a frame that exceeds EventMesh's limits.
    pub fn check(&self) -> Result<(), ApiError> {
        let Parts { attributes, .. } = &self.parts;
        let lengths = attributes.iter().map(|(name, value)| (name.len(), value.len()));
        check_limits(attributes.len(), self.parts.bytes().len(), lengths)
    }

    /// Encodes the frame, if it passes [`Self::check`].
    pub fn encode(&self) -> Result<Vec<u8>, ApiError> {
        self.check()?;
        let (attributes, payload) = (&self.parts.attributes, self.parts.bytes());
        let mut frame = Vec::with_capacity(payload.len() + 256);
        frame.extend(MAGIC_AND_VERSION);
        frame.extend([self.kind as u8, self.flags]);
        frame.extend(self.sequence.to_be_bytes());
        frame.extend((attributes.len() as u16).to_be_bytes());
        frame.extend((payload.len() as u32).to_be_bytes());
        for (name, value) in attributes {
            frame.extend((name.len() as u16).to_be_bytes());
            frame.extend_from_slice(name.as_bytes());
            frame.extend((value.len() as u32).to_be_bytes());
            frame.extend_from_slice(value.as_bytes());
        }
        frame.extend_from_slice(payload);
        Ok(frame)
    }
}

fn check_limits(
    attributes: usize,
    payload_len: usize,
    lengths: impl IntoIterator<Item = (usize, usize)>,
) -> Result<(), ApiError> {
    let fits = |(name, value)| name <= NAME_BYTES_MAX && value <= VALUE_BYTES_MAX;
    if attributes <= ATTRIBUTES_MAX
        && payload_len <= PAYLOAD_BYTES_MAX
        && lengths.into_iter().all(fits)
    {
        return Ok(());
    }
    let message = format!(
        "an EventMesh frame holds {ATTRIBUTES_MAX} attributes, with names of {NAME_BYTES_MAX} bytes \
         and values of {VALUE_BYTES_MAX}, and {PAYLOAD_BYTES_MAX} bytes of data"
    );
    Err(ApiError::new(ErrorCode::TooLarge, message))
}

fn malformed(problem: &str) -> ApiError {
    ApiError::new(ErrorCode::InvalidFrame, format!("not an EventMesh frame: {problem}"))
}

fn cut_short() -> ApiError {
    malformed("it ends too soon")
}

fn take<const BYTES: usize>(input: &mut &[u8]) -> Result<[u8; BYTES], ApiError> {
    let (bytes, rest) = input.split_first_chunk().ok_or_else(cut_short)?;
    *input = rest;
    Ok(*bytes)
}

fn take_text<'a>(input: &mut &'a [u8], len: usize) -> Result<Cow<'a, str>, ApiError> {
    let bytes = input.split_off(..len).ok_or_else(cut_short)?;
    str::from_utf8(bytes).map(Cow::from).map_err(|_| malformed("an attribute is not UTF-8"))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The last chunk of an answer, as EventMesh writes it.
    const CHUNK: &[u8] = b"\xef\x01\x02\x01\0\0\0\x03\0\x01\0\0\0\x02\0\x03sid\0\0\0\x02s1hi";

    #[test]
    fn eventmeshs_own_bytes_are_read_and_written() {
        let parts =
            Parts { attributes: vec![("sid".into(), "s1".into())], data: Some(b"hi".into()) };
        let frame = Frame { kind: FrameKind::Chunk, flags: 1, sequence: 3, parts };
        assert_eq!(frame.encode().unwrap(), CHUNK);
        assert_eq!(Frame::decode(&mut { CHUNK }), Ok(frame));
    }

    #[test]
    fn a_frame_that_is_cut_anywhere_is_refused() {
        for cut in 0..CHUNK.len() {
            assert_eq!(Frame::decode(&mut &CHUNK[..cut]), Err(cut_short()), "cut at {cut}");
        }
    }
}
