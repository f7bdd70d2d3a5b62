//! Where a new subscription begins.

use std::thread;
use std::time::SystemTime;

use crate::support::*;

#[test]
fn start_picks_the_first_event_and_outlives_a_restart() {
    let mut broker = tiny_segments().start();
    broker.fill_bulky(TOPIC, 1..=30);
    thread::sleep(SHORT_WAIT / 10);
    let between = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
    broker.fill_bulky(TOPIC, 31..=40);
    let cases = [
        (json!("earliest"), 1),
        (json!("latest"), 41),
        (json!(17), 17),
        (json!(43), 43),
        (json!(between), 31),
        (json!("2001-01-01T00:00:00+02:00"), 1),
        (json!("2999-01-01T00:00:00Z"), 46),
    ];
    for (client, (start, _)) in cases.iter().enumerate() {
        broker.subscribe_broadcast(&client.to_string(), TOPIC, json!({"start": start}));
    }
    broker.restart();
    broker.fill(TOPIC, 41..=45);
    for (client, (start, first)) in cases.into_iter().enumerate() {
        let expected = all(first..=45);
        assert_eq!(
            numbers(&broker.consume(&client.to_string(), expected.len())),
            expected,
            "{start}"
        );
    }
    assert_eq!(broker.metric("millrace_events_gone_total"), 0);
}

#[test]
fn the_first_subscriber_gets_what_came_before_it_and_the_second_does_not() {
    let broker = plain().start();
    broker.fill(TOPIC, 1..=2);
    for client in ["first", "second"] {
        broker.subscribe_broadcast(client, TOPIC, json!({}));
    }
    broker.fill(TOPIC, [3]);
    assert_eq!(numbers(&broker.consume("first", 3)), [1, 2, 3]);
    assert_eq!(numbers(&broker.consume("second", 1)), [3]);
}

#[test]
fn a_lone_subscriber_begins_after_the_highest_ack_floor_of_those_that_left() {
    let mut broker = plain().start();
    for client in ["ahead", "behind"] {
        broker.subscribe_broadcast(client, TOPIC, json!({}));
    }
    broker.fill(TOPIC, 1..=5);
    let mut taken = broker.take("ahead", 4);
    taken.remove(2);
    broker.ack(&taken);
    assert!(broker.unsubscribe("ahead", TOPIC) && broker.unsubscribe("behind", TOPIC));
    broker.restart();
    broker.subscribe_broadcast("next", TOPIC, json!({}));
    assert_eq!(numbers(&broker.consume("next", 3)), [3, 4, 5]);
}

#[test]
fn a_groups_position_outlives_its_members() {
    let mut broker = plain().start();
    broker.subscribe_broadcast("bystander", TOPIC, json!({}));
    broker.join("old", json!({}));
    broker.fill(TOPIC, 1..=3);
    broker.ack(&broker.take("old", 2)[1..]);
    broker.unsubscribe("old", TOPIC);
    broker.fill(TOPIC, [4]);
    broker.restart();
    broker.join("new", json!({}));
    assert_eq!(attempts_of(&broker.consume("new", 3)), [(1, 2), (3, 1), (4, 1)]);
}

#[test]
fn start_moves_a_group_only_when_it_has_no_members() {
    let broker = plain().start();
    let earliest = || json!({"start": "earliest"});
    broker.fill(TOPIC, 1..=2);
    broker.join("a", earliest());
    broker.consume("a", 2);
    broker.join("b", earliest());
    broker.assert_drained("b");
    assert!(broker.unsubscribe("a", TOPIC) && broker.unsubscribe("b", TOPIC));
    broker.join("c", earliest());
    assert_eq!(numbers(&broker.consume("c", 2)), [1, 2]);
}
