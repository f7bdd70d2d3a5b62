//! A client on a non-blocking socket.

use std::io::{ErrorKind, Read, Write};

use anyhow::{Context, Result, bail};
use mio::event::Event;
use mio::net::TcpStream;
use mio::{Interest, Registry, Token};

use crate::client::Client;
use crate::clock::Clock;
use crate::plan::Plan;
use crate::tally::Tally;

pub(crate) struct Connection<C: Client + ?Sized> {
    pub client: Box<C>,
    /// What the client has written and the socket has yet to take.
    pub output: Vec<u8>,
    stream: TcpStream,
}

impl<C: Client + ?Sized> Connection<C> {
    /// Waits for TCP's handshake only. What the client opens with is sent once it can be.
    pub(crate) fn open(
        plan: &Plan,
        registry: &Registry,
        token: Token,
        client: impl FnOnce(&mut Vec<u8>) -> Box<C>,
    ) -> Result<Self> {
        let address = plan.endpoint.address;
        let stream = std::net::TcpStream::connect_timeout(&address, plan.timeout)
            .with_context(|| format!("cannot connect to a server at {address}"))?;
        stream.set_nodelay(true)?;
        stream.set_nonblocking(true)?;
        let mut stream = TcpStream::from_std(stream);
        registry.register(&mut stream, token, Interest::READABLE | Interest::WRITABLE)?;
        let mut output = Vec::new();
        Ok(Self { client: client(&mut output), output, stream })
    }

    /// Hands the client all that has arrived, then sends what it has to say.
    pub(crate) fn serve(
        &mut self,
        readiness: &Event,
        buffer: &mut [u8],
        tally: &mut Tally,
        clock: Clock,
    ) -> Result<()> {
        let mut may_have_input = readiness.is_readable();
        while may_have_input {
            let bytes = match self.stream.read(buffer) {
                Ok(0) => bail!("the server closed the connection"),
                Ok(bytes) => bytes,
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) => return Err(error).context("cannot read from the server"),
            };
            self.client.receive(&mut buffer[..bytes], &mut self.output, tally, clock.now())?;
            // A short read has emptied the socket; reading on to `WouldBlock` would double the
            // system calls. Only the end of the stream can hide behind it without a new wake-up.
            may_have_input = bytes == buffer.len() || readiness.is_read_closed();
        }
        self.flush()
    }

    pub(crate) fn flush(&mut self) -> Result<()> {
        while !self.output.is_empty() {
            match self.stream.write(&self.output) {
                Ok(bytes) => drop(self.output.drain(..bytes)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) => return Err(error).context("cannot write to the server"),
            }
        }
        Ok(())
    }
}

impl<C: Client + ?Sized> Drop for Connection<C> {
    fn drop(&mut self) {
        self.client.close(&mut self.output);
        // A courtesy, which a broken connection can do without.
        let _ = self.flush();
    }
}
