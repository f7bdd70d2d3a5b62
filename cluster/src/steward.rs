//! Brings this instance into line with the view, whenever that changes.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use millrace_core::cluster::{GroupKey, Instruction};
use millrace_core::{Name, RateLimit, Topics};
use serde_json::json;

use super::custody::Chore;
use super::view::View;
use super::{Instance, lock};

/// Each round goes over every group, so changes are taken together.
const PAUSE: Duration = Duration::from_millis(20);
const IDLE: Duration = Duration::from_millis(250);

/// The shared state that is in force here.
#[derive(Default)]
pub(super) struct Enforced {
    limits: HashMap<Name, RateLimit>,
    /// Absent until the meta store has been heard.
    rules: Option<String>,
}

impl Instance {
    pub(super) fn steward(self: &Arc<Self>) {
        let mut followed = HashSet::new();
        loop {
            let began = Instant::now();
            self.enforce();
            let view = lock(&self.view);
            self.dial_members(&view);
            let standby = self.review_groups(&view);
            self.publish_status(&view);
            let (revision, effort) = (view.revision, began.elapsed());
            drop(view);
            for topics in standby.into_iter().filter(|topics| followed.insert(topics.clone())) {
                // It is never refused.
                let _ = self.instruct(Instruction::Follow(topics));
            }
            thread::sleep(PAUSE.max(4 * effort).min(IDLE));
            let is_same = |view: &mut View| view.revision == revision;
            drop(self.view_changed.wait_timeout_while(lock(&self.view), IDLE, is_same));
        }
    }

    /// Has the lanes settle each group that is not where it should be. Returns the topics of the groups
    /// that would come here next, which are mirrored already so that a move is quick.
    fn review_groups(&self, view: &View) -> HashSet<Topics> {
        let (lease, now, mut standby) = (self.lease(), Instant::now(), HashSet::new());
        let (mut holdings, mut settling) = (lock(&self.holdings), lock(&self.settling));
        settling.retain(|_, rests_until| rests_until.is_none_or(|until| now < until));
        let mut settle = |key: &GroupKey| {
            if view.is_current && !settling.contains_key(key) {
                settling.insert(key.clone(), None);
                self.assign(key.clone(), Chore::Settle);
            }
        };
        for (key, holding) in holdings.iter_mut() {
            if view.revision >= holding.revision
                && view.owners.get(key) != Some(&(self.instance_id, holding.revision))
            {
                holding.lease = None;
            }
            let is_void = holding.lease.is_none() || holding.lease != lease;
            if is_void
                || view.candidates(key).first().is_some_and(|first| *first != self.instance_id)
            {
                settle(key);
            }
        }
        let is_left_over = |(key, (instance_id, _)): &(&GroupKey, &(_, _))| {
            *instance_id == self.instance_id && !holdings.contains_key(*key)
        };
        view.owners.iter().filter(is_left_over).for_each(|(key, _)| settle(key));
        for key in view.groups.keys().filter(|key| !holdings.contains_key(*key)) {
            match view
                .candidates(key)
                .iter()
                .position(|instance_id| *instance_id == self.instance_id)
            {
                Some(0) if !view.owners.contains_key(key) => settle(key),
                Some(0 | 1) => drop(standby.insert(key.topics.clone())),
                _ => {}
            }
        }
        self.status.stats.groups_owned.set(holdings.len() as u64);
        standby
    }

    /// Puts the shared rate limits and rules in force.
    pub(super) fn enforce(&self) {
        let mut enforced = lock(&self.enforced);
        let view = lock(&self.view);
        if !view.is_current {
            return;
        }
        let topics = view.limits.keys().chain(enforced.limits.keys());
        let changed = topics.filter(|topic| view.limits.get(*topic) != enforced.limits.get(*topic));
        let changed: HashMap<_, _> =
            changed.map(|topic| (topic.clone(), view.limits.get(topic).copied())).collect();
        let rules = (enforced.rules.as_ref() != Some(&view.rules)).then(|| view.rules.clone());
        drop(view);
        for (topic, limit) in changed {
            if let Err(refusal) = self.instruct(Instruction::Limit(topic.clone(), limit)) {
                tracing::error!(?topic, %refusal, "cannot put a shared rate limit in force");
            }
            enforced.limits.remove(&topic);
            enforced.limits.extend(limit.map(|limit| (topic, limit)));
        }
        if let Some(rules) = rules {
            self.host.apply_rules(&rules);
            self.status.set_rules(enforced.rules.insert(rules));
        }
    }

    fn publish_status(&self, view: &View) {
        let mut groups = HashMap::<_, usize>::new();
        view.owners
            .values()
            .for_each(|(instance_id, _)| *groups.entry(*instance_id).or_default() += 1);
        let mut members: Vec<_> = view.members.iter().collect();
        members.sort_by_key(|(_, (member, joined))| (&member.id, joined));
        let members = members.into_iter().map(|(instance_id, (member, _))| {
            json!({
                "id": member.id,
                "address": member.address,
                "url": member.url,
                "version": member.version,
                "self": *instance_id == self.instance_id,
                "leader": view.leader == Some(*instance_id),
                "able": member.able,
                "linked": *instance_id == self.instance_id || self.links.reaches(*instance_id),
                "groups": groups.get(instance_id).unwrap_or(&0),
            })
        });
        let unowned = view.groups.keys().filter(|key| !view.owners.contains_key(*key)).count();
        let stats = &self.status.stats;
        stats.members.set(view.members.len() as u64);
        stats.links.set(
            view.members.keys().filter(|instance_id| self.links.reaches(**instance_id)).count()
                as u64,
        );
        stats.is_leader.set((view.leader == Some(self.instance_id)).into());
        stats.meta_up.set(view.is_current.into());
        stats.groups_unowned.set(unowned as u64);
        stats.desired_instances.set(view.advice.as_ref().map_or(0, |advice| advice.desired));
        self.status.set_summary(json!({
            "instance": self.member.id,
            "leader": view.leader.and_then(|instance_id| view.members.get(&instance_id)).map(|(member, _)| &member.id),
            "members": Vec::from_iter(members),
            "groups": view.groups.len(),
            "unownedGroups": unowned,
            "advice": view.advice,
        }));
    }
}
