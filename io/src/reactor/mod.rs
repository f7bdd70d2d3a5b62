//! How one thread waits for its descriptors, and sends to many at once.
//!
//! A descriptor is watched from its first day to its last, and reported only when something
//! changes. Nothing has to be renewed after a read, and an idle socket costs no buffer.

mod epoll;
mod ring;

use std::ops::Range;
use std::os::fd::{BorrowedFd, RawFd};
use std::{fmt, io};

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;

use self::epoll::Epoll;
use self::ring::Ring;
use crate::SocketId;

/// How a loop waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Driver {
    /// io_uring, on Linux 6.1 and later.
    Uring,
    /// For where io_uring is missing or forbidden, as it is in Docker by default.
    Epoll,
}

impl Driver {
    /// Says why io_uring cannot be used, if it cannot.
    pub fn probe_uring() -> io::Result<()> {
        Ring::new().map(drop)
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

/// A change in the state of a descriptor.
#[derive(Clone, Copy)]
pub(crate) struct Change {
    pub(crate) id: SocketId,
    flags: EventFlags,
}

impl Change {
    pub(crate) fn brings_input(self) -> bool {
        self.flags.contains(EventFlags::IN) || self.is_hang_up()
    }

    pub(crate) fn brings_room(self) -> bool {
        self.flags.intersects(EventFlags::OUT | EventFlags::ERR | EventFlags::HUP)
    }

    pub(crate) fn is_hang_up(self) -> bool {
        self.flags.intersects(EventFlags::RDHUP | EventFlags::ERR | EventFlags::HUP)
    }
}

/// One of the sends that are made together.
pub(crate) struct Send {
    pub(crate) id: SocketId,
    pub(crate) socket: RawFd,
    pub(crate) bytes: Range<usize>,
    pub(crate) outcome: Result<usize, Errno>,
}

pub(crate) enum Reactor {
    Ring(Box<Ring>),
    Epoll(Epoll),
}

impl Reactor {
    pub(crate) fn new(driver: Driver) -> io::Result<Self> {
        Ok(match driver {
            Driver::Uring => Self::Ring(Box::new(Ring::new()?)),
            Driver::Epoll => Self::Epoll(Epoll::new()?),
        })
    }

    /// Reports the descriptor's present state, and from then on each change.
    pub(crate) fn watch(&mut self, descriptor: BorrowedFd<'_>, id: SocketId) -> io::Result<()> {
        match self {
            Self::Ring(ring) => ring.watch(descriptor, id),
            Self::Epoll(epoll) => epoll.watch(descriptor, id),
        }
    }

    /// Must come before the descriptor is closed. A change may still be reported afterwards.
    pub(crate) fn forget(&mut self, id: SocketId) {
        match self {
            Self::Ring(ring) => ring.forget(id),
            // Closing is enough.
            Self::Epoll(_) => {}
        }
    }

    /// Adds what has changed to `changes`. If nothing has, it may wait until something does.
    pub(crate) fn poll(&mut self, may_wait: bool, changes: &mut Vec<Change>) -> io::Result<()> {
        match self {
            Self::Ring(ring) => ring.poll(may_wait, changes),
            Self::Epoll(epoll) => epoll.poll(may_wait, changes),
        }
    }

    /// The ring, which can make many sends in one system call.
    pub(crate) fn ring(&mut self) -> Option<&mut Ring> {
        match self {
            Self::Ring(ring) => Some(ring),
            Self::Epoll(_) => None,
        }
    }
}

const WATCHED: EventFlags = EventFlags::IN.union(EventFlags::OUT).union(EventFlags::RDHUP);
