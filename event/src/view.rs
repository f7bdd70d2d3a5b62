//! The borrowed view of an event, which filters, caches and encoders all take.

use std::borrow::Cow;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use millrace_protocol::patch;

use crate::attribute::is_hidden;
use crate::{Attributes, Data, Parser, Value, is_json, render};

/// A valid CloudEvent, wherever it lies: in a request, in a batch or in the log.
#[derive(Clone, Copy, Debug)]
pub struct EventRef<'a> {
    /// The attributes that it has in common with other events. Only a binary event has any.
    pub shared: Attributes<'a>,
    /// Its other attributes.
    pub own: Attributes<'a>,
    /// The data of a binary event. Without it, the event is in JSON form, and the text of `own`
    /// begins with that JSON.
    pub binary: Option<Data<'a>>,
    /// The length of its JSON. This is an event's size wherever one is limited or counted, so that
    /// it does not depend on how the event was published.
    pub json_len: usize,
}

impl<'a> EventRef<'a> {
    /// The attribute of this name.
    #[inline]
    pub fn attribute(&self, name: &str) -> Option<Value<'a>> {
        self.own.get(name).or_else(|| self.shared.get(name))
    }

    /// The value of an attribute that is a string.
    #[inline]
    pub fn text_attribute(&self, name: &str) -> Option<&'a str> {
        match self.attribute(name)? {
            Value::Text(text) => Some(text),
            Value::Integer(_) | Value::Boolean(_) => None,
        }
    }

    /// The event's subject, or an empty string if it has none.
    #[inline]
    pub fn subject(&self) -> &'a str {
        self.text_attribute("subject").unwrap_or_default()
    }

    /// Every attribute that readers are sent, with its name.
    #[inline]
    pub fn attributes(&self) -> impl Iterator<Item = (&'a str, Value<'a>)> + Clone + use<'a> {
        self.shared.iter().chain(self.own.iter()).filter(|(name, _)| !is_hidden(name))
    }

    /// The event on one line. A binary event has to be converted for this.
    pub fn json(&self) -> Cow<'a, str> {
        if self.binary.is_none() {
            return self.kept_json().into();
        }
        let mut json = Vec::with_capacity(self.json_len);
        self.write_json(&mut json);
        String::from_utf8(json).unwrap_or_default().into()
    }

    /// Appends the event on one line.
    #[inline]
    pub fn write_json(&self, out: &mut Vec<u8>) {
        match self.binary {
            None => out.extend_from_slice(self.kept_json().as_bytes()),
            Some(data) => render::write_event(out, self.attributes(), data),
        }
    }

    #[inline]
    fn kept_json(&self) -> &'a str {
        self.own.text.get(..self.json_len).unwrap_or_default()
    }

    /// The event's data. In JSON form it has to be found, and perhaps decoded into `buffer`.
    pub fn data<'b>(&self, parser: &mut Parser, buffer: &'b mut Vec<u8>) -> Data<'b>
    where
        'a: 'b,
    {
        let at_end = || self.json_data_at_end().map(Data::json);
        self.binary.or_else(at_end).or_else(|| self.find_data(parser, buffer)).unwrap_or_default()
    }

    /// The event's data, if that is a JSON object.
    #[inline]
    pub fn object(&self, parser: &mut Parser) -> Option<&'a [u8]> {
        let in_json = || {
            let member = || self.find_member(parser).filter(|it| it.0).map(|it| it.1);
            self.json_data_at_end().or_else(member).map(Data::json)
        };
        patch::as_object(self.binary.or_else(in_json)?)
    }

    /// Finds JSON data without parsing, if it follows the last attribute, as it nearly always does.
    #[inline]
    fn json_data_at_end(&self) -> Option<&'a str> {
        let last = self.own.table.iter().rfind(|it| !is_hidden(it.name(self.own.text)))?;
        let rest = self.kept_json().get(last.end_in_json(self.own.text)?..)?;
        let data = rest.strip_prefix(r#","data":"#)?.strip_suffix('}')?;
        // A string may be text, which has to be unescaped.
        (!data.starts_with('"')).then_some(data)
    }

    /// Whether the member that holds the data is `data`, and its value as it was written.
    fn find_member(&self, parser: &mut Parser) -> Option<(bool, &'a str)> {
        let json = self.kept_json();
        let (name, value) = (parser.parse_str(json).ok()?.members()?)
            .filter_map(|(name, value)| Some((name.as_str()?, value)))
            .find(|(name, _)| crate::member::is_data(name))?;
        Some((name == "data", &json[value.span()]))
    }

    fn find_data<'b>(&self, parser: &mut Parser, buffer: &'b mut Vec<u8>) -> Option<Data<'b>>
    where
        'a: 'b,
    {
        let (is_data, raw) = self.find_member(parser)?;
        if is_data && self.text_attribute("datacontenttype").is_none_or(is_json) {
            return Some(Data::json(raw));
        }
        let text = parser.parse_str(raw).ok()?.as_str()?;
        buffer.clear();
        if !is_data {
            STANDARD.decode_vec(&*text, buffer).ok()?;
            return Some(Data::bytes(buffer));
        }
        buffer.extend_from_slice(text.as_bytes());
        Some(Data { bytes: buffer, ..Data::text("") })
    }
}
