//! Readers that are slow or that ask for less: catching up from the log, conflation, intervals and
//! heartbeats.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::helpers::*;

/// This many [`large_event`] events are more than the kernel buffers for a reader that has stopped.
const FLOOD: u64 = 1500;

/// The broker's clock counts whole milliseconds.
const ROUNDING: Duration = Duration::from_millis(2);

/// The number of each subject's last event. Asserts that no subject ever goes back.
fn last_by_subject(events: &[Value]) -> BTreeMap<&str, u64> {
    let mut last_by_subject = BTreeMap::new();
    for (message, number) in events.iter().zip(numbers(events)) {
        let before = last_by_subject.insert(text(&message["event"]["subject"]), number);
        assert!(before < Some(number), "{number} came after {before:?}");
    }
    last_by_subject
}

fn last_numbers(events: &[Value]) -> Vec<u64> {
    let mut numbers: Vec<_> = last_by_subject(events).into_values().collect();
    numbers.sort_unstable();
    numbers
}

on_every_transport!(a_stalled_reader_misses_nothing_and_a_conflated_one_ends_on_the_newest);
fn a_stalled_reader_misses_nothing_and_a_conflated_one_ends_on_the_newest(transport: Transport) {
    let broker = plain().start();
    let mut whole = transport.live(&broker, FX, json!({}));
    let mut conflated = transport.live(&broker, FX, json!({"conflate": true}));
    broker.publish_large(FX, 1..=FLOOD, 10);
    broker.publish_batch(FX, [unretained(FLOOD + 1, "s1"), deletion(FLOOD + 2, "s2")]);
    broker.publish(FX, &event("end"));
    assert!(broker.metric("millrace_feeds_behind_total") >= 2);

    assert_eq!(numbers(&whole.until("end").0), all(1..=FLOOD + 2));
    let (events, _) = conflated.until("end");
    assert_eq!(last_numbers(&events), all(FLOOD - 7..=FLOOD + 2));
    assert!(events.len() < FLOOD as usize * 3 / 4, "{} events were not conflated", events.len());
}

on_every_transport!(conflation_skips_nothing_for_a_reader_that_keeps_up);
fn conflation_skips_nothing_for_a_reader_that_keeps_up(transport: Transport) {
    let broker = plain().start();
    let mut reader = transport.live(&broker, FX, json!({"conflate": true}));
    broker.publish_ticks(FX, 1, "a a a");
    reader.expect("1 2 3");
}

on_every_transport!(a_conflated_resume_gives_the_newest_of_what_changed);
fn a_conflated_resume_gives_the_newest_of_what_changed(transport: Transport) {
    let mut broker = tiny_segments().start();
    let options = json!({"after": broker.publish_ticks(FX, 1, "a b c"), "conflate": true});
    broker.publish_batch(FX, [tick(4, "b"), tick(5, "c"), tick(6, "b"), deletion(7, "c")]);
    broker.fill_bulky(FX, 8..=300);
    transport.open(&broker, FX, options.clone()).expect("6 7 300 live");

    // The cache now begins at a checkpoint beyond the cursor, so the broker has to read the log.
    broker.restart();
    broker.publish_ticks(FX, 301, "d");
    let (events, _) = transport.open(&broker, FX, options).until("301");
    assert!(numbers(&events).ends_with(&[6, 7, 300]) && events.len() <= 4, "{:?}", ids(&events));
}

on_transports_with_notices!(changes_during_a_long_snapshot_follow_it_before_live);
fn changes_during_a_long_snapshot_follow_it_before_live(transport: Transport) {
    let broker = plain().start();
    broker.publish_large(FX, 1..=FLOOD, FLOOD);
    let mut reader = transport.open(&broker, FX, json!({"snapshot": true}));
    reader.expect("1");
    let last = format!("s{}", FLOOD - 1);
    broker.publish_batch(
        FX,
        [tick(FLOOD + 1, "s1"), tick(FLOOD + 2, &last), deletion(FLOOD + 3, "s0")],
    );
    assert_eq!(numbers(&reader.until("live").0), all(2..=FLOOD + 3));
    broker.publish_ticks(FX, 0, "s1");
    reader.expect("0");
}

on_every_transport!(a_reader_that_falls_behind_retention_gets_resync);
fn a_reader_that_falls_behind_retention_gets_resync(transport: Transport) {
    let broker = plain().set("millrace.wal.logs=1").set("millrace.wal.retention.size=4MiB").start();
    let mut reader = transport.live(&broker, FX, json!({}));
    let mut published = 0;
    eventually("the reader is behind", || {
        broker.publish_large(FX, published + 1..=published + 50, 2);
        published += 50;
        broker.metric("millrace_feeds_behind_total") > 0
    });
    let passed = broker.publish_ticks(FX, published + 1, "s0");
    eventually("retention passes the reader", || {
        broker.publish_large(FX, 1..=200, 2);
        Transport::Sse.open(&broker, FX, json!({"after": passed})).next()["op"] == "resync"
    });
    broker.publish_ticks(FX, 1, "s0 s1");

    if let Reader::Bare(socket) = &mut reader {
        let close = std::iter::repeat_with(|| socket.message()).find(|it| !it.is_text()).unwrap();
        return assert!(
            matches!(close, tungstenite::Message::Close(Some(it)) if u16::from(it.code) == 4410)
        );
    }
    let (events, _) = reader.until("retention");
    assert_eq!(numbers(&events), all(1..=events.len() as u64));
    reader.expect("1 2 live");
}

on_every_transport!(an_interval_conflates_each_subject_and_ends_on_its_newest);
fn an_interval_conflates_each_subject_and_ends_on_its_newest(transport: Transport) {
    const INTERVAL: Duration = Duration::from_millis(200);
    let broker = split().start();
    for topic in ["fx/a", "fx/*"] {
        let mut reader =
            transport.live(&broker, topic, json!({"interval": INTERVAL.as_millis() as u64}));
        let (start, mut next) = (Instant::now(), 1);
        while start.elapsed() < 4 * INTERVAL {
            broker.publish_ticks("fx/a", next, "x y x y");
            next += 4;
        }
        broker.publish("fx/a", &event("end"));
        let (events, _) = reader.until("end");
        let turns_max = 1 + start.elapsed().div_duration_f64(INTERVAL - ROUNDING) as usize;
        assert!(events.len() <= 2 * turns_max, "{} events in {turns_max} turns", events.len());
        assert_eq!(last_numbers(&events), [next - 2, next - 1]);
    }
}

#[test]
fn the_first_event_after_a_quiet_time_does_not_wait_for_the_interval() {
    let broker = plain().start();
    let mut reader =
        Transport::Sse.live(&broker, FX, json!({"interval": 3_600_000, "heartbeat": 100}));
    broker.publish_ticks(FX, 1, "a");
    while reader.next()["op"] != "event" {}
    broker.publish_ticks(FX, 2, "a");
    reader.expect("heartbeat heartbeat heartbeat");
}

on_transports_with_notices!(heartbeats_fill_a_silence_and_move_the_cursor_on);
fn heartbeats_fill_a_silence_and_move_the_cursor_on(transport: Transport) {
    let broker = plain().start();
    let start = Instant::now();
    let mut reader = transport.live(&broker, FX, json!({"heartbeat": 100, "subject": "quiet"}));
    reader.expect("heartbeat heartbeat heartbeat");
    assert!(start.elapsed() >= Duration::from_millis(300) - ROUNDING);

    broker.publish_ticks(FX, 1, "busy");
    wait_for("a heartbeat's cursor covers the other subject", || {
        let after = cursor(&reader.expect("heartbeat")[0]);
        (transport.open(&broker, FX, json!({"after": after})).next()["op"] == "live").then_some(())
    });
}

#[test]
fn a_feed_that_is_cancelled_while_behind_leaves_the_others_going() {
    let broker = plain().start();
    broker.publish_large(FX, 1..=FLOOD, FLOOD);
    let mut socket = broker.socket("/ws");
    for id in [1, 7] {
        socket.send(json!({"op": "feed", "id": id, "topic": FX, "snapshot": true}));
    }
    let (mut answers, mut events) = (0, 0);
    while answers < 2 || events == 0 {
        let message = socket.json();
        answers += usize::from(message["op"] == "ok");
        events += usize::from(message["op"] == "event");
    }
    socket.send(json!({"op": "cancel", "id": 2, "feed": 1}));
    while socket.json()["id"] != 2 {}
    let (events, _) = Reader::Multiplexed(socket).until("live");
    assert_eq!(numbers(&events).last(), Some(&FLOOD));
    broker.await_metric("millrace_feeds", 0);
}
