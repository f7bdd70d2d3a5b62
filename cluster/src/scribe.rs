//! Writes down how far the groups have come, and lets the stores go on only while that works.
//!
//! Each round that has written all progress extends the stores' mandate, never beyond the lease. An
//! instance that dies or is cut off has therefore taken acks for at most [`MANDATE`] that its heir does
//! not know of, and has stopped before there is an heir.

use std::collections::HashMap;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use millrace_core::Name;
use millrace_core::cluster::{GroupKey, GroupPosition, GroupQuery, Instruction};

use super::custody::Chore;
use super::{Instance, keys, lock};

const ROUND: Duration = Duration::from_millis(500);
const MANDATE: Duration = Duration::from_secs(2);

/// etcd takes 128 operations and 1.5 MiB at once.
const COMMIT_KEYS_MAX: usize = 100;
const COMMIT_BYTES_MAX: usize = 1 << 20;

/// The stands that have yet to be written. Whoever takes any from the stores holds its lock from before
/// asking, so an older one never overwrites a newer.
#[derive(Default)]
pub(super) struct Pen(HashMap<(GroupKey, Name), GroupPosition>);

impl Pen {
    pub(super) fn note(&mut self, group_positions: Vec<(GroupKey, Name, GroupPosition)>) {
        self.0.extend(
            group_positions
                .into_iter()
                .map(|(key, topic, group_position)| ((key, topic), group_position)),
        );
    }

    pub(super) fn forget(&mut self, key: &GroupKey) {
        self.0.retain(|(other, _), _| other != key);
    }
}

impl Instance {
    /// Goes on until the instance leaves.
    pub(super) fn keep_record(&self) {
        loop {
            let mut pen = lock(&self.pen);
            if self.is_leaving.load(SeqCst) {
                return;
            }
            let began = Instant::now();
            match self.record_progress(&mut pen).and_then(|()| self.lease_end()) {
                Ok(lease_end) => self.host.set_delivery_lease(lease_end.min(began + MANDATE)),
                Err(error) => tracing::debug!("{error:#}"),
            }
            drop(pen);
            thread::sleep(ROUND.saturating_sub(began.elapsed()).max(ROUND / 50));
        }
    }

    /// Fails while any group is held that is no longer this instance's.
    fn lease_end(&self) -> Result<Instant> {
        let session = lock(&self.session).context("there is no lease")?;
        ensure!(
            lock(&self.holdings).values().all(|it| it.lease == Some(session.lease)),
            "a group has yet to be given up"
        );
        Ok(session.renewed + self.config.lease_time())
    }

    pub(super) fn record_progress(&self, pen: &mut Pen) -> Result<()> {
        let mut reports_left = usize::MAX;
        while reports_left > 0 {
            let report = self.instruct(Instruction::GroupQuery(GroupQuery::Report))?;
            reports_left = (reports_left - 1).min(report.reports_left);
            pen.note(report.group_positions);
            report.amended.into_iter().for_each(|key| self.assign(key, Chore::Amend));
        }
        self.write_stands(pen)
    }

    pub(super) fn write_stands(&self, pen: &mut Pen) -> Result<()> {
        while !pen.0.is_empty() {
            let (mut taken, mut fences, mut changes, mut bytes) =
                (Vec::new(), Vec::new(), Vec::new(), 0);
            for (place @ (key, topic), group_position) in pen.0.iter().take(COMMIT_KEYS_MAX) {
                taken.push(place.clone());
                if let Some(fence) = self.fence(key) {
                    let value = serde_json::to_vec(group_position)?;
                    bytes += value.len();
                    fences.push(fence);
                    changes.push(super::meta::Change::Put(
                        keys::group_position(key, topic),
                        value,
                        None,
                    ));
                }
                if bytes >= COMMIT_BYTES_MAX {
                    break;
                }
            }
            if !changes.is_empty() {
                self.commit_as_owner(&fences, &changes)?;
            }
            taken.iter().for_each(|place| _ = pen.0.remove(place));
        }
        Ok(())
    }
}
