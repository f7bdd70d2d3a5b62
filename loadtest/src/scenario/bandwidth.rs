//! How fast and how evenly readers are served when they are always behind.
//!
//! Publishing keeps ahead of the *fastest* reader. If it waited for the slowest, it would hold the
//! others back and make any server look fair.

use std::time::Duration;

use anyhow::Result;

use crate::backlog::Backlog;
use crate::client::FeedPosition;
use crate::report::{Figure, Measurement};
use crate::runner::Runner;

const POLL_TIMEOUT: Duration = Duration::from_millis(5);

pub(super) fn bandwidth(runner: &mut Runner, lead: u32) -> Result<Measurement> {
    let duration = runner.plan.duration()?;
    let mut backlog = Backlog::new(runner.plan)?;
    let position = FeedPosition { topic: backlog.topic.clone(), ..FeedPosition::default() };
    runner.connections.connect_followers(runner.plan.workload.readers, &position)?;

    flood(runner, &mut backlog, lead.into(), runner.plan.warm_up)?;
    let before: Vec<u64> = runner.connections.followers().map(|follower| follower.bytes).collect();
    let mut measurement =
        runner.measure_with(|runner| flood(runner, &mut backlog, lead.into(), duration))?;

    let seconds = measurement.elapsed.as_secs_f64();
    let rates: Vec<f64> = (runner.connections.followers().zip(before))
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

fn flood(runner: &mut Runner, backlog: &mut Backlog, lead: u64, duration: Duration) -> Result<()> {
    let end = runner.clock.now() + duration;
    while runner.clock.now() < end {
        let fastest = runner
            .connections
            .followers()
            .map(|follower| follower.position.next)
            .max()
            .unwrap_or(0);
        if backlog.published < fastest + lead {
            backlog.append(lead.div_ceil(8), &mut runner.connections.recorder)?;
        }
        runner.connections.serve(POLL_TIMEOUT)?;
    }
    Ok(())
}
