//! What the broker counts. Each number has one writer, and any thread may read them all.

mod histogram;
mod periodic;
mod reading;

use std::sync::Arc;

use millrace_bridges::eventmesh;
use millrace_core::{Metric, Stats, metrics};
use millrace_storage_adapters::Status;

pub(crate) use self::histogram::Histogram;
pub(crate) use self::periodic::report_periodically;
pub(crate) use self::reading::{prometheus_text, read};
use crate::logging::DroppedLines;

metrics! {
    /// What one shard has counted of its connections.
    pub(crate) struct Traffic {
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
        /// Connections closed because a request did not arrive in time, or none came.
        closed_timeout: counter "millrace_connections_closed_timeout_total",
        /// Connections closed because they took no output.
        closed_stalled: counter "millrace_connections_closed_stalled_total",
        /// Connections closed because the shard held too much incomplete input.
        closed_overloaded: counter "millrace_connections_closed_overloaded_total",
        /// Spans that were not stored in traces.topic.
        traces_dropped: counter "millrace_traces_dropped_total",
    }
}

/// What a connection speaks.
#[derive(Clone, Copy)]
pub(crate) enum Wire {
    Http,
    Sse,
    WebSocket,
}

impl Wire {
    pub(crate) const ALL: [Self; 3] = [Self::Http, Self::Sse, Self::WebSocket];

    pub(crate) fn name(self) -> &'static str {
        ["http", "sse", "websocket"][self as usize]
    }
}

pub(crate) struct Figures {
    pub(crate) shards: Vec<Arc<ShardFigures>>,
    /// For each log, by its thread that syncs.
    pub(crate) syncs: Arc<[Histogram]>,
    /// Counted by the accepting thread.
    pub(crate) connections_refused: Metric,
    pub(crate) reloads_failed: Metric,
    pub(crate) backend: Arc<Status>,
    pub(crate) bridge: Arc<eventmesh::Stats>,
    /// Those of the bridge's share of the core.
    pub(crate) bridge_core: Arc<Stats>,
    dropped_lines: DroppedLines,
}

#[derive(Default)]
pub(crate) struct ShardFigures {
    /// The CPU that it is pinned to.
    pub(crate) cpu: usize,
    pub(crate) core: Arc<Stats>,
    pub(crate) traffic: Traffic,
    pub(crate) by_wire: [Metric; Wire::ALL.len()],
    pub(crate) publishes: Histogram,
    pub(crate) deliveries: Histogram,
    pub(crate) turns: Histogram,
}

impl Figures {
    pub(crate) fn new(
        cpus: impl Iterator<Item = usize>,
        logs: usize,
        dropped_lines: DroppedLines,
    ) -> Self {
        Self {
            shards: cpus
                .map(|cpu| Arc::new(ShardFigures { cpu, ..ShardFigures::default() }))
                .collect(),
            syncs: (0..logs).map(|_| Histogram::default()).collect(),
            connections_refused: Metric::default(),
            reloads_failed: Metric::default(),
            backend: Arc::default(),
            bridge: Arc::default(),
            bridge_core: Arc::default(),
            dropped_lines,
        }
    }

    pub(crate) fn core_sum(&self, metric: fn(&Stats) -> &Metric) -> u64 {
        let cores = self.shards.iter().map(|shard| &shard.core).chain([&self.bridge_core]);
        cores.map(|core| metric(core).get()).sum()
    }

    fn traffic_sum(&self, metric: fn(&Traffic) -> &Metric) -> u64 {
        self.shards.iter().map(|shard| metric(&shard.traffic).get()).sum()
    }

    fn connections_on(&self, wire: Wire) -> u64 {
        self.shards.iter().map(|shard| shard.by_wire[wire as usize].get()).sum()
    }
}
