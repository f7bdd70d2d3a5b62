//! Every later build must read all of `format-1-feeds`. Never regenerate that folder.
//!
//! `MILLRACE_GOLDEN_OUT=/absolute/folder` keeps what [`write_history`] wrote.

use std::path::Path;

use crate::filtered_subscriptions::{only, try_subscribe};
use crate::helpers::*;
use crate::pattern_subscriptions::drain;

const GOLDEN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/feeds/golden/format-1-feeds");

/// The stored events have a real date, and must not age.
fn long_retention() -> Launcher {
    split().set("millrace.wal.segment.size=4KiB").set("millrace.wal.retention.age=3650d")
}

/// Leaves filters, a pattern and snapshots in log 0's checkpoint, and the same in both logs' tails.
/// Beside the data it leaves a cursor of each form, since clients keep those across an upgrade too.
fn write_history() -> Launcher {
    let mut broker = long_retention().set("millrace.wal.retention.size=64KiB").start();
    broker.subscribe_with("sql", "fx/a", "MULTICAST", json!({"filter": "subject LIKE 'G%'"}));
    broker.subscribe_with("pool", "fx/*", "LOAD_BALANCE", only("EUR/€"));
    broker.publish_ticks("fx/a", 1, "EUR/€ GBP CHF EUR/€");
    broker.publish_batch("fx/a", [deletion(5, "CHF"), unretained(6, "GBP"), event(7)]);
    broker.ack(&broker.take("pool", 2)[..1]);
    broker.advance_retention();

    broker.restart();
    broker.subscribe_broadcast("refiltered", "fx/b", only("EUR/€"));
    broker.subscribe_broadcast("refiltered", "fx/b", only("JPY"));
    let under_pattern = cursor(&Transport::Sse.open(&broker, "fx/*", json!({})).next());
    let in_topic = broker.publish_ticks("fx/b", 8, "EUR/€");
    broker.publish_ticks("fx/b", 9, "JPY");
    broker.stop();
    let cursors = json!({"fx/*": under_pattern, "fx/b": in_topic});
    std::fs::write(broker.launcher.data_dir().join("cursors.json"), cursors.to_string()).unwrap();
    std::fs::remove_file(broker.launcher.data_dir().join("lock")).unwrap();
    broker.launcher
}

fn assert_holds_history(directory: &Path) {
    let launcher = long_retention();
    copy_folder(directory, &launcher.data_dir());
    assert_contains(&wal(&launcher, "inspect", &[]).1, &["GroupFilter", "Snapshots"]);
    let mut broker = launcher.start();

    assert_eq!(
        (broker.snapshot("topic=fx/a"), broker.snapshot("topic=fx/b")),
        (vec![2, 4, 7], vec![8, 9])
    );
    let cursors = std::fs::read_to_string(directory.join("cursors.json")).unwrap();
    let cursors: Value = cursors.parse().unwrap();
    for (topic, labels) in [("fx/*", "8 9 live"), ("fx/b", "9 live")] {
        Transport::Sse.open(&broker, topic, json!({"after": cursors[topic]})).expect(labels);
    }

    broker.publish_ticks("fx/a", 10, "EUR/€ GBP");
    broker.publish_ticks("fx/later", 12, "EUR/€ JPY");
    assert_eq!(broker.snapshot("topic=fx/a"), [7, 10, 11]);
    assert_eq!(drain(&broker, "sql", 3), [2, 6, 11]);
    assert_eq!(drain(&broker, "pool", 4), [4, 8, 10, 12]);
    assert_eq!(drain(&broker, "refiltered", 1), [9]);
    try_subscribe(&broker, "newcomer", "fx/*", "LOAD_BALANCE", only("EUR/€")).expect(200);
    broker.stop();
    assert_verifies(&launcher);
}

#[test]
fn format_1_with_feeds_opens_whole() {
    assert_holds_history(Path::new(GOLDEN));
}

#[test]
fn what_this_build_writes_opens_whole() {
    let written = write_history();
    assert_holds_history(&written.data_dir());
    keep_if_asked(&written);
}
