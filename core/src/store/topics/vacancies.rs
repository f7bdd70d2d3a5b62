//! The catalog's part in removing topics: which to look at, and when an id is free again.

use millrace_wal::record::{RemovedTopics, TopicRemoved};

use super::tombstones::Tombstones;
use super::{Topic, TopicCatalog, TopicId};
use crate::Name;

impl TopicCatalog {
    pub(crate) fn tombstones(&self) -> &Tombstones {
        &self.tombstones
    }

    pub(crate) fn apply_removed_topics(&mut self, record: &RemovedTopics) {
        self.has_deleted = true;
        self.tombstones.restore(record);
    }

    pub(crate) fn apply_topic_removed(&mut self, record: &TopicRemoved) {
        self.has_deleted |= record.through > 0;
        self.tombstones.add(record);
        let Some(id) = self.find(&record.topic) else { return };
        let vacant = Topic::new(Name::vacant(), None);
        let Topic { name, owner, .. } = std::mem::replace(&mut self.topics[id], vacant);
        self.by_key.remove(self.hash(name.key()), id as u32);
        self.owners.remove(&name, &owner);
        self.selectable.remove(&name);
        self.replayed.remove(&id);
        self.rate_limits.remove(&id);
        self.unrecorded.remove(&id);
        self.removed.insert(id);
    }

    /// Has the end of the turn check whether the topic can be removed.
    pub(crate) fn mark_maybe_unused(&mut self, id: TopicId) {
        self.maybe_unused.insert(id);
    }

    pub(crate) fn pop_maybe_unused(&mut self) -> Option<TopicId> {
        self.maybe_unused.pop_first()
    }

    /// How many topics were made since the last call.
    pub(crate) fn take_made_count(&mut self) -> usize {
        std::mem::take(&mut self.made_count)
    }

    /// Gives each id in turn, then `None`, and then begins again.
    pub(crate) fn sweep_next(&mut self) -> Option<TopicId> {
        let id = Some(self.swept_to).filter(|id| *id < self.len());
        self.swept_to = id.map_or(0, |id| id + 1);
        id
    }

    pub(crate) fn first_removed(&self) -> Option<TopicId> {
        self.removed.first().copied()
    }

    pub(crate) fn pop_removed(&mut self, is_free: bool) {
        let ids = if is_free { &mut self.free } else { &mut self.lingering };
        ids.extend(self.removed.pop_first());
    }

    pub(crate) fn retry_removed(&mut self) {
        if self.removed.is_empty() {
            std::mem::swap(&mut self.removed, &mut self.lingering);
        }
    }
}
