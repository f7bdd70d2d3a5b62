//! One simulation: a phase of faults, then a phase in which everything has to settle.

mod faults;
mod restart;

use std::sync::Arc;

use fastrand::Rng;
use millrace_core::Shard;
use millrace_wal::FaultyDisk;

use self::faults::FaultSchedule;
use crate::clients::{self, Client, Context, Phase};
use crate::coverage::Case;
use crate::network::ClientId;
use crate::oracle::{Oracle, Report};
use crate::plan::Plan;
use crate::process::{Process, Stop};

/// How long anything may take once no new fault is injected.
const SETTLE_TIMEOUT_MS: u64 = 60_000;

pub(crate) struct World {
    rng: Rng,
    plan: Arc<Plan>,
    disks: Vec<Arc<FaultyDisk>>,
    process: Process,
    faults: FaultSchedule,
    oracle: Oracle,
    clients: Vec<Box<dyn Client>>,
    phase: Phase,
    /// A clean stop is in progress, so clients start no requests.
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
        let disks: Vec<_> = plan.log_configs().map(disk).collect();
        let process = Process::start(&plan, &disks, rng.usize(1..=4), 0, rng.fork());
        let mut oracle = Oracle::new(Arc::clone(&plan));
        Self {
            clients: clients::draw(&plan, &mut oracle, &mut rng),
            process: process.expect("an empty disk opens"),
            faults: FaultSchedule::default(),
            phase: Phase::Faults,
            is_stopping: false,
            quiet_at: 0,
            rng,
            plan,
            disks,
            oracle,
        }
    }

    pub(crate) fn run(mut self) -> Report {
        self.run_for(self.plan.fault_phase_ms);
        self.run_until(|world| (!world.end_faults()).then(|| "a fault goes on".into()));
        self.phase = Phase::Settling;
        // A stalled read holds back deliveries, which would look like the end of them.
        self.run_until(|world| world.oracle.clock.is_delayed().then(|| "a stall goes on".into()));
        self.run_until(Self::unsettled);
        self.run_until(Self::unreleased_space);
        self.run_until(Self::idle_appends);

        // Whatever was settled must survive a power cut, once the broker has had time to sync it.
        self.run_for(self.plan.sync_deadline_ms());
        let deliveries = self.oracle.delivery_count();
        self.restart(Stop::PowerCut);
        self.run_for(300);
        assert_eq!(
            self.oracle.delivery_count(),
            deliveries,
            "settled events come again after a restart"
        );
        self.run_until(Self::unsettled);
        self.record_metrics();
        self.oracle.into_report()
    }

    fn now(&self) -> u64 {
        self.oracle.now_ms()
    }

    fn run_for(&mut self, ticks: u64) {
        (0..ticks).for_each(|_| self.tick());
    }

    /// Ticks until `waiting_for` returns `None`.
    fn run_until(&mut self, waiting_for: impl Fn(&mut Self) -> Option<String>) {
        let deadline = self.now() + SETTLE_TIMEOUT_MS;
        while let Some(waiting_for) = waiting_for(self) {
            assert!(self.now() < deadline, "nothing settles: {waiting_for}");
            self.run_for(if self.is_stopping { 1 } else { 50 });
        }
    }

    fn tick(&mut self) {
        self.free_disks_when_due();
        if !self.is_stopping {
            self.inject_faults();
        }
        self.oracle.tick();
        self.process.set_time(self.now(), self.oracle.clock.now.unix_ms);
        if self.process.is_quiet() {
            self.quiet_at = self.now();
        }
        if !self.is_stopping {
            for id in 0..self.clients.len() {
                self.with_client(ClientId(id), |client, cx| client.tick(cx));
            }
        }
        self.process.drain_connections();
        self.deliver_output();
        if let Some((lane, file)) = self.process.run_jobs(&self.disks) {
            return self.crash_in_job(lane, &file);
        }
        let shards = self.process.shard_threads.len();
        let first = self.rng.usize(..shards);
        for shard in (first..shards).chain(0..first) {
            if self.process.turn(shard) {
                self.oracle.evictions.count(self.process.total(|it| &it.dead_letters_evicted));
                let has_appended = self.oracle.read_logs(&self.disks);
                if has_appended && self.faults.crash_in_turn {
                    return self.crash_in_turn();
                }
                self.deliver_output();
            }
        }
        if self.now().is_multiple_of(64) {
            self.oracle.check_memory(self.process.total(|stats| &stats.pending));
        }
    }

    fn deliver_output(&mut self) {
        for (id, output) in std::mem::take(&mut self.process.network.output) {
            tracing::debug!("{}: {id:?} receives {output:?}", self.now());
            self.oracle.on_output(&output);
            self.with_client(id, |client, cx| client.receive(output, cx));
        }
    }

    fn with_client(&mut self, id: ClientId, call: impl FnOnce(&mut dyn Client, &mut Context<'_>)) {
        let Self { rng, plan, process, oracle, phase, quiet_at, .. } = self;
        let (now, phase, quiet_at) = (oracle.now_ms(), *phase, *quiet_at);
        let mut cx = Context { id, now, phase, quiet_at, rng, plan, process, oracle };
        call(&mut *self.clients[id.0], &mut cx);
    }

    fn forget_connections(&mut self) {
        self.clients.iter_mut().for_each(|client| client.on_broker_gone());
    }

    /// Stops as the server does on SIGTERM: answers the pending requests, then closes the logs.
    fn stop_cleanly(&mut self) {
        (self.is_stopping, self.faults.crash_in_turn, self.process.crash_in_lane) =
            (true, false, None);
        self.process.shards().for_each(Shard::drain);
        for id in 0..self.clients.len() {
            self.with_client(ClientId(id), |client, cx| client.disconnect(cx));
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
        let count = self.process.network.unanswered();
        (count > 0).then(|| format!("{count} requests have no answer"))
    }

    /// Describes the work that is left, according to the clients, the oracle or the broker's
    /// metrics.
    fn unsettled(&mut self) -> Option<String> {
        let pending = self.process.total(|stats| &stats.pending);
        let subscriptions = self.process.total(|stats| &stats.subscriptions);
        let memberships = self.process.total(|stats| &stats.memberships);
        let unsettled = (self.clients.iter().find_map(|client| client.unfinished(&self.oracle)))
            .or_else(|| self.oracle.group_model.unsettled())
            .or_else(|| (pending > 0).then(|| format!("{pending} deliveries are pending")))
            .or_else(|| self.oracle.has_recent_delivery().then(|| "deliveries go on".into()));
        if unsettled.is_none() {
            self.oracle.check_counts(subscriptions, memberships);
        }
        unsettled
    }

    /// Describes disk space or mappings that a settled broker should have released.
    fn unreleased_space(&mut self) -> Option<String> {
        let budget: u64 = self.plan.configs().map(|config| config.retention_bytes).sum();
        let (mut used, mut mapped, mut files) = (0, 0, 0);
        for disk in &self.disks {
            used += disk.used() as u64;
            // Each mapped segment has a handle to its disk, as have the log and this world.
            mapped += Arc::strong_count(disk) - 2;
            files += disk.segments();
        }
        // Each log has an active and a spare segment with their reserved space, and index files.
        let overhead = self.disks.len() as u64 * (2 * self.plan.config.segment_bytes + (64 << 10));
        let counted = self.process.broker.log_bytes();
        if used > counted.min(budget + 4 * self.oracle.state_bytes()) * 3 / 2 + overhead {
            return Some(format!("the disks hold {used} bytes, of which the logs count {counted}"));
        }
        (mapped > files).then(|| format!("{mapped} segments are mapped, of {files} on disk"))
    }

    /// The logs must stop growing when nobody publishes.
    fn idle_appends(&mut self) -> Option<String> {
        (self.now() < self.oracle.appended_at_ms + 400).then(|| "an idle log keeps growing".into())
    }

    /// Adds to the coverage the cases that only the broker's metrics show.
    fn record_metrics(&mut self) {
        let (process, coverage) = (&self.process, &mut self.oracle.coverage);
        coverage.add(Case::Expired, process.total(|stats| &stats.expired));
        coverage.add(Case::Dropped, process.total(|stats| &stats.dropped_oldest));
        coverage.add(Case::FeedBehind, process.total(|stats| &stats.feeds_behind));
        coverage.add(Case::HistoryEvicted, process.total(|stats| &stats.history_evicted));
        coverage.add(Case::SnapshotEvicted, process.total(|stats| &stats.snapshots_evicted));
        coverage.add(Case::SnapshotExpired, process.total(|stats| &stats.snapshots_expired));
        coverage.add(Case::Rewrite, (process.broker.kept_bytes() > 0).into());
    }
}
