//! Bytes to messages. A message that arrives whole is unmasked in place and borrowed;
//! anything else is handed to a [`Partial`], which lives only until it has nothing left to hold.

use std::borrow::Cow;

use crate::header::Header;
use crate::partial::Partial;
use crate::validator::Validator;
use crate::{Error, Message, Role};

/// The decoder of one connection. Between messages it holds no heap memory.
#[derive(Debug)]
pub struct Decoder {
    validator: Validator,
    partial: Option<Box<Partial>>,
}

// Every idle connection pays for one.
const _: () = assert!(size_of::<Decoder>() <= 24);

impl Decoder {
    /// A decoder that refuses a text or binary message of more than `message_bytes_max` bytes, as
    /// soon as a frame's header shows that it would be.
    pub fn new(role: Role, message_bytes_max: usize) -> Self {
        Self {
            validator: Validator { role, allows_compression: false, message_bytes_max },
            partial: None,
        }
    }

    /// Says whether `permessage-deflate` was agreed, so that a [`Message::Compressed`] may come.
    #[must_use]
    pub fn with_compression(mut self, is_agreed: bool) -> Self {
        self.validator.allows_compression = is_agreed;
        self
    }

    /// Advances `input` past one message, or consumes all of it and returns `None`.
    ///
    /// Unmasks in place. The message is borrowed if it is a single frame and whole in `input`.
    /// After an error the frame boundaries are lost, so close the connection.
    pub fn decode<'a>(&mut self, input: &mut &'a mut [u8]) -> Result<Option<Message<'a>>, Error> {
        if input.is_empty() {
            return Ok(None);
        }
        if self.partial.as_ref().is_none_or(|partial| partial.is_between_frames())
            && let Some(message) = self.decode_in_place(input)?
        {
            return Ok(Some(message));
        }
        let mut partial = self.partial.take().unwrap_or_default();
        let message = partial.decode(input, self.validator)?;
        self.partial = (!partial.is_empty()).then_some(partial);
        Ok(message)
    }

    /// How many bytes of unfinished frames and messages are held.
    pub fn buffered(&self) -> usize {
        self.partial.as_ref().map_or(0, |partial| partial.buffered())
    }

    /// Leaves `input` alone unless it starts with a whole message in one frame.
    fn decode_in_place<'a>(&self, input: &mut &'a mut [u8]) -> Result<Option<Message<'a>>, Error> {
        let Some((header, header_bytes)) = Header::parse(input)? else { return Ok(None) };
        let unfinished_bytes = self.partial.as_ref().and_then(|partial| partial.unfinished_bytes());
        self.validator.validate(header, unfinished_bytes)?;
        if !header.fin || (unfinished_bytes.is_some() && !header.opcode.is_control()) {
            return Ok(None);
        }
        let frame_bytes = header_bytes.saturating_add(header.payload_bytes);
        let Some(frame) = input.split_off_mut(..frame_bytes) else { return Ok(None) };
        let payload = &mut frame[header_bytes..];
        header.apply_mask(0, payload);
        Message::new(header, Cow::Borrowed(payload)).map(Some)
    }
}
