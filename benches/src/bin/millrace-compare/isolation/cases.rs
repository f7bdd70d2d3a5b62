//! What each heavy client sends. A case's size multiplies the one number that its cost grows with.

use std::fmt::Display;

use itertools::Itertools;
use serde_json::{Value, json};

use super::broker::{ADMIN, HEAVY, READER};
use super::client::{Step, Target};
use crate::http::request;

pub(super) struct Case {
    pub name: &'static str,
    pub script: fn(size: usize) -> Script,
}

#[derive(Default)]
pub(super) struct Script {
    pub settings: Vec<String>,
    pub policy: Option<&'static str>,
    /// What is sent before anything is measured.
    pub setup: Vec<Step>,
    pub heavy: Vec<Step>,
}

pub(super) const CASES: &[Case] = &[
    Case { name: "unpolled-windows", script: unpolled_windows },
    Case { name: "many-subscribers", script: many_subscribers },
    Case { name: "large-filter", script: large_filter },
    Case { name: "dead-letters", script: dead_letters },
    Case { name: "abandoned-backlogs", script: abandoned_backlogs },
    Case { name: "low-backlog-cap", script: low_backlog_cap },
    Case { name: "wide-pattern", script: wide_pattern },
    Case { name: "filtered-subscriptions", script: filtered_subscriptions },
    Case { name: "filtered-feeds", script: filtered_feeds },
    Case { name: "new-topics", script: new_topics },
    Case { name: "joins-and-leaves", script: joins_and_leaves },
    Case { name: "unused-topics", script: unused_topics },
    Case { name: "deleted-topics", script: deleted_topics },
    Case { name: "many-patterns", script: many_patterns },
    Case { name: "many-subjects", script: many_subjects },
    Case { name: "quotes-and-orders", script: quotes_and_orders },
];

fn unpolled_windows(size: usize) -> Script {
    let options = json!({"start": "earliest", "maxInFlight": 100_000});
    Script {
        setup: vec![repeated(100, batch("t", 1000, |_| json!({})))],
        heavy: vec![pipelined(20 * size, |n| subscribe(HEAVY, n, "t", &options))],
        ..Script::default()
    }
}

fn many_subscribers(size: usize) -> Script {
    Script {
        setup: vec![pipelined(2000 * size, |n| subscribe(HEAVY, n, "t", &json!({})))],
        heavy: vec![once(batch("t", 1000, |_| json!({})))],
        ..Script::default()
    }
}

fn large_filter(size: usize) -> Script {
    let values = (0..8000).map(|n| format!("'{n}'")).join(",");
    let options = json!({"filter": format!("subject IN ({values})")});
    Script {
        setup: vec![topics(200 * size)],
        heavy: vec![once(subscribe(HEAVY, 0, "t/>", &options))],
        ..Script::default()
    }
}

fn dead_letters(size: usize) -> Script {
    let options = json!({"start": "earliest", "ackTimeoutMs": 1, "maxAttempts": 1});
    let poll = request(READER, "GET", "/events/poll?clientId=c0&max=1000&timeoutMs=50", "");
    // The second poll finds nothing, and meanwhile the deliveries of the first time out.
    let round =
        [subscribe(READER, 0, "t", &options), poll.clone(), poll, unsubscribe(READER, 0, "t")];
    Script {
        settings: vec!["millrace.wal.retention.size=32MiB".into()],
        setup: vec![once(batch("t", 1000, |_| json!({"data": "x".repeat(2000)})))],
        heavy: (0..20 * size).flat_map(|_| round.clone()).map(once).collect(),
        ..Script::default()
    }
}

fn abandoned_backlogs(size: usize) -> Script {
    Script {
        settings: vec!["millrace.wal.retention.size=32MiB".into()],
        setup: vec![pipelined(6 * size, |n| subscribe(HEAVY, n, topic(n), &json!({})))],
        heavy: (0..6 * size).map(|n| repeated(9, megabyte(topic(n)))).collect(),
        ..Script::default()
    }
}

fn low_backlog_cap(size: usize) -> Script {
    let join = |n: usize| {
        let options = json!({"mode": "LOAD_BALANCE", "group": n.to_string(), "maxBacklogBytes": 1});
        subscribe(READER, n, ">", &options)
    };
    Script {
        heavy: vec![pipelined(size, join), pipelined(size, |n| unsubscribe(READER, n, ">"))],
        ..Script::default()
    }
}

fn wide_pattern(size: usize) -> Script {
    Script {
        setup: vec![topics(95_000 * size)],
        heavy: vec![pipelined(3, |n| subscribe(HEAVY, n, "t/>", &json!({})))],
        ..Script::default()
    }
}

fn filtered_subscriptions(size: usize) -> Script {
    let filtered = |n| subscribe(HEAVY, n, "t", &json!({"filter": format!("quantity > {n}")}));
    Script {
        setup: vec![pipelined(5000 * size, filtered)],
        heavy: vec![once(batch("t", 5000, |_| json!({"quantity": 0})))],
        ..Script::default()
    }
}

fn filtered_feeds(size: usize) -> Script {
    let feed = |n| {
        let target = format!("/feed?topic=t&filter=subject+LIKE+'%25a_b{n}%25'");
        Step { target: Target::Stream, ..once(request(HEAVY, "GET", &target, "")) }
    };
    Script {
        setup: (0..1000 * size).map(feed).collect(),
        heavy: vec![pipelined(30, |n| publish("t", n, json!({"subject": "a".repeat(2000)})))],
        ..Script::default()
    }
}

fn new_topics(size: usize) -> Script {
    Script {
        setup: vec![pipelined(1000 * size, |n| subscribe(HEAVY, n, "t/>", &json!({})))],
        heavy: vec![topics(200)],
        ..Script::default()
    }
}

fn joins_and_leaves(size: usize) -> Script {
    let join = |n| subscribe(HEAVY, n, "t/>", &json!({"mode": "LOAD_BALANCE", "group": "g"}));
    let join_and_leave = |n| if n % 2 == 0 { join(1) } else { unsubscribe(HEAVY, 1, "t/>") };
    Script {
        setup: vec![topics(15_000 * size), once(join(0))],
        heavy: vec![pipelined(200, join_and_leave)],
        ..Script::default()
    }
}

fn unused_topics(size: usize) -> Script {
    Script {
        settings: vec![format!("millrace.topics.max={}", 100 * size)],
        heavy: vec![
            pipelined(100 * size, |n| subscribe(READER, 0, topic(n), &json!({}))),
            pipelined(100 * size, |n| unsubscribe(READER, 0, topic(n))),
        ],
        ..Script::default()
    }
}

fn deleted_topics(size: usize) -> Script {
    let delete = |n| request(ADMIN, "DELETE", &format!("/admin/topics?topic={}", topic(n)), "");
    Script {
        settings: vec![format!("millrace.topics.max={}", 100 * size)],
        heavy: vec![
            topics(100 * size),
            Step { target: Target::Admin, ..pipelined(100 * size, delete) },
        ],
        ..Script::default()
    }
}

fn many_patterns(size: usize) -> Script {
    Script {
        setup: vec![topics(999)],
        heavy: vec![pipelined(1000 * size, |n| subscribe(HEAVY, n, "t/>", &json!({})))],
        ..Script::default()
    }
}

fn many_subjects(size: usize) -> Script {
    let subjects = |step| once(batch("t", 1000, |n| quote(format!("{step}/{n}"))));
    Script {
        settings: vec!["millrace.snapshot.size=1MiB".into()],
        heavy: (0..10 * size).map(subjects).collect(),
        ..Script::default()
    }
}

/// The orders are those that the bystander stores in every case.
fn quotes_and_orders(size: usize) -> Script {
    const POLICY: &str = r#"
        [[topic]]
        match = "quotes/>"
        sync = "1s"
        retention_size = "8MiB"

        [[topic]]
        match = "orders"
        sync = "always"
        retention_size = "8MiB"
    "#;
    Script {
        settings: vec!["millrace.wal.retention.size=32MiB".into()],
        policy: Some(POLICY),
        heavy: vec![repeated(200 * size, batch("quotes/fx", 1000, quote))],
        ..Script::default()
    }
}

fn pipelined(requests: usize, request: impl Fn(usize) -> Vec<u8>) -> Step {
    let bytes = (0..requests).flat_map(request).collect();
    Step { target: Target::Traffic, bytes, requests, repeats: 1 }
}

fn repeated(repeats: usize, bytes: Vec<u8>) -> Step {
    Step { target: Target::Traffic, bytes, requests: 1, repeats }
}

fn once(request: Vec<u8>) -> Step {
    repeated(1, request)
}

fn topic(number: usize) -> String {
    format!("t/{number}")
}

/// Makes this many topics, with one event in each.
fn topics(count: usize) -> Step {
    pipelined(count, |n| publish(topic(n), n, json!({})))
}

/// The attributes of an event of about 256 bytes.
fn quote(subject: impl Display) -> Value {
    json!({"subject": subject.to_string(), "data": "x".repeat(170)})
}

fn megabyte(topic: impl Display) -> Vec<u8> {
    batch(topic, 100, |_| json!({"data": "x".repeat(10_000)}))
}

fn event(id: usize, attributes: Value) -> Value {
    let id = id.to_string();
    merged(json!({"specversion": "1.0", "id": id, "source": "/heavy", "type": "t"}), attributes)
}

fn publish(topic: impl Display, id: usize, attributes: Value) -> Vec<u8> {
    let target = format!("/events/publish?topic={topic}");
    request(HEAVY, "POST", &target, &event(id, attributes).to_string())
}

fn batch(topic: impl Display, events: usize, attributes: impl Fn(usize) -> Value) -> Vec<u8> {
    let events: Value = (0..events).map(|n| event(n, attributes(n))).collect();
    request(HEAVY, "POST", &format!("/events/publish-batch?topic={topic}"), &events.to_string())
}

fn subscribe(user: &str, client: usize, topic: impl Display, options: &Value) -> Vec<u8> {
    let body = merged(subscription(client, topic), json!({"mode": "BROADCAST"}));
    request(user, "POST", "/events/subscribe", &merged(body, options.clone()).to_string())
}

fn unsubscribe(user: &str, client: usize, topic: impl Display) -> Vec<u8> {
    request(user, "POST", "/events/unsubscribe", &subscription(client, topic).to_string())
}

fn subscription(client: usize, topic: impl Display) -> Value {
    json!({"clientId": format!("c{client}"), "topic": topic.to_string()})
}

fn merged(object: Value, more: Value) -> Value {
    let members = |value| if let Value::Object(members) = value { Some(members) } else { None };
    Value::Object([object, more].into_iter().filter_map(members).flatten().collect())
}
