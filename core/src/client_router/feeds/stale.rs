//! Tracks which mirrors are stale: behind their backend, or cut off from it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use crate::{ApiError, ErrorCode, LogId, Millis, Name, Topics};

/// Applying a change visits every feed, and many mirrors change together, so changes are batched.
const APPLY_INTERVAL_MS: u64 = 50;

#[derive(Default)]
pub(super) struct StaleMirrors {
    /// The logs that have reported the backend as unreachable.
    unreachable: BTreeSet<LogId>,
    topics: BTreeSet<Name>,
    /// The patterns that may cover topics which have no mirror yet. Every log reports on each, so
    /// that one is removed only after all logs have reported their new mirrors as stale.
    patterns: BTreeMap<(Name, LogId), Topics>,
    has_changed: bool,
    next_apply_at: Millis,
}

impl StaleMirrors {
    /// Records a log's report about one mirror, a pattern or, without a topic, about the whole backend.
    pub(super) fn set(&mut self, log: LogId, topic: Option<Name>, is_stale: bool) {
        self.has_changed |= match (topic, is_stale) {
            (Some(name), true) if name.is_pattern() => {
                let pattern = Topics::from_key(name.key());
                self.patterns.insert((name, log), pattern).is_none()
            }
            (Some(name), false) if name.is_pattern() => {
                self.patterns.remove(&(name, log)).is_some()
            }
            (Some(topic), true) => self.topics.insert(topic),
            (Some(topic), false) => self.topics.remove(&topic),
            (None, true) => self.unreachable.insert(log),
            (None, false) => self.unreachable.remove(&log),
        };
    }

    /// Whether any of these topics is stale.
    pub(super) fn affects(&self, topics: &Topics) -> bool {
        if !self.unreachable.is_empty() {
            return !topics.name().is_dead_letters();
        }
        if let Some(topic) = topics.single() {
            return self.topics.contains(topic);
        }
        if self.patterns.values().any(|pattern| pattern.intersects(topics)) {
            return true;
        }
        let start = topics.literal_prefix();
        let from = self.topics.range::<str, _>((Bound::Included(start), Bound::Unbounded));
        from.take_while(|topic| topic.key().starts_with(start)).any(|topic| topics.covers(topic))
    }

    /// The error for a snapshot of stale topics.
    pub(super) fn snapshot_error(&self) -> ApiError {
        let message = if self.unreachable.is_empty() {
            "the mirror is behind the backend, so no snapshot would be current"
        } else {
            "the backend is away, so no snapshot would be current"
        };
        ApiError::new(ErrorCode::BackendUnavailable, message)
    }

    /// When to apply the changes to the feeds, if there are any.
    pub(super) fn deadline(&self) -> Option<Millis> {
        self.has_changed.then_some(self.next_apply_at)
    }

    /// Returns true if there are changes that the caller must apply now.
    pub(super) fn take_changes(&mut self, now: Millis) -> bool {
        let is_due = self.deadline().is_some_and(|at| at <= now);
        if is_due {
            self.has_changed = false;
            self.next_apply_at = now.after(APPLY_INTERVAL_MS);
        }
        is_due
    }
}
