//! An event is the same CloudEvent on every transport.

use std::time::{Duration, SystemTime};

use millrace_client::{
    AttributeListBuf, Data, Encoding, FeedOptions, Incoming, Message, SubscribeOptions,
    Value as Attribute,
};
use millrace_core::{EventBuf, Parser};
use millrace_testkit::{Value, broker, event, json, text, with};

use crate::*;

fn to_json(message: Message<'_>) -> Value {
    let event = EventBuf::from_attributes(
        &mut Parser::default(),
        message.attributes(),
        message.data(),
        usize::MAX,
    );
    event.unwrap().json().parse().unwrap()
}

#[test]
fn native_events_reach_json_readers_also_after_a_restart() {
    let mut broker = broker!();
    broker.subscribe("reader", "fx", "BROADCAST");
    let (mut sse, mut client) = (broker.feed("fx"), connect(&broker));
    let (plain, of_text) = (
        template(),
        template().content_type("text/plain").attribute("venue", Attribute::Integer(-3)),
    );
    let own = AttributeListBuf::from_iter([("urgent", Attribute::Boolean(true))]);
    let time = SystemTime::UNIX_EPOCH + Duration::new(1_769_851_800, 5);
    for event in [
        plain.event(Data::bytes(&[0, 0xff, 7])).id("q-007").subject("é \"x\"").time(time),
        plain.event(Data::json("{ \"px\": 1.10,\n \"id\": 123456789012345678901 }")).id("2"),
        of_text.event(Data::text("a\n\"b\"\0")).id("3").attributes(&own),
        plain.event(Data::NONE).id("4"),
    ] {
        client.publish("fx", event).unwrap();
    }
    assert_stored(&mut client);
    let expected = [
        with(
            event("q-007"),
            json!({"subject": "é \"x\"", "time": "2026-01-31T09:30:00.000000005Z", "data_base64": "AP8H"}),
        ),
        with(event(2), r#"{"data":{"px":1.10,"id":123456789012345678901}}"#.parse().unwrap()),
        with(
            event(3),
            json!({"datacontenttype": "text/plain", "venue": -3, "urgent": true, "data": "a\n\"b\"\0"}),
        ),
        event(4),
    ];
    assert_eq!(sse.values(4), expected);
    broker.kill();
    broker.restart();
    let polled = broker.get("/events/poll?clientId=reader&max=4&timeoutMs=10000");
    assert!(
        polled.text.contains(r#""data":{"px":1.10,"id":123456789012345678901}"#),
        "{}",
        polled.text
    );
    assert_eq!(
        Vec::from_iter(polled.json().as_array().unwrap().iter().map(|it| it["event"].clone())),
        expected
    );
}

#[test]
fn json_events_reach_native_readers_with_the_same_offsets_and_cursors() {
    let broker = broker!();
    let mut client = connect(&broker);
    open_feed(&mut client, FeedOptions::new("fx"));
    let sent = [
        with(
            event("a1b2c3d4-0001"),
            json!({"time": "2026-01-31T09:30:00.250Z", "subject": "s", "data": {"a": [1, null]}}),
        ),
        with(
            event("x"),
            json!({"time": "2026-01-31T10:30:00+01:00", "traceparent": "t", "n": 1, "data_base64": "AAEC"}),
        ),
        with(event(3), json!({"datacontenttype": "text/csv", "data": "a,\"b\"\n"})),
        with(event(4), json!({"one": "x".repeat(60_000), "two": "y".repeat(60_000), "data": null})),
        with(event(5), json!({"data": "z".repeat(900_000)})),
    ];
    let receipts = sent.each_ref().map(|event| broker.publish("fx", event));
    let received = receive(&mut client, sent.len());
    for ((message, sent), receipt) in received.iter().map(|it| it.view()).zip(&sent).zip(&receipts)
    {
        assert_eq!(to_json(message), *sent);
        assert_eq!((message.topic(), &json!(message.offset())), ("fx", &receipt["offset"]));
        assert_eq!(message.cursor().unwrap().to_string(), text(&receipt["cursor"]));
    }
    assert_eq!(received[1].data(), Data { encoding: Encoding::Bytes, bytes: &[0, 1, 2] });
    let after = received[2].view().cursor().map(|it| it.to_string());
    assert_eq!(
        ids(&open_feed(&mut client, FeedOptions { after, ..FeedOptions::new("fx") }).1),
        ["4", "5"]
    );
}

#[test]
fn filters_snapshots_and_dead_letters_work_on_binary_events() {
    let broker = broker!();
    let mut client = connect(&broker);
    let options = SubscribeOptions {
        filter: Some("venue = 'b'".into()),
        ..SubscribeOptions::new("worker", "fx")
    };
    client.subscribe(options).unwrap();
    poll_until(&mut client, |_, incoming| matches!(incoming, Incoming::Subscribed(_, Ok(()))));
    for (id, venue) in [("1", "a"), ("2", "b"), ("3", "a")] {
        let template = template().attribute("venue", Attribute::Text(venue));
        client.publish("fx", template.event(Data::bytes(&[0xff])).id(id).subject(venue)).unwrap();
    }
    poll_until(&mut client, |sender, incoming| {
        if let Incoming::Delivery(_, tag, message) = &incoming {
            assert_eq!((message.id(), message.attempt()), ("2", 1));
            sender.nack(*tag, millrace_client::Nack::Reject).unwrap();
        }
        matches!(incoming, Incoming::Answer(_, Ok(_)))
    });
    assert_eq!(
        ids(&open_feed(&mut client, FeedOptions { snapshot: true, ..FeedOptions::new("fx") }).1),
        ["2", "3"]
    );
    millrace_testkit::eventually("it is a dead letter", || {
        broker.admin.get("/admin/dlq/browse?topic=fx").json() == json!(["2"])
    });
    broker.admin.post("/admin/dlq/replay?topic=fx", "").expect(200);
    let expected = with(event(2), json!({"venue": "b", "subject": "b", "data_base64": "/w=="}));
    assert_eq!(to_json(receive(&mut client, 1)[0].view()), expected);
}

#[test]
fn readers_on_ws_get_their_own_feed_ids_on_shared_events() {
    let broker = broker!("millrace.shards=1");
    let mut readers = [1, -5, 1, 123_456].map(|id| (id, broker.socket("/ws")));
    for (id, socket) in &mut readers {
        socket.send(json!({"op": "feed", "id": id, "topic": "fx"}));
        while socket.json()["op"] != "live" {}
    }
    broker.publish_batch("fx", [event(1), with(event(2), json!({"data": "x".repeat(70_000)}))]);
    let all = readers.map(|(id, mut socket)| {
        let mut messages = socket.values(2);
        messages.iter_mut().for_each(|message| assert_eq!(message["feed"].take(), id));
        messages
    });
    assert!(all.iter().all(|messages| *messages == all[0]) && all[0][0]["event"] == event(1));
}

#[test]
fn more_names_than_a_table_holds_pass_in_both_directions() {
    const EVENTS: usize = 70_000;
    let broker = broker!("millrace.shards=1", "millrace.wal.sync=1s");
    let (mut client, template) = (connect(&broker), template());
    open_feed(&mut client, FeedOptions::new("fx"));
    let (mut sent, mut received) = (0, 0);
    while received < EVENTS {
        while sent < EVENTS
            && client.publish("fx", template.event(Data::NONE).subject(&format!("s{sent}"))).is_ok()
        {
            sent += 1;
        }
        poll_until(&mut client, |_, incoming| {
            if let Incoming::Event(_, _, message) = incoming {
                assert_eq!(message.subject(), Some(&*format!("s{received}")));
                received += 1;
            }
            true
        });
    }
}
