//! Divides `millrace.memory.max` between the logs in memory, the caches, and what clients hold.
//!
//! The division depends only on the settings and the machine, never on the load, so a broker starts
//! under the same limits that it ran under. A size that is set is taken as it is. One that is left at
//! its default shrinks to fit.

use std::fmt;

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use itertools::Itertools;
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

/// The least that must remain beside the sizes that are set.
const FREE_BYTES_MIN: u64 = 8 << 20;

/// What a machine is taken to have if it hides `/proc/meminfo`.
const UNKNOWN_MACHINE_BYTES: u64 = 2 << 30;

/// A size that is wanted. It is zero for something that is off.
#[derive(Default)]
pub(super) struct Size {
    pub(super) bytes: u64,
    /// The key that sets it, or `None` for a default.
    pub(super) set_by: Option<String>,
}

/// What one set of logs wants to keep in memory.
pub(super) struct Demand {
    pub(super) log: Size,
    pub(super) history: Size,
    pub(super) dedup: Size,
}

/// What one set of logs gets, in bytes.
pub(super) struct Share {
    pub(super) log: u64,
    pub(super) history: u64,
    pub(super) subjects: u64,
    pub(super) dedup: u64,
}

/// The parts of `millrace.memory.max`, in bytes.
pub(crate) struct Division {
    pub(crate) max: u64,
    /// The share of each demand.
    pub(super) shares: Vec<Share>,
    pub(crate) clients: u64,
}

/// The memory of the machine, or the limit of this process's cgroup if that is less.
pub(crate) fn machine_bytes() -> u64 {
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

impl Division {
    /// The first demand is that of the broker's own settings. If `max` is not set, it grows to hold
    /// the sizes that those set.
    pub(super) fn of(
        max: Option<u64>,
        machine_bytes: u64,
        demands: &[Demand],
        warnings: &mut Vec<String>,
    ) -> Result<Self> {
        let max = max.unwrap_or_else(|| default_max(machine_bytes, &demands[..1], warnings));
        let (set_bytes, set_sizes) = sizes_that_are_set(demands);
        ensure!(
            set_bytes + FREE_BYTES_MIN <= max,
            "millrace.memory.max is {}, but {} is needed: {set_sizes}, and {} for everything else. \
             Raise it, or lower those sizes",
            ByteSize(max),
            ByteSize(set_bytes + FREE_BYTES_MIN),
            ByteSize(FREE_BYTES_MIN),
        );
        let (logs, default_log_bytes) = fit(demands, |it| &it.log, (max - set_bytes) / 2);
        let free = max - set_bytes - default_log_bytes;
        let (history, default_history_bytes) = fit(demands, |it| &it.history, free / 8);
        let (dedup, default_dedup_bytes) = fit(demands, |it| &it.dedup, free / 16);
        let subjects = free / 4 / demands.len() as u64;
        let shares = itertools::izip!(logs, history, dedup);
        Ok(Self {
            max,
            shares: shares
                .map(|(log, history, dedup)| Share { log, history, subjects, dedup })
                .collect(),
            clients: free - default_history_bytes - default_dedup_bytes - free / 4,
        })
    }
}

fn default_max(machine_bytes: u64, broker: &[Demand], warnings: &mut Vec<String>) -> u64 {
    let (half, (set_bytes, set_sizes)) = (machine_bytes / 2, sizes_that_are_set(broker));
    let needed = set_bytes + FREE_BYTES_MIN.max(half / 4);
    if needed > half && set_bytes > 0 {
        warnings.push(format!(
            "millrace.memory.max is taken as {}, more than half of the {} here, to hold {set_sizes}",
            ByteSize(needed),
            ByteSize(machine_bytes),
        ));
    }
    needed.max(half)
}

/// Returns their sum, and a list of them for a message.
fn sizes_that_are_set(demands: &[Demand]) -> (u64, String) {
    let sizes = demands.iter().flat_map(|it| [&it.log, &it.history, &it.dedup]);
    let set = sizes.filter_map(|size| Some((size.set_by.as_ref()?, size.bytes))).sorted();
    let describe = |(count, (key, bytes))| match count {
        1 => format!("{} for {key}", ByteSize(bytes)),
        _ => format!("{} for {key} in each of {count} policies", ByteSize(bytes)),
    };
    let sum = set.clone().fold(0, |sum: u64, (_, bytes)| sum.saturating_add(bytes));
    (sum.min(u64::MAX / 2), set.dedup_with_count().map(describe).join(", "))
}

/// Returns one size of each demand, with the defaults cut to equal parts of `room`, and the sum of
/// those defaults.
fn fit(demands: &[Demand], size_of: fn(&Demand) -> &Size, room: u64) -> (Vec<u64>, u64) {
    let sizes = || demands.iter().map(size_of);
    let defaults = || sizes().filter(|size| size.set_by.is_none() && size.bytes > 0);
    let part = room / defaults().count().max(1) as u64;
    let fitted =
        |size: &Size| if size.set_by.is_some() { size.bytes } else { size.bytes.min(part) };
    (sizes().map(fitted).collect(), defaults().map(fitted).sum())
}

impl fmt::Display for Division {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sum = |part: fn(&Share) -> u64| ByteSize(self.shares.iter().map(part).sum());
        write!(
            f,
            "millrace.memory.max of {} gives {} to logs in memory, {} to history, {} to subjects, \
             {} to deduplication and {} to clients",
            ByteSize(self.max),
            sum(|it| it.log),
            sum(|it| it.history),
            sum(|it| it.subjects),
            sum(|it| it.dedup),
            ByteSize(self.clients),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    fn in_memory(log_bytes: Option<u64>) -> Demand {
        let default = |mib| Size { bytes: mib * MIB, set_by: None };
        let log =
            log_bytes.map_or(default(256), |bytes| Size { bytes, set_by: Some("log".into()) });
        Demand { log, history: default(256), dedup: default(64) }
    }

    #[test]
    fn defaults_shrink_to_half_of_a_small_container_and_leave_clients_a_quarter_of_that() {
        for sets in [1, 2, 33] {
            let demands = Vec::from_iter((0..sets).map(|_| in_memory(None)));
            let Division { max, shares, clients } =
                Division::of(None, 256 * MIB, &demands, &mut Vec::new()).unwrap();
            let shared: u64 =
                shares.iter().map(|it| it.log + it.history + it.subjects + it.dedup).sum();
            assert!(max == 128 * MIB && shared + clients <= max && clients > max / 4, "{sets}");
        }
    }

    #[test]
    fn the_default_limit_grows_for_the_brokers_own_sizes_but_not_for_a_tables() {
        let (mut warnings, large) = (Vec::new(), || in_memory(Some(200 * MIB)));
        let division = Division::of(None, 256 * MIB, &[large()], &mut warnings).unwrap();
        assert_eq!(
            (division.max, division.shares[0].log, warnings.len()),
            (232 * MIB, 200 * MIB, 1)
        );
        assert!(Division::of(None, 256 * MIB, &[in_memory(None), large()], &mut warnings).is_err());
    }
}
