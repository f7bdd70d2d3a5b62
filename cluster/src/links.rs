//! The links between instances. Each instance connects to every other as a client, so a pair has
//! two links. Each end of a link has one thread that reads and one that writes.
//!
//! A writer's queue needs no limit of its own. It holds only requests that a client has credit for,
//! and responses to such requests, and a link whose peer stops reading is closed.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::io::{BufWriter, Write};
use std::net::{Shutdown, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use millrace_core::cluster::{ControlRequest, GroupKey, InstanceId};
use millrace_core::relay::{Input, LinkId, PeerRequest, PeerResponse};
use serde::{Deserialize, Serialize};

use super::control_handler::ControlResult;
use super::noise::{EncryptedReader, EncryptedWriter};
use super::ownership::GroupJob;
use super::state::ClusterState;
use super::{Instance, lock};

const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(500);
/// A link is closed when a read or a write has blocked for this long.
const IO_TIMEOUT: Duration = Duration::from_secs(3);
const RECONNECT_DELAY: Duration = Duration::from_millis(200);
/// The most incoming links, including those that are still in their handshake.
const INCOMING_MAX: usize = 256;

/// A message on a link. It is MessagePack with field names, so that a later version can add fields.
#[derive(Serialize, Deserialize)]
pub(super) enum Frame {
    /// The first frame from each side. Both name the instance on the server side.
    Hello(InstanceId),
    #[serde(rename = "Pulse")]
    Heartbeat,
    #[serde(rename = "Plea")]
    PeerRequest(PeerRequest),
    #[serde(rename = "Response")]
    PeerResponse(PeerResponse),
    #[serde(rename = "Suit")]
    ControlRequest(u64, GroupKey, ControlRequest),
    #[serde(rename = "Verdict")]
    ControlResponse(u64, ControlResult),
}

#[derive(Default)]
pub(super) struct Links {
    /// Numbers both links and control requests.
    next_id: AtomicU64,
    incoming_count: AtomicUsize,
    /// The members that have a thread which keeps connecting to them.
    connectors: Mutex<HashSet<InstanceId>>,
    open: Mutex<HashMap<LinkId, Link>>,
}

struct Link {
    /// The instance at the other end, if this end is the client.
    server: Option<InstanceId>,
    frames: mpsc::Sender<Frame>,
    /// The control requests that wait for a response, by their id.
    pending_requests: HashMap<u64, mpsc::Sender<ControlResult>>,
}

impl Links {
    pub(super) fn is_connected_to(&self, instance_id: InstanceId) -> bool {
        lock(&self.open).values().any(|link| link.server == Some(instance_id))
    }

    /// Drops the frame if the link has broken, in which case the relay is about to be notified.
    pub(super) fn send(&self, id: LinkId, frame: Frame) {
        if let Some(link) = lock(&self.open).get(&id) {
            let _ = link.frames.send(frame);
        }
    }

    /// Sends a control request to another instance. `respond` is dropped if there is no link, or if
    /// the link breaks.
    pub(super) fn send_control_request(
        &self,
        instance_id: InstanceId,
        key: &GroupKey,
        control_request: &ControlRequest,
        respond: mpsc::Sender<ControlResult>,
    ) {
        let request_id = self.next_id.fetch_add(1, Relaxed);
        let frame = Frame::ControlRequest(request_id, key.clone(), control_request.clone());
        if let Some(link) =
            lock(&self.open).values_mut().find(|link| link.server == Some(instance_id))
            && link.frames.send(frame).is_ok()
        {
            link.pending_requests.insert(request_id, respond);
        }
    }
}

impl Instance {
    pub(super) fn accept_links(self: &Arc<Self>, listener: &TcpListener) {
        for stream in listener.incoming() {
            let Some(stream) =
                stream.ok().filter(|_| self.links.incoming_count.load(Relaxed) < INCOMING_MAX)
            else {
                self.status.stats.links_refused.count_shared();
                thread::sleep(RECONNECT_DELAY);
                continue;
            };
            self.links.incoming_count.fetch_add(1, Relaxed);
            self.spawn("link", move |this| {
                let Err(error) = this.run_link(stream, None);
                tracing::debug!("an incoming link has closed: {error:#}");
                this.links.incoming_count.fetch_sub(1, Relaxed);
            });
        }
    }

    pub(super) fn connect_to_members(self: &Arc<Self>, state: &ClusterState) {
        for &instance_id in state
            .members
            .keys()
            .filter(|it| **it != self.instance_id && lock(&self.links.connectors).insert(**it))
        {
            self.spawn("link", move |this| this.keep_connected(instance_id));
        }
    }

    /// Connects to an instance, and reconnects for as long as it is a member.
    fn keep_connected(self: &Arc<Self>, instance_id: InstanceId) {
        let mut last_error = String::new();
        loop {
            let state = lock(&self.state);
            let Some((member, _)) = state.members.get(&instance_id).cloned() else {
                lock(&self.links.connectors).remove(&instance_id);
                return;
            };
            drop(state);
            let Err(error) = connect(&member.address)
                .and_then(|stream| self.run_link(stream, Some(instance_id)));
            let error = format!("{error:#}");
            if error != last_error {
                tracing::warn!(instance = ?member.id, address = ?member.address, ?error, "no link to an instance");
            }
            last_error = error;
            thread::sleep(RECONNECT_DELAY);
        }
    }

    fn run_link(
        self: &Arc<Self>,
        stream: TcpStream,
        server: Option<InstanceId>,
    ) -> Result<Infallible> {
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(IO_TIMEOUT))?;
        stream.set_write_timeout(Some(IO_TIMEOUT))?;
        let (mut input, output) = self
            .handshake(stream.try_clone()?, server)
            .inspect_err(|_| self.status.stats.links_refused.count_shared())?;

        let id = LinkId(self.links.next_id.fetch_add(1, Relaxed));
        let (frames, queue) = mpsc::channel();
        self.spawn("link", move |_| {
            // The shutdown ends the reader too, which reports the link as down.
            let _ = write_frames(&queue, output);
            let _ = stream.shutdown(Shutdown::Both);
        });
        lock(&self.links.open)
            .insert(id, Link { server, frames, pending_requests: HashMap::new() });
        self.broker.send_to_relay(match server {
            Some(instance_id) => Input::Connected(id, instance_id),
            None => Input::Accepted(id),
        });
        let result = self.read_frames(id, &mut input);
        lock(&self.links.open).remove(&id);
        self.broker.send_to_relay(Input::Down(id));
        result
    }

    /// Runs the Noise handshake and exchanges `Hello` frames. A handshake could be a replay, but
    /// the frame after it cannot.
    fn handshake(
        &self,
        stream: TcpStream,
        server: Option<InstanceId>,
    ) -> Result<(EncryptedReader, BufWriter<EncryptedWriter>)> {
        let (mut input, mut output) = self.secret.handshake(stream, server.is_some())?;
        let server = server.unwrap_or(self.instance_id);
        rmp_serde::encode::write_named(&mut output, &Frame::Hello(server))?;
        output.flush()?;
        match rmp_serde::from_read(&mut input)? {
            Frame::Hello(named) if named == server => Ok((input, output)),
            _ => bail!("another instance has that address"),
        }
    }

    fn read_frames(
        self: &Arc<Self>,
        id: LinkId,
        input: &mut EncryptedReader,
    ) -> Result<Infallible> {
        loop {
            match rmp_serde::from_read(&mut *input).context("the link broke")? {
                Frame::Hello(_) | Frame::Heartbeat => {}
                Frame::PeerRequest(peer_request) => {
                    self.broker.send_to_relay(Input::PeerRequest(id, peer_request))
                }
                Frame::PeerResponse(response) => {
                    self.broker.send_to_relay(Input::PeerResponse(id, response))
                }
                Frame::ControlRequest(request_id, key, control_request) => {
                    let this = Arc::clone(self);
                    let respond = move |result| {
                        this.links.send(id, Frame::ControlResponse(request_id, result))
                    };
                    self.queue_job(
                        key,
                        GroupJob::HandleRequest(control_request, Box::new(respond)),
                    );
                }
                Frame::ControlResponse(request_id, result) => {
                    if let Some(link) = lock(&self.links.open).get_mut(&id)
                        && let Some(respond) = link.pending_requests.remove(&request_id)
                    {
                        let _ = respond.send(result);
                    }
                }
            }
        }
    }
}

fn connect(address: &str) -> Result<TcpStream> {
    let mut last_error = None;
    for address in address.to_socket_addrs()? {
        match TcpStream::connect_timeout(&address, IO_TIMEOUT) {
            Ok(stream) => return Ok(stream),
            Err(error) => last_error = Some(error),
        }
    }
    Err(last_error.context("the name has no address")?.into())
}

fn write_frames(
    queue: &mpsc::Receiver<Frame>,
    mut output: BufWriter<EncryptedWriter>,
) -> Result<()> {
    loop {
        let first = match queue.recv_timeout(HEARTBEAT_INTERVAL) {
            Ok(frame) => frame,
            Err(RecvTimeoutError::Timeout) => Frame::Heartbeat,
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
        };
        for frame in [first].into_iter().chain(queue.try_iter()) {
            rmp_serde::encode::write_named(&mut output, &frame)?;
        }
        output.flush()?;
    }
}
