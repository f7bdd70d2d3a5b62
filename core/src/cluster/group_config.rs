//! A group as the meta store holds it. The serialized names of these types' fields are part of that
//! format.

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::GroupProgress;
use crate::access::View;
use crate::{Filter, Mode, Name, Options, Start, Subscription, Topics};

/// Identifies a group within a cluster.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct GroupKey {
    /// The topic or pattern that the group consumes.
    pub topics: Topics,
    /// The queue group or client that the group belongs to.
    #[serde(rename = "holder")]
    pub name: GroupName,
}

/// Distinguishes the groups that consume the same topics.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum GroupName {
    /// A queue group, shared by all who subscribe with this `group`.
    #[serde(rename = "pool")]
    Queue(String),
    /// The private group of one subscriber.
    Client(Name),
}

impl GroupKey {
    /// The group that a subscription is in.
    pub fn of(subscription: &Subscription) -> Self {
        let name = match subscription.mode {
            Mode::LoadBalance => GroupName::Queue(subscription.group.clone()),
            Mode::Broadcast | Mode::Multicast => GroupName::Client(subscription.client.clone()),
        };
        Self { topics: subscription.topics.clone(), name }
    }

    /// The name to show: the `group` of a queue group, or else the `clientId`.
    pub fn label(&self) -> &str {
        match &self.name {
            GroupName::Queue(name) => name,
            GroupName::Client(client) => client.as_str(),
        }
    }
}

/// Everything about a group except its progress.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GroupConfig {
    pub(crate) id: u64,
    pub(crate) topics: Topics,
    pub(crate) mode: Mode,
    pub(crate) group: String,
    pub(crate) options: Options,
    pub(crate) filter: Option<Filter>,
    pub(crate) view: Option<View>,
    /// A queue group may have any number of members. Any other group has exactly one.
    pub members: Vec<GroupMember>,
}

/// A member of a group.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GroupMember {
    /// The member's `clientId`.
    pub client: Name,
    pub(crate) subscription: Uuid,
    /// The user who owns that `clientId`, on a broker with access rules.
    pub user: Option<Name>,
}

impl GroupConfig {
    pub(crate) fn key(&self) -> GroupKey {
        let member = self.members.first().filter(|_| self.mode != Mode::LoadBalance);
        let name = member.map_or_else(
            || GroupName::Queue(self.group.clone()),
            |it| GroupName::Client(it.client.clone()),
        );
        GroupKey { topics: self.topics.clone(), name }
    }

    /// Whether a client is a member.
    pub fn has_member(&self, client: &Name) -> bool {
        self.members.iter().any(|member| member.client == *client)
    }
}

/// Where a group resumes in one topic.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum GroupPosition {
    /// At its committed progress.
    At(GroupProgress),
    /// At the start that it requested, since it has no progress yet.
    Start(Start),
    /// At the oldest event that its instance holds.
    Oldest,
}
