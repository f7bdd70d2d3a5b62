//! Splits a long phase into intervals, so that drift shows.

use std::mem;
use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::process::{Memory, Server};
use crate::recorder::Window;
use crate::timings::{Percentiles, Timings};

const INTERVALS: u32 = 20;

/// A twentieth of a run.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Interval {
    /// When the interval ended, in seconds since the first began.
    pub seconds: f64,
    /// The rate at which the server accepted events.
    pub accepted_per_second: f64,
    /// From when each event was due until a reader had it.
    pub delivery_us: Option<Percentiles>,
    /// The server's memory at the end of the interval.
    pub memory: Option<Memory>,
}

pub(crate) struct Timeline {
    start: Duration,
    step: Duration,
    cut_at: Duration,
    intervals: Vec<Interval>,
    accepted: u64,
    /// The latencies that the finished intervals have taken out of the window.
    past: Timings,
}

impl Timeline {
    pub(crate) fn new(start: Duration, duration: Duration) -> Self {
        let (intervals, past) = Default::default();
        Self { start, step: duration / INTERVALS, cut_at: start, accepted: 0, intervals, past }
    }

    /// Ends the current interval, if that is due.
    pub(crate) fn update(
        &mut self,
        now: Duration,
        window: &mut Window,
        server: Option<&Server>,
    ) -> Result<()> {
        if now < self.start + self.step * (self.intervals.len() as u32 + 1)
            || self.intervals.len() == INTERVALS as usize
        {
            return Ok(());
        }
        let timings = mem::take(&mut window.timings.delivery);
        let accepted =
            window.counts.accepted - mem::replace(&mut self.accepted, window.counts.accepted);
        self.intervals.push(Interval {
            seconds: (now - self.start).as_secs_f64(),
            accepted_per_second: accepted as f64 / (now - self.cut_at).as_secs_f64(),
            delivery_us: timings.percentiles(),
            memory: server.map(Server::sample).transpose()?.map(|sample| sample.memory),
        });
        self.cut_at = now;
        self.past.merge_from(&timings);
        Ok(())
    }

    /// Returns the intervals, and puts their latencies back into the window.
    pub(crate) fn finish(self, window: &mut Window) -> Vec<Interval> {
        window.timings.delivery.merge_from(&self.past);
        self.intervals
    }
}

/// A value's median in the second quarter of a run, and in the last. The first quarter is treated
/// as warm-up.
pub(crate) fn early_and_late(
    intervals: &[Interval],
    value: impl Fn(&Interval) -> Option<f64>,
) -> Option<(f64, f64)> {
    let median_of_quarter = |quarter| {
        let intervals = intervals.chunks(INTERVALS as usize / 4).nth(quarter)?;
        let mut values = intervals.iter().map(&value).collect::<Option<Vec<_>>>()?;
        values.sort_by(f64::total_cmp);
        Some(values[values.len() / 2])
    };
    median_of_quarter(1).zip(median_of_quarter(3))
}
