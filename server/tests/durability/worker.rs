//! A member of a group, which behaves the same over each of the four transports.

use crate::support::*;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Transport {
    Poll,
    Sse,
    WebSocket,
    Multiplexed,
}

/// Dropping it closes its connection.
pub(crate) struct Worker<'a> {
    broker: &'a Broker,
    name: &'static str,
    connection: Connection,
}

enum Connection {
    Poll,
    Sse(Sse),
    /// A WebSocket, and the name of the field that holds a message's kind.
    Socket(Socket, &'static str),
}

impl Transport {
    /// Joins a group on [`TOPIC`], and connects.
    pub(crate) fn join<'a>(
        self,
        broker: &'a Broker,
        name: &'static str,
        options: Value,
    ) -> Worker<'a> {
        if self != Self::Multiplexed {
            broker.join(name, options.clone());
        }
        let stream = format!("/events/stream?clientId={name}");
        let connection = match self {
            Self::Poll => Connection::Poll,
            Self::Sse => Connection::Sse(broker.sse(&stream)),
            Self::WebSocket => Connection::Socket(broker.socket(&stream), "type"),
            Self::Multiplexed => {
                let mut socket = broker.socket("/ws");
                let subscribe = json!({"op": "subscribe", "id": 1, "clientId": name, "topic": TOPIC, "mode": "LOAD_BALANCE"});
                assert_eq!(socket.call(with(subscribe, options))["op"], "ok");
                Connection::Socket(socket, "op")
            }
        };
        Worker { broker, name, connection }
    }
}

impl Worker<'_> {
    /// The next delivery, as the text that was received.
    pub(crate) fn text(&mut self) -> String {
        match &mut self.connection {
            Connection::Poll => {
                let poll = format!("/events/poll?clientId={}&max=1&timeoutMs=50000", self.name);
                self.broker.get(&poll).expect(200).text.trim_matches(['[', ']']).into()
            }
            Connection::Sse(stream) => stream.event().data,
            Connection::Socket(socket, _) => socket.text(),
        }
    }

    pub(crate) fn take(&mut self, count: usize) -> Vec<Value> {
        (0..count).map(|_| self.text().parse().expect("a delivery")).collect()
    }

    /// Takes deliveries and acks each before the next, since the broker redelivers a lost worker's
    /// events one at a time.
    pub(crate) fn work(&mut self, count: usize) -> Vec<Value> {
        let one = |_| {
            let taken = self.take(1);
            self.ack(&taken);
            taken
        };
        (0..count).flat_map(one).collect()
    }

    /// Acks deliveries, and waits until the broker has counted them, since acks on a socket get no
    /// answer.
    pub(crate) fn ack(&mut self, deliveries: &[Value]) {
        let before = self.broker.metric("eventmesh_ack_count");
        let ids =
            Value::from_iter(deliveries.iter().map(|delivery| delivery["deliveryId"].clone()));
        self.send("ack", json!({"deliveryIds": ids}));
        self.broker.await_metric("eventmesh_ack_count", before + deliveries.len() as u64);
    }

    pub(crate) fn nack(&mut self, delivery: &Value, options: Value) {
        self.send("nack", with(options, json!({"deliveryId": delivery["deliveryId"]})));
    }

    fn send(&mut self, verb: &str, fields: Value) {
        match &mut self.connection {
            Connection::Socket(socket, kind) => socket.send(with(fields, json!({*kind: verb}))),
            Connection::Poll | Connection::Sse(_) => {
                _ = self.broker.post(&format!("/events/{verb}"), fields).expect(200)
            }
        }
    }

    /// Leaves without acking. A poller has no connection to close, so it unsubscribes.
    pub(crate) fn quit(self) {
        if matches!(self.connection, Connection::Poll) {
            assert!(self.broker.unsubscribe(self.name, TOPIC));
        }
    }
}
