//! Converts an event to a record.

use std::borrow::Cow;

use millrace_core::{Frame, FrameKind, Parser, Parts, into_bytes};

use super::{
    ATTRIBUTE_PREFIX, CONTENT_TYPE, Format, Header, Record, STRUCTURED_TYPE, is_structured,
};
use crate::{BackendError, OutgoingEvent};

/// Converts events to records of one format.
pub struct Writer {
    format: Format,
    parser: Parser,
    /// Holds the data of an event in JSON form, where that has to be decoded.
    data: Vec<u8>,
}

impl Writer {
    /// Creates a writer. Keep it for many events, since it reuses its buffers.
    pub fn new(format: Format) -> Self {
        Self { format, parser: Parser::default(), data: Vec::new() }
    }

    /// Converts an event. Fails only if EventMesh's frame cannot hold it.
    pub fn write<'a>(&'a mut self, event: &'a OutgoingEvent) -> Result<Record<'a>, BackendError> {
        let (value, headers) = match self.format {
            Format::Structured => {
                let header = (CONTENT_TYPE.into(), STRUCTURED_TYPE.as_bytes().into());
                (Some(into_bytes(event.view().json())), vec![header])
            }
            Format::Binary => {
                let Parts { attributes, data } =
                    Parts::of(event.view(), &mut self.parser, &mut self.data);
                // Compaction deletes the key of a record that has no value.
                let value = data.or_else(|| (!is_deletion(event)).then(Cow::default));
                (value, attributes.into_iter().map(to_header).collect())
            }
            Format::EventMesh => {
                let parts = Parts::of(event.view(), &mut self.parser, &mut self.data);
                (Some(Frame::new(FrameKind::Event, parts).encode()?.into()), Vec::new())
            }
        };
        Ok(Record { key: event.key().map(into_bytes), value, headers })
    }
}

fn is_deletion(event: &OutgoingEvent) -> bool {
    event.attribute("emdelete").is_some_and(|flag| flag.to_text().eq_ignore_ascii_case("true"))
}

fn to_header<'a>((name, value): (Cow<'a, str>, Cow<'a, str>)) -> Header<'a> {
    let value = into_bytes(value);
    match &*name {
        // In the `content-type` header, this type would make a reader take the data for the whole
        // event.
        "datacontenttype" if !is_structured(&value) => (CONTENT_TYPE.into(), value),
        name => ([ATTRIBUTE_PREFIX, name].concat().into(), value),
    }
}
