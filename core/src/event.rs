//! Reads the attributes of a stored event that have a meaning to the broker.

use millrace_event::{EventRef, Value, parse_time};
use millrace_wal::{Event, StoredEvent};

/// The extension that says that a subject's publisher is gone.
pub(crate) const STALE: &str = "emstale";
/// How the `id` begins of an event that the broker has published to say so.
pub(crate) const STALE_ID_PREFIX: &str = "stale-";

/// Whether the broker has published the event, to mark its subject as stale.
pub(crate) fn is_stale_mark(event: EventRef<'_>) -> bool {
    event.attribute(STALE).is_some()
        && event.text_attribute("id").is_some_and(|id| id.starts_with(STALE_ID_PREFIX))
}

/// The Unix time after which an event is past its `emttl`.
pub(crate) fn expiry_ms(event: &StoredEvent) -> Option<u64> {
    let ttl_ms = event.attribute("emttl")?.to_u64()?;
    let created_ms = match event.attribute("time") {
        Some(Value::Text(time)) => parse_time(time)?,
        _ => event.arrival_ms(),
    };
    Some(created_ms.saturating_add(ttl_ms))
}

/// The value of an extension such as `emretain` or `emdelete`.
#[inline(always)]
pub(crate) fn flag(event: &Event<'_>, name: &str) -> Option<bool> {
    event.attribute(name)?.to_bool()
}
