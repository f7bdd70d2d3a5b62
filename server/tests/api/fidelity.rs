//! An event comes out as it went in, and a name stays the same name.

use millrace_testkit::{broker, encode, event, ids, json};

use crate::event_text;
use crate::readers::{Readers, polled_event};

const NUMBERS: &str = concat!(
    r#""data":{"id":9007199254740993,"px":0.1234567890123456789,"q":1.10,"#,
    r#""long":123456789012345678901234567890,"huge":1e999,"zero":-0.0}"#
);

/// Publishes the first text of each pair, and expects the second on every transport.
#[track_caller]
fn assert_delivered_as(cases: &[(&str, &str)]) {
    let broker = broker!();
    let mut readers = Readers::open(&broker, "t");
    for (sent, expected) in cases {
        broker.publish("t", sent);
        readers.expect(expected);
    }
}

#[track_caller]
fn assert_unchanged(members: &[&str]) {
    let events: Vec<_> = members.iter().map(|members| event_text(members)).collect();
    assert_delivered_as(&events.iter().map(|event| (&**event, &**event)).collect::<Vec<_>>());
}

#[test]
fn numbers_keep_their_digits_whichever_way_they_come_in() {
    let (broker, event) = (broker!(), event_text(NUMBERS));
    let mut readers = Readers::open(&broker, "t");
    broker.publish("t", &event);
    readers.expect(&event);
    broker.post("/events/publish-batch?topic=t", format!("[{event}]")).expect(202);
    readers.expect(&event);
    let mut socket = broker.socket("/feed?topic=t");
    socket.send(&event);
    readers.expect(&event);
    let mut socket = broker.socket("/ws");
    socket.send(format!(r#"{{"op":"publish","topic":"t","event":{event}}}"#));
    readers.expect(&event);
}

#[test]
fn numbers_keep_their_digits_on_disk_as_a_dead_letter_and_in_its_replay() {
    let (mut broker, event) = (broker!(), event_text(NUMBERS));
    broker.subscribe("c", "t", "BROADCAST");
    broker.publish("t", &event);
    broker.restart();

    let polled = broker.get("/events/poll?clientId=c&timeoutMs=50000").expect(200).text;
    assert!(polled.contains(&event), "{polled}");
    // `serde_json` cannot hold 1e999.
    let id = polled.split('"').skip_while(|part| *part != "deliveryId").nth(2).unwrap();
    broker.post("/events/nack", json!({"deliveryId": id, "requeue": false})).expect(200);
    broker.subscribe("undertaker", "t_DLQ", "BROADCAST");
    let dead_letter = polled_event(&broker, "undertaker");
    assert!(dead_letter.contains(NUMBERS), "{dead_letter}");
    let browsed = broker.admin.get("/admin/dlq/browse?topic=t&full=true").expect(200);
    assert_eq!(browsed.text, format!("[{dead_letter}]"));

    broker.admin.post("/admin/dlq/replay?topic=t", "").expect(200);
    assert_eq!(polled_event(&broker, "c"), event);
}

#[test]
fn pretty_json_comes_out_on_one_line() {
    let pretty = "{\r\n  \"specversion\": \"1.0\",\n\n  \"id\" : \"a1\",\r\r\"source\":\t\"/test\",\r\n\r\n\
        \"type\": \"test\",\n  \"data\": {\n    \"text\": \"a  b\\n\\ndata: c\",\n\n\"list\": [ 1,\r\n 2 ]\n}\n}\n\n";
    let compact = event_text(r#""data":{"text":"a  b\n\ndata: c","list":[1,2]}"#);
    assert_delivered_as(&[(pretty, &compact), (&compact, &compact)]);
}

#[test]
fn a_byte_order_mark_is_dropped() {
    let event = event_text(r#""data":1"#);
    assert_delivered_as(&[(&format!("\u{feff}{event}"), &event)]);
}

#[test]
fn a_null_attribute_is_removed_and_null_data_is_kept() {
    let sent = event_text(r#""subject":null,"colour":null,"data":null"#);
    assert_delivered_as(&[(&sent, &event_text(r#""data":null"#))]);
}

#[test]
fn base64_stays_base64_even_where_the_type_says_json() {
    assert_unchanged(&[
        r#""data_base64":"//57""#,
        r#""datacontenttype":"application/json","data_base64":"//57""#,
        r#""datacontenttype":"application/json","data_base64":"e30=""#,
    ]);
}

#[test]
fn types_escapes_and_order_are_kept() {
    assert_unchanged(&[
        r#""z":5,"y":true,"x":"5","time":"2026-01-31T09:30:00.100+01:00""#,
        r#""subject":"\u20ac\/€","data":"\ud83d\ude00 😀 \u0000""#,
        r#""datacontenttype":"application/vnd.acme+json","data":{"b":1,"a":2,"b":3}"#,
        r#""datacontenttype":"text/plain","data":"plain""#,
        r#""emttl":"3000000000","emretain":"false","emdelete":false"#,
    ]);
}

#[test]
fn version_0_3_is_passed_on_as_it_is() {
    let event = event_text(r#""data":1"#).replace("1.0", "0.3");
    assert_delivered_as(&[(&event, &event)]);
}

#[test]
fn an_awkward_name_is_the_same_name_everywhere() {
    // A topic cannot hold `>`, which makes a pattern.
    let names = [
        "a+b",
        "a b",
        "a&b=c",
        "100%",
        "%41",
        "A",
        "../../up",
        "..",
        "\"q\" 'q' \\",
        "<script",
        "€",
    ];
    let mut broker = broker!();
    for topic in names {
        let client = format!("{topic}</script>");
        broker.subscribe(&client, topic, "BROADCAST");
        let (mut feed, mut socket) = (broker.feed(topic), broker.socket("/ws"));
        socket.send(json!({"op": "feed", "id": 1, "topic": topic}));
        assert_eq!(socket.values(2)[1]["op"], "live");
        assert_eq!(broker.publish(topic, &event(topic))["offset"], 1, "{topic} is another's alias");
        assert_eq!(ids(&feed.values(1)), [topic]);
        assert_eq!(socket.json()["topic"], topic);
    }
    broker.restart();
    for topic in names {
        let client = encode(&format!("{topic}</script>"));
        let delivery = broker.sse(&format!("/events/stream?clientId={client}")).event().json();
        assert_eq!((&delivery["topic"], &delivery["event"]), (&json!(topic), &event(topic)));
    }
    let home = broker.launcher.home().read_dir().unwrap();
    assert_eq!(home.map(|entry| entry.unwrap().file_name()).collect::<Vec<_>>(), ["data"]);
}

#[test]
fn a_name_cannot_forge_a_log_line() {
    let broker = broker!("millrace.subscription.idle.expiry=100ms");
    let subscribe = json!({"clientId": "c\nERROR forged", "topic": "t", "mode": "BROADCAST"});
    broker.post("/events/subscribe", subscribe).refused(400, "invalid_parameter", "clientId");
    broker.post("/events/publish?topic=t%0AERROR", event(1)).refused(
        400,
        "invalid_parameter",
        "topic",
    );

    // An expiry is what puts a name in the log.
    broker.subscribe("c\" forged=\"1", "t", "BROADCAST");
    broker.await_log(r#""c\" forged=\"1""#);
}
