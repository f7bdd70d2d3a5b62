//! The loop of one thread: take a turn, then wait for a socket, the doorbell or a deadline.

use std::future::poll_fn;
use std::os::unix::net::UnixStream;
use std::pin::pin;
use std::rc::Rc;
use std::task::Poll;
use std::time::Instant;
use std::{fmt, io};

use monoio::{IoUringDriver, LegacyDriver, RuntimeBuilder};

use crate::net::BELL_TOKEN;
use crate::watch::{self, Watch};
use crate::{Doorbell, Net, Shaping};

const RING_ENTRIES: u32 = 4096;

/// How a loop waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Driver {
    /// io_uring, on Linux 5.19 and later.
    Uring,
    /// For where io_uring is missing or forbidden, as it is in Docker by default.
    Epoll,
}

impl Driver {
    /// Says why io_uring cannot be used, if it cannot.
    pub fn probe_uring() -> io::Result<()> {
        ring_builder().build(RING_ENTRIES).map(drop)
    }
}

impl fmt::Display for Driver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Uring => "io_uring",
            Self::Epoll => "epoll",
        })
    }
}

fn ring_builder() -> io_uring::Builder {
    let mut builder = io_uring::IoUring::builder();
    // Completions wait for the turn to end instead of interrupting it. (With `defer_taskrun`, a
    // loop that never sleeps would see none: monoio does not ask for them when it only submits.)
    builder.setup_coop_taskrun();
    builder
}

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
    /// Within about a millisecond after this.
    At(Instant),
    /// Never: the loop ends.
    Stop,
}

/// Runs `service` on the calling thread until it stops.
pub fn run(
    driver: Driver,
    bell: &Doorbell,
    shaping: Shaping,
    service: &mut impl Service,
) -> io::Result<()> {
    match driver {
        Driver::Uring => {
            let builder = RuntimeBuilder::<IoUringDriver>::new().uring_builder(ring_builder());
            builder
                .with_entries(RING_ENTRIES)
                .enable_timer()
                .build()?
                .block_on(turns(bell, shaping, service))
        }
        Driver::Epoll => RuntimeBuilder::<LegacyDriver>::new()
            .enable_timer()
            .build()?
            .block_on(turns(bell, shaping, service)),
    }
}

async fn turns(bell: &Doorbell, shaping: Shaping, service: &mut impl Service) -> io::Result<()> {
    let mut bell_watch = watch_bell(bell)?;
    let mut net = Net::new(shaping);
    let mut timer = pin!(monoio::time::sleep_until(Instant::now().into()));
    loop {
        bell.begin_turn();
        if net.begin_turn() && bell_watch.fired(BELL_TOKEN) {
            bell.silence();
        }
        bell_watch.arm(BELL_TOKEN);
        match service.turn(&mut net) {
            Next::Stop => return Ok(()),
            Next::At(deadline) if !net.has_events() && bell.try_sleep() => {
                let deadline = net.next_due().map_or(deadline, |due| due.min(deadline));
                if timer.deadline().into_std() != deadline {
                    timer.as_mut().reset(deadline.into());
                }
                let mut slept = false;
                poll_fn(|context| match watch::poll_any_woken(context) {
                    Poll::Pending if timer.as_mut().poll(context).is_pending() => {
                        slept = true;
                        Poll::Pending
                    }
                    _ => Poll::Ready(()),
                })
                .await;
                if !slept {
                    look_at_sockets().await;
                }
            }
            Next::At(_) | Next::Now => look_at_sockets().await,
        }
    }
}

/// monoio polls the kernel, without waiting, whenever another task is left to run.
async fn look_at_sockets() {
    monoio::spawn(async {}).await;
}

fn watch_bell(bell: &Doorbell) -> io::Result<Watch> {
    // monoio has no type for a bare descriptor, and only ever polls this one.
    let stream =
        Rc::new(monoio::net::UnixStream::from_std(UnixStream::from(bell.eventfd.try_clone()?))?);
    Ok(Watch::new(move || {
        let stream = Rc::clone(&stream);
        async move { stream.readable(false).await }
    }))
}
