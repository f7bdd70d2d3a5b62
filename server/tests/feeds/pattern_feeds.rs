//! Feeds under a topic pattern.

use std::time::{Duration, Instant};

use crate::helpers::*;

on_every_transport!(a_pattern_covers_both_shards_and_later_topics);
fn a_pattern_covers_both_shards_and_later_topics(transport: Transport) {
    let broker = split().start();
    broker.publish_ticks("fx/a", 1, "x x");
    broker.publish_ticks("fx/b", 3, "x");
    broker.publish_ticks("bonds/a", 4, "x");
    let mut reader = transport.open(&broker, "fx/*", json!({"snapshot": true}));
    assert_eq!(reader.next_numbers(2), [2, 3]);
    reader.expect("live");
    for (number, topic) in (5..).zip(["fx", "fx/a/1M", "bonds/b", "fx/a", "fx/b", "fx/new"]) {
        broker.publish_ticks(topic, number, "x");
    }
    assert_eq!(reader.next_numbers(3), [8, 9, 10]);
}

#[test]
fn sse_has_no_event_ids_under_a_pattern_and_ws_names_each_topic() {
    let broker = split().start();
    let [mut sse, mut ws] =
        [Transport::Sse, Transport::Multiplexed].map(|it| it.live(&broker, ">", json!({})));
    let own = broker.publish_ticks("fx/b", 1, "x");
    assert_eq!(sse.next_message()["cursor"], Value::Null);
    let message = ws.next_message();
    assert_eq!((text(&message["topic"]), cursor(&message)), ("fx/b", own.clone()));
    Transport::Sse
        .open(&broker, ">", json!({"after": own}))
        .expect_resync("other_history", "1 live");
}

on_transports_with_notices!(a_pattern_feed_resumes_from_live_across_a_kill_and_another_shard_count);
fn a_pattern_feed_resumes_from_live_across_a_kill_and_another_shard_count(transport: Transport) {
    let mut broker = split().set("millrace.wal.segment.size=4KiB").start();
    broker.publish_ticks("fx/a", 0, "x");
    let after = cursor(&transport.open(&broker, "fx/>", json!({})).next());
    for (topic, numbers) in [("fx/a", 1..=100), ("bonds/a", 1..=50), ("fx/b", 101..=200)] {
        broker.fill_bulky(topic, numbers);
    }
    broker.kill();
    broker = broker.launcher.clone().set("millrace.shards=1").start();
    broker.fill("fx/later/1M", 201..=210);

    let (events, _) = transport.open(&broker, "fx/>", json!({"after": after})).until("live");
    assert_eq!(events.len(), 210);
    for topic in [1..=100, 101..=200, 201..=210] {
        let own = numbers(&events).into_iter().filter(|number| topic.contains(number));
        assert_eq!(all(own), all(topic));
    }
    let mut conflated = transport.open(&broker, "fx/>", json!({"after": after, "conflate": true}));
    assert_eq!(conflated.next_numbers(3), [100, 200, 210]);
    assert_eq!(
        transport.open(&broker, "fx/*", json!({"after": after})).next()["reason"],
        "other_history"
    );
}

on_transports_with_notices!(
    a_position_follows_events_at_most_once_a_second_and_can_be_resumed_from
);
fn a_position_follows_events_at_most_once_a_second_and_can_be_resumed_from(transport: Transport) {
    let broker = split().start();
    let start = Instant::now();
    let mut reader = transport.live(&broker, "fx/*", json!({}));
    let mut after = String::new();
    for (number, topic) in [(1, "fx/a"), (2, "fx/b")] {
        broker.publish_ticks(topic, number, "x");
        reader.expect(&number.to_string());
        let position = reader.next();
        assert_eq!(position["op"], "position");
        assert!(start.elapsed() >= Duration::from_millis(1000 * number - 2));
        after = cursor(&position);
    }
    broker.publish_ticks("fx/a", 3, "x");
    transport.open(&broker, "fx/*", json!({"after": after})).expect("3 live");
}

on_transports_with_notices!(retention_in_one_log_resyncs_the_whole_feed);
fn retention_in_one_log_resyncs_the_whole_feed(transport: Transport) {
    let broker = split().set("millrace.wal.retention.size=128KiB").start();
    broker.publish_ticks("fx/b", 1, "x");
    let after = cursor(&transport.open(&broker, "fx/*", json!({})).next());
    broker.publish_ticks("fx/a", 2, "x x");
    broker.advance_retention();
    let mut reader = transport.open(&broker, "fx/*", json!({"after": after}));
    reader.expect("retention");
    assert_eq!(reader.next_numbers(2), [1, 3]);
    reader.expect("live");
}

#[test]
fn a_stalled_reader_catches_up_in_both_logs() {
    let broker = split().start();
    let mut reader = Transport::Sse.live(&broker, "fx/*", json!({}));
    broker.publish_large("fx/a", 1..=700, 5);
    broker.publish_large("bonds/a", 1..=100, 5);
    broker.publish_large("fx/b", 701..=1400, 5);
    assert!(broker.metric("millrace_feeds_behind_total") > 0);
    assert_eq!(reader.next_numbers(1400), all(1..=1400));
    broker.publish_ticks("fx/b", 1401, "x");
    reader.expect("1401");
}

#[test]
fn dead_letters_are_followed_only_by_name_and_enter_no_snapshot() {
    let broker = split().start();
    let [mut topics, mut dead_letters] =
        [">", ">_DLQ"].map(|it| Transport::Sse.live(&broker, it, json!({})));
    broker.subscribe_broadcast("worker", "fx/a", json!({}));
    broker.publish_ticks("fx/a", 1, "x");
    broker.reject(&broker.take("worker", 1));
    assert_eq!(dead_letters.next_message()["event"]["emdlqtopic"], "fx/a");
    broker.publish_ticks("fx/a", 2, "x");
    topics.expect("1 2");
    assert!(broker.snapshot("topic=fx/a_DLQ").is_empty());
    Transport::Sse.open(&broker, "fx/*_DLQ", json!({"history": 5})).expect("1 live");
}

#[test]
fn nothing_can_be_published_to_a_pattern() {
    let broker = plain().start();
    broker.try_publish("fx/*", &event(1)).refused(400, "invalid_parameter", "topic");
    let mut socket = broker.socket("/feed?topic=fx/*");
    socket.send(event(1));
    assert_eq!((socket.closed().0, broker.metric("millrace_topics")), (4400, 0));
}
