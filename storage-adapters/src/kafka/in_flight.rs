//! The writes in flight. Each is reported exactly once: when all its events have a result, or when
//! it expires.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use millrace_core::BackendOffset;

use super::Shared;
use crate::{BackendError, ProduceId, Report};

/// An event's sequence number among all that were written. librdkafka returns it with the delivery
/// report.
pub(super) type Sequence = usize;

pub(super) struct InFlightWrites {
    shared: Arc<Shared>,
    /// Keyed by the first event's sequence number, which is also the order of the deadlines.
    entries: Mutex<BTreeMap<Sequence, Entry>>,
}

struct Entry {
    id: ProduceId,
    topic: Arc<str>,
    deadline: Instant,
    results: Vec<Option<Result<BackendOffset, BackendError>>>,
    missing: usize,
}

impl InFlightWrites {
    pub(super) fn new(shared: Arc<Shared>) -> Self {
        Self { shared, entries: Mutex::default() }
    }

    fn entries(&self) -> MutexGuard<'_, BTreeMap<Sequence, Entry>> {
        self.entries.lock().expect("no holder panics")
    }

    pub(super) fn insert(
        &self,
        (id, topic): (ProduceId, Arc<str>),
        first: Sequence,
        events: usize,
        deadline: Instant,
    ) {
        let entry = Entry { id, topic, deadline, results: vec![None; events], missing: events };
        self.entries().insert(first, entry);
    }

    pub(super) fn contains(&self, first: Sequence) -> bool {
        self.entries().contains_key(&first)
    }

    /// Records one event's result, and reports its write if that is now complete. Does nothing if
    /// the write has expired.
    pub(super) fn complete(&self, sequence: Sequence, result: Result<BackendOffset, BackendError>) {
        let mut entries = self.entries();
        let Some((&first, entry)) = entries.range_mut(..=sequence).next_back() else { return };
        let Some(slot @ None) = entry.results.get_mut(sequence - first) else { return };
        *slot = Some(result);
        entry.missing -= 1;
        if entry.missing == 0
            && let Some(Entry { id, topic, results, .. }) = entries.remove(&first)
        {
            drop(entries);
            self.shared.recent_writes.record(topic, results.iter().flatten().flatten());
            (self.shared.report)(Report::Produced(id, results.into_iter().flatten().collect()));
        }
    }

    /// Fails the writes whose deadline is at or before `by`, and returns whether there were any.
    pub(super) fn expire(&self, by: Instant, make_error: impl Fn() -> BackendError) -> bool {
        let take_due = || {
            let mut entries = self.entries();
            let oldest = entries.first_entry().filter(|it| it.get().deadline <= by)?;
            Some(oldest.remove())
        };
        let mut has_expired = false;
        while let Some(Entry { id, results, .. }) = take_due() {
            let error = make_error();
            let complete = |result: Option<_>| result.unwrap_or_else(|| Err(error.clone()));
            (self.shared.report)(Report::Produced(id, results.into_iter().map(complete).collect()));
            has_expired = true;
        }
        has_expired
    }
}
