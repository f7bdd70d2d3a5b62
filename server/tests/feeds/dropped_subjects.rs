//! Subjects that leave the snapshots without an event, and events that are lost in a power cut.

use std::fs;

use crate::helpers::*;

/// A broker with room for the snapshots of five [`large_event`] events.
fn small() -> Launcher {
    tiny_segments().set("millrace.wal.logs=1").set("millrace.snapshot.size=45KiB")
}

#[track_caller]
fn assert_incomplete(broker: &Broker, query: &str) {
    for route in ["/snapshot?", "/feed?snapshot=true&"] {
        let reply = broker.get(&format!("{route}{query}"));
        reply.refused(409, "snapshot_incomplete", "partial=true");
    }
}

#[test]
fn a_snapshot_that_lacks_subjects_is_refused_until_they_are_back() {
    let mut broker = small().start();
    broker.publish_large(FX, 1..=7, 100);
    broker.publish_ticks("other", 1, "x");
    broker.await_metric("millrace_snapshots_evicted_total", 2);
    // The broker knows what is missing from the drop records, then from a checkpoint, and even with
    // a larger limit.
    for round in 0..3 {
        for query in ["topic=fx", "topic=f*", "topic=fx&subject=s*", "topic=%3E&subject=s1"] {
            assert_incomplete(&broker, query);
        }
        assert_eq!(broker.snapshot("topic=fx&partial=true"), [3, 4, 5, 6, 7]);
        assert_eq!(broker.snapshot("topic=fx&subject=s3"), [3]);
        assert_eq!(broker.snapshot("topic=fx&subject=never"), [0; 0]);
        assert_eq!(broker.snapshot("topic=o*"), [1]);
        broker.fill_bulky("noise", 1..=300 * round);
        broker.kill();
        broker = broker.launcher.set("millrace.snapshot.size=1MiB").start();
    }
    let request = json!({"op": "feed", "id": 1, "topic": FX, "snapshot": true});
    assert_eq!(broker.socket("/ws").call(request)["code"], "snapshot_incomplete");

    broker.publish_ticks(FX, 8, "s1");
    assert_incomplete(&broker, "topic=fx");
    broker.publish(FX, &deletion(9, "s2"));
    for _ in 0..2 {
        assert_eq!(broker.snapshot("topic=fx"), [3, 4, 5, 6, 7, 8]);
        broker.restart();
    }
}

#[test]
fn a_resync_does_not_bring_an_incomplete_snapshot_either() {
    let broker = small().start();
    let foreign = broker.publish_ticks("other", 1, "x");
    broker.publish_large(FX, 1..=7, 100);
    broker.await_metric("millrace_snapshots_evicted_total", 2);
    let open =
        |more| Transport::Multiplexed.open(&broker, FX, with(json!({"after": foreign}), more));
    assert_eq!(open(json!({})).expect("other_history error")[1]["code"], "snapshot_incomplete");
    open(json!({"partial": true})).expect("other_history 3 4 5 6 7 live");
}

fn delete(broker: &Broker, topic: &str) {
    broker.admin.call("DELETE", &format!("/admin/topics?topic={topic}"), &[], b"").expect(200);
}

#[test]
fn deleting_a_topic_makes_its_snapshot_complete_and_frees_its_space() {
    let mut broker = small().start();
    broker.publish_large(FX, 1..=7, 100);
    broker.await_metric("millrace_snapshots_evicted_total", 2);
    delete(&broker, FX);
    broker.publish_large(FX, 11..=15, 100);
    for _ in 0..2 {
        assert_eq!(broker.snapshot("topic=fx"), all(11..=15));
        broker.restart();
    }
}

#[test]
fn a_snapshot_is_complete_again_when_what_it_lacks_has_expired() {
    let broker = small().set("millrace.snapshot.expiry=2s").start();
    broker.publish_large(FX, 1..=7, 100);
    broker.await_metric("millrace_snapshots_expired_total", 5);
    assert_eq!(broker.snapshot("topic=fx"), [0; 0]);
}

on_every_transport!(an_open_feed_learns_that_its_topic_was_deleted);
fn an_open_feed_learns_that_its_topic_was_deleted(transport: Transport) {
    let broker = split().start();
    let mut readers = ["x/a", "x/*", "x/b"].map(|topic| transport.live(&broker, topic, json!({})));
    broker.publish_ticks("x/a", 1, "s");
    readers[..2].iter_mut().for_each(|reader| _ = reader.expect("1"));
    broker.publish_ticks("x/b", 2, "s");
    readers[1..].iter_mut().for_each(|reader| _ = reader.expect("2"));
    delete(&broker, "x/a");
    readers[0].expect_resync("topic_deleted", "live");
    readers[1].expect_resync("topic_deleted", "2 live");
    broker.publish_ticks("x/b", 3, "s");
    readers[2].expect("3");
}

on_transports_with_notices!(a_resumed_feed_learns_of_a_deletion_once);
fn a_resumed_feed_learns_of_a_deletion_once(transport: Transport) {
    for topic in [FX, "f*"] {
        let mut broker = small().start();
        broker.publish_ticks(FX, 1, "a");
        let before = cursor(&transport.open(&broker, topic, json!({})).expect("live")[0]);
        delete(&broker, FX);
        for round in 0..3 {
            let open = |after: &str| transport.open(&broker, topic, json!({"after": after}));
            let after = cursor(&open(&before).expect("topic_deleted live")[1]);
            open(&after).expect("live");
            broker.fill_bulky("noise", 1..=300 * round);
            broker.restart();
        }
    }
}

on_transports_with_notices!(a_feed_that_holds_state_learns_that_a_subject_has_expired);
fn a_feed_that_holds_state_learns_that_a_subject_has_expired(transport: Transport) {
    let mut broker = plain().set("millrace.snapshot.expiry=1s").start();
    let mut holders =
        [FX, "f*"].map(|topic| transport.live(&broker, topic, json!({"snapshot": true})));
    let mut ticks = transport.live(&broker, FX, json!({}));
    let after = broker.publish_ticks(FX, 1, "a");
    holders.iter_mut().for_each(|reader| _ = reader.expect("1 subject_expired live"));
    broker.publish(FX, &unretained(2, "b"));
    ticks.expect("1 2");

    broker.restart();
    transport.open(&broker, FX, json!({"after": after})).expect("subject_expired live");
    transport.open(&broker, FX, json!({"after": after, "snapshot": false})).expect("2 live");
}

on_transports_with_notices!(a_pattern_feed_learns_that_an_event_was_lost);
fn a_pattern_feed_learns_that_an_event_was_lost(transport: Transport) {
    let mut broker = split().set("millrace.wal.sync=1h").start();
    broker.publish_ticks("x/a", 1, "s");
    let mut reader = transport.open(&broker, "x/*", json!({"snapshot": true}));
    let after = cursor(&reader.expect("1 live")[1]);
    broker.publish_ticks("x/a", 2, "t");
    reader.expect("2");
    broker.kill();
    let lost = stored(&broker.launcher, "x/a").pop().unwrap();
    let mut bytes = fs::read(text(&lost["file"])).unwrap();
    bytes[lost["at"].as_u64().unwrap() as usize..].fill(0);
    fs::write(text(&lost["file"]), bytes).unwrap();

    for _ in 0..2 {
        broker.restart();
        let open = |after: &str| transport.open(&broker, "x/*", json!({"after": after}));
        let new_cursor = cursor(&open(&after).expect("other_history 1 live")[2]);
        open(&new_cursor).expect("live");
    }
}

#[test]
fn a_pattern_feed_resumes_after_a_kill_but_not_from_a_copy_of_a_running_broker() {
    let mut broker = split().start();
    broker.publish_ticks("x/a", 1, "s");
    let after = cursor(&Transport::Sse.open(&broker, "x/*", json!({})).expect("live")[0]);
    broker.publish_ticks("x/a", 2, "t");
    broker.kill();
    let copy = split();
    copy_folder(&broker.launcher.data_dir(), &copy.data_dir());
    broker.restart();
    Transport::Sse.open(&broker, "x/*", json!({"after": after})).expect("2 live");
    Transport::Sse
        .open(&copy.start(), "x/*", json!({"after": after}))
        .expect("other_history 1 2 live");
}
