//! What carries a connection's bytes. No call blocks.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use millrace_shm::LocalStream;
use rustls::{ClientConnection, StreamOwned};

pub(crate) enum Stream {
    Plain(TcpStream),
    Tls(Box<StreamOwned<ClientConnection, TcpStream>>),
    Local(LocalStream),
}

impl Stream {
    pub(crate) fn socket(&self) -> BorrowedFd<'_> {
        match self {
            Self::Plain(socket) => socket.as_fd(),
            Self::Tls(tls) => tls.sock.as_fd(),
            Self::Local(local) => local.as_fd(),
        }
    }

    #[inline]
    pub(crate) fn read(&mut self, buffer: &mut [u8], now: Instant) -> io::Result<usize> {
        let tls = match self {
            Self::Plain(socket) => return socket.read(buffer),
            Self::Local(local) => return local.read(buffer, now),
            Self::Tls(tls) => tls,
        };
        // Reading through `StreamOwned` would first wait for all writes, which may need this read.
        loop {
            match tls.conn.reader().read(buffer) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    tls.conn.read_tls(&mut tls.sock)?
                }
                result => return result,
            };
            tls.conn.process_new_packets().map_err(io::Error::other)?;
        }
    }

    /// Takes some of `bytes`, which may be empty if only [`Self::has_unsent`] is true.
    #[inline]
    pub(crate) fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self {
            Self::Plain(socket) => socket.write(bytes),
            Self::Local(local) => local.write(bytes),
            Self::Tls(tls) if tls.conn.wants_write() => {
                tls.conn.write_tls(&mut tls.sock).map(|_| 0)
            }
            Self::Tls(tls) => tls.conn.writer().write(bytes),
        }
    }

    /// Whether TLS holds bytes that the socket has not taken.
    #[inline]
    pub(crate) fn has_unsent(&self) -> bool {
        matches!(self, Self::Tls(tls) if tls.conn.wants_write())
    }

    /// Whether room for output shows as the socket being writable. With rings, it shows as readable.
    pub(crate) fn writes_to_socket(&self) -> bool {
        !matches!(self, Self::Local(local) if local.has_rings())
    }

    /// Makes sure that the socket will show input or room. Returns false if there is no need to wait.
    pub(crate) fn prepare_to_sleep(&mut self, has_unsent: bool) -> bool {
        let Self::Local(local) = self else { return true };
        local.prepare_to_sleep(has_unsent)
    }
}
