//! The measurement, which `AeronRace.java` repeats for Aeron.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rustix::thread::{CpuSet, sched_setaffinity};

pub const EVENT_BYTES: usize = 256;
/// How many events are on their way while the rate is measured, and how many are sent at once.
pub const IN_FLIGHT: usize = 4096;
const BURST: usize = 256;

const TIMED_EVENTS: usize = 100_000;
const PAUSE: Duration = Duration::from_micros(10);
const RATE_TIME: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(30);

pub type Event = [u8; EVENT_BYTES];

/// A publisher and its reader.
pub trait Path {
    /// Returns false if there is no room.
    fn publish(&mut self, event: &Event) -> Result<bool>;
    /// Sends what has been published, and passes on what has arrived.
    fn poll(&mut self, on_event: impl FnMut(&[u8])) -> Result<()>;
    /// Does what the reader need not wait for, such as reading the publisher's answers.
    fn tidy(&mut self) -> Result<()> {
        Ok(())
    }
}

#[derive(Debug)]
pub struct Figures {
    pub median_ns: f64,
    pub p99_ns: f64,
    pub per_second: f64,
}

/// Numbers the events, and checks that each arrives once and in order.
struct Checked<P> {
    path: P,
    event: Event,
    sent: u64,
    received: u64,
    began: Instant,
}

impl<P: Path> Checked<P> {
    fn publish(&mut self) -> Result<bool> {
        self.event[..8].copy_from_slice(&self.sent.to_le_bytes());
        let is_taken = self.path.publish(&self.event)?;
        self.sent += u64::from(is_taken);
        Ok(is_taken)
    }

    fn poll(&mut self) -> Result<()> {
        let mut is_right = true;
        self.path.poll(|event| {
            is_right &= event.len() == EVENT_BYTES && event[..8] == self.received.to_le_bytes();
            self.received += 1;
        })?;
        ensure!(is_right, "an event was lost or repeated");
        Ok(())
    }

    fn await_all(&mut self) -> Result<()> {
        let mut polls = 0_u16;
        while self.received < self.sent {
            self.poll()?;
            polls = polls.wrapping_add(1);
            ensure!(polls != 0 || self.began.elapsed() < TIMEOUT, "an event never arrived");
        }
        Ok(())
    }

    /// One event at a time. Each time includes one reading of the clock.
    fn latencies(&mut self) -> Result<Vec<Duration>> {
        let mut times = Vec::with_capacity(TIMED_EVENTS);
        for _ in 0..TIMED_EVENTS {
            let start = Instant::now();
            ensure!(self.publish()?, "an empty path took no event");
            self.await_all()?;
            times.push(start.elapsed());
            self.path.tidy()?;
            while start.elapsed() < PAUSE {
                self.path.tidy()?;
            }
        }
        times.sort_unstable();
        Ok(times)
    }

    fn rate(&mut self) -> Result<f64> {
        let (start, first) = (Instant::now(), self.sent);
        while start.elapsed() < RATE_TIME {
            if (self.sent - self.received) as usize + BURST <= IN_FLIGHT {
                let end = self.sent + BURST as u64;
                while self.sent < end && self.publish()? {}
            }
            self.poll()?;
            self.path.tidy()?;
        }
        self.await_all()?;
        Ok((self.sent - first) as f64 / start.elapsed().as_secs_f64())
    }
}

/// The first pass of each measurement is a warm-up.
pub fn measure(path: impl Path) -> Result<Figures> {
    let event = [b'x'; EVENT_BYTES];
    let mut path = Checked { path, event, sent: 0, received: 0, began: Instant::now() };
    let times = path.latencies().and_then(|_| path.latencies())?;
    let per_second = path.rate().and_then(|_| path.rate())?;
    let percentile = |percent: usize| times[times.len() * percent / 100].as_nanos() as f64;
    Ok(Figures { median_ns: percentile(50), p99_ns: percentile(99), per_second })
}

pub fn pin_to(core: usize) -> Result<()> {
    let mut cores = CpuSet::new();
    cores.set(core);
    Ok(sched_setaffinity(None, &cores)?)
}

/// A thread on the server's core, which ends when this is dropped.
pub struct Spinner(Arc<AtomicBool>, Option<JoinHandle<()>>);

impl Spinner {
    /// Calls `prepare` on the thread, and then what that returns, again and again.
    pub fn start<F: FnMut() -> Result<()>>(
        prepare: impl FnOnce() -> Result<F> + Send + 'static,
    ) -> Self {
        let (is_stopped, (ready, prepared)) =
            (Arc::new(AtomicBool::new(false)), std::sync::mpsc::channel());
        let stop = Arc::clone(&is_stopped);
        let thread = thread::spawn(move || {
            let mut step =
                pin_to(crate::SERVER_CORE).and_then(|()| prepare()).expect("the relay starts");
            ready.send(()).expect("the caller waits");
            while !is_stopped.load(Ordering::Relaxed) {
                step().expect("the relay works");
            }
        });
        prepared.recv().expect("the relay starts");
        Self(stop, Some(thread))
    }
}

impl Drop for Spinner {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
        self.1.take().map(JoinHandle::join);
    }
}
