//! A long phase, cut into moments, so that drift shows.

use std::mem;
use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::process::{Memory, Server};
use crate::tally::Window;
use crate::timings::{Percentiles, Timings};

const MOMENTS: u32 = 20;

/// A twentieth of a run.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Moment {
    /// When it ended, since the first began.
    pub seconds: f64,
    /// Events that the server took.
    pub accepted_per_second: f64,
    /// From when each event was due until a reader had it.
    pub delivery_us: Option<Percentiles>,
    /// The server's, at its end.
    pub memory: Option<Memory>,
}

pub(crate) struct Timeline {
    start: Duration,
    step: Duration,
    cut_at: Duration,
    moments: Vec<Moment>,
    accepted: u64,
    /// All that the moments have taken out of the window.
    past: Timings,
}

impl Timeline {
    pub(crate) fn new(start: Duration, duration: Duration) -> Self {
        let (moments, past) = Default::default();
        Self { start, step: duration / MOMENTS, cut_at: start, accepted: 0, moments, past }
    }

    /// Makes a moment of the window, if one is due.
    pub(crate) fn update(
        &mut self,
        now: Duration,
        window: &mut Window,
        server: Option<&Server>,
    ) -> Result<()> {
        if now < self.start + self.step * (self.moments.len() as u32 + 1)
            || self.moments.len() == MOMENTS as usize
        {
            return Ok(());
        }
        let timings = mem::take(&mut window.timings.delivery);
        let accepted =
            window.counts.accepted - mem::replace(&mut self.accepted, window.counts.accepted);
        self.moments.push(Moment {
            seconds: (now - self.start).as_secs_f64(),
            accepted_per_second: accepted as f64 / (now - self.cut_at).as_secs_f64(),
            delivery_us: timings.percentiles(),
            memory: server.map(Server::sample).transpose()?.map(|sample| sample.memory),
        });
        self.cut_at = now;
        self.past.absorb(&timings);
        Ok(())
    }

    /// Gives the window back what was taken from it.
    pub(crate) fn finish(self, window: &mut Window) -> Vec<Moment> {
        window.timings.delivery.absorb(&self.past);
        self.moments
    }
}

/// A value's median in the second quarter of a run, and in the last. The first is for settling in.
pub(crate) fn early_and_late(
    moments: &[Moment],
    value: impl Fn(&Moment) -> Option<f64>,
) -> Option<(f64, f64)> {
    let median_of_quarter = |quarter| {
        let moments = moments.chunks(MOMENTS as usize / 4).nth(quarter)?;
        let mut values = moments.iter().map(&value).collect::<Option<Vec<_>>>()?;
        values.sort_by(f64::total_cmp);
        Some(values[values.len() / 2])
    };
    median_of_quarter(1).zip(median_of_quarter(3))
}
