//! Each scenario's default workload, combined with the user's options.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::event::Subjects;
use crate::flows::Flows;
use crate::options::{Options, Peer, Scenario, Selector, Transport};
use crate::schedule::Pace;

/// Enough to keep a broker busy through a sync of its log.
pub(crate) const PIPELINED_IN_FLIGHT: u32 = 2048;
/// The same at a million events a second.
const STREAMED_IN_FLIGHT: u32 = 16_000;
/// Few enough that a reader stays live, and enough that system calls do not hide an event's cost.
const LOOKUP_IN_FLIGHT: u32 = 128;
/// How far `bandwidth` publishes ahead: far more than a server queues for one reader.
const LEAD: u32 = 8192;
/// Each channel costs the generator about 200 bytes.
const CHANNELS_MAX: u32 = 10_000_000;

/// The shape of the load.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub struct Workload {
    /// Number of topics.
    pub topics: u32,
    /// Readers of each topic; in `queue`, its workers.
    pub readers: u32,
    /// How readers get their events.
    pub transport: Transport,
    /// In `isolation`, readers that stop reading.
    pub stalled: Option<u32>,
    /// Subjects of each topic, if events have any.
    pub subjects: Option<u32>,
    /// Whether a reader selects only one subject.
    pub by_subject: bool,
    /// In `bystanders`, readers that match nothing.
    pub bystanders: Option<u32>,
    /// What the bystanders select events by.
    pub by: Option<Selector>,
    /// Publishing connections.
    pub publishers: u32,
    /// Whether publishers send without waiting for each answer.
    pub pipelined: bool,
    /// How many events a publisher gathers into a batch, where the protocol leaves that to it.
    #[serde(default)]
    pub batch: Option<u32>,
    /// Size of a whole event.
    pub event_bytes: usize,
    #[serde(flatten)]
    pub(crate) pace: Pace,
}

fn takes_native(scenario: Scenario) -> bool {
    use Scenario::{Bandwidth, Isolation, Reconnect, Subjects};
    !matches!(scenario, Isolation | Subjects | Bandwidth | Reconnect)
}

impl Workload {
    pub(crate) fn new(options: &Options) -> Result<Self> {
        use Pace::{InFlight, Rate};
        use Scenario::*;

        let (stalled, subjects, bystanders) = match options.scenario {
            Isolation => (Some(100), None, None),
            Subjects => (None, Some(100_000), None),
            Bystanders => (None, Some(1000), Some(10_000)),
            Market => (None, Some(10_000), None),
            _ => (None, None, None),
        };
        let subjects = options.subjects.or(subjects);
        let (topics, readers, publishers, pace) = match options.scenario {
            Burst => (1, 1000, 64, InFlight(64)),
            Tick => (1, 1000, 1, InFlight(1)),
            Topics | Isolation | Soak => (1000, 1, 50, Rate(20_000)),
            // Over one HTTP connection, a late answer would hold up the next event.
            Latency => (1, 1, 8, Rate(10_000)),
            Idle => (1, 10_000, 1, InFlight(1)),
            Durable if options.pipelined => (1, 0, 1, InFlight(PIPELINED_IN_FLIGHT)),
            Durable => (1, 0, 64, InFlight(options.publishers.unwrap_or(64))),
            Ingest => (1, 0, 1, InFlight(STREAMED_IN_FLIGHT)),
            Stream => (1, 1, 1, InFlight(STREAMED_IN_FLIGHT)),
            Queue => (1, 4, 1, InFlight(PIPELINED_IN_FLIGHT)),
            Overload => (1, 1, 4, InFlight(4 * PIPELINED_IN_FLIGHT)),
            Subjects | Bystanders => (1, 1, 1, InFlight(LOOKUP_IN_FLIGHT)),
            Bandwidth => (1, 20, 1, InFlight(LEAD)),
            Reconnect => (1, 5000, 1, Rate(10)),
            Market => (
                1,
                100_000,
                1,
                Rate(subjects.unwrap_or(1).saturating_mul(options.topics.unwrap_or(1))),
            ),
        };
        let is_local = millrace_shm::socket_path(&options.url).is_some();
        let transport =
            options.transport.unwrap_or(match is_local && takes_native(options.scenario) {
                true => Transport::Native,
                false => Transport::default(),
            });
        let is_market = options.scenario == Market;
        // NATS does best with one publisher that never waits.
        let is_streamed = options.peer == Peer::Nats;
        let pipelined = options.pipelined
            || is_streamed
            || options.batch.is_some()
            || options.peer == Peer::Centrifugo
            || (transport == Transport::Native && options.scenario != Durable)
            || matches!(
                options.scenario,
                Ingest | Stream | Queue | Subjects | Bystanders | Market | Overload
            );
        let publishers = match options.in_flight {
            _ if is_streamed || (pipelined && transport == Transport::Native) => 1,
            // Otherwise each event in flight needs a connection to itself.
            Some(events) if !pipelined && options.scenario != Bandwidth => events,
            _ => publishers,
        };
        let workload = Self {
            topics: options.topics.unwrap_or(topics),
            readers: options.readers.unwrap_or(readers),
            transport,
            stalled: options.stalled.or(stalled),
            subjects,
            by_subject: options.by_subject || is_market,
            bystanders: options.bystanders.or(bystanders),
            by: options.by.or(bystanders.map(|_| Selector::Mixed)),
            publishers: options.publishers.unwrap_or(publishers),
            pipelined,
            batch: options.batch,
            event_bytes: options.size.unwrap_or(if is_market { 512 } else { 256 }),
            pace: options.rate.map(Rate).or(options.in_flight.map(InFlight)).unwrap_or(pace),
        };
        workload.check(options.scenario).map(|()| workload)
    }

    fn check(&self, scenario: Scenario) -> Result<()> {
        use Scenario::*;

        let Self { topics, readers, publishers, stalled, subjects, bystanders, by, .. } = *self;
        ensure!(topics > 0, "--topics must be at least 1");
        ensure!(self.pace.events() > 0, "--rate and --in-flight must be at least 1");
        ensure!(publishers > 0, "--publishers must be at least 1");
        ensure!(
            readers > 0 || matches!(scenario, Durable | Ingest),
            "--readers must be at least 1"
        );
        ensure!(stalled != Some(0), "--stalled must be at least 1");
        ensure!(subjects != Some(0), "--subjects must be at least 1");
        ensure!(subjects.is_some() || !self.by_subject, "--by-subject needs --subjects");
        let channels = topics.saturating_mul(subjects.filter(|_| self.by_subject).unwrap_or(1));
        ensure!(
            channels <= CHANNELS_MAX,
            "at most {CHANNELS_MAX} topics or subjects can be followed"
        );

        let has_own_readers = matches!(scenario, Queue | Bandwidth | Reconnect | Bystanders);
        ensure!(
            !self.is_native() || takes_native(scenario),
            "--transport native is not for this scenario"
        );
        for (name, is_given, is_taken) in [
            ("--stalled", stalled.is_some(), scenario == Isolation),
            ("--bystanders", bystanders.is_some(), scenario == Bystanders),
            ("--by", by.is_some(), scenario == Bystanders),
            ("--by-subject", self.by_subject, !has_own_readers && scenario != Subjects),
            (
                "--transport",
                self.transport != Transport::default(),
                !has_own_readers || self.is_native(),
            ),
            (
                "--batch",
                self.batch.is_some(),
                scenario == Ingest && topics == 1 && !self.is_native(),
            ),
        ] {
            ensure!(is_taken || !is_given, "{name} is not for this scenario");
        }
        if matches!(scenario, Subjects | Bandwidth | Reconnect) {
            ensure!((topics, publishers) == (1, 1), "this scenario has 1 topic and 1 publisher");
        }
        Ok(())
    }

    pub(crate) fn is_native(&self) -> bool {
        self.transport == Transport::Native
    }

    /// The number of readers or workers, and of bystanders, which are numbered after them.
    pub(crate) fn consumers(&self) -> u64 {
        u64::from(self.topics) * u64::from(self.readers) + u64::from(self.bystanders.unwrap_or(0))
    }

    pub(crate) fn connections(&self) -> u64 {
        self.consumers() + u64::from(self.publishers) + u64::from(self.stalled.unwrap_or(0))
    }

    /// The number of channels. They are numbered by subject first: the first subject of each topic,
    /// then the second of each, and so on.
    pub(crate) fn channels(&self) -> u32 {
        self.topics * self.subjects.filter(|_| self.by_subject).unwrap_or(1)
    }

    pub(crate) fn topic_of(&self, channel: u32) -> u32 {
        channel % self.topics
    }

    pub(crate) fn subject_of(&self, channel: u32) -> Option<u32> {
        self.by_subject.then_some(channel / self.topics)
    }

    /// Readers are assigned to the channels round-robin.
    pub(crate) fn readers_of(&self, channel: u32) -> u32 {
        let readers = u64::from(self.topics) * u64::from(self.readers);
        readers.saturating_sub(channel.into()).div_ceil(self.channels().into()) as u32
    }

    pub(crate) fn subject_rule(&self) -> Option<Subjects> {
        match self.by_subject {
            true => Some(Subjects::ByFlow(self.flows().to_channel(0).end * self.topics)),
            false => self.subjects.map(Subjects::RoundRobin),
        }
    }

    pub(crate) fn flows(&self) -> Flows {
        Flows::new(self.channels(), self.publishers)
    }

    /// Adds the load of another machine, which had topics of its own.
    pub(crate) fn merge_from(&mut self, other: Self) -> Result<()> {
        let Self { topics, publishers, pace, .. } = *self;
        let alike = Self { topics, publishers, pace: other.pace.of(pace.events()), ..other };
        ensure!(alike == *self, "only topics, publishers and pace may differ, but one has {other}");
        self.topics = topics.saturating_add(other.topics);
        self.publishers = publishers.saturating_add(other.publishers);
        self.pace = pace.of(pace.events().saturating_add(other.pace.events()));
        Ok(())
    }
}
