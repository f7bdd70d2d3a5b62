//! Remembers recent events by topic, `source` and `id`, so that a publisher can safely retry.
//!
//! After a restart the memory is rebuilt from the last checkpoint and the events since.

use std::collections::VecDeque;

use foldhash::HashMap;
use millrace_wal::record::{DedupEntries, DedupEntry, Record};
use millrace_wal::{
    ArchivedEvent, ClockCorrections, Epoch, Mark, Offset, Position, Replayed, StoredEvent, Value,
};
use xxhash_rust::xxh3::Xxh3Default;

use crate::feed::FeedPosition;
use crate::{Config, Cursor, EventBuf, Name, Now, Stats};

/// What one remembered event takes in the queue and the table, with the slack of both.
const ENTRY_BYTES: u64 = 128;

/// How many expired events to forget at a time, so that forgetting never stalls a shard.
const EXPIRE_MAX: usize = 16_384;

type Identity = [u8; 16];

/// Whether an event repeats an earlier one.
#[derive(Clone, Copy)]
pub(crate) enum Lookup {
    New(Identity),
    Seen(Cursor),
    /// It repeats the event with this index among the new events of its batch.
    SeenInBatch(usize),
}

pub(crate) struct Dedup {
    window_ms: u64,
    capacity: usize,
    /// The remembered events, in the order of the log.
    events: VecDeque<DedupEntry>,
    /// Events are numbered as they are remembered, and this is the number of `events[0]`.
    first_number: u64,
    numbers: HashMap<Identity, u64>,
}

fn identity_of(topic: &Name, event: &EventBuf) -> Identity {
    identity(topic.key(), event.attribute("source"), event.attribute("id"))
}

fn identity(topic: &str, source: Option<Value<'_>>, id: Option<Value<'_>>) -> Identity {
    let mut hasher = Xxh3Default::new();
    for part in [Some(Value::Text(topic)), source, id] {
        if let Some(Value::Text(text)) = part {
            hasher.update(text.as_bytes());
        }
        // No part can hold this byte.
        hasher.update(&[0]);
    }
    hasher.digest128().to_le_bytes()
}

fn seen(
    identity: Identity,
    event: &ArchivedEvent<'_>,
    Mark { epoch, position }: Mark,
) -> DedupEntry {
    DedupEntry {
        identity,
        time_ms: event.time_ms(),
        offset: event.offset().0,
        position: position.0,
        epoch: epoch.0,
    }
}

fn arrival_ms(seen: &DedupEntry, corrections: &ClockCorrections) -> u64 {
    corrections.arrival_ms(Position(seen.position), seen.time_ms)
}

fn cursor(topic: &Name, seen: &DedupEntry) -> Cursor {
    let mark = Mark { epoch: Epoch(seen.epoch), position: Position(seen.position) };
    Cursor::new(topic.key(), FeedPosition { offset: Offset(seen.offset), mark })
}

impl Dedup {
    /// Returns `None` if deduplication is off.
    pub(super) fn new(config: &Config) -> Option<Self> {
        Some(Self {
            window_ms: config.dedup_window_ms?,
            capacity: (config.dedup_bytes / config.logs as u64 / ENTRY_BYTES).max(1) as usize,
            events: VecDeque::new(),
            first_number: 0,
            numbers: HashMap::default(),
        })
    }

    pub(super) fn replay(&mut self, replayed: &Replayed<'_>) {
        match replayed {
            Replayed::Event(event, mark) if event.dead_letter().is_none() => {
                let identity =
                    identity(event.topic(), event.attribute("source"), event.attribute("id"));
                self.events.push_back(seen(identity, event, *mark));
            }
            Replayed::Record(Record::DedupEntries(slice)) => self.events.extend(&slice.events),
            _ => {}
        }
    }

    /// Sorts the events, because a checkpoint's slices lie between newer events and may repeat them.
    pub(super) fn finish_replay(mut self) -> Self {
        let mut events = Vec::from(std::mem::take(&mut self.events));
        events.sort_unstable_by_key(|event| event.position);
        events.dedup();
        events[events.len().saturating_sub(self.capacity)..]
            .iter()
            .for_each(|event| self.push(*event));
        self
    }

    /// Looks up each event of a batch.
    pub(super) fn find_duplicates(
        &self,
        topic: &Name,
        events: &[EventBuf],
        now: Now,
        corrections: &ClockCorrections,
    ) -> Vec<Lookup> {
        let mut batch = HashMap::default();
        let look_up = |event| {
            let identity = identity_of(topic, event);
            match self.find(identity).filter(|seen| !self.is_expired(seen, now, corrections)) {
                Some(seen) => Lookup::Seen(cursor(topic, seen)),
                None if events.len() == 1 => Lookup::New(identity),
                None => {
                    let next = batch.len();
                    match *batch.entry(identity).or_insert(next) {
                        index if index < next => Lookup::SeenInBatch(index),
                        _ => Lookup::New(identity),
                    }
                }
            }
        };
        events.iter().map(look_up).collect()
    }

    /// `stored` are the events whose lookup was `New`.
    pub(super) fn remember<'a>(
        &mut self,
        lookups: &[Lookup],
        stored: impl Iterator<Item = &'a StoredEvent>,
        corrections: &ClockCorrections,
        stats: &Stats,
    ) {
        let identities = lookups.iter().filter_map(|lookup| match lookup {
            Lookup::New(identity) => Some(*identity),
            Lookup::Seen(_) | Lookup::SeenInBatch(_) => None,
        });
        for (identity, event) in identities.zip(stored) {
            if self.events.len() == self.capacity {
                let is_early =
                    arrival_ms(&self.events[0], corrections) + self.window_ms > event.time_ms();
                stats.dedup_evicted.add(is_early.into());
                self.pop();
            }
            self.push(seen(identity, event, event.mark()));
        }
    }

    pub(super) fn expire(&mut self, now: Now, corrections: &ClockCorrections) {
        let oldest = self.events.iter().take(EXPIRE_MAX);
        let expired = oldest.take_while(|seen| self.is_expired(seen, now, corrections)).count();
        (0..expired).for_each(|_| self.pop());
    }

    /// The number that the next event will get. A checkpoint covers those below it.
    pub(super) fn end(&self) -> u64 {
        self.first_number + self.events.len() as u64
    }

    /// Up to `max` of the events numbered `from` to `end`, and the number to go on from.
    pub(super) fn checkpoint_slice(
        &self,
        from: u64,
        end: u64,
        max: usize,
    ) -> Option<(DedupEntries, u64)> {
        let from = from.max(self.first_number);
        let to = end.min(from + max as u64);
        let indexes =
            (from - self.first_number) as usize..to.checked_sub(self.first_number)? as usize;
        (from < to)
            .then(|| (DedupEntries { events: self.events.range(indexes).copied().collect() }, to))
    }

    fn find(&self, identity: Identity) -> Option<&DedupEntry> {
        let number = self.numbers.get(&identity)?;
        Some(&self.events[(number - self.first_number) as usize])
    }

    fn is_expired(&self, seen: &DedupEntry, now: Now, corrections: &ClockCorrections) -> bool {
        arrival_ms(seen, corrections) + self.window_ms < now.unix_ms
    }

    fn push(&mut self, event: DedupEntry) {
        self.numbers.insert(event.identity, self.end());
        self.events.push_back(event);
    }

    fn pop(&mut self) {
        let event = self.events.pop_front().expect("only a remembered event is forgotten");
        // The same identity may have been stored again after this one's window.
        if self.numbers.get(&event.identity) == Some(&self.first_number) {
            self.numbers.remove(&event.identity);
        }
        self.first_number += 1;
    }
}
