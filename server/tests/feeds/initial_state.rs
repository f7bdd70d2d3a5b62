//! What a feed selects, and what it is sent before `live`.

use crate::helpers::*;
use crate::reader::target;

on_every_transport!(a_subject_is_a_name_or_a_pattern);
fn a_subject_is_a_name_or_a_pattern(transport: Transport) {
    let broker = plain().start();
    let cases = [
        ("EUR/USD", "1 7"),
        ("EUR/*", "1 2 7"),
        ("*/USD", "1 4 7"),
        ("EU*/>", "1 2 3 7"),
        (">", "1 2 3 4 5 7"),
        (r"EUR\*", "5 8"),
    ];
    let readers =
        cases.map(|(subject, _)| transport.live(&broker, FX, json!({"subject": subject})));
    broker.publish_ticks(FX, 1, "EUR/USD EUR/GBP EUR/USD/1M GBP/USD EUR*");
    broker.publish(FX, &event(6));
    broker.publish_ticks(FX, 7, "EUR/USD EUR*");
    for (mut reader, (subject, labels)) in readers.into_iter().zip(cases) {
        reader.expect(labels);
        transport.open(&broker, FX, json!({"subject": subject, "history": 9})).expect(labels);
    }
}

on_every_transport!(a_filter_is_sql_or_a_dialect_and_adds_to_the_subject);
fn a_filter_is_sql_or_a_dialect_and_adds_to_the_subject(transport: Transport) {
    let broker = plain().start();
    let cases = [
        (json!({"filter": "lots > 10"}), "2 3 5"),
        (json!({"filter": {"exact": {"lots": "20"}}}), "2 5"),
        (json!({"filter": [{"prefix": {"subject": "E"}}, {"sql": "lots < 25"}]}), "1 2 5"),
        (json!({"filter": {"not": {"suffix": {"subject": "R"}}}}), "3 4"),
        (json!({"filter": "lots > 10", "subject": "EUR"}), "2 5"),
    ];
    let readers = cases.each_ref().map(|(options, _)| transport.live(&broker, FX, options.clone()));
    let start = cursor(&Transport::Sse.open(&broker, FX, json!({})).next());
    let order = |number, subject, lots: u32| with(tick(number, subject), json!({"lots": lots}));
    broker.publish_batch(FX, [order(1, "EUR", 5), order(2, "EUR", 20), order(3, "GBP", 30)]);
    broker.publish_batch(FX, [tick(4, "GBP"), order(5, "EUR", 20)]);
    for (mut reader, (options, labels)) in readers.into_iter().zip(cases) {
        reader.expect(labels);
        let mut late = transport.open(&broker, FX, with(options, json!({"after": start})));
        late.expect(&format!("{labels} live"));
    }
}

on_every_transport!(a_snapshot_is_the_newest_of_each_subject_in_offset_order);
fn a_snapshot_is_the_newest_of_each_subject_in_offset_order(transport: Transport) {
    let broker = plain().start();
    broker.publish_ticks(FX, 1, "a b c a");
    broker.fill(FX, [5, 6]);
    broker.publish_ticks("other", 1, "d");
    let mut everything = transport.open(&broker, FX, json!({"snapshot": true}));
    let mut one = transport.open(&broker, FX, json!({"snapshot": true, "subject": "a"}));
    everything.expect("2 3 4 6 live");
    one.expect("4 live");
    broker.publish_ticks(FX, 7, "b a");
    everything.expect("7 8");
    one.expect("8");
}

on_every_transport!(a_snapshot_that_matches_nothing_is_live_at_once);
fn a_snapshot_that_matches_nothing_is_live_at_once(transport: Transport) {
    let broker = plain().start();
    broker.publish_ticks(FX, 1, "a");
    for (topic, subject) in [(FX, "b"), (FX, "c*"), ("new", "d"), ("ne*", "e")] {
        let mut reader =
            transport.live(&broker, topic, json!({"snapshot": true, "subject": subject}));
        broker.publish_ticks(&topic.replace('*', "w"), 2, subject.trim_end_matches('*'));
        reader.expect("2");
    }
}

on_every_transport!(a_filter_applies_to_the_snapshot_and_does_not_look_for_an_older_match);
fn a_filter_applies_to_the_snapshot_and_does_not_look_for_an_older_match(transport: Transport) {
    let broker = plain().start();
    broker.publish_ticks(FX, 1, "a a b");
    transport.open(&broker, FX, json!({"snapshot": true, "filter": "id != '2'"})).expect("3 live");
}

on_every_transport!(emretain_and_emdelete_change_the_snapshot_and_reach_readers);
fn emretain_and_emdelete_change_the_snapshot_and_reach_readers(transport: Transport) {
    let broker = plain().start();
    let mut reader = transport.live(&broker, FX, json!({}));
    broker.publish_ticks(FX, 1, "a b c d e");
    let flagged = |number, subject, flags| with(tick(number, subject), flags);
    broker.publish_batch(
        FX,
        [
            unretained(6, "a"),
            deletion(7, "b"),
            flagged(8, "c", json!({"emretain": "false"})),
            flagged(9, "d", json!({"emdelete": "true", "emretain": false})),
            flagged(10, "e", json!({"emdelete": false, "emretain": true})),
            unretained(11, "never retained"),
            deletion(12, "never seen"),
        ],
    );
    reader.expect("1 2 3 4 5 6 7 8 9 10 11 12");
    transport.open(&broker, FX, json!({"snapshot": true})).expect("1 3 10 live");
    broker.publish_ticks(FX, 13, "b");
    assert_eq!(broker.snapshot("topic=fx"), [1, 3, 10, 13]);
}

on_every_transport!(history_is_the_last_events_of_each_subject);
fn history_is_the_last_events_of_each_subject(transport: Transport) {
    let broker = plain().start();
    broker.publish_ticks(FX, 1, "a b a a c");
    broker.publish_batch(FX, [unretained(6, "c"), unretained(7, "c"), deletion(8, "b")]);
    for (options, labels) in [
        (json!({"history": 1}), "4 7 8 live"),
        (json!({"history": 2}), "2 3 4 6 7 8 live"),
        (json!({"history": 1000, "subject": "a"}), "1 3 4 live"),
        (json!({"history": 1, "snapshot": true}), "4 5 7 8 live"),
        (json!({"history": 1, "snapshot": true, "subject": "c"}), "5 7 live"),
    ] {
        transport.open(&broker, FX, options).expect(labels);
    }
}

#[test]
fn a_long_history_of_one_subject_comes_whole() {
    let broker = plain().start();
    broker.publish_batch(FX, (1..=700).map(|number| tick(number, "a")));
    for subject in ["a", "*"] {
        let options = json!({"history": 600, "snapshot": true, "subject": subject});
        let (events, _) = Transport::Sse.open(&broker, FX, options).until("live");
        assert_eq!(numbers(&events), all(101..=700), "{subject}");
    }
}

#[test]
fn events_before_live_say_their_kind_on_ws() {
    let broker = plain().start();
    let first = broker.publish_ticks(FX, 1, "a");
    broker.publish_ticks(FX, 2, "a");
    for (options, kind) in [
        (json!({"snapshot": true}), "snapshot"),
        (json!({"history": 1}), "history"),
        (json!({"history": 1, "snapshot": true}), "history"),
        (json!({"after": first}), "recovered"),
    ] {
        let message = &Transport::Multiplexed.open(&broker, FX, options).expect("2 live")[0];
        assert_eq!(
            (text(&message["kind"]), text(&message["topic"]), offset(message)),
            (kind, FX, 2)
        );
    }
    let mut reader = Transport::Multiplexed.open(&broker, FX, json!({"snapshot": true}));
    reader.expect("2 live");
    let cursor = broker.publish_ticks(FX, 3, "a");
    assert_eq!(
        reader.next(),
        json!({"op": "event", "feed": 7, "topic": FX, "offset": 3, "cursor": cursor, "event": tick(3, "a")})
    );
}

#[test]
fn digits_survive_a_snapshot_and_a_replay() {
    let broker = plain().start();
    let first = broker.publish_ticks(FX, 1, "a");
    broker.publish(FX, &with_digits(2));
    let replayed = broker.sse(&format!("/feed?topic=fx&after={first}")).event().data;
    assert_eq!(replayed, with_digits(2));
    assert_contains(&broker.get("/snapshot?topic=fx").text, &[&with_digits(2)]);
}

#[test]
fn a_bad_option_is_refused_by_name_on_every_transport() {
    let broker = plain().start();
    let mut socket = broker.socket("/ws");
    for (topic, options, naming) in [
        ("a/>/b", json!({}), "topic"),
        ("*a", json!({}), "topic"),
        (FX, json!({"subject": "E*R"}), "subject"),
        (FX, json!({"subject": ""}), "subject"),
        (FX, json!({"subject": "x".repeat(4097)}), "4096"),
        (FX, json!({"filter": "type == 'a'"}), "character 6"),
        (FX, json!({"filter": {"exact": {"type": 7}}}), "filter.exact.type"),
        (FX, json!({"snapshot": "yes"}), "snapshot"),
        (FX, json!({"conflate": 1}), "conflate"),
        (FX, json!({"history": -1}), "history"),
        (FX, json!({"interval": "1s"}), "interval"),
        (FX, json!({"heartbeat": 99}), "heartbeat"),
        (FX, json!({"after": 42}), "after"),
    ] {
        let target = target(topic, &options);
        broker.get(&target).refused(400, "invalid_parameter", naming);
        assert_eq!(broker.try_socket(&target, &[]).err(), Some(400));
        let answer = socket.call(with(options, json!({"op": "feed", "id": 1, "topic": topic})));
        assert_contains(&answer.to_string(), &["invalid_parameter", naming]);
    }
    let reply = broker.call("GET", "/feed?topic=fx", &[("Last-Event-ID", "42")], b"");
    reply.refused(400, "invalid_parameter", "Last-Event-ID");
    assert_eq!(broker.metric("millrace_feeds"), 0);
}
