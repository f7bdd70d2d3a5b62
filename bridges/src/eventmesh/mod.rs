//! EventMesh's other protocols. They all run on one thread, the *bridge*, which to the core is a
//! shard without logs and a client like any other.
//!
//! The shards read every HTTP request and pass it through their gate. One for an [`Endpoint`] then
//! comes here as a *visit*, and its answer goes back as [`Utterance`]s. Only gRPC has sockets here.
//!
//! | Part | Its job |
//! |---|---|
//! | `pump`, `endpoint` | take the mail, and hand each visit to its service |
//! | `agents`, `a2a`, `legacy`, `grpc`, `connectors` | the services |
//! | `subscribers` | the old clients' subscriptions, and the pushes to their webhooks |
//! | `common`, `visit` | what every service has at hand |
//! | `link`, `registry`, `outbound` | the ways to the core, to stored rows, and to other servers |

mod a2a;
mod agents;
mod common;
mod connectors;
mod endpoint;
mod failure;
#[cfg(feature = "grpc")]
mod grpc;
mod host;
mod legacy;
mod link;
mod outbound;
mod payload;
mod pump;
mod registry;
mod subscribers;
mod visit;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use millrace_core::metrics;

pub use self::endpoint::Endpoint;
pub use self::failure::{Dialect, Failure, Response, RetCode};
pub use self::host::{Arrival, Badge, Gate, Grant, Lines, Proof, Visitor};
pub use self::outbound::Allowlist;
pub use self::pump::Bridge;
pub use self::visit::{Inquiry, ReturnAddress, Signal, Utterance};
use millrace_cluster::Instance;

/// What the bridge goes by. `docs/configuration.md` explains each setting. Not `Debug`.
#[expect(missing_docs, reason = "the fields repeat the settings")]
pub struct Config {
    /// Without one, rows are kept in memory.
    pub registry_path: Option<PathBuf>,
    pub cluster: Option<Arc<Instance>>,
    /// What clients are told as `instanceUrl`.
    pub url: String,
    pub has_tls: bool,
    pub context_path: String,
    pub request_timeout: Duration,
    pub idle_timeout: Duration,
    pub allowed: Allowlist,
    pub webhook_secret: Option<String>,
    pub webhook_timeout: Duration,
    pub webhook_retry_interval: Duration,
    pub agent_liveness: Duration,
    pub session_idle_expiry: Duration,
    pub grpc_idle_expiry: Duration,
    pub worker_liveness: Duration,
    pub serves_workers_on_traffic_port: bool,
    /// As it is bound, if the gateway is on.
    pub a2a_port: Option<u16>,
    pub a2a_needs_credential: bool,
    pub shares_tasks: bool,
    pub task_timeout: Duration,
}

metrics! {
    /// The figures of the bridge.
    pub struct Stats {
        /// Registered agents.
        agents: gauge "millrace_agents",
        /// Agents removed for being silent.
        agents_expired: counter "millrace_agents_expired_total",
        /// Open sessions.
        sessions: gauge "millrace_sessions",
        /// Sessions removed for being idle.
        sessions_expired: counter "millrace_sessions_expired_total",
        /// Turns that ended before their agent's last chunk.
        turns_unfinished: counter "millrace_turns_unfinished_total",
        /// Chunks that a turn passed over, since another user than its agent's had written them.
        chunks_ignored: counter "millrace_chunks_ignored_total",
        /// A2A tasks that are kept.
        tasks: gauge "millrace_tasks",
        /// Tasks that failed for lack of a response.
        tasks_timed_out: counter "millrace_tasks_timed_out_total",
        /// Finished tasks that were dropped early, for lack of room.
        tasks_evicted: counter "millrace_tasks_evicted_total",
        /// Replies to tasks that were unknown or finished.
        task_replies_ignored: counter "millrace_task_replies_ignored_total",
        /// Progress reports that a slow stream passed over.
        task_progress_dropped: counter "millrace_task_progress_dropped_total",
        /// Webhooks and gRPC subscribers.
        subscribers: gauge "millrace_legacy_subscribers",
        /// Those that were removed for being silent, or for having no subscription left.
        subscribers_expired: counter "millrace_legacy_subscribers_expired_total",
        /// Events that a webhook took.
        pushes: counter "millrace_webhook_pushes_total",
        /// Attempts that it did not.
        pushes_failed: counter "millrace_webhook_pushes_failed_total",
        /// Addresses refused because of millrace.webhook.allow.
        calls_refused: counter "millrace_webhook_refused_total",
        /// Calls over gRPC.
        grpc_calls: counter "millrace_grpc_calls_total",
        /// Those that were refused, and messages on streams that were.
        grpc_refused: counter "millrace_grpc_refused_total",
        /// Connector definitions.
        connectors: gauge "millrace_connectors",
        /// Live connector workers.
        workers: gauge "millrace_connector_workers",
        /// Calls to start or stop a connector that failed.
        worker_calls_failed: counter "millrace_connector_calls_failed_total",
    }
}
