//! The line of statistics in the log, and the periodic lines of the audit.

use std::sync::Arc;
use std::{io, thread};

use serde_json::{Map, Value, json};

use super::{Figures, Wire};
use crate::api::Site;
use crate::audit::Trail;

type Named = Vec<(&'static str, u64)>;

/// What there is now, and the totals whose growth is reported.
fn traffic(figures: &Figures) -> (Named, Named) {
    let (open, connects) =
        (figures.traffic_sum(|it| &it.connections), figures.traffic_sum(|it| &it.accepted));
    let by_wire = Wire::ALL.map(|wire| (wire.name(), figures.connections_on(wire)));
    let totals = vec![
        ("connects", connects),
        ("disconnects", connects.saturating_sub(open)),
        ("messages_in", figures.core_sum(|it| &it.published)),
        (
            "messages_out",
            figures.core_sum(|it| &it.feed_events) + figures.core_sum(|it| &it.delivered),
        ),
        ("bytes_in", figures.traffic_sum(|it| &it.received_bytes)),
        ("bytes_out", figures.traffic_sum(|it| &it.sent_bytes)),
        ("recoveries", figures.core_sum(|it| &it.feeds_resumed)),
        ("recoveries_failed", figures.core_sum(|it| &it.feeds_not_resumed)),
        ("publishes_refused", figures.traffic_sum(|it| &it.publishes_refused)),
    ];
    ([("connections", open)].into_iter().chain(by_wire).collect(), totals)
}

fn caches(figures: &Figures) -> (Named, Named) {
    let totals = vec![
        ("history_evicted", figures.core_sum(|it| &it.history_evicted)),
        ("snapshots_expired", figures.core_sum(|it| &it.snapshots_expired)),
        ("snapshots_evicted", figures.core_sum(|it| &it.snapshots_evicted)),
    ];
    (vec![("subjects", figures.core_sum(|it| &it.subjects))], totals)
}

/// The present figures, and the growth of the totals since `earlier`, which it brings up to date.
fn since(earlier: &mut Named, (mut figures, totals): (Named, Named)) -> Named {
    let before = std::mem::replace(earlier, totals.clone()).into_iter().map(|(_, total)| total);
    let pairs = totals.into_iter().zip(before.chain(std::iter::repeat(0)));
    figures.extend(pairs.map(|((name, total), before)| (name, total.saturating_sub(before))));
    figures
}

fn object(figures: &Named) -> Value {
    figures
        .iter()
        .map(|&(name, value)| (name.to_owned(), json!(value)))
        .collect::<Map<_, _>>()
        .into()
}

pub(crate) fn report_periodically(site: Arc<Site>) -> io::Result<()> {
    let (mut of_traffic, mut of_caches) = Default::default();
    let report = move || loop {
        thread::sleep(site.settings.stats_interval);
        let traffic = since(&mut of_traffic, traffic(&site.figures));
        let line: Vec<_> = traffic.iter().map(|(name, value)| format!("{name}={value}")).collect();
        tracing::info!("stats {}", line.join(" "));
        site.audit.write(Trail::Stats, "stats", || object(&traffic));
        site.audit
            .write(Trail::Cache, "stats", || object(&since(&mut of_caches, caches(&site.figures))));
    };
    thread::Builder::new().name("stats".into()).spawn(report).map(drop)
}
