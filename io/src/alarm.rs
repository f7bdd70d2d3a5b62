//! Ends a loop's sleep at its deadline.
//!
//! A timeout on each wait would start and cancel a kernel timer in every turn. This one is set only
//! when it has rung or would be too late, and ringing early costs just an empty turn.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};

/// Keeps a far deadline within what the kernel can count.
const SLEEP_MAX: Duration = Duration::from_secs(3600);

pub(crate) struct Alarm {
    timer: OwnedFd,
    /// It does not ring before this.
    set_for: Instant,
}

impl Alarm {
    pub(crate) fn new() -> io::Result<Self> {
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        Ok(Self { timer, set_for: Instant::now() })
    }

    /// `now` must be later than the last poll, and before the deadline.
    pub(crate) fn ring_by(&mut self, deadline: Instant, now: Instant) -> io::Result<()> {
        if now < self.set_for && self.set_for <= deadline {
            return Ok(());
        }
        let sleep = (deadline - now).min(SLEEP_MAX);
        self.set_for = now + sleep;
        let it_value = sleep.try_into().expect("an hour fits");
        let setting = Itimerspec { it_value, it_interval: Timespec::default() };
        timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &setting)?;
        Ok(())
    }
}

impl AsFd for Alarm {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.timer.as_fd()
    }
}
