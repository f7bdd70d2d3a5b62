//! What a client holds on to in order to say "everything up to here".

use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use millrace_wal::{Mark, Offset, StoredEvent};

const VERSION: u8 = 1;
const BYTES: usize = 21;
const TEXT_BYTES: usize = BYTES / 3 * 4;

/// A place in one topic. The mark tells apart two histories that gave the offset to different events.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Cursor {
    /// The last event that it covers.
    pub offset: Offset,
    pub(crate) mark: Mark,
}

impl Cursor {
    /// Covers `event` and all before it in its topic.
    pub fn after(event: &StoredEvent) -> Self {
        Self { offset: event.offset(), mark: event.mark() }
    }

    /// The URL-safe text that clients see.
    pub fn encode(&self) -> impl std::ops::Deref<Target = str> + use<> {
        let mut bytes = [VERSION; BYTES];
        bytes[1..5].copy_from_slice(&self.mark.epoch.0.to_be_bytes());
        bytes[5..13].copy_from_slice(&self.mark.position.0.to_be_bytes());
        bytes[13..].copy_from_slice(&self.offset.0.to_be_bytes());
        let mut text = Text([0; TEXT_BYTES]);
        URL_SAFE_NO_PAD.encode_slice(bytes, &mut text.0).expect("the text is sized for the bytes");
        text
    }
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.encode())
    }
}

struct Text([u8; TEXT_BYTES]);

impl std::ops::Deref for Text {
    type Target = str;

    fn deref(&self) -> &str {
        std::str::from_utf8(&self.0).expect("base64 is ASCII")
    }
}
