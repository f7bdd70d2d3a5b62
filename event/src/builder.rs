//! Writes an event's JSON on one line, and its attribute table along with it.

use std::ops::Range;

use crate::buffers::{Boundary, Buffers};
use crate::member::Member;
use crate::{Attribute, Json, Parser, Value, render};

pub(crate) struct Builder<'a> {
    out: &'a mut Buffers,
    start: Boundary,
    /// Where the JSON begins in the buffer's text.
    text_start: usize,
    /// If the JSON has been copied whole, where it begins in its document.
    copied_from: Option<usize>,
    /// Attributes with escapes, whose unescaped text is appended once the JSON is complete.
    escaped: Vec<(String, EscapedValue)>,
}

enum EscapedValue {
    Text(String),
    Other(Value<'static>),
}

impl<'a> Builder<'a> {
    #[inline]
    pub(crate) fn new(out: &'a mut Buffers) -> Self {
        let (start, text_start) = (out.end(), out.text.len());
        Self { out, start, text_start, copied_from: None, escaped: Vec::new() }
    }

    /// Copies an event that needs no change. All its members must still be pushed.
    #[inline]
    pub(crate) fn copy_whole(&mut self, event: Json<'_>) {
        self.out.text.push_str(event.raw());
        self.copied_from = Some(event.span().start);
    }

    /// Pushes some of the members of an event that was validated before.
    pub(crate) fn copy_some(
        &mut self,
        parser: &mut Parser,
        json: &str,
        is_kept: impl Fn(&str) -> bool,
    ) {
        let members = parser.parse_str(json).ok().and_then(Json::members).into_iter().flatten();
        for member in members.map(|(key, value)| Member::new(key, value)) {
            if is_kept(&member.name) {
                self.push(&member);
            }
        }
    }

    #[inline]
    pub(crate) fn push(&mut self, member: &Member<'_>) {
        let [key, value_at] = match self.copied_from {
            Some(from) => {
                [member.key, member.json].map(|it| it.span().start - from..it.span().end - from)
            }
            None => [self.append(self.separator(), member.key), self.append(':', member.json)],
        };
        if let Some(value) = member.value() {
            self.index(&member.name, key, value, value_at);
        }
    }

    /// Pushes a valid attribute.
    pub(crate) fn push_extension(&mut self, name: &str, value: Value<'_>) {
        let mut member = Vec::new();
        render::write_attribute(&mut member, name, value);
        self.out.text.push(self.separator());
        let key = self.json_len()..self.json_len() + name.len() + 2;
        self.out.text.push_str(&String::from_utf8_lossy(&member));
        self.index(name, key.clone(), value, key.end + 1..self.json_len());
    }

    /// The bytes of JSON that have been written.
    #[inline]
    pub(crate) fn json_len(&self) -> usize {
        self.out.text.len() - self.text_start
    }

    fn separator(&self) -> char {
        if self.json_len() == 0 { '{' } else { ',' }
    }

    /// Returns where the value lies in the JSON.
    fn append(&mut self, separator: char, value: Json<'_>) -> Range<usize> {
        self.out.text.push(separator);
        let start = self.json_len();
        value.write_compact(&mut self.out.text);
        start..self.json_len()
    }

    /// The ranges include the quotes.
    #[inline]
    fn index(&mut self, name: &str, key: Range<usize>, value: Value<'_>, value_at: Range<usize>) {
        // Every escape is longer than what it stands for.
        let is_plain = key.len() == name.len() + 2
            && !matches!(value, Value::Text(text) if text.len() + 2 != value_at.len());
        if is_plain {
            let name_at = key.start + 1..key.end - 1;
            return self.out.table.push(Attribute::new(name_at, value, value_at.start + 1));
        }
        let value = match value {
            Value::Text(text) => EscapedValue::Text(text.to_owned()),
            Value::Integer(integer) => EscapedValue::Other(Value::Integer(integer)),
            Value::Boolean(boolean) => EscapedValue::Other(Value::Boolean(boolean)),
        };
        self.escaped.push((name.to_owned(), value));
    }

    /// Returns the length of the JSON.
    #[inline]
    pub(crate) fn finish(self) -> usize {
        if self.copied_from.is_none() {
            self.out.text.push('}');
        }
        let json_len = self.json_len();
        for (name, value) in &self.escaped {
            let value = match value {
                EscapedValue::Text(text) => Value::Text(text),
                EscapedValue::Other(value) => *value,
            };
            self.out.push_attribute(self.start, name, value);
        }
        json_len
    }
}
