//! The result of a run. Its JSON has the same names; what was not measured is `null`.

use std::time::Duration;

use serde::Serialize;

use crate::options::{Peer, Scenario};
use crate::plan::{Plan, Workload};
use crate::process::{Memory, Sample};
use crate::tally::{Counts, Faults, Timings, Window};

/// What a phase leaves behind.
pub(crate) struct Measurement {
    pub elapsed: Duration,
    /// Of the server, before and after.
    pub samples: Option<(Sample, Sample)>,
    pub window: Window,
    /// What only its scenario can work out.
    pub figures: Vec<Figure>,
}

impl Measurement {
    pub(crate) fn median_us(&self) -> Option<f64> {
        Percentiles::of(&self.window.to_delivery).map(|latency| latency.p50)
    }
}

/// The result of a run. It displays as a table.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    /// What was run.
    pub scenario: Scenario,
    /// What it was run against.
    pub peer: Peer,
    /// The scenario's shape, after any overrides.
    pub workload: Workload,
    /// The number to compare. Those of CPU and memory need the server's pid.
    pub figure: Option<Figure>,
    /// What else the scenario found.
    pub other_figures: Vec<Figure>,
    /// Length of the measured window, from the first publish to the last delivery or answer.
    pub seconds: f64,
    /// What was done in the window; in `idle`, by the check that follows it.
    pub counts: Counts,
    /// The same, as rates.
    pub per_second: Option<Rates>,
    /// Microseconds, from when each event was due.
    pub latency_us: Latencies,
    /// What the window cost the server.
    pub server: Option<ServerUsage>,
    /// What went wrong.
    pub faults: Faults,
}

/// The number by which a scenario is judged.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Figure {
    /// How much.
    pub value: f64,
    /// Of what.
    pub unit: &'static str,
}

impl Figure {
    pub(crate) fn new(value: f64, unit: &'static str) -> Self {
        Self { value, unit }
    }
}

/// [`Counts`] per second.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Rates {
    /// Events that the server took.
    pub accepted: f64,
    /// Events received, summed over readers.
    pub delivered: f64,
    /// Deliveries whose ack was confirmed.
    pub acked: f64,
}

/// How long events took to reach each stage.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Latencies {
    /// Until it was handed to a connection: the pacing error, plus any wait for a free publisher.
    pub send: Option<Percentiles>,
    /// Until the server accepted it.
    pub answer: Option<Percentiles>,
    /// Until a reader had it.
    pub delivery: Option<Percentiles>,
}

/// A distribution, to three significant digits.
#[derive(Clone, Copy, Debug, Serialize)]
#[expect(missing_docs, reason = "the names say it all")]
pub struct Percentiles {
    pub p50: f64,
    pub p90: f64,
    pub p99: f64,
    pub p999: f64,
    pub max: f64,
}

/// The resources that the server used, over all its threads.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct ServerUsage {
    /// User and system time.
    pub cpu_seconds: f64,
    /// The same, for each event accepted.
    pub cpu_ns_per_event: Option<f64>,
    /// The same, for each delivery.
    pub cpu_ns_per_delivery: Option<f64>,
    /// At the end of the window.
    pub memory: Memory,
    /// In `idle`, the growth in memory divided by the connections that caused it.
    pub per_connection: Option<Memory>,
}

impl Report {
    pub(crate) fn new(plan: &Plan, measurement: Measurement, faults: Faults) -> Self {
        let Measurement { elapsed, samples, window, figures } = measurement;
        let had_traffic = plan.scenario != Scenario::Idle;
        let mut report = Self {
            scenario: plan.scenario,
            peer: plan.peer,
            workload: plan.workload,
            figure: None,
            other_figures: figures,
            seconds: elapsed.as_secs_f64(),
            counts: window.counts,
            per_second: had_traffic
                .then(|| Rates::between(Counts::default(), window.counts, elapsed)),
            latency_us: Latencies {
                send: Percentiles::of(&window.to_send),
                answer: Percentiles::of(&window.to_answer),
                delivery: Percentiles::of(&window.to_delivery),
            },
            server: samples.map(|samples| ServerUsage::new(plan, samples, window.counts)),
            faults,
        };
        report.figure = report.pick_figure();
        report
    }

    fn pick_figure(&mut self) -> Option<Figure> {
        let (value, unit) = match self.scenario {
            Scenario::Burst | Scenario::Tick => {
                (self.server?.cpu_ns_per_delivery?, "CPU ns per delivery")
            }
            Scenario::Topics | Scenario::Subjects | Scenario::Bystanders => {
                (self.server?.cpu_ns_per_event? / 1e3, "CPU µs per event")
            }
            Scenario::Isolation | Scenario::Bandwidth | Scenario::Reconnect => {
                return Some(self.other_figures.remove(0));
            }
            Scenario::Latency => (self.latency_us.delivery?.p50, "µs median latency"),
            Scenario::Idle => {
                (self.server?.per_connection?.anonymous_bytes as f64, "bytes per connection")
            }
            Scenario::Durable => (self.per_second?.accepted, "accepted per second"),
            Scenario::Queue => (self.per_second?.acked, "acked per second"),
        };
        Some(Figure { value, unit })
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

impl Percentiles {
    fn of(Timings(nanos): &Timings) -> Option<Self> {
        let at = |quantile| nanos.value_at_quantile(quantile) as f64 / 1e3;
        (!nanos.is_empty()).then(|| Self {
            p50: at(0.5),
            p90: at(0.9),
            p99: at(0.99),
            p999: at(0.999),
            max: at(1.0),
        })
    }
}

impl ServerUsage {
    fn new(plan: &Plan, (before, after): (Sample, Sample), counts: Counts) -> Self {
        let idle = plan.scenario == Scenario::Idle;
        let cpu = after.cpu - before.cpu;
        let cpu_ns_per = |count| (count > 0 && !idle).then(|| cpu.as_nanos() as f64 / count as f64);
        Self {
            cpu_seconds: cpu.as_secs_f64(),
            cpu_ns_per_event: cpu_ns_per(counts.accepted),
            cpu_ns_per_delivery: cpu_ns_per(counts.delivered),
            memory: after.memory,
            per_connection: idle
                .then(|| after.memory.growth_since(before.memory, plan.workload.consumers())),
        }
    }
}
