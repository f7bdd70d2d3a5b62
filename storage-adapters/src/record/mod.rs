//! Events as a backend's records, which have a key, a value and headers.
//!
//! Events are written in one configured [`Format`]. All formats are read, and a record in none of
//! them is wrapped in an event.

mod headers;
mod read;
#[cfg(test)]
mod tests;
mod write;

use std::borrow::Cow;
use std::str::FromStr;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC};
pub use read::{Reader, RecordMetadata};
pub use write::Writer;

const CONTENT_TYPE: &str = "content-type";
const STRUCTURED_TYPE: &str = "application/cloudevents+json";
const ATTRIBUTE_PREFIX: &str = "ce_";
const NOT_IN_A_PATH: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'_').remove(b'-');

/// How an event is laid out in a record.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Format {
    /// The CloudEvents Kafka binding's structured mode: the value is the event's JSON.
    #[default]
    Structured,
    /// The binding's binary mode: the value is the data, and each attribute is a header.
    Binary,
    /// The value is EventMesh's frame.
    EventMesh,
}

impl FromStr for Format {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name {
            "structured" => Ok(Self::Structured),
            "binary" => Ok(Self::Binary),
            "eventmesh" => Ok(Self::EventMesh),
            _ => Err("must be structured, binary or eventmesh"),
        }
    }
}

/// A name and its value.
pub type Header<'a> = (Cow<'a, str>, Cow<'a, [u8]>);

/// A header as any producer may write it: its name need not be text, and it may have no value.
pub type RawHeader<'a> = (&'a [u8], Option<&'a [u8]>);

/// What a backend stores.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Record<'a> {
    /// The key, which chooses the partition.
    pub key: Option<Cow<'a, [u8]>>,
    /// The value, which is `None` for a tombstone.
    pub value: Option<Cow<'a, [u8]>>,
    /// The headers in order. A name may repeat.
    pub headers: Vec<Header<'a>>,
}

fn is_structured(content_type: &[u8]) -> bool {
    let start = content_type.get(..STRUCTURED_TYPE.len());
    start.is_some_and(|start| start.eq_ignore_ascii_case(STRUCTURED_TYPE.as_bytes()))
}
