//! Follows one topic on the bare WebSocket feed.

use std::time::Duration;

use anyhow::Result;

use super::Client;
use crate::order::OrderCheck;
use crate::plan::Plan;
use crate::tally::Tally;
use crate::wire::websocket::WebSocket;

pub(super) struct Reader {
    socket: WebSocket,
    order: OrderCheck,
}

impl Reader {
    pub(super) fn new(plan: &Plan, topic: u32, output: &mut Vec<u8>) -> Self {
        let target = format!("/feed?topic={}", plan.topic_name(topic));
        Self {
            socket: WebSocket::open(&plan.endpoint.host, &target, output),
            order: OrderCheck::new(plan.workload.lanes().to_topic(topic)),
        }
    }
}

impl Client for Reader {
    fn receive(
        &mut self,
        input: &mut [u8],
        output: &mut Vec<u8>,
        tally: &mut Tally,
        now: Duration,
    ) -> Result<()> {
        self.socket.receive(input, output, |event| {
            tally.reader_got(event.as_bytes(), &mut self.order, now);
            Ok(())
        })
    }

    fn is_waiting(&self) -> bool {
        // The feed is in place before the 101.
        !self.socket.is_open()
    }

    fn close(&self, output: &mut Vec<u8>) {
        self.socket.close(output);
    }
}
