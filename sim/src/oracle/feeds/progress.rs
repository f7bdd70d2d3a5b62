//! A reader's progress through one log: what it has received, and so what it must still receive.

use std::collections::BTreeMap;

use millrace_core::InitialState;
use millrace_wal::Position;

use super::view::LogView;
use crate::oracle::log_model::{Effect, LogEvent, snapshot_of};

pub(super) const END: Position = Position(u64::MAX);

pub(super) struct LogProgress {
    pub(super) log: usize,
    pub(super) initial: InitialState,
    /// The end of the log's last event when the feed was last opened or resynced, and the time of
    /// that.
    pub(super) requested_at: (Position, u64),
    /// Where the initial state ended. This is known only once something follows it.
    start: Option<Position>,
    /// Every event up to this position has been received or rightly skipped.
    through: Position,
    /// The events that the reader holds, in order.
    pub(super) received: Vec<Position>,
}

impl LogProgress {
    pub(super) fn new(log: usize, initial: InitialState) -> Self {
        let (requested_at, start, through, received) = Default::default();
        Self { log, initial, requested_at, start, through, received }
    }

    /// Rewinds to the position of a cursor.
    pub(super) fn resume(&mut self, position: Position) {
        self.received.retain(|end| *end <= position);
        self.start = Some(self.start.map_or(position, |start| start.min(position)));
        self.through = position;
    }

    /// The earliest position at which the broker can have the reader.
    pub(super) fn position(&self) -> Position {
        self.start.map_or(self.requested_at.0, |_| self.through)
    }

    pub(super) fn on_initial_event(&mut self, event: &LogEvent) {
        assert!(self.start.is_none(), "a feed gets {event} as initial state, after that has ended");
        self.receive(event);
    }

    /// Returns how many events were conflated away before this one.
    pub(super) fn on_event(&mut self, event: &LogEvent, view: LogView<'_>) -> u64 {
        assert!(event.end > self.through, "a feed gets {event} again, or out of order");
        let skipped = self.advance(Position(event.end.0 - 1), view);
        self.receive(event);
        skipped
    }

    fn receive(&mut self, event: &LogEvent) {
        assert!(event.end > self.through, "an initial state has {event} again, or out of order");
        self.through = event.end;
        self.received.push(event.end);
    }

    /// The broker says that the reader is complete up to `position`. Returns how many selected
    /// events it skipped, which is allowed only if the reader conflates and each has a successor.
    pub(super) fn advance(&mut self, position: Position, view: LogView<'_>) -> u64 {
        let last = self.received.last().copied().unwrap_or_default();
        assert!(position >= last, "a feed's cursor, at {position}, is behind its event at {last}");
        if self.start.is_none() {
            self.through = self.end_of_initial_state(position, view);
            self.start = Some(self.through);
        }
        let passed = view.log_model.between(self.through, position).iter();
        self.through = self.through.max(position);
        let skipped = passed.filter(|event| view.selects(event)).inspect(|event| {
            assert!(
                view.options.conflates() && view.log_model.is_outdated(event),
                "a feed skips {event}"
            );
        });
        skipped.count() as u64
    }

    /// Finds a position at which the log matches the initial state that was received. It must lie
    /// between the head at the time of the request and `latest`.
    fn end_of_initial_state(&self, latest: Position, view: LogView<'_>) -> Position {
        let earliest = self.requested_at.0.max(self.through);
        assert!(earliest <= latest, "a feed starts at {latest}, before the head at {earliest}");
        let Err(mut mismatch) = view.check_initial_state(self, latest) else { return latest };
        let events = view.log_model.between(earliest, latest).iter().rev();
        for event in events.filter(|event| view.covers(&event.key)) {
            let end = Position(event.end.0 - 1);
            match view.check_initial_state(self, end) {
                Ok(()) => return end,
                Err(earlier) => mismatch = earlier,
            }
        }
        panic!("an initial state fits no position from {earliest} to {latest}: it {mismatch}")
    }

    /// Finds a snapshot that the reader holds although it had expired by `position`.
    pub(super) fn expired_snapshot<'a>(
        &self,
        position: Position,
        view: LogView<'a>,
    ) -> Option<&'a LogEvent> {
        let LogView { log_model, options, .. } = view;
        let is_notified = options.state.resyncs_on_expiry && self.initial == InitialState::SNAPSHOT;
        let mut held = self.received.iter().filter(|_| is_notified).map(|end| log_model.at(*end));
        held.find(|event| {
            log_model.has_expired(event, position)
                && snapshot_of(log_model.subject_events(&event.key))
                    .is_some_and(|it| it.end == event.end)
        })
    }

    /// Finds an event that the reader has yet to receive.
    pub(super) fn missing_event<'a>(&self, view: LogView<'a>) -> Option<&'a LogEvent> {
        let is_due =
            |event: &LogEvent| !(view.options.conflates() && view.log_model.is_outdated(event));
        view.log_model.between(self.through, END).iter().find(|it| view.selects(it) && is_due(it))
    }

    /// Compares the state that the reader has built, across all its connections and restarts, with
    /// the log up to `position`. Returns how many subjects could be compared.
    pub(super) fn check_state(&self, position: Position, view: LogView<'_>) -> u64 {
        let (LogView { log_model, options, .. }, mut compared) = (view, 0);
        let start = self.start.expect("a feed that is live has started");
        let held = self.received.iter().map(|end| log_model.at(*end));
        let held = held.filter(|event| options.conflates() || event.effect != Effect::Keep);
        let held: BTreeMap<_, _> = held.map(|event| (&event.key, event)).collect();
        for key in log_model.keys().filter(|key| view.covers(key)) {
            let (mut subject_events, held) =
                (log_model.subject_events(key), held.get(key).copied());
            let (held, due) = if options.conflates() {
                let is_due =
                    |it: &&LogEvent| start < it.end && it.end <= position && view.selects(it);
                let Some(newest) = subject_events.next().filter(is_due) else { continue };
                (held, Some(newest))
            } else if self.initial == InitialState::SNAPSHOT && !options.interest.filter.is_some() {
                let held = snapshot_of(held.into_iter());
                let is_due = |it: &&LogEvent| {
                    held.is_some() || it.end > start || view.must_keep_snapshot(it, self)
                };
                (
                    held,
                    snapshot_of(subject_events.filter(|event| event.end <= position))
                        .filter(is_due),
                )
            } else {
                continue;
            };
            let name =
                |event: Option<&LogEvent>| event.map_or("nothing".into(), LogEvent::to_string);
            let is_right = held.map(|event| event.end) == due.map(|event| event.end);
            assert!(is_right, "a reader ends on {}, and not on {}", name(held), name(due));
            compared += 1;
        }
        compared
    }
}
