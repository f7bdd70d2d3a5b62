//! What the stores and the adapter say to each other about a backend.
//!
//! The adapter runs a [`Shard`](crate::Shard) without logs, on a core of its own. Through it, it
//! takes [`Errand`]s from the stores, and is their client like any other.

use millrace_wal::{ArchivedEvent, Attribute, Value};

use crate::message::{Command, ReturnTo, Write};
use crate::{Draft, LogId, Name, Topics};

/// No event can have an attribute of this name, and it is not in the JSON.
const ORIGIN: &str = "@";

/// The place of a record in a backend's topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Origin {
    /// Counts from 0.
    pub partition: u32,
    /// The backend's own, within the partition.
    pub offset: u64,
}

impl Origin {
    /// Where a stored event came from, if that was a backend.
    pub fn of(event: &ArchivedEvent<'_>) -> Option<Self> {
        let Value::Text(text) = event.attribute(ORIGIN)? else { return None };
        let (partition, offset) = text.split_once(':')?;
        Some(Self { partition: partition.parse().ok()?, offset: offset.parse().ok()? })
    }

    fn note_in(self, event: &mut Draft) {
        let name = event.text.len()..event.text.len() + ORIGIN.len();
        let mut number = itoa::Buffer::new();
        event.text.extend([ORIGIN, number.format(self.partition), ":"]);
        event.text.push_str(number.format(self.offset));
        event.attributes.push(Attribute::text(name.clone(), name.end..event.text.len()));
    }
}

/// Where reading a backend's topic begins.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TailFrom {
    /// In each partition, at the first record of this Unix time in milliseconds, or later.
    Time(u64),
    /// At these records. A partition that is not named is read from its start.
    Records(Vec<Origin>),
}

/// Who keeps track of what has been read, where a backend is the store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mirroring {
    /// The log does, beside the events.
    ByPosition,
    /// The backend does, so it must not hear of it before the events are synced.
    ByAck,
}

/// Something that a store needs of the backend.
#[derive(Debug)]
#[expect(missing_docs, reason = "each variant explains its fields")]
pub enum Errand {
    /// Write these events, and give the `publisher` its answer.
    Produce { topic: Name, events: Vec<Draft>, publisher: Publisher },
    /// Copy the backend's topic into this stream, whose [`Name::as_str`] is that topic.
    Tail { stream: Name, from: TailFrom },
    /// Stop that.
    Untail { stream: Name },
    /// Send `deferred` back when the log has caught up with what the backend is known to hold of
    /// these topics, so that a new reader neither misses its own writes nor takes old events for new.
    CatchUp { topics: Topics, deferred: Deferred },
}

/// Whoever waits for the outcome of a write.
#[derive(Debug)]
pub struct Publisher(pub(crate) ReturnTo);

/// A command that its store has put off.
#[derive(Debug)]
pub struct Deferred(pub(crate) LogId, pub(crate) Box<Command>);

/// A tail's progress.
#[derive(Debug)]
pub struct Mirrored {
    /// As in [`Errand::Tail`].
    pub stream: Name,
    /// Perhaps none.
    pub events: Vec<(Draft, Origin)>,
    /// Where a later tail would go on, in each partition where that has changed.
    pub next: Vec<Origin>,
}

impl Mirrored {
    pub(crate) fn into_write(self) -> Write {
        let Self { stream, events, next } = self;
        let starts_at_zero =
            |partition| events.iter().any(|(_, it)| *it == Origin { partition, offset: 0 });
        let skips = next.iter().any(|next| next.offset > 0 && !starts_at_zero(next.partition));
        let noted = |(mut event, origin): (Draft, Origin)| {
            origin.note_in(&mut event);
            event
        };
        Write::Mirror {
            stream,
            events: events.into_iter().map(noted).collect(),
            next: next.into(),
            skips,
        }
    }
}
