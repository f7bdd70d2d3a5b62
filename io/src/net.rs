//! The connections of one event loop.
//!
//! The ring only says when a socket is ready. Reads go straight into the caller's buffer and sends
//! straight out of the turn's, so a connection owns memory only while its output has to wait.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;
use std::{io, mem};

use monoio::net::TcpStream;
use rustix::io::Errno;
use rustix::net::RecvFlags;
use rustls::ServerConfig;

use crate::output::{Chain, KEPT_BYTES_MAX, Output, Shared};
use crate::sender::{Schedule, Sender, Shaping};
use crate::tls::{RECORD_BYTES_MAX, Tls};
use crate::watch::{self, Watch};

pub(crate) const BELL_TOKEN: usize = usize::MAX;

/// With this much written in one turn, a connection's output is sent before more is taken.
const TURN_BYTES_MAX: usize = 32 << 10;

/// What the kernel may hold of a fresh connection's output, beyond what is on its way.
const FRESH_UNSENT_BYTES: u32 = 16 << 10;

/// A step of a TLS handshake costs as much as a hundred sends, so a turn takes no more than this.
const TURN_HANDSHAKES_MAX: usize = 4;

/// Names a connection. Once that is closed, the id names nothing, even if its slot is used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnId {
    /// Small and dense: good for indexing.
    pub slot: u32,
    /// Tells apart the connections that had this slot.
    pub generation: u32,
}

/// Something that happened to a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// [`Net::receive`] has something to say. Follows one [`Net::want_input`].
    Readable(ConnId),
    /// It had no room, and has now sent all that was written.
    Drained(ConnId),
    /// A send failed. Output is discarded until the connection is closed.
    Broken(ConnId),
}

/// The result of a read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Received {
    /// So many bytes, perhaps none.
    Bytes(usize),
    /// The peer will send nothing more, though it may still be reading.
    End,
    /// The connection is dead.
    Broken,
}

/// What has passed through one thread's sockets. Bytes are counted without TLS.
#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    /// Bytes read.
    pub received: u64,
    /// Bytes written.
    pub sent: u64,
    /// Connections that broke the rules of TLS, or whose handshake either side refused.
    pub tls_failures: u64,
}

/// Owns the sockets of one thread. Calls for a closed connection do nothing.
#[derive(Default)]
pub struct Net {
    slots: Vec<Slot>,
    free: Vec<u32>,
    output: Output,
    schedule: Schedule,
    /// The connections that have output in this turn.
    dirty: Vec<ConnId>,
    woken: Vec<usize>,
    events: VecDeque<Event>,
    /// Readable connections that wait for their turn to go on with a handshake.
    handshakes: VecDeque<ConnId>,
    /// TLS records on their way in, and on their way out.
    incoming: Vec<u8>,
    outgoing: Vec<u8>,
    totals: Totals,
}

#[derive(Default)]
struct Slot {
    generation: u32,
    socket: Option<Socket>,
}

struct Socket {
    sender: Sender,
    readable: Watch,
    chain: Chain,
    tls: Option<Box<Tls>>,
}

impl ConnId {
    fn read_token(self) -> usize {
        self.slot as usize * 2
    }

    pub(crate) fn write_token(self) -> usize {
        self.read_token() + 1
    }
}

pub(crate) fn descriptor(stream: &TcpStream) -> BorrowedFd<'_> {
    // SAFETY: The stream keeps its descriptor open, and the result borrows the stream.
    unsafe { BorrowedFd::borrow_raw(stream.as_raw_fd()) }
}

fn socket(slots: &mut [Slot], id: ConnId) -> Option<&mut Socket> {
    slots.get_mut(id.slot as usize).filter(|slot| slot.generation == id.generation)?.socket.as_mut()
}

fn recv(stream: &TcpStream, buffer: &mut [u8], flags: RecvFlags) -> Received {
    match rustix::net::recv(descriptor(stream), buffer, flags | RecvFlags::DONTWAIT) {
        Ok((0, _)) => Received::End,
        Ok((len, _)) => Received::Bytes(len),
        Err(Errno::AGAIN | Errno::INTR) => Received::Bytes(0),
        Err(_) => Received::Broken,
    }
}

impl Net {
    pub(crate) fn new(shaping: Shaping) -> Self {
        let mut net = Self::default();
        net.schedule.shaping = shaping;
        net
    }

    /// Takes over a connected socket, and waits for its input.
    pub fn adopt(
        &mut self,
        stream: std::net::TcpStream,
        tls: Option<Arc<ServerConfig>>,
    ) -> io::Result<ConnId> {
        let tls = tls.map(Tls::new).transpose().map_err(io::Error::other)?.map(Box::new);
        let stream = Rc::new(TcpStream::from_std(stream)?);
        let watched = Rc::clone(&stream);
        let readable = Watch::new(move || {
            let stream = Rc::clone(&watched);
            async move { stream.readable(false).await }
        });
        let index = self.free.pop().unwrap_or_else(|| {
            self.slots.push(Slot::default());
            self.slots.len() as u32 - 1
        });
        let slot = &mut self.slots[index as usize];
        let id = ConnId { slot: index, generation: slot.generation };
        slot.socket = Some(Socket {
            sender: Sender::new(id, stream),
            readable,
            chain: Chain::default(),
            tls,
        });
        self.want_input(id);
        Ok(id)
    }

    /// Closes a connection. This turn's output is offered to the socket first; a backlog is dropped.
    pub fn close(&mut self, id: ConnId) {
        if socket(&mut self.slots, id).is_some() {
            self.send_last(id);
            let generation = id.generation.wrapping_add(1);
            self.slots[id.slot as usize] = Slot { generation, socket: None };
            self.free.push(id.slot);
        }
    }

    /// Sends what has been written, and then tells the peer that nothing more will come. Later
    /// writes are discarded.
    pub fn finish_output(&mut self, id: ConnId) {
        self.send_last(id);
        if let Some(socket) = socket(&mut self.slots, id) {
            self.events.extend(socket.sender.finish(&mut self.schedule));
        }
    }

    /// Puts a connection's output under the bandwidth caps and, with `is_batched`, into batches.
    pub fn shape(&mut self, id: ConnId, is_batched: bool) {
        if let Some(socket) = socket(&mut self.slots, id) {
            socket.sender.shape(is_batched, &self.schedule.shaping);
        }
    }

    /// Has this turn's output for a connection end its batch.
    pub fn hurry(&mut self, id: ConnId) {
        socket(&mut self.slots, id).into_iter().for_each(|socket| socket.sender.hurry());
    }

    /// Has a connection run out of room as soon as its link does. The kernel would otherwise queue
    /// megabytes, which go stale there.
    pub fn keep_fresh(&mut self, id: ConnId) {
        if let Some(socket) = socket(&mut self.slots, id) {
            let descriptor = descriptor(&socket.sender.stream);
            // It fails only for a socket that is dead, which the next send reports.
            let _ = socket2::SockRef::from(&descriptor).set_tcp_notsent_lowat(FRESH_UNSENT_BYTES);
        }
    }

    /// The next thing that happened.
    pub fn next_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    /// Asks for one [`Event::Readable`]. Not asking is how a client is held back.
    pub fn want_input(&mut self, id: ConnId) {
        match socket(&mut self.slots, id) {
            // Its peer may be waiting for our last word before it closes.
            Some(Socket { tls: Some(tls), .. }) if tls.has_ended => {
                self.events.push_back(Event::Readable(id))
            }
            Some(socket) => socket.readable.arm(id.read_token()),
            None => {}
        }
    }

    /// Reads what has arrived. With TLS, the buffer must have more than 18 KiB.
    pub fn receive(&mut self, id: ConnId, buffer: &mut [u8]) -> Received {
        let Some(socket) = socket(&mut self.slots, id) else { return Received::Broken };
        let received = match &mut socket.tls {
            None => recv(&socket.sender.stream, buffer, RecvFlags::empty()),
            Some(tls) if tls.has_ended => Received::End,
            Some(tls) => {
                self.incoming.resize(buffer.len() - RECORD_BYTES_MAX, 0);
                let opened =
                    match recv(&socket.sender.stream, &mut self.incoming, RecvFlags::empty()) {
                        Received::Bytes(len) => tls.open(&self.incoming[..len], buffer),
                        ended => return ended,
                    };
                self.send_protocol(id);
                opened.map_or_else(
                    |error| {
                        self.totals.tls_failures += 1;
                        tracing::debug!(%error, "closing a TLS connection");
                        Received::Broken
                    },
                    Received::Bytes,
                )
            }
        };
        if let Received::Bytes(len) = received {
            self.totals.received += len as u64;
        }
        received
    }

    /// Whether the peer has hung up, as far as the kernel knows at this instant.
    pub fn has_hung_up(&mut self, id: ConnId) -> bool {
        let peek = |socket: &mut Socket| recv(&socket.sender.stream, &mut [0], RecvFlags::PEEK);
        !matches!(socket(&mut self.slots, id).map(peek), Some(Received::Bytes(_)))
    }

    /// The certificate, in DER, that the peer has proved to be its own.
    pub fn peer_certificate(&mut self, id: ConnId) -> Option<&[u8]> {
        socket(&mut self.slots, id)?.tls.as_ref()?.peer_certificate()
    }

    /// Since the start.
    pub fn totals(&self) -> Totals {
        self.totals
    }

    /// Writes to one connection. `fill` appends to the buffer that it is given.
    pub fn write(&mut self, id: ConnId, fill: impl FnOnce(&mut Vec<u8>)) {
        let bytes = self.output.encode(fill);
        self.write_shared(id, bytes);
    }

    /// Encodes bytes for [`Self::write_shared`]. `fill` appends to the buffer that it is given.
    pub fn share(&mut self, fill: impl FnOnce(&mut Vec<u8>)) -> Shared {
        self.output.encode(fill)
    }

    /// Writes shared bytes to one more connection, without copying them.
    pub fn write_shared(&mut self, id: ConnId, bytes: Shared) {
        if let Some(socket) = socket(&mut self.slots, id).filter(|_| !bytes.0.is_empty()) {
            if socket.chain.bytes == 0 {
                self.dirty.push(id);
            }
            self.output.link(&mut socket.chain, bytes);
        }
    }

    /// Whether the connection keeps up with its output. If not, [`Event::Drained`] or
    /// [`Event::Broken`] follows. Writing works either way; asking first is what bounds memory.
    pub fn has_room(&mut self, id: ConnId) -> bool {
        if socket(&mut self.slots, id).is_some_and(|socket| socket.chain.bytes >= TURN_BYTES_MAX) {
            self.send_now(id);
        }
        socket(&mut self.slots, id).is_some_and(|socket| socket.sender.has_room())
    }

    /// How much has been written to a connection that its socket has not taken.
    pub fn unsent(&mut self, id: ConnId) -> usize {
        socket(&mut self.slots, id).map_or(0, |socket| socket.chain.bytes + socket.sender.unsent())
    }

    /// When a connection that has no room last took anything.
    pub fn stalled_since(&mut self, id: ConnId) -> Option<Instant> {
        socket(&mut self.slots, id)?.sender.stalled_since()
    }

    /// Sends each connection all that this turn wrote to it, in one call.
    pub fn flush(&mut self) {
        for index in 0..self.dirty.len() {
            self.send_now(self.dirty[index]);
        }
        self.dirty.clear();
        self.output.clear();
        self.outgoing.clear();
        self.outgoing.shrink_to(KEPT_BYTES_MAX);
    }

    fn send_now(&mut self, id: ConnId) {
        let Some(socket) = socket(&mut self.slots, id).filter(|socket| socket.chain.bytes > 0)
        else {
            return;
        };
        let mut bytes = self.output.read(mem::take(&mut socket.chain));
        self.totals.sent += bytes.len() as u64;
        if let Some(tls) = &mut socket.tls {
            tls.seal(bytes, &mut self.outgoing);
            bytes = &self.outgoing;
        }
        self.events.extend(socket.sender.send(bytes, &mut self.schedule));
    }

    fn send_last(&mut self, id: ConnId) {
        self.send_now(id);
        if let Some(Socket { tls: Some(tls), .. }) = socket(&mut self.slots, id) {
            tls.finish();
            self.send_protocol(id);
        }
    }

    /// Sends what TLS itself has to say: a step of the handshake, or an alert.
    fn send_protocol(&mut self, id: ConnId) {
        let Some(Socket { tls: Some(tls), sender, .. }) = socket(&mut self.slots, id) else {
            return;
        };
        tls.seal(&[], &mut self.outgoing);
        if !self.outgoing.is_empty() {
            sender.hurry();
            self.events.extend(sender.send(&self.outgoing, &mut self.schedule));
        }
    }

    pub(crate) fn has_events(&self) -> bool {
        !(self.events.is_empty() && self.handshakes.is_empty())
    }

    /// When some output has waited long enough.
    pub(crate) fn next_due(&self) -> Option<Instant> {
        self.schedule.next_due()
    }

    /// Turns what the kernel reported into events. Returns whether the doorbell was among it.
    pub(crate) fn begin_turn(&mut self) -> bool {
        let mut rang = false;
        watch::take_woken(&mut self.woken);
        for token in self.woken.drain(..) {
            rang |= token == BELL_TOKEN;
            let Some(Slot { generation, socket: Some(socket) }) = self.slots.get_mut(token / 2)
            else {
                continue;
            };
            let id = ConnId { slot: (token / 2) as u32, generation: *generation };
            if token != id.read_token() {
                self.events.extend(socket.sender.resume(&mut self.schedule));
            } else if socket.tls.as_ref().is_some_and(|tls| tls.is_handshaking()) {
                self.handshakes.extend(socket.readable.fired(token).then_some(id));
            } else {
                self.events.extend(socket.readable.fired(token).then_some(Event::Readable(id)));
            }
        }
        let handshakes = self.handshakes.len().min(TURN_HANDSHAKES_MAX);
        self.events.extend(self.handshakes.drain(..handshakes).map(Event::Readable));
        let now = self.next_due().map(|_| Instant::now());
        while let Some(id) = now.and_then(|now| self.schedule.pop_due(now)) {
            let socket = socket(&mut self.slots, id);
            self.events.extend(socket.and_then(|socket| socket.sender.resume(&mut self.schedule)));
        }
        rang
    }
}
