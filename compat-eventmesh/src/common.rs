//! What the legacy HTTP protocols, gRPC and webhooks have in common.

use millrace_core::Delivery;

/// The most attributes that a message may have. It is twice an event's limit, since some may be
/// repeated or dropped.
pub(crate) const ATTRIBUTES_MAX: usize = 512;
/// The `type` of an event that was published over HTTP as a message.
pub(crate) const MESSAGE_TYPE: &str = "eventmesh.message";

/// Encodes a delivery's event as JSON.
pub(crate) fn json_of(delivery: &Delivery) -> Vec<u8> {
    let mut json = Vec::new();
    delivery.write_event(&mut json);
    json
}

/// How long an old client's request waits for its reply, given its `ttl`.
pub(crate) fn reply_timeout_ms(ttl: Option<&str>) -> u64 {
    ttl.and_then(|ttl| ttl.trim().parse().ok()).unwrap_or(10_000).min(60 * 60 * 1000)
}
