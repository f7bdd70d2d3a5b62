//! Puts other policies in force while the broker runs.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use millrace_core::{ChangeReport, ChangeStep, LogSet, Placement, Policies, SetId, Sets, ShardId};

use super::sets::{self, OpenSets};
use super::storage::Storage;
use super::threads::Threads;
use crate::shard::Mail;

/// How long the subscribes that are under way get to finish. New ones wait meanwhile.
const HOLD_TIMEOUT: Duration = Duration::from_secs(5);

impl Storage {
    /// Gives every store its new settings, and adds, removes and reorders tables. Returns when all
    /// shards have them. After an error, the old policies are in force.
    pub(super) fn apply(&mut self, policies: Policies, threads: &Threads) -> anyhow::Result<()> {
        policies.check().map_err(anyhow::Error::msg)?;
        let tables =
            sets::assign(&policies.tables, &self.open, self.directory.as_ref(), self.logs)?;
        if tables != self.sets.tables {
            ensure!(
                threads.placement.adapter().is_none() && threads.placement.relay().is_none(),
                "with a backend, only a restart adds, removes or reorders the tables of the policy file"
            );
            let all = self.sets.tables.iter().chain(&self.sets.retired);
            let retired = all.filter(|set| !tables.contains(set)).cloned().collect();
            let result = self.change_tables(Sets { tables, retired }, &policies, threads);
            take_step(threads, |_| ChangeStep::ReleaseWrites);
            take_step(threads, |_| ChangeStep::ReleaseRequests);
            result?;
        }
        let ids = self.sets.tables.iter().map(|(_, id)| *id);
        let configs = ids.zip(policies.tables.into_iter().map(|table| table.config));
        for (id, config) in configs.chain([(SetId::DEFAULT, policies.default)]) {
            self.open.entry(id).and_modify(|set| *set = set.reconfigured(config));
        }
        take_step(threads, |_| ChangeStep::Reconfigure(Vec::from_iter(self.open.clone())));
        Ok(())
    }

    /// Leaves requests and writes held back, whether it succeeds or not.
    fn change_tables(
        &mut self,
        next: Sets,
        policies: &Policies,
        threads: &Threads,
    ) -> anyhow::Result<()> {
        let (reports, deadline) =
            (send_step(threads, |_| ChangeStep::HoldRequests), Instant::now() + HOLD_TIMEOUT);
        for _ in threads.placement.client_shards() {
            let report = reports.recv_timeout(deadline.saturating_duration_since(Instant::now()));
            report
                .context("a subscribe or unsubscribe is still waiting for the disk; try again")?;
        }

        let placement: Arc<Placement> = Arc::new(threads.placement.switched_to(next.clone()));
        let reports = take_step(threads, |_| ChangeStep::Check(Arc::clone(&placement)));
        if let Some(topic) = reports.iter().find_map(|report| report.moving.as_ref()) {
            let tenant = topic.tenant().map(|it| format!(" of tenant {it:?}")).unwrap_or_default();
            bail!(
                "topic {topic:?}{tenant} would have to move into the logs of another policy; a \
                 restart moves it"
            );
        }

        let mut added = OpenSets::new();
        for ((scope, id), table) in next.tables.iter().zip(&policies.tables) {
            if !self.open.contains_key(id) {
                sets::create(self.directory.as_mut(), *id, table)?;
                let set = LogSet::new(&self.broker, Some(scope.clone()), table.config.clone());
                added.insert(*id, set);
            }
        }
        let mut stores =
            sets::open_stores(&added, self.directory.as_ref(), self.logs, &self.shard_cores)?;
        for (log, groups) in reports.iter().flat_map(|report| &report.pattern_groups) {
            for store in stores.iter_mut().filter(|it| it.id().0 % self.logs as u16 == log.0) {
                store.copy_pattern_groups(groups).context("cannot write to the new logs")?;
            }
        }

        take_step(threads, |shard| {
            let own = stores.extract_if(.., |store| placement.shard_of(store.id()) == shard);
            ChangeStep::Attach(own.collect())
        });
        take_step(threads, |_| ChangeStep::Switch(Arc::clone(&placement)));
        self.open.extend(added);
        self.sets = next;
        Ok(())
    }
}

/// Returns the shards' reports, once all have taken the step.
pub(super) fn take_step(
    threads: &Threads,
    step: impl FnMut(ShardId) -> ChangeStep,
) -> Vec<ChangeReport> {
    send_step(threads, step).into_iter().collect()
}

fn send_step(
    threads: &Threads,
    mut step: impl FnMut(ShardId) -> ChangeStep,
) -> mpsc::Receiver<ChangeReport> {
    let (sender, reports) = mpsc::channel();
    for shard in threads.placement.client_shards() {
        let mail = Mail::Change(Box::new(step(shard)), sender.clone());
        threads.mailboxes[usize::from(shard.0)].post_blocking(mail);
    }
    reports
}
