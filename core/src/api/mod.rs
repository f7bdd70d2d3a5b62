//! What clients request and receive, independent of any protocol. Feeds and lite topics have modules
//! of their own.

mod delivery;
mod fields;
mod group_key;
mod listing;
mod request;

pub(crate) use self::delivery::DeliveredEvent;
pub use self::delivery::{Delivery, DeliveryId};
pub use self::fields::{Fields, missing};
pub use self::group_key::{GroupKey, GroupName};
pub use self::listing::{ListKind, Listing, PageToken, Rows, SubscriptionRow, TopicRow};
pub use self::request::{
    DeliveryUpdate, Mode, Options, RateLimit, Request, Start, Subscription, TopicRead, Will,
    WillOwner,
};
