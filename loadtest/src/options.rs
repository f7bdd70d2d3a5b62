//! The options of a run. A scenario has its own default for whatever is left unset.

use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use clap::{Args, ValueEnum};
use humantime::{parse_duration, parse_rfc3339_weak};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::Credentials;

pub(crate) const URL: &str = "http://127.0.0.1:10105";
const TIMEOUT: &str = "10s";

/// A named workload, and the figure that it measures.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Scenario {
    /// 1 topic, 1000 readers, 64 events in flight: server CPU per delivery
    Burst,
    /// 1 topic, 1000 readers, 1 event in flight: server CPU per delivery
    Tick,
    /// 1000 topics, 1 reader each, 20,000 events a second: server CPU per event
    Topics,
    /// 1 topic, 1 reader, 10,000 events a second: median latency
    Latency,
    /// 10,000 silent readers: server memory per connection
    Idle,
    /// 64 publishers, 1 event in flight each: events accepted per second
    Durable,
    /// 1 publisher that does not wait for each answer, and no reader: server CPU per event
    Ingest,
    /// 1 publisher that does not wait for each answer, and 1 reader: events delivered per second
    Stream,
    /// 4 workers that share a subscription: events acked per second
    Queue,
    /// `topics` beside 100 stalled readers and a replay: the change in median latency
    Isolation,
    /// 100,000 subjects in 1 topic: server CPU per event, and memory per subject
    Subjects,
    /// 1 reader beside 10,000 whose patterns or filters do not match: server CPU per event
    Bystanders,
    /// 20 readers that are always behind: bytes delivered per second, and how evenly
    Bandwidth,
    /// 5000 readers that drop and resume at once: time until all are live again
    Reconnect,
    /// 10,000 subjects with a 512-byte event a second, and 100,000 readers of one each: server CPU per delivery
    Market,
    /// Twice the events that the server can take: its rate against its best, and its memory over time
    Overload,
    /// `topics` for 20 minutes: the drift in median latency and memory
    Soak,
}

impl Scenario {
    /// Whether the scenario can be split among threads and machines. The others go through several
    /// stages.
    pub(crate) fn is_splittable(self) -> bool {
        use Scenario::{Bandwidth, Isolation, Overload, Reconnect, Soak, Subjects};

        !matches!(self, Isolation | Subjects | Bandwidth | Reconnect | Overload | Soak)
    }
}

/// How readers get their events.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    /// /feed as a WebSocket, or the peer's own way
    #[default]
    Websocket,
    /// /feed as server-sent events
    Sse,
    /// A feed on /ws, with another id for each reader
    Multiplexed,
    /// The native protocol, which publishers and workers then use too
    Native,
}

/// How a bystander selects its events.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Selector {
    /// A topic pattern
    Topic,
    /// A subject pattern
    Subject,
    /// An `exact` filter
    Exact,
    /// A `prefix` filter
    Prefix,
    /// Each of those in turn
    Mixed,
}

/// The kind of server under load.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Peer {
    /// The broker
    Millrace,
    /// Bun, running benches/peers/bun.js
    Bun,
    /// nginx, with benches/peers/nchan.conf
    Nchan,
    /// Any other server with /events/publish and /feed
    Other,
    /// NATS without acks. --url is nats://HOST:PORT. Readers use that, or its WebSocket as --feed-url
    Nats,
    /// NATS with a file stream for each topic
    Jetstream,
    /// The channels of Redis or Valkey or, in `durable` and `ingest`, a stream. --url is redis://HOST:PORT
    Redis,
    /// Centrifugo, with benches/peers/centrifugo.json
    Centrifugo,
}

/// The settings of one run.
#[derive(Args, Clone, Debug)]
pub struct Options {
    /// What to measure
    pub scenario: Scenario,

    /// Where the server listens. With unix:PATH, --transport is native by default, and in shared memory
    #[arg(long, default_value = URL)]
    pub url: String,

    /// Where readers and workers connect, if elsewhere
    #[arg(long)]
    pub feed_url: Option<String>,

    /// Addresses or CIDR blocks of this machine to connect from in turn, each with ports of its own
    #[arg(long, value_name = "ADDRESS", value_delimiter = ',', value_parser = parse_block)]
    pub source: Vec<IpNet>,

    /// Threads, which share the connections out among them
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=1024))]
    pub threads: u32,

    /// The credentials for the server
    #[arg(skip)]
    pub credentials: Credentials,

    /// What the server is
    #[arg(long, value_enum, default_value_t = Peer::Millrace)]
    pub peer: Peer,

    /// The server's process. Its CPU time and memory, with its children's, are then reported
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    pub pid: Option<u32>,

    /// Number of topics
    #[arg(long)]
    pub topics: Option<u32>,

    /// Readers of each topic; in `queue`, its workers
    #[arg(long)]
    pub readers: Option<u32>,

    /// In `isolation`, readers that stop reading
    #[arg(long)]
    pub stalled: Option<u32>,

    /// Subjects of each topic
    #[arg(long)]
    pub subjects: Option<u32>,

    /// Have each reader follow one subject, instead of a whole topic
    #[arg(long)]
    pub by_subject: bool,

    /// How readers get their events [default: websocket]
    #[arg(long, value_enum)]
    pub transport: Option<Transport>,

    /// In `bystanders`, readers that match nothing
    #[arg(long)]
    pub bystanders: Option<u32>,

    /// In `bystanders`, what they choose events by [default: mixed]
    #[arg(long, value_enum)]
    pub by: Option<Selector>,

    /// Publishing connections
    #[arg(long)]
    pub publishers: Option<u32>,

    /// Publish without waiting for each answer; to Millrace, on /ws instead of over HTTP
    #[arg(long)]
    pub pipelined: bool,

    /// Publish in batches of so many events: to Millrace over HTTP, or to JetStream as a fast batch
    #[arg(long, value_name = "EVENTS", value_parser = clap::value_parser!(u32).range(1..=65_535))]
    pub batch: Option<u32>,

    /// Events a second, over all topics, however slowly they are delivered
    #[arg(long, conflicts_with = "in_flight")]
    pub rate: Option<u32>,

    /// Publish whenever fewer events than this have yet to reach all their readers
    #[arg(long)]
    pub in_flight: Option<u32>,

    /// Size of a whole event or, in the native protocol, of its data [default: 256, or 512 in `market`]
    #[arg(long, value_name = "BYTES")]
    pub size: Option<usize>,

    /// How long to measure [default: 5s; 10s in `bandwidth`, 20s in `overload`, 20m in `soak`]
    #[arg(long, value_parser = parse_duration, conflicts_with = "events")]
    pub duration: Option<Duration>,

    /// Measure this many events instead of a duration
    #[arg(long)]
    pub events: Option<u64>,

    /// How long to run before measuring [default: 1s, or none with --events]
    #[arg(long, value_parser = parse_duration)]
    pub warm_up: Option<Duration>,

    /// Connect, and then wait until this time (UTC) to begin, as the other machines do
    #[arg(long, value_name = "TIME", value_parser = parse_rfc3339_weak)]
    pub start_at: Option<SystemTime>,

    /// The longest wait for a connection, an answer or a delivery
    #[arg(long, value_parser = parse_duration, default_value = TIMEOUT)]
    pub timeout: Duration,

    /// Show no progress
    #[arg(long, short)]
    pub quiet: bool,
}

fn parse_block(text: &str) -> Result<IpNet, &'static str> {
    let address = || text.parse::<IpAddr>().map(IpNet::from);
    text.parse().or_else(|_| address()).or(Err("expected an address or a CIDR block"))
}

impl Options {
    /// The same as naming `scenario` on the command line, and nothing else.
    pub fn new(scenario: Scenario) -> Self {
        Self {
            scenario,
            url: URL.to_owned(),
            credentials: Credentials::default(),
            peer: Peer::Millrace,
            pid: None,
            topics: None,
            readers: None,
            stalled: None,
            subjects: None,
            bystanders: None,
            by: None,
            publishers: None,
            pipelined: false,
            batch: None,
            rate: None,
            in_flight: None,
            size: None,
            feed_url: None,
            source: Vec::new(),
            threads: 1,
            by_subject: false,
            transport: None,
            start_at: None,
            duration: None,
            events: None,
            warm_up: None,
            timeout: parse_duration(TIMEOUT).expect("the default is a duration"),
            quiet: false,
        }
    }
}
