//! Every later build must read all of `golden/format-1`. Never regenerate that folder.
//!
//! For a new format, `MILLRACE_GOLDEN_OUT=/absolute/folder` keeps what [`write_history`] wrote.

use std::path::Path;

use crate::support::*;

const GOLDEN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/durability/golden/format-1");

/// The stored events have a real date, and must not age.
fn long_retention() -> Launcher {
    tiny_segments().set("millrace.wal.retention.age=3650d").set("millrace.dedup.window=3650d")
}

fn group_options() -> Value {
    json!({"group": "billing", "exclusive": true, "ackTimeoutMs": 3_000_000, "maxAttempts": 9,
           "maxInFlight": 50, "maxBacklogBytes": 30_000, "overflow": "drop-oldest", "respectTtl": false})
}

/// An event with an attribute of each type, and one that JSON escapes.
fn order(number: u64) -> String {
    let attributes = r#"{"subject":"EUR\/\u20ac","partitionkey":7,"urgent":true,"#;
    with_digits(number).replacen('{', attributes, 1)
}

/// Leaves every kind of frame, a rewritten segment, a checkpoint and a tail, from two runs.
fn write_history() -> Launcher {
    let mut broker = long_retention()
        .set("millrace.wal.retention.size=64KiB")
        .set("millrace.topic.pins=orders=0,noise=0,>=1")
        .start();
    for client in ["worker", "leaver"] {
        broker.join(client, group_options());
    }
    (1..=8).for_each(|number| _ = broker.publish(TOPIC, &order(number)));
    let taken = broker.take("worker", 7);
    broker.ack(&[0, 2, 4].map(|index| taken[index].clone()));
    broker.reject(&taken[5..]);
    broker.dead_letters(TOPIC, 2);
    broker.fill_bulky("noise", 1..=150);
    eventually("some orders are rewritten", || {
        files(&broker.launcher.data_dir()).iter().any(|it| it.to_string_lossy().ends_with("-1.seg"))
    });

    broker.restart();
    broker.unsubscribe("leaver", TOPIC);
    assert_eq!(broker.replay("topic=orders&max=1"), (1, 0));
    broker.subscribe_broadcast("gone", "prices", json!({}));
    let stale = with(event(3), json!({"time": "2020-01-01T00:00:00Z", "emttl": 1}));
    broker.publish_batch("prices", [event(1), event(2), stale, event(4)]);
    broker.ack(&broker.take("gone", 1));
    broker.unsubscribe("gone", "prices");
    broker.subscribe_broadcast("reader", "news", json!({"start": 2}));
    broker.fill("news", 1..=3);
    broker.stop();
    broker.launcher
}

fn assert_holds_history(directory: &Path) {
    let launcher = long_retention();
    copy_folder(directory, &launcher.data_dir());
    assert_verifies(&launcher);
    let mut broker = launcher.start();

    assert!(!broker.unsubscribe("leaver", TOPIC) && !broker.unsubscribe("gone", "prices"));
    let dead_letters = broker.dead_letters(TOPIC, 1);
    assert_eq!(
        (numbers(&dead_letters), text(&dead_letters[0]["emdlqclient"])),
        (vec![7], "worker")
    );
    assert_eq!(attempts_of(&broker.consume("worker", 4)), [(2, 2), (4, 2), (6, 1), (8, 1)]);
    assert_eq!(broker.replay("topic=orders"), (1, 0));
    assert_contains(&broker.get("/events/poll?clientId=worker&timeoutMs=50000").text, &[&order(7)]);
    // Any option that was read differently would be a conflict.
    broker.join("newcomer", group_options());

    assert_eq!(numbers(&broker.consume("reader", 2)), [2, 3]);
    broker.subscribe_broadcast("next", "prices", json!({}));
    assert_eq!(numbers(&broker.consume("next", 2)), [2, 4]);

    let repeat = broker.publish(TOPIC, &order(1));
    assert_eq!((offset(&repeat), &repeat["duplicate"]), (1, &json!(true)));
    for (topic, next) in [(TOPIC, 9), ("noise", 151), ("prices", 5), ("news", 4)] {
        assert_eq!(offset(&broker.publish(topic, &event("new"))), next, "{topic}");
    }
    broker.stop();
    assert_verifies(&launcher);
}

#[test]
fn format_1_opens_whole() {
    assert_holds_history(Path::new(GOLDEN));
}

#[test]
fn what_this_build_writes_opens_whole() {
    let written = write_history();
    assert_holds_history(&written.data_dir());
    keep_if_asked(&written);
}
