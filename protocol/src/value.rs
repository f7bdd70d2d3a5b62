//! The values that an event is made of: those of its attributes, and its data.

use std::borrow::Cow;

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

/// What an event's data is. The numbers are on the wire and in the log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Encoding {
    /// The event has no data.
    #[default]
    None = 0,
    /// Any bytes. The JSON format has them in `data_base64`.
    Bytes = 1,
    /// Text in UTF-8, under a `datacontenttype` that is not JSON.
    Text = 2,
    /// One JSON value, under no `datacontenttype` or one that is JSON.
    Json = 3,
}

impl Encoding {
    /// The encoding whose number is in the two lowest bits.
    #[inline]
    pub fn from_bits(bits: u8) -> Self {
        [Self::None, Self::Bytes, Self::Text, Self::Json][usize::from(bits & 3)]
    }
}

/// An event's data.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Data<'a> {
    /// What the bytes are.
    pub encoding: Encoding,
    /// The data, without JSON's escapes or base64.
    pub bytes: &'a [u8],
}

impl<'a> Data<'a> {
    /// No data.
    pub const NONE: Self = Self { encoding: Encoding::None, bytes: &[] };

    /// Binary data.
    pub fn bytes(bytes: &'a [u8]) -> Self {
        Self { encoding: Encoding::Bytes, bytes }
    }

    /// Text that is not JSON.
    pub fn text(text: &'a str) -> Self {
        Self { encoding: Encoding::Text, bytes: text.as_bytes() }
    }

    /// The text of one JSON value.
    pub fn json(json: &'a str) -> Self {
        Self { encoding: Encoding::Json, bytes: json.as_bytes() }
    }
}
