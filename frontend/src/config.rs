//! The settings that the front end goes by.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use ipnet::IpNet;
use millrace_core::Broker;

/// What is the same for every request. `docs/configuration.md` explains the settings.
///
/// It holds tokens, so it is not `Debug`.
#[expect(missing_docs, reason = "the fields repeat the settings")]
pub struct Config {
    pub broker: Arc<Broker>,
    /// How many shards have connections.
    pub shards: usize,
    pub context_path: String,
    /// What subscribers get as `instanceUrl`. It may be empty.
    pub advertised_url: String,
    pub has_tls: bool,
    pub is_bound_to_loopback: bool,
    pub admin_token: Option<String>,
    pub a2a_token: Option<String>,
    pub cors_origins: Vec<String>,
    pub trusted_proxies: Vec<IpNet>,
    pub publish_allow_from: Vec<IpNet>,
    /// A reload may change it.
    pub connection_feeds_max: AtomicUsize,
    pub ws_compression: bool,
    pub request_timeout: Duration,
    pub idle_timeout: Duration,
    pub keepalive_interval: Duration,
    pub stall_timeout: Duration,
    /// Says whether the cluster has shared access rules at this moment.
    pub has_shared_rules: Box<dyn Fn() -> bool + Send + Sync>,
}

impl Config {
    /// The longest message of a WebSocket, and the longest native frame. It is well above the limit for
    /// an event, so that one which is too large gets an error that says so.
    pub(crate) fn message_bytes_max(&self) -> usize {
        2 * self.event_bytes_max().max(1 << 20)
    }

    pub(crate) fn event_bytes_max(&self) -> usize {
        self.broker.config.event_bytes_max
    }
}

/// The kind of listener that a connection arrived on, which decides its routes and its login.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Port {
    /// For publishers and subscribers.
    Traffic,
    /// For operators and monitoring.
    Admin,
    /// For clients of the A2A service.
    A2a,
}
