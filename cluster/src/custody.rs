//! Takes groups on, and hands them over.
//!
//! To own a group is to have made its owner key, which goes with the lease. The revision at which it
//! was made fences every write about the group. All work on one group is done in one *lane*, in order.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use millrace_core::cluster::{
    ControlRequest, GroupConfig, GroupKey, GroupPosition, GroupQuery, Instruction, OwnedGroup,
};
use millrace_core::{Name, Start};

use super::meta::{Change, Lease, Revision};
use super::rulings::Verdict;
use super::{Instance, keys, lock, view};

/// A lane waits while a group's topic is first read from the backend.
pub(super) const LANES: usize = 8;
const REST_AFTER_FAILURE: Duration = Duration::from_secs(1);

/// A group that the stores hold, or are about to.
#[derive(Clone)]
pub(super) struct Holding {
    pub(super) revision: Revision,
    /// Absent once it is known that the meta store and the stores may disagree.
    pub(super) lease: Option<Lease>,
    /// As the meta store has it.
    pub(super) group_config: Option<GroupConfig>,
}

pub(super) enum Chore {
    /// Takes it on or hands it over, as the view then says.
    Settle,
    /// Writes its charter, if the stores have changed that.
    Amend,
    Decide(ControlRequest, Box<dyn FnOnce(Verdict) + Send>),
}

impl Instance {
    pub(super) fn assign(&self, key: GroupKey, chore: Chore) {
        let lane = &self.lanes[view::hash(&key) as usize % LANES];
        lane.send((key, chore)).expect("a lane runs for ever");
    }

    pub(super) fn work(&self, chores: mpsc::Receiver<(GroupKey, Chore)>) {
        for (key, chore) in chores {
            match chore {
                Chore::Decide(control_request, answer) => {
                    answer(self.decide(&key, control_request))
                }
                Chore::Amend => {
                    self.write_charter(&key).unwrap_or_else(|error| tracing::debug!("{error:#}"))
                }
                Chore::Settle => {
                    let outcome = self.settle(&key).inspect_err(|error| {
                        tracing::warn!(topic = ?key.topics.name(), group = ?key.label(), error = ?format!("{error:#}"), "cannot move a group");
                    });
                    let rest = if outcome.is_ok() { Duration::ZERO } else { REST_AFTER_FAILURE };
                    lock(&self.settling).insert(key, Some(Instant::now() + rest));
                    self.view_changed.notify_all();
                }
            }
        }
    }

    /// Absent unless the group is held, and still this instance's.
    pub(super) fn holding(&self, key: &GroupKey) -> Option<Holding> {
        let lease = self.lease();
        lock(&self.holdings).get(key).filter(|it| it.lease.is_some() && it.lease == lease).cloned()
    }

    pub(super) fn fence(&self, key: &GroupKey) -> Option<(String, Revision)> {
        let lease = self.lease();
        let revision = lock(&self.holdings)
            .get(key)
            .filter(|it| it.lease.is_some() && it.lease == lease)?
            .revision;
        Some((keys::owner(key), revision))
    }

    pub(super) fn commit_as_owner(
        &self,
        fences: &[(String, Revision)],
        changes: &[Change],
    ) -> Result<()> {
        if self.meta.commit(fences, changes)?.is_none() {
            self.status.stats.writes_fenced.count_shared();
            bail!("a group has another owner by now");
        }
        Ok(())
    }

    fn settle(&self, key: &GroupKey) -> Result<()> {
        self.drop_if_void(key)?;
        let view = lock(&self.view);
        let (first, owner) = (view.candidates(key).first().copied(), view.owners.get(key).copied());
        let is_wanted = first == Some(self.instance_id) && view.groups.contains_key(key);
        drop(view);
        match (self.holding(key), owner) {
            (Some(_), _) if first.is_some_and(|first| first != self.instance_id) => {
                self.hand_over(key)
            }
            (Some(_), _) => Ok(()),
            (None, _) if is_wanted => self.take_on(key).and_then(|_| self.write_charter(key)),
            // A claim that had timed out, or a hand-over that had.
            (None, Some((instance_id, revision))) if instance_id == self.instance_id => self
                .meta
                .commit(&[(keys::owner(key), revision)], &[Change::Delete(keys::owner(key))])
                .map(drop),
            (None, _) => Ok(()),
        }
    }

    /// Returns false if the group has another owner. One that has no charter is held empty.
    pub(super) fn take_on(&self, key: &GroupKey) -> Result<bool> {
        let lease = self
            .lease()
            .filter(|_| !self.is_leaving.load(SeqCst))
            .context("this instance is no member")?;
        let earlier = match lock(&self.view).owners.get(key) {
            Some(&(instance_id, revision)) if instance_id == self.instance_id => Some(revision),
            Some(_) => return Ok(false),
            None => None,
        };
        // An earlier claim goes first, so that writes which are still under way for it are fenced.
        if let Some(revision) = earlier {
            self.meta
                .commit(&[(keys::owner(key), revision)], &[Change::Delete(keys::owner(key))])?;
        }
        let claim = keys::put(keys::owner(key), &self.instance_id.to_string(), Some(lease));
        let Some(revision) = self.meta.commit(&[(keys::owner(key), 0)], &[claim])? else {
            return Ok(false);
        };
        let group_config = self.read(&keys::group_config(key))?;
        lock(&self.holdings).insert(
            key.clone(),
            Holding { revision, lease: Some(lease), group_config: group_config.clone() },
        );
        self.voiding_on_error(key, || match group_config {
            Some(group_config) => self.adopt_where_it_stood(key, group_config),
            // A subscribe that was cut short may have left some.
            None => self.commit_as_owner(
                &[(keys::owner(key), revision)],
                &[Change::Delete(keys::group_positions(key))],
            ),
        })?;
        Ok(true)
    }

    fn adopt_where_it_stood(&self, key: &GroupKey, group_config: GroupConfig) -> Result<()> {
        let prefix = keys::group_positions(key);
        let group_position =
            |entry: &super::meta::Entry| Ok((entry.name::<Name>(&prefix)?, entry.parsed()?));
        let group_positions =
            self.meta.list(&prefix)?.0.iter().map(group_position).collect::<Result<_>>()?;
        self.instruct(Instruction::TakeOwnership(Arc::new(OwnedGroup {
            group_config,
            group_positions,
            // A topic without a stand has appeared since the last was written.
            otherwise: GroupPosition::Start(Start::Earliest),
            is_takeover: true,
        })))?;
        self.status.stats.groups_adopted.count_shared();
        Ok(())
    }

    /// If `work` fails, the group is let go, and whoever takes it on next starts from the meta store.
    pub(super) fn voiding_on_error<T>(
        &self,
        key: &GroupKey,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let outcome = work();
        if outcome.is_err() {
            lock(&self.holdings).entry(key.clone()).and_modify(|holding| holding.lease = None);
            self.drop_if_void(key)?;
        }
        outcome
    }

    pub(super) fn drop_if_void(&self, key: &GroupKey) -> Result<()> {
        let is_held = lock(&self.holdings).contains_key(key);
        if is_held && self.fence(key).is_none() {
            let mut pen = lock(&self.pen);
            self.instruct(Instruction::GroupQuery(GroupQuery::Release(key.clone())))?;
            pen.forget(key);
            lock(&self.holdings).remove(key);
        }
        Ok(())
    }

    fn hand_over(&self, key: &GroupKey) -> Result<()> {
        self.write_charter(key)?;
        let Some(fence) = self.fence(key) else { return Ok(()) };
        self.voiding_on_error(key, || {
            let mut pen = lock(&self.pen);
            pen.note(
                self.instruct(Instruction::GroupQuery(GroupQuery::Release(key.clone())))?
                    .group_positions,
            );
            self.write_stands(&mut pen)?;
            lock(&self.holdings).remove(key);
            self.commit_as_owner(&[fence], &[Change::Delete(keys::owner(key))])
        })
    }

    pub(super) fn describe(&self, key: &GroupKey) -> Result<Option<GroupConfig>> {
        Ok(self.instruct(Instruction::GroupQuery(GroupQuery::Describe(key.clone())))?.group_config)
    }

    /// Has the meta store say what the stores do. A group that they no longer have is removed.
    pub(super) fn write_charter(&self, key: &GroupKey) -> Result<()> {
        let Some(Holding { revision, group_config: written, .. }) = self.holding(key) else {
            return Ok(());
        };
        let fence = [(keys::owner(key), revision)];
        self.voiding_on_error(key, || {
            let Some(group_config) = self.describe(key)? else {
                return self.remove(key, &fence, written.is_some());
            };
            if written.as_ref() != Some(&group_config) {
                self.commit_as_owner(
                    &fence,
                    &[keys::put(keys::group_config(key), &group_config, None), keys::new_edition()],
                )?;
                lock(&self.holdings)
                    .entry(key.clone())
                    .and_modify(|holding| holding.group_config = Some(group_config));
            }
            Ok(())
        })
    }

    fn remove(
        &self,
        key: &GroupKey,
        fence: &[(String, Revision)],
        has_existed: bool,
    ) -> Result<()> {
        let mut changes = [keys::group_config(key), keys::group_positions(key), keys::owner(key)]
            .map(Change::Delete)
            .to_vec();
        changes.push(keys::new_edition());
        if let Some(topic) = key.topics.single().filter(|_| has_existed)
            && let Some(GroupPosition::At(standing)) =
                self.read(&keys::group_position(key, topic))?
        {
            changes.push(keys::put(keys::floor(topic), &standing.floor(), None));
        }
        let mut pen = lock(&self.pen);
        // Under a pattern, some logs may still have it.
        self.instruct(Instruction::GroupQuery(GroupQuery::Release(key.clone())))?;
        pen.forget(key);
        lock(&self.holdings).remove(key);
        drop(pen);
        self.commit_as_owner(fence, &changes)
    }
}
