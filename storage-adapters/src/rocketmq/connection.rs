//! One connection, on which any number of requests can be in flight. Once closed, it never reopens.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::HashMap;
use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

use bytes::BytesMut;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufWriter};
use tokio::net::TcpStream;
use tokio::sync::mpsc::{self, Receiver, Sender};
use tokio::sync::{Notify, oneshot};
use tokio::task::spawn_local;
use tokio_rustls::{TlsConnector, rustls};

use super::error::{Result, unavailable};
use super::task;
use super::wire::{Keys, Request, Response};
use crate::{BackendError, ErrorKind};

/// How long a server may take to accept a connection, or to respond to a request that is not a long
/// poll.
pub(super) const REQUEST_TIMEOUT: Duration = Duration::from_secs(4);
/// Further requests wait in their callers, which can still cancel them.
const UNSENT_FRAMES_MAX: usize = 64;
const BUFFER_BYTES: usize = 64 << 10;

/// The host in a well-formed `host:port`.
pub(super) fn host(address: &str) -> Option<&str> {
    let (host, port) = address.rsplit_once(':')?;
    (!host.is_empty() && port.parse::<u16>().is_ok()).then(|| host.trim_matches(['[', ']']))
}

/// The settings for opening a connection.
#[derive(Clone)]
pub(super) struct Connector {
    pub(super) tls: Option<TlsConnector>,
    pub(super) keys: Option<Keys>,
}

impl Connector {
    pub(super) async fn connect(self, address: String) -> Result<Rc<Connection>> {
        let opened = task::until(Instant::now() + REQUEST_TIMEOUT, self.open(&address)).await;
        opened.unwrap_or(Err(io::ErrorKind::TimedOut.into())).map_err(|it| io_error(&address, &it))
    }

    async fn open(self, address: &str) -> io::Result<Rc<Connection>> {
        let (outbox, unsent) = mpsc::channel(UNSENT_FRAMES_MAX);
        let connection = Rc::new(Connection {
            address: address.to_owned(),
            keys: self.keys,
            outbox,
            last_id: Cell::new(0),
            pending: RefCell::default(),
            received_at: Cell::new(Instant::now()),
            close_reason: OnceCell::new(),
            closed: Notify::new(),
        });
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        if let Some(tls) = self.tls {
            let name = host(address).unwrap_or_default().to_owned();
            let stream = tls.connect(name.try_into().map_err(io::Error::other)?, stream).await?;
            spawn_local(connection.clone().run_io(stream, unsent));
        } else {
            spawn_local(connection.clone().run_io(stream, unsent));
        }
        Ok(connection)
    }
}

pub(super) struct Connection {
    address: String,
    keys: Option<Keys>,
    outbox: Sender<Vec<u8>>,
    last_id: Cell<i32>,
    /// The requests that wait for a response, by their id.
    pending: RefCell<HashMap<i32, oneshot::Sender<Response>>>,
    /// When bytes were last received.
    received_at: Cell<Instant>,
    /// Why the connection is closed, if it is.
    close_reason: OnceCell<BackendError>,
    closed: Notify,
}

impl Connection {
    pub(super) fn is_open(&self) -> bool {
        self.close_reason.get().is_none()
    }

    /// Sends a request to which a server responds at once.
    pub(super) async fn call(&self, request: &Request) -> Result<Response> {
        self.call_until(request, Instant::now() + REQUEST_TIMEOUT).await
    }

    /// Sends a request and waits for its response until `deadline`. After an error, the server may
    /// or may not have acted on the request.
    pub(super) async fn call_until(
        &self,
        request: &Request,
        deadline: Instant,
    ) -> Result<Response> {
        if let Some(error) = self.close_reason.get() {
            return Err(error.clone());
        }
        let started_at = Instant::now();
        let id = self.last_id.get().wrapping_add(1);
        self.last_id.set(id);
        let (reply, response) = oneshot::channel();
        self.pending.borrow_mut().insert(id, reply);
        let _guard = PendingGuard { connection: self, id };
        let exchange = async {
            self.outbox.send(request.encode(id, self.keys.as_ref())).await.ok()?;
            response.await.ok()
        };
        if let Some(response) = task::until(deadline, exchange).await.flatten() {
            return Ok(response);
        }
        let timed_out = unavailable(format!("RocketMQ at {} does not answer", self.address));
        // A peer that vanished without a reset would otherwise be waited for until TCP gives up.
        if self.received_at.get() < started_at {
            self.close(timed_out.clone());
        }
        Err(self.close_reason.get().cloned().unwrap_or(timed_out))
    }

    fn close(&self, error: BackendError) {
        _ = self.close_reason.set(error);
        self.pending.borrow_mut().clear();
        self.closed.notify_one();
    }

    async fn run_io(
        self: Rc<Self>,
        stream: impl AsyncRead + AsyncWrite,
        unsent: Receiver<Vec<u8>>,
    ) {
        let (reader, writer) = tokio::io::split(stream);
        let result = tokio::select! {
            // No queued request may go out after its caller has seen the connection fail.
            biased;
            () = self.closed.notified() => return,
            result = self.receive(reader) => result,
            result = send(writer, unsent) => result,
        };
        if let Err(error) = result {
            self.close(io_error(&self.address, &error));
        }
    }

    async fn receive(&self, mut reader: impl AsyncRead + Unpin) -> io::Result<()> {
        let mut input = BytesMut::new();
        loop {
            input.reserve(BUFFER_BYTES);
            if reader.read_buf(&mut input).await? == 0 {
                return Err(io::Error::other("it closed the connection"));
            }
            self.received_at.set(Instant::now());
            while let Some(response) = Response::decode(&mut input).map_err(io::Error::other)? {
                if let Some(reply) = self.pending.borrow_mut().remove(&response.id) {
                    _ = reply.send(response);
                }
            }
        }
    }
}

async fn send(writer: impl AsyncWrite + Unpin, mut unsent: Receiver<Vec<u8>>) -> io::Result<()> {
    let mut writer = BufWriter::with_capacity(BUFFER_BYTES, writer);
    while let Some(frame) = unsent.recv().await {
        writer.write_all(&frame).await?;
        if unsent.is_empty() {
            writer.flush().await?;
        }
    }
    Ok(())
}

/// Removes a request from `pending`, however its caller stops waiting.
struct PendingGuard<'a> {
    connection: &'a Connection,
    id: i32,
}

impl Drop for PendingGuard<'_> {
    fn drop(&mut self) {
        self.connection.pending.borrow_mut().remove(&self.id);
    }
}

fn io_error(address: &str, error: &io::Error) -> BackendError {
    match error.get_ref().and_then(|cause| cause.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(_) | rustls::Error::AlertReceived(_)) => {
            BackendError {
                kind: ErrorKind::Denied,
                message: format!("TLS with RocketMQ at {address} is refused: {error}"),
            }
        }
        _ => unavailable(format!("RocketMQ at {address} cannot be reached: {error}")),
    }
}
