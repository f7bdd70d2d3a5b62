//! Health and metrics. Any shard can answer, since it only reads what the others have counted.

use std::io::Write;
use std::sync::Arc;

use millrace_core::{Metric, Stats, metrics};
use millrace_storage_adapters::{self as adapters, Status};

use super::{Reply, Site, write_string};
use crate::logging::DroppedLines;

metrics! {
    /// What one shard has counted of its connections.
    pub(crate) struct Traffic {
        /// Open connections.
        connections: gauge "millrace_connections",
        /// Connections accepted.
        accepted: counter "millrace_connections_accepted_total",
        /// HTTP requests and WebSocket messages received.
        requests: counter "millrace_requests_total",
        /// Requests and messages that were refused.
        refused: counter "millrace_requests_refused_total",
        /// Messages on /events/stream that were neither an ack nor a nack.
        ignored: counter "millrace_stream_messages_ignored_total",
        /// Connections closed for breaking HTTP or WebSocket, or a limit of theirs.
        closed_invalid: counter "millrace_connections_closed_invalid_total",
        /// Connections closed because a request did not arrive in time, or none came.
        closed_timeout: counter "millrace_connections_closed_timeout_total",
        /// Connections closed because they took no output.
        closed_stalled: counter "millrace_connections_closed_stalled_total",
        /// Connections closed because the shard held too much incomplete input.
        closed_overloaded: counter "millrace_connections_closed_overloaded_total",
    }
}

pub(crate) struct Figures {
    pub(crate) shards: Vec<ShardFigures>,
    /// Counted by the accepting thread.
    pub(crate) connections_refused: Metric,
    pub(crate) backend: Arc<Status>,
    dropped_lines: DroppedLines,
}

#[derive(Default)]
pub(crate) struct ShardFigures {
    pub(crate) core: Arc<Stats>,
    pub(crate) traffic: Arc<Traffic>,
}

impl Figures {
    pub(crate) fn new(shards: usize, dropped_lines: DroppedLines) -> Self {
        let shards = (0..shards).map(|_| ShardFigures::default()).collect();
        Self {
            shards,
            connections_refused: Metric::default(),
            backend: Arc::default(),
            dropped_lines,
        }
    }

    pub(crate) fn core_sum(&self, metric: fn(&Stats) -> &Metric) -> u64 {
        self.shards.iter().map(|shard| metric(&shard.core).get()).sum()
    }
}

/// A full disk or an absent backend leaves it up: reads and acks go on, and a restart would not help.
pub(super) fn health(site: &Site) -> Reply {
    let (status, word) = if site.figures.core_sum(|stats| &stats.logs_failed) == 0 {
        (200, "UP")
    } else {
        (503, "DOWN")
    };
    let pending = site.figures.core_sum(|stats| &stats.pending);
    let mut body = format!(r#"{{"status":"{word}","pendingDeliveries":{pending}"#).into_bytes();
    if let Some(kind) = site.settings.backend() {
        let (stats, fault) = (&site.figures.backend.stats, site.figures.backend.fault());
        let (kind, state) = (kind.name(), if stats.up.get() == 1 { "UP" } else { "DOWN" });
        let lag = stats.lag.get() + site.figures.core_sum(|stats| &stats.forward_lag);
        write!(body, r#","backend":{{"type":"{kind}","status":"{state}","lag":{lag}"#)
            .expect("writing to a vector cannot fail");
        if let Some(fault) = fault {
            body.extend_from_slice(br#","error":"#);
            write_string(&mut body, &fault.message);
        }
        body.push(b'}');
    }
    body.push(b'}');
    Reply::json(status, body)
}

pub(super) fn metrics(site: &Site) -> Reply {
    let Site { figures, broker, .. } = site;
    let core = Stats::TABLE
        .iter()
        .map(|&(name, kind, help, metric)| (name, kind, help, figures.core_sum(metric)));
    let traffic = Traffic::TABLE.iter().map(|&(name, kind, help, metric)| {
        (name, kind, help, figures.shards.iter().map(|shard| metric(&shard.traffic).get()).sum())
    });
    let backend = adapters::Stats::TABLE.iter().filter(|_| site.settings.backend().is_some());
    let backend = backend.map(|&(name, kind, help, metric)| {
        (name, kind, help, metric(&figures.backend.stats).get())
    });
    let whole = [
        (
            "millrace_connections_refused_total",
            "counter",
            "Connections refused for lack of descriptors.",
            figures.connections_refused.get(),
        ),
        ("millrace_topics", "gauge", "Topics.", broker.topics() as u64),
        ("millrace_log_bytes", "gauge", "Bytes in all logs.", broker.usage.total()),
        (
            "millrace_log_kept_bytes",
            "gauge",
            "Bytes that are past retention but still needed.",
            broker.usage.kept(),
        ),
        (
            "millrace_log_lines_dropped_total",
            "counter",
            "Log lines dropped because stderr was too slow.",
            figures.dropped_lines.count(),
        ),
    ];
    let mut body = Vec::new();
    for (name, kind, help, value) in core.chain(traffic).chain(backend).chain(whole) {
        writeln!(body, "# HELP {name} {help}\n# TYPE {name} {kind}\n{name} {value}")
            .expect("writing to a vector cannot fail");
    }
    Reply { content_type: "text/plain; version=0.0.4; charset=utf-8", ..Reply::json(200, body) }
}
