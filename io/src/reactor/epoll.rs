//! The reactor on epoll.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use rustix::io::Errno;

use super::{Readiness, WATCHED};
use crate::SocketId;

const EVENTS_MAX: usize = 1024;

pub(crate) struct Epoll {
    descriptor: OwnedFd,
    events: Vec<Event>,
}

impl Epoll {
    pub(super) fn new() -> io::Result<Self> {
        let descriptor = epoll::create(CreateFlags::CLOEXEC)?;
        Ok(Self { descriptor, events: Vec::with_capacity(EVENTS_MAX) })
    }

    pub(super) fn watch(&mut self, descriptor: BorrowedFd<'_>, id: SocketId) -> io::Result<()> {
        let data = EventData::new_u64(id.to_bits());
        Ok(epoll::add(&self.descriptor, descriptor, data, WATCHED | EventFlags::ET)?)
    }

    pub(super) fn change(
        &mut self,
        descriptor: BorrowedFd<'_>,
        id: SocketId,
        flags: EventFlags,
    ) -> io::Result<()> {
        let data = EventData::new_u64(id.to_bits());
        Ok(epoll::modify(&self.descriptor, descriptor, data, flags | EventFlags::ET)?)
    }

    pub(super) fn poll(
        &mut self,
        may_wait: bool,
        readiness: &mut Vec<Readiness>,
    ) -> io::Result<()> {
        let timeout = (!may_wait).then(Timespec::default);
        match epoll::wait(&self.descriptor, spare_capacity(&mut self.events), timeout.as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        let convert =
            |Event { flags, data, .. }| Readiness { id: SocketId::from_bits(data.u64()), flags };
        readiness.extend(self.events.drain(..).map(convert));
        Ok(())
    }
}
