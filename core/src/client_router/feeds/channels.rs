//! The fan-out to live readers.
//!
//! A *channel* is this shard's share of one topic or pattern in one log. Its readers with the same
//! selection are an *audience*, and are all sent the same bytes. An index finds the audiences of an
//! event, so those that it does not concern cost nothing.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use foldhash::HashMap;
use foldhash::fast::RandomState;
use indexmap::IndexMap;
use millrace_wal::{Mark, StoredEvent};
use slab::Slab;

use super::FeedId;
use crate::cursor::FeedPosition;
use crate::ids::ChannelId;
use crate::message::{Command, Context, Interest, Watcher};
use crate::partition_offsets::TopicOffsets;
use crate::selection::SelectionIndex;
use crate::{ClientSink, ConnectionId, LogId, Topics};

/// The most JSON that a reader is sent before it is asked again whether it has room.
const RUN_BYTES_MAX: usize = 32 << 10;

/// A turn's fan-out stops at about this many bytes over all readers, and the next turn goes on.
const TURN_BYTES_MAX: usize = 32 << 20;

/// Trying an event on a filter counts as sending this much.
const FILTER_BYTES: usize = 1024;

/// Credit goes back to a log in portions of this many events.
const CREDIT_PORTION: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct AudienceId(u32);

pub(super) struct Channels<Tag> {
    last_id: u64,
    channels: HashMap<ChannelId, Channel>,
    by_topics: HashMap<(Topics, LogId), ChannelId>,
    audiences: Slab<Audience<Tag>>,
    by_interest: HashMap<(Arc<Interest>, LogId), AudienceId>,
    /// Channels with events to send.
    busy: VecDeque<ChannelId>,
    /// Live events that are done with, for which no credit has gone back yet.
    consumed: HashMap<LogId, usize>,
    /// How far each log was when it last said so. All its events up to there have come in.
    tails: HashMap<LogId, Mark>,
    sorting: Sorting,
}

struct Channel {
    log: LogId,
    audiences: BTreeSet<AudienceId>,
    /// The audience that selects every event, and the others.
    everything: Option<AudienceId>,
    selective: Option<Box<SelectionIndex<AudienceId>>>,
    /// What the live readers have not been sent.
    events: VecDeque<StoredEvent>,
    /// The last event that they have.
    passed: FeedPosition,
    /// In a cluster, the same in the backend, for the partitions that have had events.
    topic_offsets: Option<Box<TopicOffsets>>,
}

struct Audience<Tag> {
    interest: Arc<Interest>,
    channel: ChannelId,
    /// Live or not.
    feeds: usize,
    live: IndexMap<FeedId, Reader<Tag>, RandomState>,
}

pub(super) struct Reader<Tag> {
    pub(super) conn: ConnectionId,
    pub(super) tag: Tag,
    /// Where it joined. Events up to there may still be on their way to the channel.
    pub(super) from: FeedPosition,
    /// It has an interval, or is ahead of the log: an event only wakes it, and it then fetches what it is due.
    pub(super) is_paced: bool,
    /// Its feed wants to know when it was sent something.
    pub(super) is_timed: bool,
}

/// What a fan-out means to the feeds.
#[derive(Default)]
pub(super) struct Aftermath {
    /// Readers that are no longer live, and how far each has come.
    pub(super) behind: Vec<(FeedId, LogId, FeedPosition)>,
    pub(super) served: Vec<FeedId>,
}

/// Buffers for dealing a run of events out to audiences.
#[derive(Default)]
struct Sorting {
    candidates: Vec<AudienceId>,
    /// Each with the number of an event in the run.
    matches: Vec<(AudienceId, usize)>,
    events: Vec<StoredEvent>,
}

impl<Tag: Copy> Channels<Tag> {
    pub(super) fn new() -> Self {
        Self {
            last_id: 0,
            channels: HashMap::default(),
            by_topics: HashMap::default(),
            audiences: Slab::new(),
            by_interest: HashMap::default(),
            busy: VecDeque::new(),
            consumed: HashMap::default(),
            tails: HashMap::default(),
            sorting: Sorting::default(),
        }
    }

    /// Counts a feed into its audience in one log. `interest` becomes that audience's own copy.
    pub(super) fn enrol(&mut self, interest: &mut Arc<Interest>, log: LogId) -> AudienceId {
        let known = self.by_interest.get(&(Arc::clone(interest), log)).copied();
        let id = known.unwrap_or_else(|| self.add_audience(interest, log));
        let audience = &mut self.audiences[id.0 as usize];
        audience.feeds += 1;
        interest.clone_from(&audience.interest);
        id
    }

    fn add_audience(&mut self, interest: &Arc<Interest>, log: LogId) -> AudienceId {
        self.last_id += 1;
        let channel = *self
            .by_topics
            .entry((interest.topics.clone(), log))
            .or_insert(ChannelId(self.last_id));
        let audience = Audience {
            interest: Arc::clone(interest),
            channel,
            feeds: 0,
            live: IndexMap::default(),
        };
        let id = AudienceId(self.audiences.insert(audience) as u32);
        self.by_interest.insert((Arc::clone(interest), log), id);
        self.channels.entry(channel).or_insert_with(|| Channel::new(log)).list(interest, id, true);
        id
    }

    /// Undoes [`Self::enrol`] for a feed that is not live.
    pub(super) fn withdraw(&mut self, id: AudienceId, cx: &mut Context) {
        let audience = &mut self.audiences[id.0 as usize];
        audience.feeds -= 1;
        if audience.feeds > 0 {
            return;
        }
        let watcher = self.watcher(id, cx);
        let interest = self.audiences.remove(id.0 as usize).interest;
        let channel = self.channels.get_mut(&watcher.channel).expect("an audience has its channel");
        channel.list(&interest, id, false);
        let (log, topics) = (channel.log, interest.topics.clone());
        self.by_interest.remove(&(interest, log));
        if channel.audiences.is_empty() {
            let unsent = channel.events.len();
            self.channels.remove(&watcher.channel);
            self.by_topics.remove(&(topics.clone(), log));
            self.consume(log, unsent, cx);
            cx.command(log, Command::Unwatch { topics, watcher });
        }
    }

    pub(super) fn watcher(&self, id: AudienceId, cx: &Context) -> Watcher {
        Watcher { shard: cx.shard, channel: self.audiences[id.0 as usize].channel }
    }

    pub(super) fn join(&mut self, id: AudienceId, feed: FeedId, reader: Reader<Tag>) {
        self.audiences[id.0 as usize].live.insert(feed, reader);
    }

    pub(super) fn leave(&mut self, id: AudienceId, feed: FeedId) {
        self.audiences[id.0 as usize].live.swap_remove(&feed);
    }

    /// How far a live reader has come.
    pub(super) fn place_of(&self, id: AudienceId, feed: FeedId) -> FeedPosition {
        let audience = &self.audiences[id.0 as usize];
        let channel = &self.channels[&audience.channel];
        let place = audience.live[&feed].from.or_later(channel.passed);
        match self.tails.get(&channel.log).filter(|_| channel.events.is_empty()) {
            Some(&mark) => place.or_later(FeedPosition { mark, ..place }),
            None => place,
        }
    }

    pub(super) fn bearings_of(&self, id: AudienceId) -> Option<&TopicOffsets> {
        self.channels[&self.audiences[id.0 as usize].channel].topic_offsets.as_deref()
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
        let Some(channel) = self.channels.get_mut(&id) else { return self.consume(log, 1, cx) };
        if channel.events.is_empty() {
            self.busy.push_back(id);
        }
        channel.events.push_back(event);
    }

    /// The channel gets nothing beyond `place`, so all its readers go on from the log.
    pub(super) fn on_lagged(
        &mut self,
        id: ChannelId,
        place: FeedPosition,
        after: &mut Aftermath,
        cx: &mut Context,
    ) {
        let Some(channel) = self.channels.get_mut(&id) else { return };
        let (log, unsent) = (channel.log, std::mem::take(&mut channel.events));
        let place = unsent.front().map_or(place, FeedPosition::before);
        for audience in &channel.audiences {
            let live = self.audiences[audience.0 as usize].live.drain(..);
            after
                .behind
                .extend(live.map(|(feed, reader)| (feed, log, reader.from.or_later(place))));
        }
        self.consume(log, unsent.len(), cx);
    }

    fn consume(&mut self, log: LogId, events: usize, cx: &mut Context) {
        let consumed = self.consumed.entry(log).or_default();
        *consumed += events;
        if *consumed >= CREDIT_PORTION {
            cx.command(log, Command::Consumed(cx.shard, std::mem::take(consumed)));
        }
    }

    /// Sends the live readers what has come in. Returns whether some is left for the next turn.
    pub(super) fn fan_out(
        &mut self,
        after: &mut Aftermath,
        cx: &mut Context,
        out: &mut impl ClientSink<Tag>,
    ) -> bool {
        let mut turn_bytes = 0;
        while turn_bytes < TURN_BYTES_MAX
            && let Some(id) = self.busy.pop_front()
        {
            let Some(channel) = self.channels.get_mut(&id).filter(|it| !it.events.is_empty())
            else {
                continue;
            };
            let (log, events) = (channel.log, &*channel.events.make_contiguous());
            let Sorting { candidates, matches, events: chosen } = &mut self.sorting;
            let (mut len, mut run_bytes) = (0, 0);
            for event in events {
                if let Some(index) = &channel.selective {
                    index.find(event, candidates);
                    turn_bytes += candidates.len() * FILTER_BYTES;
                    let interest = |id: &AudienceId| &self.audiences[id.0 as usize].interest;
                    let passing =
                        candidates.iter().filter(|id| interest(id).passes(event, &cx.stats));
                    matches.extend(passing.map(|id| (*id, len)));
                }
                (len, run_bytes) = (len + 1, run_bytes + event.json().len());
                if run_bytes >= RUN_BYTES_MAX || turn_bytes >= TURN_BYTES_MAX {
                    break;
                }
            }

            let mut send = |id: AudienceId, events: &[StoredEvent]| {
                let sent = self.audiences[id.0 as usize].send(events, log, after, out);
                cx.stats.feed_events.add(sent);
                turn_bytes += sent * (run_bytes / len);
            };
            channel.everything.into_iter().for_each(|id| send(id, &events[..len]));
            matches.sort_unstable();
            for of_one in matches.chunk_by(|a, b| a.0 == b.0) {
                chosen.extend(of_one.iter().map(|(_, index)| events[*index].clone()));
                send(of_one[0].0, chosen);
                chosen.clear();
            }
            matches.clear();

            channel.passed = FeedPosition::after(&events[len - 1]);
            if cx.placement.relay().is_some() {
                let topic_offsets = channel.topic_offsets.get_or_insert_default();
                events[..len].iter().for_each(|event| topic_offsets.pass(event));
            }
            channel.events.drain(..len);
            self.busy.extend((!channel.events.is_empty()).then_some(id));
            self.consume(log, len, cx);
        }
        !self.busy.is_empty()
    }
}

impl Channel {
    fn new(log: LogId) -> Self {
        let (audiences, events, passed) = Default::default();
        Self {
            log,
            audiences,
            everything: None,
            selective: None,
            events,
            passed,
            topic_offsets: None,
        }
    }

    /// Lists an audience, or takes it off the lists.
    fn list(&mut self, interest: &Interest, id: AudienceId, is_listed: bool) {
        let _ = if is_listed { self.audiences.insert(id) } else { self.audiences.remove(&id) };
        if interest.is_everything() {
            self.everything = is_listed.then_some(id);
        } else {
            self.selective.get_or_insert_default().set(&interest.selection, id, is_listed);
            self.selective.take_if(|index| index.is_empty());
        }
    }
}

impl<Tag: Copy> Audience<Tag> {
    /// Returns how many events it sent, over all readers.
    fn send(
        &mut self,
        events: &[StoredEvent],
        log: LogId,
        after: &mut Aftermath,
        out: &mut impl ClientSink<Tag>,
    ) -> usize {
        let run = self.interest.run(events, None);
        let (first, were_behind) = (events[0].mark().position, after.behind.len());
        let mut sent = 0;
        out.begin_events();
        for (feed, reader) in &self.live {
            let skip = match reader.from.position() {
                from if from < first => 0,
                from => events.partition_point(|event| event.mark().position <= from),
            };
            let Some(next) = events.get(skip) else { continue };
            if reader.is_paced || !out.has_room(reader.conn) {
                after.behind.push((*feed, log, FeedPosition::before(next)));
                continue;
            }
            out.events(reader.conn, reader.tag, run, skip);
            sent += events.len() - skip;
            after.served.extend(reader.is_timed.then_some(*feed));
        }
        after.behind[were_behind..].iter().for_each(|(feed, ..)| _ = self.live.swap_remove(feed));
        sent
    }
}
