//! A member of a `LOAD_BALANCE` group. It acks all the deliveries of one read in one message.

use std::time::Duration;

use anyhow::{Context, Result, bail};

use super::Client;
use crate::codec::multiplex::{self, Incoming, Op, Request};
use crate::codec::websocket::WebSocket;
use crate::plan::Plan;
use crate::recorder::Recorder;

const SUBSCRIBE_ID: usize = 1;
const UNSUBSCRIBE_ID: usize = 2;
/// Acks take the ids from here up.
const FIRST_ACK_ID: usize = 3;

#[derive(PartialEq)]
enum Stage {
    Connecting,
    Subscribing,
    Working,
    Unsubscribing,
    Gone,
}

pub(super) struct Worker {
    socket: WebSocket,
    topic: String,
    client_id: String,
    stage: Stage,
    next_ack_id: usize,
}

impl Worker {
    pub(super) fn new(plan: &Plan, topic: u32, client_id: String, output: &mut Vec<u8>) -> Self {
        Self {
            socket: WebSocket::open(&plan.feeds.headers, multiplex::PATH, output),
            topic: plan.topic_name(topic),
            client_id,
            stage: Stage::Connecting,
            next_ack_id: FIRST_ACK_ID,
        }
    }

    fn subscribe(&mut self, output: &mut Vec<u8>) {
        let request = Request::Subscribe {
            id: SUBSCRIBE_ID,
            client_id: &self.client_id,
            topic: &self.topic,
            mode: "LOAD_BALANCE",
            group: "workers",
        };
        self.socket.send(&request.to_json(), output);
        self.stage = Stage::Subscribing;
    }

    fn ack(&mut self, delivery_ids: &[String], output: &mut Vec<u8>) {
        self.socket.send(&Request::Ack { id: self.next_ack_id, delivery_ids }.to_json(), output);
        self.next_ack_id += 1;
    }
}

impl Client for Worker {
    fn receive(
        &mut self,
        input: &mut [u8],
        output: &mut Vec<u8>,
        recorder: &mut Recorder,
        now: Duration,
    ) -> Result<()> {
        let mut delivery_ids = Vec::new();
        self.socket.receive(input, output, |bytes| {
            let (message, text) = Incoming::parse(bytes)?;
            let missing_field = |field| format!("no {field} in the message {text}");
            match (message.op, message.id) {
                (Op::Delivery, _) => {
                    let event = message.event.with_context(|| missing_field("event"))?;
                    recorder.on_worker_event(event.get().as_bytes(), now);
                    delivery_ids
                        .push(message.delivery_id.with_context(|| missing_field("deliveryId"))?);
                }
                (Op::Ok, Some(SUBSCRIBE_ID)) => self.stage = Stage::Working,
                (Op::Ok, Some(UNSUBSCRIBE_ID)) => self.stage = Stage::Gone,
                (Op::Ok, _) => {
                    recorder.on_acked(message.count.with_context(|| missing_field("count"))?)
                }
                (Op::Error, _) => bail!("the server refused a request: {text}"),
                _ => {}
            }
            Ok(())
        })?;

        if self.stage == Stage::Connecting && self.socket.is_open() {
            self.subscribe(output);
        }
        if !delivery_ids.is_empty() {
            self.ack(&delivery_ids, output);
        }
        Ok(())
    }

    fn is_waiting(&self) -> bool {
        !matches!(self.stage, Stage::Working | Stage::Gone)
    }

    fn leave(&mut self, output: &mut Vec<u8>) {
        if self.stage == Stage::Working {
            let (client_id, topic) = (self.client_id.as_str(), self.topic.as_str());
            let request = Request::Unsubscribe { id: UNSUBSCRIBE_ID, client_id, topic };
            self.socket.send(&request.to_json(), output);
            self.stage = Stage::Unsubscribing;
        }
    }

    fn close(&self, output: &mut Vec<u8>) {
        self.socket.close(output);
    }
}
