//! The messages by which wills are stored, withdrawn and published.

use millrace_wal::{Position, StoredEvent};

use crate::{Answer, ApiError, Caller, LogId, Name, Will, WillOwner};

#[derive(Debug)]
pub(crate) struct WillChange {
    pub(crate) topic: Name,
    pub(crate) action: WillAction,
}

#[derive(Debug)]
pub(crate) enum WillAction {
    Leave(Will, Caller),
    /// Removes a connection's wills for the topic.
    Withdraw(WillOwner),
    /// Publishes them, with the rights that the connection had last.
    Publish(WillOwner, Caller),
    /// Counts the connections that have a will of the publisher with this hash.
    Find(u128),
}

/// A message to the store that has the will with this id.
#[derive(Debug)]
pub(crate) enum WillCommand {
    /// The present rights of its user, if there are any.
    Login(u64, Option<Caller>),
    /// How far the marking of stale subjects will have come with the next answer, unless that ends it.
    Marking(u64, Option<StaleCursor>),
    /// The result of its last step.
    Answered(u64, Result<Answer, ApiError>),
    /// This goes to the relay, which asks the other instances for a [`WillAction::Find`].
    Find(Name, u128, super::ReturnTo),
}

/// One step of marking the subjects of a publisher that is gone.
#[derive(Debug)]
pub(crate) struct StaleScan {
    pub(crate) topic: Name,
    /// The log that stores the will, and the will's id.
    pub(crate) will: (LogId, u64),
    /// The `source` and the `id` of the will's event.
    pub(crate) source: Box<str>,
    pub(crate) event_id: Box<str>,
    pub(crate) caller: Caller,
    /// `None` before the first step.
    pub(crate) cursor: Option<StaleCursor>,
    /// The snapshots that this step has read, once it has.
    pub(crate) read: Option<Vec<StoredEvent>>,
}

/// A place in the walk over a topic's snapshots.
#[derive(Clone, Copy, Debug)]
pub(crate) struct StaleCursor {
    pub(crate) walked: Position,
    pub(crate) end: Position,
}
