//! The results of a comparison, as they are written to report.json.

use std::fmt::{self, Display, Formatter};
use std::time::Duration;

use anyhow::{Context, Result};
use itertools::Itertools;
use millrace_load::{Figure, Percentiles, Report, Timings, Workload};
use serde::{Deserialize, Serialize};

use crate::cases::{Bound, Target};
use crate::machine::Machine;
use crate::servers::{Kind, Program};

/// A latency curve ends at the 99.99th percentile.
pub(crate) const NINES: u32 = 4;
const POINTS_PER_NINE: u32 = 8;

#[derive(Deserialize, Serialize)]
pub(crate) struct Results {
    pub date: String,
    pub rounds: u16,
    pub machine: Machine,
    pub servers: Vec<Server>,
    #[serde(rename = "verdicts")]
    pub target_results: Vec<TargetResult>,
    pub trials: Vec<Trial>,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct Server {
    pub kind: Kind,
    pub version: String,
    pub stores: String,
    pub settings: Option<String>,
}

/// One server in one case, over all rounds.
#[derive(Deserialize, Serialize)]
pub(crate) struct Trial {
    pub case: String,
    pub server: Kind,
    pub server_options: String,
    pub load_options: String,
    pub unit: String,
    /// One for each round.
    pub runs: Vec<Result<Run, String>>,
    /// Pairs of a quantile and its latency, over the deliveries of all rounds.
    pub latency_curve: Vec<(f64, f64)>,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct Run {
    pub figure: f64,
    pub other_figures: Vec<Figure>,
    pub workload: Workload,
    /// The share of one core that the server used.
    pub cpu: f64,
    pub anonymous_bytes: i64,
    pub delivery_us: Option<Percentiles>,
    pub start_ms: f64,
    pub generator_was_the_limit: bool,
}

/// A figure over the rounds.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub(crate) struct Spread {
    pub median: f64,
    pub least: f64,
    pub most: f64,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct TargetResult {
    pub title: String,
    pub bound: Bound,
    pub against: Option<Kind>,
    /// The ratio of the medians, and the least and most of any one round.
    pub ratio: Spread,
    pub is_met: bool,
}

impl From<Program> for Server {
    fn from(Program { kind, version, .. }: Program) -> Self {
        Self {
            kind,
            version,
            stores: kind.stores().into(),
            settings: kind.settings().map(Into::into),
        }
    }
}

impl Run {
    pub(crate) fn of(report: Report, start_time: Duration) -> Result<Self> {
        let (figure, server) = report.figure.zip(report.server).context("nothing was measured")?;
        Ok(Self {
            figure: figure.value,
            other_figures: report.other_figures,
            workload: report.workload,
            cpu: server.cpu_seconds / report.seconds,
            anonymous_bytes: server.memory.anonymous_bytes,
            delivery_us: report.latency_us.delivery,
            start_ms: start_time.as_secs_f64() * 1e3,
            generator_was_the_limit: report.generator.was_the_limit,
        })
    }
}

impl Spread {
    pub(crate) fn of(values: impl Iterator<Item = f64>) -> Option<Self> {
        let values = values.sorted_by(f64::total_cmp).collect_vec();
        let (least, most) = (*values.first()?, *values.last()?);
        let median = values[(values.len() - 1) / 2].midpoint(values[values.len() / 2]);
        Some(Self { median, least, most })
    }
}

impl Trial {
    pub(crate) fn with_curve(self, latencies: &Timings) -> Self {
        let quantiles = (1..=NINES * POINTS_PER_NINE)
            .map(|point| 1.0 - 0.1_f64.powf(f64::from(point) / f64::from(POINTS_PER_NINE)))
            .filter(|_| latencies.percentiles().is_some());
        Self {
            latency_curve: quantiles.map(|it| (it, latencies.quantile_us(it))).collect(),
            ..self
        }
    }

    /// The spread of a value over the runs that did not fail.
    pub(crate) fn spread(&self, value: impl Fn(&Run) -> Option<f64>) -> Option<Spread> {
        Spread::of(self.runs.iter().flatten().filter_map(value))
    }

    pub(crate) fn figure(&self) -> Option<Spread> {
        self.spread(|run| Some(run.figure))
    }

    pub(crate) fn remarks(&self) -> String {
        let limited = self.runs.iter().flatten().filter(|run| run.generator_was_the_limit).count();
        let limited = (limited > 0)
            .then(|| format!("the generator was the limit in {limited} of {}", self.runs.len()));
        let failures =
            self.runs.iter().filter_map(|run| run.as_ref().err()).map(|it| format!("failed: {it}"));
        limited.into_iter().chain(failures).join("; ")
    }
}

impl TargetResult {
    /// Returns `None` unless Millrace and every server that it is compared with have figures.
    pub(crate) fn of(target: &Target, trials: &[Trial]) -> Option<Self> {
        let find = |case, kind| {
            let trial = trials.iter().find(|it| it.case == case && it.server == kind)?;
            Some((trial, trial.figure()?))
        };
        let (ours, figure) = find(target.case, Kind::Millrace)?;
        let (case, kinds) = target.against;
        let others = kinds.iter().map(|kind| find(case, *kind)).collect::<Option<Vec<_>>>()?;
        let best = others.into_iter().reduce(|one, other| match target.bound {
            Bound::AtMost(_) if other.1.median < one.1.median => other,
            Bound::AtLeast(_) if other.1.median > one.1.median => other,
            _ => one,
        });
        let ratio = match best {
            None => figure,
            Some((theirs, Spread { median, .. })) => {
                let rounds = ours.runs.iter().zip(&theirs.runs);
                let ratios = rounds
                    .filter_map(|(a, b)| Some(a.as_ref().ok()?.figure / b.as_ref().ok()?.figure));
                Spread { median: figure.median / median, ..Spread::of(ratios)? }
            }
        };
        let is_within = match target.bound {
            Bound::AtMost(bound) => ratio.median <= bound,
            Bound::AtLeast(bound) => ratio.median >= bound,
        };
        let (title, against) = (target.title.into(), best.map(|(trial, _)| trial.server));
        let is_met = is_within && ours.runs.iter().all(Result::is_ok);
        Some(Self { title, bound: target.bound, against, ratio, is_met })
    }

    pub(crate) fn label(&self) -> &'static str {
        if self.is_met { "met" } else { "MISSED" }
    }
}

impl Results {
    pub(crate) fn has_millrace_failure(&self) -> bool {
        self.trials
            .iter()
            .any(|it| it.server == Kind::Millrace && it.runs.iter().any(Result::is_err))
    }
}

pub(crate) fn rounded(value: f64) -> String {
    let decimals = match value.abs() {
        100.0.. => 0,
        10.0.. => 1,
        _ => 2,
    };
    format!("{value:.decimals$}")
}

impl Display for Spread {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let [median, least, most] = [self.median, self.least, self.most].map(rounded);
        f.pad(&format!("{median} ({least} to {most})"))
    }
}

impl Display for Bound {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        f.pad(&match self {
            Self::AtMost(bound) => format!("at most {bound}"),
            Self::AtLeast(bound) => format!("at least {bound}"),
        })
    }
}

impl Display for Results {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        for trial @ Trial { case, server, unit, .. } in &self.trials {
            let figure = trial.figure().map(|it| it.to_string()).unwrap_or_default();
            writeln!(f, "{case:<20}{:<10}{figure:>28} {unit}  {}", server.name(), trial.remarks())?;
        }
        for result @ TargetResult { title, bound, ratio, .. } in &self.target_results {
            write!(f, "\n{:<7}{title:<52}{ratio:>22}  {bound}", result.label())?;
        }
        writeln!(f)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// A figure of zero means a run that failed.
    fn trial(server: Kind, figures: [f64; 3]) -> Trial {
        let workload = json!({"topics": 1, "readers": 1, "transport": "sse", "by_subject": false,
            "publishers": 1, "pipelined": false, "event_bytes": 256, "rate": 1});
        let runs = figures.map(|figure| match figure {
            0.0 => json!({"Err": "gaps 1"}),
            _ => {
                json!({"Ok": {"figure": figure, "other_figures": [], "workload": workload, "cpu": 0,
                "anonymous_bytes": 0, "start_ms": 0, "generator_was_the_limit": false}})
            }
        });
        let trial = json!({"case": "c", "server": server, "server_options": "", "load_options": "",
            "unit": "", "runs": runs, "latency_curve": []});
        serde_json::from_value(trial).unwrap()
    }

    fn result(bound: Bound, ours: [f64; 3]) -> TargetResult {
        let target =
            Target { title: "", case: "c", against: ("c", &[Kind::Bun, Kind::Nats]), bound };
        let trials = [
            trial(Kind::Millrace, ours),
            trial(Kind::Bun, [8.0, 10.0, 12.0]),
            trial(Kind::Nats, [20.0; 3]),
        ];
        assert!(
            TargetResult::of(&target, &trials[..2]).is_none(),
            "a missing peer may have been the best"
        );
        TargetResult::of(&target, &trials).unwrap()
    }

    #[test]
    fn a_target_is_compared_with_the_best_of_the_others() {
        let cost = result(Bound::AtMost(0.85), [4.0, 9.0, 12.0]);
        assert_eq!((cost.against, cost.is_met), (Some(Kind::Bun), false));
        assert_eq!(cost.ratio, Spread { median: 0.9, least: 0.5, most: 1.0 });

        let rate = result(Bound::AtLeast(2.0), [40.0; 3]);
        assert_eq!((rate.against, rate.is_met), (Some(Kind::Nats), true));
    }

    #[test]
    fn a_run_that_lost_events_meets_no_target() {
        assert!(!result(Bound::AtMost(0.85), [1.0, 0.0, 1.0]).is_met);
    }
}
