//! The topics that refuse publishes at present, for readiness and the metrics.

use std::sync::{Arc, Mutex, Weak};

use crate::{ErrorCode, Name};

/// The most topics that a broker lists.
const LISTED_MAX: usize = 100;

/// A topic that refused a publish, and would refuse it again.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    /// The topic.
    pub topic: Name,
    /// What its publishers get.
    pub code: ErrorCode,
    /// The subscription whose backlog is the cause, if one is.
    pub subscription: Option<String>,
}

/// One log's refusals. They leave the broker's list when this is dropped.
pub(crate) struct LogRefusals(Arc<Mutex<Vec<Refusal>>>);

/// The refusals of all logs. No lock here is on the path of an event.
#[derive(Debug, Default)]
pub struct Refusals(Mutex<Vec<Weak<Mutex<Vec<Refusal>>>>>);

impl Refusals {
    pub(crate) fn add_log(&self) -> LogRefusals {
        let (log, mut logs) =
            (Arc::default(), self.0.lock().expect("nothing panics under the lock"));
        logs.retain(|log| log.strong_count() > 0);
        logs.push(Arc::downgrade(&log));
        LogRefusals(log)
    }

    /// Lists up to a hundred topics, in the order of their keys.
    pub fn list(&self) -> Vec<Refusal> {
        let mut all = Vec::new();
        let logs = self.0.lock().expect("nothing panics under the lock");
        for log in logs.iter().filter_map(Weak::upgrade) {
            let refusals = log.lock().expect("nothing panics under the lock");
            all.extend(refusals.iter().take(LISTED_MAX - all.len()).cloned());
        }
        all.sort_unstable_by(|a, b| a.topic.cmp(&b.topic));
        all
    }
}

impl LogRefusals {
    pub(crate) fn set(&self, refusals: Vec<Refusal>) {
        *self.0.lock().expect("nothing panics under the lock") = refusals;
    }
}
