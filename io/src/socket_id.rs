//! The id of a socket, and what [`Net`](crate::Net) reports about one.

/// Identifies a socket. Once that is closed, the id matches nothing, even if its slot is reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SocketId {
    /// A small, dense number, which callers can use as an index.
    pub slot: u32,
    /// Tells apart the connections that had this slot.
    pub generation: u32,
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

/// Something that happened to a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// [`Net::receive`](crate::Net::receive) has input, its end or an error to return. It is
    /// reported once for each [`Net::want_input`](crate::Net::want_input).
    Readable(SocketId),
    /// The socket had no room, and has now sent all that was written to it.
    Drained(SocketId),
    /// A send has left much output waiting. [`Self::Drained`] or [`Self::Broken`] follows.
    Backlog(SocketId),
    /// A send failed. Output is discarded until the connection is closed.
    Broken(SocketId),
}

/// The result of a read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Received {
    /// This many bytes were read, which may be zero.
    Bytes(usize),
    /// The peer will send nothing more, though it may still be reading.
    End,
    /// The connection is dead.
    Broken,
}
