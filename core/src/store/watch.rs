//! The owner's side of feeds. It knows which *shards* want a topic; each of those knows its readers.

use foldhash::HashMap;
use millrace_wal::{Offset, Position, Query, StoredEvent};

use super::{Reader, Store};
use crate::edge::FeedId;
use crate::message::{Context, Notice, Watcher};
use crate::{Cursor, LogId, Name, Refusal, ShardId};

/// How many live events an edge may have from one log and not yet have sent. An edge that is slower
/// than that reads on from the log, like a slow client, and never holds back the owner.
const CREDIT_EVENTS: usize = 65_536;

/// A catch-up read brings about as much as a connection takes in one turn.
const CATCH_UP_BYTES: usize = 48 << 10;

#[derive(Default)]
pub(super) struct Watchers {
    /// A feed does not create its topic, so these are kept apart from the catalog.
    topics: HashMap<Name, Vec<Watcher>>,
    unconsumed: HashMap<ShardId, usize>,
}

impl Watchers {
    fn add(&mut self, topic: Name, watcher: Watcher) {
        let watchers = self.topics.entry(topic).or_default();
        if !watchers.contains(&watcher) {
            watchers.push(watcher);
        }
    }

    pub(super) fn remove(&mut self, topic: &Name, watcher: Watcher) {
        let Some(watchers) = self.topics.get_mut(topic) else { return };
        watchers.retain(|other| *other != watcher);
        if watchers.is_empty() {
            self.topics.remove(topic);
        }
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
        let Some(watchers) = self.topics.get_mut(topic) else { return };
        watchers.retain(|&Watcher { shard, channel }| {
            let unconsumed = self.unconsumed.entry(shard).or_default();
            if *unconsumed >= CREDIT_EVENTS {
                cx.notify(shard, Notice::Lagged(channel));
                return false;
            }
            for event in events.clone().cloned() {
                *unconsumed += 1;
                cx.notify(shard, Notice::Event { log, channel, event });
            }
            true
        });
    }
}

impl Store {
    pub(super) fn watch(&mut self, topic: Name, watcher: Watcher, feed: FeedId, cx: &mut Context) {
        let head = Cursor { offset: self.catalog.extent_of(&topic).head, mark: self.log.tail() };
        self.watchers.add(topic, watcher);
        cx.notify(watcher.shard, Notice::Watching { feed, head });
    }

    pub(super) fn catch_up(
        &mut self,
        topic: Name,
        watcher: Watcher,
        feed: FeedId,
        from: Offset,
        hint: Position,
        cx: &mut Context,
    ) {
        let head = self.catalog.extent_of(&topic).head;
        let mut events = Vec::new();
        if from <= head {
            let (topic, bytes_max) = (topic.key().clone(), CATCH_UP_BYTES);
            let query =
                Query { topic, from, not_before_ms: 0, hint, events_max: usize::MAX, bytes_max };
            let Some((_, found)) = self.read(query, Reader::Feed(watcher.shard, feed)) else {
                return;
            };
            events = found;
        }
        let at_head = events.last().map_or(from.previous(), |event| event.offset()) >= head;
        if at_head {
            self.watchers.add(topic, watcher);
        }
        send_catch_up(watcher.shard, feed, Ok(events), at_head, cx);
    }
}

pub(super) fn send_catch_up(
    shard: ShardId,
    feed: FeedId,
    events: Result<Vec<StoredEvent>, Refusal>,
    at_head: bool,
    cx: &mut Context,
) {
    cx.notify(shard, Notice::CaughtUp { feed, events, at_head });
}
