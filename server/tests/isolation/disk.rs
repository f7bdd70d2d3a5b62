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

fn try_publish(broker: &Broker, topic: &str) -> Reply {
    broker.post(&format!("/events/publish-batch?topic={}", encode(topic)), json!([bulky(1)]))
}

/// Publishes until the topic refuses.
fn first_refusal(broker: &Broker, topic: &str) -> Reply {
    let mut replies = (0..BUDGET / DATA_BYTES).map(|_| try_publish(broker, topic));
    replies.find(|reply| reply.status != 202).expect("a backlog is limited")
}

fn readiness(admin: &Client) -> Value {
    admin.get("/admin/ready").expect(200).json()
}

#[test]
fn abandoned_subscriptions_stop_only_their_own_topics() {
    for logs in [1, 3] {
        let mut broker = small().set(format!("millrace.wal.logs={logs}")).start();
        let topics = Vec::from_iter((0..6).map(|number| format!("jobs{number}")));
        let mut last = None;
        for topic in &topics {
            broker.subscribe(&format!("gone-{topic}"), topic, "BROADCAST");
            last = Some(first_refusal(&broker, topic));
        }
        last.unwrap().refused(507, "retention_full", "gone-jobs5");
        let refusal = json!({"topic": "jobs5", "reason": "retention_full",
                             "subscription": r#"clientId "gone-jobs5""#});
        let ready = readiness(&broker.admin);
        assert_eq!((text(&ready["status"]), &ready["refusals"][5]), ("DEGRADED", &refusal));

        broker.subscribe("slow", "orders", "BROADCAST");
        broker.publish_batch("orders", (1..=3).map(event));
        fill(&broker, "quotes", 2 * BUDGET);
        broker.publish("orders", &event(4));
        await_budget(&broker);
        broker.restart();
        first_refusal(&broker, "jobs5").refused(507, "retention_full", "gone-jobs5");
        assert_eq!(numbers(&broker.take("slow", 4)), all(1..=4));

        topics[..4]
            .iter()
            .for_each(|topic| _ = broker.unsubscribe(&format!("gone-{topic}"), topic));
        eventually("the refusal ends", || readiness(&broker.admin) == json!({"status": "READY"}));
        try_publish(&broker, "jobs5").expect(202);
        assert_eq!(broker.metric("millrace_events_gone_total"), 0);
    }
}

#[test]
fn a_subscription_from_the_start_of_a_full_log_stops_no_other_topic() {
    let broker = small().start();
    fill(&broker, "jobs", 2 * BUDGET);
    await_budget(&broker);
    let options = json!({"start": "earliest", "maxBacklogBytes": 1 << 30});
    broker.subscribe_with("replayer", "jobs", "BROADCAST", options);
    let first = numbers(&broker.take("replayer", 1))[0];
    broker.publish_batch("orders", (1..=50).map(event));
    fill(&broker, "quotes", 2 * BUDGET);
    try_publish(&broker, "jobs").refused(507, "retention_full", "replayer");
    assert_eq!(from_earliest(&broker, "orders", 50), all(1..=50));
    let rest = all(first + 1..=(2 * BUDGET).div_ceil(DATA_BYTES));
    assert_eq!(numbers(&broker.take("replayer", rest.len())), rest);
}

#[test]
fn subscriptions_that_drop_their_oldest_do_so_to_keep_the_budget() {
    let broker = small().start();
    let options = json!({"overflow": "drop-oldest", "maxBacklogBytes": 1 << 30});
    for topic in ["a", "b", "c"] {
        broker.subscribe_with(topic, topic, "BROADCAST", options.clone());
        fill(&broker, topic, BUDGET);
    }
    await_budget(&broker);
    assert!(broker.metric("millrace_events_dropped_oldest_total") > 2 * BUDGET / DATA_BYTES);
    assert_eq!(broker.metric("millrace_events_gone_total"), 0);
    assert_eq!(readiness(&broker.admin), json!({"status": "READY"}));
}

#[test]
fn making_dead_letters_stops_no_publish_and_pushes_out_nothing_of_others() {
    const EVENTS: u64 = 50;
    for stays in [false, true] {
        let broker = small().start();
        let dead_letter = |client: &str, count| {
            for delivery in broker.take(client, count) {
                let nack = json!({"deliveryId": delivery["deliveryId"], "requeue": false});
                broker.post("/events/nack", nack).expect(200);
            }
        };
        broker.subscribe("honest", "jobs", "BROADCAST");
        fill(&broker, "jobs", EVENTS * DATA_BYTES);
        dead_letter("honest", 3);
        for round in 1..=20 {
            if stays && round > 1 {
                let seek = json!({"clientId": "heavy", "topic": "jobs", "start": "earliest"});
                broker.admin.post("/admin/subscriptions/seek", seek).expect(200);
            } else {
                broker.subscribe_with("heavy", "jobs", "BROADCAST", json!({"start": "earliest"}));
            }
            dead_letter("heavy", EVENTS as usize);
            broker.await_metric("eventmesh_dlq_count", 3 + round * EVENTS);
            if !stays {
                broker.unsubscribe("heavy", "jobs");
            }
            broker.publish("orders", &event(round));
        }
        await_budget(&broker);
        assert_eq!(from_earliest(&broker, "orders", 20), all(1..=20));
        let browse = "/admin/dlq/browse?topic=jobs&full=true&max=100000";
        eventually("each dead letter is held, or counted as evicted", || {
            let held = broker.admin.get(browse).expect(200).json().as_array().cloned().unwrap();
            assert!(held[..3].iter().all(|it| it["emdlqclient"] == "honest"));
            let evicted = broker.metric("millrace_dead_letters_evicted_total");
            evicted > 0 && held.len() as u64 + evicted == 3 + 20 * EVENTS
        });
    }
}

#[test]
fn a_subscription_to_dead_letters_cannot_fill_the_disk_with_them() {
    let broker = small().start();
    broker.subscribe_with("hoarder", "jobs_DLQ", "BROADCAST", json!({"maxBacklogBytes": 1 << 30}));
    fill(&broker, "jobs", BUDGET / 8);
    let options = json!({"start": "earliest", "ackTimeoutMs": 1, "maxAttempts": 1});
    let refusal = wait_for("dead letters wait", || {
        broker.subscribe_with("heavy", "jobs", "BROADCAST", options.clone());
        broker.poll("heavy", 100, TIMEOUT);
        let before = broker.metric("eventmesh_dlq_count");
        let refusal = wait_for("the deliveries time out", || {
            let refusal = readiness(&broker.admin)["refusals"][0].clone();
            (!refusal.is_null() || broker.metric("eventmesh_dlq_count") > before).then_some(refusal)
        });
        refusal.is_null().then(|| broker.unsubscribe("heavy", "jobs")).is_none().then_some(refusal)
    });
    assert_eq!(refusal["subscription"], r#"clientId "hoarder""#);
    let written = broker.metric("eventmesh_dlq_count");
    assert!(written * DATA_BYTES < BUDGET * 3 / 4, "{written}");
    broker.unsubscribe("hoarder", "jobs_DLQ");
    eventually("dead letters go on", || broker.metric("eventmesh_dlq_count") > written);
}

#[test]
fn the_metric_names_a_full_subscription_until_it_catches_up() {
    let broker = small().start();
    broker.subscribe_with(r#"a"b\"#, "jobs", "BROADCAST", json!({"maxBacklogBytes": 10_000}));
    first_refusal(&broker, "jobs").refused(429, "backlog_full", "maxBacklogBytes");
    let labels = r#"reason="backlog_full",topic="jobs",subscription="clientId \"a\\\"b\\\\\"""#;
    assert_eq!(broker.metric(&format!("millrace_topics_refusing{{{labels}}}")), 1);
    broker.ack(&broker.take(r#"a"b\"#, 2));
    eventually("the series ends", || !broker.admin.get("/metrics").text.contains("topic=\"jobs\""));
}

#[test]
fn under_access_rules_only_the_admin_token_shows_names() {
    const ACCESS: &str = r#"
        user = [{ name = "alice", token = "the-secret-token-of-alice", tenant = "acme" }]
        rule = [{ user = "alice", topic = ">", actions = ["publish", "subscribe"], effect = "allow" }]
    "#;
    let launcher = small().set("millrace.access.file=access.toml");
    std::fs::write(launcher.home().join("access.toml"), ACCESS).unwrap();
    for token in [None, Some("hush")] {
        let mut broker =
            launcher.clone().set(format!("eventmesh.admin.token={}", token.unwrap_or(""))).start();
        broker.traffic = broker.traffic.with_token("the-secret-token-of-alice");
        broker.subscribe_with("payroll", "wages", "BROADCAST", json!({"maxBacklogBytes": 10_000}));
        first_refusal(&broker, "wages").refused(429, "backlog_full", "payroll");
        let admin = token.map_or(broker.admin.clone(), |token| broker.admin.with_token(token));
        assert_eq!(readiness(&admin)["refusals"][0]["reason"], "backlog_full");
        for page in ["/admin/ready", "/metrics"].map(|path| admin.get(path).text) {
            let shown = ["acme", "wages", "payroll"].map(|name| page.contains(name));
            assert_eq!(shown, [token.is_some(); 3], "{page}");
        }
        broker.stop();
    }
}
