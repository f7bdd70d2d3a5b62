//! The timer that wakes a loop at its deadline.
//!
//! A timeout on each wait would start and cancel a kernel timer in every turn. This timer is
//! re-armed only when it has fired or would fire too late. Firing early costs just an empty turn.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};

/// Keeps a far deadline within what the kernel can count.
const SLEEP_MAX: Duration = Duration::from_secs(3600);

pub(crate) struct DeadlineTimer {
    timer: OwnedFd,
    /// The timer does not fire before this.
    armed_for: Instant,
}

impl DeadlineTimer {
    pub(crate) fn new() -> io::Result<Self> {
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        Ok(Self { timer, armed_for: Instant::now() })
    }

    /// Makes the timer fire no later than `deadline`. `now` must be after the last poll, and before
    /// the deadline.
    pub(crate) fn arm(&mut self, deadline: Instant, now: Instant) -> io::Result<()> {
        if now < self.armed_for && self.armed_for <= deadline {
            return Ok(());
        }
        let sleep = (deadline - now).min(SLEEP_MAX);
        self.armed_for = now + sleep;
        let it_value = sleep.try_into().expect("an hour fits");
        let setting = Itimerspec { it_value, it_interval: Timespec::default() };
        timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &setting)?;
        Ok(())
    }
}

impl AsFd for DeadlineTimer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.timer.as_fd()
    }
}
