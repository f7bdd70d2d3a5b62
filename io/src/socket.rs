//! The open sockets of one event loop, each with its buffers and readiness flags.

use crate::output::Chain;
use crate::sender::Sender;
use crate::stream::Stream;
use crate::tls::Tls;
use crate::{Accepted, Received, SocketId};

pub(crate) struct Socket {
    pub(crate) sender: Sender,
    /// What this turn has written to the socket.
    pub(crate) chain: Chain,
    pub(crate) tls: Option<Box<Tls>>,
    /// Whether the kernel has reported input that no read has drained since.
    pub(crate) has_input: bool,
    /// Whether the peer has hung up. The socket then stays readable, even after a short read.
    pub(crate) has_hung_up: bool,
    pub(crate) wants_input: bool,
}

impl Socket {
    pub(crate) fn new(id: SocketId, socket: Accepted, tls: Option<Box<Tls>>) -> Self {
        let (sender, chain) = (Sender::new(id, Stream::new(socket)), Chain::default());
        Self { sender, chain, tls, has_input: false, has_hung_up: false, wants_input: true }
    }

    pub(crate) fn read(&mut self, buffer: &mut [u8]) -> Received {
        let received = self.sender.stream.read(buffer);
        // A short read has drained the socket, which saves the system call that would say so.
        self.has_input =
            self.has_hung_up || !matches!(received, Received::Bytes(len) if len < buffer.len());
        received
    }
}

/// Sockets by id. A slot is reused with the next generation, so an old id finds nothing.
#[derive(Default)]
pub(crate) struct SocketTable {
    slots: Vec<Slot>,
    free: Vec<u32>,
}

#[derive(Default)]
struct Slot {
    generation: u32,
    socket: Option<Socket>,
}

impl SocketTable {
    pub(crate) fn get_mut(&mut self, id: SocketId) -> Option<&mut Socket> {
        let slot = self.slots.get_mut(id.slot as usize)?;
        if slot.generation == id.generation { slot.socket.as_mut() } else { None }
    }

    /// Adds the socket that `open` makes for a new id, unless that fails.
    pub(crate) fn insert<E>(
        &mut self,
        open: impl FnOnce(SocketId) -> Result<Socket, E>,
    ) -> Result<SocketId, E> {
        let index = self.free.pop().unwrap_or_else(|| {
            self.slots.push(Slot::default());
            self.slots.len() as u32 - 1
        });
        let slot = &mut self.slots[index as usize];
        let id = SocketId { slot: index, generation: slot.generation };
        slot.socket = Some(open(id).inspect_err(|_| self.free.push(index))?);
        Ok(id)
    }

    /// Closes a socket, which must be in the table.
    pub(crate) fn remove(&mut self, id: SocketId) {
        let generation = id.generation.wrapping_add(1);
        self.slots[id.slot as usize] = Slot { generation, socket: None };
        self.free.push(id.slot);
    }
}
