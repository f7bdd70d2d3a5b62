use super::*;

const UNSUPPORTED: &str = "is not supported by this version";

#[test]
fn a_missing_feature_is_refused_from_any_source() {
    for result in [
        load_all(&["eventmesh.grpc.port=10205"], &[], ""),
        load_all(&[], &[("EVENTMESH_A2A_ENABLED", "true")], ""),
        load_all(&[], &[], "millrace.webhook.allow=example.com"),
    ] {
        let message = result.unwrap_err().to_string();
        assert!(message.contains(UNSUPPORTED), "{message}");
    }
}

#[test]
fn a_refusal_points_to_the_remedy() {
    assert_eq!(
        refusal("eventmesh.grpc.port=10205"),
        format!(
            "eventmesh.grpc.port (from -D): gRPC {UNSUPPORTED}; remove the key or set it to -1"
        )
    );
}

#[test]
fn a_missing_feature_may_be_turned_off() {
    for assignment in [
        "eventmesh.grpc.port=-1",
        "MaxBatchingTime=0ms",
        "millrace.bandwidth.max=0KiB",
        "eventmesh.tls.keystore=",
        "eventmesh.a2a.enabled=FALSE",
        "eventmesh.delivery.topology=local_sticky_pull",
        "work.interval=60s",
    ] {
        assert_eq!(with(assignment), defaults());
    }
    let overridden = load_all(&["eventmesh.grpc.port=-1"], &[], "eventmesh.grpc.port=10205");
    assert!(overridden.unwrap().warnings.is_empty());
}

#[test]
fn keys_without_effect_warn() {
    for (key, problem) in [
        ("millrace.kafka.linger.ms", "does not apply to this storage type"),
        ("sasl.mechanism", "does not apply to this storage type"),
        ("mongodb.uri", "does not apply to Millrace"),
        ("kafka.num.stream.threads", "does not apply to Millrace"),
        ("millrace.shard", "is unknown; the nearest key is millrace.shards"),
        ("millrace.wal.snyc", "is unknown; the nearest key is millrace.wal.sync"),
        ("wal.sync", "is unknown; the nearest key is millrace.wal.sync"),
        ("millrace.http.port", "is unknown; the nearest key is eventmesh.http.port"),
        ("EVENTMESH.HTTP.PROT", "is unknown; the nearest key is eventmesh.http.port"),
        ("millrace.acess.file", "is unknown; the nearest key is millrace.access.file"),
    ] {
        let loaded = define(&format!("{key}=1")).unwrap();
        assert_eq!(loaded.warnings, [format!("{key} (from -D) {problem}")]);
        assert_eq!(loaded.settings, defaults());
    }
}
