//! Chooses how a scenario is run. Most are one measured phase, and the others have a module here.

mod bandwidth;
mod endurance;
mod idle;
mod isolation;
mod reconnect;
mod subjects;

use anyhow::{Result, bail};

use crate::options::Scenario;
use crate::report::Measurement;
use crate::runner::Runner;
use crate::schedule::Pace;
use crate::workload::Workload;

pub(crate) fn measure(runner: &mut Runner) -> Result<Measurement> {
    let Workload { pace, stalled, subjects, .. } = runner.plan.workload;
    match (runner.plan.scenario, pace) {
        (Scenario::Soak, _) => endurance::soak(runner),
        (Scenario::Overload, Pace::InFlight(_)) => endurance::overload(runner),
        (Scenario::Overload, _) => bail!("`overload` finds its own rate"),
        (Scenario::Idle, _) => idle::idle(runner),
        (Scenario::Isolation, _) => isolation::isolation(runner, stalled.expect("has a default")),
        (Scenario::Subjects, _) => subjects::subjects(runner, subjects.expect("has a default")),
        (Scenario::Bandwidth, Pace::InFlight(lead)) => bandwidth::bandwidth(runner, lead),
        (Scenario::Bandwidth, _) => bail!("`bandwidth` takes --in-flight, not --rate"),
        (Scenario::Reconnect, Pace::Rate(rate)) => reconnect::reconnect(runner, rate),
        (Scenario::Reconnect, _) => bail!("`reconnect` takes --rate, not --in-flight"),
        _ => runner.connect().and_then(|()| runner.measure_warm()),
    }
}
