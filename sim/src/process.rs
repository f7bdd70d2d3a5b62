//! One run of the broker, from a start to a stop: its shards, and what the server's threads and
//! queues do for them. Each queue keeps its own order and delays by its own dice, so together they
//! reorder all that the design allows.

use std::collections::VecDeque;
use std::sync::Arc;

use fastrand::Rng;
use millrace_core::{
    Broker, Caller, ConnectionId, LogId, Message, Metric, Millis, Name, Now, Pattern, Placement,
    Request, RequestId, Shard, ShardId, Stats, Store,
};
use millrace_wal::{Done, FaultyDisk, Job, Lane, OpenError};

use crate::clients::ClientId;
use crate::dice::Dice;
use crate::plan::Plan;
use crate::wire::Wire;

/// A shard that wants this many turns in a row, with nothing new to look at, is spinning.
const BUSY_TURNS_MAX: u32 = 100;

/// Each job is for a segment, a reader or a tick of upkeep, and no run has this many.
const QUEUED_JOBS_MAX: usize = 256;

pub(crate) struct Process {
    pub(crate) wire: Wire,
    pub(crate) broker: Arc<Broker>,
    pub(crate) nodes: Vec<Node>,
    pub(crate) helpers: Vec<Helper>,
    /// The machine stops within the next job of this lane that is long enough.
    pub(crate) ambush: Option<Lane>,
    placement: Arc<Placement>,
    started_at: u64,
    clocks: Now,
    latency_ms: u64,
    rng: Rng,
}

/// A shard and its thread.
pub(crate) struct Node {
    core: Shard<()>,
    stats: Arc<Stats>,
    /// From each of the other shards.
    pub(crate) links: Vec<Line<Vec<Message>>>,
    pub(crate) stalled_until: u64,
    due_at: u64,
    busy_turns: u32,
}

/// The thread of one lane of one log.
pub(crate) struct Helper {
    log: LogId,
    shard: usize,
    pub(crate) jobs: Line<Job>,
    pub(crate) results: Line<Done>,
}

/// A queue whose items each take some time to come through.
pub(crate) struct Line<T> {
    items: VecDeque<(u64, T)>,
    pub(crate) stalled_until: u64,
}

impl<T> Line<T> {
    fn new() -> Self {
        Self { items: VecDeque::new(), stalled_until: 0 }
    }

    fn pop(&mut self, now: u64) -> Option<T> {
        let is_due = |(at, _): &mut (u64, T)| self.stalled_until.max(*at) <= now;
        self.items.pop_front_if(is_due).map(|(_, item)| item)
    }
}

impl Process {
    /// Recovers the logs and deals them to `shards`, as the server does.
    pub(crate) fn start(
        plan: &Plan,
        disks: &[Arc<FaultyDisk>],
        shards: usize,
        now: u64,
        mut rng: Rng,
    ) -> Result<Self, OpenError> {
        let broker = Broker::new(plan.config.clone());
        let logs = || (0..disks.len() as u16).map(LogId);
        let open =
            |log: LogId| Store::open(log, disks[usize::from(log.0)].clone(), &broker, rng.u32(..));
        let mut stores = logs().map(open).collect::<Result<Vec<_>, _>>()?;

        // Pins that differ from start to start must not move a topic that exists.
        let pattern =
            Pattern::parse("a pin", rng.pick(&["t0", "t*", "none"])).expect("it is valid");
        let pins = vec![(pattern, LogId(rng.u16(..disks.len() as u16)))];
        let placement =
            Arc::new(Placement::new(stores.iter().map(Store::topic_names), shards, pins));

        let node = |id: ShardId| {
            let own = stores.extract_if(.., |store| placement.shard_of(store.id()) == id).collect();
            let (stats, seed) = (Arc::<Stats>::default(), std::array::from_fn(|_| rng.u8(..)));
            let core = Shard::new(id, Arc::clone(&placement), own, Arc::clone(&stats), seed);
            let links = (0..shards).map(|_| Line::new()).collect();
            Node { core, stats, links, stalled_until: 0, due_at: now, busy_turns: 0 }
        };
        let helper = |log: LogId| {
            let shard = placement.shard_of(log).0.into();
            Helper { log, shard, jobs: Line::new(), results: Line::new() }
        };
        Ok(Self {
            wire: Wire::default(),
            nodes: (0..shards as u16).map(ShardId).map(node).collect(),
            helpers: logs().flat_map(|log| Lane::ALL.map(|_| helper(log))).collect(),
            broker,
            ambush: None,
            placement,
            started_at: now,
            clocks: Now::default(),
            latency_ms: plan.latency_ms,
            rng,
        })
    }

    pub(crate) fn set_time(&mut self, now: u64, unix_ms: u64) {
        self.wire.now = now;
        self.clocks = Now { steady: Millis(now - self.started_at), unix_ms };
    }

    /// The log of a topic, or with none, all logs.
    pub(crate) fn logs_of(&self, topic: Option<&Name>) -> Vec<usize> {
        match topic {
            Some(topic) => vec![self.placement.log_of(topic).0.into()],
            None => (0..self.broker.config.logs).collect(),
        }
    }

    /// Connects a client to any shard.
    pub(crate) fn connect(&mut self, client: ClientId) -> ConnectionId {
        self.wire.connect(client, self.rng.usize(..self.nodes.len()))
    }

    /// The shard of a connection, to hand it some input.
    pub(crate) fn shard_of(&mut self, conn: ConnectionId) -> &mut Shard<()> {
        self.nodes[self.wire.connection(conn).shard].wake(self.clocks)
    }

    pub(crate) fn shards(&mut self) -> impl Iterator<Item = &mut Shard<()>> {
        self.nodes.iter_mut().map(|node| node.wake(self.clocks))
    }

    pub(crate) fn request(
        &mut self,
        client: ClientId,
        conn: ConnectionId,
        request: Request,
    ) -> RequestId {
        let request_id = self.wire.request_id(client);
        self.shard_of(conn).request(request_id, &Caller::default(), request);
        request_id
    }

    /// Tells the shards of the connections that have room again.
    pub(crate) fn drain_connections(&mut self) {
        while let Some(conn) = self.wire.next_drained() {
            let shard = self.wire.connection(conn).shard;
            self.nodes[shard].wake(self.clocks).drained(conn);
        }
    }

    /// Runs the jobs that are due. If the machine stopped in one, returns its lane and the file.
    pub(crate) fn run_jobs(&mut self, disks: &[Arc<FaultyDisk>]) -> Option<(Lane, String)> {
        let now = self.wire.now;
        for helper in &mut self.helpers {
            while let Some(job) = helper.jobs.pop(now) {
                let (lane, disk) = (job.lane(), &disks[usize::from(helper.log.0)]);
                let (done, halted_in) = match self.ambush == Some(lane) {
                    true => disk.halt_after(self.rng.pick(&[0, 1, 2, 3, 5, 8]), || job.run()),
                    false => (job.run(), None),
                };
                if let Some(file) = halted_in {
                    return Some((lane, file));
                }
                helper.results.items.push_back((now + self.rng.u64(..=self.latency_ms), done));
            }
        }
        None
    }

    /// Gives a shard its mail and a turn, if it has any mail or asked for one. Returns whether so.
    pub(crate) fn turn(&mut self, shard: usize) -> bool {
        let (now, node) = (self.wire.now, &mut self.nodes[shard]);
        if node.stalled_until > now {
            return false;
        }
        for from in 0..node.links.len() {
            while let Some(messages) = node.links[from].pop(now) {
                node.wake(self.clocks).receive(messages);
            }
        }
        for helper in self.helpers.iter_mut().filter(|helper| helper.shard == shard) {
            while let Some(done) = helper.results.pop(now) {
                node.wake(self.clocks).complete(helper.log, done);
            }
        }
        if node.due_at > now {
            return false;
        }
        node.core.set_time(self.clocks);
        node.due_at = self.started_at.saturating_add(node.core.turn(&mut self.wire).0);
        node.busy_turns = if node.due_at <= now { node.busy_turns + 1 } else { 0 };
        assert!(node.busy_turns < BUSY_TURNS_MAX, "shard {shard} spins");
        self.pass_on(shard);
        true
    }

    fn pass_on(&mut self, shard: usize) {
        let mut arrival = || self.wire.now + self.rng.u64(..=self.latency_ms);
        while let Some((log, job)) = self.nodes[shard].core.poll_job() {
            let lane = job.lane();
            let helper = &mut self.helpers[usize::from(log.0) * Lane::ALL.len() + lane as usize];
            helper.jobs.items.push_back((arrival(), job));
            assert!(helper.jobs.items.len() < QUEUED_JOBS_MAX, "{lane:?} jobs pile up");
        }
        for to in 0..self.nodes.len() {
            let messages = std::mem::take(&mut self.nodes[shard].core.outboxes()[to]);
            if !messages.is_empty() {
                self.nodes[to].links[shard].items.push_back((arrival(), messages));
            }
        }
    }

    /// Whether every shard has dealt with all that it was sent, by clients, shards or the disk's
    /// reads. A consumer that was hung up before such a moment holds nothing after it.
    pub(crate) fn is_quiet(&self) -> bool {
        let has_mail = |node: &Node| node.links.iter().any(|link| !link.items.is_empty());
        let mut readers = self.helpers.iter().skip(Lane::Read as usize).step_by(Lane::ALL.len());
        self.nodes.iter().all(|node| node.due_at > self.wire.now && !has_mail(node))
            && readers.all(|it| it.jobs.items.is_empty() && it.results.items.is_empty())
    }

    /// As in the server, a shard that has closed its logs takes no more turns.
    pub(crate) fn end_closed_shards(&mut self) -> bool {
        let has_turned = |node: &&mut Node| node.due_at > 0;
        for node in self.nodes.iter_mut().filter(has_turned).filter(|node| node.core.is_closed()) {
            node.stalled_until = u64::MAX;
        }
        self.nodes.iter().all(|node| node.stalled_until == u64::MAX)
    }

    /// One of the product's own figures, over all shards.
    pub(crate) fn total(&self, metric: impl Fn(&Stats) -> &Metric) -> u64 {
        self.nodes.iter().map(|node| metric(&node.stats).get()).sum()
    }
}

impl Node {
    fn wake(&mut self, clocks: Now) -> &mut Shard<()> {
        (self.due_at, self.busy_turns) = (0, 0);
        self.core.set_time(clocks);
        &mut self.core
    }
}
