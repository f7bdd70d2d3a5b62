//! Deduplication, which lets a publisher retry when it got no answer.

use crate::support::*;

fn deduplicating() -> Launcher {
    tiny_segments().set("millrace.dedup.window=1h")
}

fn as_duplicate(receipt: Value) -> Value {
    with(receipt, json!({"duplicate": true}))
}

#[test]
fn only_the_same_topic_source_and_id_is_a_repeat() {
    let broker = deduplicating().start();
    broker.subscribe_broadcast("a", TOPIC, json!({}));
    let first = broker.publish(TOPIC, &event(1));
    assert_eq!(broker.publish(TOPIC, &sized(1, 10)), as_duplicate(first));
    assert_eq!(offset(&broker.publish(TOPIC, &with(event(1), json!({"source": "/other"})))), 2);
    assert_eq!(broker.publish("other", &event(1)).get("duplicate"), None);
    assert_eq!(broker.consume("a", 2)[0]["event"], event(1));
}

#[test]
fn a_batch_stores_only_its_new_events() {
    let broker = deduplicating().start();
    broker.subscribe_broadcast("a", TOPIC, json!({}));
    broker.fill(TOPIC, [1, 2]);
    let receipt = broker.publish_batch(TOPIC, [2, 3, 3, 4].map(event));
    assert_eq!(
        (offset(&receipt), &receipt["duplicates"], receipt.get("duplicate")),
        (4, &json!(2), None)
    );
    assert_eq!(broker.publish_batch(TOPIC, [3, 4].map(event))["duplicate"], true);
    assert_eq!(numbers(&broker.consume("a", 4)), [1, 2, 3, 4]);
}

#[test]
fn repeats_are_known_after_a_kill_even_once_retention_has_taken_the_first() {
    let mut broker = deduplicating().set("millrace.wal.retention.size=128KiB").start();
    let old = broker.publish(TOPIC, &event(1));
    broker.fill_bulky(TOPIC, 2..=400);
    crate::retention::await_removal_of_first_segment(&broker);
    let recent = broker.publish(TOPIC, &event(401));
    for _ in 0..2 {
        broker.kill();
        broker.restart();
        assert_eq!(broker.publish(TOPIC, &event(1)), as_duplicate(old.clone()));
        assert_eq!(broker.publish(TOPIC, &event(401)), as_duplicate(recent.clone()));
    }
}

#[test]
fn a_repeat_is_stored_when_dedup_is_off_or_the_window_has_passed() {
    for launcher in [plain(), plain().set("millrace.dedup.window=100ms")] {
        let broker = launcher.start();
        broker.fill(TOPIC, [1]);
        std::thread::sleep(SHORT_WAIT);
        assert_eq!(offset(&broker.publish(TOPIC, &event(1))), 2);
    }
}

#[test]
fn beyond_its_memory_the_oldest_are_forgotten_and_counted() {
    let broker = deduplicating().set("millrace.dedup.size=4KiB").start();
    broker.fill(TOPIC, 1..=100);
    assert!(broker.metric("millrace_dedup_evicted_total") > 0);
    assert_eq!(offset(&broker.publish(TOPIC, &event(100))), 100);
    assert_eq!(offset(&broker.publish(TOPIC, &event(1))), 101);
}
