//! What a store asks of the adapter.

use super::{Command, ReturnTo};
use crate::{Coverage, EventBuf, LogId, Name, TailFrom, Topics};

/// Something that a store needs of the backend.
#[derive(Debug)]
#[expect(missing_docs, reason = "each variant explains its fields")]
pub enum BackendRequest {
    /// Write these events, and give the `publisher` its answer.
    Produce { topic: Name, events: Vec<EventBuf>, publisher: Publisher },
    /// Copy the backend's topic into this stream, whose [`Name::as_str`] is that topic. Without
    /// `coverage`, it has no snapshots, or no way to read a record twice.
    Tail { stream: Name, from: TailFrom, coverage: Option<Coverage> },
    /// Stop that.
    Untail { stream: Name },
    /// Send `deferred` back when the log has caught up with what the backend is known to hold of
    /// these topics, so that a new reader neither misses its own writes nor takes old events for new.
    CatchUp { topics: Topics, deferred: Deferred },
    /// Follow these topics, and for a pattern also those that the backend comes to have.
    Follow(Topics),
}

/// Whoever waits for the outcome of a write.
#[derive(Debug)]
pub struct Publisher(pub(crate) ReturnTo);

/// A command that its store has put off.
#[derive(Debug)]
pub struct Deferred(pub(crate) LogId, pub(crate) Box<Command>);
