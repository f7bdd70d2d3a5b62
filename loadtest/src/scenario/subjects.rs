//! What a subject costs to hold, and what an event costs when there are many.

use anyhow::{Result, ensure};

use crate::client::Place;
use crate::event::SUBJECT_BYTES;
use crate::report::{Figure, Measurement};
use crate::run::Run;
use crate::schedule::Length;

pub(crate) fn subjects(run: &mut Run, subjects: u32) -> Result<Measurement> {
    run.connect()?;
    let filling = run.measure("filling", Length::Events(subjects.into()))?;
    let mut measurement = run.measure_warm()?;

    // A subject that the server dropped costs it nothing, so each must prove to be there.
    let place = Place { topic: run.plan.topic_name(0), wants_snapshot: true, ..Place::default() };
    run.fleet.connect_followers(1, &place)?;
    run.follow_until("the end of the snapshot", |follower| follower.is_live)?;
    let held = run.fleet.followers().map(|follower| follower.snapshot_events).sum::<u64>();
    ensure!(held == u64::from(subjects), "the snapshot has {held} subjects, and not {subjects}");

    measurement.other_figures.extend(filling.samples.map(|(before, after)| {
        let each = after.memory.growth_since(before.memory, subjects.into()).anonymous_bytes;
        Figure::new(each as f64 - SUBJECT_BYTES as f64, "bytes per subject, beside its name")
    }));
    Ok(measurement)
}
