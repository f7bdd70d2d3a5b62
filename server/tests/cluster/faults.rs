//! Each fault strikes the owner of a group, under load.

use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::rig::*;
use crate::traffic::{Traffic, worker};
use crate::valve::Valve;

/// Returns when acks have been going on for longer than a fault may repeat, with an owner's number.
fn under_load(cluster: &Cluster) -> (Traffic, usize) {
    let traffic = Traffic::start(cluster);
    traffic.await_progress(true);
    sleep(Duration::from_secs(3));
    (traffic, cluster.owner_of(&worker(0, 0)))
}

/// Shuts one of an owner's valves until `meanwhile` returns.
fn cut_off(
    valve: fn(&Instance) -> &Valve,
    meanwhile: impl FnOnce(&Cluster, &Traffic, usize),
) -> (Cluster, usize) {
    let cluster = Cluster::of(3, &[]);
    let ((traffic, owner), fault) = (under_load(&cluster), Instant::now());
    valve(&cluster.instances[owner]).set_shut(true);
    meanwhile(&cluster, &traffic, owner);
    valve(&cluster.instances[owner]).set_shut(false);
    cluster.await_whole();
    traffic.check(Some(fault));
    (cluster, owner)
}

#[test]
#[ignore = "needs Kafka and etcd"]
fn an_instance_is_killed() {
    let mut cluster = Cluster::of(3, &[]);
    let ((traffic, owner), fault) = (under_load(&cluster), Instant::now());
    cluster.instances[owner].broker.kill();
    traffic.await_progress(true);
    cluster.restart(owner);
    traffic.follow_restarts(&cluster);
    cluster.await_whole();
    traffic.check(Some(fault));
}

#[test]
#[ignore = "needs Kafka and etcd"]
fn an_instance_is_paused_past_its_lease_and_wakes() {
    let mut cluster = Cluster::of(3, &[]);
    let ((traffic, owner), fault) = (under_load(&cluster), Instant::now());
    cluster.instances[owner].broker.process.signal(Signal::STOP);
    cluster[owner + 1].await_metric("millrace_cluster_members", 2);
    traffic.await_progress(true);
    cluster.instances[owner].broker.process.signal(Signal::CONT);
    cluster[owner].await_metric("millrace_cluster_leases_lost_total", 1);
    cluster.await_whole();
    traffic.check(Some(fault));
}

#[test]
#[ignore = "needs Kafka and etcd"]
fn an_instance_is_cut_off_from_etcd() {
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
fn an_instance_is_cut_off_from_kafka() {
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
fn an_instance_is_cut_off_from_its_peers() {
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
fn etcd_is_away_and_restarts() {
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
fn etcd_compacts_what_a_watch_has_missed() {
    let Some(cluster) = Cluster::with_own_etcd() else { return };
    let ((traffic, owner), fault) = (under_load(&cluster), Instant::now());
    cluster.instances[owner].to_etcd.set_shut(true);
    // Its watch has then run out, and the next asks for what is gone.
    sleep(LEASE);
    cluster[owner + 1].admin.post("/admin/ratelimit", json!({"topic": "shut"})).expect(200);
    traffic.await_progress(true);
    cluster.compact();
    cluster.instances[owner].to_etcd.set_shut(false);
    eventually("the limit arrives", || {
        cluster[owner].admin.get("/admin/ratelimit").json()[0]["topic"] == "shut"
    });
    cluster.await_whole();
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
        traffic.follow_restarts(&cluster);
        cluster.await_whole();
        traffic.await_progress(true);
    }
    traffic.check(None);
}
