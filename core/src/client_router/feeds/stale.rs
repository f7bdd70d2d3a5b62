//! Feeds on mirrors that are not current.
//!
//! Such a feed is told `stale` in place of `live`, and `live` when the mirror and the feed have both
//! caught up. Its preface waits until then, since only then is it known whether a snapshot is whole.

use std::collections::BTreeSet;
use std::ops::Bound;

use super::{Feed, FeedId, Feeds, Phase, State};
use crate::cursor::FeedPosition;
use crate::{ApiError, ClientSink, ErrorCode, FeedNotice, LogId, Millis, Name, Topics};

/// A review looks at every feed, and many mirrors change together.
const REVIEW_INTERVAL_MS: u64 = 50;

#[derive(Default)]
pub(super) struct Staleness {
    /// The logs that have said that the backend is away.
    away: BTreeSet<LogId>,
    topics: BTreeSet<Name>,
    has_changed: bool,
    next_review_at: Millis,
    /// Feeds whose mirrors are current again, and that have yet to read up to the head.
    catching_up: Vec<FeedId>,
}

impl Staleness {
    pub(super) fn affects(&self, topics: &Topics) -> bool {
        if !self.away.is_empty() {
            return !topics.name().is_dead_letters();
        }
        if let Some(topic) = topics.single() {
            return self.topics.contains(topic);
        }
        let start = topics.literal_start();
        let from = self.topics.range::<str, _>((Bound::Included(start), Bound::Unbounded));
        from.take_while(|topic| topic.key().starts_with(start)).any(|topic| topics.covers(topic))
    }

    pub(super) fn refusal(&self) -> ApiError {
        let message = match self.away.is_empty() {
            true => "the mirror is behind the backend, so no snapshot would be current",
            false => "the backend is away, so no snapshot would be current",
        };
        ApiError::new(ErrorCode::BackendUnavailable, message)
    }
}

impl<Tag: Copy> Feed<Tag> {
    pub(super) fn tell_stale(&mut self, out: &mut impl ClientSink<Tag>) {
        if !std::mem::replace(&mut self.is_stale, true) {
            out.notice(self.conn, self.tag, FeedNotice::Stale);
        }
    }

    fn is_awaiting_preface(&self) -> bool {
        matches!((&self.phase, &self.tracks[0].state), (Phase::InitialState { .. }, State::Opening))
    }

    fn is_at_head(&self) -> bool {
        self.tracks.iter().all(|track| matches!(track.state, State::Live | State::Resting(_)))
    }
}

impl<Tag: Copy> Feeds<Tag> {
    pub(in crate::client_router) fn on_stale(
        &mut self,
        log: LogId,
        topic: Option<Name>,
        is_stale: bool,
    ) {
        let Staleness { away, topics, has_changed, .. } = &mut self.staleness;
        *has_changed |= match (topic, is_stale) {
            (Some(topic), true) => topics.insert(topic),
            (Some(topic), false) => topics.remove(&topic),
            (None, true) => away.insert(log),
            (None, false) => away.remove(&log),
        };
    }

    /// Starts a feed's preface, unless that must wait.
    pub(super) fn begin_preface(
        &mut self,
        id: FeedId,
        now: Millis,
        out: &mut impl ClientSink<Tag>,
    ) {
        let feed = self.feeds.get_mut(&id).expect("the caller found it");
        if self.staleness.affects(&feed.interest.topics) {
            feed.halt(&mut self.channels, &mut self.laggards);
            feed.tell_stale(out);
        } else {
            for index in 0..feed.tracks.len() {
                feed.fall_behind(
                    feed.tracks[index].log,
                    FeedPosition::default(),
                    now,
                    &mut self.laggards,
                );
            }
        }
        feed.schedule(&mut self.timers);
    }

    /// Tells feeds of what has changed. Returns when to do so again. With `has_events`, the live
    /// readers have not been sent all that has come.
    pub(super) fn review_staleness(
        &mut self,
        has_events: bool,
        now: Millis,
        out: &mut impl ClientSink<Tag>,
    ) -> Option<Millis> {
        let staleness = &mut self.staleness;
        if staleness.has_changed && staleness.next_review_at <= now {
            (staleness.has_changed, staleness.next_review_at) =
                (false, now.after(REVIEW_INTERVAL_MS));
            staleness.catching_up.clear();
            let mut released = Vec::new();
            for feed in self.feeds.values_mut() {
                match (&feed.phase, staleness.affects(&feed.interest.topics)) {
                    (Phase::Live, true) => feed.tell_stale(out),
                    (Phase::Live, false) if feed.is_stale => staleness.catching_up.push(feed.id),
                    (_, false) if feed.is_awaiting_preface() => released.push(feed.id),
                    _ => {}
                }
            }
            released.into_iter().for_each(|id| self.begin_preface(id, now, out));
        }
        if self.staleness.has_changed {
            return Some(self.staleness.next_review_at);
        }
        self.staleness.catching_up.retain(|id| {
            let is_waiting =
                |feed: &&mut Box<Feed<Tag>>| feed.is_stale && matches!(feed.phase, Phase::Live);
            let Some(feed) = self.feeds.get_mut(id).filter(is_waiting) else { return false };
            if !has_events && feed.is_at_head() {
                feed.tell_live(&self.channels, now, out);
            }
            feed.is_stale
        });
        None
    }
}
