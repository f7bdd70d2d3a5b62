//! Demand and wills reach across instances.

use crate::harness::*;

#[test]
#[ignore = "needs Kafka and etcd"]
fn demand_covers_the_readers_of_all_instances() {
    let mut cluster = Cluster::of(2, &[]);
    let _early = cluster[1].sse("/feed?topic=fx&subject=A");
    let mut publisher = cluster[0].socket("/ws");
    assert_eq!(publisher.call(json!({"op": "demand", "id": 1, "topic": "fx"}))["op"], "ok");
    let mut expect = |op, subject| {
        assert_eq!(publisher.json(), json!({"op": op, "topic": "fx", "subject": subject}))
    };
    expect("wanted", "A");
    let late = cluster[1].sse("/feed?topic=fx&subject=B");
    expect("wanted", "B");
    drop(late);
    expect("unwanted", "B");
    cluster.instances[1].broker.kill();
    expect("unwanted", "A");
}

#[test]
#[ignore = "needs Kafka and etcd"]
fn a_will_marks_prices_on_every_instance_unless_its_publisher_has_moved_to_another() {
    let mut cluster = Cluster::of(2, &["millrace.will.grace=2s"]);
    let leave = |broker: &Broker| {
        let mut socket = broker.socket("/ws");
        let event = with(event("dead"), json!({"subject": "status"}));
        let will = json!({"op": "will", "id": 1, "topic": "fx", "event": event, "stale": true, "heartbeat": 600_000});
        assert_eq!(socket.call(will)["op"], "ok");
        socket
    };
    let is_stale = |broker: &Broker| {
        broker.get("/snapshot?topic=fx&subject=A").expect(200).json()["events"][0]["emstale"]
            == true
    };
    cluster[0].publish("fx", &with(event(1), json!({"subject": "A", "data": 1})));
    let _first = leave(&cluster[0]);
    cluster.instances[0].broker.kill();
    let second = leave(&cluster[1]);
    cluster.restart(0);
    cluster.await_healthy();
    std::thread::sleep(std::time::Duration::from_secs(5));
    assert!(!is_stale(&cluster[0]) && !is_stale(&cluster[1]));
    drop(second);
    eventually("the marks", || is_stale(&cluster[0]) && is_stale(&cluster[1]));
}
