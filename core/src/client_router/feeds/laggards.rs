//! Decides whose turn it is to read from a log.
//!
//! A connection starts reads only when it has room and none under way, and together they bring about
//! as much as it takes in one turn. That is all the memory that a slow reader costs.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Bound;

use foldhash::HashMap;

use super::FeedId;
use crate::{ConnectionId, LogId};

/// What one connection's reads bring together, beside one event each.
const PAGE_BYTES: usize = 48 << 10;
const CONNECTION_READS_MAX: usize = 8;

/// So many connections are served in one turn, which keeps a crowd that returns all at once from
/// holding up the live readers.
const TURN_CONNECTIONS_MAX: usize = 32;

/// A feed's share of one log.
pub(super) type TrackId = (FeedId, LogId);

#[derive(Default)]
pub(super) struct Laggards {
    connections: HashMap<ConnectionId, Lagging>,
    /// Connections that may be able to start reads.
    ready: VecDeque<ConnectionId>,
}

#[derive(Default)]
struct Lagging {
    waiting: BTreeSet<TrackId>,
    /// The next turn is that of the track after this one.
    last: Option<TrackId>,
    reads: usize,
    is_ready: bool,
}

impl Laggards {
    pub(super) fn add(&mut self, conn: ConnectionId, track: TrackId) {
        self.update(conn, |lagging| _ = lagging.waiting.insert(track));
    }

    pub(super) fn remove(&mut self, conn: ConnectionId, track: TrackId) {
        self.update(conn, |lagging| _ = lagging.waiting.remove(&track));
    }

    pub(super) fn end_read(&mut self, conn: ConnectionId) {
        self.update(conn, |lagging| lagging.reads -= 1);
    }

    pub(super) fn drained(&mut self, conn: ConnectionId) {
        self.update(conn, |_| {});
    }

    fn update(&mut self, conn: ConnectionId, change: impl FnOnce(&mut Lagging)) {
        let lagging = self.connections.entry(conn).or_default();
        change(lagging);
        if lagging.reads > 0 {
            return;
        }
        if lagging.waiting.is_empty() {
            self.connections.remove(&conn);
        } else if !std::mem::replace(&mut lagging.is_ready, true) {
            self.ready.push_back(conn);
        }
    }

    /// Has `read` start this turn's reads, each of so many bytes. Returns whether more are waiting.
    pub(super) fn start_reads(
        &mut self,
        mut has_room: impl FnMut(ConnectionId) -> bool,
        mut read: impl FnMut(TrackId, usize),
    ) -> bool {
        let mut served = 0;
        while served < TURN_CONNECTIONS_MAX
            && let Some(conn) = self.ready.pop_front()
        {
            let Some(lagging) = self.connections.get_mut(&conn) else { continue };
            if !std::mem::take(&mut lagging.is_ready) || !has_room(conn) {
                continue;
            }
            served += 1;
            lagging.reads = lagging.waiting.len().min(CONNECTION_READS_MAX);
            for _ in 0..lagging.reads {
                let after = lagging.last.map_or(Bound::Unbounded, Bound::Excluded);
                let next = lagging.waiting.range((after, Bound::Unbounded)).next();
                let track = *next.or(lagging.waiting.first()).expect("they were just counted");
                lagging.waiting.remove(&track);
                lagging.last = Some(track);
                read(track, PAGE_BYTES / lagging.reads);
            }
        }
        !self.ready.is_empty()
    }
}
