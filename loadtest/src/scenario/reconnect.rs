//! Every reader loses its connection at once, misses some events, and reconnects with its cursor.
//!
//! Publishing goes on meanwhile, so that each reader must switch from the log to live events.

use std::time::Duration;

use anyhow::Result;

use crate::backlog::Backlog;
use crate::client::FeedPosition;
use crate::report::{Figure, Measurement};
use crate::runner::Runner;

/// The readers miss this many seconds of events.
const MISSED_SECONDS: u64 = 5;

pub(super) fn reconnect(runner: &mut Runner, rate: u32) -> Result<Measurement> {
    let mut backlog = Backlog::new(runner.plan)?;
    let position = FeedPosition { topic: backlog.topic.clone(), ..FeedPosition::default() };
    runner.connections.connect_followers(runner.plan.workload.readers, &position)?;
    runner.follow_until("a feed to be live", |follower| follower.is_live)?;

    // Events are still in flight at the drop, so the readers stop at different positions.
    backlog.append(rate.into(), &mut runner.connections.recorder)?;
    runner.connections.serve(Duration::ZERO)?;
    let positions = runner.connections.drop_followers();
    backlog.append(MISSED_SECONDS * u64::from(rate), &mut runner.connections.recorder)?;
    let missed: u64 = positions.iter().map(|position| backlog.published - position.next).sum();

    let mut measurement = runner.measure_with(|runner| {
        let (start, published) = (runner.clock.now(), backlog.published);
        let mut keep_publishing = |runner: &mut Runner| {
            let due = ((runner.clock.now() - start) * rate).as_secs();
            backlog.append(published + due - backlog.published, &mut runner.connections.recorder)
        };
        positions.into_iter().try_for_each(|position| runner.connections.add_follower(position))?;
        runner.follow_while(&mut keep_publishing, "a resume", |follower| follower.is_live)
    })?;

    // If a reader has lost the last events, only one more event reveals the gap.
    backlog.append(1, &mut runner.connections.recorder)?;
    runner
        .follow_until("the last event", |follower| follower.position.next == backlog.published)?;
    runner.linger()?;

    measurement.figure =
        Some(Figure::new(measurement.elapsed.as_secs_f64() * 1e3, "ms until all were live again"));
    measurement.other_figures = vec![
        Figure::new(runner.connections.followers().count() as f64, "readers resumed"),
        Figure::new(missed as f64, "deliveries missed while away"),
    ];
    Ok(measurement)
}
