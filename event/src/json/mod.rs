//! Validates JSON, and locates its parts without converting any of them to values.
//!
//! Values are sliced from the original text, so every digit is passed on unchanged.

mod scan;

use std::borrow::Cow;
use std::iter;
use std::ops::Range;

use millrace_protocol::{ApiError, ErrorCode};
use serde_json::value::RawValue;

pub(crate) use self::scan::is_space;
use self::scan::{Node, ScanError, plain_len, scan};

pub(crate) const BYTE_ORDER_MARK: &str = "\u{feff}";

/// The most arrays and objects that may be around a value.
const DEPTH_MAX: usize = 1024;

/// A list of nodes that has grown beyond this is freed before the next, much smaller input.
const KEPT_NODES_MAX: usize = 1 << 16;

/// Validates JSON, reusing its memory from one input to the next.
#[derive(Default)]
pub struct Parser {
    nodes: Vec<Node>,
}

impl Parser {
    /// Validates one JSON text, which may start with a byte-order mark.
    pub fn parse<'a>(&'a mut self, input: &'a [u8]) -> Result<Json<'a>, ApiError> {
        self.parse_str(as_text(input)?)
    }

    /// Like [`Self::parse`], for input that is known to be UTF-8.
    pub fn parse_str<'a>(&'a mut self, text: &'a str) -> Result<Json<'a>, ApiError> {
        self.parse_within(text, DEPTH_MAX)
    }

    /// Like [`Self::parse`], for a value that will lie within an event.
    pub(crate) fn parse_data<'a>(&'a mut self, input: &'a [u8]) -> Result<Json<'a>, ApiError> {
        self.parse_within(as_text(input)?, DEPTH_MAX - 1)
    }

    fn parse_within<'a>(&'a mut self, text: &'a str, depth: usize) -> Result<Json<'a>, ApiError> {
        let text = text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text);
        let result = self.scan(text.as_bytes(), depth).and_then(|len| {
            let is_all = text.as_bytes()[len..].iter().copied().all(is_space);
            if is_all { Ok(()) } else { Err(ScanError::Malformed) }
        });
        result.map_err(|error| {
            describe(error, serde_json::from_str::<&RawValue>(text).err(), depth)
        })?;
        Ok(Json { text, nodes: &self.nodes })
    }

    /// Validates the value at the start of `input`. Returns `None` if the input ends before it does.
    pub(crate) fn parse_first<'a>(
        &'a mut self,
        input: &'a [u8],
    ) -> Result<Option<Json<'a>>, ApiError> {
        match self.scan(input, DEPTH_MAX) {
            Ok(len) => Ok(Some(Json { text: as_text(&input[..len])?, nodes: &self.nodes })),
            Err(ScanError::Incomplete) => Ok(None),
            Err(error) => {
                let mut values = serde_json::Deserializer::from_slice(input).into_iter();
                Err(describe(
                    error,
                    values.next().and_then(|it: Result<&RawValue, _>| it.err()),
                    DEPTH_MAX,
                ))
            }
        }
    }

    /// Returns where the value ends.
    fn scan(&mut self, input: &[u8], depth_max: usize) -> Result<usize, ScanError> {
        if self.nodes.capacity() > KEPT_NODES_MAX.max(input.len()) {
            self.nodes = Vec::new();
        }
        scan(input, depth_max, &mut self.nodes)?;
        Ok(self.nodes[0].end as usize)
    }
}

#[inline]
fn as_text(input: &[u8]) -> Result<&str, ApiError> {
    simdutf8::compat::from_utf8(input)
        .map_err(|error| not_json(format_args!("byte {} is not UTF-8", error.valid_up_to())))
}

#[cold]
pub(crate) fn not_json(problem: impl std::fmt::Display) -> ApiError {
    ApiError::new(ErrorCode::InvalidJson, format!("not valid JSON: {problem}"))
}

/// The scanner only tells that something is wrong, so a slower parser supplies the `cause`.
#[cold]
fn describe(error: ScanError, cause: Option<serde_json::Error>, depth_max: usize) -> ApiError {
    match (error, cause) {
        (ScanError::TooDeep, _) => not_json(format_args!("nested deeper than {depth_max}")),
        (_, Some(cause)) => not_json(cause),
        (_, None) => not_json("a \\u escape is half of a surrogate pair"),
    }
}

/// A valid JSON value, as text.
#[derive(Clone, Copy, Debug)]
pub struct Json<'a> {
    /// The whole document.
    text: &'a str,
    /// The value's own node, followed by those within it.
    nodes: &'a [Node],
}

impl<'a> Json<'a> {
    /// The value as it was written.
    #[inline]
    pub fn raw(self) -> &'a str {
        &self.text[self.span()]
    }

    /// Where the value lies in its document.
    #[inline]
    pub(crate) fn span(self) -> Range<usize> {
        self.nodes[0].start as usize..self.nodes[0].end as usize
    }

    /// Whether the value is `null`.
    #[inline]
    pub fn is_null(self) -> bool {
        self.first_byte() == b'n'
    }

    /// The unescaped content, if the value is a string.
    #[inline]
    pub fn as_str(self) -> Option<Cow<'a, str>> {
        let Range { start, end } = self.span();
        match self.first_byte() {
            b'"' if self.nodes[0].is_plain => Some(self.text[start + 1..end - 1].into()),
            b'"' => serde_json::from_str(self.raw()).ok(),
            _ => None,
        }
    }

    /// The elements, if the value is an array.
    #[inline]
    pub fn elements(self) -> Option<impl Iterator<Item = Self>> {
        (self.first_byte() == b'[').then(|| self.children())
    }

    /// The name and value of each member, if the value is an object.
    #[inline]
    pub fn members(self) -> Option<impl Iterator<Item = (Self, Self)> + Clone> {
        let mut children = (self.first_byte() == b'{').then(|| self.children())?;
        Some(iter::from_fn(move || children.next().zip(children.next())))
    }

    /// Whether the value has no white space between its tokens.
    #[inline]
    pub(crate) fn is_compact(self) -> bool {
        self.nodes[0].is_plain || self.first_byte() == b'"'
    }

    /// Appends the value without the white space between its tokens.
    #[inline]
    pub fn write_compact(self, out: &mut String) {
        self.for_each_compact_piece(|piece| out.push_str(piece));
    }

    #[inline]
    pub(crate) fn for_each_compact_piece(self, mut write: impl FnMut(&'a str)) {
        let (text, mut start) = (self.raw(), 0);
        let (bytes, mut at) = (text.as_bytes(), if self.is_compact() { text.len() } else { 0 });
        while let Some(&byte) = bytes.get(at) {
            at += 1;
            if is_space(byte) {
                write(&text[start..at - 1]);
                start = at;
            } else if byte == b'"' {
                at += plain_len(&bytes[at..]);
                while bytes[at] == b'\\' {
                    at += 2 + plain_len(&bytes[at + 2..]);
                }
                at += 1;
            }
        }
        write(&text[start..]);
    }

    #[inline]
    fn first_byte(self) -> u8 {
        self.text.as_bytes()[self.nodes[0].start as usize]
    }

    #[inline]
    fn children(self) -> impl Iterator<Item = Self> + Clone {
        let mut rest = &self.nodes[1..];
        iter::from_fn(move || {
            let nodes = rest.split_off(..1 + rest.first()?.inner as usize)?;
            Some(Self { nodes, ..self })
        })
    }
}
