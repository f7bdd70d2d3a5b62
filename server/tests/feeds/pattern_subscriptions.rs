//! Subscriptions to a topic pattern.

use std::time::Duration;

use crate::filtered_subscriptions::{only, try_subscribe};
use crate::helpers::*;

/// Takes and acks exactly `count` deliveries, and returns their numbers, sorted.
pub(crate) fn drain(broker: &Broker, client: &str, count: usize) -> Vec<u64> {
    let mut found = numbers(&broker.consume(client, count));
    found.sort_unstable();
    found
}

/// Publishes one event to each topic, numbered from `first`.
fn publish_to_each(broker: &Broker, first: u64, topics: &str) {
    (first..).zip(topics.split(' ')).for_each(|(number, topic)| broker.fill(topic, [number]));
}

#[test]
fn a_pattern_works_in_every_mode_over_both_shards_and_later_topics() {
    let broker = split().start();
    publish_to_each(&broker, 1, "fx/a");
    let modes = ["BROADCAST", "MULTICAST", "LOAD_BALANCE"];
    for mode in modes {
        broker.subscribe_with(mode, "fx/*", mode, json!({"start": "latest"}));
    }
    publish_to_each(&broker, 2, "fx/a fx/b bonds/a fx/a/1M fx/new");
    modes.iter().for_each(|mode| assert_eq!(drain(&broker, mode, 3), [2, 3, 6]));
    publish_to_each(&broker, 7, "fx/b");
    let delivery = &broker.take("BROADCAST", 1)[0];
    assert_eq!((text(&delivery["topic"]), offset(delivery)), ("fx/b", 2));
}

#[test]
fn start_applies_to_each_topic_and_cannot_be_an_offset() {
    let broker = split().start();
    publish_to_each(&broker, 1, "fx/a fx/b");
    broker.subscribe_broadcast("owner", "fx/a", json!({}));
    broker.subscribe_broadcast("default", "fx/*", json!({}));
    broker.subscribe_broadcast("earliest", "fx/*", json!({"start": "earliest"}));
    broker.subscribe_broadcast("dated", "fx/*", json!({"start": "2020-01-01T00:00:00Z"}));
    assert_eq!(drain(&broker, "default", 1), [2]);
    ["earliest", "dated"].iter().for_each(|client| assert_eq!(drain(&broker, client, 2), [1, 2]));
    try_subscribe(&broker, "c", "fx/*", "BROADCAST", json!({"start": 1})).refused(
        400,
        "invalid_parameter",
        "start",
    );
    try_subscribe(&broker, "c", "f*x", "BROADCAST", json!({})).refused(
        400,
        "invalid_parameter",
        "topic",
    );
}

#[test]
fn a_later_topic_reaches_a_parked_poll_and_an_open_stream() {
    let broker = split().start();
    ["poller", "sse", "socket"]
        .iter()
        .for_each(|client| broker.subscribe_broadcast(client, "fx/>", json!({})));
    let mut sse = broker.sse("/events/stream?clientId=sse");
    let mut socket = broker.socket("/events/stream?clientId=socket");
    for (number, topic) in [(1, "fx/a"), (2, "fx/b")] {
        let mut poll = broker.raw();
        poll.request("GET", "/events/poll?clientId=poller&timeoutMs=50000", "");
        // Nothing shows when a poll is parked. The test also passes if it is not parked yet.
        std::thread::sleep(SHORT_WAIT);
        broker.fill(topic, [number]);
        let polled = poll.reply().json().as_array().unwrap().clone();
        for deliveries in [polled, sse.values(1), socket.values(1)] {
            assert_eq!(numbers(&deliveries), [number]);
        }
    }
}

#[test]
fn a_queue_group_shares_each_topic_and_refuses_other_options() {
    let broker = split().start();
    ["one", "two"].iter().for_each(|client| _ = broker.subscribe(client, "fx/*", "LOAD_BALANCE"));
    for (client, mode, options, naming) in [
        ("one", "BROADCAST", json!({}), "mode"),
        ("one", "LOAD_BALANCE", json!({"group": "other"}), "group"),
        ("three", "LOAD_BALANCE", json!({"maxAttempts": 2}), "maxAttempts"),
        ("three", "LOAD_BALANCE", only("a"), "filter"),
    ] {
        try_subscribe(&broker, client, "fx/*", mode, options).refused(409, "conflict", naming);
    }
    assert!(!broker.unsubscribe("three", "fx/*"));
    broker.fill("fx/a", 1..=10);
    broker.fill("fx/b", 11..=20);
    let mut both = [drain(&broker, "one", 10), drain(&broker, "two", 10)].concat();
    both.sort_unstable();
    assert_eq!(both, all(1..=20));

    assert!(broker.unsubscribe("one", "fx/*"));
    publish_to_each(&broker, 21, "fx/a fx/a fx/c fx/c");
    assert_eq!(drain(&broker, "two", 4), all(21..=24));
}

/// With one event on each of many topics, a rotation that restarts for each topic would starve all
/// members but one.
#[test]
fn a_queue_group_spreads_the_first_events_of_many_topics() {
    let broker = plain().start();
    ["one", "two"].iter().for_each(|client| _ = broker.subscribe(client, "fx/*", "LOAD_BALANCE"));
    (1..=60).for_each(|number| broker.fill(&format!("fx/{number}"), [number]));
    let mut counts = [0; 2];
    eventually("all are delivered", || {
        for (client, count) in ["one", "two"].iter().zip(&mut counts) {
            *count += broker.poll(client, 100, Duration::ZERO).len();
        }
        counts[0] + counts[1] == 60
    });
    assert!(counts.iter().all(|count| *count >= 8), "{counts:?}");
}

#[test]
fn overlapping_subscriptions_are_independent_and_so_are_their_queue_groups() {
    let broker = split().start();
    for topic in ["fx/*", "*/a", "fx/a"] {
        broker.subscribe("c", topic, "LOAD_BALANCE");
    }
    publish_to_each(&broker, 1, "fx/a");
    assert_eq!(drain(&broker, "c", 3), [1, 1, 1]);
    assert!(broker.unsubscribe("c", "fx/a") && !broker.unsubscribe("c", "fx/b"));
    publish_to_each(&broker, 2, "fx/a fx/b");
    assert_eq!(drain(&broker, "c", 3), [2, 2, 3]);
}

#[test]
fn new_options_and_a_new_filter_reach_every_topic() {
    let broker = split().start();
    broker.subscribe_broadcast("c", "fx/*", only("x"));
    broker.publish_ticks("fx/a", 1, "x y");
    assert_eq!(drain(&broker, "c", 1), [1]);
    broker.subscribe_broadcast("c", "fx/*", with(only("y"), json!({"maxAttempts": 1})));
    broker.publish_ticks("fx/a", 3, "x y");
    broker.publish_ticks("fx/b", 5, "x y");
    broker.take("c", 2).iter().for_each(|delivery| broker.nack(delivery, json!({})));
    assert_eq!(
        numbers(&[broker.dead_letters("fx/a", 1), broker.dead_letters("fx/b", 1)].concat()),
        [4, 6]
    );
}

#[test]
fn progress_and_coverage_survive_checkpoints_retention_and_kills() {
    let mut broker = split().set("millrace.wal.retention.size=128KiB").start();
    publish_to_each(&broker, 0, "fx/a");
    broker.subscribe_broadcast("c", "fx/*", json!({"start": "latest", "filter": "id != '4'"}));
    publish_to_each(&broker, 1, "fx/a fx/b fx/a fx/a");
    let taken = broker.take("c", 3);
    broker.ack(&Vec::from_iter(taken.into_iter().filter(|it| it["event"]["id"] != "1")));
    broker.restart();
    broker.advance_retention();
    publish_to_each(&broker, 5, "fx/new");
    broker.kill();
    broker.restart();
    publish_to_each(&broker, 6, "fx/newer");
    broker.fill("fx/newer", [4]);
    assert_eq!(drain(&broker, "c", 3), [1, 5, 6]);
}

#[test]
fn unsubscribing_ends_a_pattern_on_every_topic_for_good() {
    let mut broker = split().start();
    ["named", "all"]
        .iter()
        .for_each(|it| broker.subscribe_broadcast(it, "fx/*", json!({"maxBacklogBytes": 100})));
    publish_to_each(&broker, 1, "fx/a fx/b");
    broker.try_publish("fx/b", &event(3)).refused(429, "backlog_full", "fx/b");
    assert!(broker.unsubscribe("named", "fx/*") && !broker.unsubscribe("named", "fx/*"));
    assert_eq!(
        broker.post("/events/unsubscribe", json!({"clientId": "all"})).json()["removed"],
        true
    );
    for _ in 0..2 {
        publish_to_each(&broker, 3, "fx/a fx/b fx/c fx/c");
        ["named", "all"].iter().for_each(|client| broker.assert_drained(client));
        broker.kill();
        broker.restart();
    }
}

#[test]
fn an_idle_pattern_expires_on_every_topic_and_one_with_a_stream_does_not() {
    let broker = split().set("millrace.subscription.idle.expiry=2s").start();
    let mut stream = broker.sse("/events/stream?clientId=present");
    broker.subscribe_broadcast("present", "fx/*", json!({}));
    broker.subscribe_broadcast("idle", "fx/*", json!({"maxBacklogBytes": 100}));
    publish_to_each(&broker, 1, "fx/a fx/b");
    stream.values(2);
    for topic in ["fx/a", "fx/b"] {
        eventually("the backlog goes", || broker.try_publish(topic, &event(3)).status == 202);
        assert_eq!(numbers(&stream.values(1)), [3]);
    }
    broker.await_log("removed for being idle");
    assert!(!broker.unsubscribe("idle", "fx/*"));
}

#[test]
fn dead_letters_go_to_their_own_topic_and_are_replayed_to_the_pattern() {
    let mut broker = split().start();
    broker.subscribe_broadcast("c", ">", json!({}));
    broker.subscribe_broadcast("undertaker", "fx/*_DLQ", json!({}));
    publish_to_each(&broker, 1, "fx/a fx/b bonds/a");
    broker.reject(&broker.take("c", 3));
    assert_eq!(drain(&broker, "undertaker", 2), [1, 2]);
    assert_eq!(broker.dead_letters("bonds/a", 1)[0]["emdlqtopic"], "bonds/a");
    broker.restart();
    broker.assert_drained("c");
    assert_eq!(broker.replay("topic=fx/b"), (1, 0));
    assert_eq!(drain(&broker, "c", 1), [2]);
    broker.unsubscribe("c", ">");
    assert_eq!(broker.replay("topic=fx/a"), (0, 1));
}

#[test]
fn attempts_on_dead_letters_are_unlimited_under_a_pattern_too() {
    let broker = plain().start();
    broker.subscribe_broadcast("c", FX, json!({}));
    broker.subscribe_broadcast("undertaker", "*_DLQ", json!({"maxAttempts": 1}));
    broker.fill(FX, [1]);
    broker.reject(&broker.take("c", 1));
    for attempt in 1..=3 {
        let taken = broker.take("undertaker", 1);
        assert_eq!((attempts_of(&taken), text(&taken[0]["topic"])), (vec![(1, attempt)], "fx_DLQ"));
        broker.nack(&taken[0], json!({}));
    }
}
