//! One member of an event's JSON object: an attribute or the data.

use std::borrow::Cow;

use crate::{Json, Value};

pub(crate) struct Member<'a> {
    pub(crate) key: Json<'a>,
    pub(crate) name: Cow<'a, str>,
    pub(crate) json: Json<'a>,
    /// The content of an attribute that is a string.
    pub(crate) text: Option<Cow<'a, str>>,
}

impl<'a> Member<'a> {
    pub(crate) fn new(key: Json<'a>, json: Json<'a>) -> Self {
        let name = key.as_str().unwrap_or_default();
        let text = if is_data(&name) { None } else { json.as_str() };
        Self { key, name, json, text }
    }

    /// Returns `None` for the data, and for a value of a type that no attribute can have.
    pub(crate) fn value(&self) -> Option<Value<'_>> {
        match (&self.text, self.json.raw()) {
            (Some(text), _) => Some(Value::Text(text)),
            _ if is_data(&self.name) => None,
            (None, "true") => Some(Value::Boolean(true)),
            (None, "false") => Some(Value::Boolean(false)),
            (None, number) => number.parse().ok().map(Value::Integer),
        }
    }
}

pub(crate) fn is_data(name: &str) -> bool {
    matches!(name, "data" | "data_base64")
}
