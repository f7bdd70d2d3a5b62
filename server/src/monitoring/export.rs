//! Collects all metrics, and formats them for Prometheus. Only the topics that refuse publishes
//! have labels that come from clients, and their number is limited.

use std::fmt::Write;
use std::sync::Arc;

use millrace_cluster as cluster;
use millrace_core::{Accounts, Resource, Stats};
use millrace_frontend::{Histogram, Protocol, ShardMetrics, Traffic};
use millrace_storage_adapters as adapters;
use millrace_telemetry::{Attributes, ExportSender, Metric, Samples};

use super::refusals;
use crate::state::ServerState;

const RESOURCES: [(&str, Resource); 3] = [
    ("memory", Resource::Memory),
    ("topics", Resource::Topics),
    ("subscriptions", Resource::Subscriptions),
];

pub(crate) fn collect(state: &ServerState) -> Vec<Metric> {
    let ServerState { metrics, broker, .. } = state;
    let core =
        Stats::TABLE.iter().map(|&(name, kind, help, of)| (name, kind, help, metrics.core_sum(of)));
    let traffic = Traffic::TABLE
        .iter()
        .map(|&(name, kind, help, of)| (name, kind, help, metrics.traffic_sum(of)));
    let backend = adapters::Stats::TABLE.iter().filter(|_| state.settings.backend().is_some());
    let backend =
        backend.map(|&(name, kind, help, of)| (name, kind, help, of(&metrics.backend.stats).get()));
    let gateway = millrace_gateway::Stats::TABLE
        .iter()
        .map(|&(name, kind, help, of)| (name, kind, help, of(&metrics.gateway).get()));
    let multicast = millrace_multicast::Stats::TABLE
        .iter()
        .map(|&(name, kind, help, of)| (name, kind, help, of(&metrics.multicast).get()));
    let cluster = state.cluster.iter().flat_map(|status| {
        cluster::Stats::TABLE
            .iter()
            .map(|&(name, kind, help, of)| (name, kind, help, of(&status.stats).get()))
    });
    #[rustfmt::skip]
    let whole = [
        ("millrace_topics", "gauge", "Topics.", broker.topics() as u64),
        ("millrace_memory_max_bytes", "gauge", "The value of millrace.memory.max.", state.limits.memory_max()),
        ("millrace_log_bytes", "gauge", "Bytes in all logs.", broker.log_bytes()),
        ("millrace_log_kept_bytes", "gauge", "Bytes that retention has kept of the segments that it removed.", broker.kept_bytes()),
        ("millrace_connections_refused_total", "counter", "Connections refused because the broker had all that it may.", metrics.connections_refused.get()),
        ("millrace_reloads_failed_total", "counter", "Reloads that left the settings, the policies, the access rules, their keys or the certificates as they were.", metrics.reloads_failed.get()),
        ("millrace_log_lines_dropped_total", "counter", "Log lines dropped because stderr was too slow.", metrics.dropped_lines.count()),
        ("millrace_audit_lines_dropped_total", "counter", "Audit lines dropped because their file was too slow.", state.audit.dropped_lines()),
        ("millrace_otlp_dropped_total", "counter", "Spans, log lines and readings that no collector took.", state.otlp.as_ref().map_or(0, ExportSender::dropped)),
    ];
    let plain = core
        .chain(traffic)
        .chain(backend)
        .chain(gateway)
        .chain(multicast)
        .chain(cluster)
        .chain(whole)
        .map(|(name, kind, help, value)| {
            let samples = if kind == "counter" { Samples::Counter } else { Samples::Gauge };
            (name, help, samples(vec![(Vec::new(), value as f64)]))
        });

    let shards = || metrics.shards.iter().map(Arc::as_ref);
    let merged = |of: fn(&ShardMetrics) -> &Histogram| Histogram::merge(shards().map(of));
    let by_shard = |value: fn(&ShardMetrics) -> f64| {
        shards()
            .enumerate()
            .map(|(number, shard)| (vec![("shard", number.to_string())], value(shard)))
            .collect()
    };
    let by_protocol = Protocol::ALL.map(|protocol| {
        (vec![("transport", protocol.name().into())], metrics.connections_on(protocol) as f64)
    });
    let by_resource = |value: fn(&Accounts, Resource) -> u64| {
        let sample = |&(name, resource): &(&str, _)| {
            (vec![("resource", name.into())], value(&broker.accounts, resource) as f64)
        };
        RESOURCES.iter().map(sample).collect()
    };
    #[rustfmt::skip]
    let detailed = [
        ("millrace_resource_limit", "The memory in bytes, the topics and the subscriptions that all clients together may hold.", Samples::Gauge(by_resource(Accounts::limit))),
        ("millrace_resource_used", "How much of each they hold.", Samples::Gauge(by_resource(Accounts::used))),
        ("millrace_resource_refusals_total", "Requests refused because they would have taken more.", Samples::Counter(by_resource(Accounts::refusals))),
        ("millrace_transport_connections", "Open connections, by what they speak.", Samples::Gauge(by_protocol.into())),
        ("millrace_shard_connections", "Open connections on each shard.", Samples::Gauge(by_shard(|it| it.traffic.connections.get() as f64))),
        ("millrace_shard_events_total", "Events stored by each shard.", Samples::Counter(by_shard(|it| it.core.published.get() as f64))),
        ("millrace_shard_busy_seconds_total", "Time that each shard has spent in its turns.", Samples::Counter(by_shard(|it| it.turns.seconds()))),
        ("millrace_turn_duration_seconds", "How long a shard's turn takes.", merged(|it| &it.turns)),
        ("millrace_publish_duration_seconds", "From the turn that reads a publish to its acceptance.", merged(|it| &it.publishes)),
        ("millrace_delivery_delay_seconds", "From an event's arrival to its first delivery, in whole milliseconds.", merged(|it| &it.deliveries)),
        ("millrace_sync_duration_seconds", "How long the disk takes for a sync.", Histogram::merge(metrics.syncs.iter())),
    ];
    let all = plain.chain(detailed).map(|(name, help, samples)| Metric { name, help, samples });
    all.chain([refusals::metric(state)]).collect()
}

pub(crate) fn prometheus_text(metrics: &[Metric]) -> String {
    let mut text = String::new();
    metrics
        .iter()
        .try_for_each(|metric| write_metric(&mut text, metric))
        .expect("writing to a string cannot fail");
    text
}

fn write_metric(out: &mut String, Metric { name, help, samples }: &Metric) -> std::fmt::Result {
    let head = |out: &mut String, kind| writeln!(out, "# HELP {name} {help}\n# TYPE {name} {kind}");
    match samples {
        Samples::Counter(all) | Samples::Gauge(all) => {
            head(out, if matches!(samples, Samples::Counter(_)) { "counter" } else { "gauge" })?;
            all.iter()
                .try_for_each(|(labels, value)| writeln!(out, "{name}{} {value}", braced(labels)))
        }
        Samples::Histogram { bounds, counts, sum } => {
            head(out, "histogram")?;
            let mut total = 0;
            for (bound, count) in
                bounds.iter().map(f64::to_string).chain(["+Inf".into()]).zip(counts)
            {
                total += count;
                writeln!(out, "{name}_bucket{{le=\"{bound}\"}} {total}")?;
            }
            writeln!(out, "{name}_sum {sum}\n{name}_count {total}")
        }
    }
}

fn braced(labels: &Attributes) -> String {
    let escape = |value: &str| value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
    let pairs = labels.iter().map(|(name, value)| format!("{name}=\"{}\"", escape(value)));
    let pairs = Vec::from_iter(pairs);
    if pairs.is_empty() { String::new() } else { format!("{{{}}}", pairs.join(",")) }
}
