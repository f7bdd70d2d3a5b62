//! The course of a run.
//!
//! A phase ends only when the server owes nothing, so the measured one begins and ends with the
//! server at rest: the CPU time between its two samples went on exactly the events it counts.

use std::time::Duration;

use anyhow::{Result, bail};

use crate::client::Follower;
use crate::clock::Clock;
use crate::fleet::Fleet;
use crate::ledger::Ledger;
use crate::options::{Options, Scenario};
use crate::plan::{Plan, Workload};
use crate::process::{self, Process, Sample};
use crate::progress::Progress;
use crate::report::{Measurement, Report};
use crate::scenario::{self, Replay};
use crate::schedule::{Length, Next, Pace, Schedule};
use crate::tally::{Tally, Window};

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
    let tally = Tally::new(plan.template()?, ledger);
    let clock = Clock::start();
    let fleet = Fleet::new(&plan, clock, tally)?;
    let mut run = Run { plan: &plan, clock, fleet, replay: None, server, quiet: options.quiet };

    let measured = run.take_course();
    // Also after a failure, whose error then comes first: a subscription would stay for days.
    let left = run.fleet.leave();
    let report = Report::new(&plan, measured?, run.fleet.tally.faults());
    // A server that has stopped answering is better described by its faults.
    if report.faults.any() { Ok(report) } else { left.map(|()| report) }
}

pub(crate) struct Run<'a> {
    pub plan: &'a Plan,
    pub clock: Clock,
    pub fleet: Fleet<'a>,
    /// Goes on beside whatever is published.
    pub replay: Option<Replay<'a>>,
    server: Option<Process>,
    quiet: bool,
}

impl Run<'_> {
    fn take_course(&mut self) -> Result<Measurement> {
        let Workload { pace, stalled, subjects, .. } = self.plan.workload;
        match (self.plan.scenario, pace) {
            (Scenario::Idle, _) => self.measure_idling(),
            (Scenario::Isolation, _) => scenario::isolation(self, stalled.expect("has a default")),
            (Scenario::Subjects, _) => scenario::subjects(self, subjects.expect("has a default")),
            (Scenario::Bandwidth, Pace::InFlight(lead)) => scenario::bandwidth(self, lead),
            (Scenario::Bandwidth, _) => bail!("`bandwidth` takes --in-flight, not --rate"),
            (Scenario::Reconnect, Pace::Rate(rate)) => scenario::reconnect(self, rate),
            (Scenario::Reconnect, _) => bail!("`reconnect` takes --rate, not --in-flight"),
            _ => self.connect().and_then(|()| self.measure_warm()),
        }
    }

    pub(crate) fn connect(&mut self) -> Result<()> {
        self.fleet.connect_consumers()?;
        self.fleet.connect_publishers()
    }

    pub(crate) fn measure_warm(&mut self) -> Result<Measurement> {
        let mut measurement = self.measure("warm-up", Length::Time(self.plan.warm_up))?;
        // After a warm-up that timed out, there is nothing to learn from waiting again.
        if self.fleet.tally.is_settled() {
            measurement = self.measure("measuring", self.plan.length)?;
        }
        self.linger()?;
        Ok(measurement)
    }

    fn measure_idling(&mut self) -> Result<Measurement> {
        let duration = self.plan.duration()?;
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
        self.linger()?;
        Ok(self.close_window(elapsed, samples))
    }

    pub(crate) fn measure(&mut self, label: &'static str, length: Length) -> Result<Measurement> {
        self.measure_with(|run| run.publish(label, length))
    }

    pub(crate) fn measure_with(
        &mut self,
        phase: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<Measurement> {
        self.fleet.tally.window = Window::default();
        let before = self.sample()?;
        let start = self.clock.now();
        phase(self)?;
        let elapsed = self.clock.now() - start;
        let samples = before.zip(self.sample()?);
        Ok(self.close_window(elapsed, samples))
    }

    fn close_window(
        &mut self,
        elapsed: Duration,
        samples: Option<(Sample, Sample)>,
    ) -> Measurement {
        let window = std::mem::take(&mut self.fleet.tally.window);
        Measurement { elapsed, samples, window, figures: Vec::new() }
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
            if let Some(replay) = &mut self.replay {
                replay.step(&mut self.fleet.tally, now)?;
            }
            progress.update(&self.fleet.tally, now);
        }
    }

    pub(crate) fn follow_until(
        &mut self,
        awaited: &str,
        is_done: impl Fn(&Follower) -> bool,
    ) -> Result<()> {
        self.follow_while(|_| Ok(()), awaited, is_done)
    }

    /// Serves the connections until every follower is done, or those that are not hear nothing more.
    pub(crate) fn follow_while(
        &mut self,
        mut each_turn: impl FnMut(&mut Self) -> Result<()>,
        awaited: &str,
        is_done: impl Fn(&Follower) -> bool,
    ) -> Result<()> {
        let (mut known, mut known_since) = ((0, 0), self.clock.now());
        loop {
            let waiting = self.fleet.followers().filter(|follower| !is_done(follower));
            let state =
                waiting.fold((0, 0), |(count, bytes), each| (count + 1, bytes + each.bytes));
            match state {
                (0, _) => return Ok(()),
                _ if state != known => (known, known_since) = (state, self.clock.now()),
                (count, _) if self.clock.now() - known_since > self.plan.timeout => {
                    let faults = self.fleet.tally.faults();
                    bail!("{count} readers waited in vain for {awaited}; faults: {faults}");
                }
                _ => {}
            }
            each_turn(self)?;
            self.fleet.serve(NAP)?;
        }
    }

    pub(crate) fn linger(&mut self) -> Result<()> {
        self.listen("closing", LINGER)
    }

    /// Serves the connections for `duration` without publishing.
    pub(crate) fn listen(&mut self, label: &'static str, duration: Duration) -> Result<()> {
        let start = self.clock.now();
        let mut progress = Progress::new((!self.quiet).then_some(label), start);
        while let Some(remaining) = duration.checked_sub(self.clock.now() - start) {
            self.fleet.serve(remaining.min(NAP))?;
            progress.update(&self.fleet.tally, self.clock.now());
        }
        Ok(())
    }

    pub(crate) fn sample(&self) -> Result<Option<Sample>> {
        self.server.as_ref().map(Process::sample).transpose()
    }
}
