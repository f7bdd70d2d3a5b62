//! A reader's options, and a log as that reader sees it.

use millrace_core::StateOptions;

use crate::interest::Interest;
use crate::oracle::Oracle;
use crate::oracle::log_model::{Key, LogEvent, LogModel};

/// The options that a reader sends each time it opens its feed, apart from where to start.
#[derive(Debug)]
pub(crate) struct ReaderOptions {
    pub(crate) interest: Interest,
    pub(crate) conflate: bool,
    pub(crate) interval_ms: u32,
    pub(crate) heartbeat_ms: u32,
    pub(crate) state: StateOptions,
}

impl ReaderOptions {
    pub(super) fn conflates(&self) -> bool {
        self.conflate || self.interval_ms > 0
    }

    pub(super) fn view<'a>(&'a self, log: usize, oracle: &'a Oracle) -> LogView<'a> {
        LogView { options: self, log_model: &oracle.log_models[log], oracle }
    }
}

/// One log, case through one reader's options.
#[derive(Clone, Copy)]
pub(super) struct LogView<'a> {
    pub(super) options: &'a ReaderOptions,
    pub(super) log_model: &'a LogModel,
    pub(super) oracle: &'a Oracle,
}

impl LogView<'_> {
    pub(super) fn covers(self, (topic, subject): &Key) -> bool {
        self.options.interest.covers(topic, subject)
    }

    pub(super) fn selects(self, event: &LogEvent) -> bool {
        self.covers(&event.key) && self.options.interest.filter.passes(&event.colour)
    }
}
