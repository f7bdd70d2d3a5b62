//! What a snapshot and a history must hold, and what they may.

use millrace_core::InitialState;
use millrace_wal::Position;

use super::View;
use super::track::Track;
use crate::oracle::journal::{Fact, snapshot_of};

/// How long the cache keeps a replaced event for the readers that are part of the way through.
const GHOST_MS: u64 = 60_000;

impl View<'_> {
    /// Whether all that `track` has received shows the log as it was at `end`, and if not, why.
    pub(super) fn check_preface(self, track: &Track, end: Position) -> Result<(), String> {
        let InitialState { snapshot, history } = track.initial;
        let history_max = self.oracle.plan.config.cache_events_max;
        let mut allowed = Vec::new();
        for key in self.journal.keys().filter(|key| self.covers(key)) {
            // Each with the number of events that have followed it by now.
            let story = self.journal.story(key).enumerate().skip_while(|(_, it)| it.end > end);
            let snapshot = snapshot_of(story.clone().map(|(_, fact)| fact)).filter(|_| snapshot);
            let snapshot = snapshot.map(|fact| (fact, self.keeps(fact, track)));
            let history = story.take(history as usize);
            let history =
                history.map(|(later, fact)| (fact, later < history_max && self.remembers(fact)));
            for (fact, is_due) in history.chain(snapshot).filter(|(fact, _)| self.wants(fact)) {
                if is_due && track.received.binary_search(&fact.end).is_err() {
                    return Err(format!("lacks {fact}"));
                }
                allowed.push(fact.end);
            }
        }
        allowed.sort_unstable();
        match track.received.iter().find(|end| allowed.binary_search(end).is_err()) {
            Some(end) => Err(format!("has {}", self.journal.at(*end))),
            None => Ok(()),
        }
    }

    /// Whether a snapshot has to be in the preface of `track`. Restarts and retention are no excuse.
    pub(super) fn keeps(self, snapshot: &Fact, track: &Track) -> bool {
        let Self { journal, oracle, .. } = self;
        let expiry_ms = oracle.plan.config.snapshot_expiry_ms;
        let has_expired = expiry_ms.is_some_and(|ms| snapshot.unix_ms + ms <= oracle.unix_ms_max);
        // One that was replaced while the preface was being sent is spared only for a while.
        let is_replaced =
            snapshot_of(journal.story(&snapshot.key)).is_none_or(|now| now.end > snapshot.end);
        let is_late =
            snapshot.end <= journal.trimmed_to || track.asked_at.1 + GHOST_MS <= oracle.now.ms;
        let may_lack = self.wish.state.is_partial && snapshot.end <= journal.evicted_through;
        !(may_lack || has_expired || (is_replaced && is_late))
    }

    /// Whether nothing but later events of its subject can have put an event out of the cache.
    pub(super) fn remembers(self, fact: &Fact) -> bool {
        let Self { journal, oracle, .. } = self;
        let config = &oracle.plan.config;
        oracle.plan.cache_is_ample()
            && fact.unix_ms + config.cache_expiry_ms > oracle.unix_ms_max
            && fact.end > journal.trimmed_to
            && fact.appended > oracle.started
    }
}
