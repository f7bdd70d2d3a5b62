//! The messages between client routers, stores and reply routers.
//!
//! Messages from one shard to another arrive in order and are never dropped. Their number is
//! bounded: each is a request that its connection has credit for, the single answer to another
//! message, or a live event within its client router's credit.

mod backend;
mod context;
mod demand;
mod page;
mod scans;
mod wills;

use std::sync::Arc;

use millrace_wal::record::Record;
use millrace_wal::{Mark, Offset, StoredEvent};
use serde::{Deserialize, Serialize};

pub use self::backend::{BackendRequest, Deferred, Publisher};
pub(crate) use self::context::Context;
pub(crate) use self::demand::{DemandAddress, DemandNotice};
pub(crate) use self::page::{Interest, Page, PageCursor, PageEnd, PageError, PageRequest};
pub(crate) use self::scans::{DeadLetterScan, ListScan, ScanMode};
pub(crate) use self::wills::{StaleCursor, StaleScan, WillAction, WillChange, WillCommand};
use crate::access::View;
use crate::backend::{MirrorBatch, TopicOffsets};
use crate::cluster::{ControlRequest, GroupKey, GroupQuery, OwnedGroup};
use crate::feed::FeedPosition;
use crate::ids::{ChannelId, ConsumerId, FeedId};
use crate::leases::Isolation;
use crate::lite::{ReadMode, StoredEntry};
use crate::{
    Answer, ApiError, Caller, Delivery, DeliveryId, DeliveryUpdate, EventBuf, Events, FeedUpdate,
    LogId, Millis, Name, RateLimit, RequestId, Resync, ShardId, Start, Subscription, TopicRead,
    Topics,
};

/// An opaque message from one shard to another.
#[derive(Debug)]
pub struct Message(pub(crate) Routed);

#[derive(Debug)]
pub(crate) enum Routed {
    Store(LogId, Command),
    ClientRouter(Notice),
    ReplyRouter(ReplyCommand),
    Adapter(Box<BackendRequest>),
    Cluster(Box<ControlRequest>, ReturnTo),
}

/// Where an answer goes.
#[derive(Clone, Copy, Debug)]
pub(crate) enum ReturnTo {
    ClientRouter(ShardId, RequestId),
    ReplyRouter(ShardId, u64),
    /// To the store that is publishing the will with this id.
    Will(LogId, u64),
    Nobody,
}

/// An answer that waits for some records to be stored, if there is one.
pub(crate) type Waiter = Option<(ReturnTo, Answer)>;

/// A store's address for a poll or stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Consumer {
    pub(crate) shard: ShardId,
    pub(crate) id: ConsumerId,
}

/// A store's address for a client router's channel, to which it sends live events.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Watcher {
    pub(crate) shard: ShardId,
    pub(crate) channel: ChannelId,
    /// Whether it is sent merged states in place of patches, as far as they are small.
    pub(crate) wants_states: bool,
}

/// A message to a store.
#[derive(Debug)]
pub(crate) enum Command {
    Write(Write, ReturnTo),
    List(Box<ListScan>, ReturnTo),
    Read(Box<TopicRead>, ReturnTo),
    GroupQuery(Box<GroupQuery>, ReturnTo),
    Ack(Vec<DeliveryId>, Caller, ReturnTo),
    UpdateDelivery {
        id: DeliveryId,
        attempt: Option<u32>,
        update: DeliveryUpdate,
        caller: Caller,
        to: ReturnTo,
    },
    /// The client has responded to a delivery from another log, which it was sent this many
    /// milliseconds ago.
    ClientResponded(Name, u64),
    /// The store answers with `Fetched`. The consumer keeps its client live from now until
    /// `Detach`.
    Fetch(Fetch),
    /// These deliveries never reached the client, and use up no attempt.
    Unfetch(Consumer, Vec<DeliveryId>),
    /// The consumer has ended. With `hung_up`, its unacknowledged deliveries are redelivered at
    /// once.
    Detach {
        client: Name,
        consumer: Consumer,
        hung_up: bool,
    },
    /// The store answers with `Watching`, and then sends the watcher each new event.
    Watch {
        topics: Topics,
        watcher: Watcher,
        feed: FeedId,
        after: Option<Box<ResumeFrom>>,
        /// Set if the feed begins with a snapshot that must be complete.
        snapshot_of: Option<Arc<Interest>>,
        /// With a backend, a feed makes its topic, which counts against this caller.
        caller: Caller,
    },
    Unwatch {
        topics: Topics,
        watcher: Watcher,
    },
    /// A client router has handled this many live events, and has credit for as many more.
    Credit(ShardId, usize),
    /// The store answers with `Page`.
    Page(Box<PageRequest>),
    /// The adapter reports whether a mirror is behind its backend. Without a topic, it reports
    /// whether the backend is unreachable.
    Stale(Option<Name>, bool),
    Lite(Box<LiteCommand>),
    Will(Box<WillCommand>),
    /// A log in memory passes on records to be stored, and the answer that must wait for that.
    StoreDefinitions(Box<(Vec<Record>, Waiter)>),
    /// The adapter returns a command that the store had deferred.
    Resume(Box<Command>),
}

/// A message to a store about one lite topic, which is named by its internal topic.
#[derive(Debug)]
pub(crate) enum LiteCommand {
    Open(Name, ReturnTo),
    /// The store answers with `Entries`, unless the fetch is cancelled while it waits.
    Fetch(LiteFetch),
    Cancel(Name, Consumer),
    /// Unlocks the read position after a fetch. The client was sent the entries up to this offset.
    Unlock(Name, Offset),
    Advance(Name, Offset, ReturnTo),
}

#[derive(Debug)]
pub(crate) struct LiteFetch {
    pub(crate) topic: Name,
    pub(crate) consumer: Consumer,
    pub(crate) reading: ReadMode,
    pub(crate) max: usize,
    pub(crate) deadline: Millis,
}

impl LiteCommand {
    pub(crate) fn internal_topic(&self) -> &Name {
        match self {
            Self::Fetch(LiteFetch { topic, .. })
            | Self::Open(topic, _)
            | Self::Cancel(topic, _)
            | Self::Unlock(topic, _)
            | Self::Advance(topic, ..) => topic,
        }
    }
}

impl Command {
    /// Whether the command adds or settles events. Background work has to keep up only with these.
    pub(crate) fn moves_events(&self) -> bool {
        matches!(
            self,
            Self::Write(Write::Publish { .. } | Write::PublishLite(..) | Write::Mirror(_), _)
                | Self::Ack(..)
                | Self::UpdateDelivery { .. }
        )
    }
}

impl From<LiteCommand> for Command {
    fn from(command: LiteCommand) -> Self {
        Self::Lite(Box::new(command))
    }
}

/// What a feed's cursor says about one log. At least one field is set.
#[derive(Debug)]
pub(crate) struct ResumeFrom {
    pub(crate) position: Option<FeedPosition>,
    pub(crate) topic_offsets: Option<Arc<TopicOffsets>>,
}

/// Where a feed begins in one log.
#[derive(Debug)]
pub(crate) struct FeedStart {
    /// The cursor's position, or the log's head for a feed without a cursor.
    pub(crate) position: Result<FeedPosition, Resync>,
    /// True if the position was found from the cursor's backend offsets, and may lie before them.
    pub(crate) is_early: bool,
    /// In a cluster, the backend offsets of the log's head.
    pub(crate) head: Option<TopicOffsets>,
    /// Why the feed cannot open.
    pub(crate) error: Option<ApiError>,
}

/// A command that may have to wait for the log.
#[derive(Debug)]
pub(crate) enum Write {
    /// A new topic counts against the caller.
    Publish {
        topic: Name,
        events: Events,
        caller: Caller,
        progress: PublishProgress,
    },
    PublishLite(Name, Events, Caller),
    Subscribe(Box<Subscription>, Subscriber),
    Unsubscribe {
        client: Name,
        topics: Option<Topics>,
        caller: Caller,
    },
    Limit(Name, Option<RateLimit>),
    Seek {
        client: Name,
        topics: Topics,
        start: Start,
    },
    RemoveGroup(Box<GroupKey>),
    DeleteTopic(Name),
    ScanDeadLetters(Box<DeadLetterScan>),
    Follow(Name),
    Mirror(Box<MirrorBatch>),
    TakeOwnership(Arc<OwnedGroup>),
    /// It goes to the log of its topic, which checks it and passes it on as [`Write::StoreWill`].
    Will(Box<WillChange>),
    StoreWill(Box<WillChange>),
    MarkStale(Box<StaleScan>),
}

/// The checks that a publish is past.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct PublishProgress {
    /// The sizes of the merged states that it leads to have been worked out.
    pub(crate) is_prepared: bool,
    /// The broker publishes it for a will, so it is no duplicate, whatever its id.
    pub(crate) is_own: bool,
}

impl Write {
    pub(crate) fn publish(topic: Name, events: Events, caller: Caller) -> Self {
        Self::Publish { topic, events, caller, progress: PublishProgress::default() }
    }

    /// The topic to which it appends events that feeds are sent.
    pub(crate) fn appends_to(&self) -> Option<&Name> {
        match self {
            Self::Publish { topic, .. } => Some(topic),
            Self::Mirror(batch) => Some(&batch.internal_topic),
            Self::MarkStale(scan) => Some(&scan.topic),
            _ => None,
        }
    }
}

/// The caller of a subscribe, with its view of the topics.
#[derive(Clone, Debug)]
pub(crate) struct Subscriber {
    /// The id that the subscription gets if it is new.
    pub(crate) id: uuid::Uuid,
    pub(crate) caller: Caller,
    pub(crate) view: Option<View>,
}

/// A consumer's request for deliveries from one log.
#[derive(Debug)]
pub(crate) struct Fetch {
    pub(crate) caller: Caller,
    pub(crate) client: Name,
    pub(crate) consumer: Consumer,
    /// A poll's limit, or [`Self::STREAM_EVENTS_MAX`].
    pub(crate) events_max: usize,
    pub(crate) bytes_max: usize,
    /// True for a poll that already has deliveries from another log.
    pub(crate) has_other_deliveries: bool,
}

impl Fetch {
    /// The `events_max` of a stream, which only `bytes_max` limits. No poll asks for this many, and
    /// the peer protocol has no other way to mark a stream's fetch.
    pub(crate) const STREAM_EVENTS_MAX: usize = usize::MAX;

    pub(crate) fn is_for_stream(&self) -> bool {
        self.events_max == Self::STREAM_EVENTS_MAX
    }
}

/// The result of a [`Fetch`].
#[derive(Debug)]
pub(crate) struct Fetched {
    pub(crate) deliveries: Result<Vec<Delivery>, ApiError>,
    /// True if the log has more deliveries now. Otherwise it sends `Ready` when it has some.
    pub(crate) more: bool,
    /// With `Separate`, a poll fetches no more. With `Alone`, the client has an isolated delivery
    /// from this log, and a stream fetches nothing from the other logs either. `Ready` follows when
    /// that attempt has ended.
    pub(crate) isolation: Isolation,
}

impl Fetched {
    pub(crate) fn nothing() -> Self {
        Self { deliveries: Ok(Vec::new()), more: false, isolation: Isolation::None }
    }
}

/// A message to a client router.
#[derive(Debug)]
pub(crate) enum Notice {
    Answer(RequestId, Result<Answer, ApiError>),
    /// The reply router has registered a request, whose event may now be published. If `to` is
    /// `None`, it refused the request.
    Registered {
        topic: Name,
        sequence: usize,
        to: Option<ReturnTo>,
    },
    Stored(RequestId),
    /// The client router sends this to itself, so that a new consumer starts only after the
    /// messages that are already queued.
    Start(ConsumerId),
    /// The client router sends these two to itself when the rights of a feed's reader or of a
    /// consumer may have changed.
    ReauthorizeFeed(FeedId, Caller),
    ReauthorizeConsumer(ConsumerId, Caller),
    /// It sends this to itself too, since an update may write to the feed's connection.
    UpdateFeed(FeedId, RequestId, Box<FeedUpdate>),
    /// Every client router gets this when a client's first subscription in a log is created, or its
    /// last is removed.
    Presence {
        client: Name,
        log: LogId,
        present: bool,
        owner: Option<Name>,
    },
    Fetched(ConsumerId, LogId, Fetched),
    /// A client has responded to a delivery. The client router forwards this to its other logs.
    ClientResponded {
        client: Name,
        log: LogId,
        age_ms: u64,
    },
    Ready(ConsumerId, LogId),
    /// Every client router gets this for each [`Command::Stale`].
    Stale {
        log: LogId,
        topic: Option<Name>,
        is_stale: bool,
    },
    /// If `locked` is set, that lite topic's read position is locked until a [`LiteCommand::Unlock`].
    Entries {
        poll: ConsumerId,
        locked: Option<Name>,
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
    /// The client router ran out of credit, or snapshots were dropped. The channel gets no events
    /// beyond this position until a feed has caught up.
    Lagged(ChannelId, FeedPosition),
    /// The client router has been sent all its events up to this mark.
    Tail(LogId, Mark),
    Page(Box<Page>),
    Demand(Box<DemandNotice>),
    /// A store needs the present rights of the user who left the will with this id.
    WillLogin {
        log: LogId,
        id: u64,
        login: String,
    },
}

/// A message to a reply router.
#[derive(Debug)]
pub(crate) enum ReplyCommand {
    Register(Box<Registration>),
    /// The result of publishing the event of the request with this serial number.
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

/// What to do with a reply that matches no request on this instance.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum IfUnknown {
    /// In a cluster, offer it to the other instances.
    Search,
    /// It came from another instance, so answer with a count of zero.
    Decline,
    /// Count it as dropped.
    Drop,
}

/// A request that is to wait for its reply.
#[derive(Debug)]
pub(crate) struct Registration {
    pub(crate) correlation: Name,
    pub(crate) topic: Name,
    pub(crate) subject: Box<str>,
    /// The sequence number under which the client router holds the request's event.
    pub(crate) sequence: usize,
    pub(crate) timeout_ms: u64,
    pub(crate) requester: Option<Name>,
    pub(crate) shard: ShardId,
    pub(crate) request_id: RequestId,
}
