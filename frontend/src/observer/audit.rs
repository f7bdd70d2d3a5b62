//! The audit log: one JSON object on each line, which says who did what.

use std::net::SocketAddr;
use std::time::SystemTime;

use millrace_core::{Caller, Delivery, EventRef, FeedRequest, InitialState, Name, Request};
use millrace_wal::Value as Attribute;
use serde_json::{Value, json};

use crate::auth::Principal;

/// What an audit line is about. Each trail is turned on by a setting of its own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Trail {
    /// Logins, denials, and the requests that change who gets what.
    Access,
    /// Each publish and each delivery.
    Message,
    /// Feeds that use the cache, resyncs, and the cache's periodic statistics.
    Cache,
    /// The periodic statistics of the traffic.
    Stats,
}

/// The client that an audit line or a span is about.
#[derive(Clone, Copy)]
pub struct Actor<'a> {
    /// Its user and tenant.
    pub caller: &'a Caller,
    /// Its address, if it has a connection.
    pub peer: Option<SocketAddr>,
}

impl<'a> From<&'a Principal> for Actor<'a> {
    fn from(principal: &'a Principal) -> Self {
        Self { caller: &principal.caller, peer: Some(principal.peer) }
    }
}

/// An audit line that does not name its client yet.
pub(super) struct Line {
    trail: Trail,
    event: &'static str,
    pub(super) fields: Value,
}

/// Formats the audit lines of all threads.
pub struct AuditLog {
    is_on: [bool; 4],
    output: Box<dyn Fn(&str) + Send + Sync>,
}

impl AuditLog {
    /// Creates a log of these `trails`. `output` gets each line with its newline, and must not block.
    pub fn new(trails: &[Trail], output: impl Fn(&str) + Send + Sync + 'static) -> Self {
        let mut is_on = [false; 4];
        trails.iter().for_each(|trail| is_on[*trail as usize] = true);
        Self { is_on, output: Box::new(output) }
    }

    /// Writes a line if its trail is on. `fields` must make an object with at least one member.
    pub fn write(&self, trail: Trail, event: &str, fields: impl FnOnce() -> Value) {
        if !self.is_on(trail) {
            return;
        }
        let trail = ["access", "message", "cache", "stats"][trail as usize];
        let (time, fields) =
            (humantime::format_rfc3339_millis(SystemTime::now()), fields().to_string());
        let members = &fields[1..];
        (self.output)(&format!(
            "{{\"time\":\"{time}\",\"audit\":\"{trail}\",\"event\":\"{event}\",{members}\n"
        ));
    }

    fn is_on(&self, trail: Trail) -> bool {
        self.is_on[trail as usize]
    }

    /// Makes a line if its trail is on.
    pub(super) fn line(
        &self,
        trail: Trail,
        event: &'static str,
        fields: impl FnOnce() -> Value,
    ) -> Option<Line> {
        self.is_on(trail).then(|| Line { trail, event, fields: fields() })
    }

    pub(super) fn write_line(&self, Actor { caller, peer }: Actor<'_>, line: Option<Line>) {
        let Some(Line { trail, event, mut fields }) = line else { return };
        fields["user"] = json!(caller.name().map(Name::as_str).filter(|name| !name.is_empty()));
        fields["tenant"] = json!(caller.tenant().map(|tenant| tenant.name()));
        fields["remote"] = json!(peer);
        self.write(trail, event, || fields);
    }

    /// The line to write if the request succeeds.
    pub(super) fn request_line(&self, request: &Request) -> Option<Line> {
        match request.events() {
            Some((topic, events)) => self.line(Trail::Message, "publish", || {
                json!({"topic": topic.as_str(), "events": Value::from_iter(events.map(identity))})
            }),
            None if self.is_on(Trail::Access) => {
                access_line(request).map(|(event, fields)| Line { trail: Trail::Access, event, fields })
            }
            None => None,
        }
    }

    /// The lines to write if the feed opens.
    pub(super) fn feed_lines(&self, request: &FeedRequest) -> Vec<Line> {
        let FeedRequest { topics, selection, initial, after, .. } = request;
        let fields = || {
            json!({
                "topic": topics.name().as_str(),
                "subject": selection.subject.as_ref().map(ToString::to_string),
                "snapshot": initial.snapshot,
                "history": initial.history,
                "resumes": after.is_some(),
            })
        };
        let uses_cache = *initial != InitialState::default() || after.is_some();
        let trails = [Trail::Access].into_iter().chain(uses_cache.then_some(Trail::Cache));
        trails.filter_map(|trail| self.line(trail, "feed", fields)).collect()
    }

    pub(super) fn delivery_line(&self, delivery: &Delivery) -> Option<Line> {
        self.line(Trail::Message, "deliver", || {
            json!({
                "topic": delivery.topic.as_str(),
                "id": delivery.event().attribute("id").map(Attribute::to_text),
                "offset": delivery.offset().0,
                "attempt": delivery.attempt,
            })
        })
    }
}

fn identity(event: EventRef<'_>) -> Value {
    let text = |name| event.text_attribute(name);
    json!({"id": text("id"), "source": text("source"), "type": text("type"), "subject": text("subject")})
}

/// Returns the event name and the fields for a request that changes what others get, or who gets
/// it.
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
        Request::RemoveGroup(key) => {
            ("remove", json!({"group": key.label(), "topic": key.topics.name().as_str()}))
        }
        Request::ShareRules(rules) => ("rules", json!({"bytes": rules.len()})),
        Request::DeleteTopic(topic) => ("delete", json!({"topic": topic.as_str()})),
        Request::ReplayDeadLetters { topic, .. } => ("replay", json!({"topic": topic.as_str()})),
        Request::Limit { topic, limit } => (
            "ratelimit",
            json!({"topic": topic.as_str(), "capacity": limit.map(|it| it.capacity), "rate": limit.map(|it| it.rate)}),
        ),
        _ => return None,
    })
}
