//! What the meta store keeps of a group. The names of these fields are part of its format.

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::GroupProgress;
use crate::access::View;
use crate::{Filter, Mode, Name, Options, Start, Subscription, Topics};

/// What tells one group from all others.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct GroupKey {
    /// What it follows.
    pub topics: Topics,
    /// Whose it is.
    #[serde(rename = "holder")]
    pub name: GroupName,
}

/// Whose a group is.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum GroupName {
    /// That of all who subscribe with this `group`.
    #[serde(rename = "pool")]
    Queue(String),
    /// That of one subscriber.
    Client(Name),
}

impl GroupKey {
    /// The group that a subscription is in.
    pub fn of(wanted: &Subscription) -> Self {
        let name = match wanted.mode {
            Mode::LoadBalance => GroupName::Queue(wanted.group.clone()),
            Mode::Broadcast | Mode::Multicast => GroupName::Client(wanted.client.clone()),
        };
        Self { topics: wanted.topics.clone(), name }
    }

    /// The `group`, or else the `clientId`.
    pub fn label(&self) -> &str {
        match &self.name {
            GroupName::Queue(name) => name,
            GroupName::Client(client) => client.as_str(),
        }
    }
}

/// All of a group but its progress.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GroupConfig {
    pub(crate) id: u64,
    pub(crate) topics: Topics,
    pub(crate) mode: Mode,
    pub(crate) group: String,
    pub(crate) options: Options,
    pub(crate) filter: Option<Filter>,
    pub(crate) view: Option<View>,
    /// Only a pool may have none, or several.
    pub members: Vec<GroupMember>,
}

/// A member of a group.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GroupMember {
    /// Its `clientId`.
    pub client: Name,
    pub(crate) subscription: Uuid,
    /// Whose that is, on a broker with access rules.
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
    pub fn seats(&self, client: &Name) -> bool {
        self.members.iter().any(|seat| seat.client == *client)
    }
}

/// Where a group goes on in one topic.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum GroupPosition {
    /// Where it has come to.
    At(GroupProgress),
    /// Where it has asked to begin.
    Start(Start),
    /// At the oldest event that its instance holds.
    Oldest,
}
