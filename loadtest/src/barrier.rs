//! A barrier that keeps the threads of a run in step without blocking them.
//!
//! A waiting thread has to keep polling, because its readers receive the other threads' events.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use anyhow::{Context, Result};
use mio::{Poll, Token, Waker};

pub(crate) const WAKE_UP: Token = Token(usize::MAX);

pub(crate) struct Barrier {
    wakers: Vec<Waker>,
    /// The number of arrivals, summed over all generations.
    arrivals: AtomicUsize,
    is_aborted: AtomicBool,
}

impl Barrier {
    /// Also returns each thread's poll.
    pub(crate) fn new(threads: usize) -> Result<(Self, Vec<Poll>)> {
        let member = |_| Poll::new().and_then(|it| Ok((Waker::new(it.registry(), WAKE_UP)?, it)));
        let (wakers, polls) =
            (0..threads).map(member).collect::<Result<_, _>>().context("cannot create a poll")?;
        Ok((Self { wakers, arrivals: 0.into(), is_aborted: false.into() }, polls))
    }

    pub(crate) fn wake(&self, thread: usize) {
        // If this fails, the thread still wakes at its poll's timeout.
        let _ = self.wakers[thread].wake();
    }

    /// Returns the generation that the caller has to wait for.
    pub(crate) fn arrive(&self) -> usize {
        let generation = self.arrivals.fetch_add(1, AcqRel) / self.wakers.len();
        if self.is_released(generation) {
            (0..self.wakers.len()).for_each(|thread| self.wake(thread));
        }
        generation
    }

    pub(crate) fn is_released(&self, generation: usize) -> bool {
        self.arrivals.load(Acquire) / self.wakers.len() > generation
    }

    /// Makes the other threads fail. Returns whether the caller was the first to abort.
    pub(crate) fn abort(&self) -> bool {
        !self.is_aborted.swap(true, Release)
    }

    pub(crate) fn is_aborted(&self) -> bool {
        self.is_aborted.load(Acquire)
    }
}
