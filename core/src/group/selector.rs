//! Which of its topic's events a group wants.

use millrace_wal::{Offset, StoredEvent};

use super::window::Entry;
use crate::access::View;
use crate::{Filter, Stats};

#[derive(Default)]
pub(super) struct Selector {
    pub(super) filter: Option<Filter>,
    /// Absent if the members may see all of the topic.
    pub(super) view: Option<View>,
    /// The topic's events up to this one were deleted.
    pub(super) deleted_through: Offset,
}

impl Selector {
    pub(super) fn is_everything(&self) -> bool {
        self.filter.is_none() && self.view.is_none()
    }

    pub(super) fn may_see(&self, topic: &str, event: &StoredEvent) -> bool {
        self.view.as_ref().is_none_or(|view| view.allows(topic, event.subject()))
    }

    pub(super) fn accepts(&self, topic: &str, event: &StoredEvent, stats: &Stats) -> bool {
        self.filter.as_ref().is_none_or(|it| it.matches(|name| event.attribute(name), stats))
            && self.may_see(topic, event)
    }

    /// Whether an unsettled event stays after a change. A new filter applies only to those that were
    /// never delivered.
    pub(super) fn keeps(&self, topic: &str, offset: Offset, entry: &Entry, stats: &Stats) -> bool {
        let is_new = entry.attempts == 0 && entry.dead_letter.is_none();
        offset > self.deleted_through
            && (!is_new || entry.event.as_ref().is_none_or(|it| self.accepts(topic, it, stats)))
    }
}
