//! The loop of one thread: take a turn, then wait for a socket, the waker or a deadline.

use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use crate::reactor::Reactor;
use crate::timer::DeadlineTimer;
use crate::{Driver, Net, Shaping, SocketId, Waker};

/// These two only end a wait. No socket has their slots, so `Net` ignores their readiness.
const WAKER_ID: SocketId = SocketId { slot: u32::MAX, generation: 0 };
const TIMER_ID: SocketId = SocketId { slot: u32::MAX - 1, generation: 0 };

const POLLS_PER_CLOCK_READING: usize = 8;

/// What a loop runs.
pub trait Service {
    /// Handles what is ready, without blocking, and ends with [`Net::flush`].
    fn turn(&mut self, net: &mut Net) -> NextTurn;

    /// Whether another thread has work of this service's, and may need this core for it.
    fn awaits_thread_on_same_core(&self) -> bool {
        false
    }
}

/// When a service wants its next turn. A ready socket or the waker can start it sooner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NextTurn {
    /// Right after the sockets have been polled.
    Now,
    /// At this deadline, or soon after.
    At(Instant),
    /// Never: the loop ends.
    Stop,
}

/// How a loop waits and sends.
#[derive(Clone, Debug)]
pub struct LoopConfig {
    /// The kernel interface to wait on.
    pub driver: Driver,
    /// The idle strategy: how long the loop busy-polls before it sleeps.
    pub spin: Duration,
    /// The limits on its connections.
    pub shaping: Shaping,
}

/// Runs `service` on the calling thread until it stops.
pub fn run(config: LoopConfig, waker: &Waker, service: &mut impl Service) -> io::Result<()> {
    crate::thread::set_loop_policy();
    let (mut reactor, mut timer) = (Reactor::new(config.driver)?, DeadlineTimer::new()?);
    reactor.watch(waker.eventfd.as_fd(), WAKER_ID)?;
    reactor.watch(timer.as_fd(), TIMER_ID)?;
    let mut net = Net::new(reactor, config.shaping, config.spin);
    loop {
        waker.begin_turn();
        net.begin_turn();
        let deadline = match service.turn(&mut net) {
            NextTurn::Stop => return Ok(()),
            NextTurn::At(deadline) if !net.has_events() => {
                net.next_due().map_or(deadline, |due| due.min(deadline))
            }
            NextTurn::At(_) | NextTurn::Now => {
                net.poll(false)?;
                continue;
            }
        };
        let yields = service.awaits_thread_on_same_core();
        if !config.spin.is_zero() && spin(&mut net, waker, deadline, config.spin, yields)? {
            continue;
        }
        let now = Instant::now();
        let may_sleep = now < deadline && waker.try_sleep();
        if may_sleep {
            timer.arm(deadline, now)?;
        }
        net.poll(may_sleep)?;
    }
}

/// Busy-polls for up to `time`, and returns whether it found work. While the loop spins, waking it
/// costs no system call. Unless it `yields`, a helper on its core waits for the end of a time slice.
fn spin(
    net: &mut Net,
    waker: &Waker,
    deadline: Instant,
    time: Duration,
    yields: bool,
) -> io::Result<bool> {
    let until = deadline.min(Instant::now() + time);
    while Instant::now() < until {
        for _ in 0..POLLS_PER_CLOCK_READING {
            if net.poll(false)? || waker.is_notified() {
                return Ok(true);
            }
            std::hint::spin_loop();
        }
        if yields {
            std::thread::yield_now();
        }
    }
    Ok(false)
}
