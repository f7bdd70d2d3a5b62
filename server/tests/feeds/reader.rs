//! A feed's reader, which presents every transport's messages in the form that `/ws` uses.

use crate::support::*;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Transport {
    Sse,
    /// `/feed` as a WebSocket.
    Bare,
    Multiplexed,
}

/// Dropping it closes its connection.
pub(crate) enum Reader {
    Sse(Sse),
    Bare(Socket),
    Multiplexed(Socket),
}

pub(crate) fn target(topic: &str, options: &Value) -> String {
    let field = |(name, value): (&String, &Value)| {
        format!("&{name}={}", encode(&value.as_str().map_or(value.to_string(), String::from)))
    };
    let fields: String = options.as_object().unwrap().iter().map(field).collect();
    format!("/feed?topic={}{fields}", encode(topic))
}

impl Transport {
    #[track_caller]
    pub(crate) fn open(self, broker: &Client, topic: &str, options: Value) -> Reader {
        match self {
            Self::Sse => Reader::Sse(broker.sse(&target(topic, &options))),
            Self::Bare => Reader::Bare(broker.socket(&target(topic, &options))),
            Self::Multiplexed => {
                let mut socket = broker.socket("/ws");
                let request = with(options, json!({"op": "feed", "id": 7, "topic": topic}));
                assert_eq!(socket.call(request), json!({"op": "ok", "id": 7}));
                Reader::Multiplexed(socket)
            }
        }
    }

    /// Opens a feed that has nothing before its `live`.
    #[track_caller]
    pub(crate) fn live(self, broker: &Client, topic: &str, options: Value) -> Reader {
        let mut reader = self.open(broker, topic, options);
        reader.expect("live");
        reader
    }
}

/// An event's id, a resync's reason, or another notice's name.
pub(crate) fn label(message: &Value) -> &str {
    match text(&message["op"]) {
        "event" => text(&message["event"]["id"]),
        "resync" => text(&message["reason"]),
        name => name,
    }
}

impl Reader {
    #[track_caller]
    pub(crate) fn next(&mut self) -> Value {
        match self {
            Self::Sse(stream) => {
                let found = stream.event();
                let Some(name) = &found.name else {
                    return json!({"op": "event", "event": found.json(), "cursor": found.id});
                };
                assert_eq!(found.id.as_deref(), found.json()["cursor"].as_str());
                with(found.json(), json!({"op": name}))
            }
            Self::Bare(socket) => json!({"op": "event", "event": socket.json()}),
            Self::Multiplexed(socket) => {
                let message = socket.json();
                assert_eq!(message["feed"], 7, "{message}");
                message
            }
        }
    }

    /// The next message, skipping `position` notices, which may come at any time.
    #[track_caller]
    pub(crate) fn next_message(&mut self) -> Value {
        loop {
            let message = self.next();
            if message["op"] != "position" {
                return message;
            }
        }
    }

    /// Asserts the [`label`]s of the next messages, and returns those. A bare WebSocket has no `live`.
    #[track_caller]
    pub(crate) fn expect(&mut self, labels: &str) -> Vec<Value> {
        let is_bare = matches!(self, Self::Bare(_));
        let mut messages = Vec::new();
        for wanted in labels.split(' ').filter(|label| !(is_bare && *label == "live")) {
            messages.push(self.next_message());
            let found: Vec<_> = messages.iter().map(label).collect();
            assert_eq!(found[found.len() - 1], wanted, "got {found:?} for {labels}");
        }
        messages
    }

    /// The events before the first message with this label, and that message.
    #[track_caller]
    pub(crate) fn until(&mut self, end: &str) -> (Vec<Value>, Value) {
        let mut events = Vec::new();
        loop {
            let message = self.next_message();
            if label(&message) == end {
                return (events, message);
            }
            assert_eq!(message["op"], "event", "{message} came before {end}");
            events.push(message);
        }
    }

    /// The numbers of the next events, sorted, since topics have no order between them.
    #[track_caller]
    pub(crate) fn next_numbers(&mut self, count: usize) -> Vec<u64> {
        let mut found = numbers(&(0..count).map(|_| self.next_message()).collect::<Vec<_>>());
        found.sort_unstable();
        found
    }

    /// Asserts a resync and what follows it. A bare WebSocket is closed instead.
    #[track_caller]
    pub(crate) fn expect_resync(&mut self, reason: &str, then: &str) {
        match self {
            Self::Bare(socket) => assert_eq!(socket.closed(), (4410, reason.into())),
            _ => _ = self.expect(&format!("{reason} {then}")),
        }
    }
}
