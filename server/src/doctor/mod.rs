//! `millrace doctor`: reports what on this machine would slow the broker down, and how to fix it.

mod disk;
mod kernel;
mod transports;

use std::io::{self, Write};
use std::path::Path;

use anyhow::ensure;
use itertools::Itertools;
use millrace_io::Driver;

use self::kernel::Kernel;
use crate::policy::Plan;
use crate::serve::Cores;
use crate::settings::{self, Settings, Storage};

/// Enough file descriptors for 100,000 connections.
const DESCRIPTORS_WANTED: u64 = 131_072;

/// The result of one check. The first string says what was found, and the second how to fix it.
#[derive(Debug, PartialEq, Eq)]
enum Check {
    Pass(String),
    /// The kernel does not expose the value, as is common in a virtual machine.
    Unknown(String),
    /// The broker would run, but more slowly than it could.
    Advice(String, String),
    /// The broker would not start.
    Fatal(String, String),
}

pub(crate) fn run(plan: &Plan) -> anyhow::Result<()> {
    let settings = &plan.loaded.settings;
    let usable = millrace_io::usable_cores()?;
    let cores = Cores::of(settings, &usable);
    let (kernel, shards) = (Kernel::new(Path::new("/")), &cores.shards);
    let mut checks = vec![
        ("io_uring", check_uring(settings)),
        ("descriptors", check_descriptors(millrace_io::raise_descriptor_limit())),
        ("accept queue", kernel.check_accept_queue()),
        ("cores", check_cores(shards, &cores.helpers(settings, &usable).concat())),
        ("governor", kernel.check_governor(shards)),
        ("isolation", kernel.check_isolation(shards)),
        ("interrupts", kernel.check_interrupts(shards)),
        (
            "disk",
            match settings.storage {
                Storage::Memory => Check::Pass("not used: events are kept in memory".into()),
                _ => disk::check(&settings.data_dir),
            },
        ),
        ("shared memory", transports::check_shared_memory(settings)),
    ];
    checks.extend(
        transports::check_multicast(&plan.multicast, &kernel)
            .into_iter()
            .map(|it| ("multicast", it)),
    );
    let mut out = io::stdout().lock();
    for (name, check) in &checks {
        let (label, found, remedy) = match check {
            Check::Pass(found) => ("ok", found, None),
            Check::Unknown(found) => ("unknown", found, None),
            Check::Advice(found, remedy) => ("advice", found, Some(remedy)),
            Check::Fatal(found, remedy) => ("FAULT", found, Some(remedy)),
        };
        writeln!(out, "{label:<8}{name:<15}{found}")?;
        if let Some(remedy) = remedy {
            writeln!(out, "{:23}-> {remedy}", "")?;
        }
    }
    let can_start = !checks.iter().any(|(_, it)| matches!(it, Check::Fatal(..)));
    ensure!(can_start, "the broker would not start with these settings");
    Ok(())
}

fn check_uring(settings: &Settings) -> Check {
    let remedy = "use Linux 6.1 or later, set kernel.io_uring_disabled=0, and allow it in any seccomp profile";
    match (Driver::probe_uring(), settings.driver) {
        (Ok(()), settings::Driver::Epoll) => {
            Check::Advice("available, but not used".into(), "unset millrace.io.driver".into())
        }
        (Ok(()), _) => Check::Pass("available".into()),
        (Err(error), settings::Driver::Uring) => Check::Fatal(error.to_string(), remedy.into()),
        (Err(error), _) => Check::Advice(format!("{error}, so epoll is used"), remedy.into()),
    }
}

fn check_descriptors(limit: u64) -> Check {
    let found = format!("{limit}, and each connection takes one");
    match limit {
        DESCRIPTORS_WANTED.. => Check::Pass(found),
        _ => Check::Advice(found, "raise the hard limit: LimitNOFILE=1048576 under systemd".into()),
    }
}

fn check_cores(shards: &[usize], helpers: &[usize]) -> Check {
    let can_run_on = |core: &&usize| {
        let core = **core;
        std::thread::spawn(move || millrace_io::pin_to_cores(&[core]).is_ok())
            .join()
            .unwrap_or(false)
    };
    if let Some(core) = shards.iter().chain(helpers).find(|core| !can_run_on(core)) {
        let remedy = "name only cores of this machine in millrace.cores and millrace.helper.cores";
        return Check::Fatal(format!("cannot run on core {core}"), remedy.into());
    }
    let found = format!("shards on {}", format_cores(shards));
    if !shards.iter().all_unique() {
        Check::Advice(
            format!("{} {found}", shards.len()),
            "have no more millrace.shards than cores".into(),
        )
    } else if helpers.iter().any(|core| shards.contains(core)) {
        let remedy = "leave a core on each node out of millrace.cores, or name some in millrace.helper.cores";
        Check::Advice(format!("{found}, where syncs interrupt them"), remedy.into())
    } else {
        Check::Pass(format!("{found}, helpers on {}", format_cores(helpers)))
    }
}

/// Formats cores as the kernel's parameters take them, such as `0,2-7`.
fn format_cores(cores: &[usize]) -> String {
    let cores = cores.iter().copied().sorted().dedup().collect_vec();
    let range = |run: &[usize]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    cores.chunk_by(|a, b| a + 1 == *b).map(range).join(",")
}
