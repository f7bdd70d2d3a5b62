//! An event's table of attributes, which finds each one in the event's text without parsing.
//!
//! The log stores [`Attribute`] as it is, so its fields, their order and its kinds are fixed.

use std::ops::Range;

use rkyv::bytecheck::CheckBytes;
use rkyv::rend::{u16_le, u32_le};
use rkyv::{Archive, Portable, Serialize};

use crate::Value;

/// Points to an attribute's name and value in an event's text.
#[derive(Archive, Serialize, Portable, CheckBytes, Clone, Copy, Debug, PartialEq, Eq)]
#[rkyv(as = Self)]
#[bytecheck(crate = rkyv::bytecheck)]
#[repr(C)]
pub struct Attribute {
    name_at: u32_le,
    /// For a string, where it starts. For any other kind, the value itself.
    value: u32_le,
    value_len: u16_le,
    name_len: u8,
    kind: u8,
}

const _: () = assert!(size_of::<Attribute>() == 12);

impl Attribute {
    /// The longest name that the table can hold.
    pub const NAME_BYTES_MAX: usize = u8::MAX as usize;
    /// The longest value that the table can hold.
    pub const VALUE_BYTES_MAX: usize = u16::MAX as usize;

    const TEXT: u8 = 0;
    const INTEGER: u8 = 1;
    const BOOLEAN: u8 = 2;

    /// An attribute with this value. If that is a string, it starts at `value_at` in the text.
    #[inline]
    pub fn new(name: Range<usize>, value: Value<'_>, value_at: usize) -> Self {
        let (kind, value, value_len) = match value {
            Value::Text(text) => (Self::TEXT, value_at as u32, text.len()),
            Value::Integer(integer) => (Self::INTEGER, integer.cast_unsigned(), 0),
            Value::Boolean(boolean) => (Self::BOOLEAN, boolean.into(), 0),
        };
        Self {
            name_at: (name.start as u32).into(),
            value: value.into(),
            value_len: u16::try_from(value_len).expect("the caller checked VALUE_BYTES_MAX").into(),
            name_len: name.len().try_into().expect("the caller checked NAME_BYTES_MAX"),
            kind,
        }
    }

    #[inline]
    pub(crate) fn name(self, text: &str) -> &str {
        part(text, self.name_at, self.name_len.into())
    }

    /// Most names differ in length, and need no comparison.
    #[inline]
    fn is_named(self, text: &str, name: &str) -> bool {
        let at = self.name_at.to_native() as usize;
        usize::from(self.name_len) == name.len()
            && text.as_bytes().get(at..at + name.len()) == Some(name.as_bytes())
    }

    /// Where its member ends in the event's JSON, with which `text` begins. For an attribute that has
    /// escapes there, the result lies beyond the JSON.
    #[inline]
    pub(crate) fn end_in_json(self, text: &str) -> Option<usize> {
        if self.kind == Self::TEXT {
            return Some(
                self.value.to_native() as usize + usize::from(self.value_len.to_native()) + 1,
            );
        }
        let name_end = self.name_at.to_native() as usize + usize::from(self.name_len);
        Some(name_end + text.get(name_end..)?.find(',')?)
    }

    #[inline]
    fn value(self, text: &str) -> Value<'_> {
        match self.kind {
            Self::INTEGER => Value::Integer(self.value.to_native().cast_signed()),
            Self::BOOLEAN => Value::Boolean(self.value != 0),
            _ => Value::Text(part(text, self.value, self.value_len.to_native().into())),
        }
    }
}

#[inline]
fn part(text: &str, at: u32_le, len: usize) -> &str {
    let at = at.to_native() as usize;
    text.get(at..at + len).unwrap_or_default()
}

/// Some attributes: a table, and the text that it points into.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Attributes<'a> {
    /// The names and the string values, in any order and with anything between them.
    pub text: &'a str,
    /// One entry for each attribute.
    pub table: &'a [Attribute],
}

impl<'a> Attributes<'a> {
    /// The attribute of this name.
    #[inline]
    pub fn get(self, name: &str) -> Option<Value<'a>> {
        let found = self.table.iter().find(|attribute| attribute.is_named(self.text, name))?;
        Some(found.value(self.text))
    }

    /// Every attribute, with its name.
    #[inline]
    pub fn iter(self) -> impl Iterator<Item = (&'a str, Value<'a>)> + Clone {
        self.table.iter().map(move |it| (it.name(self.text), it.value(self.text)))
    }

    /// The size of the text and the table.
    #[inline]
    pub fn bytes(self) -> usize {
        self.text.len() + size_of_val(self.table)
    }
}

/// Whether an attribute is one that the broker keeps beside an event, and sends to no reader.
#[inline]
pub(crate) fn is_hidden(name: &str) -> bool {
    name.starts_with('@')
}
