//! The options of feeds and subscriptions. `docs/feeds.md` and `docs/subscriptions.md` say what each does.

use std::time::Duration;

use serde::Serialize;

/// What a feed follows, and what it starts with.
#[derive(Clone, Debug, Default, Serialize)]
pub struct FeedOptions {
    /// A topic or a pattern.
    pub topic: String,
    /// A subject or a pattern.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub subject: Option<String>,
    /// A condition on the attributes, as CloudEvents SQL or as JSON text.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub filter: Option<String>,
    /// Starts with the newest event of each subject.
    #[serde(skip_serializing_if = "is_default")]
    pub snapshot: bool,
    /// Takes a snapshot even if it is incomplete.
    #[serde(skip_serializing_if = "is_default")]
    pub partial: bool,
    /// Starts with up to so many events of each subject.
    #[serde(skip_serializing_if = "is_default")]
    pub history: u32,
    /// Starts with all that came after this cursor.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub after: Option<String>,
    /// While the reader is behind, sends only the newest event of each subject.
    #[serde(skip_serializing_if = "is_default")]
    pub conflate: bool,
    /// Sends at most one event of each subject in so many milliseconds.
    #[serde(rename = "interval", skip_serializing_if = "is_default")]
    pub interval_ms: u32,
}

impl FeedOptions {
    /// The new events of a topic or a pattern.
    pub fn new(topic: impl Into<String>) -> Self {
        Self { topic: topic.into(), ..Self::default() }
    }
}

/// Which subscribers get an event.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Mode {
    /// One member of each group.
    #[default]
    LoadBalance,
    /// Every subscriber.
    Broadcast,
    /// Every subscriber whose filter matches.
    Multicast,
}

/// A durable subscription. What is left out follows the broker's settings.
#[derive(Clone, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SubscribeOptions {
    /// The subscriber's name. One client has one subscription under each.
    pub client_id: String,
    /// A topic or a pattern.
    pub topic: String,
    /// Which subscribers get an event.
    pub mode: Mode,
    /// The group to join, under [`Mode::LoadBalance`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group: Option<String>,
    /// A condition on the attributes, as CloudEvents SQL or as JSON text.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub filter: Option<String>,
    /// Where a new group starts: `earliest`, `latest`, an offset or a time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start: Option<String>,
    /// One member gets everything, in order.
    #[serde(skip_serializing_if = "is_default")]
    pub exclusive: bool,
    /// A key never has two events in flight.
    #[serde(skip_serializing_if = "is_default")]
    pub ordered: bool,
    /// How long a delivery may stay without an ack.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ack_timeout_ms: Option<u32>,
    /// After so many attempts, an event becomes a dead letter.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_attempts: Option<u32>,
    /// How many deliveries a member may hold without an ack.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_in_flight: Option<u32>,
    /// Whether events past their `emttl` are skipped.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub respect_ttl: Option<bool>,
    /// The largest backlog.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_backlog_bytes: Option<u64>,
    /// What a full backlog does: `reject` or `drop-oldest`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub overflow: Option<String>,
}

impl SubscribeOptions {
    /// A member of the topic's default group.
    pub fn new(client_id: impl Into<String>, topic: impl Into<String>) -> Self {
        Self { client_id: client_id.into(), topic: topic.into(), ..Self::default() }
    }
}

/// What becomes of a delivery that is handed back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Nack {
    /// It is delivered again, after this time.
    Retry(Duration),
    /// It becomes a dead letter.
    Reject,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
