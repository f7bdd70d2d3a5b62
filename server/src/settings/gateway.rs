//! The gateway's settings, which cover EventMesh's other protocols.

use std::time::Duration;

use millrace_gateway::Allowlist;

use super::declare::settings;
use super::key::key;
use super::syntax::{allowlist, duration, flag, number, one_of, text};

settings! {
    /// The settings of lite topics, agents, A2A, old clients and connectors.
    struct GatewaySettings;

    /// On RocketMQ 5, how often the positions of lite topics are saved. 0 or less is only at a stop.
    lite_checkpoint_interval: Option<Duration> =
        key("eventmesh.rocketmq5.lite.checkpoint.interval.ms").defaults_to("5000"),
        duration("0", "1d").default_unit("ms").or_negative().map(|it| it.filter(|it| !it.is_zero()));

    /// An agent gets no new sessions after this long without a heartbeat. An A2A card lapses after twice this.
    agent_liveness: Duration = key("millrace.agent.liveness").defaults_to("30s"), duration("100ms", "1d");

    /// A session is closed after this long without a turn.
    session_idle_expiry: Duration =
        key("millrace.session.idle.expiry").defaults_to("5m"),
        duration("100ms", "1y");

    /// Opens the A2A gateway's port.
    has_a2a: bool = key("eventmesh.a2a.enabled").defaults_to("false"), flag();

    /// That port. 0 picks a free one.
    a2a_port: u16 = key("eventmesh.a2a.port").defaults_to("10108"), number(0..=u16::MAX);

    /// Its bearer token. With an access file, whoever shows it is the user `a2a`.
    a2a_token: Option<String> = key("eventmesh.a2a.token").secret(), text().optional();

    /// Where tasks are kept: in the data directory or, in a cluster, in the meta store.
    shares_tasks: bool =
        key("eventmesh.a2a.taskstore").defaults_to("local"),
        one_of(&[("local", false), ("meta", true)]);

    /// A task fails if its agent has not responded within this time.
    task_timeout: Duration = key("millrace.a2a.task.timeout").defaults_to("120s"), duration("100ms", "7d");

    /// The port for EventMesh's gRPC clients. Negative is off, and 0 picks a free one.
    grpc_port: Option<u16> =
        key("eventmesh.grpc.port").defaults_to("-1"),
        number(0..=u16::MAX).or_negative();

    /// A gRPC subscriber loses its subscriptions after this long without a heartbeat or a stream.
    grpc_idle_expiry: Duration = key("millrace.grpc.idle.expiry").defaults_to("90s"), duration("1s", "1y");

    /// The webhooks and connector workers that the broker may call. Unset, none.
    webhook_allow: Allowlist = key("millrace.webhook.allow"), allowlist();

    /// Signs the pushes to subscribers that have given no secret.
    webhook_secret: Option<String> = key("millrace.webhook.secret").secret(), text().optional();

    /// How long a webhook gets to answer. Keep it below `millrace.delivery.ack.timeout`.
    webhook_timeout: Duration = key("millrace.webhook.timeout").defaults_to("10s"), duration("10ms", "1h");

    /// The pause before a push is first retried. It doubles, up to 16 times this.
    webhook_retry_interval: Duration =
        key("millrace.webhook.retry.interval").defaults_to("1s"),
        duration("1ms", "1h");

    /// A connector worker loses its connectors after this long without a heartbeat.
    worker_liveness: Duration =
        key("millrace.connector.worker.liveness").defaults_to("15s"),
        duration("100ms", "1d");

    /// Also serves the workers' heartbeat, leave and offset routes on the traffic port.
    serves_workers_on_traffic_port: bool =
        key("millrace.connector.traffic.routes").defaults_to("false"),
        flag();
}
