//! One event that owns its memory.

use std::borrow::Cow;

use millrace_protocol::ApiError;

use crate::attribute::is_hidden;
use crate::buffers::{Boundary, Buffers, Summary};
use crate::builder::Builder;
use crate::member::is_data;
use crate::{
    Attribute, AttributeSet, Data, EventRef, Json, Parser, Value, batch, invalid, is_json, render,
};

/// Enough for the names and values of the usual attributes.
const ATTRIBUTES_TEXT_BYTES: usize = 192;

/// A validated CloudEvent that is ready for the log.
#[derive(Clone, Debug)]
pub struct EventBuf {
    buffers: Buffers,
    pub(crate) summary: Summary,
}

impl EventBuf {
    /// Validates an event in the CloudEvents JSON format, of at most `bytes_max`. An invalid event
    /// is repaired if its meaning is unambiguous.
    pub fn new(event: Json<'_>, bytes_max: usize) -> Result<Self, ApiError> {
        let mut buffers = Buffers::default();
        buffers.text.reserve_exact(event.span().len());
        buffers.table.reserve_exact(8);
        let summary = buffers.push_json(event, bytes_max)?;
        Ok(Self { buffers, summary })
    }

    /// Builds a binary event. Its attributes are validated and repaired as in the JSON format.
    pub fn from_attributes<'a>(
        parser: &mut Parser,
        attributes: impl Iterator<Item = (&'a str, Value<'a>)> + Clone,
        data: Data<'_>,
        bytes_max: usize,
    ) -> Result<Self, ApiError> {
        let mut buffers = Buffers::default();
        buffers.text.reserve_exact(ATTRIBUTES_TEXT_BYTES);
        buffers.table.reserve_exact(8);
        match AttributeSet::empty().write_event(&mut buffers, parser, attributes.clone(), data) {
            Some(json_len) if json_len <= bytes_max => {
                Ok(Self { buffers, summary: Summary::of_binary(json_len, data.encoding) })
            }
            _ => Self::through_json(parser, attributes, data, bytes_max),
        }
    }

    /// Does the same by way of the JSON format, which knows how to repair an event or why to refuse it.
    pub fn through_json<'a>(
        parser: &mut Parser,
        attributes: impl Iterator<Item = (&'a str, Value<'a>)> + Clone,
        data: Data<'_>,
        bytes_max: usize,
    ) -> Result<Self, ApiError> {
        let mut names = attributes.clone().map(|(name, _)| name);
        if let Some(name) = names.find(|name| is_data(&name.to_ascii_lowercase())) {
            return Err(invalid(format!("{name} is no attribute")));
        }
        let mut json = Vec::with_capacity(256);
        render::write_event(&mut json, attributes, Data::NONE);
        let head = Self::new(parser.parse(&json)?, bytes_max)?;
        let has_json_type = head.text_attribute("datacontenttype").is_none_or(is_json);

        let mut event = Self::of_attributes(head.view().attributes());
        let data_len = event.buffers.push_data(data, has_json_type, parser)?;
        let json_len = event.json_len() + data_len;
        if json_len > bytes_max {
            return Err(batch::too_large(bytes_max));
        }
        event.summary = Summary::of_binary(json_len, data.encoding);
        event.summary.is_repaired = head.is_repaired();
        Ok(event)
    }

    /// A binary event without data, from attributes that are valid.
    fn of_attributes<'a>(attributes: impl Iterator<Item = (&'a str, Value<'a>)>) -> Self {
        let (mut buffers, mut json_len) = (Buffers::default(), render::BRACES_BYTES);
        for (name, value) in attributes {
            buffers.push_attribute(Boundary::default(), name, value);
            json_len += render::attribute_len(name, value);
        }
        Self { buffers, summary: Summary::of_binary(json_len, Data::NONE.encoding) }
    }

    /// Copies an event's attributes, also the hidden ones, and gives the copy other data. Each of `changes`
    /// sets an attribute, or removes it. Nothing is validated.
    pub fn derived(
        event: EventRef<'_>,
        changes: &[(&str, Option<Value<'_>>)],
        data: Data<'_>,
    ) -> Self {
        let is_kept = |(name, _): &(&str, _)| changes.iter().all(|(changed, _)| changed != name);
        let added = changes.iter().filter_map(|(name, value)| Some((*name, (*value)?)));
        let (mut buffers, mut json_len) = (Buffers::default(), render::BRACES_BYTES);
        buffers.text.reserve_exact(ATTRIBUTES_TEXT_BYTES);
        buffers
            .table
            .reserve_exact(event.shared.table.len() + event.own.table.len() + changes.len());
        for (name, value) in
            event.shared.iter().chain(event.own.iter()).filter(is_kept).chain(added)
        {
            buffers.push_attribute(Boundary::default(), name, value);
            json_len += if is_hidden(name) { 0 } else { render::attribute_len(name, value) };
        }
        buffers.data = data.bytes.to_vec();
        let summary = Summary::of_binary(json_len + render::data_len(data), data.encoding);
        Self { buffers, summary }
    }

    /// Copies an event into JSON form, with its hidden attributes.
    pub fn in_json_form(parser: &mut Parser, event: EventRef<'_>) -> Self {
        let (mut copy, _) = Self::extended(parser, &event.json(), &[]);
        for (name, value) in event.own.iter().filter(|(name, _)| is_hidden(name)) {
            copy.buffers.push_attribute(Boundary::default(), name, value);
        }
        copy
    }

    /// Borrows the event.
    #[inline]
    pub fn view(&self) -> EventRef<'_> {
        self.buffers.event(Boundary::default(), self.buffers.end(), self.summary)
    }

    /// The event on one line.
    pub fn json(&self) -> Cow<'_, str> {
        self.view().json()
    }

    /// The length of its JSON.
    #[inline]
    pub fn json_len(&self) -> usize {
        self.summary.json_len as usize
    }

    /// Whether the event was invalid as it was sent, and has been rewritten.
    #[inline]
    pub fn is_repaired(&self) -> bool {
        self.summary.is_repaired
    }

    /// The attribute of this name.
    #[inline]
    pub fn attribute(&self, name: &str) -> Option<Value<'_>> {
        self.view().attribute(name)
    }

    /// The value of an attribute that is a string.
    #[inline]
    pub fn text_attribute(&self, name: &str) -> Option<&str> {
        self.view().text_attribute(name)
    }

    /// The event's subject, or an empty string if it has none.
    #[inline]
    pub fn subject(&self) -> &str {
        self.view().subject()
    }

    /// Adds a string that no reader is sent. Its name begins with `@`, and `write` appends its value.
    pub fn add_hidden_attribute(&mut self, name: &str, write: impl FnOnce(&mut String)) {
        debug_assert!(is_hidden(name));
        let Buffers { text, table, .. } = &mut self.buffers;
        let name_at = text.len()..text.len() + name.len();
        text.push_str(name);
        write(text);
        table.push(Attribute::new(name_at.clone(), Value::Text(&text[name_at.end..]), name_at.end));
    }

    /// Adds string extensions, replacing any with the same names.
    pub fn extend(&mut self, parser: &mut Parser, extensions: &[(&str, &str)]) {
        let added = Vec::from_iter(extensions.iter().map(|&(name, it)| (name, Value::Text(it))));
        self.change(parser, |old| added.iter().all(|(name, _)| *name != old), &added);
    }

    /// Removes the extensions with these names.
    pub fn remove(&mut self, parser: &mut Parser, names: &[&str]) {
        self.change(parser, |name| !names.contains(&name), &[]);
    }

    fn change(
        &mut self,
        parser: &mut Parser,
        is_kept: impl Fn(&str) -> bool,
        added: &[(&str, Value<'_>)],
    ) {
        let old = self.view();
        let mut new = match old.binary {
            None => Self::copy_json(parser, &old.json(), is_kept, added).0,
            Some(data) => {
                let kept = old.attributes().filter(|(name, _)| is_kept(name));
                let mut new = Self::of_attributes(kept.chain(added.iter().copied()));
                new.summary =
                    Summary::of_binary(new.json_len() + render::data_len(data), data.encoding);
                new.buffers.data = std::mem::take(&mut self.buffers.data);
                new
            }
        };
        new.summary.is_repaired = self.is_repaired();
        *self = new;
    }

    /// Copies the JSON of an event that was validated before, and appends `extensions`, which
    /// replace any with the same names. Also returns where in the JSON they start.
    pub fn extended(
        parser: &mut Parser,
        json: &str,
        extensions: &[(&str, Value<'_>)],
    ) -> (Self, usize) {
        let is_kept = |old: &str| extensions.iter().all(|(name, _)| *name != old);
        Self::copy_json(parser, json, is_kept, extensions)
    }

    fn copy_json(
        parser: &mut Parser,
        json: &str,
        is_kept: impl Fn(&str) -> bool,
        added: &[(&str, Value<'_>)],
    ) -> (Self, usize) {
        let mut buffers = Buffers::default();
        buffers.text.reserve_exact(json.len() + 256);
        let mut builder = Builder::new(&mut buffers);
        builder.copy_some(parser, json, is_kept);
        let original_len = builder.json_len();
        added.iter().for_each(|(name, value)| builder.push_extension(name, *value));
        let summary = Summary::of_json(builder.finish());
        (Self { buffers, summary }, original_len)
    }
}

impl From<EventRef<'_>> for EventBuf {
    fn from(event: EventRef<'_>) -> Self {
        let mut buffers = Buffers::default();
        let summary = buffers.push_copy(event);
        Self { buffers, summary }
    }
}
