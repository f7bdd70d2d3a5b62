//! Whether a server's latency and memory stay steady: over a long time, and under more load than it
//! can take.

use anyhow::{Context, Result};

use crate::report::{Figure, Measurement};
use crate::runner::Runner;
use crate::schedule::{Length, Pace};
use crate::timeline::early_and_late;

pub(super) fn soak(runner: &mut Runner) -> Result<Measurement> {
    let (pace, duration) = (runner.plan.workload.pace, runner.plan.duration()?);
    runner.connect()?;
    runner.measure("warm-up", Length::Time(runner.plan.warm_up))?;
    let mut measurement = runner.measure_intervals(pace, Length::Time(duration), duration)?;
    let latency = early_and_late(&measurement.timeline, |it| Some(it.delivery_us?.p50));
    let drift = latency.map(|(early, late)| late / early);
    measurement.figure = drift.map(|it| Figure::new(it, "times the early median latency"));
    measurement.other_figures.extend(memory_drift(&measurement));
    Ok(measurement)
}

/// Finds the server's best rate in a closed loop, and then offers it twice that, without waiting for answers.
pub(super) fn overload(runner: &mut Runner) -> Result<Measurement> {
    let duration = runner.plan.duration()?;
    runner.connect()?;
    runner.measure("warm-up", Length::Time(runner.plan.warm_up))?;
    let best = runner.measure("gauging", Length::Time(duration / 4))?.accepted_per_second();
    let offered = Some((2.0 * best) as u32).filter(|it| *it > 0).context("nothing was accepted")?;

    let mut measurement =
        runner.measure_intervals(Pace::Rate(offered), Length::Cutoff(duration), duration)?;
    let taken = measurement.accepted_per_second();
    measurement.figure = Some(Figure::new(taken / best, "times its best rate"));
    measurement.other_figures = vec![
        Figure::new(best, "accepted per second at best"),
        Figure::new(offered.into(), "offered per second"),
        Figure::new(taken, "accepted per second of those"),
    ];
    measurement.other_figures.extend(memory_drift(&measurement));
    Ok(measurement)
}

fn memory_drift(measurement: &Measurement) -> Option<Figure> {
    let (early, late) =
        early_and_late(&measurement.timeline, |it| Some(it.memory?.anonymous_bytes as f64))?;
    Some(Figure::new(late / early, "times the early memory"))
}
