//! Starts the broker, waits for a signal, and stops it.

mod accept;
mod storage;
mod tuning;

use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail, ensure};
use millrace_core::{Placement, Shard, ShardId, Store};
use millrace_io::{Driver, Mailbox};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::iterator::Signals;

use crate::api::{Figures, Site};
use crate::logging;
use crate::settings::{self, Loaded};
use crate::shard::{Mail, Milestone, ShardLoop, Wiring};

/// Each item is a whole turn's messages from one shard, a finished job or a new connection.
const MAILBOX_ITEMS: usize = 4096;

/// How long requests get to finish, and then how long the logs get to sync.
const STOP_PATIENCE: Duration = Duration::from_secs(10);

pub(crate) fn run(loaded: Loaded) -> anyhow::Result<()> {
    let Loaded { settings, warnings, .. } = loaded;
    let logging = logging::init(settings.log_level, settings.log_format);
    warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    // Handling SIGXFSZ turns a file size limit into an error from the disk, instead of death.
    let mut signals = Signals::new([SIGTERM, SIGINT, SIGHUP, SIGXFSZ])?;

    let usable = millrace_io::usable_cores()?;
    let cores = settings.cores.clone().unwrap_or_else(|| usable.clone());
    let shards = settings.shards.unwrap_or(cores.len());
    let driver = choose_driver(settings.driver)?;
    let descriptors = millrace_io::raise_descriptor_limit();
    let storage::Opened { broker, stores, pins, directory: _locked } =
        storage::open(&settings, shards.max(usable.len()))?;
    let listeners = accept::listen(&settings)?;

    let placement = Arc::new(Placement::new(&stores, shards, pins));
    let figures = Figures::new(shards, logging.dropped_lines());
    let site = Arc::new(Site { settings, broker, figures, connections: AtomicUsize::new(0) });
    let fleet = Fleet::start(&site, &placement, stores, &cores, driver)?;
    fleet.await_all(Milestone::Started, Duration::MAX)?;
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

/// The shards' threads, as the main thread sees them.
struct Fleet {
    mailboxes: Arc<[Mailbox<Mail>]>,
    milestones: mpsc::Receiver<anyhow::Result<Milestone>>,
}

impl Fleet {
    fn start(
        site: &Arc<Site>,
        placement: &Arc<Placement>,
        mut stores: Vec<Store>,
        cores: &[usize],
        driver: Driver,
    ) -> anyhow::Result<Self> {
        let shards = site.figures.shards.len();
        let mailboxes: Arc<[_]> =
            (0..shards).map(|_| Mailbox::new(MAILBOX_ITEMS)).collect::<Result<_, _>>()?;
        let (reached, milestones) = mpsc::channel();
        let (started, shaping) = (Instant::now(), tuning::shaping(&site.settings));
        for (index, &core) in cores.iter().cycle().take(shards).enumerate() {
            let id = ShardId(index as u16);
            let own: Vec<_> =
                stores.extract_if(.., |store| placement.shard_of(store.id()) == id).collect();
            // Its helper threads are spawned from here, so that they are not tied to its core.
            let wiring = Wiring::new(id, &mailboxes, own.iter().map(Store::id), reached.clone())?;
            let mut seed = [0; 32];
            getrandom::fill(&mut seed)
                .map_err(|error| anyhow!("cannot get random numbers: {error}"))?;
            let (site, placement, mailboxes, reached) =
                (Arc::clone(site), Arc::clone(placement), Arc::clone(&mailboxes), reached.clone());
            let shaping = shaping.clone();
            let run = move || {
                millrace_io::pin_to_core(core)
                    .with_context(|| format!("cannot run on core {core} of millrace.cores"))?;
                let shard = Shard::new(
                    id,
                    placement,
                    own,
                    Arc::clone(&site.figures.shards[index].core),
                    seed,
                );
                let mut shard = ShardLoop::new(shard, wiring, site, started);
                let result = millrace_io::run(driver, mailboxes[index].bell(), shaping, &mut shard);
                // The process is about to end, which frees it all far sooner than dropping would.
                std::mem::forget(shard);
                result.with_context(|| format!("cannot start {driver} for shard {index}"))
            };
            thread::Builder::new().name(format!("shard-{index}")).spawn(move || {
                // Nobody listens once the main thread has given up.
                let _ = reached.send(run().map(|()| Milestone::Closed));
            })?;
        }
        Ok(Self { mailboxes, milestones })
    }

    /// Returns whether every shard got there in time.
    fn await_all(&self, wanted: Milestone, patience: Duration) -> anyhow::Result<bool> {
        let (since, mut left) = (Instant::now(), self.mailboxes.len());
        while left > 0 {
            let Ok(milestone) =
                self.milestones.recv_timeout(patience.saturating_sub(since.elapsed()))
            else {
                return Ok(false);
            };
            left -= usize::from(milestone? == wanted);
        }
        Ok(true)
    }

    /// No log closes before every shard has drained, since any of them may still have work for it.
    fn stop(self) -> anyhow::Result<()> {
        self.mailboxes.iter().for_each(|mailbox| mailbox.post_patiently(Mail::Drain));
        if !self.await_all(Milestone::Drained, STOP_PATIENCE)? {
            tracing::warn!("some requests were not answered in time");
        }
        self.mailboxes.iter().for_each(|mailbox| mailbox.post_patiently(Mail::Close));
        ensure!(
            self.await_all(Milestone::Closed, STOP_PATIENCE)?,
            "the disk did not finish syncing in time"
        );
        Ok(())
    }
}
