//! The course of a run.
//!
//! A phase ends only when the server owes nothing, so the measured one begins and ends with the
//! server at rest: the CPU time between its two samples went on exactly the events it counts.

use std::time::Duration;

use anyhow::{Result, bail};

use crate::clock::Clock;
use crate::event::Template;
use crate::fleet::Fleet;
use crate::ledger::Ledger;
use crate::options::{Options, Scenario};
use crate::plan::Plan;
use crate::process::{self, Process, Sample};
use crate::progress::Progress;
use crate::report::{Measurement, Report};
use crate::schedule::{Length, Next, Schedule};
use crate::tally::Tally;

/// A poll's timeout is rounded up to a millisecond and wakes late, so this last stretch is spun.
const SPIN: Duration = Duration::from_millis(2);
/// The longest sleep, and so the precision of timeouts and progress.
const NAP: Duration = Duration::from_millis(50);
/// How long to listen after the last delivery, for a repeat of it.
const LINGER: Duration = Duration::from_millis(50);

/// Runs a scenario on the calling thread, after raising the process's descriptor limit.
///
/// # Errors
///
/// If the options make no sense, or a connection cannot be made or kept. Lost, repeated and
/// refused events are no error: they are in [`Report::faults`].
pub fn run(options: &Options) -> Result<Report> {
    let plan = Plan::new(options)?;
    process::raise_descriptor_limit(plan.workload.connections())?;
    let server = options.pid.map(Process::find).transpose()?;
    let ledger = Ledger::new(plan.workload.lanes().count(), plan.audience());
    let tally = Tally::new(Template::new(plan.workload.event_bytes)?, ledger);
    let clock = Clock::start();
    let fleet = Fleet::new(&plan, clock, tally)?;
    let mut run = Run { plan: &plan, clock, fleet, server, quiet: options.quiet };

    let measured = match plan.scenario {
        Scenario::Idle => run.measure_idling(),
        _ => run.measure_traffic(),
    };
    // Also after a failure, whose error then comes first: a subscription would stay for days.
    let left = run.fleet.leave();
    let report = Report::new(&plan, measured?, run.fleet.tally.faults());
    // A server that has stopped answering is better described by its faults.
    if report.faults.any() { Ok(report) } else { left.map(|()| report) }
}

struct Run<'a> {
    plan: &'a Plan,
    clock: Clock,
    fleet: Fleet<'a>,
    server: Option<Process>,
    quiet: bool,
}

impl Run<'_> {
    fn measure_traffic(&mut self) -> Result<Measurement> {
        self.fleet.connect_consumers()?;
        self.fleet.connect_publishers()?;
        let mut measurement = self.measure("warm-up", Length::Time(self.plan.warm_up))?;
        // After a warm-up that timed out, there is nothing to learn from waiting again.
        if self.fleet.tally.is_settled() {
            measurement = self.measure("measuring", self.plan.length)?;
        }
        self.listen("closing", LINGER)?;
        Ok(measurement)
    }

    fn measure_idling(&mut self) -> Result<Measurement> {
        let Length::Time(duration) = self.plan.length else {
            bail!("`idle` takes --duration, not --events");
        };
        // A server that has just started is still growing, or shrinking.
        self.listen("warm-up", self.plan.warm_up)?;
        let before = self.sample()?;
        let start = self.clock.now();
        self.fleet.connect_consumers()?;
        self.listen("idling", duration)?;
        let elapsed = self.clock.now() - start;
        let samples = before.zip(self.sample()?);

        // A connection that the server forgot costs it nothing, so each must prove to be alive.
        self.fleet.connect_publishers()?;
        self.publish("checking", Length::Events(self.plan.workload.lanes().count().into()))?;
        self.listen("closing", LINGER)?;
        Ok(Measurement { elapsed, samples, window: std::mem::take(&mut self.fleet.tally.window) })
    }

    fn measure(&mut self, label: &'static str, length: Length) -> Result<Measurement> {
        let before = self.sample()?;
        let start = self.clock.now();
        self.publish(label, length)?;
        let elapsed = self.clock.now() - start;
        let samples = before.zip(self.sample()?);
        Ok(Measurement { elapsed, samples, window: std::mem::take(&mut self.fleet.tally.window) })
    }

    /// Publishes for `length` and awaits all that is owed for it, or gives up at the timeout.
    fn publish(&mut self, label: &'static str, length: Length) -> Result<()> {
        let start = self.clock.now();
        let mut schedule = Schedule::new(self.plan.workload.pace, length, start);
        let mut progress = Progress::new((!self.quiet).then_some(label), start);
        let mut published_at = start;
        loop {
            let now = self.clock.now();
            let is_overdue = |time| now.saturating_sub(time) > self.plan.timeout;
            let wait = match schedule.next(now, self.fleet.tally.in_flight()) {
                Next::At(due) if is_overdue(due) => {
                    self.fleet.tally.gave_up(schedule.abandon());
                    continue;
                }
                Next::At(due) if due <= now && self.fleet.can_publish() => {
                    self.fleet.publish(due, now);
                    schedule.advance();
                    published_at = now;
                    continue;
                }
                Next::Finished if self.fleet.tally.is_settled() => return Ok(()),
                _ if is_overdue(published_at) && !self.fleet.tally.is_settled() => {
                    self.fleet.tally.gave_up(schedule.abandon());
                    return Ok(());
                }
                Next::At(due) if due > now => (due - now).saturating_sub(SPIN).min(NAP),
                _ => NAP,
            };
            self.fleet.serve(wait)?;
            progress.update(&self.fleet.tally, now);
        }
    }

    /// Serves the connections for `duration` without publishing.
    fn listen(&mut self, label: &'static str, duration: Duration) -> Result<()> {
        let start = self.clock.now();
        let mut progress = Progress::new((!self.quiet).then_some(label), start);
        while let Some(remaining) = duration.checked_sub(self.clock.now() - start) {
            self.fleet.serve(remaining.min(NAP))?;
            progress.update(&self.fleet.tally, self.clock.now());
        }
        Ok(())
    }

    fn sample(&self) -> Result<Option<Sample>> {
        self.server.as_ref().map(Process::sample).transpose()
    }
}
