//! What the core exchanges with a cluster, in which a backend holds the events and a meta store
//! holds the groups.
//!
//! Each group is owned by one instance, where it is an ordinary group in the stores. The
//! [`Relay`](crate::relay::Relay) makes it look local to the client routers of all other instances.
//! The code that drives the relay decides which instance owns a group, and stores each group's
//! [`GroupConfig`] and [`GroupPosition`]s.

mod group_config;
pub(crate) mod progress;

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

pub use self::group_config::{GroupConfig, GroupMember, GroupPosition};
pub use self::progress::GroupProgress;
pub use crate::access::ForwardedIdentity;
pub use crate::api::{GroupKey, GroupName};
pub use crate::ids::InstanceId;
use crate::{EventBuf, Name, RateLimit, Start, Subscription, Topics};

/// A client's request that changes the state that the instances share.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[expect(missing_docs, reason = "each is the request of that name")]
pub enum ControlRequest {
    Subscribe(Box<Subscription>, ForwardedIdentity),
    Unsubscribe {
        client: Name,
        topics: Option<Topics>,
        #[serde(rename = "passport")]
        identity: ForwardedIdentity,
    },
    Seek {
        client: Name,
        topics: Topics,
        start: Start,
    },
    Limit(Name, Option<RateLimit>),
    Rules(String),
    RemoveGroup(GroupKey),
}

/// A task for this instance's stores. Its result is a [`GroupReport`].
#[derive(Debug)]
pub enum Instruction {
    /// Adds a member to a group that this instance owns, or creates the group.
    Subscribe(Box<Subscription>, ForwardedIdentity),
    /// Removes a client from a group.
    Unsubscribe(Name, Topics, ForwardedIdentity),
    /// Takes ownership of a group, replacing any local group with the same key.
    TakeOwnership(Arc<OwnedGroup>),
    /// Queries the groups that this instance owns.
    GroupQuery(GroupQuery),
    /// Sets a topic's rate limit, or removes it.
    Limit(Name, Option<RateLimit>),
    /// Mirrors topics before their first use.
    Follow(Topics),
    /// Publishes an event that the broker itself has created.
    Publish(Name, EventBuf),
}

/// A query about the groups that the stores own.
#[derive(Clone, Debug)]
pub enum GroupQuery {
    /// Returns a group's config.
    Describe(GroupKey),
    /// Gives up a group, and returns its positions.
    Release(GroupKey),
    /// Returns the positions that have changed since the last report, and the groups whose configs
    /// may have.
    Report,
    /// Returns the groups that are behind.
    Lags,
}

/// A group that this instance takes ownership of, and where the group resumes.
#[derive(Debug)]
pub struct OwnedGroup {
    /// The group's config.
    pub group_config: GroupConfig,
    /// The group's position in each topic for which one is known.
    pub group_positions: BTreeMap<Name, GroupPosition>,
    /// The position in all its other topics.
    pub default_position: GroupPosition,
    /// True if no client requested this, so that there is no client to return an error to.
    pub is_takeover: bool,
}

/// The combined result of an [`Instruction`] from all stores.
#[derive(Debug, Default)]
pub struct GroupReport {
    /// How many subscriptions were removed.
    pub count: usize,
    /// The id of the subscription that was created.
    pub subscription: Option<Uuid>,
    /// The group's config, or `None` if there is no such group.
    pub group_config: Option<GroupConfig>,
    /// A position for each group and topic.
    pub group_positions: Vec<(GroupKey, Name, GroupPosition)>,
    /// The groups whose configs may have changed.
    pub changed_configs: Vec<GroupKey>,
    /// How many more reports it would take to cover all changes.
    pub reports_left: usize,
    /// The lag of each group on each topic.
    pub lags: Vec<Lag>,
}

/// How far a group is behind on one topic.
#[derive(Debug)]
pub struct Lag {
    /// The group.
    pub key: GroupKey,
    /// The topic.
    pub topic: Name,
    /// How many events the group has yet to settle.
    pub events: u64,
    /// How many partitions the topic has.
    pub partitions: usize,
}
