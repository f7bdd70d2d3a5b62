//! A line from a seed: a log on a faulty disk, a network that loses, repeats and reorders packets, and
//! receivers that repair what they miss. The broker is killed, and loses its power.
//!
//! What always holds: within a session, a sequence number stands for one event, and a receiver gets each
//! once and in order. A kill keeps the session. In the end every receiver has caught up.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;
use millrace_client::{LineSession, Sequenced, Sequencer};
use millrace_core::{
    Answer, ApiError, Broker, Caller, ClientSink, Config, ConnectionId, Data, Delivery, EventBatch,
    EventBuf, FeedNotice, LogId, LogSet, Millis, Name, Now, Parser, Placement, Request, RequestId,
    Shard, ShardId, Store, Value,
};
use millrace_multicast::{LineConfig, Multicaster, Payload, Sockets, Stats};
use millrace_wal::FaultyDisk;

const TOPIC: &str = "itch";
const RECEIVERS: u16 = 3;
const FAULTY_MS: u64 = 3000;
const END_MS: u64 = FAULTY_MS + 4000;

/// The packets that are on their way, by when they arrive. A receiver is known by its port.
struct Network {
    rng: Rng,
    now_ms: u64,
    loss_percent: u8,
    to_receivers: BTreeMap<u64, Vec<(u16, Vec<u8>)>>,
    requests: VecDeque<(u16, Vec<u8>)>,
}

impl Network {
    fn is_lost(&mut self) -> bool {
        self.rng.u8(..100) < self.loss_percent
    }

    fn carry(&mut self, port: u16, packet: &[u8]) {
        let copies = if self.is_lost() { 0 } else { 1 + usize::from(self.rng.u8(..20) == 0) };
        for _ in 0..copies {
            let at = self.now_ms + self.rng.u64(1..6);
            self.to_receivers.entry(at).or_default().push((port, packet.to_vec()));
        }
    }
}

struct Wire(Rc<RefCell<Network>>);

impl Sockets for Wire {
    fn send(&mut self, packet: &[u8]) -> bool {
        let mut network = self.0.borrow_mut();
        let has_room = network.rng.u8(..20) > 0;
        (0..RECEIVERS).filter(|_| has_room).for_each(|port| network.carry(port, packet));
        has_room
    }

    fn receive_request(&mut self, buffer: &mut [u8]) -> Option<(usize, SocketAddr)> {
        let (port, request) = self.0.borrow_mut().requests.pop_front()?;
        buffer[..request.len()].copy_from_slice(&request);
        Some((request.len(), ([127, 0, 0, 1], port).into()))
    }

    fn answer(&mut self, to: SocketAddr, packet: &[u8]) {
        self.0.borrow_mut().carry(to.port(), packet);
    }
}

/// Keeps the offset of the last event that was accepted.
struct Publisher(u64);

impl ClientSink<()> for Publisher {
    fn answer(&mut self, _: RequestId, answer: Result<Answer, ApiError>) {
        let Ok(Answer::Accepted(receipt)) = answer else { panic!("{answer:?}") };
        self.0 = receipt.offset().0;
    }
    fn stored(&mut self, _: RequestId) {}
    fn has_room(&mut self, _: ConnectionId) -> bool {
        true
    }
    fn is_connected(&mut self, _: ConnectionId) -> bool {
        true
    }
    fn deliver(&mut self, _: ConnectionId, (): (), _: Result<&[Delivery], ApiError>) {}
    fn begin_events(&mut self) {}
    fn events(&mut self, _: ConnectionId, (): (), _: EventBatch<'_>, _: usize) {}
    fn notice(&mut self, _: ConnectionId, (): (), _: FeedNotice) {}
}

/// One run of the broker.
struct Process {
    shard: Shard<()>,
    multicaster: Multicaster<Wire>,
}

impl Process {
    fn start(
        disk: &Arc<FaultyDisk>,
        line: &LineConfig,
        network: &Rc<RefCell<Network>>,
        rng: &mut Rng,
    ) -> Self {
        let config =
            Config { sync_interval_ms: Some(200), segment_bytes: 64 << 10, ..Config::example() };
        let set = LogSet::default_of(&Broker::new(config));
        let store = Store::open(LogId(0), disk.clone(), &set, rng.u32(..)).unwrap();
        let placement = Placement::new([store.topic_names()].into_iter(), 1, Vec::new());
        let placement = Arc::new(placement.with_multicast());
        let shard =
            Shard::new(ShardId(0), Arc::clone(&placement), vec![store], Arc::default(), [0; 32]);
        let core = Shard::new(ShardId(1), placement, Vec::new(), Arc::default(), [0; 32]);
        let mut multicaster = Multicaster::new(core, Arc::<Stats>::default());
        multicaster.configure(vec![(line.clone(), Wire(Rc::clone(network)))]);
        Self { shard, multicaster }
    }

    fn publish(&mut self, data: &str) {
        let attributes = [("specversion", "1.0"), ("id", "1"), ("source", "/"), ("type", "t")];
        let (attributes, data) =
            (attributes.map(|(name, text)| (name, Value::Text(text))), Data::json(data));
        let event = EventBuf::from_attributes(
            &mut Parser::default(),
            attributes.into_iter(),
            data,
            1 << 20,
        )
        .unwrap();
        let request = Request::Publish { topic: Name::topic(TOPIC).unwrap(), events: event.into() };
        self.shard.request(RequestId(0), &Caller::default(), request);
    }

    fn turn(&mut self, now_ms: u64, publisher: &mut Publisher) {
        let now = Now { steady: Millis(now_ms), unix_ms: 1_800_000_000_000 + now_ms };
        self.shard.set_time(now);
        self.shard.turn(publisher);
        self.multicaster.core().receive(std::mem::take(&mut self.shard.outboxes()[1]));
        self.multicaster.turn(now);
        self.shard.receive(std::mem::take(&mut self.multicaster.core().outboxes()[0]));
        while let Some((log, job)) = self.shard.poll_job() {
            self.shard.complete(log, job.run());
        }
    }
}

struct Receiver {
    sequencer: Sequencer,
    seen: Seen,
}

#[derive(Default)]
struct Seen {
    session: Option<LineSession>,
    sessions: usize,
    last: u64,
    is_live: bool,
}

type Events = HashMap<([u8; 10], u64), Vec<u8>>;

impl Seen {
    fn check(&mut self, sequenced: Sequenced<'_>, events: &mut Events) {
        match sequenced {
            Sequenced::Session(session) => {
                *self =
                    Self { session: Some(session), sessions: self.sessions + 1, ..Self::default() };
            }
            Sequenced::Message(sequence, data) => {
                assert_eq!(sequence, self.last + 1);
                self.last = sequence;
                let known =
                    events.entry((self.session.unwrap().0, sequence)).or_insert(data.into());
                assert_eq!(known, data, "sequence number {sequence} was used again");
            }
            Sequenced::Live | Sequenced::Stale => self.is_live = sequenced == Sequenced::Live,
            Sequenced::Lost(sequences) => panic!("{sequences:?} were never repaired"),
        }
    }
}

/// Returns how often a power cut made the log use offsets again.
fn run(seed: u64) -> usize {
    let (mut rng, began) = (Rng::with_seed(seed), Instant::now());
    let line = LineConfig {
        topic: Name::topic(TOPIC).unwrap(),
        addresses: Vec::new(),
        payload: Payload::Data,
        packet_bytes: rng.usize(200..1400),
        rate: rng.bool().then_some(50_000),
        request_rate: 2000,
        request_allow: vec!["127.0.0.0/8".parse().unwrap()],
    };
    let (to_receivers, requests) = Default::default();
    let network =
        Network { rng: rng.fork(), now_ms: 0, loss_percent: rng.u8(..20), to_receivers, requests };
    let (network, disk) = (Rc::new(RefCell::new(network)), Arc::new(FaultyDisk::new(rng.u64(..))));
    let receiver = |_| Receiver {
        sequencer: Sequencer::new(TOPIC, Duration::from_secs(5), began),
        seen: Seen::default(),
    };
    let mut receivers = Vec::from_iter((0..RECEIVERS).map(receiver));
    let mut process = Process::start(&disk, &line, &network, &mut rng);
    let (mut publisher, mut events, mut power_cuts, mut reuses) =
        (Publisher(0), Events::new(), 0, 0);
    let (cuts_power, mut started_ms) = (rng.bool(), 0);

    for now_ms in 0..END_MS {
        network.borrow_mut().now_ms = now_ms;
        // A receiver tells a late packet from a new session only as far back as the session before.
        if now_ms < FAULTY_MS - 500 && now_ms > started_ms + 20 && rng.u32(..600) == 0 {
            drop(process);
            if cuts_power && rng.bool() {
                disk.cut_power();
                power_cuts += 1;
            } else {
                disk.kill();
            }
            (process, started_ms) = (Process::start(&disk, &line, &network, &mut rng), now_ms);
        }
        if now_ms < FAULTY_MS && process.multicaster.is_started() && rng.u8(..10) == 0 {
            for _ in 0..if rng.u8(..30) == 0 { 100 } else { rng.usize(1..4) } {
                process.publish(&format!(r#""{}{}""#, rng.u64(..), "x".repeat(rng.usize(..100))));
            }
        }
        let accepted = publisher.0;
        process.turn(now_ms, &mut publisher);
        reuses += usize::from(publisher.0 < accepted);

        let (mut network, now) = (network.borrow_mut(), began + Duration::from_millis(now_ms));
        for (port, packet) in network.to_receivers.remove(&now_ms).unwrap_or_default() {
            let Receiver { sequencer, seen } = &mut receivers[usize::from(port)];
            let sessions = seen.sessions;
            sequencer.on_packet(&packet, now, |it| seen.check(it, &mut events)).unwrap();
            if seen.sessions > sessions {
                sequencer.resume_at(1, now);
            }
        }
        for (port, Receiver { sequencer, seen }) in (0..).zip(&mut receivers) {
            sequencer.poll(now, |it| seen.check(it, &mut events));
            while let Some(request) = sequencer.poll_request(now) {
                if !network.is_lost() {
                    network.requests.push_back((port, request.to_vec()));
                }
            }
        }
        if now_ms == END_MS - 2000 {
            network.loss_percent = 0;
        }
    }
    for Receiver { seen, .. } in &receivers {
        assert!(seen.is_live && seen.sessions <= 1 + power_cuts);
        assert_eq!(seen.last, publisher.0);
    }
    reuses
}

#[test]
fn receivers_get_every_event_of_a_session_once_and_in_order() {
    let run = |seed| {
        println!("seed {seed}");
        run(seed)
    };
    assert!((0..24).map(run).sum::<usize>() > 0, "no power cut took an event back");
}
