//! Runs `topics` twice: alone, and then beside stalled readers and a replay from the log.
//!
//! A stalled reader reads one of the measured topics and a backlog. The backlog fills its socket,
//! which the measured topic would take hours to do.

use std::time::Duration;

use anyhow::{Context, Result};

use crate::backlog::Backlog;
use crate::client::FeedPosition;
use crate::process::Sample;
use crate::replay::Replay;
use crate::report::{Figure, Measurement};
use crate::runner::Runner;

/// More than Linux buffers for one connection, unless `tcp_wmem` was raised.
const STALL_BYTES: usize = 8 << 20;
/// Time for the server to fill the sockets and come to rest.
const SETTLE: Duration = Duration::from_millis(500);

pub(super) fn isolation(runner: &mut Runner, stalled: u32) -> Result<Measurement> {
    let plan = runner.plan;
    let mut backlog = Backlog::new(plan)?;
    backlog.append(1, &mut runner.connections.recorder)?;
    let beginning = head_of(&backlog);
    runner.connect()?;
    // The first round gives the replay events to read, and lets the server size its buffers for
    // batches.
    grow(runner, &mut backlog)?;
    let alone = runner.measure_warm()?;

    let mut backlog = backlog.reconnect(plan)?;
    let unstalled = runner.sample()?;
    for index in 0..stalled {
        let side_topic = Some(plan.topic_name(index % plan.workload.topics));
        runner
            .connections
            .connect_followers(1, &FeedPosition { side_topic, ..head_of(&backlog) })?;
    }
    runner.follow_until("a feed to be live", |follower| follower.is_live)?;
    let mut stalled_readers = runner.connections.stall_followers()?;
    let after_one = grow(runner, &mut backlog)?;
    let after_two = grow(runner, &mut backlog)?;

    runner.replay = Some(Replay::start(plan, beginning, runner.clock)?);
    let mut measurement = runner.measure_warm()?;
    let replay_rate = runner.replay.take().map(|replay| replay.bytes_per_second());

    // A reader that the server has dropped costs it nothing, so check that one of them has lost no
    // event.
    runner.connections.resume_follower(stalled_readers.swap_remove(0))?;
    runner.follow_until("a stalled reader's events", |it| it.position.next == backlog.published)?;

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

fn head_of(backlog: &Backlog) -> FeedPosition {
    let (topic, cursor) = (backlog.topic.clone(), Some(backlog.cursor.clone()));
    FeedPosition { topic, cursor, next: backlog.published, ..FeedPosition::default() }
}

fn grow(runner: &mut Runner, backlog: &mut Backlog) -> Result<Option<Sample>> {
    let events = STALL_BYTES.div_ceil(runner.plan.workload.event_bytes);
    backlog.append(events as u64, &mut runner.connections.recorder)?;
    runner.serve_for("stalling", SETTLE)?;
    runner.sample()
}
