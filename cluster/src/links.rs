//! The links between instances. Each calls every other, as its guest, so a pair has two links, and
//! each end of a link has a thread that reads and one that writes.
//!
//! A queue to a writer needs no limit of its own: all in it answers or is a request that a client has
//! credit for, and a link that takes nothing breaks.

use std::collections::{HashMap, HashSet};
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

use super::custody::Chore;
use super::noise::{Opener, Sealer};
use super::rulings::Verdict;
use super::view::View;
use super::{Instance, lock};

const PULSE: Duration = Duration::from_millis(500);
/// A link that has been silent or full for this long is broken.
const SILENCE_MAX: Duration = Duration::from_secs(3);
const REDIAL: Duration = Duration::from_millis(200);
/// Those that are still shaking hands count too.
const GUESTS_MAX: usize = 256;

/// In MessagePack, with the names of fields, so that a later version can add some.
#[derive(Serialize, Deserialize)]
pub(super) enum Frame {
    /// The first from each side, with the host's name.
    Hello(InstanceId),
    Pulse,
    #[serde(rename = "Plea")]
    PeerRequest(PeerRequest),
    #[serde(rename = "Response")]
    PeerResponse(PeerResponse),
    Suit(u64, GroupKey, ControlRequest),
    Verdict(u64, Verdict),
}

#[derive(Default)]
pub(super) struct Links {
    serials: AtomicU64,
    guests: AtomicUsize,
    dialled: Mutex<HashSet<InstanceId>>,
    open: Mutex<HashMap<LinkId, Link>>,
}

struct Link {
    /// Present where this instance is the guest.
    host: Option<InstanceId>,
    frames: mpsc::Sender<Frame>,
    suits: HashMap<u64, mpsc::Sender<Verdict>>,
}

impl Links {
    pub(super) fn reaches(&self, instance_id: InstanceId) -> bool {
        lock(&self.open).values().any(|link| link.host == Some(instance_id))
    }

    /// If the link has broken, the relay is about to hear of that.
    pub(super) fn send(&self, id: LinkId, frame: Frame) {
        if let Some(link) = lock(&self.open).get(&id) {
            let _ = link.frames.send(frame);
        }
    }

    /// `answer` is dropped if there is no link, or if it breaks.
    pub(super) fn sue(
        &self,
        instance_id: InstanceId,
        key: &GroupKey,
        control_request: &ControlRequest,
        answer: mpsc::Sender<Verdict>,
    ) {
        let serial = self.serials.fetch_add(1, Relaxed);
        let suit = Frame::Suit(serial, key.clone(), control_request.clone());
        if let Some(link) =
            lock(&self.open).values_mut().find(|link| link.host == Some(instance_id))
            && link.frames.send(suit).is_ok()
        {
            link.suits.insert(serial, answer);
        }
    }
}

impl Instance {
    pub(super) fn welcome_guests(self: &Arc<Self>, listener: &TcpListener) {
        for stream in listener.incoming() {
            let Some(stream) = stream.ok().filter(|_| self.links.guests.load(Relaxed) < GUESTS_MAX)
            else {
                self.status.stats.links_refused.count_shared();
                thread::sleep(REDIAL);
                continue;
            };
            self.links.guests.fetch_add(1, Relaxed);
            self.spawn("link", move |this| {
                let Err(error) = this.converse(stream, None);
                tracing::debug!("a guest has gone: {error:#}");
                this.links.guests.fetch_sub(1, Relaxed);
            });
        }
    }

    pub(super) fn dial_members(self: &Arc<Self>, view: &View) {
        for &instance_id in view
            .members
            .keys()
            .filter(|it| **it != self.instance_id && lock(&self.links.dialled).insert(**it))
        {
            self.spawn("link", move |this| this.dial(instance_id));
        }
    }

    /// Calls an instance for as long as it is a member.
    fn dial(self: &Arc<Self>, instance_id: InstanceId) {
        let mut last_fault = String::new();
        loop {
            let view = lock(&self.view);
            let Some((member, _)) = view.members.get(&instance_id).cloned() else {
                lock(&self.links.dialled).remove(&instance_id);
                return;
            };
            drop(view);
            let Err(error) = connect(&member.address)
                .and_then(|stream| self.converse(stream, Some(instance_id)));
            let fault = format!("{error:#}");
            if fault != last_fault {
                tracing::warn!(instance = ?member.id, address = ?member.address, ?fault, "no link to an instance");
            }
            last_fault = fault;
            thread::sleep(REDIAL);
        }
    }

    fn converse(
        self: &Arc<Self>,
        stream: TcpStream,
        host: Option<InstanceId>,
    ) -> Result<std::convert::Infallible> {
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(SILENCE_MAX))?;
        stream.set_write_timeout(Some(SILENCE_MAX))?;
        let (mut input, output) = self
            .greet(stream.try_clone()?, host)
            .inspect_err(|_| self.status.stats.links_refused.count_shared())?;

        let (id, (frames, queue)) =
            (LinkId(self.links.serials.fetch_add(1, Relaxed)), mpsc::channel());
        self.spawn("link", move |_| {
            // Either way the reader then ends, and reports it.
            let _ = write_frames(&queue, output);
            let _ = stream.shutdown(Shutdown::Both);
        });
        lock(&self.links.open).insert(id, Link { host, frames, suits: HashMap::new() });
        self.host
            .post(host.map_or(Input::HostTo(id), |instance_id| Input::GuestOf(id, instance_id)));
        let outcome = self.read_frames(id, &mut input);
        lock(&self.links.open).remove(&id);
        self.host.post(Input::Down(id));
        outcome
    }

    /// A handshake can be replayed, and the frame after it cannot.
    fn greet(
        &self,
        stream: TcpStream,
        host: Option<InstanceId>,
    ) -> Result<(Opener, BufWriter<Sealer>)> {
        let (mut input, mut output) = self.secret.shake_hands(stream, host.is_some())?;
        let host = host.unwrap_or(self.instance_id);
        rmp_serde::encode::write_named(&mut output, &Frame::Hello(host))?;
        output.flush()?;
        match rmp_serde::from_read(&mut input)? {
            Frame::Hello(named) if named == host => Ok((input, output)),
            _ => bail!("another instance has that address"),
        }
    }

    fn read_frames(
        self: &Arc<Self>,
        id: LinkId,
        input: &mut Opener,
    ) -> Result<std::convert::Infallible> {
        loop {
            match rmp_serde::from_read(&mut *input).context("the link broke")? {
                Frame::Hello(_) | Frame::Pulse => {}
                Frame::PeerRequest(peer_request) => {
                    self.host.post(Input::PeerRequest(id, peer_request))
                }
                Frame::PeerResponse(response) => self.host.post(Input::PeerResponse(id, response)),
                Frame::Suit(serial, key, control_request) => {
                    let this = Arc::clone(self);
                    let answer =
                        move |verdict| this.links.send(id, Frame::Verdict(serial, verdict));
                    self.assign(key, Chore::Decide(control_request, Box::new(answer)));
                }
                Frame::Verdict(serial, verdict) => {
                    let answer = lock(&self.links.open)
                        .get_mut(&id)
                        .and_then(|link| link.suits.remove(&serial));
                    let _ = answer.map(|answer| answer.send(verdict));
                }
            }
        }
    }
}

fn connect(address: &str) -> Result<TcpStream> {
    let mut failure = None;
    for address in address.to_socket_addrs()? {
        match TcpStream::connect_timeout(&address, SILENCE_MAX) {
            Ok(stream) => return Ok(stream),
            Err(error) => failure = Some(error),
        }
    }
    Err(failure.context("the name has no address")?.into())
}

fn write_frames(queue: &mpsc::Receiver<Frame>, mut output: BufWriter<Sealer>) -> Result<()> {
    loop {
        let first = match queue.recv_timeout(PULSE) {
            Ok(frame) => frame,
            Err(RecvTimeoutError::Timeout) => Frame::Pulse,
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
        };
        for frame in [first].into_iter().chain(queue.try_iter()) {
            rmp_serde::encode::write_named(&mut output, &frame)?;
        }
        output.flush()?;
    }
}
