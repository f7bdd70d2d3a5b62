//! Reassembles what arrives in pieces: frames cut by a read, and messages sent in fragments.
//!
//! Memory follows the bytes received, never a declared length.

use std::borrow::Cow;
use std::mem;

use crate::header::{HEADER_BYTES_MAX, Header, Opcode};
use crate::validator::Validator;
use crate::{Error, Message};

#[derive(Debug, Default)]
pub(crate) struct Partial {
    frame: Frame,
    data: Option<Unfinished>,
    /// Kept apart from `data`, because a control frame may come between two fragments.
    control: Option<Unfinished>,
}

/// How far the current frame has come.
#[derive(Clone, Copy, Debug)]
enum Frame {
    Header { bytes: [u8; HEADER_BYTES_MAX], received: usize },
    Payload { header: Header, received: usize },
}

impl Default for Frame {
    fn default() -> Self {
        Self::Header { bytes: [0; HEADER_BYTES_MAX], received: 0 }
    }
}

impl Partial {
    /// Advances `input` past the end of one message, or consumes all of it.
    pub(crate) fn decode(
        &mut self,
        input: &mut &mut [u8],
        validator: Validator,
    ) -> Result<Option<Message<'static>>, Error> {
        while let Some((header, offset)) = self.read_header(input, validator)? {
            let piece = take_up_to(input, header.payload_bytes - offset);
            header.apply_mask(offset, piece);
            let slot = if header.opcode.is_control() { &mut self.control } else { &mut self.data };
            let mut message = slot.take().unwrap_or_else(|| Unfinished::new(header));
            message.payload.extend_from_slice(piece);

            let received = offset + piece.len();
            let frame_ended = received == header.payload_bytes;
            self.frame =
                if frame_ended { Frame::default() } else { Frame::Payload { header, received } };
            if frame_ended && header.fin {
                return Message::new(message.first, Cow::Owned(message.payload)).map(Some);
            }
            message.check_text_so_far()?;
            *slot = Some(message);
            if !frame_ended {
                break;
            }
        }
        Ok(None)
    }

    pub(crate) fn is_between_frames(&self) -> bool {
        matches!(self.frame, Frame::Header { received: 0, .. })
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.is_between_frames() && self.data.is_none()
    }

    /// The size so far of the text or binary message that is under way.
    pub(crate) fn unfinished_bytes(&self) -> Option<usize> {
        self.data.as_ref().map(|data| data.payload.len())
    }

    pub(crate) fn buffered(&self) -> usize {
        let payloads = self.data.iter().chain(&self.control).map(|held| held.payload.len()).sum();
        match self.frame {
            Frame::Header { received, .. } => received + payloads,
            Frame::Payload { .. } => payloads,
        }
    }

    /// The current frame's header, once it is complete, and how much of its payload has come.
    fn read_header(
        &mut self,
        input: &mut &mut [u8],
        validator: Validator,
    ) -> Result<Option<(Header, usize)>, Error> {
        let (mut bytes, before) = match self.frame {
            Frame::Header { bytes, received } => (bytes, received),
            Frame::Payload { header, received } => return Ok(Some((header, received))),
        };
        // A header's size is known only by parsing it: copy the most it can be, consume what it is.
        let copied = input.len().min(HEADER_BYTES_MAX - before);
        let received = before + copied;
        bytes[before..received].copy_from_slice(&input[..copied]);
        let Some((header, size)) = Header::parse(&bytes[..received])? else {
            take_up_to(input, copied);
            self.frame = Frame::Header { bytes, received };
            return Ok(None);
        };
        take_up_to(input, size - before);
        validator.validate(header, self.unfinished_bytes())?;
        Ok(Some((header, 0)))
    }
}

/// A message whose end has not come.
#[derive(Debug)]
struct Unfinished {
    first: Header,
    payload: Vec<u8>,
    /// How much of `payload` is known to be whole UTF-8 characters.
    text_bytes: usize,
}

impl Unfinished {
    fn new(first: Header) -> Self {
        Self { first, payload: Vec::new(), text_bytes: 0 }
    }

    /// Refuses text as soon as no continuation could make it valid.
    fn check_text_so_far(&mut self) -> Result<(), Error> {
        if self.first.opcode == Opcode::Text && !self.first.is_compressed {
            self.text_bytes += match simdutf8::compat::from_utf8(&self.payload[self.text_bytes..]) {
                Ok(text) => text.len(),
                Err(cut_short) if cut_short.error_len().is_none() => cut_short.valid_up_to(),
                Err(_) => return Err(Error::Utf8),
            };
        }
        Ok(())
    }
}

fn take_up_to<'a>(input: &mut &'a mut [u8], count: usize) -> &'a mut [u8] {
    let count = count.min(input.len());
    let (taken, rest) = mem::take(input).split_at_mut(count);
    *input = rest;
    taken
}
