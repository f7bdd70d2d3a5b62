//! Keeps the backlogs of a set of logs within their part of the retention size.
//!
//! A topic counts with its largest backlog, since that is what retention has to keep. Backlogs are
//! free to grow until together they take three eighths of the size. Beyond that, each has a fair share
//! of a room that shrinks as they near one half. So the largest are stopped first, and a topic that
//! comes later still has room for a small one.

use std::collections::{BTreeMap, BTreeSet, btree_set};

use millrace_wal::Sizes;

use super::subscriptions::{GroupStatus, GroupStatuses, Subscriptions};
use super::topics::{TopicCatalog, TopicId};
use crate::group::stored_bytes_of;
use crate::{LOOKUP_WORK, LogSet, Slice, Stats, Step};

/// How many subscriptions are told to drop their oldest events at each count. One whose topic gets
/// events does so by itself.
const DROPS_PER_COUNT: usize = 16;

#[derive(Default)]
pub(super) struct BacklogBudget {
    /// The stored bytes of each topic that has a backlog.
    topics: BTreeMap<TopicId, u64>,
    /// The same by size, for the topics whose largest backlog drops its oldest events.
    droppers: BTreeSet<(u64, TopicId)>,
    /// What the last compaction kept for a topic's backlogs beyond the estimate of the largest. Groups
    /// may hold different events, and an event may have very many attributes.
    surplus: BTreeMap<TopicId, u64>,
    sizes: Sizes,
    reported: Sizes,
    /// The most stored bytes that a backlog may have, while there is such a limit.
    share: Option<u64>,
    /// Whether backlogs alone exceed the retention size.
    is_exhausted: bool,
    /// The topics that the present count has yet to look at.
    uncounted: btree_set::IntoIter<TopicId>,
    /// What the log had appended when that count began.
    counted_at_bytes: u64,
}

impl BacklogBudget {
    /// The subscription because of which a topic cannot take `more` stored bytes.
    pub(super) fn find_over<'a>(
        &self,
        topic: TopicId,
        more: u64,
        groups: GroupStatuses<'a>,
    ) -> Option<GroupStatus<'a>> {
        let share = self.share?;
        let largest = groups.largest_backlog(topic)?;
        let bytes = self.stored_bytes(&largest);
        // A subscription cannot drop what its clients hold, so in the end it has to refuse too.
        let is_over = match drops_oldest(&largest) {
            true => self.is_exhausted && bytes > 2 * share && largest.lag > 1,
            false => bytes + if self.is_exhausted { more } else { 0 } > share,
        };
        is_over.then_some(largest)
    }

    fn stored_bytes(&self, largest: &GroupStatus<'_>) -> u64 {
        let surplus = self.surplus.get(&largest.topic).filter(|_| largest.lag > 0);
        stored_bytes_of(largest.backlog_bytes, largest.lag) + surplus.copied().unwrap_or(0)
    }

    /// Takes in the bytes that a compaction has kept for the largest backlogs.
    pub(super) fn on_compacted(
        &mut self,
        kept: impl Iterator<Item = (TopicId, u64)>,
        groups: GroupStatuses<'_>,
        stats: &Stats,
    ) {
        let earlier = std::mem::take(&mut self.surplus);
        for (topic, bytes) in kept {
            stats.charge(4 * LOOKUP_WORK);
            let estimate = groups.largest_backlog(topic).map(|it| self.stored_bytes(&it));
            if let Some(surplus @ 1..) = estimate.map(|estimate| bytes.saturating_sub(estimate)) {
                self.surplus.insert(topic, surplus);
            }
        }
        for topic in Vec::from_iter(earlier.into_keys().chain(self.surplus.keys().copied())) {
            self.count_topic(topic, groups, stats);
        }
    }

    /// Whether a count is under way, or the log has grown too much to wait for the next interval.
    pub(super) fn is_count_due(&self, appended_bytes: u64, set: &LogSet) -> bool {
        let bytes_max = set.config.retention_bytes / 64 / set.config.logs as u64;
        self.uncounted.len() > 0 || appended_bytes - self.counted_at_bytes >= bytes_max
    }

    /// Counts a slice of the backlogs that have changed, and works out the share anew.
    pub(super) fn count(
        &mut self,
        subscriptions: &mut Subscriptions,
        topics: &TopicCatalog,
        set: &LogSet,
        appended_bytes: u64,
        slice: Slice,
        stats: &Stats,
    ) -> Step {
        if self.uncounted.len() == 0 {
            self.uncounted = subscriptions.groups_mut().take_changed_backlogs().into_iter();
            self.counted_at_bytes = appended_bytes;
        }
        while !slice.is_over(stats)
            && let Some(topic) = self.uncounted.next()
        {
            self.count_topic(topic, subscriptions.statuses(topics), stats);
        }
        let step = if self.uncounted.len() > 0 { Step::More } else { Step::Done };

        let all = set.backlogs.update(&mut self.reported, &self.sizes);
        let (size, total) = (set.config.retention_bytes, all.total());
        let room = (3 * (size / 2).saturating_sub(total)).max(size / 32);
        let share = all.fair_share(room);
        (self.share, self.is_exhausted) = ((total > room).then_some(share), total > size);
        subscriptions.groups_mut().set_backlog_share(share);
        let over = self.droppers.iter().rev().take_while(|(bytes, _)| *bytes > share);
        for (_, topic) in over.take(if step == Step::Done { DROPS_PER_COUNT } else { 0 }) {
            if let Some(id) = subscriptions.statuses(topics).largest_backlog(*topic).map(|it| it.id)
            {
                subscriptions.groups_mut().mark_dirty(id, topics);
            }
        }
        step
    }

    fn count_topic(&mut self, topic: TopicId, groups: GroupStatuses<'_>, stats: &Stats) {
        stats.charge(5 * LOOKUP_WORK);
        let largest = groups.largest_backlog(topic);
        let bytes = largest.map_or(0, |largest| self.stored_bytes(&largest));
        let old =
            if bytes == 0 { self.topics.remove(&topic) } else { self.topics.insert(topic, bytes) };
        self.sizes.change(old.unwrap_or(0), bytes);
        self.droppers.remove(&(old.unwrap_or(0), topic));
        if bytes > 0 && largest.as_ref().is_some_and(drops_oldest) {
            self.droppers.insert((bytes, topic));
        }
    }
}

fn drops_oldest(group: &GroupStatus<'_>) -> bool {
    group.subscription.group().limits().drop_oldest
}
