//! [`EventBuf`], and the builder that writes its JSON and its attribute table.
//!
//! From a valid event, only white space between tokens and `null` attributes are removed.

mod binary;
mod json;
mod login;
mod parts;
mod repair;
mod rules;
#[cfg(test)]
mod tests;
mod timestamp;

use std::borrow::Cow;
use std::fmt::Write;
use std::ops::Range;

pub use json::{Json, Parser};
pub use login::is_login;
use millrace_wal::{Attribute, Value};
pub use parts::{Parts, into_bytes};
pub(crate) use rules::{expiry_ms, flag, invalid, subject_of};
pub use rules::{is_json, parse_time};

use crate::{ApiError, ErrorCode};

/// The most events in one batch.
pub const BATCH_EVENTS_MAX: usize = 100_000;

/// A validated CloudEvent that is ready for the log: its JSON on one line, and a table of its
/// attributes.
#[derive(Clone, Debug)]
pub struct EventBuf {
    /// The JSON, followed by the unescaped form of any attribute name or value that has escapes.
    pub(crate) text: String,
    /// How much of `text` is the JSON.
    pub(crate) json_len: usize,
    /// Where each attribute lies in `text`.
    pub(crate) attributes: Vec<Attribute>,
    pub(crate) is_repaired: bool,
}

impl EventBuf {
    /// Validates an event in the CloudEvents JSON format, of at most `bytes_max`. An invalid event
    /// is repaired if its meaning is unambiguous.
    pub fn new(event: Json<'_>, bytes_max: usize) -> Result<Self, ApiError> {
        Self::valid(event, bytes_max).or_else(|error| Self::repaired(event, bytes_max, error))
    }

    #[cold]
    fn repaired(event: Json<'_>, bytes_max: usize, error: ApiError) -> Result<Self, ApiError> {
        if error.code != ErrorCode::InvalidEvent {
            return Err(error);
        }
        let json = repair::repair(event)?.ok_or(error)?;
        let event = Self::valid(Parser::default().parse(json.as_bytes())?, bytes_max)?;
        Ok(Self { is_repaired: true, ..event })
    }

    fn valid(event: Json<'_>, bytes_max: usize) -> Result<Self, ApiError> {
        let members = event.members().ok_or_else(|| invalid("an event must be a JSON object"))?;
        let mut builder = Builder::new(event.raw().len());
        let mut checker = rules::Checker::default();
        for (key, value) in members {
            let member = Member::new(key, value);
            if checker.check(&member)? {
                builder.push(&member);
            }
        }
        let event = builder.finish();
        if event.json_len > bytes_max {
            let message =
                format!("the event is larger than millrace.message.size.max, {bytes_max} bytes");
            return Err(ApiError::new(ErrorCode::TooLarge, message));
        }
        checker.finish(&event)?;
        Ok(event)
    }

    /// Validates an array of events, each of at most `bytes_max`.
    pub fn batch(events: Json<'_>, bytes_max: usize) -> Result<Vec<Self>, ApiError> {
        let events =
            events.elements().ok_or_else(|| invalid("a batch must be a JSON array of events"))?;
        let check = |(index, event)| {
            if index == BATCH_EVENTS_MAX {
                return Err(ApiError::new(
                    ErrorCode::TooLarge,
                    format!("a batch may have {BATCH_EVENTS_MAX} events"),
                ));
            }
            Self::new(event, bytes_max).map_err(|error| {
                ApiError::new(error.code, format!("event at index {index}: {error}"))
            })
        };
        events.enumerate().map(check).collect()
    }

    /// The event on one line.
    pub fn json(&self) -> &str {
        &self.text[..self.json_len]
    }

    /// Whether the event was invalid as it was sent, and has been rewritten.
    pub fn is_repaired(&self) -> bool {
        self.is_repaired
    }

    /// The value of an attribute that is a string.
    pub fn text_attribute(&self, name: &str) -> Option<&str> {
        match self.attribute(name)? {
            Value::Text(text) => Some(text),
            Value::Integer(_) | Value::Boolean(_) => None,
        }
    }

    /// Every attribute, with its name.
    pub(crate) fn attributes(&self) -> impl Iterator<Item = (&str, Value<'_>)> {
        self.attributes.iter().map(|it| (it.name(&self.text), it.value(&self.text)))
    }

    /// The attribute of this name.
    pub fn attribute(&self, name: &str) -> Option<Value<'_>> {
        let found =
            self.attributes.iter().find(|attribute| attribute.is_named(&self.text, name))?;
        Some(found.value(&self.text))
    }

    /// The event's subject, or an empty string if it has none.
    pub fn subject(&self) -> &str {
        self.text_attribute("subject").unwrap_or_default()
    }

    /// Adds string extensions, replacing any with the same names.
    pub fn extend(&mut self, parser: &mut Parser, extensions: &[(&str, &str)]) {
        let extensions: Vec<_> =
            extensions.iter().map(|&(name, it)| (name, Value::Text(it))).collect();
        let (extended, _) = Self::extended(parser, self.json(), &extensions);
        *self = Self { is_repaired: self.is_repaired, ..extended };
    }

    /// Removes the extensions with these names.
    pub fn remove(&mut self, parser: &mut Parser, names: &[&str]) {
        let rest = Builder::copy(parser, self.json(), |name| !names.contains(&name)).finish();
        *self = Self { is_repaired: self.is_repaired, ..rest };
    }

    /// Copies the JSON of an event that was validated before, and appends `extensions`, which
    /// replace any with the same names. Also returns where in the JSON they start.
    pub(crate) fn extended(
        parser: &mut Parser,
        json: &str,
        extensions: &[(&str, Value<'_>)],
    ) -> (Self, usize) {
        let is_kept = |old: &str| extensions.iter().all(|(name, _)| *name != old);
        let mut builder = Builder::copy(parser, json, is_kept);
        let original_len = builder.json.len();
        for (name, value) in extensions {
            builder.push_extension(name, *value);
        }
        (builder.finish(), original_len)
    }
}

/// One member of an event's object.
struct Member<'a> {
    key: Json<'a>,
    name: Cow<'a, str>,
    json: Json<'a>,
    /// The content of an attribute that is a string.
    text: Option<Cow<'a, str>>,
}

impl<'a> Member<'a> {
    fn new(key: Json<'a>, json: Json<'a>) -> Self {
        let name = key.as_str().unwrap_or_default();
        let text = if is_data(&name) { None } else { json.as_str() };
        Self { key, name, json, text }
    }

    /// Returns `None` for the data, and for a value of a type that no attribute can have.
    fn value(&self) -> Option<Value<'_>> {
        match (&self.text, self.json.raw()) {
            (Some(text), _) => Some(Value::Text(text)),
            _ if is_data(&self.name) => None,
            (None, "true") => Some(Value::Boolean(true)),
            (None, "false") => Some(Value::Boolean(false)),
            (None, number) => number.parse().ok().map(Value::Integer),
        }
    }
}

fn is_data(name: &str) -> bool {
    matches!(name, "data" | "data_base64")
}

struct Builder {
    json: String,
    attributes: Vec<Attribute>,
    /// Attributes with escapes, whose unescaped text is appended once the JSON is complete.
    escaped: Vec<(String, EscapedValue)>,
}

enum EscapedValue {
    Text(String),
    Other(Value<'static>),
}

impl Builder {
    fn new(capacity: usize) -> Self {
        Self {
            json: String::with_capacity(capacity),
            attributes: Vec::with_capacity(8),
            escaped: Vec::new(),
        }
    }

    /// Starts with some of the members of an event that was checked before.
    fn copy(parser: &mut Parser, json: &str, is_kept: impl Fn(&str) -> bool) -> Self {
        let mut builder = Self::new(json.len() + 256);
        let members =
            parser.parse(json.as_bytes()).ok().and_then(Json::members).into_iter().flatten();
        for member in members.map(|(key, value)| Member::new(key, value)) {
            if is_kept(&member.name) {
                builder.push(&member);
            }
        }
        builder
    }

    fn push(&mut self, member: &Member<'_>) {
        let key = self.append(|json| json.push_str(member.key.raw()), self.separator());
        let written = self.append(|json| member.json.write_compact(json), ':');
        if let Some(value) = member.value() {
            self.index(&member.name, key, value, written);
        }
    }

    fn push_extension(&mut self, name: &str, value: Value<'_>) {
        let write = |value: serde_json::Value| move |json: &mut String| _ = write!(json, "{value}");
        let key = self.append(write(name.into()), self.separator());
        let json = match value {
            Value::Text(text) => text.into(),
            Value::Integer(integer) => integer.into(),
            Value::Boolean(boolean) => boolean.into(),
        };
        let written = self.append(write(json), ':');
        self.index(name, key, value, written);
    }

    fn separator(&self) -> char {
        if self.json.is_empty() { '{' } else { ',' }
    }

    /// Writes a separator and a token. Returns the token's range without its first and last byte,
    /// which for a string are the quotes.
    fn append(&mut self, write: impl FnOnce(&mut String), after: char) -> Range<usize> {
        self.json.push(after);
        let start = self.json.len();
        write(&mut self.json);
        start + 1..self.json.len() - 1
    }

    fn index(
        &mut self,
        name: &str,
        name_at: Range<usize>,
        value: Value<'_>,
        value_at: Range<usize>,
    ) {
        // Every escape is longer than what it stands for.
        let is_plain = name_at.len() == name.len()
            && !matches!(value, Value::Text(text) if text.len() != value_at.len());
        if is_plain {
            self.attributes.push(attribute(name_at, value, value_at));
            return;
        }
        let value = match value {
            Value::Text(text) => EscapedValue::Text(text.to_owned()),
            Value::Integer(integer) => EscapedValue::Other(Value::Integer(integer)),
            Value::Boolean(boolean) => EscapedValue::Other(Value::Boolean(boolean)),
        };
        self.escaped.push((name.to_owned(), value));
    }

    fn finish(self) -> EventBuf {
        let Self { json: mut text, mut attributes, escaped } = self;
        text.push('}');
        let json_len = text.len();
        for (name, value) in escaped {
            let mut append = |part: &str| {
                text.push_str(part);
                text.len() - part.len()..text.len()
            };
            attributes.push(match &value {
                EscapedValue::Text(value) => {
                    attribute(append(&name), Value::Text(value), append(value))
                }
                EscapedValue::Other(value) => attribute(append(&name), *value, 0..0),
            });
        }
        EventBuf { text, json_len, attributes, is_repaired: false }
    }
}

fn attribute(name_at: Range<usize>, value: Value<'_>, value_at: Range<usize>) -> Attribute {
    match value {
        Value::Text(_) => Attribute::text(name_at, value_at),
        Value::Integer(integer) => Attribute::integer(name_at, integer),
        Value::Boolean(boolean) => Attribute::boolean(name_at, boolean),
    }
}
