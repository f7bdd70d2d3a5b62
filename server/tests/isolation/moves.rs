//! A start moves each topic into the logs of the policy that it now has.

use std::fs;
use std::time::{Duration, Instant};

use millrace_testkit::*;

use crate::policies::*;

fn restart_with(broker: &mut Broker, tables: &[&str]) {
    write_tables(&broker.launcher, tables);
    broker.restart();
}

fn snapshot(broker: &Broker, topic: &str) -> Vec<u64> {
    let document = broker.get(&format!("/snapshot?topic={}", encode(topic))).expect(200).json();
    sorted(document["events"].as_array().unwrap())
}

#[test]
fn a_moved_topic_keeps_all_that_it_has() {
    let launcher = with_tables(&[]).set("millrace.dedup.window=1h").set("millrace.topic.pins=>=1");
    let mut broker = launcher.start();
    let once = json!({"maxAttempts": 1});
    broker.subscribe_with("direct", "q/a", "LOAD_BALANCE", json!({"group": "workers"}));
    broker.subscribe_with("wide", ">", "BROADCAST", once);
    let cursors = ["q/a", "orders", ">"].map(|topics| cursor_of(&broker, topics));
    for number in 1..=6 {
        broker.publish("q/a", &tick(number, &format!("s{}", number % 2)));
        broker.publish("orders", &tick(100 + number, "s"));
    }
    broker.ack(&broker.take("direct", 6)[..4]);
    let (failed, done): (Vec<_>, Vec<_>) = broker
        .take("wide", 12)
        .into_iter()
        .partition(|it| numbers(std::slice::from_ref(it)) == [3]);
    broker.ack(&done);
    let nack = json!({"deliveryId": failed[0]["deliveryId"], "requeue": false});
    broker.post("/events/nack", nack).expect(200);
    eventually("it is a dead letter", || {
        broker.admin.get("/admin/dlq/browse?topic=q/a").json() == json!(["3"])
    });
    broker
        .admin
        .post("/admin/ratelimit", json!({"topic": "q/a", "capacity": 77, "rate": 77}))
        .expect(200);

    // The file is adopted, a match is edited, and the table is removed.
    for (tables, set) in [(&["q/>"][..], 1), (&["q/*"], 2), (&[], 0), (&["q/a"], 1)] {
        restart_with(&mut broker, tables);
        assert_eq!(["q/a", "q/a_DLQ", "orders"].map(|it| set_of(&broker, it)), [set, set, 0]);
        assert_eq!(
            (snapshot(&broker, "q/a"), snapshot(&broker, "orders")),
            (vec![5, 6], vec![106])
        );
        assert_eq!(resume(&broker, "q/a", &cursors[0]), Ok(all(1..=6)));
        assert_eq!(resume(&broker, "orders", &cursors[1]), Ok(all(101..=106)));
        assert!(resume(&broker, ">", &cursors[2]).is_err());
        assert_eq!(broker.publish("q/a", &tick(2, "s0"))["offset"], 2, "it is a repeat");
        assert_eq!(numbers(&broker.take("direct", 2)), [5, 6]);
        broker.assert_drained("wide");
        assert_eq!(broker.admin.get("/admin/ratelimit?topic=q/a").text.matches("77").count(), 2);
        assert_eq!(broker.metric("millrace_subscriptions"), 2);
        let manifest = fs::read_to_string(broker.launcher.data_dir().join("manifest")).unwrap();
        assert_eq!(manifest.matches("\nset=").count(), tables.len());
    }
    broker.admin.post("/admin/dlq/replay?topic=q/a", "").expect(200);
    assert_eq!(numbers(&broker.take("wide", 1)), [3]);
    assert_eq!(broker.publish("q/a", &event(7))["offset"], 7);
    assert_eq!(numbers(&broker.take("wide", 1)), [7]);
    broker.stop();
    assert!(wal_tool(&broker.launcher, "verify").0);
}

#[test]
fn reordering_tables_moves_nothing() {
    let mut broker = with_tables(&["a/>", "b/>"]).start();
    let cursor = cursor_of(&broker, ">");
    broker.publish("a/1", &event(1));
    broker.publish("b/1", &event(2));
    restart_with(&mut broker, &["c/>", "b/>", "a/>"]);
    broker.publish("c/1", &event(3));
    assert_eq!(["a/1", "b/1", "c/1"].map(|topic| set_of(&broker, topic)), [1, 2, 3]);
    assert_eq!(resume(&broker, ">", &cursor), Ok(all(1..=3)));

    // The first set goes, and leaves a gap in the numbers of the logs.
    restart_with(&mut broker, &["c/>", "b/>"]);
    assert!(!broker.launcher.data_dir().join("set-01").exists());
    assert_eq!(broker.admin.get("/admin/topics").json().as_array().unwrap().len(), 3);
}

#[test]
fn stored_events_are_not_moved_into_memory_until_their_topic_is_deleted() {
    let mut broker = with_tables(&[]).start();
    broker.publish("ticks/a", &tick(1, "s"));
    broker.stop();
    write_tables(&broker.launcher, &[TICKS_IN_MEMORY]);
    let refusal = broker.launcher.fail().log;
    assert!(refusal.contains("\"ticks/a\"") && refusal.contains("delete the topic"), "{refusal}");

    restart_with(&mut broker, &[]);
    assert_eq!(snapshot(&broker, "ticks/a"), [1]);
    broker.admin.call("DELETE", "/admin/topics?topic=ticks/a", &[], b"").expect(200);
    restart_with(&mut broker, &[TICKS_IN_MEMORY]);
    broker.publish("ticks/a", &event(2));
    assert_eq!(set_of(&broker, "ticks/a"), 1);
}

/// Each round kills the broker a little later after a stage of the move shows in the directory, and
/// the next start has other tables again.
#[test]
fn a_kill_during_a_move_loses_and_repeats_nothing() {
    let mut broker = with_tables(&[]).set("millrace.wal.segment.size=64KiB").start();
    broker.subscribe("all", ">", "BROADCAST");
    let bulky = |number| with(tick(number, "s"), json!({"data": "x".repeat(500)}));
    for batch in 0..8 {
        let topic = format!("{}/{}", ["a", "b"][batch as usize % 2], batch / 2);
        broker.publish_batch(&topic, (batch * 100..batch * 100 + 100).map(bulky));
    }
    broker.stop();
    let (data, mut interrupted) = (broker.launcher.data_dir(), 0);
    let stages = ["log-0000/staged", "moving", "log-0000/ready", "log-0001/staged"];
    let files: [&[&str]; 3] = [&["a/>"], &["b/>"], &[]];
    for (round, stage) in (0..12).zip(stages.iter().cycle()) {
        write_tables(&broker.launcher, files[round % 3]);
        let mut process = broker.launcher.spawn();
        let deadline = Instant::now() + Duration::from_secs(30);
        while !data.join(stage).exists() && !process.log().contains("ready") {
            assert!(Instant::now() < deadline && process.is_running(), "{}", process.log());
            std::thread::yield_now();
        }
        std::thread::sleep(Duration::from_millis(round as u64 / 4));
        process.signal(Signal::KILL);
        process.wait();
        interrupted += usize::from(stages.iter().any(|stage| data.join(stage).exists()));
    }
    assert!(interrupted > 0, "no kill came during a move");

    restart_with(&mut broker, &["a/>"]);
    assert_eq!(sorted(&broker.take("all", 800)), all(0..800));
    broker.assert_drained("all");
    assert_eq!(snapshot(&broker, ">"), all((0..8).map(|batch| batch * 100 + 99)));
    broker.stop();
    assert!(wal_tool(&broker.launcher, "verify").1.contains(" 800 whole events: no damage"));
}

#[test]
fn a_name_that_was_removed_from_a_log_can_come_back_to_it_with_lower_offsets() {
    let mut broker = with_tables(&[]).start();
    broker.publish_batch("q/a", (1..=9).map(event));
    broker.admin.call("DELETE", "/admin/topics?topic=q/a", &[], b"").expect(200);
    broker.await_metric("millrace_topics", 0);
    restart_with(&mut broker, &["q/>"]);
    broker.subscribe("reader", "q/a", "BROADCAST");
    broker.publish("q/a", &tick(10, "s"));
    restart_with(&mut broker, &[]);
    assert_eq!(
        (numbers(&broker.take("reader", 1)), snapshot(&broker, "q/a")),
        (vec![10], vec![10])
    );
}
