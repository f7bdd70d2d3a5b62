//! How one thread waits for its descriptors, and sends to many at once.
//!
//! A descriptor is registered once, for its whole life, and is edge-triggered. Nothing has to be
//! re-armed after a read, and an idle socket costs no buffer.

mod epoll;
mod uring;

use std::ops::Range;
use std::os::fd::{BorrowedFd, RawFd};
use std::{fmt, io};

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;

use self::epoll::Epoll;
use self::uring::Uring;
use crate::SocketId;

/// How a loop waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Driver {
    /// io_uring, on Linux 6.1 and later.
    Uring,
    /// epoll, for where io_uring is missing or forbidden, as it is in Docker by default.
    Epoll,
}

impl Driver {
    /// Checks that io_uring can be used. The error says why not.
    pub fn probe_uring() -> io::Result<()> {
        Uring::new().map(drop)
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

/// A change in the readiness of a descriptor.
#[derive(Clone, Copy)]
pub(crate) struct Readiness {
    pub(crate) id: SocketId,
    /// Empty if the input is in a connection's ring, and its socket has not said anything.
    flags: EventFlags,
}

impl Readiness {
    pub(crate) fn of_ring(id: SocketId) -> Self {
        Self { id, flags: EventFlags::empty() }
    }

    pub(crate) fn is_of_ring(self) -> bool {
        self.flags.is_empty()
    }

    pub(crate) fn is_readable(self) -> bool {
        self.flags.contains(EventFlags::IN) || self.is_hang_up()
    }

    pub(crate) fn is_writable(self) -> bool {
        self.flags.intersects(EventFlags::OUT | EventFlags::ERR | EventFlags::HUP)
    }

    pub(crate) fn is_hang_up(self) -> bool {
        self.flags.intersects(EventFlags::RDHUP | EventFlags::ERR | EventFlags::HUP)
    }
}

/// One of the sends that are made together.
pub(crate) struct BatchedSend {
    pub(crate) id: SocketId,
    pub(crate) socket: RawFd,
    pub(crate) bytes: Range<usize>,
    pub(crate) result: Result<usize, Errno>,
}

pub(crate) enum Reactor {
    Uring(Box<Uring>),
    Epoll(Epoll),
}

impl Reactor {
    pub(crate) fn new(driver: Driver) -> io::Result<Self> {
        Ok(match driver {
            Driver::Uring => Self::Uring(Box::new(Uring::new()?)),
            Driver::Epoll => Self::Epoll(Epoll::new()?),
        })
    }

    /// Reports the descriptor's present state, and from then on each change.
    pub(crate) fn watch(&mut self, descriptor: BorrowedFd<'_>, id: SocketId) -> io::Result<()> {
        match self {
            Self::Uring(ring) => ring.watch(descriptor, id),
            Self::Epoll(epoll) => epoll.watch(descriptor, id),
        }
    }

    /// Stops reporting that a watched descriptor has room.
    pub(crate) fn ignore_room(
        &mut self,
        descriptor: BorrowedFd<'_>,
        id: SocketId,
    ) -> io::Result<()> {
        let flags = WATCHED - EventFlags::OUT;
        match self {
            Self::Uring(ring) => {
                ring.change(id, flags);
                Ok(())
            }
            Self::Epoll(epoll) => epoll.change(descriptor, id, flags),
        }
    }

    /// Call this before the descriptor is closed. Its readiness may still be reported afterwards.
    pub(crate) fn unwatch(&mut self, id: SocketId) {
        match self {
            Self::Uring(ring) => ring.unwatch(id),
            // Closing is enough.
            Self::Epoll(_) => {}
        }
    }

    /// Adds what has changed to `readiness`. If nothing has, it may wait until something does.
    pub(crate) fn poll(
        &mut self,
        may_wait: bool,
        readiness: &mut Vec<Readiness>,
    ) -> io::Result<()> {
        match self {
            Self::Uring(ring) => ring.poll(may_wait, readiness),
            Self::Epoll(epoll) => epoll.poll(may_wait, readiness),
        }
    }

    /// The ring, which can make many sends in one system call.
    pub(crate) fn uring(&mut self) -> Option<&mut Uring> {
        match self {
            Self::Uring(ring) => Some(ring),
            Self::Epoll(_) => None,
        }
    }
}

const WATCHED: EventFlags = EventFlags::IN.union(EventFlags::OUT).union(EventFlags::RDHUP);
