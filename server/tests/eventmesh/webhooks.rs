//! Pushes to webhooks, and which addresses may get them.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use ring::hmac;

use crate::helpers::*;

fn pushing() -> Launcher {
    plain().set(LOOPBACK).set("millrace.webhook.retry.interval=5ms")
}

#[test]
fn a_push_is_the_bare_data_with_its_attributes_and_signatures() {
    let (mut broker, receiver) = (pushing().start(), Receiver::with_response(204, ""));
    add_webhook(&broker, "g", &receiver.url(), TOPIC).expect(200);
    broker.kill();
    broker.restart();
    broker.publish(TOPIC, &with(event(1), json!({"subject": "€ 1%", "data": [1]})));
    let Received { headers, body, .. } = receiver.next();
    assert_eq!(
        [&headers["ce-id"], &headers["ce-subject"], &headers["content-type"]],
        ["1", "%E2%82%AC%201%25", "application/json"]
    );
    let sign = |text: &str| {
        const_hex::encode(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, b"s3"), text.as_bytes()))
    };
    assert_eq!((&*body, &headers["x-em-signature"]), (&b"[1]"[..], &sign("[1]")));
    assert_eq!(headers["x-em-signature-v2"], sign(&format!("{}.[1]", headers["x-em-timestamp"])));

    assert_eq!(
        broker.post("/eventmesh/unsubscribe", json!({"groupName": "g"})).json()["removed"],
        1
    );
    broker.publish(TOPIC, &event(2));
    assert!(receiver.try_next().is_none());
}

#[test]
fn a_failed_push_is_retried_and_in_the_end_is_a_dead_letter() {
    let (broker, calls) = (pushing().start(), AtomicUsize::new(0));
    let flaky = Receiver::new(move |_| {
        (["500", "404", "200"][calls.fetch_add(1, Ordering::Relaxed)].into(), String::new())
    });
    let broken = Receiver::with_response(503, "");
    add_webhook(&broker, "flaky", &flaky.url(), TOPIC).expect(200);
    add_webhook(&broker, "broken", &broken.url(), TOPIC).expect(200);
    let mut dead_letters = broker.feed("orders_DLQ");
    broker.publish(TOPIC, &event(1));
    let dead_letter = dead_letters.event().json();
    assert_eq!(
        (&dead_letter["emdlqclient"], &dead_letter["emdlqattempts"]),
        (&json!("broken"), &json!(6))
    );
    broker.await_metric("millrace_webhook_pushes_total", 1);
    let attempts = |it: &Receiver| {
        String::from_iter(
            std::iter::from_fn(|| it.try_next()).map(|it| it.headers["x-em-attempt"].clone()),
        )
    };
    assert_eq!([attempts(&flaky), attempts(&broken)], ["123", "123456"]);
}

#[test]
fn what_a_1x_receiver_will_not_take_is_a_dead_letter_at_once() {
    let broker = pushing().start();
    let mut dead_letters = broker.feed("orders_DLQ");
    let answers =
        [(410, "", 1), (200, r#"{"retCode":3}"#, 1), (200, "", 1), (200, r#"{"retCode":2}"#, 6)];
    for (status, body, attempts) in answers {
        let receiver = Receiver::with_response(status, body);
        let body =
            json!({"consumerGroup": "g", "url": receiver.url(), "topic": [{"topic": TOPIC}]});
        broker.post("/eventmesh/subscribe/local", &body).expect(200);
        broker.publish(TOPIC, &event(1));
        assert_eq!(dead_letters.event().json()["emdlqattempts"], attempts);
        broker.post("/eventmesh/unsubscribe/local", &body).expect(200);
    }
}

#[test]
fn a_receiver_that_hangs_delays_nobody_else() {
    let broker = pushing().set("millrace.webhook.timeout=1h").start();
    let hanging = Receiver::new(|_| {
        loop {
            thread::park();
        }
    });
    let quick = Receiver::with_response(200, "");
    add_webhook(&broker, "hanging", &hanging.url(), TOPIC).expect(200);
    add_webhook(&broker, "quick", &quick.url(), TOPIC).expect(200);
    broker.fill(TOPIC, 1..=200);
    hanging.next();
    (1..=200).for_each(|number| assert_eq!(quick.next().headers["ce-id"], number.to_string()));
}

#[test]
fn only_what_is_listed_is_called_however_it_is_spelled() {
    let receiver = Receiver::with_response(200, "");
    let at = |host: &str| format!("http://{host}:{}/", receiver.address.port());
    for setting in ["", "127.0.0.2"] {
        let broker = plain().set(format!("millrace.webhook.allow={setting}")).start();
        for host in ["127.0.0.1", "localhost", "[::ffff:127.0.0.1]", "2130706433", "127.1"] {
            add_webhook(&broker, "g", &at(host), TOPIC).refused(
                403,
                "address_not_allowed",
                "webhook.allow",
            );
        }
        for url in
            [&at("127.0.0.2@127.0.0.1"), "ftp://127.0.0.2/", "127.0.0.2", "http://127.0.0.2:99999/"]
        {
            add_webhook(&broker, "g", url, TOPIC).refused(400, "invalid_parameter", "url");
        }
    }
    // A host name is allowed by the address that it resolves to, and a webhook is checked again at
    // each push.
    let mut broker = pushing().start();
    add_webhook(&broker, "by name", &at("localhost"), TOPIC).expect(200);
    add_webhook(&broker, "by address", &at("127.0.0.1"), TOPIC).expect(200);
    broker.publish(TOPIC, &event(1));
    broker.await_metric("millrace_webhook_pushes_total", 2);
    broker.stop();
    let broker = broker.launcher.clone().set("millrace.webhook.allow=127.0.0.2").start();
    broker.publish(TOPIC, &event(2));
    broker.await_metric("millrace_webhook_pushes_failed_total", 12);
    assert_eq!(std::iter::from_fn(|| receiver.try_next()).count(), 2);
}

#[test]
fn a_redirect_is_a_failure_and_is_not_followed() {
    let (broker, elsewhere) = (pushing().start(), Receiver::with_response(200, ""));
    let status = format!("307\r\nLocation: {}", elsewhere.url());
    let redirecting = Receiver::new(move |_| (status.clone(), String::new()));
    add_webhook(&broker, "g", &redirecting.url(), TOPIC).expect(200);
    broker.publish(TOPIC, &event(1));
    broker.await_metric("millrace_webhook_pushes_failed_total", 6);
    assert!(elsewhere.try_next().is_none());
}

#[test]
fn a_receiver_that_asks_for_a_pause_gets_no_request_until_it_has_another_url() {
    for answer in [
        "429\r\nRetry-After: 3600",
        "429\r\nRetry-After: Fri, 31 Dec 2100 23:59:59 GMT",
        "503\r\nRetry-After: 3600",
    ] {
        let (broker, busy) = (pushing().start(), Receiver::new(|_| (answer.into(), String::new())));
        add_webhook(&broker, "g", &busy.url(), TOPIC).expect(200);
        broker.fill(TOPIC, 1..=3);
        busy.next();
        assert!(busy.try_next().is_none(), "{answer}");

        let other = Receiver::with_response(200, "");
        add_webhook(&broker, "g", &other.url(), TOPIC).expect(200);
        (1..=3).for_each(|number| assert_eq!(other.next().headers["ce-id"], number.to_string()));
    }
}

#[test]
fn a_receiver_that_is_gone_keeps_its_backlog_and_is_not_called_until_it_subscribes_again() {
    let (mut broker, calls) = (pushing().start(), AtomicUsize::new(0));
    let receiver = Receiver::new(move |_| {
        let is_first = calls.fetch_add(1, Ordering::Relaxed) == 0;
        (if is_first { "410" } else { "200" }.into(), String::new())
    });
    add_webhook(&broker, "g", &receiver.url(), TOPIC).expect(200);
    broker.fill(TOPIC, 1..=2);
    receiver.next();
    assert!(receiver.try_next().is_none());
    broker.stop();
    broker.restart();
    assert!(receiver.try_next().is_none());

    add_webhook(&broker, "g", &receiver.url(), TOPIC).expect(200);
    assert_eq!([(); 2].map(|()| receiver.next().headers["ce-id"].clone()), ["1", "2"]);
}

#[test]
fn data_that_has_the_type_of_an_event_is_not_pushed_as_the_event() {
    let (broker, other) = (pushing().start(), plain().start());
    let mut feed = other.feed("copy");
    add_webhook(&broker, "g", &other.url("/events/publish?topic=copy"), TOPIC).expect(200);
    let data = json!({"datacontenttype": "application/cloudevents+json", "data": event("inner")});
    let outer = with(event("outer"), data);
    broker.publish(TOPIC, &outer);
    assert_eq!(feed.event().json(), outer);
}
