//! The simulated connections between clients and shards. [`Network`] is the shards' [`ClientSink`],
//! so clients receive exactly what production code decided to send.

use std::collections::BTreeMap;

use millrace_core::{
    Answer, ApiError, ClientSink, ConnectionId, Cursor, Delivery, EventBatch, FeedNotice,
    InitialKind, RequestId, StoredEvent,
};
use slab::Slab;

#[derive(Clone, Copy, Debug)]
pub(crate) struct ClientId(pub(crate) usize);

/// What a shard sends to a client.
#[derive(Debug)]
pub(crate) enum Output {
    Answer(RequestId, Result<Answer, ApiError>),
    Deliveries(Result<Vec<Delivery>, ApiError>),
    Events(Vec<(StoredEvent, Cursor)>, Option<InitialKind>),
    Notice(FeedNotice),
}

#[derive(Default)]
pub(crate) struct Network {
    pub(crate) now: u64,
    last_conn: u64,
    pub(crate) connections: BTreeMap<u64, Connection>,
    request_ids: Slab<ClientId>,
    pub(crate) output: Vec<(ClientId, Output)>,
}

pub(crate) struct Connection {
    client: ClientId,
    pub(crate) shard: usize,
    /// The client reads nothing until this time.
    pub(crate) stalled_until: u64,
    /// The shard has found the connection full, and waits to be notified that it has drained.
    is_blocked: bool,
    /// A blocked feed is still sent the pages that were already being read, at most one from each
    /// log.
    pub(crate) pages_max: usize,
    late_pages: usize,
    /// The client is gone, and the shard has not been notified yet.
    pub(crate) has_vanished: bool,
}

impl Network {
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

    /// Any output on the connection from now on fails the run, except an answer.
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

    /// Unblocks and returns a connection whose client is reading again.
    pub(crate) fn next_drained(&mut self) -> Option<ConnectionId> {
        let mut connections = self.connections.iter_mut();
        let (conn, connection) =
            connections.find(|(_, it)| it.is_blocked && it.stalled_until <= self.now)?;
        (connection.is_blocked, connection.late_pages) = (false, 0);
        Some(ConnectionId(*conn))
    }

    fn send(&mut self, conn: ConnectionId, output: Output) {
        let connection = self.connection(conn);
        let may_be_late = match output {
            Output::Events(..) => {
                connection.late_pages += usize::from(connection.is_blocked);
                connection.late_pages <= connection.pages_max
            }
            Output::Notice(FeedNotice::Position(_) | FeedNotice::Heartbeat(_)) => false,
            Output::Notice(_) => true,
            Output::Answer(..) | Output::Deliveries(_) => false,
        };
        let Connection { client, is_blocked, .. } = *connection;
        assert!(!is_blocked || may_be_late, "output piles up for a connection that has no room");
        self.output.push((client, output));
    }
}

impl ClientSink<()> for Network {
    fn answer(&mut self, request_id: RequestId, answer: Result<Answer, ApiError>) {
        let client =
            self.request_ids.try_remove(request_id.0).expect("a request was answered twice");
        self.output.push((client, Output::Answer(request_id, answer)));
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
        self.send(conn, Output::Deliveries(deliveries.map(<[_]>::to_vec)));
    }

    fn begin_events(&mut self) {}

    fn events(&mut self, conn: ConnectionId, (): (), batch: EventBatch<'_>, skip: usize) {
        let events = batch.events[skip..].iter().map(|event| (event.clone(), batch.cursor(event)));
        self.send(conn, Output::Events(events.collect(), batch.kind));
    }

    fn notice(&mut self, conn: ConnectionId, (): (), notice: FeedNotice) {
        self.send(conn, Output::Notice(notice));
    }
}
