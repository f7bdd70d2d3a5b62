//! `fields` and `delta`.

use crate::*;

#[test]
fn fields_leave_out_other_members_and_the_events_that_have_none_of_them() {
    let broker = merging().start();
    for topic in ["fx", "m"] {
        broker.publish_batch(
            topic,
            [quote("A", json!({"bid": 1, "size": 2})), quote("B", json!({"size": 3}))],
        );
        assert_eq!(
            snapshot(&broker, &format!("topic={topic}&fields=bid,ask")),
            json!({"A": {"bid": 1}})
        );
        let (mut socket, first) =
            open(&broker, json!({"topic": topic, "snapshot": true, "fields": ["bid", "ask"]}));
        assert_eq!(each("data", &first), json!([{"bid": 1}]));
        let mut stream = broker.sse(&format!("/feed?topic={topic}&fields=bid,%20ask"));
        assert_eq!(stream.event().name.as_deref(), Some("live"));
        let mut bare = broker.socket(&format!("/feed?topic={topic}&fields=bid,ask"));

        let gone = with(event(1), json!({"subject": "A", "emdelete": true}));
        broker.publish_batch(
            topic,
            [
                quote("A", json!({"size": 4})),
                quote("A", json!({"ask": {"size": 5}, "size": 6})),
                gone,
            ],
        );
        for received in [events(&mut socket, 2), stream.values(2), bare.values(2)] {
            assert_eq!(
                [each("data", &received), each("emdelete", &received)],
                [json!([{"ask": {"size": 5}}, null]), json!([null, true])]
            );
        }
    }
    broker.get("/feed?topic=fx&fields=,").expect(400);
}

#[test]
fn a_delta_is_what_has_changed_since_the_last_event_that_this_reader_was_sent() {
    let broker = merging().start();
    let publish = |data| broker.publish("fx", &quote("A", data));
    publish(json!({"bid": 1, "ask": 2, "book": {"a": 1, "b": 2}}));
    let (mut early, first) = open(&broker, json!({"topic": "fx", "snapshot": true, "delta": true}));
    assert_eq!(each("emreplace", &first), json!([true]));
    let (mut late, _) = open(&broker, json!({"topic": "fx", "delta": true}));

    let states = [
        json!({"bid": 3, "ask": 2, "book": {"a": 1}}),
        json!({"bid": 3, "book": {"a": 1}}),
        json!({"bid": null}),
        json!(7),
        json!({"bid": 4}),
    ];
    states.iter().for_each(|state| _ = publish(state.clone()));
    let rest = [json!({"ask": null}), json!({"bid": null}), json!(7), json!({"bid": 4})];
    for (reader, first, is_whole) in [
        (&mut early, json!({"bid": 3, "book": {"b": null}}), json!(null)),
        (&mut late, states[0].clone(), json!(true)),
    ] {
        let received = events(reader, 5);
        assert_eq!(each("data", &received), json!([&[first][..], &rest].concat()));
        // A merge patch cannot set a member to null, nor follow what is no object.
        assert_eq!(each("emreplace", &received), json!([is_whole, null, true, true, true]));
    }
}

#[test]
fn a_conflated_delta_covers_the_events_that_were_left_out() {
    let broker = merging().start();
    broker.publish("m", &quote("A", json!({"bid": 1, "ask": 2, "size": 3})));
    let (mut socket, _) =
        open(&broker, json!({"topic": "m", "snapshot": true, "delta": true, "interval": 50}));
    broker.publish_batch(
        "m",
        [json!({"bid": 4, "size": 9}), json!({"ask": null}), json!({"size": 3})]
            .map(|data| quote("A", data)),
    );
    assert_eq!(each("data", &events(&mut socket, 1)), json!([{"bid": 4, "ask": null}]));
}
