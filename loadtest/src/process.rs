//! Reads the server's CPU time and memory from the operating system, and raises this process's
//! limits.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::time::{ClockId, clock_getcpuclockid};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

/// A process's memory, or a change in it. The kernel's socket buffers are not included.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Memory {
    /// All that is resident, with code and mapped files.
    pub rss_bytes: i64,
    /// The part of that which no file backs. Memory that processes share is counted once.
    pub anonymous_bytes: i64,
}

impl Memory {
    pub(crate) fn growth_since(self, before: Self, shared_by: u64) -> Self {
        Self {
            rss_bytes: (self.rss_bytes - before.rss_bytes) / shared_by as i64,
            anonymous_bytes: (self.anonymous_bytes - before.anonymous_bytes) / shared_by as i64,
        }
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Sample {
    pub cpu: Duration,
    pub memory: Memory,
}

/// A process and its children. Each clock counts nanoseconds over all threads, even those that have ended.
pub(crate) struct Server(Vec<(u32, ClockId)>);

impl Server {
    pub(crate) fn find(pid: u32) -> Result<Self> {
        let children = fs::read_to_string(format!("/proc/{pid}/task/{pid}/children"))
            .with_context(|| format!("cannot find process {pid}"))?;
        let pids = children.split_whitespace().flat_map(str::parse).chain([pid]);
        let clocked = |pid: u32| Ok((pid, clock_getcpuclockid(Pid::from_raw(pid.cast_signed()))?));
        pids.map(clocked).collect::<Result<_>>().map(Self)
    }

    pub(crate) fn sample(&self) -> Result<Sample> {
        let mut sample = Sample::default();
        for (pid, clock) in &self.0 {
            sample.cpu +=
                Duration::from(clock.now().with_context(|| format!("process {pid} is gone"))?);
            // This file walks the page tables, whereas the counters in `status` are approximate.
            let path = format!("/proc/{pid}/smaps_rollup");
            let rollup =
                fs::read_to_string(&path).with_context(|| format!("cannot read {path}"))?;
            let bytes =
                |field| field_bytes(&rollup, field).with_context(|| format!("{path}: no {field}"));
            sample.memory.rss_bytes += bytes("Rss:")?;
            sample.memory.anonymous_bytes += bytes("Pss_Anon:")? + bytes("Pss_Shmem:")?;
        }
        Ok(sample)
    }
}

/// The CPU time of the calling thread.
pub(crate) fn own_cpu() -> Result<Duration> {
    Ok(ClockId::CLOCK_THREAD_CPUTIME_ID.now()?.into())
}

fn field_bytes(rollup: &str, field: &str) -> Option<i64> {
    let value = rollup.lines().find_map(|line| line.strip_prefix(field))?;
    Some(value.trim().strip_suffix(" kB")?.parse::<i64>().ok()? * 1024)
}

pub(crate) fn raise_descriptor_limit(connections: u64) -> Result<()> {
    const SPARE: u64 = 16;
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    ensure!(
        connections + SPARE <= hard,
        "{connections} connections do not fit the limit of {hard} descriptors; raise `ulimit -Hn`"
    );
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard).context("cannot raise the descriptor limit")
}
