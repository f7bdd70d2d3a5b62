//! The state machine of one feed.
//!
//! A feed goes through its [`Phase`]s with all its readers together: a reader that finishes a phase
//! waits for the others.
//!
//! A feed on a stale mirror is sent `stale` in place of `live`, and `live` once both the mirror and
//! the feed have caught up. Its initial state waits until the mirror is current, since only then is it
//! known whether a snapshot is complete.

use std::mem;
use std::sync::Arc;

use millrace_wal::StoredEvent;

use super::catch_up::CatchUpQueue;
use super::failover::FailoverResume;
use super::fan_out::FanOut;
use super::fanout_group::LiveReader;
use super::lane::LaneKey;
use super::phase::Phase;
use super::readers::Readers;
use super::stale::StaleMirrors;
use super::timing::FeedTiming;
use crate::access::{View, forbidden};
use crate::feed::{FeedPosition, UnsyncedEpoch};
use crate::message::{
    Command, Context, FeedStart, Interest, Page, PageCursor, PageEnd, PageError, PageRequest,
    ResumeFrom, ReturnTo,
};
use crate::timers::Timers;
use crate::{
    Answer, ApiError, Caller, ClientSink, ConnectionId, ErrorCode, EventBatch, FeedCursor, FeedId,
    FeedNotice, FeedRequest, InitialState, LogId, Millis, RequestId, Resync, StateOptions,
};

/// The parts that all feeds of a shard share, and that each borrows in turn.
pub(super) struct Shared<Tag> {
    pub(super) fan_out: FanOut<Tag>,
    pub(super) catch_up: CatchUpQueue,
    pub(super) timers: Timers<FeedId>,
    pub(super) stale: StaleMirrors,
}

/// Whether a feed continues after a call.
#[must_use]
#[derive(PartialEq, Eq)]
pub(super) enum Status {
    Open,
    /// The client has been notified, and the caller must [close](Feed::close) the feed.
    Ended,
}

pub(super) struct Feed<Tag> {
    id: FeedId,
    conn: ConnectionId,
    tag: Tag,
    interest: Arc<Interest>,
    conflates: bool,
    state: StateOptions,
    asks_for_snapshot: bool,
    /// True from opening with a cursor until the feed is live or resyncs.
    is_resuming: bool,
    /// True from a `stale` notice until the next `live`.
    is_stale: bool,
    phase: Phase,
    readers: Readers,
    /// Counts the resyncs. A page that was requested before the last one is ignored.
    generation: u32,
    /// Set if the feed has an interval, a heartbeat or a pattern.
    timing: Option<Box<FeedTiming>>,
    /// Set in a cluster.
    failover: Option<Box<FailoverResume>>,
}

impl<Tag: Copy> Feed<Tag> {
    /// Creates a feed, and asks each of its logs where it starts.
    pub(super) fn open(
        id: FeedId,
        request_id: RequestId,
        (conn, tag): (ConnectionId, Tag),
        request: FeedRequest,
        (caller, view): (&Caller, Option<View>),
        fan_out: &mut FanOut<Tag>,
        cx: &mut Context,
    ) -> Self {
        let logs = cx.placement.logs_holding(&request.topics);
        let timing = FeedTiming::new(&request, logs.len(), cx.now.steady);
        let is_in_cluster = cx.placement.relay().is_some();
        let cursor = request.after.as_ref().filter(|_| is_in_cluster);
        let offsets = cursor.and_then(|cursor| cursor.topic_offsets(&request.topics));
        let failover = is_in_cluster
            .then(|| Box::new(FailoverResume::new(offsets.clone().unwrap_or_default())));
        let offsets = offsets.map(Arc::new);
        let (phase, positions) = Phase::opening(request_id, &request, &logs, offsets.is_some());

        let (conflates, is_resuming) = (request.conflates(), request.after.is_some());
        let FeedRequest { topics, selection, initial, state, .. } = request;
        let mut interest = Arc::new(Interest { topics, selection, view });
        let lane = LaneKey::new(&interest, caller, conn);
        let readers = Readers::new(&logs, &mut interest, lane, fan_out, &cx.stats);
        let needs_whole_snapshot = initial.snapshot && !is_resuming && !state.is_partial;
        for (index, log) in logs.into_iter().enumerate() {
            let position = positions.get(index).copied();
            let after = (position.is_some() || offsets.is_some())
                .then(|| Box::new(ResumeFrom { position, topic_offsets: offsets.clone() }));
            let (topics, watcher) = (interest.topics.clone(), readers.watcher(log, fan_out, cx));
            let snapshot_of = needs_whole_snapshot.then(|| Arc::clone(&interest));
            let caller = caller.clone();
            cx.command(
                log,
                Command::Watch { topics, watcher, feed: id, after, snapshot_of, caller },
            );
        }
        Self {
            id,
            conn,
            tag,
            interest,
            conflates,
            asks_for_snapshot: initial.snapshot,
            state,
            is_resuming,
            is_stale: false,
            phase,
            readers,
            generation: 0,
            timing,
            failover,
        }
    }

    /// Removes the feed from the shared parts.
    pub(super) fn close(mut self, shared: &mut Shared<Tag>, cx: &mut Context) {
        self.stop_readers(shared);
        self.readers.close(&mut shared.fan_out, cx);
        if let Some(timing) = &mut self.timing {
            timing.cancel(self.id, &mut shared.timers);
        }
        if let Phase::Opening(opening) = self.phase {
            cx.answer(ReturnTo::ClientRouter(cx.shard, opening.request_id), Ok(Answer::Opened));
        }
    }

    /// Handles a log's report of where the feed starts.
    pub(super) fn on_watching(
        &mut self,
        log: LogId,
        FeedStart { position, is_early, head, error }: FeedStart,
        shared: &mut Shared<Tag>,
        cx: &Context,
        out: &mut impl ClientSink<Tag>,
    ) -> Status {
        if let Phase::Opening(opening) = &mut self.phase {
            let is_snapshot_only = opening.next.as_ref().is_ok_and(Phase::is_snapshot_only);
            if is_snapshot_only && shared.stale.affects(&self.interest.topics) {
                return self.fail(shared.stale.snapshot_error(), out);
            }
            if let Err(reason) = position {
                opening.next = Err(reason);
            }
        }
        if let Some(error) = error {
            return self.fail(error, out);
        }
        match (&mut self.failover, head) {
            (Some(failover), _) if is_early => failover.start_early(log),
            (Some(failover), Some(head)) if !self.is_resuming => failover.start_at(&head),
            _ => {}
        }
        self.finish_phase(log, position.unwrap_or_default(), true, shared, cx, out)
    }

    /// The request for the next page of a reader that is behind.
    pub(super) fn page_request(
        &self,
        log: LogId,
        bytes_max: usize,
        fan_out: &FanOut<Tag>,
        cx: &Context,
    ) -> PageRequest {
        PageRequest {
            watcher: self.readers.watcher(log, fan_out, cx),
            feed: self.id,
            conn: self.conn,
            generation: self.generation,
            interest: Arc::clone(&self.interest),
            conflates: self.conflates,
            state: self.state,
            asks_for_snapshot: self.asks_for_snapshot,
            page_cursor: self.readers.page_cursor(log),
            bytes_max,
        }
    }

    pub(super) fn on_page(
        &mut self,
        Page { request, log, found, unsynced, head }: Page,
        shared: &mut Shared<Tag>,
        cx: &Context,
        out: &mut impl ClientSink<Tag>,
    ) -> Status {
        if request.generation != self.generation {
            return Status::Open;
        }
        let (page_cursor, now) = (request.page_cursor, cx.now.steady);
        let (mut events, page_end) = match found {
            Ok(found) => found,
            Err(PageError::Resync(_)) if self.phase.is_snapshot_only() => {
                let message = "a topic was deleted meanwhile; ask again";
                return self.fail(ApiError::new(ErrorCode::Conflict, message), out);
            }
            Err(PageError::Resync(reason)) => return self.resync(reason, shared, cx, out),
            Err(PageError::Refused(error)) => return self.fail(error, out),
        };
        if let Some(failover) = &self.failover {
            failover.drop_received(log, &mut events);
        }
        if !events.is_empty() {
            self.send_page(&events, unsynced, out);
            cx.stats.feed_events.add(events.len());
            if let Some(timing) = &mut self.timing {
                timing.on_page_sent(self.readers.index_of(log), now);
            }
        }
        if let Some(failover) = &mut self.failover {
            failover.on_sent(&events);
            if head.is_some_and(|head| !failover.on_head(log, &head, now)) {
                return self.resync(Resync::OtherHistory, shared, cx, out);
            }
        }
        match (page_end, &self.phase) {
            (PageEnd::Partway, _) => self.queue_read(log, page_cursor, shared),
            (PageEnd::Head, Phase::Live) => self.go_live(log, page_cursor.at, shared),
            (PageEnd::End, Phase::Live) => self.read_from(log, page_cursor.at, now, shared),
            (PageEnd::Head | PageEnd::End, _) => {
                let is_at_head = page_end == PageEnd::Head;
                return self.finish_phase(log, page_cursor.at, is_at_head, shared, cx, out);
            }
        }
        self.schedule(shared);
        Status::Open
    }

    /// Records that the fan-out has sent the feed events.
    pub(super) fn on_events_sent(&mut self, now: Millis, shared: &mut Shared<Tag>) {
        if let Some(timing) = &mut self.timing {
            timing.on_events_sent(now);
        }
        self.schedule(shared);
    }

    /// Continues by pages after the fan-out has dropped a live reader at `position`.
    pub(super) fn on_behind(
        &mut self,
        log: LogId,
        position: FeedPosition,
        shared: &mut Shared<Tag>,
        cx: &Context,
    ) {
        cx.stats.feeds_behind.add((!self.has_interval()).into());
        self.read_from(log, position, cx.now.steady, shared);
        self.schedule(shared);
    }

    /// Resumes the readers whose intervals have ended, and sends a notice if one is due.
    pub(super) fn on_timer(
        &mut self,
        now: Millis,
        shared: &mut Shared<Tag>,
        out: &mut impl ClientSink<Tag>,
    ) {
        for index in 0..self.readers.len() {
            let log = self.readers.log(index);
            if let Some(position) = self.readers.throttled_at(log)
                && !self.is_within_interval(log, now)
            {
                self.read_from(log, position, now, shared);
            }
        }
        let is_live = self.phase.is_live();
        let timing = self.timing.as_mut().expect("only a feed with timing has a timer");
        if let Some(notice) = timing.on_timer(is_live, now, || out.has_room(self.conn)) {
            out.notice(self.conn, self.tag, notice(self.cursor(&shared.fan_out)));
        }
        self.schedule(shared);
    }

    /// Applies the caller's current rights. If they give another view, the feed starts over.
    pub(super) fn reauthorize(
        &mut self,
        caller: &Caller,
        shared: &mut Shared<Tag>,
        cx: &mut Context,
        out: &mut impl ClientSink<Tag>,
    ) -> Status {
        let Interest { topics, selection, view: old_view } = &*self.interest;
        let view = match caller.feed_view(topics, selection.subject.as_ref()) {
            Ok(view) if view == *old_view => return Status::Open,
            Ok(view) => view,
            Err(error) => return self.fail(error, out),
        };
        if matches!(self.phase, Phase::Opening(_)) || self.phase.is_snapshot_only() {
            return self.fail(forbidden("your rights have just changed; ask again"), out);
        }
        self.interest =
            Arc::new(Interest { topics: topics.clone(), selection: selection.clone(), view });
        self.stop_readers(shared);
        let lane = LaneKey::new(&self.interest, caller, self.conn);
        self.readers.regroup(&mut self.interest, lane, &mut shared.fan_out, cx);
        self.resync(Resync::RightsChanged, shared, cx, out)
    }

    /// Goes on in the logs that the placement now gives the feed. Returns false if that must wait until
    /// the feed is live.
    pub(super) fn relocate(&mut self, shared: &mut Shared<Tag>, cx: &mut Context) -> bool {
        let logs = cx.placement.logs_holding(&self.interest.topics);
        if self.readers.are_in(&logs) {
            return true;
        }
        let positions = self.readers.positions(self.id, &shared.fan_out);
        let Some(positions) = positions.filter(|_| self.phase.is_live()) else { return false };
        self.stop_readers(shared);
        self.generation = self.generation.wrapping_add(1);
        self.readers.relocate(&logs, &mut self.interest, &mut shared.fan_out, cx);
        self.timing.iter_mut().for_each(|timing| timing.set_readers(logs.len()));
        for log in logs {
            let known = positions.iter().find(|(other, _)| *other == log).map(|(_, at)| *at);
            self.read_from(log, known.unwrap_or_default(), cx.now.steady, shared);
        }
        self.schedule(shared);
        true
    }

    /// Applies a change of the stale mirrors. Returns true if the feed's mirrors are current again,
    /// so that the caller must [poll](Self::poll_caught_up) it.
    pub(super) fn on_staleness_changed(
        &mut self,
        now: Millis,
        shared: &mut Shared<Tag>,
        out: &mut impl ClientSink<Tag>,
    ) -> bool {
        match (&self.phase, shared.stale.affects(&self.interest.topics)) {
            (Phase::Live, true) => self.notify_stale(out),
            (Phase::Live, false) => return self.is_stale,
            (Phase::InitialState { .. }, false) if self.readers.are_stopped() => {
                self.start_initial_state(now, shared, out);
            }
            _ => {}
        }
        false
    }

    /// Sends `live` to a stale feed that has caught up. Returns whether the feed needs no more polling.
    pub(super) fn poll_caught_up(
        &mut self,
        now: Millis,
        fan_out: &FanOut<Tag>,
        out: &mut impl ClientSink<Tag>,
    ) -> bool {
        if !self.is_stale || !self.phase.is_live() {
            return true;
        }
        if self.readers.are_at_head(fan_out) {
            self.notify_live(now, fan_out, out);
        }
        !self.is_stale
    }

    /// Records that a reader has finished the phase, and starts the next phase if all have. With
    /// `is_at_head`, the reader's channel receives every event after `position`.
    fn finish_phase(
        &mut self,
        log: LogId,
        position: FeedPosition,
        is_at_head: bool,
        shared: &mut Shared<Tag>,
        cx: &Context,
        out: &mut impl ClientSink<Tag>,
    ) -> Status {
        if !self.readers.finish_phase(log, position) {
            return Status::Open;
        }
        self.phase = match mem::replace(&mut self.phase, Phase::Live) {
            Phase::Opening(opening) => {
                out.answer(opening.request_id, Ok(Answer::Opened));
                match opening.next {
                    Ok(phase) => phase,
                    Err(reason) => return self.resync(reason, shared, cx, out),
                }
            }
            Phase::InitialState { is_only: true, .. } => {
                out.notice(self.conn, self.tag, FeedNotice::Live(self.cursor(&shared.fan_out)));
                return Status::Ended;
            }
            Phase::InitialState { .. } => Phase::Recovering,
            Phase::Recovering | Phase::Live => Phase::Live,
        };
        let now = cx.now.steady;
        if let Phase::InitialState { .. } = self.phase {
            self.start_initial_state(now, shared, out);
            return Status::Open;
        }
        if self.phase.is_live() {
            if shared.stale.affects(&self.interest.topics) {
                self.notify_stale(out);
            } else {
                self.notify_live(now, &shared.fan_out, out);
            }
            cx.stats.feeds_resumed.add(mem::take(&mut self.is_resuming).into());
        }
        // The other readers have waited, and their channels may have sent on without them.
        let live_log = (self.phase.is_live() && is_at_head).then_some(log);
        for index in 0..self.readers.len() {
            let log = self.readers.log(index);
            let position = self.readers.phase_done_at(log);
            if live_log == Some(log) {
                self.go_live(log, position, shared);
            } else {
                self.read_from(log, position, now, shared);
            }
        }
        self.schedule(shared);
        Status::Open
    }

    /// Starts to read the initial state, or stops the readers if that must wait for a mirror.
    fn start_initial_state(
        &mut self,
        now: Millis,
        shared: &mut Shared<Tag>,
        out: &mut impl ClientSink<Tag>,
    ) {
        if shared.stale.affects(&self.interest.topics) {
            self.stop_readers(shared);
            self.notify_stale(out);
        } else {
            for index in 0..self.readers.len() {
                let log = self.readers.log(index);
                self.read_from(log, FeedPosition::default(), now, shared);
            }
        }
        self.schedule(shared);
    }

    /// Notifies the client that its state is void, and starts over with a snapshot.
    fn resync(
        &mut self,
        reason: Resync,
        shared: &mut Shared<Tag>,
        cx: &Context,
        out: &mut impl ClientSink<Tag>,
    ) -> Status {
        cx.stats.feed_resyncs.add(1);
        cx.stats.feeds_not_resumed.add(mem::take(&mut self.is_resuming).into());
        out.notice(self.conn, self.tag, FeedNotice::Resync(reason));
        self.stop_readers(shared);
        self.generation = self.generation.wrapping_add(1);
        if let Some(failover) = &mut self.failover {
            **failover = FailoverResume::default();
        }
        self.phase = Phase::InitialState { initial: InitialState::SNAPSHOT, is_only: false };
        self.start_initial_state(cx.now.steady, shared, out);
        Status::Open
    }

    fn fail(&mut self, error: ApiError, out: &mut impl ClientSink<Tag>) -> Status {
        // Leaving the opening phase keeps `close` from answering the request again.
        match mem::replace(&mut self.phase, Phase::Live) {
            Phase::Opening(opening) => out.answer(opening.request_id, Err(error)),
            _ => out.notice(self.conn, self.tag, FeedNotice::Ended(error)),
        }
        Status::Ended
    }

    fn go_live(&mut self, log: LogId, from: FeedPosition, shared: &mut Shared<Tag>) {
        let is_ahead = self.failover.as_ref().is_some_and(|failover| failover.is_ahead_of(log));
        let (is_wake_only, is_timed) = (self.has_interval() || is_ahead, self.timing.is_some());
        let reader = LiveReader { conn: self.conn, tag: self.tag, from, is_wake_only, is_timed };
        self.readers.go_live((self.id, log), reader, &mut shared.fan_out);
    }

    /// Makes a reader read the current phase by pages, once its interval allows that.
    fn read_from(&mut self, log: LogId, from: FeedPosition, now: Millis, shared: &mut Shared<Tag>) {
        match self.phase {
            Phase::Live if self.is_within_interval(log, now) => self.readers.throttle(log, from),
            Phase::InitialState { initial, .. } => {
                self.queue_read(log, PageCursor::of_initial_state(initial), shared);
            }
            _ => self.queue_read(log, PageCursor::after(from), shared),
        }
    }

    fn queue_read(&mut self, log: LogId, page_cursor: PageCursor, shared: &mut Shared<Tag>) {
        self.readers.queue_read((self.id, log), self.conn, page_cursor, &mut shared.catch_up);
    }

    fn stop_readers(&mut self, shared: &mut Shared<Tag>) {
        self.readers.stop(self.id, self.conn, &mut shared.fan_out, &mut shared.catch_up);
    }

    fn schedule(&mut self, shared: &mut Shared<Tag>) {
        let is_live = self.phase.is_live();
        if let Some(timing) = &mut self.timing {
            timing.schedule(self.id, is_live, self.readers.throttled(), &mut shared.timers);
        }
    }

    fn has_interval(&self) -> bool {
        self.timing.as_ref().is_some_and(|timing| timing.has_interval())
    }

    fn is_within_interval(&self, log: LogId, now: Millis) -> bool {
        self.timing.as_ref().is_some_and(|it| it.interval_end(self.readers.index_of(log)) > now)
    }

    fn send_page(
        &self,
        events: &[StoredEvent],
        unsynced: Option<UnsyncedEpoch>,
        out: &mut impl ClientSink<Tag>,
    ) {
        let (kind, is_in_snapshot) = self.phase.event_kind();
        let received = self.failover.as_ref().filter(|it| it.is_ahead()).map(|it| it.received());
        let batch =
            EventBatch { is_in_snapshot, unsynced, received, ..self.interest.batch(events, kind) };
        out.begin_events();
        out.events(self.conn, self.tag, batch, 0);
    }

    fn notify_live(&mut self, now: Millis, fan_out: &FanOut<Tag>, out: &mut impl ClientSink<Tag>) {
        self.is_stale = false;
        out.notice(self.conn, self.tag, FeedNotice::Live(self.cursor(fan_out)));
        if let Some(timing) = &mut self.timing {
            timing.on_cursor_sent(now);
        }
    }

    fn notify_stale(&mut self, out: &mut impl ClientSink<Tag>) {
        if !mem::replace(&mut self.is_stale, true) {
            out.notice(self.conn, self.tag, FeedNotice::Stale);
        }
    }

    /// The cursor from which a client that has received all that was sent could resume.
    fn cursor(&self, fan_out: &FanOut<Tag>) -> FeedCursor {
        let topics = &self.interest.topics;
        let Some(positions) = self.readers.positions(self.id, fan_out) else {
            return FeedCursor::in_snapshot(topics);
        };
        let cursor = FeedCursor::new(topics, &positions);
        match &self.failover {
            Some(failover) => {
                failover.add_offsets(cursor, topics, self.readers.live_offsets(fan_out))
            }
            None => cursor,
        }
    }
}
