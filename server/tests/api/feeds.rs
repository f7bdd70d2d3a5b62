//! `/feed`: live events without acks, as SSE and as a bare WebSocket.

use std::io::{BufRead, Write};

use millrace_load::{Options, Scenario};
use millrace_testkit::tungstenite::Message;
use millrace_testkit::tungstenite::protocol::frame::Frame;
use millrace_testkit::tungstenite::protocol::frame::coding::{Data, OpCode};
use millrace_testkit::{Launcher, SseEvent, TIMEOUT, broker, event, json, text, with};

use crate::{
    SPLIT_TOPICS, assert_numbered, assert_untouched, event_of_size, event_text, numbered,
    split_broker,
};

const FEED: &str = "/feed?topic=t";

#[test]
fn sse_says_live_and_then_gives_each_new_event_with_its_cursor() {
    let broker = broker!();
    broker.publish("t", &event("before"));
    let mut feed = broker.sse(FEED);
    assert_eq!(feed.headers["content-type"], "text/event-stream");
    let live = feed.event();
    assert_eq!(live.name.as_deref(), Some("live"));
    assert_eq!(live.id.as_deref(), Some(text(&live.json()["cursor"])));

    broker.publish("other", &event("elsewhere"));
    let receipt = broker.publish("t", &event("after"));
    let id = Some(text(&receipt["cursor"]).into());
    assert_eq!(feed.event(), SseEvent { name: None, id, data: event("after").to_string() });
}

#[test]
fn readers_on_both_shards_get_topics_of_both() {
    let broker = split_broker();
    for topic in SPLIT_TOPICS {
        // Connections are assigned to the shards round-robin.
        let sockets = [(); 2].map(|()| broker.socket(&format!("/feed?topic={topic}")));
        let feeds = [(); 2].map(|()| broker.feed(topic));
        broker.publish_batch(topic, numbered(1..=50));
        sockets.into_iter().for_each(|mut socket| assert_numbered(&socket.values(50), 1..=50));
        feeds.into_iter().for_each(|mut feed| assert_numbered(&feed.values(50), 1..=50));
    }
    broker.await_metric("millrace_feeds", 0);
}

#[test]
fn http_1_0_gets_sse_without_chunks() {
    let broker = broker!();
    let mut raw = broker.raw();
    let head = raw.send(format!("GET {FEED} HTTP/1.0\r\n\r\n")).reply().expect(200);
    assert_eq!(head.header("transfer-encoding"), None);
    let mut notice = raw.stream.lines().map(Result::unwrap).take_while(|line| !line.is_empty());
    assert!(notice.all(|line| line.contains(": ")));
}

#[test]
fn a_websocket_publishes_in_order_and_receives_its_own_events() {
    let broker = broker!();
    let mut socket = broker.socket(FEED);
    numbered(1..=100).for_each(|event| socket.send(event));
    assert_numbered(&socket.values(100), 1..=100);
}

#[test]
fn the_cloudevents_subprotocol_is_chosen_when_offered() {
    let broker = broker!();
    let offer = [("Sec-WebSocket-Protocol", "cloudevents.avro, cloudevents.json")];
    assert_eq!(
        broker.try_socket(FEED, &offer).unwrap().headers["sec-websocket-protocol"],
        "cloudevents.json"
    );
    assert!(!broker.socket(FEED).headers.contains_key("sec-websocket-protocol"));
}

#[test]
fn a_message_may_be_cut_inside_a_character_with_a_ping_between() {
    let (broker, event) = (broker!(), event_text(r#""data":"€""#));
    let mut socket = broker.socket(FEED);
    let (start, end) = event.as_bytes().split_at(event.find('€').unwrap() + 1);
    let part = |bytes: &[u8], kind, is_last| {
        Message::Frame(Frame::message(bytes.to_vec(), OpCode::Data(kind), is_last))
    };
    socket.inner.send(part(start, Data::Text, false)).unwrap();
    socket.inner.send(Message::Ping("hello".into())).unwrap();
    assert_eq!(socket.message(), Message::Pong("hello".into()));
    socket.inner.send(part(end, Data::Continue, true)).unwrap();
    assert_eq!(socket.text(), event);
    socket.inner.close(None).unwrap();
    assert_eq!(socket.closed().0, 1000);
}

#[test]
fn a_refused_message_closes_the_websocket_with_the_reason() {
    let broker = broker!("millrace.message.size.max=1000");
    for (message, code, naming) in [
        (Message::text("{"), 4400, "JSON"),
        (Message::text(with(event(1), json!({"time": "noon"})).to_string()), 4400, "time"),
        (Message::text(event_of_size(1001)), 4413, "millrace.message.size.max"),
        (Message::binary(event(1).to_string()), 1003, "text"),
        (Message::Frame(Frame::message(vec![0xff], OpCode::Data(Data::Text), true)), 1007, "UTF-8"),
        (Message::text(" ".repeat(3 << 20)), 1009, "2097152"),
    ] {
        let mut socket = broker.socket(FEED);
        socket.inner.send(message).unwrap();
        socket.send(event("too late"));
        let (found, reason) = socket.closed();
        assert!(found == code && reason.contains(naming), "{found} {reason}");
    }
    let mut unmasked = broker.socket(FEED);
    unmasked.inner.get_mut().write_all(b"\x81\x02{}").unwrap();
    assert_eq!(unmasked.closed().0, 1002);
    assert_untouched(&broker, "t");
}

#[test]
fn a_feed_needs_a_topic_and_creates_none() {
    let broker = broker!();
    broker.get("/feed").refused(400, "invalid_parameter", "topic");
    assert_eq!(broker.try_socket("/feed?topic=", &[]).err(), Some(400));
    let _feed = broker.feed("t");
    assert_eq!(broker.metric("millrace_topics"), 0);
}

on_both_drivers!(a_thousand_readers_each_get_every_event_once_and_in_order);
fn a_thousand_readers_each_get_every_event_once_and_in_order(launcher: Launcher) {
    const EVENTS: u64 = 200;
    let broker = launcher.start();
    let report = millrace_load::run(&Options {
        url: broker.url(""),
        readers: Some(1000),
        events: Some(EVENTS),
        timeout: TIMEOUT,
        quiet: true,
        ..Options::new(Scenario::Burst)
    })
    .unwrap();
    assert!(!report.faults.any(), "{report}");
    assert_eq!((report.counts.accepted, report.counts.delivered), (EVENTS, EVENTS * 1000));
}
