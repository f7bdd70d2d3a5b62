//! The five settings that bound history and snapshots.

use std::time::{Duration, Instant};

use crate::helpers::*;

fn history(broker: &Broker, topic: &str) -> Vec<u64> {
    numbers(&Transport::Sse.open(broker, topic, json!({"history": 100_000})).until("live").0)
}

/// Waits until `is_gone`, which must not be sooner than a second after `publish`.
fn assert_lasts_a_second(publish: impl FnOnce(), is_gone: impl FnMut() -> bool) {
    let start = Instant::now();
    publish();
    eventually("it expires", is_gone);
    assert!(start.elapsed() >= Duration::from_millis(990));
}

#[test]
fn cache_messages_max_bounds_the_history_of_each_subject() {
    for (setting, expected) in [
        ("millrace.cache.messages.max=2", vec![2, 4, 5]),
        ("MaxCachedMessagesPerSubject=1", vec![2, 5]),
        ("millrace.cache.messages.max=0", vec![]),
    ] {
        let broker = plain().set(setting).start();
        broker.publish_ticks(FX, 1, "a b a a a");
        assert_eq!((history(&broker, FX), broker.snapshot("topic=fx")), (expected, vec![2, 5]));
    }
}

#[test]
fn cache_expiry_ends_history_but_neither_snapshots_nor_resuming() {
    let broker = plain().set("CacheExpireTime=1").start();
    let start = broker.publish_ticks(FX, 1, "a");
    assert_lasts_a_second(
        || _ = broker.publish_batch(FX, [tick(2, "a"), tick(3, "b"), deletion(4, "b")]),
        || history(&broker, FX).is_empty(),
    );
    assert_eq!(
        (broker.snapshot("topic=fx"), broker.metric("millrace_cache_evicted_total")),
        (vec![2], 0)
    );
    broker.await_metric("millrace_subjects", 1);
    Transport::Sse.open(&broker, FX, json!({"after": start, "subject": "b"})).expect("3 4 live");
    let mut conflated = Transport::Sse.open(&broker, FX, json!({"after": start, "conflate": true}));
    assert_eq!(numbers(&conflated.until("live").0).last(), Some(&4), "the deletion was lost");
}

#[test]
fn cache_size_drops_the_oldest_history_and_counts_it() {
    let broker = plain().set("millrace.cache.size=9600").start();
    broker.publish_batch(FX, (1..=500).map(|number| tick(number, &format!("s{}", number % 250))));
    broker.await_metric("millrace_cache_evicted_total", 400);
    assert_eq!(
        (history(&broker, FX), broker.snapshot("topic=fx")),
        (all(401..=500), all(251..=500))
    );
}

#[test]
fn snapshot_expiry_removes_a_subject_that_has_not_changed() {
    let mut broker = plain().set("SnapshotExpireTime=1").start();
    assert_lasts_a_second(
        || _ = broker.publish_ticks(FX, 1, "a b"),
        || broker.snapshot("topic=fx").is_empty(),
    );
    assert_eq!(
        (history(&broker, FX), broker.metric("millrace_snapshots_expired_total")),
        (vec![1, 2], 2)
    );
    broker.restart();
    assert!(broker.snapshot("topic=fx").is_empty(), "a restart brought it back");
}

#[test]
fn snapshot_size_drops_the_longest_unchanged_and_counts_them() {
    // Each takes a little over 8 KiB.
    let mut broker = plain().set("millrace.snapshot.size=45KiB").start();
    broker.publish_large(FX, 1..=5, 100);
    broker.publish(FX, &large_event(101, 100));
    broker.publish_large(FX, 6..=7, 100);
    broker.await_metric("millrace_snapshots_evicted_total", 2);
    assert_eq!(broker.snapshot("topic=fx&partial=true"), [4, 5, 101, 6, 7]);
    broker.restart();
    assert_eq!(broker.snapshot("topic=fx&partial=true"), [4, 5, 101, 6, 7]);
}

#[test]
fn memory_storage_has_snapshots_and_resumes_within_a_run() {
    let mut broker = broker!("eventmesh.storage.type=memory");
    let after = broker.publish_ticks(FX, 1, "a");
    broker.publish_ticks(FX, 2, "b a");
    assert_eq!(broker.snapshot("topic=fx"), [2, 3]);
    Transport::Sse.open(&broker, FX, json!({"after": after})).expect("2 3 live");
    broker.restart();
    broker.publish_ticks(FX, 4, "c d");
    Transport::Sse.open(&broker, FX, json!({"after": after})).expect("other_history 4 5 live");
}
