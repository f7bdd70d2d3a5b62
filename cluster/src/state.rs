//! This instance's copy of the cluster state in the meta store, which a watch keeps current.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Result, anyhow};
use millrace_core::cluster::{GroupConfig, GroupKey, InstanceId};
use millrace_core::{Name, RateLimit, Topics};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::advice::Advice;
use super::keys::{self, Member};
use super::meta::{Entry, Revision};
use super::{Instance, lock};

const RETRY_DELAY: Duration = Duration::from_millis(200);

#[derive(Default)]
pub(super) struct ClusterState {
    pub(super) revision: Revision,
    /// False while the meta store is unreachable. The state is then as it was at the last response.
    pub(super) is_current: bool,
    /// Each member, with the revision at which it joined.
    pub(super) members: BTreeMap<InstanceId, (Member, Revision)>,
    /// The clients in each group.
    pub(super) groups: HashMap<GroupKey, Vec<Name>>,
    /// Each group's owner, with the create revision of its owner key.
    pub(super) owners: HashMap<GroupKey, (InstanceId, Revision)>,
    pub(super) limits: HashMap<Name, RateLimit>,
    pub(super) rules: String,
    pub(super) leader: Option<InstanceId>,
    pub(super) advice: Option<Advice>,
    /// The user that each `clientId` belongs to.
    pub(super) users: HashMap<Name, Name>,
    by_client: HashMap<Name, HashSet<GroupKey>>,
    /// How many subscriptions each topic or pattern has.
    subscribers: HashMap<Topics, usize>,
}

pub(super) fn hash(key: &GroupKey) -> u64 {
    xxh3_64_with_seed(key.label().as_bytes(), xxh3_64(key.topics.name().as_str().as_bytes()))
}

impl ClusterState {
    /// Returns the instances that could own a group, the preferred one first. This is rendezvous
    /// hashing, so an instance that joins or leaves moves only its own share of the groups.
    pub(super) fn candidates(&self, key: &GroupKey) -> Vec<InstanceId> {
        let hash = hash(key);
        let eligible = self.members.iter().filter(|(_, (member, _))| member.is_backend_up);
        // If two members have the same id, the earlier one was killed and its lease has not yet
        // expired.
        let score = |(instance_id, (member, joined)): (&InstanceId, &(Member, Revision))| {
            (xxh3_64_with_seed(member.id.as_bytes(), hash), *joined, *instance_id)
        };
        let mut scores: Vec<_> = eligible.map(score).collect();
        scores.sort_unstable();
        scores.into_iter().rev().map(|(.., instance_id)| instance_id).collect()
    }

    pub(super) fn groups_of(&self, client: &Name) -> impl Iterator<Item = &GroupKey> {
        self.by_client.get(client).into_iter().flatten()
    }

    pub(super) fn has_subscribers(&self, topics: &Topics) -> bool {
        self.subscribers.contains_key(topics)
    }

    /// Skips a key that cannot be parsed, and one that a later version has added.
    fn apply_all(&mut self, entries: Vec<Entry>) {
        for entry in entries {
            self.revision = self.revision.max(entry.mod_revision);
            self.apply(&entry).unwrap_or_else(|error| tracing::error!("{error:#}"));
        }
    }

    fn apply(&mut self, entry: &Entry) -> Result<()> {
        let instance_id = |text: String| {
            text.parse::<InstanceId>().map_err(|()| anyhow!("{:?} names no instance", entry.key))
        };
        match &*entry.key {
            key if key.starts_with(keys::MEMBERS) => {
                let instance_id = instance_id(entry.parse_key(keys::MEMBERS)?)?;
                self.members.remove(&instance_id);
                if let Some(member) = entry.parse_change()? {
                    self.members.insert(instance_id, (member, entry.create_revision));
                }
            }
            key if key.starts_with(keys::OWNERS) => {
                let key = entry.parse_key(keys::OWNERS)?;
                self.owners.remove(&key);
                if let Some(owner) = entry.parse_change()? {
                    self.owners.insert(key, (instance_id(owner)?, entry.create_revision));
                }
            }
            key if key.starts_with(keys::LIMITS) => {
                let topic = entry.parse_key(keys::LIMITS)?;
                self.limits.remove(&topic);
                self.limits.extend(entry.parse_change()?.map(|limit| (topic, limit)));
            }
            key if key.starts_with(keys::GROUP_CONFIGS) => {
                self.set_group(entry.parse_key(keys::GROUP_CONFIGS)?, entry.parse_change()?)
            }
            keys::RULES => self.rules = entry.parse_change()?.unwrap_or_default(),
            keys::LEADER => self.leader = entry.parse_change()?.map(instance_id).transpose()?,
            keys::ADVICE => self.advice = entry.parse_change()?,
            _ => {}
        }
        Ok(())
    }

    fn set_group(&mut self, key: GroupKey, group_config: Option<GroupConfig>) {
        let mut subscribers = self.subscribers.remove(&key.topics).unwrap_or(0);
        for client in self.groups.remove(&key).unwrap_or_default() {
            subscribers -= 1;
            if self
                .by_client
                .get_mut(&client)
                .is_some_and(|keys| keys.remove(&key) && keys.is_empty())
            {
                self.by_client.remove(&client);
                self.users.remove(&client);
            }
        }
        if let Some(group_config) = group_config {
            let mut clients = Vec::new();
            for member in group_config.members {
                if let Some(user) = member.user {
                    self.users.insert(member.client.clone(), user);
                }
                self.by_client.entry(member.client.clone()).or_default().insert(key.clone());
                clients.push(member.client);
            }
            subscribers += clients.len();
            self.groups.insert(key.clone(), clients);
        }
        self.subscribers.extend((subscribers > 0).then_some((key.topics, subscribers)));
    }
}

impl Instance {
    /// Whether a topic has a subscriber on any instance, as far as this one knows.
    pub fn has_subscribers(&self, topic: Name) -> bool {
        lock(&self.state).has_subscribers(&topic.into())
    }

    /// Keeps the cluster state current, and never returns. After any error it lists all keys again.
    pub(super) fn run_watch(&self) {
        loop {
            let Err(error) = self.list_and_watch();
            tracing::debug!("{error:#}");
            std::thread::sleep(RETRY_DELAY);
        }
    }

    fn list_and_watch(&self) -> Result<Infallible> {
        let (entries, revision) =
            self.meta.list(keys::STATE).inspect_err(|error| self.on_unreachable(error))?;
        let mut state = ClusterState { revision, is_current: true, ..ClusterState::default() };
        state.apply_all(entries);
        if !std::mem::replace(&mut *lock(&self.state), state).is_current {
            tracing::info!("the meta store is reachable");
        }
        self.status.set_error(None);
        self.state_changed.notify_all();
        loop {
            let after = lock(&self.state).revision;
            self.meta.watch(keys::STATE, after, self.config.lease_ttl(), &mut |entries| {
                lock(&self.state).apply_all(entries);
                self.state_changed.notify_all();
            })?;
        }
    }

    fn on_unreachable(&self, error: &anyhow::Error) {
        let message = format!("{error:#}");
        if self.status.error().is_none() {
            tracing::error!(error = ?message, "cannot reach the meta store");
        }
        self.status.set_error(Some(message));
        lock(&self.state).is_current = false;
        self.state_changed.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use millrace_core::cluster::GroupName;

    use super::*;

    fn state_of(ids: &[&str]) -> ClusterState {
        let member = |id: &&str| Member {
            id: (*id).into(),
            address: String::new(),
            url: String::new(),
            version: String::new(),
            is_backend_up: true,
        };
        let members = ids.iter().map(|id| (InstanceId(id.as_bytes()[0].into()), (member(id), 1)));
        ClusterState { members: members.collect(), ..ClusterState::default() }
    }

    #[test]
    fn groups_are_spread_evenly_and_only_those_of_a_lost_member_move() {
        let (three, two, mut shares) =
            (state_of(&["a", "b", "c"]), state_of(&["a", "b"]), BTreeMap::new());
        for number in 0..3000 {
            let key = GroupKey {
                topics: Topics::parse("fx").unwrap(),
                name: GroupName::Queue(format!("g{number}")),
            };
            let mut candidates = three.candidates(&key);
            *shares.entry(candidates[0]).or_insert(0) += 1;
            candidates.retain(|instance_id| *instance_id != InstanceId(b'c'.into()));
            assert_eq!(two.candidates(&key), candidates);
        }
        assert!(
            shares.len() == 3 && shares.values().all(|share| (900..1100).contains(share)),
            "{shares:?}"
        );
    }
}
