//! What clients ask for, whatever the transport.

use millrace_wal::Offset;
use serde::{Deserialize, Serialize};

use crate::codec::OffsetCodec;
use crate::lite::{Entry, Lite};
use crate::{DeliveryId, EventBuf, Filter, Listing, MirrorUpdate, Name, Topics};

/// A request that gets exactly one [`Answer`](crate::Answer) or refusal.
#[derive(Debug)]
#[expect(missing_docs, reason = "the fields are those of the API")]
pub enum Request {
    /// Stores all of the events or none. There is at least one.
    Publish { topic: Name, events: Vec<EventBuf> },
    /// Appends to a lite topic.
    PublishLite(Box<(Lite, Entry)>),
    /// Makes ready to write and read a lite topic. The answer has the offset of its newest entry.
    OpenLite(Lite),
    /// Moves a lite topic's position past this entry, after a peek.
    PassLite(Lite, Offset),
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
    /// Hands a reply to the request that waits for it.
    Reply { correlation: Name, event: EventBuf },
    /// Lists a topic's dead letters that were not replayed, from the one beyond `after`.
    BrowseLetters { topic: Name, after: Offset, max: usize },
    /// Sends a topic's dead letters back to the groups that failed them.
    ReplayLetters { topic: Name, max: usize },
    /// Lists topics, rate limits or subscriptions.
    List(Box<Listing>),
    /// Sets a topic's rate limit, or removes it. The answer counts the limits that it had.
    Limit { topic: Name, limit: Option<RateLimit> },
    /// Moves a subscription, and with it its group. The answer is a count of zero if there is none.
    Seek { client: Name, topics: Topics, start: Start },
    /// Deletes a topic. The answer is a count of zero if there is none.
    DeleteTopic(Name),
    /// Replaces the access rules that all instances of a cluster share.
    ShareRules(String),
    /// From the adapter: starts mirroring a backend's topic before its first use.
    Follow(Name),
    /// From the adapter: stores what a tail has brought. It is answered when the tail may go on.
    Mirror(Box<MirrorUpdate>),
}

impl Request {
    /// The topic and the events of a request that stores any.
    pub fn events(&self) -> Option<(&Name, &[EventBuf])> {
        match self {
            Self::Publish { topic, events } => Some((topic, events)),
            Self::RequestReply { topic, event, .. } => Some((topic, std::slice::from_ref(event))),
            Self::PublishLite(it) => Some((it.0.parent(), it.1.event.as_slice())),
            _ => None,
        }
    }

    pub(crate) fn repaired_events(&self) -> usize {
        match self {
            Self::Reply { event, .. } => event.is_repaired().into(),
            Self::Mirror(it) => it.events.iter().filter(|(event, _)| event.is_repaired()).count(),
            _ => {
                self.events().map_or(0, |(_, all)| all.iter().filter(|it| it.is_repaired()).count())
            }
        }
    }
}

/// What a client says of an attempt, other than that the event is done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeliveryUpdate {
    /// A nack: the event is to come again.
    Retry {
        /// Not before this time has passed.
        delay_ms: u64,
    },
    /// A nack that makes it a dead letter.
    Reject,
    /// The client is still at work on it.
    Extend {
        /// How long it may take from now. By default, that is the group's ack timeout.
        timeout_ms: Option<u64>,
    },
}

impl DeliveryUpdate {
    /// What the fields of a nack ask for.
    pub fn of_nack(delay_ms: u64, requeue: bool) -> Self {
        if requeue { Self::Retry { delay_ms } } else { Self::Reject }
    }
}

/// What a client wants of a topic.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Subscription {
    /// Who subscribes.
    pub client: Name,
    /// To what.
    pub topics: Topics,
    /// Which of their events.
    pub filter: Option<Filter>,
    /// How events are shared.
    pub mode: Mode,
    /// Which pool to join, under `LoadBalance`.
    pub group: String,
    /// Where a new position starts.
    pub start: Option<Start>,
    /// What all members of a group must agree on.
    pub options: Options,
}

/// Who gets an event. The numbers are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mode {
    /// Each subscriber.
    Broadcast = 0,
    /// Each subscriber whose filter matches.
    Multicast = 1,
    /// One member of each group.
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

/// A token bucket, of which each event takes one.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct RateLimit {
    /// The burst. Zero blocks the topic.
    pub capacity: u64,
    /// The refill, in each second.
    pub rate: f64,
}

/// The first event of a new subscription.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Start {
    /// The oldest that is held.
    Earliest,
    /// The next to be published.
    Latest,
    /// The one with this offset, or the oldest held beyond it.
    Offset(#[serde(with = "OffsetCodec")] Offset),
    /// The first that arrived at this Unix time in milliseconds, or later.
    Time(u64),
}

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
    /// Zero is unlimited.
    pub attempts_max: Option<u32>,
    /// For each member.
    pub inflight_max: Option<u32>,
    /// In JSON bytes.
    pub backlog_bytes_max: Option<u64>,
}
