//! Moves one feed's tracks between their states, and says how far they have come.

use std::sync::Arc;

use millrace_wal::StoredEvent;

use super::channels::{Channels, Reader};
use super::laggards::Laggards;
use super::{Feed, Phase, State, Track};
use crate::cursor::FeedPosition;
use crate::feed::UnsyncedEpoch;
use crate::message::{Context, PageCursor, PageRequest};
use crate::{
    ClientSink, EventBatch, FeedCursor, FeedNotice, InitialKind, InitialState, LogId, Millis,
};

impl<Tag: Copy> Feed<Tag> {
    pub(super) fn index_of(&self, log: LogId) -> usize {
        usize::from(log.0 - self.tracks[0].log.0)
    }

    pub(super) fn track(&mut self, log: LogId) -> &mut Track {
        &mut self.tracks[self.index_of(log)]
    }

    pub(super) fn go_live(&mut self, log: LogId, from: FeedPosition, channels: &mut Channels<Tag>) {
        let is_ahead = self.portage.as_ref().is_some_and(|portage| portage.is_ahead_of(log));
        let (is_paced, is_timed) = (self.is_paced() || is_ahead, self.timing.is_some());
        let reader = Reader { conn: self.conn, tag: self.tag, from, is_paced, is_timed };
        channels.join(self.track(log).audience, self.id, reader);
        self.track(log).state = State::Live;
    }

    pub(super) fn fall_behind(
        &mut self,
        log: LogId,
        place: FeedPosition,
        now: Millis,
        laggards: &mut Laggards,
    ) {
        match self.phase {
            Phase::Live if self.rests_until(log) > now => {
                self.track(log).state = State::Resting(Box::new(place))
            }
            Phase::InitialState { initial, .. } => {
                self.read_on(log, PageCursor::of_initial_state(initial), laggards)
            }
            _ => self.read_on(log, PageCursor::after(place), laggards),
        }
    }

    pub(super) fn read_on(&mut self, log: LogId, page_cursor: PageCursor, laggards: &mut Laggards) {
        self.track(log).state = State::Behind(Box::new(page_cursor));
        laggards.add(self.conn, (self.id, log));
    }

    /// Takes its tracks out of their audiences and queues.
    pub(super) fn halt(&mut self, channels: &mut Channels<Tag>, laggards: &mut Laggards) {
        for track in &mut self.tracks {
            match std::mem::replace(&mut track.state, State::Opening) {
                State::Live => channels.leave(track.audience, self.id),
                State::Behind(_) => laggards.remove(self.conn, (self.id, track.log)),
                State::Opening | State::Parked(_) | State::Resting(_) => {}
            }
        }
    }

    pub(super) fn page_request(
        &self,
        log: LogId,
        bytes_max: usize,
        channels: &Channels<Tag>,
        cx: &Context,
    ) -> PageRequest {
        let Track { audience, state: State::Behind(page_cursor), .. } =
            &self.tracks[self.index_of(log)]
        else {
            panic!("only a track that is behind reads");
        };
        PageRequest {
            watcher: channels.watcher(*audience, cx),
            feed: self.id,
            conn: self.conn,
            generation: self.generation,
            interest: Arc::clone(&self.interest),
            conflates: self.conflates,
            state: self.state,
            page_cursor: **page_cursor,
            bytes_max,
        }
    }

    pub(super) fn send(
        &self,
        events: &[StoredEvent],
        unsynced: Option<UnsyncedEpoch>,
        out: &mut impl ClientSink<Tag>,
    ) {
        let (kind, is_in_snapshot) = match self.phase {
            Phase::InitialState { initial: InitialState { history: 0, .. }, .. } => {
                (Some(InitialKind::Snapshot), true)
            }
            Phase::InitialState { initial, .. } => (Some(InitialKind::History), initial.snapshot),
            Phase::Opening(_) | Phase::Recovering => (Some(InitialKind::Recovered), false),
            Phase::Live => (None, false),
        };
        let had = self.portage.as_ref().filter(|it| it.is_ahead()).map(|portage| &portage.had);
        out.begin_events();
        out.events(
            self.conn,
            self.tag,
            EventBatch { is_in_snapshot, unsynced, had, ..self.interest.run(events, kind) },
            0,
        );
    }

    pub(super) fn tell_live(
        &mut self,
        channels: &Channels<Tag>,
        now: Millis,
        out: &mut impl ClientSink<Tag>,
    ) {
        self.is_stale = false;
        out.notice(self.conn, self.tag, FeedNotice::Live(self.cursor(channels)));
        self.note_cursor_sent(now);
    }

    /// Where a client that has had all that was sent could resume.
    pub(super) fn cursor(&self, channels: &Channels<Tag>) -> FeedCursor {
        let place = |track: &Track| match &track.state {
            State::Parked(place) | State::Resting(place) => Some(**place),
            State::Behind(page_cursor) => page_cursor.initial.is_none().then_some(page_cursor.at),
            State::Live => Some(channels.place_of(track.audience, self.id)),
            State::Opening => None,
        };
        let topics = &self.interest.topics;
        let Some(places) = self.tracks.iter().map(place).collect::<Option<Vec<_>>>() else {
            return FeedCursor::in_snapshot(topics);
        };
        let cursor = FeedCursor::new(topics, places.into_iter());
        let Some(portage) = &self.portage else { return cursor };
        let mut had = portage.had.clone();
        let live = self.tracks.iter().filter(|track| matches!(track.state, State::Live));
        live.flat_map(|track| channels.bearings_of(track.audience))
            .for_each(|it| had.advance_to(it));
        let cursor =
            if portage.is_ahead() { FeedCursor::placeless(topics.name().key()) } else { cursor };
        cursor.with_bearings(had.to_text(topics))
    }
}
