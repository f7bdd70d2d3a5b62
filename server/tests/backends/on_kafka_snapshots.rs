//! A snapshot of a topic in Kafka is either complete or refused.

use std::thread;
use std::time::Duration;

use crate::kafka_tools::Topic;
use crate::servers::*;

/// A broker with the shortest look-back. This first waits until all that was written is older than
/// that.
fn without_look_back(deployment: &Deployment) -> Launcher {
    thread::sleep(Duration::from_secs(6));
    deployment.store().set("millrace.backend.lookback=0")
}

fn snapshot(broker: &Broker, query: &str) -> Vec<u64> {
    sorted(
        broker.get(&format!("/snapshot?{query}")).expect(200).json()["events"].as_array().unwrap(),
    )
}

#[test]
#[ignore = "needs a Kafka server"]
fn a_compacted_topics_snapshot_is_complete_and_a_new_subscription_gets_none_of_its_past() {
    let deployment = Backend::Kafka.shared();
    let topic = Topic::create(&deployment, "ref", "--config cleanup.policy=compact");
    topic.fill(1..=20_000);
    topic.kcat.produce(&[], b"s1|\n");
    let mut broker = without_look_back(&deployment).start();
    broker.subscribe_broadcast("c", "ref", json!({}));
    await_snapshot(&broker, "ref", &all(2..=20_000));

    broker.kill();
    broker.restart();
    broker.publish("ref", &tick(20_001, "s2"));
    assert_eq!(snapshot(&broker, "topic=ref"), all(3..=20_001));
    assert_eq!(numbers(&broker.consume("c", 1)), [20_001]);
}

#[test]
#[ignore = "needs a Kafka server"]
fn a_snapshot_that_lacks_old_keys_is_refused_until_the_look_back_reaches_them() {
    let deployment = Backend::Kafka.shared();
    let topic = Topic::create(&deployment, "fx", "--partitions 3");
    topic.fill(1..=10);
    let mut broker = without_look_back(&deployment).start();
    broker.subscribe_broadcast("c", "fx", json!({}));
    broker.publish("fx", &tick(11, "s1"));
    broker.publish("fx", &with(tick(12, "s2"), json!({"emdelete": true})));
    for _ in 0..2 {
        for query in ["topic=fx", "topic=f*", "topic=fx&subject=s3"] {
            let reply = broker.get(&format!("/snapshot?{query}"));
            reply.refused(409, "snapshot_incomplete", "millrace.backend.lookback");
        }
        assert_eq!(snapshot(&broker, "topic=fx&partial=true"), [11]);
        assert_eq!(snapshot(&broker, "topic=fx&subject=s1"), [11]);
        broker.restart();
    }
    let cursor = broker.get("/snapshot?topic=fx&partial=true").expect(200).json()["cursor"].clone();

    broker.stop();
    let mut broker = broker.launcher.clone().set("millrace.backend.lookback=1h").start();
    for _ in 0..2 {
        assert_eq!(snapshot(&broker, "topic=fx"), all(3..=11));
        broker.restart();
    }
    let mut feed = broker.socket("/ws");
    feed.send(json!({"op": "feed", "id": 1, "topic": "fx", "after": cursor}));
    assert_eq!(ops_until(&mut feed, "live"), [&["resync"][..], &["event"; 9]].concat());
    // The subscription has each event once, and none from before it began.
    broker.publish("fx", &tick(13, "s1"));
    assert_eq!(sorted(&collect(&broker, "c", &[11, 12, 13])), [11, 12, 13]);
}

#[test]
#[ignore = "needs a Kafka server"]
fn a_key_that_lies_in_two_partitions_keeps_its_newest_value() {
    let deployment = Backend::Kafka.shared();
    let topic = Topic::create(&deployment, "fx", "--partitions 2");
    let write = |partition: &str, key: &str, numbers: std::ops::RangeInclusive<u64>| {
        let line =
            |number| format!("{key}|{}\n", with(sized(number, 1000), json!({"subject": key})));
        topic.kcat.produce(&[partition], String::from_iter(numbers.map(line)).as_bytes());
    };
    // The older values are more than one fetch or one report holds.
    write("-p0", "a", 1..=5000);
    write("-p1", "a", 5001..=5001);
    write("-p1", "b", 5002..=10_000);
    write("-p0", "b", 10_001..=10_001);
    let broker = deployment.store().start();
    broker.subscribe_broadcast("c", "fx", json!({"start": "earliest"}));
    assert_in_order(&collect(&broker, "c", &all(1..=10_001)));
    assert_eq!(snapshot(&broker, "topic=fx"), [5001, 10_001]);
}

#[test]
#[ignore = "needs a Kafka server"]
fn an_unreadable_record_replaces_its_keys_value_and_reaches_no_subscription() {
    let deployment = Backend::Kafka.shared();
    let topic = Topic::create(&deployment, "ref", "--partitions 1 --config cleanup.policy=compact");
    let mut broker = deployment.store().start();
    broker.subscribe_broadcast("c", "ref", json!({}));
    topic.fill([1]);
    topic.kcat.produce(&[], format!("s1|{}\n", "x".repeat(800_000)).as_bytes());
    topic.fill([2]);
    assert_eq!(numbers(&broker.consume("c", 2)), [1, 2]);
    let snapshot = broker.get("/snapshot?topic=ref&subject=s1").expect(200).json();
    let found = ["type", "emunreadable"].map(|name| text(&snapshot["events"][0][name]));
    assert_eq!(found, ["millrace.unreadable", "too_large"]);
    assert_contains(&broker.stop().log, &["a record is unreadable", "offset"]);
}

#[test]
#[ignore = "needs a Kafka server"]
fn a_key_whose_tombstone_expired_while_the_broker_was_stopped_leaves_the_snapshot() {
    let deployment = Backend::Kafka.shared();
    let eager =
        "cleanup.policy=compact segment.ms=200 delete.retention.ms=200 min.cleanable.dirty.ratio=0";
    let options = format!("--partitions 1 --config {}", eager.replace(' ', " --config "));
    let topic = Topic::create(&deployment, "ref", &options);
    topic.fill(1..=2);
    let mut broker = deployment.store().start();
    await_snapshot(&broker, "ref", &[1, 2]);
    broker.stop();

    topic.kcat.produce(&[], b"s1|\n");
    let is_cleaned = || {
        thread::sleep(Duration::from_millis(500));
        topic.fill([3]);
        !topic.kcat.consume("%k ").contains("s1")
    };
    assert!((0..120).any(|_| is_cleaned()), "Kafka keeps the tombstone");
    broker.restart();
    assert_eq!(snapshot(&broker, "topic=ref"), [2, 3]);
}

#[test]
#[ignore = "needs a Kafka server"]
fn a_topic_that_becomes_compacted_gets_a_complete_snapshot() {
    let deployment = Backend::Kafka.shared();
    let topic = Topic::create(&deployment, "ref", "--partitions 1");
    topic.fill(1..=3);
    let broker = without_look_back(&deployment).start();
    broker.get("/snapshot?topic=ref").expect(409);
    topic.configure("cleanup.policy=compact");
    eventually("the change is noticed", || broker.get("/snapshot?topic=ref").status != 409);
    await_snapshot(&broker, "ref", &[1, 2, 3]);
}

#[test]
#[ignore = "needs a Kafka server"]
fn a_mirror_merges_all_of_a_topics_patches_whoever_wrote_them() {
    let deployment = Backend::Kafka.shared();
    let topic = Topic::create(&deployment, "book", "--partitions 1");
    topic.kcat.produce(&[], b"A|{\"bid\": 1.10, \"size\": 5}\nA|not json\nA|{\"size\":null}\n");
    let launcher = without_look_back(&deployment).set("millrace.policy.file=policy.toml");
    std::fs::write(
        launcher.home().join("policy.toml"),
        "[[topic]]\nmatch = 'book'\nsnapshot = 'merge'",
    )
    .unwrap();
    let mut broker = launcher.start();
    let patch = |data| with(event(1), json!({"subject": "A", "data": data}));
    broker.post("/events/publish?topic=book", patch(json!(1))).refused(
        400,
        "invalid_event",
        "object",
    );
    broker.publish("book", &patch(json!({"ask": 2})));
    for _ in 0..2 {
        eventually("the state", || {
            broker.get("/snapshot?topic=book").expect(200).text.contains(r#"{"bid":1.10,"ask":2}"#)
        });
        broker.kill();
        broker.restart();
    }
}
