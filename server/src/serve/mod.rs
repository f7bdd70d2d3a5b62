//! Starts the broker, waits for a signal, and stops it.

mod accept;
mod cores;
mod fleet;
mod storage;
mod tuning;

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use anyhow::{anyhow, bail, ensure};
use millrace_core::Placement;
use millrace_io::Driver;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::iterator::Signals;

use self::cores::Cores;
use self::fleet::Fleet;
use crate::api::{Figures, Site};
use crate::backend::Connect;
use crate::logging;
use crate::settings::{self, Loaded};

pub(crate) fn run(loaded: Loaded, backend: Option<Connect>) -> anyhow::Result<()> {
    let Loaded { settings, warnings, .. } = loaded;
    let logging = logging::init(settings.log_level, settings.log_format);
    warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    // Handling SIGXFSZ turns a file size limit into an error from the disk, instead of death.
    let mut signals = Signals::new([SIGTERM, SIGINT, SIGHUP, SIGXFSZ])?;

    let usable = millrace_io::usable_cores()?;
    let cores = Cores::of(&settings, &usable);
    let shards = settings.shards.unwrap_or(cores.shards.len());
    let driver = choose_driver(settings.driver)?;
    let descriptors = millrace_io::raise_descriptor_limit();
    let storage::Opened { broker, stores, pins, directory: _locked } =
        storage::open(&settings, shards.max(usable.len()))?;
    let listeners = accept::listen(&settings)?;

    let placement = Placement::new(&stores, shards, pins);
    let placement = if backend.is_some() { placement.with_adapter() } else { placement };
    let figures = Figures::new(shards, logging.dropped_lines());
    let site = Arc::new(Site { settings, broker, figures, connections: AtomicUsize::new(0) });
    let fleet = Fleet::start(&site, placement, stores, backend, cores, driver)?;
    let acceptor = accept::spawn(listeners, &site, &fleet.mailboxes, descriptors)?;
    tracing::info!(shards, logs = site.broker.config.logs, topics = site.broker.topics(), "ready");

    for signal in &mut signals {
        match signal {
            SIGHUP => tracing::info!("SIGHUP: there is nothing to reload"),
            SIGXFSZ => {}
            _ => break,
        }
    }
    tracing::info!("stopping");
    acceptor.stop();
    fleet.stop()?;
    ensure!(
        site.figures.core_sum(|stats| &stats.logs_failed) == 0,
        "a log had stopped after a failed sync"
    );
    tracing::info!("stopped");
    Ok(())
}

pub(crate) fn random_u32() -> anyhow::Result<u32> {
    getrandom::u32().map_err(|error| anyhow!("cannot get random numbers: {error}"))
}

fn choose_driver(wanted: settings::Driver) -> anyhow::Result<Driver> {
    let (driver, why) = match wanted {
        settings::Driver::Epoll => (Driver::Epoll, "millrace.io.driver says so".to_owned()),
        _ => match (Driver::probe_uring(), wanted) {
            (Ok(()), _) => (Driver::Uring, "the kernel allows it".to_owned()),
            (Err(error), settings::Driver::Uring) => {
                bail!("millrace.io.driver is uring, but io_uring is not available: {error}")
            }
            (Err(error), _) => (Driver::Epoll, format!("io_uring is not available: {error}")),
        },
    };
    tracing::info!("using {driver}: {why}");
    Ok(driver)
}
