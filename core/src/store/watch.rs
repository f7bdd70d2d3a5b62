//! The owner's side of live feeds. It knows which *shards* want a topic; each of those knows its readers.

use std::collections::BTreeMap;

use millrace_wal::{Mark, StoredEvent};

use super::Store;
use crate::FeedId;
use crate::cursor::FeedPosition;
use crate::message::{Context, FeedStart, Interest, Notice, ResumeFrom, Watcher};
use crate::topics::Followers;
use crate::{LogId, Name, Resync, ShardId, Topics};

/// How many live events an edge may have from one log and not yet have sent. An edge that is slower
/// than that reads on from the log, like a slow client, and never holds back the owner.
const CREDIT_EVENTS: usize = 65_536;

#[derive(Default)]
pub(super) struct Watchers {
    /// A feed does not create its topic, so these are kept apart from the catalog. A shard
    /// watches once for all its readers, so a crowd is small.
    followers: Followers<Vec<(Watcher, Topics)>>,
    /// Of each shard that has ever watched.
    unconsumed: BTreeMap<ShardId, usize>,
    /// The tail that they were last told.
    told: Mark,
}

impl Watchers {
    pub(super) fn add(&mut self, topics: &Topics, watcher: Watcher) {
        self.unconsumed.entry(watcher.shard).or_default();
        self.followers.update(topics, |crowd| {
            if crowd.iter().all(|(other, _)| *other != watcher) {
                crowd.push((watcher, topics.clone()));
            }
        });
    }

    pub(super) fn remove(&mut self, topics: &Topics, watcher: Watcher) {
        self.followers.update(topics, |crowd| crowd.retain(|(other, _)| *other != watcher));
    }

    pub(super) fn credit(&mut self, shard: ShardId, events: usize) {
        *self.unconsumed.entry(shard).or_default() -= events;
    }

    pub(super) fn send<'a>(
        &mut self,
        log: LogId,
        topic: &Name,
        events: impl Iterator<Item = &'a StoredEvent> + Clone,
        cx: &mut Context,
    ) {
        let mut lagged = Vec::new();
        self.followers.visit(topic.key(), |follower| {
            let (Watcher { shard, channel }, _) = *follower;
            let unconsumed = self.unconsumed.entry(shard).or_default();
            for event in events.clone() {
                if *unconsumed >= CREDIT_EVENTS {
                    cx.notify(shard, Notice::Lagged(channel, FeedPosition::before(event)));
                    return lagged.push(follower.clone());
                }
                *unconsumed += 1;
                cx.notify(shard, Notice::Event { log, channel, event: event.clone() });
            }
        });
        lagged.iter().for_each(|(watcher, topics)| self.remove(topics, *watcher));
    }

    /// Has a topic's live readers go on from `place` by pages, so that each is checked.
    pub(super) fn interrupt(&mut self, topic: &Name, place: FeedPosition, cx: &mut Context) {
        let mut all = Vec::new();
        self.followers.visit(topic.key(), |follower| all.push(follower.clone()));
        for (watcher, topics) in all {
            cx.notify(watcher.shard, Notice::Lagged(watcher.channel, place));
            self.remove(&topics, watcher);
        }
    }

    /// Lets the cursors of quiet feeds keep up with the log.
    pub(super) fn tell_tail(&mut self, log: LogId, tail: Mark, cx: &mut Context) {
        if std::mem::replace(&mut self.told, tail) != tail && !self.followers.is_empty() {
            self.unconsumed.keys().for_each(|shard| cx.notify(*shard, Notice::Tail(log, tail)));
        }
    }
}

impl Store {
    pub(super) fn watch(
        &mut self,
        topics: &Topics,
        (watcher, feed): (Watcher, FeedId),
        after: Option<&ResumeFrom>,
        snapshot_of: Option<&Interest>,
        cx: &mut Context,
    ) {
        let head = self.head_of(topics);
        let topic = topics.single().and_then(|topic| self.catalog.topics.get_index_of(topic));
        let deleted_through = topic.map(|id| self.catalog.deleted_through(id)).unwrap_or_default();
        // The start of an empty log is a place in every log, and so says nothing beside bearings.
        let is_telling = |after: &ResumeFrom, place: &FeedPosition| {
            after.topic_offsets.is_none() || place.mark != Mark::default()
        };
        let place = match after.and_then(|after| after.place.filter(|it| is_telling(after, it))) {
            None if after.is_some() => Err(Resync::OtherHistory),
            None => Ok(head),
            Some(place) if !self.log.contains(place.mark) || place.offset > head.offset => {
                Err(Resync::OtherHistory)
            }
            // Its reader may have had events beyond it, which have no cursors of their own.
            Some(place)
                if topics.single().is_none() && self.log.may_have_lost_after(place.position()) =>
            {
                Err(Resync::OtherHistory)
            }
            // One topic's first page tells. Under a pattern, no log may begin before all are known to.
            Some(place)
                if topics.single().is_none() && place.position() < self.log.whole_from() =>
            {
                Err(Resync::Retention)
            }
            Some(place) if place.offset < deleted_through => Err(Resync::Retention),
            Some(place) => Ok(place),
        };
        let topic_offsets = after
            .and_then(|after| after.topic_offsets.as_ref())
            .filter(|_| place == Err(Resync::OtherHistory));
        let place = topic_offsets
            .map_or(place, |topic_offsets| self.place_before(topics, topic_offsets, cx));
        let refusal = snapshot_of.and_then(|interest| self.check_snapshot(interest, cx.now).err());
        let (is_early, head) = (topic_offsets.is_some(), self.head_bearings(topics));
        let feed_start = FeedStart { place, is_early, head, refusal };
        self.watchers.add(topics, watcher);
        cx.notify(
            watcher.shard,
            Notice::Watching { feed, log: self.id, feed_start: Box::new(feed_start) },
        );
    }

    pub(super) fn head_of(&self, topics: &Topics) -> FeedPosition {
        let extent = topics.single().map(|topic| self.catalog.extent_of(topic)).unwrap_or_default();
        FeedPosition { offset: extent.head, mark: self.log.tail() }
    }
}
