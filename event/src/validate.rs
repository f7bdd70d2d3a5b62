//! Validates an event against CloudEvents 1.0, its JSON format, and the extensions that Millrace
//! interprets.

use std::borrow::Cow;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use fluent_uri::{Iri, IriRef};
use millrace_protocol::ApiError;
use smallvec::SmallVec;

use crate::member::Member;
use crate::{Attribute, Json, Value, invalid, parse_time};

pub(crate) const MEMBERS_MAX: usize = 256;

/// The usual content type, which is recognised without being parsed.
const JSON: &str = "application/json";

const REQUIRED: [(Known, &str); 4] = [
    (Known::SpecVersion, "specversion"),
    (Known::Id, "id"),
    (Known::Source, "source"),
    (Known::Type, "type"),
];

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
#[inline]
pub fn is_json(content_type: &str) -> bool {
    let format = || media_type(content_type).and_then(|(_, subtype)| subtype.rsplit('+').next());
    content_type == JSON || format().is_some_and(|format| format.eq_ignore_ascii_case("json"))
}

/// The members that have rules of their own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Known {
    SpecVersion,
    Id,
    Source,
    Type,
    Subject,
    Time,
    DataSchema,
    DataContentType,
    Data,
    DataBase64,
    Ttl,
    Retain,
    Delete,
    Other,
}

impl Known {
    #[inline]
    fn of(name: &str) -> Self {
        match name {
            "specversion" => Self::SpecVersion,
            "id" => Self::Id,
            "source" => Self::Source,
            "type" => Self::Type,
            "subject" => Self::Subject,
            "time" => Self::Time,
            "dataschema" => Self::DataSchema,
            "datacontenttype" => Self::DataContentType,
            "data" => Self::Data,
            "data_base64" => Self::DataBase64,
            "emttl" => Self::Ttl,
            "emretain" => Self::Retain,
            "emdelete" => Self::Delete,
            _ => Self::Other,
        }
    }

    #[inline]
    fn bit(self) -> u16 {
        1 << self as u16
    }
}

/// The names that an event has had so far.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Names {
    /// One bit for each [`Known`] name.
    known: u16,
    count: usize,
}

impl Names {
    /// Adds the name of a binary event's attribute. Returns `None` if it is too long, is given twice,
    /// or leaves no room for the data. `is_repeated` is asked only about names that are not known.
    #[inline]
    pub(crate) fn add(&mut self, name: &str, is_repeated: impl FnOnce() -> bool) -> Option<Known> {
        let known = Known::of(name);
        let fits = name.len() <= Attribute::NAME_BYTES_MAX && self.count < MEMBERS_MAX - 1;
        (fits && self.insert(known, is_repeated)).then_some(known)
    }

    /// Returns whether the name is new.
    #[inline]
    fn insert(&mut self, known: Known, is_repeated: impl FnOnce() -> bool) -> bool {
        let has_bit = self.known & known.bit() != 0;
        (self.known, self.count) = (self.known | known.bit(), self.count + 1);
        !has_bit || (known == Known::Other && !is_repeated())
    }

    /// The first required attribute that is absent.
    #[inline]
    pub(crate) fn missing(self) -> Option<&'static str> {
        REQUIRED.into_iter().find(|(it, _)| self.known & it.bit() == 0).map(|(_, name)| name)
    }
}

/// Validates the members of one event in the JSON format, one at a time.
#[derive(Default)]
pub(crate) struct Checker<'a> {
    given: Names,
    /// Those that are not `null`.
    kept: Names,
    other_names: SmallVec<[Cow<'a, str>; 8]>,
    data: Option<Json<'a>>,
    has_other_type: bool,
}

impl<'a> Checker<'a> {
    /// Validates one member. Returns whether it is kept.
    #[inline]
    pub(crate) fn check(&mut self, member: &Member<'a>) -> Result<bool, ApiError> {
        let name = &*member.name;
        if name.len() > Attribute::NAME_BYTES_MAX {
            let max = Attribute::NAME_BYTES_MAX;
            return Err(invalid(format!("an attribute's name may have {max} bytes")));
        }
        if self.given.count == MEMBERS_MAX {
            return Err(invalid(format!("an event may have {MEMBERS_MAX} members")));
        }
        let known = Known::of(name);
        if !self.given.insert(known, || self.other_names.contains(&member.name)) {
            return Err(invalid(format!("{name} is given twice")));
        }
        if known == Known::Other {
            self.other_names.push(member.name.clone());
        }
        match known {
            Known::Data => self.data = Some(member.json),
            _ if member.json.is_null() => return Ok(false),
            Known::DataBase64 => {
                if member.json.as_str().is_none_or(|text| !is_base64(text.as_bytes())) {
                    return Err(invalid(
                        "data_base64 must be a string in standard base64, with padding",
                    ));
                }
            }
            _ => check_attribute(known, name, member.value())
                .map_err(|problem| invalid(format!("{name} {problem}")))?,
        }
        if known == Known::DataContentType {
            self.has_other_type = !member.text.as_deref().is_none_or(is_json);
        }
        self.kept.known |= known.bit();
        Ok(true)
    }

    #[inline]
    pub(crate) fn finish(self) -> Result<(), ApiError> {
        if let Some(name) = self.kept.missing() {
            return Err(invalid(format!("{name} is required")));
        }
        let Some(data) = self.data else { return Ok(()) };
        if self.kept.known & Known::DataBase64.bit() != 0 {
            return Err(invalid("an event has data or data_base64, not both"));
        }
        if self.has_other_type && !data.is_null() && !data.raw().starts_with('"') {
            return Err(invalid("data must be a string, since datacontenttype is not JSON"));
        }
        Ok(())
    }
}

/// Decodes the text in pieces, so that nothing is allocated. Only the last may have padding.
fn is_base64(text: &[u8]) -> bool {
    const PIECE_BYTES: usize = 768;
    let (mut decoded, mut is_over) = ([0; PIECE_BYTES], false);
    text.chunks(PIECE_BYTES / 3 * 4).all(|piece| {
        let len = STANDARD.decode_slice(piece, &mut decoded);
        len.is_ok_and(|len| !std::mem::replace(&mut is_over, len < PIECE_BYTES))
    })
}

pub(crate) fn is_legal_name(name: &str) -> bool {
    !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit())
}

#[inline]
pub(crate) fn check_attribute(
    known: Known,
    name: &str,
    value: Option<Value<'_>>,
) -> Result<(), &'static str> {
    let require = |holds: bool, problem| if holds { Ok(()) } else { Err(problem) };
    let text = match value {
        Some(Value::Text(text)) => text,
        _ => "",
    };
    require(text.len() <= Attribute::VALUE_BYTES_MAX, "may have 65535 bytes")?;
    require(!has_control(text), "must not contain control characters")?;
    match known {
        Known::Data | Known::DataBase64 => Err("is no attribute"),
        Known::SpecVersion => require(matches!(text, "1.0" | "0.3"), r#"must be "1.0" or "0.3""#),
        Known::Id | Known::Type | Known::Subject => {
            require(!text.is_empty(), "must be a string that is not empty")
        }
        Known::Source => require(
            !text.is_empty() && IriRef::parse(text).is_ok(),
            "must be a URI reference, such as /shop/till-4",
        ),
        Known::DataSchema => require(Iri::parse(text).is_ok(), "must be an absolute URI"),
        Known::DataContentType => require(
            text == JSON || media_type(text).is_some(),
            "must be a media type, such as application/json",
        ),
        // The parser takes any byte between the date and the time, which strict readers do not.
        Known::Time => require(
            matches!(text.as_bytes().get(10), Some(b'T' | b't')) && parse_time(text).is_some(),
            "must be an RFC 3339 time with its zone, such as 2026-01-31T09:30:00Z",
        ),
        Known::Ttl => require(
            value.and_then(Value::to_u64).is_some(),
            "must be a whole number of milliseconds",
        ),
        Known::Retain | Known::Delete => {
            require(value.and_then(Value::to_bool).is_some(), "must be true or false")
        }
        Known::Other => {
            require(is_legal_name(name), "is no attribute name: those have only a-z and 0-9")?;
            require(value.is_some(), "must be a string, a boolean or a number")
        }
    }
}
