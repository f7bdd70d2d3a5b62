//! Subscriptions, used from instances that do not own them.

use std::thread;
use std::time::Duration;

use crate::harness::*;

fn attempts_of(deliveries: &[Value]) -> Vec<(&str, u64)> {
    let mut attempts: Vec<_> = ids(deliveries)
        .into_iter()
        .zip(deliveries.iter().map(|it| it["attempt"].as_u64().unwrap()))
        .collect();
    attempts.sort_unstable();
    attempts
}

#[test]
#[ignore = "needs Kafka and etcd"]
fn any_instance_serves_a_subscription_and_names_its_owner() {
    let cluster = Cluster::of(3, &[]);
    let first = cluster[0].subscribe("a", "sales", "BROADCAST");
    let owner = cluster.owner_of("a");
    assert_eq!(first["instanceUrl"], format!("http://i{owner}.example:80"));
    assert_eq!(cluster[owner + 1].subscribe("a", "sales", "BROADCAST"), first);
    let other_mode = json!({"clientId": "a", "topic": "sales", "mode": "LOAD_BALANCE"});
    cluster[owner + 2].post("/events/subscribe", other_mode).refused(409, "conflict", "mode");

    cluster[owner + 2].publish_batch("sales", (0..20).map(spread));
    let taken = cluster[owner + 1].take("a", 20);
    assert_eq!(sorted(&taken), all(0..20));
    assert_eq!((cluster[owner + 2].ack(&taken), cluster[owner].ack(&taken)), (20, 0));

    let mut stream = cluster[owner + 1].sse("/events/stream?clientId=a");
    cluster[owner].publish("sales", &spread(20));
    assert_eq!(attempts_of(&stream.values(1)), [("20", 1)]);
    drop(stream);
    let again = cluster[owner + 2].take("a", 1);
    assert_eq!((attempts_of(&again), cluster[owner].ack(&again)), (vec![("20", 2)], 1));

    assert!(
        cluster[owner + 1].unsubscribe("a", "sales")
            && !cluster[owner + 2].unsubscribe("a", "sales")
    );
    cluster[0].publish("sales", &spread(21));
    cluster[0].subscribe("next", "sales", "BROADCAST");
    assert_eq!(ids(&cluster[1].take("next", 1)), ["21"]);
}

#[test]
#[ignore = "needs Kafka and etcd"]
fn a_new_owner_repeats_only_what_was_unacked_even_from_before_its_mirror() {
    for topics in ["fx/a", "fx/*"] {
        let mut cluster = Cluster::of(1, &["millrace.cache.expiry=1s"]);
        cluster[0].subscribe_with("a", topics, "MULTICAST", json!({"filter": "id <> '9'"}));
        cluster[0].publish_batch("fx/a", (0..10).map(spread));
        let mut taken = cluster[0].take("a", 9);
        taken.retain(|it| !["2", "5"].contains(&text(&it["event"]["id"])));
        cluster[0].ack(&taken);
        cluster[0].publish("fx/a", &spread(10));
        cluster.instances[0].broker.stop();

        // A mirror always begins at least 5 s back.
        thread::sleep(Duration::from_secs(6));
        cluster.add(&[]);
        assert_eq!(
            attempts_of(&cluster[1].take("a", 3)),
            [("10", 1), ("2", 2), ("5", 2)],
            "{topics}"
        );
        cluster[1].assert_drained("a");
    }
}

#[test]
#[ignore = "needs Kafka and etcd"]
fn a_stream_that_waits_on_the_new_owner_gets_the_groups_that_move_there() {
    let mut cluster = Cluster::of(2, &["millrace.wal.logs=1"]);
    (0..8).for_each(|topic| drop(cluster[0].subscribe("a", &format!("t{topic}"), "BROADCAST")));
    let mut stream = cluster[0].sse("/events/stream?clientId=a");
    assert!(
        (1..8).contains(
            &cluster[0].admin.get("/admin/subscriptions").json().as_array().unwrap().len()
        )
    );
    let moving = cluster[1].admin.get("/admin/subscriptions").json()[0]["topic"].clone();
    cluster.instances[1].broker.stop();
    cluster[0].publish(text(&moving), &spread(1));
    assert_eq!(stream.event().json()["topic"], moving);
}

#[test]
#[ignore = "needs Kafka and etcd"]
fn a_start_and_a_seek_are_kept_by_the_cluster() {
    let mut cluster = Cluster::of(2, &[]);
    cluster[0].publish_batch("sales", (0..5).map(spread));
    cluster[1].subscribe_with("a", "sales", "BROADCAST", json!({"start": "earliest"}));
    assert_eq!(cluster[0].ack(&cluster[1].take("a", 5)), 5);
    let owner = cluster.owner_of("a");
    let seek = json!({"clientId": "a", "topic": "sales", "start": "2020-01-01T00:00:00Z"});
    cluster[owner + 1].admin.post("/admin/subscriptions/seek", seek).expect(200);
    cluster.instances[owner].broker.kill();
    assert_eq!(sorted(&cluster[owner + 1].take("a", 5)), all(0..5));
}

#[test]
#[ignore = "needs Kafka and etcd"]
fn dead_letters_reach_a_subscriber_anywhere_and_are_replayed_by_their_owner() {
    let cluster = Cluster::of(2, &[]);
    cluster[0].subscribe("a", "sales", "BROADCAST");
    cluster[1].subscribe("undertaker", "sales_DLQ", "BROADCAST");
    let owner = cluster.owner_of("a");
    cluster[0].publish("sales", &spread(1));
    let id = cluster[owner + 1].take("a", 1)[0]["deliveryId"].clone();
    cluster[owner + 1]
        .post("/events/nack", json!({"deliveryId": id, "requeue": false}))
        .expect(200);
    assert_eq!(cluster[0].take("undertaker", 1)[0]["event"]["emdlqreason"], "rejected");
    assert_eq!(
        cluster[owner].admin.post("/admin/dlq/replay?topic=sales", "").json()["replayed"],
        1
    );
    assert_eq!(cluster[owner + 1].take("a", 1)[0]["event"], spread(1));
}

#[test]
#[ignore = "needs Kafka and etcd"]
fn an_event_whose_dead_letter_the_backend_lacks_is_not_lost_with_its_owner() {
    let mut cluster = Cluster::of(2, &[]);
    cluster[0].subscribe("a", "sales", "BROADCAST");
    let owner = cluster.owner_of("a");
    cluster[0].publish("sales", &spread(1));
    let id = cluster[owner].take("a", 1)[0]["deliveryId"].clone();
    cluster.instances[owner].to_kafka.set_blocked(true);
    cluster[owner].post("/events/nack", json!({"deliveryId": id, "requeue": false})).expect(200);
    cluster[owner].await_metric("eventmesh_dlq_count", 1);
    // After this pause the group's position has been written to etcd.
    thread::sleep(Duration::from_millis(1200));
    cluster.instances[owner].broker.kill();
    assert_eq!(attempts_of(&cluster[owner + 1].take("a", 1)), [("1", 2)]);
}

#[test]
#[ignore = "needs Kafka and etcd"]
fn a_reply_reaches_its_request_from_another_instance() {
    let cluster = Cluster::of(3, &[]);
    let (mut requests, requester) = (cluster[1].feed("quotes"), cluster[0].traffic.clone());
    let pending_request = thread::spawn(move || {
        requester.post("/events/request?topic=quotes&timeoutMs=30000", event("q"))
    });
    let reply =
        json!({"correlationId": requests.event().json()["emcorrelationid"], "event": event("r")});
    cluster[2].post("/events/reply", &reply).expect(200);
    assert_eq!(pending_request.join().unwrap().expect(200).json()["id"], "r");
    cluster[2].post("/events/reply", &reply).refused(404, "unknown_correlation", "correlation");
    assert_eq!(cluster[2].metric("millrace_replies_dropped_total"), 1);
}

#[test]
#[ignore = "needs Kafka and etcd"]
fn a_stale_owner_delivers_settles_and_records_nothing() {
    let cluster = Cluster::of(2, &[]);
    cluster[0].subscribe("a", "sales", "BROADCAST");
    let (stale, successor) = (cluster.owner_of("a"), cluster.owner_of("a") + 1);
    cluster[0].publish_batch("sales", (0..2).map(spread));
    eventually("both are there", || {
        cluster[stale].admin.get("/admin/subscriptions").json()[0]["lag"] == 2
    });
    // Take a delivery before the cut: an owner that etcd has yet to confirm would leave it to the
    // next owner.
    let held = cluster[stale].take("a", 1);
    cluster.instances[stale].to_etcd.set_blocked(true);

    cluster[successor].await_metric("millrace_cluster_groups_adopted_total", 1);
    let ack = json!({"deliveryId": held[0]["deliveryId"]});
    cluster[stale].post("/events/ack", ack).refused(503, "cluster_unavailable", "progress");
    assert_eq!(cluster[successor].ack(&cluster[successor].take("a", 2)), 2);
    cluster[stale].assert_drained("a");

    // The group then returns to its first owner, with the position that etcd has.
    thread::sleep(Duration::from_secs(1));
    cluster.instances[stale].to_etcd.set_blocked(false);
    cluster[stale].await_metric("millrace_cluster_groups_adopted_total", 1);
    cluster[0].publish("sales", &spread(2));
    assert_eq!(attempts_of(&cluster[stale].take("a", 1)), [("2", 1)]);
    cluster[stale].assert_drained("a");
}
