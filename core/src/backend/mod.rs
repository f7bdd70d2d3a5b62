//! The types that the stores and the adapter exchange about a backend.
//!
//! The adapter runs a [`Shard`](crate::Shard) without logs, on a core of its own. Through that
//! shard it receives [`BackendRequest`](crate::BackendRequest)s from the stores, and sends them
//! requests like any other client.

mod offsets;

pub use millrace_wal::record::Check;
use millrace_wal::{Event, Value};

pub use self::offsets::PartitionOffsets;
pub(crate) use self::offsets::TopicOffsets;
use self::offsets::{OFFSETS_ATTRIBUTE, PARTITIONS_MAX};
use crate::event::is_stale_mark;
use crate::{EventBuf, Name, Parser};

/// The hidden attributes of mirrored events. They are in an event's attribute table but not in its
/// JSON, and their names are not legal in a published event.
const OFFSET_ATTRIBUTE: &str = "@";
const ORIGINAL_OFFSET_ATTRIBUTE: &str = "@o";
const FOR_SNAPSHOT_ATTRIBUTE: &str = "@r";
const LATE_ATTRIBUTE: &str = "@l";

/// Marks a mirrored event as older than its subject's snapshot, which it therefore leaves alone.
/// Readers that keep their own state see that in the extension `emlate`.
pub fn mark_late(event: &mut EventBuf) {
    let extension = [("emlate", Value::Boolean(true))];
    (*event, _) = EventBuf::extended(&mut Parser::default(), &event.json(), &extension);
    event.add_hidden_attribute(LATE_ATTRIBUTE, |text| text.push('1'));
}

pub(crate) fn is_late(event: &Event<'_>) -> bool {
    event.attribute(LATE_ATTRIBUTE).is_some()
}

/// Marks a mirrored event as being only for its subject's snapshot, and for feeds.
pub fn mark_for_snapshot(event: &mut EventBuf) {
    if event.attribute(FOR_SNAPSHOT_ATTRIBUTE).is_none() {
        event.add_hidden_attribute(FOR_SNAPSHOT_ATTRIBUTE, |text| text.push('1'));
    }
}

/// Whether an event is only for its subject's snapshot: in a rebuild, in place of an
/// unreadable record, or to mark the subject as stale. No subscription receives such an event.
pub(crate) fn is_for_snapshot(event: &Event<'_>) -> bool {
    event.attribute(FOR_SNAPSHOT_ATTRIBUTE).is_some()
}

/// The position of a record in a backend's topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BackendOffset {
    /// The record's partition, counted from 0.
    pub partition: u32,
    /// The backend's offset of the record within that partition.
    pub offset: u64,
}

impl BackendOffset {
    /// The backend offset that a stored event was mirrored from, if any.
    pub fn of(event: &Event<'_>) -> Option<Self> {
        Self::read(event, OFFSET_ATTRIBUTE)
    }

    /// Like [`Self::of`], but for a dead letter returns the offset of the original event.
    pub(crate) fn of_original(event: &Event<'_>) -> Option<Self> {
        Self::of(event).or_else(|| Self::read(event, ORIGINAL_OFFSET_ATTRIBUTE))
    }

    pub(crate) fn add_to_dead_letter(self, dead_letter: &mut EventBuf) {
        self.write(dead_letter, ORIGINAL_OFFSET_ATTRIBUTE);
    }

    fn read(event: &Event<'_>, name: &str) -> Option<Self> {
        let Value::Text(text) = event.attribute(name)? else { return None };
        let (partition, offset) = text.split_once(':')?;
        Some(Self { partition: partition.parse().ok()?, offset: offset.parse().ok()? })
    }

    fn write(self, event: &mut EventBuf, name: &str) {
        event.add_hidden_attribute(name, |text| {
            let mut number = itoa::Buffer::new();
            text.extend([number.format(self.partition), ":"]);
            text.push_str(number.format(self.offset));
        });
    }
}

/// Where reading a backend's topic begins.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TailFrom {
    /// In each partition, at the first record at or after this Unix time in milliseconds.
    Time(u64),
    /// At these records, provided that the checks hold. A partition that is not listed is read from
    /// its start.
    Records(Vec<BackendOffset>, Vec<Check>),
}

/// How much of a backend's topic the snapshots of its mirror cover.
#[derive(Clone, Copy, Debug)]
pub struct Coverage {
    /// True if they cover the whole topic.
    pub is_whole: bool,
    /// The Unix time from which the snapshots must be rebuilt, because the look-back has grown or a
    /// rebuild was interrupted.
    pub rebuild_since_ms: Option<u64>,
    /// How far back a rebuild goes, unless the topic is compacted.
    pub look_back_ms: u64,
}

/// Who tracks how far a mirror has read, when a backend holds the events.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mirroring {
    /// The log stores the position together with the events.
    ByPosition,
    /// The backend tracks acks, so a record may be acked only once its event is synced.
    ByAck,
}

/// What a [`MirrorUpdate`] does to its mirror.
///
/// A log cannot insert events before those that it has. To reach further back, a mirror therefore
/// drops its snapshots and *rebuilds* them: it reads the records before its position, and then
/// continues from that position.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "each variant explains its fields")]
pub enum MirrorStep {
    /// The events are new. With `is_whole`, the snapshots cover the whole topic.
    Advance { is_whole: bool },
    /// A rebuild from this Unix time begins. The update has no events.
    BeginRebuild { since_ms: u64 },
    /// The events are only for the snapshots.
    Rebuild { is_whole: bool, is_last: bool },
}

/// What a tail has read from the backend since its last update.
#[derive(Debug)]
pub struct MirrorUpdate {
    /// The mirror to update, as in [`BackendRequest::Tail`](crate::BackendRequest::Tail).
    pub internal_topic: Name,
    /// What the update does to the mirror.
    pub step: MirrorStep,
    /// The events that were read, if any, each with its backend offset.
    pub events: Vec<(EventBuf, BackendOffset)>,
    /// Where a restarted tail would resume, for each partition in which that has changed.
    pub next: Vec<BackendOffset>,
    /// The checks that have changed.
    pub checks: Vec<Check>,
    /// In a cluster, the resume offsets of all partitions.
    pub partition_offsets: Option<PartitionOffsets>,
    /// How many records the backend has beyond these.
    pub lag: u64,
}

/// A [`MirrorUpdate`] as its store receives it, with the offsets moved into the events' hidden
/// attributes.
#[derive(Debug)]
pub(crate) struct MirrorBatch {
    pub(crate) internal_topic: Name,
    pub(crate) step: MirrorStep,
    pub(crate) events: Vec<EventBuf>,
    pub(crate) next: Vec<BackendOffset>,
    pub(crate) checks: Vec<Check>,
    /// True if, in some partition, the backend has records before these.
    pub(crate) skips: bool,
    /// In a cluster, the topic's offsets before these events.
    pub(crate) before: Option<PartitionOffsets>,
    pub(crate) lag: u64,
}

impl From<MirrorUpdate> for MirrorBatch {
    fn from(update: MirrorUpdate) -> Self {
        let MirrorUpdate {
            internal_topic,
            step,
            events,
            next,
            checks,
            partition_offsets: mut before,
            lag,
        } = update;
        let starts_at_zero =
            |partition| events.iter().any(|(_, it)| *it == BackendOffset { partition, offset: 0 });
        let skips = next.iter().any(|next| next.offset > 0 && !starts_at_zero(next.partition));
        if let Some(before) = &mut before {
            events.iter().for_each(|(_, backend_offset)| before.retreat_to(*backend_offset));
        }
        let mut partition_offsets = before.clone().filter(|it| it.0.len() <= PARTITIONS_MAX);
        let with_offsets = |(mut event, backend_offset): (EventBuf, BackendOffset)| {
            backend_offset.write(&mut event, OFFSET_ATTRIBUTE);
            if matches!(step, MirrorStep::Rebuild { .. }) || is_stale_mark(event.view()) {
                mark_for_snapshot(&mut event);
            }
            if let Some(partition_offsets) = &mut partition_offsets {
                partition_offsets.pass(backend_offset);
                event.add_hidden_attribute(OFFSETS_ATTRIBUTE, |text| partition_offsets.write(text));
            }
            event
        };
        let events = events.into_iter().map(with_offsets).collect();
        Self { internal_topic, step, events, next, checks, skips, before, lag }
    }
}
