//! What a feed does by the clock: it ends its intervals, and sends `position` and `heartbeat`.
//!
//! A feed has one timer. It may be early, which costs one idle look and spares moving it at every event.

use std::collections::BTreeSet;

use super::{Feed, FeedId, Feeds, Phase, State};
use crate::{ClientSink, FeedNotice, FeedRequest, LogId, Millis};

/// How long after the last cursor a feed under a pattern is sent a `position`, if it has had events.
const POSITION_MS: u64 = 1000;

/// And if it has not, so that its cursor still keeps ahead of retention.
const QUIET_POSITION_MS: u64 = 30_000;

pub(super) struct Timing {
    interval_ms: u64,
    heartbeat_ms: u64,
    is_under_pattern: bool,
    sent_at: Millis,
    cursor_sent_at: Millis,
    has_news: bool,
    /// For each track, the end of the interval that its last events began.
    rests_until: Box<[Millis]>,
    /// Its entry in the timers.
    pub(super) timer: Option<Millis>,
}

impl Timing {
    pub(super) fn of(request: &FeedRequest, tracks: usize, now: Millis) -> Option<Box<Self>> {
        let is_under_pattern = request.topics.single().is_none();
        (is_under_pattern || request.interval_ms > 0 || request.heartbeat_ms > 0).then(|| {
            Box::new(Self {
                interval_ms: request.interval_ms.into(),
                heartbeat_ms: request.heartbeat_ms.into(),
                is_under_pattern,
                sent_at: now,
                cursor_sent_at: now,
                has_news: false,
                rests_until: vec![Millis(0); tracks].into(),
                timer: None,
            })
        })
    }

    fn heartbeat_at(&self) -> Option<Millis> {
        (self.heartbeat_ms > 0).then(|| self.sent_at.after(self.heartbeat_ms))
    }
}

impl<Tag: Copy> Feed<Tag> {
    pub(super) fn is_paced(&self) -> bool {
        self.timing.as_ref().is_some_and(|timing| timing.interval_ms > 0)
    }

    pub(super) fn rests_until(&self, log: LogId) -> Millis {
        self.timing.as_ref().map_or(Millis(0), |timing| timing.rests_until[self.index_of(log)])
    }

    pub(super) fn note_events_sent(&mut self, now: Millis) {
        if let Some(timing) = &mut self.timing {
            (timing.sent_at, timing.has_news) = (now, true);
        }
    }

    pub(super) fn note_page_sent(&mut self, log: LogId, now: Millis) {
        self.note_events_sent(now);
        let index = self.index_of(log);
        if let Some(timing) = &mut self.timing {
            timing.rests_until[index] = now.after(timing.interval_ms);
        }
    }

    pub(super) fn note_cursor_sent(&mut self, now: Millis) {
        if let Some(timing) = &mut self.timing {
            (timing.sent_at, timing.cursor_sent_at, timing.has_news) = (now, now, false);
        }
    }

    fn position_at(&self) -> Option<Millis> {
        let timing = self.timing.as_ref().filter(|timing| timing.is_under_pattern)?;
        let wait_ms = if timing.has_news { POSITION_MS } else { QUIET_POSITION_MS };
        matches!(self.phase, Phase::Live).then(|| timing.cursor_sent_at.after(wait_ms))
    }

    /// The resting tracks, each with the end of its rest.
    fn rests(&self) -> impl Iterator<Item = (LogId, Millis)> {
        let tracks = if self.is_paced() { &self.tracks[..] } else { &[] };
        let resting = tracks.iter().filter(|track| matches!(track.state, State::Resting(_)));
        resting.map(|track| (track.log, self.rests_until(track.log)))
    }

    pub(super) fn schedule(&mut self, timers: &mut BTreeSet<(Millis, FeedId)>) {
        let Some(timing) = &self.timing else { return };
        let rests = self.rests().map(|(_, until)| until);
        let due = rests.chain(timing.heartbeat_at()).chain(self.position_at()).min();
        if let (Some(due), Some(timing)) = (due, &mut self.timing)
            && timing.timer.is_none_or(|at| due < at)
        {
            if let Some(at) = timing.timer.replace(due) {
                timers.remove(&(at, self.id));
            }
            timers.insert((due, self.id));
        }
    }
}

impl<Tag: Copy> Feeds<Tag> {
    pub(super) fn handle_timeout(&mut self, now: Millis, out: &mut impl ClientSink<Tag>) {
        while let Some((_, id)) = self.timers.first().filter(|(at, _)| *at <= now).copied() {
            self.timers.pop_first();
            let feed = self.feeds.get_mut(&id).expect("a timer goes with its feed");
            for (log, _) in feed.rests().filter(|(_, until)| *until <= now).collect::<Vec<_>>() {
                if let State::Resting(place) = &feed.track(log).state {
                    let place = **place;
                    feed.fall_behind(log, place, now, &mut self.laggards);
                }
            }

            let is_position_due = feed.position_at().is_some_and(|at| at <= now);
            let timing = feed.timing.as_mut().expect("only a feed with timing has a timer");
            timing.timer = None;
            if is_position_due || timing.heartbeat_at().is_some_and(|at| at <= now) {
                timing.sent_at = now;
                // A notice would only lengthen the wait of a connection that has no room.
                if out.has_room(feed.conn) {
                    let notice =
                        if is_position_due { FeedNotice::Position } else { FeedNotice::Heartbeat };
                    out.notice(feed.conn, feed.tag, notice(feed.cursor(&self.channels)));
                    is_position_due.then(|| feed.note_cursor_sent(now));
                } else {
                    timing.cursor_sent_at = now;
                }
            }
            feed.schedule(&mut self.timers);
        }
    }
}
