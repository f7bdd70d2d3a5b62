//! Tells the shards that count the demand for a topic which feeds here read it. Without any demand, a feed
//! costs one look at an empty table.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Arc;

use crate::message::{Context, DemandAddress, DemandNotice, Interest, Notice};
use crate::{FeedId, LOOKUP_WORK, Name, ShardId, Step};

/// For each topic, the shards that count its demand, each with its serial number.
type Counters = BTreeMap<Name, Vec<(ShardId, u64)>>;

#[derive(Default)]
pub(super) struct DemandReports {
    counters: Counters,
    /// The counters that wait for the next walk over the open feeds.
    new: Counters,
    /// Those that the present walk is for, and the feeds that it has yet to visit.
    walking: Counters,
    unvisited: Vec<FeedId>,
}

impl DemandReports {
    pub(super) fn start(&mut self, DemandAddress { topic, shard, serial }: DemandAddress) {
        for counters in [&mut self.counters, &mut self.new] {
            counters.entry(topic.clone()).or_default().push((shard, serial));
        }
    }

    pub(super) fn stop(&mut self, DemandAddress { topic, shard, serial }: &DemandAddress) {
        for counters in [&mut self.counters, &mut self.new, &mut self.walking] {
            if let Some(all) = counters.get_mut(topic) {
                all.retain(|other| *other != (*shard, *serial));
                if all.is_empty() {
                    counters.remove(topic);
                }
            }
        }
    }

    /// Reports that a feed has this interest now, or no longer.
    pub(super) fn report(
        &self,
        feed: FeedId,
        interest: &Arc<Interest>,
        is_open: bool,
        cx: &mut Context,
    ) {
        report_to(&self.counters, feed, interest, is_open, cx);
    }

    /// Reports a slice of the open feeds to the new counters. Reporting a feed twice does no harm.
    pub(super) fn step<'a>(
        &mut self,
        all: impl Iterator<Item = FeedId>,
        interest_of: impl Fn(FeedId) -> Option<&'a Arc<Interest>>,
        cx: &mut Context,
    ) -> Step {
        if self.unvisited.is_empty() && !self.new.is_empty() {
            (self.walking, self.unvisited) = (std::mem::take(&mut self.new), all.collect());
            cx.stats.charge(4 * self.unvisited.len());
        }
        let slice = cx.background_slice();
        while !slice.is_over(&cx.stats)
            && let Some(feed) = self.unvisited.pop()
        {
            cx.stats.charge(LOOKUP_WORK);
            interest_of(feed)
                .inspect(|interest| report_to(&self.walking, feed, interest, true, cx));
        }
        if self.unvisited.is_empty() && self.new.is_empty() { Step::Done } else { Step::More }
    }
}

fn report_to(
    counters: &Counters,
    feed: FeedId,
    interest: &Arc<Interest>,
    is_open: bool,
    cx: &mut Context,
) {
    if counters.is_empty() {
        return;
    }
    let topics = &interest.topics;
    let prefix = topics.single().map_or_else(|| topics.literal_prefix(), |topic| topic.key());
    let candidates = counters.range::<str, _>((Bound::Included(prefix), Bound::Unbounded));
    let count = if topics.single().is_some() { 1 } else { usize::MAX };
    for (topic, all) in
        candidates.take(count).take_while(|(topic, _)| topic.key().starts_with(prefix))
    {
        cx.stats.charge(2 * LOOKUP_WORK);
        for &(shard, serial) in all.iter().filter(|_| topics.covers(topic)) {
            let (to, feed) =
                (DemandAddress { topic: topic.clone(), shard, serial }, (cx.shard, feed));
            let notice = DemandNotice::Reader { to, feed, interest: Arc::clone(interest), is_open };
            cx.notify(shard, Notice::Demand(Box::new(notice)));
        }
    }
}
