//! Acquires groups, and hands them over to other instances.
//!
//! An instance owns a group if it created the group's owner key, which is tied to its lease. That
//! key's create revision fences every write about the group. All jobs for one group run on one
//! worker thread, in order.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use millrace_core::cluster::{
    ControlRequest, GroupConfig, GroupKey, GroupPosition, GroupQuery, Instruction, OwnedGroup,
};
use millrace_core::{Name, Start};

use super::control_handler::ControlResult;
use super::meta::{Change, Entry, Lease, Revision};
use super::{Instance, keys, lock, state};

/// There are several workers because one blocks while a group's topic is first read from the
/// backend.
pub(super) const WORKERS: usize = 8;
const RETRY_DELAY: Duration = Duration::from_secs(1);

/// This instance's claim to a group that the stores have, or are about to get.
#[derive(Clone)]
pub(super) struct Claim {
    /// The create revision of the owner key.
    pub(super) revision: Revision,
    /// The lease of the owner key. `None` marks the claim as invalid: the meta store and the stores
    /// may disagree about the group.
    pub(super) lease: Option<Lease>,
    /// The group's config, as last read from or written to the meta store.
    pub(super) group_config: Option<GroupConfig>,
}

pub(super) enum GroupJob {
    /// Acquires the group or hands it over, according to the cluster state when the job runs.
    Reconcile,
    /// Writes the group's config to the meta store, if the stores have changed it.
    WriteConfig,
    /// Handles a control request, and passes the result to the callback.
    HandleRequest(ControlRequest, Box<dyn FnOnce(ControlResult) + Send>),
}

impl Instance {
    pub(super) fn queue_job(&self, key: GroupKey, job: GroupJob) {
        let worker = &self.workers[state::hash(&key) as usize % WORKERS];
        worker.send((key, job)).expect("a worker never ends");
    }

    pub(super) fn run_worker(&self, jobs: mpsc::Receiver<(GroupKey, GroupJob)>) {
        for (key, job) in jobs {
            match job {
                GroupJob::HandleRequest(control_request, respond) => {
                    respond(self.handle_request(&key, control_request))
                }
                GroupJob::WriteConfig => self
                    .write_group_config(&key)
                    .unwrap_or_else(|error| tracing::debug!("{error:#}")),
                GroupJob::Reconcile => {
                    let result = self.reconcile_group(&key).inspect_err(|error| {
                        tracing::warn!(topic = ?key.topics.name(), group = ?key.label(), error = ?format!("{error:#}"), "cannot move a group");
                    });
                    let delay = if result.is_ok() { Duration::ZERO } else { RETRY_DELAY };
                    lock(&self.reconciling).insert(key, Some(Instant::now() + delay));
                    self.state_changed.notify_all();
                }
            }
        }
    }

    /// Returns the claim to a group, if it is valid under the current lease.
    pub(super) fn claim(&self, key: &GroupKey) -> Option<Claim> {
        let lease = self.lease();
        lock(&self.claims).get(key).filter(|it| it.lease.is_some() && it.lease == lease).cloned()
    }

    /// Returns the condition under which writes about a group commit, if its claim is valid.
    pub(super) fn fence(&self, key: &GroupKey) -> Option<(String, Revision)> {
        let lease = self.lease();
        let revision = lock(&self.claims)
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
            bail!("a group has a new owner");
        }
        Ok(())
    }

    fn reconcile_group(&self, key: &GroupKey) -> Result<()> {
        self.release_if_invalid(key)?;
        let state = lock(&self.state);
        let (preferred, owner) =
            (state.candidates(key).first().copied(), state.owners.get(key).copied());
        let is_wanted = preferred == Some(self.instance_id) && state.groups.contains_key(key);
        drop(state);
        match (self.claim(key), owner) {
            (Some(_), _) if preferred.is_some_and(|preferred| preferred != self.instance_id) => {
                self.hand_over(key)
            }
            (Some(_), _) => Ok(()),
            (None, _) if is_wanted => self.acquire(key).and_then(|_| self.write_group_config(key)),
            // The owner key is left over from an acquisition or a handover that timed out.
            (None, Some((owner, revision))) if owner == self.instance_id => self
                .meta
                .commit(&[(keys::owner(key), revision)], &[Change::Delete(keys::owner(key))])
                .map(drop),
            (None, _) => Ok(()),
        }
    }

    /// Returns false if the group has another owner. A group without a config is claimed but stays
    /// empty.
    pub(super) fn acquire(&self, key: &GroupKey) -> Result<bool> {
        let lease = self
            .lease()
            .filter(|_| !self.is_leaving.load(SeqCst))
            .context("this instance is not a member")?;
        let earlier = match lock(&self.state).owners.get(key) {
            Some(&(instance_id, revision)) if instance_id == self.instance_id => Some(revision),
            Some(_) => return Ok(false),
            None => None,
        };
        // Delete an earlier owner key first, so that writes still in flight under it are fenced.
        if let Some(revision) = earlier {
            self.meta
                .commit(&[(keys::owner(key), revision)], &[Change::Delete(keys::owner(key))])?;
        }
        let put_owner = keys::put(keys::owner(key), &self.instance_id.to_string(), Some(lease));
        let Some(revision) = self.meta.commit(&[(keys::owner(key), 0)], &[put_owner])? else {
            return Ok(false);
        };
        let group_config = self.read(&keys::group_config(key))?;
        lock(&self.claims).insert(
            key.clone(),
            Claim { revision, lease: Some(lease), group_config: group_config.clone() },
        );
        self.release_on_error(key, || match group_config {
            Some(group_config) => self.restore_group(key, group_config),
            // An interrupted subscribe may have left positions behind.
            None => self.commit_as_owner(
                &[(keys::owner(key), revision)],
                &[Change::Delete(keys::group_positions(key))],
            ),
        })?;
        Ok(true)
    }

    fn restore_group(&self, key: &GroupKey, group_config: GroupConfig) -> Result<()> {
        let prefix = keys::group_positions(key);
        let group_position =
            |entry: &Entry| Ok((entry.parse_key::<Name>(&prefix)?, entry.parse_value()?));
        let group_positions =
            self.meta.list(&prefix)?.0.iter().map(group_position).collect::<Result<_>>()?;
        self.instruct(Instruction::TakeOwnership(Arc::new(OwnedGroup {
            group_config,
            group_positions,
            // A topic without a position was created after the last commit.
            default_position: GroupPosition::Start(Start::Earliest),
            is_takeover: true,
        })))?;
        self.status.stats.groups_taken_over.count_shared();
        Ok(())
    }

    /// Runs `action`. If that fails the group is released, and its next owner starts from what the
    /// meta store has.
    pub(super) fn release_on_error<T>(
        &self,
        key: &GroupKey,
        action: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let result = action();
        if result.is_err() {
            lock(&self.claims).entry(key.clone()).and_modify(|claim| claim.lease = None);
            self.release_if_invalid(key)?;
        }
        result
    }

    pub(super) fn release_if_invalid(&self, key: &GroupKey) -> Result<()> {
        let is_claimed = lock(&self.claims).contains_key(key);
        if is_claimed && self.fence(key).is_none() {
            let mut positions = lock(&self.positions);
            self.instruct(Instruction::GroupQuery(GroupQuery::Release(key.clone())))?;
            positions.remove_group(key);
            lock(&self.claims).remove(key);
        }
        Ok(())
    }

    fn hand_over(&self, key: &GroupKey) -> Result<()> {
        self.write_group_config(key)?;
        let Some(fence) = self.fence(key) else { return Ok(()) };
        self.release_on_error(key, || {
            let mut positions = lock(&self.positions);
            let released =
                self.instruct(Instruction::GroupQuery(GroupQuery::Release(key.clone())))?;
            positions.add(released.group_positions);
            self.write_positions(&mut positions)?;
            lock(&self.claims).remove(key);
            self.commit_as_owner(&[fence], &[Change::Delete(keys::owner(key))])
        })
    }

    pub(super) fn describe(&self, key: &GroupKey) -> Result<Option<GroupConfig>> {
        Ok(self.instruct(Instruction::GroupQuery(GroupQuery::Describe(key.clone())))?.group_config)
    }

    /// Writes the group's config from the stores to the meta store. A group that the stores no
    /// longer have is removed.
    pub(super) fn write_group_config(&self, key: &GroupKey) -> Result<()> {
        let Some(Claim { revision, group_config: written, .. }) = self.claim(key) else {
            return Ok(());
        };
        let fence = [(keys::owner(key), revision)];
        self.release_on_error(key, || {
            let Some(group_config) = self.describe(key)? else {
                return self.remove(key, &fence, written.is_some());
            };
            if written.as_ref() != Some(&group_config) {
                self.commit_as_owner(
                    &fence,
                    &[
                        keys::put(keys::group_config(key), &group_config, None),
                        keys::bump_config_version(),
                    ],
                )?;
                lock(&self.claims)
                    .entry(key.clone())
                    .and_modify(|claim| claim.group_config = Some(group_config));
            }
            Ok(())
        })
    }

    fn remove(&self, key: &GroupKey, fence: &[(String, Revision)], had_config: bool) -> Result<()> {
        let mut changes = [keys::group_config(key), keys::group_positions(key), keys::owner(key)]
            .map(Change::Delete)
            .to_vec();
        changes.push(keys::bump_config_version());
        if let Some(topic) = key.topics.single().filter(|_| had_config)
            && let Some(GroupPosition::At(progress)) =
                self.read(&keys::group_position(key, topic))?
        {
            changes.push(keys::put(keys::floor(topic), &progress.floor(), None));
        }
        let mut positions = lock(&self.positions);
        // Some logs may still have a part of a pattern group.
        self.instruct(Instruction::GroupQuery(GroupQuery::Release(key.clone())))?;
        positions.remove_group(key);
        lock(&self.claims).remove(key);
        drop(positions);
        self.commit_as_owner(fence, &changes)
    }
}
