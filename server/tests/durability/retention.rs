//! Retention removes what is old, and keeps what is still needed.

use crate::support::*;

const BUDGET: u64 = 128 << 10;

/// One log, so that all topics share segments.
fn small() -> Launcher {
    tiny_segments().set("millrace.wal.logs=1").set(format!("millrace.wal.retention.size={BUDGET}"))
}

fn short_lived() -> Launcher {
    small().set("millrace.wal.retention.age=300ms")
}

pub(crate) fn await_removal_of_first_segment(broker: &Broker) {
    eventually("the first segment is removed", || {
        !files(&broker.launcher.data_dir()).iter().any(|file| file.ends_with("0000000001.seg"))
    });
}

/// Publishes several times the budget to a topic that nobody reads, and waits for retention to
/// catch up.
fn flood(broker: &Broker) {
    broker.fill_bulky("noise", 1..=800);
    await_removal_of_first_segment(broker);
    eventually("the log fits its budget", || broker.metric("millrace_log_bytes") <= BUDGET);
}

#[test]
fn the_files_shrink_to_the_budget_and_keep_the_newest_events() {
    let mut broker = small().start();
    flood(&broker);
    eventually("the files are about as large as the budget", || {
        let files = files(&broker.launcher.data_dir());
        files.iter().flat_map(|file| file.metadata()).map(|file| file.len()).sum::<u64>()
            < BUDGET * 5 / 4
    });
    broker.stop();
    let held = numbers(&stored(&broker.launcher, "noise"));
    assert!((100..300).contains(&held.len()), "{held:?}");
    assert_eq!(held, all(held[0]..=800));

    let broker = broker.launcher.set("millrace.wal.retention.size=1GiB").start();
    broker.subscribe_broadcast("late", "noise", json!({"start": "earliest"}));
    assert_eq!(numbers(&broker.consume("late", held.len())), held);
}

#[test]
fn retention_by_size_keeps_unsettled_events_a_backlog_and_dead_letters() {
    let mut broker = small().start();
    broker.subscribe_broadcast("a", TOPIC, json!({"maxInFlight": 6}));
    broker.fill_bulky(TOPIC, 1..=20);
    let taken = broker.take("a", 6);
    broker.ack(&[taken[0].clone(), taken[2].clone()]);
    broker.reject(&taken[4..]);
    broker.dead_letters(TOPIC, 2);
    assert_eq!(broker.replay("topic=orders&max=1"), (1, 0));
    // Among so many topics, a fair share is too small to keep the orders.
    (0..100).for_each(|number| broker.fill_bulky(&format!("other{number}"), 1..=5));
    flood(&broker);
    broker.kill();

    assert_verifies(&broker.launcher);
    assert!(!numbers(&stored(&broker.launcher, TOPIC)).contains(&1), "nothing was rewritten");
    broker.restart();
    assert_eq!(numbers(&broker.dead_letters(TOPIC, 1)), [6]);
    broker.subscribe_broadcast("a", TOPIC, json!({}));
    assert_eq!(numbers(&broker.consume("a", 17)), all([2, 4, 5].into_iter().chain(7..=20)));
    assert_eq!(broker.metric("millrace_events_gone_total"), 0);
}

#[test]
fn an_event_in_flight_comes_again_from_its_rewritten_segment() {
    let broker = small().start();
    broker.subscribe_broadcast("a", TOPIC, json!({}));
    broker.fill(TOPIC, 1..=3);
    let taken = broker.take("a", 2);
    flood(&broker);
    broker.nack(&taken[0], json!({}));
    broker.reject(&taken[1..]);
    assert_eq!(attempts_of(&broker.consume("a", 2)), [(1, 2), (3, 1)]);
    assert_eq!(numbers(&broker.dead_letters(TOPIC, 1)), [2]);
}

#[test]
fn retention_by_age_empties_a_quiet_log_and_offsets_go_on() {
    let mut broker = short_lived().set("millrace.snapshot.size=0").start();
    broker.fill(TOPIC, 1..=3);
    await_removal_of_first_segment(&broker);
    broker.kill();
    assert_eq!(stored(&broker.launcher, TOPIC), [] as [Value; 0]);
    broker.restart();
    broker.subscribe_broadcast("a", TOPIC, json!({"start": "earliest"}));
    assert_eq!(offset(&broker.publish(TOPIC, &event(4))), 4);
    assert_eq!(numbers(&broker.consume("a", 1)), [4]);
}

#[test]
fn a_pattern_feed_resyncs_only_if_retention_took_an_event_after_its_cursor() {
    let mut broker = short_lived().start();
    let open = |broker: &Broker, query: &str| broker.sse(&format!("/feed?topic=*{query}")).event();
    let after_live =
        |broker: &Broker| format!("&after={}", text(&open(broker, "").json()["cursor"]));
    let stale = after_live(&broker);
    broker.publish(TOPIC, &with(event(1), json!({"emretain": false})));
    let current = after_live(&broker);
    await_removal_of_first_segment(&broker);
    for _ in 0..3 {
        let logs = files(&broker.launcher.data_dir());
        let oldest = logs.iter().find(|file| file.extension().is_some_and(|it| it == "seg"));
        broker.restart();
        eventually("a segment without events is removed", || !oldest.unwrap().exists());
        assert_eq!(open(&broker, &current).name.as_deref(), Some("live"));
        assert_eq!(open(&broker, &stale).json()["reason"], "retention");
    }
}

#[test]
fn retention_by_age_keeps_an_event_until_it_is_acked_but_not_an_old_dead_letter() {
    let mut broker = short_lived().set("millrace.snapshot.size=0").start();
    broker.subscribe_broadcast("a", TOPIC, json!({}));
    broker.fill(TOPIC, 1..=3);
    broker.reject(&broker.take("a", 1));
    broker.await_metric("eventmesh_dlq_count", 1);
    await_removal_of_first_segment(&broker);
    broker.restart();
    broker.dead_letters(TOPIC, 0);
    assert!(broker.metric("millrace_log_kept_bytes") > 0);
    assert_eq!(numbers(&broker.consume("a", 2)), [2, 3]);
    broker.await_metric("millrace_log_kept_bytes", 0);
}

#[test]
fn a_budget_full_of_needed_events_refuses_more_until_they_are_acked() {
    let broker = small().start();
    broker.subscribe_broadcast("a", TOPIC, json!({"maxBacklogBytes": 1 << 30}));
    let mut accepted = 0;
    let error = wait_for("a publish is refused", || {
        let reply = broker.try_publish(TOPIC, &sized(accepted + 1, 3000));
        accepted += u64::from(reply.status == 202);
        (reply.status != 202).then_some(reply)
    });
    error.refused(507, "retention_full", "millrace.wal.retention.size");
    assert_eq!(numbers(&broker.consume("a", accepted as usize)), all(1..=accepted));
    eventually("publishing resumes", || broker.try_publish(TOPIC, &event(0)).status == 202);
    assert_eq!(offset(&broker.take("a", 1)[0]), accepted + 1);
}

/// A dead letter must be kept too, so it has to be written even though its event fills the budget.
#[test]
fn a_rejected_event_becomes_a_dead_letter_while_the_budget_is_full() {
    let broker = small().start();
    broker.subscribe_broadcast("a", TOPIC, json!({"maxBacklogBytes": 1 << 30}));
    eventually("the budget is full", || broker.try_publish(TOPIC, &sized(1, 3000)).status == 507);
    broker.reject(&broker.take("a", 1));
    broker.dead_letters(TOPIC, 1);
}

#[test]
fn memory_storage_keeps_to_the_same_rules_and_writes_no_file() {
    let broker = small().set("eventmesh.storage.type=memory").start();
    broker.subscribe_broadcast("a", TOPIC, json!({}));
    broker.fill(TOPIC, 1..=3);
    broker.fill_bulky("noise", 1..=800);
    eventually("the log fits its budget", || broker.metric("millrace_log_bytes") <= BUDGET);
    assert_eq!(numbers(&broker.consume("a", 3)), [1, 2, 3]);
    assert!(!broker.launcher.data_dir().exists());
}

#[test]
fn a_fast_log_leaves_little_in_memory_and_is_read_whole_from_the_disk() {
    const CACHED_KIB: u64 = 256;
    let launcher = plain().set("millrace.wal.segment.size=64KiB").set("millrace.wal.logs=1");
    let broker = launcher.set(format!("millrace.wal.pagecache.size={CACHED_KIB}KiB")).start();
    for batch in all(1..=4000).chunks(20) {
        broker.publish_batch(TOPIC, batch.iter().map(|number| sized(*number, 1000)));
    }
    let mapped_kib = || {
        let maps = format!("/proc/{}/smaps", broker.process.pid());
        let maps = std::fs::read_to_string(maps).unwrap();
        let resident =
            |rest: &str| rest.split_once("Rss:")?.1.split_whitespace().next()?.parse::<u64>().ok();
        maps.split(".seg\n").skip(1).filter_map(resident).sum::<u64>()
    };
    eventually("most of the 4 MB is evicted", || (1..3 * CACHED_KIB).contains(&mapped_kib()));
    broker.subscribe_broadcast("late", TOPIC, json!({"start": "earliest"}));
    assert_eq!(numbers(&broker.consume("late", 4000)), all(1..=4000));
}
