//! One run of the broker: two shards, each with a log on a faulty disk.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;

use fastrand::Rng;
use millrace_core::{
    Answer, ApiError, Broker, Caller, ClientSink, Config, ConnectionId, Delivery, EventBatch,
    EventBuf, FeedNotice, InitialKind, LogId, LogSet, Millis, Name, Now, Parser, Pattern,
    Placement, Request, RequestId, Shard, ShardId, SnapshotMode, Store,
};
use millrace_wal::{FaultyDisk, Job};
use serde_json::Value;

/// What outlives a run.
pub(crate) struct Machine {
    config: Config,
    disks: [Arc<FaultyDisk>; 2],
}

impl Machine {
    pub(crate) fn draw(snapshot_mode: SnapshotMode, rng: &mut Rng) -> Self {
        let config = Config {
            logs: 2,
            snapshot_mode,
            segment_bytes: 32 << 10,
            event_bytes_max: 16 << 10,
            retention_bytes: rng.choice([400 << 10, 1 << 30]).unwrap(),
            snapshot_bytes: 200 << 10,
            cache_expiry_ms: rng.choice([100, 100_000]).unwrap(),
            will_grace_ms: 300,
            ..Config::example()
        };
        Self { config, disks: [(); 2].map(|()| Arc::new(FaultyDisk::new(rng.u64(..)))) }
    }

    pub(crate) fn crash(&self, cuts_power: bool) {
        self.disks.iter().for_each(|disk| if cuts_power { disk.cut_power() } else { disk.kill() });
    }
}

pub(crate) struct Received {
    pub(crate) topic: String,
    pub(crate) offset: usize,
    pub(crate) cursor: String,
    pub(crate) kind: Option<InitialKind>,
    pub(crate) event: Value,
}

pub(crate) enum Output {
    Answer(Result<Answer, ApiError>),
    Event(Received),
    Notice(FeedNotice),
}

#[derive(Default)]
struct Clients {
    now: u64,
    requests: HashMap<RequestId, ConnectionId>,
    stalled_until: BTreeMap<u64, u64>,
    output: Vec<(ConnectionId, Output)>,
}

pub(crate) struct Process {
    broker: Arc<Broker>,
    shards: Vec<Shard<()>>,
    jobs: [VecDeque<Job>; 2],
    clients: Clients,
    last_request: usize,
}

pub(crate) fn event_of(json: &Value) -> EventBuf {
    EventBuf::new(Parser::default().parse_str(&json.to_string()).unwrap(), usize::MAX).unwrap()
}

pub(crate) fn name(topic: &str) -> Name {
    Name::topic(topic).unwrap()
}

impl Process {
    pub(crate) fn start(machine: &Machine, now: u64, rng: &mut Rng) -> Self {
        let broker = Broker::new(machine.config.clone());
        let set = LogSet::default_of(&broker);
        let stores = [0, 1].map(|log| {
            Store::open(LogId(log), machine.disks[usize::from(log)].clone(), &set, rng.u32(..))
                .unwrap()
        });
        let pins = [("t0", 0), ("t1", 1)]
            .map(|(topic, log)| (Pattern::parse("topic", topic).unwrap(), LogId(log)));
        let placement =
            Arc::new(Placement::new(stores.iter().map(Store::topic_names), 2, pins.into()));
        let shard = |(id, store)| {
            Shard::new(
                ShardId(id),
                Arc::clone(&placement),
                vec![store],
                Arc::default(),
                std::array::from_fn(|_| rng.u8(..)),
            )
        };
        let (shards, clients) =
            ((0..).zip(stores).map(shard).collect(), Clients { now, ..Clients::default() });
        Self { broker, shards, jobs: Default::default(), clients, last_request: 0 }
    }

    pub(crate) fn shard(&mut self, conn: ConnectionId) -> &mut Shard<()> {
        &mut self.shards[conn.0 as usize % 2]
    }

    pub(crate) fn request_id(&mut self, conn: ConnectionId) -> RequestId {
        self.last_request += 1;
        self.clients.requests.insert(RequestId(self.last_request), conn);
        RequestId(self.last_request)
    }

    pub(crate) fn request(&mut self, conn: ConnectionId, request: Request) {
        let id = self.request_id(conn);
        self.shard(conn).request(id, &Caller::default(), request);
    }

    pub(crate) fn open_demand(&mut self, conn: ConnectionId, topic: &str) {
        let account = self.broker.accounts.of(None);
        self.shard(conn)
            .open_demand((conn, ()), (&Caller::default(), &account), name(topic))
            .unwrap();
    }

    pub(crate) fn stall(&mut self, conn: ConnectionId, ms: u64) {
        self.clients.stalled_until.insert(conn.0, self.clients.now + ms);
    }

    /// The answers to a connection's earlier requests go nowhere.
    pub(crate) fn disconnect(&mut self, conn: ConnectionId) {
        self.clients.requests.retain(|_, other| *other != conn);
    }

    /// Runs turns without letting time pass, and returns what is sent. No client may be waiting for anything else.
    pub(crate) fn settle(&mut self) -> Vec<Output> {
        let mut rng = Rng::with_seed(0);
        (0..200)
            .flat_map(|_| self.turn(self.clients.now, &mut rng))
            .map(|(_, output)| output)
            .collect()
    }

    pub(crate) fn turn(&mut self, now: u64, rng: &mut Rng) -> Vec<(ConnectionId, Output)> {
        self.clients.now = now;
        for (conn, _) in self.clients.stalled_until.extract_if(.., |_, until| *until <= now) {
            self.shards[conn as usize % 2].on_writable(ConnectionId(conn));
        }
        for index in 0..2 {
            let (shard, jobs) = (&mut self.shards[index], &mut self.jobs[index]);
            shard.set_time(Now { steady: Millis(now), unix_ms: 1_800_000_000_000 + now });
            shard.turn(&mut self.clients);
            jobs.extend(std::iter::from_fn(|| shard.poll_job()).map(|(_, job)| job));
            while rng.u8(..4) > 0
                && let Some(job) = jobs.pop_front()
            {
                shard.complete(LogId(index as u16), job.run());
            }
            if rng.u8(..3) > 0 {
                let messages = std::mem::take(&mut shard.outboxes()[1 - index]);
                self.shards[1 - index].receive(messages);
            }
        }
        std::mem::take(&mut self.clients.output)
    }
}

impl ClientSink<()> for Clients {
    fn answer(&mut self, request_id: RequestId, answer: Result<Answer, ApiError>) {
        self.output
            .extend(self.requests.remove(&request_id).map(|conn| (conn, Output::Answer(answer))));
    }

    fn stored(&mut self, _: RequestId) {}

    fn has_room(&mut self, conn: ConnectionId) -> bool {
        !self.stalled_until.contains_key(&conn.0)
    }

    fn is_connected(&mut self, _: ConnectionId) -> bool {
        true
    }

    fn restore_login(&mut self, _: &str) -> Option<Caller> {
        Some(Caller::default())
    }

    fn deliver(&mut self, _: ConnectionId, (): (), _: Result<&[Delivery], ApiError>) {
        panic!("nobody subscribes");
    }

    fn begin_events(&mut self) {}

    fn events(&mut self, conn: ConnectionId, (): (), batch: EventBatch<'_>, skip: usize) {
        for stored in &batch.events[skip..] {
            let (json, mut cursor) = (stored.view().json(), String::new());
            assert_eq!(json.len(), stored.json_len());
            batch.write_cursor(stored, &mut cursor);
            let (topic, offset, event) = (
                stored.topic().into(),
                stored.offset().0 as usize,
                serde_json::from_str(&json).unwrap(),
            );
            self.output.push((
                conn,
                Output::Event(Received { topic, offset, cursor, kind: batch.kind, event }),
            ));
        }
    }

    fn notice(&mut self, conn: ConnectionId, (): (), notice: FeedNotice) {
        self.output.push((conn, Output::Notice(notice)));
    }
}
