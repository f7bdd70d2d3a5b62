//! One connection, on which any number of requests overlap. Once closed, it stays so.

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

use super::fault::unavailable;
use super::task;
use super::wire::{Keys, Request, Response};
use crate::{Fault, FaultKind};

/// How long a server may take to accept a connection, or to answer a simple question.
pub(super) const PATIENCE: Duration = Duration::from_secs(4);
/// Further requests wait with their callers, who can still give them up.
const UNSENT_FRAMES_MAX: usize = 64;
const BUFFER_BYTES: usize = 64 << 10;

/// The host in a well-formed `host:port`.
pub(super) fn host(address: &str) -> Option<&str> {
    let (host, port) = address.rsplit_once(':')?;
    (!host.is_empty() && port.parse::<u16>().is_ok()).then(|| host.trim_matches(['[', ']']))
}

/// What it takes to open a link.
#[derive(Clone)]
pub(super) struct Dialer {
    pub(super) tls: Option<TlsConnector>,
    pub(super) keys: Option<Keys>,
}

impl Dialer {
    pub(super) async fn dial(self, address: String) -> Result<Rc<Link>, Fault> {
        let opened = task::until(Instant::now() + PATIENCE, self.open(&address)).await;
        opened.unwrap_or(Err(io::ErrorKind::TimedOut.into())).map_err(|it| broken(&address, &it))
    }

    async fn open(self, address: &str) -> io::Result<Rc<Link>> {
        let (outbox, unsent) = mpsc::channel(UNSENT_FRAMES_MAX);
        let link = Rc::new(Link {
            address: address.to_owned(),
            keys: self.keys,
            outbox,
            last_id: Cell::new(0),
            waiting: RefCell::default(),
            heard: Cell::new(Instant::now()),
            fault: OnceCell::new(),
            closed: Notify::new(),
        });
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        if let Some(tls) = self.tls {
            let name = host(address).unwrap_or_default().to_owned();
            let stream = tls.connect(name.try_into().map_err(io::Error::other)?, stream).await?;
            spawn_local(link.clone().drive(stream, unsent));
        } else {
            spawn_local(link.clone().drive(stream, unsent));
        }
        Ok(link)
    }
}

pub(super) struct Link {
    address: String,
    keys: Option<Keys>,
    outbox: Sender<Vec<u8>>,
    last_id: Cell<i32>,
    waiting: RefCell<HashMap<i32, oneshot::Sender<Response>>>,
    /// When bytes last came.
    heard: Cell<Instant>,
    /// Why it is closed, if it is.
    fault: OnceCell<Fault>,
    closed: Notify,
}

impl Link {
    pub(super) fn is_open(&self) -> bool {
        self.fault.get().is_none()
    }

    /// Asks what a server answers at once.
    pub(super) async fn ask(&self, request: &Request) -> Result<Response, Fault> {
        self.call(request, Instant::now() + PATIENCE).await
    }

    /// After a fault, the server may or may not have acted on the request.
    pub(super) async fn call(&self, request: &Request, due: Instant) -> Result<Response, Fault> {
        if let Some(fault) = self.fault.get() {
            return Err(fault.clone());
        }
        let began = Instant::now();
        let id = self.last_id.get().wrapping_add(1);
        self.last_id.set(id);
        let (reply, response) = oneshot::channel();
        self.waiting.borrow_mut().insert(id, reply);
        let _wait = Wait { link: self, id };
        let exchange = async {
            self.outbox.send(request.encode(id, self.keys.as_ref())).await.ok()?;
            response.await.ok()
        };
        if let Some(response) = task::until(due, exchange).await.flatten() {
            return Ok(response);
        }
        let late = unavailable(format!("RocketMQ at {} does not answer", self.address));
        // A peer that vanished without a reset would otherwise be waited for until TCP gives up.
        if self.heard.get() < began {
            self.close(late.clone());
        }
        Err(self.fault.get().cloned().unwrap_or(late))
    }

    fn close(&self, fault: Fault) {
        _ = self.fault.set(fault);
        self.waiting.borrow_mut().clear();
        self.closed.notify_one();
    }

    async fn drive(self: Rc<Self>, stream: impl AsyncRead + AsyncWrite, unsent: Receiver<Vec<u8>>) {
        let (reader, writer) = tokio::io::split(stream);
        let result = tokio::select! {
            // No queued request may go out after its caller has seen the connection fail.
            biased;
            () = self.closed.notified() => return,
            result = self.receive(reader) => result,
            result = send(writer, unsent) => result,
        };
        if let Err(error) = result {
            self.close(broken(&self.address, &error));
        }
    }

    async fn receive(&self, mut reader: impl AsyncRead + Unpin) -> io::Result<()> {
        let mut input = BytesMut::new();
        loop {
            input.reserve(BUFFER_BYTES);
            if reader.read_buf(&mut input).await? == 0 {
                return Err(io::Error::other("it closed the connection"));
            }
            self.heard.set(Instant::now());
            while let Some(response) = Response::decode(&mut input).map_err(io::Error::other)? {
                if let Some(reply) = self.waiting.borrow_mut().remove(&response.id) {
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

/// Forgets a request however its caller stops waiting.
struct Wait<'a> {
    link: &'a Link,
    id: i32,
}

impl Drop for Wait<'_> {
    fn drop(&mut self) {
        self.link.waiting.borrow_mut().remove(&self.id);
    }
}

fn broken(address: &str, error: &io::Error) -> Fault {
    match error.get_ref().and_then(|cause| cause.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(_) | rustls::Error::AlertReceived(_)) => Fault {
            kind: FaultKind::Denied,
            message: format!("TLS with RocketMQ at {address} is refused: {error}"),
        },
        _ => unavailable(format!("RocketMQ at {address} cannot be reached: {error}")),
    }
}
