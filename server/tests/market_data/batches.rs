//! `batches=true`.

use crate::*;

#[test]
fn every_event_but_the_last_that_a_reader_gets_of_a_batch_says_that_more_follow() {
    let mut broker = merging().start();
    let (mut all, _) = open(&broker, json!({"topic": "fx", "batches": true}));
    let (mut some, _) =
        open(&broker, json!({"topic": "fx", "batches": true, "subjects": ["A", "B"]}));
    let (mut unmarked, _) = open(&broker, json!({"topic": "fx"}));
    let start = broker.publish("fx", &quote("A", json!(0)));
    let batch = ["A", "B", "C"].map(|subject| quote(subject, json!(1)));
    broker.publish_batch("fx", batch.clone());
    let answer = broker
        .socket("/ws")
        .call(json!({"op": "publish", "id": 1, "topic": "fx", "events": batch}));
    assert_eq!(answer["count"], 3, "{answer}");
    let marks = json!([null, true, true, null, true, true, null]);
    assert_eq!(each("emmore", &events(&mut all, 7)), marks);
    assert_eq!(each("emmore", &events(&mut some, 5)), json!([null, true, null, true, null]));
    assert_eq!(each("emmore", &events(&mut unmarked, 7)), json!(vec![Value::Null; 7]));

    broker.restart();
    let (_, recovered) =
        open(&broker, json!({"topic": "fx", "batches": true, "after": start["cursor"]}));
    assert_eq!(each("emmore", &recovered), json!(marks.as_array().unwrap()[1..]));
}

#[test]
fn a_conflated_reader_never_ends_a_batch_with_one_side_ahead_of_the_other() {
    let broker = merging().start();
    let (mut socket, _) = open(&broker, json!({"topic": "m", "batches": true, "interval": 2}));
    let subjects = Vec::from_iter((0..400).map(|n| format!("s{n}")));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            (1..=60).for_each(|n| {
                _ = broker.publish_batch("m", subjects.iter().map(|it| quote(it, json!({"n": n}))))
            })
        });
        let (mut held, mut newest) = (BTreeMap::new(), json!(0));
        while newest != 60 {
            let event = event_of(socket.json());
            held.insert(text(&event["subject"]).to_owned(), event["data"]["n"].clone());
            if event["emmore"] != true {
                newest = event["data"]["n"].clone();
                assert!(held.len() == 400 && held.values().all(|n| *n == newest), "{held:?}");
            }
        }
    });
}
