//! Millrace's logic, with no socket, thread or clock.
//!
//! A [`Shard`] is given requests, messages from other shards, finished disk jobs and the time. It
//! returns answers and events through a [`ClientSink`], messages for other shards, and disk jobs.
//! The broker connects that to rings and threads, and the simulator to a seeded scheduler.
//!
//! The parts of a shard communicate only through the types in `message`, even on the same core:
//!
//! - its `client_router` stands for the clients connected to it: their feeds, polls and streams;
//! - each of its `store`s owns one log, the topics in it, their `cache`, and the `group`s that
//!   consume them;
//! - its `reply_router` matches replies to the requests that wait for them.
//!
//! In a [`cluster`], the [`relay`] is one more shard, which stands for the logs of other instances.
//!
//! The other modules define what those parts share. `api`, `feed` and [`lite`] have what clients
//! request and receive, and `backend` has what the stores exchange with the adapter. `names` and
//! `filter` select topics and events, and `access` decides who may use them.

#![forbid(unsafe_code)]

mod access;
mod accounts;
mod api;
mod backend;
mod broker;
mod budget;
mod cache;
mod client_router;
mod client_sink;
pub mod cluster;
mod config;
mod demand;
mod event;
mod fair_queue;
mod feed;
mod filter;
mod group;
mod ids;
mod leases;
pub mod lite;
mod log_errors;
mod log_set;
mod message;
mod names;
mod payload;
mod placement;
mod policy;
mod policy_change;
mod policy_value;
mod refusals;
pub mod relay;
mod reply_router;
mod serde_text;
mod sets;
mod shard;
mod stats;
mod store;
mod tables;
mod time;
mod timers;
mod work;

pub use access::{Caller, ConnectionPermit, Quota, Rule, Rules, Tenant, Verb};
pub use accounts::{Account, Accounts, Charge, Resource};
pub use api::{
    Delivery, DeliveryId, DeliveryUpdate, Fields, ListKind, Listing, Mode, Options, PageToken,
    RateLimit, Request, Rows, Start, Subscription, SubscriptionRow, TopicRead, TopicRow, Will,
    WillOwner, missing,
};
pub use backend::{
    BackendOffset, Check, Coverage, MirrorStep, MirrorUpdate, Mirroring, PartitionOffsets,
    TailFrom, mark_for_snapshot, mark_late,
};
pub use broker::Broker;
pub use client_router::LitePollId;
pub use client_sink::{Answer, ClientSink, Receipt, TopicPage};
pub use config::{Config, SnapshotMode};
pub use feed::{
    Cursor, EventBatch, EventOptions, FeedCursor, FeedNotice, FeedRequest, FeedUpdate, FieldNames,
    InitialKind, InitialState, ListChange, Resync, StateOptions,
};
pub use filter::{Filter, Selection};
pub use ids::{ConnectionId, ConsumerId, FeedId, LogId, RequestId, ShardId};
pub use log_set::{LogSet, SetUsage};
pub use message::{BackendRequest, Deferred, Message, Publisher};
pub use millrace_event::{
    Attribute, AttributeSet, BATCH_EVENTS_MAX, BatchReader, Data, Encoding, EventBuf, EventRef,
    EventRefs, Events, Frame, FrameKind, Json, Numbering, Parser, Parts, Value, into_bytes,
    is_json, is_login, parse_time,
};
pub use millrace_protocol::{ApiError, ErrorCode};
pub use millrace_wal::{Offset, StoredEvent};
pub use names::{Name, Pattern, SubjectList, Topics};
pub use payload::{PayloadLimit, PayloadLimits, PayloadWriter};
pub use placement::Placement;
pub use policy::{POLICIES_MAX, Policies, Policy, Scope};
pub use policy_change::{ChangeReport, ChangeStep};
pub use policy_value::PolicyValue;
pub use refusals::{Refusal, Refusals};
pub use sets::{SETS_MAX, SetId, Sets};
pub use shard::Shard;
pub use stats::{Metric, Stats};
pub use store::{MoveError, PatternGroups, Store, move_topics, restore_definitions};
pub use time::{Millis, Now};
pub use work::{LOOKUP_WORK, SEND_WORK, SLICE_WORK, Slice, Step};
