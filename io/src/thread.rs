//! CPU affinity, NUMA nodes and the scheduling policy of threads.

#![allow(unsafe_code)]

use std::{fs, io};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// The cores that the calling thread may run on.
pub fn usable_cores() -> io::Result<Vec<usize>> {
    let set = sched_getaffinity(None)?;
    Ok((0..CpuSet::MAX_CPU).filter(|core| set.is_set(*core)).collect())
}

/// The NUMA node of a core. A kernel without NUMA has only node 0.
pub fn numa_node_of(core: usize) -> usize {
    let entries = fs::read_dir(format!("/sys/devices/system/cpu/cpu{core}")).into_iter().flatten();
    let node = |entry: fs::DirEntry| entry.file_name().to_str()?.strip_prefix("node")?.parse().ok();
    entries.flatten().find_map(node).unwrap_or(0)
}

/// Keeps the calling thread on these cores, and so the threads that it starts.
pub fn pin_to_cores(cores: &[usize]) -> io::Result<()> {
    let mut set = CpuSet::new();
    cores.iter().for_each(|core| set.set(*core));
    Ok(sched_setaffinity(None, &set)?)
}

/// Stops the calling thread from preempting others when it wakes. A helper that shares a shard's
/// core then starts when the turn is over, and a sync covers all of that turn.
pub(crate) fn set_batch_policy() {
    let parameters = libc::sched_param { sched_priority: 0 };
    // SAFETY: The call only reads `parameters`, which outlives it. If it fails, the thread keeps
    // the default policy, which is slower and no less correct.
    unsafe { libc::sched_setscheduler(0, libc::SCHED_BATCH, &raw const parameters) };
}
