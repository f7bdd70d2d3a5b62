//! All of a chunked body except its data (RFC 9112, section 7.1).
//!
//! ```text
//! size [; extensions] CRLF  data CRLF     any number of times
//! 0    [; extensions] CRLF
//! name: value CRLF                        any number of trailers
//! CRLF
//! ```
//!
//! This is read a byte at a time, so nothing is buffered and a cut cannot matter. Extensions and
//! trailers are checked and dropped. Only CRLF ends a line: parsers disagree about a bare CR or
//! LF, and about a line break inside quotes, and requests are smuggled in that disagreement.

use bytes::Buf;

use crate::Error;
use crate::limits::{EXTENSION_BYTES_MAX, TRAILER_BYTES_MAX};

/// Enough for any `u64` and too few to overflow one.
const SIZE_DIGITS_MAX: u8 = 16;

#[derive(Debug)]
pub(super) struct ChunkParser {
    state: State,
    /// The size on the current or latest size line.
    size: u64,
    extension_bytes_left: u16,
    trailer_bytes_left: u16,
}

/// What the next byte belongs to.
#[derive(Clone, Copy, Debug)]
enum State {
    Size { digits: u8 },
    SpaceBeforeExtension,
    Extension,
    Quoted,
    Escaped,
    SizeLf,
    DataCr,
    DataLf,
    TrailerStart,
    TrailerName,
    TrailerValue,
    TrailerLf,
    LastLf,
    Done,
}

impl ChunkParser {
    pub(super) fn new() -> Self {
        Self {
            state: State::Size { digits: 0 },
            size: 0,
            extension_bytes_left: EXTENSION_BYTES_MAX,
            trailer_bytes_left: TRAILER_BYTES_MAX,
        }
    }

    /// Reads up to the next chunk's data, which the caller must take before calling again.
    ///
    /// Returns 0 only when the whole body has ended, and `None` when `input` runs out.
    pub(super) fn next_size(&mut self, input: &mut &[u8]) -> Result<Option<u64>, Error> {
        while let Ok(byte) = input.try_get_u8() {
            self.count_byte(byte)?;
            self.state = self.step(byte)?;
            if matches!(self.state, State::DataCr | State::Done) {
                return Ok(Some(self.size));
            }
        }
        Ok(None)
    }

    /// Counts `byte` against the limit of the part it is in.
    fn count_byte(&mut self, byte: u8) -> Result<(), Error> {
        use State::*;
        let (left, exceeded) = match (self.state, byte) {
            (_, b'\r') => return Ok(()),
            (SpaceBeforeExtension | Extension | Quoted | Escaped, _) => {
                (&mut self.extension_bytes_left, Error::ExtensionsTooLarge)
            }
            (TrailerStart | TrailerName | TrailerValue, _) => {
                (&mut self.trailer_bytes_left, Error::TrailersTooLarge)
            }
            _ => return Ok(()),
        };
        *left = left.checked_sub(1).ok_or(exceeded)?;
        Ok(())
    }

    fn step(&mut self, byte: u8) -> Result<State, Error> {
        use State::*;
        Ok(match (self.state, byte) {
            (Size { digits: 1.. } | SpaceBeforeExtension, b' ' | b'\t') => SpaceBeforeExtension,
            (Size { digits: 1.. } | SpaceBeforeExtension, b';') => Extension,
            (Size { digits: 1.. } | Extension, b'\r') => SizeLf,
            (Size { digits: 1.. } | Extension, b'\n') => return Err(Error::ChunkTerminator),
            (Size { digits: digits @ ..SIZE_DIGITS_MAX }, _) => {
                let digit = char::from(byte).to_digit(16).ok_or(Error::ChunkSize)?;
                self.size = self.size << 4 | u64::from(digit);
                Size { digits: digits + 1 }
            }
            (Size { .. } | SpaceBeforeExtension, _) => return Err(Error::ChunkSize),

            (Extension | Quoted | Escaped, _) if !is_text(byte) => {
                return Err(Error::ChunkExtension);
            }
            (Extension, b'"') => Quoted,
            (Extension, _) | (Quoted, b'"') => Extension,
            (Quoted, b'\\') => Escaped,
            (Quoted | Escaped, _) => Quoted,

            (SizeLf, b'\n') if self.size == 0 => TrailerStart,
            (SizeLf, b'\n') => DataCr,
            (DataCr, b'\r') => DataLf,
            (DataLf, b'\n') => {
                self.size = 0;
                Size { digits: 0 }
            }

            (TrailerStart, b'\r') => LastLf,
            (TrailerStart | TrailerName, _) if is_token(byte) => TrailerName,
            (TrailerName, b':') => TrailerValue,
            (TrailerValue, b'\r') => TrailerLf,
            (TrailerValue, _) if is_text(byte) => TrailerValue,
            (TrailerStart | TrailerName | TrailerValue, _) => return Err(Error::Trailer),
            (TrailerLf, b'\n') => TrailerStart,
            (LastLf, b'\n') => Done,

            (SizeLf | DataCr | DataLf | TrailerLf | LastLf | Done, _) => {
                return Err(Error::ChunkTerminator);
            }
        })
    }
}

fn is_token(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&byte)
}

fn is_text(byte: u8) -> bool {
    byte == b'\t' || !byte.is_ascii_control()
}
