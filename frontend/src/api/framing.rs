//! The ways in which a connection with any number of feeds and requests frames its messages.

use millrace_core::{EventRef, Parser};
use millrace_proto_ws::{write_binary, write_text};
use millrace_protocol::native::{AttributeListBuf, Frame, WholeEvent};

/// What carries the commands, answers and notices that `/ws` defines.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Framing {
    /// Each is a text message of a WebSocket.
    Text,
    /// The same, and events and deliveries are compressed.
    CompressedText,
    /// Each is a frame of the native protocol.
    Native,
    /// The same, and the frames are in binary messages of a WebSocket.
    NativeInWebSocket,
}

impl Framing {
    pub(crate) fn is_text(self) -> bool {
        matches!(self, Self::Text | Self::CompressedText)
    }

    /// Appends the JSON that `fill` writes. A native frame can also have an event attached.
    #[inline]
    pub(crate) fn write_message(
        self,
        out: &mut Vec<u8>,
        event: Option<EventRef<'_>>,
        fill: impl FnOnce(&mut Vec<u8>),
    ) {
        if self.is_text() {
            return write_text(out, fill);
        }
        let (mut json, mut buffer) = (Vec::with_capacity(128), Vec::new());
        fill(&mut json);
        let attributes = AttributeListBuf::from_iter(event.iter().flat_map(EventRef::attributes));
        let data = event.map(|event| event.data(&mut Parser::default(), &mut buffer));
        let event = data.map(|data| WholeEvent { attributes: attributes.as_list(), data });
        self.write_frame(out, Frame::Message { json: &String::from_utf8_lossy(&json), event });
    }

    /// Appends a native frame.
    pub(crate) fn write_frame(self, out: &mut Vec<u8>, frame: Frame<'_>) {
        self.write_frames(out, 0, |out| frame.write(out));
    }

    /// Appends the native frames that `fill` writes, of which the last goes on for `later_bytes`.
    #[inline]
    pub(crate) fn write_frames(
        self,
        out: &mut Vec<u8>,
        later_bytes: usize,
        fill: impl FnOnce(&mut Vec<u8>),
    ) {
        match self {
            Self::NativeInWebSocket => write_binary(out, later_bytes, fill),
            Self::Text | Self::CompressedText | Self::Native => fill(out),
        }
    }
}
