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
    #[inline]
    pub(crate) fn new(key: Json<'a>, json: Json<'a>) -> Self {
        let name = key.as_str().unwrap_or_default();
        let text = if is_data(&name) { None } else { json.as_str() };
        Self { key, name, json, text }
    }

    /// Returns `None` for the data, and for a value of a type that no attribute can have.
    #[inline]
    pub(crate) fn value(&self) -> Option<Value<'_>> {
        if let Some(text) = &self.text {
            return Some(Value::Text(text));
        }
        match self.json.raw() {
            _ if is_data(&self.name) => None,
            "true" => Some(Value::Boolean(true)),
            "false" => Some(Value::Boolean(false)),
            number => number.parse().ok().map(Value::Integer),
        }
    }
}

#[inline]
pub(crate) fn is_data(name: &str) -> bool {
    matches!(name, "data" | "data_base64")
}
