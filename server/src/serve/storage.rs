//! Opens the data directory, recovers its logs, and puts every topic into those of its policy.

use std::sync::Arc;

use anyhow::{Context, ensure};
use millrace_core::cluster::InstanceId;
use millrace_core::{Broker, LogId, LogSet, Pattern, Placement, Policies, SetId, Sets, Store};
use millrace_wal::Directory;

use super::sets::{self, OpenSets};
use crate::settings::{self, Settings};

/// The sets of logs of a running broker.
pub(super) struct Storage {
    pub(super) broker: Arc<Broker>,
    /// How many logs each set has.
    pub(super) logs: usize,
    pub(super) sets: Sets,
    pub(super) open: OpenSets,
    /// Holds the lock on the data directory.
    pub(super) directory: Option<Directory>,
    pub(super) shard_cores: Vec<usize>,
}

pub(super) struct Opened {
    pub(super) storage: Storage,
    pub(super) stores: Vec<Store>,
    pub(super) placement: Placement,
}

/// `policies` is given the number of logs in a set, which only the directory knows.
pub(super) fn open(
    settings: &Settings,
    default_logs: usize,
    shard_cores: &[usize],
    instance_id: Option<InstanceId>,
    policies: impl FnOnce(usize) -> anyhow::Result<Policies>,
) -> anyhow::Result<Opened> {
    let wanted = settings.wal_logs.unwrap_or(default_logs);
    let is_on_disk = !matches!(settings.storage, settings::Storage::Memory);
    let mut directory =
        is_on_disk.then(|| Directory::open(&settings.data_dir, wanted)).transpose()?;
    // Offsets in one namespace mean nothing in another.
    let namespace =
        settings.namespace.as_ref().map(|name| format!(" in namespace {name}")).unwrap_or_default();
    // An instance of a cluster drops the subscriptions that it finds in its logs, so it may not use
    // another broker's directory.
    let cluster = if instance_id.is_some() { " in a cluster" } else { "" };
    let backend =
        settings.storage_backend().map(|kind| format!("{}{namespace}{cluster}", kind.name()));
    directory.iter().try_for_each(|directory| directory.bind_backend(backend.as_deref()))?;
    let logs = directory.as_ref().map_or(wanted, Directory::logs);
    if settings.wal_logs.is_some_and(|wanted| wanted != logs) {
        tracing::warn!("millrace.wal.logs applies only to a new directory; this one has {logs}");
    }
    let pin = |(pattern, log): &(String, usize)| {
        ensure!(
            *log < logs,
            "millrace.topic.pins names log {log}, but the logs are 0 to {}",
            logs - 1
        );
        Ok((Pattern::parse("a pattern in millrace.topic.pins", pattern)?, LogId(*log as u16)))
    };
    let pins = settings.topic_pins.iter().map(pin).collect::<anyhow::Result<_>>()?;

    let policies = policies(logs)?;
    policies.check().map_err(anyhow::Error::msg)?;
    let tables = sets::assign(&policies.tables, &OpenSets::new(), directory.as_ref(), logs)?;
    for ((_, id), table) in tables.iter().zip(&policies.tables) {
        sets::create(directory.as_mut(), *id, table)?;
    }
    let sets = Sets { tables, retired: Vec::new() };
    let (open, stores) = loop {
        let (open, stores) = recover(&policies, &sets, directory.as_ref(), shard_cores)?;
        match directory.as_mut().filter(|_| !is_in_order(&open, &stores, &sets)) {
            Some(directory) => put_in_order(&open, stores, &sets, directory)?,
            None => break (open, stores),
        }
    };

    let broker = Arc::clone(&open[&SetId::DEFAULT].broker);
    match &directory {
        Some(_) => {
            tracing::info!(path = %settings.data_dir.display(), bytes = broker.log_bytes(), "opened the data directory")
        }
        None => tracing::info!("events are kept in memory, and lost when the broker stops"),
    }
    let (default, further) = stores.split_at(logs);
    let placement = Placement::new(default.iter().map(Store::topic_names), shard_cores.len(), pins)
        .with_sets(sets.clone(), further.iter().map(|store| (store.id(), store.topic_names())));
    let storage =
        Storage { broker, logs, sets, open, directory, shard_cores: shard_cores.to_vec() };
    Ok(Opened { storage, stores, placement })
}

/// Opens the set of every table and every set of the directory, as those of a new broker.
fn recover(
    Policies { default, tables }: &Policies,
    sets: &Sets,
    directory: Option<&Directory>,
    shard_cores: &[usize],
) -> anyhow::Result<(OpenSets, Vec<Store>)> {
    let (broker, logs) = (Broker::new(default.clone()), default.logs);
    let mut open = OpenSets::from([(SetId::DEFAULT, LogSet::default_of(&broker))]);
    for ((scope, id), table) in sets.tables.iter().zip(tables) {
        open.insert(*id, LogSet::new(&broker, Some(scope.clone()), table.config.clone()));
    }
    for id in directory.into_iter().flat_map(|directory| directory.sets().keys()) {
        let ownerless = || LogSet::new(&broker, None, sets::config_for_emptying(default, tables));
        open.entry(SetId(*id)).or_insert_with(ownerless);
    }
    let mut stores = sets::open_stores(&open, directory, logs, shard_cores)?;
    for index in 0..logs {
        let mut own = Vec::from_iter(stores.iter_mut().skip(index).step_by(logs));
        let groups = if tables.is_empty() { Default::default() } else { own[0].pattern_groups() };
        (own.iter_mut().try_for_each(|store| store.copy_pattern_groups(&groups)))
            .and_then(|()| millrace_core::restore_definitions(&mut own, sets))
            .context("cannot copy subscriptions into the logs of a policy")?;
    }
    Ok((open, stores))
}

fn ownerless(open: &OpenSets) -> impl Iterator<Item = SetId> {
    let is_ownerless =
        |(id, set): &(&SetId, &Arc<LogSet>)| **id != SetId::DEFAULT && set.scope.is_none();
    open.iter().filter(is_ownerless).map(|(id, _)| *id)
}

fn is_in_order(open: &OpenSets, stores: &[Store], sets: &Sets) -> bool {
    ownerless(open).next().is_none()
        && stores.iter().all(|store| store.misplaced_topics(sets).next().is_none())
}

/// Moves the topics that are in the wrong set, and then removes the sets that have no table.
fn put_in_order(
    open: &OpenSets,
    stores: Vec<Store>,
    sets: &Sets,
    directory: &mut Directory,
) -> anyhow::Result<()> {
    let is_in_memory = |id| open[&id].config.is_in_memory;
    stores.iter().try_for_each(|store| store.check_move(sets, is_in_memory))?;
    let topics: usize = stores.iter().map(|store| store.misplaced_topics(sets).count()).sum();
    if topics > 0 {
        tracing::info!(topics, "moving topics into the logs of their policies");
    }
    sets::move_topics(stores, sets, directory)?;
    Ok(ownerless(open).try_for_each(|id| directory.remove_set(id.0))?)
}
