//! Every event of every topic, in a plain list.

use std::collections::BTreeMap;
use std::fmt;

use millrace_core::{Name, Offset};
use millrace_wal::{ArchivedEvent, Position, Value};

use super::journal::Fact;
use super::{GroupId, Moment, Oracle, PublishId};
use crate::coverage::Seen;
use crate::plan;

pub(crate) struct Ledger {
    topics: BTreeMap<Name, Vec<Entry>>,
    /// How much of each log is on the platter.
    synced: Vec<Position>,
}

pub(crate) struct Entry {
    /// Tells it apart from an event that a crash took back, and whose offset it has.
    pub(crate) serial: u64,
    pub(crate) json: String,
    pub(super) place: Place,
    pub(super) appended: Moment,
    /// When the broker says that it arrived.
    pub(super) unix_ms: u64,
    pub(super) colour: String,
    pub(super) key: Option<i32>,
    pub(super) ttl_ms: Option<u64>,
    pub(super) origin: Origin,
    /// When a client was first told of it in a way that promises to keep it.
    pub(super) promised_ms: Option<u64>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Origin {
    Publish(PublishId),
    DeadLetter { group: GroupId, offset: Offset, replayed: Option<Place> },
}

/// The end of a frame.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Place {
    pub(super) log: usize,
    pub(super) end: Position,
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "log {} at {}", self.log, self.end)
    }
}

impl Ledger {
    pub(super) fn new(logs: usize) -> Self {
        Self { topics: BTreeMap::new(), synced: vec![Position::default(); logs] }
    }

    pub(crate) fn head(&self, topic: &Name) -> Offset {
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

    pub(crate) fn entry(&self, topic: &Name, offset: Offset) -> &Entry {
        self.get(topic, offset).unwrap_or_else(|| panic!("{topic:?} has no event {offset}"))
    }

    pub(super) fn entry_mut(&mut self, topic: &Name, offset: Offset) -> &mut Entry {
        self.entry(topic, offset);
        &mut self.topics.get_mut(topic).expect("just found")[offset.0 as usize - 1]
    }

    pub(super) fn is_synced(&self, place: Place) -> bool {
        place.end <= self.synced[place.log]
    }

    pub(super) fn note_synced(&mut self, positions: impl Iterator<Item = Position>) {
        self.synced.iter_mut().zip(positions).for_each(|(synced, now)| *synced = now.max(*synced));
    }

    /// Cuts the ledger where the logs now end, which must spare all that was synced, and all that
    /// was promised before `due_before_ms`. Returns how many events are lost.
    pub(super) fn recover(&mut self, ends: &[Position], due_before_ms: u64) -> u64 {
        for (log, (end, synced)) in ends.iter().zip(&self.synced).enumerate() {
            assert!(end >= synced, "log {log} was synced to {synced}, but is cut at {end}");
        }
        self.synced = ends.to_vec();
        let is_lost = |place: Place| place.end > ends[place.log];
        let mut count = 0;
        for (topic, entries) in &mut self.topics {
            let lost = entries.split_off(entries.partition_point(|entry| !is_lost(entry.place)));
            count += lost.len() as u64;
            for (offset, entry) in (entries.len() + 1..).zip(&lost) {
                let is_due = entry.promised_ms.is_some_and(|ms| ms < due_before_ms);
                assert!(!is_due, "event {offset} of {topic:?} was promised, and is lost");
            }
            if let (Some(last), Some(next)) = (entries.last(), lost.first()) {
                assert!(last.origin != next.origin, "half a batch of {topic:?} has survived");
            }
            for entry in entries {
                if let Origin::DeadLetter { replayed, .. } = &mut entry.origin {
                    replayed.take_if(|place| is_lost(*place));
                }
            }
        }
        count
    }
}

impl Oracle {
    pub(super) fn on_event(&mut self, event: &ArchivedEvent<'_>, place: Place) {
        let (topic, offset) = (plan::topic(event.topic()), event.offset());
        let head = self.ledger.head(&topic);
        assert_eq!(offset, head.next(), "the offsets of {topic:?} have a hole or a repeat");
        let origin = match event.letter() {
            Some(letter) => self.on_letter(event, letter),
            None => self.on_published(event, &topic),
        };
        tracing::debug!(
            "{}: {place} gets {offset} of {topic:?}: {:.90}",
            self.now.ms,
            event.json()
        );
        let entry = Entry {
            serial: self.new_serial(),
            json: event.json().to_owned(),
            place,
            appended: self.moment(),
            unix_ms: event.time_ms(),
            colour: text(event, "colour"),
            key: integer(event, "partitionkey"),
            ttl_ms: integer(event, "emttl").map(|ms| ms as u64),
            origin,
            promised_ms: None,
        };
        self.journals[place.log].push(Fact::new(event, place.end, entry.appended));
        self.roster.on_event(&topic, offset, &entry);
        self.ledger.topics.entry(topic).or_default().push(entry);
        self.coverage.note(Seen::Stored);
    }

    /// A client is told that an event is stored, by an answer or a delivery. Unless the broker is
    /// set to sync later, the event has to be on the platter by now.
    pub(super) fn promise(&mut self, topic: &Name, offset: Offset, how: &str) {
        let place = self.ledger.entry(topic, offset).place;
        let is_in_time =
            self.ledger.is_synced(place) || self.plan.config.sync_interval_ms.is_some();
        assert!(is_in_time, "event {offset} of {topic:?} is {how} before its sync");
        self.ledger.entry_mut(topic, offset).promised_ms.get_or_insert(self.now.ms);
    }
}

/// Empty if the event lacks the attribute.
pub(super) fn text(event: &ArchivedEvent<'_>, name: &str) -> String {
    event.attribute(name).map(|value| value.to_text().into_owned()).unwrap_or_default()
}

pub(super) fn integer(event: &ArchivedEvent<'_>, name: &str) -> Option<i32> {
    match event.attribute(name)? {
        Value::Integer(integer) => Some(integer),
        other => panic!("{name} is stored as {other:?}"),
    }
}
