//! The open feeds that have yet to follow a change of the policy tables into other logs.
//!
//! No topic that exists changes its log, so a log that is new to a feed has only new events for it, and
//! one that it leaves has none. A feed therefore misses nothing, however late it follows.

use foldhash::HashSet;

use crate::FeedId;

#[derive(Default)]
pub(super) struct Relocations {
    due: Vec<FeedId>,
    /// The feeds that will follow once they are live, and so have a position in every log.
    waiting: HashSet<FeedId>,
}

impl Relocations {
    pub(super) fn begin(&mut self, all: impl Iterator<Item = FeedId>) {
        *self = Self { due: all.collect(), waiting: HashSet::default() };
    }

    pub(super) fn pop(&mut self) -> Option<FeedId> {
        self.due.pop()
    }

    pub(super) fn has_due(&self) -> bool {
        !self.due.is_empty()
    }

    pub(super) fn defer(&mut self, feed: FeedId) {
        self.waiting.insert(feed);
    }

    /// Notes that a feed may have become live, or has been closed.
    pub(super) fn on_progress(&mut self, feed: FeedId) {
        if !self.waiting.is_empty() && self.waiting.remove(&feed) {
            self.due.push(feed);
        }
    }
}
