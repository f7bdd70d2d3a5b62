//! The scenarios' shapes, and what is left of one once the user's options are laid over it.

use std::fmt::Display;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use serde::Serialize;

use crate::endpoint::Endpoint;
use crate::event::Template;
use crate::lanes::Lanes;
use crate::options::{Options, Peer, Scenario, Selector};
use crate::schedule::{Length, Pace};

const DURATION: Duration = Duration::from_secs(5);
const WARM_UP: Duration = Duration::from_secs(1);
/// Enough to keep a broker busy through a sync of its log.
const PIPELINED_IN_FLIGHT: u32 = 2048;
/// Few enough that a reader stays live, and enough that system calls do not hide an event's cost.
const LOOKUP_IN_FLIGHT: u32 = 128;
/// How far `bandwidth` publishes ahead: far more than a server queues for one reader.
const LEAD: u32 = 8192;

/// The shape of the load.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Workload {
    /// Number of topics.
    pub topics: u32,
    /// Readers of each topic; in `queue`, its workers.
    pub readers: u32,
    /// In `isolation`, readers that stop reading.
    pub stalled: Option<u32>,
    /// Subjects of each topic, if events have any.
    pub subjects: Option<u32>,
    /// In `bystanders`, readers that match nothing.
    pub bystanders: Option<u32>,
    /// What those choose events by.
    pub by: Option<Selector>,
    /// Publishing connections.
    pub publishers: u32,
    /// Whether they use `/ws` rather than HTTP.
    pub pipelined: bool,
    /// Size of a whole event.
    pub event_bytes: usize,
    #[serde(flatten)]
    pub(crate) pace: Pace,
}

impl Workload {
    fn new(options: &Options) -> Self {
        use Pace::{InFlight, Rate};

        let (topics, readers, publishers, pace) = match options.scenario {
            Scenario::Burst => (1, 1000, 64, InFlight(64)),
            Scenario::Tick => (1, 1000, 1, InFlight(1)),
            Scenario::Topics | Scenario::Isolation => (1000, 1, 50, Rate(20_000)),
            Scenario::Latency => (1, 1, 1, Rate(10_000)),
            Scenario::Idle => (1, 10_000, 1, InFlight(1)),
            Scenario::Durable if options.pipelined => (1, 0, 1, InFlight(PIPELINED_IN_FLIGHT)),
            Scenario::Durable => (1, 0, 64, InFlight(options.publishers.unwrap_or(64))),
            Scenario::Queue => (1, 4, 1, InFlight(PIPELINED_IN_FLIGHT)),
            Scenario::Subjects | Scenario::Bystanders => (1, 1, 1, InFlight(LOOKUP_IN_FLIGHT)),
            Scenario::Bandwidth => (1, 20, 1, InFlight(LEAD)),
            Scenario::Reconnect => (1, 5000, 1, Rate(10)),
        };
        let (stalled, subjects, bystanders) = match options.scenario {
            Scenario::Isolation => (Some(100), None, None),
            Scenario::Subjects => (None, Some(100_000), None),
            Scenario::Bystanders => (None, Some(1000), Some(10_000)),
            _ => (None, None, None),
        };
        let pipelined =
            options.pipelined || options.scenario == Scenario::Queue || subjects.is_some();
        // Over HTTP, each event in flight needs a connection to itself.
        let is_batched = options.scenario == Scenario::Bandwidth;
        let publishers =
            options.in_flight.filter(|_| !pipelined && !is_batched).unwrap_or(publishers);
        Self {
            topics: options.topics.unwrap_or(topics),
            readers: options.readers.unwrap_or(readers),
            stalled: stalled.and(options.stalled.or(stalled)),
            subjects: subjects.and(options.subjects.or(subjects)),
            bystanders: bystanders.and(options.bystanders.or(bystanders)),
            by: bystanders.and(options.by.or(Some(Selector::Mixed))),
            publishers: options.publishers.unwrap_or(publishers),
            pipelined,
            event_bytes: options.size,
            pace: options.rate.map(Rate).or(options.in_flight.map(InFlight)).unwrap_or(pace),
        }
    }

    /// The readers or workers, and after them the bystanders.
    pub(crate) fn consumers(&self) -> u64 {
        u64::from(self.topics) * u64::from(self.readers) + u64::from(self.bystanders.unwrap_or(0))
    }

    pub(crate) fn connections(&self) -> u64 {
        self.consumers() + u64::from(self.publishers) + u64::from(self.stalled.unwrap_or(0))
    }

    pub(crate) fn lanes(&self) -> Lanes {
        Lanes::new(self.topics, self.publishers)
    }

    /// How many publishes one connection may have unanswered.
    pub(crate) fn pipeline_depth(&self) -> u32 {
        match self.pace {
            // Not every server takes pipelined HTTP, and all must see the same traffic.
            _ if !self.pipelined => 1,
            Pace::InFlight(events) => events.div_ceil(self.publishers),
            Pace::Rate(_) => PIPELINED_IN_FLIGHT,
        }
    }
}

/// Everything about a run that is settled before the first connection.
pub(crate) struct Plan {
    pub scenario: Scenario,
    pub peer: Peer,
    pub endpoint: Endpoint,
    pub workload: Workload,
    pub warm_up: Duration,
    pub length: Length,
    pub timeout: Duration,
    /// Part of every name, so that a run meets nothing left by another.
    run_id: u32,
}

impl Plan {
    pub(crate) fn new(options: &Options) -> Result<Self> {
        let usual = if options.scenario == Scenario::Bandwidth { 2 * DURATION } else { DURATION };
        let duration = options.duration.unwrap_or(usual);
        let warm_up = if options.events.is_some() { Duration::ZERO } else { WARM_UP };
        let plan = Self {
            scenario: options.scenario,
            peer: options.peer,
            endpoint: Endpoint::resolve(&options.url, &options.credentials)?,
            workload: Workload::new(options),
            warm_up: options.warm_up.unwrap_or(warm_up),
            length: options.events.map_or(Length::Time(duration), Length::Events),
            timeout: options.timeout,
            run_id: fastrand::u32(..),
        };
        plan.check()?;
        plan.check_feed_options(options)?;
        Ok(plan)
    }

    fn check(&self) -> Result<()> {
        let Workload { topics, readers, publishers, pipelined, pace, .. } = self.workload;
        let (Pace::Rate(pace) | Pace::InFlight(pace)) = pace;
        ensure!(topics > 0, "--topics must be at least 1");
        ensure!(pace > 0, "--rate and --in-flight must be at least 1");
        ensure!(publishers > 0, "--publishers must be at least 1");
        ensure!(readers > 0 || self.scenario == Scenario::Durable, "--readers must be at least 1");
        ensure!(!self.length.is_zero(), "--duration and --events must be more than 0");
        ensure!(!self.timeout.is_zero(), "--timeout must be more than 0");
        ensure!(
            !pipelined || self.peer == Peer::Millrace,
            "this scenario, or --pipelined, needs /ws, which only Millrace has"
        );
        Ok(())
    }

    fn check_feed_options(&self, options: &Options) -> Result<()> {
        use Scenario::{Bandwidth, Isolation, Reconnect, Subjects};

        let Workload { topics, publishers, stalled, subjects, bystanders, by, .. } = self.workload;
        for (name, given, taken) in [
            ("--stalled", options.stalled, stalled),
            ("--subjects", options.subjects, subjects),
            ("--bystanders", options.bystanders, bystanders),
        ] {
            ensure!(given.is_none() || taken.is_some(), "{name} is not for this scenario");
        }
        ensure!(options.by.is_none() || by.is_some(), "--by is not for this scenario");
        ensure!(stalled != Some(0), "--stalled must be at least 1");
        ensure!(subjects != Some(0), "--subjects must be at least 1");
        if matches!(self.scenario, Subjects | Bandwidth | Reconnect) {
            ensure!((topics, publishers) == (1, 1), "this scenario has 1 topic and 1 publisher");
        }
        if matches!(self.scenario, Isolation | Bandwidth | Reconnect) {
            ensure!(
                self.peer == Peer::Millrace,
                "this scenario needs /ws, which only Millrace has"
            );
        }
        Ok(())
    }

    /// The length of a scenario that cannot count events.
    pub(crate) fn duration(&self) -> Result<Duration> {
        let Length::Time(duration) = self.length else {
            bail!("this scenario takes --duration, not --events");
        };
        Ok(duration)
    }

    pub(crate) fn template(&self) -> Result<Template> {
        Template::new(self.workload.event_bytes, self.workload.subjects)
    }

    /// How many deliveries each event is due.
    pub(crate) fn audience(&self) -> u32 {
        if self.scenario == Scenario::Queue { 1 } else { self.workload.readers }
    }

    pub(crate) fn topic_name(&self, topic: u32) -> String {
        self.name(topic)
    }

    pub(crate) fn client_id(&self, consumer: usize) -> String {
        self.name(format_args!("worker-{consumer}"))
    }

    pub(crate) fn name(&self, part: impl Display) -> String {
        format!("load-{:08x}-{part}", self.run_id)
    }
}
