//! Wakes an event loop from another thread, with a system call only if it sleeps.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU8, Ordering};

use rustix::event::{EventfdFlags, eventfd};

const AWAKE: u8 = 0;
const NOTIFIED: u8 = 1;
const ASLEEP: u8 = 2;

/// Whatever a thread wrote before [`Waker::wake`], the loop sees in a turn that starts after it.
#[derive(Debug)]
pub struct Waker {
    /// Every change is a swap, so a waking thread and a sleeping loop always see each other.
    state: AtomicU8,
    pub(crate) eventfd: OwnedFd,
}

impl Waker {
    /// Creates the waker of one loop.
    pub fn new() -> io::Result<Self> {
        let eventfd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self { state: AtomicU8::new(AWAKE), eventfd })
    }

    /// Makes the loop take another turn.
    pub fn wake(&self) {
        if self.state.swap(NOTIFIED, Ordering::AcqRel) == ASLEEP {
            // Each write is reported, so the counter is never read. It is full after 2^64 of them.
            let _ = rustix::io::write(&self.eventfd, &1_u64.to_ne_bytes());
        }
    }

    /// Duplicates the eventfd for another kind of loop, which must watch it edge-triggered.
    pub fn descriptor(&self) -> io::Result<OwnedFd> {
        self.eventfd.try_clone()
    }

    /// The loop calls this before it looks for work.
    pub fn begin_turn(&self) {
        self.state.swap(AWAKE, Ordering::AcqRel);
    }

    /// Marks the loop as asleep. Returns false, and does not, if it was woken since the turn began.
    pub fn try_sleep(&self) -> bool {
        self.state.compare_exchange(AWAKE, ASLEEP, Ordering::AcqRel, Ordering::Acquire).is_ok()
    }

    pub(crate) fn is_notified(&self) -> bool {
        self.state.load(Ordering::Relaxed) == NOTIFIED
    }
}
