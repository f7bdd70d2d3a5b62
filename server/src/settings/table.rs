//! Every setting, declared once: its meaning, field, key and syntax.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use http::{HeaderMap, Uri};
use ipnet::IpNet;
use millrace_core::{Name, Topics};
use millrace_storage_adapters::record::Format as RecordFormat;
use tracing::level_filters::LevelFilter;

use super::choices::{
    BackendKind, Driver, LogFormat, Storage, java_log_level, redeliveries_to_attempts,
};
use super::cluster::ClusterSettings;
use super::declare::settings;
use super::gateway::GatewaySettings;
use super::key::key;
use super::shared;
use super::syntax::{
    CPUS_MAX, DURATION_MAX, SIZE_MAX, audit_flag, blocks, cpu_list, duration, flag, headers,
    host_and_port, ip_address, names, namespace, number, one_of, origins, path, path_prefix, pins,
    rate, servers, size, text, topic, topics, url,
};

settings! {
    /// The values that the broker runs with.
    struct Settings, with gateway: GatewaySettings, with cluster: ClusterSettings;

    /// The address of every listener.
    bind: IpAddr = key("millrace.bind").defaults_to("127.0.0.1"), ip_address();

    /// The port for publishing, subscriptions and feeds. 0 picks a free one.
    http_port: u16 = key("eventmesh.http.port").defaults_to("10105"), number(0..=u16::MAX);

    /// The port for health checks and metrics. 0 picks a free one.
    admin_port: u16 = key("eventmesh.admin.port").defaults_to("10106"), number(0..=u16::MAX);

    /// A further port for WebSocket clients. Negative is off, and 0 picks a free one.
    ws_port: Option<u16> =
        key("eventmesh.ws.port").defaults_to("-1"),
        number(0..=u16::MAX).or_negative();

    /// A Unix socket for the clients on this machine, whose events then go through shared memory.
    local_socket: Option<PathBuf> = key("millrace.local.socket"), path().optional();

    /// The address that subscribers are told to use, as `instanceUrl`.
    advertised_addr: Option<String> =
        key("eventmesh.http.advertisedAddr"),
        host_and_port().optional();

    /// The path under which a reverse proxy serves the broker. Routes work with and without it.
    context_path: String = key("millrace.context.path").aliases(&["contextPath"]), path_prefix();

    /// Replaces `${ENV}` in other values.
    environment: Option<String> =
        key("millrace.environment").aliases(&["environment"]),
        text().optional();

    /// The admin port's bearer token. Without one, that port is open only on loopback and without an access file.
    admin_token: Option<String> = key("eventmesh.admin.token").secret(), text().optional();

    /// The origins whose pages may call the broker from a browser.
    cors_origins: Vec<String> = key("millrace.cors.origins"), origins();

    /// The users, rules and tenants, in TOML. Unset, the traffic port is open to all.
    access_file: Option<PathBuf> = key("millrace.access.file"), path().optional();

    /// The addresses that may publish. Unset, any may.
    publish_allow_from: Vec<IpNet> =
        key("millrace.publish.allow.from").aliases(&["PublishAllowFromAddressList"]),
        blocks();

    /// The proxies whose `X-Forwarded-For` is believed. Unset, none.
    trusted_proxies: Vec<IpNet> = key("millrace.trusted.proxies"), blocks();

    /// How many connections there may be. Unset, as many as the descriptor limit allows.
    connections_max: Option<usize> =
        key("millrace.connections.max").reloads(),
        number(1..=u32::MAX as usize).optional();

    /// How many feeds one `/ws` may have.
    connection_feeds_max: usize =
        key("millrace.connection.feeds.max").reloads().defaults_to("20000"),
        number(0..=1_000_000);

    /// The certificate chain of every listener, in PEM. It turns TLS on.
    tls_cert: Option<PathBuf> = key("millrace.tls.cert"), path().optional();

    /// Its private key, in PEM.
    tls_key: Option<PathBuf> = key("millrace.tls.key"), path().optional();

    /// The authorities, in PEM, from one of which every client must have a certificate.
    tls_client_ca: Option<PathBuf> = key("millrace.tls.client.ca"), path().optional();

    /// The versions of TLS to offer.
    tls_protocols: Vec<String> =
        key("millrace.tls.protocols").aliases(&["SslProtocols"]).defaults_to("TLSv1.3,TLSv1.2"),
        names("versions");

    /// The only cipher suites to offer. Unset, all that rustls has.
    tls_ciphers_enabled: Vec<String> =
        key("millrace.tls.ciphers.enabled").aliases(&["CipherListEnabled"]),
        names("IANA's names");

    /// Cipher suites not to offer.
    tls_ciphers_excluded: Vec<String> =
        key("millrace.tls.ciphers.excluded").aliases(&["CipherListExcluded"]),
        names("IANA's names");

    /// The key and its chain in PKCS#12, in place of the two PEM files. It turns TLS on.
    tls_keystore: Option<PathBuf> = key("eventmesh.tls.keystore"), path().optional();

    /// The key store's password.
    tls_keystore_password: String = key("eventmesh.tls.keystore.password").secret(), text();

    /// The authorities for client certificates, in PKCS#12.
    tls_truststore: Option<PathBuf> = key("eventmesh.tls.truststore"), path().optional();

    /// The trust store's password.
    tls_truststore_password: String = key("eventmesh.tls.truststore.password").secret(), text();

    /// Whether the trust store requires a certificate of every client, or only accepts one.
    tls_needs_client: bool = key("eventmesh.tls.needClientAuth").defaults_to("false"), flag();

    /// The highest version of TLS to offer.
    tls_allows_1_3: bool =
        key("eventmesh.tls.protocol").defaults_to("TLSv1.3"),
        one_of(&[("TLSv1.3", true), ("TLSv1.2", false), ("TLS", true)]);

    /// The user that root becomes once the ports are bound.
    run_as_user: Option<String> =
        key("millrace.run.as.user").aliases(&["RunAsUser"]),
        text().optional();

    /// How many threads serve connections and logs. Unset, one for each usable core.
    shards: Option<usize> =
        key("millrace.shards").aliases(&["Workgroups", "IoThreads"]),
        number(1..=CPUS_MAX).optional();

    /// The CPUs that shards are pinned to. Unset, they are chosen automatically.
    cores: Option<Vec<usize>> = key("millrace.cores"), cpu_list().optional();

    /// The CPUs for syncing and reading the logs. Unset, those near the shard that have no shard.
    helper_cores: Option<Vec<usize>> = key("millrace.helper.cores"), cpu_list().optional();

    /// How long a shard looks for more work before it sleeps. It trades CPU for latency.
    spin: Duration = key("millrace.io.spin").defaults_to("0"), duration("0", "1s").default_unit("us");

    /// How shards do their I/O. `auto` says in the log which it took and why.
    driver: Driver =
        key("millrace.io.driver").defaults_to("auto"),
        one_of(&[("auto", Driver::Auto), ("uring", Driver::Uring), ("epoll", Driver::Epoll)]);

    /// Where events are kept: in a log on disk, in memory until the broker stops, or in a backend.
    storage: Storage =
        key("eventmesh.storage.type").defaults_to("wal"),
        one_of(&[
            ("wal", Storage::Wal),
            ("memory", Storage::Memory),
            ("kafka", Storage::Backend(BackendKind::Kafka)),
            ("rocketmq", Storage::Backend(BackendKind::RocketMq)),
            ("rocketmq5", Storage::Backend(BackendKind::RocketMq5)),
        ]);

    /// The directory of the logs. Unset, `eventmesh.offset.path` gives it, if that is set.
    data_dir: PathBuf =
        key("millrace.data.dir").falls_back_on("eventmesh.offset.path").defaults_to("./data"),
        path();

    /// The policies of topics, in TOML. Unset, these settings apply to every topic.
    policy_file: Option<PathBuf> = key("millrace.policy.file").reloads(), path().optional();

    /// `always` syncs before answering a publish. A duration answers first and syncs that often.
    wal_sync: Option<Duration> =
        key("millrace.wal.sync").reloads().defaults_to("always"),
        shared::sync();

    /// A file of a log ends with the batch that reaches this, or a quarter of that log's retention.
    wal_segment_size: u64 =
        key("millrace.wal.segment.size").defaults_to("64MiB"),
        size("4KiB", "1GiB");

    /// How much of a log stays in the page cache, if it writes that much in 10 s and nobody reads further back.
    wal_page_cache_size: u64 =
        key("millrace.wal.pagecache.size").defaults_to("256MiB"),
        size("4KiB", "1PiB");

    /// How many logs a new directory gets. Unset, the larger of the shards and the usable cores.
    wal_logs: Option<usize> = key("millrace.wal.logs"), number(1..=CPUS_MAX).optional();

    /// How much the topics of one policy keep together. In memory the default is 256MiB, or what fits.
    wal_retention_size: u64 =
        key("millrace.wal.retention.size")
            .reloads()
            .defaults_to("10GiB")
            .defaults_to_when("256MiB", ("eventmesh.storage.type", "memory")),
        shared::retention_size();

    /// How long events are kept.
    wal_retention_age: Duration =
        key("millrace.wal.retention.age").reloads().defaults_to("7d"),
        shared::retention_age();

    /// Places new topics that match a pattern in the given log, instead of by their hash.
    topic_pins: Vec<(String, usize)> = key("millrace.topic.pins"), pins();

    /// How many topics there may be. A request that would make another gets 429.
    topics_max: usize =
        key("millrace.topics.max").reloads().defaults_to("2000000"),
        number(1..=u32::MAX as usize);

    /// How many subscriptions there may be. A subscribe that would make another gets 429.
    subscriptions_max: usize =
        key("millrace.subscriptions.max").reloads().defaults_to("2000000"),
        number(1..=u32::MAX as usize);

    /// The memory for logs in memory, caches and clients. Unset, half of the machine's or the cgroup's.
    memory_max: Option<u64> =
        key("millrace.memory.max").reloads(),
        size("8MiB", SIZE_MAX).optional();

    /// The largest event. A batch may be 16 times this.
    message_size_max: usize =
        key("millrace.message.size.max").aliases(&["MaxMessageSize"]).defaults_to("1MiB"),
        size("128B", "32MiB").map(|bytes| bytes as usize);

    /// Within this time, the same topic, `source` and `id` is stored once. 0 is off.
    dedup_window: Option<Duration> =
        key("millrace.dedup.window").reloads().defaults_to("0"),
        shared::dedup_window();

    /// The memory for recognising repeated events, for each policy. The default shrinks to fit.
    dedup_size: u64 =
        key("millrace.dedup.size").reloads().defaults_to("64MiB"),
        size("0", SIZE_MAX);

    /// How long a delivery waits for its ack, unless the subscription says otherwise.
    ack_timeout: Duration =
        key("millrace.delivery.ack.timeout").defaults_to("30s"),
        duration("1ms", "12h");

    /// How many deliveries an event gets, unless the subscription says otherwise. 0 is unlimited.
    attempts_max: u32 =
        key("millrace.delivery.attempts.max")
            .aliases(&["max_message_redelivery"])
            .converted_by(redeliveries_to_attempts)
            .defaults_to("6"),
        number(0..=u32::MAX);

    /// How many unacked deliveries a client may hold, unless the subscription says otherwise.
    inflight_max: u32 =
        key("millrace.delivery.inflight.max").defaults_to("1000"),
        number(1..=100_000);

    /// Whether events past their `emttl` are skipped, unless the subscription says otherwise.
    respect_ttl: bool =
        key("millrace.delivery.ttl.respect").aliases(&["respect_message_ttl"]).defaults_to("true"),
        flag();

    /// A subscription that nobody uses for this long is removed.
    subscription_idle_expiry: Duration =
        key("millrace.subscription.idle.expiry").defaults_to("7d"),
        duration("100ms", DURATION_MAX);

    /// The most events in the history of one subject.
    cache_messages_max: usize =
        key("millrace.cache.messages.max")
            .reloads()
            .aliases(&["MaxCachedMessagesPerSubject"])
            .defaults_to("1000"),
        shared::history();

    /// How long an event stays in its subject's history.
    cache_expiry: Duration =
        key("millrace.cache.expiry").reloads().aliases(&["CacheExpireTime"]).defaults_to("180s"),
        duration("0", DURATION_MAX).default_unit("s");

    /// The memory for the history of subjects, for each policy. The default shrinks to fit.
    cache_size: u64 =
        key("millrace.cache.size").reloads().defaults_to("256MiB"),
        size("0", "64GiB");

    /// A subject leaves the snapshot when it has not changed for this long. 0 is never.
    snapshot_expiry: Option<Duration> =
        key("millrace.snapshot.expiry").reloads().aliases(&["SnapshotExpireTime"]).defaults_to("0"),
        duration("0", DURATION_MAX).default_unit("s").zero_is_off();

    /// The room for all snapshots; the longest unchanged go first. Unset, a tenth of retention.
    snapshot_size: Option<u64> =
        key("millrace.snapshot.size").reloads(),
        shared::snapshot_size().optional();

    /// A feed's or stream's output is held until there is this much. 0 is off.
    batch_size: Option<u64> =
        key("millrace.batch.size").aliases(&["MaxBatchingSpace"]).defaults_to("0"),
        size("0", "16MiB").zero_is_off();

    /// A feed's or stream's output is held until its first byte has waited this long. 0 is off.
    batch_time: Option<Duration> =
        key("millrace.batch.time").aliases(&["MaxBatchingTime"]).defaults_to("0"),
        duration("0", "1h").default_unit("ms").zero_is_off();

    /// The most that all readers together are sent in a second. 0 is off.
    bandwidth_max: Option<u64> =
        key("millrace.bandwidth.max").reloads().aliases(&["MaxBandwidthRate"]).defaults_to("0"),
        rate(SIZE_MAX).zero_is_off();

    /// The most that one reader's connection is sent in a second. 0 is off.
    bandwidth_client_max: Option<u64> =
        key("millrace.bandwidth.client.max").reloads().defaults_to("0"),
        rate(SIZE_MAX).zero_is_off();

    /// Serves the price board at `/examples/price-board/` on the traffic port.
    examples: bool = key("millrace.examples").defaults_to("false"), flag();

    /// A request's head or body must arrive within this time.
    http_request_timeout: Duration =
        key("millrace.http.request.timeout").defaults_to("30s"),
        duration("100ms", DURATION_MAX);

    /// A connection is closed after this long between requests.
    http_idle_timeout: Duration =
        key("millrace.http.idle.timeout").defaults_to("120s"),
        duration("100ms", DURATION_MAX);

    /// Whether WebSockets agree to `permessage-deflate`.
    ws_compression: bool = key("millrace.ws.compression").defaults_to("false"), flag();

    /// How often a quiet stream gets an SSE comment or a WebSocket ping.
    keepalive_interval: Duration =
        key("millrace.stream.keepalive.interval").defaults_to("15s"),
        duration("100ms", DURATION_MAX);

    /// A client that takes no output for this long is closed.
    stall_timeout: Duration =
        key("millrace.stream.stall.timeout").defaults_to("60s"),
        duration("100ms", DURATION_MAX);

    /// How long after a start a publisher has to leave its will again, before that is published.
    will_grace: Duration =
        key("millrace.will.grace").defaults_to("15s"),
        duration("100ms", DURATION_MAX);

    /// The topics whose events are copied to a backend.
    forward_topics: Vec<Topics> = key("millrace.forward.topics"), topics();

    /// The backend that they are copied to.
    forward_to: Option<BackendKind> =
        key("millrace.forward.to"),
        one_of(&[
            ("kafka", BackendKind::Kafka),
            ("rocketmq", BackendKind::RocketMq),
            ("rocketmq5", BackendKind::RocketMq5),
        ])
        .optional();

    /// The backend's topics to follow from the start. Others are followed from their first use.
    backend_topics: Vec<Topics> = key("millrace.backend.topics"), topics();

    /// How far back a mirror reaches, unless its topic is compacted; `100y` is all of it. Unset, `millrace.cache.expiry`.
    backend_look_back: Option<Duration> = key("millrace.backend.lookback"), duration("0", DURATION_MAX).optional();

    /// The prefix of this deployment's names in a backend.
    namespace: Option<String> =
        key("millrace.namespace").aliases(&["namespace"]),
        namespace().optional();

    /// Added to the ids of the groups that the adapter uses.
    group_suffix: String = key("millrace.group.suffix").aliases(&["groupIdSuffix"]), text();

    /// The CPUs of the adapter. Unset, it has one of its own on a machine with four or more.
    adapter_cores: Option<Vec<usize>> = key("millrace.adapter.cores"), cpu_list().optional();

    /// While a topic has a write under way, the next is sent when it has this many events.
    adapter_batch_size: usize =
        key("millrace.adapter.batch.size").aliases(&["batchSize"]).defaults_to("100"),
        number(1..=100_000);

    /// Or when it has waited this long. An idle topic's write is sent at once.
    adapter_batch_timeout: Duration =
        key("millrace.adapter.batch.timeout").aliases(&["batchTimeout"]).defaults_to("50ms"),
        duration("0", "5s").default_unit("ms");

    /// The least time between two writes to the backend.
    adapter_throttle: Duration =
        key("millrace.adapter.throttle").aliases(&["throttleTime"]).defaults_to("0"),
        duration("0", "1h").default_unit("ms");

    /// Whether the broker waits for its backend for ever, or stops with exit code 1.
    adapter_limits_retries: bool =
        key("millrace.adapter.reconnect")
            .aliases(&["reconnection_strategy"])
            .defaults_to("forever_retry"),
        one_of(&[("forever_retry", false), ("parametrized_retry", true)]);

    /// How many attempts in a row may follow a failed one under `parametrized_retry`.
    adapter_retry_count: u32 =
        key("millrace.adapter.retry.count").aliases(&["retry_count"]).defaults_to("60"),
        number(0..=u32::MAX);

    /// The longest pause between two attempts to reach the backend.
    adapter_retry_interval: Duration =
        key("millrace.adapter.retry.interval").aliases(&["retry_interval"]).defaults_to("5s"),
        duration("10ms", "1h").default_unit("ms");

    /// A PEM file or folder of the authorities that vouch for the backend. Unset, the system's.
    adapter_tls_ca: Option<PathBuf> =
        key("millrace.adapter.tls.ca").aliases(&["trust_store_path"]),
        path().optional();

    /// Accepts any certificate from the backend.
    adapter_tls_skip_verify: bool =
        key("millrace.adapter.tls.skip.verify").aliases(&["tls_skip_verify"]).defaults_to("false"),
        flag();

    /// The Kafka brokers to start from.
    kafka_servers: Vec<String> =
        key("eventMesh.server.kafka.namesrvAddr")
            .aliases(&["kafka.bootstrap.servers"])
            .falls_back_on("millrace.kafka.bootstrap.servers")
            .defaults_to("localhost:9092"),
        servers();

    /// How events are written to Kafka: in a mode of the CloudEvents binding, or as EventMesh's frame.
    kafka_record_format: RecordFormat =
        key("millrace.kafka.record.format").defaults_to("structured"),
        one_of(&[
            ("structured", RecordFormat::Structured),
            ("binary", RecordFormat::Binary),
            ("eventmesh", RecordFormat::EventMesh),
        ]);

    /// The partitions of a Kafka topic that the broker creates. Unset, the cluster decides.
    kafka_partitions: Option<u32> =
        key("millrace.kafka.partitions").aliases(&["kafka.partitions"]),
        number(1..=10_000).optional();

    /// The replicas of such a topic. Unset, the cluster decides.
    kafka_replication_factor: Option<u16> =
        key("millrace.kafka.replication.factor").aliases(&["kafka.replication.factor"]),
        number(1..=100).optional();

    /// The name servers for `rocketmq`.
    rocketmq_servers: Vec<String> =
        key("eventMesh.server.rocketmq.namesrvAddr").defaults_to("127.0.0.1:9876"),
        servers();

    /// The cluster in which `rocketmq` creates topics.
    rocketmq_cluster: String =
        key("eventMesh.server.rocketmq.cluster").defaults_to("DefaultCluster"),
        text();

    /// The name servers for `rocketmq5`.
    rocketmq5_servers: Vec<String> =
        key("eventMesh.server.rocketmq5.namesrvAddr").defaults_to("127.0.0.1:9876"),
        servers();

    /// The cluster in which `rocketmq5` creates topics.
    rocketmq5_cluster: String =
        key("eventMesh.server.rocketmq5.cluster").defaults_to("DefaultCluster"),
        text();

    /// The access key for RocketMQ's ACL.
    rocketmq_access_key: Option<String> = key("millrace.rocketmq.access.key"), text().optional();

    /// The secret key for RocketMQ's ACL.
    rocketmq_secret_key: Option<String> =
        key("millrace.rocketmq.secret.key").secret(),
        text().optional();

    /// Speaks to RocketMQ over TLS.
    rocketmq_tls: bool = key("millrace.rocketmq.tls").defaults_to("false"), flag();

    /// How often a line of statistics is logged.
    stats_interval: Duration =
        key("millrace.stats.log.interval").aliases(&["Stats.LogInterval"]).defaults_to("60s"),
        duration("5s", DURATION_MAX).default_unit("s");

    /// Audits logins, refusals, feeds and changes. Unset, it is on with an access file.
    audit_access: Option<bool> =
        key("millrace.audit.access").aliases(&["Extension.Audit.Access"]),
        audit_flag().optional();

    /// Audits each publish and each delivery to a subscription.
    audit_message: bool =
        key("millrace.audit.message").aliases(&["Extension.Audit.Message"]).defaults_to("false"),
        audit_flag();

    /// Audits what feeds ask of the caches, each resync, and what leaves the caches.
    audit_cache: bool =
        key("millrace.audit.cache").aliases(&["Extension.Audit.Cache"]).defaults_to("false"),
        audit_flag();

    /// Audits the statistics.
    audit_stats: bool =
        key("millrace.audit.stats").aliases(&["Extension.Audit.Stats"]).defaults_to("false"),
        audit_flag();

    /// The file that audit lines are appended to. Unset, they go to standard error.
    audit_file: Option<PathBuf> = key("millrace.audit.file"), path().optional();

    /// An OpenTelemetry collector that takes metrics, logs and traces over gRPC.
    otlp_grpc: Option<Uri> = key("millrace.otlp.grpc").aliases(&["otlp.grpc"]), url().optional();

    /// One that takes them over HTTP, below this address.
    otlp_http: Option<Uri> = key("millrace.otlp.http").aliases(&["otlp.http"]), url().optional();

    /// Headers for the collector, such as its key.
    otlp_headers: HeaderMap = key("millrace.otlp.headers").secret(), headers();

    /// How often metrics are exported.
    otlp_interval: Duration =
        key("millrace.otlp.interval").defaults_to("10s"),
        duration("1s", "1h");

    /// A topic that gets an event for each span.
    traces_topic: Option<Name> =
        key("millrace.traces.topic").aliases(&["tracesTopic"]),
        topic().optional();

    /// The least severe lines to log.
    log_level: LevelFilter =
        key("millrace.log.level")
            .aliases(&["logLevel"])
            .converted_by(java_log_level)
            .defaults_to("info"),
        one_of(&[
            ("off", LevelFilter::OFF),
            ("error", LevelFilter::ERROR),
            ("warn", LevelFilter::WARN),
            ("info", LevelFilter::INFO),
            ("debug", LevelFilter::DEBUG),
            ("trace", LevelFilter::TRACE),
        ]);

    /// The form of the lines logged to standard error.
    log_format: LogFormat =
        key("millrace.log.format").defaults_to("text"),
        one_of(&[("text", LogFormat::Text), ("json", LogFormat::Json)]);
}
