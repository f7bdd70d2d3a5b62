//! Follows one topic on the bare WebSocket feed.

use std::time::Duration;

use anyhow::Result;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::Client;
use crate::options::Selector;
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
            socket: WebSocket::open(&plan.endpoint.headers, &target, output),
            order: OrderCheck::new(plan.workload.lanes().to_topic(topic)),
        }
    }

    /// Asks for something near `topic` that is never published. Each `number` asks for another.
    pub(super) fn bystander(
        plan: &Plan,
        topic: u32,
        number: usize,
        by: Selector,
        output: &mut Vec<u8>,
    ) -> Self {
        use Selector::{Exact, Mixed, Prefix, Subject, Topic};

        let name = plan.topic_name(topic);
        let (key, value) = match by {
            Topic => ("topic", plan.name(format_args!("other{number}*"))),
            Subject => ("subject", format!("other{number}/>")),
            Exact => ("filter", format!(r#"{{"exact":{{"type":"load.other{number}"}}}}"#)),
            Prefix => ("filter", format!(r#"{{"prefix":{{"subject":"other{number}/"}}}}"#)),
            Mixed => {
                let by = [Topic, Subject, Exact, Prefix][number % 4];
                return Self::bystander(plan, topic, number, by, output);
            }
        };
        let mut target = format!("/feed?{key}={}", utf8_percent_encode(&value, NON_ALPHANUMERIC));
        if by != Topic {
            target += &format!("&topic={name}");
        }
        // With no lane of its own, whatever it gets counts as a stray.
        Self {
            socket: WebSocket::open(&plan.endpoint.headers, &target, output),
            order: OrderCheck::new(0..0),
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
