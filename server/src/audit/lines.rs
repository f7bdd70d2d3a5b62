//! What audit lines say of requests, deliveries and refusals, by whatever way those came.

use std::net::SocketAddr;

use millrace_core::{Caller, Delivery, EventBuf, Name, Request};
use millrace_wal::Value as Attribute;
use serde_json::{Value, json};

use super::{Audit, Trail};

/// Its trail, its name and its fields.
pub(crate) type Line = (Trail, &'static str, Value);

impl Audit {
    /// Writes a line with who is at the other end.
    pub(crate) fn write_about(
        &self,
        (trail, event, mut fields): Line,
        caller: &Caller,
        peer: Option<SocketAddr>,
    ) {
        self.write(trail, event, || {
            fields["user"] = json!(caller.name().map(Name::as_str).filter(|name| !name.is_empty()));
            fields["tenant"] = json!(caller.tenant().map(|tenant| tenant.name()));
            fields["remote"] = json!(peer);
            fields
        });
    }

    /// The line to write if the request succeeds.
    pub(crate) fn line_of(&self, request: &Request) -> Option<Line> {
        match request.events() {
            Some((topic, events)) if self.is_on(Trail::Message) => {
                let events = Value::from_iter(events.iter().map(identity));
                Some((
                    Trail::Message,
                    "publish",
                    json!({"topic": topic.as_str(), "events": events}),
                ))
            }
            None if self.is_on(Trail::Access) => {
                access_line(request).map(|(event, fields)| (Trail::Access, event, fields))
            }
            _ => None,
        }
    }

    pub(crate) fn line_of_delivery(&self, delivery: &Delivery) -> Option<Line> {
        self.is_on(Trail::Message).then(|| {
            let (topic, id) =
                (delivery.topic.as_str(), delivery.event().attribute("id").map(Attribute::to_text));
            let (offset, attempt) = (delivery.offset().0, delivery.attempt);
            (
                Trail::Message,
                "deliver",
                json!({"topic": topic, "id": id, "offset": offset, "attempt": attempt}),
            )
        })
    }

    /// Only a refusal by the gate has one.
    pub(crate) fn line_of_refusal(&self, status: u16, code: &str, reason: &str) -> Option<Line> {
        let event = match (status, code) {
            (401 | 403, _) => "denied",
            (_, "quota_exceeded") => "quota",
            _ => return None,
        };
        self.is_on(Trail::Access)
            .then(|| (Trail::Access, event, json!({"code": code, "reason": reason})))
    }
}

fn identity(event: &EventBuf) -> Value {
    let text = |name| event.text_attribute(name);
    json!({"id": text("id"), "source": text("source"), "type": text("type"), "subject": text("subject")})
}

/// The name and the fields of a request that changes what others get, or who gets it.
fn access_line(request: &Request) -> Option<(&'static str, Value)> {
    Some(match request {
        Request::Subscribe(it) => (
            "subscribe",
            json!({"clientId": it.client.as_str(), "topic": it.topics.name().as_str()}),
        ),
        Request::Unsubscribe { client, topics } => (
            "unsubscribe",
            json!({"clientId": client.as_str(), "topic": topics.as_ref().map(|it| it.name().as_str())}),
        ),
        Request::Seek { client, topics, .. } => {
            ("seek", json!({"clientId": client.as_str(), "topic": topics.name().as_str()}))
        }
        Request::ShareRules(rules) => ("rules", json!({"bytes": rules.len()})),
        Request::DeleteTopic(topic) => ("delete", json!({"topic": topic.as_str()})),
        Request::ReplayLetters { topic, .. } => ("replay", json!({"topic": topic.as_str()})),
        Request::Limit { topic, limit } => (
            "ratelimit",
            json!({"topic": topic.as_str(), "capacity": limit.map(|it| it.capacity), "rate": limit.map(|it| it.rate)}),
        ),
        _ => return None,
    })
}
