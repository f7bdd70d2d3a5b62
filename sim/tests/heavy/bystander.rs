//! A user who publishes to a topic of its own, and reads each event back on a feed and a stream.

use std::collections::VecDeque;

use millrace_core::{
    Answer, ApiError, Caller, ConnectionId, Delivery, DeliveryId, FeedRequest, Offset, Request,
    RequestId, Shard,
};

use crate::requests::{name, publish, subscribe, topics, user};

/// The bystander's connections and requests have these ids, and the heavy client has the rest.
pub(crate) const FEED: ConnectionId = ConnectionId(0);
pub(crate) const STREAM: ConnectionId = ConnectionId(1);
pub(crate) const REQUEST: RequestId = RequestId(0);

const NAME: &str = "bystander";
const TURNS_PER_EVENT: u64 = 8;

pub(crate) struct Bystander {
    caller: Caller,
    /// The last offset that has come back as a receipt, on the feed and on the stream.
    received: [u64; 3],
    published: u64,
    /// The turns in which the events were published that have yet to come back in all three ways.
    waiting: VecDeque<u64>,
    unacked: Vec<DeliveryId>,
}

impl Bystander {
    pub(crate) fn new() -> Self {
        let (waiting, unacked) = Default::default();
        Self { caller: user(NAME), received: [0; 3], published: 0, waiting, unacked }
    }

    pub(crate) fn connect(shard: &mut Shard<()>) {
        let caller = user(NAME);
        shard.request(REQUEST, &caller, subscribe(NAME, NAME, |_| ()));
        shard.open_feed(REQUEST, FEED, (), &caller, FeedRequest::new(topics(NAME)));
        shard.open_stream(STREAM, (), &caller, name(NAME));
    }

    /// Returns what the bystander sends in this turn.
    pub(crate) fn input(&mut self, turn: u64) -> impl FnOnce(&mut Shard<()>) + use<> {
        let mut requests = Vec::new();
        if turn.is_multiple_of(TURNS_PER_EVENT) {
            self.published += 1;
            self.waiting.push_back(turn);
            requests.push(publish(NAME, self.published as usize, ""));
            let ids = std::mem::take(&mut self.unacked);
            requests.extend((!ids.is_empty()).then_some(Request::Ack(ids)));
        }
        let caller = self.caller.clone();
        move |shard| requests.into_iter().for_each(|it| shard.request(REQUEST, &caller, it))
    }

    /// The turn in which the oldest event was published that has not come back.
    pub(crate) fn waits_since(&mut self) -> Option<u64> {
        let missing = self.published - self.received.iter().min().expect("there are three");
        self.waiting.drain(..self.waiting.len() - missing as usize);
        self.waiting.front().copied()
    }

    pub(crate) fn slowest_path(&self) -> &'static str {
        let paths = self.received.iter().zip(["publish", "feed", "stream"]);
        paths.min().expect("there are three").1
    }

    pub(crate) fn on_answer(&mut self, answer: Result<Answer, ApiError>) {
        match answer {
            Ok(Answer::Accepted(receipt)) => self.receive(0, receipt.offset()),
            Ok(_) => {}
            Err(error) => panic!("the bystander is refused: {error}"),
        }
    }

    pub(crate) fn on_event(&mut self, offset: Offset) {
        self.receive(1, offset);
    }

    pub(crate) fn on_delivery(&mut self, delivery: &Delivery) {
        self.unacked.push(delivery.id);
        // After a restart, what was acked last may come again.
        if delivery.offset().0 > self.received[2] {
            self.receive(2, delivery.offset());
        }
    }

    fn receive(&mut self, path: usize, offset: Offset) {
        self.received[path] += 1;
        assert_eq!(offset.0, self.received[path], "the bystander misses an event, on path {path}");
    }
}
