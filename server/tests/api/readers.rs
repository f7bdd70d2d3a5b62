//! One reader of a topic on each transport, for tests of what comes out of all of them.

use std::collections::HashMap;

use millrace_testkit::{Client, Socket, Sse, encode, json, wait_for, with};
use serde_json::value::RawValue;

type Members = HashMap<String, Box<RawValue>>;

pub(crate) struct Readers {
    poller: Client,
    sse_stream: Sse,
    socket_stream: Socket,
    sse_feed: Sse,
    socket_feed: Socket,
    multiplexed_feed: Socket,
    multiplexed_stream: Socket,
}

impl Readers {
    pub(crate) fn open(client: &Client, topic: &str) -> Self {
        // These readers never ack, and a slow run must not bring an event again.
        let long_timeout = json!({"ackTimeoutMs": 3_600_000});
        for subscriber in ["poller", "sse", "socket"] {
            client.subscribe_with(subscriber, topic, "BROADCAST", long_timeout.clone());
        }
        let (mut multiplexed_feed, mut multiplexed_stream) =
            (client.socket("/ws"), client.socket("/ws"));
        assert_eq!(
            multiplexed_feed.call(json!({"op": "feed", "id": 1, "topic": topic}))["op"],
            "ok"
        );
        assert_eq!(multiplexed_feed.json()["op"], "live");
        let subscribe = json!({"op": "subscribe", "id": 1, "clientId": "ws", "topic": topic, "mode": "BROADCAST"});
        assert_eq!(multiplexed_stream.call(with(subscribe, long_timeout))["op"], "ok");
        Self {
            poller: client.clone(),
            sse_stream: client.sse("/events/stream?clientId=sse"),
            socket_stream: client.socket("/events/stream?clientId=socket"),
            sse_feed: client.feed(topic),
            socket_feed: client.socket(&format!("/feed?topic={}", encode(topic))),
            multiplexed_feed,
            multiplexed_stream,
        }
    }

    /// Asserts that the next event is exactly this text on every transport.
    #[track_caller]
    pub(crate) fn expect(&mut self, expected: &str) {
        let found = [
            ("poll", polled_event(&self.poller, "poller")),
            ("SSE stream", event_in(&self.sse_stream.event().data)),
            ("WebSocket stream", event_in(&self.socket_stream.text())),
            ("SSE feed", self.sse_feed.event().data),
            ("WebSocket feed", self.socket_feed.text()),
            ("/ws feed", event_in(&self.multiplexed_feed.text())),
            ("/ws delivery", event_in(&self.multiplexed_stream.text())),
        ];
        for (transport, event) in found {
            assert_eq!(event, expected, "by {transport}");
        }
    }
}

/// The text of the next event that a poll gives a subscriber.
pub(crate) fn polled_event(client: &Client, subscriber: &str) -> String {
    let delivery = wait_for("a delivery", || {
        let reply = client.get(&format!("/events/poll?clientId={subscriber}&max=1")).expect(200);
        serde_json::from_str::<Vec<Members>>(&reply.text).unwrap().pop()
    });
    delivery["event"].get().into()
}

fn event_in(envelope: &str) -> String {
    serde_json::from_str::<Members>(envelope).unwrap()["event"].get().into()
}
