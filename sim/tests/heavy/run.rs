//! One run of a script: the clock, the turns, and the checks of their cost and of the heap.

use std::collections::BTreeMap;
use std::sync::Arc;

use millrace_core::{
    Answer, ApiError, ClientSink, Config, ConnectionId, Delivery, EventBatch, FeedNotice, Metric,
    Millis, Now, RequestId, Resource, Shard, Stats,
};
use millrace_meter::{Cost, Overrun};
use millrace_wal::FaultyDisk;

use crate::bystander::{self, Bystander};
use crate::client;
use crate::process::Process;

const UNIX_MS_AT_START: u64 = 1_800_000_000_000;

/// The clock takes this many turns for a millisecond, unless the shard sleeps.
const TURNS_PER_MS: u64 = 20;

/// The most turns that one of the bystander's events may take to come back. Short turns would be of
/// no use to it at the end of a long queue.
const DELAY_TURNS_MAX: u64 = 40;

/// A run that takes this many turns does not end.
const TURNS_MAX: u64 = 3_000_000;

/// The heap that nobody is charged for: buffers, a log's index and the script's own data.
const FIXED_HEAP_BYTES: u64 = 2 << 20;

pub(crate) struct Run {
    config: Config,
    disk: Arc<FaultyDisk>,
    /// It is `None` only during a restart.
    process: Option<Process>,
    pub(crate) clients: Clients,
    is_bystander_connected: bool,
    turns: u64,
    now_ms: u64,
    started_at_ms: u64,
    phase: &'static str,
    limit: Cost,
    longest: Cost,
    heap_at_start: i64,
    /// The costliest turn of each phase that has passed the limit.
    overruns: BTreeMap<&'static str, Overrun>,
    /// The worst fault of each other kind, with its measure.
    faults: BTreeMap<&'static str, (u64, String)>,
}

/// What the shard has sent.
pub(crate) struct Clients {
    bystander: Bystander,
    /// The heavy client's answers, until its script takes them.
    pub(crate) answers: Vec<Result<Answer, ApiError>>,
    /// How many events and deliveries the heavy client's feeds and streams have had.
    pub(crate) events: usize,
    pub(crate) notices: usize,
    pub(crate) unawaited_answers: usize,
    /// The heavy client's connections have no room.
    pub(crate) is_stalled: bool,
}

pub(crate) struct Report {
    pub(crate) longest: Cost,
    pub(crate) faults: Vec<String>,
}

impl Run {
    pub(crate) fn start(config: Config, limit: Cost) -> Self {
        let (heap_at_start, disk) = (millrace_meter::heap_bytes(), Arc::new(FaultyDisk::new(0)));
        let (bystander, answers) = (Bystander::new(), Vec::new());
        let mut run = Self {
            process: Some(Process::start(&config, &disk, 0)),
            config,
            disk,
            clients: Clients {
                bystander,
                answers,
                events: 0,
                notices: 0,
                unawaited_answers: 0,
                is_stalled: false,
            },
            is_bystander_connected: false,
            turns: 0,
            now_ms: 0,
            started_at_ms: 0,
            phase: "the script",
            limit,
            longest: Cost::default(),
            heap_at_start,
            overruns: BTreeMap::new(),
            faults: BTreeMap::new(),
        };
        run.connect_bystander();
        run
    }

    /// Puts whatever the script has left through the broker's own work: timeouts, a checkpoint,
    /// retention, a restart, the expiry of subscriptions, and a clean stop.
    pub(crate) fn finish(mut self) -> Report {
        self.rest();
        self.phase = "ageing";
        self.pass(self.config.retention_ms * 3 / 2);
        self.phase = "a restart";
        self.restart();
        self.phase = "idle expiry";
        self.pass(self.config.idle_expiry_ms + self.config.retention_ms);
        self.phase = "a stop";
        self.disconnect_bystander();
        self.turn(Shard::drain);
        self.turn(Shard::close);
        while !self.process().shard.is_closed() {
            self.turn(|_| ());
        }
        let overruns =
            self.overruns.iter().map(|(phase, it)| format!("in {phase}: a turn costs {it}"));
        let faults = overruns.chain(self.faults.into_values().map(|(_, fault)| fault)).collect();
        Report { longest: self.longest, faults }
    }

    /// Takes a turn, in which the shard gets `input` beside the bystander's.
    pub(crate) fn turn(&mut self, input: impl FnOnce(&mut Shard<()>)) {
        self.turns += 1;
        assert!(self.turns < TURNS_MAX, "in {}: the work does not end", self.phase);
        self.now_ms += u64::from(self.turns.is_multiple_of(TURNS_PER_MS));
        let now = Now { steady: self.steady(), unix_ms: UNIX_MS_AT_START + self.now_ms };

        let usual = self.is_bystander_connected.then(|| self.clients.bystander.input(self.turns));
        let input = |shard: &mut Shard<()>| {
            input(shard);
            usual.into_iter().for_each(|usual| usual(shard));
        };
        let process = self.process.as_mut().expect("it runs");
        let cost =
            process.turn(now, self.limit, input, &mut self.clients).unwrap_or_else(|overrun| {
                let (cost, weight) =
                    (overrun.cost, |it: Cost| it.blocks + 50 * it.allocator_calls + it.bytes / 4);
                if self
                    .overruns
                    .get(self.phase)
                    .is_none_or(|worst| weight(worst.cost) < weight(cost))
                {
                    self.overruns.insert(self.phase, overrun);
                }
                cost
            });
        self.longest = self.longest.zip(cost, u64::max);

        let delay = self.clients.bystander.waits_since().map_or(0, |since| self.turns - since);
        if delay > DELAY_TURNS_MAX {
            self.fail(
                "delay",
                delay,
                format!(
                    "the bystander waits for {delay} turns, on its {}",
                    self.clients.bystander.slowest_path()
                ),
            );
        }
        self.check_limit(millrace_meter::heap_bytes());
    }

    /// Takes a turn with no input, after sleeping for as long as the shard would.
    pub(crate) fn idle_turn(&mut self) {
        if self.is_idle() {
            self.now_ms = self.started_at_ms + self.process().due.0;
        }
        self.turn(|_| ());
    }

    /// Lets at least this much time pass, until the shard has nothing to do. Then the heap must be
    /// about what the accounts say.
    pub(crate) fn pass(&mut self, ms: u64) {
        let until_ms = self.now_ms + ms;
        while self.now_ms < until_ms || !self.is_idle() {
            self.idle_turn();
        }
        let (heap, charged) = (
            self.own_bytes(millrace_meter::heap_bytes()),
            self.process().broker.accounts.used(Resource::Memory),
        );
        // The charges are estimates.
        if let Some(excess) = heap.checked_sub(charged * 5 / 4 + self.uncharged_bytes_max()) {
            self.fail(
                "charges",
                excess,
                format!("the heap has {heap} bytes, and {charged} are charged"),
            );
        }
    }

    /// Has the machine stand still, so that all the timers of this time fire in one turn.
    pub(crate) fn pause(&mut self, ms: u64) {
        self.pass(0);
        self.now_ms += ms;
        self.turn(|_| ());
        self.rest();
    }

    /// Waits until the shard has done all that it has to do soon.
    pub(crate) fn rest(&mut self) {
        self.pass(200);
    }

    /// Kills the broker, and starts it again.
    pub(crate) fn restart(&mut self) {
        self.disconnect_bystander();
        self.process = None;
        self.disk.kill();
        self.started_at_ms = self.now_ms;
        let start = || Process::start(&self.config, &self.disk, self.turns as u8);
        let (process, peak) = millrace_meter::with_peak(start);
        self.process = Some(process);
        self.check_limit(peak);
        // The server accepts connections only after this.
        self.rest();
        self.connect_bystander();
    }

    /// One of the broker's metrics, by which a script shows that it has had its effect.
    pub(crate) fn metric(&self, metric: impl Fn(&Stats) -> &Metric) -> usize {
        metric(&self.process().stats).get() as usize
    }

    fn connect_bystander(&mut self) {
        self.turn(Bystander::connect);
        self.rest();
        self.is_bystander_connected = true;
    }

    pub(crate) fn disconnect_bystander(&mut self) {
        self.is_bystander_connected = false;
        self.rest();
    }

    pub(crate) fn process_mut(&mut self) -> &mut Process {
        self.process.as_mut().expect("it runs")
    }

    pub(crate) fn process(&self) -> &Process {
        self.process.as_ref().expect("it runs")
    }

    fn steady(&self) -> Millis {
        Millis(self.now_ms - self.started_at_ms)
    }

    fn is_idle(&mut self) -> bool {
        self.process().due > self.steady() && self.clients.bystander.waits_since().is_none()
    }

    /// The broker's part of a reading of the thread's heap.
    fn own_bytes(&self, reading: i64) -> u64 {
        (reading - self.heap_at_start - self.disk.heap_bytes() as i64).max(0) as u64
    }

    fn check_limit(&mut self, reading: i64) {
        let (heap, limit) = (self.own_bytes(reading), self.config.client_memory_bytes);
        if heap > limit + self.uncharged_bytes_max() {
            self.fail(
                "limit",
                heap,
                format!("the heap has {heap} bytes, under a limit of {limit}"),
            );
        }
    }

    /// The heap that is on no account: the caches have budgets of their own.
    fn uncharged_bytes_max(&self) -> u64 {
        let Config { cache_bytes, subjects_memory_bytes, dedup_bytes, .. } = self.config;
        FIXED_HEAP_BYTES + cache_bytes + subjects_memory_bytes + dedup_bytes
    }

    fn fail(&mut self, kind: &'static str, measure: u64, fault: String) {
        let worst = self.faults.entry(kind).or_default();
        if measure >= worst.0 {
            *worst = (measure, format!("in {}: {fault}", self.phase));
        }
    }
}

impl ClientSink<()> for Clients {
    fn answer(&mut self, request_id: RequestId, answer: Result<Answer, ApiError>) {
        match request_id {
            bystander::REQUEST => self.bystander.on_answer(answer),
            client::UNAWAITED => self.unawaited_answers += 1,
            _ => self.answers.push(answer),
        }
    }

    fn stored(&mut self, _: RequestId) {}

    fn has_room(&mut self, conn: ConnectionId) -> bool {
        !self.is_stalled || [bystander::FEED, bystander::STREAM].contains(&conn)
    }

    fn is_connected(&mut self, _: ConnectionId) -> bool {
        true
    }

    fn deliver(&mut self, conn: ConnectionId, (): (), deliveries: Result<&[Delivery], ApiError>) {
        let deliveries = deliveries.expect("no stream is ended");
        match conn {
            bystander::STREAM => deliveries.iter().for_each(|it| self.bystander.on_delivery(it)),
            _ => self.events += deliveries.len(),
        }
    }

    fn begin_events(&mut self) {}

    fn events(&mut self, conn: ConnectionId, (): (), batch: EventBatch<'_>, skip: usize) {
        let events = batch.events[skip..].iter();
        match conn {
            bystander::FEED => events.for_each(|it| self.bystander.on_event(it.offset())),
            _ => self.events += events.len(),
        }
    }

    fn notice(&mut self, conn: ConnectionId, (): (), _: FeedNotice) {
        self.notices += usize::from(conn != bystander::FEED);
    }
}
