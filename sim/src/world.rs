//! One run: a storm of faults, then a calm in which everything has to settle.

use std::sync::Arc;

use fastrand::Rng;
use millrace_core::Shard;
use millrace_wal::FaultyDisk;

use crate::Report;
use crate::clients::{self, Client, ClientId, Context, Phase};
use crate::coverage::Seen;
use crate::faults::Faults;
use crate::oracle::Oracle;
use crate::plan::Plan;
use crate::process::Process;
use crate::restart::Stop;

/// How long anything may take once no new fault comes.
const PATIENCE_MS: u64 = 60_000;

pub(crate) struct World {
    pub(crate) rng: Rng,
    pub(crate) plan: Arc<Plan>,
    pub(crate) disks: Vec<Arc<FaultyDisk>>,
    pub(crate) process: Process,
    pub(crate) faults: Faults,
    pub(crate) oracle: Oracle,
    clients: Vec<Box<dyn Client>>,
    phase: Phase,
    /// A clean stop is under way, so clients start nothing.
    is_stopping: bool,
    /// The last time that the process was found quiet.
    quiet_at: u64,
}

impl World {
    pub(crate) fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let plan = Arc::new(Plan::draw(&mut rng));
        tracing::debug!("{plan:?}");
        let disk = |_| Arc::new(FaultyDisk::new(rng.u64(..)));
        let disks: Vec<_> = (0..plan.config.logs).map(disk).collect();
        let process = Process::start(&plan, &disks, rng.usize(1..=4), 0, rng.fork());
        let mut oracle = Oracle::new(Arc::clone(&plan));
        Self {
            clients: clients::draw(&plan, &mut oracle, &mut rng),
            process: process.expect("an empty disk opens"),
            faults: Faults::default(),
            phase: Phase::Storm,
            is_stopping: false,
            quiet_at: 0,
            rng,
            plan,
            disks,
            oracle,
        }
    }

    pub(crate) fn run(mut self) -> Report {
        self.run_for(self.plan.storm_ms);
        self.run_until(|world| (!world.end_faults()).then(|| "a fault goes on".into()));
        self.phase = Phase::Calm;
        // A stalled read holds back deliveries, which would look like the end of them.
        self.run_until(|world| world.oracle.is_troubled().then(|| "a stall goes on".into()));
        self.run_until(Self::unsettled);
        self.run_until(Self::excess);
        self.run_until(Self::busywork);

        // Whatever was settled has to stay so, once the disk has had its chance.
        self.run_for(self.plan.storing_ms());
        let deliveries = self.oracle.deliveries;
        self.restart(Stop::PowerCut);
        self.run_for(300);
        assert_eq!(self.oracle.deliveries, deliveries, "settled events come again after a restart");
        self.run_until(Self::unsettled);
        self.note_figures();
        self.oracle.into_report()
    }

    pub(crate) fn now(&self) -> u64 {
        self.oracle.now.ms
    }

    fn run_for(&mut self, ticks: u64) {
        (0..ticks).for_each(|_| self.tick());
    }

    /// Ticks until `obstacle` names none.
    fn run_until(&mut self, obstacle: impl Fn(&mut Self) -> Option<String>) {
        let deadline = self.now() + PATIENCE_MS;
        while let Some(obstacle) = obstacle(self) {
            assert!(self.now() < deadline, "nothing settles: {obstacle}");
            self.run_for(if self.is_stopping { 1 } else { 50 });
        }
    }

    fn tick(&mut self) {
        self.free_disks_when_due();
        if !self.is_stopping {
            self.inject_faults();
        }
        self.oracle.tick();
        self.process.set_time(self.now(), self.oracle.now.unix_ms);
        if self.process.is_quiet() {
            self.quiet_at = self.now();
        }
        if !self.is_stopping {
            for id in 0..self.clients.len() {
                self.with_client(ClientId(id), |client, cx| client.act(cx));
            }
        }
        self.process.drain_connections();
        self.pass_on_output();
        if let Some((lane, file)) = self.process.run_jobs(&self.disks) {
            return self.crash_in_job(lane, &file);
        }
        let shards = self.process.nodes.len();
        let first = self.rng.usize(..shards);
        for shard in (first..shards).chain(0..first) {
            if self.process.turn(shard) {
                let has_appended = self.oracle.read_logs(&self.disks);
                if has_appended && self.faults.crash_in_turn {
                    return self.crash_in_turn();
                }
                self.pass_on_output();
            }
        }
        if self.now().is_multiple_of(64) {
            self.oracle.check_memory(self.process.total(|stats| &stats.pending));
        }
    }

    fn pass_on_output(&mut self) {
        for (id, heard) in std::mem::take(&mut self.process.wire.heard) {
            tracing::debug!("{}: {id:?} hears {heard:?}", self.now());
            self.oracle.on_heard(&heard);
            self.with_client(id, |client, cx| client.hear(heard, cx));
        }
    }

    fn with_client(&mut self, id: ClientId, call: impl FnOnce(&mut dyn Client, &mut Context<'_>)) {
        let Self { rng, plan, process, oracle, phase, quiet_at, .. } = self;
        let (now, phase, quiet_at) = (oracle.now.ms, *phase, *quiet_at);
        let mut cx = Context { id, now, phase, quiet_at, rng, plan, process, oracle };
        call(&mut *self.clients[id.0], &mut cx);
    }

    pub(crate) fn forget_connections(&mut self) {
        self.clients.iter_mut().for_each(|client| client.on_broker_gone());
    }

    /// Stops as the server does on SIGTERM: answers what is under way, then closes the logs.
    pub(crate) fn stop_cleanly(&mut self) {
        (self.is_stopping, self.faults.crash_in_turn, self.process.ambush) = (true, false, None);
        self.process.shards().for_each(Shard::drain);
        for id in 0..self.clients.len() {
            self.with_client(ClientId(id), |client, cx| client.hang_up(cx));
        }
        self.run_until(Self::unanswered);
        self.process.shards().for_each(Shard::close);
        self.run_until(|world| {
            (!world.process.end_closed_shards()).then(|| "a log stays open".into())
        });
        self.is_stopping = false;
        self.restart(Stop::Clean);
    }

    fn unanswered(&mut self) -> Option<String> {
        let count = self.process.wire.unanswered();
        (count > 0).then(|| format!("{count} requests have no answer"))
    }

    /// What is still to be done, by the clients' account, the oracle's or the broker's own.
    fn unsettled(&mut self) -> Option<String> {
        let pending = self.process.total(|stats| &stats.pending);
        let subscriptions = self.process.total(|stats| &stats.subscriptions);
        let memberships = self.process.total(|stats| &stats.memberships);
        let unsettled = (self.clients.iter().find_map(|client| client.unfinished(&self.oracle)))
            .or_else(|| self.oracle.unsettled())
            .or_else(|| (pending > 0).then(|| format!("{pending} deliveries are pending")))
            .or_else(|| self.oracle.is_restless().then(|| "deliveries go on".into()));
        if unsettled.is_none() {
            assert_eq!(subscriptions, self.oracle.subscriptions(1), "the count of subscriptions");
            let expected = self.oracle.subscriptions(self.oracle.memberships_per_pattern());
            assert_eq!(memberships, expected, "the count of memberships");
        }
        unsettled
    }

    /// What a settled broker should have let go of.
    fn excess(&mut self) -> Option<String> {
        let config = &self.plan.config;
        let (mut used, mut mapped, mut files) = (0, 0, 0);
        for disk in &self.disks {
            used += disk.used() as u64;
            // Each mapped segment has a handle to its disk, as have the log and this world.
            mapped += Arc::strong_count(disk) - 2;
            files += disk.segments();
        }
        // Each log has a newest segment, a spare one and their room, and indexes lie beside them.
        let overhead = config.logs as u64 * (2 * config.segment_bytes + (64 << 10));
        let counted = self.process.broker.usage.total();
        if used
            > counted.min(config.retention_bytes + 4 * self.oracle.state_bytes()) * 3 / 2 + overhead
        {
            return Some(format!("the disks hold {used} bytes, of which the logs count {counted}"));
        }
        (mapped > files).then(|| format!("{mapped} segments are mapped, of {files} on disk"))
    }

    /// A broker that nobody writes to comes to rest.
    fn busywork(&mut self) -> Option<String> {
        (self.now() < self.oracle.appended_at_ms + 400).then(|| "an idle log keeps growing".into())
    }

    /// Adds to the coverage what only the broker can know.
    pub(crate) fn note_figures(&mut self) {
        let (process, coverage) = (&self.process, &mut self.oracle.coverage);
        coverage.add(Seen::Expired, process.total(|stats| &stats.expired));
        coverage.add(Seen::Dropped, process.total(|stats| &stats.dropped_oldest));
        coverage.add(Seen::FeedBehind, process.total(|stats| &stats.feeds_behind));
        coverage.add(Seen::HistoryEvicted, process.total(|stats| &stats.history_evicted));
        coverage.add(Seen::SnapshotEvicted, process.total(|stats| &stats.snapshots_evicted));
        coverage.add(Seen::SnapshotExpired, process.total(|stats| &stats.snapshots_expired));
        coverage.add(Seen::Rewrite, (process.broker.usage.kept() > 0).into());
    }
}
