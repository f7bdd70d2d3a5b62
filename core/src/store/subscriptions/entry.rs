//! A group, with the state that the store keeps for it only in memory.

use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::group::{Extent, Group, GroupId};
use crate::message::Fetch;
use crate::store::topics::TopicId;
use crate::{ApiError, Millis, Name, Stats, Tenant, Topics};

/// Distinguishes the memberships of one client, which may follow a topic through several patterns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct MembershipKey {
    pub(crate) topic: TopicId,
    /// What was subscribed to: the topic itself, or a pattern.
    pub(crate) via: TopicId,
}

impl MembershipKey {
    pub(crate) fn direct(topic: TopicId) -> Self {
        Self { topic, via: topic }
    }

    pub(super) fn forwarding(topic: TopicId) -> Self {
        Self { topic, via: TopicId::MAX }
    }

    /// Whether a client subscribed to this itself, so that the group is stored in full.
    pub(crate) fn is_direct(self) -> bool {
        self.topic == self.via
    }

    pub(crate) fn is_forwarding(self) -> bool {
        self.via == TopicId::MAX
    }
}

/// The id of the group that a pattern group has on one topic.
pub(crate) fn topic_group_id(pattern_group: GroupId, topic: &Name) -> GroupId {
    GroupId(xxh3_64_with_seed(topic.key().as_bytes(), pattern_group.0))
}

/// The id of the group that forwards a topic to the backend.
pub(crate) fn forwarding_group_id(topic: &Name) -> GroupId {
    topic_group_id(GroupId(0), topic)
}

/// The state of a group's one read from the disk.
#[derive(Default)]
pub(super) enum DiskRead {
    #[default]
    Idle,
    /// The fetches wait for the read, since they would otherwise report that there is nothing.
    InProgress(Vec<Fetch>),
    Failed {
        error: ApiError,
        retry_at: Millis,
    },
}

pub(crate) struct GroupEntry {
    group: Group,
    key: MembershipKey,
    disk_read: DiskRead,
    /// When to check again which members are live, and which are idle.
    check_members_at: Millis,
    /// When a member last unsubscribed. An empty group is idle from then on.
    emptied_at: Millis,
    /// What the group has added to the gauge of pending deliveries, or to that of forwarding.
    reported_pending: usize,
    /// The tenant, unless that is the default one, and what the group has added to its backlog.
    tenant: Option<(Arc<Tenant>, u64)>,
}

impl GroupEntry {
    pub(super) fn new(group: Group, key: MembershipKey, tenant: Option<Arc<Tenant>>) -> Self {
        let (disk_read, check_members_at, emptied_at, reported_pending) = Default::default();
        let tenant = tenant.map(|tenant| (tenant, 0));
        Self { group, key, disk_read, check_members_at, emptied_at, reported_pending, tenant }
    }

    pub(crate) fn group(&self) -> &Group {
        &self.group
    }

    pub(crate) fn group_mut(&mut self) -> &mut Group {
        &mut self.group
    }

    pub(crate) fn key(&self) -> MembershipKey {
        self.key
    }

    /// What the group follows, if it is a pattern group.
    pub(super) fn pattern(&self) -> Option<Topics> {
        let name = self.group.topic();
        name.is_pattern().then(|| Topics::from_key(name.key()))
    }

    pub(super) fn tenant(&self) -> Option<&Tenant> {
        self.tenant.as_ref().map(|(tenant, _)| &**tenant)
    }

    pub(super) fn disk_read(&self) -> &DiskRead {
        &self.disk_read
    }

    pub(super) fn disk_read_mut(&mut self) -> &mut DiskRead {
        &mut self.disk_read
    }

    pub(super) fn check_members_at(&self) -> Millis {
        self.check_members_at
    }

    pub(crate) fn set_check_members_at(&mut self, at: Millis) {
        self.check_members_at = at;
    }

    pub(super) fn emptied_at(&self) -> Millis {
        self.emptied_at
    }

    pub(crate) fn set_emptied_at(&mut self, at: Millis) {
        self.emptied_at = at;
    }

    /// When the group next needs a step, if nothing else happens.
    pub(super) fn deadline(&self) -> Millis {
        let read_retry_at = match self.disk_read {
            DiskRead::Failed { retry_at, .. } => Some(retry_at),
            DiskRead::Idle | DiskRead::InProgress(_) => None,
        };
        let deadlines = [self.group.scheduler().deadline(), read_retry_at];
        deadlines.into_iter().flatten().fold(self.check_members_at, Millis::min)
    }

    pub(super) fn update_gauges(&mut self, topic: Extent, stats: &Stats) {
        let (gauge, pending) = match self.key.is_forwarding() {
            true => (&stats.forward_lag, self.group.lag(topic) as usize),
            false => (&stats.pending, self.group.pending()),
        };
        gauge.add(pending.wrapping_sub(std::mem::replace(&mut self.reported_pending, pending)));
        if let Some((tenant, reported)) = &mut self.tenant {
            let bytes = self.group.backlog_bytes(topic);
            tenant.backlog_bytes.add(bytes.wrapping_sub(std::mem::replace(reported, bytes)));
        }
    }

    /// Takes a group that is about to be removed out of the gauges.
    pub(super) fn clear_gauges(&mut self, stats: &Stats) {
        stats.pending.subtract(std::mem::take(&mut self.reported_pending));
        if let Some((tenant, reported)) = &mut self.tenant {
            tenant.backlog_bytes.add(std::mem::take(reported).wrapping_neg());
        }
    }
}
