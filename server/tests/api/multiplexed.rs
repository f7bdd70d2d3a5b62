//! `/ws`: publishing, feeds and subscriptions on one WebSocket.

use millrace_testkit::tungstenite::Message;
use millrace_testkit::{Socket, Value, broker, event, json, text, with};

use crate::{SPLIT_TOPICS, assert_numbered, event_of_size, numbered, split_broker};

fn publish(topic: &str, event: Value) -> Value {
    json!({"op": "publish", "topic": topic, "event": event})
}

#[track_caller]
fn open_feed(socket: &mut Socket, id: i64, topic: &str) {
    assert_eq!(
        socket.call(json!({"op": "feed", "id": id, "topic": topic})),
        json!({"op": "ok", "id": id})
    );
    let live = socket.json();
    assert_eq!(live, json!({"op": "live", "feed": id, "cursor": text(&live["cursor"])}));
}

#[track_caller]
fn assert_error(answer: &Value, id: Option<i64>, code: &str, naming: &str) {
    let found = (text(&answer["op"]), answer["id"].as_i64(), text(&answer["code"]));
    assert_eq!(found, ("error", id, code), "{answer}");
    assert!(text(&answer["error"]).contains(naming), "{answer} does not name {naming}");
}

#[test]
fn pipelined_publishes_keep_their_order_in_each_topic() {
    const COUNT: usize = 400;
    let broker = split_broker();
    let mut socket = broker.socket("/ws");
    for id in 0..COUNT {
        socket.send(with(publish(SPLIT_TOPICS[id % 2], event(id)), json!({"id": id})));
    }
    let mut answers = socket.values(COUNT);
    answers.sort_by_key(|answer| answer["id"].as_u64());
    for (id, answer) in answers.iter().enumerate() {
        assert_eq!(
            *answer,
            json!({"op": "ok", "id": id, "offset": id / 2 + 1, "cursor": text(&answer["cursor"])})
        );
    }
}

#[test]
fn without_an_id_only_errors_are_answered() {
    let broker = broker!();
    let mut socket = broker.socket("/ws");
    socket.send(publish("t", event(1)));
    assert_error(&socket.call(publish("t", json!({}))), None, "invalid_event", "specversion");
    let answer = socket.call(with(publish("t", event(2)), json!({"id": -7})));
    assert_eq!((&answer["id"], &answer["offset"]), (&json!(-7), &json!(2)));
}

#[test]
fn feeds_carry_their_id_until_they_are_cancelled() {
    let broker = broker!();
    let mut socket = broker.socket("/ws");
    open_feed(&mut socket, 1, "t");
    open_feed(&mut socket, 2, "t");
    let publish = |offset: u64| {
        let cursor = &broker.publish("t", &event(offset))["cursor"];
        json!({"op": "event", "topic": "t", "offset": offset, "cursor": cursor, "event": event(offset)})
    };
    let expected = publish(1);
    let mut messages = socket.values(2);
    messages.sort_by_key(|message| message["feed"].as_i64());
    assert_eq!(messages, [1, 2].map(|feed| with(expected.clone(), json!({"feed": feed}))));

    assert_error(
        &socket.call(json!({"op": "feed", "id": 2, "topic": "u"})),
        Some(2),
        "conflict",
        "id",
    );
    let cancel = json!({"op": "cancel", "id": 3, "feed": 1});
    assert_eq!(socket.call(&cancel), json!({"op": "ok", "id": 3}));
    let expected = publish(2);
    assert_eq!(socket.json(), with(expected, json!({"feed": 2})));
    assert_error(&socket.call(&cancel), Some(3), "unknown_feed", "feed");
    open_feed(&mut socket, 1, "u");
}

#[test]
fn a_subscription_delivers_on_the_socket_that_made_it() {
    let broker = broker!();
    broker.publish_batch("t", numbered(1..=3));
    let mut socket = broker.socket("/ws");
    let answer = socket.call(
        json!({"op": "subscribe", "id": 1, "clientId": "c", "topic": "t", "mode": "BROADCAST"}),
    );
    assert_eq!(
        answer,
        json!({"op": "ok", "id": 1, "subscriptionId": text(&answer["subscriptionId"]), "instanceUrl": ""})
    );

    let deliveries = socket.values(3);
    assert_numbered(&deliveries, 1..=3);
    let [first, second, third] = [0, 1, 2].map(|index| &deliveries[index]["deliveryId"]);
    let expected = json!({"op": "delivery", "deliveryId": third, "topic": "t", "offset": 3, "attempt": 1, "event": event(3)});
    assert_eq!(deliveries[2], expected);

    let acked = socket.call(json!({"op": "ack", "id": 2, "deliveryIds": [first, second]}));
    assert_eq!(acked, json!({"op": "ok", "id": 2, "count": 2}));
    let again = socket.call(json!({"op": "ack", "id": 3, "deliveryId": first}));
    assert_error(&again, Some(3), "unknown_delivery", "deliveryId");
    assert_eq!(
        socket.call(json!({"op": "nack", "deliveryId": third})),
        with(expected, json!({"attempt": 2}))
    );

    let left = socket.call(json!({"op": "unsubscribe", "id": 4, "clientId": "c", "topic": "t"}));
    assert_eq!(left, json!({"op": "ok", "id": 4, "removed": true}));
    broker.await_metric("millrace_subscriptions", 0);
}

#[test]
fn a_bad_message_is_refused_and_leaves_the_socket_open() {
    let broker = broker!("millrace.message.size.max=1000");
    let mut socket = broker.socket("/ws");
    let large: Value = event_of_size(1001).parse().unwrap();
    for (message, code, naming) in [
        (json!({}), "invalid_parameter", "op"),
        (json!({"op": "dance"}), "invalid_parameter", "op"),
        (json!({"op": "publish", "event": event(1)}), "invalid_parameter", "topic"),
        (json!({"op": "publish", "topic": "t"}), "invalid_parameter", "event"),
        (publish("t", large), "too_large", "millrace.message.size.max"),
        (json!({"op": "subscribe", "clientId": "c", "topic": "t"}), "invalid_parameter", "mode"),
        (json!({"op": "cancel"}), "invalid_parameter", "feed"),
    ] {
        assert_error(&socket.call(with(message, json!({"id": 9}))), Some(9), code, naming);
    }
    for (message, code, naming) in [
        (Message::text("{"), "invalid_json", "JSON"),
        (Message::text("[]"), "invalid_parameter", "object"),
        (Message::text(r#"{"op":"feed","topic":"t"}"#), "invalid_parameter", "id"),
        (Message::text(r#"{"op":"feed","topic":"t","id":"1"}"#), "invalid_parameter", "id"),
        (Message::binary("{}"), "invalid_parameter", "text"),
    ] {
        socket.inner.send(message).unwrap();
        assert_error(&socket.json(), None, code, naming);
    }
    assert_eq!(socket.call(with(publish("t", event(1)), json!({"id": 1})))["offset"], 1);
}

#[test]
fn the_limit_on_client_ids_holds_for_subscribes_that_are_pipelined() {
    let broker = broker!();
    let mut socket = broker.socket("/ws");
    for id in 0..1100 {
        socket.send(json!({"op": "subscribe", "id": id, "clientId": format!("c{id}"), "topic": "t", "mode": "BROADCAST"}));
    }
    assert_eq!(socket.values(1100).iter().filter(|answer| answer["op"] == "ok").count(), 1024);
}
