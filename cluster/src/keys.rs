//! The keys in the meta store, and their values, which are JSON. `docs/cluster.md` lists them.
//!
//! The last part of a key is JSON too, so that no key is the start of another.

use anyhow::{Context, Result};
use millrace_core::Name;
use millrace_core::cluster::{GroupKey, InstanceId};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::meta::{Change, Entry, Lease};

/// Every instance watches the keys under this prefix. Keys outside it change too often for that.
pub(super) const STATE: &str = "state/";
pub(super) const MEMBERS: &str = "state/members/";
pub(super) const GROUP_CONFIGS: &str = "state/groups/";
pub(super) const OWNERS: &str = "state/owners/";
pub(super) const LIMITS: &str = "state/limits/";
pub(super) const RULES: &str = "state/rules";
pub(super) const LEADER: &str = "state/leader";
pub(super) const ADVICE: &str = "state/advice";
/// Rewritten with every group config, rate limit and rule, so that one read of its revision shows
/// whether an instance has seen them all.
pub(super) const CONFIG_VERSION: &str = "state/edition";
pub(super) const DEMANDS: &str = "demands/";

/// The value that an instance registers under its member key.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Member {
    pub(super) id: String,
    /// The address at which other instances reach it.
    pub(super) address: String,
    /// The URL at which clients reach it, or empty.
    pub(super) url: String,
    pub(super) version: String,
    /// Whether it reaches its backend. Only then can it own groups.
    #[serde(rename = "able")]
    pub(super) is_backend_up: bool,
}

fn join_key(prefix: &str, name: &impl Serialize) -> String {
    format!("{prefix}{}", serde_json::to_string(name).expect("a name is JSON"))
}

pub(super) fn member(instance_id: InstanceId) -> String {
    join_key(MEMBERS, &instance_id.to_string())
}

pub(super) fn demand(instance_id: InstanceId) -> String {
    join_key(DEMANDS, &instance_id.to_string())
}

pub(super) fn group_config(key: &GroupKey) -> String {
    join_key(GROUP_CONFIGS, key)
}

pub(super) fn owner(key: &GroupKey) -> String {
    join_key(OWNERS, key)
}

pub(super) fn limit(topic: &Name) -> String {
    join_key(LIMITS, topic)
}

/// The prefix of a group's positions, which has one key for each topic.
pub(super) fn group_positions(key: &GroupKey) -> String {
    join_key("positions/", key)
}

pub(super) fn group_position(key: &GroupKey, topic: &Name) -> String {
    join_key(&group_positions(key), topic)
}

/// The key of the ack floor of the last group that left a topic.
pub(super) fn floor(topic: &Name) -> String {
    join_key("floors/", topic)
}

pub(super) fn put(key: impl Into<String>, value: &impl Serialize, lease: Option<Lease>) -> Change {
    Change::Put(key.into(), serde_json::to_vec(value).expect("a value is JSON"), lease)
}

pub(super) fn bump_config_version() -> Change {
    put(CONFIG_VERSION, &0, None)
}

impl Entry {
    /// Parses what follows `prefix` in the key.
    pub(super) fn parse_key<T: DeserializeOwned>(&self, prefix: &str) -> Result<T> {
        serde_json::from_str(&self.key[prefix.len()..]).with_context(|| self.unreadable())
    }

    pub(super) fn parse_value<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_slice(&self.value).with_context(|| self.unreadable())
    }

    /// Parses the value in a watch event, which is `None` if the key was deleted.
    pub(super) fn parse_change<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        (!self.value.is_empty()).then(|| self.parse_value()).transpose()
    }

    fn unreadable(&self) -> String {
        format!("cannot read the key {:?} of the meta store", self.key)
    }
}
