//! When one feed's intervals end, and when it is due a `position` or a `heartbeat`.
//!
//! A feed has one timer for all of these. The timer may fire early, which costs one idle check and
//! saves moving it at every event.

use crate::timers::Timers;
use crate::{FeedCursor, FeedId, FeedNotice, FeedRequest, Millis};

/// How long after its last cursor a feed on a pattern is sent a `position`, if it has had events.
const POSITION_MS: u64 = 1000;

/// The same for a feed that has had no events, so that its cursor stays ahead of retention.
const QUIET_POSITION_MS: u64 = 30_000;

pub(super) struct FeedTiming {
    interval_ms: u64,
    heartbeat_ms: u64,
    is_under_pattern: bool,
    sent_at: Millis,
    cursor_sent_at: Millis,
    has_events_since_cursor: bool,
    /// For each of the feed's readers, the end of the interval that its last page began.
    interval_ends: Box<[Millis]>,
    /// When the feed's timer is set to fire.
    timer: Option<Millis>,
}

impl FeedTiming {
    /// Returns `None` for a feed that needs no timer.
    pub(super) fn new(request: &FeedRequest, readers: usize, now: Millis) -> Option<Box<Self>> {
        let is_under_pattern = request.topics.single().is_none();
        (is_under_pattern || request.interval_ms > 0 || request.heartbeat_ms > 0).then(|| {
            let (interval_ms, heartbeat_ms) =
                (request.interval_ms.into(), request.heartbeat_ms.into());
            Box::new(Self {
                interval_ms,
                heartbeat_ms,
                is_under_pattern,
                ..Self::idle(readers, now)
            })
        })
    }

    /// The timing of a feed on one topic, without an interval or a heartbeat.
    pub(super) fn idle(readers: usize, now: Millis) -> Self {
        Self {
            interval_ms: 0,
            heartbeat_ms: 0,
            is_under_pattern: false,
            sent_at: now,
            cursor_sent_at: now,
            has_events_since_cursor: false,
            interval_ends: vec![Millis(0); readers].into(),
            timer: None,
        }
    }

    /// The intervals that are running get the new length too.
    pub(super) fn set_interval(&mut self, interval_ms: u64) {
        for end in self.interval_ends.iter_mut().filter(|end| **end > Millis(0)) {
            *end = Millis(end.0 - self.interval_ms + interval_ms);
        }
        self.interval_ms = interval_ms;
    }

    /// Gives the feed another number of readers, whose intervals all end with the latest.
    pub(super) fn set_readers(&mut self, readers: usize) {
        let latest = self.interval_ends.iter().max().copied().unwrap_or(Millis(0));
        self.interval_ends = vec![latest; readers].into();
    }

    pub(super) fn has_interval(&self) -> bool {
        self.interval_ms > 0
    }

    /// When the reader with this index may next send events.
    pub(super) fn interval_end(&self, reader: usize) -> Millis {
        self.interval_ends[reader]
    }

    pub(super) fn on_events_sent(&mut self, now: Millis) {
        self.sent_at = now;
        self.has_events_since_cursor = true;
    }

    pub(super) fn on_page_sent(&mut self, reader: usize, now: Millis) {
        self.on_events_sent(now);
        self.interval_ends[reader] = now.after(self.interval_ms);
    }

    pub(super) fn on_cursor_sent(&mut self, now: Millis) {
        self.sent_at = now;
        self.cursor_sent_at = now;
        self.has_events_since_cursor = false;
    }

    fn heartbeat_at(&self) -> Option<Millis> {
        (self.heartbeat_ms > 0).then(|| self.sent_at.after(self.heartbeat_ms))
    }

    fn position_at(&self, is_live: bool) -> Option<Millis> {
        let wait_ms = if self.has_events_since_cursor { POSITION_MS } else { QUIET_POSITION_MS };
        (self.is_under_pattern && is_live).then(|| self.cursor_sent_at.after(wait_ms))
    }

    /// Sets the timer for whatever is due first. `throttled` has the indexes of the readers that
    /// wait for their intervals to end.
    pub(super) fn schedule(
        &mut self,
        feed: FeedId,
        is_live: bool,
        throttled: impl Iterator<Item = usize>,
        timers: &mut Timers<FeedId>,
    ) {
        let ends = self.has_interval().then(|| throttled.map(|reader| self.interval_end(reader)));
        let due = [ends.and_then(Iterator::min), self.heartbeat_at(), self.position_at(is_live)];
        if let Some(at) = due.into_iter().flatten().min() {
            timers.set_no_later_than(at, feed, &mut self.timer);
        }
    }

    pub(super) fn cancel(&mut self, feed: FeedId, timers: &mut Timers<FeedId>) {
        if let Some(at) = self.timer.take() {
            timers.remove(at, feed);
        }
    }

    /// Handles the firing of the timer. Returns the kind of notice to send, if one is due.
    pub(super) fn on_timer(
        &mut self,
        is_live: bool,
        now: Millis,
        has_room: impl FnOnce() -> bool,
    ) -> Option<fn(FeedCursor) -> FeedNotice> {
        self.timer = None;
        let is_position_due = self.position_at(is_live).is_some_and(|at| at <= now);
        let is_heartbeat_due = self.heartbeat_at().is_some_and(|at| at <= now);
        if !is_position_due && !is_heartbeat_due {
            return None;
        }
        self.sent_at = now;
        if !has_room() {
            // A notice would only lengthen the queue of a connection that has no room.
            self.cursor_sent_at = now;
            None
        } else if is_position_due {
            self.on_cursor_sent(now);
            Some(FeedNotice::Position)
        } else {
            Some(FeedNotice::Heartbeat)
        }
    }
}
