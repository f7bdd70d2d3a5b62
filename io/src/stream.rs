//! What carries one connection's bytes: its socket or, for a client on this machine, rings in shared memory.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use millrace_shm::Rings;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, Shutdown};
use socket2::{Domain, Socket};

use crate::Received;

pub(crate) struct Stream {
    socket: Socket,
    is_unix: bool,
    shared: Option<Box<SharedMemory>>,
}

pub(crate) struct SharedMemory {
    pub(crate) rings: Rings,
    pub(crate) polling: Polling,
    /// Whether the socket has said that the client is gone. What it wrote before that is still read.
    has_ended: bool,
}

/// How the loop learns of a ring's input.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Polling {
    /// It looks at the ring, which has had input lately.
    Active,
    /// It still looks, but will stop unless input comes.
    Quiet,
    /// The client wakes it through the socket.
    Parked,
}

impl AsFd for Stream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Stream {
    pub(crate) fn new(socket: Socket) -> Self {
        let is_unix = socket.domain().is_ok_and(|domain| domain == Domain::UNIX);
        Self { socket, is_unix, shared: None }
    }

    pub(crate) fn peer_uid(&self) -> Option<u32> {
        let credentials = self.is_unix.then(|| rustix::net::sockopt::socket_peercred(self))?;
        Some(credentials.ok()?.uid.as_raw())
    }

    pub(crate) fn has_rings(&self) -> bool {
        self.shared.is_some()
    }

    pub(crate) fn shared(&mut self) -> Option<&mut SharedMemory> {
        self.shared.as_deref_mut()
    }

    /// Sends `message` with the rings that carry all later bytes.
    pub(crate) fn offer_rings(&mut self, message: &[u8]) -> io::Result<()> {
        let rings = Rings::offer(self.socket.as_fd(), message)?;
        self.shared =
            Some(Box::new(SharedMemory { rings, polling: Polling::Parked, has_ended: false }));
        Ok(())
    }

    /// Handles the readiness of a socket that has rings.
    pub(crate) fn on_wake_up(&mut self, has_hung_up: bool) {
        if let Some(shared) = &mut self.shared {
            shared.has_ended |= has_hung_up || Rings::take_wake_ups(self.socket.as_fd()).is_none();
        }
    }

    /// With rings, [`Received::Broken`] means that the client has overwritten their counts.
    pub(crate) fn read(&mut self, buffer: &mut [u8]) -> Received {
        let Some(shared) = &mut self.shared else { return self.recv(buffer, RecvFlags::empty()) };
        match shared.rings.read(self.socket.as_fd(), buffer) {
            Ok(0) if shared.has_ended => Received::End,
            Ok(len) => Received::Bytes(len),
            Err(_) => Received::Broken,
        }
    }

    pub(crate) fn peek(&self) -> Received {
        self.recv(&mut [0], RecvFlags::PEEK)
    }

    fn recv(&self, buffer: &mut [u8], flags: RecvFlags) -> Received {
        match rustix::net::recv(&self.socket, buffer, flags | RecvFlags::DONTWAIT) {
            Ok((0, _)) => Received::End,
            Ok((len, _)) => Received::Bytes(len),
            Err(Errno::AGAIN | Errno::INTR) => Received::Bytes(0),
            Err(_) => Received::Broken,
        }
    }

    /// If it takes less than all, the socket is reported ready when there is room.
    pub(crate) fn send(&mut self, bytes: &[u8]) -> Result<usize, Errno> {
        let socket = self.socket.as_fd();
        let Some(SharedMemory { rings, has_ended, .. }) = self.shared.as_deref_mut() else {
            return rustix::net::send(socket, bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        };
        let write = |rings: &mut Rings, bytes| rings.write(socket, bytes).or(Err(Errno::PROTO));
        let mut sent = write(rings, bytes)?;
        // Once is enough: if the reader makes room after the flag is set, it also sends a wake-up.
        if sent < bytes.len() && !rings.await_room() {
            sent += write(rings, &bytes[sent..])?;
        }
        if sent < bytes.len() && *has_ended { Err(Errno::PIPE) } else { Ok(sent) }
    }

    pub(crate) fn shut_down(&self) {
        // This fails only if the peer is already gone.
        let _ = rustix::net::shutdown(&self.socket, Shutdown::Write);
    }
}
