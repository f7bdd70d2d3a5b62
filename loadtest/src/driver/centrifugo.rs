//! Centrifugo's client protocol in JSON, for publishers and readers. Each WebSocket message holds as
//! many commands or replies as are ready, one on each line.

use std::io::Write;

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{FeedDriver, Interest, OnAnswer, OnEvent, PublishDriver};
use crate::codec::websocket::WebSocket;

const PATH: &str = "/connection/websocket";
const CONNECT: &str = r#"{"id":1,"connect":{}}"#;
/// Below this are the ids of the connect and the subscribe.
const FIRST_PUBLISH_ID: usize = 3;
/// A message is sent once it is this large, which is below the server's limit.
const MESSAGE_BYTES: usize = 32 << 10;

#[derive(Deserialize)]
struct Reply<'a> {
    id: Option<usize>,
    #[serde(borrow)]
    error: Option<&'a RawValue>,
    #[serde(borrow)]
    push: Option<Push<'a>>,
}

#[derive(Deserialize)]
struct Push<'a> {
    #[serde(borrow)]
    r#pub: Option<Publication<'a>>,
}

#[derive(Deserialize)]
struct Publication<'a> {
    #[serde(borrow)]
    data: &'a RawValue,
}

/// A connection, which sends its first commands as soon as it is open, and answers pings.
struct Link {
    socket: WebSocket,
    opening: Option<String>,
}

impl Link {
    fn open(headers: &str, opening: String, output: &mut Vec<u8>) -> Self {
        Self { socket: WebSocket::open(headers, PATH, output), opening: Some(opening) }
    }

    fn receive(
        &mut self,
        input: &mut [u8],
        output: &mut Vec<u8>,
        mut on: impl FnMut(Reply<'_>) -> Result<()>,
    ) -> Result<()> {
        let mut needs_pong = false;
        self.socket.receive(input, output, |message| {
            needs_pong |= message.split(|byte| *byte == b'\n').any(|line| line == b"{}");
            serde_json::Deserializer::from_slice(message)
                .into_iter()
                .try_for_each(|reply| on(reply?))
        })?;
        let opening = self.opening.take_if(|_| self.socket.is_open());
        for text in opening.as_deref().into_iter().chain(needs_pong.then_some("{}")) {
            self.socket.send(text.as_bytes(), output);
        }
        Ok(())
    }
}

pub(super) struct Publish {
    link: Link,
    commands: Vec<u8>,
    is_open: bool,
}

impl Publish {
    pub(super) fn open(headers: &str, output: &mut Vec<u8>) -> Self {
        Self {
            link: Link::open(headers, CONNECT.into(), output),
            commands: Vec::new(),
            is_open: false,
        }
    }
}

impl PublishDriver for Publish {
    fn route(&self, topic: &str) -> String {
        format!(r#"{{"publish":{{"channel":"{topic}","data":"#)
    }

    fn write(&mut self, head: &str, id: usize, event: &[u8], output: &mut Vec<u8>) {
        self.commands.extend_from_slice(head.as_bytes());
        self.commands.extend_from_slice(event);
        writeln!(self.commands, r#"}},"id":{}}}"#, FIRST_PUBLISH_ID + id).expect("it is a vector");
        if self.commands.len() >= MESSAGE_BYTES {
            self.flush(output);
        }
    }

    fn flush(&mut self, output: &mut Vec<u8>) {
        if let Some((_, commands)) = self.commands.split_last() {
            self.link.socket.send(commands, output);
            self.commands.clear();
        }
    }

    fn receive(&mut self, input: &mut [u8], output: &mut Vec<u8>, on: OnAnswer) -> Result<()> {
        self.link.receive(input, output, |reply| {
            self.is_open |= reply.id.is_some();
            let id = reply.id.and_then(|id| id.checked_sub(FIRST_PUBLISH_ID));
            id.map_or(Ok(()), |id| on(id, reply.error.map(RawValue::to_string)))
        })
    }

    fn is_open(&self) -> bool {
        self.is_open
    }

    fn close(&self, output: &mut Vec<u8>) {
        self.link.socket.close(output);
    }
}

pub(super) struct Follow {
    link: Link,
    is_subscribed: bool,
}

impl Follow {
    pub(super) fn open(headers: &str, interest: Interest, output: &mut Vec<u8>) -> Self {
        let subscribe = format!(r#"{{"id":2,"subscribe":{{"channel":"{}"}}}}"#, interest.topic);
        Self {
            link: Link::open(headers, format!("{CONNECT}\n{subscribe}"), output),
            is_subscribed: false,
        }
    }
}

impl FeedDriver for Follow {
    fn receive(&mut self, input: &mut [u8], output: &mut Vec<u8>, on: OnEvent) -> Result<()> {
        self.link.receive(input, output, |reply| {
            if let Some(error) = reply.error {
                bail!("the server said {error}");
            }
            self.is_subscribed |= reply.id == Some(2);
            if let Some(push) = reply.push {
                on(push.r#pub.context("the server broke off a feed")?.data.get().as_bytes());
            }
            Ok(())
        })
    }

    fn is_open(&self) -> bool {
        self.is_subscribed
    }

    fn close(&self, output: &mut Vec<u8>) {
        self.link.socket.close(output);
    }
}
