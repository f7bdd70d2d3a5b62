//! The course of a run.
//!
//! A phase ends only when the server owes nothing, so the measured one begins and ends with the
//! server at rest: the CPU time between its two samples went on exactly the events it counts.

use std::sync::Arc;
use std::time::{Duration, SystemTime};
use std::{mem, thread};

use anyhow::{Context, Result, bail, ensure};

use crate::client::Follower;
use crate::clock::Clock;
use crate::crew::Crew;
use crate::fleet::Fleet;
use crate::jetstream;
use crate::options::{Options, Peer, Scenario};
use crate::plan::Plan;
use crate::process::{self, Sample, Server};
use crate::progress::Progress;
use crate::report::{Measurement, Report};
use crate::scenario::{self, Replay};
use crate::schedule::{Length, Next, Pace, Schedule};
use crate::tally::{Tally, Window};
use crate::timeline::Timeline;
use crate::workload::Workload;

/// A poll's timeout is rounded up to a millisecond and wakes late, so this last stretch is spun.
const SPIN: Duration = Duration::from_millis(2);
/// The longest sleep, and so the precision of timeouts and progress.
const NAP: Duration = Duration::from_millis(50);
/// How long to listen after the last delivery, for a repeat of it.
const LINGER: Duration = Duration::from_millis(50);

/// Runs a scenario, after raising the process's descriptor limit.
///
/// # Errors
///
/// If the options make no sense, or a connection cannot be made or kept. Lost, repeated and
/// refused events are no error: they are in [`Report::faults`].
pub fn run(options: &Options) -> Result<Report> {
    let plan = Plan::new(options)?;
    process::raise_descriptor_limit(plan.workload.connections() + 2 * plan.threads as u64)?;
    if plan.peer != Peer::Jetstream {
        return run_threads(&plan, options);
    }
    let report = jetstream::create_streams(&plan).and_then(|()| run_threads(&plan, options));
    let deleted = report.is_ok().then(|| jetstream::delete_streams(&plan));
    deleted.transpose().and(report)
}

fn run_threads(plan: &Plan, options: &Options) -> Result<Report> {
    let (crew, polls) = Crew::new(plan.threads)?;
    let (ledger, clock) = (Arc::new(plan.ledger()), Clock::start());
    let work = |thread, poll| {
        let tally = Tally::new(thread, plan.template()?, Arc::clone(&ledger));
        // The first thread speaks for all, and watches the server.
        let server = options.pid.filter(|_| thread == 0).map(Server::find).transpose()?;
        let fleet = Fleet::new(plan, &crew, thread, poll, clock, tally);
        let quiet = options.quiet || thread > 0;
        Run { plan, crew: &crew, thread, clock, fleet, replay: None, timeline: None, server, quiet }
            .report()
    };
    // The first error is the cause of the others.
    let work = |thread, poll| match work(thread, poll) {
        Err(_) if !crew.break_up() => None,
        outcome => Some(outcome),
    };
    let reports: Result<Vec<_>> = thread::scope(|scope| {
        let spawn = |(thread, poll)| scope.spawn(move || work(thread, poll));
        let threads: Vec<_> = polls.into_iter().enumerate().map(spawn).collect();
        threads.into_iter().filter_map(|it| it.join().expect("a thread panicked")).collect()
    });
    reports?.into_iter().reduce(Report::absorb).context("no thread ran")
}

/// One thread's part in a run.
pub(crate) struct Run<'a> {
    pub plan: &'a Plan,
    pub clock: Clock,
    pub fleet: Fleet<'a>,
    /// Goes on beside whatever is published.
    pub replay: Option<Replay<'a>>,
    timeline: Option<Timeline>,
    crew: &'a Crew,
    thread: usize,
    server: Option<Server>,
    quiet: bool,
}

impl Run<'_> {
    fn report(mut self) -> Result<Report> {
        let measured = self.take_course();
        // Also after a failure, whose error then comes first: a subscription would stay for days.
        let left = self.fleet.leave();
        let report = Report::new(self.plan, measured?, self.fleet.tally.faults());
        // A server that has stopped answering is better described by its faults.
        if report.faults.any() { Ok(report) } else { left.map(|()| report) }
    }

    fn take_course(&mut self) -> Result<Measurement> {
        let Workload { pace, stalled, subjects, .. } = self.plan.workload;
        match (self.plan.scenario, pace) {
            (Scenario::Soak, _) => scenario::soak(self),
            (Scenario::Overload, Pace::InFlight(_)) => scenario::overload(self),
            (Scenario::Overload, _) => bail!("`overload` finds its own rate"),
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
        self.fleet.connect_publishers()?;
        self.await_start()
    }

    fn await_start(&mut self) -> Result<()> {
        let Some(time) = self.plan.start_at else { return Ok(()) };
        let wait = time.duration_since(SystemTime::now());
        self.listen("waiting", wait.ok().context("--start-at passed before all had connected")?)
    }

    /// Serves the connections until every thread has come this far.
    fn meet(&mut self) -> Result<()> {
        let meeting = self.crew.arrive();
        while !self.crew.has_met(meeting) {
            ensure!(!self.crew.is_broken_up(), "another thread has failed");
            self.fleet.serve(NAP)?;
        }
        Ok(())
    }

    pub(crate) fn measure_warm(&mut self) -> Result<Measurement> {
        self.measure("warm-up", Length::Time(self.plan.warm_up))?;
        // After a warm-up that timed out, there is nothing to learn from waiting again.
        let length =
            if self.fleet.tally.is_settled() { self.plan.length } else { Length::Events(0) };
        let measurement = self.measure("measuring", length)?;
        self.linger()?;
        Ok(measurement)
    }

    fn measure_idling(&mut self) -> Result<Measurement> {
        let duration = self.plan.duration()?;
        self.await_start()?;
        // A server that has just started is still growing, or shrinking.
        self.listen("warm-up", self.plan.warm_up)?;
        let idling = self.measure_with(|run| {
            run.fleet.connect_consumers()?;
            run.listen("idling", duration)
        })?;

        // A connection that the server forgot costs it nothing, so each must prove to be alive.
        self.fleet.connect_publishers()?;
        let lanes = self.plan.workload.lanes();
        let own = self.plan.publishers_of(self.thread).flat_map(|it| lanes.of_publisher(it as u32));
        let (pace, events) = (self.own_pace(), Length::Events(own.count() as u64));
        let Measurement { window, .. } =
            self.measure_with(|run| run.publish("checking", pace, events))?;
        self.linger()?;
        Ok(Measurement { window, ..idling })
    }

    fn own_pace(&self) -> Pace {
        let pace = self.plan.workload.pace;
        pace.of(self.plan.events_of(self.thread, pace.events().into()) as u32)
    }

    pub(crate) fn measure(&mut self, label: &'static str, length: Length) -> Result<Measurement> {
        let length = match length {
            Length::Events(events) => Length::Events(self.plan.events_of(self.thread, events)),
            time => time,
        };
        self.measure_with(|run| run.publish(label, run.own_pace(), length))
    }

    pub(crate) fn measure_moments(
        &mut self,
        pace: Pace,
        length: Length,
        duration: Duration,
    ) -> Result<Measurement> {
        let mut measurement = self.measure_with(|run| {
            run.timeline = Some(Timeline::new(run.clock.now(), duration));
            run.publish("measuring", pace, length)?;
            // The last event is due a little before the last moment ends.
            run.update_timeline(run.clock.now() + NAP)
        })?;
        let timeline = self.timeline.take().expect("it was just made");
        measurement.timeline = timeline.finish(&mut measurement.window);
        self.linger()?;
        Ok(measurement)
    }

    fn update_timeline(&mut self, now: Duration) -> Result<()> {
        let Some(timeline) = &mut self.timeline else { return Ok(()) };
        timeline.update(now, &mut self.fleet.tally.window, self.server.as_ref())
    }

    pub(crate) fn measure_with(
        &mut self,
        phase: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<Measurement> {
        self.meet()?;
        self.fleet.tally.window = Window::default();
        let before = self.sample()?;
        self.meet()?;
        let (began, start) = (SystemTime::now(), self.clock.now());
        let (cpu, spun) = (process::own_cpu()?, self.fleet.spun);
        phase(self)?;
        self.meet()?;
        self.await_late_acks()?;
        let elapsed = self.clock.now() - start;
        let busy = (process::own_cpu()? - cpu).saturating_sub(self.fleet.spun - spun);
        let samples = before.zip(self.sample()?);
        let (window, (timeline, figure, other_figures)) =
            (mem::take(&mut self.fleet.tally.window), Default::default());
        Ok(Measurement { began, elapsed, busy, samples, window, timeline, figure, other_figures })
    }

    /// A thread's workers may have taken the events of another, after its own were done.
    fn await_late_acks(&mut self) -> Result<()> {
        let deadline = self.clock.now() + self.plan.timeout;
        while self.plan.threads > 1 && self.fleet.tally.awaits_acks() && self.clock.now() < deadline
        {
            self.fleet.serve(NAP)?;
        }
        self.meet()
    }

    /// Publishes for `length` and awaits all that is owed for it, or gives up at the timeout.
    fn publish(&mut self, label: &'static str, pace: Pace, length: Length) -> Result<()> {
        let start = self.clock.now();
        let mut schedule = Schedule::new(pace, length, start);
        let mut progress = Progress::new((!self.quiet).then_some(label), start);
        let mut published_at = start;
        loop {
            let now = self.clock.now();
            let is_overdue = |time| now.saturating_sub(time) > self.plan.timeout;
            let wait = match schedule.next(now, self.fleet.tally.in_flight()) {
                Next::At(due) if is_overdue(due) && schedule.is_binding() => {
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
                // Waking from a sleep would add to the latency of every event that is late already.
                Next::At(due) if matches!(pace, Pace::Rate(_)) => {
                    due.saturating_sub(now + SPIN).min(NAP)
                }
                _ => NAP,
            };
            self.fleet.serve(wait)?;
            if let Some(replay) = &mut self.replay {
                replay.step(&mut self.fleet.tally, now)?;
            }
            ensure!(!self.crew.is_broken_up(), "another thread has failed");
            self.update_timeline(now)?;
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
        self.server.as_ref().map(Server::sample).transpose()
    }
}
