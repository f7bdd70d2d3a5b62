//! Makes a record of an event.

use std::borrow::Cow;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use millrace_core::{Json, Parser};

use super::{
    ATTRIBUTE_PREFIX, CONTENT_TYPE, Format, Header, Record, STRUCTURED_TYPE, frame, is_structured,
};
use crate::{Fault, FaultKind, Outgoing};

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
                let Parts { attributes, data } = Parts::of(&mut self.parser, event)?;
                // Compaction deletes the key of a record that has no value.
                let value = data.or_else(|| (!is_deletion(event)).then(Cow::default));
                (value, attributes.into_iter().map(to_header).collect())
            }
            Format::EventMesh => {
                let Parts { attributes, data } = Parts::of(&mut self.parser, event)?;
                (Some(frame::encode(&attributes, &data.unwrap_or_default())?.into()), Vec::new())
            }
        };
        Ok(Record { key: event.key().map(into_bytes), value, headers })
    }
}

/// An event's attributes as text, and its data as bytes.
struct Parts<'a> {
    attributes: Vec<Header<'a>>,
    data: Option<Cow<'a, [u8]>>,
}

impl<'a> Parts<'a> {
    fn of(parser: &'a mut Parser, event: &'a Outgoing) -> Result<Self, Fault> {
        let damaged = || Fault { kind: FaultKind::Invalid, message: "not a CloudEvent".into() };
        let members = parser.parse(event.json().as_bytes()).ok().and_then(Json::members);
        let mut parts = Self { attributes: Vec::with_capacity(8), data: None };
        for (name, value) in members.ok_or_else(damaged)? {
            let name = name.as_str().unwrap_or_default();
            let text = || into_bytes(value.as_str().unwrap_or(value.raw().into()));
            match &*name {
                "data" if has_json_data(event) => parts.data = Some(value.raw().as_bytes().into()),
                "data" => parts.data = (!value.is_null()).then(text),
                "data_base64" => {
                    parts.data = Some(STANDARD.decode(text()).map_err(|_| damaged())?.into());
                }
                _ => parts.attributes.push((name, text())),
            }
        }
        Ok(parts)
    }
}

fn has_json_data(event: &Outgoing) -> bool {
    event.attribute("datacontenttype").is_none_or(|content_type| {
        let content_type = content_type.to_text();
        let essence = content_type.split(';').next().unwrap_or_default().trim();
        essence.rsplit(['/', '+']).next().is_some_and(|format| format.eq_ignore_ascii_case("json"))
    })
}

fn is_deletion(event: &Outgoing) -> bool {
    event.attribute("emdelete").is_some_and(|flag| flag.to_text().eq_ignore_ascii_case("true"))
}

fn to_header((name, value): Header<'_>) -> Header<'_> {
    match &*name {
        // In its usual header, this type would make the data pass for the event.
        "datacontenttype" if !is_structured(&value) => (CONTENT_TYPE.into(), value),
        name => ([ATTRIBUTE_PREFIX, name].concat().into(), value),
    }
}

fn into_bytes(text: Cow<'_, str>) -> Cow<'_, [u8]> {
    match text {
        Cow::Borrowed(text) => text.as_bytes().into(),
        Cow::Owned(text) => text.into_bytes().into(),
    }
}
