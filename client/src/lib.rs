#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

#[cfg(feature = "tokio")]
mod asynchronous;
mod dial;
mod error;
mod event;
mod incoming;
mod line;
mod message;
mod options;
mod polling;
mod session;
mod stream;

pub use millrace_protocol::mold::Session as LineSession;
pub use millrace_protocol::native::{AttributeList, AttributeListBuf, Cursor, EventKind};
pub use millrace_protocol::{Data, Encoding, Value};

#[cfg(feature = "tokio")]
pub use self::asynchronous::{
    Client, Delivery, Demand, Feed, FeedItem, Pending, Subscription, Will,
};
pub use self::dial::{ConnectOptions, Tls};
pub use self::error::Error;
pub use self::event::{Event, Template};
pub use self::incoming::{
    Answer, CommandId, DeliveryTag, DemandChange, DemandId, FeedId, FeedNotice, Incoming,
    SubscriptionId,
};
pub use self::line::{LineClient, LineItem, LineOptions, LineStart, Sequenced, Sequencer};
pub use self::message::{Message, OwnedMessage};
pub use self::options::{FeedOptions, FeedUpdate, Mode, Nack, SubscribeOptions, WillOptions};
pub use self::polling::{PollingClient, Wait};
pub use self::session::{Sender, Session};
