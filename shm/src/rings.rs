//! One side's ends of the two rings. No call blocks, and none makes a system call unless it says so.

use std::io::{self, ErrorKind, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags};

use crate::region::{Direction, Region};
use crate::ring::{Broken, Moved, Reader, Writer};

/// The size of each of a connection's two rings.
pub const RING_BYTES: usize = 512 << 10;

const SEND_FLAGS: SendFlags = SendFlags::DONTWAIT.union(SendFlags::NOSIGNAL);

/// The rings of one connection. Each call that takes a `socket` must be given that connection's.
pub struct Rings {
    region: Region,
    incoming: Direction,
    outgoing: Direction,
    reader: Reader,
    writer: Writer,
}

impl Rings {
    /// Makes rings as the broker, and sends them to the client along with `message`, which must not be
    /// empty.
    pub fn offer(socket: BorrowedFd<'_>, message: &[u8]) -> io::Result<Self> {
        let (region, file) = Region::create(RING_BYTES)?;
        let (files, mut space) =
            ([file.as_fd()], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        let sent = rustix::net::sendmsg(socket, &[IoSlice::new(message)], &mut control, SEND_FLAGS);
        let rings = Self::new(region, Direction::ToBroker, Direction::ToClient);
        if sent? == message.len() { Ok(rings) } else { Err(ErrorKind::WriteZero.into()) }
    }

    /// Takes the rings that a broker has offered.
    pub(crate) fn accept(file: OwnedFd) -> io::Result<Self> {
        Ok(Self::new(Region::open(file)?, Direction::ToClient, Direction::ToBroker))
    }

    fn new(region: Region, incoming: Direction, outgoing: Direction) -> Self {
        Self { region, incoming, outgoing, reader: Reader::default(), writer: Writer::default() }
    }

    /// Whether the next read would find bytes, or an error.
    #[inline]
    pub fn has_input(&self) -> bool {
        self.reader.is_ready(&self.region.ring(self.incoming))
    }

    /// Whether the next write would take bytes, or find an error.
    pub(crate) fn has_room(&self) -> bool {
        self.writer.is_ready(&self.region.ring(self.outgoing))
    }

    /// Copies out what has arrived, which may be nothing. It wakes a writer that waits for room.
    #[inline]
    pub fn read(&mut self, socket: BorrowedFd<'_>, buffer: &mut [u8]) -> io::Result<usize> {
        finish(self.reader.read(&self.region.ring(self.incoming), buffer), socket)
    }

    /// Copies in what there is room for, which may be nothing. It wakes a reader that sleeps.
    #[inline]
    pub fn write(&mut self, socket: BorrowedFd<'_>, bytes: &[u8]) -> io::Result<usize> {
        finish(self.writer.write(&self.region.ring(self.outgoing), bytes), socket)
    }

    /// Has the socket become readable when there is input. Returns false if there is some already.
    pub fn await_input(&self) -> bool {
        self.reader.prepare_to_sleep(&self.region.ring(self.incoming))
    }

    /// Has the socket become readable when there is room. Returns false if there is some already.
    pub fn await_room(&self) -> bool {
        self.writer.prepare_to_sleep(&self.region.ring(self.outgoing))
    }

    /// Takes the wake-ups off the socket, with a system call. Returns how many there were, or `None` if
    /// the other side is gone.
    pub fn take_wake_ups(socket: BorrowedFd<'_>) -> Option<usize> {
        match rustix::net::recv(socket, &mut [0; 512], RecvFlags::DONTWAIT) {
            Ok((count @ 1.., _)) => Some(count),
            Err(Errno::AGAIN | Errno::INTR) => Some(0),
            Ok(_) | Err(_) => None,
        }
    }
}

/// The memory is the broker's, and goes with the connection.
impl Drop for Rings {
    fn drop(&mut self) {
        if self.incoming == Direction::ToBroker {
            self.region.free();
        }
    }
}

#[inline]
fn finish(moved: Result<Moved, Broken>, socket: BorrowedFd<'_>) -> io::Result<usize> {
    let Ok(Moved { bytes, must_wake }) = moved else {
        return Err(io::Error::new(ErrorKind::InvalidData, "the rings are closed or damaged"));
    };
    if must_wake {
        // A full socket holds wake-ups enough, and a closed one is found out by reading it.
        let _ = rustix::net::send(socket, &[0], SEND_FLAGS);
    }
    Ok(bytes)
}
