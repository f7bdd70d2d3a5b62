//! Turns a complete payload into a validated message.

use std::borrow::Cow;

use crate::Error;
use crate::header::{Header, Opcode};

/// A whole message or a control frame, unmasked and checked.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Message<'a> {
    /// A text message.
    Text(Cow<'a, str>),
    /// A binary message.
    Binary(Cow<'a, [u8]>),
    /// A message that has yet to be inflated, and then checked.
    Compressed {
        /// Whether it is a text message.
        is_text: bool,
        /// Raw deflate, without the last four bytes of its flush (RFC 7692, section 7.2.1).
        payload: Cow<'a, [u8]>,
    },
    /// A request for a pong with the same payload.
    Ping(Cow<'a, [u8]>),
    /// The answer to a ping, or an unsolicited heartbeat.
    Pong(Cow<'a, [u8]>),
    /// The peer is closing: stop decoding, and answer with a close unless one was sent.
    Close {
        /// The status, if the peer gave one. It is always valid to send back.
        code: Option<u16>,
        /// An explanation for people. May be empty.
        reason: Cow<'a, str>,
    },
}

impl<'a> Message<'a> {
    /// The message for which a [`Self::Compressed`] stands.
    pub fn inflated(is_text: bool, payload: Vec<u8>) -> Result<Self, Error> {
        if is_text {
            text(payload.into()).map(Self::Text)
        } else {
            Ok(Self::Binary(payload.into()))
        }
    }

    /// `first` is the header of the message's first frame.
    pub(crate) fn new(first: Header, payload: Cow<'a, [u8]>) -> Result<Self, Error> {
        match first.opcode {
            opcode if first.is_compressed => {
                Ok(Self::Compressed { is_text: opcode == Opcode::Text, payload })
            }
            Opcode::Continuation => Err(Error::StrayContinuation),
            Opcode::Text => text(payload).map(Self::Text),
            Opcode::Binary => Ok(Self::Binary(payload)),
            Opcode::Close => Self::close(payload),
            Opcode::Ping => Ok(Self::Ping(payload)),
            Opcode::Pong => Ok(Self::Pong(payload)),
        }
    }

    fn close(payload: Cow<'a, [u8]>) -> Result<Self, Error> {
        let code = match *payload {
            [] => return Ok(Self::Close { code: None, reason: Cow::Borrowed("") }),
            [_] => return Err(Error::CloseTruncated),
            [high, low, ..] => u16::from_be_bytes([high, low]),
        };
        // 1004 to 1006 and 1015 are never sent; 1012 to 1014 were registered after the RFC.
        if !matches!(code, 1000..=1003 | 1007..=1014 | 3000..=4999) {
            return Err(Error::CloseCode(code));
        }
        let reason = match payload {
            Cow::Borrowed(payload) => Cow::Borrowed(&payload[2..]),
            Cow::Owned(mut payload) => Cow::Owned(payload.split_off(2)),
        };
        Ok(Self::Close { code: Some(code), reason: text(reason)? })
    }
}

fn text(bytes: Cow<'_, [u8]>) -> Result<Cow<'_, str>, Error> {
    match bytes {
        Cow::Borrowed(bytes) => simdutf8::basic::from_utf8(bytes).ok().map(Cow::Borrowed),
        Cow::Owned(bytes) => String::from_utf8(bytes).ok().map(Cow::Owned),
    }
    .ok_or(Error::Utf8)
}
