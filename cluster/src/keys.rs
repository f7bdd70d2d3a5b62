//! The keys in the meta store, and their values, which are JSON. `docs/cluster.md` lists them.
//!
//! The last part of a key is JSON too, so that no key is the start of another.

use anyhow::{Context, Result};
use millrace_core::Name;
use millrace_core::cluster::{GroupKey, InstanceId};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::meta::{Change, Entry, Lease};

/// Every instance watches the keys under this. The others change too often.
pub(super) const STATE: &str = "state/";
pub(super) const MEMBERS: &str = "state/members/";
pub(super) const GROUP_CONFIGS: &str = "state/groups/";
pub(super) const OWNERS: &str = "state/owners/";
pub(super) const LIMITS: &str = "state/limits/";
pub(super) const RULES: &str = "state/rules";
pub(super) const LEADER: &str = "state/leader";
pub(super) const ADVICE: &str = "state/advice";
/// Written with every charter, limit and rule, so that one read tells whether a view has them all.
pub(super) const EDITION: &str = "state/edition";
pub(super) const DEMANDS: &str = "demands/";

/// An instance, as it introduces itself.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Member {
    pub(super) id: String,
    /// Where other instances reach it.
    pub(super) address: String,
    /// Where clients do, or empty.
    pub(super) url: String,
    pub(super) version: String,
    /// It reaches its backend, and so takes groups.
    pub(super) able: bool,
}

fn under(prefix: &str, name: &impl Serialize) -> String {
    format!("{prefix}{}", serde_json::to_string(name).expect("a name is JSON"))
}

pub(super) fn member(instance_id: InstanceId) -> String {
    under(MEMBERS, &instance_id.to_string())
}

pub(super) fn demand(instance_id: InstanceId) -> String {
    under(DEMANDS, &instance_id.to_string())
}

pub(super) fn group_config(key: &GroupKey) -> String {
    under(GROUP_CONFIGS, key)
}

pub(super) fn owner(key: &GroupKey) -> String {
    under(OWNERS, key)
}

pub(super) fn limit(topic: &Name) -> String {
    under(LIMITS, topic)
}

/// A topic follows this.
pub(super) fn group_positions(key: &GroupKey) -> String {
    under("positions/", key)
}

pub(super) fn group_position(key: &GroupKey, topic: &Name) -> String {
    under(&group_positions(key), topic)
}

/// Where the last group to leave a topic had come to.
pub(super) fn floor(topic: &Name) -> String {
    under("floors/", topic)
}

pub(super) fn put(key: impl Into<String>, value: &impl Serialize, lease: Option<Lease>) -> Change {
    Change::Put(key.into(), serde_json::to_vec(value).expect("a value is JSON"), lease)
}

pub(super) fn new_edition() -> Change {
    put(EDITION, &0, None)
}

impl Entry {
    /// What follows `prefix` in its key.
    pub(super) fn name<T: DeserializeOwned>(&self, prefix: &str) -> Result<T> {
        serde_json::from_str(&self.key[prefix.len()..]).with_context(|| self.unreadable())
    }

    pub(super) fn parsed<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_slice(&self.value).with_context(|| self.unreadable())
    }

    /// `None` in the news that it was deleted.
    pub(super) fn news<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        (!self.value.is_empty()).then(|| self.parsed()).transpose()
    }

    fn unreadable(&self) -> String {
        format!("cannot read the key {:?} of the meta store", self.key)
    }
}
