//! A group as the meta store holds it. The serialized names of these types' fields are part of that
//! format.

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::GroupProgress;
use crate::access::View;
use crate::api::{GroupKey, GroupName};
use crate::{Filter, Mode, Name, Options, Start, Topics};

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
