//! Removes the topics that hold nothing and that nobody uses, so that their places come back.
//!
//! A removal is a record, after which the name is free at once. The id is given out again only when
//! the caches have let go of it, which may take many turns.

use millrace_wal::record::{Record, TopicRemoved};
use millrace_wal::{AppendError, Log, Position};

use super::dedup::Dedup;
use super::feeds::Snapshots;
use super::lite_topics::LiteTopics;
use super::mirrors::Mirrors;
use super::subscriptions::Subscriptions;
use super::topics::{TopicCatalog, TopicId};
use crate::message::Context;
use crate::{LOOKUP_WORK, SLICE_WORK, Slice, Stats, Step};

/// How many topics the sweep looks at in each interval, and for each topic that is made.
const SWEPT_PER_INTERVAL: usize = 512;
const SWEPT_PER_TOPIC: usize = 8;

/// The work of seeing that a topic has events, and of removing one.
const SWEEP_WORK: usize = 50;
const REMOVAL_WORK: usize = 20 * LOOKUP_WORK;

/// The parts of a store that know a topic by its id, borrowed for one call.
pub(super) struct Remover<'a> {
    pub(super) topics: &'a mut TopicCatalog,
    pub(super) subscriptions: &'a mut Subscriptions,
    pub(super) snapshots: &'a mut Snapshots,
    pub(super) dedup: &'a mut Dedup,
    pub(super) mirrors: &'a mut Mirrors,
    pub(super) lites: &'a mut LiteTopics,
}

impl Remover<'_> {
    /// Removes a slice of the unused topics. Most are marked when their last use ends, and a sweep finds
    /// those that only time has made unused.
    pub(super) fn step(&mut self, is_due: bool, wal: &mut Log, cx: &Context) -> Step {
        let stats = &*cx.stats;
        while let Some(id) = self.snapshots.cache_mut().evicted_mut().pop_whole() {
            stats.charge(LOOKUP_WORK);
            self.snapshots.update_mark(id, self.topics.name(id), self.mirrors);
        }
        // Each topic that is made may have to be found and removed, and that must keep up.
        let made = self.topics.take_made_count();
        for _ in 0..usize::from(is_due) * SWEPT_PER_INTERVAL + made * SWEPT_PER_TOPIC {
            let Some(id) = self.topics.sweep_next() else { break };
            stats.charge(SWEEP_WORK);
            if self.is_unused(id, wal, cx) {
                stats.charge(LOOKUP_WORK);
                self.topics.mark_maybe_unused(id);
            }
        }
        let work = SLICE_WORK + 2 * REMOVAL_WORK * made;
        let slice = Slice::of(work, stats);
        while let Some(id) = self.topics.pop_maybe_unused() {
            stats.charge(LOOKUP_WORK);
            if self.is_unused(id, wal, cx) && self.remove(id, wal, stats).is_err() {
                // The job that makes room, or the next interval, brings another turn.
                self.topics.mark_maybe_unused(id);
                break;
            }
            if slice.is_over(stats) {
                let _ = self.free_ids(is_due, Slice::of(work, stats), stats);
                return Step::More;
            }
        }
        self.free_ids(is_due, Slice::of(work, stats), stats)
    }

    fn is_unused(&self, id: TopicId, wal: &Log, cx: &Context) -> bool {
        let (topics, now) = (&*self.topics, cx.now.steady);
        let (name, extent) = (topics.name(id), topics.extent(id));
        let holds_nothing = match name.is_private() {
            true if name.is_lite() => topics.is_spent(id, wal.retention_floor(), now),
            // Nobody can read a private mirror that has ended.
            true => self.mirrors.get(id).is_none(),
            false => extent.head == topics.deleted_through(id),
        };
        // An event that waits for its sync is known by its topic's id.
        holds_nothing
            && topics.contains(id)
            && extent.deliverable == extent.head
            && topics.rate_limit(id).is_none()
            && !self.subscriptions.is_topic_in_use(id, topics)
            && self.mirrors.get(id).is_none_or(|mirror| mirror.is_unused(name, now))
    }

    /// Removes a topic with all that it holds. No group may subscribe to it directly.
    pub(super) fn remove(
        &mut self,
        id: TopicId,
        wal: &mut Log,
        stats: &Stats,
    ) -> Result<(), AppendError> {
        let topics = &*self.topics;
        let (name, extent) = (topics.name(id), topics.extent(id));
        let is_deleted = extent.head == topics.deleted_through(id);
        let deleted_at = self.snapshots.deleted_at(id).filter(|_| is_deleted);
        let record = TopicRemoved {
            topic: name.key().to_string(),
            // A topic that has had no event adds nothing to what is known of its name.
            through: if extent.bytes == 0 { 0 } else { extent.head.0 },
            position: deleted_at.unwrap_or(Position(wal.tail().position.0 + 1)).0,
        };
        wal.append_records(&[Record::TopicRemoved(record.clone())])?;
        stats.charge(REMOVAL_WORK);
        if name.is_lite() {
            stats.lite_skipped.add((extent.head.0 - topics.floor(id).0) as usize);
        }
        self.apply(&record);
        Ok(())
    }

    /// Takes in a record that was just appended or is being replayed.
    pub(super) fn apply(&mut self, record: &TopicRemoved) {
        if let Some(id) = self.topics.find(&record.topic) {
            self.subscriptions.changes(self.topics).on_topic_removed(id);
            self.snapshots.on_topic_removed(id, self.topics.name(id));
            self.mirrors.end(id, self.topics);
            self.lites.on_topic_removed(id);
        }
        self.topics.apply_topic_removed(record);
    }

    /// Takes a slice of what removed topics held out of the caches, and frees their ids. With `retries`,
    /// it looks again at those whose superseded events were kept for a walk.
    pub(super) fn free_ids(&mut self, retries: bool, slice: Slice, stats: &Stats) -> Step {
        if retries {
            self.topics.retry_removed();
        }
        while let Some(id) = self.topics.first_removed() {
            let cache = self.snapshots.cache_mut();
            if slice.is_over(stats)
                || cache.drop_topic(id, slice, stats) == Step::More
                || self.dedup.forget_topic(id, slice, stats) == Step::More
            {
                return Step::More;
            }
            self.topics.pop_removed(!cache.has_topic(id));
        }
        Step::Done
    }
}
