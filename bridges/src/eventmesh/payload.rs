//! Events made of what the old protocols send, which is bytes that may or may not say what they are.

use std::time::SystemTime;

use millrace_core::{ApiError, Delivery, EventBuf, Parser, Value, is_json};

pub(super) const CONTENT_TYPE: &str = "datacontenttype";
/// Twice what an event may have, since some may be repeated or left out.
pub(super) const ATTRIBUTES_MAX: usize = 512;
/// The `type` of an event that was published over HTTP as a message.
pub(super) const MESSAGE_TYPE: &str = "eventmesh.message";
pub(super) const CORRELATION_ID: &str = "emcorrelationid";

pub(super) fn unix_ms() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}

/// Unguessable.
pub(super) fn random_id() -> String {
    uuid::Uuid::new_v4().simple().to_string()
}

/// The type that data was declared to have, unless that is missing or falsely says JSON.
pub(super) fn content_type_of<'a>(declared: Option<&'a str>, data: &[u8]) -> &'a str {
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

/// Of attributes with one name, the last counts.
pub(super) fn event_of<'a>(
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

/// Attributes that are text, without those that are absent.
pub(super) fn texts<'a>(
    attributes: impl IntoIterator<Item = (&'a str, Option<&'a str>)>,
) -> impl Iterator<Item = (&'a str, Value<'a>)> {
    attributes.into_iter().filter_map(|(name, text)| Some((name, Value::Text(text?))))
}

pub(super) fn json_of(delivery: &Delivery) -> Vec<u8> {
    let mut json = Vec::new();
    delivery.write_event(&mut json);
    json
}

/// How long a request of an old client waits for its reply.
pub(super) fn reply_timeout_ms(ttl: Option<&str>) -> u64 {
    ttl.and_then(|ttl| ttl.trim().parse().ok()).unwrap_or(10_000).min(60 * 60 * 1000)
}
