//! A misspelt or misplaced field is refused, since ignoring it would make the call apply to more
//! than was meant.

use millrace_testkit::*;

#[track_caller]
fn assert_names(reply: Reply, unknown: &str, nearest: &str) {
    reply.refused(400, "invalid_parameter", unknown);
    assert!(text(&reply.json()["error"]).ends_with(nearest), "{}", reply.text);
}

#[test]
fn millraces_own_routes_refuse_any_unknown_field_and_name_the_nearest() {
    let broker = broker!();
    assert_names(broker.get("/feed?topic=t&fitler=a"), "fitler", "filter");
    assert_names(broker.get("/feed?topic=t&subjct=a"), "subjct", "subject");
    assert_names(broker.get("/snapshot?topic=t&symbols=a"), "symbols", "");
    assert_names(broker.get("/feed?topik=t"), "topik", "topic");
    let nack = json!({"deliveryId": "d", "delay": 5});
    assert_names(broker.post("/events/nack", nack), "delay", "delayMs");
    assert_names(broker.admin.post("/admin/dlq/replay?topic=t&id=7", ""), "\"id\"", "");
    assert_names(broker.admin.post("/admin/dlq/replay?topic=t", json!({"ids": [7]})), "ids", "");
    assert_names(broker.admin.post("/admin/client/reject?clientId=c&topic=t", ""), "topic", "");
    assert_names(broker.admin.get("/admin/topics?tennant=a"), "tennant", "tenant");
    broker.admin.post("/admin/dlq/replay", json!({"topic": "t", "max": 1})).expect(200);
}

#[test]
fn every_message_on_ws_refuses_an_unknown_field() {
    let broker = broker!();
    let mut socket = broker.socket("/ws");
    let ops = "publish feed cancel subscribe unsubscribe ack nack extend request reply auth";
    for op in ops.split(' ') {
        let answer = socket.call(json!({"op": op, "id": 1, "symbols": ["a"]}));
        assert_eq!((&answer["id"], text(&answer["code"])), (&json!(1), "invalid_parameter"));
        assert!(text(&answer["error"]).starts_with("\"symbols\" is not a known"), "{answer}");
    }
}

#[test]
fn eventmeshs_routes_take_extra_fields_but_no_near_miss() {
    let broker = broker!();
    let subscribe = |more| {
        let body = json!({"clientId": "c", "topic": "t", "mode": "BROADCAST"});
        broker.post("/events/subscribe", with(body, more))
    };
    for (wrong, right) in [
        ("fitler", "filter"),
        ("filters", "filter"),
        ("Filter", "filter"),
        ("max_in_flight", "maxInFlight"),
        ("ackTimeout", "ackTimeoutMs"),
    ] {
        assert_names(subscribe(json!({wrong: "1"})), wrong, right);
    }
    subscribe(json!({"consumerGroup": "g", "clientIp": "::1", "idc": "x"})).expect(200);
    assert_names(broker.get("/events/poll?clientId=c&timeout=1"), "timeout", "timeoutMs");
    let agent = json!({"agentId": "a", "capacty": 1});
    assert_names(broker.post("/agent/register", agent), "capacty", "capacity");

    // If the field were ignored, either call would remove all of the client's subscriptions.
    let unsubscribe = |query: &str, body| broker.post(&format!("/events/unsubscribe{query}"), body);
    assert_names(unsubscribe("", json!({"clientId": "c", "topics": ["u"]})), "topics", "topic");
    assert_names(unsubscribe("?topic=u", json!({"clientId": "c"})), "topic", "in the body");
    assert!(broker.unsubscribe("c", "t"));

    let mut stream = broker.socket("/events/stream?clientId=c");
    stream.send(json!({"type": "nack", "deliveryId": "d", "requeu": false}));
    let (code, reason) = stream.closed();
    assert!(code == 4400 && reason.ends_with("requeue"), "{reason}");
}

#[test]
fn what_browsers_and_polyfills_add_is_taken_and_a_polyfill_resumes() {
    let broker = broker!();
    let cursors = [1, 2, 3].map(|number| broker.publish("t", &event(number))["cursor"].clone());
    let [first, second, _] = cursors.each_ref().map(text);
    let added = "_=17&r=0.5&t=1&0.123&utm_source=x&padding=true&evs_preamble=2056&";
    broker.get(&format!("/snapshot?topic=t&{added}")).expect(200);
    for name in ["lastEventId", "evs_last_event_id", "Last-Event-ID"] {
        let mut feed = broker.sse(&format!("/feed?topic=t&after={first}&{added}&{name}={second}"));
        assert_eq!(feed.event().json()["id"], "3", "{name}");
    }
    let mut feed = broker.sse(&format!("/feed?topic=t&after={first}&lastEventId="));
    assert_eq!(feed.event().json()["id"], "2");
}

#[test]
fn a_seek_beyond_the_head_is_refused_and_moves_nothing() {
    let broker = broker!();
    broker.subscribe("c", "t", "BROADCAST");
    broker.publish_batch("t", [1, 2].map(event));
    let seek = |start| {
        let body = json!({"clientId": "c", "topic": "t", "start": start});
        broker.admin.post("/admin/subscriptions/seek", body)
    };
    seek(json!(4)).refused(400, "invalid_parameter", "the next offset is 3");
    seek(json!("2999-01-01T00:00:00Z")).refused(400, "invalid_parameter", "beyond the head");
    assert_eq!(numbers(&broker.take("c", 2)), [1, 2]);
    seek(json!(3)).expect(200);
}

#[test]
fn head_works_on_a_poll_and_a_snapshot_and_takes_nothing() {
    let broker = broker!();
    broker.subscribe("c", "t", "BROADCAST");
    broker.publish("t", &event(1));
    for (target, status) in [
        ("/events/poll?clientId=c", 200),
        ("/events/lite/poll?topic=t&lite=l", 200),
        ("/snapshot?topic=t", 200),
        ("/snapshot", 400),
        ("/feed?topic=t", 405),
    ] {
        let mut raw = broker.raw();
        raw.send(format!("HEAD {target} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n"));
        let answer = String::from_utf8(raw.rest()).unwrap();
        assert!(answer.starts_with(&format!("HTTP/1.1 {status} ")), "{answer}");
        assert_eq!(answer.split_once("\r\n\r\n").unwrap().1, "", "{target}");
    }
    assert_eq!(broker.take("c", 1)[0]["attempt"], 1);
}

#[test]
fn a_field_with_two_values_is_refused() {
    let broker = broker!();
    broker.get("/snapshot?topic=t&subject=EUR&subject=USD").refused(
        400,
        "invalid_parameter",
        "twice",
    );
    broker.get("/snapshot?topic=t&subject=EUR&subject=EUR").expect(200);
    let replay = broker.admin.post("/admin/dlq/replay?topic=t&max=100", json!({"max": 1}));
    replay.refused(400, "invalid_parameter", "max is given twice");
}

#[test]
fn eventmeshs_routes_refuse_an_unknown_field_that_was_meant_to_narrow_the_call() {
    let broker = broker!();
    broker
        .post("/events/subscribe", json!({"clientId": "u", "topic": "t", "mode": "BROADCAST"}))
        .expect(200);
    for name in ["subscriptionId", "pattern", "topicName"] {
        assert_names(
            broker.post("/events/unsubscribe", json!({"clientId": "u", name: "t"})),
            name,
            "",
        );
    }
    let subscribe = json!({"clientId": "u", "topic": "fx", "subject": "EUR"});
    assert_names(broker.post("/events/subscribe", subscribe), "subject", "");
    assert_eq!(
        broker.post("/events/unsubscribe", json!({"clientId": "u"})).json()["removed"],
        true
    );
}
