//! The store's side of live feeds. It knows which *shards* want a topic, and each of those knows its
//! own readers.

use std::collections::BTreeMap;

use millrace_wal::{Mark, StoredEvent};

use crate::feed::FeedPosition;
use crate::message::{Context, Notice, Watcher};
use crate::names::TopicsMap;
use crate::{LOOKUP_WORK, LogId, Name, ShardId, Topics};

/// How many live events a client router may have from one log and not yet have sent. One that is
/// slower than that reads on from the log, like a slow client, and never holds back the store.
const CREDIT_EVENTS: usize = 65_536;

/// A batch is sent live to one watcher of each shard, and to further ones until they have had this many
/// events together. The others read it by pages, which take turns with all else.
const EXTRA_EVENTS_MAX: usize = 8192;

/// The work of sending an event to a watcher, and of removing a watcher.
const SEND_WORK: usize = 30;
const REMOVAL_WORK: usize = 3 * LOOKUP_WORK;

pub(super) struct Watchers {
    log: LogId,
    /// A feed does not create its topic, so these are kept apart from the catalog. A shard watches
    /// once for all its readers, so each list is short.
    by_topics: TopicsMap<Vec<(Watcher, Topics)>>,
    /// The credit in use by each shard that has ever watched.
    credit_used: BTreeMap<ShardId, usize>,
    announced_tail: Mark,
}

impl Watchers {
    pub(super) fn new(log: LogId) -> Self {
        let (by_topics, credit_used, announced_tail) = Default::default();
        Self { log, by_topics, credit_used, announced_tail }
    }

    pub(super) fn add(&mut self, topics: &Topics, watcher: Watcher) {
        self.credit_used.entry(watcher.shard).or_default();
        self.by_topics.update(topics, |watchers| {
            if watchers.iter().all(|(other, _)| *other != watcher) {
                watchers.push((watcher, topics.clone()));
            }
        });
    }

    pub(super) fn remove(&mut self, topics: &Topics, watcher: Watcher) {
        self.by_topics.update(topics, |watchers| watchers.retain(|(other, _)| *other != watcher));
    }

    pub(super) fn return_credit(&mut self, shard: ShardId, events: usize) {
        *self.credit_used.entry(shard).or_default() -= events;
    }

    pub(super) fn want_states(&self, topic: &Name) -> bool {
        let mut is_wanted = false;
        self.by_topics.visit(topic.key(), |(watcher, _)| is_wanted |= watcher.wants_states);
        is_wanted
    }

    /// Sends new events to a topic's watchers, and removes those that run out of credit. Those that want
    /// states get `with_states` in place of the first events.
    pub(super) fn send<'a>(
        &mut self,
        topic: &Name,
        events: impl Iterator<Item = &'a StoredEvent> + Clone,
        with_states: &[StoredEvent],
        cx: &mut Context,
    ) {
        let (mut lagged, mut sent) = (Vec::new(), 0);
        let shards = self.credit_used.len();
        self.by_topics.visit(topic.key(), |entry| {
            let (Watcher { shard, channel, wants_states }, _) = *entry;
            let credit_used = self.credit_used.entry(shard).or_default();
            let count = events.clone().count();
            // Sending one event costs less than a page would.
            let is_too_many = count > 1 && sent + count > shards * count + EXTRA_EVENTS_MAX;
            let mut with_states = with_states.iter().filter(|_| wants_states);
            for event in events.clone() {
                let event = with_states.next().unwrap_or(event);
                if is_too_many || *credit_used >= CREDIT_EVENTS {
                    cx.notify(shard, Notice::Lagged(channel, FeedPosition::before(event)));
                    return lagged.push(entry.clone());
                }
                (*credit_used, sent) = (*credit_used + 1, sent + 1);
                cx.notify(shard, Notice::Event { log: self.log, channel, event: event.clone() });
            }
        });
        cx.stats.charge(sent * SEND_WORK + lagged.len() * REMOVAL_WORK);
        lagged.iter().for_each(|(watcher, topics)| self.remove(topics, *watcher));
    }

    /// Has a topic's live readers go on from `position` by pages, so that each of them is checked.
    pub(super) fn interrupt(&mut self, topic: &Name, position: FeedPosition, cx: &mut Context) {
        let mut all = Vec::new();
        self.by_topics.visit(topic.key(), |entry| all.push(entry.clone()));
        cx.stats.charge(all.len() * REMOVAL_WORK);
        for (watcher, topics) in all {
            cx.notify(watcher.shard, Notice::Lagged(watcher.channel, position));
            self.remove(&topics, watcher);
        }
    }

    /// Lets the cursors of quiet feeds keep up with the log.
    pub(super) fn announce_tail(&mut self, tail: Mark, cx: &mut Context) {
        if std::mem::replace(&mut self.announced_tail, tail) != tail && !self.by_topics.is_empty() {
            for shard in self.credit_used.keys() {
                cx.notify(*shard, Notice::Tail(self.log, tail));
            }
        }
    }
}
