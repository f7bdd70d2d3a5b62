//! Commits the owned groups' positions to the meta store, and lets the stores deliver only while
//! that succeeds.
//!
//! Each round that has committed every position extends the stores' delivery lease, but never
//! beyond the etcd lease. So an instance that dies or is cut off has accepted acks for at most
//! [`DELIVERY_LEASE`] that the next owner does not know of, and has stopped before there is a next
//! owner.

use std::collections::HashMap;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use millrace_core::Name;
use millrace_core::cluster::{GroupKey, GroupPosition, GroupQuery, Instruction};

use super::meta::Change;
use super::ownership::GroupJob;
use super::{Instance, keys, lock};

const COMMIT_INTERVAL: Duration = Duration::from_millis(500);
const DELIVERY_LEASE: Duration = Duration::from_secs(2);

/// etcd accepts at most 128 operations and 1.5 MiB in one transaction.
const COMMIT_KEYS_MAX: usize = 100;
const COMMIT_BYTES_MAX: usize = 1 << 20;

/// The positions that are not yet committed. A thread locks this before it asks the stores for
/// positions, so an older position never overwrites a newer one.
#[derive(Default)]
pub(super) struct PendingPositions(HashMap<(GroupKey, Name), GroupPosition>);

impl PendingPositions {
    pub(super) fn add(&mut self, group_positions: Vec<(GroupKey, Name, GroupPosition)>) {
        self.0.extend(
            group_positions
                .into_iter()
                .map(|(key, topic, group_position)| ((key, topic), group_position)),
        );
    }

    pub(super) fn remove_group(&mut self, key: &GroupKey) {
        self.0.retain(|(other, _), _| other != key);
    }
}

impl Instance {
    /// Runs until the instance leaves.
    pub(super) fn run_committer(&self) {
        loop {
            let mut positions = lock(&self.positions);
            if self.is_leaving.load(SeqCst) {
                return;
            }
            let started_at = Instant::now();
            match self.commit_positions(&mut positions).and_then(|()| self.lease_end()) {
                Ok(lease_end) => {
                    self.broker.set_delivery_lease(lease_end.min(started_at + DELIVERY_LEASE))
                }
                Err(error) => tracing::debug!("{error:#}"),
            }
            drop(positions);
            thread::sleep(
                COMMIT_INTERVAL.saturating_sub(started_at.elapsed()).max(COMMIT_INTERVAL / 50),
            );
        }
    }

    /// Returns when the etcd lease expires. Fails while the stores still have a group whose claim
    /// is invalid.
    fn lease_end(&self) -> Result<Instant> {
        let session = lock(&self.session).context("there is no lease")?;
        ensure!(
            lock(&self.claims).values().all(|it| it.lease == Some(session.lease)),
            "a lost group is not yet released"
        );
        Ok(session.renewed_at + self.config.lease_ttl())
    }

    pub(super) fn commit_positions(&self, positions: &mut PendingPositions) -> Result<()> {
        let mut reports_left = usize::MAX;
        while reports_left > 0 {
            let report = self.instruct(Instruction::GroupQuery(GroupQuery::Report))?;
            reports_left = (reports_left - 1).min(report.reports_left);
            positions.add(report.group_positions);
            report
                .changed_configs
                .into_iter()
                .for_each(|key| self.queue_job(key, GroupJob::WriteConfig));
        }
        self.write_positions(positions)
    }

    pub(super) fn write_positions(&self, positions: &mut PendingPositions) -> Result<()> {
        while !positions.0.is_empty() {
            let (mut taken, mut fences, mut changes, mut bytes) =
                (Vec::new(), Vec::new(), Vec::new(), 0);
            for (entry @ (key, topic), group_position) in positions.0.iter().take(COMMIT_KEYS_MAX) {
                taken.push(entry.clone());
                if let Some(fence) = self.fence(key) {
                    let value = serde_json::to_vec(group_position)?;
                    bytes += value.len();
                    fences.push(fence);
                    changes.push(Change::Put(keys::group_position(key, topic), value, None));
                }
                if bytes >= COMMIT_BYTES_MAX {
                    break;
                }
            }
            if !changes.is_empty() {
                self.commit_as_owner(&fences, &changes)?;
            }
            taken.iter().for_each(|entry| _ = positions.0.remove(entry));
        }
        Ok(())
    }
}
