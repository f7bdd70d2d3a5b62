//! `GET /snapshot`.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use crate::helpers::*;

#[test]
fn a_snapshot_selects_like_a_feed_and_its_cursor_continues_it() {
    let broker = split().start();
    broker.publish_ticks("fx/a", 1, "EUR GBP EUR");
    broker.publish_ticks("fx/b", 4, "EUR");
    assert_eq!(broker.snapshot("topic=fx/a"), [2, 3]);
    assert_eq!(broker.snapshot("topic=fx/a&subject=E*"), [3]);
    assert_eq!(broker.snapshot("topic=fx/*&filter=subject='GBP'"), [2]);

    let cursors = ["fx/a", "fx/*", "fx/c"].map(|topic| {
        let reply = broker.get(&format!("/snapshot?topic={topic}")).expect(200);
        assert_eq!(reply.header("content-type"), Some("application/json"));
        assert_eq!(reply.header("connection"), Some("close"));
        assert_eq!(reply.json().as_object().unwrap().len(), 2);
        (topic, cursor(&reply.json()))
    });
    broker.publish_ticks("fx/a", 5, "GBP");
    for ((topic, after), labels) in cursors.into_iter().zip(["5 live", "5 live", "live"]) {
        Transport::Sse.open(&broker, topic, json!({"after": after})).expect(labels);
    }
    broker.await_metric("millrace_feeds", 0);
}

#[test]
fn an_unknown_topic_is_empty_and_a_bad_request_is_refused() {
    let broker = plain().start();
    assert_eq!((broker.snapshot("topic=none"), broker.metric("millrace_topics")), (vec![], 0));
    broker.get("/snapshot").refused(400, "invalid_parameter", "topic");
    broker.get("/snapshot?topic=fx&subject=a%3E").refused(400, "invalid_parameter", "subject");
    broker.post("/snapshot?topic=fx", "").expect(405);
}

#[test]
fn http_1_0_gets_a_snapshot_without_chunks_and_a_pipelined_publish_comes_first() {
    let broker = plain().start();
    let mut raw = broker.raw();
    raw.request("POST", "/events/publish?topic=fx", tick(1, "a"));
    let receipt = raw.send("GET /snapshot?topic=fx HTTP/1.0\r\n\r\n").reply().expect(202).json();
    assert_eq!(raw.reply().expect(200).header("transfer-encoding"), None);
    let document: Value = serde_json::from_slice(&raw.rest()).unwrap();
    assert_eq!(document["events"], json!([tick(1, "a")]));
    assert_eq!(offset(&receipt), 1);
}

#[test]
fn a_snapshot_larger_than_any_buffer_shows_the_moment_at_which_it_began() {
    const SUBJECTS: u64 = 2000;
    let broker = plain().start();
    broker.publish_large(FX, 1..=SUBJECTS, SUBJECTS);
    let mut raw = broker.raw();
    raw.send("GET /snapshot?topic=fx HTTP/1.0\r\n\r\n").reply().expect(200);
    eventually("it has begun", || broker.metric("millrace_feed_events_total") > 0);
    broker.publish_batch(FX, (0..SUBJECTS).map(|number| deletion(number, &format!("s{number}"))));
    assert!(
        broker.metric("millrace_feed_events_total") < SUBJECTS,
        "it did not wait for the socket"
    );

    let document: Value = serde_json::from_slice(&raw.rest()).unwrap();
    assert_eq!(numbers(document["events"].as_array().unwrap()), all(1..=SUBJECTS));
    let (changes, _) =
        Transport::Sse.open(&broker, FX, json!({"after": cursor(&document)})).until("live");
    assert_eq!(numbers(&changes), all(0..SUBJECTS));
}

/// Subjects are written round-robin, so the snapshot at any moment is the last `SUBJECTS` events.
#[test]
fn a_snapshot_is_complete_and_continued_exactly_while_publishing_goes_on() {
    const SUBJECTS: u64 = 700;
    let broker = plain().set("millrace.wal.segment.size=64KiB").start();
    let ticks =
        |first: u64| (first..first + 100).map(|it| tick(it, &format!("s{}", it % SUBJECTS)));
    (0..SUBJECTS).step_by(100).for_each(|first| _ = broker.publish_batch(FX, ticks(first)));
    let (is_done, publisher) = (AtomicBool::new(false), broker.traffic.clone());
    let mut taken = BTreeMap::new();
    thread::scope(|scope| {
        scope.spawn(|| {
            let firsts = (SUBJECTS..200_000).step_by(100);
            for first in firsts.take_while(|_| !is_done.load(Ordering::Relaxed)) {
                publisher.publish_batch(FX, ticks(first));
            }
        });
        eventually("ten snapshots differ", || {
            let document = broker.get("/snapshot?topic=fx").expect(200).json();
            taken.insert(numbers(document["events"].as_array().unwrap()), cursor(&document));
            taken.len() == 10
        });
        is_done.store(true, Ordering::Relaxed);
    });
    let head = offset(&broker.publish(FX, &event("end"))) - 1;
    for (found, after) in taken {
        let next = found[0] + SUBJECTS;
        assert_eq!(found, all(found[0]..next));
        let label = if next == head { "end".into() } else { next.to_string() };
        Transport::Sse.open(&broker, FX, json!({"after": after})).expect(&label);
    }
}
