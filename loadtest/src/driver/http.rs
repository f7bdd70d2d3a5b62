//! `POST /events/publish` and `GET /feed`, which the Bun and nchan peers are also set up to serve.

use anyhow::{Context, Result, ensure};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::{FeedDriver, Interest, OnAnswer, OnEvent, PublishDriver};
use crate::codec::http::{self, Response};
use crate::codec::websocket::WebSocket;
use crate::codec::{Reassembly, line};
use crate::plan::Plan;

/// A topic name needs no escapes, so that a peer has nothing to decode.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-');

pub(super) struct Publish {
    headers: String,
    event_bytes: usize,
    unanswered: Option<usize>,
    input: Reassembly,
}

impl Publish {
    pub(super) fn new(plan: &Plan) -> Self {
        Self {
            headers: plan.endpoint.headers.clone(),
            event_bytes: plan.workload.event_bytes,
            unanswered: None,
            input: Reassembly::default(),
        }
    }
}

impl PublishDriver for Publish {
    fn route(&self, topic: &str) -> String {
        http::publish_head(&self.headers, topic, self.event_bytes)
    }

    fn write(&mut self, head: &str, id: usize, event: &[u8], output: &mut Vec<u8>) {
        output.extend_from_slice(head.as_bytes());
        output.extend_from_slice(event);
        self.unanswered = Some(id);
    }

    fn receive(&mut self, input: &mut [u8], _: &mut Vec<u8>, on: OnAnswer) -> Result<()> {
        self.input.feed(input, |bytes| {
            let Some(response) = Response::parse(bytes)? else { return Ok(None) };
            let unexpected = || format!("the server answered no request with {response}");
            // nchan answers 201 if the topic has a reader.
            let error = (!matches!(response.status, 201 | 202)).then(|| response.to_string());
            on(self.unanswered.take().with_context(unexpected)?, error)?;
            Ok(Some(response.length))
        })
    }
}

fn target(Interest { topic, subject, filter, .. }: &Interest) -> String {
    let mut target = format!("/feed?topic={}", utf8_percent_encode(topic, ESCAPED));
    for (key, value) in [("subject", subject), ("filter", filter)] {
        target.extend(
            value.as_ref().map(|it| format!("&{key}={}", utf8_percent_encode(it, ESCAPED))),
        );
    }
    target
}

/// One bare event in each WebSocket message.
pub(super) struct Socket(WebSocket);

impl Socket {
    pub(super) fn open(headers: &str, interest: &Interest, output: &mut Vec<u8>) -> Self {
        Self(WebSocket::open(headers, &target(interest), output))
    }
}

impl FeedDriver for Socket {
    fn receive(&mut self, input: &mut [u8], output: &mut Vec<u8>, on: OnEvent) -> Result<()> {
        self.0.receive(input, output, |event| {
            on(event);
            Ok(())
        })
    }

    fn is_open(&self) -> bool {
        // The server opens the feed before it sends the 101.
        self.0.is_open()
    }

    fn close(&self, output: &mut Vec<u8>) {
        self.0.close(output);
    }
}

/// Server-sent events.
#[derive(Default)]
pub(super) struct Stream {
    input: Reassembly,
    is_open: bool,
    /// The current message has an `event:` line, which only notices have.
    is_notice: bool,
}

impl Stream {
    pub(super) fn open(headers: &str, interest: &Interest, output: &mut Vec<u8>) -> Self {
        let target = target(interest);
        // The answer to HTTP/1.0 is not chunked.
        let request =
            format!("GET {target} HTTP/1.0\r\n{headers}Accept: text/event-stream\r\n\r\n");
        output.extend_from_slice(request.as_bytes());
        Self::default()
    }
}

impl FeedDriver for Stream {
    fn receive(&mut self, input: &mut [u8], _: &mut Vec<u8>, on: OnEvent) -> Result<()> {
        self.input.feed(input, |bytes| {
            if !self.is_open {
                let Some(response) = Response::parse(bytes)? else { return Ok(None) };
                ensure!(response.status == 200, "the server refused the feed: {response}");
                self.is_open = true;
                return Ok(Some(response.length));
            }
            let Some((line, length)) = line(bytes) else { return Ok(None) };
            match line.strip_prefix(b"data: ") {
                Some(event) if !self.is_notice => on(event),
                _ => {
                    self.is_notice =
                        !line.is_empty() && (self.is_notice || line.starts_with(b"event:"))
                }
            }
            Ok(Some(length))
        })
    }

    fn is_open(&self) -> bool {
        self.is_open
    }
}
