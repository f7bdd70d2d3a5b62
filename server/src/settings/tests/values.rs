use std::time::Duration;

use tracing::level_filters::LevelFilter;

use super::*;
use crate::settings::{Driver, LogFormat, Storage};

#[test]
fn defaults_are_the_documented_ones() {
    let expected = Settings {
        helper_cores: None,
        spin: Duration::ZERO,
        bind: [127, 0, 0, 1].into(),
        http_port: 10105,
        admin_port: 10106,
        ws_port: None,
        local_socket: None,
        advertised_addr: None,
        admin_token: None,
        cors_origins: vec![],
        shards: None,
        cores: None,
        driver: Driver::Auto,
        storage: Storage::Wal,
        data_dir: "./data".into(),
        policy_file: None,
        wal_sync: None,
        wal_segment_size: 64 << 20,
        wal_page_cache_size: 256 << 20,
        wal_logs: None,
        wal_retention_size: 10 << 30,
        wal_retention_age: Duration::from_hours(7 * 24),
        topic_pins: vec![],
        topics_max: 2_000_000,
        subscriptions_max: 2_000_000,
        memory_max: None,
        message_size_max: 1 << 20,
        dedup_window: None,
        dedup_size: 64 << 20,
        ack_timeout: Duration::from_secs(30),
        attempts_max: 6,
        inflight_max: 1000,
        subscription_idle_expiry: Duration::from_hours(7 * 24),
        respect_ttl: true,
        cache_messages_max: 1000,
        cache_expiry: Duration::from_secs(180),
        cache_size: 256 << 20,
        snapshot_expiry: None,
        snapshot_size: None,
        batch_size: None,
        batch_time: None,
        bandwidth_max: None,
        bandwidth_client_max: None,
        examples: false,
        http_request_timeout: Duration::from_secs(30),
        http_idle_timeout: Duration::from_secs(120),
        ws_compression: false,
        keepalive_interval: Duration::from_secs(15),
        stall_timeout: Duration::from_secs(60),
        will_grace: Duration::from_secs(15),
        forward_topics: vec![],
        forward_to: None,
        backend_topics: vec![],
        namespace: None,
        group_suffix: String::new(),
        adapter_cores: None,
        adapter_batch_size: 100,
        adapter_batch_timeout: Duration::from_millis(50),
        adapter_throttle: Duration::ZERO,
        adapter_limits_retries: false,
        adapter_retry_count: 60,
        adapter_retry_interval: Duration::from_secs(5),
        adapter_tls_ca: None,
        adapter_tls_skip_verify: false,
        kafka_servers: vec!["localhost:9092".into()],
        kafka_record_format: millrace_storage_adapters::record::Format::Structured,
        kafka_partitions: None,
        kafka_replication_factor: None,
        rocketmq_servers: vec!["127.0.0.1:9876".into()],
        rocketmq_cluster: "DefaultCluster".into(),
        rocketmq5_servers: vec!["127.0.0.1:9876".into()],
        rocketmq5_cluster: "DefaultCluster".into(),
        rocketmq_access_key: None,
        rocketmq_secret_key: None,
        rocketmq_tls: false,
        context_path: String::new(),
        environment: None,
        access_file: None,
        publish_allow_from: vec![],
        trusted_proxies: vec![],
        connections_max: None,
        connection_feeds_max: 20_000,
        tls_cert: None,
        tls_key: None,
        tls_client_ca: None,
        tls_protocols: vec!["TLSv1.3".into(), "TLSv1.2".into()],
        tls_ciphers_enabled: vec![],
        tls_ciphers_excluded: vec![],
        tls_keystore: None,
        tls_keystore_password: String::new(),
        tls_truststore: None,
        tls_truststore_password: String::new(),
        tls_needs_client: false,
        tls_allows_1_3: true,
        run_as_user: None,
        stats_interval: Duration::from_secs(60),
        audit_access: None,
        audit_message: false,
        audit_cache: false,
        audit_stats: false,
        audit_file: None,
        otlp_grpc: None,
        otlp_http: None,
        otlp_headers: Default::default(),
        otlp_interval: Duration::from_secs(10),
        traces_topic: None,
        log_level: LevelFilter::INFO,
        log_format: LogFormat::Text,
        backend_look_back: None,
        gateway: crate::settings::gateway::GatewaySettings {
            lite_checkpoint_interval: Some(Duration::from_secs(5)),
            agent_liveness: Duration::from_secs(30),
            session_idle_expiry: Duration::from_secs(300),
            has_a2a: false,
            a2a_port: 10108,
            a2a_token: None,
            shares_tasks: false,
            task_timeout: Duration::from_secs(120),
            grpc_port: None,
            grpc_idle_expiry: Duration::from_secs(90),
            webhook_allow: Default::default(),
            webhook_secret: None,
            webhook_timeout: Duration::from_secs(10),
            webhook_retry_interval: Duration::from_secs(1),
            worker_liveness: Duration::from_secs(15),
            serves_workers_on_traffic_port: false,
        },
        cluster: crate::settings::cluster::ClusterSettings {
            meta_type: None,
            meta_addr: vec![],
            instance_id: None,
            offset_meta: false,
            needs_cluster: false,
            etcd_user: None,
            etcd_password: None,
            etcd_tls_ca: None,
            etcd_tls_cert: None,
            etcd_tls_key: None,
            secret: None,
            port: 0,
            advertised_addr: None,
            keepalive_interval: Duration::from_secs(10),
            leader_interval: Duration::from_secs(10),
            work_interval: Duration::from_secs(60),
            work_event_time: Duration::from_millis(20),
            work_groups_per_instance: 50,
            work_lag_max: None,
            work_lag_topic: None,
            work_instances_topic: None,
        },
    };
    assert_eq!(defaults(), expected);
    assert_eq!(settings_with("eventmesh.storage.type=Memory").wal_retention_size, 256 << 20);
}

#[test]
fn quantities_carry_their_units() {
    assert_eq!(settings_with("millrace.wal.sync=50ms").wal_sync, Some(Duration::from_millis(50)));
    assert_eq!(
        settings_with("millrace.dedup.window=5M").dedup_window,
        Some(Duration::from_mins(5))
    );
    assert_eq!(settings_with("millrace.wal.segment.size=1GB").wal_segment_size, 1_000_000_000);
    assert_eq!(settings_with("millrace.wal.segment.size=1.5 mib").wal_segment_size, 3 << 19);
    assert_eq!(settings_with("MaxMessageSize=65536").message_size_max, 65536);
}

#[test]
fn some_values_mean_off() {
    assert_eq!(settings_with("millrace.wal.sync=ALWAYS").wal_sync, None);
    assert_eq!(settings_with("millrace.dedup.window=0s").dedup_window, None);
    assert_eq!(settings_with("eventmesh.admin.token=").admin_token, None);
    assert_eq!(settings_with("eventmesh.ws.port=-7").ws_port, None);
    assert_eq!(settings_with("eventmesh.ws.port=0").ws_port, Some(0));
}

#[test]
fn lists_and_addresses_are_parsed() {
    assert_eq!(settings_with("millrace.cores=7, 0,2-4").cores.unwrap(), [7, 0, 2, 3, 4]);
    assert_eq!(
        settings_with("millrace.topic.pins=fx/>=0, a=b = 3").topic_pins,
        [("fx/>".to_owned(), 0), ("a=b".to_owned(), 3)]
    );
    assert_eq!(
        settings_with("millrace.cors.origins=HTTPS://App.Example/, http://[::1]:3000,*")
            .cors_origins,
        ["https://app.example", "http://[::1]:3000", "*"]
    );
    assert_eq!(
        settings_with("eventmesh.http.advertisedAddr=[::1]:80").advertised_addr.unwrap(),
        "[::1]:80"
    );
}

#[test]
fn aliases_take_their_own_products_values() {
    assert_eq!(settings_with("max_message_redelivery=3").attempts_max, 4);
    assert_eq!(settings_with("max_message_redelivery=0").attempts_max, 0);
    assert_eq!(settings_with("millrace.delivery.attempts.max=3").attempts_max, 3);
    assert_eq!(settings_with("logLevel=SEVERE").log_level, LevelFilter::ERROR);
    assert_eq!(settings_with("LogLevel=DEBUG").log_level, LevelFilter::DEBUG);
}

#[test]
fn a_bad_value_names_its_key_its_origin_and_what_is_allowed() {
    assert_eq!(
        load_all(&[], &[("MILLRACE_SHARDS", "many")], "").unwrap_err().to_string(),
        "millrace.shards (from environment variable MILLRACE_SHARDS): \"many\" is not allowed; \
         expected a whole number from 1 to 1024"
    );
    assert_eq!(error_for("millrace.shards"), "-Dmillrace.shards must have the form -Dkey=value");
}

#[test]
fn bad_values_are_refused() {
    let cases: &[(&str, &[&str])] = &[
        ("millrace.bind", &["", "localhost", "127.0.0.1:80"]),
        ("eventmesh.http.port", &["", "-1", "65536"]),
        ("eventmesh.ws.port", &["off", "65536"]),
        ("eventmesh.http.advertisedAddr", &["a", ":80", "a:0", "a:65536", "u@a:1", "http://a:1"]),
        ("millrace.cors.origins", &["a.example", "http://a/b", "http://*.a", "://a", "http://a:x"]),
        ("millrace.shards", &["0", "1025", "1.5"]),
        ("millrace.cores", &[",", "3-1", "0-2,1", "-1", "1024", "0-99999999999"]),
        ("millrace.data.dir", &[""]),
        ("millrace.wal.sync", &["0", "50", "999us", "never"]),
        ("millrace.wal.segment.size", &["4095", "2GiB", "-4KiB", "64 pages"]),
        ("millrace.wal.pagecache.size", &["4095", "2PiB"]),
        ("millrace.wal.retention.size", &["63KiB", "99999999999999999999999GiB"]),
        ("millrace.wal.retention.age", &["99ms", "101y", "99999999999999999999d"]),
        ("millrace.topic.pins", &["fx", "=1", "fx=", "fx=1024"]),
        ("MaxMessageSize", &["127", "33MiB"]),
        ("millrace.delivery.ack.timeout", &["0", "13h"]),
        ("max_message_redelivery", &["-1", "few"]),
        ("millrace.delivery.inflight.max", &["0", "100001"]),
        ("millrace.log.level", &["", "loud"]),
    ];
    for (key, values) in cases {
        for value in *values {
            let message = error_for(&format!("{key}={value}"));
            let expected = format!("{key} (from -D): {value:?} is not allowed");
            assert!(message.starts_with(&expected), "{message}");
        }
    }
}
