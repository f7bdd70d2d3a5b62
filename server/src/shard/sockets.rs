//! TCP, TLS and shared memory as the front end's transport.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use millrace_core::ConnectionId;
use millrace_frontend::Transport;
use millrace_io::{Net, RING_BYTES, SharedId, SocketId};

/// A shard's sockets, for the length of one turn.
pub(super) struct Sockets<'a> {
    pub(super) net: &'a mut Net,
    /// The count of all threads' connections, against which the acceptor admits new ones.
    pub(super) open_connections: &'a AtomicUsize,
}

pub(super) fn connection_id(socket: SocketId) -> ConnectionId {
    ConnectionId(socket.to_bits())
}

fn socket_id(conn: ConnectionId) -> SocketId {
    SocketId::from_bits(conn.0)
}

impl Transport for Sockets<'_> {
    type Shared = SharedId;

    fn write(&mut self, conn: ConnectionId, fill: impl FnOnce(&mut Vec<u8>)) {
        self.net.write(socket_id(conn), fill);
    }

    fn share(&mut self, fill: impl FnOnce(&mut Vec<u8>)) -> SharedId {
        self.net.share(fill)
    }

    fn write_shared(&mut self, conn: ConnectionId, bytes: SharedId) {
        self.net.write_shared(socket_id(conn), bytes);
    }

    fn write_patched(&mut self, conn: ConnectionId, bytes: SharedId, gaps: &[u32], own: &[u8]) {
        self.net.write_patched(socket_id(conn), bytes, gaps, own);
    }

    fn has_room(&mut self, conn: ConnectionId) -> bool {
        self.net.has_room(socket_id(conn))
    }

    fn unsent_bytes(&mut self, conn: ConnectionId) -> usize {
        self.net.unsent(socket_id(conn))
    }

    fn pending_sends(&self) -> usize {
        self.net.pending_fan_out()
    }

    fn stalled_for(&mut self, conn: ConnectionId) -> Option<Duration> {
        self.net.stalled_since(socket_id(conn)).map(|since| since.elapsed())
    }

    fn has_hung_up(&mut self, conn: ConnectionId) -> bool {
        self.net.has_hung_up(socket_id(conn))
    }

    fn want_input(&mut self, conn: ConnectionId) {
        self.net.want_input(socket_id(conn));
    }

    fn shut_down_output(&mut self, conn: ConnectionId) {
        self.net.shut_down_output(socket_id(conn));
    }

    fn close(&mut self, conn: ConnectionId) {
        self.open_connections.fetch_sub(1, Ordering::Relaxed);
        self.net.close(socket_id(conn));
    }

    fn peer_certificate(&mut self, conn: ConnectionId) -> Option<&[u8]> {
        self.net.peer_certificate(socket_id(conn))
    }

    fn peer_uid(&mut self, conn: ConnectionId) -> Option<u32> {
        self.net.peer_uid(socket_id(conn))
    }

    fn shared_memory_bytes(&mut self, conn: ConnectionId) -> usize {
        self.peer_uid(conn).map_or(0, |_| 2 * RING_BYTES)
    }

    fn share_memory(&mut self, conn: ConnectionId) {
        self.net.offer_rings(socket_id(conn));
    }

    fn shape(&mut self, conn: ConnectionId, is_batched: bool) {
        self.net.shape(socket_id(conn), is_batched);
    }

    fn end_batch(&mut self, conn: ConnectionId) {
        self.net.end_batch(socket_id(conn));
    }

    fn limit_send_queue(&mut self, conn: ConnectionId) {
        self.net.limit_kernel_queue(socket_id(conn));
    }
}
