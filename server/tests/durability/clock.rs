//! Once a wrong wall clock is corrected, the ages of events are right again.

use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};
use std::{env, fs, thread};

use millrace_core::{EventBuf, Parser};
use millrace_wal::{Config, Directory, Event, Log, Offset, SizeBudget};

use crate::retention::await_removal_of_first_segment;
use crate::support::*;

const YEAR: Duration = Duration::from_secs(365 * 86_400);

fn one_log() -> Launcher {
    plain().set("millrace.wal.logs=1")
}

fn rfc3339(time: SystemTime) -> String {
    humantime::format_rfc3339_millis(time).to_string()
}

fn short_lived(number: u64) -> Value {
    with(event(number), json!({"emttl": 200}))
}

/// Starts a broker on a directory in which `first` was stored with the clock a year ahead.
fn after_a_run_in_the_future(launcher: Launcher, first: &Value) -> Broker {
    let text = &first.to_string();
    let content =
        EventBuf::new(Parser::default().parse(text.as_bytes()).unwrap(), usize::MAX).unwrap();
    let event = Event {
        offset: Offset(1),
        time_ms: (SystemTime::UNIX_EPOCH.elapsed().unwrap() + YEAR).as_millis() as u64,
        bytes_before: 0,
        topic: TOPIC,
        content: content.view(),
        dead_letter: None,
        flags: Default::default(),
    };
    let disk = Arc::new(Directory::open(&launcher.data_dir(), 1).unwrap().disk(0));
    let size_budget = Arc::new(SizeBudget::new(u64::MAX, 1));
    let config = Config {
        segment_bytes: 4096,
        batch_bytes_max: 4096,
        page_cache_bytes: u64::MAX,
        retention_ms: 0,
        size_budget,
    };
    let mut log = Log::open(disk, config, 1, |_| {}).unwrap();
    while log.reserve(4096).is_err() {
        log.run_jobs();
    }
    log.append_event(&event, false);
    log.run_jobs();
    launcher.start()
}

#[test]
fn emttl_holds_after_a_run_in_the_future() {
    let broker = after_a_run_in_the_future(one_log(), &short_lived(1));
    broker.publish_batch(TOPIC, [short_lived(2), event(3)]);
    thread::sleep(2 * SHORT_WAIT);
    broker.subscribe_broadcast("a", TOPIC, json!({"start": "earliest"}));
    assert_eq!(numbers(&broker.consume("a", 1)), [3]);
}

#[test]
fn start_at_a_time_holds_after_a_run_in_the_future() {
    let mut broker = after_a_run_in_the_future(one_log(), &event(1));
    broker.fill(TOPIC, [2]);
    thread::sleep(SHORT_WAIT / 10);
    let between = rfc3339(SystemTime::now());
    broker.fill(TOPIC, [3]);
    for client in ["before", "after"] {
        broker.subscribe_broadcast(client, TOPIC, json!({"start": between}));
        assert_eq!(numbers(&broker.consume(client, 1)), [3]);
        broker.restart();
    }
}

#[test]
fn retention_goes_by_age_after_a_run_in_the_future() {
    let launcher = one_log().set("millrace.wal.retention.age=300ms");
    let first = with(event(1), json!({"emretain": "false"}));
    await_removal_of_first_segment(&after_a_run_in_the_future(launcher, &first));
}

#[test]
fn the_cache_expires_after_a_run_in_the_future() {
    let launcher =
        one_log().set("millrace.cache.expiry=300ms").set("millrace.snapshot.expiry=300ms");
    let broker = after_a_run_in_the_future(launcher, &tick(1, "a"));
    broker.publish(TOPIC, &tick(2, "b"));
    broker.await_metric("millrace_snapshots_expired_total", 2);
    eventually("the history is empty", || {
        let mut feed = broker.sse(&format!("/feed?topic={TOPIC}&history=9"));
        feed.event().name.as_deref() == Some("live")
    });
}

#[test]
fn the_dedup_window_ends_after_a_run_in_the_future() {
    let broker = after_a_run_in_the_future(one_log().set("millrace.dedup.window=300ms"), &event(1));
    broker.publish(TOPIC, &event(2));
    thread::sleep(2 * SHORT_WAIT);
    assert_eq!([1, 2].map(|number| offset(&broker.publish(TOPIC, &event(number)))), [3, 4]);
}

/// Uses libfaketime to offset the broker's wall clock by whatever `file` holds at the time.
fn with_clock_from(file: &Path, launcher: Launcher) -> Option<Launcher> {
    let library = format!("/usr/lib/{}-linux-gnu/faketime/libfaketimeMT.so.1", env::consts::ARCH);
    if !Path::new(&library).exists() {
        // Unlike `eprintln!`, this is not captured.
        io::stderr().write_all(b"SKIPPED, for lack of libfaketime\n").unwrap();
        return None;
    }
    Some(launcher.under(&[
        "env",
        &format!("LD_PRELOAD={library}"),
        &format!("FAKETIME_TIMESTAMP_FILE={}", file.display()),
        "FAKETIME_NO_CACHE=1",
        "FAKETIME_DONT_FAKE_MONOTONIC=1",
    ]))
}

fn set_clock(file: &Path, offset: &str) {
    fs::write(file.with_extension("new"), offset).unwrap();
    fs::rename(file.with_extension("new"), file).unwrap();
}

#[test]
fn subscriptions_go_on_when_the_clock_is_corrected() {
    let launcher = one_log();
    let clock = &launcher.home().join("clock");
    let Some(launcher) = with_clock_from(clock, launcher) else { return };
    set_clock(clock, "+365d");
    let mut broker = launcher.start();
    broker.subscribe_broadcast(
        "timed",
        TOPIC,
        json!({"start": rfc3339(SystemTime::now() + YEAR / 2)}),
    );
    broker.fill(TOPIC, [1]);
    assert_eq!(numbers(&broker.consume("timed", 1)), [1]);
    broker.publish(TOPIC, &short_lived(2));

    set_clock(clock, "+0");
    broker.await_log("the clock was set back");
    broker.publish_batch(TOPIC, [short_lived(3), event(4)]);
    thread::sleep(2 * SHORT_WAIT);
    assert_eq!(numbers(&broker.consume("timed", 1)), [4]);
    broker.restart();
    broker.fill(TOPIC, [5]);
    assert_eq!(numbers(&broker.consume("timed", 1)), [5]);
}

#[test]
fn a_run_with_the_clock_far_behind_loses_no_event() {
    let launcher = one_log().set("millrace.wal.segment.size=4KiB");
    let clock = &launcher.home().join("clock");
    let Some(launcher) = with_clock_from(clock, launcher) else { return };
    set_clock(clock, "+0");
    let mut broker = launcher.start();
    broker.fill_bulky(TOPIC, 1..=100);
    set_clock(clock, "-365d");
    broker.await_log("the clock was set back");
    broker.fill_bulky(TOPIC, 101..=200);
    broker.stop();

    set_clock(clock, "+0");
    broker.restart();
    broker.await_log("the clock has returned");
    thread::sleep(2 * SHORT_WAIT);
    broker.subscribe_broadcast("a", TOPIC, json!({"start": "earliest"}));
    assert_eq!(numbers(&broker.consume("a", 200)), all(1..=200));
}
