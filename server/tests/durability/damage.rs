//! What an operator and a subscriber see of damaged files, and what `millrace wal` does about it.
//! The log's own tests try each kind of damage in each place.

use std::fs;
use std::path::PathBuf;

use crate::support::*;

const EVENTS: u64 = 300;
/// An event that a start does not read, since a checkpoint follows it.
const OLD: u64 = 25;

/// A stopped broker with many segments, whose subscriber `a` has taken nothing.
fn filled() -> Launcher {
    let mut broker = tiny_segments().set("millrace.wal.logs=1").start();
    broker.subscribe_broadcast("a", TOPIC, json!({}));
    broker.restart();
    broker.fill_bulky(TOPIC, 1..=EVENTS);
    broker.stop();
    broker.launcher
}

/// The file and the byte at which an event's frame starts.
fn locate(launcher: &Launcher, topic: &str, offset: u64) -> (PathBuf, usize) {
    let event = &stored(launcher, topic)[offset as usize - 1];
    (text(&event["file"]).into(), event["at"].as_u64().unwrap() as usize)
}

/// Flips a bit of an event, and returns the text that should report it.
fn flip(launcher: &Launcher, topic: &str, offset: u64) -> String {
    let (file, at) = locate(launcher, topic, offset);
    let mut bytes = fs::read(&file).unwrap();
    bytes[at + 60] ^= 1;
    fs::write(&file, bytes).unwrap();
    format!("{} is damaged at byte {at}", file.file_name().unwrap().display())
}

fn contents(launcher: &Launcher) -> Vec<Vec<u8>> {
    files(&launcher.data_dir()).iter().map(|file| fs::read(file).unwrap()).collect()
}

/// Asserts that a start and `verify` both print `report`, and change nothing.
#[track_caller]
fn assert_refused(launcher: &Launcher, report: &str) {
    let before = contents(launcher);
    assert_contains(&launcher.fail().log, &[report, "millrace wal salvage"]);
    let (code, output) = wal(launcher, "verify", &[]);
    assert_eq!(code, 1);
    assert_contains(&output, &[report, "DAMAGED"]);
    assert!(contents(launcher) == before);
}

#[track_caller]
fn salvage(launcher: &Launcher) {
    let (code, report) = wal(launcher, "salvage", &[]);
    assert_eq!(code, 0, "{report}");
    assert_verifies(launcher);
}

/// Asserts that the subscription still exists, and gets these events and then a new one with the
/// next offset.
#[track_caller]
fn assert_delivers(launcher: &Launcher, expected: impl IntoIterator<Item = u64>) -> Broker {
    let (broker, expected) = (launcher.start(), all(expected.into_iter().chain([EVENTS + 1])));
    assert_eq!(offset(&broker.publish(TOPIC, &event(EVENTS + 1))), EVENTS + 1);
    assert_eq!(numbers(&broker.consume("a", expected.len())), expected);
    broker
}

#[test]
fn inspect_prints_each_event_as_it_came_and_the_records() {
    let mut broker = plain().start();
    broker.subscribe_broadcast("billing", TOPIC, json!({}));
    broker.publish(TOPIC, &with_digits(1));
    broker.fill("other", [2]);
    broker.stop();
    let (_, lines) = wal(&broker.launcher, "inspect", &[]);
    assert!(lines.lines().all(|line| line.parse::<Value>().is_ok()));
    assert_contains(&lines, &[&with_digits(1), "billing", r#""topic":"other""#]);
    assert_eq!(numbers(&stored(&broker.launcher, "other")), [2]);
    assert_contains(&wal(&broker.launcher, "verify", &[]).1, &["2 logs", "2 whole events"]);
}

#[test]
fn the_tools_refuse_a_folder_that_is_no_data_directory() {
    let launcher = plain();
    for tool in ["verify", "inspect", "salvage"] {
        let (code, report) = wal(&launcher, tool, &[]);
        assert!(code != 0 && report.contains("not a Millrace data directory"), "{report}");
    }
    assert!(!launcher.data_dir().exists());
}

#[test]
fn damage_in_the_last_commit_is_not_taken_for_a_torn_tail() {
    let mut broker = plain().start();
    broker.subscribe_broadcast("a", TOPIC, json!({}));
    broker.fill(TOPIC, 1..=3);
    broker.stop();
    assert_refused(&broker.launcher, &flip(&broker.launcher, TOPIC, 2));
    salvage(&broker.launcher);
    broker.restart();
    assert_eq!(numbers(&broker.consume("a", 2)), [1, 3]);
    assert_eq!(broker.metric("millrace_events_gone_total"), 1);
}

/// An interrupted copy of the directory leaves such a segment.
#[test]
fn a_newest_segment_that_is_cut_after_a_clean_stop_stops_the_start() {
    let mut broker = plain().start();
    (1..=20).for_each(|number| broker.fill(TOPIC, [number]));
    broker.stop();
    let (file, at) = locate(&broker.launcher, TOPIC, 10);
    fs::write(&file, &fs::read(&file).unwrap()[..at]).unwrap();
    assert_refused(&broker.launcher, "0000000001.seg");
}

#[test]
fn a_damaged_old_event_is_an_error_and_never_a_skip() {
    let launcher = filled();
    let report = flip(&launcher, TOPIC, OLD);
    let mut broker = launcher.start();
    let before = broker.take("a", OLD as usize - 1);
    assert_eq!((numbers(&before), broker.ack(&before)), (all(1..OLD), before.len()));
    for _ in 0..2 {
        broker.get("/events/poll?clientId=a&timeoutMs=50000").refused(
            500,
            "storage_damaged",
            "damaged",
        );
    }
    let notice = broker.sse("/events/stream?clientId=a").event();
    assert_eq!(
        (notice.name.as_deref(), text(&notice.json()["code"])),
        (Some("error"), "storage_damaged")
    );
    assert_eq!(broker.socket("/events/stream?clientId=a").closed().0, 4500);
    broker.await_log(&report);
    broker.stop();

    assert_contains(&wal(&launcher, "verify", &[]).1, &[&report]);
    salvage(&launcher);
    assert!(launcher.data_dir().join("log-0000.damaged-1").is_dir());
    assert_delivers(&launcher, OLD + 1..=EVENTS);
}

#[test]
fn an_old_segment_that_is_cut_or_removed_stops_the_start() {
    for is_removed in [false, true] {
        let launcher = filled();
        let (file, at) = locate(&launcher, TOPIC, OLD);
        if is_removed {
            fs::remove_file(&file).unwrap();
        } else {
            fs::write(&file, &fs::read(&file).unwrap()[..at]).unwrap();
        }
        assert_refused(&launcher, file.file_name().unwrap().to_str().unwrap());
        let whole = numbers(&stored(&launcher, TOPIC));
        assert!(!whole.contains(&OLD) && whole.len() as u64 >= EVENTS - 10);
        salvage(&launcher);
        assert_delivers(&launcher, whole);
    }
}

#[test]
fn emptied_indexes_and_head_file_lose_nothing() {
    let launcher = filled();
    let is_derived =
        |file: &PathBuf| file.ends_with("head") || file.extension().is_some_and(|it| it == "idx");
    let derived: Vec<_> = files(&launcher.data_dir()).into_iter().filter(is_derived).collect();
    assert!(derived.len() > 20);
    derived.iter().for_each(|file| fs::write(file, "").unwrap());
    assert_delivers(&launcher, 1..=EVENTS);
}

#[test]
fn an_emptied_manifest_stops_the_start_and_loses_no_event() {
    let launcher = filled();
    fs::write(launcher.data_dir().join("manifest"), "").unwrap();
    assert_refused(&launcher, "manifest is damaged");
    salvage(&launcher);
    assert_delivers(&launcher, 1..=EVENTS);
}

#[test]
fn a_torn_tail_is_cut_and_logged() {
    let launcher = filled();
    let is_used = |file: &PathBuf| {
        file.extension().is_some_and(|it| it == "seg")
            && fs::read(file).unwrap().iter().any(|byte| *byte != 0)
    };
    let newest = files(&launcher.data_dir()).into_iter().rfind(is_used).unwrap();
    fs::write(&newest, [&fs::read(&newest).unwrap(), &b"a sector out of turn"[..]].concat())
        .unwrap();
    assert_contains(&wal(&launcher, "verify", &[]).1, &["torn tail", "no damage"]);
    assert_delivers(&launcher, 1..=EVENTS).await_log("torn tail");
}

#[test]
fn a_newer_format_is_refused_by_name() {
    let launcher = plain();
    launcher.start().stop();
    fs::write(launcher.data_dir().join("manifest"), "format=200\n").unwrap();
    assert_contains(&launcher.fail().log, &["format version 200", "newer Millrace"]);
}
