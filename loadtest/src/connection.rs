//! A client on a non-blocking socket.

use std::io::{ErrorKind, Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};

use crate::client::{Client, FeedPosition, Follower};
use crate::clock::Clock;
use crate::endpoint::Endpoint;
use crate::plan::Plan;
use crate::recorder::Recorder;
use crate::stream::Stream;

pub(crate) struct Connection<C: Client + ?Sized> {
    pub client: Box<C>,
    /// What the client has written and the socket has not yet accepted.
    pub output: Vec<u8>,
    /// Whether the client has been given events since the last flush.
    pub is_unflushed: bool,
    /// For a publisher, whether it is among those that take the next events. It starts there.
    pub is_free: bool,
    stream: Stream,
}

/// What a poll, or a look at its rings, has found out about a connection.
#[derive(Clone, Copy)]
pub(crate) struct Readiness {
    pub is_readable: bool,
    pub is_read_closed: bool,
}

impl Connection<Follower> {
    pub(crate) fn follow(plan: &Plan, position: FeedPosition) -> Result<Self> {
        Self::open(&plan.feeds, plan.timeout, |output| {
            Box::new(Follower::new(plan, position, output))
        })
    }
}

impl<C: Client + ?Sized> Connection<C> {
    /// Blocks only for the TCP and TLS handshakes. The client's opening request is sent once the
    /// socket is writable.
    pub(crate) fn open(
        endpoint: &Endpoint,
        timeout: Duration,
        client: impl FnOnce(&mut Vec<u8>) -> Box<C>,
    ) -> Result<Self> {
        let stream = endpoint.connect(timeout)?;
        socket2::SockRef::from(&stream).set_nonblocking(true)?;
        let mut output = Vec::new();
        Ok(Self { client: client(&mut output), output, is_unflushed: false, is_free: true, stream })
    }

    pub(crate) fn register(self, registry: &Registry, token: Token) -> Result<Self> {
        registry.register(
            &mut SourceFd(&self.stream.as_fd().as_raw_fd()),
            token,
            Interest::READABLE | Interest::WRITABLE,
        )?;
        Ok(self)
    }

    pub(crate) fn deregister(self, registry: &Registry) -> Result<Self> {
        registry.deregister(&mut SourceFd(&self.stream.as_fd().as_raw_fd()))?;
        Ok(self)
    }

    /// Whether the connection is in shared memory, and has input or can send more. With `will_sleep`, it
    /// asks to be woken through its socket if not.
    pub(crate) fn has_ready_rings(&mut self, will_sleep: bool) -> bool {
        let has_unsent = !self.output.is_empty();
        self.stream.in_shared_memory().is_some_and(|local| match will_sleep {
            true => !local.prepare_to_sleep(has_unsent),
            false => local.is_ready(has_unsent),
        })
    }

    /// Passes all input to the client, then sends the client's output.
    pub(crate) fn serve(
        &mut self,
        readiness: Readiness,
        buffer: &mut [u8],
        recorder: &mut Recorder,
        clock: Clock,
    ) -> Result<()> {
        // TLS can hold buffered input, which the socket's readiness does not show.
        let is_tls = matches!(self.stream, Stream::Tls(_));
        let mut may_have_input = is_tls || readiness.is_readable;
        while may_have_input {
            let Some(bytes) = self.read(buffer, recorder, clock)? else { break };
            // A short read has emptied the socket, and reading on to `WouldBlock` would double the
            // system calls. Only the end of the stream can follow it without a new wake-up.
            may_have_input = is_tls || bytes == buffer.len() || readiness.is_read_closed;
        }
        self.flush()
    }

    /// Passes at most one buffer of input to the client. Returns how many bytes that was, or `None`
    /// if there was no input.
    pub(crate) fn read(
        &mut self,
        buffer: &mut [u8],
        recorder: &mut Recorder,
        clock: Clock,
    ) -> Result<Option<usize>> {
        let bytes = match self.stream.read(buffer) {
            Ok(0) => bail!("the server closed the connection"),
            Ok(bytes) => bytes,
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
            Err(error) => return Err(error).context("cannot read from the server"),
        };
        self.client.receive(&mut buffer[..bytes], &mut self.output, recorder, clock.now())?;
        Ok(Some(bytes))
    }

    pub(crate) fn flush(&mut self) -> Result<()> {
        self.client.flush(&mut self.output);
        self.is_unflushed = false;
        while !self.output.is_empty() {
            match self.stream.write(&self.output) {
                Ok(bytes) => drop(self.output.drain(..bytes)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) => return Err(error).context("cannot write to the server"),
            }
        }
        match self.stream.flush() {
            Err(error) if error.kind() != ErrorKind::WouldBlock => {
                Err(error).context("cannot write to the server")
            }
            _ => Ok(()),
        }
    }
}

impl<C: Client + ?Sized> Drop for Connection<C> {
    fn drop(&mut self) {
        self.client.close(&mut self.output);
        // The closing message is optional, so an error does not matter.
        let _ = self.flush();
    }
}
