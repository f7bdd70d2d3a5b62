//! Checks all that one reader is sent, over its connections and the broker's restarts.
//!
//! A reader has a [`Track`] in each log that it follows. Its [`Bookmark`] is the cursor that it
//! would resume from. A `resync` voids both, and has to have a cause.

mod bookmark;
mod initial;
mod pace;
mod track;

use std::hash::Hash;

use millrace_core::{
    Cursor, FeedCursor, FeedRequest, InitialKind, InitialState, Offset, Resync, StateOptions,
    StoredEvent,
};
use millrace_wal::Position;

use self::bookmark::{Bookmark, Outlook};
use self::pace::Pace;
use self::track::{END, Track};
use super::Oracle;
use super::journal::{Effect, Fact, Journal, Key};
use crate::coverage::Seen;
use crate::interest::Interest;

/// What a reader asks for each time, beside where to begin.
#[derive(Debug)]
pub(crate) struct Wish {
    pub(crate) interest: Interest,
    pub(crate) conflate: bool,
    pub(crate) interval_ms: u32,
    pub(crate) heartbeat_ms: u32,
    pub(crate) state: StateOptions,
}

impl Wish {
    fn conflates(&self) -> bool {
        self.conflate || self.interval_ms > 0
    }

    fn view<'a>(&'a self, track: &Track, oracle: &'a Oracle) -> View<'a> {
        View { wish: self, journal: &oracle.journals[track.log], oracle }
    }
}

/// One log, as it concerns one reader.
#[derive(Clone, Copy)]
struct View<'a> {
    wish: &'a Wish,
    journal: &'a Journal,
    oracle: &'a Oracle,
}

impl View<'_> {
    fn covers(self, (topic, subject): &Key) -> bool {
        self.wish.interest.covers(topic, subject)
    }

    fn wants(self, fact: &Fact) -> bool {
        self.covers(&fact.key) && self.wish.interest.sieve.passes(&fact.colour)
    }
}

pub(crate) struct Reading {
    wish: Wish,
    tracks: Vec<Track>,
    bookmark: Option<Bookmark>,
    /// Until the feed's first output, if it was opened from a cursor.
    outlook: Option<Outlook>,
    /// How many restarts came before the feed was last opened.
    opened_in: usize,
    is_live: bool,
    pace: Pace,
}

impl Reading {
    pub(crate) fn new(wish: Wish) -> Self {
        let (tracks, bookmark, outlook, opened_in, is_live, pace) = Default::default();
        Self { wish, tracks, bookmark, outlook, opened_in, is_live, pace }
    }

    pub(crate) fn interest(&self) -> &Interest {
        &self.wish.interest
    }

    /// After a refusal, it makes do with the subjects that are left.
    pub(crate) fn on_incomplete(&mut self) {
        assert!(
            !self.wish.state.is_partial,
            "a reader that takes a partial snapshot is refused one"
        );
        self.wish.state.is_partial = true;
    }

    /// Forgets all that the reader holds. Returns the request that begins anew, in these logs.
    pub(crate) fn begin(
        &mut self,
        logs: &[usize],
        initial: InitialState,
        oracle: &Oracle,
    ) -> FeedRequest {
        self.tracks = logs.iter().map(|log| Track::new(*log, initial)).collect();
        (self.bookmark, self.outlook) = (None, None);
        FeedRequest { initial, ..self.open(oracle) }
    }

    /// The request that goes on from the reader's cursor, if it has one.
    pub(crate) fn resume(&mut self, logs: &[usize], oracle: &mut Oracle) -> Option<FeedRequest> {
        let bookmark = self.bookmark.clone()?;
        let mut outlook = bookmark.outlook(logs, oracle);
        // Under a pattern it has had events beyond its cursor, which a crash may have taken back.
        let has_lost = |track: &Track| {
            let cuts = &oracle.journals[track.log].cuts[self.opened_in..];
            track.received.last().is_some_and(|last| cuts.iter().any(|cut| cut < last))
        };
        if outlook == Outlook::EarlierRun
            && self.interest().topic().is_none()
            && self.tracks.iter().any(has_lost)
        {
            outlook = Outlook::Resync(Resync::OtherHistory);
            oracle.coverage.note(Seen::ResyncTakenBack);
        }
        self.outlook = Some(outlook);
        self.tracks.iter_mut().zip(logs).for_each(|(track, log)| track.log = *log);
        let places = self.tracks.iter_mut().zip(&bookmark.places);
        places.for_each(|(track, (_, place))| track.resume(*place));
        // A browser repeats its first request, so the cursor has a preface to override.
        let initial = self.tracks[0].initial;
        Some(FeedRequest { initial, after: Some(bookmark.cursor), ..self.open(oracle) })
    }

    fn open(&mut self, oracle: &Oracle) -> FeedRequest {
        (self.pace, self.is_live, self.opened_in) = (Pace::default(), false, oracle.restarts());
        self.pace.sent_ms = oracle.now.ms;
        self.note_heads(oracle);
        let Wish { ref interest, conflate, interval_ms, heartbeat_ms, state } = self.wish;
        let (selection, plain) = (interest.selection(), FeedRequest::new(interest.topics()));
        FeedRequest { selection, conflate, interval_ms, heartbeat_ms, state, ..plain }
    }

    fn note_heads(&mut self, oracle: &Oracle) {
        for track in &mut self.tracks {
            track.asked_at = (oracle.journals[track.log].head_before(oracle.now.ms), oracle.now.ms);
        }
    }

    pub(crate) fn on_events(
        &mut self,
        events: &[(StoredEvent, Cursor)],
        kind: Option<InitialKind>,
        oracle: &mut Oracle,
    ) {
        self.pace.runs += 1;
        events.iter().for_each(|(event, cursor)| self.on_event(event, *cursor, kind, oracle));
    }

    fn on_event(
        &mut self,
        event: &StoredEvent,
        cursor: Cursor,
        kind: Option<InitialKind>,
        oracle: &mut Oracle,
    ) {
        self.on_output(oracle);
        let (log, end) = oracle.on_feed_event(event, cursor);
        let track = self.tracks.iter_mut().find(|track| track.log == log);
        let track = track.expect("a feed is sent events only from its own logs");
        let view = self.wish.view(track, oracle);
        let fact = view.journal.at(end);
        assert!(view.wants(fact), "{:?} does not select {fact}", self.wish.interest);
        assert_eq!(kind.is_none(), self.is_live, "{fact} comes as {kind:?}");

        let is_preface = matches!(kind, Some(InitialKind::Snapshot | InitialKind::History));
        let is_in_snapshot = is_preface && track.initial.snapshot;
        let mut spared = 0;
        match is_preface {
            true => track.on_preface_event(fact),
            false => spared = track.on_event(fact, view),
        }
        let is_paced = self.is_live && self.wish.interval_ms > 0;
        if is_paced {
            self.pace.on_paced_event(fact, view);
        }
        let (interest, is_snapshot) = (&self.wish.interest, kind == Some(InitialKind::Snapshot));
        let seen = [
            (Seen::FeedLiveEvent, kind.is_none()),
            (Seen::FeedRecovered, kind == Some(InitialKind::Recovered)),
            (Seen::FeedHistory, kind == Some(InitialKind::History)),
            (Seen::FeedSnapshot, is_snapshot),
            (Seen::SnapshotOfEarlierRun, is_snapshot && fact.appended < oracle.started),
            (Seen::SnapshotPastRetention, is_snapshot && end <= view.journal.trimmed_to),
            (Seen::FeedDelete, fact.effect == Effect::Delete),
            (Seen::FeedByPattern, interest.topic().is_none()),
            (Seen::FeedBySubject, interest.subject.is_some()),
            (Seen::FeedByFilter, interest.sieve.is_some()),
            (Seen::FeedPaced, is_paced),
        ];
        if interest.topic().is_some() {
            let bookmark = Bookmark::new(cursor.into(), [log].into_iter(), oracle);
            let places = if is_in_snapshot { &[][..] } else { &[(log, end)] };
            assert_eq!(bookmark.places, places, "the cursor of {fact}");
            self.bookmark = Some(bookmark);
        }
        seen.into_iter().for_each(|(seen, is_so)| oracle.coverage.add(seen, is_so.into()));
        oracle.coverage.add(Seen::FeedConflated, spared);
    }

    pub(crate) fn on_live(&mut self, cursor: FeedCursor, oracle: &mut Oracle) {
        assert!(!std::mem::replace(&mut self.is_live, true), "a feed goes live twice");
        self.on_cursor(cursor, oracle);
        for track in &self.tracks {
            let (place, (head, _)) = (track.place(), track.asked_at);
            assert!(place >= head, "a feed is live at {place}, before the head at {head}");
            if let Some(fact) = track.expired(place, self.wish.view(track, oracle)) {
                panic!("a feed is live with {fact}, which has expired");
            }
            let compared = track.check_state(place, self.wish.view(track, oracle));
            let seen = if self.wish.conflates() { Seen::NewestHeld } else { Seen::StateHeld };
            oracle.coverage.add(seen, compared);
        }
    }

    pub(crate) fn on_position(&mut self, cursor: FeedCursor, oracle: &mut Oracle) {
        assert!(self.is_live, "a position comes before `live`");
        self.pace.on_position(&self.wish, oracle.now.ms);
        self.on_cursor(cursor, oracle);
        oracle.coverage.note(Seen::FeedPosition);
    }

    pub(crate) fn on_heartbeat(&mut self, cursor: FeedCursor, oracle: &mut Oracle) {
        self.pace.on_heartbeat(&self.wish, oracle.now.ms);
        self.on_cursor(cursor, oracle);
        oracle.coverage.note(Seen::FeedHeartbeat);
    }

    fn on_cursor(&mut self, cursor: FeedCursor, oracle: &mut Oracle) {
        self.on_output(oracle);
        let bookmark = Bookmark::new(cursor, self.tracks.iter().map(|track| track.log), oracle);
        assert!(!(self.is_live && bookmark.is_in_snapshot()), "a live feed's cursor is no place");
        for (track, (log, place)) in self.tracks.iter_mut().zip(&bookmark.places) {
            let spared = track.advance(*place, self.wish.view(track, oracle));
            oracle.coverage.add(Seen::FeedConflated, spared);
            if let Some(topic) = self.wish.interest.topic() {
                let mut covered = oracle.journals[*log].between(Position(0), *place).iter();
                let last = covered.rfind(|it| it.key.0 == *topic).map_or(Offset(0), |it| it.offset);
                assert_eq!(bookmark.cursor.offset(), Some(last), "the offset of {place}");
            }
        }
        self.bookmark = Some(bookmark);
    }

    fn on_output(&mut self, oracle: &mut Oracle) {
        self.pace.sent_ms = oracle.now.ms;
        let Some(outlook) = self.outlook.take() else { return };
        oracle.coverage.add(Seen::ResumedPattern, self.interest().topic().is_none().into());
        oracle.coverage.note(match outlook {
            Outlook::Resync(reason) => panic!("a cursor is honoured, in spite of {reason:?}"),
            Outlook::SameRun => Seen::Resumed,
            Outlook::EarlierRun if self.wish.conflates() => Seen::ResumedConflated,
            Outlook::EarlierRun => Seen::ResumedAfterRestart,
        });
    }

    pub(crate) fn on_resync(&mut self, reason: Resync, oracle: &mut Oracle) {
        let has_cause = match reason {
            Resync::Retention => self.tracks.iter().any(|track| self.is_overtaken(track, oracle)),
            Resync::SubjectExpired => {
                let has_expiries = |track: &Track| oracle.journals[track.log].has_expiries();
                self.wish.state.hears_expiry && self.tracks.iter().any(has_expiries)
            }
            Resync::OtherHistory if self.outlook.is_some() && self.is_in_doubt(oracle) => true,
            // The broker cannot tell whether the events that stood for others were lost.
            Resync::OtherHistory if self.outlook == Some(Outlook::EarlierRun) => {
                self.wish.conflates()
            }
            _ => self.outlook == Some(Outlook::Resync(reason)),
        };
        assert!(has_cause, "a resync for {reason:?} has no cause");
        oracle.coverage.note(match reason {
            Resync::Retention if self.is_live => Seen::ResyncWhileLive,
            Resync::Retention => Seen::ResyncRetention,
            Resync::OtherHistory => Seen::ResyncOtherHistory,
            Resync::MidSnapshot => Seen::ResyncMidSnapshot,
            Resync::SubjectExpired => Seen::ResyncExpired,
            Resync::TopicDeleted => panic!("a resync for a deletion, though nobody deletes"),
            Resync::RightsChanged => panic!("a resync for rights, though nobody has any"),
        });
        self.tracks.iter_mut().for_each(|it| *it = Track::new(it.log, InitialState::SNAPSHOT));
        (self.bookmark, self.outlook, self.is_live) = (None, None, false);
        self.note_heads(oracle);
    }

    /// Whether its cursor is under a pattern, and from before a crash that may have taken events back.
    fn is_in_doubt(&self, oracle: &Oracle) -> bool {
        let is_doubted = |(log, place): &(usize, Position)| {
            Some(*place) <= oracle.journals[*log].doubted_through
        };
        self.interest().topic().is_none()
            && self.bookmark.iter().flat_map(|it| &it.places).any(is_doubted)
    }

    /// Whether retention has taken an event of the reader's topic that it had not passed. Under a
    /// pattern nobody can say what was in a segment that is gone, so any will do.
    fn is_overtaken(&self, track: &Track, oracle: &Oracle) -> bool {
        let journal = &oracle.journals[track.log];
        let gone = journal.between(track.place(), journal.trimmed_to);
        match self.interest().topic() {
            Some(topic) => gone.iter().any(|fact| fact.key.0 == *topic),
            None => track.place() < journal.trimmed_to,
        }
    }

    /// What the open feed has yet to be sent. If that is nothing, the reader must be up to date.
    pub(crate) fn unfinished(&self, oracle: &Oracle) -> Option<String> {
        if !self.is_live {
            return Some("a feed does not go live".into());
        }
        self.tracks.iter().find_map(|track| {
            let view = self.wish.view(track, oracle);
            if let Some(fact) = track.expired(END, view) {
                return Some(format!("a feed is not told that {fact} has expired"));
            }
            let owed = track.owed(view);
            if owed.is_none() {
                track.check_state(END, view);
            }
            owed.map(|fact| format!("a feed does not get {fact}"))
        })
    }
}

impl Oracle {
    fn restarts(&self) -> usize {
        self.journals[0].cuts.len()
    }

    /// Checks an event against the ledger, and returns its log and its place there.
    fn on_feed_event(&mut self, event: &StoredEvent, cursor: Cursor) -> (usize, Position) {
        let entry = self.ledger.entry(&crate::plan::topic(event.topic()), event.offset());
        assert_eq!(event.json(), entry.json, "a feed is sent another event than was stored");
        let named = *self.cursors.entry(cursor).or_insert(entry.serial);
        assert_eq!(named, entry.serial, "one cursor names two events");
        (self.now.ms, cursor).hash(&mut self.digest);
        (entry.place.log, entry.place.end)
    }
}
