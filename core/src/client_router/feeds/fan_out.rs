//! Sends new events to the live readers.
//!
//! A *channel* is this shard's watch on one topic or pattern in one log. Those of its readers that
//! have the same interest form a *fan-out group*, and are all sent the same bytes. An index finds
//! the groups that match an event, so the other groups cost nothing.
//!
//! A channel's groups are divided into [`Lane`]s by what their filters cost. Lanes that keep up are
//! served first in each turn, and the others share a slice. A lane that falls too far behind gives up
//! its events, and its readers go on by pages.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use foldhash::HashMap;
use millrace_wal::{Mark, StoredEvent};

use super::fanout_group::{
    Allowance, FanoutGroup, FanoutGroupId, FanoutOutcome, LaneId, LiveReader,
};
use super::lane::{Batch, Lane, LaneKey, Stop, Turn};
use super::rewrite::Rewrites;
use crate::backend::TopicOffsets;
use crate::feed::FeedPosition;
use crate::ids::{ChannelId, FeedId};
use crate::message::{Command, Context, Interest, Watcher};
use crate::tables::{ChunkedMap, ChunkedSlab};
use crate::{ClientSink, Filter, LogId, SLICE_WORK, Slice, Stats, Step, Topics};

/// What each new event adds to the work that a turn's fan-out may do, and the most that all add.
const EVENT_WORK: usize = 1000;
const EVENTS_WORK_MAX: usize = 1_000_000;

/// A lane whose filters run on every event counts as slow once they have taken this much in a step.
const UNINDEXED_WORK: usize = 4000;

/// With this many events queued in all lanes, those that hold more than their share fall behind. With
/// twice as many, every lane that gets an event does.
const QUEUED_EVENTS_MAX: usize = 65_536;

/// The work of adding a feed to a group, or of removing it.
const FEED_WORK: usize = 400;

/// Credit is returned to a log in batches of this many events.
const CREDIT_BATCH: usize = 4096;

pub(super) struct FanOut<Tag> {
    last_id: u64,
    /// The lanes of each channel.
    channels: ChunkedMap<ChannelId, Vec<LaneId>>,
    /// The flag is the watcher's `wants_states`.
    by_topics: ChunkedMap<(Topics, LogId, bool), ChannelId>,
    lanes: ChunkedSlab<Lane>,
    groups: ChunkedSlab<FanoutGroup<Tag>>,
    by_interest: ChunkedMap<(Arc<Interest>, LogId), FanoutGroupId>,
    /// The lanes that have work: those that keep up, and the others. A lane that has been removed may
    /// still be here.
    quick: VecDeque<LaneId>,
    slow: VecDeque<LaneId>,
    /// How many events all lanes hold, and how many of them have come since the last flush.
    queued: usize,
    arrived: usize,
    /// For each log, how many live events have arrived since credit was last returned.
    unreturned_credit: HashMap<LogId, usize>,
    /// The tail that each log last reported. All its events up to there have arrived.
    tails: HashMap<LogId, Mark>,
    spare: Option<Box<Batch>>,
    /// The lanes with watch lists that have yet to be indexed. One that has been removed may still be here.
    indexing: BTreeSet<LaneId>,
}

impl<Tag: Copy> FanOut<Tag> {
    pub(super) fn new() -> Self {
        Self {
            last_id: 0,
            channels: ChunkedMap::default(),
            by_topics: ChunkedMap::default(),
            lanes: ChunkedSlab::default(),
            groups: ChunkedSlab::default(),
            by_interest: ChunkedMap::default(),
            quick: VecDeque::new(),
            slow: VecDeque::new(),
            queued: 0,
            arrived: 0,
            unreturned_credit: HashMap::default(),
            tails: HashMap::default(),
            spare: None,
            indexing: BTreeSet::new(),
        }
    }

    /// Adds a feed to the group for its interest in one log, which goes into the lane with `key` if it
    /// is new. `interest` is replaced by the group's copy, so that equal feeds share one.
    pub(super) fn add_feed(
        &mut self,
        interest: &mut Arc<Interest>,
        log: LogId,
        key: LaneKey,
        stats: &Stats,
    ) -> FanoutGroupId {
        let known = self.by_interest.get(&(Arc::clone(interest), log)).copied();
        let id = known.unwrap_or_else(|| self.add_group(interest, log, key));
        stats.charge(if known.is_some() { FEED_WORK } else { group_work(interest) });
        let group = &mut self.groups[id.0];
        group.feeds += 1;
        interest.clone_from(&group.interest);
        id
    }

    fn add_group(&mut self, interest: &Arc<Interest>, log: LogId, key: LaneKey) -> FanoutGroupId {
        self.last_id += 1;
        let topics = (interest.topics.clone(), log, interest.wants_live_states);
        let channel = *self.by_topics.entry(topics).or_insert(ChannelId(self.last_id));
        let lanes = self.channels.entry(channel).or_default();
        let known = lanes.iter().copied().find(|lane| self.lanes[lane.0].key == key);
        let lane = known.unwrap_or_else(|| {
            let lane = LaneId(self.lanes.next_id());
            self.lanes.insert(Lane::new(lane, key, channel, log));
            lanes.push(lane);
            lane
        });
        let id = FanoutGroupId(self.groups.insert(FanoutGroup::new(Arc::clone(interest), lane)));
        self.by_interest.insert((Arc::clone(interest), log), id);
        self.set_group(lane, interest, id, true);
        id
    }

    fn set_group(
        &mut self,
        lane: LaneId,
        interest: &Interest,
        id: FanoutGroupId,
        is_present: bool,
    ) {
        self.lanes[lane.0].set_group(interest, id, is_present);
        self.indexing.extend(interest.selection.subjects.as_ref().map(|_| lane));
    }

    /// Gives the group of a feed with a watch list, which is its only feed, another such interest. Only what
    /// differs between the lists has to be indexed. The feed must not be live.
    pub(super) fn replace_interest(&mut self, id: FanoutGroupId, interest: &Arc<Interest>) {
        let group = &mut self.groups[id.0];
        let (lane, old) =
            (group.lane, std::mem::replace(&mut group.interest, Arc::clone(interest)));
        let log = self.lanes[lane.0].log;
        self.by_interest.remove(&(old, log));
        self.by_interest.insert((Arc::clone(interest), log), id);
        self.set_group(lane, interest, id, true);
    }

    /// Takes a slice of indexing the watch lists.
    pub(super) fn index_lists(&mut self, slice: Slice, stats: &Stats) -> Step {
        while let Some(id) = self.indexing.first() {
            if self
                .lanes
                .get_mut(id.0)
                .is_some_and(|lane| lane.index_lists(slice, stats) == Step::More)
            {
                return Step::More;
            }
            self.indexing.pop_first();
        }
        Step::Done
    }

    /// Undoes [`Self::add_feed`]. The feed must not be live.
    pub(super) fn remove_feed(&mut self, id: FanoutGroupId, cx: &mut Context) {
        let group = &mut self.groups[id.0];
        group.feeds -= 1;
        if group.feeds > 0 {
            return cx.stats.charge(FEED_WORK);
        }
        let watcher = self.watcher(id, cx);
        let FanoutGroup { interest, lane: lane_id, .. } = self.groups.remove(id.0);
        cx.stats.charge(group_work(&interest));
        self.set_group(lane_id, &interest, id, false);
        let lane = &self.lanes[lane_id.0];
        let (log, topics) = (lane.log, interest.topics.clone());
        self.by_interest.remove(&(interest, log));
        if lane.has_groups() {
            return;
        }
        self.queued -= self.lanes.remove(lane_id.0).queued();
        let lanes = self.channels.get_mut(&watcher.channel).expect("a lane has its channel");
        lanes.retain(|other| *other != lane_id);
        if lanes.is_empty() {
            self.channels.remove(&watcher.channel);
            self.by_topics.remove(&(topics.clone(), log, watcher.wants_states));
            cx.command(log, Command::Unwatch { topics, watcher });
        }
    }

    fn lane_of(&self, id: FanoutGroupId) -> &Lane {
        &self.lanes[self.groups[id.0].lane.0]
    }

    pub(super) fn watcher(&self, id: FanoutGroupId, cx: &Context) -> Watcher {
        let wants_states = self.groups[id.0].interest.wants_live_states;
        Watcher { shard: cx.shard, channel: self.lane_of(id).channel, wants_states }
    }

    pub(super) fn has_channel(&self, id: ChannelId) -> bool {
        self.channels.contains_key(&id)
    }

    pub(super) fn add_live(&mut self, id: FanoutGroupId, feed: FeedId, reader: LiveReader<Tag>) {
        self.groups[id.0].add_live(feed, reader);
    }

    pub(super) fn remove_live(&mut self, id: FanoutGroupId, feed: FeedId) {
        self.groups[id.0].remove_live(feed);
    }

    /// The position of a live reader.
    pub(super) fn position_of(&self, id: FanoutGroupId, feed: FeedId) -> FeedPosition {
        let (lane, from) = (self.lane_of(id), self.groups[id.0].reader(feed).from);
        lane.position_of(from, self.tails.get(&lane.log).copied())
    }

    pub(super) fn lane_key_of(&self, id: FanoutGroupId) -> LaneKey {
        self.lane_of(id).key
    }

    pub(super) fn offsets_of(&self, id: FanoutGroupId) -> Option<&TopicOffsets> {
        self.lane_of(id).topic_offsets()
    }

    /// Whether a group's live readers have been sent all the events that have arrived.
    pub(super) fn has_sent_all(&self, id: FanoutGroupId) -> bool {
        !self.lane_of(id).has_work()
    }

    pub(super) fn on_tail(&mut self, log: LogId, tail: Mark) {
        self.tails.insert(log, tail);
    }

    /// Queues an event in each lane of its channel. Its credit goes back at once, so that a slow lane
    /// cannot use up the credit of the others.
    pub(super) fn on_event(
        &mut self,
        log: LogId,
        id: ChannelId,
        event: StoredEvent,
        cx: &mut Context,
    ) {
        let credit = self.unreturned_credit.entry(log).or_default();
        *credit += 1;
        if *credit >= CREDIT_BATCH {
            cx.command(log, Command::Credit(cx.shard, std::mem::take(credit)));
        }
        let Some(lanes) = self.channels.get(&id) else { return };
        for (id, event) in lanes.iter().zip(std::iter::repeat_n(event, lanes.len())) {
            let lane = &mut self.lanes[id.0];
            lane.push(event);
            schedule(lane, &mut self.quick, &mut self.slow);
            self.queued += 1;
            self.arrived += 1;
            if self.queued > QUEUED_EVENTS_MAX {
                let share = self.queued / (self.quick.len() + self.slow.len());
                if lane.queued() >= share || self.queued > 2 * QUEUED_EVENTS_MAX {
                    self.queued -= lane.queued();
                    lane.fall_behind(FeedPosition::default());
                }
            }
        }
    }

    /// The log sends the channel nothing beyond `position`, so all its readers must catch up by
    /// pages.
    pub(super) fn on_lagged(&mut self, id: ChannelId, position: FeedPosition) {
        for id in self.channels.get(&id).into_iter().flatten() {
            let lane = &mut self.lanes[id.0];
            self.queued -= lane.queued();
            lane.fall_behind(position);
            schedule(lane, &mut self.quick, &mut self.slow);
        }
    }

    /// Sends queued events to the live readers, and may leave some for the next turn. Returns the work
    /// of the lanes that keep up, with that of their sends.
    pub(super) fn flush(
        &mut self,
        outcome: &mut FanoutOutcome,
        rewrites: &mut Rewrites,
        cx: &Context,
        out: &mut impl ClientSink<Tag>,
    ) -> usize {
        let Self { lanes, groups, quick, slow, queued, arrived, spare, .. } = self;
        let (stats, began) = (&*cx.stats, cx.stats.work.get());
        let for_events = |count: usize| SLICE_WORK + (count * EVENT_WORK).min(EVENTS_WORK_MAX);
        let allowance = Allowance::new(for_events(std::mem::take(arrived)), stats, out);
        let mut turn = Turn { groups, spare, outcome, rewrites, allowance, cx, out };
        // Returns why the lane stopped, if it has more to do.
        let mut step = |id: LaneId, work: &dyn Fn(&Lane) -> Slice, turn: &mut Turn<'_, _, _>| {
            let lane = lanes.get_mut(id.0)?;
            let before = lane.queued();
            let stop = lane.has_work().then(|| lane.step(work(lane), turn));
            *queued -= before - lane.queued();
            lane.is_scheduled = lane.has_work();
            stop.filter(|_| lane.is_scheduled)
        };

        let quick_slice = |lane: &Lane| match lane.key.is_indexed() {
            true => Slice::of(for_events(lane.queued()), stats),
            false => Slice::of(UNINDEXED_WORK, stats),
        };
        while !turn.allowance.is_over(stats, turn.out)
            && let Some(id) = quick.pop_front()
        {
            match step(id, &quick_slice, &mut turn) {
                Some(Stop::Yielded) => quick.push_back(id),
                Some(Stop::Slow) => slow.push_back(id),
                None => {}
            }
        }
        let quick_work = (stats.work.get() - began) as usize + turn.allowance.send_work(turn.out);

        let slice = cx.background_slice();
        turn.allowance = Allowance::new(cx.background_work, stats, turn.out);
        while !turn.allowance.is_over_with_sends(stats, turn.out)
            && let Some(id) = slow.pop_front()
        {
            slow.extend(step(id, &|_| slice, &mut turn).map(|_| id));
        }
        quick_work
    }

    pub(super) fn has_work(&self) -> bool {
        !self.quick.is_empty() || !self.slow.is_empty()
    }
}

fn schedule(lane: &mut Lane, quick: &mut VecDeque<LaneId>, slow: &mut VecDeque<LaneId>) {
    if !std::mem::replace(&mut lane.is_scheduled, true) {
        // One evaluation of a costly filter can take longer than a slice.
        if lane.key.is_costly() { slow } else { quick }.push_back(lane.id);
    }
}

/// The work of adding or removing a group.
fn group_work(interest: &Interest) -> usize {
    3 * FEED_WORK
        + interest.options.fields.as_ref().map_or(0, |it| it.memory_bytes())
        + interest.selection.filter.as_ref().map_or(0, Filter::index_work)
}
