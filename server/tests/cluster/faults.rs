//! Each test injects a fault at the owner of a group, under load.

use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::harness::*;
use crate::proxy::Proxy;
use crate::traffic::{Traffic, worker};

/// Starts traffic, and waits until the first acks are too old for a fault to repeat them. Also
/// returns the number of an instance that owns a group.
fn under_load(cluster: &Cluster) -> (Traffic, usize) {
    let traffic = Traffic::start(cluster);
    traffic.await_progress(true);
    sleep(Duration::from_secs(3));
    (traffic, cluster.owner_of(&worker(0, 0)))
}

/// Blocks one of an owner's proxies until `meanwhile` returns.
fn cut_off(
    proxy: fn(&Instance) -> &Proxy,
    meanwhile: impl FnOnce(&Cluster, &Traffic, usize),
) -> (Cluster, usize) {
    let cluster = Cluster::of(3, &[]);
    let ((traffic, owner), fault) = (under_load(&cluster), Instant::now());
    proxy(&cluster.instances[owner]).set_blocked(true);
    meanwhile(&cluster, &traffic, owner);
    proxy(&cluster.instances[owner]).set_blocked(false);
    cluster.await_healthy();
    traffic.check(Some(fault));
    (cluster, owner)
}

#[test]
#[ignore = "needs Kafka and etcd"]
fn no_event_is_lost_when_an_instance_is_killed() {
    let mut cluster = Cluster::of(3, &[]);
    let ((traffic, owner), fault) = (under_load(&cluster), Instant::now());
    cluster.instances[owner].broker.kill();
    traffic.await_progress(true);
    cluster.restart(owner);
    traffic.update_clients(&cluster);
    cluster.await_healthy();
    traffic.check(Some(fault));
}

#[test]
#[ignore = "needs Kafka and etcd"]
fn no_event_is_lost_when_an_instance_is_paused_past_its_lease() {
    let mut cluster = Cluster::of(3, &[]);
    let ((traffic, owner), fault) = (under_load(&cluster), Instant::now());
    cluster.instances[owner].broker.process.signal(Signal::STOP);
    cluster[owner + 1].await_metric("millrace_cluster_members", 2);
    traffic.await_progress(true);
    cluster.instances[owner].broker.process.signal(Signal::CONT);
    cluster[owner].await_metric("millrace_cluster_leases_lost_total", 1);
    cluster.await_healthy();
    traffic.check(Some(fault));
}

#[test]
#[ignore = "needs Kafka and etcd"]
fn no_event_is_lost_when_an_instance_is_cut_off_from_etcd() {
    let (cluster, owner) = cut_off(
        |it| &it.to_etcd,
        |cluster, traffic, owner| {
            cluster[owner + 1].await_metric("millrace_cluster_members", 2);
            traffic.await_progress(true);
            let mut feed = cluster[owner].feed("fx");
            cluster[owner].publish("fx", &event("still"));
            assert_eq!(feed.event().json(), event("still"));
        },
    );
    assert_eq!(cluster[owner].metric("millrace_cluster_leases_lost_total"), 1);
}

#[test]
#[ignore = "needs Kafka and etcd"]
fn no_event_is_lost_when_an_instance_is_cut_off_from_kafka() {
    cut_off(
        |it| &it.to_kafka,
        |cluster, traffic, owner| {
            cluster[owner].await_metric("millrace_cluster_groups_owned", 0);
            traffic.await_progress(true);
        },
    );
}

#[test]
#[ignore = "needs Kafka and etcd"]
fn no_event_is_lost_when_an_instance_is_cut_off_from_its_peers() {
    cut_off(
        |it| &it.from_peers,
        |cluster, traffic, owner| {
            cluster[owner + 1].await_metric("millrace_cluster_links", 1);
            traffic.await_progress(true);
        },
    );
}

#[test]
#[ignore = "needs Kafka and etcd"]
fn no_event_is_lost_when_etcd_is_down_and_restarts() {
    let Some(cluster) = Cluster::with_own_etcd() else { return };
    let ((traffic, _), fault) = (under_load(&cluster), Instant::now());
    cluster.etcd("kill");
    sleep(LEASE);
    traffic.await_progress(false);
    let wanted = json!({"clientId": "late", "topic": "fx", "mode": "BROADCAST"});
    cluster[0].post("/events/subscribe", &wanted).refused(503, "cluster_unavailable", "meta store");
    assert_eq!(status(&cluster[0])["meta"]["status"], "DOWN");
    cluster.etcd("restart");
    traffic.check(Some(fault));
}

#[test]
#[ignore = "needs Kafka and etcd"]
fn an_instance_catches_up_after_etcd_compacts_what_its_watch_missed() {
    let Some(cluster) = Cluster::with_own_etcd() else { return };
    let ((traffic, owner), fault) = (under_load(&cluster), Instant::now());
    cluster.instances[owner].to_etcd.set_blocked(true);
    // By then its watch has timed out, and the next one asks for a revision that is compacted.
    sleep(LEASE);
    cluster[owner + 1].admin.post("/admin/ratelimit", json!({"topic": "shut"})).expect(200);
    traffic.await_progress(true);
    cluster.compact();
    cluster.instances[owner].to_etcd.set_blocked(false);
    eventually("the limit arrives", || {
        cluster[owner].admin.get("/admin/ratelimit").json()[0]["topic"] == "shut"
    });
    cluster.await_healthy();
    traffic.check(Some(fault));
}

#[test]
#[ignore = "needs Kafka and etcd"]
fn a_rolling_restart_repeats_nothing_that_was_acked() {
    let mut cluster = Cluster::of(3, &[]);
    let (traffic, _) = under_load(&cluster);
    for number in 0..3 {
        cluster.instances[number].broker.stop();
        traffic.await_progress(true);
        cluster.restart(number);
        traffic.update_clients(&cluster);
        cluster.await_healthy();
        traffic.await_progress(true);
    }
    traffic.check(None);
}
