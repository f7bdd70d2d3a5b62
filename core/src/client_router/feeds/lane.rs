//! The groups of one channel that go through its events together.
//!
//! A lane has its own queue of events and its own position, so it waits for no other lane. It takes the
//! events a batch at a time: it finds the groups that match each, and then sends each group its part.
//! Both can stop after any filter or reader, and go on in a later turn.

use std::collections::{BTreeSet, VecDeque};
use std::hash::BuildHasher;

use foldhash::fast::FixedState;
use millrace_wal::{Mark, Position, StoredEvent};

use super::fanout_group::{Allowance, FanoutGroup, FanoutGroupId, FanoutOutcome, LaneId, Sending};
use super::list_index::ListIndex;
use super::rewrite::Rewrites;
use crate::backend::TopicOffsets;
use crate::feed::FeedPosition;
use crate::filter::{FilterCost, SelectionIndex};
use crate::ids::ChannelId;
use crate::message::{Context, Interest};
use crate::tables::ChunkedSlab;
use crate::{
    Caller, ClientSink, ConnectionId, LOOKUP_WORK, LogId, Slice, Stats, Step, SubjectList,
};

/// The most JSON that a reader is sent between two checks that its connection has room.
const BATCH_BYTES_MAX: usize = 32 << 10;

/// Where readers want to know the ends of published batches, it goes on to the next such end, up to this size.
const EXTENDED_BYTES_MAX: usize = 256 << 10;

/// A batch ends with the event that brings it to this many candidates.
const BATCH_CANDIDATES_MAX: usize = 8192;

/// An idle lane keeps room for this many events.
const KEPT_EVENTS_MAX: usize = 256;

/// The work of finding one candidate and sorting it, without its filter.
const CANDIDATE_WORK: usize = 20;

/// Filters that run on every event are spread over this many lanes, by their owners.
const OWNER_LANES: u64 = 8;

/// Which of a channel's lanes a group is in. Cheap filters never share one with costly ones, and the
/// costly filters of two users seldom do. The same holds for groups whose events are rewritten.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct LaneKey {
    cost: Option<FilterCost>,
    rewrites: bool,
    owner: u8,
}

impl LaneKey {
    /// Without access rules, the connection stands for the user.
    pub(super) fn new(interest: &Interest, caller: &Caller, conn: ConnectionId) -> Self {
        let (cost, rewrites) = (interest.filter_cost(), interest.options.rewrites());
        let owner = match caller.name() {
            _ if cost <= Some(FilterCost::Indexed) && !rewrites => 0,
            Some(user) => FixedState::default().hash_one(user),
            None => conn.0,
        };
        Self { cost, rewrites, owner: (owner % OWNER_LANES) as u8 }
    }

    /// Whether an event costs only the groups that an index finds for it.
    pub(super) fn is_indexed(self) -> bool {
        self.cost <= Some(FilterCost::Indexed)
    }

    pub(super) fn is_costly(self) -> bool {
        self.cost == Some(FilterCost::Costly)
    }
}

pub(super) struct Lane {
    pub(super) id: LaneId,
    pub(super) key: LaneKey,
    pub(super) channel: ChannelId,
    pub(super) log: LogId,
    /// Whether the lane is in a queue of those that have work.
    pub(super) is_scheduled: bool,
    groups: BTreeSet<FanoutGroupId>,
    /// The group that selects every event. Those with watch lists are in `lists`, and all others in `selective`.
    everything: Option<FanoutGroupId>,
    selective: Option<Box<SelectionIndex<FanoutGroupId>>>,
    lists: Option<Box<ListIndex>>,
    /// The events that not all live readers have been sent yet.
    events: VecDeque<StoredEvent>,
    /// The position of the last event that they all were sent.
    sent_through: FeedPosition,
    /// In a cluster, that position as backend offsets, for the partitions that have had events.
    topic_offsets: Option<Box<TopicOffsets>>,
    /// The first events, if the lane has begun on them.
    batch: Option<Box<Batch>>,
    /// Set while the readers are moved to pages. Later events wait until that is done.
    lag: Option<Box<Lag>>,
}

/// How far a lane has come with a batch. The buffers are empty between batches, and are reused.
#[derive(Default)]
pub(super) struct Batch {
    len: usize,
    bytes: usize,
    candidate_count: usize,
    /// The groups that have yet to be tried on the batch's last event.
    candidates: Vec<FanoutGroupId>,
    /// Pairs of a group and the index in the batch of an event that it matches.
    matches: Vec<(FanoutGroupId, u32)>,
    stage: Stage,
    selected: Vec<StoredEvent>,
    /// In a lane that rewrites, where the published batches among its events end.
    ends: Vec<Position>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    Matching,
    SendingEverything,
    /// The matches before this index have been sent.
    SendingMatches(usize),
}

struct Lag {
    position: FeedPosition,
    /// The groups before this one have no reader left that missed an event.
    next: FanoutGroupId,
}

/// Why a lane stopped.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stop {
    /// It has finished a batch, or the turn's allowance is over.
    Yielded,
    /// Its filters need more than the slice that they had.
    Slow,
}

/// What a lane borrows for one step.
pub(super) struct Turn<'a, Tag, Out> {
    pub(super) groups: &'a mut ChunkedSlab<FanoutGroup<Tag>>,
    pub(super) spare: &'a mut Option<Box<Batch>>,
    pub(super) outcome: &'a mut FanoutOutcome,
    pub(super) rewrites: &'a mut Rewrites,
    pub(super) allowance: Allowance,
    pub(super) cx: &'a Context,
    pub(super) out: &'a mut Out,
}

impl Lane {
    pub(super) fn new(id: LaneId, key: LaneKey, channel: ChannelId, log: LogId) -> Self {
        Self {
            id,
            key,
            channel,
            log,
            is_scheduled: false,
            groups: BTreeSet::new(),
            everything: None,
            selective: None,
            lists: None,
            events: VecDeque::new(),
            sent_through: FeedPosition::default(),
            topic_offsets: None,
            batch: None,
            lag: None,
        }
    }

    pub(super) fn has_groups(&self) -> bool {
        !self.groups.is_empty()
    }

    pub(super) fn has_work(&self) -> bool {
        !self.events.is_empty() || self.lag.is_some()
    }

    pub(super) fn queued(&self) -> usize {
        self.events.len()
    }

    pub(super) fn topic_offsets(&self) -> Option<&TopicOffsets> {
        self.topic_offsets.as_deref()
    }

    /// The position of a live reader that has had the events up to `from`. `tail` is the log's, if
    /// all its events up to there have arrived.
    pub(super) fn position_of(&self, from: FeedPosition, tail: Option<Mark>) -> FeedPosition {
        let position = from.or_later(self.sent_through);
        match tail.filter(|_| !self.has_work()) {
            Some(mark) => position.or_later(FeedPosition { mark, ..position }),
            None => position,
        }
    }

    /// Adds a group to the lane's indexes, or removes it from them.
    pub(super) fn set_group(&mut self, interest: &Interest, id: FanoutGroupId, is_present: bool) {
        if is_present {
            self.groups.insert(id);
        } else {
            self.groups.remove(&id);
        }
        if let Some(list) = &interest.selection.subjects {
            self.lists
                .get_or_insert_default()
                .set(id, if is_present { list.clone() } else { SubjectList::default() });
        } else if interest.is_everything() {
            self.everything = is_present.then_some(id);
        } else {
            self.selective.get_or_insert_default().set(&interest.selection, id, is_present);
            self.selective.take_if(|index| index.is_empty());
        }
    }

    /// Takes a slice of indexing the watch lists that have changed.
    pub(super) fn index_lists(&mut self, slice: Slice, stats: &Stats) -> Step {
        self.lists.as_mut().map_or(Step::Done, |lists| lists.step(slice, stats))
    }

    pub(super) fn push(&mut self, event: StoredEvent) {
        self.events.push_back(event);
    }

    /// Gives up the queued events, and begins to move all readers to pages. The lane will not get the
    /// events that follow `position`.
    pub(super) fn fall_behind(&mut self, position: FeedPosition) {
        let position = self.events.front().map_or(position, FeedPosition::before);
        let position = self.lag.as_ref().map_or(position, |earlier| earlier.position);
        self.lag = Some(Box::new(Lag { position, next: FanoutGroupId::default() }));
        (self.events, self.batch) = (VecDeque::new(), None);
    }

    /// Goes on with the lane's work, to the end of a batch at most. Filters run until `slice` is over.
    pub(super) fn step<Tag: Copy>(
        &mut self,
        slice: Slice,
        turn: &mut Turn<'_, Tag, impl ClientSink<Tag>>,
    ) -> Stop {
        let stats = &*turn.cx.stats;
        stats.charge(LOOKUP_WORK);
        if self.lag.is_some() {
            return self.drop_readers(slice, turn);
        }
        let mut batch = self.batch.take().or_else(|| turn.spare.take()).unwrap_or_default();
        if batch.stage == Stage::Matching
            && self.find_matches(&mut batch, slice, turn.groups, stats) == Step::More
        {
            self.batch = Some(batch);
            return Stop::Slow;
        }
        if self.send(&mut batch, turn) == Step::More {
            self.batch = Some(batch);
            return if self.key.is_indexed() { Stop::Yielded } else { Stop::Slow };
        }

        self.sent_through = FeedPosition::after(&self.events[batch.len - 1]);
        if turn.cx.placement.relay().is_some() {
            let topic_offsets = self.topic_offsets.get_or_insert_default();
            self.events.range(..batch.len).for_each(|event| topic_offsets.pass(&event.view()));
        }
        self.events.drain(..batch.len);
        if self.events.is_empty() {
            self.events.shrink_to(KEPT_EVENTS_MAX);
        }
        batch.matches.clear();
        batch.ends.clear();
        (batch.len, batch.bytes, batch.candidate_count, batch.stage) = Default::default();
        *turn.spare = Some(batch);
        Stop::Yielded
    }

    /// The group with this id, unless it has been removed since it was found. A later group of the
    /// lane may have its id, but that one's readers went live after the batch, and skip it.
    fn group<'a, Tag>(
        &self,
        id: FanoutGroupId,
        groups: &'a mut ChunkedSlab<FanoutGroup<Tag>>,
    ) -> Option<&'a mut FanoutGroup<Tag>> {
        groups.get_mut(id.0).filter(|group| group.lane == self.id)
    }

    fn find_matches<Tag: Copy>(
        &self,
        batch: &mut Batch,
        slice: Slice,
        groups: &mut ChunkedSlab<FanoutGroup<Tag>>,
        stats: &Stats,
    ) -> Step {
        loop {
            while let Some(id) = batch.candidates.pop() {
                let (index, group) = (batch.len - 1, self.group(id, groups));
                stats.charge(CANDIDATE_WORK);
                if group.is_some_and(|it| {
                    let (interest, event) = (&it.interest, &self.events[index]);
                    // The index of watch lists may be out of date.
                    it.has_live()
                        && if self.lists.is_some() {
                            interest.matches(event, stats)
                        } else {
                            interest.passes(event, stats)
                        }
                }) {
                    batch.matches.push((id, index as u32));
                }
                if slice.is_over(stats) {
                    return Step::More;
                }
            }
            let is_open = || {
                self.key.rewrites && batch.len > 0 && self.events[batch.len - 1].flags().has_more
            };
            let has_room = (batch.bytes < BATCH_BYTES_MAX
                && batch.candidate_count < BATCH_CANDIDATES_MAX)
                || (batch.bytes < EXTENDED_BYTES_MAX && is_open());
            let Some(event) = self.events.get(batch.len).filter(|_| has_room) else { break };
            (batch.len, batch.bytes) = (batch.len + 1, batch.bytes + event.json_len());
            if self.key.rewrites && !event.flags().has_more {
                batch.ends.push(event.mark().position);
            }
            if self.selective.is_some() || self.lists.is_some() {
                let (event, found) = (event.view(), &mut batch.candidates);
                self.selective.iter().for_each(|index| index.find(&event, found));
                self.lists.iter().for_each(|index| index.find(event.subject(), found));
                found.sort_unstable();
                found.dedup();
                batch.candidate_count += batch.candidates.len();
                stats.charge(LOOKUP_WORK + 4 * batch.candidates.len());
            }
        }
        batch.matches.sort_unstable();
        batch.stage = Stage::SendingEverything;
        Step::Done
    }

    fn send<Tag: Copy>(
        &mut self,
        batch: &mut Batch,
        turn: &mut Turn<'_, Tag, impl ClientSink<Tag>>,
    ) -> Step {
        let Turn { groups, outcome, rewrites, allowance, cx, out, .. } = turn;
        let mut sending = Sending {
            log: self.log,
            batch_ends: &batch.ends,
            allowance,
            outcome,
            rewrites,
            stats: &cx.stats,
        };
        if batch.stage == Stage::SendingEverything {
            if let Some(id) = self.everything {
                let events = match self.events.as_slices().0.len() >= batch.len {
                    true => self.events.as_slices().0,
                    false => self.events.make_contiguous(),
                };
                let (group, events) = (&mut groups[id.0], &events[..batch.len]);
                if group.send(events, &mut sending, *out) == Step::More {
                    return Step::More;
                }
            }
            batch.stage = Stage::SendingMatches(0);
        }
        while let Stage::SendingMatches(sent) = batch.stage
            && let Some(&(id, _)) = batch.matches.get(sent)
        {
            let of_group = batch.matches[sent..].iter().take_while(|(other, _)| *other == id);
            batch.selected.extend(of_group.map(|(_, index)| self.events[*index as usize].clone()));
            let step = self
                .group(id, groups)
                .map_or(Step::Done, |group| group.send(&batch.selected, &mut sending, *out));
            let sent = sent + batch.selected.len();
            batch.selected.clear();
            if step == Step::More {
                return Step::More;
            }
            batch.stage = Stage::SendingMatches(sent);
            let is_over = match self.key.is_indexed() {
                true => allowance.is_over(&cx.stats, *out),
                false => allowance.is_over_with_sends(&cx.stats, *out),
            };
            if is_over && sent < batch.matches.len() {
                return Step::More;
            }
        }
        Step::Done
    }

    fn drop_readers<Tag: Copy>(
        &mut self,
        slice: Slice,
        turn: &mut Turn<'_, Tag, impl ClientSink<Tag>>,
    ) -> Stop {
        let (lag, stats) = (self.lag.as_mut().expect("the caller checked"), &*turn.cx.stats);
        let is_over = || slice.is_over(stats);
        for &id in self.groups.range(lag.next..) {
            stats.charge(CANDIDATE_WORK);
            let group = &mut turn.groups[id.0];
            let step = group.drop_readers((self.log, lag.position), is_over, turn.outcome, stats);
            lag.next = FanoutGroupId(id.0 + u32::from(step == Step::Done));
            if is_over() {
                return Stop::Slow;
            }
        }
        self.lag = None;
        Stop::Yielded
    }
}
