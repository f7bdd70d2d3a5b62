//! Millrace's `/ws`.

use anyhow::{Context, Result, bail};

use super::{FeedDriver, Interest, OnAnswer, OnEvent, PublishDriver};
use crate::codec::multiplex::{self, Incoming, Op, Request};
use crate::codec::websocket::WebSocket;
use crate::plan::Plan;

pub(super) struct Publish {
    socket: WebSocket,
    request: Vec<u8>,
}

impl Publish {
    pub(super) fn open(plan: &Plan, output: &mut Vec<u8>) -> Self {
        let socket = WebSocket::open(&plan.endpoint.headers, multiplex::PATH, output);
        Self { socket, request: Vec::new() }
    }
}

impl PublishDriver for Publish {
    fn route(&self, topic: &str) -> String {
        multiplex::publish_head(topic)
    }

    fn write(&mut self, head: &str, id: usize, event: &[u8], output: &mut Vec<u8>) {
        self.request.clear();
        self.request.extend_from_slice(head.as_bytes());
        self.request.extend_from_slice(event);
        multiplex::write_publish_tail(id, &mut self.request);
        self.socket.send(&self.request, output);
    }

    fn receive(&mut self, input: &mut [u8], output: &mut Vec<u8>, on: OnAnswer) -> Result<()> {
        self.socket.receive(input, output, |bytes| {
            let (Incoming { op, id, .. }, text) = Incoming::parse(bytes)?;
            let id = || id.with_context(|| format!("the server answered no request with {text}"));
            match op {
                Op::Ok => on(id()?, None),
                Op::Error => on(id()?, Some(text.to_owned())),
                _ => Ok(()),
            }
        })
    }

    fn is_open(&self) -> bool {
        self.socket.is_open()
    }

    fn close(&self, output: &mut Vec<u8>) {
        self.socket.close(output);
    }
}

pub(super) struct Follow {
    socket: WebSocket,
    /// Held until the socket is open and the feed can be requested.
    interest: Option<Interest>,
    feed_id: usize,
    is_live: bool,
}

impl Follow {
    pub(super) fn open(headers: &str, interest: Interest, output: &mut Vec<u8>) -> Self {
        let socket = WebSocket::open(headers, multiplex::PATH, output);
        Self { socket, feed_id: interest.feed_id, interest: Some(interest), is_live: false }
    }
}

impl FeedDriver for Follow {
    fn receive(&mut self, input: &mut [u8], output: &mut Vec<u8>, on: OnEvent) -> Result<()> {
        self.socket.receive(input, output, |bytes| {
            let (Incoming { op, feed, event, .. }, text) = Incoming::parse(bytes)?;
            match op {
                Op::Event if feed != Some(self.feed_id) => {
                    bail!("an event names another feed: {text}")
                }
                Op::Event => {
                    on(event.with_context(|| format!("no event in {text}"))?.get().as_bytes())
                }
                Op::Live => self.is_live = true,
                Op::Error | Op::Resync => bail!("the server broke off a feed: {text}"),
                Op::Ok | Op::Delivery | Op::Other => {}
            }
            Ok(())
        })?;
        if let Some(Interest { feed_id, topic, subject, .. }) =
            &self.interest.take_if(|_| self.socket.is_open())
        {
            let subject = subject.as_deref();
            let feed = Request::Feed { id: *feed_id, topic, subject, snapshot: false, after: None };
            self.socket.send(&feed.to_json(), output);
        }
        Ok(())
    }

    fn is_open(&self) -> bool {
        self.is_live
    }

    fn close(&self, output: &mut Vec<u8>) {
        self.socket.close(output);
    }
}
