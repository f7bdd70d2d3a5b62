//! What a client tells its program.

use std::ops::Range;

use millrace_protocol::native::EventKind;

use crate::{Error, Message};

/// Identifies a feed of one client.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FeedId(pub(crate) i64);

/// Identifies a subscription of one client.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SubscriptionId(pub(crate) i64);

/// Identifies a demand of one client.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DemandId(pub(crate) i64);

/// Identifies a call that gets an [`Incoming::Answer`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CommandId(pub(crate) i64);

/// What a delivery is acked by. It ends with its connection, after which the event is delivered again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeliveryTag {
    pub(crate) connection: u32,
    pub(crate) number: u64,
}

/// Something that has happened.
#[derive(Debug)]
#[non_exhaustive]
pub enum Incoming<'a> {
    /// A feed's next event.
    Event(FeedId, EventKind, Message<'a>),
    /// News about a feed itself.
    Feed(FeedId, FeedNotice),
    /// An event of a subscription, which must be acked or nacked.
    Delivery(SubscriptionId, DeliveryTag, Message<'a>),
    /// A subscription is stored, and its deliveries follow. This comes again on each new connection.
    /// After an error, the client has given the subscription up.
    Subscribed(SubscriptionId, Result<(), Error>),
    /// A change in which subjects have readers. After an error, the client has given the demand up.
    Demand(DemandId, Result<DemandChange, Error>),
    /// The outcome of the published events with these numbers. Outcomes come in the order of the numbers.
    Published(Range<u64>, Result<(), Error>),
    /// The outcome of a command.
    Answer(CommandId, Result<Answer<'a>, Error>),
    /// The broker has welcomed the client.
    Connected,
    /// The connection has ended, or a try to make one has failed. The client tries again by itself.
    Disconnected(Error),
}

/// News about a feed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FeedNotice {
    /// The program holds the present. This is the cursor from which the feed would resume.
    Live(String),
    /// What the program holds may be out of date, until the next `Live`: the client has no connection,
    /// or the broker's backend is away.
    Stale,
    /// The program must discard what it holds, for this reason. A snapshot follows.
    Resync(String),
    /// The feed is over.
    Ended(Error),
}

/// A change in who reads a topic. It names a subject or a pattern, which is `>` for all subjects.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DemandChange {
    /// It has readers.
    Wanted(String),
    /// It has none any more, or the client has lost its connection.
    Unwanted(String),
}

/// What the broker has answered to a command. Each kind of command sets some of the fields.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Answer<'a> {
    /// For a request, the reply.
    pub reply: Option<Message<'a>>,
    /// For acks, how many deliveries they have settled.
    pub count: Option<u64>,
    /// The answer as `/ws` gives it.
    pub json: &'a str,
}
