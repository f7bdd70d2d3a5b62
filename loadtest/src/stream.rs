//! What carries a connection's bytes.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use millrace_shm::LocalStream;
use rustls::{ClientConnection, StreamOwned};
use socket2::SockRef;

pub(crate) enum Stream {
    Plain(TcpStream),
    Tls(Box<StreamOwned<ClientConnection, TcpStream>>),
    Local(LocalStream),
}

impl Stream {
    pub(crate) fn with_timeout(self, timeout: Duration) -> anyhow::Result<Self> {
        SockRef::from(&self).set_read_timeout(Some(timeout))?;
        SockRef::from(&self).set_write_timeout(Some(timeout))?;
        Ok(self)
    }

    /// The stream, if its bytes go through shared memory.
    pub(crate) fn in_shared_memory(&mut self) -> Option<&mut LocalStream> {
        let Self::Local(local) = self else { return None };
        local.has_rings().then_some(local)
    }
}

impl AsFd for Stream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Plain(socket) => socket.as_fd(),
            Self::Tls(stream) => stream.sock.as_fd(),
            Self::Local(local) => local.as_fd(),
        }
    }
}

impl Read for Stream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self {
            Self::Plain(socket) => socket.read(buffer),
            Self::Tls(stream) => stream.read(buffer),
            Self::Local(local) => local.read(buffer, Instant::now()),
        }
    }
}

impl Write for Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self {
            Self::Plain(socket) => socket.write(bytes),
            Self::Tls(stream) => stream.write(bytes),
            Self::Local(local) => local.write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        if let Self::Tls(stream) = self { stream.flush() } else { Ok(()) }
    }
}
