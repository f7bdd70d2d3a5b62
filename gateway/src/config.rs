//! The settings of the gateway and its services.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use millrace_cluster::Instance;

use crate::http_client::Allowlist;

/// The settings, which `docs/configuration.md` explains. They hold a secret, so this is not
/// `Debug`.
#[expect(missing_docs, reason = "the fields repeat the settings")]
pub struct Config {
    /// The local registry's file. Without one, its rows are kept in memory.
    pub registry_path: Option<PathBuf>,
    pub cluster: Option<Arc<Instance>>,
    /// What clients get as `instanceUrl`.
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
    /// The port as it is bound, if the A2A service is on.
    pub a2a_port: Option<u16>,
    pub a2a_needs_credential: bool,
    pub shares_tasks: bool,
    pub task_timeout: Duration,
}
