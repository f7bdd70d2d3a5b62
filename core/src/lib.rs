//! Millrace's logic, with no socket, thread or clock.
//!
//! A [`Shard`] is handed requests, messages from other shards, finished disk jobs and the time. It
//! hands back answers and events through an [`ClientSink`], messages for other shards, and disk jobs.
//! The broker wires that to rings and threads; the simulator wires it to a seed.
//!
//! Each shard has two halves, which speak only in messages, even on the same core:
//!
//! - its `client_router` stands for the clients connected to it: their feeds, polls and streams;
//! - each of its `store`s owns one log, the topics in it, their `cache`, and the `group`s that consume those.
//!
//! In a [`cluster`], one more shard stands for the logs of the other instances.

#![forbid(unsafe_code)]

mod access;
mod backend;
mod broker;
mod budget;
mod cache;
mod client_router;
mod client_sink;
pub mod cluster;
mod codec;
mod config;
mod cursor;
mod delivery;
mod event;
mod feed;
mod fields;
mod filter;
mod frame;
mod group;
mod ids;
mod leases;
mod listing;
pub mod lite;
mod log_errors;
mod message;
mod name;
mod partition_offsets;
mod pattern;
mod placement;
pub mod relay;
mod reply_router;
mod request;
mod selection;
mod shard;
mod stats;
mod store;
mod time;
mod timers;
mod topics;

pub use access::{Admission, Caller, Quota, Rule, Rules, Tenant, Verb};
pub use backend::{BackendOffset, Check, Coverage, MirrorStep, MirrorUpdate, Mirroring, TailFrom};
pub use broker::Broker;
pub use client_router::LitePollId;
pub use client_sink::{Answer, ClientSink, Receipt};
pub use config::Config;
pub use cursor::{Cursor, FeedCursor};
pub use delivery::{Delivery, DeliveryId};
pub use event::{
    BATCH_EVENTS_MAX, EventBuf, Json, Parser, Parts, into_bytes, is_json, is_login, parse_time,
};
pub use feed::{
    EventBatch, FeedNotice, FeedRequest, InitialKind, InitialState, Resync, StateOptions,
};
pub use fields::{Fields, missing};
pub use filter::Filter;
pub use frame::{Frame, FrameKind};
pub use ids::{ConnectionId, ConsumerId, FeedId, LogId, RequestId, ShardId};
pub use listing::{ListKind, Listing, PageToken, Rows, SubscriptionRow, TopicRow};
pub use message::{BackendRequest, Deferred, Message, Publisher};
pub use millrace_protocol::{ApiError, ErrorCode};
pub use millrace_wal::{Offset, StoredEvent, Value};
pub use name::Name;
pub use partition_offsets::PartitionOffsets;
pub use pattern::Pattern;
pub use placement::Placement;
pub use request::{DeliveryUpdate, Mode, Options, RateLimit, Request, Start, Subscription};
pub use selection::Selection;
pub use shard::Shard;
pub use stats::{Metric, Stats};
pub use store::Store;
pub use time::{Millis, Now};
pub use topics::Topics;
