//! The state of an operator's scan, which is carried in a message from one step to the next.

use std::sync::Arc;

use millrace_wal::{Offset, Position, StoredEvent};

use crate::{Listing, Name, Rows, Tenant};

/// A scan of the unreplayed events of one dead-letter topic, one page per turn.
#[derive(Debug)]
pub(crate) struct DeadLetterScan {
    pub(crate) topic: Name,
    pub(crate) from: Offset,
    pub(crate) hint: Position,
    /// How many more dead letters to list or replay.
    pub(crate) left: usize,
    pub(crate) mode: ScanMode,
}

#[derive(Debug)]
pub(crate) enum ScanMode {
    Browse { dead_letters: Vec<StoredEvent>, bytes: usize },
    Replay { replayed: usize, skipped: usize },
}

impl DeadLetterScan {
    pub(crate) fn browse(topic: &Name, after: Offset, max: usize) -> Box<Self> {
        Self::new(topic, after, max, ScanMode::Browse { dead_letters: Vec::new(), bytes: 0 })
    }

    pub(crate) fn replay(topic: &Name, max: usize) -> Box<Self> {
        Self::new(topic, Offset(0), max, ScanMode::Replay { replayed: 0, skipped: 0 })
    }

    fn new(topic: &Name, after: Offset, left: usize, mode: ScanMode) -> Box<Self> {
        Box::new(Self {
            topic: topic.dead_letters(),
            from: after.next(),
            hint: Position::default(),
            left,
            mode,
        })
    }

    pub(crate) fn pass(&mut self, dead_letter: &StoredEvent) {
        (self.from, self.hint) = (dead_letter.offset().next(), dead_letter.mark().position);
    }
}

#[derive(Debug)]
pub(crate) struct ListScan {
    pub(crate) listing: Listing,
    pub(crate) tenant: Option<Arc<Tenant>>,
    pub(crate) rows: Rows,
}

impl ListScan {
    pub(crate) fn is_about(&self, topic: &Name) -> bool {
        topic.tenant() == self.tenant.as_deref().map(Tenant::name)
            && self.listing.topics.as_ref().is_none_or(|topics| topics.matches(topic.shared()))
    }

    pub(crate) fn is_full(&self) -> bool {
        self.rows.topics.len() + self.rows.subscriptions.len() >= self.listing.max
    }
}
