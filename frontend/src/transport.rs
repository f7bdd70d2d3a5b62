//! The seam between the protocols and whatever carries their bytes.

use std::time::Duration;

use millrace_core::ConnectionId;

/// Carries the bytes of a shard's connections, and knows nothing of their protocols.
///
/// The transport chooses each [`ConnectionId`]. The low 32 bits index the front end's connection
/// table, so they must be small and differ between open connections. The high 32 bits tell apart the
/// connections that have had the same slot. A call for a closed connection does nothing.
///
/// No call blocks. Output is buffered until the end of the turn, so that each connection gets one send.
pub trait Transport {
    /// Refers to bytes that were encoded once for many connections. It is valid for one turn.
    type Shared: Clone;

    /// Writes to one connection. `fill` appends to the buffer that it is given.
    fn write(&mut self, conn: ConnectionId, fill: impl FnOnce(&mut Vec<u8>));

    /// Encodes bytes for [`Self::write_shared`]. `fill` appends to the buffer that it is given.
    fn share(&mut self, fill: impl FnOnce(&mut Vec<u8>)) -> Self::Shared;

    /// Writes shared bytes to one more connection.
    fn write_shared(&mut self, conn: ConnectionId, bytes: Self::Shared);

    /// Writes shared bytes to one more connection, with `own` at each of the offsets `gaps`.
    fn write_patched(&mut self, conn: ConnectionId, bytes: Self::Shared, gaps: &[u32], own: &[u8]);

    /// Whether the connection keeps up with its output. After `false`, the transport's owner calls
    /// [`Frontend::on_drained`](crate::Frontend::on_drained) when it has caught up. It also calls
    /// [`Frontend::on_backlog`](crate::Frontend::on_backlog) when much output has to wait.
    fn has_room(&mut self, conn: ConnectionId) -> bool;

    /// How much has been written to the connection and not yet sent.
    fn unsent_bytes(&mut self, conn: ConnectionId) -> usize;

    /// How many connections have been written shared bytes in this turn.
    fn pending_sends(&self) -> usize {
        0
    }

    /// How long a connection without room has accepted no output.
    fn stalled_for(&mut self, conn: ConnectionId) -> Option<Duration>;

    /// Whether the client is known to have closed the connection.
    fn has_hung_up(&mut self, conn: ConnectionId) -> bool;

    /// Asks for one more read. Not asking is how a client is slowed down.
    fn want_input(&mut self, conn: ConnectionId);

    /// Sends what has been written, and then ends the output. Later writes are discarded.
    fn shut_down_output(&mut self, conn: ConnectionId);

    /// Closes the connection. The front end calls it once for each.
    fn close(&mut self, conn: ConnectionId);

    /// The certificate, in DER, that the client has proved to be its own.
    fn peer_certificate(&mut self, _conn: ConnectionId) -> Option<&[u8]> {
        None
    }

    /// The user whose process has made the connection, if it came through a Unix socket.
    fn peer_uid(&mut self, _conn: ConnectionId) -> Option<u32> {
        None
    }

    /// How much memory [`Self::share_memory`] would take. It is zero if the connection cannot have any.
    fn shared_memory_bytes(&mut self, _conn: ConnectionId) -> usize {
        0
    }

    /// Sends what has been written, and carries all later bytes in memory that the client shares.
    fn share_memory(&mut self, _conn: ConnectionId) {}

    /// Applies traffic shaping to a reader: the bandwidth caps and, with `is_batched`, timed batches.
    fn shape(&mut self, _conn: ConnectionId, _is_batched: bool) {}

    /// Sends the connection's present batch in this turn, because the client waits for it.
    fn end_batch(&mut self, _conn: ConnectionId) {}

    /// Keeps the connection's send queue short, because its events go stale while they wait.
    fn limit_send_queue(&mut self, _conn: ConnectionId) {}
}
