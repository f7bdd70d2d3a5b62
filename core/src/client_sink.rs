//! How a shard speaks to its clients.

use millrace_wal::{Offset, StoredEvent};
use uuid::Uuid;

use crate::cluster::GroupReport;
use crate::lite::StoredEntry;
use crate::{
    ApiError, BackendOffset, ConnectionId, Cursor, Delivery, EventBatch, EventBuf, FeedNotice,
    RequestId, Rows,
};

/// A request's success.
#[derive(Debug)]
pub enum Answer {
    /// The events are stored.
    Accepted(Receipt),
    /// The backend has the events, the last of them here.
    Relayed(BackendOffset),
    /// The subscription with this id is stored.
    Subscribed(Uuid),
    /// Likewise in a cluster, with the URL of the instance that owns it.
    SubscribedAt(Uuid, String),
    /// What a log has to tell the cluster. No client gets this.
    GroupReport(Box<GroupReport>),
    /// So many subscriptions were removed, deliveries settled or given back, or replies passed on.
    Count(usize),
    /// What a poll found, perhaps nothing.
    Deliveries(Vec<Delivery>),
    /// What a poll of a lite topic found, perhaps nothing.
    Entries(Vec<StoredEntry>),
    /// The offset of a lite topic's newest entry.
    LiteHead(Offset),
    /// The reply to a request.
    Reply(EventBuf),
    /// The feed is in place. Its notices and events follow.
    Opened,
    /// Dead letters, oldest first.
    Letters(Vec<StoredEvent>),
    /// One page of a listing.
    Rows(Box<Rows>),
    /// What a replay did.
    Replayed {
        /// Letters sent back to their groups.
        replayed: usize,
        /// Letters whose group is gone.
        skipped: usize,
    },
}

/// What a publisher is told.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Receipt {
    /// That of the last event.
    pub cursor: Cursor,
    /// How many of the events repeated earlier ones, and so were not stored again.
    pub duplicates: usize,
}

impl Receipt {
    /// That of the last event.
    pub fn offset(&self) -> Offset {
        self.cursor.offset()
    }
}

/// The clients of one shard. `Tag` is the caller's own note on a feed or stream, such as its wire
/// format; the shard only hands it back.
pub trait ClientSink<Tag> {
    /// Answers a request. Each ticket gets exactly one answer.
    fn answer(&mut self, request_id: RequestId, answer: Result<Answer, ApiError>);

    /// The event of a request that now waits for its reply has been stored.
    fn stored(&mut self, request_id: RequestId);

    /// Whether the connection takes more output. After a no, the shard sends it no more events until
    /// [`Shard::drained`](crate::Shard::drained).
    fn has_room(&mut self, conn: ConnectionId) -> bool;

    /// Asked just before a poll is answered with deliveries, which would be wasted on a client that
    /// has left.
    fn is_connected(&mut self, conn: ConnectionId) -> bool;

    /// Sends deliveries on a stream. A refusal ends the stream.
    fn deliver(&mut self, conn: ConnectionId, tag: Tag, deliveries: Result<&[Delivery], ApiError>);

    /// The following calls to [`Self::events`] all have the same run, which needs encoding only
    /// once for each tag.
    fn begin_events(&mut self);

    /// Sends a feed all but the first `skip` of a run's events.
    fn events(&mut self, conn: ConnectionId, tag: Tag, run: EventBatch<'_>, skip: usize);

    /// Sends a feed a notice.
    fn notice(&mut self, conn: ConnectionId, tag: Tag, notice: FeedNotice);
}
