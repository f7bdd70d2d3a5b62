//! Reconciles this instance with the cluster state in etcd after each change.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use millrace_core::cluster::{GroupKey, Instruction};
use millrace_core::{Name, RateLimit, Topics};
use serde_json::json;

use super::ownership::GroupJob;
use super::state::ClusterState;
use super::{Instance, lock};

/// The shortest delay between two rounds. Each round visits every group, so changes are batched.
const ROUND_DELAY_MIN: Duration = Duration::from_millis(20);
/// A round runs at least about this often, even without a change.
const ROUND_DELAY_MAX: Duration = Duration::from_millis(250);

/// The shared settings that this instance has applied.
#[derive(Default)]
pub(super) struct AppliedSettings {
    limits: HashMap<Name, RateLimit>,
    /// `None` until the meta store has been read.
    rules: Option<String>,
}

impl Instance {
    pub(super) fn run_reconciler(self: &Arc<Self>) {
        let mut followed = HashSet::new();
        loop {
            let started_at = Instant::now();
            self.apply_shared_settings();
            let state = lock(&self.state);
            self.connect_to_members(&state);
            let standby = self.reconcile_groups(&state);
            self.publish_status(&state);
            let (revision, elapsed) = (state.revision, started_at.elapsed());
            drop(state);
            for topics in standby.into_iter().filter(|topics| followed.insert(topics.clone())) {
                // The stores never refuse this instruction.
                let _ = self.instruct(Instruction::Follow(topics));
            }
            thread::sleep(ROUND_DELAY_MIN.max(4 * elapsed).min(ROUND_DELAY_MAX));
            let is_same = |state: &mut ClusterState| state.revision == revision;
            drop(self.state_changed.wait_timeout_while(
                lock(&self.state),
                ROUND_DELAY_MAX,
                is_same,
            ));
        }
    }

    /// Queues a reconcile job for each group that is not on the instance where it should be.
    /// Returns the topics of the groups that would move here next, which are mirrored in advance so
    /// that a move is quick.
    fn reconcile_groups(&self, state: &ClusterState) -> HashSet<Topics> {
        let (lease, now, mut standby) = (self.lease(), Instant::now(), HashSet::new());
        let (mut claims, mut reconciling) = (lock(&self.claims), lock(&self.reconciling));
        reconciling.retain(|_, retry_at| retry_at.is_none_or(|until| now < until));
        let mut schedule = |key: &GroupKey| {
            if state.is_current && !reconciling.contains_key(key) {
                reconciling.insert(key.clone(), None);
                self.queue_job(key.clone(), GroupJob::Reconcile);
            }
        };
        for (key, claim) in claims.iter_mut() {
            if state.revision >= claim.revision
                && state.owners.get(key) != Some(&(self.instance_id, claim.revision))
            {
                claim.lease = None;
            }
            let is_invalid = claim.lease.is_none() || claim.lease != lease;
            if is_invalid
                || state
                    .candidates(key)
                    .first()
                    .is_some_and(|preferred| *preferred != self.instance_id)
            {
                schedule(key);
            }
        }
        let is_left_over = |(key, (instance_id, _)): &(&GroupKey, &(_, _))| {
            *instance_id == self.instance_id && !claims.contains_key(*key)
        };
        state.owners.iter().filter(is_left_over).for_each(|(key, _)| schedule(key));
        for key in state.groups.keys().filter(|key| !claims.contains_key(*key)) {
            match state
                .candidates(key)
                .iter()
                .position(|instance_id| *instance_id == self.instance_id)
            {
                Some(0) if !state.owners.contains_key(key) => schedule(key),
                Some(0 | 1) => drop(standby.insert(key.topics.clone())),
                _ => {}
            }
        }
        self.status.stats.groups_owned.set(claims.len() as u64);
        standby
    }

    /// Applies the shared rate limits and rules that have changed.
    pub(super) fn apply_shared_settings(&self) {
        let mut applied = lock(&self.applied);
        let state = lock(&self.state);
        if !state.is_current {
            return;
        }
        let topics = state.limits.keys().chain(applied.limits.keys());
        let changed = topics.filter(|topic| state.limits.get(*topic) != applied.limits.get(*topic));
        let changed: HashMap<_, _> =
            changed.map(|topic| (topic.clone(), state.limits.get(topic).copied())).collect();
        let rules = (applied.rules.as_ref() != Some(&state.rules)).then(|| state.rules.clone());
        drop(state);
        for (topic, limit) in changed {
            if let Err(error) = self.instruct(Instruction::Limit(topic.clone(), limit)) {
                tracing::error!(?topic, %error, "cannot apply a shared rate limit");
            }
            applied.limits.remove(&topic);
            applied.limits.extend(limit.map(|limit| (topic, limit)));
        }
        if let Some(rules) = rules {
            self.broker.apply_rules(&rules);
            self.status.set_rules(applied.rules.insert(rules));
        }
    }

    fn publish_status(&self, state: &ClusterState) {
        let mut groups = HashMap::<_, usize>::new();
        state
            .owners
            .values()
            .for_each(|(instance_id, _)| *groups.entry(*instance_id).or_default() += 1);
        let mut members: Vec<_> = state.members.iter().collect();
        members.sort_by_key(|(_, (member, joined))| (&member.id, joined));
        let members = members.into_iter().map(|(instance_id, (member, _))| {
            json!({
                "id": member.id,
                "address": member.address,
                "url": member.url,
                "version": member.version,
                "self": *instance_id == self.instance_id,
                "leader": state.leader == Some(*instance_id),
                "able": member.is_backend_up,
                "linked": *instance_id == self.instance_id || self.links.is_connected_to(*instance_id),
                "groups": groups.get(instance_id).unwrap_or(&0),
            })
        });
        let unowned = state.groups.keys().filter(|key| !state.owners.contains_key(*key)).count();
        let stats = &self.status.stats;
        stats.members.set(state.members.len() as u64);
        stats.links.set(
            state
                .members
                .keys()
                .filter(|instance_id| self.links.is_connected_to(**instance_id))
                .count() as u64,
        );
        stats.is_leader.set((state.leader == Some(self.instance_id)).into());
        stats.meta_up.set(state.is_current.into());
        stats.groups_unowned.set(unowned as u64);
        stats.desired_instances.set(state.advice.as_ref().map_or(0, |advice| advice.desired));
        self.status.set_summary(json!({
            "instance": self.member.id,
            "leader": state.leader.and_then(|instance_id| state.members.get(&instance_id)).map(|(member, _)| &member.id),
            "members": Vec::from_iter(members),
            "groups": state.groups.len(),
            "unownedGroups": unowned,
            "advice": state.advice,
        }));
    }
}
