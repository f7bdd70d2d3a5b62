//! Schedules the page reads of feeds that are behind.
//!
//! A connection starts reads only when it has room and no read in flight, and those reads together
//! return about as much as it accepts in one turn. That bounds the memory that a slow reader costs.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Bound;

use crate::tables::ChunkedMap;
use crate::{ConnectionId, FeedId, LogId};

/// The bytes that one connection's reads return together, plus at most one event for each read.
const PAGE_BYTES: usize = 48 << 10;
const CONNECTION_READS_MAX: usize = 8;

/// The most connections that are served in one turn. This keeps a mass reconnect from delaying the
/// live readers.
const TURN_CONNECTIONS_MAX: usize = 32;

/// Identifies a feed's reader in one log.
pub(super) type ReaderId = (FeedId, LogId);

#[derive(Default)]
pub(super) struct CatchUpQueue {
    connections: ChunkedMap<ConnectionId, ConnectionReads>,
    /// Connections that may be able to start reads.
    ready: VecDeque<ConnectionId>,
}

#[derive(Default)]
struct ConnectionReads {
    waiting: BTreeSet<ReaderId>,
    /// The reader that was served last. Readers are served round-robin from the one after it.
    last: Option<ReaderId>,
    reads: usize,
    is_ready: bool,
}

impl CatchUpQueue {
    pub(super) fn add(&mut self, conn: ConnectionId, reader: ReaderId) {
        self.update(conn, |connection| _ = connection.waiting.insert(reader));
    }

    pub(super) fn remove(&mut self, conn: ConnectionId, reader: ReaderId) {
        self.update(conn, |connection| _ = connection.waiting.remove(&reader));
    }

    pub(super) fn end_read(&mut self, conn: ConnectionId) {
        self.update(conn, |connection| connection.reads -= 1);
    }

    pub(super) fn on_writable(&mut self, conn: ConnectionId) {
        self.update(conn, |_| {});
    }

    fn update(&mut self, conn: ConnectionId, change: impl FnOnce(&mut ConnectionReads)) {
        let connection = self.connections.entry(conn).or_default();
        change(connection);
        if connection.reads > 0 {
            return;
        }
        if connection.waiting.is_empty() {
            self.connections.remove(&conn);
        } else if !std::mem::replace(&mut connection.is_ready, true) {
            self.ready.push_back(conn);
        }
    }

    /// Calls `read` for each of this turn's reads, with its byte limit. Returns whether more reads
    /// are waiting.
    pub(super) fn start_reads(
        &mut self,
        mut has_room: impl FnMut(ConnectionId) -> bool,
        mut read: impl FnMut(ReaderId, usize),
    ) -> bool {
        let mut served = 0;
        while served < TURN_CONNECTIONS_MAX
            && let Some(conn) = self.ready.pop_front()
        {
            let Some(connection) = self.connections.get_mut(&conn) else { continue };
            if !std::mem::take(&mut connection.is_ready) || !has_room(conn) {
                continue;
            }
            served += 1;
            connection.reads = connection.waiting.len().min(CONNECTION_READS_MAX);
            for _ in 0..connection.reads {
                let after = connection.last.map_or(Bound::Unbounded, Bound::Excluded);
                let next = connection.waiting.range((after, Bound::Unbounded)).next();
                let reader = *next.or(connection.waiting.first()).expect("they were just counted");
                connection.waiting.remove(&reader);
                connection.last = Some(reader);
                read(reader, PAGE_BYTES / connection.reads);
            }
        }
        !self.ready.is_empty()
    }
}
