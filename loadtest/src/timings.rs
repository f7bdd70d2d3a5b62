//! Distributions of latency, which keep their resolution when results are added up.

use std::time::Duration;

use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

/// Nanoseconds, to three significant digits. In JSON, pairs of a value and its count.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(from = "Vec<(u64, u64)>", into = "Vec<(u64, u64)>")]
pub struct Timings(Histogram<u64>);

/// A summary of [`Timings`], in microseconds.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[expect(missing_docs, reason = "the names say it all")]
pub struct Percentiles {
    pub p50: f64,
    pub p90: f64,
    pub p99: f64,
    pub p999: f64,
    pub max: f64,
}

impl Default for Timings {
    fn default() -> Self {
        const HOUR_NANOS: u64 = 3600 * 1_000_000_000;
        Self(Histogram::new_with_max(HOUR_NANOS, 3).expect("the bounds are valid"))
    }
}

impl Timings {
    pub(crate) fn record(&mut self, time: Duration) {
        self.0.saturating_record(time.as_nanos() as u64);
    }

    /// Adds the values of `other`.
    pub fn merge_from(&mut self, other: &Self) {
        self.0.add(&other.0).expect("all have the same bounds");
    }

    /// The microseconds that this share of the values, from 0 to 1, does not exceed.
    pub fn quantile_us(&self, quantile: f64) -> f64 {
        self.0.value_at_quantile(quantile) as f64 / 1e3
    }

    /// Summarises the values, or returns `None` if there are none.
    pub fn percentiles(&self) -> Option<Percentiles> {
        let [p50, p90, p99, p999, max] =
            [0.5, 0.9, 0.99, 0.999, 1.0].map(|it| self.quantile_us(it));
        (!self.0.is_empty()).then_some(Percentiles { p50, p90, p99, p999, max })
    }
}

impl From<Vec<(u64, u64)>> for Timings {
    fn from(pairs: Vec<(u64, u64)>) -> Self {
        let mut timings = Self::default();
        pairs.into_iter().for_each(|(value, count)| timings.0.saturating_record_n(value, count));
        timings
    }
}

impl From<Timings> for Vec<(u64, u64)> {
    fn from(Timings(nanos): Timings) -> Self {
        nanos.iter_recorded().map(|it| (it.value_iterated_to(), it.count_at_value())).collect()
    }
}
