//! Makes a record of an event.

use std::borrow::Cow;

use millrace_core::{Frame, FrameKind, Parser, Parts, into_bytes};

use super::{
    ATTRIBUTE_PREFIX, CONTENT_TYPE, Format, Header, Record, STRUCTURED_TYPE, is_structured,
};
use crate::{Fault, Outgoing};

/// Makes records in one format.
pub struct Writer {
    format: Format,
    parser: Parser,
}

impl Writer {
    /// Keep it, since it reuses its buffers.
    pub fn new(format: Format) -> Self {
        Self { format, parser: Parser::default() }
    }

    /// Fails only for an event that EventMesh's frame cannot hold.
    pub fn write<'a>(&'a mut self, event: &'a Outgoing) -> Result<Record<'a>, Fault> {
        let (value, headers) = match self.format {
            Format::Structured => {
                let header = (CONTENT_TYPE.into(), STRUCTURED_TYPE.as_bytes().into());
                (Some(event.json().as_bytes().into()), vec![header])
            }
            Format::Binary => {
                let Parts { attributes, data } =
                    Parts::of(&mut self.parser, event.json().as_bytes())?;
                // Compaction deletes the key of a record that has no value.
                let value = data.or_else(|| (!is_deletion(event)).then(Cow::default));
                (value, attributes.into_iter().map(to_header).collect())
            }
            Format::EventMesh => {
                let parts = Parts::of(&mut self.parser, event.json().as_bytes())?;
                (Some(Frame::new(FrameKind::Event, parts).encode()?.into()), Vec::new())
            }
        };
        Ok(Record { key: event.key().map(into_bytes), value, headers })
    }
}

fn is_deletion(event: &Outgoing) -> bool {
    event.attribute("emdelete").is_some_and(|flag| flag.to_text().eq_ignore_ascii_case("true"))
}

fn to_header<'a>((name, value): (Cow<'a, str>, Cow<'a, str>)) -> Header<'a> {
    let value = into_bytes(value);
    match &*name {
        // In its usual header, this type would make the data pass for the event.
        "datacontenttype" if !is_structured(&value) => (CONTENT_TYPE.into(), value),
        name => ([ATTRIBUTE_PREFIX, name].concat().into(), value),
    }
}
