//! The threads of the shards, the adapter, the relay and the bridge, as the main thread sees them.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use std::{io, iter, thread};

use anyhow::{Context, anyhow, ensure};
use millrace_bridges::eventmesh::Bridge;
use millrace_cluster::Instance;
use millrace_core::relay::Relay;
use millrace_core::{Placement, Shard, ShardId, Stats, Store};
use millrace_io::{Driver, Mailbox, Shaping, Style};
use millrace_storage_adapters::Adapter;

use super::tuning;
use crate::api::Site;
use crate::backend::Connect;
use crate::cluster::Applicant;
use crate::shard::{
    AdapterLoop, BridgeLines, Doorman, Mail, Milestone, RelayLoop, ShardLoop, Wiring,
};

/// One item can be a whole turn's messages from another shard.
const MAILBOX_ITEMS: usize = 4096;

/// How long requests get to finish, and then how long the logs get to sync.
const STOP_PATIENCE: Duration = Duration::from_secs(10);

pub(super) struct Fleet {
    /// Those of the shards, and then those of the adapter, the relay and the bridge.
    pub(super) mailboxes: Arc<[Mailbox<Mail>]>,
    milestones: mpsc::Receiver<anyhow::Result<Milestone>>,
    reached: mpsc::Sender<anyhow::Result<Milestone>>,
    site: Arc<Site>,
    placement: Arc<Placement>,
    driver: Driver,
    started: Instant,
    instance: Option<Arc<Instance>>,
}

impl Fleet {
    /// Returns when every thread is ready.
    pub(super) fn start(
        site: &Arc<Site>,
        placement: Placement,
        mut stores: Vec<Store>,
        (backend, cluster, a2a_port): (Option<Connect>, Option<Applicant>, Option<u16>),
        helper_cores: &[Vec<usize>],
        adapter_cores: Vec<usize>,
        driver: Driver,
    ) -> anyhow::Result<Self> {
        let mailboxes =
            placement.shards().map(|_| Mailbox::new(MAILBOX_ITEMS)).collect::<Result<_, _>>()?;
        let (reached, milestones) = mpsc::channel();
        let (site, placement) = (Arc::clone(site), Arc::new(placement));
        let mut fleet = Self {
            mailboxes,
            milestones,
            reached,
            site,
            placement,
            driver,
            started: Instant::now(),
            instance: None,
        };
        let settings = &fleet.site.settings;
        let style = Style { driver, spin: settings.spin, shaping: tuning::shaping(settings) };
        for (id, helper_cores) in (0..).map(ShardId).zip(helper_cores) {
            let own =
                stores.extract_if(.., |store| fleet.placement.shard_of(store.id()) == id).collect();
            fleet.start_shard(id, own, helper_cores.clone(), style.clone())?;
        }
        if let Some((id, connect)) = fleet.placement.adapter().zip(backend) {
            fleet.start_adapter(id, connect, adapter_cores.clone())?;
        }
        if let Some((id, applicant)) = fleet.placement.relay().zip(cluster) {
            fleet.instance = fleet.start_relay(id, applicant, adapter_cores.clone())?;
        }
        if let Some(id) = fleet.placement.gateway() {
            let cores =
                if adapter_cores.is_empty() { helper_cores.concat() } else { adapter_cores };
            fleet.start_bridge(id, a2a_port, cores)?;
        }
        fleet.await_all(Milestone::Started, Duration::MAX)?;
        Ok(fleet)
    }

    fn start_shard(
        &self,
        id: ShardId,
        stores: Vec<Store>,
        helper_cores: Vec<usize>,
        style: Style,
    ) -> anyhow::Result<()> {
        let (index, reached) = (usize::from(id.0), self.reached.clone());
        let (site, placement, seed) =
            (Arc::clone(&self.site), Arc::clone(&self.placement), seed()?);
        let (mailboxes, driver, started) = (Arc::clone(&self.mailboxes), self.driver, self.started);
        self.spawn(format!("shard-{index}"), move || {
            // The helper threads inherit these.
            millrace_io::pin_to_cores(&helper_cores).with_context(|| {
                format!("cannot run on cores {helper_cores:?} of millrace.helper.cores")
            })?;
            let logs = stores.iter().map(Store::id);
            let wiring = Wiring::new(id, &mailboxes, logs, &site.figures.syncs, reached)?;
            let core = site.figures.shards[index].cpu;
            millrace_io::pin_to_cores(&[core])
                .with_context(|| format!("cannot run on core {core} of millrace.cores"))?;
            let stats = Arc::clone(&site.figures.shards[index].core);
            let mut shard = ShardLoop::new(
                Shard::new(id, placement, stores, stats, seed),
                wiring,
                site,
                started,
            );
            let result = millrace_io::run(style, mailboxes[index].waker(), &mut shard);
            // The process is about to end, which frees it all far sooner than dropping would.
            std::mem::forget(shard);
            result.with_context(|| format!("cannot start {driver} for shard {index}"))
        })
    }

    fn start_adapter(
        &self,
        id: ShardId,
        connect: Connect,
        cores: Vec<usize>,
    ) -> anyhow::Result<()> {
        let wiring = self.wiring_without_logs(id)?;
        let core = Shard::new(
            id,
            Arc::clone(&self.placement),
            Vec::new(),
            Arc::<Stats>::default(),
            seed()?,
        );
        let (tuning, status) =
            (tuning::adapter(&self.site.settings), Arc::clone(&self.site.figures.backend));
        let (mailboxes, driver, started) = (Arc::clone(&self.mailboxes), self.driver, self.started);
        self.spawn("adapter".into(), move || {
            pin_beside_adapter(&cores)?;
            let (reporter, reports) = AdapterLoop::reporter(&wiring);
            let adapter = Adapter::new(core, connect(reporter)?, tuning, status);
            let mut adapter = AdapterLoop::new(adapter, wiring, reports, started);
            let style = Style { driver, spin: Duration::ZERO, shaping: Shaping::default() };
            millrace_io::run(style, mailboxes[usize::from(id.0)].waker(), &mut adapter)
                .with_context(|| format!("cannot start {driver} for the adapter"))
        })
    }

    /// If its thread fails, that says why.
    fn start_relay(
        &self,
        id: ShardId,
        applicant: Applicant,
        cores: Vec<usize>,
    ) -> anyhow::Result<Option<Arc<Instance>>> {
        let (site, mailboxes, driver, started) =
            (Arc::clone(&self.site), Arc::clone(&self.mailboxes), self.driver, self.started);
        let wiring = self.wiring_without_logs(id)?;
        let relay = Relay::new(Arc::clone(&self.placement), Arc::clone(&site.broker), seed()?);
        let (joined, instance) = mpsc::channel();
        self.spawn("relay".into(), move || {
            pin_beside_adapter(&cores)?;
            let (post, inputs) = mpsc::channel();
            let instance = applicant.join(&site, post, wiring.ringer(), started);
            joined.send(Arc::clone(&instance)).ok();
            let style = Style { driver, spin: Duration::ZERO, shaping: Shaping::default() };
            millrace_io::run(
                style,
                mailboxes[usize::from(id.0)].waker(),
                &mut RelayLoop::new(relay, wiring, inputs, instance),
            )
            .with_context(|| format!("cannot start {driver} for the relay"))
        })?;
        Ok(instance.recv().ok())
    }

    fn start_bridge(
        &self,
        id: ShardId,
        a2a_port: Option<u16>,
        cores: Vec<usize>,
    ) -> anyhow::Result<()> {
        let (site, started) = (Arc::clone(&self.site), self.started);
        let wiring = self.wiring_without_logs(id)?;
        let stats = Arc::clone(&site.figures.bridge_core);
        let core = Shard::new(id, Arc::clone(&self.placement), Vec::new(), stats, seed()?);
        let config = tuning::bridge(&site.settings, self.instance.clone(), a2a_port);
        self.spawn("bridge".into(), move || {
            pin_beside_adapter(&cores)?;
            let (broker, stats) = (Arc::clone(&site.broker), Arc::clone(&site.figures.bridge));
            let gate = Box::new(Doorman::new(site));
            Bridge { config, core, broker, gate, stats, started }.run(BridgeLines::new(wiring))
        })
    }

    fn wiring_without_logs(&self, id: ShardId) -> io::Result<Wiring> {
        let (syncs, reached) = (&self.site.figures.syncs, self.reached.clone());
        Wiring::new(id, &self.mailboxes, iter::empty(), syncs, reached)
    }

    fn spawn(
        &self,
        name: String,
        run: impl FnOnce() -> anyhow::Result<()> + Send + 'static,
    ) -> anyhow::Result<()> {
        let reached = self.reached.clone();
        // Nobody listens once the main thread has given up.
        let report = move || drop(reached.send(run().map(|()| Milestone::Closed)));
        Ok(thread::Builder::new().name(name).spawn(report).map(drop)?)
    }

    /// Returns whether every thread got there in time.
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

    /// No log closes before every thread has drained, since any of them may still have work for it.
    /// Ends in the error of a thread that gave up, if one did.
    pub(super) fn stop(self) -> anyhow::Result<()> {
        let failure = self.milestones.try_iter().find_map(Result::err);
        self.instance.iter().for_each(|instance| instance.leave());
        self.mailboxes.iter().for_each(|mailbox| mailbox.post_patiently(Mail::Drain));
        if !self.await_all(Milestone::Drained, STOP_PATIENCE)? {
            tracing::warn!("some requests were not answered in time");
        }
        self.mailboxes.iter().for_each(|mailbox| mailbox.post_patiently(Mail::Close));
        ensure!(
            self.await_all(Milestone::Closed, STOP_PATIENCE)?,
            "the disk did not finish syncing in time"
        );
        failure.map_or(Ok(()), Err)
    }
}

/// The threads that are started from this one inherit its cores.
fn pin_beside_adapter(cores: &[usize]) -> anyhow::Result<()> {
    millrace_io::pin_to_cores(cores)
        .with_context(|| format!("cannot run on cores {cores:?} of millrace.adapter.cores"))
}

fn seed() -> anyhow::Result<[u8; 32]> {
    let mut seed = [0; 32];
    getrandom::fill(&mut seed).map_err(|error| anyhow!("cannot get random numbers: {error}"))?;
    Ok(seed)
}
