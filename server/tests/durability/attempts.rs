//! Only the attempts that a worker really had at an event count against its limit.

use std::collections::BTreeMap;
use std::thread;
use std::time::Duration;

use crate::support::*;

/// Topics that end in `/a` are in one log, and those that end in `/b` in the other.
fn split() -> Launcher {
    plain().set("millrace.topic.pins=*/a=0,*/b=1")
}

fn answer(route: &str, broker: &Broker, delivery: &Value, more: Value) -> Reply {
    broker.post(route, with(more, json!({"deliveryId": delivery["deliveryId"]})))
}

fn extend(broker: &Broker, delivery: &Value, more: Value) -> Reply {
    answer("/events/extend", broker, delivery, more)
}

fn stream(broker: &Broker, client: &str) -> Socket {
    broker.socket(&format!("/events/stream?clientId={client}"))
}

fn ack_on(socket: &mut Socket, delivery: &Value) {
    socket.send(json!({"type": "ack", "deliveryId": delivery["deliveryId"]}));
}

fn is_fatal(delivery: &Value) -> bool {
    delivery["event"]["id"] == "0"
}

/// Together the jobs take three times the timeout, and an attempt that timed out would be the last.
#[test]
fn time_behind_other_jobs_does_not_count_in_any_topic_or_log() {
    for topics in [&["x/a"][..], &["x/a", "y/a"], &["x/a", "x/b"]] {
        let broker = split().start();
        broker.subscribe_broadcast("w", ">", json!({"ackTimeoutMs": 1000, "maxAttempts": 1}));
        let mut socket = stream(&broker, "w");
        for topic in topics {
            broker.fill(topic, 1..=60 / topics.len() as u64);
        }
        for _ in 0..60 {
            let job = socket.json();
            thread::sleep(Duration::from_millis(50));
            answer("/events/ack", &broker, &job, json!({})).expect(200);
        }
        assert_eq!(broker.metric("eventmesh_dlq_count"), 0, "{topics:?}");
    }
}

#[test]
fn a_stuck_job_times_out_while_its_worker_acks_later_ones() {
    let broker = plain().start();
    broker.subscribe_broadcast("w", TOPIC, json!({"ackTimeoutMs": 300, "maxAttempts": 2}));
    broker.fill(TOPIC, [0]);
    let (mut number, mut stuck) = (0, Vec::new());
    eventually("the stuck job is a dead letter", || {
        number += 1;
        broker.fill(TOPIC, [number]);
        let (fatal, others) = broker.take("w", 1).into_iter().partition::<Vec<_>, _>(is_fatal);
        stuck.extend(fatal);
        broker.ack(&others);
        broker.metric("eventmesh_dlq_count") == 1
    });
    assert_eq!(attempts_of(&stuck), [(0, 1), (0, 2)]);
}

/// Publishes job 0, which kills its worker, and then three other jobs, each to the next topic.
fn poison(broker: &Broker, topics: &[&str]) {
    (0..4).zip(topics.iter().cycle()).for_each(|(number, topic)| broker.fill(topic, [number]));
}

#[test]
fn a_job_that_kills_its_stream_is_the_only_dead_letter() {
    for topics in [&["x/a"][..], &["x/a", "y/a"], &["x/a", "x/b", "y/b"]] {
        let broker = split().start();
        broker.subscribe_broadcast("w", ">", json!({"maxAttempts": 2}));
        poison(&broker, topics);
        let mut socket = stream(&broker, "w");
        socket.values(4);
        let mut done = Vec::new();
        for _ in 0..4 {
            if done.last().is_none_or(is_fatal) {
                socket.inner.close(None).unwrap();
                while socket.inner.read().is_ok() {}
                socket = stream(&broker, "w");
            }
            let job = socket.json();
            thread::sleep(SHORT_WAIT / 4);
            assert_eq!(broker.metric("millrace_deliveries_total"), 5 + done.len() as u64);
            if !is_fatal(&job) {
                ack_on(&mut socket, &job);
            }
            done.push(job);
        }
        drop(socket);
        assert_eq!(ids(&broker.dead_letters(topics[0], 1)), ["0"], "{topics:?}");
        broker.await_metric("eventmesh_ack_count", 3);
    }
}

#[test]
fn a_job_that_kills_its_poller_is_the_only_dead_letter() {
    for (topics, is_busy) in [(&["x/a"][..], false), (&["x/a"], true), (&["x/a", "x/b"], false)] {
        let broker = split().start();
        broker.subscribe_broadcast("w", ">", json!({"ackTimeoutMs": 500, "maxAttempts": 3}));
        poison(&broker, topics);
        let mut done = BTreeMap::new();
        eventually("the other jobs are done, and the fatal one is a dead letter", || {
            // The worker acks a batch when it has done all of it.
            let batch = broker.poll("w", 100, SHORT_WAIT);
            if !batch.iter().any(is_fatal) {
                broker.ack(&batch);
                done.extend(attempts_of(&batch));
            } else if is_busy {
                broker.fill(topics[0], [9]);
            }
            (1..4).all(|it| done.contains_key(&it)) && broker.metric("eventmesh_dlq_count") > 0
        });
        assert_eq!(ids(&broker.dead_letters(topics[0], 1)), ["0"], "{topics:?}");
        assert_eq!([1, 2, 3].map(|it| done[&it]), [2; 3], "{topics:?}");
    }
}

#[test]
fn restarts_of_the_broker_do_not_use_up_the_attempts_of_jobs_that_wait() {
    let mut broker = plain().start();
    broker.subscribe_broadcast("w", TOPIC, json!({"maxAttempts": 3}));
    broker.fill(TOPIC, 1..=3);
    for attempt in 1..=3 {
        assert_eq!(attempts_of(&broker.take("w", 3)), [(1, attempt), (2, attempt), (3, attempt)]);
        broker.restart();
    }
    assert_eq!(ids(&broker.dead_letters(TOPIC, 1)), ["1"]);
    // The second job has all its attempts left.
    assert_eq!(attempts_of(&broker.take("w", 2)), [(2, 4), (3, 4)]);
    for attempt in 5..=6 {
        broker.restart();
        assert_eq!(attempts_of(&broker.take("w", 2)), [(2, attempt), (3, attempt)]);
    }
    broker.restart();
    assert_eq!(attempts_of(&broker.take("w", 1)), [(3, 7)]);
}

#[test]
fn a_worker_that_does_a_few_jobs_and_unsubscribes_loses_none() {
    let broker = plain().start();
    let options = json!({"mode": "LOAD_BALANCE", "group": "g", "maxAttempts": 2});
    broker.subscribe_broadcast("w", TOPIC, options.clone());
    broker.fill(TOPIC, 1..=30);
    for done in (0..30).step_by(3) {
        broker.subscribe_broadcast("w", TOPIC, options.clone());
        let taken = broker.take("w", 30 - done);
        assert_eq!(numbers(&taken), all(done as u64 + 1..=30));
        assert_eq!(broker.ack(&taken[..3]), 3);
        assert!(broker.unsubscribe("w", TOPIC));
    }
    assert_eq!(broker.metric("eventmesh_dlq_count"), 0);
}

#[test]
fn a_job_that_overruns_comes_again_and_those_behind_it_do_not() {
    let broker = plain().start();
    broker.subscribe_broadcast("w", TOPIC, json!({"ackTimeoutMs": 1500}));
    broker.fill(TOPIC, 1..=20);
    let mut socket = stream(&broker, "w");
    let jobs = socket.values(20);
    assert_eq!(attempts_of(&socket.values(1)), [(1, 2)]);
    for (done, job) in (1..).zip(&jobs) {
        ack_on(&mut socket, job);
        broker.await_metric("eventmesh_ack_count", done);
    }
    assert_eq!(broker.metric("millrace_deliveries_total"), 21);
}

#[test]
fn extend_holds_an_attempt_and_those_behind_it_in_any_log() {
    let broker = split().start();
    broker.subscribe_broadcast("w", ">", json!({"ackTimeoutMs": 1000}));
    broker.fill("x/a", 1..=2);
    let taken = broker.take("w", 2);
    broker.fill("x/b", [3]);
    broker.take("w", 1);
    let reply = extend(&broker, &taken[0], json!({"timeoutMs": 3_600_000, "attempt": 1}));
    assert_eq!(reply.expect(200).json(), json!({"status": "extended"}));
    assert!(broker.poll("w", 9, Duration::from_millis(2500)).is_empty());

    broker.ack(&taken[..1]);
    let mut again = attempts_of(&broker.take("w", 2));
    again.sort_unstable();
    assert_eq!(again, [(2, 2), (3, 2)]);
}

#[test]
fn extend_sets_the_timeout_on_either_socket() {
    let broker = plain().start();
    broker.subscribe_broadcast("w", TOPIC, json!({}));
    broker.fill(TOPIC, [1]);
    let mut socket = stream(&broker, "w");
    let id = socket.json()["deliveryId"].clone();
    let again = socket.call(json!({"type": "extend", "deliveryId": id, "timeoutMs": 1}));
    assert_eq!(again["attempt"], 2);
    let request = json!({"op": "extend", "id": 1, "deliveryId": id, "timeoutMs": 1, "attempt": 2});
    assert_eq!(broker.socket("/ws").call(request), json!({"op": "ok", "id": 1}));
    assert_eq!(socket.json()["attempt"], 3);
}

#[test]
fn an_answer_from_an_earlier_attempt_does_not_disturb_the_one_that_runs() {
    let broker = plain().start();
    broker.subscribe_broadcast("w", TOPIC, json!({}));
    broker.fill(TOPIC, [1]);
    let job = broker.take("w", 1).remove(0);
    broker.nack(&job, json!({"attempt": 1}));
    extend(&broker, &job, json!({})).refused(409, "stale_attempt", "has ended");
    assert_eq!(attempts_of(&broker.take("w", 1)), [(1, 2)]);
    for (route, more) in [
        ("/events/nack", json!({"attempt": 1})),
        ("/events/nack", json!({"attempt": 1, "requeue": false})),
        ("/events/extend", json!({"attempt": 1, "timeoutMs": 1})),
    ] {
        answer(route, &broker, &job, more).refused(409, "stale_attempt", "attempt 2");
    }
    broker.assert_drained("w");
    assert_eq!(broker.metric("millrace_stale_answers_total"), 4);
    assert_eq!(broker.ack(std::slice::from_ref(&job)), 1);
    extend(&broker, &job, json!({})).refused(404, "unknown_delivery", "deliveryId");
}

#[test]
fn a_delayed_nack_holds_up_only_its_own_key_with_one_in_flight() {
    let broker = plain().start();
    broker.join("w", json!({"maxInFlight": 1}));
    broker.publish_batch(TOPIC, [keyed(1, "a"), keyed(2, "a"), keyed(3, "b"), event(4)]);
    let first = broker.take("w", 1);
    broker.nack(&first[0], json!({"delayMs": 3_600_000}));
    for number in [3, 4] {
        let taken = broker.take("w", 1);
        assert_eq!((numbers(&taken), broker.ack(&taken)), (vec![number], 1));
    }
    broker.assert_drained("w");
    broker.ack(&first);
    assert_eq!(numbers(&broker.consume("w", 1)), [2]);
}

#[test]
fn an_ordered_key_never_has_two_events_in_flight_in_any_mode() {
    for mode in ["LOAD_BALANCE", "BROADCAST"] {
        let mut broker = tiny_segments().start();
        broker.subscribe_with("w", TOPIC, mode, json!({"ordered": true}));
        broker.publish_batch(TOPIC, [keyed(1, "a"), keyed(2, "a"), keyed(3, "b"), keyed(4, "a")]);
        let only = |broker: &Broker, expected: &[(u64, u64)]| {
            let taken = broker.take("w", expected.len());
            assert_eq!(attempts_of(&taken), expected, "{mode}");
            broker.assert_drained("w");
            taken
        };
        let taken = only(&broker, &[(1, 1), (3, 1)]);
        broker.ack(&taken[1..]);
        broker.nack(&taken[0], json!({}));
        broker.ack(&only(&broker, &[(1, 2)]));
        only(&broker, &[(2, 1)]);

        // The option is in the checkpoint too.
        (0..2).for_each(|it| broker.fill_bulky(["x", "y"][it], 1..=200));
        broker.restart();
        broker.reject(&only(&broker, &[(2, 2)]));
        only(&broker, &[(4, 1)]);
    }
}

#[test]
fn the_members_of_a_group_must_agree_on_ordered() {
    let broker = plain().start();
    broker.join("a", json!({"ordered": true}));
    let other = json!({"clientId": "b", "topic": TOPIC, "mode": "LOAD_BALANCE"});
    broker.post("/events/subscribe", other).refused(409, "conflict", "ordered");
}
