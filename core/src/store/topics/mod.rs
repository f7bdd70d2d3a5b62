//! The topics of one log: their offsets, owners, rate limits, deletions and replayed dead letters.
//!
//! Deleting a topic marks the events that it has so far as gone. Once it also has no use, it is
//! *removed*, and its id later goes to another topic. A name never has the same offset twice: a topic
//! that is made again begins like one that was just deleted.

mod owners;
mod rate_limits;
mod tombstones;
mod vacancies;

use std::collections::{BTreeMap, BTreeSet};
use std::hash::BuildHasher;
use std::ops::Bound;
use std::sync::Arc;

use foldhash::fast::RandomState;
use millrace_wal::record::{self, Record, Span, TopicDeleted, TopicOwner};
use millrace_wal::{
    AppendError, DeadLetter, Event, EventFlags, Log, Offset, Position, StoredEvent,
};
use rangemap::RangeInclusiveSet;

use self::owners::Owners;
use self::rate_limits::TokenBucket;
pub(super) use self::rate_limits::rate_limit_record;
use self::tombstones::Tombstones;
use crate::feed::FeedPosition;
use crate::group::Extent;
use crate::tables::{ChunkedVec, HashIndex};
use crate::{ApiError, EventRef, LogSet, Millis, Name, Topics};

/// How long a lite topic with nothing to read is kept, unless subscriptions expire sooner.
const LITE_IDLE_MS: u64 = 60_000;

/// A topic's index in its catalog. A newer topic may have a lower one.
pub(crate) type TopicId = usize;

/// Receives every new topic before its first event. Creating a topic takes a listener, so no topic
/// can miss the groups that a pattern or the settings give it.
pub(crate) trait TopicListener {
    fn on_new_topic(&mut self, id: TopicId, topics: &TopicCatalog);
}

struct Topic {
    /// It is [`Name::vacant`] once the topic is removed.
    name: Name,
    owner: Option<Name>,
    extent: Extent,
    /// The highest ack floor of the groups that the topic has had. For a lite topic, the read position.
    floor: Offset,
    /// The head of the topic when it was last deleted.
    deleted: Option<Offset>,
    /// No entry of a lite topic lies beyond this position.
    end: Position,
    /// When a lite topic was last written or read.
    used_at: Millis,
}

impl Topic {
    fn new(name: Name, owner: Option<Name>) -> Self {
        let (extent, floor, deleted, end, used_at) = Default::default();
        Self { name, owner, extent, floor, deleted, end, used_at }
    }
}

pub(crate) struct TopicCatalog {
    set: Arc<LogSet>,
    topics: ChunkedVec<Topic>,
    by_key: HashIndex,
    hasher: RandomState,
    /// The topics that a pattern can select, in the order of their keys.
    selectable: BTreeMap<Name, TopicId>,
    /// For each dead-letter topic, the offsets that were replayed.
    replayed: BTreeMap<TopicId, RangeInclusiveSet<u64>>,
    rate_limits: BTreeMap<TopicId, TokenBucket>,
    owners: Owners,
    tombstones: Tombstones,
    /// False if no event in the log can be a deleted one.
    has_deleted: bool,
    /// During a replay, the records say where each topic starts.
    is_replaying: bool,
    /// The new topics whose owner or first offset the log does not have yet.
    unrecorded: BTreeSet<TopicId>,
    made_count: usize,
    maybe_unused: BTreeSet<TopicId>,
    swept_to: TopicId,
    /// The ids of removed topics: those to take out of the caches, those that a cache needs for a
    /// while yet, and those that are free.
    removed: BTreeSet<TopicId>,
    lingering: BTreeSet<TopicId>,
    free: BTreeSet<TopicId>,
}

impl TopicCatalog {
    /// The catalog takes a replay until [`Self::finish_replay`].
    pub(super) fn new(set: Arc<LogSet>) -> Self {
        Self {
            owners: Owners::new(&set.broker),
            set,
            topics: ChunkedVec::default(),
            by_key: HashIndex::default(),
            hasher: RandomState::default(),
            selectable: BTreeMap::new(),
            replayed: BTreeMap::new(),
            rate_limits: BTreeMap::new(),
            tombstones: Tombstones::default(),
            has_deleted: false,
            is_replaying: true,
            unrecorded: BTreeSet::new(),
            made_count: 0,
            maybe_unused: BTreeSet::new(),
            swept_to: 0,
            removed: BTreeSet::new(),
            lingering: BTreeSet::new(),
            free: BTreeSet::new(),
        }
    }

    pub(super) fn reconfigure(&mut self, set: &Arc<LogSet>) {
        self.set = Arc::clone(set);
    }

    pub(super) fn event_bytes_max(&self) -> usize {
        self.set.config.event_bytes_max
    }

    /// Every id is below this. One that has no topic has an internal name, and no events.
    pub(super) fn len(&self) -> usize {
        self.topics.len()
    }

    pub(super) fn contains(&self, id: TopicId) -> bool {
        !self.name(id).is_vacant()
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &Name> {
        self.topics.iter().map(|topic| &topic.name).filter(|name| !name.is_vacant())
    }

    fn hash(&self, key: &str) -> u32 {
        self.hasher.hash_one(key) as u32
    }

    pub(super) fn find(&self, key: &str) -> Option<TopicId> {
        let is_match = |id| **self.name(id as TopicId).key() == *key;
        self.by_key.find(self.hash(key), is_match).map(|id| id as TopicId)
    }

    /// Finds a topic, or makes it for a user who has room for one more.
    pub(super) fn admit(
        &mut self,
        name: &Name,
        user: Option<&Name>,
        listener: &mut impl TopicListener,
    ) -> Result<TopicId, ApiError> {
        if let Some(id) = self.find(name.key()) {
            return Ok(id);
        }
        self.owners.check_room(name, user)?;
        let id = self.create(name.clone(), user, listener);
        self.mark_maybe_unused(id);
        Ok(id)
    }

    /// Finds a topic, or makes one that has no owner, whether or not there is room.
    pub(super) fn find_or_create(
        &mut self,
        key: &str,
        listener: &mut impl TopicListener,
    ) -> TopicId {
        self.find(key).unwrap_or_else(|| self.create(Name::from_key(key), None, listener))
    }

    fn create(
        &mut self,
        name: Name,
        owner: Option<&Name>,
        listener: &mut impl TopicListener,
    ) -> TopicId {
        let (id, topic) = (self.free.pop_first(), Topic::new(name.clone(), owner.cloned()));
        let id = id.unwrap_or(self.len());
        match self.topics.get_mut(id) {
            Some(vacant) => *vacant = topic,
            None => self.topics.push(topic),
        }
        self.by_key.insert(self.hash(name.key()), id as u32);
        self.owners.add(&name, owner);
        if name.is_dead_letters() {
            self.replayed.insert(id, RangeInclusiveSet::new());
        }
        if !self.is_replaying {
            let used = self.tombstones.used_through(&name);
            self.start_after(id, used);
            self.unrecorded.extend((owner.is_some() || used > Offset(0)).then_some(id));
            self.made_count += 1;
        }
        if !name.is_internal() {
            self.selectable.insert(name, id);
        }
        listener.on_new_topic(id, self);
        id
    }

    /// Counts a topic's offsets up to `used` as deleted.
    fn start_after(&mut self, id: TopicId, used: Offset) {
        let Topic { extent, floor, deleted, .. } = &mut self.topics[id];
        if used > deleted.unwrap_or_default() {
            *deleted = Some(used);
            for offset in [&mut extent.head, &mut extent.deliverable, floor] {
                *offset = used.max(*offset);
            }
            self.replayed.entry(id).and_modify(|replayed| replayed.insert(1..=used.0));
        }
    }

    /// Stores the owners and first offsets of the new topics. An event tells its topic's first offset
    /// by itself, so only a record about a new topic has to wait for this.
    pub(super) fn record_new(&mut self, wal: &mut Log) -> Result<(), AppendError> {
        while let Some(&id) = self.unrecorded.first() {
            let Topic { name, deleted, .. } = &self.topics[id];
            let start = deleted.map(|through| deleted_record(name, through));
            wal.append_records(&Vec::from_iter(start.into_iter().chain(self.owner_record(id))))?;
            self.unrecorded.pop_first();
        }
        Ok(())
    }

    pub(super) fn name(&self, id: TopicId) -> &Name {
        &self.topics[id].name
    }

    pub(super) fn selected_by(&self, pattern: &Topics) -> Vec<TopicId> {
        let candidates = with_prefix_of(&self.selectable, pattern);
        candidates.filter(|(name, _)| pattern.matches(name.key())).map(|(_, id)| *id).collect()
    }

    /// The first topic after `last` that begins with the literal start of a pattern, and so may match it.
    pub(super) fn next_with_prefix_of(
        &self,
        pattern: &Topics,
        last: Option<&Name>,
    ) -> Option<(&Name, TopicId)> {
        let prefix = pattern.literal_prefix();
        let from = last.map_or(Bound::Included(prefix), |last| Bound::Excluded(&**last.key()));
        let (name, id) = self.selectable.range::<str, _>((from, Bound::Unbounded)).next()?;
        name.key().starts_with(prefix).then_some((name, *id))
    }

    pub(super) fn extent(&self, id: TopicId) -> Extent {
        self.topics[id].extent
    }

    /// A topic that does not exist has the extent that it would be made with.
    pub(super) fn extent_of(&self, topic: &Name) -> Extent {
        self.find(topic.key()).map_or_else(
            || {
                let head = self.tombstones.used_through(topic);
                Extent { head, deliverable: head, ..Extent::default() }
            },
            |id| self.extent(id),
        )
    }

    /// The position of a feed that has had every event of `topics`.
    pub(super) fn feed_head(&self, topics: &Topics, wal: &Log) -> FeedPosition {
        let extent = topics.single().map(|topic| self.extent_of(topic)).unwrap_or_default();
        FeedPosition { offset: extent.head, mark: wal.tail() }
    }

    pub(super) fn floor(&self, id: TopicId) -> Offset {
        self.topics[id].floor
    }

    /// Moves a lite topic's read position, at most to its last deliverable entry.
    pub(super) fn set_floor(&mut self, id: TopicId, floor: Offset) {
        let topic = &mut self.topics[id];
        topic.floor = floor.min(topic.extent.deliverable);
    }

    pub(super) fn set_deliverable(&mut self, id: TopicId, offset: Offset) {
        let deliverable = &mut self.topics[id].extent.deliverable;
        *deliverable = offset.max(*deliverable);
    }

    /// Notes that a lite topic is read, or is written up to `end`.
    pub(super) fn touch(&mut self, id: TopicId, end: Option<Position>, now: Millis) {
        let topic = &mut self.topics[id];
        (topic.end, topic.used_at) = (end.unwrap_or(topic.end), now);
    }

    /// Whether a lite topic is idle, and its entries have all been read or are past retention.
    pub(super) fn is_spent(&self, id: TopicId, retention_floor: Position, now: Millis) -> bool {
        let Topic { extent, floor, end, used_at, .. } = self.topics[id];
        (floor == extent.head || end <= retention_floor)
            && used_at.after(LITE_IDLE_MS.min(self.set.config.idle_expiry_ms)) <= now
    }

    /// Gives an event the topic's next offset, and appends it into room that was reserved for it.
    /// With `is_continued`, it forms a batch with what is appended next.
    pub(super) fn append(
        &mut self,
        id: TopicId,
        content: EventRef<'_>,
        (dead_letter, flags): (Option<DeadLetter>, EventFlags),
        is_continued: bool,
        wal: &mut Log,
        now_ms: u64,
    ) -> StoredEvent {
        let Topic { name, extent, .. } = &mut self.topics[id];
        let stored = Event {
            offset: extent.head.next(),
            time_ms: now_ms.max(wal.time_ms()),
            bytes_before: extent.bytes,
            topic: name.key(),
            content,
            dead_letter,
            flags,
        };
        extent.head = extent.head.next();
        extent.bytes += content.json_len as u64;
        wal.append_event(&stored, is_continued)
    }

    pub(super) fn replay_event(&mut self, id: TopicId, event: &Event<'_>) {
        if event.bytes_through() == event.json_len as u64 {
            self.start_after(id, event.offset.previous());
        }
        let extent = &mut self.topics[id].extent;
        extent.head = extent.head.max(event.offset);
        extent.bytes = extent.bytes.max(event.bytes_through());
    }

    /// Makes all replayed events deliverable. The offsets that `used` gives for a topic are never given
    /// out again.
    pub(super) fn finish_replay(&mut self, tail: Position, used: impl Fn(TopicId) -> Offset) {
        self.tombstones.finish_replay(tail);
        for id in 0..self.len() {
            // A salvage brings back a removed topic whose events retention had not yet freed.
            self.start_after(id, self.tombstones.get(self.name(id)).unwrap_or_default().through);
            let Topic { extent, end, .. } = &mut self.topics[id];
            extent.head = extent.head.max(used(id));
            (extent.deliverable, *end) = (extent.head, tail);
        }
        self.is_replaying = false;
    }

    /// The record of a topic, without its replayed dead letters.
    pub(super) fn record(&self, id: TopicId) -> record::Topic {
        let Topic { extent: Extent { head, bytes, .. }, floor, .. } = self.topics[id];
        let key = self.name(id).key().to_string();
        record::Topic { key, head: head.0, bytes, floor: floor.0, replayed: Vec::new() }
    }

    fn owner_record(&self, id: TopicId) -> Option<Record> {
        let Topic { name, owner, .. } = &self.topics[id];
        let user = owner.as_ref()?.key().to_string();
        Some(Record::TopicOwner(TopicOwner { topic: name.key().to_string(), user }))
    }

    /// The records of a topic, its owner, its rate limit and its deletion.
    pub(super) fn checkpoint_records(&self, id: TopicId) -> impl Iterator<Item = Record> {
        let Topic { name, deleted, .. } = &self.topics[id];
        (self.contains(id).then(|| Record::Topic(self.record(id))).into_iter())
            .chain(self.owner_record(id))
            .chain(self.rate_limit(id).map(|limit| rate_limit_record(name, Some(limit))))
            .chain(deleted.map(|through| deleted_record(name, through)))
    }

    pub(super) fn apply_topic_owner(&mut self, id: TopicId, record: &TopicOwner) {
        let Topic { name, owner, .. } = &mut self.topics[id];
        self.owners.remove(name, &owner.replace(Name::from_key(&record.user)));
        self.owners.add(name, owner.as_ref());
    }

    pub(super) fn apply_topic(&mut self, id: TopicId, record: &record::Topic) {
        let topic = &mut self.topics[id];
        topic.extent.head = topic.extent.head.max(Offset(record.head));
        topic.extent.bytes = topic.extent.bytes.max(record.bytes);
        topic.floor = topic.floor.max(Offset(record.floor));
        if let Some(replayed) = self.replayed.get_mut(&id) {
            replayed.extend(record.replayed.iter().map(|it| it.first..=it.last.max(it.first)));
        }
    }

    /// The offsets of a dead-letter topic that were replayed.
    pub(super) fn replayed(&self, id: TopicId) -> &RangeInclusiveSet<u64> {
        &self.replayed[&id]
    }

    pub(super) fn dead_letter_topics(&self, from: TopicId) -> impl Iterator<Item = TopicId> {
        self.replayed.range(from..).map(|(id, _)| *id)
    }

    /// The records that delete a topic's events and rate limit. Its offsets go on where they were.
    pub(super) fn deletion_records(&self, id: TopicId) -> [Record; 3] {
        let (name, head) = (self.name(id), self.extent(id).head);
        // Dead letters that count as replayed are neither listed nor kept.
        let replayed = Vec::from_iter((head.0 > 0).then_some(Span { first: 1, last: head.0 }));
        let topic = Record::Topic(record::Topic { replayed, ..self.record(id) });
        [topic, rate_limit_record(name, None), deleted_record(name, head)]
    }

    pub(super) fn apply_topic_deleted(&mut self, id: TopicId, record: &TopicDeleted) {
        let through = Offset(record.through);
        if self.topics[id].extent.bytes == 0 {
            self.start_after(id, through);
        }
        (self.topics[id].deleted, self.has_deleted) = (Some(through), true);
        self.mark_maybe_unused(id);
    }

    /// The last event that a topic's deletion covers. Retention removes the bytes in its own time.
    pub(super) fn deleted_through(&self, id: TopicId) -> Offset {
        let topic = &self.topics[id];
        if topic.name.is_vacant() { Offset(u64::MAX) } else { topic.deleted.unwrap_or_default() }
    }

    /// The same for a topic that need not exist.
    pub(super) fn deleted_through_of(&self, topic: &Name) -> Offset {
        let id = self.find(topic.key());
        id.map_or_else(|| self.tombstones.used_through(topic), |id| self.deleted_through(id))
    }

    pub(super) fn is_event_deleted(&self, event: &StoredEvent) -> bool {
        self.has_deleted
            && self.find(event.topic()).is_none_or(|id| event.offset() <= self.deleted_through(id))
    }

    /// Whether a topic was deleted, and has had no event and no rate limit since.
    pub(super) fn is_deleted(&self, id: TopicId) -> bool {
        self.topics[id].deleted == Some(self.extent(id).head) && self.rate_limit(id).is_none()
    }
}

fn deleted_record(topic: &Name, through: Offset) -> Record {
    Record::TopicDeleted(TopicDeleted { topic: topic.key().to_string(), through: through.0 })
}

/// The topics that begin with the literal start of a pattern, and so may match it.
pub(super) fn with_prefix_of<'a>(
    topics: &'a BTreeMap<Name, TopicId>,
    pattern: &'a Topics,
) -> impl Iterator<Item = (&'a Name, &'a TopicId)> {
    let prefix = pattern.literal_prefix();
    let from = topics.range::<str, _>((Bound::Included(prefix), Bound::Unbounded));
    from.take_while(move |(name, _)| name.key().starts_with(prefix))
}

/// The most room that an event takes in the log.
#[inline]
pub(super) fn stored_bytes_max(topic: &Name, event: EventRef<'_>) -> usize {
    millrace_wal::stored_bytes_max(topic.key().len(), event)
}
