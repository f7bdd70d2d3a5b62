//! The common calls of the traffic port. Each panics unless it succeeds.

use std::time::Duration;

use crate::{Client, Value, encode, eventually, json, with};

impl Client {
    /// Publishes one event, and returns the receipt.
    #[track_caller]
    pub fn publish(&self, topic: &str, event: &(impl ToString + ?Sized)) -> Value {
        self.post(&format!("/events/publish?topic={}", encode(topic)), event.to_string())
            .expect(202)
            .json()
    }

    /// Publishes a batch, and returns the receipt.
    #[track_caller]
    pub fn publish_batch(&self, topic: &str, events: impl IntoIterator<Item = Value>) -> Value {
        let target = format!("/events/publish-batch?topic={}", encode(topic));
        self.post(&target, Value::from_iter(events)).expect(202).json()
    }

    /// Subscribes with the default options.
    #[track_caller]
    pub fn subscribe(&self, client: &str, topic: &str, mode: &str) -> Value {
        self.subscribe_with(client, topic, mode, json!({}))
    }

    /// Subscribes with an object of options.
    #[track_caller]
    pub fn subscribe_with(&self, client: &str, topic: &str, mode: &str, options: Value) -> Value {
        let body = with(json!({"clientId": client, "topic": topic, "mode": mode}), options);
        self.post("/events/subscribe", body).expect(200).json()
    }

    /// Returns whether there was such a subscription.
    #[track_caller]
    pub fn unsubscribe(&self, client: &str, topic: &str) -> bool {
        let body = json!({"clientId": client, "topic": topic});
        self.post("/events/unsubscribe", body).expect(200).json()["removed"] == true
    }

    /// Polls once.
    #[track_caller]
    pub fn poll(&self, client: &str, max: usize, timeout: Duration) -> Vec<Value> {
        let (client, timeout) = (encode(client), timeout.as_millis());
        let reply =
            self.get(&format!("/events/poll?clientId={client}&max={max}&timeoutMs={timeout}"));
        serde_json::from_str(&reply.expect(200).text).unwrap()
    }

    /// Polls until it has exactly `count` deliveries, and acks none.
    #[track_caller]
    pub fn take(&self, client: &str, count: usize) -> Vec<Value> {
        let mut taken = Vec::new();
        eventually(&format!("{client} gets {count} deliveries"), || {
            taken.extend(self.poll(client, count - taken.len(), Duration::from_secs(1)));
            taken.len() >= count
        });
        taken
    }

    /// Asserts that a short poll finds nothing.
    #[track_caller]
    pub fn assert_drained(&self, client: &str) {
        assert_eq!(self.poll(client, 100, Duration::from_millis(200)), [] as [Value; 0]);
    }

    /// Acks some deliveries in one call, and returns how many the broker knew.
    #[track_caller]
    pub fn ack(&self, deliveries: &[Value]) -> usize {
        let ids: Vec<_> = deliveries.iter().map(|delivery| &delivery["deliveryId"]).collect();
        let answer = self.post("/events/ack", json!({"deliveryIds": ids})).expect(200).json();
        answer["count"].as_u64().unwrap() as usize
    }
}
