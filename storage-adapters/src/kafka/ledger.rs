//! The writes that are under way. Each is reported once: when all its events have an outcome, or
//! when it is given up.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use millrace_core::BackendOffset;

use super::Shared;
use crate::{Fault, ProduceId, Report};

/// An event's number among all that were written. It comes back with librdkafka's receipt.
pub(super) type Serial = usize;

pub(super) struct Ledger {
    shared: Arc<Shared>,
    /// By their first event, which is also the order of their deadlines.
    open: Mutex<BTreeMap<Serial, Entry>>,
}

struct Entry {
    id: ProduceId,
    topic: Arc<str>,
    deadline: Instant,
    outcomes: Vec<Option<Result<BackendOffset, Fault>>>,
    missing: usize,
}

impl Ledger {
    pub(super) fn new(shared: Arc<Shared>) -> Self {
        Self { shared, open: Mutex::default() }
    }

    fn entries(&self) -> MutexGuard<'_, BTreeMap<Serial, Entry>> {
        self.open.lock().expect("no holder panics")
    }

    pub(super) fn open(
        &self,
        (id, topic): (ProduceId, Arc<str>),
        first: Serial,
        events: usize,
        deadline: Instant,
    ) {
        let entry = Entry { id, topic, deadline, outcomes: vec![None; events], missing: events };
        self.entries().insert(first, entry);
    }

    pub(super) fn is_open(&self, first: Serial) -> bool {
        self.entries().contains_key(&first)
    }

    /// Does nothing if the event's write was given up.
    pub(super) fn settle(&self, serial: Serial, outcome: Result<BackendOffset, Fault>) {
        let mut entries = self.entries();
        let Some((&first, entry)) = entries.range_mut(..=serial).next_back() else { return };
        let Some(slot @ None) = entry.outcomes.get_mut(serial - first) else { return };
        *slot = Some(outcome);
        entry.missing -= 1;
        if entry.missing == 0
            && let Some(Entry { id, topic, outcomes, .. }) = entries.remove(&first)
        {
            drop(entries);
            self.shared.confirmed.note(topic, outcomes.iter().flatten().flatten());
            (self.shared.report)(Report::Produced(id, outcomes.into_iter().flatten().collect()));
        }
    }

    /// Gives up the writes that are due by then, and returns whether there were any.
    pub(super) fn expire(&self, by: Instant, fault: impl Fn() -> Fault) -> bool {
        let take_due = || {
            let mut entries = self.entries();
            let oldest = entries.first_entry().filter(|it| it.get().deadline <= by)?;
            Some(oldest.remove())
        };
        let mut has_expired = false;
        while let Some(Entry { id, outcomes, .. }) = take_due() {
            let fault = fault();
            let complete = |outcome: Option<_>| outcome.unwrap_or_else(|| Err(fault.clone()));
            (self.shared.report)(Report::Produced(
                id,
                outcomes.into_iter().map(complete).collect(),
            ));
            has_expired = true;
        }
        has_expired
    }
}
