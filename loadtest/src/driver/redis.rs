//! Redis: pub/sub channels, or a stream if the events must be stored.

use std::collections::VecDeque;

use anyhow::{Context, Result, bail};

use super::{FeedDriver, Interest, OnAnswer, OnEvent, PublishDriver};
use crate::codec::Reassembly;
use crate::codec::resp::{self, Reply};

#[derive(Default)]
pub(super) struct Publish {
    is_stored: bool,
    unanswered: VecDeque<usize>,
    input: Reassembly,
}

impl Publish {
    pub(super) fn new(is_stored: bool) -> Self {
        Self { is_stored, ..Self::default() }
    }
}

impl PublishDriver for Publish {
    fn route(&self, topic: &str) -> String {
        topic.to_owned()
    }

    fn write(&mut self, topic: &str, id: usize, event: &[u8], output: &mut Vec<u8>) {
        match self.is_stored {
            true => {
                resp::write_command(&[b"XADD", topic.as_bytes(), b"*", b"event", event], output)
            }
            false => resp::write_command(&[b"PUBLISH", topic.as_bytes(), event], output),
        }
        self.unanswered.push_back(id);
    }

    fn receive(&mut self, input: &mut [u8], _: &mut Vec<u8>, on: OnAnswer) -> Result<()> {
        self.input.feed(input, |bytes| {
            let Some((reply, length)) = resp::parse(bytes)? else { return Ok(None) };
            let error = match reply {
                Reply::Value(_) => None,
                Reply::Error(reason) => Some(String::from_utf8_lossy(reason).into()),
            };
            on(self.unanswered.pop_front().context("the server answered no request")?, error)?;
            Ok(Some(length))
        })
    }
}

#[derive(Default)]
pub(super) struct Follow {
    input: Reassembly,
    is_subscribed: bool,
}

impl Follow {
    pub(super) fn open(interest: &Interest, output: &mut Vec<u8>) -> Self {
        resp::write_command(&[b"SUBSCRIBE", interest.topic.as_bytes()], output);
        Self::default()
    }
}

impl FeedDriver for Follow {
    fn receive(&mut self, input: &mut [u8], _: &mut Vec<u8>, on: OnEvent) -> Result<()> {
        self.input.feed(input, |bytes| {
            let Some((reply, length)) = resp::parse(bytes)? else { return Ok(None) };
            match reply {
                Reply::Value(event) if self.is_subscribed => on(event),
                Reply::Value(_) => self.is_subscribed = true,
                Reply::Error(reason) => {
                    bail!("the server said {}", String::from_utf8_lossy(reason))
                }
            }
            Ok(Some(length))
        })
    }

    fn is_open(&self) -> bool {
        self.is_subscribed
    }
}
