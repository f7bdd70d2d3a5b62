//! Slightly invalid events from real producers are repaired, on each way in and out.

use millrace_testkit::{Value, broker, event, json, with};

use crate::readers::Readers;

/// Pairs of what is sent and what readers get. The samples are from Azure Event Grid, Debezium's
/// PostgreSQL connector, and Java.
const SAMPLES: [(&str, &str); 3] = [
    (
        r##"{"specversion":"1.0","id":"1","source":"/accounts/a#blobs/my file","type":"BlobCreated","time":"2019-11-18T15:13:39.4589254Z","dataschema":"#","data":{"n":1.10}}"##,
        r##"{"specversion":"1.0","id":"1","source":"/accounts/a#blobs/my%20file","type":"BlobCreated","time":"2019-11-18T15:13:39.4589254Z","data":{"n":1.10}}"##,
    ),
    (
        r#"{"id":"name:db;lsn:29274832;txId:565","source":"/debezium/postgresql/db","specversion":"1.0","type":"change","iodebeziumtxId":"565","iodebeziumxmin":null,"iodebeziumtxid":null,"data":{}}"#,
        r#"{"id":"name:db;lsn:29274832;txId:565","source":"/debezium/postgresql/db","specversion":"1.0","type":"change","iodebeziumtxid":"565","data":{}}"#,
    ),
    (
        r#"{"specversion":"1.0","id":7,"source":"/desk","type":"fill","time":"2026-01-31T09:30:00.120+0000","orderId":9007199254740993}"#,
        r#"{"specversion":"1.0","id":"7","source":"/desk","type":"fill","time":"2026-01-31T09:30:00.120+00:00","orderid":"9007199254740993"}"#,
    ),
];

#[test]
fn a_repaired_event_is_the_same_by_every_way_and_the_rust_sdk_reads_it() {
    let broker = broker!();
    let mut readers = Readers::open(&broker, "t");
    let (mut multiplexed, mut feed) = (broker.socket("/ws"), broker.socket("/feed?topic=t"));
    for (sent, repaired) in SAMPLES {
        serde_json::from_str::<cloudevents::Event>(repaired).unwrap();
        broker.publish("t", sent);
        readers.expect(repaired);
        broker.post("/events/publish-batch?topic=t", format!("[{sent}]")).expect(202);
        readers.expect(repaired);
        multiplexed.send(format!(r#"{{"op":"publish","topic":"t","event":{sent}}}"#));
        readers.expect(repaired);
        feed.send(sent);
        readers.expect(repaired);
    }
}

#[test]
fn a_lite_topic_gets_the_repaired_event() {
    let broker = broker!();
    for (sent, repaired) in SAMPLES {
        broker.post("/events/lite/publish?topic=t&lite=l", sent).expect(202);
        let polled = broker.get("/events/lite/poll?topic=t&lite=l&timeoutMs=60000").expect(200);
        assert!(polled.text.contains(repaired), "{}", polled.text);
    }
}

#[test]
fn a_retry_is_a_duplicate_in_either_mode() {
    let broker = broker!("millrace.dedup.window=1h");
    let invalid = with(event(1), json!({"source": "/till 4"}));
    assert_eq!(broker.publish("t", &invalid)["duplicate"], Value::Null);
    assert_eq!(broker.publish("t", &invalid)["duplicate"], true);
    let headers =
        [("ce-specversion", "1.0"), ("ce-id", "1"), ("ce-source", "/till%204"), ("ce-type", "t")];
    let binary = broker.call("POST", "/events/publish?topic=t", &headers, b"").expect(202);
    assert_eq!(binary.json()["duplicate"], true);
}

#[test]
fn what_a_signature_covers_is_never_rewritten() {
    let broker = broker!();
    let mut feed = broker.feed("t");
    let signed = |more| with(with(event(1), json!({"emsignature": "00"})), more);
    for (name, invalid) in [("source", json!("/till 4")), ("id", json!(1))] {
        let reply = broker.post("/events/publish?topic=t", signed(json!({name: invalid})));
        reply.refused(400, "invalid_event", "emsignature covers it");
    }
    broker.publish("t", &signed(json!({"time": "2026-01-31T09:30Z"})));
    assert_eq!(feed.event().json(), signed(json!({"time": "2026-01-31T09:30:00Z"})));
}
