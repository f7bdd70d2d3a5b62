//! The connections of one event loop.
//!
//! The ring only says when a socket is ready. Reads go straight into the caller's buffer and sends
//! straight out of the turn's, so a connection owns memory only while its socket is full.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::rc::Rc;
use std::time::Instant;
use std::{io, mem};

use monoio::net::TcpStream;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, Shutdown};

use crate::output::{Chain, Output, Shared};
use crate::watch::{self, Watch};

pub(crate) const BELL_TOKEN: usize = usize::MAX;

/// With this much written in one turn, a connection's output is sent before more is taken.
const TURN_BYTES_MAX: usize = 32 << 10;

/// Names a connection. Once that is closed, the id names nothing, even if its slot is used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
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
    /// Its socket was full, and has now taken all that was written.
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

/// Owns the sockets of one thread. Calls for a closed connection do nothing.
#[derive(Default)]
pub struct Net {
    slots: Vec<Slot>,
    free: Vec<u32>,
    output: Output,
    /// The connections that have output in this turn.
    dirty: Vec<ConnId>,
    woken: Vec<usize>,
    events: VecDeque<Event>,
}

#[derive(Default)]
struct Slot {
    generation: u32,
    socket: Option<Socket>,
}

struct Socket {
    stream: Rc<TcpStream>,
    readable: Watch,
    chain: Chain,
    sending: Sending,
}

enum Sending {
    Free,
    Blocked(Box<Backlog>),
    Over,
}

/// What a full socket would not take.
struct Backlog {
    bytes: VecDeque<u8>,
    writable: Watch,
    progress_at: Instant,
    /// Nothing is sent after it.
    is_last: bool,
}

impl ConnId {
    fn read_token(self) -> usize {
        self.slot as usize * 2
    }

    fn write_token(self) -> usize {
        self.read_token() + 1
    }
}

fn descriptor(stream: &TcpStream) -> BorrowedFd<'_> {
    // SAFETY: The stream keeps its descriptor open, and the result borrows the stream.
    unsafe { BorrowedFd::borrow_raw(stream.as_raw_fd()) }
}

fn send(stream: &TcpStream, bytes: &[u8]) -> Option<usize> {
    match rustix::net::send(descriptor(stream), bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
        Ok(sent) => Some(sent),
        Err(Errno::AGAIN | Errno::INTR) => Some(0),
        Err(_) => None,
    }
}

fn socket(slots: &mut [Slot], id: ConnId) -> Option<&mut Socket> {
    slots.get_mut(id.slot as usize).filter(|slot| slot.generation == id.generation)?.socket.as_mut()
}

impl Net {
    /// Takes over a connected socket, and waits for its input.
    pub fn adopt(&mut self, stream: std::net::TcpStream) -> io::Result<ConnId> {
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
        slot.socket =
            Some(Socket { stream, readable, chain: Chain::default(), sending: Sending::Free });
        let id = ConnId { slot: index, generation: slot.generation };
        self.want_input(id);
        Ok(id)
    }

    /// Closes a connection. This turn's output is offered to the socket first; a backlog is dropped.
    pub fn close(&mut self, id: ConnId) {
        if socket(&mut self.slots, id).is_some() {
            self.send_now(id);
            let generation = id.generation.wrapping_add(1);
            self.slots[id.slot as usize] = Slot { generation, socket: None };
            self.free.push(id.slot);
        }
    }

    /// Sends what has been written, and then tells the peer that nothing more will come. Later
    /// writes are discarded.
    pub fn finish_output(&mut self, id: ConnId) {
        self.send_now(id);
        match socket(&mut self.slots, id) {
            Some(Socket { sending: Sending::Blocked(backlog), .. }) => backlog.is_last = true,
            Some(socket) => socket.shut_down(),
            None => {}
        }
    }

    /// The next thing that happened.
    pub fn next_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    /// Asks for one [`Event::Readable`]. Not asking is how a client is held back.
    pub fn want_input(&mut self, id: ConnId) {
        if let Some(socket) = socket(&mut self.slots, id) {
            socket.readable.arm(id.read_token());
        }
    }

    /// Reads what has arrived.
    pub fn receive(&mut self, id: ConnId, buffer: &mut [u8]) -> Received {
        self.recv(id, buffer, RecvFlags::empty())
    }

    /// Whether the peer has hung up, as far as the kernel knows at this instant.
    pub fn has_hung_up(&mut self, id: ConnId) -> bool {
        !matches!(self.recv(id, &mut [0], RecvFlags::PEEK), Received::Bytes(_))
    }

    fn recv(&mut self, id: ConnId, buffer: &mut [u8], flags: RecvFlags) -> Received {
        let Some(socket) = socket(&mut self.slots, id) else { return Received::Broken };
        match rustix::net::recv(descriptor(&socket.stream), buffer, flags | RecvFlags::DONTWAIT) {
            Ok((0, _)) => Received::End,
            Ok((len, _)) => Received::Bytes(len),
            Err(Errno::AGAIN | Errno::INTR) => Received::Bytes(0),
            Err(_) => Received::Broken,
        }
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
        socket(&mut self.slots, id).is_some_and(|socket| matches!(socket.sending, Sending::Free))
    }

    /// How much has been written to a connection that its socket has not taken.
    pub fn unsent(&mut self, id: ConnId) -> usize {
        socket(&mut self.slots, id).map_or(0, |socket| match &socket.sending {
            Sending::Blocked(backlog) => socket.chain.bytes + backlog.bytes.len(),
            Sending::Free | Sending::Over => socket.chain.bytes,
        })
    }

    /// When a connection with a backlog last took any of it.
    pub fn stalled_since(&mut self, id: ConnId) -> Option<Instant> {
        match &socket(&mut self.slots, id)?.sending {
            Sending::Blocked(backlog) => Some(backlog.progress_at),
            Sending::Free | Sending::Over => None,
        }
    }

    /// Sends each connection all that this turn wrote to it, in one call.
    pub fn flush(&mut self) {
        for index in 0..self.dirty.len() {
            self.send_now(self.dirty[index]);
        }
        self.dirty.clear();
        self.output.clear();
    }

    fn send_now(&mut self, id: ConnId) {
        let Some(socket) = socket(&mut self.slots, id).filter(|socket| socket.chain.bytes > 0)
        else {
            return;
        };
        let bytes = self.output.read(mem::take(&mut socket.chain));
        match &mut socket.sending {
            Sending::Over => {}
            Sending::Blocked(backlog) if backlog.is_last => {}
            Sending::Blocked(backlog) => backlog.bytes.extend(bytes),
            Sending::Free => match send(&socket.stream, bytes) {
                Some(sent) if sent == bytes.len() => {}
                Some(sent) => socket.block(id, &bytes[sent..]),
                None => {
                    socket.sending = Sending::Over;
                    self.events.push_back(Event::Broken(id));
                }
            },
        }
    }

    pub(crate) fn has_events(&self) -> bool {
        !self.events.is_empty()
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
            self.events.extend(if token == id.read_token() {
                socket.readable.fired(token).then_some(Event::Readable(id))
            } else {
                socket.send_backlog(id)
            });
        }
        rang
    }
}

impl Socket {
    fn shut_down(&mut self) {
        // If it fails, the peer has gone and needs no telling.
        let _ = rustix::net::shutdown(descriptor(&self.stream), Shutdown::Write);
        self.sending = Sending::Over;
    }

    fn block(&mut self, id: ConnId, unsent: &[u8]) {
        let watched = Rc::clone(&self.stream);
        let mut writable = Watch::new(move || {
            let stream = Rc::clone(&watched);
            async move { stream.writable(false).await }
        });
        writable.arm(id.write_token());
        let (bytes, progress_at) = (unsent.to_vec().into(), Instant::now());
        let backlog = Backlog { bytes, writable, progress_at, is_last: false };
        self.sending = Sending::Blocked(Box::new(backlog));
    }

    fn send_backlog(&mut self, id: ConnId) -> Option<Event> {
        let Sending::Blocked(backlog) = &mut self.sending else { return None };
        if !backlog.writable.fired(id.write_token()) {
            return None;
        }
        let Some(sent) = send(&self.stream, backlog.bytes.as_slices().0) else {
            self.sending = Sending::Over;
            return Some(Event::Broken(id));
        };
        if sent == backlog.bytes.len() {
            if backlog.is_last {
                self.shut_down();
            } else {
                self.sending = Sending::Free;
            }
            return Some(Event::Drained(id));
        }
        if sent > 0 {
            backlog.bytes.drain(..sent);
            backlog.progress_at = Instant::now();
        }
        backlog.writable.arm(id.write_token());
        None
    }
}
