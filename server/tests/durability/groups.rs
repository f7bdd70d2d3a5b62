//! Group membership and liveness, and which member gets which event.

use std::thread;

use crate::support::*;

#[test]
fn each_group_and_each_single_subscriber_gets_everything() {
    let broker = plain().start();
    broker.join("billing", json!({"group": "billing"}));
    broker.join("unnamed", json!({}));
    broker.subscribe("audit", TOPIC, "BROADCAST");
    broker.subscribe("search", TOPIC, "MULTICAST");
    broker.fill(TOPIC, 1..=4);
    for client in ["billing", "unnamed", "audit", "search"] {
        assert_eq!(numbers(&broker.consume(client, 4)), [1, 2, 3, 4], "{client}");
    }
}

#[test]
fn subscribing_again_updates_the_limits_and_keeps_the_position() {
    let broker = plain().start();
    let first = broker.subscribe_with("a", TOPIC, "BROADCAST", json!({"maxInFlight": 1}));
    broker.fill(TOPIC, 1..=4);
    broker.ack(&broker.take("a", 1));
    let options = json!({"maxInFlight": 2, "start": "earliest"});
    assert_eq!(broker.subscribe_with("a", TOPIC, "BROADCAST", options), first);
    assert_eq!(numbers(&broker.take("a", 2)), [2, 3]);
    broker.assert_drained("a");
}

#[test]
fn another_mode_group_or_option_is_a_conflict_also_after_a_restart() {
    let mut broker = plain().start();
    broker.join("a", json!({}));
    broker.restart();
    let refused = |client: &str, field: &str, value: Value| {
        let body = json!({"clientId": client, "topic": TOPIC, "mode": "LOAD_BALANCE"});
        broker
            .post("/events/subscribe", with(body, json!({field: value})))
            .refused(409, "conflict", field);
    };
    refused("a", "mode", json!("BROADCAST"));
    refused("a", "group", json!("other"));
    refused("b", "exclusive", json!(true));
    refused("b", "respectTtl", json!(false));
    refused("b", "overflow", json!("drop-oldest"));
    for field in ["ackTimeoutMs", "maxAttempts", "maxInFlight", "maxBacklogBytes"] {
        refused("b", field, json!(77));
    }
    // Spelling out a default changes nothing.
    broker.join("b", json!({"maxAttempts": 6}));
}

#[test]
fn subscribe_and_unsubscribe_are_stored_before_they_are_answered() {
    let mut broker = plain().set("millrace.wal.sync=10s").start();
    for client in ["stays", "goes"] {
        broker.subscribe_broadcast(client, TOPIC, json!({}));
    }
    broker.fill(TOPIC, 1..=2);
    assert!(broker.unsubscribe("goes", TOPIC));
    broker.kill();
    broker.restart();
    assert_eq!(numbers(&broker.consume("stays", 2)), [1, 2]);
    assert!(!broker.unsubscribe("goes", TOPIC));
}

#[test]
fn a_full_member_is_skipped() {
    let broker = plain().start();
    for client in ["slow", "quick"] {
        broker.join(client, json!({"maxInFlight": 2}));
    }
    broker.fill(TOPIC, 1..=8);
    let quick: Vec<_> = (0..3)
        .flat_map(|_| {
            let taken = broker.take("quick", 2);
            broker.ack(&taken);
            numbers(&taken)
        })
        .collect();
    assert_eq!(quick, [2, 4, 5, 6, 7, 8]);
    assert_eq!(numbers(&broker.consume("slow", 2)), [1, 3]);
}

#[test]
fn a_silent_members_unfetched_events_return_with_no_attempt_used() {
    let broker = plain().start();
    for client in ["silent", "busy"] {
        broker.join(client, json!({"ackTimeoutMs": 500, "maxAttempts": 1}));
    }
    broker.fill(TOPIC, 1..=6);
    let mut taken = attempts_of(&broker.take("busy", 6));
    taken.sort_unstable();
    assert_eq!(taken, [1, 2, 3, 4, 5, 6].map(|number| (number, 1)));
}

#[test]
fn an_open_stream_keeps_a_member_live_past_the_ack_timeout() {
    let broker = plain().start();
    let options = json!({"ackTimeoutMs": 100, "maxAttempts": 1});
    broker.join("streaming", options.clone());
    let mut stream = broker.sse("/events/stream?clientId=streaming");
    broker.join("silent", options);
    thread::sleep(3 * SHORT_WAIT);
    broker.fill(TOPIC, 1..=4);
    let mut taken = numbers(&stream.values(4));
    taken.sort_unstable();
    assert_eq!(taken, [1, 2, 3, 4]);
}

#[test]
fn a_silent_holder_of_an_exclusive_queue_is_replaced() {
    let broker = plain().start();
    for client in ["silent", "next"] {
        broker.join(client, json!({"exclusive": true, "ackTimeoutMs": 500, "maxAttempts": 0}));
    }
    broker.fill(TOPIC, 1..=3);
    assert_eq!(attempts_of(&broker.take("next", 3)), [(1, 1), (2, 1), (3, 1)]);
}

#[test]
fn after_a_restart_only_members_that_come_back_get_events() {
    let mut broker = plain().start();
    for client in ["gone", "back"] {
        broker.join(client, json!({}));
    }
    broker.fill(TOPIC, 1..=4);
    broker.restart();
    assert_eq!(numbers(&broker.consume("back", 4)), [1, 2, 3, 4]);
}

#[test]
fn a_key_moves_only_when_none_of_its_events_is_in_flight() {
    let broker = plain().start();
    let round = |first: u64| (0..12).map(move |key| keyed(first + key, key));
    broker.join("old", json!({}));
    broker.publish_batch(TOPIC, round(0));
    let mut held = broker.take("old", 12);

    broker.join("new", json!({}));
    broker.publish_batch(TOPIC, round(100));
    broker.assert_drained("new");
    held.extend(broker.take("old", 12));
    broker.ack(&held);

    broker.publish_batch(TOPIC, round(200));
    assert!(numbers(&broker.take("new", 1))[0] >= 200);
}

#[test]
fn a_delayed_nack_holds_back_its_key_and_no_other() {
    let broker = plain().start();
    broker.join("a", json!({}));
    broker.publish(TOPIC, &keyed(1, "held"));
    let first = broker.take("a", 1);
    broker.nack(&first[0], json!({"delayMs": 3_600_000}));
    broker.publish_batch(TOPIC, [keyed(2, "held"), keyed(3, "free")]);
    assert_eq!(numbers(&broker.consume("a", 1)), [3]);
    broker.ack(&first);
    assert_eq!(numbers(&broker.consume("a", 1)), [2]);
}

#[test]
fn one_poll_serves_topics_of_both_shards_and_one_ack_settles_them() {
    let broker = plain().set("millrace.topic.pins=left=0,right=1").start();
    for (topic, number) in [("left", 1), ("right", 2)] {
        broker.subscribe_broadcast("a", topic, json!({}));
        broker.fill(topic, [number]);
    }
    let taken = broker.poll("a", 10, TIMEOUT / 2);
    assert_eq!((taken.len(), broker.ack(&taken)), (2, 2));
}
