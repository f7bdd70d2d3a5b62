//! What the adapter asks of a backend, and what it hears back.
//!
//! No call blocks. A backend does its work on threads that it starts when it is made, which thereby
//! stay on the adapter's cores, and tells of results through its [`Reporter`]. It reconnects by
//! itself for as long as it lives, and dropping it takes at most a second, whatever its server does.
//!
//! Topics go by Millrace's names here. Each backend maps them to names that are legal for it.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use millrace_core::{
    ApiError, BackendOffset, Check, ErrorCode, EventBuf, Name, StoredEvent, TailFrom,
};
use millrace_wal::Value;

/// A store of topics, each of numbered partitions.
pub trait Backend {
    /// Writes events, in order, and creates the topic if need be. Exactly one [`Report::Produced`]
    /// follows, within [`Common::produce_timeout`]. Events with the same [`Outgoing::key`] keep their
    /// order across calls, and so do events without one. The caller bounds how much is under way.
    fn produce(&mut self, id: ProduceId, topic: &Name, events: Vec<Outgoing>);

    /// Starts reading a topic, which need not exist yet and is not created. Partitions that appear
    /// later are read from their start. One [`Report::Fetched`] follows when there is anything to say.
    ///
    /// A topic has at most one `is_shared` tail, and there may be thousands of those. The others
    /// start further back, each for one subscription; there are few.
    fn tail(&mut self, id: TailId, topic: &Name, from: TailFrom, is_shared: bool);

    /// Says that a tail's last [`Report::Fetched`] is safely stored, and allows the next. However long
    /// that takes, other tails go on and memory stays bounded.
    fn advance(&mut self, id: TailId);

    /// Ends a tail. A report for it may still be on its way.
    fn untail(&mut self, id: TailId);

    /// Asks for a [`Report::Topics`]. None comes if the server is away.
    fn list_topics(&mut self);
}

/// The settings that every backend has.
#[derive(Clone, Debug)]
pub struct Common {
    /// The prefix of this deployment's names.
    pub namespace: Option<String>,
    /// Added to the ids of the groups that it uses.
    pub group_suffix: String,
    /// The largest event that a tail yields. A larger record is unreadable.
    pub event_bytes_max: usize,
    /// After this, a write that is not confirmed has failed.
    pub produce_timeout: Duration,
    /// The longest pause between two attempts to reach the server.
    pub retry_interval: Duration,
    /// How servers are verified.
    pub tls: Tls,
}

/// How servers are verified.
#[derive(Clone, Debug, Default)]
pub struct Tls {
    /// A PEM file or a folder of them, in place of the system's authorities.
    pub ca: Option<PathBuf>,
    /// Any certificate passes.
    pub skip_verify: bool,
}

/// The caller's name for one write.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ProduceId(pub u64);

/// The caller's name for one tail. It is never used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TailId(pub u64);

/// An event on its way to a backend.
#[derive(Clone, Debug)]
pub enum Outgoing {
    /// From a publisher.
    Published(EventBuf),
    /// From the log.
    Forwarded(StoredEvent),
}

impl Outgoing {
    /// The CloudEvent, on one line.
    pub fn json(&self) -> &str {
        match self {
            Self::Published(draft) => draft.json(),
            Self::Forwarded(event) => event.json(),
        }
    }

    /// The attribute of this name.
    pub fn attribute(&self, name: &str) -> Option<Value<'_>> {
        match self {
            Self::Published(draft) => draft.attribute(name),
            Self::Forwarded(event) => event.attribute(name),
        }
    }

    /// What chooses its partition.
    pub fn key(&self) -> Option<std::borrow::Cow<'_, str>> {
        self.attribute("partitionkey").or_else(|| self.attribute("subject")).map(Value::to_text)
    }
}

/// Takes a backend's reports, from any thread. It never blocks.
pub type Reporter = Arc<dyn Fn(Report) + Send + Sync>;

/// What a backend has to say.
#[derive(Debug)]
pub enum Report {
    /// For each event of a write, where the server has stored it for good, or why that is not known.
    Produced(ProduceId, Vec<Result<BackendOffset, Fault>>),
    /// A tail's next events.
    Fetched(TailId, Fetched),
    /// The topics in this deployment's namespace, without the server's own.
    Topics(Vec<Name>),
    /// The server has answered, for the first time or after a fault.
    Up,
    /// An attempt to reach the server has failed, or it has been silent for several seconds. This is
    /// said again after each further attempt, about once in [`Common::retry_interval`].
    Down(Fault),
}

/// A tail's progress: about a megabyte of events at most, in order within each partition.
#[derive(Debug, Default)]
pub struct Fetched {
    /// Perhaps none.
    pub events: Vec<(EventBuf, BackendOffset)>,
    /// Where a later tail would go on, in each partition where that has changed. The first report
    /// has every partition. Empty if the server keeps the position.
    pub next: Vec<BackendOffset>,
    /// Those that have changed, for a later tail's [`TailFrom::Records`].
    pub checks: Vec<Check>,
    /// In the first report, and in one with `gone`: the server is known to have no record before those
    /// that the tail goes on with.
    pub starts_at_oldest: bool,
    /// The server keeps the last record of each key for good.
    pub is_compacted: bool,
    /// The server answers, but the tail cannot reach one of its partitions. A change is worth a report.
    pub is_cut_off: bool,
    /// The tail has now had all that the topic held when it began, or the topic does not exist.
    /// That alone is worth a report, once.
    pub is_caught_up: bool,
    /// How many records lie beyond these, as far as is known.
    pub lag: u64,
    /// Records that were passed over because no event can be made of them.
    pub unreadable: u64,
    /// Records that the server dropped before they were read, or has taken back since. If it has lost
    /// all of a partition, the tail goes on from its start and this counts one.
    pub gone: u64,
}

/// What went wrong, in words that hold no secret.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    /// Its kind.
    pub kind: FaultKind,
    /// For clients and for the log.
    pub message: String,
}

/// The kind of a [`Fault`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FaultKind {
    /// The server is away or did not answer in time. A write may have been stored.
    Unavailable,
    /// The server refuses our credentials or certificate, or we refuse its certificate.
    Denied,
    /// The event is larger than the server takes.
    TooLarge,
    /// The server would never take this event or topic name.
    Invalid,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl From<ApiError> for Fault {
    fn from(ApiError { code, message }: ApiError) -> Self {
        let kind =
            if code == ErrorCode::TooLarge { FaultKind::TooLarge } else { FaultKind::Invalid };
        Self { kind, message }
    }
}
