//! One directory under different processes: a second one, a paused one, other shards and other pins.

use std::{fs, thread};

use crate::support::*;

/// Sends SIGSTOP, and returns once every thread has stopped.
pub(crate) fn pause(broker: &mut Broker) {
    broker.process.signal(Signal::STOP);
    eventually("the broker is paused", || {
        let threads = fs::read_dir(format!("/proc/{}/task", broker.process.pid())).unwrap();
        let mut states =
            threads.flatten().flat_map(|thread| fs::read_to_string(thread.path().join("stat")));
        states.all(|state| state.contains(") T "))
    });
}

#[test]
fn a_second_process_is_refused_naming_the_first() {
    let broker = plain().start();
    broker.subscribe_broadcast("a", TOPIC, json!({}));
    broker.fill(TOPIC, [1]);
    let naming = format!("in use by process {}", broker.process.pid());
    let second = broker.launcher.fail();
    assert_eq!(second.code, Some(1));
    assert_contains(&second.log, &[&naming]);
    for tool in ["verify", "inspect", "salvage"] {
        let (code, report) = wal(&broker.launcher, tool, &[]);
        assert!(code != 0 && report.contains(&naming), "{tool}: {report}");
    }
    broker.fill(TOPIC, [2]);
    assert_eq!(numbers(&broker.consume("a", 2)), [1, 2]);
}

#[test]
fn a_broker_paused_past_its_timeouts_recovers_by_itself() {
    let mut broker = plain()
        .set("millrace.http.request.timeout=1s")
        .set("millrace.wal.retention.age=1s")
        .start();
    broker.subscribe_broadcast("a", TOPIC, json!({"ackTimeoutMs": 500, "maxAttempts": 0}));
    broker.fill(TOPIC, [1]);
    let mut stream = broker.sse("/events/stream?clientId=a");
    let first = stream.values(1);
    let (mut requester, mut poller) = (broker.raw(), broker.raw());
    requester.request("POST", "/events/request?topic=other&timeoutMs=500", event(0));
    poller.request("GET", "/events/poll?clientId=b&timeoutMs=500", "");

    pause(&mut broker);
    let mut publisher = broker.raw();
    publisher.request("POST", "/events/publish?topic=orders", event(2));
    thread::sleep(10 * SHORT_WAIT);
    broker.process.signal(Signal::CONT);

    assert_eq!(offset(&publisher.reply().expect(202).json()), 2);
    requester.reply().refused(408, "reply_timeout", "timeoutMs");
    assert_eq!(poller.reply().expect(200).text, "[]");
    for wanted in [1, 2] {
        eventually("the stream goes on", || numbers(&stream.values(1)) == [wanted]);
    }
    assert_eq!(broker.ack(&first), 1);
    broker.stop();
    assert_verifies(&broker.launcher);
}

/// Idle expiry measures the client's silence, and a paused broker cannot tell whether the client
/// was silent.
#[test]
fn a_pause_past_the_idle_expiry_removes_no_subscription() {
    let mut broker = plain().set("millrace.subscription.idle.expiry=2s").start();
    broker.subscribe_broadcast("a", TOPIC, json!({}));
    broker.fill(TOPIC, [1]);
    pause(&mut broker);
    thread::sleep(12 * SHORT_WAIT);
    broker.process.signal(Signal::CONT);
    assert_eq!(numbers(&broker.poll("a", 1, SHORT_WAIT)), [1]);
}

#[test]
fn the_shard_count_may_change_between_starts() {
    let launcher = plain().set("millrace.wal.logs=3");
    let topics: Vec<_> = (0..12).map(|topic| format!("topic-{topic}")).collect();
    let mut held = Vec::new();
    for (round, shards) in (1..).zip([2, 1, 5, 3]) {
        let mut broker = launcher.clone().set(format!("millrace.shards={shards}")).start();
        assert_eq!(broker.ack(&held), held.len(), "an id from under another shard count");
        for topic in &topics {
            if round == 1 {
                broker.subscribe_broadcast("a", topic, json!({}));
            }
            assert_eq!(offset(&broker.publish(topic, &event(round))), round);
        }
        held = broker.take("a", topics.len());
        assert_eq!(numbers(&held), [round; 12]);
        broker.stop();
    }
    let broker = launcher.set("millrace.wal.logs=8").start();
    broker.await_log("this one has 3");
}

#[test]
fn pins_place_new_topics_and_move_no_old_one() {
    let launcher = plain();
    let runs = [("fx/>=1,fx*=0", "fx/old"), ("fx/>=0", "fx/new")];
    for (round, (pins, topic)) in (1..).zip(runs) {
        let mut broker = launcher.clone().set(format!("millrace.topic.pins={pins}")).start();
        broker.subscribe_broadcast(topic, topic, json!({}));
        broker.fill(topic, [1]);
        assert_eq!(offset(&broker.publish("fx/old", &event(2))), round + 1);
        broker.reject(&broker.take(topic, 1));
        broker.dead_letters(topic, 1);
        broker.stop();
    }
    for (topic, log) in [("fx/old", 1), ("fx/old_DLQ", 1), ("fx/new", 0), ("fx/new_DLQ", 0)] {
        let events = stored(&launcher, topic);
        let is_there = |event: &Value| text(&event["file"]).contains(&format!("log-000{log}"));
        assert!(!events.is_empty() && events.iter().all(is_there), "{topic}: {events:?}");
    }
    assert_contains(
        &launcher.set("millrace.topic.pins=fx=2").fail().log,
        &["millrace.topic.pins", "0 to 1"],
    );
}
