//! Gives each table of the policy file a set of logs, and opens their stores.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::{io, thread};

use anyhow::Context;
use millrace_core::{Config, LogId, LogSet, Policy, Scope, SetId, Store};
use millrace_wal::{Directory, Disk, MemoryDisk, SetOwner};

use crate::random;

/// The sets whose logs are open.
pub(super) type OpenSets = BTreeMap<SetId, Arc<LogSet>>;

/// The set of each table: the one that it has in `open` or in the directory, or else a free number.
pub(super) fn assign(
    tables: &[Policy],
    open: &OpenSets,
    directory: Option<&Directory>,
    logs: usize,
) -> anyhow::Result<Vec<(Scope, SetId)>> {
    let stored = Vec::from_iter(directory.into_iter().flat_map(Directory::sets));
    let is_free = |id: &SetId| !open.contains_key(id) && stored.iter().all(|it| *it.0 != id.0);
    let mut free = SetId::for_tables(logs).filter(is_free);
    let assign = |Policy { scope, config }: &Policy| {
        let is_same = |set: &LogSet| {
            set.scope.as_ref() == Some(scope) && set.config.is_in_memory == config.is_in_memory
        };
        let running = open.iter().find(|(_, set)| is_same(set)).map(|(id, _)| *id);
        let stored = stored.iter().find(|(_, it)| !config.is_in_memory && **it == owner(scope));
        let id = running.or(stored.map(|(id, _)| SetId(**id))).or_else(|| free.next());
        let id = id.with_context(|| {
            format!(
                "no set of logs is left for the table for {scope}; a restart without it frees those \
                 of the tables that are gone"
            )
        })?;
        Ok((scope.clone(), id))
    };
    tables.iter().map(assign).collect()
}

fn owner(scope: &Scope) -> SetOwner {
    SetOwner { pattern: scope.text().to_owned(), tenant: scope.tenant().map(str::to_owned) }
}

/// Adds a table's set to the directory, unless it is there or belongs in memory.
pub(super) fn create(
    directory: Option<&mut Directory>,
    id: SetId,
    Policy { scope, config }: &Policy,
) -> anyhow::Result<()> {
    match directory.filter(|it| !config.is_in_memory && !it.sets().contains_key(&id.0)) {
        Some(directory) => Ok(directory.add_set(id.0, owner(scope))?),
        None => Ok(()),
    }
}

/// Recovers the logs of some sets, in the order of their numbers.
pub(super) fn open_stores(
    sets: &OpenSets,
    directory: Option<&Directory>,
    logs: usize,
    shard_cores: &[usize],
) -> anyhow::Result<Vec<Store>> {
    let open = |log: LogId, set: &Arc<LogSet>| {
        let disk: Arc<dyn Disk> = match directory.filter(|_| !set.config.is_in_memory) {
            Some(directory) => Arc::new(directory.disk(log.0.into())),
            None => Arc::new(MemoryDisk),
        };
        Ok(Store::open(log, disk, set, random::number()?)?)
    };
    let open_index = |index: usize| {
        // This puts the logs' memory on their shard's node. If the core is invalid, the shard reports
        // that.
        let _ = millrace_io::pin_to_cores(&[shard_cores[index % shard_cores.len()]]);
        let stores = sets.iter().map(|(id, set)| open(id.log(index, logs), set));
        stores.collect::<anyhow::Result<Vec<_>>>()
    };
    let mut stores = Vec::new();
    thread::scope(|scope| {
        let threads = Vec::from_iter((0..logs).map(|index| scope.spawn(move || open_index(index))));
        for thread in threads {
            stores.extend(thread.join().expect("recovery does not panic")?);
        }
        anyhow::Ok(())
    })?;
    stores.sort_unstable_by_key(Store::id);
    Ok(stores)
}

/// The settings with which to open a set that has lost its table. They keep whatever one of the tables
/// that its topics go to may want.
pub(super) fn config_for_emptying(default: &Config, tables: &[Policy]) -> Config {
    let widen = |wide: Config, Policy { config, .. }: &Policy| Config {
        dedup_window_ms: wide.dedup_window_ms.max(config.dedup_window_ms),
        dedup_bytes: wide.dedup_bytes.max(config.dedup_bytes),
        snapshot_mode: wide.snapshot_mode.max(config.snapshot_mode),
        ..wide
    };
    tables.iter().fold(default.clone(), widen)
}

/// Moves every topic into the set that it belongs in. `stores` are of no use afterwards.
pub(super) fn move_topics(
    mut stores: Vec<Store>,
    sets: &millrace_core::Sets,
    directory: &Directory,
) -> anyhow::Result<()> {
    let logs = directory.logs();
    let stage = |log: LogId| match directory.stage(log.0.into()) {
        Ok(disk) => Ok(Arc::new(disk) as Arc<dyn Disk>),
        Err(error) => Err(io::Error::other(error)),
    };
    // One index at a time, so that the disk needs room only for the copies of that one's logs.
    for index in 0..logs {
        let has_index = |store: &mut Store| usize::from(store.id().0) % logs == index;
        let mut own = Vec::from_iter(stores.extract_if(.., has_index));
        if let Err(error) = millrace_core::move_topics(&mut own, sets, stage, random::number()?) {
            directory.settle_staged()?;
            return Err(error).context("cannot move topics into the logs of their policies");
        }
        drop(own);
        directory.commit_staged()?;
    }
    Ok(())
}
