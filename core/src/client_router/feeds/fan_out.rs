//! Sends new events to the live readers.
//!
//! A *channel* is this shard's watch on one topic or pattern in one log. Those of its readers that
//! have the same interest form a *fan-out group*, and are all sent the same bytes. An index finds
//! the groups that match an event, so the other groups cost nothing.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use foldhash::HashMap;
use foldhash::fast::RandomState;
use indexmap::IndexMap;
use millrace_wal::{Mark, StoredEvent};
use slab::Slab;

use crate::backend::TopicOffsets;
use crate::feed::FeedPosition;
use crate::filter::SelectionIndex;
use crate::ids::{ChannelId, FeedId};
use crate::message::{Command, Context, Interest, Watcher};
use crate::{ClientSink, ConnectionId, LogId, Topics};

/// The most JSON that a reader is sent between two checks that its connection has room.
const BATCH_BYTES_MAX: usize = 32 << 10;

/// A turn's fan-out stops at about this many bytes over all readers, and the next turn continues
/// it.
const TURN_BYTES_MAX: usize = 32 << 20;

/// Evaluating one filter on one event counts as sending this many bytes.
const FILTER_BYTES: usize = 1024;

/// Credit is returned to a log in batches of this many events.
const CREDIT_BATCH: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct FanoutGroupId(u32);

pub(super) struct FanOut<Tag> {
    last_id: u64,
    channels: HashMap<ChannelId, Channel>,
    by_topics: HashMap<(Topics, LogId), ChannelId>,
    groups: Slab<FanoutGroup<Tag>>,
    by_interest: HashMap<(Arc<Interest>, LogId), FanoutGroupId>,
    /// Channels with events to send.
    busy: VecDeque<ChannelId>,
    /// For each log, how many live events have been handled since credit was last returned.
    unreturned_credit: HashMap<LogId, usize>,
    /// The tail that each log last reported. All its events up to there have arrived.
    tails: HashMap<LogId, Mark>,
    buffers: MatchBuffers,
}

#[derive(Default)]
struct Channel {
    log: LogId,
    groups: BTreeSet<FanoutGroupId>,
    /// The group that selects every event. All other groups are in `selective`.
    everything: Option<FanoutGroupId>,
    selective: Option<Box<SelectionIndex<FanoutGroupId>>>,
    /// The events that the live readers have not been sent yet.
    events: VecDeque<StoredEvent>,
    /// The position of the last event that they were sent.
    sent_through: FeedPosition,
    /// In a cluster, that position as backend offsets, for the partitions that have had events.
    topic_offsets: Option<Box<TopicOffsets>>,
}

struct FanoutGroup<Tag> {
    interest: Arc<Interest>,
    channel: ChannelId,
    /// How many feeds are in the group, live or not.
    feeds: usize,
    live: IndexMap<FeedId, LiveReader<Tag>, RandomState>,
}

pub(super) struct LiveReader<Tag> {
    pub(super) conn: ConnectionId,
    pub(super) tag: Tag,
    /// The position at which it went live. Events up to there may still reach the channel, and are
    /// skipped.
    pub(super) from: FeedPosition,
    /// True if the feed has an interval, or is ahead of the log. A new event then only wakes the
    /// reader, which fetches a page.
    pub(super) is_wake_only: bool,
    /// True if the feed's timers depend on when it was last sent events.
    pub(super) is_timed: bool,
}

/// What happened to readers during a fan-out, for their feeds to act on.
#[derive(Default)]
pub(super) struct FanoutOutcome {
    /// The readers that are no longer live, each with its position.
    pub(super) behind: Vec<(FeedId, LogId, FeedPosition)>,
    /// The timed feeds that were sent events.
    pub(super) sent_to: Vec<FeedId>,
}

/// Reused buffers for matching a batch of events to groups.
#[derive(Default)]
struct MatchBuffers {
    candidates: Vec<FanoutGroupId>,
    /// Pairs of a group and the index in the batch of an event that it matches.
    matches: Vec<(FanoutGroupId, usize)>,
    events: Vec<StoredEvent>,
}

impl<Tag: Copy> FanOut<Tag> {
    pub(super) fn new() -> Self {
        Self {
            last_id: 0,
            channels: HashMap::default(),
            by_topics: HashMap::default(),
            groups: Slab::new(),
            by_interest: HashMap::default(),
            busy: VecDeque::new(),
            unreturned_credit: HashMap::default(),
            tails: HashMap::default(),
            buffers: MatchBuffers::default(),
        }
    }

    /// Adds a feed to the group for its interest in one log. `interest` is replaced by the group's
    /// copy, so that equal feeds share one.
    pub(super) fn add_feed(&mut self, interest: &mut Arc<Interest>, log: LogId) -> FanoutGroupId {
        let known = self.by_interest.get(&(Arc::clone(interest), log)).copied();
        let id = known.unwrap_or_else(|| self.add_group(interest, log));
        let group = &mut self.groups[id.0 as usize];
        group.feeds += 1;
        interest.clone_from(&group.interest);
        id
    }

    fn add_group(&mut self, interest: &Arc<Interest>, log: LogId) -> FanoutGroupId {
        self.last_id += 1;
        let key = (interest.topics.clone(), log);
        let channel = *self.by_topics.entry(key).or_insert(ChannelId(self.last_id));
        let live = IndexMap::default();
        let group = FanoutGroup { interest: Arc::clone(interest), channel, feeds: 0, live };
        let id = FanoutGroupId(self.groups.insert(group) as u32);
        self.by_interest.insert((Arc::clone(interest), log), id);
        let new_channel = || Channel { log, ..Channel::default() };
        self.channels.entry(channel).or_insert_with(new_channel).set_group(interest, id, true);
        id
    }

    /// Undoes [`Self::add_feed`]. The feed must not be live.
    pub(super) fn remove_feed(&mut self, id: FanoutGroupId, cx: &mut Context) {
        let group = &mut self.groups[id.0 as usize];
        group.feeds -= 1;
        if group.feeds > 0 {
            return;
        }
        let watcher = self.watcher(id, cx);
        let interest = self.groups.remove(id.0 as usize).interest;
        let channel = self.channels.get_mut(&watcher.channel).expect("a group has its channel");
        channel.set_group(&interest, id, false);
        let (log, topics) = (channel.log, interest.topics.clone());
        self.by_interest.remove(&(interest, log));
        if channel.groups.is_empty() {
            let unsent = channel.events.len();
            self.channels.remove(&watcher.channel);
            self.by_topics.remove(&(topics.clone(), log));
            self.return_credit(log, unsent, cx);
            cx.command(log, Command::Unwatch { topics, watcher });
        }
    }

    pub(super) fn watcher(&self, id: FanoutGroupId, cx: &Context) -> Watcher {
        Watcher { shard: cx.shard, channel: self.groups[id.0 as usize].channel }
    }

    pub(super) fn add_live(&mut self, id: FanoutGroupId, feed: FeedId, reader: LiveReader<Tag>) {
        self.groups[id.0 as usize].live.insert(feed, reader);
    }

    pub(super) fn remove_live(&mut self, id: FanoutGroupId, feed: FeedId) {
        self.groups[id.0 as usize].live.swap_remove(&feed);
    }

    /// The position of a live reader.
    pub(super) fn position_of(&self, id: FanoutGroupId, feed: FeedId) -> FeedPosition {
        let group = &self.groups[id.0 as usize];
        let channel = &self.channels[&group.channel];
        let position = group.live[&feed].from.or_later(channel.sent_through);
        match self.tails.get(&channel.log).filter(|_| channel.events.is_empty()) {
            Some(&mark) => position.or_later(FeedPosition { mark, ..position }),
            None => position,
        }
    }

    pub(super) fn offsets_of(&self, id: FanoutGroupId) -> Option<&TopicOffsets> {
        self.channels[&self.groups[id.0 as usize].channel].topic_offsets.as_deref()
    }

    pub(super) fn on_tail(&mut self, log: LogId, tail: Mark) {
        self.tails.insert(log, tail);
    }

    pub(super) fn on_event(
        &mut self,
        log: LogId,
        id: ChannelId,
        event: StoredEvent,
        cx: &mut Context,
    ) {
        let Some(channel) = self.channels.get_mut(&id) else {
            return self.return_credit(log, 1, cx);
        };
        if channel.events.is_empty() {
            self.busy.push_back(id);
        }
        channel.events.push_back(event);
    }

    /// The log sends the channel nothing beyond `position`, so all its readers must catch up by
    /// pages.
    pub(super) fn on_lagged(
        &mut self,
        id: ChannelId,
        position: FeedPosition,
        outcome: &mut FanoutOutcome,
        cx: &mut Context,
    ) {
        let Some(channel) = self.channels.get_mut(&id) else { return };
        let (log, unsent) = (channel.log, std::mem::take(&mut channel.events));
        let position = unsent.front().map_or(position, FeedPosition::before);
        for group in &channel.groups {
            let live = self.groups[group.0 as usize].live.drain(..);
            let behind = live.map(|(feed, reader)| (feed, log, reader.from.or_later(position)));
            outcome.behind.extend(behind);
        }
        self.return_credit(log, unsent.len(), cx);
    }

    fn return_credit(&mut self, log: LogId, events: usize, cx: &mut Context) {
        let credit = self.unreturned_credit.entry(log).or_default();
        *credit += events;
        if *credit >= CREDIT_BATCH {
            cx.command(log, Command::Credit(cx.shard, std::mem::take(credit)));
        }
    }

    /// Sends the queued events to the live readers. Some may be left for the next turn.
    pub(super) fn flush(
        &mut self,
        outcome: &mut FanoutOutcome,
        cx: &mut Context,
        out: &mut impl ClientSink<Tag>,
    ) {
        let mut turn_bytes = 0;
        while turn_bytes < TURN_BYTES_MAX
            && let Some(id) = self.busy.pop_front()
        {
            let Some(channel) = self.channels.get_mut(&id).filter(|it| !it.events.is_empty())
            else {
                continue;
            };
            let (log, events) = (channel.log, &*channel.events.make_contiguous());
            let MatchBuffers { candidates, matches, events: selected } = &mut self.buffers;
            let (mut len, mut batch_bytes) = (0, 0);
            for event in events {
                if let Some(index) = &channel.selective {
                    index.find(event, candidates);
                    turn_bytes += candidates.len() * FILTER_BYTES;
                    let interest = |id: &FanoutGroupId| &self.groups[id.0 as usize].interest;
                    let passing =
                        candidates.iter().filter(|id| interest(id).passes(event, &cx.stats));
                    matches.extend(passing.map(|id| (*id, len)));
                }
                (len, batch_bytes) = (len + 1, batch_bytes + event.json().len());
                if batch_bytes >= BATCH_BYTES_MAX || turn_bytes >= TURN_BYTES_MAX {
                    break;
                }
            }

            let mut send = |id: FanoutGroupId, events: &[StoredEvent]| {
                let sent = self.groups[id.0 as usize].send(events, log, outcome, out);
                cx.stats.feed_events.add(sent);
                turn_bytes += sent * (batch_bytes / len);
            };
            channel.everything.into_iter().for_each(|id| send(id, &events[..len]));
            matches.sort_unstable();
            for of_group in matches.chunk_by(|a, b| a.0 == b.0) {
                selected.extend(of_group.iter().map(|(_, index)| events[*index].clone()));
                send(of_group[0].0, selected);
                selected.clear();
            }
            matches.clear();

            channel.sent_through = FeedPosition::after(&events[len - 1]);
            if cx.placement.relay().is_some() {
                let topic_offsets = channel.topic_offsets.get_or_insert_default();
                events[..len].iter().for_each(|event| topic_offsets.pass(event));
            }
            channel.events.drain(..len);
            self.busy.extend((!channel.events.is_empty()).then_some(id));
            self.return_credit(log, len, cx);
        }
    }

    pub(super) fn has_unsent(&self) -> bool {
        !self.busy.is_empty()
    }
}

impl Channel {
    /// Adds a group to the channel's indexes, or removes it from them.
    fn set_group(&mut self, interest: &Interest, id: FanoutGroupId, is_present: bool) {
        if is_present {
            self.groups.insert(id);
        } else {
            self.groups.remove(&id);
        }
        if interest.is_everything() {
            self.everything = is_present.then_some(id);
        } else {
            self.selective.get_or_insert_default().set(&interest.selection, id, is_present);
            self.selective.take_if(|index| index.is_empty());
        }
    }
}

impl<Tag: Copy> FanoutGroup<Tag> {
    /// Returns how many events it sent, over all readers.
    fn send(
        &mut self,
        events: &[StoredEvent],
        log: LogId,
        outcome: &mut FanoutOutcome,
        out: &mut impl ClientSink<Tag>,
    ) -> usize {
        let batch = self.interest.batch(events, None);
        let (first, were_behind) = (events[0].mark().position, outcome.behind.len());
        let mut sent = 0;
        out.begin_events();
        for (feed, reader) in &self.live {
            let skip = match reader.from.position() {
                from if from < first => 0,
                from => events.partition_point(|event| event.mark().position <= from),
            };
            let Some(next) = events.get(skip) else { continue };
            if reader.is_wake_only || !out.has_room(reader.conn) {
                outcome.behind.push((*feed, log, FeedPosition::before(next)));
                continue;
            }
            out.events(reader.conn, reader.tag, batch, skip);
            sent += events.len() - skip;
            outcome.sent_to.extend(reader.is_timed.then_some(*feed));
        }
        outcome.behind[were_behind..].iter().for_each(|(feed, ..)| _ = self.live.swap_remove(feed));
        sent
    }
}
