//! A short wait for more input, before a turn sends to many.
//!
//! Events that are published together arrive microseconds apart. Sending the first to a thousand
//! readers takes milliseconds, for which the others would wait, and then a thousand sends more.

use std::time::{Duration, Instant};

/// Fewer sends than this finish too soon for waiting to pay.
const SENDS_MIN: usize = 64;
/// How long input may pause before the wait ends, for each send that is due. A send takes about 5
/// µs.
const GAP_PER_SEND: Duration = Duration::from_nanos(100);
/// How long the wait may last in all, for each send that is due.
const TOTAL_PER_SEND: Duration = Duration::from_nanos(2000);

/// A bounded wait for more input. It delays a lone event by a fiftieth of its fan-out's time.
pub struct Linger {
    gap: Duration,
    ends_at: Instant,
}

impl Linger {
    pub(crate) fn before(sends: usize) -> Option<Self> {
        let sends = (sends >= SENDS_MIN).then_some(sends as u32)?;
        Some(Self { gap: GAP_PER_SEND * sends, ends_at: Instant::now() + TOTAL_PER_SEND * sends })
    }

    /// Spins until `has_input` holds, and returns true, or until it is time to send.
    pub fn await_input(&self, mut has_input: impl FnMut() -> bool) -> bool {
        let gap_ends_at = Instant::now() + self.gap;
        loop {
            // The clock is read first, so that a thread that was preempted checks for input once
            // more.
            let now = Instant::now();
            if now < self.ends_at && has_input() {
                return true;
            }
            if now >= gap_ends_at.min(self.ends_at) {
                return false;
            }
            std::hint::spin_loop();
        }
    }
}
