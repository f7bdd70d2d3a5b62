//! An event as other protocols carry it: attributes that are text, and data that is bytes.

use std::borrow::Cow;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use millrace_protocol::ApiError;

use crate::binary::{push_bytes, push_data, push_name, push_text};
use crate::member::is_data;
use crate::validate::is_json;
use crate::{EventBuf, Json, Parser, Value, invalid};

/// The attributes and data of an event or of a [`Frame`](crate::Frame).
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Parts<'a> {
    /// The attributes' names and values, in order.
    pub attributes: Vec<(Cow<'a, str>, Cow<'a, str>)>,
    /// The data, if there is any.
    pub data: Option<Cow<'a, [u8]>>,
}

impl<'a> Parts<'a> {
    /// Splits the JSON of a validated event into its parts.
    pub fn of(parser: &'a mut Parser, event: &'a [u8]) -> Result<Self, ApiError> {
        let damaged = || invalid("not a CloudEvent");
        let text = |value: Json<'a>| value.as_str().unwrap_or(value.raw().into());
        let (mut parts, mut data) = (Self::default(), None);
        for (name, value) in parser.parse(event)?.members().ok_or_else(damaged)? {
            let name = name.as_str().unwrap_or_default();
            match &*name {
                "data" => data = Some(value),
                "data_base64" => {
                    parts.data = Some(STANDARD.decode(&*text(value)).map_err(|_| damaged())?.into())
                }
                _ => parts.attributes.push((name, text(value))),
            }
        }
        match data {
            Some(data) if parts.get("datacontenttype").is_none_or(is_json) => {
                parts.data = Some(data.raw().as_bytes().into())
            }
            Some(data) if !data.is_null() => parts.data = Some(into_bytes(text(data))),
            _ => {}
        }
        Ok(parts)
    }

    /// The last value under this name.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.attributes.iter().rfind(|(found, _)| found == name).map(|(_, value)| &**value)
    }

    /// The data, which is empty if there is none.
    pub fn bytes(&self) -> &[u8] {
        self.data.as_deref().unwrap_or_default()
    }

    /// Builds an event whose JSON has at most `bytes_max`.
    pub fn to_event(&self, parser: &mut Parser, bytes_max: usize) -> Result<EventBuf, ApiError> {
        let attributes = self.attributes.iter().map(|(name, value)| (&**name, Value::Text(value)));
        EventBuf::from_parts(parser, attributes, self.bytes(), bytes_max)
    }
}

/// Converts text to its bytes without copying them.
pub fn into_bytes(text: Cow<'_, str>) -> Cow<'_, [u8]> {
    match text {
        Cow::Borrowed(text) => text.as_bytes().into(),
        Cow::Owned(text) => text.into_bytes().into(),
    }
}

impl EventBuf {
    /// Builds and validates an event. Names may be in any letter case, and the last value of a
    /// repeated name wins.
    pub fn from_parts<'a>(
        parser: &mut Parser,
        attributes: impl IntoIterator<Item = (&'a str, Value<'a>)>,
        data: &[u8],
        bytes_max: usize,
    ) -> Result<Self, ApiError> {
        let lower = |(name, value): (&str, _)| (name.to_ascii_lowercase(), value);
        let attributes: indexmap::IndexMap<_, _> = attributes.into_iter().map(lower).collect();
        let mut head = String::with_capacity(data.len() + 256);
        for (name, value) in &attributes {
            match *value {
                _ if is_data(name) => return Err(invalid(format!("{name} is no attribute"))),
                Value::Text(text) => push_text(&mut head, name, text),
                Value::Integer(_) | Value::Boolean(_) => {
                    push_name(&mut head, name);
                    head.push_str(&value.to_text());
                }
            }
        }
        let finish = |parser: &mut Parser, mut json: String| {
            json.push_str(if json.is_empty() { "{}" } else { "}" });
            Self::new(parser.parse(json.as_bytes())?, bytes_max)
        };
        if data.is_empty() {
            return finish(parser, head);
        }
        let content_type = attributes.get("datacontenttype").map(|value| value.to_text());
        let mut json = head.clone();
        let readable = push_data(&mut json, parser, content_type.as_deref(), data);
        // Data that does not match its type, or is too large as a string, may still fit as base64.
        readable.and_then(|()| finish(parser, json)).or_else(|_| {
            push_bytes(&mut head, data);
            finish(parser, head)
        })
    }
}
