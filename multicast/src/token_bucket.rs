//! Holds a line's packets, or its answers, to a rate.

use millrace_core::Millis;

/// How much of a pause may be made up for at once. Timers are a little late, and a longer burst would
/// overrun the receivers that the rate is there to protect.
const BURST_MS: i64 = 4;

/// A bucket that may go into debt, so that one item can be larger than a burst.
#[derive(Default)]
pub(crate) struct TokenBucket {
    /// In thousandths of a token, so that each millisecond adds a whole number.
    level: i64,
    filled_at: Millis,
}

impl TokenBucket {
    /// When tokens may next be taken, which is `now` unless the bucket is in debt.
    pub(crate) fn ready_at(&mut self, per_second: u64, now: Millis) -> Millis {
        let elapsed = (now.0 - self.filled_at.0) as i64;
        let added = elapsed.saturating_mul(per_second as i64);
        self.level = self.level.saturating_add(added).min(BURST_MS * per_second as i64);
        self.filled_at = now;
        Millis(now.0 + self.level.min(0).unsigned_abs().div_ceil(per_second))
    }

    pub(crate) fn take(&mut self, tokens: usize) {
        self.level -= 1000 * tokens as i64;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_second_lets_the_rate_through_and_a_pause_earns_only_a_burst() {
        for (per_second, size, expected) in [(1_000_000, 100, 10_031), (1000, 500, 3)] {
            let (mut bucket, mut taken) = (TokenBucket::default(), 0);
            for now in (60_000..61_000).map(Millis) {
                while bucket.ready_at(per_second, now) == now {
                    bucket.take(size);
                    taken += 1;
                }
            }
            assert_eq!(taken, expected);
        }
    }
}
