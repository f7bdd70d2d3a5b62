//! Rate limits, and the limits on connections and feeds.

use crate::access_file::*;

fn set(broker: &Broker, method: &str, limit: Value) -> Reply {
    broker.admin.call(method, "/admin/ratelimit", &[], limit.to_string().as_bytes())
}

#[test]
fn a_rate_limit_counts_events_survives_a_checkpoint_and_can_be_removed() {
    let mut broker = tiny_segments().set("millrace.wal.logs=1").start();
    let limit = json!({"topic": TOPIC, "capacity": 5, "rate": 0.001});
    assert_eq!(set(&broker, "PUT", limit.clone()).expect(200).json(), json!({"status": "ok"}));
    broker.fill(TOPIC, 1..=3);
    broker
        .post("/events/publish-batch?topic=orders", json!([event(4), event(5), event(6)]))
        .refused(429, "rate_limited", TOPIC);
    broker.fill(TOPIC, 4..=5);
    broker.post("/events/request?topic=orders", event(6)).expect(429);
    assert_eq!(broker.admin.get("/admin/metrics").json()["rateLimited"], 4);

    broker.fill_bulky("other", 1..=1000);
    broker.kill();
    broker.restart();
    assert_eq!(broker.admin.get("/admin/ratelimit").json(), json!([limit]));
    broker.fill(TOPIC, 6..=10);
    broker.try_publish(TOPIC, &event(11)).expect(429);
    for was_there in [true, false] {
        let reply = broker.admin.call("DELETE", "/admin/ratelimit?topic=orders", &[], b"");
        assert_eq!(reply.expect(200).json(), json!({"removed": was_there}));
    }
    broker.restart();
    broker.fill(TOPIC, 11..=20);
}

#[test]
fn a_rate_limit_refills_and_one_without_capacity_blocks() {
    let broker = plain().start();
    set(&broker, "POST", json!({"topic": TOPIC, "capacity": 2, "rate": 5})).expect(200);
    broker.fill(TOPIC, 1..=2);
    eventually("it has refilled", || broker.try_publish(TOPIC, &event(3)).status == 202);
    set(&broker, "PUT", json!({"topic": TOPIC, "rate": 1e9})).expect(200);
    broker.try_publish(TOPIC, &event(4)).expect(429);
    for (bad, naming) in [
        (json!({"capacity": 1}), "topic"),
        (json!({"topic": "t", "rate": -1}), "rate"),
        (json!({"topic": "t", "rate": "NaN"}), "rate"),
        (json!({"topic": "t", "capacity": 1.5}), "capacity"),
    ] {
        set(&broker, "PUT", bad).refused(400, "invalid_parameter", naming);
    }
    broker.admin.call("PUT", "/admin/ratelimit", &[], b"{").expect(400);
}

#[test]
fn connections_and_feeds_are_refused_beyond_their_limits_but_not_an_operator() {
    let broker = broker!("millrace.connections.max=2", "millrace.connection.feeds.max=1");
    let mut sockets = [broker.socket("/ws"), broker.socket("/ws")];
    broker.raw().reply().refused(503, "overloaded", "millrace.connections.max");
    assert_eq!(broker.metric("millrace_connections_refused_total"), 1);
    sockets[0].call(json!({"op": "feed", "id": 1, "topic": "a"}));
    assert_eq!(sockets[0].json()["op"], "live");
    assert_eq!(
        sockets[0].call(json!({"op": "feed", "id": 2, "topic": "b"}))["code"],
        "limit_reached"
    );
}
