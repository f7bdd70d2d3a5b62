//! Multicast lines, through the real binary with two shards. They go to unicast addresses on loopback,
//! except in `groups`.

mod groups;
mod lines;
mod policy;
mod receiver;

use std::fs;
use std::net::{SocketAddr, SocketAddrV4, UdpSocket};
use std::ops::Range;
use std::time::{Duration, Instant};

use millrace_client::{LineClient, LineItem, LineOptions, LineSession, LineStart};
use millrace_protocol::mold::{Header, Packet};
use millrace_testkit::{Broker, Launcher, Signal, TIMEOUT, event, eventually, launcher, with};
use serde_json::{Value, json};

fn with_policy(policy: &str) -> Launcher {
    let launcher = launcher!("millrace.policy.file=policy.toml");
    write_policy(&launcher, policy);
    launcher
}

fn write_policy(launcher: &Launcher, policy: &str) {
    fs::write(launcher.home().join("policy.toml"), policy).unwrap();
}

/// A table for the topic `t`, with further lines.
fn table(address: impl std::fmt::Display, more: &str) -> String {
    format!("[[multicast]]\ntopic = 't'\naddress = '{address}'\nrequest_port = 0\n{more}\n")
}

fn request_address(broker: &Broker) -> SocketAddrV4 {
    let log = broker.process.log();
    let line = log.lines().find(|line| line.contains("taking requests for gaps")).unwrap();
    line.split_once("address=").unwrap().1.trim().parse().unwrap()
}

fn numbered(number: u64) -> Value {
    with(event(number), json!({"subject": format!("s{}", number % 7), "data": {"n": number}}))
}

fn data_of(number: u64) -> String {
    format!(r#"{{"n":{number}}}"#)
}

fn publish(broker: &Broker, numbers: Range<u64>) {
    broker.publish_batch("t", numbers.map(numbered));
}

/// A socket that reads packets as they are.
struct Listener(UdpSocket);

#[derive(Debug, PartialEq, Eq)]
struct Received {
    session: LineSession,
    sequence: u64,
    messages: Vec<String>,
    bytes: usize,
}

impl Listener {
    fn on(ip: &str) -> Self {
        let socket = UdpSocket::bind((ip, 0)).unwrap();
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        Self(socket)
    }

    fn new() -> Self {
        Self::on("127.0.0.1")
    }

    fn address(&self) -> SocketAddr {
        self.0.local_addr().unwrap()
    }

    fn next(&self) -> Received {
        let mut buffer = vec![0; 1 << 16];
        let bytes = self.0.recv(&mut buffer).unwrap();
        let packet = Packet::read(&buffer[..bytes]).unwrap();
        let messages =
            packet.messages().map(|(_, it)| String::from_utf8_lossy(it).into()).collect();
        Received { session: packet.session(), sequence: packet.sequences().start, messages, bytes }
    }

    /// The next packet that is no heartbeat.
    fn next_events(&self) -> Received {
        let mut packets = (0..TIMEOUT.as_secs()).map(|_| self.next());
        packets.find(|packet| !packet.messages.is_empty()).expect("only heartbeats came")
    }

    /// The packets that have exactly the events with these numbers.
    #[track_caller]
    fn expect(&self, numbers: Range<u64>) -> Vec<Received> {
        let (mut packets, mut next) = (Vec::new(), numbers.start);
        while next < numbers.end {
            let packet = self.next_events();
            let end = next + packet.messages.len() as u64;
            assert_eq!(
                (packet.sequence, &packet.messages),
                (next, &(next..end).map(data_of).collect())
            );
            packets.push(packet);
            next = end;
        }
        assert_eq!(next, numbers.end);
        packets
    }

    fn request(&self, broker: &Broker, session: LineSession, sequence: u64, count: u16) {
        self.0
            .send_to(&Header { session, sequence, count }.to_bytes(), request_address(broker))
            .unwrap();
    }

    /// Discards the packets that wait.
    fn drain(&self) {
        self.0.set_nonblocking(true).unwrap();
        while self.0.recv(&mut [0]).is_ok() {}
        self.0.set_nonblocking(false).unwrap();
    }
}

/// A program that follows a line, and checks that no event is missing or repeated.
struct Follower {
    client: LineClient,
    /// The last offset, once there is one.
    last: Option<u64>,
    snapshots: Vec<u64>,
    events: u64,
    notices: Vec<String>,
}

impl Follower {
    fn join(options: LineOptions) -> Self {
        let (last, snapshots, events, notices) = Default::default();
        Self { client: LineClient::join(options).unwrap(), last, snapshots, events, notices }
    }

    #[track_caller]
    fn until(&mut self, is_done: impl Fn(&Self) -> bool) {
        let deadline = Instant::now() + TIMEOUT;
        while !is_done(self) {
            assert!(
                Instant::now() < deadline,
                "gave up at {:?}, after {:?}",
                self.last,
                self.notices
            );
            self.client.wait(Duration::from_millis(50));
            self.client.poll(|item| match item {
                LineItem::Snapshot(message) => {
                    self.snapshots.push(message.offset());
                    self.last = Some(message.offset());
                }
                LineItem::Event(message) => {
                    let offset = message.offset();
                    assert!(self.last.replace(offset).is_none_or(|last| offset == last + 1));
                    assert_eq!(message.data().bytes, data_of(offset).as_bytes());
                    self.events += 1;
                }
                notice => {
                    if let LineItem::Resync(_) | LineItem::Lost(_) = notice {
                        (self.last, self.snapshots) = Default::default();
                    }
                    self.notices.push(format!("{notice:?}"));
                }
            });
        }
    }

    #[track_caller]
    fn until_notices(&mut self, expected: &[&str]) {
        self.until(|it| it.notices.len() >= expected.len());
        assert_eq!(std::mem::take(&mut self.notices), expected);
    }
}
