//! A worker on a JetStream pull consumer. It keeps pull requests ahead of its work, and asks for a
//! confirmation of the last ack of each read.

use std::time::Duration;

use anyhow::Result;

use super::Client;
use crate::codec::Reassembly;
use crate::codec::nats::{self, Operation};
use crate::jetstream::{self, WORKER_IN_FLIGHT};
use crate::plan::Plan;
use crate::recorder::Recorder;

const PULL_EVENTS: usize = WORKER_IN_FLIGHT / 2;

pub(super) struct PullWorker {
    /// Confirmations arrive on `{inbox}.{n}`, where `n` is the number of acks that they cover.
    inbox: String,
    pull_subject: String,
    input: Reassembly,
    /// How many events have been requested and not yet received.
    awaited: usize,
    is_open: bool,
}

impl PullWorker {
    pub(super) fn new(plan: &Plan, topic: u32, inbox: String, output: &mut Vec<u8>) -> Self {
        output.extend(nats::opening(Some(&format!("{inbox}.*"))));
        let pull_subject = jetstream::pull_subject(&plan.topic_name(topic));
        Self { inbox, pull_subject, input: Reassembly::default(), awaited: 0, is_open: false }
    }
}

impl Client for PullWorker {
    fn receive(
        &mut self,
        input: &mut [u8],
        output: &mut Vec<u8>,
        recorder: &mut Recorder,
        now: Duration,
    ) -> Result<()> {
        let (mut last_ack, mut acks) = (Vec::new(), 0);
        self.input.feed(input, |bytes| {
            let Some((operation, length)) = nats::parse(bytes)? else { return Ok(None) };
            match operation {
                Operation::Message { reply: Some(ack), payload, .. } => {
                    recorder.on_worker_event(payload, now);
                    if acks > 0 {
                        nats::write_publish(&last_ack, None, &[], output);
                    }
                    ack.clone_into(&mut last_ack);
                    acks += 1;
                }
                Operation::Message { subject, .. } => {
                    recorder.on_acked(nats::reply_number(subject).unwrap_or(0) as u64);
                }
                Operation::Ping => output.extend_from_slice(nats::PONG),
                Operation::Pong => self.is_open = true,
                Operation::Other => {}
            }
            Ok(Some(length))
        })?;
        if acks > 0 {
            nats::write_publish(&last_ack, Some((&self.inbox, acks)), &[], output);
        }
        self.awaited = self.awaited.saturating_sub(acks);
        while self.awaited + PULL_EVENTS <= WORKER_IN_FLIGHT {
            let request = format!(r#"{{"batch":{PULL_EVENTS}}}"#);
            let subject = self.pull_subject.as_bytes();
            nats::write_publish(subject, Some((&self.inbox, 0)), request.as_bytes(), output);
            self.awaited += PULL_EVENTS;
        }
        Ok(())
    }

    fn is_waiting(&self) -> bool {
        !self.is_open
    }

    fn close(&self, _output: &mut Vec<u8>) {}
}
