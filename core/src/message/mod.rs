//! What edges, stores and switchboards say to each other.
//!
//! Messages from one shard to another arrive in order and are never dropped. None of them can pile
//! up: each is a request that its connection has credit for, the one answer to another, or a live
//! event within its edge's credit.

mod backend;
mod context;
mod page;
mod scans;

use std::sync::Arc;

use millrace_wal::{Mark, Offset, StoredEvent};
use serde::{Deserialize, Serialize};

pub use self::backend::{BackendRequest, Deferred, Publisher};
pub(crate) use self::context::Context;
pub(crate) use self::page::{Interest, Page, PageCursor, PageEnd, PageError, PageRequest};
pub(crate) use self::scans::{LetterScan, ListScan, Purpose};
use crate::access::View;
use crate::backend::MirrorBatch;
use crate::cluster::{ControlRequest, GroupQuery, OwnedGroup};
use crate::cursor::FeedPosition;
use crate::ids::{ChannelId, ConsumerId, FeedId};
use crate::leases::Isolation;
use crate::lite::{Reading, StoredEntry};
use crate::partition_offsets::TopicOffsets;
use crate::{
    Answer, ApiError, Caller, Delivery, DeliveryId, DeliveryUpdate, EventBuf, LogId, Millis, Name,
    RateLimit, RequestId, Resync, ShardId, Start, Subscription, Topics,
};

/// Something for another shard. The caller only carries it there.
#[derive(Debug)]
pub struct Message(pub(crate) Addressed);

#[derive(Debug)]
pub(crate) enum Addressed {
    Store(LogId, Command),
    ClientRouter(Notice),
    ReplyRouter(Call),
    Adapter(Box<BackendRequest>),
    Cluster(Box<ControlRequest>, ReturnTo),
}

/// Where an answer goes.
#[derive(Clone, Copy, Debug)]
pub(crate) enum ReturnTo {
    ClientRouter(ShardId, RequestId),
    ReplyRouter(ShardId, u64),
}

/// A poll or stream, as a store knows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Consumer {
    pub(crate) shard: ShardId,
    pub(crate) id: ConsumerId,
}

/// An edge's interest in a topic, as a store knows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Watcher {
    pub(crate) shard: ShardId,
    pub(crate) channel: ChannelId,
}

/// To a store.
#[derive(Debug)]
pub(crate) enum Command {
    Write(Write, ReturnTo),
    List(Box<ListScan>, ReturnTo),
    GroupQuery(Box<GroupQuery>, ReturnTo),
    Ack(Vec<DeliveryId>, Caller, ReturnTo),
    UpdateDelivery {
        id: DeliveryId,
        attempt: Option<u32>,
        update: DeliveryUpdate,
        caller: Caller,
        to: ReturnTo,
    },
    /// In another log, the client has answered a delivery that it was sent so many milliseconds ago.
    Answered(Name, u64),
    /// Answered by `Fetched`. The consumer keeps its client live from now until `Detach`.
    Fetch(Fetch),
    /// These never reached the client, and use up no attempt.
    Unfetch(Consumer, Vec<DeliveryId>),
    /// With `hung_up`, what the consumer has not acknowledged comes again at once.
    Detach {
        client: Name,
        consumer: Consumer,
        hung_up: bool,
    },
    /// Answered by `Watching`, after which the watcher gets each new event.
    Watch {
        topics: Topics,
        watcher: Watcher,
        feed: FeedId,
        after: Option<Box<ResumeFrom>>,
        /// Present if the feed begins with a snapshot that must be whole.
        snapshot_of: Option<Arc<Interest>>,
    },
    Unwatch {
        topics: Topics,
        watcher: Watcher,
    },
    /// An edge is done with so many live events, which gives it credit for as many more.
    Consumed(ShardId, usize),
    /// Answered by `Page`.
    Page(Box<PageRequest>),
    /// From the adapter: whether a mirror is behind its backend. Without a topic: whether that is away.
    Stale(Option<Name>, bool),
    Lite(Box<LiteCommand>),
    /// One that was deferred, on its way back from the adapter.
    Resume(Box<Command>),
}

/// To a store, about the lite topic with this stream.
#[derive(Debug)]
pub(crate) enum LiteCommand {
    Open(Name, ReturnTo),
    /// Answered by `Entries`, unless it is abandoned while it waits.
    Fetch(LiteFetch),
    Abandon(Name, Consumer),
    /// Ends a loan, of which the entries up to this one have been handed out.
    Return(Name, Offset),
    Pass(Name, Offset, ReturnTo),
}

#[derive(Debug)]
pub(crate) struct LiteFetch {
    pub(crate) stream: Name,
    pub(crate) consumer: Consumer,
    pub(crate) reading: Reading,
    pub(crate) max: usize,
    pub(crate) deadline: Millis,
}

impl LiteCommand {
    pub(crate) fn stream(&self) -> &Name {
        match self {
            Self::Fetch(LiteFetch { stream, .. })
            | Self::Open(stream, _)
            | Self::Abandon(stream, _)
            | Self::Return(stream, _)
            | Self::Pass(stream, ..) => stream,
        }
    }
}

impl From<LiteCommand> for Command {
    fn from(command: LiteCommand) -> Self {
        Self::Lite(Box::new(command))
    }
}

/// What a feed's cursor says about one log: at least one of these.
#[derive(Debug)]
pub(crate) struct ResumeFrom {
    pub(crate) place: Option<FeedPosition>,
    pub(crate) topic_offsets: Option<Arc<TopicOffsets>>,
}

/// Where a feed begins in one log.
#[derive(Debug)]
pub(crate) struct FeedStart {
    /// The cursor's, or else the log's head.
    pub(crate) place: Result<FeedPosition, Resync>,
    /// The place was found by the cursor's bearings, and may lie before them.
    pub(crate) is_early: bool,
    /// In a cluster: where the log's head is in the backend.
    pub(crate) head: Option<TopicOffsets>,
    /// Why the feed cannot open.
    pub(crate) refusal: Option<ApiError>,
}

/// A command that may have to wait for the log.
#[derive(Debug)]
pub(crate) enum Write {
    Publish { topic: Name, events: Vec<EventBuf> },
    PublishLite(Name, Vec<EventBuf>),
    Subscribe(Box<Subscription>, Subscriber),
    Unsubscribe { client: Name, topics: Option<Topics>, caller: Caller },
    Limit(Name, Option<RateLimit>),
    Seek { client: Name, topics: Topics, start: Start },
    DeleteTopic(Name),
    ScanLetters(Box<LetterScan>),
    Follow(Name),
    Mirror(Box<MirrorBatch>),
    TakeOwnership(Arc<OwnedGroup>),
}

/// Who subscribes.
#[derive(Clone, Debug)]
pub(crate) struct Subscriber {
    /// For the subscription, if it is new.
    pub(crate) id: uuid::Uuid,
    pub(crate) caller: Caller,
    pub(crate) view: Option<View>,
}

#[derive(Debug)]
pub(crate) struct Fetch {
    pub(crate) caller: Caller,
    pub(crate) client: Name,
    pub(crate) consumer: Consumer,
    pub(crate) events_max: usize,
    pub(crate) bytes_max: usize,
    /// It is for a poll that has found events in another log.
    pub(crate) has_company: bool,
}

impl Fetch {
    /// A poll says how many events it wants.
    pub(crate) fn is_for_stream(&self) -> bool {
        self.events_max == usize::MAX
    }
}

/// What a fetch has brought.
#[derive(Debug)]
pub(crate) struct Fetched {
    pub(crate) deliveries: Result<Vec<Delivery>, ApiError>,
    /// Otherwise `Ready` follows when there is.
    pub(crate) more: bool,
    /// With `Separate`, a poll takes no more. With `Alone`, the client has a suspect from this log, and
    /// a stream takes nothing from the others either; `Ready` follows when that attempt has ended.
    pub(crate) isolation: Isolation,
}

impl Fetched {
    pub(crate) fn nothing() -> Self {
        Self { deliveries: Ok(Vec::new()), more: false, isolation: Isolation::None }
    }
}

/// To an edge.
#[derive(Debug)]
pub(crate) enum Notice {
    Answer(RequestId, Result<Answer, ApiError>),
    /// A request waits for its reply, and its event may be published. Without `to`, it was refused.
    Registered {
        topic: Name,
        number: usize,
        to: Option<ReturnTo>,
    },
    Stored(RequestId),
    /// From the edge itself, so that a new consumer first hears what other shards have said.
    Start(ConsumerId),
    /// From the edge itself, when the rights of a feed's reader or of a consumer may have changed.
    ReviewFeed(FeedId, Caller),
    ReviewConsumer(ConsumerId, Caller),
    /// Sent to every edge when a client's first subscription in a log is made, or its last removed.
    Presence {
        client: Name,
        log: LogId,
        present: bool,
        owner: Option<Name>,
    },
    Fetched(ConsumerId, LogId, Fetched),
    /// From a store, to be passed on to the client's other logs as [`Command::Answered`].
    Answered {
        client: Name,
        log: LogId,
        age_ms: u64,
    },
    Ready(ConsumerId, LogId),
    /// Sent to every edge for each [`Command::Stale`].
    Stale {
        log: LogId,
        topic: Option<Name>,
        is_stale: bool,
    },
    /// With a `loan`, that lite topic waits for its `Return`.
    Entries {
        poll: ConsumerId,
        loan: Option<Name>,
        entries: Result<Vec<StoredEntry>, ApiError>,
    },
    Watching {
        feed: FeedId,
        log: LogId,
        feed_start: Box<FeedStart>,
    },
    Event {
        log: LogId,
        channel: ChannelId,
        event: StoredEvent,
    },
    /// The edge ran out of credit, or snapshots were dropped. The channel gets no events beyond this until a feed has caught up.
    Lagged(ChannelId, FeedPosition),
    /// The edge has been sent all its events up to here.
    Tail(LogId, Mark),
    Page(Box<Page>),
}

/// To a switchboard.
#[derive(Debug)]
pub(crate) enum Call {
    Ask(Box<Ask>),
    Published(u64, Result<Answer, ApiError>),
    Reply(Box<Reply>),
}

#[derive(Debug)]
pub(crate) struct Reply {
    pub(crate) correlation: Name,
    pub(crate) event: EventBuf,
    pub(crate) caller: Caller,
    pub(crate) to: ReturnTo,
    pub(crate) if_unknown: IfUnknown,
}

/// What becomes of a reply that no request here waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum IfUnknown {
    /// In a cluster, it goes to the other instances.
    Search,
    /// It is one of theirs, and they are told.
    Decline,
    Drop,
}

#[derive(Debug)]
pub(crate) struct Ask {
    pub(crate) correlation: Name,
    pub(crate) topic: Name,
    pub(crate) subject: Box<str>,
    /// By which its edge holds its event.
    pub(crate) number: usize,
    pub(crate) timeout_ms: u64,
    pub(crate) asker: Option<Name>,
    pub(crate) shard: ShardId,
    pub(crate) request_id: RequestId,
}
