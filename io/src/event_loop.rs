//! The loop of one thread: take a turn, then wait for a socket, the doorbell or a deadline.

use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use crate::alarm::Alarm;
use crate::reactor::Reactor;
use crate::{Driver, Net, Shaping, SocketId, Waker};

/// They only end a wait. No connection has these slots, so their reports come to nothing.
const BELL: SocketId = SocketId { slot: u32::MAX, generation: 0 };
const ALARM: SocketId = SocketId { slot: u32::MAX - 1, generation: 0 };

/// What a loop runs.
pub trait Service {
    /// Handles what is ready, without blocking, and ends with [`Net::flush`].
    fn turn(&mut self, net: &mut Net) -> Next;
}

/// When a service wants its next turn, unless a socket or the doorbell brings it on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    /// As soon as the sockets have been looked at.
    Now,
    /// Soon after this.
    At(Instant),
    /// Never: the loop ends.
    Stop,
}

/// How a loop waits and sends.
#[derive(Clone, Debug)]
pub struct Style {
    /// What it waits on.
    pub driver: Driver,
    /// How long it keeps looking for work before it sleeps.
    pub spin: Duration,
    /// The limits on its connections.
    pub shaping: Shaping,
}

/// Runs `service` on the calling thread until it stops.
pub fn run(style: Style, waker: &Waker, service: &mut impl Service) -> io::Result<()> {
    let (mut reactor, mut alarm) = (Reactor::new(style.driver)?, Alarm::new()?);
    reactor.watch(waker.eventfd.as_fd(), BELL)?;
    reactor.watch(alarm.as_fd(), ALARM)?;
    let mut net = Net::new(reactor, style.shaping);
    loop {
        waker.begin_turn();
        net.begin_turn();
        let deadline = match service.turn(&mut net) {
            Next::Stop => return Ok(()),
            Next::At(deadline) if !net.has_events() => {
                net.next_due().map_or(deadline, |due| due.min(deadline))
            }
            Next::At(_) | Next::Now => {
                net.poll(false)?;
                continue;
            }
        };
        let has_work = !style.spin.is_zero() && spin(&mut net, waker, deadline, style.spin)?;
        let now = Instant::now();
        let may_sleep = !has_work && now < deadline && waker.try_sleep();
        if may_sleep {
            alarm.ring_by(deadline, now)?;
        }
        net.poll(may_sleep)?;
    }
}

/// Returns whether it found work. Nobody has to wake a thread that has not gone to sleep.
fn spin(net: &mut Net, waker: &Waker, deadline: Instant, time: Duration) -> io::Result<bool> {
    let until = deadline.min(Instant::now() + time);
    while Instant::now() < until {
        if net.poll(false)? || waker.is_rung() {
            return Ok(true);
        }
        std::hint::spin_loop();
    }
    Ok(false)
}
