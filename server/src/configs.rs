//! Converts the settings into the configuration of each crate.

use std::sync::Arc;
use std::time::Duration;

use millrace_cluster::{Instance, Status};
use millrace_core::{Broker, Mirroring, SnapshotMode, Topics};
use millrace_io::{BandwidthCaps, Shaping};
use millrace_storage_adapters::AdapterConfig;

use crate::settings::{BackendKind, Settings};

/// If only one of `batch.size` and `batch.time` is set, the other defaults to this.
const BATCH_BYTES_MAX: u64 = 64 << 10;
const BATCH_TIME_MAX: Duration = Duration::from_secs(1);

pub(crate) fn millis(duration: Duration) -> u64 {
    duration.as_millis() as u64
}

/// There is no disk to wait for in memory, but old segments are still removed only after a sync.
pub(crate) fn sync_interval_ms(is_in_memory: bool, sync: Option<Duration>) -> Option<u64> {
    if is_in_memory { Some(100) } else { sync.map(millis) }
}

/// The core's settings for one log, before the memory is divided. [`Plan`](crate::policy::Plan)
/// completes them.
pub(crate) fn core(settings: &Settings) -> millrace_core::Config {
    let is_in_memory = settings.is_in_memory();
    millrace_core::Config {
        logs: 1,
        sync_interval_ms: sync_interval_ms(is_in_memory, settings.wal_sync),
        segment_bytes: settings.wal_segment_size,
        page_cache_bytes: settings.wal_page_cache_size,
        retention_bytes: settings.wal_retention_size,
        retention_ms: millis(settings.wal_retention_age),
        client_memory_bytes: 0,
        topics_max: settings.topics_max,
        subscriptions_max: settings.subscriptions_max,
        snapshot_mode: SnapshotMode::Last,
        will_grace_ms: millis(settings.will_grace),
        is_in_memory,
        event_bytes_max: settings.message_size_max,
        dedup_window_ms: settings.dedup_window.map(millis),
        dedup_bytes: settings.dedup_size,
        ack_timeout_ms: millis(settings.ack_timeout) as u32,
        attempts_max: settings.attempts_max,
        inflight_max: settings.inflight_max,
        idle_expiry_ms: millis(settings.subscription_idle_expiry),
        respect_ttl: settings.respect_ttl,
        cache_events_max: settings.cache_messages_max,
        cache_expiry_ms: millis(settings.cache_expiry),
        cache_bytes: settings.cache_size,
        snapshot_expiry_ms: settings.snapshot_expiry.map(millis),
        snapshot_bytes: 0,
        subjects_memory_bytes: 0,
        lite_save_interval_ms: match settings.storage_backend() {
            Some(BackendKind::RocketMq5) => settings.gateway.lite_checkpoint_interval.map(millis),
            // Positions are saved at each maintenance pass, as acks are.
            _ => Some(0),
        },
        look_back_ms: millis(settings.backend_look_back.unwrap_or(settings.cache_expiry)),
        mirroring: settings.storage_backend().map(|kind| match kind {
            BackendKind::RocketMq5 if !settings.is_in_cluster() => Mirroring::ByAck,
            _ => Mirroring::ByPosition,
        }),
        forwarded: match settings.storage_backend() {
            // Dead letters are created locally, and the backend is to have them too.
            Some(_) => vec![Topics::parse(">_DLQ").expect("it is a pattern")],
            None => settings.forward_topics.clone(),
        },
        instance_id: None,
    }
}

pub(crate) fn frontend(
    settings: &Settings,
    broker: &Arc<Broker>,
    shards: usize,
    cluster: Option<Arc<Status>>,
) -> millrace_frontend::Config {
    millrace_frontend::Config {
        broker: Arc::clone(broker),
        shards,
        context_path: settings.context_path.clone(),
        advertised_url: settings.advertised_url().unwrap_or_default(),
        has_tls: settings.has_tls(),
        is_bound_to_loopback: settings.bind.is_loopback(),
        admin_token: settings.admin_token.clone(),
        a2a_token: settings.gateway.a2a_token.clone(),
        cors_origins: settings.cors_origins.clone(),
        trusted_proxies: settings.trusted_proxies.clone(),
        publish_allow_from: settings.publish_allow_from.clone(),
        connection_feeds_max: settings.connection_feeds_max.into(),
        request_timeout: settings.http_request_timeout,
        idle_timeout: settings.http_idle_timeout,
        ws_compression: settings.ws_compression,
        keepalive_interval: settings.keepalive_interval,
        stall_timeout: settings.stall_timeout,
        has_shared_rules: Box::new(move || {
            cluster.as_ref().is_some_and(|status| !status.rules().trim().is_empty())
        }),
    }
}

pub(crate) fn shaping(settings: &Settings, caps: &Arc<BandwidthCaps>) -> Shaping {
    let Settings { batch_size, batch_time, .. } = *settings;
    let batch =
        (batch_size.unwrap_or(BATCH_BYTES_MAX) as usize, batch_time.unwrap_or(BATCH_TIME_MAX));
    Shaping {
        batch: (batch_size.is_some() || batch_time.is_some()).then_some(batch),
        caps: Arc::clone(caps),
    }
}

pub(crate) fn adapter(settings: &Settings) -> AdapterConfig {
    AdapterConfig {
        batch_events: settings.adapter_batch_size,
        batch_timeout_ms: millis(settings.adapter_batch_timeout),
        throttle_ms: millis(settings.adapter_throttle),
        retries_max: settings.adapter_limits_retries.then_some(settings.adapter_retry_count),
        retry_interval_ms: millis(settings.adapter_retry_interval),
        followed: settings.backend_topics.clone(),
        is_in_cluster: settings.is_in_cluster(),
    }
}

pub(crate) fn gateway(
    settings: &Settings,
    cluster: Option<Arc<Instance>>,
    a2a_port: Option<u16>,
) -> millrace_gateway::Config {
    let (gateway, is_on_disk) = (&settings.gateway, !settings.is_in_memory());
    millrace_gateway::Config {
        registry_path: is_on_disk.then(|| settings.data_dir.join("registry.redb")),
        cluster,
        url: settings.advertised_url().unwrap_or_default(),
        has_tls: settings.has_tls(),
        context_path: settings.context_path.clone(),
        request_timeout: settings.http_request_timeout,
        idle_timeout: settings.http_idle_timeout,
        allowed: gateway.webhook_allow.clone(),
        webhook_secret: gateway.webhook_secret.clone(),
        webhook_timeout: gateway.webhook_timeout,
        webhook_retry_interval: gateway.webhook_retry_interval,
        agent_liveness: gateway.agent_liveness,
        session_idle_expiry: gateway.session_idle_expiry,
        grpc_idle_expiry: gateway.grpc_idle_expiry,
        worker_liveness: gateway.worker_liveness,
        serves_workers_on_traffic_port: gateway.serves_workers_on_traffic_port,
        a2a_port,
        a2a_needs_credential: gateway.a2a_token.is_some() || settings.access_file.is_some(),
        shares_tasks: gateway.shares_tasks,
        task_timeout: gateway.task_timeout,
    }
}
