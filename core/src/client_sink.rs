//! A shard's output: the answers to requests, and the trait through which it writes to its clients.

use millrace_wal::{Offset, StoredEvent};
use uuid::Uuid;

use crate::cluster::GroupReport;
use crate::lite::StoredEntry;
use crate::{
    ApiError, BackendOffset, Caller, ConnectionId, Cursor, Delivery, EventBatch, EventBuf,
    FeedNotice, RequestId, Rows,
};

/// The result of a request that succeeded.
#[derive(Debug)]
pub enum Answer {
    /// The events are stored.
    Accepted(Receipt),
    /// The backend has stored the events, the last of them at this offset.
    Produced(BackendOffset),
    /// The subscription with this id is stored.
    Subscribed(Uuid),
    /// In a cluster, the subscription with this id is stored by the instance at this URL.
    SubscribedAt(Uuid, String),
    /// A store's report to the cluster. No client receives this.
    GroupReport(Box<GroupReport>),
    /// How many subscriptions were removed, deliveries settled or nacked, or replies passed on.
    Count(usize),
    /// The deliveries of a poll, which may be none.
    Deliveries(Vec<Delivery>),
    /// The entries of a poll of a lite topic, which may be none.
    Entries(Vec<StoredEntry>),
    /// The offset of a lite topic's newest entry.
    LiteHead(Offset),
    /// The reply to a request.
    Reply(EventBuf),
    /// The feed is open. Its notices and events follow.
    Opened,
    /// Dead letters, oldest first.
    DeadLetters(Vec<StoredEvent>),
    /// The result of a read by offsets.
    TopicPage(Box<TopicPage>),
    /// One page of a listing.
    Rows(Box<Rows>),
    /// The result of replaying dead letters.
    Replayed {
        /// How many were sent back to their groups.
        replayed: usize,
        /// How many were skipped because their group no longer exists.
        skipped: usize,
    },
}

/// Some events of a topic, and where the topic ends.
#[derive(Debug)]
pub struct TopicPage {
    /// Consecutive events from the offset that was asked for. There are none if the log lacks that one.
    pub events: Vec<StoredEvent>,
    /// The cursor after the topic's newest event.
    pub head: Cursor,
    /// While this stays the same, also across restarts, an offset stands for the same event.
    pub history: u32,
}

/// The confirmation of a publish.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Receipt {
    /// The cursor of the last event.
    pub cursor: Cursor,
    /// How many of the events repeated earlier ones, and so were not stored again.
    pub duplicates: usize,
}

impl Receipt {
    /// The offset of the last event.
    pub fn offset(&self) -> Offset {
        self.cursor.offset()
    }
}

/// Receives a shard's output for its clients.
///
/// `Tag` is any value that the implementor attaches to a feed or stream, such as its wire format.
/// The shard only passes it back.
pub trait ClientSink<Tag> {
    /// Answers a request. Each request id gets exactly one answer.
    fn answer(&mut self, request_id: RequestId, answer: Result<Answer, ApiError>);

    /// Reports that the event of a request has been stored. The request still waits for its reply.
    fn stored(&mut self, request_id: RequestId);

    /// Whether the connection accepts more output. After `false`, the shard sends it no more events
    /// until [`Shard::on_writable`](crate::Shard::on_writable).
    fn has_room(&mut self, conn: ConnectionId) -> bool;

    /// Whether the client is still connected. The shard asks just before it answers a poll with
    /// deliveries, which would be wasted on a client that has left.
    fn is_connected(&mut self, conn: ConnectionId) -> bool;

    /// How many connections have been sent events in this turn. Each of them costs a system call at
    /// its end, however much it is sent.
    fn pending_sends(&self) -> usize {
        0
    }

    /// The present rights of the user who left a [`Will`](crate::Will) with this `login`, if there are any.
    fn restore_login(&mut self, _login: &str) -> Option<Caller> {
        None
    }

    /// Sends deliveries on a stream. An error ends the stream.
    fn deliver(&mut self, conn: ConnectionId, tag: Tag, deliveries: Result<&[Delivery], ApiError>);

    /// Announces that the following calls to [`Self::events`] all pass the same batch, which
    /// therefore needs encoding only once for each tag.
    fn begin_events(&mut self);

    /// Sends a feed the events of a batch, except for the first `skip`.
    fn events(&mut self, conn: ConnectionId, tag: Tag, batch: EventBatch<'_>, skip: usize);

    /// Sends a feed a notice.
    fn notice(&mut self, conn: ConnectionId, tag: Tag, notice: FeedNotice);
}
