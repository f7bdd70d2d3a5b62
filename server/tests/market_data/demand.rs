//! `demand`, `wanted` and `unwanted`.

use std::time::{Duration, Instant};

use crate::*;

fn news(op: &str, subject: &str) -> Value {
    json!({"op": op, "topic": "fx", "subject": subject})
}

#[test]
fn a_publisher_learns_of_the_first_reader_and_a_second_after_the_last() {
    let broker = merging().start();
    let first = broker.sse("/feed?topic=fx&subject=EUR/USD");
    let mut publisher = broker.socket("/ws");
    assert_eq!(publisher.call(json!({"op": "demand", "id": 1, "topic": "fx"}))["op"], "ok");
    assert_eq!(publisher.json(), news("wanted", "EUR/USD"));

    let _elsewhere = open(&broker, json!({"topic": "other", "subject": "X"}));
    let (mut second, _) = open(&broker, json!({"topic": "f*", "subjects": ["EUR/USD", "GBP/*"]}));
    assert_eq!(publisher.json(), news("wanted", "GBP/*"));
    drop(first);
    let removed_at = Instant::now();
    second.call(json!({"op": "update", "id": 2, "feed": 1, "remove": ["GBP/*"]}));
    assert_eq!(publisher.json(), news("unwanted", "GBP/*"));
    assert!(removed_at.elapsed() >= Duration::from_millis(990));

    let _all = broker.feed("fx");
    assert_eq!(publisher.json(), news("wanted", ">"));
    drop(second);
    assert_eq!(publisher.json(), news("unwanted", "EUR/USD"));

    assert_eq!(publisher.call(json!({"op": "cancel", "id": 2, "feed": 1}))["op"], "ok");
    let _unheard = open(&broker, json!({"topic": "fx", "subject": "X"}));
    assert_eq!(publisher.call(json!({"op": "demand", "id": 1, "topic": "fx/*"}))["op"], "error");
}

#[test]
fn a_long_watch_list_is_reported_whole() {
    let broker = merging().start();
    let mut publisher = broker.socket("/ws");
    publisher.call(json!({"op": "demand", "id": 1, "topic": "fx"}));
    let mut subjects = Vec::from_iter((0..50_000).map(|n| format!("s{n}")));
    let _reader = open(&broker, json!({"topic": "fx", "subjects": subjects}));
    let mut wanted =
        Vec::from_iter(publisher.values(50_000).iter().map(|it| text(&it["subject"]).to_owned()));
    wanted.sort();
    subjects.sort();
    assert!(wanted == subjects);
}
