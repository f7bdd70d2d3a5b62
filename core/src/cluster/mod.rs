//! An instance's part in a cluster, whose events are in a backend and whose groups are in a meta store.
//!
//! Each group is held by one instance, where it is an ordinary group in the stores. The [`Relay`](crate::relay::Relay) makes
//! it look like one to the edges of all the others. Whoever drives the relay decides which instance
//! that is, and keeps each group's [`Charter`] and [`Stand`]s.

mod charter;
pub(crate) mod progress;

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

pub use self::charter::{Charter, GroupKey, Holder, Seat, Stand};
pub use self::progress::Standing;
pub use crate::access::Passport;
pub use crate::ids::Home;
use crate::{Draft, Name, RateLimit, Start, Subscription, Topics};

/// A client's request that changes what the instances share.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[expect(missing_docs, reason = "each is the request of that name")]
pub enum Petition {
    Subscribe(Box<Subscription>, Passport),
    Unsubscribe { client: Name, topics: Option<Topics>, passport: Passport },
    Seek { client: Name, topics: Topics, start: Start },
    Limit(Name, Option<RateLimit>),
    Rules(String),
}

/// What this instance's stores are to do. It ends in [`Findings`].
#[derive(Debug)]
pub enum Instruction {
    /// Adds a member to a group that is held here, or makes the group.
    Subscribe(Box<Subscription>, Passport),
    /// Takes a client out of one.
    Unsubscribe(Name, Topics, Passport),
    /// Holds a group, in place of any with its key.
    Adopt(Arc<Adoption>),
    /// Something about the groups that are held.
    Duty(Duty),
    /// Sets a topic's rate limit, or removes it.
    Limit(Name, Option<RateLimit>),
    /// Mirrors topics before their first use.
    Follow(Topics),
    /// Publishes an event of the broker's own.
    Publish(Name, Draft),
}

/// What the stores are asked about their groups.
#[derive(Clone, Debug)]
pub enum Duty {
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
pub struct Adoption {
    /// The group.
    pub charter: Charter,
    /// By topic.
    pub stands: BTreeMap<Name, Stand>,
    /// For its other topics.
    pub otherwise: Stand,
    /// No client has asked for this, and so none could be told of a refusal.
    pub is_takeover: bool,
}

/// What the stores found, all together.
#[derive(Debug, Default)]
pub struct Findings {
    /// How many subscriptions were removed.
    pub count: usize,
    /// The id of one that was made.
    pub subscription: Option<Uuid>,
    /// Absent if there is no such group.
    pub charter: Option<Charter>,
    /// For each group and topic.
    pub stands: Vec<(GroupKey, Name, Stand)>,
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
