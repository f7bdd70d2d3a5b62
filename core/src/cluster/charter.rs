//! What the meta store keeps of a group. The names of these fields are part of its format.

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::Standing;
use crate::access::View;
use crate::{Filter, Mode, Name, Options, Start, Subscription, Topics};

/// What tells one group from all others.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct GroupKey {
    /// What it follows.
    pub topics: Topics,
    /// Whose it is.
    pub holder: Holder,
}

/// Whose a group is.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Holder {
    /// That of all who subscribe with this `group`.
    Pool(String),
    /// That of one subscriber.
    Client(Name),
}

impl GroupKey {
    /// The group that a subscription is in.
    pub fn of(wanted: &Subscription) -> Self {
        let holder = match wanted.mode {
            Mode::LoadBalance => Holder::Pool(wanted.group.clone()),
            Mode::Broadcast | Mode::Multicast => Holder::Client(wanted.client.clone()),
        };
        Self { topics: wanted.topics.clone(), holder }
    }

    /// The `group`, or else the `clientId`.
    pub fn label(&self) -> &str {
        match &self.holder {
            Holder::Pool(name) => name,
            Holder::Client(client) => client.as_str(),
        }
    }
}

/// All of a group but its progress.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Charter {
    pub(crate) id: u64,
    pub(crate) topics: Topics,
    pub(crate) mode: Mode,
    pub(crate) group: String,
    pub(crate) options: Options,
    pub(crate) filter: Option<Filter>,
    pub(crate) view: Option<View>,
    /// Only a pool may have none, or several.
    pub members: Vec<Seat>,
}

/// A member of a group.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seat {
    /// Its `clientId`.
    pub client: Name,
    pub(crate) subscription: Uuid,
    /// Whose that is, on a broker with access rules.
    pub user: Option<Name>,
}

impl Charter {
    pub(crate) fn key(&self) -> GroupKey {
        let member = self.members.first().filter(|_| self.mode != Mode::LoadBalance);
        let holder = member.map_or_else(
            || Holder::Pool(self.group.clone()),
            |it| Holder::Client(it.client.clone()),
        );
        GroupKey { topics: self.topics.clone(), holder }
    }

    /// Whether a client is a member.
    pub fn seats(&self, client: &Name) -> bool {
        self.members.iter().any(|seat| seat.client == *client)
    }
}

/// Where a group goes on in one topic.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Stand {
    /// Where it has come to.
    At(Standing),
    /// Where it has asked to begin.
    Start(Start),
    /// At the oldest event that its instance holds.
    Oldest,
}
