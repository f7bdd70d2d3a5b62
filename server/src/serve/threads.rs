//! Starts and stops the threads of the shards, the adapter, the relay, the multicast lines and the gateway.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use std::{io, iter, thread};

use anyhow::{Context, ensure};
use millrace_cluster::Instance;
use millrace_core::relay::Relay;
use millrace_core::{Placement, SetId, Shard, ShardId, Store};
use millrace_frontend::RouteTable;
use millrace_gateway::{Gateway, Services};
use millrace_io::{Driver, LoopConfig, Mailbox, Service, Shaping};
use millrace_multicast::Multicaster;
use millrace_storage_adapters::Adapter;

use crate::backend::Connect;
use crate::cluster::BoundPlan;
use crate::shard::{
    AdapterLoop, Channels, GatewayMailboxes, Mail, Milestone, MulticastLoop, RelayLoop, ShardLoop,
};
use crate::state::ServerState;
use crate::{configs, random};

/// One item can be a whole turn's messages from another shard.
const MAILBOX_ITEMS: usize = 4096;

/// How long requests get to finish, and then how long the logs get to sync.
const STOP_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct Threads {
    /// The mailboxes of the shards, followed by those of the threads without logs.
    pub(super) mailboxes: Arc<[Mailbox<Mail>]>,
    milestones: mpsc::Receiver<anyhow::Result<Milestone>>,
    reached: mpsc::Sender<anyhow::Result<Milestone>>,
    state: Arc<ServerState>,
    /// The placement at the start. Only its tables change afterwards.
    pub(super) placement: Arc<Placement>,
    driver: Driver,
    started: Instant,
    instance: Option<Arc<Instance>>,
}

/// What has been prepared for the threads to take over.
pub(super) struct Parts {
    pub(super) stores: Vec<Store>,
    pub(super) routes: Arc<RouteTable>,
    pub(super) services: Services,
    pub(super) backend: Option<Connect>,
    pub(super) cluster: Option<BoundPlan>,
    /// The A2A port as it is bound.
    pub(super) a2a_port: Option<u16>,
}

impl Threads {
    /// Returns when every thread is ready.
    pub(super) fn start(
        state: &Arc<ServerState>,
        placement: Placement,
        parts: Parts,
        helper_cores: &[Vec<usize>],
        adapter_cores: Vec<usize>,
        driver: Driver,
    ) -> anyhow::Result<Self> {
        let Parts { mut stores, routes, services, backend, cluster, a2a_port } = parts;
        let mailboxes =
            placement.shards().map(|_| Mailbox::new(MAILBOX_ITEMS)).collect::<Result<_, _>>()?;
        let (reached, milestones) = mpsc::channel();
        let (state, placement) = (Arc::clone(state), Arc::new(placement));
        let mut threads = Self {
            mailboxes,
            milestones,
            reached,
            state,
            placement,
            driver,
            started: Instant::now(),
            instance: None,
        };
        let settings = &threads.state.settings;
        let shaping = configs::shaping(settings, &threads.state.limits.bandwidth);
        let config = LoopConfig { driver, spin: settings.spin, shaping };
        for (id, helper_cores) in (0..).map(ShardId).zip(helper_cores) {
            let own = stores
                .extract_if(.., |store| threads.placement.shard_of(store.id()) == id)
                .collect();
            let (routes, cores) = (Arc::clone(&routes), helper_cores.clone());
            threads.start_shard(id, own, routes, cores, config.clone())?;
        }
        if let Some((id, connect)) = threads.placement.adapter().zip(backend) {
            threads.start_adapter(id, connect, adapter_cores.clone())?;
        }
        if let Some((id, plan)) = threads.placement.relay().zip(cluster) {
            threads.instance = threads.start_relay(id, plan, adapter_cores.clone())?;
        }
        // A thread that spins needs a core that it can count on.
        let (cores, spin) = match adapter_cores.is_empty() {
            true => (helper_cores.concat(), Duration::ZERO),
            false => (adapter_cores, config.spin),
        };
        if let Some(id) = threads.placement.multicast() {
            threads.start_multicast(id, cores.clone(), spin)?;
        }
        if let Some(id) = threads.placement.gateway() {
            threads.start_gateway(id, services, a2a_port, cores)?;
        }
        threads.await_all(Milestone::Started, Duration::MAX)?;
        Ok(threads)
    }

    fn start_shard(
        &self,
        id: ShardId,
        stores: Vec<Store>,
        routes: Arc<RouteTable>,
        helper_cores: Vec<usize>,
        config: LoopConfig,
    ) -> anyhow::Result<()> {
        let (index, reached) = (usize::from(id.0), self.reached.clone());
        let (state, placement, seed) =
            (Arc::clone(&self.state), Arc::clone(&self.placement), random::bytes()?);
        let (mailboxes, driver, started) = (Arc::clone(&self.mailboxes), self.driver, self.started);
        self.spawn(format!("shard-{index}"), move || {
            // The disk workers that are started next inherit these cores.
            millrace_io::pin_to_cores(&helper_cores).with_context(|| {
                format!("cannot run on cores {helper_cores:?} of millrace.helper.cores")
            })?;
            let logs = stores.iter().filter(|it| it.set_id() == SetId::DEFAULT).map(Store::id);
            let channels = Channels::new(id, &mailboxes, logs, &state.metrics.syncs, reached)?;
            let cpu = state.metrics.shards[index].cpu;
            millrace_io::pin_to_cores(&[cpu])
                .with_context(|| format!("cannot run on core {cpu} of millrace.cores"))?;
            let stats = Arc::clone(&state.metrics.shards[index].core);
            let core = Shard::new(id, placement, stores, stats, seed);
            let mut shard = ShardLoop::new(core, channels, state, routes, started);
            let result = millrace_io::run(config, mailboxes[index].waker(), &mut shard);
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
        let (placement, started) = (Arc::clone(&self.placement), self.started);
        let core = Shard::new(id, placement, Vec::new(), Arc::default(), random::bytes()?);
        let config = configs::adapter(&self.state.settings);
        let status = Arc::clone(&self.state.metrics.backend);
        self.spawn_loop("adapter", id, cores, move |channels| {
            let (reporter, reports) = AdapterLoop::reporter(&channels);
            let adapter = Adapter::new(core, connect(reporter)?, config, status);
            Ok(AdapterLoop::new(adapter, channels, reports, started))
        })
    }

    /// Returns `None` if the thread fails, which then reports its error like any other.
    fn start_relay(
        &self,
        id: ShardId,
        plan: BoundPlan,
        cores: Vec<usize>,
    ) -> anyhow::Result<Option<Arc<Instance>>> {
        let (state, started) = (Arc::clone(&self.state), self.started);
        let relay =
            Relay::new(Arc::clone(&self.placement), Arc::clone(&state.broker), random::bytes()?);
        let (joined, instance) = mpsc::channel();
        self.spawn_loop("relay", id, cores, move |channels| {
            let (sender, inputs) = mpsc::channel();
            let instance = plan.join(&state, sender, channels.waker_fn(), started);
            joined.send(Arc::clone(&instance)).ok();
            Ok(RelayLoop::new(relay, channels, inputs, instance))
        })?;
        Ok(instance.recv().ok())
    }

    fn start_multicast(
        &self,
        id: ShardId,
        cores: Vec<usize>,
        spin: Duration,
    ) -> anyhow::Result<()> {
        let (channels, started) = (self.channels_without_logs(id)?, self.started);
        let core = Shard::new(
            id,
            Arc::clone(&self.placement),
            Vec::new(),
            Arc::default(),
            random::bytes()?,
        );
        let multicaster = Multicaster::new(core, Arc::clone(&self.state.metrics.multicast));
        self.spawn("multicast".into(), move || {
            pin_beside_adapter(&cores)?;
            Ok(MulticastLoop { multicaster, channels, started, spin }.run()?)
        })
    }

    fn start_gateway(
        &self,
        id: ShardId,
        services: Services,
        a2a_port: Option<u16>,
        cores: Vec<usize>,
    ) -> anyhow::Result<()> {
        let (state, started) = (Arc::clone(&self.state), self.started);
        let channels = self.channels_without_logs(id)?;
        let stats = Arc::clone(&state.metrics.gateway_core);
        let core = Shard::new(id, Arc::clone(&self.placement), Vec::new(), stats, random::bytes()?);
        let config = configs::gateway(&state.settings, self.instance.clone(), a2a_port);
        self.spawn("gateway".into(), move || {
            pin_beside_adapter(&cores)?;
            let security = Arc::clone(&state.security);
            let gateway = Gateway {
                config,
                services,
                core,
                broker: Arc::clone(&state.broker),
                authenticator: state.authenticator(),
                observer: state.gateway_observer(),
                tls: Box::new(move || security.get().tls),
                stats: Arc::clone(&state.metrics.gateway),
                started,
            };
            gateway.run(GatewayMailboxes(channels))
        })
    }

    /// Starts a thread without logs or sockets, which runs the loop that `create` makes.
    fn spawn_loop<S: Service>(
        &self,
        name: &'static str,
        id: ShardId,
        cores: Vec<usize>,
        create: impl FnOnce(Channels) -> anyhow::Result<S> + Send + 'static,
    ) -> anyhow::Result<()> {
        let channels = self.channels_without_logs(id)?;
        let (mailboxes, driver) = (Arc::clone(&self.mailboxes), self.driver);
        self.spawn(name.into(), move || {
            pin_beside_adapter(&cores)?;
            let config = LoopConfig { driver, spin: Duration::ZERO, shaping: Shaping::default() };
            millrace_io::run(config, mailboxes[usize::from(id.0)].waker(), &mut create(channels)?)
                .with_context(|| format!("cannot start {driver} for the {name}"))
        })
    }

    fn channels_without_logs(&self, id: ShardId) -> io::Result<Channels> {
        let (syncs, reached) = (&self.state.metrics.syncs, self.reached.clone());
        Channels::new(id, &self.mailboxes, iter::empty(), syncs, reached)
    }

    fn spawn(
        &self,
        name: String,
        run: impl FnOnce() -> anyhow::Result<()> + Send + 'static,
    ) -> anyhow::Result<()> {
        let reached = self.reached.clone();
        // The send fails only once the main thread has given up.
        let report = move || drop(reached.send(run().map(|()| Milestone::Closed)));
        Ok(thread::Builder::new().name(name).spawn(report).map(drop)?)
    }

    /// Returns whether every thread reached the milestone in time.
    fn await_all(&self, wanted: Milestone, time_limit: Duration) -> anyhow::Result<bool> {
        let (since, mut left) = (Instant::now(), self.mailboxes.len());
        while left > 0 {
            let Ok(milestone) =
                self.milestones.recv_timeout(time_limit.saturating_sub(since.elapsed()))
            else {
                return Ok(false);
            };
            left -= usize::from(milestone? == wanted);
        }
        Ok(true)
    }

    /// Drains all threads and then closes them. No log closes earlier, since any thread may still
    /// have work for it. If a thread had given up, its error is returned.
    pub(super) fn stop(self) -> anyhow::Result<()> {
        let error = self.milestones.try_iter().find_map(Result::err);
        self.instance.iter().for_each(|instance| instance.leave());
        self.mailboxes.iter().for_each(|mailbox| mailbox.post_blocking(Mail::Drain));
        if !self.await_all(Milestone::Drained, STOP_TIMEOUT)? {
            tracing::warn!("some requests were not answered in time");
        }
        self.mailboxes.iter().for_each(|mailbox| mailbox.post_blocking(Mail::Close));
        ensure!(
            self.await_all(Milestone::Closed, STOP_TIMEOUT)?,
            "the disk did not finish syncing in time"
        );
        error.map_or(Ok(()), Err)
    }
}

/// The threads that are started from this one inherit its cores.
fn pin_beside_adapter(cores: &[usize]) -> anyhow::Result<()> {
    millrace_io::pin_to_cores(cores)
        .with_context(|| format!("cannot run on cores {cores:?} of millrace.adapter.cores"))
}
