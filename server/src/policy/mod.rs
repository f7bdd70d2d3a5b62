//! Works out what each set of logs runs with: the broker's settings, the tables of the policy file
//! that replace some of them, and the share of memory that each set gets.

mod entry;
mod file;
mod losses;
mod memory;
mod multicast_table;
mod topic_table;

use std::fmt::Write;
use std::iter;

use anyhow::{Result, anyhow, ensure};
use millrace_core::cluster::InstanceId;
use millrace_core::{Config, Policies, Policy, PolicyValue, Scope, SnapshotMode};
use serde_json::{Value, json};

use self::file::Tables;
pub(crate) use self::losses::check_losses;
pub(crate) use self::memory::machine_bytes;
use self::memory::{Demand, Division, Share, Size};
pub(crate) use self::multicast_table::MulticastTable;
use self::topic_table::Table;
use crate::configs::{self, millis};
use crate::settings::{LoadedSettings, Settings};

/// The most that a table in memory keeps by default. A broker in memory has the same default.
const MEMORY_RETENTION_BYTES: u64 = 256 << 20;

/// The settings and the policy file at one moment, checked as far as that is possible without the
/// data directory.
pub(crate) struct Plan {
    pub(crate) loaded: LoadedSettings,
    pub(crate) memory: Division,
    /// The set of the topics that no table matches, and then that of each table.
    sets: Vec<SetPlan>,
    pub(crate) multicast: Vec<MulticastTable>,
}

struct SetPlan {
    table: Option<Table>,
    config: Config,
}

impl Plan {
    /// Reads the policy file, and adds its warnings to those of the settings.
    pub(crate) fn of(mut loaded: LoadedSettings, machine_bytes: u64) -> Result<Self> {
        let path = loaded.settings.policy_file.clone();
        let tables = path.as_ref().map(|path| file::load(path, &loaded.references)).transpose()?;
        let Tables { topics, multicast } = tables.unwrap_or_default();
        let tables = iter::once(None).chain(topics.into_iter().map(Some));
        let mut sets = Vec::from_iter(tables.map(|table| SetPlan::new(&loaded.settings, table)));

        let demands = Vec::from_iter(sets.iter().map(|set| set.demand(&loaded)));
        let memory = Division::of(
            loaded.settings.memory_max,
            machine_bytes,
            &demands,
            &mut loaded.warnings,
        )?;
        for (set, share) in sets.iter_mut().zip(&memory.shares) {
            set.fit(share, memory.clients, &loaded.settings);
            loaded.warnings.extend(set.warnings(&loaded.settings));
        }
        for table in &multicast {
            ensure!(
                sets[0].config.mirroring.is_none(),
                "{}: a multicast line needs the broker's own log, and a backend stores the topics",
                table.place
            );
            loaded.warnings.extend(table.warnings(&loaded.settings));
        }
        let mut plan = Self { loaded, memory, sets, multicast };
        if let Some(path) = path.as_ref().map(|path| path.display()) {
            plan.policies(1, None).check().map_err(|problem| anyhow!("{path}: {problem}"))?;
            if plan.sets.len() == 1 && plan.multicast.is_empty() {
                plan.loaded.warnings.push(format!("{path} has no [[topic]] table"));
            }
        }
        Ok(plan)
    }

    /// The policies of a broker whose sets have this many logs each.
    pub(crate) fn policies(&self, logs: usize, instance_id: Option<InstanceId>) -> Policies {
        let config = |set: &SetPlan| Config { logs, instance_id, ..set.config.clone() };
        let policy =
            |set: &SetPlan| Some(Policy { scope: set.scope()?.clone(), config: config(set) });
        Policies {
            default: config(&self.sets[0]),
            tables: self.sets.iter().filter_map(policy).collect(),
        }
    }

    /// Renders the settings, the division of memory, and each table with all its values.
    pub(crate) fn render(&self) -> String {
        let mut text = format!("{}\n# {}\n", self.loaded.render(), self.memory);
        let mut write_table = |header, place: &str, keys: &[&str], values: Vec<(&str, Value)>| {
            let lines = values.into_iter().map(|(key, value)| {
                (
                    format!("{key} = {value}"),
                    if keys.contains(&key) { "the table" } else { "left out" },
                )
            });
            text.push('\n');
            for (line, origin) in iter::once((format!("[[{header}]]"), place)).chain(lines) {
                writeln!(text, "{line:<48} # {origin}").expect("writing to a string cannot fail");
            }
        };
        for SetPlan { table, config } in &self.sets {
            let Some(Table { scope, place, keys, .. }) = table else { continue };
            let names = [("match", json!(scope.text())), ("tenant", json!(scope.tenant()))];
            let values =
                names.into_iter().chain(config.policy_values().map(|(key, it)| (key, json!(it))));
            write_table("topic", place, keys, values.filter(|(_, it)| !it.is_null()).collect());
        }
        for table in &self.multicast {
            write_table("multicast", &table.place, &table.keys, table.values().collect());
        }
        text
    }

    /// Describes each policy value that differs from the `earlier` one, and each table that is new
    /// or gone.
    pub(crate) fn changes_from(&self, earlier: &Self) -> Vec<String> {
        let gone = earlier.sets.iter().filter(|set| self.set_like(set).is_none());
        let mut changes = Vec::from_iter(gone.map(|set| format!("{} is gone", set.name())));
        for set in &self.sets {
            let Some(old) = earlier.set_like(set) else {
                changes.push(format!("{} is new", set.name()));
                continue;
            };
            for ((key, old), (_, new)) in
                iter::zip(old.config.policy_values(), set.config.policy_values())
            {
                if let Some((old, new)) = old.zip(new).filter(|(old, new)| old != new) {
                    changes.push(format!("{key} of {} goes from {old} to {new}", set.name()));
                }
            }
        }
        changes
    }

    fn set_like(&self, other: &SetPlan) -> Option<&SetPlan> {
        self.sets.iter().find(|set| set.scope() == other.scope())
    }
}

impl SetPlan {
    /// The sizes in memory are still those that are wanted. [`Self::fit`] gives them their share.
    fn new(settings: &Settings, table: Option<Table>) -> Self {
        let broker = configs::core(settings);
        let Some(it) = &table else { return Self { table, config: broker } };
        let is_in_memory = it.is_in_memory.unwrap_or(broker.is_in_memory);
        let config = Config {
            is_in_memory,
            sync_interval_ms: configs::sync_interval_ms(
                is_in_memory,
                it.sync.unwrap_or(settings.wal_sync),
            ),
            retention_bytes: it.retention_size.unwrap_or(
                match is_in_memory && !broker.is_in_memory {
                    true => broker.retention_bytes.min(MEMORY_RETENTION_BYTES),
                    false => broker.retention_bytes,
                },
            ),
            retention_ms: it.retention_age.map_or(broker.retention_ms, millis),
            snapshot_mode: it.snapshot_mode.unwrap_or(broker.snapshot_mode),
            cache_events_max: it.history.unwrap_or(broker.cache_events_max),
            dedup_window_ms: it.dedup_window.unwrap_or(settings.dedup_window).map(millis),
            ..broker
        };
        Self { table, config }
    }

    fn demand(&self, loaded: &LoadedSettings) -> Demand {
        let config = &self.config;
        let setting = |key: &str| loaded.is_set(key).then(|| key.to_owned());
        let size =
            |is_used, bytes, set_by| if is_used { Size { bytes, set_by } } else { Size::default() };
        let retention_set_by = match &self.table {
            Some(table) if table.retention_size.is_some() => {
                Some(format!("retention_size at {}", table.place))
            }
            // A size that is meant for the disk says nothing about memory.
            _ => setting("millrace.wal.retention.size").filter(|_| loaded.settings.is_in_memory()),
        };
        Demand {
            log: size(config.is_in_memory, config.retention_bytes, retention_set_by),
            history: size(
                config.cache_events_max > 0,
                config.cache_bytes,
                setting("millrace.cache.size"),
            ),
            dedup: size(
                config.dedup_window_ms.is_some(),
                config.dedup_bytes,
                setting("millrace.dedup.size"),
            ),
        }
    }

    fn fit(&mut self, share: &Share, client_bytes: u64, settings: &Settings) {
        let config = &mut self.config;
        if config.is_in_memory {
            config.retention_bytes = share.log;
        }
        (config.cache_bytes, config.dedup_bytes) = (share.history, share.dedup);
        (config.subjects_memory_bytes, config.client_memory_bytes) = (share.subjects, client_bytes);
        let own = self.table.as_ref().and_then(|table| table.snapshot_size);
        let is_smaller =
            self.table.is_some() && config.retention_bytes < settings.wal_retention_size;
        config.snapshot_bytes = own.unwrap_or(match settings.snapshot_size {
            // Snapshots stay in the log, so a size that is meant for a larger one could fill this.
            Some(bytes) if is_smaller => bytes.min(config.retention_bytes / 2),
            Some(bytes) => bytes,
            None => config.retention_bytes / 10,
        });
    }

    fn warnings(&self, settings: &Settings) -> Vec<String> {
        let (Some(table), config) = (&self.table, &self.config) else { return Vec::new() };
        let fills_log = config.snapshot_mode != SnapshotMode::None
            && table.snapshot_size.is_some_and(|bytes| bytes >= config.retention_bytes);
        let retention = PolicyValue::Bytes(config.retention_bytes);
        let problems = [
            (
                config.is_in_memory && table.sync.is_some(),
                "sync does not apply in memory, where a restart loses every event".to_owned(),
            ),
            (
                config.snapshot_mode == SnapshotMode::None && table.snapshot_size.is_some(),
                "snapshot_size does not apply with snapshot = \"none\"".to_owned(),
            ),
            (
                fills_log,
                format!("snapshot_size lets snapshots fill the retention size of {retention}, and publishes are then refused"),
            ),
            (
                table.scope.tenant().is_some() && settings.access_file.is_none(),
                "this table matches nothing, since there are no tenants without millrace.access.file".to_owned(),
            ),
        ];
        let found = problems.into_iter().filter(|(holds, _)| *holds);
        found.map(|(_, problem)| format!("{}: {problem}", table.place)).collect()
    }

    fn scope(&self) -> Option<&Scope> {
        self.table.as_ref().map(|table| &table.scope)
    }

    fn name(&self) -> String {
        self.scope().map_or("the broker".into(), |scope| format!("the table for {scope}"))
    }
}
