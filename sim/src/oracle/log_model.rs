//! Models one log as feeds see it: its events in order, and what its caches are allowed to evict.

use std::collections::BTreeMap;
use std::fmt;

use millrace_core::{Config, Name, Offset};
use millrace_wal::{Event, Position, Value, record};

use super::clock::Moment;
use super::evictions::Evictions;
use super::topic_model::text;
use crate::plan;

/// What a snapshot counts against `snapshot.size` in addition to its JSON.
const SNAPSHOT_OVERHEAD_BYTES: u64 = 160;

/// The stored causes of a drop.
const EXPIRED: u8 = 1;
const EVICTED: u8 = 2;

/// A topic and a subject, which is empty for the events that have none.
pub(super) type Key = (Name, String);

pub(super) struct LogEvent {
    /// The end of the event's frame.
    pub(super) end: Position,
    pub(super) key: Key,
    pub(super) offset: Offset,
    pub(super) colour: String,
    pub(super) effect: Effect,
    pub(super) appended: Moment,
    /// The arrival time that the broker stored.
    pub(super) unix_ms: u64,
    json_len: u64,
}

/// What an event does to its subject's snapshot.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Effect {
    Replace,
    Keep,
    Delete,
}

impl LogEvent {
    pub(super) fn new(event: &Event<'_>, end: Position, appended: Moment) -> Self {
        let is = |name, flag| event.attribute(name) == Some(Value::Boolean(flag));
        let effect = match (is("emdelete", true), is("emretain", false)) {
            _ if event.dead_letter.is_some() => Effect::Keep,
            (true, _) => Effect::Delete,
            (_, true) => Effect::Keep,
            _ => Effect::Replace,
        };
        Self {
            end,
            key: (plan::topic(event.topic), text(event, "subject")),
            offset: event.offset,
            colour: text(event, "colour"),
            effect,
            appended,
            unix_ms: event.time_ms,
            json_len: event.json_len as u64,
        }
    }
}

impl fmt::Display for LogEvent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { end, key: (topic, subject), offset, .. } = self;
        write!(f, "event {offset} of {topic:?} (subject {subject:?}, at {end})")
    }
}

#[derive(Default)]
pub(super) struct LogModel {
    events: Vec<LogEvent>,
    /// The indexes into `events` for each subject.
    subjects: BTreeMap<Key, Vec<usize>>,
    pub(super) evictions: Evictions,
    /// Retention has removed nothing beyond this position.
    pub(super) trimmed_to: Position,
    /// Where the log ended at each restart.
    pub(super) recovered_ends: Vec<Position>,
    /// Where the log ended at the last restart after which the broker could not rule out a loss.
    pub(super) uncertain_through: Option<Position>,
    drops: Vec<Dropped>,
}

/// A record that drops a topic's snapshots up to an offset.
struct Dropped {
    end: Position,
    topic: Name,
    cause: u8,
    through: Offset,
}

impl LogModel {
    pub(super) fn new(config: &Config) -> Self {
        Self { evictions: Evictions::new(config), ..Self::default() }
    }

    pub(super) fn push(&mut self, event: LogEvent) {
        let replaced = snapshot_of(self.subject_events(&event.key)).map(|snapshot| snapshot.offset);
        if let Some(replaced) = replaced.filter(|_| event.effect != Effect::Keep) {
            self.evictions.remove(&event.key.0, replaced);
        }
        if event.effect == Effect::Replace {
            self.evictions.add(
                &event.key.0,
                event.offset,
                event.json_len + SNAPSHOT_OVERHEAD_BYTES,
            );
        }
        self.subjects.entry(event.key.clone()).or_default().push(self.events.len());
        self.events.push(event);
    }

    /// Removes the events beyond `end`, and undoes their effect on the snapshots.
    pub(super) fn recover(&mut self, end: Position, may_have_lost: bool) {
        self.recovered_ends.push(end);
        self.uncertain_through = may_have_lost.then_some(end).or(self.uncertain_through);
        self.drops.retain(|dropped| dropped.end <= end);
        self.evictions.clear();
        self.subjects.clear();
        let events = std::mem::take(&mut self.events).into_iter();
        events.take_while(|event| event.end <= end).for_each(|event| self.push(event));
        for Dropped { topic, cause, through, .. } in &self.drops {
            self.evictions.drop_through(topic, *through, *cause == EVICTED);
        }
    }

    pub(super) fn on_dropped(&mut self, record: &record::SnapshotsDropped, end: Position) {
        let (topic, cause, through) =
            (plan::topic(&record.topic), record.cause, Offset(record.through));
        if cause == EVICTED {
            self.evictions.check(&topic, through);
        }
        self.evictions.drop_through(&topic, through, cause == EVICTED);
        self.drops.push(Dropped { end, topic, cause, through });
    }

    fn expiries(&self) -> impl Iterator<Item = &Dropped> {
        self.drops.iter().filter(|dropped| dropped.cause == EXPIRED)
    }

    pub(super) fn has_expiries(&self) -> bool {
        self.expiries().next().is_some()
    }

    /// Whether a record at or before `position` says that the snapshot has expired.
    pub(super) fn has_expired(&self, event: &LogEvent, position: Position) -> bool {
        self.expiries()
            .any(|it| it.end <= position && it.topic == event.key.0 && event.offset <= it.through)
    }

    /// The events after `after`, up to and including `through`.
    pub(super) fn between(&self, after: Position, through: Position) -> &[LogEvent] {
        let count = |position| self.events.partition_point(|event| event.end <= position);
        &self.events[count(after.min(through))..count(through)]
    }

    pub(super) fn at(&self, end: Position) -> &LogEvent {
        let index = self.events.binary_search_by_key(&end, |event| event.end);
        &self.events[index.expect("an event ends there")]
    }

    /// The end of the last event that was appended before the millisecond `ms`.
    pub(super) fn head_before(&self, ms: u64) -> Position {
        let last = self.events.iter().rfind(|event| event.appended.ms < ms);
        last.map_or_else(Position::default, |event| event.end)
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = &Key> {
        self.subjects.keys()
    }

    /// A subject's events, newest first.
    pub(super) fn subject_events(
        &self,
        key: &Key,
    ) -> impl Iterator<Item = &LogEvent> + Clone + use<'_> {
        self.subjects.get(key).into_iter().flatten().rev().map(|index| &self.events[*index])
    }

    /// Whether the event's subject has a later event.
    pub(super) fn is_outdated(&self, event: &LogEvent) -> bool {
        self.subject_events(&event.key).next().is_some_and(|newest| newest.end > event.end)
    }
}

/// The current snapshot of a subject, given its events from newest to oldest.
pub(super) fn snapshot_of<'a>(
    mut subject_events: impl Iterator<Item = &'a LogEvent>,
) -> Option<&'a LogEvent> {
    subject_events
        .find(|event| event.effect != Effect::Keep)
        .filter(|event| event.effect == Effect::Replace)
}
