//! Gathers what a turn writes, and sends it in one piece to each connection.

use std::mem;
use std::os::fd::AsRawFd;
use std::time::Instant;

use super::{Net, Socket, SocketId, socket};
use crate::Linger;
use crate::output::{KEPT_BYTES_MAX, SharedId};
use crate::reactor::Send;

/// Sends go to the kernel together until there are this many, or so much has been joined for them.
const BATCH_SENDS_MAX: usize = 128;
const BATCH_JOINED_BYTES_MAX: usize = 128 << 10;

/// With this much written in one turn, a connection's output is sent before more is taken.
const TURN_BYTES_MAX: usize = 32 << 10;

impl Net {
    /// Writes to one connection. `fill` appends to the buffer that it is given.
    pub fn write(&mut self, id: SocketId, fill: impl FnOnce(&mut Vec<u8>)) {
        let bytes = self.output.encode(fill);
        let is_first = self.link(id, bytes);
        self.askers.extend(is_first.then_some(id));
    }

    /// Encodes bytes for [`Self::write_shared`]. `fill` appends to the buffer that it is given.
    pub fn share(&mut self, fill: impl FnOnce(&mut Vec<u8>)) -> SharedId {
        self.output.encode(fill)
    }

    /// Writes shared bytes to one more connection, without copying them.
    pub fn write_shared(&mut self, id: SocketId, bytes: SharedId) {
        let is_first = self.link(id, bytes);
        self.readers.extend(is_first.then_some(id));
    }

    /// Returns whether these are the first bytes that the connection has to send.
    fn link(&mut self, id: SocketId, bytes: SharedId) -> bool {
        let Some(socket) = socket(&mut self.slots, id).filter(|_| !bytes.0.is_empty()) else {
            return false;
        };
        let is_first = socket.chain.bytes == 0;
        self.output.link(&mut socket.chain, bytes);
        is_first
    }

    /// Whether the connection keeps up with its output. If not, [`Drained`](super::Event::Drained) or
    /// [`Broken`](super::Event::Broken) follows. Writing works either way; asking first is what
    /// bounds memory.
    pub fn has_room(&mut self, id: SocketId) -> bool {
        if socket(&mut self.slots, id).is_some_and(|socket| socket.chain.bytes >= TURN_BYTES_MAX) {
            self.send_now(id);
        }
        socket(&mut self.slots, id).is_some_and(|socket| socket.sender.has_room())
    }

    /// How much has been written to a connection that its socket has not taken.
    pub fn unsent(&mut self, id: SocketId) -> usize {
        socket(&mut self.slots, id).map_or(0, |socket| socket.chain.bytes + socket.sender.unsent())
    }

    /// When a connection that has no room last took anything.
    pub fn stalled_since(&mut self, id: SocketId) -> Option<Instant> {
        socket(&mut self.slots, id)?.sender.stalled_since()
    }

    /// If so much is to be sent that it pays to wait for more input first.
    pub fn linger(&self) -> Option<Linger> {
        Linger::before(self.readers.len())
    }

    /// Sends each connection all that this turn wrote to it, in one piece. Readers come first: an
    /// event goes stale, and the answer to its publisher does not.
    pub fn flush(&mut self) {
        let written = self.output.bytes().len();
        self.readers.append(&mut self.askers);
        for index in 0..self.readers.len() {
            self.send_soon(self.readers[index]);
            let joined = self.output.bytes().len() - written;
            if self.batch.len() == BATCH_SENDS_MAX || joined >= BATCH_JOINED_BYTES_MAX {
                self.send_batch();
                self.output.truncate(written);
            }
        }
        self.send_batch();
        self.readers.clear();
        self.output.clear();
        self.outgoing.clear();
        self.outgoing.shrink_to(KEPT_BYTES_MAX);
    }

    fn send_soon(&mut self, id: SocketId) {
        let Some(socket) = socket(&mut self.slots, id).filter(|it| it.chain.bytes > 0) else {
            return;
        };
        if self.reactor.ring().is_none() || socket.tls.is_some() || !socket.sender.is_unhindered() {
            return self.send_now(id);
        }
        let bytes = self.output.join(mem::take(&mut socket.chain));
        self.totals.count_send(bytes.len());
        self.batch.push(Send {
            id,
            socket: socket.sender.stream.as_raw_fd(),
            bytes,
            outcome: Ok(0),
        });
    }

    fn send_batch(&mut self) {
        let Some(ring) = self.reactor.ring() else { return };
        ring.send_all(self.output.bytes(), &mut self.batch);
        for Send { id, bytes, outcome, .. } in self.batch.drain(..) {
            if outcome != Ok(bytes.len())
                && let Some(socket) = socket(&mut self.slots, id)
            {
                self.events.extend(socket.sender.on_sent(&self.output.bytes()[bytes], outcome));
            }
        }
    }

    fn send_now(&mut self, id: SocketId) {
        let Some(socket) = socket(&mut self.slots, id).filter(|it| it.chain.bytes > 0) else {
            return;
        };
        let written = self.output.bytes().len();
        let joined = self.output.join(mem::take(&mut socket.chain));
        let mut bytes = &self.output.bytes()[joined];
        self.totals.count_send(bytes.len());
        let mut is_sealed = true;
        if let Some(tls) = &mut socket.tls {
            is_sealed = tls.seal(bytes, &mut self.outgoing);
            bytes = &self.outgoing;
        }
        self.events.extend(socket.sender.send(bytes, &mut self.schedule));
        if !is_sealed {
            self.events.extend(socket.sender.break_off());
        }
        self.output.truncate(written);
    }

    pub(super) fn send_last(&mut self, id: SocketId) {
        self.send_now(id);
        if let Some(Socket { tls: Some(tls), .. }) = socket(&mut self.slots, id) {
            tls.finish();
            self.send_protocol(id);
        }
    }

    /// Sends what TLS itself has to say: a step of the handshake, or an alert.
    pub(super) fn send_protocol(&mut self, id: SocketId) {
        let Some(Socket { tls: Some(tls), sender, .. }) = socket(&mut self.slots, id) else {
            return;
        };
        let _nothing_to_refuse = tls.seal(&[], &mut self.outgoing);
        if !self.outgoing.is_empty() {
            sender.hurry();
            self.events.extend(sender.send(&self.outgoing, &mut self.schedule));
        }
    }
}
