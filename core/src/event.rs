//! Reads the attributes of a stored event that have a meaning to the broker.

use millrace_event::{Value, parse_time};
use millrace_wal::{Event, StoredEvent};

/// The Unix time after which an event is past its `emttl`.
pub(crate) fn expiry_ms(event: &StoredEvent) -> Option<u64> {
    let ttl_ms = event.attribute("emttl")?.to_u64()?;
    let created_ms = match event.attribute("time") {
        Some(Value::Text(time)) => parse_time(time)?,
        _ => event.arrival_ms(),
    };
    Some(created_ms.saturating_add(ttl_ms))
}

/// The value of `emretain` or `emdelete`.
#[inline(always)]
pub(crate) fn flag(event: &Event<'_>, name: &str) -> Option<bool> {
    event.attribute(name)?.to_bool()
}
