//! Durations, counted in fixed buckets by one writer.

use std::time::Duration;

use millrace_core::Metric;
use millrace_telemetry::Samples;

#[rustfmt::skip]
const BOUNDS_US: [u64; 21] = [
    10, 25, 50, 100, 250, 500,
    1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000, 500_000,
    1_000_000, 2_500_000, 5_000_000, 10_000_000, 60_000_000, 600_000_000,
];

/// A histogram of durations. One thread writes it, and any may read it.
#[derive(Default)]
#[repr(align(128))]
pub struct Histogram {
    counts: [Metric; BOUNDS_US.len() + 1],
    /// Seconds are summed apart, since the delays of a backlog would soon overflow a sum of
    /// nanoseconds.
    sum_seconds: Metric,
    sum_ns: Metric,
}

impl Histogram {
    /// Counts one duration.
    pub fn observe(&self, duration: Duration) {
        let bucket =
            BOUNDS_US.iter().take_while(|bound| Duration::from_micros(**bound) < duration).count();
        self.counts[bucket].add(1);
        self.sum_seconds.add(duration.as_secs() as usize);
        self.sum_ns.add(duration.subsec_nanos() as usize);
    }

    /// The sum of all durations.
    pub fn seconds(&self) -> f64 {
        self.sum_seconds.get() as f64 + self.sum_ns.get() as f64 / 1e9
    }

    /// Adds up several histograms for export.
    pub fn merge<'a>(all: impl Iterator<Item = &'a Self> + Clone) -> Samples {
        let count = |bucket: usize| all.clone().map(|one| one.counts[bucket].get()).sum();
        Samples::Histogram {
            bounds: BOUNDS_US.iter().map(|us| *us as f64 / 1e6).collect(),
            counts: (0..=BOUNDS_US.len()).map(count).collect(),
            sum: all.clone().fold(0.0, |sum, one| sum + one.seconds()),
        }
    }
}
