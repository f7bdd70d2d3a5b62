//! The topics of one log: their offsets, rate limits, deletions and replayed dead letters.
//!
//! A topic is never removed, since its offsets must never restart. Deleting one only marks the
//! events that it has so far as gone.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Arc;

use foldhash::fast::RandomState;
use indexmap::IndexMap;
use millrace_wal::record::{self, Record, Span, TopicDeleted, TopicRateLimit};
use millrace_wal::{ArchivedEvent, DeadLetter, Event, Log, Offset, StoredEvent};
use rangemap::RangeInclusiveSet;

use crate::feed::FeedPosition;
use crate::group::Extent;
use crate::message::Context;
use crate::{ApiError, ErrorCode, EventBuf, LogSet, Millis, Name, RateLimit, Topics};

/// A topic's index in its catalog.
pub(crate) type TopicId = usize;

/// Receives every new topic before its first event. Creating a topic takes a listener, so no topic
/// can miss the groups that a pattern or the settings give it.
pub(crate) trait TopicListener {
    fn on_new_topic(&mut self, id: TopicId, topics: &TopicCatalog);
}

#[derive(Default)]
struct Topic {
    extent: Extent,
    /// The highest ack floor of the groups that the topic has had. For a lite topic, the read position.
    floor: Offset,
}

/// A rate limit. It starts full, also after a restart.
struct TokenBucket {
    limit: RateLimit,
    tokens: f64,
    filled_at: Millis,
}

pub(crate) struct TopicCatalog {
    set: Arc<LogSet>,
    topics: IndexMap<Name, Topic, RandomState>,
    /// The topics that a pattern can select, in the order of their keys.
    selectable: BTreeMap<Name, TopicId>,
    /// For each dead-letter topic, the offsets that were replayed.
    replayed: BTreeMap<TopicId, RangeInclusiveSet<u64>>,
    rate_limits: BTreeMap<TopicId, TokenBucket>,
    /// The head of each topic when it was last deleted.
    deleted: BTreeMap<TopicId, Offset>,
}

impl TopicCatalog {
    pub(super) fn new(set: Arc<LogSet>) -> Self {
        let (topics, selectable, replayed, rate_limits, deleted) = Default::default();
        Self { set, topics, selectable, replayed, rate_limits, deleted }
    }

    pub(super) fn reconfigure(&mut self, set: &Arc<LogSet>) {
        self.set = Arc::clone(set);
    }

    pub(super) fn len(&self) -> usize {
        self.topics.len()
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &Name> {
        self.topics.keys()
    }

    pub(super) fn find(&self, key: &str) -> Option<TopicId> {
        self.topics.get_index_of(key)
    }

    pub(super) fn find_or_create(
        &mut self,
        key: &str,
        listener: &mut impl TopicListener,
    ) -> TopicId {
        if let Some(id) = self.find(key) {
            return id;
        }
        let (id, name) = (self.len(), Name::from_key(key));
        if name.is_dead_letters() {
            self.replayed.insert(id, RangeInclusiveSet::new());
        }
        if !name.is_internal() {
            self.selectable.insert(name.clone(), id);
        }
        self.set.broker.count_topic(&name);
        self.topics.insert(name, Topic::default());
        listener.on_new_topic(id, self);
        id
    }

    pub(super) fn name(&self, id: TopicId) -> &Name {
        self.topics.get_index(id).expect("topics are never removed").0
    }

    pub(super) fn selected_by(&self, pattern: &Topics) -> Vec<TopicId> {
        let candidates = with_prefix_of(&self.selectable, pattern);
        candidates.filter(|(name, _)| pattern.matches(name.key())).map(|(_, id)| *id).collect()
    }

    pub(super) fn extent(&self, id: TopicId) -> Extent {
        self.topics[id].extent
    }

    /// A topic that does not exist has the extent of an empty one.
    pub(super) fn extent_of(&self, topic: &Name) -> Extent {
        self.topics.get(topic).map_or_else(Extent::default, |topic| topic.extent)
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
        self.topics[id].extent.deliverable = offset;
    }

    /// Gives an event the topic's next offset, and appends it into room that was reserved for it.
    /// With `is_continued`, it forms a batch with what is appended next.
    pub(super) fn append(
        &mut self,
        id: TopicId,
        event: &EventBuf,
        dead_letter: Option<DeadLetter>,
        is_continued: bool,
        wal: &mut Log,
        now_ms: u64,
    ) -> StoredEvent {
        let (name, Topic { extent, .. }) =
            self.topics.get_index_mut(id).expect("topics are never removed");
        let stored = Event {
            offset: extent.head.next().0,
            time_ms: now_ms.max(wal.time_ms()),
            bytes_before: extent.bytes,
            topic: name.key(),
            text: event.text(),
            attributes: event.attribute_table(),
            json_len: event.json().len() as u32,
            dead_letter: dead_letter.map(Box::new),
        };
        extent.head = extent.head.next();
        extent.bytes += event.json().len() as u64;
        wal.append_event(&stored, is_continued)
    }

    pub(super) fn replay_event(&mut self, id: TopicId, event: &ArchivedEvent<'_>) {
        let extent = &mut self.topics[id].extent;
        extent.head = extent.head.max(event.offset());
        extent.bytes = extent.bytes.max(event.bytes_through());
    }

    /// Makes all replayed events deliverable. The offsets up to `used` are never given out again.
    pub(super) fn finish_replay(&mut self, id: TopicId, used: Offset) {
        let extent = &mut self.topics[id].extent;
        extent.head = extent.head.max(used);
        extent.deliverable = extent.head;
    }

    /// The record of a topic, without its replayed dead letters.
    pub(super) fn record(&self, id: TopicId) -> record::Topic {
        let Topic { extent: Extent { head, bytes, .. }, floor } = self.topics[id];
        let key = self.name(id).key().to_string();
        record::Topic { key, head: head.0, bytes, floor: floor.0, replayed: Vec::new() }
    }

    /// The records of a topic, its rate limit and its deletion.
    pub(super) fn checkpoint_records(&self, id: TopicId) -> impl Iterator<Item = Record> {
        let name = self.name(id);
        [Record::Topic(self.record(id))]
            .into_iter()
            .chain(self.rate_limit(id).map(|limit| rate_limit_record(name, Some(limit))))
            .chain(self.deleted.get(&id).map(|through| deleted_record(name, *through)))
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
        self.deleted.insert(id, Offset(record.through));
    }

    /// The last event that a topic's deletion covers. Retention removes the bytes in its own time.
    pub(super) fn deleted_through(&self, id: TopicId) -> Offset {
        self.deleted.get(&id).copied().unwrap_or_default()
    }

    pub(super) fn deletions(&self) -> impl Iterator<Item = (TopicId, Offset)> {
        self.deleted.iter().map(|(id, through)| (*id, *through))
    }

    pub(super) fn is_event_deleted(&self, event: &StoredEvent) -> bool {
        !self.deleted.is_empty()
            && self.find(event.topic()).is_some_and(|id| event.offset() <= self.deleted_through(id))
    }

    /// Whether a topic was deleted, and has had no event and no rate limit since.
    pub(super) fn is_deleted(&self, id: TopicId) -> bool {
        self.deleted.get(&id) == Some(&self.extent(id).head) && self.rate_limit(id).is_none()
    }

    pub(super) fn rate_limit(&self, id: TopicId) -> Option<RateLimit> {
        self.rate_limits.get(&id).map(|bucket| bucket.limit)
    }

    pub(super) fn rate_limited_topics(&self, from: TopicId) -> impl Iterator<Item = TopicId> {
        self.rate_limits.range(from..).map(|(id, _)| *id)
    }

    pub(super) fn apply_rate_limit(&mut self, id: TopicId, record: &TopicRateLimit) {
        self.rate_limits.remove(&id);
        if let Some(capacity) = record.capacity {
            let limit = RateLimit { capacity, rate: f64::from_bits(record.rate_bits) };
            let bucket = TokenBucket { limit, tokens: capacity as f64, filled_at: Millis(0) };
            self.rate_limits.insert(id, bucket);
        }
    }

    pub(super) fn clear_rate_limits(&mut self) {
        self.rate_limits.clear();
    }

    /// Refuses more events than the topic has tokens for. It spends none.
    pub(super) fn check_rate(
        &mut self,
        id: TopicId,
        events: usize,
        cx: &Context,
    ) -> Result<(), ApiError> {
        let Some(bucket) = self.rate_limits.get_mut(&id) else { return Ok(()) };
        let (RateLimit { capacity, rate }, now) = (bucket.limit, cx.now.steady);
        let elapsed_ms = now.0 - std::mem::replace(&mut bucket.filled_at, now).0;
        bucket.tokens = (bucket.tokens + rate * elapsed_ms as f64 / 1000.0).min(capacity as f64);
        if events as f64 <= bucket.tokens {
            return Ok(());
        }
        cx.stats.rate_limited.add(events);
        let topic = self.name(id);
        let message =
            format!("topic {topic:?} is limited to {rate} events a second, and {capacity} at once");
        Err(ApiError::new(ErrorCode::RateLimited, message))
    }

    pub(super) fn spend_rate(&mut self, id: TopicId, events: usize) {
        if let Some(bucket) = self.rate_limits.get_mut(&id) {
            bucket.tokens -= events as f64;
        }
    }
}

pub(super) fn rate_limit_record(topic: &Name, limit: Option<RateLimit>) -> Record {
    Record::TopicRateLimit(TopicRateLimit {
        topic: topic.key().to_string(),
        capacity: limit.map(|limit| limit.capacity),
        rate_bits: limit.map_or(0, |limit| limit.rate.to_bits()),
    })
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
pub(super) fn stored_bytes_max(topic: &Name, event: &EventBuf) -> usize {
    Event::stored_bytes_max(topic.key().len(), event.text().len(), event.attribute_table().len())
}
