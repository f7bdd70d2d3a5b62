//! The adapter's metrics and health. Only the adapter writes them, and any shard may read them.

use std::sync::{Mutex, MutexGuard};

use crate::BackendError;

millrace_core::metrics! {
    /// The adapter's metrics.
    pub struct Stats {
        /// 1 while the backend answers.
        up: gauge "millrace_backend_up",
        /// Attempts to reach the backend that failed.
        connection_errors: counter "millrace_backend_connection_errors_total",
        /// Events that the backend has confirmed.
        produced: counter "millrace_backend_produced_total",
        /// Events that the backend refused, or did not confirm in time.
        produce_failed: counter "millrace_backend_produce_errors_total",
        /// Dead letters that the backend would never take, and that are therefore only in the log.
        dead_letters_refused: counter "millrace_backend_dead_letters_refused_total",
        /// Topics of the backend that are being read, counting each private mirror.
        tails: gauge "millrace_backend_tails",
        /// Mirrors that are behind the backend, so that their feeds are stale.
        stale_topics: gauge "millrace_backend_stale_topics",
        /// Events read from the backend.
        fetched: counter "millrace_backend_fetched_total",
        /// Records that the backend holds and that have not been read.
        lag: gauge "millrace_backend_lag",
        /// Records skipped because they cannot be converted to an event.
        unreadable: counter "millrace_backend_records_unreadable_total",
        /// Records that the backend dropped before they were read.
        lost: counter "millrace_backend_records_gone_total",
    }
}

/// The state of the backend, for the admin API and the metrics.
#[derive(Debug, Default)]
pub struct Status {
    /// The metrics.
    pub stats: Stats,
    error: Mutex<Option<BackendError>>,
}

impl Status {
    /// Why the backend cannot be reached, if it cannot.
    pub fn error(&self) -> Option<BackendError> {
        self.lock().clone()
    }

    pub(crate) fn set_error(&self, error: Option<BackendError>) {
        self.stats.up.set(error.is_none().into());
        *self.lock() = error;
    }

    fn lock(&self) -> MutexGuard<'_, Option<BackendError>> {
        self.error.lock().expect("nothing panics under the lock")
    }
}
