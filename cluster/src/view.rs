//! What the meta store says of the cluster, as far as this instance has heard.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use anyhow::{Result, anyhow};
use millrace_core::cluster::{GroupConfig, GroupKey, InstanceId};
use millrace_core::{Name, RateLimit, Topics};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::advice::Advice;
use super::keys::{self, Member};
use super::meta::{Entry, Revision};
use super::{Instance, lock};

const RETRY: Duration = Duration::from_millis(200);

#[derive(Default)]
pub(super) struct View {
    pub(super) revision: Revision,
    /// Otherwise it is as it was when the meta store last answered.
    pub(super) is_current: bool,
    /// Each with when it joined.
    pub(super) members: BTreeMap<InstanceId, (Member, Revision)>,
    pub(super) groups: HashMap<GroupKey, Vec<Name>>,
    /// Each with the revision that fences it.
    pub(super) owners: HashMap<GroupKey, (InstanceId, Revision)>,
    pub(super) limits: HashMap<Name, RateLimit>,
    pub(super) rules: String,
    pub(super) leader: Option<InstanceId>,
    pub(super) advice: Option<Advice>,
    /// By `clientId`.
    pub(super) users: HashMap<Name, Name>,
    by_client: HashMap<Name, HashSet<GroupKey>>,
    /// How many subscriptions each topic or pattern has.
    subscribers: HashMap<Topics, usize>,
}

pub(super) fn hash(key: &GroupKey) -> u64 {
    xxh3_64_with_seed(key.label().as_bytes(), xxh3_64(key.topics.name().as_str().as_bytes()))
}

impl View {
    /// The instances that could own a group, the one that should first. Each instance scores each
    /// group by a hash, so one that comes or goes moves only its own share.
    pub(super) fn candidates(&self, key: &GroupKey) -> Vec<InstanceId> {
        let (hash, able) = (hash(key), self.members.iter().filter(|(_, (member, _))| member.able));
        // Of two with one id, the earlier has been killed and its lease has yet to run out.
        let score = |(instance_id, (member, joined)): (&InstanceId, &(Member, Revision))| {
            (xxh3_64_with_seed(member.id.as_bytes(), hash), *joined, *instance_id)
        };
        let mut scores: Vec<_> = able.map(score).collect();
        scores.sort_unstable();
        scores.into_iter().rev().map(|(.., instance_id)| instance_id).collect()
    }

    pub(super) fn groups_of(&self, client: &Name) -> impl Iterator<Item = &GroupKey> {
        self.by_client.get(client).into_iter().flatten()
    }

    pub(super) fn has_subscribers(&self, topics: &Topics) -> bool {
        self.subscribers.contains_key(topics)
    }

    /// A key that it cannot read is passed over, and so is one that a later version has added.
    fn take_in(&mut self, entries: Vec<Entry>) {
        for entry in entries {
            self.revision = self.revision.max(entry.modified);
            self.apply(&entry).unwrap_or_else(|error| tracing::error!("{error:#}"));
        }
    }

    fn apply(&mut self, entry: &Entry) -> Result<()> {
        let instance_id = |text: String| {
            text.parse::<InstanceId>().map_err(|()| anyhow!("{:?} names no instance", entry.key))
        };
        match &*entry.key {
            key if key.starts_with(keys::MEMBERS) => {
                let instance_id = instance_id(entry.name(keys::MEMBERS)?)?;
                self.members.remove(&instance_id);
                self.members
                    .extend(entry.news()?.map(|member| (instance_id, (member, entry.created))));
            }
            key if key.starts_with(keys::OWNERS) => {
                let key = entry.name(keys::OWNERS)?;
                self.owners.remove(&key);
                self.owners.extend(
                    entry
                        .news()?
                        .map(instance_id)
                        .transpose()?
                        .map(|instance_id| (key, (instance_id, entry.created))),
                );
            }
            key if key.starts_with(keys::LIMITS) => {
                let topic = entry.name(keys::LIMITS)?;
                self.limits.remove(&topic);
                self.limits.extend(entry.news()?.map(|limit| (topic, limit)));
            }
            key if key.starts_with(keys::GROUP_CONFIGS) => {
                self.set_charter(entry.name(keys::GROUP_CONFIGS)?, entry.news()?)
            }
            keys::RULES => self.rules = entry.news()?.unwrap_or_default(),
            keys::LEADER => self.leader = entry.news()?.map(instance_id).transpose()?,
            keys::ADVICE => self.advice = entry.news()?,
            _ => {}
        }
        Ok(())
    }

    fn set_charter(&mut self, key: GroupKey, group_config: Option<GroupConfig>) {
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
            self.users.extend(
                group_config
                    .members
                    .iter()
                    .filter_map(|seat| Some((seat.client.clone(), seat.user.clone()?))),
            );
            let clients: Vec<_> =
                group_config.members.into_iter().map(|seat| seat.client).collect();
            subscribers += clients.len();
            clients.iter().for_each(|client| {
                _ = self.by_client.entry(client.clone()).or_default().insert(key.clone())
            });
            self.groups.insert(key.clone(), clients);
        }
        self.subscribers.extend((subscribers > 0).then_some((key.topics, subscribers)));
    }
}

impl Instance {
    /// On any instance, as far as this one has heard.
    pub fn has_subscribers(&self, topic: Name) -> bool {
        lock(&self.view).has_subscribers(&topic.into())
    }

    /// Keeps the view current, for ever. After any break it reads everything again.
    pub(super) fn watch(&self) {
        loop {
            let Err(error) = self.follow_changes();
            tracing::debug!("{error:#}");
            std::thread::sleep(RETRY);
        }
    }

    fn follow_changes(&self) -> Result<std::convert::Infallible> {
        let (entries, revision) =
            self.meta.list(keys::STATE).inspect_err(|error| self.lose_contact(error))?;
        let mut view = View { revision, is_current: true, ..View::default() };
        view.take_in(entries);
        if !std::mem::replace(&mut *lock(&self.view), view).is_current {
            tracing::info!("the meta store answers");
        }
        self.status.set_fault(None);
        self.view_changed.notify_all();
        loop {
            let after = lock(&self.view).revision;
            self.meta.watch(keys::STATE, after, self.config.lease_time(), &mut |entries| {
                lock(&self.view).take_in(entries);
                self.view_changed.notify_all();
            })?;
        }
    }

    fn lose_contact(&self, error: &anyhow::Error) {
        let fault = format!("{error:#}");
        if self.status.fault().is_none() {
            tracing::error!(?fault, "cannot reach the meta store");
        }
        self.status.set_fault(Some(fault));
        lock(&self.view).is_current = false;
        self.view_changed.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use millrace_core::cluster::GroupName;

    use super::*;

    fn view_of(ids: &[&str]) -> View {
        let member = |id: &&str| Member {
            id: (*id).into(),
            address: String::new(),
            url: String::new(),
            version: String::new(),
            able: true,
        };
        let members = ids.iter().map(|id| (InstanceId(id.as_bytes()[0].into()), (member(id), 1)));
        View { members: members.collect(), ..View::default() }
    }

    #[test]
    fn groups_are_spread_evenly_and_a_loss_moves_only_its_own_to_their_runners_up() {
        let (three, two, mut shares) =
            (view_of(&["a", "b", "c"]), view_of(&["a", "b"]), BTreeMap::new());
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
