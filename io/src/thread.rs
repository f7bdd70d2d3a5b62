//! Where and how eagerly the kernel runs a thread.

#![allow(unsafe_code)]

use std::io;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// The cores that the calling thread may run on.
pub fn usable_cores() -> io::Result<Vec<usize>> {
    let set = sched_getaffinity(None)?;
    Ok((0..CpuSet::MAX_CPU).filter(|core| set.is_set(*core)).collect())
}

/// Keeps the calling thread on these cores, and so the threads that it starts.
pub fn pin_to_cores(cores: &[usize]) -> io::Result<()> {
    let mut set = CpuSet::new();
    cores.iter().for_each(|core| set.set(*core));
    Ok(sched_setaffinity(None, &set)?)
}

/// Stops the calling thread from preempting others when it wakes. A helper that shares a shard's
/// core then starts when the turn is over, and a sync covers all of that turn.
pub(crate) fn defer_to_event_loops() {
    let parameters = libc::sched_param { sched_priority: 0 };
    // SAFETY: The call only reads `parameters`, which outlives it. If it fails, the thread keeps
    // the default policy, which is slower and no less correct.
    unsafe { libc::sched_setscheduler(0, libc::SCHED_BATCH, &raw const parameters) };
}
