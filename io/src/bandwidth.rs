//! Caps on outbound bytes.
//!
//! A cap hands out time slots at a fixed rate. A connection reserves a short slot after all earlier
//! ones, and sends when that slot ends. It holds one reservation at a time, so busy connections
//! take turns, across threads, and one that sends little never waits long.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

/// How much idle time a cap lets connections make up for.
const BURST: Duration = Duration::from_millis(90);

/// A slot lasts at most a hundredth of a second, and carries at most this.
const SLOT_BYTES_MAX: u64 = 8 << 10;

/// The caps that all threads go by. They may change while connections are open.
#[derive(Debug, Default)]
pub struct BandwidthCaps {
    /// Each thread keeps a copy of the caps, and takes the lock only when this has changed.
    version: AtomicU64,
    current: Mutex<Caps>,
}

/// The caps at one moment.
#[derive(Clone, Debug, Default)]
pub(crate) struct Caps {
    version: u64,
    connection_rate: Option<u64>,
    shared: Option<Arc<BandwidthCap>>,
}

impl BandwidthCaps {
    /// Sets the bytes per second for each connection, and for all together. A rate must be above
    /// zero. Each thread applies them in its next turn.
    pub fn set(&self, connection_rate: Option<u64>, shared_rate: Option<u64>) {
        let mut caps = self.current();
        let present = (caps.connection_rate, caps.shared.as_ref().map(|it| it.bytes_per_second));
        if present != (connection_rate, shared_rate) {
            let shared = shared_rate.map(|rate| Arc::new(BandwidthCap::new(rate)));
            *caps = Caps { version: caps.version + 1, connection_rate, shared };
            self.version.store(caps.version, Ordering::Release);
        }
    }

    /// Brings a thread's copy up to date, and returns whether it has changed.
    pub(crate) fn refresh(&self, copy: &mut Caps) -> bool {
        let has_changed = self.version.load(Ordering::Acquire) != copy.version;
        if has_changed {
            copy.clone_from(&self.current());
        }
        has_changed
    }

    fn current(&self) -> MutexGuard<'_, Caps> {
        self.current.lock().expect("nothing panics under the lock")
    }
}

impl Caps {
    pub(crate) fn are_on(&self) -> bool {
        self.connection_rate.is_some() || self.shared.is_some()
    }
}

/// One cap on bytes per second. Any number of threads may share it.
#[derive(Debug)]
struct BandwidthCap {
    bytes_per_second: u64,
    created_at: Instant,
    /// The end of the last slot, in nanoseconds from [`BURST`] before `created_at`.
    reserved_ns: AtomicU64,
}

impl BandwidthCap {
    fn new(bytes_per_second: u64) -> Self {
        Self { bytes_per_second, created_at: Instant::now(), reserved_ns: AtomicU64::new(0) }
    }

    fn slot_bytes(&self) -> usize {
        (self.bytes_per_second / 100).clamp(1, SLOT_BYTES_MAX) as usize
    }

    /// Reserves a slot for `bytes`, and returns when they may be sent.
    fn reserve(&self, bytes: usize, now: Instant) -> Instant {
        let earliest_ns = now.saturating_duration_since(self.created_at).as_nanos() as u64;
        let slot_ns = (bytes as u64 * 1_000_000_000).div_ceil(self.bytes_per_second);
        self.reserved_ns.fetch_max(earliest_ns, Ordering::Relaxed);
        let end_ns = self.reserved_ns.fetch_add(slot_ns, Ordering::Relaxed) + slot_ns;
        self.created_at + Duration::from_nanos(end_ns).saturating_sub(BURST)
    }
}

/// How much one connection may send under its caps.
#[derive(Default)]
pub(crate) struct Allowance {
    /// The version of the caps that the other fields come from.
    version: u64,
    /// The cap on this connection alone.
    own: Option<BandwidthCap>,
    /// How many bytes it may send now.
    bytes: usize,
    /// Its pending slot: when that ends, and how many bytes it grants.
    reservation: Option<(Instant, usize)>,
}

impl Allowance {
    /// Whether the caps have changed since the last request.
    pub(crate) fn is_outdated(&self, caps: &Caps) -> bool {
        self.version != caps.version
    }

    /// Returns how much of `wanted` may be sent now and, unless that is all, when to try again.
    pub(crate) fn request(
        &mut self,
        wanted: usize,
        caps: &Caps,
        now: Instant,
    ) -> (usize, Option<Instant>) {
        if self.is_outdated(caps) {
            let own = caps.connection_rate.map(BandwidthCap::new);
            *self = Self { version: caps.version, own, ..Self::default() };
        }
        let caps = || self.own.iter().chain(caps.shared.as_deref());
        let Some(slot_bytes) = caps().map(BandwidthCap::slot_bytes).min() else {
            return (wanted, None);
        };
        while self.bytes < wanted {
            let (at, bytes) = *self.reservation.get_or_insert_with(|| {
                let bytes = slot_bytes.min(wanted - self.bytes);
                (caps().map(|cap| cap.reserve(bytes, now)).fold(now, Instant::max), bytes)
            });
            if at > now {
                return (self.bytes, Some(at));
            }
            (self.bytes, self.reservation) = (self.bytes + bytes, None);
        }
        (wanted, None)
    }

    pub(crate) fn consume(&mut self, bytes: usize) {
        self.bytes = self.bytes.saturating_sub(bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shared_cap(rate: u64) -> Caps {
        Caps { shared: Some(Arc::new(BandwidthCap::new(rate))), ..Caps::default() }
    }

    /// What each connection sends in so many milliseconds, if it always has more.
    fn flood(connections: &mut [Allowance], caps: &Caps, ms: std::ops::Range<u64>) -> Vec<usize> {
        let shared = caps.shared.as_ref().unwrap();
        let mut sent = vec![0; connections.len()];
        for now in ms.map(|ms| shared.created_at + Duration::from_millis(ms)) {
            for (connection, sent) in connections.iter_mut().zip(&mut sent) {
                let (bytes, _) = connection.request(1 << 20, caps, now);
                connection.consume(bytes);
                *sent += bytes;
            }
        }
        sent
    }

    #[test]
    fn an_idle_cap_allows_a_burst_of_less_than_a_tenth_of_a_second() {
        let sent = flood(&mut [Allowance::default()], &shared_cap(1_000_000), 5000..5001);
        assert!((80_000..=100_000).contains(&sent[0]), "{sent:?}");
    }

    #[test]
    fn connections_share_what_a_capped_one_leaves() {
        let mut connections: [Allowance; 3] = Default::default();
        connections[0].own = Some(BandwidthCap::new(100_000));
        let shared = shared_cap(1_000_000);
        flood(&mut connections, &shared, 0..1000);
        let sent = flood(&mut connections, &shared, 1000..11_000);
        assert!(sent[0] <= 1_010_000 && sent[1].abs_diff(sent[2]) < 20_000, "{sent:?}");
        assert!(sent.iter().sum::<usize>().abs_diff(10_000_000) < 20_000, "{sent:?}");
    }
}
