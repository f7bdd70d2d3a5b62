//! Checks a feed's initial state: which events a snapshot and a history must hold, and which they
//! may.

use millrace_core::InitialState;
use millrace_wal::Position;

use super::progress::LogProgress;
use super::view::LogView;
use crate::oracle::log_model::{LogEvent, snapshot_of};

/// How long the cache keeps a superseded event for readers that are in the middle of their initial
/// state.
const SUPERSEDED_KEEP_MS: u64 = 60_000;

impl LogView<'_> {
    /// Checks that the events in `progress` show the log as it was at `end`. The error says what is
    /// wrong.
    pub(super) fn check_initial_state(
        self,
        progress: &LogProgress,
        end: Position,
    ) -> Result<(), String> {
        let InitialState { snapshot, history } = progress.initial;
        let mut allowed = Vec::new();
        for key in self.log_model.keys().filter(|key| self.covers(key)) {
            let history_max = self.oracle.plan.config_of(&key.0).cache_events_max;
            // The index of each event is the number of later events that its subject has by now.
            let subject_events =
                self.log_model.subject_events(key).enumerate().skip_while(|(_, it)| it.end > end);
            let snapshot =
                snapshot_of(subject_events.clone().map(|(_, event)| event)).filter(|_| snapshot);
            let snapshot = snapshot.map(|event| (event, self.must_keep_snapshot(event, progress)));
            let history = subject_events.take(history as usize);
            let history = history
                .map(|(later, event)| (event, later < history_max && self.must_be_cached(event)));
            for (event, is_due) in history.chain(snapshot).filter(|(event, _)| self.selects(event))
            {
                if is_due && progress.received.binary_search(&event.end).is_err() {
                    return Err(format!("lacks {event}"));
                }
                allowed.push(event.end);
            }
        }
        allowed.sort_unstable();
        match progress.received.iter().find(|end| allowed.binary_search(end).is_err()) {
            Some(end) => Err(format!("has {}", self.log_model.at(*end))),
            None => Ok(()),
        }
    }

    /// Whether the initial state must include `snapshot`. Neither a restart nor retention allows
    /// the broker to leave it out.
    pub(super) fn must_keep_snapshot(self, snapshot: &LogEvent, progress: &LogProgress) -> bool {
        let Self { log_model, oracle, .. } = self;
        let expiry_ms = oracle.plan.config_of(&snapshot.key.0).snapshot_expiry_ms;
        let has_expired =
            expiry_ms.is_some_and(|ms| snapshot.unix_ms + ms <= oracle.clock.unix_ms_max);
        // A snapshot that is superseded while the initial state is being sent is kept only for a
        // while.
        let is_replaced = snapshot_of(log_model.subject_events(&snapshot.key))
            .is_none_or(|now| now.end > snapshot.end);
        let is_late = snapshot.end <= log_model.trimmed_to
            || progress.requested_at.1 + SUPERSEDED_KEEP_MS <= oracle.now_ms();
        let may_lack = self.options.state.is_partial
            && log_model.evictions.is_evicted(&snapshot.key.0, snapshot.offset);
        !(may_lack || has_expired || (is_replaced && is_late))
    }

    /// Whether the cache must still hold the event, unless later events of its subject have pushed
    /// it out.
    pub(super) fn must_be_cached(self, event: &LogEvent) -> bool {
        let Self { log_model, oracle, .. } = self;
        let config = oracle.plan.config_of(&event.key.0);
        oracle.plan.cache_is_ample(&event.key.0)
            && event.unix_ms + config.cache_expiry_ms > oracle.clock.unix_ms_max
            && event.end > log_model.trimmed_to
            && event.appended > oracle.clock.started
    }
}
