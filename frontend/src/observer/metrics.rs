//! The metrics of one shard. Only that shard writes them, and any thread may read them.

use std::sync::Arc;

use millrace_core::{Metric, Stats, metrics};

use super::Histogram;

metrics! {
    /// What one shard has counted of its connections.
    pub struct Traffic {
        /// Open connections.
        connections: gauge "millrace_connections",
        /// Connections accepted.
        accepted: counter "millrace_connections_accepted_total",
        /// Bytes read from clients, without TLS.
        received_bytes: counter "millrace_received_bytes_total",
        /// Bytes written to clients, without TLS.
        sent_bytes: counter "millrace_sent_bytes_total",
        /// Pieces in which those were handed to sockets. Fewer for each delivery is cheaper.
        sends: counter "millrace_sends_total",
        /// HTTP requests and WebSocket messages received.
        requests: counter "millrace_requests_total",
        /// Requests and messages that were refused.
        refused: counter "millrace_requests_refused_total",
        /// Publishes that were refused, for any reason.
        publishes_refused: counter "millrace_publishes_refused_total",
        /// Refusals for a missing or wrong credential, or for lack of a right.
        denied: counter "millrace_access_denied_total",
        /// Refusals for a tenant's quota.
        over_quota: counter "millrace_quota_refusals_total",
        /// Messages on /events/stream that were neither an ack nor a nack.
        ignored: counter "millrace_stream_messages_ignored_total",
        /// Connections closed for breaking HTTP or WebSocket, or a limit of theirs.
        closed_invalid: counter "millrace_connections_closed_invalid_total",
        /// Connections closed for breaking TLS, or for a handshake that either side refused.
        closed_tls: counter "millrace_connections_closed_tls_total",
        /// Connections closed because they could not be handed their rings, or overwrote the counts in those.
        closed_rings: counter "millrace_connections_closed_rings_total",
        /// Connections closed because a request did not arrive in time, or none came.
        closed_timeout: counter "millrace_connections_closed_timeout_total",
        /// Connections with wills that were closed because they missed their heartbeats.
        closed_silent: counter "millrace_connections_closed_silent_total",
        /// Connections closed because they took no output.
        closed_stalled: counter "millrace_connections_closed_stalled_total",
        /// Connections closed because they held input or output while their user had no memory left.
        closed_overloaded: counter "millrace_connections_closed_overloaded_total",
        /// Spans that were not stored in traces.topic.
        traces_dropped: counter "millrace_traces_dropped_total",
    }
}

/// The label under which a connection is counted.
#[derive(Clone, Copy)]
pub enum Protocol {
    /// Requests and responses.
    Http,
    /// Server-sent events.
    Sse,
    /// Any of the text protocols on WebSocket.
    WebSocket,
    /// The native protocol, by itself or on a WebSocket.
    Native,
    /// The native protocol in shared memory.
    SharedMemory,
}

impl Protocol {
    /// Every label, in the order of the variants.
    pub const ALL: [Self; 5] =
        [Self::Http, Self::Sse, Self::WebSocket, Self::Native, Self::SharedMemory];

    /// The label's text.
    pub fn name(self) -> &'static str {
        ["http", "sse", "websocket", "native", "shared-memory"][self as usize]
    }
}

/// All that one shard counts.
#[derive(Default)]
pub struct ShardMetrics {
    /// The CPU that the shard is pinned to.
    pub cpu: usize,
    /// The counters of its core.
    pub core: Arc<Stats>,
    /// The counters of its connections.
    pub traffic: Traffic,
    /// Open connections, indexed by [`Protocol`].
    pub by_protocol: [Metric; Protocol::ALL.len()],
    /// The time from the turn that reads a publish to its acceptance.
    pub publishes: Histogram,
    /// The time from an event's arrival to its first delivery.
    pub deliveries: Histogram,
    /// The duration of each turn.
    pub turns: Histogram,
}

impl ShardMetrics {
    pub(crate) fn on_open(&self, protocol: Protocol) {
        self.traffic.accepted.add(1);
        self.traffic.connections.add(1);
        self.by_protocol[protocol as usize].add(1);
    }

    pub(crate) fn on_upgrade(&self, from: Protocol, to: Protocol) {
        self.by_protocol[from as usize].subtract(1);
        self.by_protocol[to as usize].add(1);
    }

    pub(crate) fn on_close(&self, protocol: Protocol) {
        self.traffic.connections.subtract(1);
        self.by_protocol[protocol as usize].subtract(1);
    }
}
