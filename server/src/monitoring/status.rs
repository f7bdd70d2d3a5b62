//! The routes for health and metrics. Any shard can answer them, since it only reads what the
//! others have counted.

use millrace_core::{ApiError, ErrorCode};
use millrace_frontend::Response;
use serde_json::{Value, json};

use super::{export, refusals};
use crate::state::ServerState;

/// The broker stays up with a full disk or without its backend: reads and acks go on, and a restart
/// would not help.
pub(crate) fn health(state: &ServerState) -> Response {
    let metrics = &state.metrics;
    let word = |is_up| if is_up { "UP" } else { "DOWN" };
    let is_up = metrics.core_sum(|stats| &stats.logs_failed) == 0;
    let pending = metrics.core_sum(|stats| &stats.pending);
    let mut body = format!(r#"{{"status":"{}","pendingDeliveries":{pending}"#, word(is_up));
    if let Some(kind) = state.settings.backend() {
        let stats = &metrics.backend.stats;
        let lag = stats.lag.get() + metrics.core_sum(|stats| &stats.forward_lag);
        let mut backend =
            json!({"type": kind.name(), "status": word(stats.up.get() == 1), "lag": lag});
        if let Some(error) = metrics.backend.error() {
            backend["error"] = error.message.into();
        }
        body += &format!(r#","backend":{backend}"#);
    }
    Response::json(if is_up { 200 } else { 503 }, (body + "}").into())
}

/// Reports whether publishes are accepted. A topic that refuses them for a backlog is listed, but the
/// status stays 200: one client's subscription must not take the broker out of a load balancer.
pub(crate) fn readiness(state: &ServerState) -> Response {
    let metrics = &state.metrics;
    let problems = [
        (metrics.core_sum(|stats| &stats.logs_failed) > 0, "a log has stopped after a failed sync"),
        (metrics.core_sum(|stats| &stats.logs_full) > 0, "the disk is full"),
        (
            state.settings.storage_backend().is_some() && metrics.backend.stats.up.get() == 0,
            "the backend is away",
        ),
    ];
    let refusals = refusals::list(state);
    let mut response = match problems.into_iter().find(|(holds, _)| *holds) {
        // This is the answer to a probe, and does not count as a refused request.
        Some((_, problem)) => Response {
            error: None,
            ..Response::of_error(ApiError::new(ErrorCode::NotReady, problem))
        },
        None if refusals.is_empty() => Response::ok(json!({"status": "READY"})),
        None => Response::ok(json!({"status": "DEGRADED"})),
    };
    if !refusals.is_empty() {
        let mut body: Value = serde_json::from_slice(&response.body).expect("it was just written");
        body["refusals"] = refusals.into();
        response.body = body.to_string().into();
    }
    response
}

pub(crate) fn cluster(state: &ServerState) -> Response {
    let Some(status) = &state.cluster else {
        return Response::ok(json!({"enabled": false, "members": []}));
    };
    let (mut summary, is_up) = ((*status.summary()).clone(), status.stats.meta_up.get() == 1);
    summary["enabled"] = true.into();
    summary["meta"] = json!({"type": "etcd", "status": if is_up { "UP" } else { "DOWN" }, "error": status.error()});
    Response::ok(summary)
}

pub(crate) fn shared_rules(state: &ServerState) -> Response {
    let rules = state.cluster.as_ref().map(|status| status.rules()).unwrap_or_default();
    Response { content_type: "application/toml", ..Response::json(200, rules.as_bytes().into()) }
}

pub(crate) fn prometheus(state: &ServerState) -> Response {
    let text = export::prometheus_text(&export::collect(state));
    Response {
        content_type: "text/plain; version=0.0.4; charset=utf-8",
        ..Response::json(200, text.into())
    }
}

pub(crate) fn eventmesh_metrics(state: &ServerState) -> Response {
    let sum = |metric| state.metrics.core_sum(metric);
    Response::ok(json!({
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

pub(crate) fn shards(state: &ServerState) -> Response {
    let shards = &state.metrics.shards;
    let rows = shards.iter().enumerate().map(|(number, shard)| {
        json!({
            "shard": number,
            "core": shard.cpu,
            "logs": Vec::from_iter((number..state.broker.config.logs).step_by(shards.len())),
            "connections": shard.traffic.connections.get(),
            "feeds": shard.core.feeds.get(),
            "subscriptions": shard.core.subscriptions.get(),
            "published": shard.core.published.get(),
            "delivered": shard.core.feed_events.get() + shard.core.delivered.get(),
            "busySeconds": shard.turns.seconds(),
        })
    });
    Response::ok(rows.collect())
}
