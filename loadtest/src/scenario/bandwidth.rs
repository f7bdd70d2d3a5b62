//! How fast readers are served when there is always more for them, and how evenly.
//!
//! Publishing keeps ahead of the *foremost* reader. Were it to wait for the last, it would hold the
//! others back, and make any server look fair.

use std::time::Duration;

use anyhow::Result;

use crate::backlog::Backlog;
use crate::client::Place;
use crate::report::{Figure, Measurement};
use crate::run::Run;

const NAP: Duration = Duration::from_millis(5);

pub(crate) fn bandwidth(run: &mut Run, lead: u32) -> Result<Measurement> {
    let duration = run.plan.duration()?;
    let mut backlog = Backlog::new(run.plan)?;
    let place = Place { topic: backlog.topic.clone(), ..Place::default() };
    run.fleet.connect_followers(run.plan.workload.readers, &place)?;

    flood(run, &mut backlog, lead.into(), run.plan.warm_up)?;
    let before: Vec<u64> = run.fleet.followers().map(|follower| follower.bytes).collect();
    let mut measurement =
        run.measure_with(|run| flood(run, &mut backlog, lead.into(), duration))?;

    let seconds = measurement.elapsed.as_secs_f64();
    let rates: Vec<f64> = (run.fleet.followers().zip(before))
        .map(|(follower, before)| (follower.bytes - before) as f64 / seconds)
        .collect();
    let slowest = rates.iter().copied().fold(f64::INFINITY, f64::min);
    let fastest = rates.iter().copied().fold(0.0, f64::max);
    measurement.figure = Some(Figure::new(rates.iter().sum(), "bytes per second"));
    measurement.other_figures = vec![
        Figure::new(slowest, "bytes per second to the slowest reader"),
        Figure::new(fastest, "bytes per second to the fastest reader"),
        Figure::new(slowest / fastest, "fairness, slowest to fastest"),
    ];
    Ok(measurement)
}

fn flood(run: &mut Run, backlog: &mut Backlog, lead: u64, duration: Duration) -> Result<()> {
    let end = run.clock.now() + duration;
    while run.clock.now() < end {
        let foremost = run.fleet.followers().map(|follower| follower.place.next).max().unwrap_or(0);
        if backlog.published < foremost + lead {
            backlog.append(lead.div_ceil(8), &mut run.fleet.tally)?;
        }
        run.fleet.serve(NAP)?;
    }
    Ok(())
}
