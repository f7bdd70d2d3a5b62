//! How the threads of a run keep in step.
//!
//! None may block to wait for the others: their events need its readers.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use anyhow::{Context, Result};
use mio::{Poll, Token, Waker};

pub(crate) const WAKE_UP: Token = Token(usize::MAX);

pub(crate) struct Crew {
    wakers: Vec<Waker>,
    /// Summed over all meetings.
    arrivals: AtomicUsize,
    is_broken_up: AtomicBool,
}

impl Crew {
    /// Returns a poll for each thread too.
    pub(crate) fn new(threads: usize) -> Result<(Self, Vec<Poll>)> {
        let member = |_| Poll::new().and_then(|it| Ok((Waker::new(it.registry(), WAKE_UP)?, it)));
        let (wakers, polls) =
            (0..threads).map(member).collect::<Result<_, _>>().context("cannot create a poll")?;
        Ok((Self { wakers, arrivals: 0.into(), is_broken_up: false.into() }, polls))
    }

    pub(crate) fn wake(&self, thread: usize) {
        // Without it, the thread goes on after its nap.
        let _ = self.wakers[thread].wake();
    }

    /// Returns the number of the meeting that the caller has come to.
    pub(crate) fn arrive(&self) -> usize {
        let meeting = self.arrivals.fetch_add(1, AcqRel) / self.wakers.len();
        if self.has_met(meeting) {
            (0..self.wakers.len()).for_each(|thread| self.wake(thread));
        }
        meeting
    }

    pub(crate) fn has_met(&self, meeting: usize) -> bool {
        self.arrivals.load(Acquire) / self.wakers.len() > meeting
    }

    /// Returns whether the caller was the first to give up.
    pub(crate) fn break_up(&self) -> bool {
        !self.is_broken_up.swap(true, Release)
    }

    pub(crate) fn is_broken_up(&self) -> bool {
        self.is_broken_up.load(Acquire)
    }
}
