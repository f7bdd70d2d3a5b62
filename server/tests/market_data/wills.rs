//! Wills, and the marks on what a dead publisher has left.

use std::thread;
use std::time::Duration;

use crate::*;

const PUBLISHED: &str = "millrace_wills_published_total";

/// Leaves a will on a new socket. Its event has the subject `status`.
#[track_caller]
fn leave(broker: &Client, topic: &str, id: &str, options: Value) -> Socket {
    let (mut socket, event) = (
        broker.socket("/ws"),
        with(event(id), json!({"subject": "status", "data": {"up": false}})),
    );
    let answer =
        socket.call(with(json!({"op": "will", "id": 1, "topic": topic, "event": event}), options));
    assert_eq!(answer["op"], "ok", "{answer}");
    socket
}

#[test]
fn a_will_is_published_when_its_connection_ends_unless_it_was_withdrawn() {
    let broker = merging().start();
    broker.subscribe("c", "fx", "BROADCAST");
    let mut withdrawn = leave(&broker, "fx", "withdrawn", json!({}));
    assert_eq!(withdrawn.call(json!({"op": "withdraw", "id": 2, "topic": "fx"}))["count"], 1);
    drop(withdrawn);
    drop(leave(&broker, "fx", "dead", json!({})));
    assert_eq!(broker.take("c", 1)[0]["event"]["id"], "dead");
    broker.assert_drained("c");
    broker.await_metric(PUBLISHED, 1);

    let not_an_object = json!({"op": "will", "id": 1, "topic": "m", "event": quote("A", json!(1))});
    assert_eq!(broker.socket("/ws").call(not_an_object)["code"], "invalid_event");
}

#[test]
fn a_publisher_that_answers_no_ping_is_dead() {
    let broker = merging().start();
    let (mut reader, _) = open(&broker, json!({"topic": "fx"}));
    // A socket answers pings only while it is being read.
    let _silent = leave(&broker, "fx", "silent", json!({"heartbeat": 100}));
    assert_eq!(ids(&events(&mut reader, 1)), ["silent"]);
    broker.await_metric("millrace_connections_closed_silent_total", 1);
}

#[test]
fn stale_marks_reach_live_and_later_readers_and_end_with_the_next_price() {
    let mut broker = merging().start();
    for topic in ["fx", "m"] {
        let others = with(quote("B", json!({"bid": 2})), json!({"source": "/other"}));
        broker.publish_batch(topic, [quote("A", json!({"bid": 1})), others]);
        broker.subscribe_with(topic, topic, "BROADCAST", json!({"start": "latest"}));
        let (mut reader, _) = open(
            &broker,
            json!({"topic": topic, "subjects": ["A", "B"], "snapshot": true, "delta": true}),
        );
        drop(leave(&broker, topic, "dead", json!({"stale": true})));
        let mark = &events(&mut reader, 1)[0];
        assert_eq!((&mark["subject"], &mark["emstale"]), (&json!("A"), &json!(true)));
        assert_eq!(broker.take(topic, 1)[0]["event"]["id"], "dead");
        broker.assert_drained(topic);

        broker.kill();
        broker.restart();
        let later =
            || open(&broker, json!({"topic": topic, "subjects": ["A", "B"], "snapshot": true})).1;
        assert_eq!(
            [each("data", &later()), each("emstale", &later())],
            [json!([{"bid": 2}, {"bid": 1}]), json!([null, true])]
        );
        broker.publish(topic, &quote("A", json!({"bid": 3})));
        assert_eq!(each("emstale", &later()), json!([null, null]));
    }
}

#[test]
fn after_a_crash_a_will_is_published_unless_its_publisher_is_back_in_time() {
    let mut broker = merging().set("millrace.will.grace=3s").start();
    let _before =
        [leave(&broker, "gone", "gone", json!({})), leave(&broker, "back", "back", json!({}))];
    broker.kill();
    broker.restart();
    let back = leave(&broker, "back", "back", json!({"heartbeat": 60_000}));
    assert_eq!(snapshot(&broker, "topic=*"), json!({}));
    broker.await_metric(PUBLISHED, 1);
    thread::sleep(Duration::from_millis(200));
    assert_eq!(
        [snapshot(&broker, "topic=gone"), snapshot(&broker, "topic=back")],
        [json!({"status": {"up": false}}), json!({})]
    );
    drop(back);
    broker.await_metric(PUBLISHED, 2);
}
