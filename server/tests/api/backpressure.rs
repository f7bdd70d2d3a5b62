//! Slow readers, fast publishers and too many connections: none may hurt the others.

use std::io::ErrorKind;
use std::time::Duration;
use std::{fs, thread};

use millrace_testkit::tungstenite::{Error, Message};
use millrace_testkit::{Broker, Launcher, Value, broker, event, eventually, json, with};

use crate::{assert_numbered, event_of_size, numbered};

/// Pads an event, so that 500 of them are far more than an unread socket can buffer.
fn large(event: Value) -> Value {
    with(event, json!({"data": "x".repeat(8 << 10)}))
}

on_both_drivers!(a_slow_reader_catches_up_from_the_log_and_holds_up_nobody);
fn a_slow_reader_catches_up_from_the_log_and_holds_up_nobody(launcher: Launcher) {
    let broker = launcher.set("millrace.wal.segment.size=1MiB").start();
    let (mut slow_socket, mut slow_sse) = (broker.socket("/feed?topic=t"), broker.feed("t"));
    let mut quick = broker.feed("t");
    let mut publish = |first: usize| {
        broker.publish_batch("t", numbered(first..=first + 24).map(large));
        assert_numbered(&quick.values(25), first..=first + 24);
    };
    (1..=500).step_by(25).for_each(&mut publish);
    assert!(
        broker.metric("millrace_feed_events_total") < 2 * 500,
        "the slow readers' events were queued"
    );
    assert!(broker.metric("millrace_feeds_behind_total") >= 2);

    // Publishing goes on while they catch up.
    assert_numbered(&slow_socket.values(250), 1..=250);
    publish(501);
    assert_numbered(&slow_socket.values(275), 251..=525);
    assert_numbered(&slow_sse.values(525), 1..=525);
    publish(526);
    assert_numbered(&slow_socket.values(25), 526..=550);
    assert_numbered(&slow_sse.values(25), 526..=550);
}

#[test]
fn a_reader_that_takes_nothing_is_closed_in_the_end() {
    let broker = broker!("millrace.stream.stall.timeout=2s");
    let _stalled = broker.socket("/feed?topic=t");
    broker.publish_batch("t", numbered(1..=500).map(large));
    broker.await_metric("millrace_connections_closed_stalled_total", 1);
    broker.await_metric("millrace_feeds", 0);
}

on_both_drivers!(a_publisher_that_reads_no_answers_is_stopped_and_loses_nothing);
fn a_publisher_that_reads_no_answers_is_stopped_and_loses_nothing(launcher: Launcher) {
    // The answers to this many publishes are several times what the broker and the kernel can
    // buffer.
    const SENT_MAX: usize = 500_000;
    let broker = launcher.start();
    let mut socket = broker.socket("/ws");
    socket.inner.get_ref().set_write_timeout(Some(Duration::from_secs(1))).unwrap();
    let event = event(1).to_string();
    let is_blocked = |id: &usize| {
        let message = format!(r#"{{"op":"publish","id":{id},"topic":"t","event":{event}}}"#);
        match socket.inner.send(Message::text(message)) {
            Err(Error::Io(error)) if error.kind() == ErrorKind::WouldBlock => true,
            sent => sent.map(|()| false).unwrap(),
        }
    };
    // The message that was blocked is still in the client's buffer.
    let whole = (1..=SENT_MAX).find(is_blocked).expect("the publisher was never held back") - 1;

    assert_eq!(broker.publish("other", &event)["offset"], 1);
    for id in 1..=whole {
        let answer = socket.json();
        assert_eq!((&answer["id"], &answer["offset"]), (&json!(id), &json!(id)));
    }
}

#[test]
fn memory_levels_off_under_a_fast_publisher_with_no_readers() {
    const EVENT_BYTES: usize = 64 << 10;
    const EVENTS: usize = 1500;
    let broker = broker!("millrace.wal.retention.size=32MiB");
    let mut socket = broker.socket("/ws");
    let event = event_of_size(EVENT_BYTES);
    let mut peak = 0;
    for _ in 1..EVENTS {
        socket.send(format!(r#"{{"op":"publish","topic":"t","event":{event}}}"#));
        peak = peak.max(heap_bytes(&broker));
    }
    let last = socket.call(format!(r#"{{"op":"publish","id":1,"topic":"t","event":{event}}}"#));
    assert_eq!(last["offset"], EVENTS, "{last}");
    assert!(peak < EVENTS * EVENT_BYTES / 3, "the broker grew to {peak} bytes");
}

on_both_drivers!(out_of_descriptors_new_connections_get_503_and_the_rest_go_on);
fn out_of_descriptors_new_connections_get_503_and_the_rest_go_on(launcher: Launcher) {
    let launcher = launcher.set("millrace.wal.logs=2").set("millrace.wal.segment.size=64KiB");
    let broker = launcher.under(&["prlimit", "--nofile=80"]).start();
    let (mut feed, mut publisher) = (broker.feed("t"), broker.raw());
    let mut connections: Vec<_> = (0..100).map(|_| broker.raw()).collect();
    let error = connections.last_mut().unwrap().reply();
    error.refused(503, "overloaded", "descriptors");
    assert_eq!(error.header("retry-after"), Some("1"));

    // The log still has the descriptors to start new segments.
    for event in numbered(1..=40).map(large) {
        publisher.request("POST", "/events/publish?topic=t", &event).reply().expect(202);
        assert_eq!(feed.event().json(), event);
    }
    assert!(broker.metric("millrace_connections_refused_total") > 0);

    let before = cpu_ticks(&broker);
    thread::sleep(Duration::from_secs(2));
    assert!(cpu_ticks(&broker) - before < 20, "the broker is spinning");

    drop(connections);
    eventually("there is room again", || broker.metric("millrace_connections") < 10);
    broker.publish("t", &event("after"));
}

fn proc_file(broker: &Broker, name: &str) -> String {
    fs::read_to_string(format!("/proc/{}/{name}", broker.process.pid())).unwrap()
}

/// Resident memory that is not a mapped file, so without the log.
fn heap_bytes(broker: &Broker) -> usize {
    let status = proc_file(broker, "status");
    let kib = status.split_whitespace().skip_while(|word| *word != "RssAnon:").nth(1);
    kib.unwrap().parse::<usize>().unwrap() << 10
}

/// User and system time, in hundredths of a second.
fn cpu_ticks(broker: &Broker) -> u64 {
    let stat = proc_file(broker, "stat");
    let after_name = stat.rsplit_once(')').unwrap().1;
    after_name.split_whitespace().skip(11).take(2).map(|ticks| ticks.parse::<u64>().unwrap()).sum()
}
