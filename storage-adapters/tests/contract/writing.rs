//! Writes, and the topics that they create.

use std::collections::HashMap;

use millrace_storage_adapters::ErrorKind;

use crate::harness::Target;
use crate::support::{FROM_START, event_of_size, event_with, events, id_of, options};

pub(crate) fn events_come_back_unchanged_from_where_they_were_stored(target: &Target) {
    let (mut driver, _guard) = target.start();
    let members = [
        "",
        r#","subject":"EUR/€","data":{"id":9007199254740993,"q":1.10,"big":1e999}"#,
        r#","data":null,"count":7,"flag":true"#,
        r#","datacontenttype":"image/png","data_base64":"AP8A""#,
        r#","subject":"gone","emdelete":true"#,
    ];
    let written: Vec<_> = members.iter().enumerate().map(|(id, it)| event_with(id, it)).collect();
    let topic = "fx/EUR é.v1";
    let offsets = driver.write(topic, written.clone());

    let tail = driver.tail(topic, FROM_START);
    let received = driver.read(tail, written.len());
    received.assert_has(0..written.len());
    for (event, backend_offset) in &received.events {
        assert_eq!(
            (event.view().json(), backend_offset),
            (written[id_of(event)].view().json(), &offsets[id_of(event)])
        );
    }
}

pub(crate) fn each_key_keeps_its_order_across_writes(target: &Target) {
    const WRITES: usize = 30;
    const EACH: usize = 4;
    let (mut driver, _guard) = target.start();
    // Key 0 stands for none, and a partition key overrides the subject.
    let key_of = |id| id % 7;
    let event = |id| match key_of(id) {
        0 => event_with(id, ""),
        1 => event_with(id, &format!(r#","partitionkey":"p","subject":"s{id}""#)),
        key => event_with(id, &format!(r#","subject":"s{key}""#)),
    };
    let batch = |write| (write * EACH..).take(EACH).map(event).collect();
    let writes: Vec<_> = (0..WRITES).map(|write| driver.produce("t", batch(write))).collect();
    let offsets = writes.into_iter().flat_map(|write| driver.results(write));

    let mut last_offsets = HashMap::new();
    for (id, backend_offset) in offsets.map(Result::unwrap).enumerate() {
        if let Some(last) = last_offsets.insert(key_of(id), backend_offset) {
            assert!(
                last.partition == backend_offset.partition && last.offset < backend_offset.offset,
                "event {id}"
            );
        }
    }
    let tail = driver.tail("t", FROM_START);
    let received = driver.read(tail, WRITES * EACH);
    received.assert_has(0..WRITES * EACH);
    let mut last_ids = HashMap::new();
    for id in received.events.iter().map(|(event, _)| id_of(event)) {
        assert!(last_ids.insert(key_of(id), id) < Some(id), "event {id}");
    }
}

pub(crate) fn an_oversized_event_fails_alone(target: &Target) {
    let (mut driver, _guard) = target.start();
    let sizes = [10, 4 << 20, 10];
    let written = sizes.iter().enumerate().map(|(id, size)| event_of_size(id, *size));
    let results = driver.try_write("t", written.collect());
    let kinds: Vec<_> = results.iter().map(|it| it.as_ref().err().map(|it| it.kind)).collect();
    assert_eq!(kinds, [None, Some(ErrorKind::TooLarge), None], "{results:?}");

    let tail = driver.tail("t", FROM_START);
    assert_eq!(driver.read(tail, 2).ids(), [0, 2]);
}

pub(crate) fn a_topic_without_a_legal_name_is_invalid(target: &Target) {
    let (mut driver, _guard) = target.start();
    let topic = "é".repeat(100);
    for result in driver.try_write(&topic, events(0..2)) {
        assert_eq!(result.unwrap_err().kind, ErrorKind::Invalid);
    }
    let tail = driver.tail(&topic, FROM_START);
    driver.catch_up(tail).assert_has(0..0);
}

pub(crate) fn the_list_has_the_topics_of_the_namespace(target: &Target) {
    let (mut driver, _guard) = target.start();
    target.connect(&options()).write("theirs", events(0..1));
    driver.write("orders", events(0..1));
    driver.write("fx/EUR", events(0..1));
    // Reading makes some servers create topics of their own.
    let tail = driver.tail("orders", FROM_START);
    driver.read(tail, 1);
    assert_eq!(driver.topics(), ["fx/EUR", "orders"]);
}
