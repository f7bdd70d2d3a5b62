//! Attributes that are written out in full, and an event that is made only of such.

use super::wire::{Malformed, Reader, put_bytes, put_signed};
use crate::{Data, Encoding, Value};

const TEXT: u8 = 0;
const INTEGER: u8 = 1;
const FALSE: u8 = 2;
const TRUE: u8 = 3;

/// Any number of attributes, as they are on the wire. The bytes are known to be well formed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AttributeList<'a>(pub(super) &'a [u8]);

impl<'a> AttributeList<'a> {
    pub(super) fn read(bytes: &'a [u8]) -> Result<Self, Malformed> {
        let mut rest = Reader(bytes);
        while !rest.0.is_empty() {
            read_attribute(&mut rest)?;
        }
        Ok(Self(bytes))
    }

    /// Every attribute, with its name.
    #[inline]
    pub fn iter(self) -> impl Iterator<Item = (&'a str, Value<'a>)> + Clone {
        let mut rest = Reader(self.0);
        std::iter::from_fn(move || read_attribute(&mut rest).ok())
    }

    /// The attribute of this name.
    pub fn get(self, name: &str) -> Option<Value<'a>> {
        self.iter().find_map(|(found, value)| (found == name).then_some(value))
    }

    /// The size of the list on the wire.
    #[inline]
    pub fn bytes(self) -> usize {
        self.0.len()
    }
}

#[inline]
fn read_attribute<'a>(rest: &mut Reader<'a>) -> Result<(&'a str, Value<'a>), Malformed> {
    let too_large = |_| Malformed("an attribute's integer has more than 32 bits");
    let name = rest.text()?;
    let value = match rest.byte()? {
        TEXT => Value::Text(rest.text()?),
        INTEGER => Value::Integer(rest.signed()?.try_into().map_err(too_large)?),
        FALSE => Value::Boolean(false),
        TRUE => Value::Boolean(true),
        _ => return Err(Malformed("an attribute's value is of no known type")),
    };
    Ok((name, value))
}

/// An [`AttributeList`] that owns its bytes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AttributeListBuf(Vec<u8>);

impl AttributeListBuf {
    /// Adds an attribute.
    #[inline]
    pub fn push(&mut self, name: &str, value: Value<'_>) {
        let out = &mut self.0;
        put_bytes(out, name.as_bytes());
        match value {
            Value::Text(text) => {
                out.push(TEXT);
                put_bytes(out, text.as_bytes());
            }
            Value::Integer(integer) => {
                out.push(INTEGER);
                put_signed(out, integer.into());
            }
            Value::Boolean(boolean) => out.push(if boolean { TRUE } else { FALSE }),
        }
    }

    /// Adds all attributes of a list.
    pub fn append(&mut self, list: AttributeList<'_>) {
        self.0.extend_from_slice(list.0);
    }

    /// Removes all attributes, and keeps the memory.
    #[inline]
    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// Borrows the list.
    #[inline]
    pub fn as_list(&self) -> AttributeList<'_> {
        AttributeList(&self.0)
    }
}

impl<'a> FromIterator<(&'a str, Value<'a>)> for AttributeListBuf {
    fn from_iter<I: IntoIterator<Item = (&'a str, Value<'a>)>>(attributes: I) -> Self {
        let mut list = Self::default();
        attributes.into_iter().for_each(|(name, value)| list.push(name, value));
        list
    }
}

/// An event that refers to nothing else on its connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WholeEvent<'a> {
    /// All of its attributes.
    pub attributes: AttributeList<'a>,
    /// Its data.
    pub data: Data<'a>,
}

impl<'a> WholeEvent<'a> {
    /// Reads an event that takes all of `bytes`.
    pub fn read(bytes: &'a [u8]) -> Result<Self, Malformed> {
        let mut rest = Reader(bytes);
        let attributes = AttributeList::read(rest.bytes()?)?;
        match (rest.byte()?, rest.rest()) {
            (0, [_, ..]) | (4.., _) => Err(Malformed("an event's data is of no known encoding")),
            (bits, bytes) => {
                Ok(Self { attributes, data: Data { encoding: Encoding::from_bits(bits), bytes } })
            }
        }
    }

    /// Appends the event.
    pub fn write(&self, out: &mut Vec<u8>) {
        put_bytes(out, self.attributes.0);
        out.push(self.data.encoding as u8);
        out.extend_from_slice(self.data.bytes);
    }
}
