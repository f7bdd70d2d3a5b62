//! What the operating system knows about the server, and allows us.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::time::{ClockId, clock_getcpuclockid};
use nix::unistd::Pid;
use serde::Serialize;

/// A process's memory, or a change in it. The kernel's socket buffers are not included.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Memory {
    /// All that is resident, with code and mapped files.
    pub rss_bytes: i64,
    /// The part of it that no file backs.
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

#[derive(Clone, Copy)]
pub(crate) struct Sample {
    pub cpu: Duration,
    pub memory: Memory,
}

pub(crate) struct Process {
    pid: u32,
    /// Counts nanoseconds, over all threads, even those that have ended.
    cpu_clock: ClockId,
}

impl Process {
    pub(crate) fn find(pid: u32) -> Result<Self> {
        let cpu_clock = clock_getcpuclockid(Pid::from_raw(pid.cast_signed()))
            .with_context(|| format!("cannot find process {pid}"))?;
        Ok(Self { pid, cpu_clock })
    }

    pub(crate) fn sample(&self) -> Result<Sample> {
        let cpu = self.cpu_clock.now().with_context(|| format!("process {} is gone", self.pid))?;
        // This file walks the page tables, whereas the counters in `status` are approximate.
        let path = format!("/proc/{}/smaps_rollup", self.pid);
        let rollup = fs::read_to_string(&path).with_context(|| format!("cannot read {path}"))?;
        let bytes =
            |field| field_bytes(&rollup, field).with_context(|| format!("{path}: no {field}"));
        let memory = Memory { rss_bytes: bytes("Rss:")?, anonymous_bytes: bytes("Anonymous:")? };
        Ok(Sample { cpu: cpu.into(), memory })
    }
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
