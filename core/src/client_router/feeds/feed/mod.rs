//! The state machine of one feed.
//!
//! A feed goes through its [`Phase`]s with all its readers together: a reader that finishes a phase
//! waits for the others.
//!
//! A feed on a stale mirror is sent `stale` in place of `live`, and `live` once both the mirror and
//! the feed have caught up. Its initial state waits until the mirror is current, since only then is it
//! known whether a snapshot is complete.

mod pages;
mod updates;

use std::mem;
use std::sync::Arc;

use self::updates::Updates;
use super::catch_up::CatchUpQueue;
use super::demand_reports::DemandReports;
use super::failover::FailoverResume;
use super::fan_out::FanOut;
use super::fanout_group::LiveReader;
use super::lane::LaneKey;
use super::phase::Phase;
use super::readers::Readers;
use super::rewrite::Rewrites;
use super::stale::StaleMirrors;
use super::timing::FeedTiming;
use crate::access::{View, forbidden};
use crate::feed::FeedPosition;
use crate::message::{Command, Context, FeedStart, Interest, PageCursor, ResumeFrom, ReturnTo};
use crate::timers::Timers;
use crate::{
    Answer, ApiError, Caller, ClientSink, ConnectionId, FeedCursor, FeedId, FeedNotice,
    FeedRequest, InitialState, LogId, Millis, RequestId, Resync, StateOptions, SubjectList,
};

/// The parts that all feeds of a shard share, and that each borrows in turn.
pub(super) struct Shared<Tag> {
    pub(super) fan_out: FanOut<Tag>,
    pub(super) catch_up: CatchUpQueue,
    pub(super) timers: Timers<FeedId>,
    pub(super) stale: StaleMirrors,
    pub(super) rewrites: Rewrites,
    pub(super) demand: DemandReports,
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
    state: StateOptions,
    /// What it has asked for, which subjects that are added to it get too.
    initial: InitialState,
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
    /// Set once the feed has been sent an update.
    updates: Option<Box<Updates>>,
}

impl<Tag: Copy> Feed<Tag> {
    /// Creates a feed, and asks each of its logs where it starts.
    pub(super) fn open(
        id: FeedId,
        request_id: RequestId,
        (conn, tag): (ConnectionId, Tag),
        request: FeedRequest,
        (caller, view): (&Caller, Option<View>),
        shared: &mut Shared<Tag>,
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
        shared.rewrites.open(id, &request);
        // A feed with an interval fetches its events itself.
        let wants_live_states =
            request.interval_ms == 0 && (request.conflate || request.options.delta);
        let FeedRequest { topics, mut selection, initial, initial_only, state, options, .. } =
            request;
        selection.subjects = selection.subjects.as_ref().map(SubjectList::distinct);
        let mut interest =
            Arc::new(Interest { topics, selection, view, conflates, options, wants_live_states });
        if !initial_only {
            shared.demand.report(id, &interest, true, cx);
        }
        let fan_out = &mut shared.fan_out;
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
            initial,
            state,
            is_resuming,
            is_stale: false,
            phase,
            readers,
            generation: 0,
            timing,
            failover,
            updates: None,
        }
    }

    /// Removes the feed from the shared parts.
    pub(super) fn close(mut self, shared: &mut Shared<Tag>, cx: &mut Context) {
        self.stop_readers(shared);
        self.refuse_updates(cx);
        shared.rewrites.close(self.id);
        shared.demand.report(self.id, &self.interest, false, cx);
        self.readers.close(&mut shared.fan_out, cx);
        if let Some(timing) = &mut self.timing {
            timing.cancel(self.id, &mut shared.timers);
        }
        if let Phase::Opening(opening) = self.phase {
            cx.answer(ReturnTo::ClientRouter(cx.shard, opening.request_id), Ok(Answer::Opened));
        }
    }

    /// What the feed wants for as long as it is open, or `None` if it only fetches a snapshot.
    pub(super) fn lasting_interest(&self) -> Option<&Arc<Interest>> {
        let next = if let Phase::Opening(opening) = &self.phase {
            opening.next.as_ref().ok()
        } else {
            None
        };
        (!next.unwrap_or(&self.phase).is_snapshot_only()).then_some(&self.interest)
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
        // A cursor would cover an event that is kept back.
        let may_notify = || out.has_room(self.conn) && !shared.rewrites.is_holding_back(self.id);
        let timing = self.timing.as_mut().expect("only a feed with timing has a timer");
        if let Some(notice) = timing.on_timer(is_live, now, may_notify) {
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
        let Interest { topics, selection, view: old_view, .. } = &*self.interest;
        let view = match caller.feed_view(topics, selection.subject.as_ref()) {
            Ok(view) if view == *old_view => return Status::Open,
            Ok(view) => view,
            Err(error) => return self.fail(error, out),
        };
        if matches!(self.phase, Phase::Opening(_)) || self.phase.is_snapshot_only() {
            return self.fail(forbidden("your rights have just changed; ask again"), out);
        }
        let new = Arc::new(Interest { view, ..(*self.interest).clone() });
        shared.demand.report(self.id, &mem::replace(&mut self.interest, new), false, cx);
        shared.demand.report(self.id, &self.interest, true, cx);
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
        let Some(positions) =
            positions.filter(|_| self.phase.is_live() && !shared.rewrites.is_holding_back(self.id))
        else {
            return false;
        };
        self.stop_readers(shared);
        self.generation = self.generation.wrapping_add(1);
        self.updates.iter_mut().for_each(|updates| updates.keep_logs(&logs));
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
            Phase::InitialState { .. } if self.added_interest().is_some() => {
                self.finish_adding(shared, cx, out);
                return Status::Open;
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
            self.notify_live_or_stale(now, shared, out);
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
        shared.rewrites.reset(self.id);
        self.updates.iter_mut().for_each(|updates| updates.cancel_adding());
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
        self.timing.as_ref().is_some_and(|it| {
            it.has_interval() && it.interval_end(self.readers.index_of(log)) > now
        })
    }

    fn notify_live_or_stale(
        &mut self,
        now: Millis,
        shared: &Shared<Tag>,
        out: &mut impl ClientSink<Tag>,
    ) {
        match shared.stale.affects(&self.interest.topics) {
            true => self.notify_stale(out),
            false => self.notify_live(now, &shared.fan_out, out),
        }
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
