//! Divides `millrace.memory.max` between the logs in memory, the caches, and what clients hold.
//!
//! The division depends only on the settings and the machine, never on the load, so a broker starts
//! under the same limits that it ran under. A size that is set is taken as it is. One that is left at
//! its default shrinks to fit.

use std::fmt;

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

use crate::settings::{LoadedSettings, Storage};

/// The least that must remain beside the sizes that are set.
const FREE_BYTES_MIN: u64 = 8 << 20;

/// What a machine is taken to have if it hides `/proc/meminfo`.
const UNKNOWN_MACHINE_BYTES: u64 = 2 << 30;

/// The parts of `millrace.memory.max`, in bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct MemoryShares {
    pub(crate) max: u64,
    pub(crate) logs: u64,
    pub(crate) history: u64,
    pub(crate) subjects: u64,
    pub(crate) dedup: u64,
    pub(crate) clients: u64,
}

/// The memory of the machine, or the limit of this process's cgroup if that is less.
pub(crate) fn of_machine() -> u64 {
    let Ok(mut system) = System::new() else { return UNKNOWN_MACHINE_BYTES };
    system.refresh_memory();
    let cgroup = sysinfo::get_current_pid().ok().and_then(|pid| {
        let nothing = ProcessRefreshKind::nothing().without_tasks();
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, nothing);
        system.process(pid)?.cgroup_limits()
    });
    let limits = cgroup.map(|it| it.total_memory).into_iter().chain([system.total_memory()]);
    limits.filter(|bytes| *bytes > 0).min().unwrap_or(UNKNOWN_MACHINE_BYTES)
}

impl MemoryShares {
    pub(crate) fn divide(loaded: &mut LoadedSettings, machine_bytes: u64) -> Result<Self> {
        let settings = &loaded.settings;
        let sizes = [
            (
                "millrace.wal.retention.size",
                settings.wal_retention_size,
                settings.storage == Storage::Memory,
            ),
            ("millrace.cache.size", settings.cache_size, true),
            ("millrace.dedup.size", settings.dedup_size, settings.dedup_window.is_some()),
        ]
        .map(|(key, bytes, is_used)| (key, if is_used { bytes } else { 0 }, loaded.is_set(key)));
        let set = || sizes.iter().filter(|(_, bytes, is_set)| *is_set && *bytes > 0);
        let set_bytes: u64 = set().map(|(_, bytes, _)| bytes).sum();
        let half = machine_bytes / 2;
        let max = settings.memory_max.unwrap_or(half.max(set_bytes + FREE_BYTES_MIN.max(half / 4)));
        let named =
            Vec::from_iter(set().map(|(key, bytes, _)| format!("{key} ({})", ByteSize(*bytes))));
        ensure!(
            set_bytes + FREE_BYTES_MIN <= max,
            "millrace.memory.max is {}, which does not hold {} and {} for everything else; raise it, or lower those sizes",
            ByteSize(max),
            named.join(", "),
            ByteSize(FREE_BYTES_MIN),
        );
        if settings.memory_max.is_none() && max > half {
            loaded.warnings.push(format!(
                "millrace.memory.max is taken as {}, more than half of the {} here, to hold {}",
                ByteSize(max),
                ByteSize(machine_bytes),
                named.join(", "),
            ));
        }
        let fit =
            |(_, bytes, is_set): (_, u64, bool), room| if is_set { bytes } else { bytes.min(room) };
        let logs = fit(sizes[0], (max - set_bytes) / 2);
        let free = max - set_bytes - if sizes[0].2 { 0 } else { logs };
        let (history, dedup, subjects) =
            (fit(sizes[1], free / 8), fit(sizes[2], free / 16), free / 4);
        let clients = max - logs - history - dedup - subjects;
        Ok(Self { max, logs, history, subjects, dedup, clients })
    }
}

impl fmt::Display for MemoryShares {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [max, logs, history, subjects, dedup, clients] =
            [self.max, self.logs, self.history, self.subjects, self.dedup, self.clients]
                .map(ByteSize);
        write!(
            f,
            "millrace.memory.max of {max} gives {logs} to logs in memory, {history} to history, \
             {subjects} to subjects, {dedup} to deduplication and {clients} to clients"
        )
    }
}
