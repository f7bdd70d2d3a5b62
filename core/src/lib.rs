//! Millrace's logic, with no socket, thread or clock.
//!
//! A [`Shard`] is handed requests, messages from other shards, finished disk jobs and the time. It
//! hands back answers and events through an [`Outlet`], messages for other shards, and disk jobs.
//! The broker wires that to rings and threads; the simulator wires it to a seed.
//!
//! Each shard has two halves, which speak only in messages, even on the same core:
//!
//! - its `edge` stands for the clients connected to it: their feeds, polls and streams;
//! - each of its `store`s owns one log, the topics in it, their `cache`, and the `group`s that consume those.
//!
//! In a [`cluster`], one more shard stands for the logs of the other instances.

#![forbid(unsafe_code)]

mod access;
mod backend;
mod broker;
mod budget;
mod cache;
pub mod cluster;
mod codec;
mod config;
mod cursor;
mod delivery;
mod edge;
mod event;
mod feed;
mod fields;
mod filter;
mod frame;
mod frontier;
mod group;
mod ids;
mod leases;
mod listing;
pub mod lite;
mod log_errors;
mod message;
mod name;
mod outlet;
mod pattern;
mod placement;
pub mod relay;
mod request;
mod selection;
mod shard;
mod stats;
mod store;
mod switchboard;
mod time;
mod topics;

pub use access::{Admission, Caller, Quota, Rule, Rules, Tenant, Verb};
pub use backend::{Check, Coverage, MirrorStep, Mirrored, Mirroring, Origin, TailFrom};
pub use broker::Broker;
pub use config::Config;
pub use cursor::{Cursor, FeedCursor};
pub use delivery::{Delivery, DeliveryId};
pub use edge::LitePollId;
pub use event::{
    BATCH_EVENTS_MAX, Draft, Json, Parser, Parts, into_bytes, is_json, is_login, parse_time,
};
pub use feed::{FeedNotice, FeedRequest, Kind, Preface, Resync, Run, StateOptions};
pub use fields::{Fields, missing};
pub use filter::Filter;
pub use frame::{Frame, FrameKind};
pub use frontier::Frontier;
pub use ids::{Conn, ConsumerId, FeedId, LogId, ShardId, Ticket};
pub use listing::{Bookmark, Listed, Listing, Rows, SubscriptionRow, TopicRow};
pub use message::{Deferred, Errand, Message, Publisher};
pub use millrace_protocol::{Code, Refusal};
pub use millrace_wal::{Offset, StoredEvent, Value};
pub use name::Name;
pub use outlet::{Answer, Outlet, Receipt};
pub use pattern::Pattern;
pub use placement::Placement;
pub use request::{Amendment, Mode, Options, RateLimit, Request, Start, Subscription};
pub use selection::Selection;
pub use shard::Shard;
pub use stats::{Metric, Stats};
pub use store::Store;
pub use time::{Millis, Now};
pub use topics::Topics;
