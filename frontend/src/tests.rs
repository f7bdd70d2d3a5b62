//! Drives sessions and a real core over a transport in memory, with no socket and no thread.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use millrace_core::{
    Broker, ConnectionId, LogId, LogSet, Millis, Now, Placement, Shard, ShardId, Store,
};
use millrace_wal::MemoryDisk;

use crate::*;

const EVENT: &str = r#"{"specversion":"1.0","id":"1","source":"/","type":"t"}"#;
const TIMEOUT: Duration = Duration::from_secs(4);

/// Keeps each connection's output. A connection's id is its index.
#[derive(Default)]
struct MemoryTransport {
    connections: Vec<MemoryConnection>,
    shared: Vec<u8>,
}

#[derive(Default)]
struct MemoryConnection {
    output: Vec<u8>,
    is_finished: bool,
}

impl Transport for MemoryTransport {
    type Shared = Range<usize>;

    fn write(&mut self, conn: ConnectionId, fill: impl FnOnce(&mut Vec<u8>)) {
        fill(&mut self.connections[conn.0 as usize].output);
    }

    fn share(&mut self, fill: impl FnOnce(&mut Vec<u8>)) -> Range<usize> {
        let start = self.shared.len();
        fill(&mut self.shared);
        start..self.shared.len()
    }

    fn write_shared(&mut self, conn: ConnectionId, bytes: Range<usize>) {
        self.connections[conn.0 as usize].output.extend_from_slice(&self.shared[bytes]);
    }

    fn write_patched(&mut self, conn: ConnectionId, bytes: Range<usize>, gaps: &[u32], own: &[u8]) {
        for gap in gaps {
            self.shared[bytes.start + *gap as usize..][..own.len()].copy_from_slice(own);
        }
        self.write_shared(conn, bytes);
    }

    fn has_room(&mut self, _: ConnectionId) -> bool {
        true
    }

    fn unsent_bytes(&mut self, _: ConnectionId) -> usize {
        0
    }

    fn stalled_for(&mut self, _: ConnectionId) -> Option<Duration> {
        None
    }

    fn has_hung_up(&mut self, _: ConnectionId) -> bool {
        false
    }

    fn want_input(&mut self, _: ConnectionId) {}

    fn shut_down_output(&mut self, conn: ConnectionId) {
        self.connections[conn.0 as usize].is_finished = true;
    }

    fn close(&mut self, conn: ConnectionId) {
        self.shut_down_output(conn);
    }
}

struct Harness {
    frontend: Frontend<Range<usize>>,
    transport: MemoryTransport,
    now_ms: u64,
}

impl Harness {
    fn new() -> Self {
        let broker = Broker::new(millrace_core::Config::example());
        let stores = vec![
            Store::open(LogId(0), Arc::new(MemoryDisk), &LogSet::default_of(&broker), 1).unwrap(),
        ];
        let placement =
            Arc::new(Placement::new(stores.iter().map(Store::topic_names), 1, Vec::new()));
        let core = Shard::new(ShardId(0), placement, stores, Arc::default(), [0; 32]);
        let config = Arc::new(Config {
            broker,
            shards: 1,
            context_path: String::new(),
            advertised_url: String::new(),
            has_tls: false,
            is_bound_to_loopback: true,
            admin_token: None,
            a2a_token: None,
            cors_origins: Vec::new(),
            trusted_proxies: Vec::new(),
            publish_allow_from: Vec::new(),
            connection_feeds_max: 10.into(),
            request_timeout: TIMEOUT,
            idle_timeout: 10 * TIMEOUT,
            ws_compression: false,
            keepalive_interval: 10 * TIMEOUT,
            stall_timeout: 10 * TIMEOUT,
            has_shared_rules: Box::new(|| false),
        });
        let authenticator = Authenticator::new(Arc::clone(&config), None);
        let observer =
            Observer::new(Arc::new(AuditLog::new(&[], |_| {})), Arc::default(), Tracer::default());
        let frontend = Frontend::new(
            ShardId(0),
            core,
            config,
            Arc::default(),
            authenticator,
            observer,
            Arc::new(drop),
        );
        let mut harness = Self { frontend, transport: MemoryTransport::default(), now_ms: 0 };
        harness.run();
        harness
    }

    /// Takes turns, and does the disk's jobs, until nothing is left to do at the present time.
    fn run(&mut self) {
        let now = Now { steady: Millis(self.now_ms), unix_ms: 1_700_000_000_000 + self.now_ms };
        loop {
            self.frontend.begin_turn(now, Instant::now());
            self.frontend.resume_yielded(&mut self.transport);
            self.frontend.check_timeouts(&mut self.transport);
            let mut is_busy = self.frontend.run_core(&mut self.transport) <= now.steady;
            is_busy |= self.frontend.end_turn(&mut self.transport);
            while let Some((log, job)) = self.frontend.core().poll_job() {
                self.frontend.core().complete(log, job.run());
                is_busy = true;
            }
            if !is_busy {
                return;
            }
        }
    }

    fn connect(&mut self) -> ConnectionId {
        let conn = ConnectionId(self.transport.connections.len() as u64);
        self.transport.connections.push(MemoryConnection::default());
        self.frontend.on_open(conn, Port::Traffic, ([127, 0, 0, 1], 1).into());
        conn
    }

    fn send(&mut self, conn: ConnectionId, bytes: impl Into<Vec<u8>>) {
        self.frontend.on_bytes(conn, &mut bytes.into(), &mut self.transport);
        self.run();
    }

    fn receive(&mut self, conn: ConnectionId) -> String {
        let output = std::mem::take(&mut self.transport.connections[conn.0 as usize].output);
        String::from_utf8_lossy(&output).into_owned()
    }
}

fn publish() -> String {
    let head = "POST /events/publish?topic=t HTTP/1.1\r\nHost: h";
    format!("{head}\r\nContent-Length: {}\r\n\r\n{EVENT}", EVENT.len())
}

fn get(target: &str) -> String {
    format!("GET {target} HTTP/1.1\r\nHost: h\r\n\r\n")
}

fn statuses(output: &str) -> Vec<&str> {
    output.split("HTTP/1.1 ").skip(1).map(|response| &response[..3]).collect()
}

#[test]
fn pipelined_responses_keep_their_order_wherever_the_input_is_cut() {
    // The 404 is ready before the core has answered the publish in front of it.
    let input = [publish(), get("/nowhere"), publish()].concat();
    let mut harness = Harness::new();
    for cut in 0..=input.len() {
        let conn = harness.connect();
        harness.send(conn, &input[..cut]);
        harness.send(conn, &input[cut..]);
        assert_eq!(statuses(&harness.receive(conn)), ["202", "404", "202"], "cut at {cut}");
    }
}

#[test]
fn an_event_is_encoded_once_for_all_readers_of_one_format() {
    let mut harness = Harness::new();
    let [publisher, readers @ ..] = [(); 4].map(|()| harness.connect());
    for reader in readers {
        harness.send(reader, get("/feed?topic=t"));
        assert_eq!(statuses(&harness.receive(reader)), ["200"]);
    }
    harness.send(publisher, publish());
    let encoded = String::from_utf8(harness.transport.shared.clone()).unwrap();
    assert_eq!(encoded.matches(EVENT).count(), 1);
    for reader in readers {
        assert_eq!(harness.receive(reader), encoded);
    }
}

#[test]
fn the_bytes_after_an_upgrade_go_to_the_next_session() {
    let handshake = "GET /ws HTTP/1.1\r\nHost: h\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\
        Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n";
    let message = format!(r#"{{"op":"publish","id":7,"topic":"t","event":{EVENT}}}"#);
    // A final text frame, whose mask of zeros leaves the message as it is.
    let frame_head = [0x81, 0x80 | message.len() as u8, 0, 0, 0, 0];
    let mut harness = Harness::new();
    let conn = harness.connect();
    harness.send(conn, [handshake.as_bytes(), &frame_head, message.as_bytes()].concat());
    let output = harness.receive(conn);
    assert_eq!(statuses(&output), ["101"]);
    assert!(output.contains(r#"{"op":"ok","id":7,"offset":1,"#), "{output}");
}

#[test]
fn a_request_times_out_by_the_time_that_the_front_end_is_handed() {
    let mut harness = Harness::new();
    let conn = harness.connect();
    harness.send(conn, "GET /feed HT");
    for (now, expected) in [(TIMEOUT / 2, &[][..]), (TIMEOUT, &["408"])] {
        harness.now_ms = now.as_millis() as u64;
        harness.run();
        assert_eq!(statuses(&harness.receive(conn)), expected);
    }
    assert!(harness.transport.connections[0].is_finished);
}

#[test]
fn a_connection_with_much_to_do_takes_a_short_part_of_each_turn() {
    let post = |target: &str, body: &str| {
        format!("POST {target} HTTP/1.1\r\nHost: h\r\nContent-Length: {}\r\n\r\n{body}", body.len())
    };
    let subscribe = |n| {
        post(
            "/events/subscribe",
            &format!(r#"{{"clientId":"c{n}","topic":"u","mode":"BROADCAST"}}"#),
        )
    };
    let batch = post("/events/publish-batch?topic=v", &format!("[{}]", [EVENT; 1000].join(",")));
    for (input, answers) in [(String::from_iter((0..300).map(subscribe)), 300), (batch, 1)] {
        let mut harness = Harness::new();
        let (heavy, light) = (harness.connect(), harness.connect());
        let Harness { frontend, transport, .. } = &mut harness;
        let before = frontend.core().stats().work.get();
        frontend.on_bytes(heavy, &mut input.into_bytes(), transport);
        let work = frontend.core().stats().work.get() - before;
        assert!(work < 2 * millrace_core::SLICE_WORK as u64, "{work}");
        frontend.on_bytes(light, &mut get("/nowhere").into_bytes(), transport);
        assert_eq!(statuses(&harness.receive(light)), ["404"]);
        assert_eq!(harness.receive(heavy), "");

        harness.run();
        let output = harness.receive(heavy);
        let accepted = statuses(&output).into_iter().filter(|status| status.starts_with("20"));
        assert_eq!(accepted.count(), answers);
    }
}
