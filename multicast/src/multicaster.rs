//! Connects the lines to the core.
//!
//! A line first asks its log where the topic ends and which history that has, and then opens a feed from
//! there. Whenever the feed cannot go on, the line does both again.

use std::collections::BTreeMap;
use std::sync::Arc;

use millrace_core::{
    Answer, ApiError, Caller, ClientSink, ConnectionId, Delivery, EventBatch, FeedId, FeedNotice,
    FeedRequest, Millis, Now, Offset, PayloadWriter, Request, RequestId, Shard, TopicPage,
    TopicRead,
};
use slab::Slab;

use crate::line::Line;
use crate::requests::GapRequest;
use crate::{LENGTH_BYTES, LineConfig, Sockets, Stats};

/// The most reads for one line's requests that are with its log at a time.
const READS_MAX: usize = 16;

/// The log has more of an event than a packet does, so a read takes so many times a packet's size.
const READ_BYTES_PER_PACKET_BYTE: usize = 16;
const READ_BYTES_MAX: usize = 128 << 10;

/// How long a line waits after its feed has failed.
const RETRY_MS: u64 = 100;

/// Identifies a line. No id is used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LineId(u64);

/// All lines of a broker, and the shard of the core that stands for them.
pub struct Multicaster<S> {
    core: Shard<LineId>,
    lines: Lines<S>,
    last_id: u64,
}

/// What the core writes to.
struct Lines<S> {
    entries: BTreeMap<LineId, Entry<S>>,
    /// By their request ids.
    calls: Slab<(LineId, Call)>,
    /// The answers about where a topic ends, which need the core again.
    heads: Vec<(LineId, Box<TopicPage>)>,
    writer: PayloadWriter,
    now: Millis,
    stats: Arc<Stats>,
}

struct Entry<S> {
    line: Line<S>,
    feed: Option<FeedId>,
    phase: Phase,
    is_blocked: bool,
    reads: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// The feed is of no more use, and the line starts again at this time.
    Restart(Millis),
    /// The line is about to ask where its topic ends. It keeps its feed if the history is the same.
    Check,
    Asking,
    Running,
}

enum Call {
    Head,
    OpenFeed,
    Read(GapRequest),
}

impl<S: Sockets> Multicaster<S> {
    /// Creates a multicaster without lines. `core` must have no logs.
    pub fn new(core: Shard<LineId>, stats: Arc<Stats>) -> Self {
        let (entries, calls, heads, writer, now) = Default::default();
        Self { core, lines: Lines { entries, calls, heads, writer, now, stats }, last_id: 0 }
    }

    /// The shard, to which the driver passes messages, and from which it takes them.
    pub fn core(&mut self) -> &mut Shard<LineId> {
        &mut self.core
    }

    /// The sockets of each line.
    pub fn sockets(&self) -> impl Iterator<Item = &S> {
        self.lines.entries.values().map(|entry| &entry.line.sockets)
    }

    /// Replaces all lines. One that keeps its topic, its payload and its first address goes on without
    /// a gap.
    pub fn configure(&mut self, lines: Vec<(LineConfig, S)>) {
        let mut old = std::mem::take(&mut self.lines.entries);
        for (config, sockets) in lines {
            let key =
                |it: &LineConfig| (it.topic.clone(), it.payload, it.addresses.first().copied());
            let kept =
                old.extract_if(.., |_, entry| key(&entry.line.config) == key(&config)).next();
            let (id, mut entry) = match kept {
                Some((id, mut entry)) => {
                    (entry.line.config, entry.line.sockets) = (config, sockets);
                    (id, entry)
                }
                None => {
                    self.last_id += 1;
                    let (line, phase) = (Line::new(config, sockets), Phase::Running);
                    (
                        LineId(self.last_id),
                        Entry { line, feed: None, phase, is_blocked: false, reads: 0 },
                    )
                }
            };
            // Under new policies, a topic that has no events yet may belong in another log.
            if entry.phase == Phase::Running {
                entry.phase = Phase::Check;
            }
            self.lines.entries.insert(id, entry);
        }
        old.into_values()
            .filter_map(|entry| entry.feed)
            .for_each(|feed| self.core.close_feed(feed));
        self.lines.stats.lines.set(self.lines.entries.len() as u64);
    }

    /// Whether every line knows where it starts, so that each later event will be sent.
    pub fn is_started(&self) -> bool {
        self.lines.entries.values().all(|it| matches!(it.phase, Phase::Running | Phase::Restart(_)))
    }

    /// Runs one turn. Returns when to run the next, unless a message or a request comes before then.
    pub fn turn(&mut self, time: Now) -> Millis {
        let (Self { core, lines, .. }, now) = (self, time.steady);
        core.set_time(time);
        lines.now = now;
        let mut due = core.turn(lines);
        let mut has_called = !lines.heads.is_empty();
        while let Some((id, page)) = lines.heads.pop() {
            lines.start(id, &page, core);
        }
        let Lines { entries, calls, stats, .. } = lines;
        for (id, entry) in entries.iter_mut() {
            due = entry.line.send(now, stats).map_or(due, |at| at.min(due));
            if entry.is_blocked && entry.line.has_room() {
                (entry.is_blocked, has_called) = (false, true);
                core.on_writable(ConnectionId(id.0));
            }
        }
        // Requests come only after the new events of every line.
        for (&id, entry) in entries {
            let mut call = |call, read, core: &mut Shard<_>| {
                has_called = true;
                let request_id = RequestId(calls.insert((id, call)));
                core.request(request_id, &Caller::default(), Request::Read(Box::new(read)));
            };
            match entry.phase {
                Phase::Restart(at) if at > now => due = due.min(at),
                Phase::Restart(_) | Phase::Check => {
                    let failed = entry.feed.take_if(|_| entry.phase != Phase::Check);
                    failed.into_iter().for_each(|feed| core.close_feed(feed));
                    entry.phase = Phase::Asking;
                    call(Call::Head, read_of(&entry.line.config, 0, 0), core);
                }
                Phase::Asking | Phase::Running => {}
            }
            if entry.line.receive_requests(stats) {
                due = now;
            }
            while entry.reads < READS_MAX
                && let Some(request) = entry.line.pop_request(now)
            {
                entry.reads += 1;
                let read =
                    read_of(&entry.line.config, request.wanted.sequence, request.wanted.count);
                call(Call::Read(request), read, core);
            }
            let request_due = entry.line.request_due_at(now).filter(|_| entry.reads < READS_MAX);
            due = request_due.map_or(due, |at| at.min(due));
        }
        if has_called { now } else { due }
    }
}

fn read_of(config: &LineConfig, sequence: u64, count: u16) -> TopicRead {
    TopicRead {
        topic: config.topic.clone(),
        from: Offset(sequence),
        events_max: usize::from(count).min(config.packet_bytes / LENGTH_BYTES),
        bytes_max: (config.packet_bytes * READ_BYTES_PER_PACKET_BYTE).min(READ_BYTES_MAX),
    }
}

impl<S: Sockets> Lines<S> {
    /// Opens a line's feed at the end of its topic, unless it has one in the same history.
    fn start(&mut self, id: LineId, page: &TopicPage, core: &mut Shard<LineId>) {
        let Some(entry) = self.entries.get_mut(&id).filter(|it| it.phase == Phase::Asking) else {
            return;
        };
        entry.phase = Phase::Running;
        let session = entry.line.session_in(page.history);
        if entry.feed.is_some() && entry.line.session() == Some(session) {
            return;
        }
        entry.feed.into_iter().for_each(|feed| core.close_feed(feed));
        let (topic, next) = (entry.line.config.topic.clone(), page.head.offset().next().0);
        tracing::info!(?topic, %session, next, "a multicast line starts");
        entry.line.start(session, next, &self.stats);
        let request =
            FeedRequest { after: Some(page.head.into()), ..FeedRequest::new(topic.into()) };
        let request_id = RequestId(self.calls.insert((id, Call::OpenFeed)));
        entry.feed =
            Some(core.open_feed(request_id, ConnectionId(id.0), id, &Caller::default(), request));
    }

    fn restart(&mut self, id: LineId, pause_ms: u64, cause: &str) {
        if let Some(entry) = self.entries.get_mut(&id) {
            let topic = &entry.line.config.topic;
            tracing::warn!(?topic, cause, "a multicast line goes on from the end of its topic");
            entry.phase = Phase::Restart(self.now.after(pause_ms));
        }
    }
}

impl<S: Sockets> ClientSink<LineId> for Lines<S> {
    fn answer(&mut self, request_id: RequestId, answer: Result<Answer, ApiError>) {
        match (self.calls.remove(request_id.0), answer) {
            ((id, Call::Read(request)), answer) => {
                let Some(entry) = self.entries.get_mut(&id) else { return };
                entry.reads -= 1;
                let events = match &answer {
                    Ok(Answer::TopicPage(page))
                        if entry.line.session() == Some(entry.line.session_in(page.history)) =>
                    {
                        &page.events[..]
                    }
                    _ => &[],
                };
                entry.line.answer(request, events, &mut self.writer, &self.stats);
            }
            ((id, Call::Head), Ok(Answer::TopicPage(page))) => self.heads.push((id, page)),
            ((id, _), Err(error)) => self.restart(id, RETRY_MS, &error.message),
            (_, Ok(_)) => {}
        }
    }

    fn stored(&mut self, _: RequestId) {}

    fn has_room(&mut self, conn: ConnectionId) -> bool {
        self.entries.get_mut(&LineId(conn.0)).is_some_and(|entry| {
            entry.is_blocked |= !entry.line.has_room();
            !entry.is_blocked
        })
    }

    fn is_connected(&mut self, _: ConnectionId) -> bool {
        true
    }

    fn deliver(&mut self, _: ConnectionId, _: LineId, _: Result<&[Delivery], ApiError>) {
        unreachable!("a line has no subscription");
    }

    fn begin_events(&mut self) {}

    fn events(&mut self, _: ConnectionId, id: LineId, batch: EventBatch<'_>, skip: usize) {
        // After a resync, the core goes on with a snapshot, for which a line has no use.
        let is_open = |entry: &&mut Entry<S>| !matches!(entry.phase, Phase::Restart(_));
        if let Some(Entry { line, .. }) = self.entries.get_mut(&id).filter(is_open) {
            batch.events[skip..]
                .iter()
                .for_each(|it| line.queue(it, &mut self.writer, &self.stats));
        }
    }

    fn notice(&mut self, _: ConnectionId, id: LineId, notice: FeedNotice) {
        match notice {
            FeedNotice::Resync(reason) => self.restart(id, 0, reason.name()),
            FeedNotice::Ended(error) => self.restart(id, RETRY_MS, &error.message),
            _ => {}
        }
    }
}
