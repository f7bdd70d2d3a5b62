//! Reads a batch one event at a time, so that the caller can pause between two.
//!
//! Only brackets, commas and quotes are looked at here. Each element is then validated on its own, so
//! the batch is accepted only if all of it is valid JSON.

use millrace_protocol::{ApiError, ErrorCode};

use crate::{EventBuf, Parser};

/// The most events in one batch.
pub const BATCH_EVENTS_MAX: usize = 100_000;

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// A position in a JSON array of events. Each call must pass the same text.
#[derive(Debug)]
pub struct BatchReader {
    /// Where the next element starts, or `None` after the last.
    at: Option<usize>,
    index: usize,
    event_bytes_max: usize,
}

impl BatchReader {
    /// Returns `None` unless the text starts like an array.
    pub fn new(text: &[u8], event_bytes_max: usize) -> Option<Self> {
        let rest = trim_start(text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text));
        let at = Some(text.len() - rest.strip_prefix(b"[")?.len());
        Some(Self { at, index: 0, event_bytes_max })
    }

    /// The most text that one event may take, with its white space. It bounds the time of a call.
    pub fn text_bytes_max(event_bytes_max: usize) -> usize {
        event_bytes_max.max(1 << 20).saturating_mul(2)
    }

    /// Validates the next event. Returns `None` at the end of the array.
    pub fn read(&mut self, text: &[u8], parser: &mut Parser) -> Result<Option<EventBuf>, ApiError> {
        let (Some(at), index) = (self.at, self.index) else { return Ok(None) };
        let (rest, bytes_max) = (&text[at..], Self::text_bytes_max(self.event_bytes_max));
        let not_json =
            |problem| ApiError::new(ErrorCode::InvalidJson, format!("not valid JSON: {problem}"));
        let Some(len) = element_len(&rest[..rest.len().min(bytes_max)]) else {
            return Err(match rest.len() > bytes_max {
                true => at_index(index, too_large(self.event_bytes_max)),
                false => not_json("the array does not end"),
            });
        };
        let (element, after) = (&rest[..len], &rest[len + 1..]);
        self.at = match rest[len] {
            b',' => Some(at + len + 1),
            b']' if trim_start(after).is_empty() => None,
            b']' => return Err(not_json("something follows the array")),
            _ => return Err(not_json("a brace closes the array")),
        };
        if index == 0 && self.at.is_none() && trim_start(element).is_empty() {
            return Ok(None);
        }
        check_count(index)?;
        self.index += 1;
        if element.starts_with(BYTE_ORDER_MARK) {
            return Err(not_json("a byte-order mark is inside the array"));
        }
        let event = parser.parse(element).and_then(|it| EventBuf::new(it, self.event_bytes_max));
        event.map(Some).map_err(|error| at_index(index, error))
    }
}

/// Refuses the event with this index if the batch is full without it.
pub(crate) fn check_count(index: usize) -> Result<(), ApiError> {
    match index {
        ..BATCH_EVENTS_MAX => Ok(()),
        _ => Err(ApiError::new(
            ErrorCode::TooLarge,
            format!("a batch may have {BATCH_EVENTS_MAX} events"),
        )),
    }
}

pub(crate) fn at_index(index: usize, error: ApiError) -> ApiError {
    ApiError::new(error.code, format!("event at index {index}: {error}"))
}

pub(crate) fn too_large(bytes_max: usize) -> ApiError {
    let message = format!("the event is larger than millrace.message.size.max, {bytes_max} bytes");
    ApiError::new(ErrorCode::TooLarge, message)
}

fn trim_start(text: &[u8]) -> &[u8] {
    let is_space = |byte: &&u8| matches!(byte, b' ' | b'\t' | b'\r' | b'\n');
    &text[text.iter().take_while(is_space).count()..]
}

/// Finds the first comma or closing bracket that is outside all brackets and strings.
fn element_len(text: &[u8]) -> Option<usize> {
    let (mut at, mut depth) = (0, 0_usize);
    loop {
        match text.get(at)? {
            b',' | b']' | b'}' if depth == 0 => return Some(at),
            b']' | b'}' => depth -= 1,
            b'[' | b'{' => depth += 1,
            b'"' => loop {
                at += 1 + memchr::memchr2(b'"', b'\\', text.get(at + 1..)?)?;
                if text[at] == b'"' {
                    break;
                }
                at += 1;
            },
            _ => {}
        }
        at += 1;
    }
}
