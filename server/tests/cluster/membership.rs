//! Membership, and what all instances have in common.

use std::time::{Duration, Instant};

use crate::harness::*;

const ACCESS: &str = r#"
[[user]]
name = "al"
token = "al's"
tenant = "acme"

[[user]]
name = "bo"
token = "bo's"
tenant = "acme"

[[rule]]
user = "*"
topic = "fx"
actions = ["publish", "subscribe"]
effect = "allow"
"#;

const DENIAL: &str = r#"
[[rule]]
user = "al"
topic = "fx"
subject = "s1"
actions = ["publish", "subscribe"]
effect = "deny"
"#;

#[test]
#[ignore = "needs Kafka and etcd"]
fn there_is_one_leader_and_another_when_it_goes() {
    let mut cluster = Cluster::of(3, &[]);
    let leader =
        |broker: &Broker| Some(status(broker)["leader"].as_str()?[1..].parse::<usize>().unwrap());
    let first = wait_for("a leader", || leader(&cluster[0]));
    cluster.instances[first].broker.stop();
    let second = wait_for("another", || leader(&cluster[first + 1]).filter(|it| *it != first));
    cluster[second].await_metric("millrace_cluster_leader", 1);
    cluster[second].await_metric("millrace_cluster_members", 2);
}

#[test]
#[ignore = "needs Kafka and etcd"]
fn another_namespace_is_another_cluster_and_another_secret_gets_no_link() {
    let mut cluster = Cluster::of(1, &[]);
    cluster.add(&[&format!("millrace.namespace=t{}", fastrand::u32(..))]);
    cluster.add(&["millrace.cluster.secret=open barley"]);
    cluster[0].await_log("millrace.cluster.secret differs");
    cluster[1].await_metric("millrace_cluster_members", 1);
    assert_eq!(
        ["members", "links"].map(|it| cluster[0].metric(&format!("millrace_cluster_{it}"))),
        [2, 0]
    );
}

#[test]
#[ignore = "needs Kafka and etcd"]
fn etcd_may_require_tls_a_certificate_and_a_password() {
    let folder = tempfile::tempdir().unwrap();
    // The files have a byte order mark and CRLF, as an editor on Windows saves them.
    let file = |name| {
        let pem =
            std::fs::read_to_string(format!("{}/{name}.pem", variable("ETCD_FILES"))).unwrap();
        let path = folder.path().join(name);
        std::fs::write(&path, format!("\u{feff}{}", pem.replace('\n', "\r\n"))).unwrap();
        format!("millrace.etcd.tls.{name}={}", path.display())
    };
    let address = format!("eventmesh.meta.addr=127.0.0.1:1,{}", variable("ETCD_GUARDED"));
    let (user, password) = ("millrace.etcd.user=alice", "millrace.etcd.password=wonderland");
    let mut cluster =
        Cluster::of(2, &[&address, &file("ca"), &file("cert"), &file("key"), user, password]);
    cluster[0].subscribe("a", "sales", "BROADCAST");
    cluster[0].publish("sales", &spread(1));
    assert_eq!(ids(&cluster[1].take("a", 1)), ["1"]);

    cluster.add(&["millrace.etcd.password=looking-glass"]);
    let error = || status(&cluster[2])["meta"]["error"].as_str().map(str::to_owned);
    eventually("it says why", || error().is_some_and(|it| it.contains("authentication failed")));
}

#[test]
#[ignore = "needs Kafka and etcd"]
fn a_rate_limit_holds_on_every_instance() {
    let cluster = Cluster::of(2, &[]);
    let publish =
        |number: usize| cluster[number].post("/events/publish?topic=fx", spread(1)).status;
    cluster[0].admin.post("/admin/ratelimit", json!({"topic": "fx", "capacity": 0})).expect(200);
    assert_eq!(publish(0), 429);
    eventually("it holds on the other", || publish(1) == 429);
    assert_eq!(
        cluster[1].admin.call("DELETE", "/admin/ratelimit?topic=fx", &[], b"").json()["removed"],
        true
    );
    eventually("it is lifted", || publish(0) == 202);
}

#[test]
#[ignore = "needs Kafka and etcd"]
fn rights_and_shared_rules_hold_on_every_instance_and_without_etcd() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("access.toml"), ACCESS).unwrap();
    let mut cluster =
        Cluster::of(2, &[&format!("millrace.access.file={}/access.toml", folder.path().display())]);
    let share =
        |rules: &str| cluster[0].admin.call("PUT", "/admin/cluster/rules", &[], rules.as_bytes());
    share("[[rule]]\nuser = 'al'").refused(400, "invalid_parameter", "the shared rules:1");
    share(DENIAL).expect(200);
    eventually("they arrive", || cluster[1].admin.get("/admin/cluster/rules").text == DENIAL);

    let [al, bo] =
        ["al's", "bo's"].map(|token| [0, 1].map(|number| cluster[number].with_token(token)));
    al[0].subscribe("desk", "fx", "BROADCAST");
    for number in [0, 1] {
        al[number].post("/events/publish?topic=fx", spread(1)).refused(403, "forbidden", "s1");
        bo[number].publish_batch("fx", [spread(1), spread(2)]);
        let taken = al[number].take("desk", 1);
        bo[number].get("/events/poll?clientId=desk").refused(403, "forbidden", "another user");
        assert_eq!(
            (ids(&taken), bo[number].ack(&taken), al[number].ack(&taken)),
            (vec!["2"], 0, 1)
        );
    }

    cluster.instances[1].broker.kill();
    cluster.instances[1].to_etcd.set_blocked(true);
    cluster.restart(1);
    cluster[1].with_token("al's").post("/events/publish?topic=fx", spread(1)).refused(
        403,
        "forbidden",
        "s1",
    );
}

#[test]
#[ignore = "needs Kafka and etcd"]
fn lag_makes_the_leader_advise_more_instances() {
    let work = [
        "work.interval=200ms",
        "work.maximumMessageLag=10",
        "work.excessMessageLagTopic=lag",
        "work.instancesTopic=instances",
    ];
    let cluster = Cluster::of(2, &work);
    cluster[0].subscribe_with("a", "sales", "LOAD_BALANCE", json!({"group": "billing"}));
    cluster[1].await_metric("millrace_cluster_desired_instances", 1);
    cluster[0].publish_batch("sales", (0..500).map(spread));
    // The advice is capped at the topic's number of partitions.
    cluster[1].await_metric("millrace_cluster_desired_instances", 3);

    let next = |topic| cluster[1].feed(topic).event().json()["data"].clone();
    let (advice, leader) = (next("lag"), status(&cluster[0])["leader"].clone());
    assert_eq!(
        [&advice["_id"], &advice["desired"], &advice["running"]],
        [&leader, &json!(3), &json!(2)]
    );
    let (instances, owner) = (next("instances"), cluster.owner_of("a"));
    assert_eq!(
        [&instances[format!("i{owner}")], &instances[format!("i{}", 1 - owner)]],
        [&json!(["billing"]), &json!([])]
    );
}

#[test]
#[ignore = "needs Kafka and etcd"]
fn requests_to_etcd_grow_with_time_and_not_with_events() {
    let cluster = Cluster::of(1, &[]);
    cluster[0].subscribe("a", "sales", "BROADCAST");
    let (began, before) = (Instant::now(), cluster[0].metric("millrace_meta_requests_total"));
    for round in 0..200 {
        cluster[0].publish_batch("sales", (10 * round..10 * round + 10).map(spread));
        assert_eq!(cluster[0].ack(&cluster[0].take("a", 10)), 10);
    }
    let requests = cluster[0].metric("millrace_meta_requests_total") - before;
    // Allow two position writes and a lease renewal each second, and a watch every third second.
    assert!(requests <= 4 * (began.elapsed() + Duration::from_secs(2)).as_secs(), "{requests}");
}
