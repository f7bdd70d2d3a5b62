//! Validates JSON, and locates its parts without converting any of them to values.
//!
//! `simd-json` validates a copy, since it rewrites its input. Only the start of each token is kept
//! from its result. Values are then sliced from the original text, so every digit is passed on
//! unchanged.

use std::borrow::Cow;
use std::iter;

use millrace_protocol::{ApiError, ErrorCode};
use simd_json::{Buffers, ErrorType, Tape};

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// Buffers that have grown beyond this are freed before the next, much smaller input.
const KEPT_BYTES_MAX: usize = 1 << 20;

/// Validates JSON, reusing its buffers from one input to the next.
#[derive(Default)]
pub struct Parser {
    copy: Vec<u8>,
    buffers: Buffers,
    tape: Option<Tape<'static>>,
}

impl Parser {
    /// Validates one JSON text, which may start with a byte-order mark.
    pub fn parse<'a>(&'a mut self, input: &'a [u8]) -> Result<Json<'a>, ApiError> {
        let input = input.strip_prefix(BYTE_ORDER_MARK).unwrap_or(input);
        let refuse = |problem: String| {
            ApiError::new(ErrorCode::InvalidJson, format!("not valid JSON: {problem}"))
        };
        let text = simdutf8::compat::from_utf8(input)
            .map_err(|error| refuse(format!("byte {} is not UTF-8", error.valid_up_to())))?;
        if self.copy.capacity() > KEPT_BYTES_MAX.max(4 * input.len()) {
            *self = Self::default();
        }
        input.clone_into(&mut self.copy);
        let mut checked = self.check_copy();
        if checked.as_ref().is_err_and(is_about_a_number) {
            input.clone_into(&mut self.copy);
            self.blank_numbers();
            checked = self.check_copy();
        }
        checked.map_err(|error| refuse(describe(&error, text)))?;
        let tokens = self.buffers.structural_indexes();
        Ok(Json {
            text,
            tokens,
            end: text.trim_ascii_end().len() as u32,
            has_escapes: input.contains(&b'\\'),
        })
    }

    fn check_copy(&mut self) -> simd_json::Result<()> {
        let mut tape = self.tape.take().unwrap_or_else(Tape::null).reset();
        let result = simd_json::fill_tape(&mut self.copy, &mut self.buffers, &mut tape);
        self.tape = Some(tape.reset());
        result
    }

    /// `simd-json` refuses numbers that fit no machine type, such as `1e999`. We never need their
    /// value, so each well-formed one becomes a zero in the copy.
    fn blank_numbers(&mut self) {
        for &start in self.buffers.structural_indexes() {
            let rest = self.copy.get_mut(start as usize..).unwrap_or_default();
            let len = rest.iter().take_while(|byte| b"+-.0123456789Ee".contains(byte)).count();
            if len > 0
                && serde_json::from_slice::<&serde_json::value::RawValue>(&rest[..len]).is_ok()
            {
                rest[..len].fill(b' ');
                rest[0] = b'0';
            }
        }
    }
}

fn is_about_a_number(error: &simd_json::Error) -> bool {
    matches!(
        error.error(),
        ErrorType::InvalidNumber | ErrorType::InvalidExponent | ErrorType::Overflow
    )
}

/// `simd-json`'s errors are written for its own developers, so a slower parser supplies the
/// message.
fn describe(error: &simd_json::Error, text: &str) -> String {
    match (error.error(), serde_json::from_str::<&serde_json::value::RawValue>(text)) {
        (ErrorType::DepthLimitExceeded, _) => {
            format!("nested deeper than {}", simd_json::DEFAULT_MAX_DEPTH)
        }
        (_, Err(cause)) => cause.to_string(),
        (_, Ok(_)) => "a \\u escape is half of a surrogate pair".to_owned(),
    }
}

/// A valid JSON value, as text.
#[derive(Clone, Copy, Debug)]
pub struct Json<'a> {
    /// The whole document.
    text: &'a str,
    /// Where each of the value's tokens starts: brackets, commas, colons and scalars.
    tokens: &'a [u32],
    /// Where the last token ends.
    end: u32,
    /// True if the document has a backslash anywhere. Most have none, and then no string has to be
    /// searched for one.
    has_escapes: bool,
}

impl<'a> Json<'a> {
    /// The value as it was written.
    #[inline]
    pub fn raw(self) -> &'a str {
        &self.text[self.tokens[0] as usize..self.end as usize]
    }

    /// Whether the value is `null`.
    #[inline]
    pub fn is_null(self) -> bool {
        self.first_byte() == b'n'
    }

    /// The unescaped content, if the value is a string.
    #[inline]
    pub fn as_str(self) -> Option<Cow<'a, str>> {
        let raw = self.raw();
        let content = raw.strip_prefix('"')?.strip_suffix('"')?;
        if self.has_escapes && content.contains('\\') {
            serde_json::from_str(raw).ok()
        } else {
            Some(content.into())
        }
    }

    /// The elements, if the value is an array.
    #[inline]
    pub fn elements(self) -> Option<impl Iterator<Item = Self>> {
        (self.first_byte() == b'[').then(|| self.children())
    }

    /// The name and value of each member, if the value is an object.
    #[inline]
    pub fn members(self) -> Option<impl Iterator<Item = (Self, Self)>> {
        let mut children = (self.first_byte() == b'{').then(|| self.children())?;
        Some(iter::from_fn(move || children.next().zip(children.next())))
    }

    /// Appends the value without the white space between its tokens.
    pub fn write_compact(self, out: &mut String) {
        let mut start = self.tokens[0] as usize;
        for &token in &self.tokens[1..] {
            let token = token as usize;
            // A string ends in a quote, so white space before a token is never part of one.
            if self.text.as_bytes()[token - 1].is_ascii_whitespace() {
                out.push_str(self.text[start..token].trim_ascii_end());
                start = token;
            }
        }
        out.push_str(&self.text[start..self.end as usize]);
    }

    #[inline]
    fn first_byte(self) -> u8 {
        self.text.as_bytes()[self.tokens[0] as usize]
    }

    /// The values directly inside brackets. Each is followed by one token: a colon, a comma, or the
    /// closing bracket.
    #[inline]
    fn children(self) -> impl Iterator<Item = Self> {
        let mut rest = &self.tokens[1..];
        iter::from_fn(move || {
            let mut depth = 0_usize;
            let closes = |&token: &u32| {
                match self.text.as_bytes()[token as usize] {
                    b'{' | b'[' => depth += 1,
                    b'}' | b']' => depth = depth.saturating_sub(1),
                    _ => {}
                }
                depth == 0
            };
            let (tokens, after) = rest.split_at(rest.iter().position(closes)? + 1);
            let (&end, after) = after.split_first()?;
            rest = after;
            let end = self.text.as_bytes()[..end as usize].trim_ascii_end().len() as u32;
            Some(Self { tokens, end, ..self })
        })
    }
}
