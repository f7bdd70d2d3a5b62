//! All that the broker counts. Each number has one writer, and any thread may read them all.

use std::sync::Arc;

use millrace_core::{Metric, Stats};
use millrace_frontend::{Histogram, Protocol, ShardMetrics, Traffic};
use millrace_storage_adapters::Status;

use crate::logging::DroppedLines;

pub(crate) struct Metrics {
    pub(crate) shards: Vec<Arc<ShardMetrics>>,
    /// The durations of each log's syncs, written by that log's sync thread.
    pub(crate) syncs: Arc<[Histogram]>,
    /// Counted by the accepting thread.
    pub(crate) connections_refused: Metric,
    pub(crate) reloads_failed: Metric,
    pub(crate) backend: Arc<Status>,
    pub(crate) multicast: Arc<millrace_multicast::Stats>,
    pub(crate) gateway: Arc<millrace_gateway::Stats>,
    /// The counters of the gateway's shard of the core.
    pub(crate) gateway_core: Arc<Stats>,
    pub(crate) dropped_lines: DroppedLines,
}

impl Metrics {
    pub(crate) fn new(
        cpus: impl Iterator<Item = usize>,
        logs: usize,
        dropped_lines: DroppedLines,
    ) -> Self {
        Self {
            shards: cpus
                .map(|cpu| Arc::new(ShardMetrics { cpu, ..ShardMetrics::default() }))
                .collect(),
            syncs: (0..logs).map(|_| Histogram::default()).collect(),
            connections_refused: Metric::default(),
            reloads_failed: Metric::default(),
            backend: Arc::default(),
            multicast: Arc::default(),
            gateway: Arc::default(),
            gateway_core: Arc::default(),
            dropped_lines,
        }
    }

    pub(crate) fn core_sum(&self, metric: fn(&Stats) -> &Metric) -> u64 {
        let cores = self.shards.iter().map(|shard| &shard.core).chain([&self.gateway_core]);
        cores.map(|core| metric(core).get()).sum()
    }

    pub(crate) fn traffic_sum(&self, metric: fn(&Traffic) -> &Metric) -> u64 {
        self.shards.iter().map(|shard| metric(&shard.traffic).get()).sum()
    }

    pub(crate) fn connections_on(&self, protocol: Protocol) -> u64 {
        self.shards.iter().map(|shard| shard.by_protocol[protocol as usize].get()).sum()
    }
}
