//! What SIGHUP does. The settings and the policy file take effect together or not at all, and the
//! access file and the certificates each on their own.

use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use millrace_core::{Resource, SetId};

use super::lines::RequestSockets;
use super::storage::Storage;
use super::threads::Threads;
use crate::policy::{self, Plan};
use crate::state::ServerState;

/// Reloads everything. `plan` is the one in force, before and afterwards.
pub(super) fn reload(
    state: &ServerState,
    plan: &mut Plan,
    storage: &mut Storage,
    request_sockets: &mut RequestSockets,
    threads: &Threads,
) {
    let mut errors = state.security.reload(&state.settings, &plan.loaded.references);
    errors.extend(state.security.reread_keys().err());
    errors.extend(reload_plan(state, plan, storage, request_sockets, threads).err());
    if errors.is_empty() {
        return tracing::info!("reloaded on SIGHUP");
    }
    state.metrics.reloads_failed.count_shared();
    for error in &errors {
        tracing::error!(error = ?format!("{error:#}"), "cannot reload, so what this file put in force stays");
    }
}

fn reload_plan(
    state: &ServerState,
    old: &mut Plan,
    storage: &mut Storage,
    request_sockets: &mut RequestSockets,
    threads: &Threads,
) -> Result<()> {
    let (loaded, awaiting_restart) = old.loaded.reload()?;
    let new = Plan::of(loaded, policy::machine_bytes())?;
    policy::check_losses(old, &new, |scope| {
        let table = storage.sets.tables.iter().find(|(own, _)| Some(own) == scope);
        storage.open[&table.map_or(SetId::DEFAULT, |(_, id)| *id)].usage()
    })?;
    let lines = request_sockets.open_lines(&new.multicast, &state.metrics.multicast)?;
    storage.apply(new.policies(storage.logs, state.broker.config.instance_id), threads)?;
    *request_sockets = lines.start(threads);
    apply_limits(state, &new);
    // The shards take over the bandwidth caps in their next turn.
    threads.mailboxes.iter().for_each(|mailbox| mailbox.waker().wake());

    new.changes_from(old).iter().for_each(|change| tracing::info!("{change}"));
    if new.memory.to_string() != old.memory.to_string() {
        tracing::info!("{}", new.memory);
    }
    for warning in new.loaded.warnings.iter().filter(|it| !old.loaded.warnings.contains(it)) {
        tracing::warn!("{warning}");
    }
    for key in awaiting_restart {
        tracing::warn!("{key} has changed, but takes effect only at a restart");
    }
    *old = new;
    Ok(())
}

/// Applies the limits that belong to no set of logs. None takes away what a client already holds.
fn apply_limits(state: &ServerState, plan: &Plan) {
    let (settings, accounts) = (&plan.loaded.settings, &state.broker.accounts);
    accounts.set_limit(Resource::Memory, plan.memory.clients);
    accounts.set_limit(Resource::Topics, settings.topics_max as u64);
    accounts.set_limit(Resource::Subscriptions, settings.subscriptions_max as u64);
    state.frontend_config.connection_feeds_max.store(settings.connection_feeds_max, Relaxed);
    state.limits.set(plan);
}
