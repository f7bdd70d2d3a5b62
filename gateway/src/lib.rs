//! The thread that serves everything which needs HTTP/2, DNS or outgoing calls, so that none of that
//! is on the path of an event. It runs tokio, and to the core it is a shard without logs.
//!
//! The features are [`Service`]s in other crates. Each adds its routes to the shards' route table. A
//! shard reads and authenticates the request, and forwards it here, where its handler gets an
//! [`Exchange`]. Only gRPC has sockets of its own on this thread.
//!
//! | Part | Job |
//! |---|---|
//! | [`Gateway`] | the event loop: takes messages, starts handlers and runs the core |
//! | [`Context`] | what all services share, including the three below |
//! | [`CoreClient`] | the core's requests and polls, as futures |
//! | [`Registry`] | small tables that outlive the process |
//! | [`HttpClient`] | calls to the servers that clients name |

#![forbid(unsafe_code)]

mod config;
mod context;
mod core_client;
mod event_loop;
mod exchange;
mod http_client;
pub mod payload;
mod registry;
mod service;
mod stats;

pub use config::Config;
pub use context::{Context, start_maintenance};
pub use core_client::{CoreClient, DeliveryStream};
pub use event_loop::{Gateway, Input, Mailboxes};
pub use exchange::{Exchange, data_line};
pub use http_client::{Allowlist, HttpClient};
pub use registry::{Registry, Table, has_share};
pub use service::{Routes, Service, Services};
pub use stats::Stats;
