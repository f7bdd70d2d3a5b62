//! Writes the periodic statistics to the log and to the audit.

use std::sync::Arc;
use std::{io, thread};

use millrace_frontend::{Protocol, Trail};
use serde_json::Value;

use crate::metrics::Metrics;
use crate::state::ServerState;

type Named = Vec<(&'static str, u64)>;

/// Returns the gauges, and the totals whose growth is reported.
fn traffic(metrics: &Metrics) -> (Named, Named) {
    let (open, connects) =
        (metrics.traffic_sum(|it| &it.connections), metrics.traffic_sum(|it| &it.accepted));
    let by_protocol =
        Protocol::ALL.map(|protocol| (protocol.name(), metrics.connections_on(protocol)));
    let totals = vec![
        ("connects", connects),
        ("disconnects", connects.saturating_sub(open)),
        ("messages_in", metrics.core_sum(|it| &it.published)),
        (
            "messages_out",
            metrics.core_sum(|it| &it.feed_events) + metrics.core_sum(|it| &it.delivered),
        ),
        ("bytes_in", metrics.traffic_sum(|it| &it.received_bytes)),
        ("bytes_out", metrics.traffic_sum(|it| &it.sent_bytes)),
        ("recoveries", metrics.core_sum(|it| &it.feeds_resumed)),
        ("recoveries_failed", metrics.core_sum(|it| &it.feeds_not_resumed)),
        ("publishes_refused", metrics.traffic_sum(|it| &it.publishes_refused)),
    ];
    ([("connections", open)].into_iter().chain(by_protocol).collect(), totals)
}

fn caches(metrics: &Metrics) -> (Named, Named) {
    let totals = vec![
        ("history_evicted", metrics.core_sum(|it| &it.history_evicted)),
        ("snapshots_expired", metrics.core_sum(|it| &it.snapshots_expired)),
        ("snapshots_evicted", metrics.core_sum(|it| &it.snapshots_evicted)),
    ];
    (vec![("subjects", metrics.core_sum(|it| &it.subjects))], totals)
}

/// Returns the gauges, and the growth of the totals since `earlier`, which it updates.
fn since(earlier: &mut Named, (mut gauges, totals): (Named, Named)) -> Named {
    let before = std::mem::replace(earlier, totals.clone()).into_iter().map(|(_, total)| total);
    let pairs = totals.into_iter().zip(before.chain(std::iter::repeat(0)));
    gauges.extend(pairs.map(|((name, total), before)| (name, total.saturating_sub(before))));
    gauges
}

fn object(values: &Named) -> Value {
    values.iter().copied().collect()
}

pub(crate) fn report_periodically(state: Arc<ServerState>) -> io::Result<()> {
    let (mut of_traffic, mut of_caches) = Default::default();
    let report = move || loop {
        thread::sleep(state.settings.stats_interval);
        let traffic = since(&mut of_traffic, traffic(&state.metrics));
        let line: Vec<_> = traffic.iter().map(|(name, value)| format!("{name}={value}")).collect();
        tracing::info!("stats {}", line.join(" "));
        state.audit.log.write(Trail::Stats, "stats", || object(&traffic));
        state.audit.log.write(Trail::Cache, "stats", || {
            object(&since(&mut of_caches, caches(&state.metrics)))
        });
    };
    thread::Builder::new().name("stats".into()).spawn(report).map(drop)
}
