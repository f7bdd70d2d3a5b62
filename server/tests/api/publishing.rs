//! Structured events and batches: what is accepted, and how the rest is refused.

use millrace_testkit::{Value, broker, encode, event, json, text, with};

use crate::{
    ATTRIBUTE_HEADERS, assert_numbered, assert_untouched, event_of_size, event_text, numbered,
};

const PUBLISH: &str = "/events/publish?topic=t";
const BATCH: &str = "/events/publish-batch?topic=t";

#[test]
fn each_topic_counts_its_offsets_from_one() {
    let broker = broker!();
    for (topic, offset) in [("a", 1), ("a", 2), ("b", 1), ("a", 3)] {
        let reply =
            broker.post(&format!("/events/publish?topic={topic}"), event("same")).expect(202);
        assert_eq!(reply.header("content-type"), Some("application/json"));
        let receipt = reply.json();
        let cursor = text(&receipt["cursor"]);
        assert_eq!(receipt, json!({"status": "accepted", "offset": offset, "cursor": cursor}));
        assert_eq!(encode(cursor), cursor, "a cursor is safe in a URL");
    }
}

#[test]
fn an_invalid_attribute_is_refused_by_name() {
    let broker = broker!();
    for name in ["specversion", "id", "source", "type"] {
        let mut incomplete = event(1);
        incomplete.as_object_mut().unwrap().remove(name);
        broker.post(PUBLISH, incomplete).refused(400, "invalid_event", name);
        for wrong in [Value::Null, json!(""), json!(true)] {
            broker.post(PUBLISH, with(event(1), json!({name: wrong}))).refused(
                400,
                "invalid_event",
                name,
            );
        }
    }
    for (name, wrong) in [
        ("specversion", json!("2.0")),
        ("source", json!("line\nbreak")),
        ("subject", json!("")),
        ("subject", json!("line\nbreak")),
        ("time", json!("2026-01-31 09:30")),
        ("dataschema", json!(true)),
        ("datacontenttype", json!("json")),
        ("data_base64", json!("not base64")),
        ("$schema", json!(1)),
        ("object", json!({})),
        ("emttl", json!(-1)),
        ("emretain", json!("perhaps")),
    ] {
        broker.post(PUBLISH, with(event(1), json!({name: wrong}))).refused(
            400,
            "invalid_event",
            name,
        );
    }
    assert_untouched(&broker, "t");
}

#[test]
fn members_that_contradict_each_other_are_refused_by_name() {
    let broker = broker!();
    for (members, naming) in [
        (r#""id":"again""#, "id is given twice"),
        (r#""\u0069d":"again""#, "id is given twice"),
        (r#""subject":null,"subject":"s""#, "subject is given twice"),
        (r#""data":1,"data":2"#, "data is given twice"),
        (r#""data":1,"data_base64":"AA==""#, "data_base64"),
        (r#""datacontenttype":"text/xml","data":{}"#, "datacontenttype"),
    ] {
        broker.post(PUBLISH, event_text(members)).refused(400, "invalid_event", naming);
    }
    assert_untouched(&broker, "t");
}

#[test]
fn broken_json_is_refused() {
    let broker = broker!();
    let broken_data = ["01", "1.", "[1,]", "{'a':1}", "NaN", "tru", "\"\\x\"", "\"\t\"", "[}"]
        .map(|data| event_text(&format!(r#""data":{data}"#)));
    let broken_wholes =
        [String::new(), "{".into(), format!("{}x", event(1)), format!("{0}{0}", event(1))];
    for body in broken_data.into_iter().chain(broken_wholes) {
        broker.post(PUBLISH, body).refused(400, "invalid_json", "JSON");
    }
    let latin1: Vec<_> =
        event_text(r#""data":"é""#).chars().map(|character| character as u8).collect();
    broker.call("POST", PUBLISH, &[], &latin1).refused(400, "invalid_json", "UTF-8");
    broker.post(PUBLISH, json!([event(1)])).refused(400, "invalid_event", "object");
    assert_untouched(&broker, "t");
}

#[test]
fn an_invalid_topic_is_refused() {
    let broker = broker!();
    let too_long = format!("topic={}", "x".repeat(250));
    for query in ["", "topic=", "topic=a*", "topic=a/%3E", "topic=%00", "topic=%FF", &too_long] {
        let reply = broker.post(&format!("/events/publish?{query}"), event(1));
        reply.refused(400, "invalid_parameter", "topic");
    }
    assert_eq!(broker.metric("millrace_topics"), 0);
    assert_untouched(&broker, &"x".repeat(249));
}

#[test]
fn the_limits_inside_an_event_are_exact() {
    /// Builds members of the given size, count or depth.
    type Build = fn(usize) -> String;
    let limits: [(usize, Build); 4] = [
        (255, |bytes| format!(r#""{}":1"#, "n".repeat(bytes))),
        (65_535, |bytes| format!(r#""subject":"{}""#, "v".repeat(bytes))),
        (256, |members| (4..members).map(|n| format!(r#""x{n}":1"#)).collect::<Vec<_>>().join(",")),
        (1024, |depth| format!(r#""data":{}{}"#, "[".repeat(depth - 1), "]".repeat(depth - 1))),
    ];
    let broker = broker!();
    for (limit, build) in limits {
        broker.publish("t", &event_text(&build(limit)));
        let reply = broker.post(PUBLISH, event_text(&build(limit + 1))).expect(400);
        assert!(reply.text.contains(&limit.to_string()), "{} does not name {limit}", reply.text);
    }
}

#[test]
fn the_size_limit_is_exact_and_names_its_setting() {
    const SETTING: &str = "millrace.message.size.max";
    let broker = broker!("millrace.message.size.max=1000");
    broker.post(PUBLISH, event_of_size(1001)).refused(413, "too_large", SETTING);
    broker.post(BATCH, format!("[{}]", event_of_size(1001))).refused(413, "too_large", SETTING);
    let batch = |count| format!("[{}]", vec![event_of_size(990); count].join(","));
    broker.post(BATCH, batch(17)).refused(413, "too_large", SETTING);
    assert_untouched(&broker, "t");
    broker.publish("t", &event_of_size(1000));
    broker.post(BATCH, batch(16)).expect(202);
}

#[test]
fn a_batch_is_answered_with_its_last_event() {
    let broker = broker!();
    let mut feed = broker.feed("t");
    broker.publish("t", &event(1));
    let receipt = broker.publish_batch("t", numbered(2..=4));
    assert_numbered(&feed.values(3), 1..=3);
    assert_eq!(
        receipt,
        json!({"status": "accepted", "offset": 4, "cursor": feed.event().id, "count": 3})
    );
    assert_eq!(broker.publish_batch("t", []), json!({"status": "accepted", "count": 0}));
}

#[test]
fn a_batch_with_one_bad_event_stores_none() {
    let broker = broker!();
    let batch = json!([event(1), event(2), with(event(3), json!({"time": "noon"})), event(4)]);
    broker.post(BATCH, batch).refused(400, "invalid_event", "index 2: time");
    broker.post(BATCH, event(1)).refused(400, "invalid_event", "array");
    broker.post(BATCH, format!("[{},", event(1))).refused(400, "invalid_json", "JSON");
    assert_untouched(&broker, "t");
}

#[test]
fn either_route_takes_what_the_content_type_names() {
    let broker = broker!();
    let mut feed = broker.feed("t");
    let send = |target, content_type, body: Value| {
        let headers = [("content-type", content_type)];
        broker.call("POST", target, &headers, body.to_string().as_bytes()).expect(202).json()
    };
    let batch = json!([event(1), event(2)]);
    assert_eq!(
        send(PUBLISH, "Application/CloudEvents-Batch+JSON; charset=utf-8", batch)["count"],
        2
    );
    assert_eq!(send(BATCH, "application/cloudevents+json", event(3))["count"], 1);
    assert_eq!(send(BATCH, "application/cloudevents+json", json!([event(4)]))["count"], 1);
    assert_numbered(&feed.values(4), 1..=4);

    let receipt = broker.call("POST", BATCH, &ATTRIBUTE_HEADERS, b"[]").expect(202).json();
    assert_eq!(receipt["count"], 1);
    assert_eq!(feed.event().data, event_text(r#""data":[]"#));
}

#[test]
fn a_format_that_is_not_json_gets_415() {
    let broker = broker!();
    for (target, format) in [
        (PUBLISH, "application/cloudevents+avro"),
        (BATCH, "application/cloudevents-batch+protobuf"),
        ("/events/request?topic=t", "application/cloudevents+xml"),
    ] {
        let reply = broker.call("POST", target, &[("content-type", format)], b"<event/>");
        reply.refused(415, "unsupported_media_type", "application/cloudevents+json");
    }
    assert_untouched(&broker, "t");
}

#[test]
fn an_event_in_the_charset_that_it_names_comes_out_in_utf_8() {
    let (broker, event) = (broker!(), event_text(r#""data":"é""#));
    let mut feed = broker.feed("t");
    for (charset, body) in [
        ("ISO-8859-1", Vec::from_iter(event.chars().map(|character| character as u8))),
        ("\"utf-16\"", event.encode_utf16().flat_map(u16::to_le_bytes).collect()),
        ("UTF-16", format!("\u{feff}{event}").encode_utf16().flat_map(u16::to_be_bytes).collect()),
    ] {
        let content_type = format!("application/cloudevents+json; charset={charset}");
        broker.call("POST", PUBLISH, &[("content-type", &content_type)], &body).expect(202);
        assert_eq!(feed.event().data, event);
    }
}

#[test]
fn a_webhook_sender_is_validated_and_may_name_itself_in_origin() {
    let (broker, sender) = (broker!(), "eventgrid.azure.net");
    let reply =
        broker.call("OPTIONS", PUBLISH, &[("webhook-request-origin", sender)], b"").expect(200);
    let allowed =
        ["webhook-allowed-origin", "webhook-allowed-rate", "allow"].map(|it| reply.header(it));
    assert_eq!(allowed, [Some(sender), Some("*"), Some("POST")]);
    let publish = |origin| {
        broker.call("POST", PUBLISH, &[("origin", origin)], event(1).to_string().as_bytes())
    };
    publish(sender).expect(202);
    publish("null").refused(403, "origin_not_allowed", "millrace.cors.origins");
}
