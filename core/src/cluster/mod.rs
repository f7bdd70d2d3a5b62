//! An instance's part in a cluster, whose events are in a backend and whose groups are in a meta store.
//!
//! Each group is held by one instance, where it is an ordinary group in the stores. The [`Relay`](crate::relay::Relay) makes
//! it look like one to the edges of all the others. Whoever drives the relay decides which instance
//! that is, and keeps each group's [`GroupConfig`] and [`GroupPosition`]s.

mod group_config;
pub(crate) mod progress;

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

pub use self::group_config::{GroupConfig, GroupKey, GroupMember, GroupName, GroupPosition};
pub use self::progress::GroupProgress;
pub use crate::access::ForwardedIdentity;
pub use crate::ids::InstanceId;
use crate::{EventBuf, Name, RateLimit, Start, Subscription, Topics};

/// A client's request that changes what the instances share.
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
}

/// What this instance's stores are to do. It ends in [`GroupReport`].
#[derive(Debug)]
pub enum Instruction {
    /// Adds a member to a group that is held here, or makes the group.
    Subscribe(Box<Subscription>, ForwardedIdentity),
    /// Takes a client out of one.
    Unsubscribe(Name, Topics, ForwardedIdentity),
    /// Holds a group, in place of any with its key.
    TakeOwnership(Arc<OwnedGroup>),
    /// Something about the groups that are held.
    GroupQuery(GroupQuery),
    /// Sets a topic's rate limit, or removes it.
    Limit(Name, Option<RateLimit>),
    /// Mirrors topics before their first use.
    Follow(Topics),
    /// Publishes an event of the broker's own.
    Publish(Name, EventBuf),
}

/// What the stores are asked about their groups.
#[derive(Clone, Debug)]
pub enum GroupQuery {
    /// Finds its charter.
    Describe(GroupKey),
    /// Lets it go, and finds its stands.
    Release(GroupKey),
    /// Finds the stands and charters that have changed since the last report.
    Report,
    /// Finds the groups that are behind.
    Lags,
}

/// A group, and where it goes on.
#[derive(Debug)]
pub struct OwnedGroup {
    /// The group.
    pub group_config: GroupConfig,
    /// By topic.
    pub group_positions: BTreeMap<Name, GroupPosition>,
    /// For its other topics.
    pub otherwise: GroupPosition,
    /// No client has asked for this, and so none could be told of a refusal.
    pub is_takeover: bool,
}

/// What the stores found, all together.
#[derive(Debug, Default)]
pub struct GroupReport {
    /// How many subscriptions were removed.
    pub count: usize,
    /// The id of one that was made.
    pub subscription: Option<Uuid>,
    /// Absent if there is no such group.
    pub group_config: Option<GroupConfig>,
    /// For each group and topic.
    pub group_positions: Vec<(GroupKey, Name, GroupPosition)>,
    /// The groups whose charters may have changed.
    pub amended: Vec<GroupKey>,
    /// How many more reports it would take to cover all that had changed.
    pub reports_left: usize,
    /// For each group and topic.
    pub lags: Vec<Lag>,
}

/// How far a group is behind on one topic.
#[derive(Debug)]
pub struct Lag {
    /// The group.
    pub key: GroupKey,
    /// The topic.
    pub topic: Name,
    /// What it has yet to settle.
    pub events: u64,
    /// How many the topic has.
    pub partitions: usize,
}
