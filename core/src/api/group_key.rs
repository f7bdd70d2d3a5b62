//! How a group is named by an operator, and in a cluster's meta store. The serialized names of these
//! types' fields are part of that format.

use serde::{Deserialize, Serialize};

use super::request::{Mode, Subscription};
use crate::{Name, Topics};

/// Identifies a group.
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
