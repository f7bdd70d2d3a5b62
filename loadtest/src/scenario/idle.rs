//! What a silent connection costs the server.

use anyhow::Result;

use crate::report::Measurement;
use crate::runner::Runner;
use crate::schedule::Length;

pub(super) fn idle(runner: &mut Runner) -> Result<Measurement> {
    let duration = runner.plan.duration()?;
    runner.await_start()?;
    // A server that has just started is still growing, or shrinking.
    runner.serve_for("warm-up", runner.plan.warm_up)?;
    let idling = runner.measure_with(|runner| {
        runner.connections.connect_consumers()?;
        runner.serve_for("idling", duration)
    })?;

    // A connection that the server has dropped costs it nothing, so check that each is alive.
    runner.connections.connect_publishers()?;
    let flows = runner.plan.workload.flows();
    let own = runner.plan.publishers_of(runner.thread).flat_map(|it| flows.of_publisher(it as u32));
    let (pace, events) = (runner.own_pace(), Length::Events(own.count() as u64));
    let Measurement { window, .. } =
        runner.measure_with(|runner| runner.publish("checking", pace, events))?;
    runner.linger()?;
    Ok(Measurement { window, ..idling })
}
