//! Subscriptions with a filter.

use crate::helpers::*;

pub(crate) fn only(subject: &str) -> Value {
    json!({"filter": {"exact": {"subject": subject}}})
}

pub(crate) fn try_subscribe(
    broker: &Broker,
    client: &str,
    topic: &str,
    mode: &str,
    options: Value,
) -> Reply {
    let fields = json!({"clientId": client, "topic": topic, "mode": mode});
    broker.post("/events/subscribe", with(fields, options))
}

#[test]
fn a_filter_works_in_every_mode() {
    let broker = plain().start();
    let modes = ["BROADCAST", "MULTICAST", "LOAD_BALANCE"];
    for mode in modes {
        broker.subscribe_with(mode, FX, mode, json!({"filter": "subject IN ('a', 'c')"}));
    }
    broker.subscribe_with("unindexed", FX, "MULTICAST", json!({"filter": "id % 2 = 0"}));
    broker.subscribe("unfiltered", FX, "MULTICAST");
    broker.publish_ticks(FX, 1, "b a b");
    broker.publish_ticks(FX, 4, "b c");
    modes.iter().for_each(|mode| assert_eq!(numbers(&broker.consume(mode, 2)), [2, 5]));
    assert_eq!(numbers(&broker.consume("unindexed", 2)), [2, 4]);
    assert_eq!(numbers(&broker.consume("unfiltered", 5)), all(1..=5));
}

/// Publishes events numbered from 1, each with one of `values` as the attribute `name`.
fn publish_with(broker: &Broker, name: &str, values: &[Value]) {
    for (number, value) in (1..).zip(values) {
        let event = with(sized(number, 1), json!({name: value}));
        assert_eq!(broker.try_publish(FX, &event).status, 202);
    }
}

#[test]
fn wide_integers_and_decimals_are_compared_exactly() {
    let broker = plain().start();
    let expected: [(&str, &[u64]); 5] = [
        ("notional > 1000", &[1, 2, 4, 6, 7]),
        ("notional > 9000000000", &[6]),
        ("notional IN (1500, 1500.250)", &[2, 4, 7]),
        ("notional * 2 = 3000.5", &[2]),
        ("notional = '1.5E+3'", &[4, 7]),
    ];
    for (client, (filter, _)) in expected.iter().enumerate() {
        broker.subscribe_broadcast(&client.to_string(), FX, json!({"filter": filter}));
    }
    let texts = ["9000000000", "1500.25", "999.99", "1.5E+3", "n/a", "9000000000.0000000001"];
    let notionals: Vec<_> = texts.into_iter().map(Value::from).chain([json!(1500)]).collect();
    publish_with(&broker, "notional", &notionals);
    for (client, (filter, wanted)) in expected.into_iter().enumerate() {
        assert_eq!(numbers(&broker.consume(&client.to_string(), wanted.len())), wanted, "{filter}");
    }
}

#[test]
fn many_searches_of_a_long_attribute_match() {
    let broker = plain().start();
    let searches: Vec<_> = (0..20).map(|n| format!("note LIKE '%word{n}.%'")).collect();
    broker.subscribe_broadcast("c", FX, json!({"filter": searches.join(" OR ")}));
    let notes = ["word20.", "word19."].map(|end| json!("some words. ".repeat(5000) + end));
    publish_with(&broker, "note", &notes);
    assert_eq!(numbers(&broker.consume("c", 1)), [2]);
}

#[test]
fn a_queue_group_shares_what_its_filter_matches_and_refuses_another_filter() {
    let broker = plain().start();
    ["one", "two"].iter().for_each(|client| broker.join(client, only("a")));
    for (client, options) in [("three", only("b")), ("three", json!({})), ("two", only("b"))] {
        try_subscribe(&broker, client, TOPIC, "LOAD_BALANCE", options)
            .refused(409, "conflict", "filter");
    }
    broker.publish_ticks(TOPIC, 1, "a b a b b a a");
    let mut both = numbers(&[broker.consume("one", 2), broker.consume("two", 2)].concat());
    both.sort_unstable();
    assert_eq!(both, [1, 3, 6, 7]);
}

#[test]
fn a_bad_filter_is_refused_with_the_position_of_the_error() {
    let broker = plain().start();
    for (filter, naming) in [
        (json!("type == 'a'"), "character 6"),
        (
            json!({"any": [{"exact": {"a": "b"}}, {"prefix": {"subject": 7}}]}),
            "any[1].prefix.subject",
        ),
        (json!("a = 1 OR b = 2 AND c = 3"), "a OR (b AND c)"),
        (json!({"sql": "NOT type = 'a'"}), "NOT (a = b)"),
        (json!("(".repeat(40) + "TRUE" + &")".repeat(40)), "32"),
    ] {
        let reply = try_subscribe(&broker, "c", FX, "MULTICAST", json!({"filter": filter}));
        reply.refused(400, "invalid_parameter", naming);
    }
    assert!(!broker.unsubscribe("c", FX));
}

#[test]
fn a_new_filter_keeps_the_position_and_applies_from_there() {
    let mut broker = plain().start();
    let id = broker.subscribe_with("c", FX, "MULTICAST", only("a"))["subscriptionId"].clone();
    broker.publish_ticks(FX, 1, "a b");
    assert_eq!(numbers(&broker.consume("c", 1)), [1]);
    broker.publish_ticks(FX, 3, "b");
    assert_eq!(broker.subscribe_with("c", FX, "MULTICAST", only("b"))["subscriptionId"], id);
    broker.restart();
    broker.publish_ticks(FX, 4, "a b");
    assert_eq!(numbers(&broker.consume("c", 1)), [5]);
    broker.subscribe("c", FX, "MULTICAST");
    broker.restart();
    broker.publish_ticks(FX, 6, "c");
    assert_eq!(numbers(&broker.consume("c", 1)), [6]);
}

#[test]
fn a_narrower_filter_drops_what_is_queued_but_not_what_is_in_flight() {
    let broker = plain().start();
    broker.subscribe_broadcast("c", FX, json!({}));
    broker.publish_ticks(FX, 1, "a a b a");
    let in_flight = broker.take("c", 1);
    broker.subscribe_broadcast("c", FX, only("b"));
    assert_eq!(numbers(&broker.consume("c", 1)), [3]);
    broker.nack(&in_flight[0], json!({}));
    assert_eq!(attempts_of(&broker.consume("c", 1)), [(1, 2)]);
}

#[test]
fn a_filter_applies_from_any_start() {
    let broker = plain().start();
    broker.publish_ticks(FX, 1, "a b a");
    let starts =
        [(json!("earliest"), vec![1, 3, 4, 6]), (json!(2), vec![3, 4, 6]), (json!(5), vec![6])];
    for (start, _) in &starts {
        broker.subscribe_broadcast(
            &start.to_string(),
            FX,
            with(only("a"), json!({"start": start})),
        );
    }
    (4..)
        .zip(["a", "b", "a"])
        .for_each(|(number, subject)| _ = broker.publish_ticks(FX, number, subject));
    for (start, expected) in starts {
        assert_eq!(numbers(&broker.consume(&start.to_string(), expected.len())), expected);
    }
}

#[test]
fn an_absent_subscriber_gathers_no_backlog_from_what_it_does_not_want() {
    let mut broker = small_retention().start();
    let small = json!({"maxBacklogBytes": 3000});
    broker.subscribe_broadcast("indexed", "noise", with(only("rare"), small.clone()));
    broker.subscribe_broadcast(
        "unindexed",
        "noise",
        with(small, json!({"filter": "subject LIKE '%are'"})),
    );
    for is_killed in [false, true, false] {
        broker.advance_retention();
        is_killed.then(|| broker.kill());
        broker.restart();
    }
    broker.publish_ticks("noise", 1, "rare");
    broker.kill();
    broker.restart();
    for client in ["indexed", "unindexed"] {
        assert_eq!(numbers(&broker.consume(client, 1)), [1]);
    }
    assert_eq!(broker.metric("millrace_events_gone_total"), 0);
}

#[test]
fn what_lies_behind_a_wanted_event_counts_until_the_subscriber_returns() {
    let mut broker = plain().start();
    broker.subscribe_broadcast("c", FX, with(only("a"), json!({"maxBacklogBytes": 3000})));
    broker.restart();
    broker.publish_ticks(FX, 1, "a");
    eventually("the backlog is full", || broker.try_publish(FX, &sized(2, 500)).status == 429);
    assert_eq!(numbers(&broker.consume("c", 1)), [1]);
    broker.fill_bulky(FX, 3..=50);
}

#[test]
fn a_wanted_event_wakes_a_stream_and_comes_back_from_the_dead_letters() {
    let broker = plain().start();
    let mut socket = broker.socket("/ws");
    let request =
        json!({"op": "subscribe", "id": 1, "clientId": "c", "topic": FX, "mode": "MULTICAST"});
    assert_eq!(socket.call(with(request, only("a")))["op"], "ok");
    broker.subscribe_broadcast(
        "undertaker",
        "fx_DLQ",
        json!({"filter": "emdlqreason = 'rejected'"}),
    );
    broker.publish_ticks(FX, 1, "b");
    broker.publish_ticks(FX, 2, "a");
    broker.reject(&socket.values(1));
    assert_eq!(numbers(&broker.consume("undertaker", 1)), [2]);
    broker.publish_ticks(FX, 3, "b");
    assert_eq!(broker.replay("topic=fx"), (1, 0));
    assert_eq!(attempts_of(&socket.values(1)), [(2, 1)]);
}

#[test]
fn each_evaluation_that_fails_is_counted() {
    let (broker, filter) = (plain().start(), "amount > 100");
    let mut feed = Transport::Sse.live(&broker, FX, json!({"filter": filter}));
    broker.subscribe_broadcast("a", FX, json!({"filter": filter}));
    let amount = |number, amount| with(event(number), json!({"amount": amount}));
    broker.publish_batch(FX, [amount(1, "lots"), event(2), amount(3, "5"), amount(4, "500")]);
    feed.expect("4");
    assert_eq!(numbers(&broker.consume("a", 1)), [4]);
    let counts = ["millrace_filter_errors_total", "millrace_filter_missing_attributes_total"];
    assert_eq!(counts.map(|name| broker.metric(name)), [4, 2]);
}
