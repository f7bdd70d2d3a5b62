//! The readers of one shard, and the fan-out to them.
//!
//! A reader is a position. It is either *live*, in its topic's channel and sent the same bytes as
//! all the others there, or *behind*, and reading from the log as its connection takes it. Nothing
//! is ever queued for one reader, so a slow one costs the rest nothing.

use std::collections::VecDeque;

use foldhash::HashMap;
use foldhash::fast::RandomState;
use indexmap::IndexMap;
use millrace_wal::{Offset, Position, StoredEvent};

use crate::message::{Command, Context, Watcher};
use crate::{Answer, Code, Conn, Cursor, FeedNotice, LogId, Name, Outlet, Refusal, Ticket};

/// The most JSON that a reader is sent before it is asked again whether it has room.
const RUN_BYTES_MAX: usize = 32 << 10;

/// A turn's fan-out stops at about this many bytes over all readers, and the next turn goes on.
const TURN_BYTES_MAX: usize = 32 << 20;

/// Credit goes back to a log in portions of this many events.
const CREDIT_PORTION: usize = 4096;

/// Names a feed on its shard. It is never used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FeedId(u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ChannelId(u64);

pub(crate) struct Feeds<Tag> {
    last_id: u64,
    feeds: HashMap<FeedId, Feed<Tag>>,
    channels: HashMap<ChannelId, Channel<Tag>>,
    by_topic: HashMap<Name, ChannelId>,
    /// Channels with events to send.
    busy: VecDeque<ChannelId>,
    /// The feeds that are behind on each connection. They take turns, one read at a time.
    behind: HashMap<Conn, Laggards>,
    /// Live events that are done with, for which no credit has gone back yet.
    consumed: HashMap<LogId, usize>,
}

struct Feed<Tag> {
    conn: Conn,
    tag: Tag,
    /// Absent once the feed is closed, while it waits for a store's answer.
    channel: Option<ChannelId>,
    state: State,
}

#[derive(Clone, Copy)]
enum State {
    Opening(Ticket),
    Live,
    Behind { next: Offset, hint: Position },
    Reading { next: Offset },
}

/// This shard's share of one topic.
struct Channel<Tag> {
    topic: Name,
    log: LogId,
    feeds: usize,
    live: IndexMap<FeedId, Reader<Tag>, RandomState>,
    /// Consecutive events that the live readers have not been sent.
    events: VecDeque<StoredEvent>,
}

struct Reader<Tag> {
    conn: Conn,
    tag: Tag,
    next: Offset,
}

#[derive(Default)]
struct Laggards {
    waiting: VecDeque<FeedId>,
    is_reading: bool,
}

impl<Tag: Copy> Feeds<Tag> {
    pub(crate) fn new() -> Self {
        Self {
            last_id: 0,
            feeds: HashMap::default(),
            channels: HashMap::default(),
            by_topic: HashMap::default(),
            busy: VecDeque::new(),
            behind: HashMap::default(),
            consumed: HashMap::default(),
        }
    }

    pub(crate) fn open(
        &mut self,
        ticket: Ticket,
        conn: Conn,
        tag: Tag,
        topic: Name,
        cx: &mut Context,
    ) -> FeedId {
        self.last_id += 1;
        let (feed, log) = (FeedId(self.last_id), cx.placement.log_of(&topic));
        let channel = *self.by_topic.entry(topic.clone()).or_insert(ChannelId(self.last_id));
        let new = || Channel {
            topic: topic.clone(),
            log,
            feeds: 0,
            live: IndexMap::default(),
            events: VecDeque::new(),
        };
        self.channels.entry(channel).or_insert_with(new).feeds += 1;
        self.feeds.insert(
            feed,
            Feed { conn, tag, channel: Some(channel), state: State::Opening(ticket) },
        );
        cx.stats.feeds.add(1);
        cx.command(
            log,
            Command::Watch { topic, watcher: Watcher { shard: cx.shard, channel }, feed },
        );
        feed
    }

    pub(crate) fn close(&mut self, id: FeedId, cx: &mut Context) {
        let Some(feed) = self.feeds.get_mut(&id) else { return };
        let Some(channel_id) = feed.channel.take() else { return };
        cx.stats.feeds.subtract(1);
        match feed.state {
            State::Opening(_) | State::Reading { .. } => {}
            State::Live => drop(self.feeds.remove(&id)),
            State::Behind { .. } => {
                let conn = feed.conn;
                self.feeds.remove(&id);
                let laggards = self.behind.get_mut(&conn).expect("a feed that is behind is listed");
                laggards.waiting.retain(|other| *other != id);
                if laggards.waiting.is_empty() && !laggards.is_reading {
                    self.behind.remove(&conn);
                }
            }
        }
        let channel = self.channels.get_mut(&channel_id).expect("an open feed has its channel");
        channel.live.swap_remove(&id);
        channel.feeds -= 1;
        if channel.feeds == 0 {
            let Channel { topic, log, events, .. } =
                self.channels.remove(&channel_id).expect("just found");
            self.by_topic.remove(&topic);
            self.consume(log, events.len(), cx);
            cx.command(
                log,
                Command::Unwatch {
                    topic,
                    watcher: Watcher { shard: cx.shard, channel: channel_id },
                },
            );
        }
    }

    pub(super) fn on_watching(&mut self, id: FeedId, head: Cursor, out: &mut impl Outlet<Tag>) {
        let Feed { conn, tag, channel, state: State::Opening(ticket) } = self.feeds[&id] else {
            panic!("a store answers a watch once");
        };
        out.answer(ticket, Ok(Answer::Opened));
        if channel.is_some() {
            out.notice(conn, tag, FeedNotice::Live(head));
            self.go_live(id, head.offset.next());
        } else {
            self.feeds.remove(&id);
        }
    }

    fn go_live(&mut self, id: FeedId, next: Offset) {
        let feed = self.feeds.get_mut(&id).expect("the feed was just served");
        feed.state = State::Live;
        let channel = feed
            .channel
            .and_then(|channel| self.channels.get_mut(&channel))
            .expect("the feed is open");
        channel.live.insert(id, Reader { conn: feed.conn, tag: feed.tag, next });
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

    pub(super) fn on_lagged(
        &mut self,
        id: ChannelId,
        cx: &mut Context,
        out: &mut impl Outlet<Tag>,
    ) {
        let Some(channel) = self.channels.get_mut(&id) else { return };
        let (log, events, live) =
            (channel.log, std::mem::take(&mut channel.events), std::mem::take(&mut channel.live));
        self.consume(log, events.len(), cx);
        for (feed, reader) in live {
            self.fall_behind(feed, reader.next, Position::default(), cx, out);
        }
    }

    fn consume(&mut self, log: LogId, events: usize, cx: &mut Context) {
        let consumed = self.consumed.entry(log).or_default();
        *consumed += events;
        if *consumed >= CREDIT_PORTION {
            cx.command(log, Command::Consumed(cx.shard, std::mem::take(consumed)));
        }
    }

    /// Sends the live readers what has come in. Returns whether some is left for the next turn.
    pub(crate) fn fan_out(&mut self, cx: &mut Context, out: &mut impl Outlet<Tag>) -> bool {
        let mut turn_bytes = 0;
        while turn_bytes < TURN_BYTES_MAX
            && let Some(id) = self.busy.pop_front()
        {
            let Some(channel) =
                self.channels.get_mut(&id).filter(|channel| !channel.events.is_empty())
            else {
                continue;
            };
            let events = channel.events.make_contiguous();
            let mut run_bytes = 0;
            let len = events.iter().position(|event| {
                run_bytes += event.json().len();
                run_bytes >= RUN_BYTES_MAX
            });
            let run = &events[..len.map_or(events.len(), |last| last + 1)];
            let (first, len, hint) = (run[0].offset(), run.len(), run[0].mark().position);
            let end = first + len as u64;

            let (mut sent, mut slow) = (0, Vec::new());
            out.begin_events();
            for (feed, reader) in &mut channel.live {
                // It went live after these events, with a read or a cursor that covers them.
                if reader.next >= end {
                    continue;
                }
                assert!(
                    reader.next >= first,
                    "a live reader has had all before its channel's events"
                );
                if out.has_room(reader.conn) {
                    let skip = (reader.next.0 - first.0) as usize;
                    out.events(reader.conn, reader.tag, &channel.topic, run, skip);
                    sent += len - skip;
                    reader.next = end;
                } else {
                    slow.push(*feed);
                }
            }
            cx.stats.feed_events.add(sent);
            turn_bytes += run_bytes * channel.live.len();
            channel.events.drain(..len);
            if !channel.events.is_empty() {
                self.busy.push_back(id);
            }
            let log = channel.log;
            let slow: Vec<_> =
                slow.iter().filter_map(|feed| channel.live.swap_remove_entry(feed)).collect();
            self.consume(log, len, cx);
            slow.into_iter()
                .for_each(|(feed, reader)| self.fall_behind(feed, reader.next, hint, cx, out));
        }
        !self.busy.is_empty()
    }

    fn fall_behind(
        &mut self,
        id: FeedId,
        next: Offset,
        hint: Position,
        cx: &mut Context,
        out: &mut impl Outlet<Tag>,
    ) {
        let feed = self.feeds.get_mut(&id).expect("the feed was just served");
        cx.stats.feeds_behind.add(matches!(feed.state, State::Live).into());
        feed.state = State::Behind { next, hint };
        let conn = feed.conn;
        self.behind.entry(conn).or_default().waiting.push_back(id);
        self.catch_up(conn, cx, out);
    }

    /// Starts the next read for a connection, if it has room and none is under way.
    pub(crate) fn catch_up(&mut self, conn: Conn, cx: &mut Context, out: &mut impl Outlet<Tag>) {
        let Some(laggards) = self.behind.get_mut(&conn).filter(|laggards| !laggards.is_reading)
        else {
            return;
        };
        let Some(&id) = laggards.waiting.front() else { return drop(self.behind.remove(&conn)) };
        if !out.has_room(conn) {
            return;
        }
        laggards.waiting.pop_front();
        laggards.is_reading = true;
        let feed = self.feeds.get_mut(&id).expect("a listed feed exists");
        let (State::Behind { next, hint }, Some(channel)) = (feed.state, feed.channel) else {
            panic!("a listed feed is open and behind");
        };
        feed.state = State::Reading { next };
        let Channel { topic, log, .. } = &self.channels[&channel];
        let watcher = Watcher { shard: cx.shard, channel };
        cx.command(
            *log,
            Command::CatchUp { topic: topic.clone(), watcher, feed: id, from: next, hint },
        );
    }

    pub(super) fn on_caught_up(
        &mut self,
        id: FeedId,
        events: Result<Vec<StoredEvent>, Refusal>,
        at_head: bool,
        cx: &mut Context,
        out: &mut impl Outlet<Tag>,
    ) {
        let Feed { conn, tag, channel, state: State::Reading { next } } = self.feeds[&id] else {
            panic!("a store answers a catch-up once");
        };
        self.behind.get_mut(&conn).expect("a reading connection is listed").is_reading = false;
        let events = events.and_then(|events| {
            let is_whole = events
                .last()
                .map_or(at_head, |last| last.offset() == next + (events.len() as u64 - 1));
            cx.stats.feed_resyncs.add((!is_whole).into());
            is_whole
                .then_some(events)
                .ok_or_else(|| Refusal::new(Code::Resync, "the feed fell behind retention"))
        });
        match (channel, events) {
            (None, _) => drop(self.feeds.remove(&id)),
            (Some(_), Err(refusal)) => {
                self.close(id, cx);
                self.feeds.remove(&id);
                out.notice(conn, tag, FeedNotice::Ended(refusal));
            }
            (Some(channel), Ok(events)) => {
                if !events.is_empty() {
                    out.begin_events();
                    out.events(conn, tag, &self.channels[&channel].topic, &events, 0);
                    cx.stats.feed_events.add(events.len());
                }
                let next = next + events.len() as u64;
                match events.last().filter(|_| !at_head) {
                    Some(last) => self.fall_behind(id, next, last.mark().position, cx, out),
                    None => self.go_live(id, next),
                }
            }
        }
        self.catch_up(conn, cx, out);
    }
}
