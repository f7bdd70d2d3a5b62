//! The connections of one event loop.
//!
//! The reactor only reports when a socket is ready. Reads go straight into the caller's buffer.
//! Writes gather in one buffer during a turn, and [`Net::flush`] makes one send per connection. A
//! connection therefore owns memory only while its output has to wait.

use std::collections::VecDeque;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, mem};

use rustls::ServerConfig;

use crate::output::{KEPT_BYTES_MAX, Output, SharedId};
use crate::reactor::{BatchedSend, Reactor, Readiness};
use crate::ring_poller::RingPoller;
use crate::sender::{SendScheduler, Shaping};
use crate::socket::{Socket, SocketTable};
use crate::tls::{RECORD_BYTES_MAX, Tls};
use crate::{Accepted, Event, Linger, Received, SocketId};

/// How many unsent bytes the kernel may hold for a connection after [`Net::limit_kernel_queue`].
const LOW_LATENCY_UNSENT_BYTES: u32 = 16 << 10;

/// A step of a TLS handshake costs as much as a hundred sends, so a turn takes no more than this.
const TURN_HANDSHAKES_MAX: usize = 4;

/// A batch of sends is submitted when it has this many, or when this much was copied for them.
const BATCH_SENDS_MAX: usize = 128;
const BATCH_JOINED_BYTES_MAX: usize = 128 << 10;

/// Once a turn has written this much to a connection, [`Net::has_room`] sends it at once.
const TURN_BYTES_MAX: usize = 32 << 10;

/// A connection that has this much output waiting after a send gets an [`Event::Backlog`].
const BACKLOG_BYTES_MIN: usize = 16 << 10;

/// The traffic of one thread's sockets. Bytes are counted without TLS.
#[derive(Clone, Copy, Debug, Default)]
pub struct TrafficStats {
    /// Bytes read.
    pub received: u64,
    /// Bytes written.
    pub sent: u64,
    /// The number of sends. Each carries all that a turn had for one connection.
    pub sends: u64,
    /// Connections that broke the rules of TLS, or whose handshake either side refused.
    pub tls_failures: u64,
    /// Connections that could not be handed their rings, or that have overwritten the counts in those.
    pub ring_failures: u64,
}

impl TrafficStats {
    fn count_send(&mut self, bytes: usize) {
        self.sent += bytes as u64;
        self.sends += 1;
    }
}

/// Owns the sockets of one thread. Calls for a closed connection do nothing.
pub struct Net {
    reactor: Reactor,
    sockets: SocketTable,
    ring_poller: RingPoller,
    output: Output,
    scheduler: SendScheduler,
    /// The connections whose output in this turn began with shared bytes. They are sent to first.
    fanout_pending: Vec<SocketId>,
    /// How many of them [`Self::has_room`] has sent to already. Those that got more are listed again.
    early_sends: usize,
    /// The other connections that have output in this turn.
    answer_pending: Vec<SocketId>,
    /// The sends that will be submitted in one system call.
    batch: Vec<BatchedSend>,
    readiness: Vec<Readiness>,
    /// Connections that may both have input and want it.
    maybe_readable: Vec<SocketId>,
    events: VecDeque<Event>,
    /// Readable connections that wait for their turn to go on with a handshake.
    handshakes: VecDeque<SocketId>,
    /// Scratch buffers for TLS records.
    tls_input: Vec<u8>,
    tls_output: Vec<u8>,
    totals: TrafficStats,
}

impl Net {
    pub(crate) fn new(reactor: Reactor, shaping: Shaping, spin: Duration) -> Self {
        Self {
            reactor,
            sockets: SocketTable::default(),
            ring_poller: RingPoller::new(spin),
            output: Output::default(),
            scheduler: SendScheduler::new(shaping),
            fanout_pending: Vec::new(),
            early_sends: 0,
            answer_pending: Vec::new(),
            batch: Vec::new(),
            readiness: Vec::new(),
            maybe_readable: Vec::new(),
            events: VecDeque::new(),
            handshakes: VecDeque::new(),
            tls_input: Vec::new(),
            tls_output: Vec::new(),
            totals: TrafficStats::default(),
        }
    }

    /// Registers a connected socket, and asks for its first [`Event::Readable`].
    pub fn register(
        &mut self,
        stream: Accepted,
        tls: Option<Arc<ServerConfig>>,
    ) -> io::Result<SocketId> {
        let tls = tls.map(Tls::new).transpose().map_err(io::Error::other)?.map(Box::new);
        self.sockets.insert(|id| {
            self.reactor.watch(stream.as_fd(), id)?;
            Ok(Socket::new(id, stream, tls))
        })
    }

    /// Moves a connection on a Unix socket to shared memory. The client gets the rings along with what has
    /// been written to it in this turn, which must be all that it still has to read.
    pub fn offer_rings(&mut self, id: SocketId) {
        let Some(socket) = self.sockets.get_mut(id).filter(|it| it.chain.bytes > 0) else { return };
        let (message, sender) =
            (self.output.join(mem::take(&mut socket.chain)), &mut socket.sender);
        self.totals.count_send(message.len());
        let offered = match sender.unsent() {
            0 => sender.stream.offer_rings(&self.output.bytes()[message]),
            _ => Err(io::Error::other("the client has not read its earlier answers")),
        };
        // The socket would otherwise report room each time that the client has taken a wake-up off it.
        match offered.and_then(|()| self.reactor.ignore_room(sender.stream.as_fd(), id)) {
            Ok(()) => self.ring_poller.activate(id, socket),
            Err(error) => {
                self.totals.ring_failures += 1;
                tracing::debug!(%error, "cannot hand a client its rings");
                self.events.extend(sender.fail());
            }
        }
    }

    /// Closes a connection. This turn's output is offered to the socket first; a backlog is dropped.
    pub fn close(&mut self, id: SocketId) {
        if self.sockets.get_mut(id).is_some() {
            self.send_last(id);
            self.reactor.unwatch(id);
            self.sockets.remove(id);
        }
    }

    /// Sends what has been written, and then tells the peer that nothing more will come. Later
    /// writes are discarded.
    pub fn shut_down_output(&mut self, id: SocketId) {
        self.send_last(id);
        if let Some(socket) = self.sockets.get_mut(id) {
            self.events.extend(socket.sender.finish(&mut self.scheduler));
        }
    }

    /// Applies the bandwidth caps to a connection's output and, with `is_batched`, batching too.
    pub fn shape(&mut self, id: SocketId, is_batched: bool) {
        if let Some(socket) = self.sockets.get_mut(id) {
            socket.sender.shape(is_batched, &self.scheduler);
        }
    }

    /// Sends a batched connection's output at the end of this turn, even if its batch is not full.
    pub fn end_batch(&mut self, id: SocketId) {
        if let Some(socket) = self.sockets.get_mut(id) {
            socket.sender.end_batch();
        }
    }

    /// Shrinks the kernel's queue for a connection, so that a slow link shows at once as a lack of
    /// room. Events would otherwise go stale in that queue.
    pub fn limit_kernel_queue(&mut self, id: SocketId) {
        if let Some(socket) = self.sockets.get_mut(id) {
            // It fails only for a Unix socket, and for a dead one, which the next send reports.
            let _ = socket2::SockRef::from(&socket.sender.stream)
                .set_tcp_notsent_lowat(LOW_LATENCY_UNSENT_BYTES);
        }
    }

    /// Returns the next event of this turn.
    pub fn next_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    /// Asks for one [`Event::Readable`]. The caller applies back-pressure by not asking.
    pub fn want_input(&mut self, id: SocketId) {
        if let Some(socket) = self.sockets.get_mut(id) {
            socket.wants_input = true;
            // After the peer's `close_notify` no more input may arrive, since it can be waiting for
            // ours.
            socket.has_input |= socket.tls.as_ref().is_some_and(|tls| tls.has_ended);
            // It is read in the next turn, so that one busy client cannot take all of this one.
            self.maybe_readable.extend(socket.has_input.then_some(id));
        }
    }

    /// Reads what has arrived. With TLS, the buffer must have more than 18 KiB.
    pub fn receive(&mut self, id: SocketId, buffer: &mut [u8]) -> Received {
        let Some(socket) = self.sockets.get_mut(id) else { return Received::Broken };
        self.ring_poller.activate(id, socket);
        let received = match &socket.tls {
            None => {
                let received = socket.read(buffer);
                let is_damaged = received == Received::Broken && socket.sender.stream.has_rings();
                self.totals.ring_failures += u64::from(is_damaged);
                received
            }
            Some(tls) if tls.has_ended => Received::End,
            Some(_) => {
                self.tls_input.resize(buffer.len() - RECORD_BYTES_MAX, 0);
                let decrypted = match (socket.read(&mut self.tls_input), &mut socket.tls) {
                    (Received::Bytes(len), Some(tls)) => {
                        tls.decrypt(&self.tls_input[..len], buffer)
                    }
                    (ended, _) => return ended,
                };
                self.send_tls_records(id);
                match decrypted {
                    Ok(len) => Received::Bytes(len),
                    Err(error) => {
                        self.totals.tls_failures += 1;
                        tracing::debug!(%error, "closing a TLS connection");
                        Received::Broken
                    }
                }
            }
        };
        if let Received::Bytes(len) = received {
            self.totals.received += len as u64;
        }
        received
    }

    /// Writes to one connection. `fill` appends to the buffer that it is given.
    pub fn write(&mut self, id: SocketId, fill: impl FnOnce(&mut Vec<u8>)) {
        let bytes = self.output.encode(fill);
        let is_first = self.enqueue(id, bytes, None);
        self.answer_pending.extend(is_first.then_some(id));
    }

    /// Encodes bytes for [`Self::write_shared`]. `fill` appends to the buffer that it is given.
    pub fn share(&mut self, fill: impl FnOnce(&mut Vec<u8>)) -> SharedId {
        self.output.encode(fill)
    }

    /// Writes shared bytes to one more connection, without copying them.
    pub fn write_shared(&mut self, id: SocketId, bytes: SharedId) {
        let is_first = self.enqueue(id, bytes, None);
        self.fanout_pending.extend(is_first.then_some(id));
    }

    /// Like [`Self::write_shared`], but this connection gets `own` at each of the offsets `gaps`. Its copy
    /// is made only when it is sent, in memory that the next sends use again.
    pub fn write_patched(&mut self, id: SocketId, bytes: SharedId, gaps: &[u32], own: &[u8]) {
        let patch = self.output.add_patch(gaps, own);
        let is_first = self.enqueue(id, bytes, Some(patch));
        self.fanout_pending.extend(is_first.then_some(id));
    }

    /// Returns whether these are the first bytes that the connection has to send.
    fn enqueue(&mut self, id: SocketId, bytes: SharedId, patch: Option<u32>) -> bool {
        let Some(socket) = self.sockets.get_mut(id).filter(|_| !bytes.0.is_empty()) else {
            return false;
        };
        let is_first = socket.chain.bytes == 0;
        self.output.link(&mut socket.chain, bytes, patch);
        is_first
    }

    /// Whether the connection keeps up with its output. If not, [`Drained`](Event::Drained) or
    /// [`Broken`](Event::Broken) follows. Writing works either way; asking first is what
    /// bounds memory.
    pub fn has_room(&mut self, id: SocketId) -> bool {
        if self.sockets.get_mut(id).is_some_and(|socket| socket.chain.bytes >= TURN_BYTES_MAX) {
            self.send_now(id);
            self.early_sends += 1;
        }
        self.sockets.get_mut(id).is_some_and(|socket| socket.sender.has_room())
    }

    /// How much has been written to a connection that its socket has not taken.
    pub fn unsent(&mut self, id: SocketId) -> usize {
        self.sockets.get_mut(id).map_or(0, |socket| socket.chain.bytes + socket.sender.unsent())
    }

    /// When a connection that has no room last took anything.
    pub fn stalled_since(&mut self, id: SocketId) -> Option<Instant> {
        self.sockets.get_mut(id)?.sender.stalled_since()
    }

    /// About how many connections [`Self::flush`] would now send shared bytes to.
    pub fn pending_fan_out(&self) -> usize {
        self.fanout_pending.len().saturating_sub(self.early_sends)
    }

    /// Returns a [`Linger`] if so many sends are due that it pays to wait for more input first.
    pub fn linger(&self) -> Option<Linger> {
        Linger::before(self.fanout_pending.len())
    }

    /// Sends each connection all that this turn wrote to it, in one piece. Fan-out goes first,
    /// since an event goes stale and the answer to its publisher does not.
    pub fn flush(&mut self) {
        let written = self.output.bytes().len();
        self.fanout_pending.append(&mut self.answer_pending);
        for index in 0..self.fanout_pending.len() {
            self.queue_send(self.fanout_pending[index]);
            let joined = self.output.bytes().len() - written;
            if self.batch.len() == BATCH_SENDS_MAX || joined >= BATCH_JOINED_BYTES_MAX {
                self.send_batch();
                self.output.truncate(written);
            }
        }
        self.send_batch();
        self.fanout_pending.clear();
        self.early_sends = 0;
        self.output.clear();
        self.tls_output.clear();
        self.tls_output.shrink_to(KEPT_BYTES_MAX);
    }

    fn queue_send(&mut self, id: SocketId) {
        let Some(socket) = self.sockets.get_mut(id).filter(|it| it.chain.bytes > 0) else {
            return;
        };
        if self.reactor.uring().is_none()
            || socket.tls.is_some()
            || !socket.sender.can_bypass(&self.scheduler)
        {
            return self.send_now(id);
        }
        let bytes = self.output.join(mem::take(&mut socket.chain));
        self.totals.count_send(bytes.len());
        self.batch.push(BatchedSend {
            id,
            socket: socket.sender.stream.as_fd().as_raw_fd(),
            bytes,
            result: Ok(0),
        });
    }

    fn send_batch(&mut self) {
        let Some(ring) = self.reactor.uring() else { return };
        ring.send_all(self.output.bytes(), &mut self.batch);
        for BatchedSend { id, bytes, result, .. } in self.batch.drain(..) {
            if result != Ok(bytes.len())
                && let Some(socket) = self.sockets.get_mut(id)
            {
                self.events.extend(socket.sender.on_sent(&self.output.bytes()[bytes], result));
                self.events.extend(backlog_of(socket, id));
            }
        }
    }

    fn send_now(&mut self, id: SocketId) {
        let Some(socket) = self.sockets.get_mut(id).filter(|it| it.chain.bytes > 0) else {
            return;
        };
        let written = self.output.bytes().len();
        let joined = self.output.join(mem::take(&mut socket.chain));
        let mut bytes = &self.output.bytes()[joined];
        self.totals.count_send(bytes.len());
        let mut is_encrypted = true;
        if let Some(tls) = &mut socket.tls {
            is_encrypted = tls.encrypt(bytes, &mut self.tls_output);
            bytes = &self.tls_output;
        }
        self.events.extend(socket.sender.send(bytes, &mut self.scheduler));
        self.events.extend(backlog_of(socket, id));
        if !is_encrypted {
            self.events.extend(socket.sender.fail());
        }
        self.output.truncate(written);
    }

    fn send_last(&mut self, id: SocketId) {
        self.send_now(id);
        if let Some(Socket { tls: Some(tls), .. }) = self.sockets.get_mut(id) {
            tls.finish();
            self.send_tls_records(id);
        }
    }

    /// Sends TLS's own pending records: a step of the handshake, or an alert.
    fn send_tls_records(&mut self, id: SocketId) {
        let Some(Socket { tls: Some(tls), sender, .. }) = self.sockets.get_mut(id) else {
            return;
        };
        // There is no plaintext, so there is nothing that TLS could refuse.
        let _ = tls.encrypt(&[], &mut self.tls_output);
        if !self.tls_output.is_empty() {
            sender.end_batch();
            self.events.extend(sender.send(&self.tls_output, &mut self.scheduler));
        }
    }

    /// Whether the peer has hung up, as far as the kernel knows at this instant.
    pub fn has_hung_up(&mut self, id: SocketId) -> bool {
        !matches!(
            self.sockets.get_mut(id).map(|socket| socket.sender.stream.peek()),
            Some(Received::Bytes(_))
        )
    }

    /// The certificate, in DER, that the peer has proved to be its own.
    pub fn peer_certificate(&mut self, id: SocketId) -> Option<&[u8]> {
        self.sockets.get_mut(id)?.tls.as_ref()?.peer_certificate()
    }

    /// The user whose process has made a connection to a Unix socket.
    pub fn peer_uid(&mut self, id: SocketId) -> Option<u32> {
        self.sockets.get_mut(id)?.sender.stream.peer_uid()
    }

    /// The traffic since the loop started.
    pub fn totals(&self) -> TrafficStats {
        self.totals
    }

    /// Polls the sockets in the middle of a turn, without waiting. Returns whether there are
    /// events.
    pub fn poll_within_turn(&mut self) -> bool {
        // An error is ignored here, since the poll after the turn reports it again.
        if self.poll(false).unwrap_or(false) || !self.maybe_readable.is_empty() {
            self.handle_readiness();
        }
        !self.events.is_empty()
    }

    /// Stops looking at the rings that have been quiet for a while. Call it in each turn.
    pub fn park_quiet_rings(&mut self, now: Instant) {
        self.ring_poller.sweep(&mut self.sockets, now);
    }

    pub(crate) fn has_events(&self) -> bool {
        !(self.events.is_empty() && self.handshakes.is_empty() && self.maybe_readable.is_empty())
            || self.scheduler.has_outdated_timers()
    }

    /// When the next batch or bandwidth wait ends.
    pub(crate) fn next_due(&self) -> Option<Instant> {
        self.scheduler.next_due()
    }

    /// Polls the reactor. Returns whether any socket has become ready since the last turn.
    pub(crate) fn poll(&mut self, may_wait: bool) -> io::Result<bool> {
        let may_wait = may_wait && self.ring_poller.park_all(&mut self.sockets);
        self.reactor.poll(may_wait, &mut self.readiness)?;
        self.ring_poller.poll(&mut self.sockets, &mut self.readiness);
        Ok(!self.readiness.is_empty())
    }

    /// Turns what the kernel reported into events.
    fn handle_readiness(&mut self) {
        for ready in self.readiness.drain(..) {
            let Some(socket) = self.sockets.get_mut(ready.id) else { continue };
            socket.has_hung_up |= ready.is_hang_up();
            // A wake-up does not say whether there is input or room.
            let has_rings = socket.sender.stream.has_rings();
            let is_wake_up = has_rings && !ready.is_of_ring();
            if is_wake_up {
                socket.sender.stream.on_wake_up(ready.is_hang_up());
            }
            if (has_rings || ready.is_readable()) && !mem::replace(&mut socket.has_input, true) {
                self.maybe_readable.push(ready.id);
            }
            if is_wake_up || ready.is_writable() {
                self.events.extend(socket.sender.on_writable(&mut self.scheduler));
            }
        }
        for id in self.maybe_readable.drain(..) {
            let Some(socket) = self.sockets.get_mut(id).filter(|it| it.has_input) else {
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
        self.handle_readiness();
        let handshakes = self.handshakes.len().min(TURN_HANDSHAKES_MAX);
        self.events.extend(self.handshakes.drain(..handshakes).map(Event::Readable));
        self.scheduler.begin_turn();
        let now = self.next_due().map(|_| Instant::now());
        while let Some(id) = now.and_then(|now| self.scheduler.pop_due(now)) {
            let socket = self.sockets.get_mut(id);
            self.events
                .extend(socket.and_then(|socket| socket.sender.on_timer(&mut self.scheduler)));
        }
    }
}

fn backlog_of(socket: &Socket, id: SocketId) -> Option<Event> {
    let is_long = !socket.sender.has_room() && socket.sender.unsent() >= BACKLOG_BYTES_MIN;
    is_long.then_some(Event::Backlog(id))
}
