//! An event as other protocols carry it: attributes that are text, and data that is bytes.

use std::borrow::Cow;

use millrace_protocol::ApiError;

use crate::binary::data_of;
use crate::{Data, Encoding, EventBuf, EventRef, Parser, Value};

/// The attributes and data of an event or of a [`Frame`](crate::Frame).
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Parts<'a> {
    /// The attributes' names and values, in order.
    pub attributes: Vec<(Cow<'a, str>, Cow<'a, str>)>,
    /// The data, if there is any.
    pub data: Option<Cow<'a, [u8]>>,
}

impl<'a> Parts<'a> {
    /// Splits an event into its parts. Its data may have to be decoded into `buffer`.
    pub fn of(event: EventRef<'a>, parser: &mut Parser, buffer: &'a mut Vec<u8>) -> Self {
        let attributes = event.attributes().map(|(name, value)| (name.into(), value.to_text()));
        let data = Some(event.data(parser, buffer)).filter(|it| it.encoding != Encoding::None);
        Self { attributes: attributes.collect(), data: data.map(|data| data.bytes.into()) }
    }

    /// Splits the JSON of an event into its parts.
    pub fn of_json(parser: &mut Parser, json: &[u8]) -> Result<Self, ApiError> {
        let (event, mut buffer) = (EventBuf::new(parser.parse(json)?, usize::MAX)?, Vec::new());
        let Parts { attributes, data } = Parts::of(event.view(), parser, &mut buffer);
        let owned = |text: Cow<'_, str>| Cow::Owned(text.into_owned());
        let attributes = attributes.into_iter().map(|(name, value)| (owned(name), owned(value)));
        Ok(Self { attributes: attributes.collect(), data: data.map(|it| it.into_owned().into()) })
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
        let content_type = attributes.get("datacontenttype").map(|value| value.to_text());
        let attributes = attributes.iter().map(|(name, value)| (&**name, *value));
        let readable = data_of(parser, content_type.as_deref(), data).unwrap_or(Data::bytes(data));
        let mut build = |data| Self::from_attributes(parser, attributes.clone(), data, bytes_max);
        // Data that does not match its type, or is too large as a string, may still fit as base64.
        build(readable).or_else(|error| match readable.encoding {
            Encoding::None | Encoding::Bytes => Err(error),
            Encoding::Text | Encoding::Json => build(Data::bytes(data)),
        })
    }
}
