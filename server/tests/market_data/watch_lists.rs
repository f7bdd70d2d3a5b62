//! `subjects` and `update`.

use crate::*;

fn update(socket: &mut Socket, change: Value) -> Value {
    socket.call(with(json!({"op": "update", "id": 2, "feed": 1}), change))
}

#[test]
fn an_added_subject_starts_with_its_snapshot_and_a_removed_one_ends_at_the_answer() {
    let broker = merging().start();
    let publish = |n: u64| {
        broker.publish_batch("fx", ["A", "B", "C/1"].map(|subject| quote(subject, json!(n))))
    };
    publish(1);
    assert_eq!(snapshot(&broker, "topic=fx&subjects=A,C/*"), json!({"A": 1, "C/1": 1}));
    let (mut socket, first) =
        open(&broker, json!({"topic": "fx", "snapshot": true, "subjects": ["A", "B"]}));
    assert_eq!(each("subject", &first), json!(["A", "B"]));
    assert_eq!(
        update(&mut socket, json!({"add": ["A", "C/*"], "remove": ["B"]})),
        json!({"op": "ok", "id": 2})
    );
    assert_eq!(each("subject", &until_live(&mut socket)), json!(["C/1"]));
    publish(2);
    assert_eq!(each("subject", &events(&mut socket, 2)), json!(["A", "C/1"]));

    assert_eq!(update(&mut socket, json!({"interval": 3_600_000, "remove": ["C/*"]}))["op"], "ok");
    publish(3);
    assert_eq!(each("data", &events(&mut socket, 1)), json!([3]));
    (4..7).for_each(|n| _ = publish(n));
    assert_eq!(update(&mut socket, json!({"interval": 0}))["op"], "ok");
    assert_eq!(each("data", &events(&mut socket, 1)), json!([6]));
}

#[test]
fn the_other_subjects_have_no_gap_and_no_repeat_while_the_list_is_edited() {
    let broker = merging().start();
    let (mut socket, _) =
        open(&broker, json!({"topic": "fx", "snapshot": true, "subjects": ["A"]}));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            (0..300).for_each(|n| {
                _ = broker.publish_batch("fx", ["A", "B"].map(|it| quote(it, json!(n))))
            })
        });
        let mut next = 0;
        while next < 300 {
            let message = socket.json();
            assert!(["ok", "live", "event"].contains(&text(&message["op"])), "{message}");
            if message["event"]["subject"] == "A" {
                assert_eq!(message["event"]["data"], next);
                socket.send(json!({"op": "update", "feed": 1, ["add", "remove"][next % 2]: ["B"]}));
                next += 1;
            }
        }
    });
}

#[test]
fn a_list_has_up_to_a_hundred_thousand_entries_and_a_refused_update_changes_nothing() {
    let broker = merging().start();
    broker.publish_batch("fx", ["s0", "s99999", "s100000"].map(|subject| quote(subject, json!(1))));
    let names = |count| Vec::from_iter((0..count).map(|n| format!("s{n}")));
    let (mut socket, first) =
        open(&broker, json!({"topic": "fx", "snapshot": true, "subjects": names(100_000)}));
    assert_eq!(each("subject", &first), json!(["s0", "s99999"]));
    let mistakes = [
        (json!({"add": ["s100000", "x"], "remove": ["s0"]}), "100000"),
        (json!({"add": ["s0"], "remove": ["s0"]}), "both"),
        (json!({"remove": ["s0", "a/>/b"]}), "remove"),
        (json!({"add": [1]}), "add"),
        (json!({}), "add, remove or interval"),
        (json!({"feed": 9, "add": ["x"]}), "feed"),
    ];
    for (change, word) in mistakes {
        let answer = update(&mut socket, change);
        assert!(
            answer["error"].as_str().is_some_and(|error| error.contains(word)),
            "{word}: {answer}"
        );
    }
    broker.publish_batch("fx", ["s100000", "s0"].map(|subject| quote(subject, json!(2))));
    assert_eq!(each("subject", &events(&mut socket, 1)), json!(["s0"]));
    assert_eq!(
        socket.call(json!({"op": "feed", "id": 3, "topic": "fx", "subjects": names(100_001)}))["op"],
        "error"
    );

    let (mut plain, _) = open(&broker, json!({"topic": "fx"}));
    assert!(text(&update(&mut plain, json!({"add": ["x"]}))["error"]).contains("subjects"));
}
