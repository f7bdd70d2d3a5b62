//! Each table of the policy file has logs of its own, on disk or in memory.

use std::fs;
use std::path::{Path, PathBuf};

use millrace_testkit::*;

/// A broker with two logs in each set, whose policy file has these tables.
pub(crate) fn with_tables(tables: &[&str]) -> Launcher {
    let launcher = launcher!("millrace.wal.logs=2", "millrace.policy.file=policy.toml");
    write_tables(&launcher, tables);
    launcher
}

/// Each table is its `match`, optionally followed by a line break and its other keys.
pub(crate) fn write_tables(launcher: &Launcher, tables: &[&str]) {
    let table = |table: &&str| {
        let (pattern, keys) = table.split_once('\n').unwrap_or((table, ""));
        format!("[[topic]]\nmatch = {pattern:?}\n{keys}\n")
    };
    fs::write(launcher.home().join("policy.toml"), String::from_iter(tables.iter().map(table)))
        .unwrap();
}

pub(crate) const TICKS_IN_MEMORY: &str =
    "ticks/>\nstorage = \"memory\"\nretention_size = \"16MiB\"";

pub(crate) fn set_of(broker: &Broker, topic: &str) -> u64 {
    let row = broker.admin.get(&format!("/admin/topic?topic={}", encode(topic))).expect(200).json();
    row["log"].as_u64().unwrap() / 2
}

/// The cursor at the head of a topic or pattern.
pub(crate) fn cursor_of(broker: &Broker, topics: &str) -> String {
    let live = broker.sse(&format!("/feed?topic={}", encode(topics))).event();
    text(&live.json()["cursor"]).to_owned()
}

/// The events after a cursor in rising order, or the reason for its `resync`.
pub(crate) fn resume(broker: &Broker, topics: &str, cursor: &str) -> Result<Vec<u64>, String> {
    let mut events = Vec::new();
    for event in broker.sse(&format!("/feed?topic={}&after={cursor}", encode(topics))) {
        match event.name.as_deref() {
            Some("live") => break,
            Some("resync") => return Err(text(&event.json()["reason"]).to_owned()),
            _ => events.push(event.json()),
        }
    }
    Ok(sorted(&events))
}

/// The contents of every file below a folder.
pub(crate) fn files(folder: &Path) -> Vec<(PathBuf, Vec<u8>)> {
    let mut paths = Vec::from_iter(fs::read_dir(folder).unwrap().map(|it| it.unwrap().path()));
    paths.sort();
    let read = |path: PathBuf| match path.is_dir() {
        true => files(&path),
        false => vec![(path.clone(), fs::read(path).unwrap())],
    };
    paths.into_iter().flat_map(read).collect()
}

/// Returns whether the tool succeeded, and what it printed.
pub(crate) fn wal_tool(launcher: &Launcher, tool: &str) -> (bool, String) {
    let mut command = command(binary_or(env!("CARGO_BIN_EXE_millrace")));
    let output = command.args(["wal", tool]).arg(launcher.data_dir()).output().unwrap();
    (output.status.success(), String::from_utf8(output.stdout).unwrap())
}

#[test]
fn quotes_push_no_order_out_of_the_log_or_out_of_a_cursors_reach() {
    let small = "retention_size = \"1MiB\"\nsnapshot_size = \"64KiB\"";
    // The orders are once in the logs of a table, and once the quotes are.
    for table in ["orders/>", "quotes/>"] {
        let launcher = with_tables(&[&format!("{table}\n{small}")]);
        let broker = launcher.set("millrace.wal.retention.size=1MiB").start();
        broker.publish("orders/0", &event(0));
        let cursor = cursor_of(&broker, "orders/>");
        let quotes_cursor = cursor_of(&broker, "quotes/>");
        let quote = with(event(0), json!({"data": "x".repeat(8000)}));
        for number in 1..=50 {
            broker.publish(&format!("orders/{}", number % 4), &event(number));
            broker.publish_batch(&format!("quotes/{}", number % 4), vec![quote.clone(); 10]);
        }
        eventually("retention runs", || broker.metric("millrace_log_bytes") < 2 << 20);
        assert_eq!(resume(&broker, "quotes/>", &quotes_cursor), Err("retention".into()));
        assert_eq!(resume(&broker, "orders/>", &cursor), Ok(all(1..=50)));
    }
}

#[test]
fn a_table_in_memory_writes_no_file_and_its_cursors_resync_after_a_restart() {
    let mut broker = with_tables(&[TICKS_IN_MEMORY]).start();
    let selections = ["ticks/a", "ticks/>", ">"];
    let early = selections.map(|topics| cursor_of(&broker, topics));
    let before = files(&broker.launcher.data_dir());
    broker.publish_batch("ticks/a", (1..=3).map(event));
    let late = selections.map(|topics| cursor_of(&broker, topics));
    for (topics, cursor) in selections.iter().zip(&early) {
        assert_eq!(resume(&broker, topics, cursor), Ok(all(1..=3)), "{topics}");
    }
    assert!(files(&broker.launcher.data_dir()) == before, "the directory has changed");

    broker.restart();
    assert_eq!(broker.publish("ticks/a", &event(4))["offset"], 1);
    for (topics, cursor) in selections.iter().cycle().zip(early.iter().chain(&late)) {
        assert_eq!(resume(&broker, topics, cursor), Err("other_history".into()), "{topics}");
    }
}

#[test]
fn a_subscription_to_a_pattern_spans_all_sets_and_outlives_those_in_memory() {
    let mut broker = with_tables(&[TICKS_IN_MEMORY, "quotes/>"]).start();
    broker.subscribe("all", ">", "BROADCAST");
    broker.subscribe("gone", "ticks/*", "BROADCAST");
    assert!(broker.unsubscribe("gone", "ticks/*"));
    for round in 0..2 {
        for (number, topic) in (1..).zip(["ticks/a", "ticks/b", "quotes/a", "orders"]) {
            broker.publish(topic, &event(number));
        }
        let taken = broker.take("all", 4);
        assert_eq!((sorted(&taken), broker.ack(&taken)), (all(1..=4), 4), "round {round}");
        assert_eq!(broker.metric("millrace_subscriptions"), 1);
        broker.restart();
    }
}

#[test]
fn a_subscription_writes_nothing_to_the_logs_of_a_table_that_it_cannot_match() {
    let broker = with_tables(&["quotes/>"]).start();
    let set = broker.launcher.data_dir().join("set-01");
    let before = files(&set);
    broker.subscribe("clerk", "orders/>", "BROADCAST");
    assert!(files(&set) == before, "the set has changed");
    let threads = fs::read_dir(format!("/proc/{}/task", broker.process.pid())).unwrap();
    let names =
        Vec::from_iter(threads.flat_map(|it| fs::read_to_string(it.unwrap().path().join("comm"))));
    assert_eq!(names.iter().filter(|name| name.starts_with("sync-")).count(), 2, "{names:?}");
}

#[test]
fn the_tools_cover_every_set_and_a_lost_manifest_loses_no_event() {
    let mut broker = with_tables(&["quotes/>"]).start();
    broker.subscribe("all", ">", "BROADCAST");
    broker.publish("quotes/a", &event(1));
    broker.publish("orders", &event(2));
    broker.stop();
    let (launcher, manifest) =
        (broker.launcher.clone(), broker.launcher.data_dir().join("manifest"));
    assert!(fs::read_to_string(&manifest).unwrap().starts_with("format=2\n"));
    let verified = wal_tool(&launcher, "verify").1;
    assert!(verified.starts_with("4 logs") && verified.contains("2 whole events"), "{verified}");
    assert!(wal_tool(&launcher, "inspect").1.contains("quotes/a"));

    fs::remove_file(&manifest).unwrap();
    assert!(!wal_tool(&launcher, "verify").0);
    assert!(wal_tool(&launcher, "salvage").0);
    broker.restart();
    assert_eq!(sorted(&broker.take("all", 2)), [1, 2]);
}

#[test]
fn a_subscription_to_a_topic_in_memory_outlives_restarts_and_follows_it_to_the_disk() {
    let launcher = with_tables(&[TICKS_IN_MEMORY]).set("millrace.wal.segment.size=64KiB");
    let mut broker = launcher.set("millrace.topic.pins=>=1").start();
    broker.publish_batch("ticks/a", (1..=5).map(event));
    let options = json!({"start": "latest", "filter": "subject = 'wanted'"});
    broker.subscribe_with("stays", "ticks/a", "BROADCAST", options);
    broker.subscribe("leaves", "ticks/a", "BROADCAST");
    broker.unsubscribe("leaves", "ticks/a");
    for (round, tables) in
        [&[TICKS_IN_MEMORY][..], &[TICKS_IN_MEMORY], &["ticks/>"]].iter().enumerate()
    {
        write_tables(&broker.launcher, tables);
        broker.kill();
        broker.restart();
        broker.publish_batch("ticks/a", [tick(1, "other"), tick(2, "wanted")]);
        assert_eq!(numbers(&broker.take("stays", 1)), [2], "round {round}");
        assert_eq!(broker.metric("millrace_subscriptions"), 1);
        // This is enough for a checkpoint of the log that stores the subscription.
        let bulky = with(event(0), json!({"data": "x".repeat(60_000)}));
        (0..20).for_each(|_| _ = broker.publish("orders", &bulky));
    }
    broker.unsubscribe("stays", "ticks/a");
    broker.restart();
    assert_eq!(broker.metric("millrace_subscriptions"), 0);
}
