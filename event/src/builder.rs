//! Writes an event's JSON on one line, and its attribute table along with it.

use std::fmt::Write;
use std::ops::Range;

use crate::member::Member;
use crate::{Attribute, EventBuf, Json, Parser, Value};

pub(crate) struct Builder {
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
    pub(crate) fn new(capacity: usize) -> Self {
        Self {
            json: String::with_capacity(capacity),
            attributes: Vec::with_capacity(8),
            escaped: Vec::new(),
        }
    }

    /// Starts with some of the members of an event that was validated before.
    pub(crate) fn copy(parser: &mut Parser, json: &str, is_kept: impl Fn(&str) -> bool) -> Self {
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

    pub(crate) fn push(&mut self, member: &Member<'_>) {
        let key = self.append(|json| json.push_str(member.key.raw()), self.separator());
        let written = self.append(|json| member.json.write_compact(json), ':');
        if let Some(value) = member.value() {
            self.index(&member.name, key, value, written);
        }
    }

    pub(crate) fn push_extension(&mut self, name: &str, value: Value<'_>) {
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

    /// The bytes of JSON that have been written.
    pub(crate) fn json_len(&self) -> usize {
        self.json.len()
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

    pub(crate) fn finish(self) -> EventBuf {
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
