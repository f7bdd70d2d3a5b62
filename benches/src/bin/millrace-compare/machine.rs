//! Describes the machine that the benchmarks run on.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::Arguments;

#[derive(Deserialize, Serialize)]
pub(crate) struct Machine {
    pub processor: String,
    pub cores: usize,
    pub is_virtual: bool,
    pub memory: String,
    pub kernel: String,
    pub file_system: String,
    pub server_core: usize,
    pub second_core: usize,
    pub load_cores: Vec<usize>,
}

impl Machine {
    pub(crate) fn describe(arguments: &Arguments) -> Result<Self> {
        let (cpus, memory) =
            (fs::read_to_string("/proc/cpuinfo")?, fs::read_to_string("/proc/meminfo")?);
        let mount =
            Command::new("findmnt").args(["-no", "FSTYPE", "-T"]).arg(&arguments.out).output();
        Ok(Self {
            processor: field(&cpus, "model name"),
            cores: millrace_io::usable_cores()?.len(),
            is_virtual: field(&cpus, "flags").split(' ').any(|flag| flag == "hypervisor"),
            memory: field(&memory, "MemTotal"),
            kernel: fs::read_to_string("/proc/sys/kernel/osrelease")?.trim().to_owned(),
            file_system: String::from_utf8_lossy(&mount.context("cannot run findmnt")?.stdout)
                .trim()
                .to_owned(),
            server_core: arguments.server_core,
            second_core: arguments.second_core.unwrap_or(arguments.load_cores[0]),
            load_cores: arguments.load_cores.clone(),
        })
    }
}

fn field(text: &str, name: &str) -> String {
    let found = text.lines().filter_map(|line| line.split_once(':')).find(|it| it.0.trim() == name);
    found.map_or("unknown", |(_, value)| value.trim()).to_owned()
}
