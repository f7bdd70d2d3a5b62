//! The old HTTP protocols, apart from how webhooks are pushed.

use std::thread;

use crate::helpers::*;

fn code(broker: &Broker, code: &str, fields: &[(&str, &str)]) -> Value {
    form(broker, &[("code", code)], fields)["retCode"].clone()
}

fn subscribe_url(broker: &Broker, receiver: &Receiver, item: Value) {
    let (url, items) = (receiver.url(), json!([item]).to_string());
    assert_eq!(code(broker, "206", &[("consumerGroup", "g"), ("url", &url), ("topic", &items)]), 0);
}

#[test]
fn a_message_becomes_an_event_and_an_array_loses_none() {
    let broker = plain().start();
    broker.subscribe_broadcast("c", TOPIC, json!({}));
    let messages = json!([
        {"topic": TOPIC, "bizSeqNo": "7", "uniqueId": "u7", "content": "hello"},
        {"topic": TOPIC, "content": "{\"a\": 1}"},
        {"topic": TOPIC, "content": {"b": 2}},
    ]);
    let answer = broker.post("/eventmesh/publish", messages).expect(200).json();
    assert_eq!((&answer["status"], &answer["retCode"]), (&json!("ok"), &json!(0)));
    let events = Vec::from_iter(broker.take("c", 3).into_iter().map(|it| it["event"].clone()));
    let first = json!({"specversion": "1.0", "id": "7", "source": "legacy:u7", "type": "eventmesh.message", "subject": TOPIC, "bizseqno": "7", "uniqueid": "u7", "datacontenttype": "text/plain", "data": "hello"});
    assert_eq!(
        [&events[0], &events[1]["data"], &events[2]["data"]],
        [&first, &json!({"a": 1}), &json!({"b": 2})]
    );
}

#[test]
fn every_publish_code_stores_its_events() {
    let broker = plain().start();
    broker.subscribe_broadcast("c", TOPIC, json!({}));
    let whole = with(event(2), json!({"subject": TOPIC, "passwd": "hunter2"})).to_string();
    let contents =
        json!([{"bizSeqNo": "3", "topic": TOPIC, "msg": "m"}, {"bizSeqNo": "4", "topic": TOPIC}])
            .to_string();
    assert_eq!(
        code(&broker, "104", &[("topic", TOPIC), ("bizseqno", "1"), ("content", "a&b=c")]),
        0
    );
    assert_eq!(
        form(&broker, &[("code", "104"), ("protocoltype", "cloudevents")], &[("content", &whole)])
            ["retCode"],
        0
    );
    assert_eq!(code(&broker, "102", &[("contents", &contents)]), 0);
    assert_eq!(code(&broker, "107", &[("topic", TOPIC), ("bizSeqNo", "5"), ("msg", "m")]), 0);
    let deliveries = broker.take("c", 5);
    assert_eq!(numbers(&deliveries), [1, 2, 3, 4, 5]);
    assert_eq!(
        (&deliveries[0]["event"]["data"], deliveries[1]["event"].get("passwd")),
        (&json!("a&b=c"), None)
    );
}

#[test]
fn a_request_is_pushed_as_a_form_and_gets_its_reply() {
    let (broker, receiver) =
        (plain().set(LOOPBACK).start(), Receiver::with_response(200, r#"{"retCode":1}"#));
    subscribe_url(
        &broker,
        &receiver,
        json!({"topic": TOPIC, "mode": "CLUSTERING", "type": "SYNC"}),
    );
    thread::scope(|scope| {
        let fields = [
            ("topic", TOPIC),
            ("content", "ping"),
            ("ttl", "60000"),
            ("bizseqno", "b"),
            ("uniqueid", "u"),
        ];
        let pending_request = scope.spawn({
            let broker = &broker;
            move || form(broker, &[("code", "101")], &fields)
        });
        let push = receiver.next();
        let pushed = push.form();
        assert_eq!(
            [&push.headers["code"], &pushed["content"], &pushed["uniqueId"], &pushed["topic"]],
            ["106", "ping", "u", TOPIC]
        );
        assert_eq!(
            code(
                &broker,
                "301",
                &[("origtopic", TOPIC), ("content", "pong"), ("extFields", &pushed["extFields"])]
            ),
            0
        );
        let reply: Value =
            serde_json::from_str(text(&pending_request.join().unwrap()["retMsg"])).unwrap();
        assert_eq!([&reply["topic"], &reply["body"]], [TOPIC, "pong"]);
    });
    assert_eq!(code(&broker, "101", &[("topic", "nobody"), ("ttl", "1")]), 4);
}

#[test]
fn the_urls_of_a_group_share_its_events_until_one_leaves() {
    let broker = plain().set(LOOPBACK).start();
    let receivers = [(); 2].map(|()| Receiver::with_response(200, r#"{"retCode":0}"#));
    assert_eq!(code(&broker, "203", &[("consumerGroup", "g"), ("clientType", "SUB")]), 21);
    receivers.iter().for_each(|receiver| subscribe_url(&broker, receiver, json!({"topic": TOPIC})));
    assert_eq!(code(&broker, "203", &[("consumerGroup", "g"), ("clientType", "SUB")]), 0);
    broker.fill(TOPIC, 1..=10);
    broker.await_metric("millrace_webhook_pushes_total", 10);
    assert_eq!(receivers.each_ref().map(|it| std::iter::from_fn(|| it.try_next()).count()), [5, 5]);

    let leaver = json!({"consumerGroup": "g", "url": receivers[0].url(), "topic": [TOPIC]});
    assert_eq!(broker.post("/eventmesh/unsubscribe/local", leaver).json()["retCode"], 0);
    broker.fill(TOPIC, 11..=12);
    assert_eq!([(); 2].map(|()| receivers[1].next().form()["bizseqno"].clone()), ["11", "12"]);
}

#[test]
fn bad_input_gets_a_ret_code() {
    let broker = plain().set("millrace.message.size.max=1KiB").start();
    let (large, huge) = ("x".repeat(2000), "x".repeat(20_000));
    for (operation, fields, wanted) in [
        ("999", &[][..], 2),
        ("104", &[("content", "c")], 7),
        ("104", &[("topic", "a*")], 7),
        ("104", &[("topic", "t"), ("extFields", "[")], 7),
        ("104", &[("topic", "t"), ("content", &*large)], 8),
        ("104", &[("topic", "t"), ("content", &*huge)], 8),
        ("102", &[("contents", "[1]")], 7),
        ("206", &[("consumerGroup", "g"), ("url", "u"), ("topic", "{")], 7),
        ("301", &[("origtopic", "t")], 7),
    ] {
        assert_eq!(code(&broker, operation, fields), wanted, "{operation}");
    }
    assert_eq!(
        broker.call("POST", "/", &[("code", "104")], b"topic=\xff").expect(200).json()["retCode"],
        7
    );
    for route in ["publish", "subscribe", "unsubscribe", "subscribe/local", "unsubscribe/local"] {
        for body in ["{", "{}", "1"] {
            let error = broker.post(&format!("/eventmesh/{route}"), body).expect(400).json();
            assert!(error["retCode"] == 7 && error["error"].is_string(), "{error}");
        }
    }
}

#[test]
fn text_stays_text_and_a_heartbeat_says_when_an_operator_has_removed_the_subscription() {
    let (broker, receiver) =
        (plain().set(LOOPBACK).start(), Receiver::with_response(200, r#"{"retCode":0}"#));
    subscribe_url(&broker, &receiver, json!(TOPIC));
    for content in [" 42 ", "true\n", "\"hi\""] {
        assert_eq!(code(&broker, "104", &[("topic", TOPIC), ("content", content)]), 0);
        assert_eq!(receiver.next().form()["content"], content);
    }
    let client = broker.admin.get("/admin/subscriptions").json()[0]["clientId"].clone();
    broker.admin.post("/admin/client/reject", json!({"clientId": client})).expect(200);
    eventually("the heartbeat fails", || code(&broker, "203", &[("consumerGroup", "g")]) == 21);
}

#[test]
fn a_message_and_a_whole_event_are_repaired() {
    let broker = plain().start();
    let mut feed = broker.feed(TOPIC);
    let message = json!({"topic": TOPIC, "uniqueId": "u 7", "extFields": {"req_id": "r"}});
    let whole = with(event(2), json!({"subject": TOPIC, "n": 1, "retryCount": 2, "Passwd": "pw"}));
    broker.post("/eventmesh/publish", json!([message, whole])).expect(200);
    let first = feed.event().json();
    assert_eq!([&first["source"], &first["reqid"]], ["legacy:u%207", "r"]);
    let second = with(event(2), json!({"subject": TOPIC, "n": 1, "retrycount": 2}));
    assert_eq!(feed.event().json(), second);
}
