//! Snapshots across kills, checkpoints, retention and a salvage.

use std::collections::BTreeMap;
use std::fs;

use crate::helpers::*;

/// Leaves the snapshot `[3, 4]`.
fn publish_sample(broker: &Broker) {
    broker.publish_ticks(FX, 1, "a b c a");
    broker.publish_batch(FX, [deletion(5, "b"), unretained(6, "c")]);
}

#[test]
fn snapshots_and_recent_history_survive_a_kill() {
    let mut broker = plain().start();
    publish_sample(&broker);
    broker.kill();
    broker.restart();
    assert_eq!(broker.snapshot("topic=fx"), [3, 4]);
    Transport::Sse.open(&broker, FX, json!({"history": 9})).expect("1 2 3 4 5 6 live");
}

#[test]
fn history_reaches_back_only_to_the_checkpoint_but_a_cursor_reaches_further() {
    let mut broker = tiny_segments().set("millrace.wal.logs=1").start();
    let after = broker.publish_ticks(FX, 0, "a");
    publish_sample(&broker);
    broker.fill_bulky("noise", 1..=300);
    broker.restart();
    Transport::Sse.open(&broker, FX, json!({"history": 9, "snapshot": true})).expect("3 4 live");
    Transport::Sse.open(&broker, FX, json!({"after": after, "subject": "c"})).expect("3 6 live");
}

#[test]
fn retention_keeps_a_snapshot_and_nothing_else_until_it_is_replaced() {
    let mut broker = small_retention().start();
    publish_sample(&broker);
    for _ in 0..2 {
        broker.advance_retention();
        assert_eq!(broker.snapshot("topic=fx"), [3, 4]);
        broker.kill();
        broker.restart();
        assert_eq!(broker.snapshot("topic=fx&subject=a"), [4]);
    }
    broker.publish_batch(FX, [deletion(7, "c"), tick(8, "a")]);
    broker.advance_retention();
    broker.restart();
    assert_eq!(broker.snapshot("topic=fx"), [8]);
    broker.stop();
    assert_verifies(&broker.launcher);
}

#[test]
fn a_snapshot_outlives_the_retention_age() {
    let mut broker = plain().set("millrace.wal.retention.age=1s").start();
    let after = broker.publish_ticks(FX, 0, "a");
    publish_sample(&broker);
    eventually("the events age", || {
        Transport::Sse.open(&broker, FX, json!({"after": after})).next()["op"] == "resync"
    });
    broker.restart();
    assert_eq!(broker.snapshot("topic=fx"), [3, 4]);
}

#[test]
fn the_snapshot_is_that_of_a_plain_map_after_any_kill() {
    for seed in 0..3 {
        let (mut rng, mut broker) = (fastrand::Rng::with_seed(seed), small_retention().start());
        let (mut model, mut number) = (BTreeMap::new(), 0);
        for _ in 0..8 {
            for _ in 0..rng.u32(10..120) {
                let batch = (0..rng.u32(1..8)).map(|_| {
                    // The high subjects seldom change, so their snapshots are in the segments that
                    // retention has rewritten.
                    let rarity = rng.u32(1..60);
                    let subject = format!("s{}", rng.u32(..rarity));
                    number += 1;
                    match rng.u8(..8) {
                        0 => unretained(number, &subject),
                        1 => {
                            model.remove(&subject);
                            deletion(number, &subject)
                        }
                        _ => {
                            model.insert(subject.clone(), number);
                            tick(number, &subject)
                        }
                    }
                });
                broker.publish_batch(FX, batch);
            }
            let mut expected = all(model.values().copied());
            expected.sort_unstable();
            assert_eq!(broker.snapshot("topic=fx"), expected, "seed {seed}");
            broker.kill();
            broker.restart();
            assert_eq!(broker.snapshot("topic=fx"), expected, "seed {seed}, after the kill");
        }
    }
}

#[test]
fn a_salvage_rebuilds_the_snapshots_and_invalidates_the_cursors() {
    let mut broker = small_retention().start();
    publish_sample(&broker);
    broker.advance_retention();
    broker.publish_ticks(FX, 7, "d d e");
    let after = broker.publish_ticks(FX, 10, "f");
    broker.stop();
    let events = stored(&broker.launcher, FX);
    let victim = events.iter().find(|it| offset(it) == 8).unwrap();
    let mut bytes = fs::read(text(&victim["file"])).unwrap();
    bytes[victim["at"].as_u64().unwrap() as usize + 60] ^= 1;
    fs::write(text(&victim["file"]), bytes).unwrap();
    assert_eq!(wal(&broker.launcher, "salvage", &[]).0, 0);

    broker.restart();
    Transport::Sse
        .open(&broker, FX, json!({"after": after}))
        .expect("other_history 3 4 7 9 10 live");
    broker.advance_retention();
    broker.restart();
    assert_eq!(broker.snapshot("topic=fx"), [3, 4, 7, 9, 10]);
}
