//! The client protocols, as state machines between a [`Transport`] and the core.
//!
//! Each shard has one [`Frontend`]. It is handed the time and the bytes that arrived, starts requests
//! in its core, and writes the answers and events to the transport. It has no socket and no thread,
//! and reads a clock only to measure.
//!
//! | Module | Job |
//! |---|---|
//! | `frontend`, `sink` | pass input to each connection's session, and the core's output back to it |
//! | `session` | one state machine for each protocol |
//! | `api` | what requests mean and how answers look: routes, fields and wire formats |
//! | `connection`, `requests` | credit, and the requests that wait for an answer |
//! | `pacing`, `memory` | each connection's part of a turn, and what it holds of its user's memory |
//! | `auth` | the [`Authenticator`]: who a client is |
//! | `observer` | the [`Observer`]: audit lines, spans and metrics |
//! | `forward` | the messages to and from the gateway |
//!
//! To add a **route**, add a row to a [`RouteTable`], and describe it in `docs/openapi.yaml`, which is
//! where its fields are taken from. A handler that streams from the core returns `Action::Feed` with an
//! `Upgrade`, as those in `api/traffic.rs` do.
//!
//! To add a **protocol**, implement `Session` and name it in `session/any.rs`. Every connection starts
//! as HTTP, so the protocol also needs a route, an `Upgrade` for its handshake, and an `Action` on
//! which `session/http.rs` hands the connection over. It may need a [`Format`] for its events, and a
//! [`Protocol`] under which to be counted.
//!
//! To add a **transport**, implement [`Transport`].

#![forbid(unsafe_code)]

mod api;
mod auth;
mod compression;
mod config;
mod connection;
mod connection_list;
mod fan_out;
mod forward;
mod frontend;
mod json;
mod memory;
mod message;
mod observer;
mod pacing;
mod requests;
mod response;
mod session;
mod sink;
#[cfg(test)]
mod tests;
mod traceparent;
mod transport;
mod wills;

pub use api::{Format, Framing, Route, RouteKind, RouteTable};
pub use auth::{
    Authenticator, CheckDone, Credential, Digest, Grant, Login, LoginAttempt, LoginError,
    PendingCheck, Policy, Principal, Proxies, StoredIdentity, check_tenant, digest_of, split_key,
};
pub use config::{Config, Port};
pub use forward::{GatewayMessage, HttpRequest, ReplyAddress, ResponsePart, Signal};
pub use frontend::Frontend;
pub use message::{FrontendMessage, Notifier, Outgoing};
pub use observer::{
    Actor, AuditLog, Histogram, Observer, Protocol, RequestRecord, ShardMetrics, Tracer, Traffic,
    Trail,
};
pub use response::{ErrorFormat, JSON, Response};
pub use transport::Transport;
