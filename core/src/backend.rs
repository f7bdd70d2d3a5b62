//! What the stores and the adapter say to each other about a backend.
//!
//! The adapter runs a [`Shard`](crate::Shard) without logs, on a core of its own. Through it, it
//! takes [`BackendRequest`](crate::BackendRequest)s from the stores, and is their client like any other.

pub use millrace_wal::record::Check;
use millrace_wal::{ArchivedEvent, Attribute, Value};

use crate::partition_offsets::{FRONTIER, PARTITIONS_MAX};
use crate::{EventBuf, Name, PartitionOffsets};

/// No event can have an attribute of these names, and they are not in the JSON.
const ORIGIN: &str = "@";
const ORIGINAL: &str = "@o";
const EARLIER: &str = "@r";

/// Whether an event was read only for its subject's snapshot. No subscription gets it.
pub(crate) fn is_for_snapshot(event: &ArchivedEvent<'_>) -> bool {
    event.attribute(EARLIER).is_some()
}

/// The place of a record in a backend's topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BackendOffset {
    /// Counts from 0.
    pub partition: u32,
    /// The backend's own, within the partition.
    pub offset: u64,
}

impl BackendOffset {
    /// Where a stored event came from, if that was a backend.
    pub fn of(event: &ArchivedEvent<'_>) -> Option<Self> {
        Self::read(event, ORIGIN)
    }

    /// The same, but for a dead letter that of the event which it stands for.
    pub(crate) fn behind(event: &ArchivedEvent<'_>) -> Option<Self> {
        Self::of(event).or_else(|| Self::read(event, ORIGINAL))
    }

    pub(crate) fn note_in_letter(self, letter: &mut EventBuf) {
        self.note(letter, ORIGINAL);
    }

    fn read(event: &ArchivedEvent<'_>, name: &str) -> Option<Self> {
        let Value::Text(text) = event.attribute(name)? else { return None };
        let (partition, offset) = text.split_once(':')?;
        Some(Self { partition: partition.parse().ok()?, offset: offset.parse().ok()? })
    }

    fn note(self, event: &mut EventBuf, name: &str) {
        add_note(event, name, |text| {
            let mut number = itoa::Buffer::new();
            text.extend([number.format(self.partition), ":"]);
            text.push_str(number.format(self.offset));
        });
    }
}

fn add_note(event: &mut EventBuf, name: &str, write: impl FnOnce(&mut String)) {
    let name_at = event.text.len()..event.text.len() + name.len();
    event.text.push_str(name);
    write(&mut event.text);
    event.attributes.push(Attribute::text(name_at.clone(), name_at.end..event.text.len()));
}

/// Where reading a backend's topic begins.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TailFrom {
    /// In each partition, at the first record of this Unix time in milliseconds, or later.
    Time(u64),
    /// At these records, as far as the checks hold. A partition that is not named is read from its start.
    Records(Vec<BackendOffset>, Vec<Check>),
}

/// How much of a backend's topic the snapshots of its mirror stand for.
#[derive(Clone, Copy, Debug)]
pub struct Coverage {
    /// All of it.
    pub is_whole: bool,
    /// They must be rebuilt from this Unix time, since the look-back has grown or a rebuild was cut short.
    pub rebuild_since_ms: Option<u64>,
    /// How far back a rebuild goes, unless the topic is compacted.
    pub look_back_ms: u64,
}

/// Who keeps track of what has been read, where a backend is the store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mirroring {
    /// The log does, beside the events.
    ByPosition,
    /// The backend does, so it must not hear of it before the events are synced.
    ByAck,
}

/// What a tail's progress is to its mirror.
///
/// A log cannot take events before those that it has. So to reach further back, a mirror drops its
/// snapshots and *rebuilds* them: it reads the records before its position, and then goes on from there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "each variant explains its fields")]
pub enum MirrorStep {
    /// The events are new. With `is_whole`, the snapshots stand for all of the topic.
    Advance { is_whole: bool },
    /// A rebuild from this Unix time begins. There are no events.
    BeginRebuild { since_ms: u64 },
    /// The events are for the snapshots alone.
    Rebuild { is_whole: bool, is_last: bool },
}

/// A tail's progress.
#[derive(Debug)]
pub struct MirrorUpdate {
    /// As in [`BackendRequest::Tail`](crate::BackendRequest::Tail).
    pub stream: Name,
    /// What it is to the mirror.
    pub step: MirrorStep,
    /// Perhaps none.
    pub events: Vec<(EventBuf, BackendOffset)>,
    /// Where a later tail would go on, in each partition where that has changed.
    pub next: Vec<BackendOffset>,
    /// Those that have changed.
    pub checks: Vec<Check>,
    /// In a cluster: `next` in every partition.
    pub partition_offsets: Option<PartitionOffsets>,
    /// How many records the backend has beyond these.
    pub lag: u64,
}

/// A tail's progress, as its store takes it.
#[derive(Debug)]
pub(crate) struct MirrorBatch {
    pub(crate) stream: Name,
    pub(crate) step: MirrorStep,
    pub(crate) events: Vec<EventBuf>,
    pub(crate) next: Vec<BackendOffset>,
    pub(crate) checks: Vec<Check>,
    /// The backend has earlier records than these, in some partition.
    pub(crate) skips: bool,
    /// In a cluster: where the topic stood before these events.
    pub(crate) before: Option<PartitionOffsets>,
    pub(crate) lag: u64,
}

impl From<MirrorUpdate> for MirrorBatch {
    fn from(mirrored: MirrorUpdate) -> Self {
        let MirrorUpdate { stream, step, events, next, checks, partition_offsets: mut before, lag } =
            mirrored;
        let starts_at_zero =
            |partition| events.iter().any(|(_, it)| *it == BackendOffset { partition, offset: 0 });
        let skips = next.iter().any(|next| next.offset > 0 && !starts_at_zero(next.partition));
        if let Some(before) = &mut before {
            events.iter().for_each(|(_, origin)| before.retreat_to(*origin));
        }
        let mut partition_offsets = before.clone().filter(|it| it.0.len() <= PARTITIONS_MAX);
        let noted = |(mut event, origin): (EventBuf, BackendOffset)| {
            origin.note(&mut event, ORIGIN);
            if let MirrorStep::Rebuild { .. } = step {
                add_note(&mut event, EARLIER, |text| text.push('1'));
            }
            if let Some(partition_offsets) = &mut partition_offsets {
                partition_offsets.pass(origin);
                add_note(&mut event, FRONTIER, |text| partition_offsets.write(text));
            }
            event
        };
        let events = events.into_iter().map(noted).collect();
        Self { stream, step, events, next, checks, skips, before, lag }
    }
}
