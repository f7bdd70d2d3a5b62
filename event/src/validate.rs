//! Validates an event against CloudEvents 1.0, its JSON format, and the extensions that Millrace
//! interprets.

use std::borrow::Cow;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use fluent_uri::{Iri, IriRef};
use foldhash::HashSet;
use millrace_protocol::ApiError;
use smallvec::SmallVec;

use crate::member::Member;
use crate::{Attribute, EventBuf, Json, Value, invalid, parse_time};

pub(crate) const MEMBERS_MAX: usize = 256;
const REQUIRED: [&str; 4] = ["specversion", "id", "source", "type"];

/// Whether the text has a control character. The first test is a fast path that compiles to vector
/// instructions.
#[inline]
pub fn has_control(text: &str) -> bool {
    let is_plain = text.bytes().fold(true, |all, byte| all & matches!(byte, b' '..=b'~'));
    !is_plain && text.contains(char::is_control)
}

/// The type and subtype of a media type, without its parameters.
pub(crate) fn media_type(content_type: &str) -> Option<(&str, &str)> {
    let essence = content_type.split(';').next()?.trim();
    essence.split_once('/').filter(|(kind, subtype)| !kind.is_empty() && !subtype.is_empty())
}

/// Whether data of this media type is JSON.
pub fn is_json(content_type: &str) -> bool {
    let format = media_type(content_type).and_then(|(_, subtype)| subtype.rsplit('+').next());
    format.is_some_and(|format| format.eq_ignore_ascii_case("json"))
}

/// Validates the members of one event, one at a time.
#[derive(Default)]
pub(crate) struct Checker<'a> {
    /// The first few names, which are quicker to search than to hash.
    names: SmallVec<[Cow<'a, str>; 12]>,
    more_names: Option<HashSet<Cow<'a, str>>>,
    /// How many of the required attributes have been seen.
    required: usize,
    data: Option<Json<'a>>,
    has_base64: bool,
}

impl<'a> Checker<'a> {
    /// Records a name. Returns false if it is already in `more_names`.
    fn add_name(&mut self, member: &Member<'a>) -> Result<bool, ApiError> {
        if self.names.len() < self.names.inline_size() {
            self.names.push(member.name.clone());
            return Ok(true);
        }
        let more = self.more_names.get_or_insert_default();
        if self.names.len() + more.len() == MEMBERS_MAX {
            return Err(invalid(format!("an event may have {MEMBERS_MAX} members")));
        }
        Ok(more.insert(member.name.clone()))
    }

    /// Validates one member. Returns whether it is kept.
    pub(crate) fn check(&mut self, member: &Member<'a>) -> Result<bool, ApiError> {
        let name = &*member.name;
        if name.len() > Attribute::NAME_BYTES_MAX {
            let max = Attribute::NAME_BYTES_MAX;
            return Err(invalid(format!("an attribute's name may have {max} bytes")));
        }
        if self.names.contains(&member.name) || !self.add_name(member)? {
            return Err(invalid(format!("{name} is given twice")));
        }
        match name {
            "data" => self.data = Some(member.json),
            _ if member.json.is_null() => return Ok(false),
            "data_base64" => {
                self.has_base64 = true;
                if member.json.as_str().is_none_or(|text| STANDARD.decode(&*text).is_err()) {
                    return Err(invalid(
                        "data_base64 must be a string in standard base64, with padding",
                    ));
                }
            }
            _ => check_attribute(name, member.value())
                .map_err(|problem| invalid(format!("{name} {problem}")))?,
        }
        self.required += usize::from(REQUIRED.contains(&name));
        Ok(true)
    }

    pub(crate) fn finish(self, event: &EventBuf) -> Result<(), ApiError> {
        if self.required < REQUIRED.len()
            && let Some(name) = REQUIRED.into_iter().find(|name| event.attribute(name).is_none())
        {
            return Err(invalid(format!("{name} is required")));
        }
        let Some(data) = self.data else { return Ok(()) };
        if self.has_base64 {
            return Err(invalid("an event has data or data_base64, not both"));
        }
        let is_text = data.is_null() || data.raw().starts_with('"');
        if !is_text && !event.text_attribute("datacontenttype").is_none_or(is_json) {
            return Err(invalid("data must be a string, since datacontenttype is not JSON"));
        }
        Ok(())
    }
}

pub(crate) fn is_legal_name(name: &str) -> bool {
    !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit())
}

fn check_attribute(name: &str, value: Option<Value<'_>>) -> Result<(), &'static str> {
    let require = |holds: bool, problem| if holds { Ok(()) } else { Err(problem) };
    let text = match value {
        Some(Value::Text(text)) => text,
        _ => "",
    };
    require(text.len() <= Attribute::VALUE_BYTES_MAX, "may have 65535 bytes")?;
    require(!has_control(text), "must not contain control characters")?;
    match name {
        "specversion" => require(matches!(text, "1.0" | "0.3"), r#"must be "1.0" or "0.3""#),
        "id" | "type" | "subject" => {
            require(!text.is_empty(), "must be a string that is not empty")
        }
        "source" => require(
            !text.is_empty() && IriRef::parse(text).is_ok(),
            "must be a URI reference, such as /shop/till-4",
        ),
        "dataschema" => require(Iri::parse(text).is_ok(), "must be an absolute URI"),
        "datacontenttype" => {
            require(media_type(text).is_some(), "must be a media type, such as application/json")
        }
        // The parser takes any byte between the date and the time, which strict readers do not.
        "time" => require(
            matches!(text.as_bytes().get(10), Some(b'T' | b't')) && parse_time(text).is_some(),
            "must be an RFC 3339 time with its zone, such as 2026-01-31T09:30:00Z",
        ),
        "emttl" => require(
            value.and_then(Value::to_u64).is_some(),
            "must be a whole number of milliseconds",
        ),
        "emretain" | "emdelete" => {
            require(value.and_then(Value::to_bool).is_some(), "must be true or false")
        }
        _ => {
            require(is_legal_name(name), "is no attribute name: those have only a-z and 0-9")?;
            require(value.is_some(), "must be a string, a boolean or a number")
        }
    }
}
