//! Reads a batch one event at a time, so that the caller can pause between two.
//!
//! The batch is accepted only if all of it is valid JSON.

use millrace_protocol::{ApiError, ErrorCode};

use crate::json::{BYTE_ORDER_MARK, is_space, not_json};
use crate::{Events, Parser};

/// The most events in one batch.
pub const BATCH_EVENTS_MAX: usize = 100_000;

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
        let rest = trim_start(text.strip_prefix(BYTE_ORDER_MARK.as_bytes()).unwrap_or(text));
        let at = Some(text.len() - rest.strip_prefix(b"[")?.len());
        Some(Self { at, index: 0, event_bytes_max })
    }

    /// The most text that one event may take, with its white space. It bounds the time of a call.
    pub fn text_bytes_max(event_bytes_max: usize) -> usize {
        event_bytes_max.max(1 << 20).saturating_mul(2)
    }

    /// Validates the next event, and adds it to `events`. Returns false at the end of the array.
    pub fn read(
        &mut self,
        text: &[u8],
        parser: &mut Parser,
        events: &mut Events,
    ) -> Result<bool, ApiError> {
        let (Some(at), index) = (self.at, self.index) else { return Ok(false) };
        let window = &text[at..][..Self::text_bytes_max(self.event_bytes_max).min(text.len() - at)];
        let cut_off = || match at + window.len() < text.len() {
            true => at_index(index, too_large(self.event_bytes_max)),
            false => not_json("the array does not end"),
        };
        let event = match trim_start(window).first() {
            Some(b']') if index == 0 => None,
            _ => {
                let event = parser.parse_first(window).map_err(|error| at_index(index, error))?;
                Some(event.ok_or_else(cut_off)?)
            }
        };
        let after = trim_start(&window[event.map_or(0, |event| event.span().end)..]);
        let next = at + window.len() - after.len() + 1;
        self.at = match after.first().ok_or_else(cut_off)? {
            b',' => Some(next),
            b']' if trim_start(&text[next..]).is_empty() => None,
            b']' => return Err(not_json("something follows the array")),
            _ => return Err(at_index(index, not_json("a comma or a bracket must follow it"))),
        };
        let Some(event) = event else { return Ok(false) };
        check_count(index)?;
        self.index += 1;
        events.push_json(event, self.event_bytes_max).map_err(|error| at_index(index, error))?;
        Ok(true)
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
    &text[text.iter().take_while(|byte| is_space(**byte)).count()..]
}
