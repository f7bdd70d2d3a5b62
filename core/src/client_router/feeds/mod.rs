//! The feeds of one shard.
//!
//! A feed has a *reader* in each log that it follows, and a reader is only a position. It is either
//! *live*, and sent the same bytes as the rest of its fan-out group, or *behind*, and reads pages as
//! fast as its connection accepts them. Nothing is ever queued for a single reader, so a slow one costs
//! the others nothing.
//!
//! [`Feeds`] owns the table of feeds, and passes each message to the [`Feed`] or the [`Shared`] part
//! that it concerns.

mod catch_up;
mod demand_reports;
mod failover;
mod fan_out;
mod fanout_group;
mod feed;
mod lane;
mod list_index;
mod phase;
mod readers;
mod relocation;
mod rewrite;
mod stale;
#[cfg(test)]
mod tests;
mod timing;

use std::collections::VecDeque;

use millrace_wal::{Mark, StoredEvent};

use self::catch_up::CatchUpQueue;
use self::demand_reports::DemandReports;
use self::fan_out::FanOut;
use self::fanout_group::{Allowance, FanoutOutcome};
use self::feed::{Feed, Shared, Status};
use self::relocation::Relocations;
use self::rewrite::Rewrites;
use self::stale::StaleMirrors;
use crate::feed::FeedPosition;
use crate::ids::{ChannelId, FeedId};
use crate::message::{Command, Context, DemandAddress, FeedStart, Page, PageEnd, ReturnTo};
use crate::tables::ChunkedMap;
use crate::timers::Timers;
use crate::{
    ApiError, Caller, ClientSink, ConnectionId, FeedRequest, FeedUpdate, LOOKUP_WORK, LogId,
    Millis, Name, RequestId, Step,
};

/// The work of handling a feed's timer, which may write a notice.
const TIMER_WORK: usize = 500;

pub(crate) struct Feeds<Tag> {
    last_id: u64,
    feeds: ChunkedMap<FeedId, Box<Feed<Tag>>>,
    shared: Shared<Tag>,
    /// A reused buffer, which is empty between calls.
    outcome: FanoutOutcome,
    /// The feeds that have yet to be told that the stale mirrors have changed.
    unreviewed: Vec<FeedId>,
    /// The stale feeds whose mirrors are current again, and that have yet to read up to the head.
    leaving_stale: VecDeque<FeedId>,
    /// How many of those the present pass over them has yet to poll.
    polls_left: usize,
    live_work: usize,
    relocations: Relocations,
}

impl<Tag: Copy> Feeds<Tag> {
    pub(crate) fn new() -> Self {
        Self {
            last_id: 0,
            feeds: ChunkedMap::default(),
            shared: Shared {
                fan_out: FanOut::new(),
                catch_up: CatchUpQueue::default(),
                timers: Timers::default(),
                stale: StaleMirrors::default(),
                rewrites: Rewrites::default(),
                demand: DemandReports::default(),
            },
            outcome: FanoutOutcome::default(),
            unreviewed: Vec::new(),
            leaving_stale: VecDeque::new(),
            polls_left: 0,
            live_work: 0,
            relocations: Relocations::default(),
        }
    }

    pub(crate) fn new_id(&mut self) -> FeedId {
        self.last_id += 1;
        FeedId(self.last_id)
    }

    pub(crate) fn open(
        &mut self,
        request_id: RequestId,
        conn: ConnectionId,
        tag: Tag,
        caller: &Caller,
        mut request: FeedRequest,
        cx: &mut Context,
    ) -> FeedId {
        let id = self.new_id();
        caller.scope_topics(&mut request.topics);
        match caller.feed_view(&request.topics, request.selection.subject.as_ref()) {
            Ok(view) => {
                let shared = &mut self.shared;
                let feed =
                    Feed::open(id, request_id, (conn, tag), request, (caller, view), shared, cx);
                self.feeds.insert(id, Box::new(feed));
                cx.stats.feeds.add(1);
            }
            Err(error) => cx.answer(ReturnTo::ClientRouter(cx.shard, request_id), Err(error)),
        }
        id
    }

    pub(crate) fn close(&mut self, id: FeedId, cx: &mut Context) {
        if let Some(feed) = self.feeds.remove(&id) {
            cx.stats.feeds.subtract(1);
            self.relocations.on_progress(id);
            feed.close(&mut self.shared, cx);
        }
    }

    /// The update is answered when it is applied. Its connection gets its credit back at once, since the
    /// feed may first have to be read.
    pub(super) fn update(
        &mut self,
        id: FeedId,
        request_id: RequestId,
        update: FeedUpdate,
        cx: &mut Context,
        out: &mut impl ClientSink<Tag>,
    ) {
        let Some(feed) = self.feeds.get_mut(&id) else {
            return out.answer(request_id, Err(ApiError::unknown_feed()));
        };
        out.stored(request_id);
        feed.queue_update(request_id, update);
        feed.apply_updates(&mut self.shared, cx, out);
    }

    /// Goes on with a feed that has just handled a message.
    fn after(
        &mut self,
        id: FeedId,
        status: Option<Status>,
        cx: &mut Context,
        out: &mut impl ClientSink<Tag>,
    ) {
        match status.zip(self.feeds.get_mut(&id)) {
            Some((Status::Open, feed)) => feed.apply_updates(&mut self.shared, cx, out),
            Some((Status::Ended, _)) => self.close(id, cx),
            None => {}
        }
    }

    pub(super) fn start_reporting(&mut self, to: DemandAddress) {
        self.shared.demand.start(to);
    }

    pub(super) fn stop_reporting(&mut self, to: &DemandAddress) {
        self.shared.demand.stop(to);
    }

    pub(super) fn reauthorize(
        &mut self,
        id: FeedId,
        caller: &Caller,
        cx: &mut Context,
        out: &mut impl ClientSink<Tag>,
    ) {
        let status =
            self.feeds.get_mut(&id).map(|feed| feed.reauthorize(caller, &mut self.shared, cx, out));
        self.after(id, status, cx, out);
    }

    pub(super) fn on_watching(
        &mut self,
        id: FeedId,
        log: LogId,
        start: FeedStart,
        cx: &mut Context,
        out: &mut impl ClientSink<Tag>,
    ) {
        self.relocations.on_progress(id);
        let status = self
            .feeds
            .get_mut(&id)
            .map(|feed| feed.on_watching(log, start, &mut self.shared, cx, out));
        self.after(id, status, cx, out);
    }

    pub(super) fn on_page(&mut self, page: Page, cx: &mut Context, out: &mut impl ClientSink<Tag>) {
        let id = page.request.feed;
        self.shared.catch_up.end_read(page.request.conn);
        // A page waits at its store, and may have renewed a watch that has ended since its request.
        let watcher = page.request.watcher;
        if matches!(page.found, Ok((_, PageEnd::Head)))
            && !self.shared.fan_out.has_channel(watcher.channel)
        {
            let topics = page.request.interest.topics.clone();
            cx.command(page.log, Command::Unwatch { topics, watcher });
        }
        self.relocations.on_progress(id);
        let status =
            self.feeds.get_mut(&id).map(|feed| feed.on_page(page, &mut self.shared, cx, out));
        self.after(id, status, cx, out);
    }

    pub(super) fn on_event(
        &mut self,
        log: LogId,
        channel: ChannelId,
        event: StoredEvent,
        cx: &mut Context,
    ) {
        self.shared.fan_out.on_event(log, channel, event, cx);
    }

    pub(super) fn on_tail(&mut self, log: LogId, tail: Mark) {
        self.shared.fan_out.on_tail(log, tail);
    }

    pub(super) fn on_lagged(&mut self, channel: ChannelId, at: FeedPosition) {
        self.shared.fan_out.on_lagged(channel, at);
    }

    pub(super) fn on_stale(&mut self, log: LogId, topic: Option<Name>, is_stale: bool) {
        self.shared.stale.set(log, topic, is_stale);
    }

    pub(crate) fn on_placement_changed(&mut self) {
        self.relocations.begin(self.feeds.keys().copied());
    }

    /// Has a slice of the feeds follow the placement. Returns whether more are due.
    fn relocate(&mut self, cx: &mut Context) -> bool {
        let slice = cx.background_slice();
        while !slice.is_over(&cx.stats)
            && let Some(id) = self.relocations.pop()
        {
            cx.stats.charge(4 * LOOKUP_WORK);
            if self.feeds.get_mut(&id).is_some_and(|feed| !feed.relocate(&mut self.shared, cx)) {
                self.relocations.defer(id);
            }
        }
        self.relocations.has_due()
    }

    /// Takes a slice of each kind of work that watch lists, deltas and demand leave. Returns whether more is due.
    fn maintain(&mut self, cx: &mut Context) -> bool {
        let (feeds, Shared { fan_out, rewrites, demand, .. }) = (&self.feeds, &mut self.shared);
        let steps = [
            fan_out.index_lists(cx.background_slice(), &cx.stats),
            rewrites.free_discarded(cx.background_slice(), &cx.stats),
            demand.step(feeds.keys().copied(), |id| feeds.get(&id)?.lasting_interest(), cx),
        ];
        steps.contains(&Step::More)
    }

    pub(crate) fn on_writable(&mut self, conn: ConnectionId) {
        self.shared.catch_up.on_writable(conn);
    }

    /// Serves the live readers, and then those that are behind. Returns when there is more to do.
    pub(crate) fn turn(
        &mut self,
        cx: &mut Context,
        out: &mut impl ClientSink<Tag>,
    ) -> Option<Millis> {
        let now = cx.now.steady;
        self.live_work =
            self.shared.fan_out.flush(&mut self.outcome, &mut self.shared.rewrites, cx, out);
        self.apply_outcome(cx);
        let allowance = Allowance::new(cx.background_work, &cx.stats, out);
        while !allowance.is_over_with_sends(&cx.stats, out)
            && let Some(id) = self.shared.timers.pop_due(now)
        {
            let feed = self.feeds.get_mut(&id).expect("closing a feed cancels its timer");
            feed.on_timer(now, &mut self.shared, out);
            cx.stats.charge(TIMER_WORK);
        }
        let has_reviews = self.apply_staleness(cx, out) | self.relocate(cx) | self.maintain(cx);

        let Shared { fan_out, catch_up, timers, stale, .. } = &mut self.shared;
        let read = |(id, log), bytes_max| {
            let request = self.feeds[&id].page_request(log, bytes_max, fan_out, cx);
            cx.command(log, Command::Page(Box::new(request)));
        };
        let has_reads = catch_up.start_reads(|conn| out.has_room(conn), read);
        if has_reads || has_reviews || fan_out.has_work() {
            Some(now)
        } else {
            timers.deadline().into_iter().chain(stale.deadline()).min()
        }
    }

    /// The work that the last turn did for the live readers that keep up.
    pub(crate) fn live_work(&self) -> usize {
        self.live_work
    }

    fn apply_outcome(&mut self, cx: &Context) {
        for id in self.outcome.sent_to.drain(..) {
            let feed = self.feeds.get_mut(&id).expect("a live reader's feed is open");
            feed.on_events_sent(cx.now.steady, &mut self.shared);
        }
        for (id, log, position) in self.outcome.behind.drain(..) {
            let feed = self.feeds.get_mut(&id).expect("a live reader's feed is open");
            feed.on_behind(log, position, &mut self.shared, cx);
        }
    }

    /// Returns whether more feeds are due to be visited.
    fn apply_staleness(&mut self, cx: &Context, out: &mut impl ClientSink<Tag>) -> bool {
        let (now, stats) = (cx.now.steady, &cx.stats);
        // A walk is finished before the next begins, or frequent changes would starve its last feeds.
        if self.unreviewed.is_empty() && self.shared.stale.take_changes(now) {
            self.leaving_stale.clear();
            self.polls_left = 0;
            self.unreviewed.extend(self.feeds.keys());
        }
        let allowance = Allowance::new(cx.background_work, stats, out);
        while let Some(id) = self.unreviewed.pop() {
            if let Some(feed) = self.feeds.get_mut(&id)
                && feed.on_staleness_changed(now, &mut self.shared, out)
            {
                self.leaving_stale.push_back(id);
            }
            stats.charge(2 * LOOKUP_WORK);
            if allowance.is_over_with_sends(stats, out) {
                return true;
            }
        }
        // While a change is pending, any of these feeds may be stale again.
        if self.shared.stale.deadline().is_some() {
            return false;
        }
        if self.polls_left == 0 {
            self.polls_left = self.leaving_stale.len();
        }
        while self.polls_left > 0 && !allowance.is_over_with_sends(stats, out) {
            self.polls_left -= 1;
            let id = self.leaving_stale.pop_front().expect("they were counted");
            let feed = self.feeds.get_mut(&id);
            if feed.is_some_and(|feed| !feed.poll_caught_up(now, &self.shared.fan_out, out)) {
                self.leaving_stale.push_back(id);
            }
            stats.charge(LOOKUP_WORK);
        }
        self.polls_left > 0
    }
}
