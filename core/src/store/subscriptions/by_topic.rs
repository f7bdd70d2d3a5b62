//! For each topic, the groups that read it.
//!
//! Each group is either in its topic's [`Backlogs`] or parked. A publish looks at no group: it checks
//! the backlogs as a whole, and hands the set of waiting groups to a task that wakes them.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::backlogs::Backlogs;
use super::parked::Parked;
use super::tasks::Priority;
use crate::Tenant;
use crate::group::GroupId;
use crate::store::topics::TopicId;
use crate::tables::ChunkedVec;

/// About what a topic's index takes, with one group in it.
pub(super) const INDEX_BYTES: usize = 480;

#[derive(Default)]
pub(super) struct TopicIndex {
    /// The groups that were subscribed to this topic or pattern itself.
    pub(super) direct: BTreeSet<GroupId>,
    pub(super) backlogs: Backlogs,
    pub(super) parked: Option<Box<Parked>>,
    /// The groups that need a step at the next event, for each [`Priority`].
    waiting: [BTreeSet<GroupId>; 2],
    /// The tenant, unless that is the default one, and what the topic has added to its backlog.
    tenant: Option<(Arc<Tenant>, u64)>,
}

impl TopicIndex {
    pub(super) fn new(tenant: Option<Arc<Tenant>>) -> Box<Self> {
        let mut index = Box::<Self>::default();
        index.tenant = tenant.map(|tenant| (tenant, 0));
        index
    }

    pub(super) fn groups(&self) -> impl Iterator<Item = GroupId> {
        self.backlogs.groups().chain(self.parked.iter().flat_map(|it| it.groups()).copied())
    }

    pub(super) fn waiting_mut(&mut self, priority: Priority) -> &mut BTreeSet<GroupId> {
        &mut self.waiting[priority as usize]
    }

    /// Brings the tenant's quota up to date, for a topic that has had `bytes`.
    pub(super) fn report_backlog(&mut self, bytes: u64) {
        if let Some((tenant, reported)) = &mut self.tenant {
            let sum = self.backlogs.sum(bytes);
            tenant.backlog_bytes.add(sum.wrapping_sub(std::mem::replace(reported, sum)));
        }
    }
}

/// Indexed by topic id. Most topics have no groups.
#[derive(Default)]
pub(super) struct ByTopic(ChunkedVec<Option<Box<TopicIndex>>>);

impl ByTopic {
    pub(super) fn get(&self, topic: TopicId) -> Option<&TopicIndex> {
        self.0.get(topic)?.as_deref()
    }

    pub(super) fn get_mut(&mut self, topic: TopicId) -> Option<&mut TopicIndex> {
        self.0.get_mut(topic)?.as_deref_mut()
    }

    /// The index of a topic that is known to have a group.
    pub(super) fn of_group(&mut self, topic: TopicId) -> &mut TopicIndex {
        self.get_mut(topic).expect("a group's topic has an index")
    }

    pub(super) fn slot(&mut self, topic: TopicId) -> &mut Option<Box<TopicIndex>> {
        self.0.get_or_default(topic)
    }
}
