//! Takes one thread through the phases of a run.
//!
//! A phase ends only when no answer or delivery is outstanding, so the measured phase begins and
//! ends with the server at rest. The CPU time between its two samples was therefore spent on
//! exactly the events that it counts.

use std::mem;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};

use crate::barrier::Barrier;
use crate::client::Follower;
use crate::clock::Clock;
use crate::connection_set::ConnectionSet;
use crate::plan::Plan;
use crate::process::{self, Sample, Server};
use crate::progress::Progress;
use crate::recorder::Window;
use crate::replay::Replay;
use crate::report::Measurement;
use crate::schedule::{Length, Next, Pace, Schedule};
use crate::timeline::Timeline;

/// A poll's timeout is rounded up to a millisecond and wakes late, so the thread spins for this
/// long before an event is due.
const SPIN: Duration = Duration::from_millis(2);
/// The longest sleep, and so the precision of timeouts and progress.
const POLL_TIMEOUT: Duration = Duration::from_millis(50);
/// How long to keep reading after the last delivery, in case it is repeated.
const LINGER: Duration = Duration::from_millis(50);

/// How many events are made before they are sent.
const BURST_EVENTS: u32 = 2048;

/// One thread's part in a run.
pub(crate) struct Runner<'a> {
    pub plan: &'a Plan,
    pub clock: Clock,
    pub connections: ConnectionSet<'a>,
    /// A replay that runs alongside whatever is published.
    pub replay: Option<Replay<'a>>,
    timeline: Option<Timeline>,
    barrier: &'a Barrier,
    pub thread: usize,
    server: Option<Server>,
    quiet: bool,
}

impl<'a> Runner<'a> {
    pub(crate) fn new(
        plan: &'a Plan,
        barrier: &'a Barrier,
        thread: usize,
        clock: Clock,
        connections: ConnectionSet<'a>,
        server: Option<Server>,
        quiet: bool,
    ) -> Self {
        Self {
            plan,
            clock,
            connections,
            replay: None,
            timeline: None,
            barrier,
            thread,
            server,
            quiet,
        }
    }

    pub(crate) fn connect(&mut self) -> Result<()> {
        self.connections.connect_consumers()?;
        self.connections.connect_publishers()?;
        self.await_start()
    }

    pub(crate) fn await_start(&mut self) -> Result<()> {
        let Some(time) = self.plan.start_at else { return Ok(()) };
        let wait = time.duration_since(SystemTime::now());
        self.serve_for("waiting", wait.ok().context("--start-at passed before all had connected")?)
    }

    /// Serves the connections until every thread has reached the barrier.
    fn wait_for_threads(&mut self) -> Result<()> {
        let generation = self.barrier.arrive();
        while !self.barrier.is_released(generation) {
            ensure!(!self.barrier.is_aborted(), "another thread has failed");
            self.connections.serve(POLL_TIMEOUT)?;
        }
        Ok(())
    }

    pub(crate) fn measure_warm(&mut self) -> Result<Measurement> {
        self.measure("warm-up", Length::Time(self.plan.warm_up))?;
        // After a warm-up that timed out, there is nothing to learn from waiting again.
        let length = if self.connections.recorder.is_settled() {
            self.plan.length
        } else {
            Length::Events(0)
        };
        let measurement = self.measure("measuring", length)?;
        self.linger()?;
        Ok(measurement)
    }

    pub(crate) fn own_pace(&self) -> Pace {
        let pace = self.plan.workload.pace;
        pace.of(self.plan.events_of(self.thread, pace.events().into()) as u32)
    }

    pub(crate) fn measure(&mut self, label: &'static str, length: Length) -> Result<Measurement> {
        let length = match length {
            Length::Events(events) => Length::Events(self.plan.events_of(self.thread, events)),
            time => time,
        };
        self.measure_with(|runner| runner.publish(label, runner.own_pace(), length))
    }

    pub(crate) fn measure_intervals(
        &mut self,
        pace: Pace,
        length: Length,
        duration: Duration,
    ) -> Result<Measurement> {
        let mut measurement = self.measure_with(|runner| {
            runner.timeline = Some(Timeline::new(runner.clock.now(), duration));
            runner.publish("measuring", pace, length)?;
            // The last event is due a little before the last interval ends.
            runner.update_timeline(runner.clock.now() + POLL_TIMEOUT)
        })?;
        let timeline = self.timeline.take().expect("it was just made");
        measurement.timeline = timeline.finish(&mut measurement.window);
        self.linger()?;
        Ok(measurement)
    }

    fn update_timeline(&mut self, now: Duration) -> Result<()> {
        let Some(timeline) = &mut self.timeline else { return Ok(()) };
        timeline.update(now, &mut self.connections.recorder.window, self.server.as_ref())
    }

    pub(crate) fn measure_with(
        &mut self,
        phase: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<Measurement> {
        self.wait_for_threads()?;
        self.connections.recorder.window = Window::default();
        let before = self.sample()?;
        self.wait_for_threads()?;
        let (began, start) = (SystemTime::now(), self.clock.now());
        let (cpu, spin_time) = (process::own_cpu()?, self.connections.spin_time);
        phase(self)?;
        self.wait_for_threads()?;
        self.await_late_acks()?;
        let elapsed = self.clock.now() - start;
        let busy =
            (process::own_cpu()? - cpu).saturating_sub(self.connections.spin_time - spin_time);
        let samples = before.zip(self.sample()?);
        let (window, (timeline, figure, other_figures)) =
            (mem::take(&mut self.connections.recorder.window), Default::default());
        Ok(Measurement { began, elapsed, busy, samples, window, timeline, figure, other_figures })
    }

    /// This thread's workers may have received another thread's events after its own were done.
    fn await_late_acks(&mut self) -> Result<()> {
        let deadline = self.clock.now() + self.plan.timeout;
        while self.plan.threads > 1
            && self.connections.recorder.awaits_acks()
            && self.clock.now() < deadline
        {
            self.connections.serve(POLL_TIMEOUT)?;
        }
        self.wait_for_threads()
    }

    /// Publishes for `length` and waits for every answer and delivery, or gives up at the timeout.
    pub(crate) fn publish(
        &mut self,
        label: &'static str,
        pace: Pace,
        length: Length,
    ) -> Result<()> {
        let start = self.clock.now();
        let mut schedule = Schedule::new(pace, length, start);
        let mut progress = Progress::new((!self.quiet).then_some(label), start);
        let (mut published_at, mut now, mut burst) = (start, start, 0_u32);
        loop {
            // Reading the clock costs more than making a small event, so a closed loop does it seldom.
            if burst % 16 == 0 || matches!(pace, Pace::Rate(_)) {
                now = self.clock.now();
            }
            let is_overdue = |time| now.saturating_sub(time) > self.plan.timeout;
            let wait = match schedule.next(now, self.connections.recorder.in_flight()) {
                Next::At(due) if is_overdue(due) && schedule.must_send_all() => {
                    self.connections.recorder.on_unsent(schedule.abandon());
                    continue;
                }
                Next::At(due) if due <= now && self.connections.can_publish() => {
                    self.connections.publish(due, now);
                    schedule.advance();
                    published_at = now;
                    burst += 1;
                    // A long burst is sent in parts, so that the server works while the next is made.
                    if burst < BURST_EVENTS {
                        continue;
                    }
                    Duration::ZERO
                }
                Next::Finished if self.connections.recorder.is_settled() => return Ok(()),
                _ if is_overdue(published_at) && !self.connections.recorder.is_settled() => {
                    self.connections.recorder.on_unsent(schedule.abandon());
                    return Ok(());
                }
                // Waking from a sleep would add to the latency of every event that is late already.
                Next::At(due) if matches!(pace, Pace::Rate(_)) => {
                    due.saturating_sub(now + SPIN).min(POLL_TIMEOUT)
                }
                _ => POLL_TIMEOUT,
            };
            burst = 0;
            self.connections.serve(wait)?;
            if let Some(replay) = &mut self.replay {
                replay.step(&mut self.connections.recorder, now)?;
            }
            ensure!(!self.barrier.is_aborted(), "another thread has failed");
            self.update_timeline(now)?;
            progress.update(&self.connections.recorder, now);
        }
    }

    pub(crate) fn follow_until(
        &mut self,
        awaited: &str,
        is_done: impl Fn(&Follower) -> bool,
    ) -> Result<()> {
        self.follow_while(|_| Ok(()), awaited, is_done)
    }

    /// Serves the connections until every follower is done. Fails if the remaining ones receive
    /// nothing for the timeout.
    pub(crate) fn follow_while(
        &mut self,
        mut each_turn: impl FnMut(&mut Self) -> Result<()>,
        awaited: &str,
        is_done: impl Fn(&Follower) -> bool,
    ) -> Result<()> {
        let (mut known, mut known_since) = ((0, 0), self.clock.now());
        loop {
            let waiting = self.connections.followers().filter(|follower| !is_done(follower));
            let state =
                waiting.fold((0, 0), |(count, bytes), each| (count + 1, bytes + each.bytes));
            match state {
                (0, _) => return Ok(()),
                _ if state != known => (known, known_since) = (state, self.clock.now()),
                (count, _) if self.clock.now() - known_since > self.plan.timeout => {
                    let faults = self.connections.recorder.faults();
                    bail!("{count} readers waited in vain for {awaited}; faults: {faults}");
                }
                _ => {}
            }
            each_turn(self)?;
            self.connections.serve(POLL_TIMEOUT)?;
        }
    }

    pub(crate) fn linger(&mut self) -> Result<()> {
        self.serve_for("closing", LINGER)
    }

    /// Serves the connections for `duration` without publishing.
    pub(crate) fn serve_for(&mut self, label: &'static str, duration: Duration) -> Result<()> {
        let start = self.clock.now();
        let mut progress = Progress::new((!self.quiet).then_some(label), start);
        while let Some(remaining) = duration.checked_sub(self.clock.now() - start) {
            self.connections.serve(remaining.min(POLL_TIMEOUT))?;
            progress.update(&self.connections.recorder, self.clock.now());
        }
        Ok(())
    }

    pub(crate) fn sample(&self) -> Result<Option<Sample>> {
        self.server.as_ref().map(Server::sample).transpose()
    }
}
