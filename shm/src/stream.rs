//! A client's connection to the broker's Unix socket.

use std::io::{self, ErrorKind, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendFlags};

use crate::Rings;

/// A client that spins looks at its socket after this long without input, to see if the broker is gone.
const CHECK_INTERVAL: Duration = Duration::from_millis(20);

/// The path in an address such as `unix:/run/millrace.sock`, which other programs write with `unix://`.
pub fn socket_path(url: &str) -> Option<&Path> {
    let path = url.strip_prefix("unix:")?;
    Some(path.strip_prefix("//").unwrap_or(path)).filter(|path| !path.is_empty()).map(Path::new)
}

/// Its bytes go over the socket until the broker hands over rings, and through those from then on. The
/// socket may block until then, and the rings never do: they fail with [`ErrorKind::WouldBlock`].
pub struct LocalStream {
    socket: UnixStream,
    rings: Option<Rings>,
    /// When to look at the socket, unless input comes first. With `None`, the next read looks.
    check_at: Option<Instant>,
    has_ended: bool,
}

impl From<UnixStream> for LocalStream {
    fn from(socket: UnixStream) -> Self {
        Self { socket, rings: None, check_at: None, has_ended: false }
    }
}

impl AsFd for LocalStream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl LocalStream {
    /// Whether the rings have come. The socket's room then means nothing.
    #[inline]
    pub fn has_rings(&self) -> bool {
        self.rings.is_some()
    }

    /// Reads as from a socket. The caller passes the time, since it usually has that at hand.
    #[inline]
    pub fn read(&mut self, buffer: &mut [u8], now: Instant) -> io::Result<usize> {
        let Some(rings) = &mut self.rings else { return self.read_socket(buffer) };
        let socket = self.socket.as_fd();
        if self.check_at.is_none_or(|at| at <= now && !rings.has_input()) {
            // The end may follow a wake-up, and an edge-triggered poll would report both as one.
            self.has_ended |= (0..2).any(|_| Rings::take_wake_ups(socket).is_none());
            self.check_at = Some(now + CHECK_INTERVAL);
        }
        match rings.read(socket, buffer)? {
            0 if self.has_ended => Ok(0),
            0 => Err(ErrorKind::WouldBlock.into()),
            bytes => {
                self.check_at = Some(now + CHECK_INTERVAL);
                Ok(bytes)
            }
        }
    }

    fn read_socket(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut control, flags) = (RecvAncillaryBuffer::new(&mut space), RecvFlags::CMSG_CLOEXEC);
        let received = rustix::net::recvmsg(
            &self.socket,
            &mut [IoSliceMut::new(buffer)],
            &mut control,
            flags,
        )?;
        if received.flags.contains(rustix::net::ReturnFlags::CTRUNC) {
            return Err(io::Error::other("this process has no descriptor left for the rings"));
        }
        if let Some(RecvAncillaryMessage::ScmRights(mut files)) = control.drain().next() {
            self.rings = files.next().map(Rings::accept).transpose()?;
        }
        Ok(received.bytes)
    }

    /// Writes as to a socket.
    #[inline]
    pub fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Some(rings) = &mut self.rings else {
            return Ok(rustix::net::send(&self.socket, bytes, SendFlags::NOSIGNAL)?);
        };
        match rings.write(self.socket.as_fd(), bytes)? {
            0 if !bytes.is_empty() => Err(ErrorKind::WouldBlock.into()),
            written => Ok(written),
        }
    }

    /// Whether the rings have input or, with `has_unsent`, room.
    #[inline]
    pub fn is_ready(&self, has_unsent: bool) -> bool {
        self.rings.as_ref().is_some_and(|it| it.has_input() || (has_unsent && it.has_room()))
    }

    /// Call this before each wait for the socket, which then becomes readable when there is input or, with
    /// `has_unsent`, room. Returns false if there is no need to wait.
    pub fn prepare_to_sleep(&mut self, has_unsent: bool) -> bool {
        let Some(rings) = &self.rings else { return true };
        self.check_at = None;
        !self.has_ended && rings.await_input() && (!has_unsent || rings.await_room())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::RING_BYTES;

    fn connect() -> (UnixStream, Rings, LocalStream) {
        let (broker, client) = UnixStream::pair().unwrap();
        let (rings, mut client) =
            (Rings::offer(broker.as_fd(), b"hi").unwrap(), LocalStream::from(client));
        assert_eq!(client.read(&mut [0; 9], Instant::now()).unwrap(), 2);
        (broker, rings, client)
    }

    #[test]
    fn bytes_of_any_lengths_arrive_in_order_and_before_the_end() {
        let ((broker, mut rings, mut client), mut rng) = (connect(), fastrand::Rng::with_seed(1));
        let sent = Vec::from_iter((0..5 * RING_BYTES).map(|_| rng.u8(..)));
        let (mut rest, mut received, mut buffer) = (&sent[..], Vec::new(), vec![0; RING_BYTES]);
        while !rest.is_empty() {
            let len = rng.usize(..RING_BYTES).min(rest.len());
            rest = &rest[rings.write(broker.as_fd(), &rest[..len]).unwrap()..];
            let len = client.read(&mut buffer[..rng.usize(1..RING_BYTES / 2)], Instant::now());
            received.extend_from_slice(&buffer[..len.unwrap_or(0)]);
        }
        drop(broker);
        client.prepare_to_sleep(false);
        while let len @ 1.. = client.read(&mut buffer, Instant::now()).unwrap() {
            received.extend_from_slice(&buffer[..len]);
        }
        assert!(received == sent);
    }

    #[test]
    fn only_a_side_that_sleeps_is_sent_a_wake_up() {
        let (broker, mut rings, mut client) = connect();
        let wake_ups = || Rings::take_wake_ups(broker.as_fd());
        client.write(b"a").unwrap();
        assert_eq!((wake_ups(), rings.read(broker.as_fd(), &mut [0; 9]).unwrap()), (Some(0), 1));
        assert!(rings.await_input());
        (0..3).for_each(|_| _ = client.write(b"b").unwrap());
        assert_eq!(wake_ups(), Some(1));
    }

    #[test]
    fn rings_that_are_freed_give_an_error_and_never_zeros() {
        let (broker, mut rings, mut client) = connect();
        rings.write(broker.as_fd(), b"ab").unwrap();
        assert_eq!(client.read(&mut [0], Instant::now()).unwrap(), 1);
        drop(rings);
        assert_eq!(
            client.read(&mut [0], Instant::now()).unwrap_err().kind(),
            ErrorKind::InvalidData
        );
    }
}
