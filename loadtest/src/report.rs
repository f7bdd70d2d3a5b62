//! The result of a run. Its JSON has the same field names, and `null` for what was not measured.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::options::{Peer, Scenario};
use crate::plan::Plan;
use crate::process::{Memory, Sample};
use crate::recorder::{Counts, Faults, Stages, Window};
use crate::timeline::Interval;
use crate::timings::{Percentiles, Timings};
use crate::workload::Workload;

/// A thread that is busier than this has delayed events, or published fewer than it could have.
const BUSY_LIMIT: f64 = 0.9;
/// Results can be merged only if this share of their time is common to all of them.
const OVERLAP_MIN: f64 = 0.9;

/// What one thread measured in one phase.
pub(crate) struct Measurement {
    pub began: SystemTime,
    pub elapsed: Duration,
    pub busy: Duration,
    /// The server's usage before and after the phase.
    pub samples: Option<(Sample, Sample)>,
    pub window: Window,
    /// The remaining fields are set only by the scenarios in `crate::scenario`.
    pub timeline: Vec<Interval>,
    pub figure: Option<Figure>,
    pub other_figures: Vec<Figure>,
}

impl Measurement {
    pub(crate) fn median_us(&self) -> Option<f64> {
        self.window.timings.delivery.percentiles().map(|latency| latency.p50)
    }

    pub(crate) fn accepted_per_second(&self) -> f64 {
        self.window.counts.accepted as f64 / self.elapsed.as_secs_f64()
    }
}

/// The result of a run. It displays as a table.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Report {
    /// What was run.
    pub scenario: Scenario,
    /// What it was run against.
    pub peer: Peer,
    /// The scenario's shape, after any overrides.
    pub workload: Workload,
    /// The number to compare. A figure of CPU or memory needs the server's pid.
    pub figure: Option<Figure>,
    /// What else the scenario found.
    pub other_figures: Vec<Figure>,
    /// When the measured window began, in seconds since 1970.
    pub began: f64,
    /// The window's length, from the first publish to the last delivery or answer.
    pub seconds: f64,
    /// What was done in the window; in `idle`, by the check that follows it.
    pub counts: Counts,
    /// The counts as rates.
    pub per_second: Option<Rates>,
    /// Latencies in microseconds, from when each event was due.
    pub latency_us: Stages<Option<Percentiles>>,
    /// What the window cost the server.
    pub server: Option<ServerUsage>,
    /// What the window cost the generator.
    pub generator: Generator,
    /// What went wrong.
    pub faults: Faults,
    /// In `overload` and `soak`, how things went over time.
    pub timeline: Vec<Interval>,
    /// The histograms that `latency_us` summarises.
    pub latency_ns: Stages<Timings>,
}

/// A measured value with its unit.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Figure {
    /// The measured value.
    pub value: f64,
    /// The unit, in words.
    pub unit: String,
}

impl Figure {
    pub(crate) fn new(value: f64, unit: &str) -> Self {
        Self { value, unit: unit.to_owned() }
    }
}

/// [`Counts`] per second.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Rates {
    /// Events that the server accepted.
    pub accepted: f64,
    /// Events received, summed over readers.
    pub delivered: f64,
    /// Deliveries whose ack was confirmed.
    pub acked: f64,
}

/// How hard the generator worked.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Generator {
    /// The number of threads, over all machines.
    pub threads: u32,
    /// The share of the window in which the busiest thread had work.
    pub busy: f64,
    /// Whether the generator was saturated. If so, rates and latencies describe it as much as the
    /// server.
    pub was_the_limit: bool,
}

/// The resources that the server used, over all its threads.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct ServerUsage {
    /// User and system time.
    pub cpu_seconds: f64,
    /// CPU time for each event accepted.
    pub cpu_ns_per_event: Option<f64>,
    /// CPU time for each delivery.
    pub cpu_ns_per_delivery: Option<f64>,
    /// Memory at the end of the window.
    pub memory: Memory,
    /// How much the memory grew during the window.
    pub growth: Memory,
    /// In `idle`, the growth divided by the connections that caused it.
    pub per_connection: Option<Memory>,
}

impl Report {
    pub(crate) fn new(plan: &Plan, measurement: Measurement, faults: Faults) -> Self {
        let Measurement { began, elapsed, busy, samples, window, .. } = measurement;
        let busy = busy.as_secs_f64() / elapsed.as_secs_f64();
        let usage = |(before, after): (Sample, Sample)| ServerUsage {
            cpu_seconds: (after.cpu - before.cpu).as_secs_f64(),
            cpu_ns_per_event: None,
            cpu_ns_per_delivery: None,
            memory: after.memory,
            growth: after.memory.growth_since(before.memory, 1),
            per_connection: None,
        };
        let report = Self {
            scenario: plan.scenario,
            peer: plan.peer,
            workload: plan.workload,
            figure: measurement.figure,
            other_figures: measurement.other_figures,
            began: began.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs_f64(),
            seconds: elapsed.as_secs_f64(),
            counts: window.counts,
            per_second: None,
            latency_us: Stages::default(),
            server: samples.map(usage),
            generator: Generator { threads: 1, busy, was_the_limit: false },
            faults,
            timeline: measurement.timeline,
            latency_ns: window.timings,
        };
        report.with_derived_fields()
    }

    /// Adds up what several machines measured of one server at one time, each with topics of its
    /// own.
    ///
    /// # Errors
    ///
    /// If there are no reports, or they differ in their workload or their time.
    pub fn merge(reports: Vec<Self>) -> Result<Self> {
        let latest = |time: fn(&Self) -> f64| reports.iter().map(time).fold(f64::MIN, f64::max);
        let common = -latest(|it| -(it.began + it.seconds)) - latest(|it| it.began);
        let overlap = common / latest(|it| it.seconds);
        let mut reports = reports.into_iter();
        let first = reports.next().context("there is nothing to merge")?;
        let merged = reports.try_fold(first, |mut sum, report| {
            ensure!(
                (sum.scenario, sum.peer) == (report.scenario, report.peer),
                "the scenarios or peers differ"
            );
            ensure!(sum.scenario.is_splittable(), "results of this scenario do not add up");
            sum.workload.merge_from(report.workload)?;
            Ok(sum.merge_from(report))
        })?;
        ensure!(
            overlap >= OVERLAP_MIN,
            "the runs have only {:.0}% of their time in common; give each the same --start-at and --duration",
            overlap.max(0.0) * 100.0
        );
        Ok(merged)
    }

    /// Adds what another thread or machine has measured.
    pub(crate) fn merge_from(mut self, other: Self) -> Self {
        self.began = self.began.min(other.began);
        self.seconds = self.seconds.max(other.seconds);
        self.counts.merge_from(other.counts);
        self.latency_ns.merge_from(&other.latency_ns);
        self.faults.merge_from(other.faults);
        // A report that sampled the server covers all of its work, so usage is not added up.
        self.server = self.server.or(other.server);
        self.generator.threads += other.generator.threads;
        self.generator.busy = self.generator.busy.max(other.generator.busy);
        self.with_derived_fields()
    }

    /// Computes the fields that are derived from the measurements.
    fn with_derived_fields(mut self) -> Self {
        let (is_idle, counts) = (self.scenario == Scenario::Idle, self.counts);
        let elapsed = Duration::try_from_secs_f64(self.seconds).ok().filter(|_| !is_idle);
        self.per_second = elapsed.map(|it| Rates::between(Counts::default(), counts, it));
        let Stages { send, answer, delivery } = &self.latency_ns;
        let [send, answer, delivery] = [send, answer, delivery].map(Timings::percentiles);
        self.latency_us = Stages { send, answer, delivery };
        self.generator.was_the_limit = !is_idle && self.generator.busy > BUSY_LIMIT;
        if let Some(server) = &mut self.server {
            let cpu_ns = server.cpu_seconds * 1e9;
            let cpu_ns_per = |count| (count > 0 && !is_idle).then(|| cpu_ns / count as f64);
            server.cpu_ns_per_event = cpu_ns_per(counts.accepted);
            server.cpu_ns_per_delivery = cpu_ns_per(counts.delivered);
            let connections = Some(self.workload.consumers()).filter(|it| is_idle && *it > 0);
            server.per_connection =
                connections.map(|it| server.growth.growth_since(Memory::default(), it));
        }
        self.figure = self.standard_figure().or(self.figure);
        if let Some(rates) = self.per_second.filter(|_| self.scenario == Scenario::Ingest) {
            self.other_figures = vec![Figure::new(rates.accepted, "accepted per second")];
        }
        self
    }

    fn standard_figure(&self) -> Option<Figure> {
        use Scenario::*;

        let (value, unit) = match self.scenario {
            Burst | Tick | Market => (self.server?.cpu_ns_per_delivery?, "CPU ns per delivery"),
            Topics | Subjects | Bystanders => {
                (self.server?.cpu_ns_per_event? / 1e3, "CPU µs per event")
            }
            Ingest => (self.server?.cpu_ns_per_event?, "CPU ns per event"),
            Stream => (self.per_second?.delivered, "delivered per second"),
            Latency => (self.latency_us.delivery?.p50, "µs median latency"),
            Idle => (self.server?.per_connection?.anonymous_bytes as f64, "bytes per connection"),
            Durable => (self.per_second?.accepted, "accepted per second"),
            Queue => (self.per_second?.acked, "acked per second"),
            Isolation | Bandwidth | Reconnect | Overload | Soak => return None,
        };
        Some(Figure::new(value, unit))
    }
}

impl Rates {
    pub(crate) fn between(before: Counts, after: Counts, elapsed: Duration) -> Self {
        let rate = |count: u64| count as f64 / elapsed.as_secs_f64();
        Self {
            accepted: rate(after.accepted - before.accepted),
            delivered: rate(after.delivered - before.delivered),
            acked: rate(after.acked - before.acked),
        }
    }
}
