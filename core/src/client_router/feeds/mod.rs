//! The feeds of one shard.
//!
//! A feed has a *track* in each log that it follows, and a track is only a place. It is either
//! *live*, in an audience and sent the same bytes as all the others there, or *behind*, and reading
//! pages as its connection takes them. Nothing is ever queued for one reader, so a slow one costs
//! the rest nothing.
//!
//! A feed goes through its [`Phase`]s with all tracks together. One that is done with a phase is
//! *parked* until the others are.

mod channels;
mod laggards;
mod portage;
mod rights;
mod stale;
mod timers;
mod tracks;

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashMap;
use millrace_wal::{Mark, StoredEvent};

use self::channels::{Aftermath, AudienceId, Channels};
use self::laggards::Laggards;
use self::portage::Portage;
use self::stale::Staleness;
use self::timers::Timing;
use crate::cursor::FeedPosition;
use crate::ids::{ChannelId, FeedId};
use crate::message::{
    Command, Context, FeedStart, Interest, Page, PageCursor, PageEnd, PageError, ResumeFrom,
    ReturnTo,
};
use crate::{
    Answer, ApiError, Caller, ClientSink, ConnectionId, ErrorCode, FeedNotice, FeedRequest,
    InitialState, LogId, Millis, RequestId, Resync, StateOptions,
};

pub(crate) struct Feeds<Tag> {
    last_id: u64,
    feeds: HashMap<FeedId, Box<Feed<Tag>>>,
    channels: Channels<Tag>,
    laggards: Laggards,
    timers: BTreeSet<(Millis, FeedId)>,
    aftermath: Aftermath,
    staleness: Staleness,
}

struct Feed<Tag> {
    id: FeedId,
    conn: ConnectionId,
    tag: Tag,
    interest: Arc<Interest>,
    conflates: bool,
    state: StateOptions,
    /// It came with a cursor, and has yet to be live or be told to resync.
    is_resuming: bool,
    /// It has been told so, and not yet that it is live.
    is_stale: bool,
    phase: Phase,
    /// One for its topic's log, or one for every log, in order.
    tracks: Box<[Track]>,
    /// Counts its resyncs, each of which makes the reads under way void.
    generation: u32,
    /// Absent unless it has an interval, a heartbeat or a pattern.
    timing: Option<Box<Timing>>,
    /// Present in a cluster.
    portage: Option<Box<Portage>>,
}

enum Phase {
    Opening(Box<Opening>),
    InitialState { initial: InitialState, is_all: bool },
    Recovering,
    Live,
}

struct Opening {
    request_id: RequestId,
    then: Result<Phase, Resync>,
}

struct Track {
    log: LogId,
    audience: AudienceId,
    state: State,
}

enum State {
    Opening,
    Parked(Box<FeedPosition>),
    /// Waiting for its turn to read, or for the page.
    Behind(Box<PageCursor>),
    /// Waiting for its interval to end.
    Resting(Box<FeedPosition>),
    Live,
}

impl<Tag: Copy> Feeds<Tag> {
    pub(crate) fn new() -> Self {
        Self {
            last_id: 0,
            feeds: HashMap::default(),
            channels: Channels::new(),
            laggards: Laggards::default(),
            timers: BTreeSet::new(),
            aftermath: Aftermath::default(),
            staleness: Staleness::default(),
        }
    }

    pub(crate) fn open(
        &mut self,
        request_id: RequestId,
        conn: ConnectionId,
        tag: Tag,
        (caller, mut request): (&Caller, FeedRequest),
        cx: &mut Context,
    ) -> FeedId {
        self.last_id += 1;
        caller.scope_topics(&mut request.topics);
        let view = match caller.feed_view(&request.topics, request.selection.subject.as_ref()) {
            Ok(view) => view,
            Err(refusal) => {
                cx.answer(ReturnTo::ClientRouter(cx.shard, request_id), Err(refusal));
                return FeedId(self.last_id);
            }
        };
        let is_resuming = request.after.is_some();
        let (id, logs) = (FeedId(self.last_id), cx.placement.logs_of(&request.topics));
        let (conflates, timing) =
            (request.conflates(), Timing::of(&request, logs.len(), cx.now.steady));
        let FeedRequest { topics, selection, initial, state, after, initial_only, .. } = request;
        let relay = cx.placement.relay();
        let topic_offsets = relay.and_then(|_| after.as_ref()?.topic_offsets(&topics));
        let portage =
            relay.map(|_| Box::new(Portage::new(topic_offsets.clone().unwrap_or_default())));
        let topic_offsets = topic_offsets.map(Arc::new);
        let (places, then) = match after.map(|cursor| cursor.places(&topics, logs.len())) {
            Some(Ok(places)) => (places, Ok(Phase::Recovering)),
            Some(Err(_)) if topic_offsets.is_some() => (Vec::new(), Ok(Phase::Recovering)),
            Some(Err(reason)) => (Vec::new(), Err(reason)),
            None if initial == InitialState::default() => (Vec::new(), Ok(Phase::Live)),
            None => (Vec::new(), Ok(Phase::InitialState { initial, is_all: initial_only })),
        };
        let mut interest = Arc::new(Interest { topics, selection, view });
        let needs_whole = initial.snapshot && !is_resuming && !state.is_partial;
        let track = |(index, log)| {
            let audience = self.channels.enrol(&mut interest, log);
            let (topics, watcher) = (interest.topics.clone(), self.channels.watcher(audience, cx));
            let (place, topic_offsets) = (places.get(index).copied(), topic_offsets.clone());
            let after = (place.is_some() || topic_offsets.is_some())
                .then(|| Box::new(ResumeFrom { place, topic_offsets }));
            let snapshot_of = needs_whole.then(|| Arc::clone(&interest));
            cx.command(log, Command::Watch { topics, watcher, feed: id, after, snapshot_of });
            Track { log, audience, state: State::Opening }
        };
        let tracks = logs.into_iter().enumerate().map(track).collect();
        let phase = Phase::Opening(Box::new(Opening { request_id, then }));
        let feed = Feed {
            id,
            conn,
            tag,
            interest,
            conflates,
            state,
            is_resuming,
            is_stale: false,
            phase,
            tracks,
            generation: 0,
            timing,
            portage,
        };
        self.feeds.insert(id, Box::new(feed));
        cx.stats.feeds.add(1);
        id
    }

    pub(crate) fn close(&mut self, id: FeedId, cx: &mut Context) {
        let Some(mut feed) = self.feeds.remove(&id) else { return };
        cx.stats.feeds.subtract(1);
        feed.halt(&mut self.channels, &mut self.laggards);
        feed.tracks.iter().for_each(|track| self.channels.withdraw(track.audience, cx));
        if let Some(at) = feed.timing.and_then(|timing| timing.timer) {
            self.timers.remove(&(at, id));
        }
        if let Phase::Opening(opening) = feed.phase {
            cx.answer(ReturnTo::ClientRouter(cx.shard, opening.request_id), Ok(Answer::Opened));
        }
    }

    fn end(
        &mut self,
        id: FeedId,
        refusal: ApiError,
        cx: &mut Context,
        out: &mut impl ClientSink<Tag>,
    ) {
        let feed = self.feeds.get_mut(&id).expect("the caller found it");
        match std::mem::replace(&mut feed.phase, Phase::Live) {
            Phase::Opening(opening) => out.answer(opening.request_id, Err(refusal)),
            _ => out.notice(feed.conn, feed.tag, FeedNotice::Ended(refusal)),
        }
        self.close(id, cx);
    }

    pub(super) fn on_watching(
        &mut self,
        (id, log): (FeedId, LogId),
        FeedStart { place, is_early, head, refusal }: FeedStart,
        cx: &mut Context,
        out: &mut impl ClientSink<Tag>,
    ) {
        let Some(feed) = self.feeds.get_mut(&id) else { return };
        let is_snapshot = matches!(&feed.phase, Phase::Opening(opening)
            if matches!(opening.then, Ok(Phase::InitialState { is_all: true, .. })));
        let is_stale = is_snapshot && self.staleness.affects(&feed.interest.topics);
        if let Some(refusal) = is_stale.then(|| self.staleness.refusal()).or(refusal) {
            return self.end(id, refusal, cx, out);
        }
        if let (Phase::Opening(opening), Err(reason)) = (&mut feed.phase, place) {
            opening.then = Err(reason);
        }
        match (&mut feed.portage, head) {
            (Some(portage), _) if is_early => portage.start_early(log),
            (Some(portage), Some(head)) if !feed.is_resuming => portage.had.advance_to(&head),
            _ => {}
        }
        self.park(id, log, place.unwrap_or_default(), true, cx, out);
    }

    /// Notes that a track is done with a phase, and starts the next if all are. With `is_watched`, its
    /// channel gets every event beyond `place`.
    fn park(
        &mut self,
        id: FeedId,
        log: LogId,
        place: FeedPosition,
        is_watched: bool,
        cx: &mut Context,
        out: &mut impl ClientSink<Tag>,
    ) {
        let feed = self.feeds.get_mut(&id).expect("the caller found it");
        feed.track(log).state = State::Parked(Box::new(place));
        if !feed.tracks.iter().all(|track| matches!(track.state, State::Parked(_))) {
            return;
        }
        feed.phase = match std::mem::replace(&mut feed.phase, Phase::Live) {
            Phase::Opening(opening) => {
                out.answer(opening.request_id, Ok(Answer::Opened));
                match opening.then {
                    Ok(phase) => phase,
                    Err(reason) => return self.resync(id, reason, cx, out),
                }
            }
            Phase::InitialState { is_all: true, .. } => {
                out.notice(feed.conn, feed.tag, FeedNotice::Live(feed.cursor(&self.channels)));
                return self.close(id, cx);
            }
            Phase::InitialState { .. } => Phase::Recovering,
            Phase::Recovering | Phase::Live => Phase::Live,
        };
        if let Phase::InitialState { .. } = feed.phase {
            return self.begin_preface(id, cx.now.steady, out);
        }
        let is_live = matches!(feed.phase, Phase::Live);
        if is_live {
            match self.staleness.affects(&feed.interest.topics) {
                true => feed.tell_stale(out),
                false => feed.tell_live(&self.channels, cx.now.steady, out),
            }
            cx.stats.feeds_resumed.add(std::mem::take(&mut feed.is_resuming).into());
        }
        for index in 0..feed.tracks.len() {
            let Track { log: own, state: State::Parked(ref place), .. } = feed.tracks[index] else {
                unreachable!("all are parked");
            };
            let place = **place;
            match is_live && is_watched && own == log {
                true => feed.go_live(own, place, &mut self.channels),
                false => feed.fall_behind(own, place, cx.now.steady, &mut self.laggards),
            }
        }
        feed.schedule(&mut self.timers);
    }

    fn resync(
        &mut self,
        id: FeedId,
        reason: Resync,
        cx: &mut Context,
        out: &mut impl ClientSink<Tag>,
    ) {
        let feed = self.feeds.get_mut(&id).expect("the caller found it");
        cx.stats.feed_resyncs.add(1);
        cx.stats.feeds_not_resumed.add(std::mem::take(&mut feed.is_resuming).into());
        out.notice(feed.conn, feed.tag, FeedNotice::Resync(reason));
        feed.halt(&mut self.channels, &mut self.laggards);
        feed.generation = feed.generation.wrapping_add(1);
        feed.portage.iter_mut().for_each(|portage| **portage = Portage::new(Default::default()));
        feed.phase = Phase::InitialState { initial: InitialState::SNAPSHOT, is_all: false };
        self.begin_preface(id, cx.now.steady, out);
    }

    pub(super) fn on_page(&mut self, page: Page, cx: &mut Context, out: &mut impl ClientSink<Tag>) {
        let Page { request, log, found, unsynced, head } = page;
        let (id, page_cursor, now) = (request.feed, request.page_cursor, cx.now.steady);
        self.laggards.end_read(request.conn);
        let Some(feed) =
            self.feeds.get_mut(&id).filter(|feed| feed.generation == request.generation)
        else {
            return;
        };
        let (mut events, page_end) = match found {
            Ok(found) => found,
            // One that is only a snapshot has no way to say that it starts over.
            Err(PageError::Resync(_))
                if matches!(feed.phase, Phase::InitialState { is_all: true, .. }) =>
            {
                let refusal =
                    ApiError::new(ErrorCode::Conflict, "a topic was deleted meanwhile; ask again");
                return self.end(id, refusal, cx, out);
            }
            Err(PageError::Resync(reason)) => return self.resync(id, reason, cx, out),
            Err(PageError::Refused(refusal)) => return self.end(id, refusal, cx, out),
        };
        feed.portage.iter().for_each(|portage| portage.sift(log, &mut events));
        if !events.is_empty() {
            feed.send(&events, unsynced, out);
            feed.note_page_sent(log, now);
            cx.stats.feed_events.add(events.len());
        }
        if let Some(portage) = &mut feed.portage {
            events.iter().for_each(|event| portage.had.pass(event));
            if head.is_some_and(|head| !portage.page_end(log, &head, now)) {
                return self.resync(id, Resync::OtherHistory, cx, out);
            }
        }
        match (page_end, &feed.phase) {
            (PageEnd::Partway, _) => feed.read_on(log, page_cursor, &mut self.laggards),
            (PageEnd::Head, Phase::Live) => feed.go_live(log, page_cursor.at, &mut self.channels),
            (PageEnd::End, Phase::Live) => {
                feed.fall_behind(log, page_cursor.at, now, &mut self.laggards)
            }
            (PageEnd::Head | PageEnd::End, _) => {
                return self.park(id, log, page_cursor.at, page_end == PageEnd::Head, cx, out);
            }
        }
        feed.schedule(&mut self.timers);
    }

    pub(super) fn on_event(
        &mut self,
        log: LogId,
        id: ChannelId,
        event: StoredEvent,
        cx: &mut Context,
    ) {
        self.channels.on_event(log, id, event, cx);
    }

    pub(super) fn on_tail(&mut self, log: LogId, tail: Mark) {
        self.channels.on_tail(log, tail);
    }

    pub(super) fn on_lagged(&mut self, id: ChannelId, place: FeedPosition, cx: &mut Context) {
        self.channels.on_lagged(id, place, &mut self.aftermath, cx);
        self.settle_aftermath(cx);
    }

    pub(crate) fn drained(&mut self, conn: ConnectionId) {
        self.laggards.drained(conn);
    }

    /// Serves the live readers, and then those that are behind. Returns when there is more to do.
    pub(crate) fn turn(
        &mut self,
        cx: &mut Context,
        out: &mut impl ClientSink<Tag>,
    ) -> Option<Millis> {
        let has_events = self.channels.fan_out(&mut self.aftermath, cx, out);
        self.settle_aftermath(cx);
        self.handle_timeout(cx.now.steady, out);
        let review_at = self.review_staleness(has_events, cx.now.steady, out);
        let read = |(id, log), bytes_max| {
            let feed = self.feeds.get_mut(&id).expect("a feed that is behind is open");
            let request = feed.page_request(log, bytes_max, &self.channels, cx);
            cx.command(log, Command::Page(Box::new(request)));
        };
        let has_reads = self.laggards.start_reads(|conn| out.has_room(conn), read);
        if has_events || has_reads {
            Some(cx.now.steady)
        } else {
            self.timers.first().map(|(at, _)| *at).into_iter().chain(review_at).min()
        }
    }

    fn settle_aftermath(&mut self, cx: &Context) {
        for id in self.aftermath.served.drain(..) {
            let feed = self.feeds.get_mut(&id).expect("a live reader's feed is open");
            feed.note_events_sent(cx.now.steady);
            feed.schedule(&mut self.timers);
        }
        for (id, log, place) in self.aftermath.behind.drain(..) {
            let feed = self.feeds.get_mut(&id).expect("a live reader's feed is open");
            cx.stats.feeds_behind.add((!feed.is_paced()).into());
            feed.fall_behind(log, place, cx.now.steady, &mut self.laggards);
            feed.schedule(&mut self.timers);
        }
    }
}
