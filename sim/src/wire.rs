//! The connections between clients and shards. It is the shards' [`ClientSink`], so whatever is heard
//! here is what production code decided to send.

use std::collections::BTreeMap;

use millrace_core::{
    Answer, ApiError, ClientSink, ConnectionId, Cursor, Delivery, EventBatch, FeedNotice,
    InitialKind, RequestId, StoredEvent,
};
use slab::Slab;

use crate::clients::ClientId;

/// What a client is sent.
#[derive(Debug)]
pub(crate) enum Heard {
    Answer(RequestId, Result<Answer, ApiError>),
    Deliveries(Result<Vec<Delivery>, ApiError>),
    Events(Vec<(StoredEvent, Cursor)>, Option<InitialKind>),
    Notice(FeedNotice),
}

#[derive(Default)]
pub(crate) struct Wire {
    pub(crate) now: u64,
    last_conn: u64,
    pub(crate) connections: BTreeMap<u64, Connection>,
    request_ids: Slab<ClientId>,
    pub(crate) heard: Vec<(ClientId, Heard)>,
}

pub(crate) struct Connection {
    client: ClientId,
    pub(crate) shard: usize,
    /// Its client reads nothing until then.
    pub(crate) stalled_until: u64,
    /// The shard was told that there is no room, and waits to hear that there is.
    is_blocked: bool,
    /// A feed is still sent the pages that were being read by then, at most one from each log.
    pub(crate) pages_max: usize,
    late_pages: usize,
    /// Its client has gone, and the shard has yet to be told.
    pub(crate) has_vanished: bool,
}

impl Wire {
    pub(crate) fn connect(&mut self, client: ClientId, shard: usize) -> ConnectionId {
        self.last_conn += 1;
        let connection = Connection {
            client,
            shard,
            stalled_until: 0,
            is_blocked: false,
            pages_max: 0,
            late_pages: 0,
            has_vanished: false,
        };
        self.connections.insert(self.last_conn, connection);
        ConnectionId(self.last_conn)
    }

    /// Anything that the shard sends on it from now on is a fault, except an answer.
    pub(crate) fn close(&mut self, conn: ConnectionId) {
        self.connections.remove(&conn.0);
    }

    pub(crate) fn connection(&mut self, conn: ConnectionId) -> &mut Connection {
        self.connections.get_mut(&conn.0).expect("output for a connection that was closed")
    }

    pub(crate) fn request_id(&mut self, client: ClientId) -> RequestId {
        RequestId(self.request_ids.insert(client))
    }

    pub(crate) fn unanswered(&self) -> usize {
        self.request_ids.len()
    }

    /// A blocked connection whose client is reading again.
    pub(crate) fn next_drained(&mut self) -> Option<ConnectionId> {
        let mut connections = self.connections.iter_mut();
        let (conn, connection) =
            connections.find(|(_, it)| it.is_blocked && it.stalled_until <= self.now)?;
        (connection.is_blocked, connection.late_pages) = (false, 0);
        Some(ConnectionId(*conn))
    }

    fn send(&mut self, conn: ConnectionId, heard: Heard) {
        let connection = self.connection(conn);
        let may_be_late = match heard {
            Heard::Events(..) => {
                connection.late_pages += usize::from(connection.is_blocked);
                connection.late_pages <= connection.pages_max
            }
            Heard::Notice(FeedNotice::Position(_) | FeedNotice::Heartbeat(_)) => false,
            Heard::Notice(_) => true,
            Heard::Answer(..) | Heard::Deliveries(_) => false,
        };
        let Connection { client, is_blocked, .. } = *connection;
        assert!(!is_blocked || may_be_late, "output piles up for a connection that has no room");
        self.heard.push((client, heard));
    }
}

impl ClientSink<()> for Wire {
    fn answer(&mut self, request_id: RequestId, answer: Result<Answer, ApiError>) {
        let client =
            self.request_ids.try_remove(request_id.0).expect("a request was answered twice");
        self.heard.push((client, Heard::Answer(request_id, answer)));
    }

    fn stored(&mut self, _: RequestId) {
        panic!("no client waits for a reply");
    }

    fn has_room(&mut self, conn: ConnectionId) -> bool {
        let now = self.now;
        let connection = self.connection(conn);
        connection.is_blocked |= connection.stalled_until > now;
        !connection.is_blocked
    }

    fn is_connected(&mut self, conn: ConnectionId) -> bool {
        self.connections.get(&conn.0).is_some_and(|connection| !connection.has_vanished)
    }

    fn deliver(&mut self, conn: ConnectionId, (): (), deliveries: Result<&[Delivery], ApiError>) {
        self.send(conn, Heard::Deliveries(deliveries.map(<[_]>::to_vec)));
    }

    fn begin_events(&mut self) {}

    fn events(&mut self, conn: ConnectionId, (): (), run: EventBatch<'_>, skip: usize) {
        let events = run.events[skip..].iter().map(|event| (event.clone(), run.cursor(event)));
        self.send(conn, Heard::Events(events.collect(), run.kind));
    }

    fn notice(&mut self, conn: ConnectionId, (): (), notice: FeedNotice) {
        self.send(conn, Heard::Notice(notice));
    }
}
