//! CPU affinity, NUMA nodes and the scheduling policy of threads.

#![allow(unsafe_code)]

use std::time::Duration;
use std::{fs, io};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// How long a thread runs before another on its core gets a turn. Of two threads, the one with the
/// shorter slice goes first.
const LOOP_SLICE: Duration = Duration::from_micros(100);
const HELPER_SLICE: Duration = Duration::from_micros(150);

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
pub(crate) fn set_helper_policy() {
    set_policy(libc::SCHED_BATCH, HELPER_SLICE);
}

/// Lets the calling thread take its core back from a helper as soon as it wakes.
pub fn set_loop_policy() {
    // SAFETY: The call takes no pointer and changes nothing.
    if unsafe { libc::sched_getscheduler(0) } == libc::SCHED_OTHER {
        set_policy(libc::SCHED_OTHER, LOOP_SLICE);
    }
}

/// If this fails, or before Linux 6.12, the thread has the default slice of some milliseconds, which
/// is slower and no less correct.
fn set_policy(policy: i32, slice: Duration) {
    let attributes = libc::sched_attr {
        size: size_of::<libc::sched_attr>() as u32,
        sched_policy: policy.cast_unsigned(),
        sched_flags: 0,
        sched_nice: rustix::process::getpriority_process(None).unwrap_or(0),
        sched_priority: 0,
        sched_runtime: slice.as_nanos() as u64,
        sched_deadline: 0,
        sched_period: 0,
    };
    // SAFETY: The call only reads `attributes`, which outlives it and states its own size.
    unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0) };
}
