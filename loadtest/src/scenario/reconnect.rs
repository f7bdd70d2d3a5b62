//! Every reader loses its connection at once, misses some events, and comes back with its cursor.
//!
//! Publishing goes on while they come back, so that each must cross from the log to live events.

use std::time::Duration;

use anyhow::Result;

use crate::backlog::Backlog;
use crate::client::Place;
use crate::report::{Figure, Measurement};
use crate::run::Run;

/// The outage, as seconds' worth of events.
const MISSED_SECONDS: u64 = 5;

pub(crate) fn reconnect(run: &mut Run, rate: u32) -> Result<Measurement> {
    let mut backlog = Backlog::new(run.plan)?;
    let place = Place { topic: backlog.topic.clone(), ..Place::default() };
    run.fleet.connect_followers(run.plan.workload.readers, &place)?;
    run.follow_until("a feed to be live", |follower| follower.is_live)?;

    // Events are still on their way at the drop, so the readers stop at different places.
    backlog.append(rate.into(), &mut run.fleet.tally)?;
    run.fleet.serve(Duration::ZERO)?;
    let places = run.fleet.drop_followers();
    backlog.append(MISSED_SECONDS * u64::from(rate), &mut run.fleet.tally)?;
    let missed: u64 = places.iter().map(|place| backlog.published - place.next).sum();

    let mut measurement = run.measure_with(|run| {
        let (start, published) = (run.clock.now(), backlog.published);
        let mut keep_publishing = |run: &mut Run| {
            let due = ((run.clock.now() - start) * rate).as_secs();
            backlog.append(published + due - backlog.published, &mut run.fleet.tally)
        };
        places.into_iter().try_for_each(|place| run.fleet.add_follower(place))?;
        run.follow_while(&mut keep_publishing, "a resume", |follower| follower.is_live)
    })?;

    // A reader that lost the last events would not know it without one more.
    backlog.append(1, &mut run.fleet.tally)?;
    run.follow_until("the last event", |follower| follower.place.next == backlog.published)?;
    run.linger()?;

    measurement.figure =
        Some(Figure::new(measurement.elapsed.as_secs_f64() * 1e3, "ms until all were live again"));
    measurement.other_figures = vec![
        Figure::new(run.fleet.followers().count() as f64, "readers resumed"),
        Figure::new(missed as f64, "deliveries missed while away"),
    ];
    Ok(measurement)
}
