//! Checks all that one reader is sent, across its connections and the broker's restarts.
//!
//! A reader has a [`LogProgress`] for each log that it reads, and a [`SavedCursor`] that it would
//! resume from. A `resync` resets both, and must have a cause.

mod initial_state;
mod progress;
mod saved_cursor;
mod timing;
mod view;

use std::hash::Hash;

use millrace_core::{
    Cursor, FeedCursor, FeedRequest, InitialKind, InitialState, Offset, Resync, StoredEvent,
};
use millrace_wal::Position;

use self::progress::{END, LogProgress};
use self::saved_cursor::{ExpectedResume, SavedCursor};
use self::timing::Timing;
pub(crate) use self::view::ReaderOptions;
use super::Oracle;
use super::log_model::Effect;
use crate::coverage::Case;
use crate::interest::Interest;

/// What one reader has received, and what it may be sent next.
pub(crate) struct ReaderModel {
    options: ReaderOptions,
    progress: Vec<LogProgress>,
    saved_cursor: Option<SavedCursor>,
    /// Set when the feed is opened from a cursor, and cleared by the feed's first output.
    expected_resume: Option<ExpectedResume>,
    /// How many times the broker had restarted when the feed was last opened.
    opened_in: usize,
    is_live: bool,
    timing: Timing,
}

impl ReaderModel {
    pub(crate) fn new(options: ReaderOptions) -> Self {
        let (progress, saved_cursor, expected_resume, opened_in, is_live, timing) =
            Default::default();
        Self { options, progress, saved_cursor, expected_resume, opened_in, is_live, timing }
    }

    pub(crate) fn interest(&self) -> &Interest {
        &self.options.interest
    }

    /// The broker refused an incomplete snapshot, so the reader accepts a partial one from now on.
    pub(crate) fn on_incomplete(&mut self) {
        assert!(
            !self.options.state.is_partial,
            "a reader that takes a partial snapshot is refused one"
        );
        self.options.state.is_partial = true;
    }

    /// Forgets all that the reader holds, and returns the request for a fresh start in `logs`.
    pub(crate) fn begin(
        &mut self,
        logs: &[usize],
        initial: InitialState,
        oracle: &Oracle,
    ) -> FeedRequest {
        self.progress = logs.iter().map(|log| LogProgress::new(*log, initial)).collect();
        (self.saved_cursor, self.expected_resume) = (None, None);
        FeedRequest { initial, ..self.open(oracle) }
    }

    /// The request that resumes from the reader's cursor, if it has one.
    pub(crate) fn resume(&mut self, logs: &[usize], oracle: &mut Oracle) -> Option<FeedRequest> {
        let saved_cursor = self.saved_cursor.clone()?;
        let mut expected_resume = saved_cursor.expected_resume(logs, oracle);
        // A reader of a pattern has received events beyond its cursor, which a crash may have lost.
        let has_lost = |progress: &LogProgress| {
            let recovered_ends = &oracle.log_models[progress.log].recovered_ends[self.opened_in..];
            progress.received.last().is_some_and(|last| recovered_ends.iter().any(|end| end < last))
        };
        if expected_resume == ExpectedResume::EarlierRun
            && self.interest().topic().is_none()
            && self.progress.iter().any(has_lost)
        {
            expected_resume = ExpectedResume::Resync(Resync::OtherHistory);
            oracle.coverage.record(Case::ResyncLostInCrash);
        }
        self.expected_resume = Some(expected_resume);
        self.progress.iter_mut().zip(logs).for_each(|(progress, log)| progress.log = *log);
        let positions = self.progress.iter_mut().zip(&saved_cursor.positions);
        positions.for_each(|(progress, (_, position))| progress.resume(*position));
        // A browser repeats its first request, so the cursor has to override the initial state.
        let initial = self.progress[0].initial;
        Some(FeedRequest { initial, after: Some(saved_cursor.cursor), ..self.open(oracle) })
    }

    fn open(&mut self, oracle: &Oracle) -> FeedRequest {
        (self.timing, self.is_live, self.opened_in) = (Timing::default(), false, oracle.restarts());
        self.timing.sent_ms = oracle.now_ms();
        self.record_heads(oracle);
        let ReaderOptions { ref interest, conflate, interval_ms, heartbeat_ms, state } =
            self.options;
        let (selection, plain) = (interest.selection(), FeedRequest::new(interest.topics()));
        FeedRequest { selection, conflate, interval_ms, heartbeat_ms, state, ..plain }
    }

    fn record_heads(&mut self, oracle: &Oracle) {
        for progress in &mut self.progress {
            progress.requested_at =
                (oracle.log_models[progress.log].head_before(oracle.now_ms()), oracle.now_ms());
        }
    }

    pub(crate) fn on_events(
        &mut self,
        events: &[(StoredEvent, Cursor)],
        kind: Option<InitialKind>,
        oracle: &mut Oracle,
    ) {
        self.timing.batches += 1;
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
        let (log, end) = check_event(oracle, event, cursor);
        let progress = self.progress.iter_mut().find(|progress| progress.log == log);
        let progress = progress.expect("a feed is sent events only from its own logs");
        let view = self.options.view(progress.log, oracle);
        let event = view.log_model.at(end);
        assert!(view.selects(event), "{:?} does not select {event}", self.options.interest);
        assert_eq!(kind.is_none(), self.is_live, "{event} comes as {kind:?}");

        let is_initial = matches!(kind, Some(InitialKind::Snapshot | InitialKind::History));
        let is_in_snapshot = is_initial && progress.initial.snapshot;
        let mut skipped = 0;
        match is_initial {
            true => progress.on_initial_event(event),
            false => skipped = progress.on_event(event, view),
        }
        let is_paced = self.is_live && self.options.interval_ms > 0;
        if is_paced {
            self.timing.on_paced_event(event, view);
        }
        let (interest, is_snapshot) = (&self.options.interest, kind == Some(InitialKind::Snapshot));
        let cases = [
            (Case::FeedLiveEvent, kind.is_none()),
            (Case::FeedRecovered, kind == Some(InitialKind::Recovered)),
            (Case::FeedHistory, kind == Some(InitialKind::History)),
            (Case::FeedSnapshot, is_snapshot),
            (Case::SnapshotOfEarlierRun, is_snapshot && event.appended < oracle.clock.started),
            (Case::SnapshotPastRetention, is_snapshot && end <= view.log_model.trimmed_to),
            (Case::FeedDelete, event.effect == Effect::Delete),
            (Case::FeedByPattern, interest.topic().is_none()),
            (Case::FeedBySubject, interest.subject.is_some()),
            (Case::FeedByFilter, interest.filter.is_some()),
            (Case::FeedPaced, is_paced),
        ];
        if interest.topic().is_some() {
            let saved_cursor = SavedCursor::new(cursor.into(), [log].into_iter(), oracle);
            let positions = if is_in_snapshot { &[][..] } else { &[(log, end)] };
            assert_eq!(saved_cursor.positions, positions, "the cursor of {event}");
            self.saved_cursor = Some(saved_cursor);
        }
        cases.into_iter().for_each(|(case, occurred)| oracle.coverage.add(case, occurred.into()));
        oracle.coverage.add(Case::FeedConflated, skipped);
    }

    pub(crate) fn on_live(&mut self, cursor: FeedCursor, oracle: &mut Oracle) {
        assert!(!std::mem::replace(&mut self.is_live, true), "a feed goes live twice");
        self.on_cursor(cursor, oracle);
        for progress in &self.progress {
            let (position, (head, _)) = (progress.position(), progress.requested_at);
            assert!(position >= head, "a feed is live at {position}, before the head at {head}");
            if let Some(event) =
                progress.expired_snapshot(position, self.options.view(progress.log, oracle))
            {
                panic!("a feed is live with {event}, which has expired");
            }
            let compared = progress.check_state(position, self.options.view(progress.log, oracle));
            let case = if self.options.conflates() { Case::NewestHeld } else { Case::StateHeld };
            oracle.coverage.add(case, compared);
        }
    }

    pub(crate) fn on_position(&mut self, cursor: FeedCursor, oracle: &mut Oracle) {
        assert!(self.is_live, "a position comes before `live`");
        self.timing.on_position(&self.options, oracle.now_ms());
        self.on_cursor(cursor, oracle);
        oracle.coverage.record(Case::FeedPosition);
    }

    pub(crate) fn on_heartbeat(&mut self, cursor: FeedCursor, oracle: &mut Oracle) {
        self.timing.on_heartbeat(&self.options, oracle.now_ms());
        self.on_cursor(cursor, oracle);
        oracle.coverage.record(Case::FeedHeartbeat);
    }

    fn on_cursor(&mut self, cursor: FeedCursor, oracle: &mut Oracle) {
        self.on_output(oracle);
        let saved_cursor =
            SavedCursor::new(cursor, self.progress.iter().map(|progress| progress.log), oracle);
        assert!(
            !(self.is_live && saved_cursor.is_in_snapshot()),
            "a live feed's cursor is in a snapshot"
        );
        for (progress, (log, position)) in self.progress.iter_mut().zip(&saved_cursor.positions) {
            let skipped = progress.advance(*position, self.options.view(progress.log, oracle));
            oracle.coverage.add(Case::FeedConflated, skipped);
            if let Some(topic) = self.options.interest.topic() {
                let mut covered = oracle.log_models[*log].between(Position(0), *position).iter();
                let last = covered.rfind(|it| it.key.0 == *topic).map_or(Offset(0), |it| it.offset);
                assert_eq!(saved_cursor.cursor.offset(), Some(last), "the offset of {position}");
            }
        }
        self.saved_cursor = Some(saved_cursor);
    }

    fn on_output(&mut self, oracle: &mut Oracle) {
        self.timing.sent_ms = oracle.now_ms();
        let Some(expected_resume) = self.expected_resume.take() else { return };
        oracle.coverage.add(Case::ResumedPattern, self.interest().topic().is_none().into());
        oracle.coverage.record(match expected_resume {
            ExpectedResume::Resync(reason) => {
                panic!("a cursor is honoured, in spite of {reason:?}")
            }
            ExpectedResume::SameRun => Case::Resumed,
            ExpectedResume::EarlierRun if self.options.conflates() => Case::ResumedConflated,
            ExpectedResume::EarlierRun => Case::ResumedAfterRestart,
        });
    }

    pub(crate) fn on_resync(&mut self, reason: Resync, oracle: &mut Oracle) {
        let has_cause = match reason {
            Resync::Retention => {
                self.progress.iter().any(|progress| self.is_behind_retention(progress, oracle))
            }
            Resync::SubjectExpired => {
                let has_expiries =
                    |progress: &LogProgress| oracle.log_models[progress.log].has_expiries();
                self.options.state.resyncs_on_expiry && self.progress.iter().any(has_expiries)
            }
            Resync::OtherHistory if self.expected_resume.is_some() && self.is_in_doubt(oracle) => {
                true
            }
            // The broker cannot know whether the events that replaced conflated ones were lost.
            Resync::OtherHistory if self.expected_resume == Some(ExpectedResume::EarlierRun) => {
                self.options.conflates()
            }
            _ => self.expected_resume == Some(ExpectedResume::Resync(reason)),
        };
        assert!(has_cause, "a resync for {reason:?} has no cause");
        oracle.coverage.record(match reason {
            Resync::Retention if self.is_live => Case::ResyncWhileLive,
            Resync::Retention => Case::ResyncRetention,
            Resync::OtherHistory => Case::ResyncOtherHistory,
            Resync::MidSnapshot => Case::ResyncMidSnapshot,
            Resync::SubjectExpired => Case::ResyncExpired,
            Resync::TopicDeleted => panic!("a resync for a deletion, though nobody deletes"),
            Resync::RightsChanged => panic!("a resync for rights, though nobody has any"),
        });
        self.progress
            .iter_mut()
            .for_each(|it| *it = LogProgress::new(it.log, InitialState::SNAPSHOT));
        (self.saved_cursor, self.expected_resume, self.is_live) = (None, None, false);
        self.record_heads(oracle);
    }

    /// Whether the cursor is for a pattern, and from before a crash that may have lost events.
    fn is_in_doubt(&self, oracle: &Oracle) -> bool {
        let is_uncertain = |(log, position): &(usize, Position)| {
            Some(*position) <= oracle.log_models[*log].uncertain_through
        };
        self.interest().topic().is_none()
            && self.saved_cursor.iter().flat_map(|it| &it.positions).any(is_uncertain)
    }

    /// Whether retention has removed an event of the reader's topic that the reader had not passed.
    /// For a pattern the broker cannot know what a removed segment held, so any removed event
    /// counts.
    fn is_behind_retention(&self, progress: &LogProgress, oracle: &Oracle) -> bool {
        let log_model = &oracle.log_models[progress.log];
        let gone = log_model.between(progress.position(), log_model.trimmed_to);
        match self.interest().topic() {
            Some(topic) => gone.iter().any(|event| event.key.0 == *topic),
            None => progress.position() < log_model.trimmed_to,
        }
    }

    /// Describes what the open feed has yet to be sent. If that is nothing, checks that the
    /// reader's state is up to date.
    pub(crate) fn unfinished(&self, oracle: &Oracle) -> Option<String> {
        if !self.is_live {
            return Some("a feed does not go live".into());
        }
        self.progress.iter().find_map(|progress| {
            let view = self.options.view(progress.log, oracle);
            if let Some(event) = progress.expired_snapshot(END, view) {
                return Some(format!("a feed is not notified that {event} has expired"));
            }
            let missing_event = progress.missing_event(view);
            if missing_event.is_none() {
                progress.check_state(END, view);
            }
            missing_event.map(|event| format!("a feed does not get {event}"))
        })
    }
}

/// Checks an event against the one that was stored, and returns its log and its position there.
fn check_event(oracle: &mut Oracle, event: &StoredEvent, cursor: Cursor) -> (usize, Position) {
    let entry = oracle.topic_model.entry(&crate::plan::topic(event.topic()), event.offset());
    assert_eq!(event.view().json(), entry.json, "a feed is sent another event than was stored");
    let target = *oracle.cursors.entry(cursor).or_insert(entry.serial);
    assert_eq!(target, entry.serial, "one cursor names two events");
    (oracle.now_ms(), cursor).hash(&mut oracle.digest);
    (entry.frame_end.log, entry.frame_end.end)
}
