//! The interface between the adapter and a backend: calls go in, and reports come out.
//!
//! No call blocks. A backend works on threads that it starts when it is created, so they stay on
//! the adapter's cores, and it sends results to its [`Reporter`]. It reconnects by itself for as
//! long as it exists. Dropping it takes at most a second, whatever its server does.
//!
//! Topics have Millrace's names here. Each backend maps them to names that are legal for it.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use millrace_core::{
    ApiError, BackendOffset, Check, ErrorCode, EventBuf, EventRef, Name, StoredEvent, TailFrom,
};
use millrace_wal::Value;

/// A system that stores topics, each of which has numbered partitions.
pub trait Backend {
    /// Writes events, in order, and creates the topic if need be. Exactly one [`Report::Produced`]
    /// follows, within [`BackendOptions::produce_timeout`]. Events with the same [`OutgoingEvent::key`] keep their
    /// order across calls, and so do events without one. The caller limits how much is in flight.
    fn produce(&mut self, id: ProduceId, topic: &Name, events: Vec<OutgoingEvent>);

    /// Starts reading a topic, which need not exist yet and is not created. Partitions that appear
    /// later are read from their start. One [`Report::Fetched`] follows when there is anything to
    /// report.
    ///
    /// A topic has at most one `is_shared` tail, and there may be thousands of those in all. The
    /// other tails are few: each starts further back, for one subscription.
    fn tail(&mut self, id: TailId, topic: &Name, from: TailFrom, is_shared: bool);

    /// Confirms that a tail's last [`Report::Fetched`] is safely stored, and allows the next.
    /// However late this call comes, other tails continue and memory stays bounded.
    fn advance(&mut self, id: TailId);

    /// Ends a tail. A report for it may still be on its way.
    fn untail(&mut self, id: TailId);

    /// Checks again whether a tail's topic is compacted, if the server has such topics. A change
    /// causes a report.
    fn refresh_policy(&mut self, _: TailId) {}

    /// Requests a [`Report::Topics`]. None is sent while the server is unreachable.
    fn list_topics(&mut self);
}

/// The settings that every backend has.
#[derive(Clone, Debug)]
pub struct BackendOptions {
    /// The prefix of this deployment's names.
    pub namespace: Option<String>,
    /// Appended to the ids of the backend's producer and consumer groups.
    pub group_suffix: String,
    /// The largest event that a tail yields. A larger record is unreadable.
    pub event_bytes_max: usize,
    /// After this, a write that is not confirmed has failed.
    pub produce_timeout: Duration,
    /// The longest delay between two attempts to reach the server.
    pub retry_interval: Duration,
    /// How the servers' certificates are verified.
    pub tls: Tls,
}

/// The settings for verifying a server's certificate.
#[derive(Clone, Debug, Default)]
pub struct Tls {
    /// A PEM file, or a folder of them, to use in place of the system's certificate authorities.
    pub ca: Option<PathBuf>,
    /// Accept any certificate.
    pub skip_verify: bool,
}

/// Identifies one write. The caller chooses it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ProduceId(pub u64);

/// Identifies one tail. The caller chooses it and never reuses it, so a late report cannot be taken
/// for that of another tail.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TailId(pub u64);

/// An event on its way to a backend.
#[derive(Clone, Debug)]
pub enum OutgoingEvent {
    /// An event whose publisher waits for the result.
    Published(EventBuf),
    /// An event that is copied from the log.
    Forwarded(StoredEvent),
}

impl OutgoingEvent {
    /// Borrows the CloudEvent.
    pub fn view(&self) -> EventRef<'_> {
        match self {
            Self::Published(event) => event.view(),
            Self::Forwarded(event) => event.view().content,
        }
    }

    /// The length of its JSON.
    pub fn json_len(&self) -> usize {
        self.view().json_len
    }

    /// The attribute of this name.
    pub fn attribute(&self, name: &str) -> Option<Value<'_>> {
        match self {
            Self::Published(event) => event.attribute(name),
            Self::Forwarded(event) => event.attribute(name),
        }
    }

    /// The record key, which chooses the partition.
    pub fn key(&self) -> Option<std::borrow::Cow<'_, str>> {
        self.attribute("partitionkey").or_else(|| self.attribute("subject")).map(Value::to_text)
    }
}

/// Receives a backend's reports, on any thread. It never blocks.
pub type Reporter = Arc<dyn Fn(Report) + Send + Sync>;

/// A result or a change of state, from a backend.
#[derive(Debug)]
pub enum Report {
    /// For each event of a write, where the server has durably stored it, or why it is not
    /// confirmed.
    Produced(ProduceId, Vec<Result<BackendOffset, BackendError>>),
    /// A tail's next events.
    Fetched(TailId, Fetched),
    /// The topics in this deployment's namespace, without the server's own.
    Topics(Vec<Name>),
    /// The server has responded, for the first time or after an outage.
    Up,
    /// An attempt to reach the server has failed, or the server has been silent for several
    /// seconds. It is repeated after further attempts, about once per [`BackendOptions::retry_interval`].
    Down(BackendError),
}

/// A tail's progress: about a megabyte of events at most, in order within each partition.
#[derive(Debug, Default)]
pub struct Fetched {
    /// The events, of which there may be none.
    pub events: Vec<FetchedEvent>,
    /// The next offset of each partition in which that has changed. The first report has every
    /// partition. It is empty if the server keeps the position.
    pub next: Vec<BackendOffset>,
    /// The checks that have changed, for a later tail's [`TailFrom::Records`].
    pub checks: Vec<Check>,
    /// The server is known to have no record before those that the tail reads next. This is valid
    /// in the first report, and in one that counts `lost` records.
    pub starts_at_oldest: bool,
    /// The topic is compacted: the server always keeps the last record of each key.
    pub is_compacted: bool,
    /// The server is up, but the tail cannot reach one of the partitions. Each change causes a
    /// report.
    pub is_unreachable: bool,
    /// The tail has now fetched all that the topic held when it started, or the topic does not
    /// exist. This is set once, and causes a report even without events.
    pub is_caught_up: bool,
    /// How many records follow these, as far as is known.
    pub lag: u64,
    /// How many records cannot be converted to an event. Some have a placeholder in `events`.
    pub unreadable: u64,
    /// How many records the server deleted before they were read, or truncated afterwards. If it
    /// has lost a whole partition, the tail restarts at that partition's start and this counts one.
    pub lost: u64,
    /// The tail has skipped offsets at which compaction may have removed a tombstone.
    pub may_miss_deletions: bool,
}

/// A record as an event.
#[derive(Debug)]
pub struct FetchedEvent {
    /// The event.
    pub event: EventBuf,
    /// Where the record is stored.
    pub backend_offset: BackendOffset,
    /// The record's timestamp in Unix milliseconds, or 0 if it has none.
    pub time_ms: u64,
    /// The record is unreadable, and the event only says so.
    pub is_placeholder: bool,
}

/// Why a write or a connection failed. It never contains a secret.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BackendError {
    /// What the caller may conclude from the error.
    pub kind: ErrorKind,
    /// The text for clients and for the log.
    pub message: String,
}

/// The kind of a [`BackendError`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The server is unreachable or did not respond in time. A write may have been stored.
    Unavailable,
    /// The server refuses our credentials or certificate, or we refuse its certificate.
    Denied,
    /// The event is larger than the server accepts.
    TooLarge,
    /// The server will never accept this event or topic name.
    Invalid,
}

impl fmt::Display for BackendError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl From<ApiError> for BackendError {
    fn from(ApiError { code, message }: ApiError) -> Self {
        let kind =
            if code == ErrorCode::TooLarge { ErrorKind::TooLarge } else { ErrorKind::Invalid };
        Self { kind, message }
    }
}
