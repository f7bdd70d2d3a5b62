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

fn reload_with(broker: &mut Broker, keys: &str) {
    let reloads = |broker: &Broker| broker.process.log().matches("reloaded on SIGHUP").count();
    let before = reloads(broker);
    write_policy(&broker.launcher, keys);
    broker.process.signal(Signal::HUP);
    eventually("the policy is in force", || reloads(broker) > before);
}

fn write_policy(launcher: &Launcher, keys: &str) {
    let table = format!("[[topic]]\nmatch = 'q/>'\n{keys}\n");
    std::fs::write(launcher.home().join("policy.toml"), table).unwrap();
}

fn with_policy(keys: &str) -> Broker {
    let launcher = launcher!().set("millrace.policy.file=policy.toml");
    write_policy(&launcher, keys);
    launcher.start()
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
fn a_topic_without_snapshots_says_so_and_is_incomplete_once_it_has_them_again() {
    let mut broker = with_policy("");
    broker.publish_batch("q/early", with_subjects(1..=3));
    broker.publish_batch("orders", with_subjects(4..=4));
    reload_with(&mut broker, "snapshot = 'none'");
    broker.publish_batch("q/late", with_subjects(5..=6));
    broker.await_metric("millrace_snapshots_evicted_total", 3);
    for topics in ["q/early", "q/late", "q/unused", "%3E"] {
        broker.get(&format!("/snapshot?topic={topics}")).refused(
            409,
            "snapshot_incomplete",
            "none",
        );
    }
    assert_eq!(snapshot(&broker, "topic=%3E&partial=true"), [4]);
    assert_eq!(history(&broker, "q/late"), [5, 6]);

    // A reader that asked for no snapshot goes on after a resync without one.
    let cursor = broker.publish("orders", &event(7))["cursor"].clone();
    let resumed = until_live(&broker, &format!("topic=q/late&after={}", text(&cursor)));
    assert_eq!((resumed.0, resumed.1), (vec![], vec!["other_history".to_owned()]));

    reload_with(&mut broker, "snapshot = 'last'");
    broker.publish_batch("q/early", with_subjects(1..=3));
    broker.publish_batch("q/late", with_subjects(8..=8));
    assert_eq!(
        (snapshot(&broker, "topic=q/early"), snapshot(&broker, "topic=q/unused")),
        (all(1..=3), vec![])
    );
    broker.get("/snapshot?topic=q/late").refused(409, "snapshot_incomplete", "none");
    assert_eq!(snapshot(&broker, "topic=q/late&partial=true"), [8]);
}

#[test]
fn subjects_that_came_while_snapshots_were_off_are_missed_after_a_checkpoint_and_a_start() {
    let launcher = launcher!().set("millrace.policy.file=policy.toml");
    write_policy(&launcher, "snapshot = 'none'\nretention_size = '256KiB'");
    let mut broker = launcher.set("millrace.wal.logs=1").start();
    broker.publish_batch("q/old", with_subjects(1..=3));
    publish_many(&broker, "q/noise", (0..10_000).map(event));
    broker.stop();
    write_policy(&broker.launcher, "retention_size = '256KiB'");
    broker.restart();
    broker.get("/snapshot?topic=q/old").refused(409, "snapshot_incomplete", "none");
}

#[test]
fn the_history_and_the_dedup_window_change_either_way_while_the_broker_runs() {
    let mut broker = with_policy("history = 2");
    let publish = |broker: &Broker, number| {
        broker.publish("q/a", &tick(number, "a")).get("duplicate").is_none()
    };
    assert!([1, 2, 3, 3].iter().all(|number| publish(&broker, *number)));
    assert_eq!(history(&broker, "q/a"), [3, 3]);
    reload_with(&mut broker, "history = 4\ndedup_window = '1h'");
    assert_eq!([4, 4, 5].map(|number| publish(&broker, number)), [true, false, true]);
    assert_eq!(history(&broker, "q/a"), [3, 3, 4, 5]);
    reload_with(&mut broker, "history = 1\ndedup_window = '0'");
    assert_eq!((history(&broker, "q/a"), publish(&broker, 5)), (vec![5], true));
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
