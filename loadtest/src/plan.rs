//! Everything about a run that is decided before the first connection.

use std::fmt::Display;
use std::ops::Range;
use std::time::{Duration, SystemTime};

use anyhow::{Result, bail, ensure};

use crate::endpoint::Endpoint;
use crate::event::Template;
use crate::options::{Options, Peer, Scenario, Transport};
use crate::schedule::{Length, Pace};
use crate::tracker::{DeliveryTracker, FlowSpec};
use crate::workload::{PIPELINED_IN_FLIGHT, Workload};

const WARM_UP: Duration = Duration::from_secs(1);

pub(crate) struct Plan {
    pub scenario: Scenario,
    pub peer: Peer,
    /// Where publishers connect.
    pub endpoint: Endpoint,
    /// Where readers and workers connect.
    pub feeds: Endpoint,
    pub has_own_feed_url: bool,
    pub workload: Workload,
    pub threads: usize,
    pub start_at: Option<SystemTime>,
    pub warm_up: Duration,
    pub length: Length,
    pub timeout: Duration,
    /// Part of every name, so that a run never sees what another one left behind.
    run_id: u32,
}

/// Part `index` of `0..total`, split into `parts` whose sizes differ by at most one.
fn part(total: u64, parts: usize, index: usize) -> Range<u64> {
    let cut = |index| (u128::from(total) * index as u128).div_ceil(parts as u128) as u64;
    cut(index.min(parts))..cut((index + 1).min(parts))
}

impl Plan {
    pub(crate) fn new(options: &Options) -> Result<Self> {
        let seconds = match options.scenario {
            Scenario::Bandwidth => 10,
            Scenario::Overload => 20,
            Scenario::Soak => 20 * 60,
            _ => 5,
        };
        let duration = options.duration.unwrap_or(Duration::from_secs(seconds));
        let warm_up = if options.events.is_some() { Duration::ZERO } else { WARM_UP };
        let endpoint =
            |url| Endpoint::resolve(url, &options.credentials)?.with_sources(&options.source);
        let plan = Self {
            scenario: options.scenario,
            peer: options.peer,
            endpoint: endpoint(&options.url)?,
            feeds: endpoint(options.feed_url.as_ref().unwrap_or(&options.url))?,
            has_own_feed_url: options.feed_url.is_some(),
            workload: Workload::new(options)?,
            threads: options.threads as usize,
            start_at: options.start_at,
            warm_up: options.warm_up.unwrap_or(warm_up),
            length: options.events.map_or(Length::Time(duration), Length::Events),
            timeout: options.timeout,
            run_id: fastrand::u32(..),
        };
        ensure!(!plan.length.is_zero(), "--duration and --events must be more than 0");
        ensure!(!plan.timeout.is_zero(), "--timeout must be more than 0");
        plan.check_threads()?;
        plan.check_peer().map(|()| plan)
    }

    fn check_threads(&self) -> Result<()> {
        ensure!(self.threads > 0, "--threads must be at least 1");
        ensure!(
            self.scenario.is_splittable() || (self.threads == 1 && self.start_at.is_none()),
            "--threads and --start-at are not for this scenario"
        );
        Ok(())
    }

    fn check_peer(&self) -> Result<()> {
        use Peer::{Bun, Centrifugo, Jetstream, Millrace, Nats, Nchan, Other, Redis};
        use Scenario::{Burst, Durable, Idle, Ingest, Latency, Queue, Soak, Stream, Tick, Topics};

        let Workload { readers, transport, by_subject, pipelined, batch, .. } = self.workload;
        let can_run = matches!(
            (self.scenario, self.peer),
            (_, Millrace)
                | (Burst | Tick | Topics | Latency | Idle | Soak, _)
                | (Durable | Ingest, Jetstream | Redis)
                | (Stream, Nats | Jetstream | Redis | Centrifugo)
                | (Queue, Jetstream)
        );
        let can_read = matches!(
            (transport, self.peer),
            (_, Millrace) | (Transport::Websocket, _) | (Transport::Sse, Nchan | Other)
        );
        for (what, is_there) in [
            ("this scenario", can_run),
            ("this --transport", can_read),
            ("--by-subject", !by_subject || self.peer == Millrace),
            ("--pipelined", !pipelined || !matches!(self.peer, Bun | Nchan | Other)),
            ("--batch", batch.is_none() || matches!(self.peer, Millrace | Jetstream)),
            (
                "--readers in this scenario",
                readers == 0 || !matches!((self.scenario, self.peer), (Durable | Ingest, Redis)),
            ),
        ] {
            ensure!(is_there, "{:?} has nothing for {what}", self.peer);
        }
        Ok(())
    }

    /// The duration, for a scenario that cannot be limited by a count of events.
    pub(crate) fn duration(&self) -> Result<Duration> {
        let Length::Time(duration) = self.length else {
            bail!("this scenario takes --duration, not --events");
        };
        Ok(duration)
    }

    pub(crate) fn template(&self) -> Result<Template> {
        let Workload { event_bytes, .. } = self.workload;
        let takes_bytes = matches!(self.peer, Peer::Nats | Peer::Jetstream | Peer::Redis)
            && matches!(self.scenario, Scenario::Ingest | Scenario::Stream);
        match takes_bytes || self.workload.is_native() {
            true => Template::of_bytes(event_bytes, self.workload.subject_rule()),
            false => Template::new(event_bytes, self.workload.subject_rule()),
        }
    }

    pub(crate) fn tracker(&self) -> DeliveryTracker {
        let flows = self.workload.flows();
        let threads: Vec<usize> = (0..self.threads)
            .flat_map(|thread| self.publishers_of(thread).map(move |_| thread))
            .collect();
        let spec = |flow| FlowSpec {
            thread: threads[flows.publisher(flow) as usize],
            deliveries_per_event: match self.scenario {
                Scenario::Queue => 1,
                _ => self.workload.readers_of(flows.channel(flow)),
            },
        };
        DeliveryTracker::new(self.threads, (0..flows.count()).map(spec))
    }

    /// How many publishes one connection may have unanswered.
    pub(crate) fn pipeline_depth(&self) -> u32 {
        match self.workload.pace {
            // Not every server takes pipelined HTTP, and all must see the same traffic.
            _ if !self.workload.pipelined => 1,
            // Nothing but the server's back-pressure may slow the publishers down.
            _ if self.scenario == Scenario::Overload => u32::MAX,
            Pace::InFlight(events) => events.div_ceil(self.workload.publishers),
            Pace::Rate(_) => PIPELINED_IN_FLIGHT,
        }
    }

    pub(crate) fn consumers_of(&self, thread: usize) -> Range<u64> {
        part(self.workload.consumers(), self.threads, thread)
    }

    pub(crate) fn publishers_of(&self, thread: usize) -> Range<u64> {
        part(self.workload.publishers.into(), self.publishing_threads(), thread)
    }

    /// A thread's share of `events`.
    pub(crate) fn events_of(&self, thread: usize, events: u64) -> u64 {
        let part = part(events, self.publishing_threads(), thread);
        part.end - part.start
    }

    /// A publishing thread needs at least one publisher, and at least one event of the pace.
    fn publishing_threads(&self) -> usize {
        self.threads.min(self.workload.publishers.min(self.workload.pace.events()) as usize)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_are_even_and_leave_nothing_out() {
        let parts = |total| [0, 1, 2, 3].map(|index| part(total, 3, index));
        assert_eq!(parts(10), [0..4, 4..7, 7..10, 10..10]);
        assert_eq!(parts(1), [0..1, 1..1, 1..1, 1..1]);
    }
}
