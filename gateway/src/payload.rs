//! Converts between events and what older protocols carry: bytes, which may or may not declare
//! their type.

use std::time::SystemTime;

use millrace_core::{ApiError, EventBuf, Parser, Value, is_json};

/// The attribute that holds the type of an event's data.
pub const CONTENT_TYPE: &str = "datacontenttype";
/// The attribute that ties a reply to its request.
pub const CORRELATION_ID: &str = "emcorrelationid";

/// The present time, in Unix milliseconds.
pub fn unix_ms() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}

/// Returns an id that cannot be guessed.
pub fn random_id() -> String {
    uuid::Uuid::new_v4().simple().to_string()
}

/// Returns the declared type of data. If that is missing, or says JSON of data that is not, it
/// returns a guess.
pub fn content_type_of<'a>(declared: Option<&'a str>, data: &[u8]) -> &'a str {
    // A word, a number or a quotation is more likely meant as text, which must not be altered.
    let is_meant_as_json =
        declared.is_some() || matches!(data.trim_ascii_start(), [b'{' | b'[', ..]);
    match declared {
        Some(declared) if !is_json(declared) || data.is_empty() => declared,
        _ if is_meant_as_json && Parser::default().parse(data).is_ok() => {
            declared.unwrap_or("application/json")
        }
        _ if str::from_utf8(data).is_ok() => "text/plain",
        _ => "application/octet-stream",
    }
}

/// Builds an event. Of several attributes with one name, the last counts.
pub fn event_of<'a>(
    attributes: impl IntoIterator<Item = (&'a str, Value<'a>)>,
    data: &[u8],
    bytes_max: usize,
) -> Result<EventBuf, ApiError> {
    let mut all = vec![("specversion", Value::Text("1.0"))];
    all.extend(attributes);
    let declared = all.iter().rev().find_map(|attribute| match *attribute {
        (CONTENT_TYPE, Value::Text(declared)) => Some(declared),
        _ => None,
    });
    if !data.is_empty() {
        all.push((CONTENT_TYPE, Value::Text(content_type_of(declared, data))));
    }
    EventBuf::from_parts(&mut Parser::default(), all, data, bytes_max)
}

/// Converts text attributes for [`event_of`], and leaves out those that are absent.
pub fn texts<'a>(
    attributes: impl IntoIterator<Item = (&'a str, Option<&'a str>)>,
) -> impl Iterator<Item = (&'a str, Value<'a>)> {
    attributes.into_iter().filter_map(|(name, text)| Some((name, Value::Text(text?))))
}
