//! The connections of one event loop.
//!
//! The reactor only says when a socket is ready. Reads go straight into the caller's buffer and sends
//! straight out of the turn's, so a connection owns memory only while its output has to wait.

mod sending;

use std::collections::VecDeque;
use std::net::TcpStream;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Instant;
use std::{io, mem};

use rustix::io::Errno;
use rustix::net::RecvFlags;
use rustls::ServerConfig;

use crate::output::{Chain, Output};
use crate::reactor::{Change, Reactor, Send};
use crate::sender::{Schedule, Sender, Shaping};
use crate::tls::{RECORD_BYTES_MAX, Tls};

/// What the kernel may hold of a fresh connection's output, beyond what is on its way.
const FRESH_UNSENT_BYTES: u32 = 16 << 10;

/// A step of a TLS handshake costs as much as a hundred sends, so a turn takes no more than this.
const TURN_HANDSHAKES_MAX: usize = 4;

/// Names a connection. Once that is closed, the id names nothing, even if its slot is used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SocketId {
    /// Small and dense: good for indexing.
    pub slot: u32,
    /// Tells apart the connections that had this slot.
    pub generation: u32,
}

/// Something that happened to a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// [`Net::receive`] has something to say. Follows one [`Net::want_input`].
    Readable(SocketId),
    /// It had no room, and has now sent all that was written.
    Drained(SocketId),
    /// A send failed. Output is discarded until the connection is closed.
    Broken(SocketId),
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
    /// How many pieces those were, each of them all that a turn had for one connection.
    pub sends: u64,
    /// Connections that broke the rules of TLS, or whose handshake either side refused.
    pub tls_failures: u64,
}

impl Totals {
    fn count_send(&mut self, bytes: usize) {
        self.sent += bytes as u64;
        self.sends += 1;
    }
}

/// Owns the sockets of one thread. Calls for a closed connection do nothing.
pub struct Net {
    reactor: Reactor,
    slots: Vec<Slot>,
    free: Vec<u32>,
    output: Output,
    schedule: Schedule,
    /// The connections that have output in this turn: those that began with shared bytes, and the others.
    readers: Vec<SocketId>,
    askers: Vec<SocketId>,
    batch: Vec<Send>,
    changes: Vec<Change>,
    /// Connections that may have both input and the wish for it.
    unread: Vec<SocketId>,
    events: VecDeque<Event>,
    /// Readable connections that wait for their turn to go on with a handshake.
    handshakes: VecDeque<SocketId>,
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
    chain: Chain,
    tls: Option<Box<Tls>>,
    /// The kernel has reported input, and no read has come to its end since.
    has_input: bool,
    /// The end of the input is there to be read, also after a read that came up short.
    has_hung_up: bool,
    wants_input: bool,
}

impl SocketId {
    /// The id as one number.
    pub fn to_bits(self) -> u64 {
        u64::from(self.generation) << 32 | u64::from(self.slot)
    }

    /// Undoes [`Self::to_bits`].
    pub fn from_bits(bits: u64) -> Self {
        Self { slot: bits as u32, generation: (bits >> 32) as u32 }
    }
}

impl Socket {
    fn read(&mut self, buffer: &mut [u8]) -> Received {
        let received = recv(&self.sender.stream, buffer, RecvFlags::empty());
        // A short read has emptied the socket, which spares the call that would say so.
        self.has_input =
            self.has_hung_up || !matches!(received, Received::Bytes(len) if len < buffer.len());
        received
    }
}

fn socket(slots: &mut [Slot], id: SocketId) -> Option<&mut Socket> {
    slots.get_mut(id.slot as usize).filter(|slot| slot.generation == id.generation)?.socket.as_mut()
}

fn recv(stream: &TcpStream, buffer: &mut [u8], flags: RecvFlags) -> Received {
    match rustix::net::recv(stream, buffer, flags | RecvFlags::DONTWAIT) {
        Ok((0, _)) => Received::End,
        Ok((len, _)) => Received::Bytes(len),
        Err(Errno::AGAIN | Errno::INTR) => Received::Bytes(0),
        Err(_) => Received::Broken,
    }
}

impl Net {
    pub(crate) fn new(reactor: Reactor, shaping: Shaping) -> Self {
        let (slots, free, output, readers, askers, batch, changes, unread) = Default::default();
        let (events, handshakes, incoming, outgoing, totals) = Default::default();
        let schedule = Schedule::new(shaping);
        Self {
            reactor,
            slots,
            free,
            output,
            schedule,
            readers,
            askers,
            batch,
            changes,
            unread,
            events,
            handshakes,
            incoming,
            outgoing,
            totals,
        }
    }

    /// Takes over a connected socket, and waits for its input.
    pub fn adopt(
        &mut self,
        stream: TcpStream,
        tls: Option<Arc<ServerConfig>>,
    ) -> io::Result<SocketId> {
        let tls = tls.map(Tls::new).transpose().map_err(io::Error::other)?.map(Box::new);
        let index = self.free.pop().unwrap_or_else(|| {
            self.slots.push(Slot::default());
            self.slots.len() as u32 - 1
        });
        let slot = &mut self.slots[index as usize];
        let id = SocketId { slot: index, generation: slot.generation };
        self.reactor.watch(stream.as_fd(), id).inspect_err(|_| self.free.push(index))?;
        slot.socket = Some(Socket {
            sender: Sender::new(id, stream),
            chain: Chain::default(),
            tls,
            has_input: false,
            has_hung_up: false,
            wants_input: true,
        });
        Ok(id)
    }

    /// Closes a connection. This turn's output is offered to the socket first; a backlog is dropped.
    pub fn close(&mut self, id: SocketId) {
        if socket(&mut self.slots, id).is_some() {
            self.send_last(id);
            self.reactor.forget(id);
            let generation = id.generation.wrapping_add(1);
            self.slots[id.slot as usize] = Slot { generation, socket: None };
            self.free.push(id.slot);
        }
    }

    /// Sends what has been written, and then tells the peer that nothing more will come. Later
    /// writes are discarded.
    pub fn finish_output(&mut self, id: SocketId) {
        self.send_last(id);
        if let Some(socket) = socket(&mut self.slots, id) {
            self.events.extend(socket.sender.finish(&mut self.schedule));
        }
    }

    /// Puts a connection's output under the bandwidth caps and, with `is_batched`, into batches.
    pub fn shape(&mut self, id: SocketId, is_batched: bool) {
        if let Some(socket) = socket(&mut self.slots, id) {
            socket.sender.shape(is_batched, &self.schedule.shaping);
        }
    }

    /// Has this turn's output for a connection end its batch.
    pub fn hurry(&mut self, id: SocketId) {
        socket(&mut self.slots, id).into_iter().for_each(|socket| socket.sender.hurry());
    }

    /// Has a connection run out of room as soon as its link does. The kernel would otherwise queue
    /// megabytes, which go stale there.
    pub fn keep_fresh(&mut self, id: SocketId) {
        if let Some(socket) = socket(&mut self.slots, id) {
            // It fails only for a socket that is dead, which the next send reports.
            let _ = socket2::SockRef::from(&socket.sender.stream)
                .set_tcp_notsent_lowat(FRESH_UNSENT_BYTES);
        }
    }

    /// The next thing that happened.
    pub fn next_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    /// Asks for one [`Event::Readable`]. Not asking is how a client is held back.
    pub fn want_input(&mut self, id: SocketId) {
        if let Some(socket) = socket(&mut self.slots, id) {
            socket.wants_input = true;
            // The peer may be waiting for our last word before it closes.
            socket.has_input |= socket.tls.as_ref().is_some_and(|tls| tls.has_ended);
            // It is read in the next turn, so that one busy client cannot take all of this one.
            self.unread.extend(socket.has_input.then_some(id));
        }
    }

    /// Reads what has arrived. With TLS, the buffer must have more than 18 KiB.
    pub fn receive(&mut self, id: SocketId, buffer: &mut [u8]) -> Received {
        let Some(socket) = socket(&mut self.slots, id) else { return Received::Broken };
        let received = match &socket.tls {
            None => socket.read(buffer),
            Some(tls) if tls.has_ended => Received::End,
            Some(_) => {
                self.incoming.resize(buffer.len() - RECORD_BYTES_MAX, 0);
                let opened = match (socket.read(&mut self.incoming), &mut socket.tls) {
                    (Received::Bytes(len), Some(tls)) => tls.open(&self.incoming[..len], buffer),
                    (ended, _) => return ended,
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
    pub fn has_hung_up(&mut self, id: SocketId) -> bool {
        let peek = |socket: &mut Socket| recv(&socket.sender.stream, &mut [0], RecvFlags::PEEK);
        !matches!(socket(&mut self.slots, id).map(peek), Some(Received::Bytes(_)))
    }

    /// The certificate, in DER, that the peer has proved to be its own.
    pub fn peer_certificate(&mut self, id: SocketId) -> Option<&[u8]> {
        socket(&mut self.slots, id)?.tls.as_ref()?.peer_certificate()
    }

    /// Since the start.
    pub fn totals(&self) -> Totals {
        self.totals
    }

    /// Looks at the sockets within a turn. Returns whether there are events.
    pub fn look_again(&mut self) -> bool {
        // An error comes again when the turn is over.
        if self.poll(false).unwrap_or(false) || !self.unread.is_empty() {
            self.take_changes();
        }
        !self.events.is_empty()
    }

    pub(crate) fn has_events(&self) -> bool {
        !(self.events.is_empty() && self.handshakes.is_empty() && self.unread.is_empty())
    }

    /// When some output has waited long enough.
    pub(crate) fn next_due(&self) -> Option<Instant> {
        self.schedule.next_due()
    }

    /// Asks the kernel what has changed. Returns whether anything has since the last turn.
    pub(crate) fn poll(&mut self, may_wait: bool) -> io::Result<bool> {
        self.reactor.poll(may_wait, &mut self.changes)?;
        Ok(!self.changes.is_empty())
    }

    /// Turns what the kernel reported into events.
    fn take_changes(&mut self) {
        for change in self.changes.drain(..) {
            let Some(socket) = socket(&mut self.slots, change.id) else { continue };
            socket.has_hung_up |= change.is_hang_up();
            if change.brings_input() && !mem::replace(&mut socket.has_input, true) {
                self.unread.push(change.id);
            }
            if change.brings_room() {
                self.events.extend(socket.sender.on_room(&mut self.schedule));
            }
        }
        for id in self.unread.drain(..) {
            let Some(socket) = socket(&mut self.slots, id).filter(|it| it.has_input) else {
                continue;
            };
            match (mem::take(&mut socket.wants_input), &socket.tls) {
                (false, _) => {}
                (true, Some(tls)) if tls.is_handshaking() => self.handshakes.push_back(id),
                (true, _) => self.events.push_back(Event::Readable(id)),
            }
        }
    }

    pub(crate) fn begin_turn(&mut self) {
        self.take_changes();
        let handshakes = self.handshakes.len().min(TURN_HANDSHAKES_MAX);
        self.events.extend(self.handshakes.drain(..handshakes).map(Event::Readable));
        let now = self.next_due().map(|_| Instant::now());
        while let Some(id) = now.and_then(|now| self.schedule.pop_due(now)) {
            let socket = socket(&mut self.slots, id);
            self.events.extend(socket.and_then(|socket| socket.sender.on_time(&mut self.schedule)));
        }
    }
}
