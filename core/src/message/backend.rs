//! The requests that a store sends to the adapter.

use super::{Command, ReturnTo};
use crate::{Coverage, Events, LogId, Name, TailFrom, Topics};

/// A store's request to the backend.
#[derive(Debug)]
#[expect(missing_docs, reason = "each variant explains its fields")]
pub enum BackendRequest {
    /// Write these events, and answer the `publisher`.
    Produce { topic: Name, events: Events, publisher: Publisher },
    /// Mirror a backend's topic into `internal_topic`, whose [`Name::as_str`] is that topic. `coverage` is
    /// `None` if the mirror has no snapshots, or cannot read a record twice.
    Tail { internal_topic: Name, from: TailFrom, coverage: Option<Coverage> },
    /// Stop mirroring into `internal_topic`.
    Untail { internal_topic: Name },
    /// Send `deferred` back once the log has caught up with what the backend is known to hold of
    /// these topics. A new reader then neither misses its own writes nor mistakes old events for
    /// new.
    CatchUp { topics: Topics, deferred: Deferred },
    /// Mirror these topics. For a pattern, also mirror matching topics that the backend creates
    /// later.
    Follow(Topics),
}

/// The return address of a publish that the adapter writes to the backend.
#[derive(Debug)]
pub struct Publisher(pub(crate) ReturnTo);

/// A command that its store has deferred until a mirror catches up.
#[derive(Debug)]
pub struct Deferred(pub(crate) LogId, pub(crate) Box<Command>);

impl Deferred {
    /// Whether the command starts or stops a feed or a snapshot.
    pub fn is_for_feed(&self) -> bool {
        matches!(*self.1, Command::Watch { .. } | Command::Unwatch { .. })
    }
}
