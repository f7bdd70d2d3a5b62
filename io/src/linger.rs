//! A short wait for more input, before a turn sends to many.
//!
//! Events that are published together arrive microseconds apart. Sending the first to a thousand
//! readers takes milliseconds, for which the others would wait, and then a thousand sends more.

use std::time::{Duration, Instant};

/// Fewer sends are over before waiting could pay.
const SENDS_MIN: usize = 64;
/// For each send that is due, which takes about 5 µs: how long input may pause, and go on in all.
const QUIET: Duration = Duration::from_nanos(100);
const LENGTH: Duration = Duration::from_nanos(2000);

/// It costs a lone event a fiftieth of its fan-out.
pub struct Linger {
    quiet: Duration,
    ends_at: Instant,
}

impl Linger {
    pub(crate) fn before(sends: usize) -> Option<Self> {
        let sends = (sends >= SENDS_MIN).then_some(sends as u32)?;
        Some(Self { quiet: QUIET * sends, ends_at: Instant::now() + LENGTH * sends })
    }

    /// Spins until `has_input`, and then returns true, or until it is time to send.
    pub fn await_input(&self, mut has_input: impl FnMut() -> bool) -> bool {
        let quiet_at = Instant::now() + self.quiet;
        loop {
            // The time comes first: a thread that was kept from running has one more look.
            let now = Instant::now();
            if now < self.ends_at && has_input() {
                return true;
            }
            if now >= quiet_at.min(self.ends_at) {
                return false;
            }
            std::hint::spin_loop();
        }
    }
}
