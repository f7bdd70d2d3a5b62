//! A subscription costs its own user, and gives nobody power over another's publishes or backlog.

use std::time::Duration;

use millrace_testkit::*;

use crate::topics::publish_many;

const MEMORY_USED: &str = r#"millrace_resource_used{resource="memory"}"#;

fn launcher() -> Launcher {
    Launcher::new(env!("CARGO_BIN_EXE_millrace")).set("millrace.wal.sync=50ms")
}

/// `owner` may do anything. `reader` may only subscribe, and `partial` only to one subject.
fn with_users(launcher: Launcher) -> Broker {
    let mut file = String::new();
    for (user, actions, more) in [
        ("owner", r#""publish", "subscribe""#, ""),
        ("reader", r#""subscribe""#, ""),
        ("partial", r#""subscribe""#, "subject = 'public'"),
    ] {
        file += &format!("[[user]]\nname = '{user}'\ntoken = '{user}-token'\n");
        file += &format!(
            "[[rule]]\nuser = '{user}'\ntopic = '>'\nactions = [{actions}]\neffect = 'allow'\n{more}\n"
        );
    }
    std::fs::write(launcher.home().join("access.toml"), file).unwrap();
    launcher.set("millrace.access.file=access.toml").start()
}

fn try_subscribe(client: &Client, id: &str, topic: &str, mut options: Value) -> Reply {
    options["clientId"] = id.into();
    options["topic"] = topic.into();
    options["mode"] = if options["group"].is_null() { "BROADCAST" } else { "LOAD_BALANCE" }.into();
    client.post("/events/subscribe", options)
}

fn fill_topics(client: &Client, count: u64) {
    let mut socket = client.socket("/ws");
    for number in 0..count {
        let publish = json!({"op": "publish", "id": number, "topic": format!("t/{number}"), "event": event(number)});
        assert_eq!(socket.call(publish)["op"], "ok");
    }
}

#[test]
fn a_subscription_holds_no_events_until_a_member_fetches_and_then_only_a_few_more() {
    let mut broker = launcher().start();
    publish_many(&broker, "orders", (0..5000).map(event));
    let options = json!({"start": "earliest", "maxInFlight": 100_000});
    for client in 0..20 {
        broker.subscribe_with(&format!("c{client}"), "orders", "BROADCAST", options.clone());
    }
    assert_eq!(broker.metric("eventmesh_dispatched_count"), 0);
    assert_eq!(numbers(&broker.poll("c0", 2, Duration::ZERO)), [0, 1]);
    assert_eq!(broker.metric("eventmesh_dispatched_count"), 32);

    // What was read and never delivered goes back to the log at a start.
    broker.stop();
    broker.restart();
    broker.await_metric("eventmesh_pending_deliveries", 2);
    assert_eq!(numbers(&broker.take("c0", 5000)), Vec::from_iter(0..5000));
    assert_eq!(broker.poll("c1", 10_000, Duration::ZERO)[0]["offset"], 1);
}

#[test]
fn one_poll_takes_a_large_backlog_whole() {
    let broker = launcher().start();
    broker.subscribe_with("c", "orders", "BROADCAST", json!({"maxInFlight": 10_000}));
    publish_many(&broker, "orders", (0..5000).map(event));
    assert_eq!(numbers(&broker.poll("c", 10_000, Duration::ZERO)), Vec::from_iter(0..5000));
}

#[test]
fn a_pattern_has_its_filter_once_however_many_topics_it_selects() {
    let broker = launcher().start();
    fill_topics(&broker, 200);
    let before = broker.metric(MEMORY_USED);
    let subjects = Vec::from_iter((0..4000).map(|number| format!("'s{number}'")));
    let filter = format!("subject IN ({})", subjects.join(","));
    broker.subscribe_with("c", "t/*", "BROADCAST", json!({"filter": filter}));
    let cost = broker.metric(MEMORY_USED) - before;
    assert!(cost < 4 << 20, "{cost}");
    for subject in ["other", "s7", "s3999"] {
        for topic in ["t/3", "t/199", "t/new"] {
            broker.publish(topic, &tick(1, subject));
        }
    }
    broker.take("c", 6);
    broker.assert_drained("c");
}

#[test]
fn a_pattern_over_many_topics_starts_moves_and_ends_on_each_of_them() {
    let mut broker = launcher().start();
    fill_topics(&broker, 1500);
    let idle = broker.metric("millrace_memberships");
    broker.subscribe_with("c", "t/*", "BROADCAST", json!({"start": "latest"}));
    broker.kill();
    broker.restart();
    broker.assert_drained("c");
    broker
        .admin
        .post("/admin/subscriptions/seek?clientId=c&topic=t/*&start=earliest", "")
        .expect(200);
    let all = broker.take("c", 1500);
    let mut found = numbers(&all);
    found.sort_unstable();
    assert_eq!(found, Vec::from_iter(0..1500));
    assert_eq!(broker.ack(&all), 1500);

    assert!(broker.unsubscribe("c", "t/*"));
    broker.await_metric("millrace_memberships", idle);
    // Each topic has kept the ack floor.
    broker.subscribe("d", "t/*", "BROADCAST");
    broker.publish("t/7", &event(9999));
    assert_eq!(numbers(&broker.take("d", 1)), [9999]);
    broker.assert_drained("d");
}

#[test]
fn a_poll_right_after_a_publish_finds_it_while_other_filters_are_still_at_work() {
    let broker = launcher().start();
    for number in 0..200 {
        let filter = format!("type = 'test' AND subject LIKE '%a_b{number}%'");
        broker.subscribe_with(
            &format!("heavy{number}"),
            ">",
            "BROADCAST",
            json!({"filter": filter}),
        );
    }
    broker.subscribe("plain", "t/*", "BROADCAST");
    broker.subscribe_with("indexed", "t/*", "BROADCAST", json!({"filter": "subject = 'mine'"}));
    for number in 0..10 {
        let topic = format!("t/{}", number / 2);
        let others = (0..20).map(|_| tick(100, &"a".repeat(500)));
        broker.publish_batch(&topic, others.chain([tick(number, "mine")]));
        assert_eq!(broker.poll("plain", 100, Duration::ZERO).len(), 21);
        assert_eq!(numbers(&broker.poll("indexed", 100, Duration::ZERO)), [number]);
    }
}

#[test]
fn the_user_with_the_most_subscriptions_is_refused_and_gets_the_places_back() {
    let broker = with_users(launcher().set("millrace.subscriptions.max=20"));
    let (reader, owner) = (broker.with_token("reader-token"), broker.with_token("owner-token"));
    let subscribe = |number| try_subscribe(&reader, &format!("c{number}"), "orders", json!({}));
    (0..18).for_each(|number| drop(subscribe(number).expect(200)));
    subscribe(18).refused(429, "limit_reached", "user \"reader\" holds 18");
    owner.subscribe("own", "orders", "BROADCAST");
    assert!(owner.unsubscribe("own", "orders") && reader.unsubscribe("c0", "orders"));
    subscribe(18).expect(200);
}

#[test]
fn patterns_that_use_up_their_users_memory_hold_up_no_new_topic_and_lose_no_event() {
    let mut broker =
        with_users(launcher().set("millrace.memory.max=64MiB").set("millrace.wal.logs=1"));
    let (reader, owner) = (broker.with_token("reader-token"), broker.with_token("owner-token"));
    (0..300).for_each(|number| drop(reader.subscribe(&format!("c{number}"), "t/*", "BROADCAST")));
    fill_topics(&owner, 800);
    let limit = broker.metric(r#"millrace_resource_limit{resource="memory"}"#);
    eventually("the user has no room", || {
        reader.unsubscribe("more", "other");
        try_subscribe(&reader, "more", "other", json!({})).status == 429
    });
    try_subscribe(&reader, "more", "t/>", json!({})).refused(429, "memory_limit", "reader");
    owner.subscribe_with("own", "t/*", "BROADCAST", json!({"start": "earliest"}));
    owner.take("own", 800);
    assert!(broker.metric(MEMORY_USED) <= limit);

    broker.kill();
    broker.restart();
    assert!(broker.metric(MEMORY_USED) <= limit);
    let reader = broker.with_token("reader-token");
    (1..300).for_each(|number| assert!(reader.unsubscribe(&format!("c{number}"), "t/*")));
    reader.take("c0", 800);
}

#[test]
fn only_a_publisher_may_set_a_cap_that_refuses_publishes_sooner() {
    let broker = with_users(launcher());
    let (reader, owner) = (broker.with_token("reader-token"), broker.with_token("owner-token"));
    let low = json!({"group": "g", "maxBacklogBytes": 1});
    try_subscribe(&reader, "c", ">", low.clone()).refused(403, "forbidden", "drop-oldest");
    // Nor may it change a group into such a one.
    let dropping = json!({"group": "g", "maxBacklogBytes": 1, "overflow": "drop-oldest"});
    try_subscribe(&reader, "c", ">", dropping).expect(200);
    try_subscribe(&reader, "c", ">", low.clone()).refused(403, "forbidden", "maxBacklogBytes");
    (0..3).for_each(|number| drop(owner.publish("orders", &event(number))));

    // It may work in a group whose cap a publisher has set.
    try_subscribe(&owner, "first", "jobs", low.clone()).expect(200);
    try_subscribe(&reader, "second", "jobs", low).expect(200);
}

#[test]
fn nobody_moves_or_discards_a_backlog_that_they_may_not_read() {
    let broker = with_users(launcher());
    let (partial, owner) = (broker.with_token("partial-token"), broker.with_token("owner-token"));
    for topic in ["fx/orders", "fx/*"] {
        try_subscribe(&owner, "c", topic, json!({"group": "g"})).expect(200);
        assert!(owner.unsubscribe("c", topic));
    }
    for topic in ["fx/orders", "unclaimed"] {
        owner.publish_batch(topic, (0..10).map(|number| tick(number, "secret")));
    }
    for topic in ["fx/orders", "fx/*"] {
        let latest = json!({"group": "g", "start": "latest"});
        try_subscribe(&partial, "x", topic, latest).refused(403, "forbidden", "rights");
        try_subscribe(&owner, "c", topic, json!({"group": "g"})).expect(200);
        assert_eq!(numbers(&owner.take("c", 10)), Vec::from_iter(0..10));
    }

    // The same holds for what waits for a topic's first subscriber.
    partial.subscribe("x", "unclaimed", "BROADCAST");
    partial.assert_drained("x");
    assert!(partial.unsubscribe("x", "unclaimed"));
    owner.subscribe("d", "unclaimed", "BROADCAST");
    assert_eq!(numbers(&owner.take("d", 10)), Vec::from_iter(0..10));
}

#[test]
fn an_operator_lists_and_removes_any_group_also_an_empty_one() {
    let mut broker = launcher().start();
    try_subscribe(&broker, "c", ">", json!({"group": "", "maxBacklogBytes": 1})).expect(200);
    assert!(broker.unsubscribe("c", ">"));
    broker.subscribe("own", "orders", "BROADCAST");
    broker.publish("orders", &event(1));
    let publish = |broker: &Broker| broker.post("/events/publish?topic=orders", event(2));
    publish(&broker).refused(429, "backlog_full", "under the pattern \">\"");
    let groups = |broker: &Broker| {
        let rows = broker.admin.get("/admin/groups").expect(200).json();
        let brief = |it: &Value| {
            format!("{} {} {} {}", it["topic"], it["group"], it["clientId"], it["members"])
        };
        let mut rows = Vec::from_iter(rows.as_array().unwrap().iter().map(brief));
        rows.sort();
        rows
    };
    assert_eq!(groups(&broker), [r#"">" "" null 0"#, r#""orders" null "own" 1"#]);

    let remove =
        |query: &str| broker.admin.call("DELETE", &format!("/admin/groups?{query}"), &[], b"");
    remove("topic=%3E").refused(400, "invalid_parameter", "either group");
    remove("topic=%3E&group=other").refused(404, "unknown_subscription", "no such group");
    remove("topic=%3E&group=").expect(200);
    publish(&broker).expect(202);
    remove("topic=orders&clientId=own").expect(200);
    broker.kill();
    broker.restart();
    assert_eq!(groups(&broker), [""; 0]);
}
