//! `millrace doctor`: what on this machine would slow the broker down, and what to change.

mod disk;
mod kernel;

use std::io::{self, Write};
use std::path::Path;

use anyhow::ensure;
use itertools::Itertools;
use millrace_io::Driver;

use self::kernel::Kernel;
use crate::serve::Cores;
use crate::settings::{self, Settings, Storage};

/// Room for 100,000 readers.
const DESCRIPTORS_WANTED: u64 = 131_072;

#[derive(Debug, PartialEq, Eq)]
enum Finding {
    Good(String),
    /// The machine does not say, as a virtual one often does not.
    Unknown(String),
    /// What was found, and what to change.
    Advice(String, String),
    /// The broker would not start.
    Fault(String, String),
}

pub(crate) fn run(settings: &Settings) -> anyhow::Result<()> {
    let usable = millrace_io::usable_cores()?;
    let cores = Cores::of(settings, &usable);
    let (kernel, shards) = (Kernel::under(Path::new("/")), &cores.shards);
    let findings = [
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
                Storage::Memory => Finding::Good("not used: events are kept in memory".into()),
                _ => disk::check(&settings.data_dir),
            },
        ),
    ];
    let mut out = io::stdout().lock();
    for (subject, finding) in &findings {
        let (word, found, remedy) = match finding {
            Finding::Good(found) => ("ok", found, None),
            Finding::Unknown(found) => ("unknown", found, None),
            Finding::Advice(found, remedy) => ("advice", found, Some(remedy)),
            Finding::Fault(found, remedy) => ("FAULT", found, Some(remedy)),
        };
        writeln!(out, "{word:<8}{subject:<14}{found}")?;
        remedy.into_iter().try_for_each(|remedy| writeln!(out, "{:22}-> {remedy}", ""))?;
    }
    let can_start = !findings.iter().any(|(_, it)| matches!(it, Finding::Fault(..)));
    ensure!(can_start, "the broker would not start with these settings");
    Ok(())
}

fn check_uring(settings: &Settings) -> Finding {
    let remedy = "use Linux 6.1 or later, set kernel.io_uring_disabled=0, and allow it in any seccomp profile";
    match (Driver::probe_uring(), settings.driver) {
        (Ok(()), settings::Driver::Epoll) => {
            Finding::Advice("available, but not used".into(), "unset millrace.io.driver".into())
        }
        (Ok(()), _) => Finding::Good("available".into()),
        (Err(error), settings::Driver::Uring) => Finding::Fault(error.to_string(), remedy.into()),
        (Err(error), _) => Finding::Advice(format!("{error}, so epoll is used"), remedy.into()),
    }
}

fn check_descriptors(limit: u64) -> Finding {
    let found = format!("{limit}, and each connection takes one");
    match limit {
        DESCRIPTORS_WANTED.. => Finding::Good(found),
        _ => {
            Finding::Advice(found, "raise the hard limit: LimitNOFILE=1048576 under systemd".into())
        }
    }
}

fn check_cores(shards: &[usize], helpers: &[usize]) -> Finding {
    let can_run_on = |core: &&usize| {
        let core = **core;
        std::thread::spawn(move || millrace_io::pin_to_cores(&[core]).is_ok())
            .join()
            .unwrap_or(false)
    };
    if let Some(core) = shards.iter().chain(helpers).find(|core| !can_run_on(core)) {
        let remedy = "name only cores of this machine in millrace.cores and millrace.helper.cores";
        return Finding::Fault(format!("cannot run on core {core}"), remedy.into());
    }
    let found = format!("shards on {}", listed(shards));
    if !shards.iter().all_unique() {
        Finding::Advice(
            format!("{} {found}", shards.len()),
            "have no more millrace.shards than cores".into(),
        )
    } else if helpers.iter().any(|core| shards.contains(core)) {
        let remedy = "leave a core on each node out of millrace.cores, or name some in millrace.helper.cores";
        Finding::Advice(format!("{found}, where syncs interrupt them"), remedy.into())
    } else {
        Finding::Good(format!("{found}, helpers on {}", listed(helpers)))
    }
}

/// As the kernel's parameters take them.
fn listed(cores: &[usize]) -> String {
    let cores = cores.iter().copied().sorted().dedup().collect_vec();
    let range = |run: &[usize]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    cores.chunk_by(|a, b| a + 1 == *b).map(range).join(",")
}
