//! Dead letters: browsing, replaying and subscribing to them.

use crate::support::*;

/// A broker where `failing` has rejected `count` events that `fine` has acked.
fn with_dead_letters(count: u64) -> Broker {
    let broker = tiny_segments().start();
    broker.join("failing", json!({}));
    broker.subscribe_broadcast("fine", TOPIC, json!({}));
    broker.fill(TOPIC, 1..=count);
    broker.consume("fine", count as usize);
    broker.reject(&broker.take("failing", count as usize));
    broker.dead_letters(TOPIC, count as usize);
    broker
}

#[test]
fn browsing_pages_through_ids_and_consumes_nothing() {
    let mut broker = with_dead_letters(4);
    broker.kill();
    broker.restart();
    for (query, expected) in [
        ("topic=orders", json!(["1", "2", "3", "4"])),
        ("topic=orders&max=2", json!(["1", "2"])),
        ("topic=orders&after=2&max=1", json!(["3"])),
        ("topic=orders&after=4", json!([])),
        ("topic=unknown", json!([])),
    ] {
        let listed = broker.admin.get(&format!("/admin/dlq/browse?{query}")).expect(200);
        assert_eq!(listed.json(), expected, "{query}");
    }
    // A dead letter and the settling of its event are written as one batch.
    broker.assert_drained("failing");
}

#[test]
fn a_replay_reaches_only_the_group_that_failed_and_outlives_a_kill() {
    let mut broker = with_dead_letters(3);
    assert_eq!(broker.replay("topic=orders&max=2"), (2, 0));
    broker.kill();
    broker.restart();
    assert_eq!(numbers(&broker.dead_letters(TOPIC, 1)), [3]);
    let replayed = broker.consume("failing", 2);
    assert_eq!(attempts_of(&replayed), [(1, 1), (2, 1)]);
    assert_eq!((&replayed[1]["event"], offset(&replayed[1])), (&event(2), 2));
    broker.assert_drained("fine");
    assert_eq!([broker.replay("topic=orders"), broker.replay("topic=orders")], [(1, 0), (0, 0)]);
}

#[test]
fn a_replay_goes_through_more_dead_letters_than_one_read_holds() {
    let mut broker = with_dead_letters(600);
    broker.restart();
    assert_eq!(broker.replay("topic=orders&max=1000"), (600, 0));
    broker.restart();
    assert_eq!(numbers(&broker.consume("failing", 600)), all(1..=600));
    broker.dead_letters(TOPIC, 0);
}

#[test]
fn a_dead_letter_whose_subscription_is_gone_stays_and_is_skipped() {
    let broker = plain().start();
    broker.subscribe_broadcast("a", TOPIC, json!({}));
    broker.fill(TOPIC, [1]);
    broker.reject(&broker.take("a", 1));
    broker.dead_letters(TOPIC, 1);
    broker.unsubscribe("a", TOPIC);
    broker.subscribe_broadcast("a", TOPIC, json!({}));
    assert_eq!(broker.replay("topic=orders"), (0, 1));
    broker.dead_letters(TOPIC, 1);
    broker.assert_drained("a");
}

#[test]
fn a_replayed_event_that_fails_again_is_one_new_dead_letter() {
    let broker = with_dead_letters(1);
    let first = broker.dead_letters(TOPIC, 1);
    let mut earlier = Vec::new();
    for _ in 0..2 {
        assert_eq!(broker.replay("topic=orders"), (1, 0));
        let replayed = broker.take("failing", 1);
        assert_eq!(broker.ack(&earlier), 0, "the id of an earlier replay settled this one");
        assert_eq!(replayed[0]["event"], event(1));
        broker.reject(&replayed);
        assert_eq!(broker.dead_letters(TOPIC, 1), first);
        earlier = replayed;
    }
}

#[test]
fn a_subscriber_of_the_dead_letters_gets_their_digits_and_unlimited_attempts() {
    let broker = plain().start();
    broker.subscribe_broadcast("a", TOPIC, json!({}));
    broker.subscribe_broadcast("undertaker", "orders_DLQ", json!({"maxAttempts": 1}));
    broker.publish(TOPIC, &with_digits(1));
    broker.reject(&broker.take("a", 1));
    (0..8).for_each(|_| broker.nack(&broker.take("undertaker", 1)[0], json!({})));
    let polled = broker.get("/events/poll?clientId=undertaker&timeoutMs=50000").text;
    assert_contains(
        &polled,
        &[DIGITS, r#""attempt":9"#, r#""topic":"orders_DLQ""#, r#""emdlqclient":"a""#],
    );
}

#[test]
fn the_largest_event_on_the_longest_topic_has_a_dead_letter() {
    let broker = plain().set("millrace.message.size.max=4KiB").start();
    let topic = "t".repeat(249);
    let largest = sized(1, 4096 - sized(1, 0).to_string().len());
    broker.subscribe_broadcast("a", &topic, json!({}));
    broker.publish(&topic, &largest);
    broker.reject(&broker.take("a", 1));
    assert_eq!(broker.dead_letters(&topic, 1)[0]["data"], largest["data"]);
    broker.subscribe_broadcast("undertaker", &format!("{topic}_DLQ"), json!({}));
    assert_eq!(numbers(&broker.take("undertaker", 1)), [1]);
}
