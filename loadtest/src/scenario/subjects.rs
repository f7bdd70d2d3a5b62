//! What a subject costs to hold, and what an event costs when there are many.

use anyhow::{Result, ensure};

use crate::client::FeedPosition;
use crate::event::SUBJECT_BYTES;
use crate::report::{Figure, Measurement};
use crate::runner::Runner;
use crate::schedule::Length;

pub(super) fn subjects(runner: &mut Runner, subjects: u32) -> Result<Measurement> {
    runner.connect()?;
    let filling = runner.measure("filling", Length::Events(subjects.into()))?;
    let mut measurement = runner.measure_warm()?;

    // A subject that the server has dropped costs it nothing, so check that each is there.
    let position = FeedPosition {
        topic: runner.plan.topic_name(0),
        wants_snapshot: true,
        ..FeedPosition::default()
    };
    runner.connections.connect_followers(1, &position)?;
    runner.follow_until("the end of the snapshot", |follower| follower.is_live)?;
    let held = runner.connections.followers().map(|follower| follower.snapshot_events).sum::<u64>();
    ensure!(held == u64::from(subjects), "the snapshot has {held} subjects, and not {subjects}");

    measurement.other_figures.extend(filling.samples.map(|(before, after)| {
        let each = after.memory.growth_since(before.memory, subjects.into()).anonymous_bytes;
        Figure::new(each as f64 - SUBJECT_BYTES as f64, "bytes per subject, beside its name")
    }));
    Ok(measurement)
}
