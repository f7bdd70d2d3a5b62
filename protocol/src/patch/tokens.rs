//! Cuts compact JSON into keys and values, without checking its grammar.

use std::borrow::Cow;

pub(super) struct Tokens<'a> {
    rest: &'a [u8],
}

impl<'a> Tokens<'a> {
    pub(super) fn new(text: &'a [u8]) -> Self {
        Self { rest: text }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.rest.is_empty()
    }

    #[inline]
    pub(super) fn is_at_object(&self) -> bool {
        self.rest.first() == Some(&b'{')
    }

    #[inline]
    pub(super) fn begin_object(&mut self) -> Option<()> {
        self.rest = self.rest.strip_prefix(b"{")?;
        Some(())
    }

    /// Takes the next key of an object, with its quotes, or else the object's end.
    #[inline]
    pub(super) fn next_key(&mut self) -> Option<Option<&'a [u8]>> {
        if let Some(rest) = self.rest.strip_prefix(b"}") {
            self.rest = rest;
            return Some(None);
        }
        let rest = self.rest.strip_prefix(b",").unwrap_or(self.rest);
        let (key, rest) = rest.split_at(string_end(rest, 0)?);
        self.rest = rest.strip_prefix(b":")?;
        Some(Some(key))
    }

    /// Takes a member's value, with all that is within it.
    #[inline]
    pub(super) fn value(&mut self) -> Option<&'a [u8]> {
        let (text, mut at, mut depth) = (self.rest, 0, 0_usize);
        loop {
            match *text.get(at)? {
                b'"' => at = string_end(text, at)?,
                b',' | b'}' if depth == 0 => return self.rest.split_off(..at),
                b'{' | b'[' => (at, depth) = (at + 1, depth + 1),
                b'}' | b']' => (at, depth) = (at + 1, depth.checked_sub(1)?),
                _ => at += 1,
            }
        }
    }
}

/// Where the string ends whose first quote is at `start`.
#[inline]
fn string_end(text: &[u8], start: usize) -> Option<usize> {
    let mut at = start + 1;
    loop {
        at += text.get(at..)?.iter().position(|byte| matches!(byte, b'"' | b'\\'))?;
        if text[at] == b'"' {
            return Some(at + 1);
        }
        at += 2;
    }
}

/// The name that a key stands for. Keys that differ only in their escapes have the same.
#[inline]
pub(super) fn name_of(key: &[u8]) -> Cow<'_, [u8]> {
    let within_quotes = &key[1..key.len() - 1];
    if within_quotes.iter().all(|byte| *byte != b'\\') {
        return within_quotes.into();
    }
    serde_json::from_slice::<String>(key).map_or(key.into(), |name| name.into_bytes().into())
}
