//! Caps on outbound bytes.
//!
//! A cap is a line that sends at a fixed rate. A connection books a short slot at the end of its
//! queue, and sends when that is over. Since it has one booking at a time, busy connections take
//! turns, on whatever threads they are, and one that wants little is never far from the front.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

/// How much idle time a line can make up for.
const BURST: Duration = Duration::from_millis(90);

/// A slot lasts at most a hundredth of a second, and carries at most this.
const SLOT_BYTES_MAX: u64 = 8 << 10;

/// One line. Any number of threads may share it.
#[derive(Debug)]
pub struct Bandwidth {
    bytes_per_second: u64,
    made_at: Instant,
    /// The end of the last slot, in nanoseconds from [`BURST`] before `made_at`.
    booked_ns: AtomicU64,
}

impl Bandwidth {
    /// A line of this rate, which is above zero.
    pub fn new(bytes_per_second: u64) -> Self {
        Self { bytes_per_second, made_at: Instant::now(), booked_ns: AtomicU64::new(0) }
    }

    fn slot_bytes(&self) -> usize {
        (self.bytes_per_second / 100).clamp(1, SLOT_BYTES_MAX) as usize
    }

    /// Returns when the bytes may go.
    fn book(&self, bytes: usize, now: Instant) -> Instant {
        let earliest_ns = now.saturating_duration_since(self.made_at).as_nanos() as u64;
        let slot_ns = (bytes as u64 * 1_000_000_000).div_ceil(self.bytes_per_second);
        self.booked_ns.fetch_max(earliest_ns, Ordering::Relaxed);
        let end_ns = self.booked_ns.fetch_add(slot_ns, Ordering::Relaxed) + slot_ns;
        self.made_at + Duration::from_nanos(end_ns).saturating_sub(BURST)
    }
}

/// What one connection has booked.
#[derive(Default)]
pub(crate) struct Allowance {
    /// Its own cap.
    pub(crate) own: Option<Bandwidth>,
    /// What it may send now.
    bytes: usize,
    /// When it may send so much more.
    booked: Option<(Instant, usize)>,
}

impl Allowance {
    /// How much of `wanted` may go now and, unless that is all, when to ask again.
    pub(crate) fn ask(
        &mut self,
        wanted: usize,
        shared: Option<&Bandwidth>,
        now: Instant,
    ) -> (usize, Option<Instant>) {
        let lines = || self.own.iter().chain(shared);
        let Some(slot_bytes) = lines().map(Bandwidth::slot_bytes).min() else {
            return (wanted, None);
        };
        while self.bytes < wanted {
            let (at, bytes) = *self.booked.get_or_insert_with(|| {
                let bytes = slot_bytes.min(wanted - self.bytes);
                (lines().map(|line| line.book(bytes, now)).fold(now, Instant::max), bytes)
            });
            if at > now {
                return (self.bytes, Some(at));
            }
            (self.bytes, self.booked) = (self.bytes + bytes, None);
        }
        (wanted, None)
    }

    pub(crate) fn spend(&mut self, bytes: usize) {
        self.bytes = self.bytes.saturating_sub(bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What each connection sends in so many milliseconds, if it always has more.
    fn flood(
        connections: &mut [Allowance],
        shared: &Bandwidth,
        ms: std::ops::Range<u64>,
    ) -> Vec<usize> {
        let mut sent = vec![0; connections.len()];
        for now in ms.map(|ms| shared.made_at + Duration::from_millis(ms)) {
            for (connection, sent) in connections.iter_mut().zip(&mut sent) {
                let (bytes, _) = connection.ask(1 << 20, Some(shared), now);
                connection.spend(bytes);
                *sent += bytes;
            }
        }
        sent
    }

    #[test]
    fn an_idle_line_saves_up_less_than_a_tenth_of_a_second() {
        let sent = flood(&mut [Allowance::default()], &Bandwidth::new(1_000_000), 5000..5001);
        assert!((80_000..=100_000).contains(&sent[0]), "{sent:?}");
    }

    #[test]
    fn connections_share_what_a_capped_one_leaves() {
        let mut connections: [Allowance; 3] = Default::default();
        connections[0].own = Some(Bandwidth::new(100_000));
        let shared = Bandwidth::new(1_000_000);
        flood(&mut connections, &shared, 0..1000);
        let sent = flood(&mut connections, &shared, 1000..11_000);
        assert!(sent[0] <= 1_010_000 && sent[1].abs_diff(sent[2]) < 20_000, "{sent:?}");
        assert!(sent.iter().sum::<usize>().abs_diff(10_000_000) < 20_000, "{sent:?}");
    }
}
