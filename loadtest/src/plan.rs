//! The scenarios' shapes, and what is left of one once the user's options are laid over it.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde::Serialize;

use crate::endpoint::Endpoint;
use crate::lanes::Lanes;
use crate::options::{Options, Peer, Scenario};
use crate::schedule::{Length, Pace};

const DURATION: Duration = Duration::from_secs(5);
const WARM_UP: Duration = Duration::from_secs(1);
/// Enough to keep a broker busy through a sync of its log.
const PIPELINED_IN_FLIGHT: u32 = 2048;

/// The shape of the load.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Workload {
    /// Number of topics.
    pub topics: u32,
    /// Readers of each topic; in `queue`, its workers.
    pub readers: u32,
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
            Scenario::Topics => (1000, 1, 50, Rate(20_000)),
            Scenario::Latency => (1, 1, 1, Rate(10_000)),
            Scenario::Idle => (1, 10_000, 1, InFlight(1)),
            Scenario::Durable if options.pipelined => (1, 0, 1, InFlight(PIPELINED_IN_FLIGHT)),
            Scenario::Durable => (1, 0, 64, InFlight(options.publishers.unwrap_or(64))),
            Scenario::Queue => (1, 4, 1, InFlight(PIPELINED_IN_FLIGHT)),
        };
        let pipelined = options.pipelined || options.scenario == Scenario::Queue;
        // Over HTTP, each event in flight needs a connection to itself.
        let publishers = options.in_flight.filter(|_| !pipelined).unwrap_or(publishers);
        Self {
            topics: options.topics.unwrap_or(topics),
            readers: options.readers.unwrap_or(readers),
            publishers: options.publishers.unwrap_or(publishers),
            pipelined,
            event_bytes: options.size,
            pace: options.rate.map(Rate).or(options.in_flight.map(InFlight)).unwrap_or(pace),
        }
    }

    pub(crate) fn consumers(&self) -> u64 {
        u64::from(self.topics) * u64::from(self.readers)
    }

    pub(crate) fn connections(&self) -> u64 {
        self.consumers() + u64::from(self.publishers)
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
        let duration = options.duration.unwrap_or(DURATION);
        let warm_up = if options.events.is_some() { Duration::ZERO } else { WARM_UP };
        let plan = Self {
            scenario: options.scenario,
            peer: options.peer,
            endpoint: Endpoint::resolve(&options.url)?,
            workload: Workload::new(options),
            warm_up: options.warm_up.unwrap_or(warm_up),
            length: options.events.map_or(Length::Time(duration), Length::Events),
            timeout: options.timeout,
            run_id: fastrand::u32(..),
        };
        plan.check()?;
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
            "`queue` and --pipelined need /ws, which only Millrace has"
        );
        Ok(())
    }

    /// How many deliveries each event is due.
    pub(crate) fn audience(&self) -> u32 {
        if self.scenario == Scenario::Queue { 1 } else { self.workload.readers }
    }

    pub(crate) fn topic_name(&self, topic: u32) -> String {
        format!("load-{:08x}-{topic}", self.run_id)
    }

    pub(crate) fn client_id(&self, consumer: usize) -> String {
        format!("load-{:08x}-worker-{consumer}", self.run_id)
    }
}
