//! NATS. Publishers stream over TCP, and only JetStream answers them. Readers use TCP or its WebSocket.

use anyhow::{Context, Result};

use super::{FeedDriver, Interest, OnAnswer, OnEvent, PublishDriver};
use crate::codec::Reassembly;
use crate::codec::nats::{self, Operation};
use crate::codec::websocket::WebSocket;

pub(super) struct Publish {
    inbox: Option<String>,
    input: Reassembly,
    is_open: bool,
}

impl Publish {
    pub(super) fn open(inbox: Option<String>, output: &mut Vec<u8>) -> Self {
        output.extend(nats::opening(inbox.as_ref().map(|inbox| format!("{inbox}.*")).as_deref()));
        Self { inbox, input: Reassembly::default(), is_open: false }
    }
}

impl PublishDriver for Publish {
    fn route(&self, topic: &str) -> String {
        topic.to_owned()
    }

    fn write(&mut self, topic: &str, id: usize, event: &[u8], output: &mut Vec<u8>) {
        let reply = self.inbox.as_deref().map(|inbox| (inbox, id));
        nats::write_publish(topic.as_bytes(), reply, event, output);
    }

    fn receive(&mut self, input: &mut [u8], output: &mut Vec<u8>, on: OnAnswer) -> Result<()> {
        self.input.feed(input, |bytes| {
            let Some((operation, length)) = nats::parse(bytes)? else { return Ok(None) };
            match operation {
                Operation::Message { subject, payload, .. } => {
                    let is_error = !payload.starts_with(br#"{"stream""#);
                    let id =
                        nats::reply_number(subject).context("the server answered no request")?;
                    on(id, is_error.then(|| String::from_utf8_lossy(payload).into()))?;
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

pub(super) struct Follow {
    socket: Option<WebSocket>,
    /// Held until the socket is open and the subscription can be requested.
    topic: Option<String>,
    input: Reassembly,
    is_subscribed: bool,
}

impl Follow {
    /// With `headers`, it opens a WebSocket.
    pub(super) fn open(headers: Option<&str>, interest: Interest, output: &mut Vec<u8>) -> Self {
        let (socket, mut topic) =
            (headers.map(|it| WebSocket::open(it, "/", output)), Some(interest.topic));
        if let Some(topic) = topic.take_if(|_| socket.is_none()) {
            output.extend(nats::opening(Some(&topic)));
        }
        Self { socket, topic, input: Reassembly::default(), is_subscribed: false }
    }
}

impl FeedDriver for Follow {
    fn receive(&mut self, input: &mut [u8], output: &mut Vec<u8>, on: OnEvent) -> Result<()> {
        let mut needs_pong = false;
        let mut read = |input: &[u8]| {
            self.input.feed(input, |bytes| {
                let Some((operation, length)) = nats::parse(bytes)? else { return Ok(None) };
                match operation {
                    Operation::Message { payload, .. } => on(payload),
                    Operation::Ping => needs_pong = true,
                    Operation::Pong => self.is_subscribed = true,
                    Operation::Other => {}
                }
                Ok(Some(length))
            })
        };
        let Some(socket) = &mut self.socket else {
            return read(input).map(|()| output.extend(if needs_pong { nats::PONG } else { &[] }));
        };
        socket.receive(input, output, read)?;
        if let Some(topic) = self.topic.take_if(|_| socket.is_open()) {
            socket.send(&nats::opening(Some(&topic)), output);
        }
        if needs_pong {
            socket.send(nats::PONG, output);
        }
        Ok(())
    }

    fn is_open(&self) -> bool {
        self.is_subscribed
    }

    fn close(&self, output: &mut Vec<u8>) {
        self.socket.iter().for_each(|socket| socket.close(output));
    }
}
