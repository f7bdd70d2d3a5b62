//! WebSocket framing, and the two simple protocols on top of it. `/ws` is in `multiplexed`.

use std::time::Duration;

use millrace_core::{Answer, ApiError, FeedNotice, Topics};
use millrace_proto_http::{Decompressor, Error as BodyError};
use millrace_proto_ws::{Decoder, Error, Message, Role, write_close, write_pong};

use super::http_reader::decompress_step;
use super::{Attachment, Context, Core, Flow, Push, Session, review_login};
use crate::api::{self, Format};
use crate::config::Config;
use crate::transport::Transport;

/// Close codes of RFC 6455.
const NORMAL: u16 = 1000;
pub(super) const UNSUPPORTED_DATA: u16 = 1003;

pub(super) const BINARY_ERROR: &str = "messages must be text, not binary";

/// Handles frames, pings and the closing handshake, and passes each message on to `P`.
pub(crate) struct WebSocketSession<P> {
    decoder: Decoder,
    inflating: Option<Box<Inflating>>,
    subprotocol: P,
}

/// A compressed message, which may take several turns to inflate.
struct Inflating {
    is_text: bool,
    decompressor: Decompressor,
}

/// What the messages of a WebSocket mean. The methods that [`Session`] also has mean the same.
pub(super) trait Subprotocol {
    fn on_text(&mut self, text: &str, cx: &mut Context<'_, impl Transport>, core: &mut Core);

    fn on_binary(&mut self, bytes: &[u8], cx: &mut Context<'_, impl Transport>);

    /// Goes on with input that it has kept. No message is read while it is [`Flow::Blocked`].
    fn read_kept(&mut self, _cx: &mut Context<'_, impl Transport>, _core: &mut Core) -> Flow {
        Flow::NeedsInput
    }

    fn buffered_bytes(&self) -> usize {
        0
    }

    /// Handles what only a subprotocol can, which is a [`Push::Block`].
    fn on_push(&mut self, _push: Push<'_>, _cx: &mut Context<'_, impl Transport>) {}

    /// Does the work that came up while the core ran. It is called before any input is read.
    fn on_resume(&mut self, _cx: &mut Context<'_, impl Transport>, _core: &mut Core) {}

    fn on_answer(
        &mut self,
        _tag: u64,
        _answer: Result<Answer, ApiError>,
        _cx: &mut Context<'_, impl Transport>,
    ) {
    }

    fn on_notice(
        &mut self,
        format: Format,
        notice: FeedNotice,
        cx: &mut Context<'_, impl Transport>,
    ) {
        let mut is_over = false;
        cx.write(|out| is_over = format.write_feed_notice(out, notice));
        if is_over {
            self.on_feed_end(format, cx);
        }
    }

    /// Handles the end of the feed that has this format.
    fn on_feed_end(&mut self, _format: Format, cx: &mut Context<'_, impl Transport>) {
        cx.finish();
    }

    fn on_login_expires(&mut self, _unix_ms: u64, _cx: &mut Context<'_, impl Transport>) {}

    fn attachments(&self) -> Vec<Attachment>;

    fn is_waiting(&self) -> bool {
        true
    }
}

impl<P> WebSocketSession<P> {
    pub(super) fn new(subprotocol: P, compresses: bool, config: &Config) -> Self {
        let decoder =
            Decoder::new(Role::Server, config.message_bytes_max()).with_compression(compresses);
        Self { decoder, inflating: None, subprotocol }
    }

    /// Takes a step of inflating, and returns the message once it is whole.
    fn inflate(
        &mut self,
        mut message: Box<Inflating>,
        cx: &Context<'_, impl Transport>,
    ) -> Result<Option<Message<'static>>, Error> {
        match decompress_step(&mut message.decompressor, cx) {
            Ok(Some(payload)) => Message::inflated(message.is_text, payload).map(Some),
            Ok(None) => {
                self.inflating = Some(message);
                Ok(None)
            }
            Err(BodyError::DecompressedTooLarge { bytes_max }) => {
                Err(Error::MessageTooLarge { bytes_max })
            }
            Err(_) => Err(Error::Inflate),
        }
    }
}

impl<P: Subprotocol> Session for WebSocketSession<P> {
    fn on_bytes(
        &mut self,
        mut input: &mut [u8],
        cx: &mut Context<'_, impl Transport>,
        core: &mut Core,
    ) -> (usize, Flow) {
        let len = input.len();
        self.subprotocol.on_resume(cx, core);
        review_login(self, cx, core);
        let flow = loop {
            if cx.has_session_ended() {
                break Flow::SessionEnded;
            }
            if let flow @ (Flow::Blocked | Flow::SessionEnded) =
                self.subprotocol.read_kept(cx, core)
            {
                break flow;
            }
            let has_input = !input.is_empty() || self.inflating.is_some();
            if has_input && (cx.shard.is_draining || !cx.has_credit()) {
                break Flow::Blocked;
            }
            let before = input.len();
            let message = match self.inflating.take() {
                Some(message) => self.inflate(message, cx),
                None => self.decoder.decode(&mut input),
            };
            match &message {
                Ok(None) => cx.shard.pacing.charge((before - input.len()) / 4),
                Ok(Some(Message::Text(text))) => cx.charge_request(text.len()),
                _ => cx.charge_request(0),
            }
            match message {
                Ok(None) if self.inflating.is_some() => {}
                Ok(None) => break Flow::NeedsInput,
                Ok(Some(Message::Compressed { is_text, payload })) => {
                    let decompressor =
                        Decompressor::of_message(payload.into(), cx.config.message_bytes_max());
                    self.inflating = Some(Inflating { is_text, decompressor }.into());
                }
                Ok(Some(Message::Text(text))) => {
                    cx.shard.traffic().requests.add(1);
                    self.subprotocol.on_text(&text, cx, core);
                }
                Ok(Some(Message::Binary(bytes))) => self.subprotocol.on_binary(&bytes, cx),
                Ok(Some(Message::Ping(payload))) => cx.write_now(|out| write_pong(out, &payload)),
                Ok(Some(Message::Pong(_))) => {}
                Ok(Some(Message::Close { code, .. })) => close(code.unwrap_or(NORMAL), "", cx),
                Err(error) => {
                    cx.shard.traffic().closed_invalid.add(1);
                    close(error.close_code(), &error.to_string(), cx);
                }
            }
        };
        (len - input.len(), flow)
    }

    fn on_answer(
        &mut self,
        tag: u64,
        answer: Result<Answer, ApiError>,
        cx: &mut Context<'_, impl Transport>,
    ) {
        self.subprotocol.on_answer(tag, answer, cx);
    }

    fn on_push(&mut self, push: Push<'_>, cx: &mut Context<'_, impl Transport>) {
        match push {
            Push::Notice(format, notice) => self.subprotocol.on_notice(format, notice, cx),
            // Even `/ws` has no message for the end of a stream, so the socket has to close.
            Push::StreamFailed(error) => close_with_error(error, cx),
            Push::LoginExpires(unix_ms) => self.subprotocol.on_login_expires(unix_ms, cx),
            Push::Heartbeat => cx.write_now(|out| Format::WEBSOCKET.write_keep_alive(out)),
            Push::Block { .. } => self.subprotocol.on_push(push, cx),
            Push::Events(..) | Push::Response(..) | Push::Forwarded(_) | Push::Drained => {}
        }
    }

    fn on_error(&mut self, error: ApiError, cx: &mut Context<'_, impl Transport>) {
        close_with_error(&error, cx);
    }

    fn on_tick(&mut self, waited: Duration, cx: &mut Context<'_, impl Transport>) {
        if waited >= cx.config.keepalive_interval {
            cx.restart_wait();
            cx.write(|out| Format::WEBSOCKET.write_keep_alive(out));
        }
    }

    fn on_wind_down(&mut self, cx: &mut Context<'_, impl Transport>) {
        if !cx.conn.has_input_ended {
            cx.write(|out| Format::WEBSOCKET.write_end(out));
        }
        cx.finish();
    }

    fn attachments(&self) -> Vec<Attachment> {
        self.subprotocol.attachments()
    }

    fn buffered_bytes(&self) -> usize {
        let inflating = self.inflating.as_ref().map_or(0, |it| it.decompressor.buffered());
        self.decoder.buffered() + inflating + self.subprotocol.buffered_bytes()
    }

    fn is_waiting(&self) -> bool {
        self.subprotocol.is_waiting()
    }
}

pub(super) fn close(code: u16, reason: &str, cx: &mut Context<'_, impl Transport>) {
    cx.write(|out| write_close(out, code, reason));
    cx.finish();
}

pub(super) fn close_with_error(error: &ApiError, cx: &mut Context<'_, impl Transport>) {
    cx.write(|out| Format::WEBSOCKET.write_error(out, error));
    cx.finish();
}

/// `/feed`: the client reads a feed, and each of its messages is published to the feed's topic. A
/// publish gets no answer, and one that is refused closes the socket.
pub(crate) struct FeedSocket {
    pub(super) topics: Topics,
    pub(super) feed: Attachment,
}

impl Subprotocol for FeedSocket {
    fn on_text(&mut self, text: &str, cx: &mut Context<'_, impl Transport>, core: &mut Core) {
        let bytes_max = cx.config.event_bytes_max();
        match api::feed_message(&mut cx.shard.parser, text, &self.topics, bytes_max) {
            Ok((request, _)) => cx.submit(0, text.len(), request, core),
            Err(error) => {
                cx.observe_error(&error, true);
                close_with_error(&error, cx);
            }
        }
    }

    fn on_binary(&mut self, _: &[u8], cx: &mut Context<'_, impl Transport>) {
        close(UNSUPPORTED_DATA, BINARY_ERROR, cx);
    }

    fn on_answer(
        &mut self,
        _: u64,
        answer: Result<Answer, ApiError>,
        cx: &mut Context<'_, impl Transport>,
    ) {
        if let Err(error) = answer {
            close_with_error(&error, cx);
        }
    }

    fn attachments(&self) -> Vec<Attachment> {
        vec![self.feed]
    }
}

/// `/events/stream`: the client reads deliveries, and sends acks, nacks and extends, which get no answer.
pub(crate) struct StreamSocket {
    pub(super) stream: Attachment,
}

impl Subprotocol for StreamSocket {
    fn on_text(&mut self, text: &str, cx: &mut Context<'_, impl Transport>, core: &mut Core) {
        match api::stream_message(&mut cx.shard.parser, text) {
            Ok(Some(request)) => cx.submit(0, text.len(), request, core),
            Ok(None) => cx.shard.traffic().ignored.add(1),
            Err(error) => close_with_error(&error, cx),
        }
    }

    fn on_binary(&mut self, _: &[u8], cx: &mut Context<'_, impl Transport>) {
        cx.shard.traffic().ignored.add(1);
    }

    fn attachments(&self) -> Vec<Attachment> {
        vec![self.stream]
    }
}
