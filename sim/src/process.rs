//! One run of the broker, from a start to a stop: its shards, and stand-ins for the server's
//! threads and queues. Each queue keeps its own order and draws its own delays, so together they
//! produce every reordering that the design allows.

use std::collections::VecDeque;
use std::sync::Arc;

use fastrand::Rng;
use millrace_core::{
    Broker, Caller, ConnectionId, LogId, LogSet, Message, Metric, Millis, Now, Pattern, Placement,
    Policy, Request, RequestId, Shard, ShardId, Stats, Store, Topics,
};
use millrace_meter::measure;
use millrace_wal::{FaultyDisk, Job, JobQueue, JobResult, OpenError};

use crate::bounds::TURN_COST_MAX;
use crate::network::{ClientId, Network};
use crate::plan::Plan;
use crate::random::RngExt;

/// A shard that asks for this many turns in a row without new input is spinning.
const BUSY_TURNS_MAX: u32 = 100;

/// Each job is for a segment, a reader or a maintenance tick, and no run has this many.
const QUEUED_JOBS_MAX: usize = 256;

/// How a run of the broker ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stop {
    Clean,
    Kill,
    PowerCut,
}

pub(crate) struct Process {
    pub(crate) network: Network,
    pub(crate) broker: Arc<Broker>,
    pub(crate) shard_threads: Vec<ShardThread>,
    pub(crate) disk_threads: Vec<DiskThread>,
    /// The machine crashes during the next job of this lane that has enough disk operations.
    pub(crate) crash_in_lane: Option<JobQueue>,
    placement: Arc<Placement>,
    started_at: u64,
    clocks: Now,
    latency_ms: u64,
    rng: Rng,
}

pub(crate) struct ShardThread {
    core: Shard<()>,
    stats: Arc<Stats>,
    /// The incoming queue from each of the other shards.
    pub(crate) links: Vec<DelayQueue<Vec<Message>>>,
    pub(crate) stalled_until: u64,
    due_at: u64,
    busy_turns: u32,
}

/// The thread that runs the jobs of one lane of one log.
pub(crate) struct DiskThread {
    log: LogId,
    shard: usize,
    pub(crate) jobs: DelayQueue<Job>,
    pub(crate) results: DelayQueue<JobResult>,
}

/// A queue in which each item becomes available at its own time, in order.
pub(crate) struct DelayQueue<T> {
    items: VecDeque<(u64, T)>,
    pub(crate) stalled_until: u64,
}

impl<T> DelayQueue<T> {
    fn new() -> Self {
        Self { items: VecDeque::new(), stalled_until: 0 }
    }

    fn pop(&mut self, now: u64) -> Option<T> {
        let is_due = |(at, _): &mut (u64, T)| self.stalled_until.max(*at) <= now;
        self.items.pop_front_if(is_due).map(|(_, item)| item)
    }
}

impl Process {
    /// Recovers the logs and assigns them to `shards`, as the server does.
    pub(crate) fn start(
        plan: &Plan,
        disks: &[Arc<FaultyDisk>],
        shards: usize,
        now: u64,
        mut rng: Rng,
    ) -> Result<Self, OpenError> {
        let broker = Broker::new(plan.config.clone());
        let of_table =
            |it: &Policy| LogSet::new(&broker, Some(it.scope.clone()), it.config.clone());
        let mut sets = vec![LogSet::default_of(&broker)];
        sets.extend(plan.tables.iter().map(of_table));
        let logs = || (0..disks.len() as u16).map(LogId);
        let open = |log: LogId| {
            let index = usize::from(log.0);
            Store::open(log, disks[index].clone(), &sets[index / plan.config.logs], rng.u32(..))
        };
        let mut stores = logs().map(open).collect::<Result<Vec<_>, _>>()?;

        // Pins that differ from start to start must not move a topic that exists.
        let pattern =
            Pattern::parse("a pin", rng.pick(&["t0", "t*", "none"])).expect("it is valid");
        let pins = vec![(pattern, LogId(rng.u16(..plan.config.logs as u16)))];
        let (default, further) = stores.split_at(plan.config.logs);
        let further = further.iter().map(|store| (store.id(), store.topic_names()));
        let placement = Placement::new(default.iter().map(Store::topic_names), shards, pins);
        let placement = Arc::new(placement.with_sets(plan.sets.clone(), further));

        let thread = |id: ShardId| {
            let own = stores.extract_if(.., |store| placement.shard_of(store.id()) == id).collect();
            let (stats, seed) = (Arc::<Stats>::default(), std::array::from_fn(|_| rng.u8(..)));
            let core = Shard::new(id, Arc::clone(&placement), own, Arc::clone(&stats), seed);
            let links = (0..shards).map(|_| DelayQueue::new()).collect();
            ShardThread { core, stats, links, stalled_until: 0, due_at: now, busy_turns: 0 }
        };
        let disk_thread = |log: LogId| {
            let shard = placement.shard_of(log).0.into();
            DiskThread { log, shard, jobs: DelayQueue::new(), results: DelayQueue::new() }
        };
        Ok(Self {
            network: Network::default(),
            shard_threads: (0..shards as u16).map(ShardId).map(thread).collect(),
            disk_threads: logs().flat_map(|log| JobQueue::ALL.map(|_| disk_thread(log))).collect(),
            broker,
            crash_in_lane: None,
            placement,
            started_at: now,
            clocks: Now::default(),
            latency_ms: plan.latency_ms,
            rng,
        })
    }

    pub(crate) fn set_time(&mut self, now: u64, unix_ms: u64) {
        self.network.now = now;
        self.clocks = Now { steady: Millis(now - self.started_at), unix_ms };
    }

    /// The logs that a feed on `topics` reads.
    pub(crate) fn logs_of(&self, topics: &Topics) -> Vec<usize> {
        self.placement.logs_holding(topics).into_iter().map(|log| log.0.into()).collect()
    }

    /// Connects a client to a random shard.
    pub(crate) fn connect(&mut self, client: ClientId) -> ConnectionId {
        self.network.connect(client, self.rng.usize(..self.shard_threads.len()))
    }

    /// Wakes the shard of a connection, so that the caller can give it input.
    pub(crate) fn shard_of(&mut self, conn: ConnectionId) -> &mut Shard<()> {
        self.shard_threads[self.network.connection(conn).shard].wake(self.clocks)
    }

    pub(crate) fn shards(&mut self) -> impl Iterator<Item = &mut Shard<()>> {
        self.shard_threads.iter_mut().map(|thread| thread.wake(self.clocks))
    }

    pub(crate) fn request(
        &mut self,
        client: ClientId,
        conn: ConnectionId,
        request: Request,
    ) -> RequestId {
        let request_id = self.network.request_id(client);
        self.shard_of(conn).request(request_id, &Caller::default(), request);
        request_id
    }

    /// Notifies the shards of the connections that have room again.
    pub(crate) fn drain_connections(&mut self) {
        while let Some(conn) = self.network.next_drained() {
            let shard = self.network.connection(conn).shard;
            self.shard_threads[shard].wake(self.clocks).on_writable(conn);
        }
    }

    /// Runs the jobs that are due. If the machine crashed in one, returns its lane and the file.
    pub(crate) fn run_jobs(&mut self, disks: &[Arc<FaultyDisk>]) -> Option<(JobQueue, String)> {
        let now = self.network.now;
        for disk_thread in &mut self.disk_threads {
            while let Some(job) = disk_thread.jobs.pop(now) {
                let (lane, disk) = (job.queue(), &disks[usize::from(disk_thread.log.0)]);
                let (done, halted_in) = match self.crash_in_lane == Some(lane) {
                    true => disk.halt_after(self.rng.pick(&[0, 1, 2, 3, 5, 8]), || job.run()),
                    false => (job.run(), None),
                };
                if let Some(file) = halted_in {
                    return Some((lane, file));
                }
                disk_thread.results.items.push_back((now + self.rng.u64(..=self.latency_ms), done));
            }
        }
        None
    }

    /// Gives a shard its mail, and a turn if it has any or has asked for one. Returns whether it
    /// took a turn.
    pub(crate) fn turn(&mut self, shard: usize) -> bool {
        let mut has_turned = false;
        if let Err(overrun) = measure(TURN_COST_MAX, || has_turned = self.try_turn(shard)) {
            panic!("a turn of shard {shard} costs {overrun}");
        }
        has_turned
    }

    fn try_turn(&mut self, shard: usize) -> bool {
        let (now, thread) = (self.network.now, &mut self.shard_threads[shard]);
        if thread.stalled_until > now {
            return false;
        }
        for from in 0..thread.links.len() {
            while let Some(messages) = thread.links[from].pop(now) {
                thread.wake(self.clocks).receive(messages);
            }
        }
        for disk_thread in
            self.disk_threads.iter_mut().filter(|disk_thread| disk_thread.shard == shard)
        {
            while let Some(done) = disk_thread.results.pop(now) {
                thread.wake(self.clocks).complete(disk_thread.log, done);
            }
        }
        if thread.due_at > now {
            return false;
        }
        thread.core.set_time(self.clocks);
        thread.due_at = self.started_at.saturating_add(thread.core.turn(&mut self.network).0);
        thread.busy_turns = if thread.due_at <= now { thread.busy_turns + 1 } else { 0 };
        assert!(thread.busy_turns < BUSY_TURNS_MAX, "shard {shard} spins");
        self.dispatch_output(shard);
        true
    }

    fn dispatch_output(&mut self, shard: usize) {
        let mut arrival = || self.network.now + self.rng.u64(..=self.latency_ms);
        while let Some((log, job)) = self.shard_threads[shard].core.poll_job() {
            let lane = job.queue();
            let disk_thread =
                &mut self.disk_threads[usize::from(log.0) * JobQueue::ALL.len() + lane as usize];
            disk_thread.jobs.items.push_back((arrival(), job));
            assert!(disk_thread.jobs.items.len() < QUEUED_JOBS_MAX, "{lane:?} jobs pile up");
        }
        for to in 0..self.shard_threads.len() {
            let messages = std::mem::take(&mut self.shard_threads[shard].core.outboxes()[to]);
            if !messages.is_empty() {
                self.shard_threads[to].links[shard].items.push_back((arrival(), messages));
            }
        }
    }

    /// Whether every shard has handled all that clients, other shards and disk reads have sent it.
    /// A consumer that was disconnected before such a moment holds no deliveries after it.
    pub(crate) fn is_quiet(&self) -> bool {
        let has_mail =
            |thread: &ShardThread| thread.links.iter().any(|link| !link.items.is_empty());
        let mut readers =
            self.disk_threads.iter().skip(JobQueue::Read as usize).step_by(JobQueue::ALL.len());
        self.shard_threads
            .iter()
            .all(|thread| thread.due_at > self.network.now && !has_mail(thread))
            && readers.all(|it| it.jobs.items.is_empty() && it.results.items.is_empty())
    }

    /// As in the server, a shard that has closed its logs takes no more turns.
    pub(crate) fn end_closed_shards(&mut self) -> bool {
        let has_turned = |thread: &&mut ShardThread| thread.due_at > 0;
        for thread in self
            .shard_threads
            .iter_mut()
            .filter(has_turned)
            .filter(|thread| thread.core.is_closed())
        {
            thread.stalled_until = u64::MAX;
        }
        self.shard_threads.iter().all(|thread| thread.stalled_until == u64::MAX)
    }

    /// The sum of one of the broker's own metrics over all shards.
    pub(crate) fn total(&self, metric: impl Fn(&Stats) -> &Metric) -> u64 {
        self.shard_threads.iter().map(|thread| metric(&thread.stats).get()).sum()
    }
}

impl ShardThread {
    fn wake(&mut self, clocks: Now) -> &mut Shard<()> {
        (self.due_at, self.busy_turns) = (0, 0);
        self.core.set_time(clocks);
        &mut self.core
    }
}
