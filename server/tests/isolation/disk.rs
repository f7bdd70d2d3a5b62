//! The topics of one set of logs share its disk budget, and the one that overflows it pays.

use millrace_testkit::*;

const BUDGET: u64 = 2 << 20;
/// The size of an event's data. With the rest, it takes a little more in the log.
const DATA_BYTES: u64 = 4000;

fn small() -> Launcher {
    launcher!("millrace.wal.logs=1", "millrace.wal.sync=50ms")
        .set(format!("millrace.wal.retention.size={BUDGET}"))
}

fn bulky(number: u64) -> Value {
    with(event(number), json!({"data": "x".repeat(DATA_BYTES as usize)}))
}

/// Publishes at least this many bytes.
fn fill(broker: &Broker, topic: &str, bytes: u64) {
    for batch in all(1..=bytes.div_ceil(DATA_BYTES)).chunks(10) {
        broker.publish_batch(topic, batch.iter().copied().map(bulky));
    }
}

fn await_budget(broker: &Broker) {
    eventually("the logs fit their budget", || broker.metric("millrace_log_bytes") <= BUDGET);
}

/// What a new subscription gets of a topic.
fn from_earliest(broker: &Broker, topic: &str, count: usize) -> Vec<u64> {
    broker.subscribe_with("late", topic, "BROADCAST", json!({"start": "earliest"}));
    let taken = broker.take("late", count);
    broker.unsubscribe("late", topic);
    numbers(&taken)
}

#[test]
fn quotes_push_no_order_out_of_the_log() {
    for setting in ["millrace.wal.logs=1", "millrace.wal.logs=3", "eventmesh.storage.type=memory"] {
        let mut broker = small().set(setting).start();
        for number in 1..=50 {
            broker.publish("orders", &event(number));
            fill(&broker, &format!("quotes{}", number % 4), BUDGET / 16);
        }
        await_budget(&broker);
        if !setting.ends_with("memory") {
            broker.restart();
            fill(&broker, "quotes1", BUDGET);
            await_budget(&broker);
        }
        assert_eq!(from_earliest(&broker, "orders", 50), all(1..=50));
    }
}

#[test]
fn a_log_in_memory_stays_near_its_budget_and_never_syncs() {
    const BYTES: u64 = 16 << 20;
    let broker = launcher!("eventmesh.storage.type=memory", "millrace.wal.logs=1")
        .set(format!("millrace.wal.retention.size={BYTES}"))
        .start();
    let peak_bytes = || {
        let status = std::fs::read_to_string(format!("/proc/{}/status", broker.process.pid()));
        let status = status.unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
        line.trim_end_matches("kB").trim().parse::<u64>().unwrap() << 10
    };
    broker.subscribe("away", "jobs", "BROADCAST");
    fill(&broker, "warm-up", 1);
    let before = peak_bytes();
    for _ in 0..20 {
        fill(&broker, "jobs", BYTES / 100);
        fill(&broker, "orders", BYTES / 100);
        fill(&broker, "quotes", BYTES / 8);
    }
    let grown = peak_bytes() - before;
    assert!(grown < BYTES * 3 / 2, "{grown}");
    assert_eq!(broker.metric("millrace_syncs_total"), 0);
}

#[test]
fn a_feed_resumes_on_a_small_topic_after_a_flood() {
    let broker = small().start();
    let cursor = broker.publish("orders", &event(1))["cursor"].clone();
    for number in 2..=50 {
        broker.publish("orders", &event(number));
        fill(&broker, "quotes", BUDGET / 16);
    }
    await_budget(&broker);
    let mut feed = broker.sse(&format!("/feed?topic=orders&after={}", text(&cursor)));
    assert_eq!(numbers(&feed.values(49)), all(2..=50));
    assert_eq!(feed.event().name.as_deref(), Some("live"));
}
