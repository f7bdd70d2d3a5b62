//! Remembers recent events by topic, `source` and `id`, so that a publisher can safely retry.
//!
//! Each topic's events form a queue in the order of the log, so the topic that holds the most can forget
//! its oldest. After a restart the memory is rebuilt from the last checkpoint and the events since.

use std::collections::BTreeSet;
use std::hash::BuildHasher;

use foldhash::HashMap;
use foldhash::fast::RandomState;
use millrace_wal::record::{DedupEntries, DedupEntry, Record, TopicDedupEntries};
use millrace_wal::{ClockCorrections, Epoch, Event, Mark, Offset, Position, StoredEvent, Value};
use xxhash_rust::xxh3::Xxh3Default;

use super::topics::{TopicCatalog, TopicId};
use crate::budget::Usage;
use crate::feed::FeedPosition;
use crate::tables::{ChunkedSlab, ChunkedVec, HashIndex};
use crate::{
    Cursor, EventRef, EventRefs, LOOKUP_WORK, LogSet, Name, Now, SLICE_WORK, Slice, Stats, Step,
};

/// What one remembered event takes in its slot and in the index, and its part of its topic's queue.
const ENTRY_BYTES: u64 = 128;

/// The queue of the events from checkpoints that did not name their topics.
const UNKNOWN_TOPIC: usize = 0;

type Identity = [u8; 16];

/// The new events of a batch so far, each with its index among them.
pub(super) type BatchIdentities = HashMap<Identity, usize>;

/// Whether an event repeats an earlier one.
#[derive(Clone, Copy)]
pub(crate) enum Lookup {
    New(Identity),
    Seen(Cursor),
    /// It repeats the event with this index among the new events of its batch.
    SeenInBatch(usize),
}

struct Remembered {
    entry: DedupEntry,
    next: Option<u32>,
}

#[derive(Default)]
struct Queue {
    first: Option<u32>,
    last: Option<u32>,
    /// Its key in `by_age`, which is corrected only when it is read.
    listed_at: Option<Position>,
}

/// A place in a queue that can be found again after events have been forgotten.
#[derive(Clone, Copy, Default)]
struct Place {
    queue: usize,
    /// The id and the position of the event before the place.
    after: Option<(u32, u64)>,
}

/// How far a checkpoint has come. The events beyond `end` follow it in the log.
#[derive(Clone, Copy)]
pub(crate) struct DedupCursor {
    place: Place,
    end: u64,
}

#[derive(Default)]
struct Replay {
    first_event: Option<Position>,
    /// Where the next event of a checkpoint goes, since it is older than the replayed ones.
    place: Place,
    restored_bytes: u64,
}

pub(crate) struct Dedup {
    /// With `None`, deduplication is off.
    window_ms: Option<u64>,
    events: ChunkedSlab<Remembered>,
    by_identity: HashIndex,
    hasher: RandomState,
    queues: ChunkedVec<Queue>,
    by_age: BTreeSet<(Position, usize)>,
    usage: Usage,
    /// The position of the newest event.
    end: u64,
    /// How many events have come since the last expiry.
    new_events: usize,
    replay: Replay,
}

fn queue_of(topic: TopicId) -> usize {
    topic + 1
}

fn identity_of(topic: &Name, event: EventRef<'_>) -> Identity {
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

fn seen(identity: Identity, event: &Event<'_>, Mark { epoch, position }: Mark) -> DedupEntry {
    DedupEntry {
        identity,
        time_ms: event.time_ms,
        offset: event.offset.0,
        position: position.0,
        epoch: epoch.0,
    }
}

fn cursor(topic: &Name, seen: &DedupEntry) -> Cursor {
    let mark = Mark { epoch: Epoch(seen.epoch), position: Position(seen.position) };
    Cursor::new(topic.key(), FeedPosition { offset: Offset(seen.offset), mark })
}

impl Dedup {
    pub(super) fn new(set: &LogSet) -> Self {
        let (events, by_identity, hasher, queues, by_age, end, new_events, replay) =
            Default::default();
        let (window_ms, usage) = (set.config.dedup_window_ms, Usage::new(&set.dedup));
        Self {
            window_ms,
            events,
            by_identity,
            hasher,
            queues,
            by_age,
            usage,
            end,
            new_events,
            replay,
        }
    }

    /// A longer window covers the events that are still remembered, and those that follow.
    pub(super) fn reconfigure(&mut self, set: &LogSet) {
        self.window_ms = set.config.dedup_window_ms;
    }

    pub(super) fn is_enabled(&self) -> bool {
        self.window_ms.is_some()
    }

    pub(super) fn replay_event(&mut self, topic: TopicId, event: &Event<'_>, mark: Mark) {
        self.replay.first_event.get_or_insert(mark.position);
        if self.is_enabled() && event.dead_letter.is_none() {
            let identity = identity(event.topic, event.attribute("source"), event.attribute("id"));
            self.push(queue_of(topic), seen(identity, event, mark));
            // No other log can make room yet. What the checkpoint held, this one was entitled to.
            let bytes_max = self.usage.room().max(self.replay.restored_bytes);
            while let Some(excess) = self.usage.excess_over(bytes_max) {
                self.pop(excess.topic);
            }
        }
    }

    /// Takes in a slice of a checkpoint, without the events that the replay has brought already.
    pub(super) fn restore(&mut self, topic: Option<TopicId>, entries: &[DedupEntry]) {
        let queue = topic.map_or(UNKNOWN_TOPIC, queue_of);
        for entry in entries {
            let is_replayed =
                self.replay.first_event.is_some_and(|first| first.0 <= entry.position);
            if is_replayed
                || !self.is_enabled()
                || self.find(entry.identity, |it| it == entry).is_some()
            {
                continue;
            }
            let place = Some(self.replay.place).filter(|place| place.queue == queue);
            let previous = place.and_then(|place| self.before(place));
            let previous = previous.filter(|id| self.events[*id].entry.position < entry.position);
            let id = self.insert(queue, previous, *entry);
            self.replay.place = Place { queue, after: Some((id, entry.position)) };
            self.replay.restored_bytes += ENTRY_BYTES;
        }
    }

    /// Looks up each event of a batch. An event that went with its topic's deletion does not count.
    /// If the events are only a part of their batch, `earlier` has the parts before them.
    pub(super) fn find_duplicates(
        &self,
        topic: &Name,
        events: EventRefs<'_>,
        earlier: Option<&mut BatchIdentities>,
        deleted_through: impl Fn() -> Offset,
        (now, corrections): (Now, &ClockCorrections),
    ) -> Vec<Lookup> {
        let (is_alone, mut own) = (events.len() == 1 && earlier.is_none(), HashMap::default());
        let batch = earlier.unwrap_or(&mut own);
        let counts = |seen: &DedupEntry| {
            !self.is_expired(seen, now, corrections) && Offset(seen.offset) > deleted_through()
        };
        let look_up = |event| {
            let identity = identity_of(topic, event);
            match self.find(identity, counts) {
                Some(seen) => Lookup::Seen(cursor(topic, seen)),
                None if is_alone => Lookup::New(identity),
                None => {
                    let next = batch.len();
                    match *batch.entry(identity).or_insert(next) {
                        index if index < next => Lookup::SeenInBatch(index),
                        _ => Lookup::New(identity),
                    }
                }
            }
        };
        events.map(look_up).collect()
    }

    /// `stored` are the events whose lookup was `New`.
    pub(super) fn remember<'a>(
        &mut self,
        topic: TopicId,
        lookups: &[Lookup],
        stored: impl Iterator<Item = &'a StoredEvent>,
        stats: &Stats,
    ) {
        let identities = lookups.iter().filter_map(|lookup| match lookup {
            Lookup::New(identity) => Some(*identity),
            Lookup::Seen(_) | Lookup::SeenInBatch(_) => None,
        });
        for (identity, event) in identities.zip(stored) {
            self.push(queue_of(topic), seen(identity, &event.view(), event.mark()));
        }
        self.new_events += lookups.len();
        stats.charge(lookups.len() * LOOKUP_WORK);
    }

    /// Forgets a slice of the events that are over the size or, with `checks_age`, past the window.
    pub(super) fn expire(
        &mut self,
        checks_age: bool,
        now: Now,
        corrections: &ClockCorrections,
        stats: &Stats,
    ) -> Step {
        let work = SLICE_WORK / 2 + 2 * LOOKUP_WORK * std::mem::take(&mut self.new_events);
        let slice = Slice::of(work, stats);
        // What is past its window makes room before anything else has to.
        while (checks_age || self.usage.excess().is_some()) && self.expire_oldest(now, corrections)
        {
            stats.charge(LOOKUP_WORK);
            if slice.is_over(stats) {
                return Step::More;
            }
        }
        while let Some(excess) = self.usage.excess() {
            for _ in 0..excess.bytes.div_ceil(ENTRY_BYTES) {
                if slice.is_over(stats) {
                    return Step::More;
                }
                self.pop(excess.topic);
                stats.dedup_evicted.add(1);
                stats.charge(LOOKUP_WORK);
            }
        }
        Step::Done
    }

    /// Forgets an event of the first queue in `by_age`, or lists that anew. Returns false if nothing is due.
    fn expire_oldest(&mut self, now: Now, corrections: &ClockCorrections) -> bool {
        let Some(&(listed_at, queue)) = self.by_age.first() else { return false };
        match self.queues[queue].first.map(|id| self.events[id].entry) {
            Some(oldest) if self.is_expired(&oldest, now, corrections) => self.pop(queue),
            Some(oldest) if oldest.position == listed_at.0 => return false,
            oldest => self.list(queue, oldest.map(|it| Position(it.position))),
        }
        true
    }

    /// Forgets a slice of a removed topic's events.
    pub(super) fn forget_topic(&mut self, topic: TopicId, slice: Slice, stats: &Stats) -> Step {
        while self.usage.of(queue_of(topic)) > 0 {
            if slice.is_over(stats) {
                return Step::More;
            }
            self.pop(queue_of(topic));
            stats.charge(LOOKUP_WORK);
        }
        Step::Done
    }

    pub(super) fn begin_checkpoint(&self) -> DedupCursor {
        DedupCursor { place: Place::default(), end: self.end }
    }

    /// The records of about `max` events or topics from a cursor on, and where to go on.
    pub(super) fn checkpoint_slice(
        &self,
        DedupCursor { mut place, end }: DedupCursor,
        max: usize,
        topics: &TopicCatalog,
    ) -> (Vec<Record>, Option<DedupCursor>) {
        let (mut records, mut left) = (Vec::new(), max);
        while left > 0 {
            let Some(queue) = self.queues.get(place.queue) else { return (records, None) };
            let topic = place.queue.checked_sub(queue_of(0));
            let first = self.before(place).map_or(queue.first, |id| self.events[id].next);
            let first = first.filter(|_| topic.is_none_or(|topic| topics.contains(topic)));
            let ids = std::iter::successors(first, |id| self.events[*id].next);
            let all = ids.map(|id| (id, self.events[id].entry));
            let (ids, events): (Vec<_>, Vec<_>) =
                all.take_while(|(_, entry)| entry.position <= end).take(left).unzip();
            place = match ids.get(left - 1) {
                Some(id) => Place { after: Some((*id, events[left - 1].position)), ..place },
                None => Place { queue: place.queue + 1, after: None },
            };
            left = left.saturating_sub(events.len() + 1);
            records.extend((!events.is_empty()).then(|| match topic {
                Some(id) => {
                    let topic = topics.name(id).key().to_string();
                    Record::TopicDedupEntries(TopicDedupEntries { topic, events })
                }
                None => Record::DedupEntries(DedupEntries { events }),
            }));
        }
        (records, Some(DedupCursor { place, end }))
    }

    /// The event before a place. If that is forgotten, so are all before it.
    fn before(&self, place: Place) -> Option<u32> {
        let (id, position) = place.after?;
        self.events.get(id).filter(|it| it.entry.position == position).map(|_| id)
    }

    fn hash(&self, identity: Identity) -> u32 {
        self.hasher.hash_one(u128::from_le_bytes(identity)) as u32
    }

    /// An identity may have been stored again after its window, so `counts` chooses.
    fn find(
        &self,
        identity: Identity,
        counts: impl Fn(&DedupEntry) -> bool,
    ) -> Option<&DedupEntry> {
        let is_match =
            |id| self.events[id].entry.identity == identity && counts(&self.events[id].entry);
        self.by_identity.find(self.hash(identity), is_match).map(|id| &self.events[id].entry)
    }

    fn is_expired(&self, seen: &DedupEntry, now: Now, corrections: &ClockCorrections) -> bool {
        let arrival_ms = corrections.arrival_ms(Position(seen.position), seen.time_ms);
        self.window_ms.is_none_or(|window_ms| arrival_ms + window_ms < now.unix_ms)
    }

    fn push(&mut self, queue: usize, entry: DedupEntry) {
        let last = self.queues.get(queue).and_then(|queue| queue.last);
        self.insert(queue, last, entry);
    }

    fn insert(&mut self, queue: usize, previous: Option<u32>, entry: DedupEntry) -> u32 {
        let id = self.events.insert(Remembered { entry, next: None });
        self.by_identity.insert(self.hash(entry.identity), id);
        let Queue { first, last, listed_at } = self.queues.get_or_default(queue);
        let next = previous.map_or(first, |previous| &mut self.events[previous].next).replace(id);
        self.events[id].next = next;
        if next.is_none() {
            *last = Some(id);
        }
        if listed_at.is_none_or(|at| at.0 > entry.position) {
            self.list(queue, Some(Position(entry.position)));
        }
        self.end = self.end.max(entry.position);
        self.usage.change(queue, 0, ENTRY_BYTES);
        id
    }

    fn list(&mut self, queue: usize, at: Option<Position>) {
        if let Some(old) = std::mem::replace(&mut self.queues[queue].listed_at, at) {
            self.by_age.remove(&(old, queue));
        }
        self.by_age.extend(at.map(|at| (at, queue)));
    }

    fn pop(&mut self, queue: usize) {
        let Queue { first, last, .. } = &mut self.queues[queue];
        let id = first.expect("only a remembered event is forgotten");
        let Remembered { entry, next } = self.events.remove(id);
        (*first, *last) = (next, next.and(*last));
        self.by_identity.remove(self.hash(entry.identity), id);
        self.usage.change(queue, ENTRY_BYTES, 0);
    }
}
