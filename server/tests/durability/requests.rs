//! Request and reply. Topics, correlation ids and connections each fall on either shard.

use std::collections::BTreeSet;

use crate::support::*;

const TOPICS: [&str; 2] = ["left", "right"];

fn with_responder() -> Broker {
    let broker = plain().set("millrace.topic.pins=left=0,right=1").start();
    TOPICS.iter().for_each(|topic| broker.subscribe_broadcast("responder", topic, json!({})));
    broker
}

/// Sends a request, whose answer can be read from the connection later.
fn send_request(broker: &Broker, topic: &str, timeout_ms: u64, event: &Value) -> Raw {
    let mut requester = broker.raw();
    requester.request(
        "POST",
        &format!("/events/request?topic={topic}&timeoutMs={timeout_ms}"),
        event,
    );
    requester
}

/// The envelope that answers a delivered request with its number plus 100.
fn reply_to(request: &Value) -> Value {
    let number = numbers(std::slice::from_ref(request))[0];
    json!({"correlationId": request["event"]["emcorrelationid"], "event": event(number + 100)})
}

#[test]
fn each_request_over_http_gets_its_own_reply() {
    let broker = with_responder();
    let requesters: Vec<_> = (0..16)
        .zip(TOPICS.iter().cycle())
        .map(|(number, topic)| send_request(&broker, topic, 600_000, &event(number)))
        .collect();
    let requests = broker.take("responder", 16);
    let correlations: BTreeSet<_> =
        requests.iter().map(|request| text(&request["event"]["emcorrelationid"])).collect();
    assert!(correlations.len() == 16 && correlations.iter().all(|id| id.len() >= 32));
    for request in requests.iter().rev() {
        broker.raw().request("POST", "/events/reply", reply_to(request)).reply().expect(200);
    }
    for (number, mut requester) in (100..).zip(requesters) {
        assert_eq!(requester.reply().expect(200).json(), event(number));
    }
}

#[test]
fn requests_on_one_socket_are_answered_as_their_replies_come() {
    let broker = with_responder();
    let (mut requester, mut responder) = (broker.socket("/ws"), broker.socket("/ws"));
    for (id, topic) in (0..16).zip(TOPICS.iter().cycle()) {
        requester.send(json!({"op": "request", "id": id, "topic": topic, "event": event(id), "timeoutMs": 600_000}));
    }
    let requests = broker.take("responder", 16);
    for (id, request) in numbers(&requests).into_iter().zip(&requests).rev() {
        assert_eq!(
            responder.call(with(reply_to(request), json!({"op": "reply", "id": 1})))["op"],
            "ok"
        );
        assert_eq!(requester.json(), json!({"op": "ok", "id": id, "event": event(id + 100)}));
    }
}

#[test]
fn a_bare_reply_keeps_its_digits_and_only_the_first_counts() {
    let broker = with_responder();
    let question = with(event(1), json!({"emcorrelationid": "mine"}));
    let mut requester = send_request(&broker, "left", 600_000, &question);
    broker.take("responder", 1);
    send_request(&broker, "right", 600_000, &question).reply().refused(
        409,
        "conflict",
        "emcorrelationid",
    );

    let reply = with_digits(2).replacen('{', r#"{"emcorrelationid":"mine","#, 1);
    broker.post("/events/reply", &reply).expect(202);
    broker.post("/events/reply", &reply).refused(404, "unknown_correlation", "correlation");
    assert_eq!(requester.reply().expect(200).text, reply);
}

#[test]
fn a_request_times_out_but_stays_stored_and_its_late_reply_is_dropped() {
    let broker = with_responder();
    send_request(&broker, "left", 100, &event(1)).reply().refused(
        408,
        "reply_timeout",
        "timeoutMs",
    );
    let request =
        json!({"op": "request", "id": 7, "topic": "right", "event": event(2), "timeoutMs": 100});
    let failure = broker.socket("/ws").call(request);
    assert_eq!((&failure["id"], text(&failure["code"])), (&json!(7), "reply_timeout"));

    for request in broker.take("responder", 2) {
        broker.post("/events/reply", reply_to(&request)).refused(
            404,
            "unknown_correlation",
            "correlation",
        );
    }
    assert_eq!(broker.metric("millrace_requests_timed_out_total"), 2);
    assert_eq!(broker.metric("millrace_replies_dropped_total"), 2);
}

#[test]
fn a_request_that_cannot_be_stored_is_refused_at_once() {
    let broker = plain().start();
    broker.subscribe_broadcast("laggard", TOPIC, json!({"maxBacklogBytes": 1}));
    broker.fill(TOPIC, [1]);
    send_request(&broker, TOPIC, 600_000, &event(2)).reply().refused(
        429,
        "backlog_full",
        "laggard",
    );
    send_request(&broker, TOPIC, 600_000, &json!({})).reply().refused(
        400,
        "invalid_event",
        "specversion",
    );
}

#[test]
fn a_stop_answers_the_requests_that_wait() {
    let mut broker = with_responder();
    let mut requester = send_request(&broker, "left", 600_000, &event(1));
    broker.take("responder", 1);
    broker.stop();
    requester.reply().refused(503, "draining", "stopping");
}

#[test]
fn requests_and_publishes_on_one_connection_are_stored_in_their_order() {
    let broker = plain().start();
    let (mut feed, mut socket) = (broker.feed(TOPIC), broker.socket("/ws"));
    for number in 1..=500 {
        let op = if number % 5 == 0 { "publish" } else { "request" };
        socket.send(json!({"op": op, "id": number, "topic": TOPIC, "event": event(number)}));
    }
    assert_eq!(numbers(&feed.values(500)), all(1..=500));
}
