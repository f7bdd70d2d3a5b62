//! JetStream's fast batches, which NATS has from 2.14 on. Each is answered once, for all its events.

use std::collections::VecDeque;
use std::fmt::Write;

use anyhow::{Context, Result};

use super::{OnAnswer, PublishDriver};
use crate::codec::Reassembly;
use crate::codec::nats::{self, Operation};

const START: u8 = 0;
const APPEND: u8 = 1;
const COMMIT: u8 = 2;
/// Commits the batch without adding an event.
const END: u8 = 3;

pub(super) struct Publish {
    inbox: String,
    events_max: usize,
    topic: String,
    /// The start of each reply subject of the open batch, and the ids of its events.
    reply: String,
    ids: Vec<usize>,
    batches: usize,
    unanswered: VecDeque<Vec<usize>>,
    input: Reassembly,
    is_open: bool,
}

impl Publish {
    pub(super) fn open(inbox: String, events_max: u32, output: &mut Vec<u8>) -> Self {
        output.extend(nats::opening(Some(&format!("{inbox}.>"))));
        let (topic, reply, ids, batches, unanswered, input, is_open) = Default::default();
        Self {
            inbox,
            events_max: events_max as usize,
            topic,
            reply,
            ids,
            batches,
            unanswered,
            input,
            is_open,
        }
    }

    fn write_message(
        &mut self,
        sequence: usize,
        operation: u8,
        event: &[u8],
        output: &mut Vec<u8>,
    ) {
        let (mut digits, operation) = (itoa::Buffer::new(), [b'.', b'0' + operation]);
        let reply =
            [self.reply.as_bytes(), digits.format(sequence).as_bytes(), &operation, b".$FI "];
        for part in [b"PUB ", self.topic.as_bytes(), b" "].into_iter().chain(reply) {
            output.extend_from_slice(part);
        }
        crate::codec::write_counted(event, output);
    }
}

impl PublishDriver for Publish {
    fn route(&self, topic: &str) -> String {
        topic.to_owned()
    }

    fn write(&mut self, topic: &str, id: usize, event: &[u8], output: &mut Vec<u8>) {
        if self.ids.is_empty() {
            self.batches += 1;
            topic.clone_into(&mut self.topic);
            self.reply.clear();
            write!(self.reply, "{}.b{}.{}.fail.", self.inbox, self.batches, self.events_max)
                .expect("it is a string");
        }
        self.ids.push(id);
        let operation = match self.ids.len() {
            len if len == self.events_max => COMMIT,
            1 => START,
            _ => APPEND,
        };
        self.write_message(self.ids.len(), operation, event, output);
        if operation == COMMIT {
            self.unanswered.push_back(std::mem::take(&mut self.ids));
        }
    }

    /// A batch that is not full is ended only when nothing else is under way.
    fn flush(&mut self, output: &mut Vec<u8>) {
        if self.unanswered.is_empty() && !self.ids.is_empty() {
            self.write_message(self.ids.len() + 1, END, &[], output);
            self.unanswered.push_back(std::mem::take(&mut self.ids));
        }
    }

    fn receive(&mut self, input: &mut [u8], output: &mut Vec<u8>, on: OnAnswer) -> Result<()> {
        self.input.feed(input, |bytes| {
            let Some((operation, length)) = nats::parse(bytes)? else { return Ok(None) };
            match operation {
                // The generator keeps a window of its own, and so has no use for flow control.
                Operation::Message { payload, .. } if payload.starts_with(br#"{"type":"ack""#) => {}
                Operation::Message { payload, .. } => {
                    let error = (!payload.starts_with(br#"{"stream""#))
                        .then(|| String::from_utf8_lossy(payload).into_owned());
                    let ids =
                        self.unanswered.pop_front().context("the server answered no request")?;
                    ids.into_iter().try_for_each(|id| on(id, error.clone()))?;
                }
                Operation::Ping => output.extend_from_slice(nats::PONG),
                Operation::Pong => self.is_open = true,
                Operation::Other => {}
            }
            Ok(Some(length))
        })
    }

    fn is_open(&self) -> bool {
        self.is_open
    }
}
