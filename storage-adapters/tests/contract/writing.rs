//! Writes, and the topics that they create.

use std::collections::HashMap;

use millrace_storage_adapters::FaultKind;

use crate::harness::Subject;
use crate::support::{FROM_START, common, event_of_size, event_with, events, id_of};

pub(crate) fn events_come_back_unchanged_from_where_they_were_stored(subject: &Subject) {
    let (mut driver, _turn) = subject.start();
    let members = [
        "",
        r#","subject":"EUR/€","data":{"id":9007199254740993,"q":1.10,"big":1e999}"#,
        r#","data":null,"count":7,"flag":true"#,
        r#","datacontenttype":"image/png","data_base64":"AP8A""#,
        r#","subject":"gone","emdelete":true"#,
    ];
    let written: Vec<_> = members.iter().enumerate().map(|(id, it)| event_with(id, it)).collect();
    let topic = "fx/EUR é.v1";
    let origins = driver.write(topic, written.clone());

    let tail = driver.tail(topic, FROM_START);
    let seen = driver.read(tail, written.len());
    seen.assert_has(0..written.len());
    for (event, origin) in &seen.events {
        assert_eq!((event.json(), origin), (written[id_of(event)].json(), &origins[id_of(event)]));
    }
}

pub(crate) fn each_key_keeps_its_order_across_writes(subject: &Subject) {
    const WRITES: usize = 30;
    const EACH: usize = 4;
    let (mut driver, _turn) = subject.start();
    // Key 0 stands for none, and a partition key overrides the subject.
    let key_of = |id| id % 7;
    let event = |id| match key_of(id) {
        0 => event_with(id, ""),
        1 => event_with(id, &format!(r#","partitionkey":"p","subject":"s{id}""#)),
        key => event_with(id, &format!(r#","subject":"s{key}""#)),
    };
    let batch = |write| (write * EACH..).take(EACH).map(event).collect();
    let writes: Vec<_> = (0..WRITES).map(|write| driver.produce("t", batch(write))).collect();
    let origins = writes.into_iter().flat_map(|write| driver.outcomes(write));

    let mut last_origins = HashMap::new();
    for (id, origin) in origins.map(Result::unwrap).enumerate() {
        if let Some(last) = last_origins.insert(key_of(id), origin) {
            assert!(
                last.partition == origin.partition && last.offset < origin.offset,
                "event {id}"
            );
        }
    }
    let tail = driver.tail("t", FROM_START);
    let seen = driver.read(tail, WRITES * EACH);
    seen.assert_has(0..WRITES * EACH);
    let mut last_ids = HashMap::new();
    for id in seen.events.iter().map(|(event, _)| id_of(event)) {
        assert!(last_ids.insert(key_of(id), id) < Some(id), "event {id}");
    }
}

pub(crate) fn an_oversized_event_fails_alone(subject: &Subject) {
    let (mut driver, _turn) = subject.start();
    let sizes = [10, 4 << 20, 10];
    let written = sizes.iter().enumerate().map(|(id, size)| event_of_size(id, *size));
    let outcomes = driver.try_write("t", written.collect());
    let kinds: Vec<_> = outcomes.iter().map(|it| it.as_ref().err().map(|it| it.kind)).collect();
    assert_eq!(kinds, [None, Some(FaultKind::TooLarge), None], "{outcomes:?}");

    let tail = driver.tail("t", FROM_START);
    assert_eq!(driver.read(tail, 2).ids(), [0, 2]);
}

pub(crate) fn a_topic_without_a_legal_name_is_invalid(subject: &Subject) {
    let (mut driver, _turn) = subject.start();
    let topic = "é".repeat(100);
    for outcome in driver.try_write(&topic, events(0..2)) {
        assert_eq!(outcome.unwrap_err().kind, FaultKind::Invalid);
    }
    let tail = driver.tail(&topic, FROM_START);
    driver.catch_up(tail).assert_has(0..0);
}

pub(crate) fn the_list_has_the_topics_of_the_namespace(subject: &Subject) {
    let (mut driver, _turn) = subject.start();
    subject.connect(&common()).write("theirs", events(0..1));
    driver.write("orders", events(0..1));
    driver.write("fx/EUR", events(0..1));
    // Reading makes some servers create topics of their own.
    let tail = driver.tail("orders", FROM_START);
    driver.read(tail, 1);
    assert_eq!(driver.topics(), ["fx/EUR", "orders"]);
}
