//! The owned form of an event, between a publisher and the log.
//!
//! From a valid event, only white space between tokens and `null` attributes are removed.

use millrace_protocol::{ApiError, ErrorCode};

use crate::builder::Builder;
use crate::member::Member;
use crate::validate::Checker;
use crate::{Attribute, Json, Parser, Value, batch, invalid, repair};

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
        let mut checker = Checker::default();
        for (key, value) in members {
            let member = Member::new(key, value);
            if checker.check(&member)? {
                builder.push(&member);
            }
        }
        let event = builder.finish();
        if event.json_len > bytes_max {
            return Err(batch::too_large(bytes_max));
        }
        checker.finish(&event)?;
        Ok(event)
    }

    /// Validates an array of events, each of at most `bytes_max`.
    pub fn batch(events: Json<'_>, bytes_max: usize) -> Result<Vec<Self>, ApiError> {
        let events =
            events.elements().ok_or_else(|| invalid("a batch must be a JSON array of events"))?;
        let check = |(index, event)| {
            batch::check_count(index)?;
            Self::new(event, bytes_max).map_err(|error| batch::at_index(index, error))
        };
        events.enumerate().map(check).collect()
    }

    /// The event on one line.
    #[inline]
    pub fn json(&self) -> &str {
        &self.text[..self.json_len]
    }

    /// The JSON, followed by the unescaped form of any attribute that has escapes.
    #[inline]
    pub fn text(&self) -> &str {
        &self.text
    }

    /// Where each attribute lies in [`Self::text`].
    #[inline]
    pub fn attribute_table(&self) -> &[Attribute] {
        &self.attributes
    }

    /// Whether the event was invalid as it was sent, and has been rewritten.
    #[inline]
    pub fn is_repaired(&self) -> bool {
        self.is_repaired
    }

    /// The value of an attribute that is a string.
    #[inline]
    pub fn text_attribute(&self, name: &str) -> Option<&str> {
        match self.attribute(name)? {
            Value::Text(text) => Some(text),
            Value::Integer(_) | Value::Boolean(_) => None,
        }
    }

    /// Every attribute, with its name.
    pub fn attributes(&self) -> impl Iterator<Item = (&str, Value<'_>)> {
        self.attributes.iter().map(|it| (it.name(&self.text), it.value(&self.text)))
    }

    /// The attribute of this name.
    #[inline]
    pub fn attribute(&self, name: &str) -> Option<Value<'_>> {
        let found =
            self.attributes.iter().find(|attribute| attribute.is_named(&self.text, name))?;
        Some(found.value(&self.text))
    }

    /// The event's subject, or an empty string if it has none.
    #[inline]
    pub fn subject(&self) -> &str {
        self.text_attribute("subject").unwrap_or_default()
    }

    /// Adds a string to the attribute table, but not to the JSON, so that no reader is sent it.
    /// `write` appends its value.
    pub fn add_hidden_attribute(&mut self, name: &str, write: impl FnOnce(&mut String)) {
        let name_at = self.text.len()..self.text.len() + name.len();
        self.text.push_str(name);
        write(&mut self.text);
        self.attributes.push(Attribute::text(name_at.clone(), name_at.end..self.text.len()));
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
    pub fn extended(
        parser: &mut Parser,
        json: &str,
        extensions: &[(&str, Value<'_>)],
    ) -> (Self, usize) {
        let is_kept = |old: &str| extensions.iter().all(|(name, _)| *name != old);
        let mut builder = Builder::copy(parser, json, is_kept);
        let original_len = builder.json_len();
        for (name, value) in extensions {
            builder.push_extension(name, *value);
        }
        (builder.finish(), original_len)
    }
}
