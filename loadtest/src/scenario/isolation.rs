//! `topics` twice over: alone, and then beside stalled readers and a replay from the log.
//!
//! A stalled reader follows one of the measured topics and a backlog. The backlog fills its socket,
//! which the measured topic would take hours to do.

use std::time::Duration;

use anyhow::{Context, Result};

use crate::backlog::Backlog;
use crate::client::{Follower, Place};
use crate::clock::Clock;
use crate::connection::Connection;
use crate::plan::Plan;
use crate::process::Sample;
use crate::report::{Figure, Measurement};
use crate::run::Run;
use crate::tally::Tally;

/// More than Linux buffers for one connection, unless `tcp_wmem` was raised.
const STALL_BYTES: usize = 8 << 20;
/// A faster replay would show the generator's delays, and not the server's.
const REPLAY_BYTES_PER_STEP: usize = 16 << 10;
const REPLAY_STEP: Duration = Duration::from_millis(1);
/// For the server to fill the sockets, and come to rest.
const SETTLE: Duration = Duration::from_millis(500);

pub(crate) fn isolation(run: &mut Run, stalled: u32) -> Result<Measurement> {
    let plan = run.plan;
    let mut backlog = Backlog::new(plan)?;
    backlog.append(1, &mut run.fleet.tally)?;
    let beginning = head_of(&backlog);
    run.connect()?;
    // The first round gives the replay its past, and lets the server size its buffers for batches.
    grow(run, &mut backlog)?;
    let alone = run.measure_warm()?;

    let mut backlog = backlog.reconnect(plan)?;
    let unstalled = run.sample()?;
    for index in 0..stalled {
        let side_topic = Some(plan.topic_name(index % plan.workload.topics));
        run.fleet.connect_followers(1, &Place { side_topic, ..head_of(&backlog) })?;
    }
    run.follow_until("a feed to be live", |follower| follower.is_live)?;
    let mut sleepers = run.fleet.stall_followers()?;
    let after_one = grow(run, &mut backlog)?;
    let after_two = grow(run, &mut backlog)?;

    run.replay = Some(Replay::start(plan, beginning, run.clock)?);
    let mut measurement = run.measure_warm()?;
    let replay_rate = run.replay.take().map(|replay| replay.bytes_per_second());

    // A reader that the server gave up on costs it nothing, so one must prove to have lost nothing.
    run.fleet.wake_follower(sleepers.swap_remove(0))?;
    run.follow_until("a stalled reader's events", |it| it.place.next == backlog.published)?;

    let (alone_us, beside_us) =
        alone.median_us().zip(measurement.median_us()).context("no delivery")?;
    let growth = |samples: Option<(Sample, Sample)>, shared_by: u32, unit| {
        let (before, after) = samples?;
        let memory = after.memory.growth_since(before.memory, shared_by.into());
        Some(Figure::new(memory.anonymous_bytes as f64, unit))
    };
    let figures = [
        Some(Figure::new(alone_us, "µs median latency alone")),
        Some(Figure::new(beside_us, "µs median latency beside the others")),
        growth(unstalled.zip(after_one), stalled, "bytes per stalled reader, 8 MiB behind"),
        growth(unstalled.zip(after_two), stalled, "bytes per stalled reader, 16 MiB behind"),
        growth(measurement.samples, 1, "bytes of growth in the window"),
        growth(alone.samples, 1, "bytes of growth in the window alone"),
        replay_rate.map(|rate| Figure::new(rate, "bytes per second replayed")),
    ];
    measurement.figure = Some(Figure::new(beside_us / alone_us, "times the median latency alone"));
    measurement.other_figures = figures.into_iter().flatten().collect();
    Ok(measurement)
}

fn head_of(backlog: &Backlog) -> Place {
    let (topic, cursor) = (backlog.topic.clone(), Some(backlog.cursor.clone()));
    Place { topic, cursor, next: backlog.published, ..Place::default() }
}

fn grow(run: &mut Run, backlog: &mut Backlog) -> Result<Option<Sample>> {
    let events = STALL_BYTES.div_ceil(run.plan.workload.event_bytes);
    backlog.append(events as u64, &mut run.fleet.tally)?;
    run.listen("stalling", SETTLE)?;
    run.sample()
}

/// Reads the backlog from its beginning at a steady rate, again and again.
pub(crate) struct Replay<'a> {
    plan: &'a Plan,
    clock: Clock,
    beginning: Place,
    connection: Connection<Follower>,
    buffer: Box<[u8]>,
    started: Duration,
    due: Duration,
    earlier_bytes: u64,
}

impl<'a> Replay<'a> {
    fn start(plan: &'a Plan, beginning: Place, clock: Clock) -> Result<Self> {
        Ok(Self {
            plan,
            clock,
            connection: Connection::follow(plan, beginning.clone())?,
            beginning,
            buffer: vec![0; REPLAY_BYTES_PER_STEP].into(),
            started: clock.now(),
            due: Duration::ZERO,
            earlier_bytes: 0,
        })
    }

    pub(crate) fn step(&mut self, tally: &mut Tally, now: Duration) -> Result<()> {
        if now < self.due {
            return Ok(());
        }
        self.due = now + REPLAY_STEP;
        // Its events are checked, but are no part of the measured traffic.
        let counts = tally.window.counts;
        self.connection.read(&mut self.buffer, tally, self.clock).context("the replay")?;
        tally.window.counts = counts;
        if self.connection.client.is_live {
            self.earlier_bytes += self.connection.client.bytes;
            self.connection = Connection::follow(self.plan, self.beginning.clone())?;
        }
        self.connection.flush()
    }

    fn bytes_per_second(&self) -> f64 {
        let bytes = self.earlier_bytes + self.connection.client.bytes;
        bytes as f64 / (self.clock.now() - self.started).as_secs_f64()
    }
}
