//! The requests of clients, independent of their transport.

use millrace_wal::Offset;
use serde::{Deserialize, Serialize};

use super::group_key::GroupKey;
use crate::lite::{Entry, Lite};
use crate::{DeliveryId, EventBuf, EventRefs, Events, Filter, Listing, MirrorUpdate, Name, Topics};

/// A request that gets exactly one [`Answer`](crate::Answer) or error.
#[derive(Debug)]
#[expect(missing_docs, reason = "the fields are those of the API")]
pub enum Request {
    /// Stores all of the events or none. There is at least one event.
    Publish { topic: Name, events: Events },
    /// Leaves an event, to be published when its connection has ended.
    Will(Name, Box<Will>),
    /// Removes a connection's wills for a topic. The answer is their number.
    WithdrawWills(Name, WillOwner),
    /// Appends to a lite topic.
    PublishLite(Box<(Lite, Entry)>),
    /// Prepares a lite topic for writing and reading. The answer has the offset of its newest
    /// entry.
    OpenLite(Lite),
    /// Moves a lite topic's position past this entry, after a peek.
    AdvanceLite(Lite, Offset),
    /// Creates or updates a subscription.
    Subscribe(Box<Subscription>),
    /// Removes one subscription of a client, or all.
    Unsubscribe { client: Name, topics: Option<Topics> },
    /// Settles deliveries.
    Ack(Vec<DeliveryId>),
    /// Nacks or extends a delivery. With `attempt`, it is refused if another attempt has begun.
    UpdateDelivery { id: DeliveryId, attempt: Option<u32>, update: DeliveryUpdate },
    /// Publishes an event and waits for the reply to it.
    RequestReply { topic: Name, event: EventBuf, timeout_ms: u64 },
    /// Passes a reply to the request that waits for it.
    Reply { correlation: Name, event: EventBuf },
    /// Reads some events of a topic by their offsets.
    Read(Box<TopicRead>),
    /// Lists a topic's unreplayed dead letters, starting after the offset `after`.
    BrowseDeadLetters { topic: Name, after: Offset, max: usize },
    /// Sends a topic's dead letters back to the groups that failed them.
    ReplayDeadLetters { topic: Name, max: usize },
    /// Lists topics, rate limits or subscriptions.
    List(Box<Listing>),
    /// Sets a topic's rate limit, or removes it. The answer is a count of one if the topic had a
    /// limit.
    Limit { topic: Name, limit: Option<RateLimit> },
    /// Moves a subscription, and with it its group. The answer is a count of zero if there is none.
    Seek { client: Name, topics: Topics, start: Start },
    /// Removes a group with its members and its backlog. The answer is a count of zero if there is none.
    RemoveGroup(GroupKey),
    /// Deletes a topic. The answer is a count of zero if there is none.
    DeleteTopic(Name),
    /// Replaces the access rules that all instances of a cluster share.
    ShareRules(String),
    /// The adapter starts mirroring a backend's topic before its first use.
    Follow(Name),
    /// The adapter stores what a tail has read. The answer comes when the tail may continue.
    Mirror(Box<MirrorUpdate>),
}

impl Request {
    /// The topic and the events of a request that stores any.
    pub fn events(&self) -> Option<(&Name, EventRefs<'_>)> {
        match self {
            Self::Publish { topic, events } => Some((topic, events.iter())),
            Self::RequestReply { topic, event, .. } => Some((topic, event.into())),
            Self::Will(topic, will) => Some((topic, (&will.event).into())),
            Self::PublishLite(it) => Some((it.0.parent(), it.1.event.as_slice().into())),
            _ => None,
        }
    }

    /// The memory of a request with this event while it waits for its reply.
    pub fn waiting_bytes(event: &EventBuf) -> usize {
        1000 + event.subject().len()
    }

    pub(crate) fn repaired_events(&self) -> usize {
        match self {
            Self::Publish { events, .. } => events.repaired(),
            Self::RequestReply { event, .. } | Self::Reply { event, .. } => {
                event.is_repaired().into()
            }
            Self::PublishLite(it) => it.1.event.as_ref().is_some_and(EventBuf::is_repaired).into(),
            Self::Mirror(it) => it.events.iter().filter(|(event, _)| event.is_repaired()).count(),
            _ => 0,
        }
    }
}

/// An event that is published when its publisher is gone.
#[derive(Debug)]
pub struct Will {
    /// The connection that leaves it.
    pub owner: WillOwner,
    /// The event. With the user and the topic, its `source` and `subject` identify the publisher.
    pub event: EventBuf,
    /// Whether the snapshots that have the event's `source` are then marked as stale.
    pub marks_stale: bool,
    /// What [`ClientSink::restore_login`](crate::ClientSink::restore_login) is given after a restart.
    pub login: String,
}

/// Tells a connection from all others of this run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct WillOwner(pub u128);

/// Which events of a topic to read.
#[derive(Debug)]
pub struct TopicRead {
    /// The topic.
    pub topic: Name,
    /// The offset of the first event.
    pub from: Offset,
    /// The most events. With zero, the answer only says where the topic ends.
    pub events_max: usize,
    /// The answer ends with the event that reaches so many bytes of the log.
    pub bytes_max: usize,
}

/// A client's response to a delivery attempt, other than an ack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeliveryUpdate {
    /// A nack that asks for redelivery.
    Retry {
        /// The event is not redelivered before this time has passed.
        delay_ms: u64,
    },
    /// A nack that turns the event into a dead letter.
    Reject,
    /// The client needs more time for the attempt.
    Extend {
        /// The new timeout, from now. The default is the group's ack timeout.
        timeout_ms: Option<u64>,
    },
}

impl DeliveryUpdate {
    /// Converts the fields of a nack request.
    pub fn of_nack(delay_ms: u64, requeue: bool) -> Self {
        if requeue { Self::Retry { delay_ms } } else { Self::Reject }
    }
}

/// The parameters of a subscription.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Subscription {
    /// The subscriber's `clientId`.
    pub client: Name,
    /// The topic or pattern to subscribe to.
    pub topics: Topics,
    /// Restricts the subscription to matching events.
    pub filter: Option<Filter>,
    /// How events are shared among subscribers.
    pub mode: Mode,
    /// The queue group to join, under `LoadBalance`.
    pub group: String,
    /// Where the group starts, if it is new.
    pub start: Option<Start>,
    /// The options, on which all members of a group must agree.
    pub options: Options,
}

/// Which subscribers receive an event. The numbers are stored in the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mode {
    /// Every subscriber.
    Broadcast = 0,
    /// Every subscriber whose filter matches.
    Multicast = 1,
    /// One member of each queue group.
    LoadBalance = 2,
}

impl Mode {
    pub(crate) fn of(stored: u8) -> Self {
        [Self::Multicast, Self::LoadBalance]
            .into_iter()
            .find(|it| *it as u8 == stored)
            .unwrap_or(Self::Broadcast)
    }
}

/// A token bucket, from which each event takes one token.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct RateLimit {
    /// The burst size. Zero blocks the topic.
    pub capacity: u64,
    /// The tokens that are added each second.
    pub rate: f64,
}

/// The first event of a new subscription.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Start {
    /// The oldest event that is retained.
    Earliest,
    /// The next event to be published.
    Latest,
    /// The event with this offset, or the oldest retained event after it.
    Offset(#[serde(with = "OffsetCodec")] Offset),
    /// The first event that arrived at or after this Unix time in milliseconds.
    Time(u64),
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Offset")]
struct OffsetCodec(u64);

/// A subscription's own limits. `None` follows the broker's settings, also when they change.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Options {
    /// One member gets everything, in order.
    pub exclusive: bool,
    /// A key never has two events in flight.
    #[serde(default)]
    pub ordered: bool,
    /// A full backlog drops its oldest events instead of refusing new ones.
    pub drop_oldest: bool,
    /// Events past their `emttl` are skipped.
    pub respect_ttl: Option<bool>,
    /// How long a delivery may stay unacknowledged.
    pub ack_timeout_ms: Option<u32>,
    /// The most attempts for one event. Zero means unlimited.
    pub attempts_max: Option<u32>,
    /// The most unacknowledged deliveries for each member.
    pub inflight_max: Option<u32>,
    /// The largest backlog, in bytes of JSON.
    pub backlog_bytes_max: Option<u64>,
}
