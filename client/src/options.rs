//! The options of feeds and subscriptions. `docs/feeds.md`, `docs/market-data.md` and `docs/subscriptions.md` say what each does.

use std::collections::BTreeSet;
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
    /// In place of `subject`, a watch list of subjects and patterns, which a [`FeedUpdate`] can change.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub subjects: Option<BTreeSet<String>>,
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
    /// Sends only these members of each event's data.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fields: Option<Vec<String>>,
    /// The broker sends only what has changed. The program still gets each subject's whole state.
    #[serde(skip_serializing_if = "is_default")]
    pub delta: bool,
    /// Marks where published batches end. See [`Message::has_more`](crate::Message::has_more).
    #[serde(skip_serializing_if = "is_default")]
    pub batches: bool,
}

impl FeedOptions {
    /// The new events of a topic or a pattern.
    pub fn new(topic: impl Into<String>) -> Self {
        Self { topic: topic.into(), ..Self::default() }
    }
}

/// A change to an open feed.
#[derive(Clone, Debug, Default, Serialize)]
pub struct FeedUpdate {
    /// New entries of its watch list. They start with their snapshots, if the feed asked for one.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub add: Vec<String>,
    /// Entries that leave its watch list.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub remove: Vec<String>,
    /// Its new interval.
    #[serde(rename = "interval", skip_serializing_if = "Option::is_none")]
    pub interval_ms: Option<u32>,
}

/// What the broker does with a will, beside publishing its event.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct WillOptions {
    /// It also sets `emstale` on each subject whose snapshot has the will's `source`.
    #[serde(skip_serializing_if = "is_default")]
    pub stale: bool,
    /// It pings the client this often, and takes it for dead after three pings without an answer.
    #[serde(rename = "heartbeat", skip_serializing_if = "Option::is_none")]
    pub heartbeat_ms: Option<u32>,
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
