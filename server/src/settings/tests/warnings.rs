use super::*;

#[test]
fn a_key_that_needs_another_warns_without_it() {
    for (file, cause) in [
        ("eventmesh.a2a.token=t", "only with eventmesh.a2a.enabled=true"),
        ("eventmesh.a2a.taskstore=meta", "only in a cluster"),
        ("eventmesh.rocketmq5.lite.checkpoint.interval.ms=0", "this storage type"),
        ("kafka.partitions=3", "this storage type"),
        ("batchSize=5", "this storage type"),
        ("eventmesh.storage.type=memory\nmillrace.wal.sync=1s", "this storage type"),
        ("eventmesh.storage.type=kafka\ntrust_store_path=ca.pem", "NOT ENCRYPTED"),
        (
            "eventmesh.storage.type=kafka\nsecurity.protocol=SSL\nsasl.mechanism=PLAIN",
            "has no SASL",
        ),
        ("SslProtocols=TLSv1.3", "TLS IS OFF"),
        ("millrace.audit.file=audit", "when something is audited"),
    ] {
        let warnings = load_all(&[], &[], file).unwrap().warnings;
        assert!(matches!(&warnings[..], [one] if one.contains(cause)), "{file}: {warnings:?}");
    }
}

#[test]
fn an_empty_variable_leaves_the_file_in_force() {
    let loaded = load_all(&[], &[("MILLRACE_ACCESS_FILE", "")], "millrace.access.file=a.toml");
    assert_eq!(loaded.unwrap().settings.access_file, Some("a.toml".into()));
}

#[test]
fn a_default_may_be_spelled_out() {
    for assignment in [
        "eventmesh.grpc.port=-1",
        "MaxBatchingTime=0ms",
        "millrace.bandwidth.max=0KiB",
        "eventmesh.tls.keystore=",
        "eventmesh.a2a.enabled=FALSE",
        "eventmesh.delivery.topology=local_sticky_pull",
        "work.interval=60s",
    ] {
        assert_eq!(settings_with(assignment), defaults());
    }
    let overridden = load_all(&["eventmesh.grpc.port=-1"], &[], "eventmesh.grpc.port=10205");
    assert!(overridden.unwrap().warnings.is_empty());
}

#[test]
fn keys_without_effect_warn() {
    for (key, problem) in [
        ("millrace.kafka.linger.ms", "does not apply to this storage type"),
        ("sasl.mechanism", "does not apply to this storage type"),
        ("eventmesh.connector.admin.port", "does not apply to Millrace"),
        ("mongodb.uri", "does not apply to Millrace"),
        ("kafka.num.stream.threads", "does not apply to Millrace"),
        ("wal.sync", "is unknown; the nearest key is millrace.wal.sync"),
        ("EVENTMESH.HTTP.PROT", "is unknown; the nearest key is eventmesh.http.port"),
    ] {
        let loaded = define(&format!("{key}=1")).unwrap();
        assert_eq!(loaded.warnings, [format!("{key} (from -D) {problem}")]);
        assert_eq!(loaded.settings, defaults());
    }
}
