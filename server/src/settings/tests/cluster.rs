use super::*;

const CLUSTER: [&str; 4] = [
    "eventmesh.storage.type=kafka",
    "eventmesh.meta.type=etcd",
    "eventmesh.meta.addr=a:2379, https://b:2379/",
    "millrace.cluster.secret=s",
];

fn cluster_with(more: &str) -> Result<LoadedSettings, SettingsError> {
    load_all(&[&CLUSTER[..], &[more]].concat(), &[], "")
}

#[test]
fn a_cluster_that_cannot_work_says_what_is_missing() {
    for (assignment, named) in [
        ("eventmesh.meta.type=nacos", "etcd"),
        ("eventmesh.meta.addr=", "eventmesh.meta.addr"),
        ("millrace.cluster.secret=", "millrace.cluster.secret"),
        ("eventmesh.storage.type=wal", "must be kafka"),
        ("millrace.etcd.user=u", "millrace.etcd.password"),
        ("work.maximumMessageLag=much", "a number of events"),
        ("work.averageMessageTimeEstimate=2s", "1ms to 1s"),
    ] {
        let message = cluster_with(assignment).unwrap_err().to_string();
        assert!(message.contains(named), "{assignment}: {message}");
    }
    assert!(
        error_for("eventmesh.delivery.topology=PARTITION_OWNED_PULL").contains("needs a cluster")
    );
}

#[test]
fn eventmesh_cluster_keys_are_accepted_in_a_cluster_and_warn_outside() {
    for assignment in
        ["eventmesh.delivery.topology=PARTITION_OWNED_PULL", "eventmesh.offset.meta=true"]
    {
        assert_eq!(cluster_with(assignment).unwrap().warnings, [""; 0]);
    }
    let warnings = define("eventmesh.instance.id=a").unwrap().warnings;
    assert_eq!(warnings, ["eventmesh.instance.id (from -D) applies only in a cluster"]);
}

#[test]
fn an_address_without_a_scheme_follows_the_tls_settings() {
    for (assignment, scheme) in
        [("millrace.etcd.tls.ca=", "http"), ("millrace.etcd.tls.ca=ca.pem", "https")]
    {
        let endpoints = cluster_with(assignment).unwrap().settings.cluster.etcd_endpoints();
        assert_eq!(endpoints, [&*format!("{scheme}://a:2379/"), "https://b:2379/"]);
    }
}
