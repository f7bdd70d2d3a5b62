//! An event's table of attributes, which finds each one in the event's text without parsing.
//!
//! The log stores [`Attribute`] as it is, so its fields, their order and its kinds are fixed.

use std::borrow::Cow;
use std::ops::Range;

use rkyv::{Archive, Serialize};

/// The value of an attribute.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Value<'a> {
    /// A string, without JSON's escapes.
    Text(&'a str),
    /// CloudEvents integers have 32 bits.
    Integer(i32),
    /// `true` or `false`.
    Boolean(bool),
}

impl<'a> Value<'a> {
    /// The canonical string that CloudEvents defines for the value.
    pub fn to_text(self) -> Cow<'a, str> {
        match self {
            Self::Text(text) => text.into(),
            Self::Integer(integer) => integer.to_string().into(),
            Self::Boolean(boolean) => boolean.to_string().into(),
        }
    }

    /// Reads a number that is not negative, such as `emttl`. It may be written as a string.
    #[inline]
    pub fn to_u64(self) -> Option<u64> {
        match self {
            Self::Integer(integer) => integer.try_into().ok(),
            Self::Text(text) => text.parse().ok(),
            Self::Boolean(_) => None,
        }
    }

    /// Reads a flag, such as `emretain`. It may be written as a string in any letter case.
    #[inline]
    pub fn to_bool(self) -> Option<bool> {
        match self {
            Self::Boolean(flag) => Some(flag),
            Self::Text(text) if text.eq_ignore_ascii_case("true") => Some(true),
            Self::Text(text) if text.eq_ignore_ascii_case("false") => Some(false),
            Self::Text(_) | Self::Integer(_) => None,
        }
    }
}

/// Points to an attribute's name and value in an event's text.
#[derive(Archive, Serialize, Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attribute {
    name_at: u32,
    /// For a string, where it starts. For any other kind, the value itself.
    value: u32,
    value_len: u16,
    name_len: u8,
    kind: u8,
}

const _: () = assert!(size_of::<ArchivedAttribute>() == 12);

impl Attribute {
    /// The longest name that the table can hold.
    pub const NAME_BYTES_MAX: usize = u8::MAX as usize;
    /// The longest value that the table can hold.
    pub const VALUE_BYTES_MAX: usize = u16::MAX as usize;

    const TEXT: u8 = 0;
    const INTEGER: u8 = 1;
    const BOOLEAN: u8 = 2;

    /// An attribute whose value is the given part of the text.
    pub fn text(name: Range<usize>, value: Range<usize>) -> Self {
        let value_len = value.len().try_into().expect("the caller checked VALUE_BYTES_MAX");
        Self { value_len, ..Self::new(name, Self::TEXT, value.start as u32) }
    }

    /// An attribute whose value is an integer.
    pub fn integer(name: Range<usize>, value: i32) -> Self {
        Self::new(name, Self::INTEGER, value.cast_unsigned())
    }

    /// An attribute whose value is a boolean.
    pub fn boolean(name: Range<usize>, value: bool) -> Self {
        Self::new(name, Self::BOOLEAN, value.into())
    }

    fn new(name: Range<usize>, kind: u8, value: u32) -> Self {
        let name_len = name.len().try_into().expect("the caller checked NAME_BYTES_MAX");
        Self { name_at: name.start as u32, value, value_len: 0, name_len, kind }
    }

    /// Reads the name from its event's text.
    #[inline]
    pub fn name(self, text: &str) -> &str {
        part(text, self.name_at, self.name_len.into())
    }

    /// Whether the attribute has this name. Most names differ in length, and need no comparison.
    #[inline]
    pub fn is_named(self, text: &str, name: &str) -> bool {
        usize::from(self.name_len) == name.len() && self.name(text) == name
    }

    /// Reads the value from its event's text.
    #[inline]
    pub fn value(self, text: &str) -> Value<'_> {
        match self.kind {
            Self::INTEGER => Value::Integer(self.value.cast_signed()),
            Self::BOOLEAN => Value::Boolean(self.value != 0),
            _ => Value::Text(part(text, self.value, self.value_len.into())),
        }
    }
}

#[inline]
fn part(text: &str, at: u32, len: usize) -> &str {
    text.get(at as usize..at as usize + len).unwrap_or_default()
}

impl From<&ArchivedAttribute> for Attribute {
    #[inline]
    fn from(stored: &ArchivedAttribute) -> Self {
        Self {
            name_at: stored.name_at.into(),
            value: stored.value.into(),
            value_len: stored.value_len.into(),
            name_len: stored.name_len,
            kind: stored.kind,
        }
    }
}
