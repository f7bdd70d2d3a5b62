//! The topic that overflows a cache is the one that pays, and a cache's settings can change.

use millrace_testkit::*;

use crate::topics::{publish_many, until_live};

/// Two logs on two shards, with `small` in the first and `large` in the one given.
fn two_logs(log_of_large: usize) -> Launcher {
    let pins = format!("millrace.topic.pins=small=0,large={log_of_large}");
    launcher!().set("millrace.shards=2").set("millrace.wal.logs=2").set(pins)
}

fn with_subjects(numbers: impl Iterator<Item = u64>) -> impl Iterator<Item = Value> {
    numbers.map(|number| tick(number, &format!("s{number}")))
}

fn snapshot(broker: &Broker, query: &str) -> Vec<u64> {
    let document = broker.get(&format!("/snapshot?{query}")).expect(200).json();
    sorted(document["events"].as_array().unwrap())
}

fn history(broker: &Broker, topic: &str) -> Vec<u64> {
    until_live(broker, &format!("topic={topic}&history=1000")).0
}

#[test]
fn a_small_topic_keeps_its_snapshot_and_history_beside_one_that_overflows() {
    for log in [0, 1] {
        let launcher = two_logs(log).set("millrace.snapshot.size=256KiB");
        let mut broker = launcher.set("millrace.cache.size=128KiB").start();
        broker.publish_batch("small", with_subjects(1..=10));
        for round in 0..2 {
            publish_many(&broker, "large", with_subjects(round * 3000..(round + 1) * 3000));
            eventually("the large topic has paid", || {
                broker.metric("millrace_snapshots_evicted_total") > 1000
                    && broker.metric("millrace_cache_evicted_total") > 1000
            });
            assert_eq!(snapshot(&broker, "topic=small"), all(1..=10));
            assert_eq!(history(&broker, "small"), all(1..=10));
            broker.get("/snapshot?topic=large").refused(
                409,
                "snapshot_incomplete",
                "snapshot.size",
            );
            broker.kill();
            broker.restart();
            // The large topic has the room that the other log does not use, and its newest subjects.
            let kept = snapshot(&broker, "topic=large&partial=true");
            let end = (round + 1) * 3000;
            assert!(kept.len() > 600, "{}", kept.len());
            assert_eq!(kept, all(end - kept.len() as u64..end));
        }
    }
}

#[test]
fn a_log_of_many_small_topics_does_not_pay_for_a_large_topic_in_another() {
    let launcher = two_logs(1).set("millrace.topic.pins=small/*=0,large=1");
    let broker = launcher.set("millrace.snapshot.size=256KiB").start();
    publish_many(&broker, "large", with_subjects(0..800));
    // Together they take well over half of the budget.
    for topic in 0..35 {
        broker.publish_batch(&format!("small/{topic}"), with_subjects(0..20));
    }
    eventually("the large topic has paid", || {
        snapshot(&broker, "topic=large&partial=true").len() < 500
    });
    assert_eq!(snapshot(&broker, "topic=small/*").len(), 700);
}

#[test]
fn long_subjects_count_against_the_memory_for_subjects() {
    let mut broker = two_logs(0).set("millrace.memory.max=16MiB").start();
    broker.publish_batch("small", with_subjects(1..=10));
    publish_many(
        &broker,
        "large",
        (0..3000).map(|number| tick(number, &format!("{number:02000}"))),
    );
    for _ in 0..2 {
        // Subjects have 3 MiB here, and the history 2 MiB.
        eventually("the subjects fit", || {
            (1000..2500).contains(&broker.metric("millrace_subjects"))
        });
        assert_eq!(snapshot(&broker, "topic=small"), all(1..=10));
        broker.get("/snapshot?topic=large").refused(409, "snapshot_incomplete", "memory");
        broker.restart();
    }
}

#[test]
fn a_small_topic_keeps_its_memory_of_repeats_beside_one_that_overflows() {
    for log in [0, 1] {
        let launcher =
            two_logs(log).set("millrace.dedup.window=1h").set("millrace.dedup.size=64KiB");
        // Small segments bring checkpoints, from which a start has to tell the topics apart.
        let mut broker = launcher.set("millrace.wal.segment.size=64KiB").start();
        broker.publish_batch("small", (1..=10).map(event));
        for round in 0..2 {
            let numbers = round * 4000..(round + 1) * 4000;
            publish_many(&broker, "large", numbers.clone().map(event));
            eventually("events are forgotten", || {
                broker.metric("millrace_dedup_evicted_total") > 3000
            });
            broker.kill();
            broker.restart();
            assert_eq!(broker.publish_batch("small", (1..=10).map(event))["duplicates"], 10);
            let newest = numbers.end - 400..numbers.end;
            assert_eq!(broker.publish_batch("large", newest.map(event))["duplicates"], 400);
            assert_eq!(broker.publish("large", &event(numbers.start)).get("duplicate"), None);
        }
    }
}

#[test]
fn a_costly_filter_gets_all_its_events_from_short_pages() {
    let broker = launcher!().start();
    let long = |number| tick(number, &format!("{}{number}", "a".repeat(2000)));
    let cursor = broker.publish("t", &event(0))["cursor"].clone();
    broker.publish_batch("t", (1..=100).map(long));
    let filter = encode("subject LIKE '%a_b%' OR subject LIKE '%a_c%' OR subject LIKE '%7'");
    for start in ["snapshot=true".to_owned(), format!("after={}", text(&cursor))] {
        let (events, _, _) = until_live(&broker, &format!("topic=t&filter={filter}&{start}"));
        assert_eq!(events, all((7..100).step_by(10)));
    }
}
