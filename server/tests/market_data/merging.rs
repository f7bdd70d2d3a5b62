//! `snapshot = "merge"`.

use crate::*;

#[test]
fn snapshots_and_conflated_feeds_get_the_state_and_other_readers_the_patches() {
    let broker = merging().start();
    broker.subscribe("c", "m", "BROADCAST");
    let (mut plain, _) = open(&broker, json!({"topic": "m"}));
    let (mut conflated, _) = open(&broker, json!({"topic": "m", "conflate": true}));
    let (mut timed, _) = open(&broker, json!({"topic": "m", "interval": 10}));
    let steps = [
        (
            json!({"bid": 1, "book": {"a": 1, "b": [1]}}),
            json!({"bid": 1, "book": {"a": 1, "b": [1]}}),
        ),
        (
            json!({"ask": 2, "book": {"a": null, "b": [null]}}),
            json!({"bid": 1, "ask": 2, "book": {"b": [null]}}),
        ),
        (json!({"bid": null, "book": 3}), json!({"ask": 2, "book": 3})),
    ];
    for (patch, state) in steps {
        let published = quote("A", patch);
        broker.publish("m", &published);
        assert_eq!(events(&mut plain, 1), std::slice::from_ref(&published));
        assert_eq!(broker.take("c", 1)[0]["event"], published);
        let whole = with(published, json!({"data": state, "emreplace": true}));
        assert_eq!(
            [events(&mut conflated, 1), events(&mut timed, 1)].concat(),
            [whole.clone(), whole]
        );
        assert_eq!(snapshot(&broker, "topic=m"), json!({"A": state}));
    }
    broker.publish("m", &with(quote("A", json!({"x": 1})), json!({"emretain": false})));
    assert_eq!(snapshot(&broker, "topic=m"), json!({"A": {"ask": 2, "book": 3}}));
    broker.publish("m", &with(quote("A", json!({"new": 1})), json!({"emreplace": true})));
    assert_eq!(snapshot(&broker, "topic=m"), json!({"A": {"new": 1}}));
    broker.publish("m", &with(event(1), json!({"subject": "A", "emdelete": true})));
    assert_eq!(snapshot(&broker, "topic=m"), json!({}));
    broker.publish("m", &quote("A", json!({"again": 1})));
    assert_eq!(snapshot(&broker, "topic=m"), json!({"A": {"again": 1}}));
}

#[test]
fn digits_and_escapes_stay_as_they_were_sent_in_either_mode_of_publishing() {
    let broker = merging().start();
    let head = r#""specversion":"1.0","id":"1","source":"/","type":"t","subject":"A""#;
    broker.publish("m", &format!(r#"{{{head},"data": {{ "bid": 1.10, "\u0061sk": 1E+2, "n": 18446744073709551616123 }}}}"#));
    let headers = [
        ("ce-specversion", "1.0"),
        ("ce-id", "2"),
        ("ce-source", "/"),
        ("ce-type", "t"),
        ("ce-subject", "A"),
        ("content-type", "application/json"),
    ];
    broker
        .call("POST", "/events/publish?topic=m", &headers, b"{\n  \"ask\": 2.50\n}\n")
        .expect(202);
    let text = broker.get("/snapshot?topic=m").expect(200).text;
    assert!(text.contains(r#"{"bid":1.10,"\u0061sk":2.50,"n":18446744073709551616123}"#), "{text}");
}

#[test]
fn what_cannot_be_merged_is_refused_with_its_whole_batch() {
    let broker = merging().set("millrace.message.size.max=8KiB").start();
    for data in [json!(1), json!([1]), json!("text"), json!(null)] {
        let batch = json!([quote("A", json!({"a": 1})), quote("A", data)]);
        broker.post("/events/publish-batch?topic=m", batch).refused(400, "invalid_event", "object");
    }
    let large = |name: &str| quote("A", json!({name: "x".repeat(3000)}));
    broker.publish_batch("m", [large("a"), large("b"), large("a")]);
    broker.post("/events/publish?topic=m", large("c")).expect(413);
    broker.publish_batch("m", [quote("A", json!({"a": null})), large("c")]);
    let state = snapshot(&broker, "topic=m");
    assert_eq!(Vec::from_iter(state["A"].as_object().unwrap().keys()), ["b", "c"]);
}

#[test]
fn states_outlive_retention_kills_and_a_move_to_other_logs() {
    let launcher = merging()
        .set("millrace.wal.segment.size=1MiB")
        .set("millrace.wal.retention.size=4MiB")
        .set("millrace.message.size.max=64KiB");
    let mut broker = launcher.start();
    let first =
        broker.publish_batch("m", (0..200).map(|n| quote(&format!("s{n}"), json!({"open": n}))));
    let mut expected =
        json!(BTreeMap::from_iter((0..200).map(|n| (format!("s{n}"), json!({"open": n})))));
    for round in 0..120 {
        let patch = |n: usize| {
            let field = format!("f{}", round % 3);
            expected[format!("s{n}")][&field] = round.into();
            with(
                quote(&format!("s{n}"), json!({field: round})),
                json!({"padding": "x".repeat(1000)}),
            )
        };
        broker.publish_batch("m", (round % 2..100).map(patch));
        if round % 50 == 49 {
            broker.kill();
            broker.restart();
        }
    }
    eventually("retention", || {
        let mut feed = broker.sse(&format!("/feed?topic=m&after={}", text(&first["cursor"])));
        feed.event().name.as_deref() == Some("resync")
    });
    assert_eq!(snapshot(&broker, "topic=m"), expected);
    for policy in ["", "sync = '1s'\nretention_size = '8MiB'"] {
        broker.stop();
        write_policy(&launcher, &format!("snapshot = 'merge'\n{policy}"));
        broker.restart();
        broker.publish("m", &quote("s199", json!({"policy": policy})));
        expected["s199"]["policy"] = policy.into();
        assert_eq!(snapshot(&broker, "topic=m"), expected);
    }
}

#[test]
fn a_topic_that_begins_to_merge_builds_on_its_old_snapshots() {
    let launcher = merging();
    write_policy(&launcher, "snapshot = 'last'");
    let mut broker = launcher.start();
    broker.publish_batch(
        "m",
        [quote("A", json!({"bid": 1})), quote("B", json!(2)), quote("C", json!({"bid": 3}))],
    );
    broker.stop();
    write_policy(&launcher, "snapshot = 'merge'");
    broker.restart();
    broker.publish_batch("m", ["A", "B"].map(|subject| quote(subject, json!({"ask": 4}))));
    for _ in 0..2 {
        assert_eq!(
            snapshot(&broker, "topic=m"),
            json!({"A": {"bid": 1, "ask": 4}, "B": {"ask": 4}, "C": {"bid": 3}})
        );
        broker.kill();
        broker.restart();
    }
}

#[test]
fn a_patch_for_a_state_that_was_dropped_is_refused_until_the_state_is_sent_whole() {
    let broker = merging().set("millrace.snapshot.size=1MiB").start();
    for n in 0..300 {
        broker.publish("m", &quote(&format!("s{n}"), json!({"text": "x".repeat(5000)})));
    }
    eventually("an eviction", || broker.metric("millrace_snapshots_evicted_total") > 0);
    let patch = quote("s0", json!({"bid": 1}));
    broker.post("/events/publish?topic=m", &patch).refused(409, "snapshot_incomplete", "emreplace");
    broker.publish_batch(
        "m",
        [with(patch, json!({"emreplace": true})), quote("s0", json!({"ask": 2}))],
    );
    assert_eq!(snapshot(&broker, "topic=m&subject=s0"), json!({"s0": {"bid": 1, "ask": 2}}));
}
