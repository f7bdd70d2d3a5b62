//! Health and figures. Any shard can answer, since it only reads what the others have counted.

use serde_json::json;

use crate::api::{Failure, Reply, Site};
use crate::figures;

/// A full disk or an absent backend leaves it up: reads and acks go on, and a restart would not help.
pub(in crate::api) fn health(site: &Site) -> Reply {
    let figures = &site.figures;
    let word = |is_up| if is_up { "UP" } else { "DOWN" };
    let is_up = figures.core_sum(|stats| &stats.logs_failed) == 0;
    let pending = figures.core_sum(|stats| &stats.pending);
    let mut body = format!(r#"{{"status":"{}","pendingDeliveries":{pending}"#, word(is_up));
    if let Some(kind) = site.settings.backend() {
        let stats = &figures.backend.stats;
        let lag = stats.lag.get() + figures.core_sum(|stats| &stats.forward_lag);
        let mut backend =
            json!({"type": kind.name(), "status": word(stats.up.get() == 1), "lag": lag});
        if let Some(fault) = figures.backend.fault() {
            backend["error"] = fault.message.into();
        }
        body += &format!(r#","backend":{backend}"#);
    }
    Reply::json(if is_up { 200 } else { 503 }, (body + "}").into())
}

/// Whether a publish would be taken.
pub(in crate::api) fn readiness(site: &Site) -> Reply {
    let figures = &site.figures;
    let obstacles = [
        (figures.core_sum(|stats| &stats.logs_failed) > 0, "a log has stopped after a failed sync"),
        (figures.core_sum(|stats| &stats.logs_full) > 0, "the disk is full"),
        (
            site.settings.store().is_some() && figures.backend.stats.up.get() == 0,
            "the backend is away",
        ),
    ];
    match obstacles.into_iter().find(|(holds, _)| *holds) {
        Some((_, obstacle)) => Failure::new(503, "not_ready", obstacle).into(),
        None => Reply::of(&json!({"status": "READY"})),
    }
}

pub(in crate::api) fn cluster(site: &Site) -> Reply {
    let Some(status) = &site.cluster else {
        return Reply::of(&json!({"enabled": false, "members": []}));
    };
    let (mut summary, is_up) = ((*status.summary()).clone(), status.stats.meta_up.get() == 1);
    summary["enabled"] = true.into();
    summary["meta"] = json!({"type": "etcd", "status": if is_up { "UP" } else { "DOWN" }, "error": status.fault()});
    Reply::of(&summary)
}

pub(in crate::api) fn shared_rules(site: &Site) -> Reply {
    let rules = site.cluster.as_ref().map(|status| status.rules()).unwrap_or_default();
    Reply { content_type: "application/toml", ..Reply::json(200, rules.as_bytes().into()) }
}

pub(in crate::api) fn prometheus(site: &Site) -> Reply {
    let text = figures::prometheus_text(&figures::read(site));
    Reply {
        content_type: "text/plain; version=0.0.4; charset=utf-8",
        ..Reply::json(200, text.into())
    }
}

pub(in crate::api) fn eventmesh_metrics(site: &Site) -> Reply {
    let sum = |metric| site.figures.core_sum(metric);
    Reply::of(&json!({
        "publishCount": sum(|it| &it.published),
        "publishFailed": sum(|it| &it.publishes_failed),
        "rateLimited": sum(|it| &it.rate_limited),
        "eventsDispatched": sum(|it| &it.dispatched),
        "ackCount": sum(|it| &it.acked),
        "redeliveries": sum(|it| &it.redelivered),
        "dlqCount": sum(|it| &it.dead_lettered),
        "pendingDeliveries": sum(|it| &it.pending),
    }))
}

pub(in crate::api) fn shards(site: &Site) -> Reply {
    let shards = &site.figures.shards;
    let rows = shards.iter().enumerate().map(|(number, shard)| {
        json!({
            "shard": number,
            "core": shard.cpu,
            "logs": Vec::from_iter((number..site.broker.config.logs).step_by(shards.len())),
            "connections": shard.traffic.connections.get(),
            "feeds": shard.core.feeds.get(),
            "subscriptions": shard.core.subscriptions.get(),
            "published": shard.core.published.get(),
            "delivered": shard.core.feed_events.get() + shard.core.delivered.get(),
            "busySeconds": shard.turns.seconds(),
        })
    });
    Reply::of(&rows.collect())
}
