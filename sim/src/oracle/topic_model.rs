//! Models each topic as a plain list of its events, and checks that confirmed events are durable.

use std::collections::BTreeMap;
use std::fmt;

use millrace_core::{Config, Name, Offset};
use millrace_wal::{Event, Position, Value};

use super::clock::Moment;
use super::ids::{GroupId, PublishId};

pub(super) struct TopicModel {
    topics: BTreeMap<Name, Vec<Entry>>,
    /// How much of each log is synced to disk.
    synced: Vec<Position>,
    /// `wal.sync` is an interval, so events are confirmed before their sync.
    syncs_later: Vec<bool>,
}

pub(super) struct Entry {
    /// Distinguishes the event from one that had the same offset and was lost in a crash.
    pub(super) serial: u64,
    pub(super) json: String,
    pub(super) frame_end: FrameEnd,
    pub(super) appended: Moment,
    /// The arrival time that the broker stored.
    pub(super) unix_ms: u64,
    pub(super) colour: String,
    pub(super) key: Option<i32>,
    pub(super) ttl_ms: Option<u64>,
    pub(super) created_by: CreatedBy,
    /// When a client was first shown that the event is stored.
    pub(super) confirmed_ms: Option<u64>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum CreatedBy {
    Publish(PublishId),
    DeadLetter { group: GroupId, offset: Offset, replayed: Option<FrameEnd> },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct FrameEnd {
    pub(super) log: usize,
    pub(super) end: Position,
}

impl fmt::Display for FrameEnd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "log {} at {}", self.log, self.end)
    }
}

impl TopicModel {
    pub(super) fn new<'a>(log_configs: impl Iterator<Item = &'a Config>) -> Self {
        let syncs_later = Vec::from_iter(log_configs.map(|it| it.sync_interval_ms.is_some()));
        Self {
            topics: BTreeMap::new(),
            synced: vec![Position::default(); syncs_later.len()],
            syncs_later,
        }
    }

    pub(super) fn head(&self, topic: &Name) -> Offset {
        Offset(self.topics.get(topic).map_or(0, Vec::len) as u64)
    }

    /// How many topics and how many events there are.
    pub(super) fn size(&self) -> (u64, u64) {
        (self.topics.len() as u64, self.topics.values().map(Vec::len).sum::<usize>() as u64)
    }

    pub(super) fn entries(&self, topic: &Name) -> impl Iterator<Item = (Offset, &Entry)> {
        (1..).map(Offset).zip(self.topics.get(topic).into_iter().flatten())
    }

    pub(super) fn get(&self, topic: &Name, offset: Offset) -> Option<&Entry> {
        self.topics.get(topic)?.get(offset.0.checked_sub(1)? as usize)
    }

    pub(super) fn entry(&self, topic: &Name, offset: Offset) -> &Entry {
        self.get(topic, offset).unwrap_or_else(|| panic!("{topic:?} has no event {offset}"))
    }

    pub(super) fn entry_mut(&mut self, topic: &Name, offset: Offset) -> &mut Entry {
        self.entry(topic, offset);
        &mut self.topics.get_mut(topic).expect("just found")[offset.0 as usize - 1]
    }

    pub(super) fn push(&mut self, topic: Name, entry: Entry) {
        self.topics.entry(topic).or_default().push(entry);
    }

    /// An answer or a delivery shows a client that an event is stored. Unless the broker is set to
    /// sync later, the event must be synced by now.
    pub(super) fn on_confirmed(&mut self, topic: &Name, offset: Offset, how: &str, now_ms: u64) {
        let frame_end = self.entry(topic, offset).frame_end;
        let is_in_time = self.is_synced(frame_end) || self.syncs_later[frame_end.log];
        assert!(is_in_time, "event {offset} of {topic:?} is {how} before its sync");
        self.entry_mut(topic, offset).confirmed_ms.get_or_insert(now_ms);
    }

    fn is_synced(&self, frame_end: FrameEnd) -> bool {
        frame_end.end <= self.synced[frame_end.log]
    }

    pub(super) fn record_synced(&mut self, positions: impl Iterator<Item = Position>) {
        self.synced.iter_mut().zip(positions).for_each(|(synced, now)| *synced = now.max(*synced));
    }

    /// Truncates the topics to where the logs now end, and returns how many events are lost.
    /// Nothing may be lost that was synced, or confirmed before `due_before_ms`.
    pub(super) fn recover(&mut self, ends: &[Position], due_before_ms: u64) -> u64 {
        for (log, (end, synced)) in ends.iter().zip(&self.synced).enumerate() {
            assert!(end >= synced, "log {log} was synced to {synced}, but is cut at {end}");
        }
        self.synced = ends.to_vec();
        let is_lost = |frame_end: FrameEnd| frame_end.end > ends[frame_end.log];
        let mut count = 0;
        for (topic, entries) in &mut self.topics {
            let lost =
                entries.split_off(entries.partition_point(|entry| !is_lost(entry.frame_end)));
            count += lost.len() as u64;
            for (offset, entry) in (entries.len() + 1..).zip(&lost) {
                let is_due = entry.confirmed_ms.is_some_and(|ms| ms < due_before_ms);
                assert!(!is_due, "event {offset} of {topic:?} was confirmed, and is lost");
            }
            if let (Some(last), Some(next)) = (entries.last(), lost.first()) {
                assert!(
                    last.created_by != next.created_by,
                    "half a batch of {topic:?} has survived"
                );
            }
            for entry in entries {
                if let CreatedBy::DeadLetter { replayed, .. } = &mut entry.created_by {
                    replayed.take_if(|frame_end| is_lost(*frame_end));
                }
            }
        }
        count
    }
}

/// The attribute as text, or an empty string if the event lacks it.
pub(super) fn text(event: &Event<'_>, name: &str) -> String {
    event.attribute(name).map(|value| value.to_text().into_owned()).unwrap_or_default()
}

pub(super) fn integer(event: &Event<'_>, name: &str) -> Option<i32> {
    match event.attribute(name)? {
        Value::Integer(integer) => Some(integer),
        other => panic!("{name} is stored as {other:?}"),
    }
}
