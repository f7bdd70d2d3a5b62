//! Lets groups with a filter sleep through the events that they do not want.
//!
//! A group that has settled everything *dozes*: the topic's events pass it by, at no cost and
//! without becoming its backlog, until the index finds one that it wants. Its own idea of how far it
//! has come is stale meanwhile, so whatever needs that has it catch up first.

use std::collections::BTreeSet;

use super::catalog::{Catalog, TopicId, TopicTable, Tracked};
use crate::group::GroupId;
use crate::selection::FilterIndex;
use crate::{EventBuf, Filter, Stats};

/// The groups of one topic.
#[derive(Default)]
pub(super) struct Groups {
    pub(super) all: BTreeSet<GroupId>,
    /// Those that do not doze.
    pub(super) awake: BTreeSet<GroupId>,
    filtered: FilterIndex<GroupId>,
}

impl Tracked {
    /// Brings a dozing group up to the head of its topic, and lets it doze on.
    pub(super) fn catch_up(&mut self, topics: &TopicTable) {
        if self.is_dozing {
            self.group.skip_to_head(topics[self.seat.topic].extent);
        }
    }

    /// Has a dozing group follow its topic again, from the head.
    pub(super) fn rouse(&mut self, topics: &mut TopicTable) {
        self.catch_up(topics);
        if std::mem::take(&mut self.is_dozing) {
            topics[self.seat.topic].groups_mut().awake.insert(self.group.id());
        }
    }
}

impl Catalog {
    /// Replaces the filter of one group.
    pub(super) fn set_filter(&mut self, id: GroupId, filter: Option<Filter>) {
        let Some(tracked) = self.mark_dirty(id).filter(|it| it.group.filter() != filter.as_ref())
        else {
            return;
        };
        let (old, topic) = (tracked.group.refilter(filter.clone()), tracked.seat.topic);
        let index = &mut self.topics[topic].groups_mut().filtered;
        for (filter, is_listed) in [(old, false), (filter, true)] {
            filter.iter().for_each(|filter| index.set(Some(filter), id, is_listed));
        }
    }

    /// Has a group doze, if it can.
    pub(super) fn let_doze(&mut self, id: GroupId) {
        let tracked = self.groups.get_mut(&id).expect("the group was just stepped");
        let (group, topic) = (&tracked.group, &mut self.topics[tracked.seat.topic]);
        if group.filter().is_some() && !tracked.dirty && group.is_done_with(topic.extent) {
            tracked.is_dozing = true;
            topic.groups_mut().awake.remove(&id);
        }
    }

    /// Rouses the groups that want an event which is about to be appended.
    pub(super) fn rouse_for(&mut self, topic: TopicId, event: &EventBuf, stats: &Stats) {
        let Some(groups) =
            self.topics[topic].groups.as_ref().filter(|it| it.awake.len() < it.all.len())
        else {
            return;
        };
        let mut wanting = Vec::new();
        groups.filtered.gather(event.attributes(), &mut wanting);
        wanting.retain(|id| {
            let tracked = &self.groups[id];
            let wants = |filter: &Filter| filter.matches(|name| event.attribute(name), stats);
            tracked.is_dozing && tracked.group.filter().is_some_and(wants)
        });
        for id in wanting {
            self.groups.get_mut(&id).expect("just found").rouse(&mut self.topics);
        }
    }
}
