//! Subscribe, poll, ack and unsubscribe, in the shapes that EventMesh's clients rely on.

use std::time::{Duration, Instant};

use millrace_testkit::{Launcher, TIMEOUT, broker, event, ids, json, text, with};

use crate::{SPLIT_TOPICS, assert_numbered, numbered, split_broker};

on_both_drivers!(the_walkthrough_works);
fn the_walkthrough_works(launcher: Launcher) {
    let mut broker = launcher.start();
    let subscribed = broker.subscribe("billing", "sales", "LOAD_BALANCE");
    let id = uuid::Uuid::parse_str(text(&subscribed["subscriptionId"])).unwrap();
    assert_eq!(subscribed, json!({"subscriptionId": id.to_string(), "instanceUrl": ""}));

    let sale = with(event("a1"), json!({"data": {"cents": 250}}));
    broker.publish("sales", &sale);
    let polled = broker.poll("billing", 100, TIMEOUT / 2);
    let id = text(&polled[0]["deliveryId"]);
    assert_eq!(
        polled,
        [json!({"deliveryId": id, "topic": "sales", "offset": 1, "attempt": 1, "event": sale})]
    );

    let ack = || broker.post("/events/ack", json!({"deliveryId": id}));
    assert_eq!(ack().expect(200).json(), json!({"status": "acked"}));
    ack().refused(404, "unknown_delivery", "deliveryId");

    let unsubscribe =
        || broker.post("/events/unsubscribe", json!({"clientId": "billing", "topic": "sales"}));
    assert_eq!(unsubscribe().expect(200).json(), json!({"removed": true}));
    assert_eq!(unsubscribe().expect(200).json(), json!({"removed": false}));
    broker.publish("sales", &event("a2"));
    broker.assert_drained("billing");
    broker.stop();
}

#[test]
fn each_mode_gets_its_share_of_one_topic() {
    let broker = broker!();
    let subscribers = [
        ("all-1", "BROADCAST"),
        ("all-2", "BROADCAST"),
        ("some", "MULTICAST"),
        ("worker-1", "LOAD_BALANCE"),
        ("worker-2", "LOAD_BALANCE_STICKY"),
    ];
    for (client, mode) in subscribers {
        broker.subscribe(client, "t", mode);
    }
    broker.publish_batch("t", numbered(1..=10));
    for client in ["all-1", "all-2", "some"] {
        assert_numbered(&broker.take(client, 10), 1..=10);
    }
    let mut shared = [broker.take("worker-1", 5), broker.take("worker-2", 5)].concat();
    shared.sort_by_key(|delivery| delivery["offset"].as_u64());
    assert_numbered(&shared, 1..=10);
    subscribers.iter().for_each(|(client, _)| broker.assert_drained(client));
}

#[test]
fn subscribing_twice_makes_one_subscription() {
    let broker = broker!();
    let first = broker.subscribe("c", "t", "BROADCAST");
    broker.publish("t", &event(1));
    assert_eq!(broker.subscribe("c", "t", "BROADCAST"), first);
    assert_numbered(&broker.take("c", 1), 1..=1);
    broker.assert_drained("c");
    let other_mode = json!({"clientId": "c", "topic": "t", "mode": "LOAD_BALANCE"});
    broker.post("/events/subscribe", other_mode).refused(409, "conflict", "mode");
}

#[test]
fn one_client_polls_acks_and_leaves_topics_on_both_shards_at_once() {
    let broker = split_broker();
    for topic in SPLIT_TOPICS {
        broker.subscribe("c", topic, "BROADCAST");
        broker.publish_batch(topic, numbered(1..=3));
    }
    let taken = broker.take("c", 6);
    for topic in SPLIT_TOPICS {
        let own: Vec<_> =
            taken.iter().filter(|delivery| delivery["topic"] == topic).cloned().collect();
        assert_numbered(&own, 1..=3);
    }
    let mut ids: Vec<_> = taken.iter().map(|delivery| text(&delivery["deliveryId"])).collect();
    ids.extend([ids[0], "never given out"]);
    let acked = broker.post("/events/ack", json!({"deliveryIds": ids})).expect(200);
    assert_eq!(acked.json(), json!({"status": "acked", "count": 6}));

    let left = broker.post("/events/unsubscribe", json!({"clientId": "c"})).expect(200);
    assert_eq!(left.json(), json!({"removed": true}));
    broker.await_metric("millrace_subscriptions", 0);
}

#[test]
fn a_parked_poll_is_woken_from_either_shard() {
    let broker = split_broker();
    let mut poller = broker.raw();
    for topic in SPLIT_TOPICS {
        // The poll is parked before there is a subscription, and for longer than this test would
        // wait.
        poller.request("GET", "/events/poll?clientId=c&timeoutMs=600000", "");
        broker.subscribe("c", topic, "BROADCAST");
        broker.publish(topic, &event(topic));
        assert_eq!(ids(poller.reply().expect(200).json().as_array().unwrap()), [topic]);
    }
}

#[test]
fn a_poll_gives_up_to_max_and_at_least_one() {
    let broker = broker!();
    broker.subscribe("c", "t", "BROADCAST");
    broker.publish_batch("t", numbered(1..=200));
    for (max, numbers) in [
        ("&max=3", 1..=3),
        ("&max=0", 4..=4),
        ("&max=-1", 5..=5),
        ("", 6..=105),
        ("&max=99999999999", 106..=200),
    ] {
        let reply =
            broker.get(&format!("/events/poll?clientId=c&timeoutMs=30000{max}")).expect(200);
        assert_numbered(reply.json().as_array().unwrap(), numbers);
    }
}

/// The Java SDK polls again without a pause, whatever the answer.
#[test]
fn empty_and_refused_polls_are_delayed() {
    let broker = broker!();
    let started = Instant::now();
    assert_eq!(broker.get("/events/poll?clientId=unknown&timeoutMs=300").expect(200).text, "[]");
    assert!(started.elapsed() >= Duration::from_millis(300));
    for (query, naming) in
        [("", "clientId"), ("clientId=c&max=x", "max"), ("clientId=c&timeoutMs=x", "timeoutMs")]
    {
        let started = Instant::now();
        broker.get(&format!("/events/poll?{query}")).refused(400, "invalid_parameter", naming);
        assert!(started.elapsed() >= Duration::from_millis(200));
    }
}

#[test]
fn a_delivery_that_is_not_acked_comes_again_with_its_id() {
    let broker = broker!("millrace.delivery.ack.timeout=200ms", "millrace.delivery.attempts.max=0");
    broker.subscribe("c", "t", "BROADCAST");
    broker.publish("t", &event(1));
    let first = broker.take("c", 1).remove(0);
    let again = broker.take("c", 1);
    assert_eq!(again, [with(first, json!({"attempt": 2}))]);
    assert_eq!(broker.ack(&again), 1);
    broker.await_metric("eventmesh_pending_deliveries", 0);
}

#[test]
fn a_bad_field_is_refused_by_name() {
    let broker = broker!();
    for (name, wrong) in [
        ("clientId", json!(null)),
        ("clientId", json!("")),
        ("clientId", json!({})),
        ("topic", json!(null)),
        ("mode", json!(null)),
        ("mode", json!("ROUND_ROBIN")),
        ("group", json!("needs-load-balance")),
        ("exclusive", json!("yes")),
        ("start", json!("yesterday")),
        ("ackTimeoutMs", json!(0)),
        ("maxAttempts", json!(-1)),
        ("maxInFlight", json!(1.5)),
        ("maxBacklogBytes", json!(0)),
        ("overflow", json!("drop-newest")),
    ] {
        let body =
            with(json!({"clientId": "c", "topic": "t", "mode": "BROADCAST"}), json!({name: wrong}));
        broker.post("/events/subscribe", body).refused(400, "invalid_parameter", name);
    }
    for (route, naming) in [
        ("subscribe", "clientId"),
        ("unsubscribe", "clientId"),
        ("ack", "deliveryId"),
        ("nack", "deliveryId"),
    ] {
        let path = format!("/events/{route}");
        broker.post(&path, "").refused(400, "invalid_parameter", naming);
        broker.post(&path, "{").refused(400, "invalid_json", "JSON");
    }
    broker.post("/events/ack", json!({"deliveryIds": [1]})).refused(
        400,
        "invalid_parameter",
        "deliveryIds",
    );
    assert_eq!(broker.metric("millrace_topics"), 0);
}

#[test]
fn a_number_is_a_name_and_an_unknown_field_is_ignored() {
    let broker = broker!();
    let body = json!({"clientId": 7, "topic": 8, "mode": "broadcast", "purpose": {"of": "sdk"}});
    broker.post("/events/subscribe", body).expect(200);
    broker.publish("8", &event(1));
    assert_numbered(&broker.take("7", 1), 1..=1);
}

#[test]
fn subscribers_get_the_advertised_address() {
    let broker = broker!("eventmesh.http.advertisedAddr=broker.example:8080");
    assert_eq!(
        broker.subscribe("c", "t", "BROADCAST")["instanceUrl"],
        "http://broker.example:8080"
    );
}
