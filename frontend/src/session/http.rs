//! HTTP/1.1: requests in, and their responses out in the same order.
//!
//! Pipelined requests run side by side. One that may wait long or answer at length is *exclusive*: it
//! starts when all before it are answered, and the next starts when it is answered.

use std::mem;
use std::time::Duration;

use millrace_core::{Answer, ApiError, ErrorCode, Topics};

use super::event_stream::EventStreamSession;
use super::http_reader::{Read, RequestReader, Routed};
use super::http_responses::{ResponseOptions, ResponseQueue};
use super::long_response::{self, LongResponse};
use super::websocket::{FeedSocket, StreamSocket, WebSocketSession};
use super::{AnySession, Attachment, Context, Core, Flow, Push, Session};
use crate::api::{self, Action, AnswerKind, Upgrade};
use crate::connection_list::ConnectionList;
use crate::forward::ResponsePart;
use crate::observer::Protocol;
use crate::response::Response;
use crate::transport::Transport;

/// No more requests are read while so many responses are outstanding.
const RESPONSES_MAX: usize = 1024;

/// How long the error of a poll is held back.
const ERROR_DELAY_MS: u64 = 250;

/// A body that arrives at least this fast never times out, however large it is.
const SLOWEST_BYTES_PER_MS: usize = 64;

/// The shard's buffer for response bodies is shrunk to this after each use.
const KEPT_BODY_BYTES: usize = 64 << 10;

#[derive(Default)]
pub(crate) struct HttpSession {
    reader: RequestReader,
    responses: ResponseQueue<(ResponseOptions, Expected)>,
    pipeline: Pipeline,
    /// What the exclusive request has open.
    attachment: Option<Attachment>,
    /// The exclusive request's response, while it takes several turns.
    long_response: Option<Box<LongResponse>>,
}

#[derive(Default)]
enum Pipeline {
    /// The next request may start.
    #[default]
    Open,
    /// An exclusive request waits for those before it.
    Queued(Box<Routed>),
    /// An exclusive request is running.
    Exclusive,
    /// The last outstanding response ends the connection.
    Closing,
}

/// What a request waits for.
enum Expected {
    Answer(AnswerKind),
    /// The core's confirmation that a feed on these topics is open.
    Feed(Box<(Upgrade, Topics)>),
    /// A response from another thread. If it is a stream, the client takes it `chunked` or not.
    Response {
        chunked: bool,
    },
}

impl Session for HttpSession {
    fn on_bytes(
        &mut self,
        input: &mut [u8],
        cx: &mut Context<'_, impl Transport>,
        core: &mut Core,
    ) -> (usize, Flow) {
        let mut rest = &*input;
        let flow = loop {
            if cx.has_session_ended() {
                break Flow::SessionEnded;
            }
            if let Some(response) = &mut self.long_response {
                let Some(end) = response.step(cx) else { break Flow::Blocked };
                let number = response.number;
                self.long_response = None;
                self.send(number, cx, |out, _| out.extend_from_slice(end));
                continue;
            }
            match mem::take(&mut self.pipeline) {
                Pipeline::Queued(request) if self.responses.is_empty() => {
                    self.start(*request, cx, core)
                }
                Pipeline::Open if cx.has_credit() && self.responses.len() < RESPONSES_MAX => {
                    match self.reader.read(&mut rest, cx) {
                        Read::Request(request)
                            if request.action.is_exclusive() && !self.responses.is_empty() =>
                        {
                            self.pipeline = Pipeline::Queued(Box::new(request));
                        }
                        Read::Request(request) => self.start(request, cx, core),
                        Read::Invalid(response) => {
                            cx.shard.traffic().closed_invalid.add(1);
                            self.close_with(&response, cx);
                        }
                        Read::ExpectsContinue => {
                            let number = self.responses.reserve(None);
                            self.send(number, cx, |out, _| {
                                millrace_proto_http::Response::new(out, 100).finish()
                            });
                            break Flow::NeedsInput;
                        }
                        Read::Progress => {}
                        Read::Stopped(flow) => break flow,
                    }
                }
                // Input after the last request is discarded, since the client may be stuck sending it.
                Pipeline::Closing => {
                    (self.pipeline, rest) = (Pipeline::Closing, &[]);
                    break Flow::NeedsInput;
                }
                pipeline => {
                    self.pipeline = pipeline;
                    self.reader.pause_timeout();
                    break Flow::Blocked;
                }
            }
        };
        (input.len() - rest.len(), flow)
    }

    fn on_answer(
        &mut self,
        number: u64,
        answer: Result<Answer, ApiError>,
        cx: &mut Context<'_, impl Transport>,
    ) {
        let (options, expected) = self.responses.take(number);
        match (expected, answer) {
            (expected, Err(error)) => {
                if let Expected::Feed(_) = expected {
                    cx.release_memory(cx.conn.memory.held_bytes);
                }
                self.respond(number, &options, &Response::of_error(error), cx)
            }
            // Only an exclusive request has a long answer, so no other response is before it.
            (Expected::Answer(kind), Ok(answer)) if long_response::is_long(&kind, &answer) => {
                self.long_response =
                    Some(Box::new(LongResponse::new(number, options, kind, answer)));
                self.attachment = None;
                cx.shard.schedule(cx.conn);
            }
            (Expected::Answer(kind), Ok(answer)) => {
                let buffer = mem::take(&mut cx.shard.body_buffer);
                let mut response = api::http_answer(cx.config, &kind, answer, buffer);
                self.respond(number, &options, &response, cx);
                response.body.clear();
                response.body.shrink_to(KEPT_BODY_BYTES);
                cx.shard.body_buffer = response.body;
            }
            (Expected::Feed(feed), Ok(_)) => {
                let (upgrade, topics) = *feed;
                self.open_reader(&options, &upgrade, Some(topics), cx);
                if options.is_head {
                    cx.finish();
                }
            }
            (Expected::Response { .. }, Ok(_)) => {
                unreachable!("the core does not have this request")
            }
        }
    }

    fn on_push(&mut self, push: Push<'_>, cx: &mut Context<'_, impl Transport>) {
        let Push::Response(number, part) = push else { return };
        match (self.responses.take(number), part) {
            ((options, _), ResponsePart::Whole(response)) => {
                self.respond(number, &options, &response, cx)
            }
            ((options, Expected::Response { chunked }), ResponsePart::StreamHead) => {
                self.open_reader(&options, &Upgrade::Sse { chunked }, None, cx);
            }
            _ => unreachable!("a response begins with its head"),
        }
    }

    fn on_error(&mut self, error: ApiError, cx: &mut Context<'_, impl Transport>) {
        if !matches!(self.pipeline, Pipeline::Closing) {
            self.close_with(&Response::of_error(error), cx);
        }
    }

    fn on_tick(&mut self, waited: Duration, cx: &mut Context<'_, impl Transport>) {
        if self.reader.is_mid_request() {
            let for_size =
                Duration::from_millis((self.buffered_bytes() / SLOWEST_BYTES_PER_MS) as u64);
            if waited >= cx.config.request_timeout + for_size {
                cx.shard.traffic().closed_timeout.add(1);
                let message = "the request did not arrive within millrace.http.request.timeout";
                self.on_error(ApiError::new(ErrorCode::RequestTimeout, message), cx);
            }
        } else if !self.has_work() && waited >= cx.config.idle_timeout {
            cx.shard.traffic().closed_timeout.add(1);
            cx.close();
        }
    }

    fn on_wind_down(&mut self, cx: &mut Context<'_, impl Transport>) {
        if self.has_work() || (!cx.conn.has_input_ended && cx.conn.buffered_bytes > 0) {
            return;
        }
        if cx.transport.unsent_bytes(cx.conn.id) == 0 { cx.close() } else { cx.finish() }
    }

    /// The next request brings its own credential, so the connection stays open. A poll loses its rights.
    fn on_login_lost(
        &mut self,
        _: ApiError,
        cx: &mut Context<'_, impl Transport>,
        core: &mut Core,
    ) {
        cx.apply_rights(self.attachments(), core);
    }

    fn attachments(&self) -> Vec<Attachment> {
        Vec::from_iter(self.attachment)
    }

    fn buffered_bytes(&self) -> usize {
        self.reader.buffered_bytes()
    }

    fn allows_half_close(&self) -> bool {
        true
    }

    fn is_waiting(&self) -> bool {
        self.attachment.is_some_and(Attachment::only_waits)
    }
}

impl HttpSession {
    /// Whether a request has arrived whole and has not been answered.
    fn has_work(&self) -> bool {
        !self.responses.is_empty()
            || matches!(self.pipeline, Pipeline::Queued(_))
            || self.reader.is_working()
    }

    /// Responds to a request at once, or starts it in the core or the gateway.
    fn start(&mut self, request: Routed, cx: &mut Context<'_, impl Transport>, core: &mut Core) {
        let Routed { action, options, body_bytes } = request;
        let (conn, action) = (cx.conn.id, admit(action, cx, core));
        self.pipeline = if options.is_last() {
            Pipeline::Closing
        } else if action.is_exclusive() {
            Pipeline::Exclusive
        } else {
            Pipeline::Open
        };
        match action {
            Action::Respond(response) => self.respond_now(&options, &response, cx),
            Action::Request(request, kind) => {
                let number = self.reserve(options, Expected::Answer(kind));
                cx.submit(number, body_bytes, request, core);
            }
            Action::PublishChecked(request, kind) => {
                let number = self.reserve(options, Expected::Answer(kind));
                cx.submit_checked(number, body_bytes, request, Ok(()), core);
            }
            Action::ReadBatch(_) => unreachable!("the reader finishes a batch"),
            Action::RefuseLater(error) => {
                let number = self.reserve(options, Expected::Answer(AnswerKind::Plain));
                let (request_id, due) =
                    (cx.add_read(number), cx.shard.now.steady.after(ERROR_DELAY_MS));
                cx.shard.requests.refuse_at(due, request_id, error);
            }
            Action::ListConnections { from, max } => {
                let number = self.reserve(options, Expected::Response { chunked: false });
                let list = ConnectionList::new(cx.shard.id, cx.add_read(number), from, max);
                cx.shard.pass_on(list, cx.config.shards);
            }
            Action::Poll { client, max, timeout_ms } => {
                cx.transport.shape(conn, false);
                let number = self.reserve(options, Expected::Answer(AnswerKind::Poll));
                let poll =
                    core.poll(cx.add_read(number), conn, cx.caller(), client, max, timeout_ms);
                self.attachment = Some(Attachment::Consumer(poll));
            }
            Action::PollLite(poll, kind) => {
                cx.transport.shape(conn, false);
                let number = self.reserve(options, Expected::Answer(kind));
                let poll = core.poll_lite(cx.add_read(number), conn, cx.caller(), *poll);
                self.attachment = Some(Attachment::LitePoll(poll));
            }
            Action::Forward { request, is_publish, only_waits, chunked } => {
                let number = self.reserve(options, Expected::Response { chunked });
                cx.forward(number, *request, is_publish);
                self.attachment = Some(Attachment::Forwarded { only_waits });
            }
            Action::Feed { request, upgrade } => {
                let format = upgrade.format();
                let expected = Expected::Feed(Box::new((upgrade, request.topics.clone())));
                let number = self.reserve(options, expected);
                self.attachment =
                    Some(Attachment::Feed(cx.open_feed(number, 0, format, *request, core)));
            }
            Action::Stream { client, upgrade } => {
                let stream = core.open_stream(conn, upgrade.format(), cx.caller(), client);
                self.attachment = Some(Attachment::Consumer(stream));
                self.open_reader(&options, &upgrade, None, cx);
            }
            Action::Multiplex(Upgrade::Native)
                if let bytes @ 1.. = cx.transport.shared_memory_bytes(conn) =>
            {
                match cx.admit_memory(bytes) {
                    Ok(()) => switch_to_shared_memory(&options, cx),
                    Err(error) => self.respond_now(&options, &Response::of_error(error), cx),
                }
            }
            Action::Multiplex(upgrade) => {
                let session = AnySession::multiplexed(upgrade.framing(), cx.config);
                switch_protocols(&options, &upgrade, (session, upgrade.protocol()), cx);
            }
        }
    }

    /// Reserves the next response for a request that waits, and returns its number.
    fn reserve(&mut self, options: ResponseOptions, expected: Expected) -> u64 {
        self.responses.reserve(Some((options, expected)))
    }

    /// Turns the connection into a reader of what the exclusive request has opened: a feed on
    /// `feed_topics`, or else a stream.
    fn open_reader(
        &mut self,
        options: &ResponseOptions,
        upgrade: &Upgrade,
        feed_topics: Option<Topics>,
        cx: &mut Context<'_, impl Transport>,
    ) {
        let source = self.attachment.take().expect("the request has opened something");
        let session = match (upgrade, feed_topics) {
            (Upgrade::WebSocket { .. }, Some(topics)) => {
                let socket = FeedSocket { topics, feed: source };
                AnySession::FeedSocket(WebSocketSession::new(
                    socket,
                    upgrade.compresses(),
                    cx.config,
                ))
            }
            (Upgrade::WebSocket { .. }, None) => {
                let socket = StreamSocket { stream: source };
                AnySession::StreamSocket(WebSocketSession::new(
                    socket,
                    upgrade.compresses(),
                    cx.config,
                ))
            }
            _ => AnySession::EventStream(EventStreamSession::new(
                upgrade.format(),
                upgrade.compresses(),
                source,
            )),
        };
        switch_protocols(options, upgrade, (session, upgrade.protocol()), cx);
        cx.transport.shape(cx.conn.id, true);
        cx.transport.end_batch(cx.conn.id);
    }

    /// Answers a request that cannot be read to its end, after which no other can be read either.
    fn close_with(&mut self, response: &Response, cx: &mut Context<'_, impl Transport>) {
        (self.reader, self.pipeline) = (RequestReader::default(), Pipeline::Closing);
        self.respond_now(&ResponseOptions::last(), response, cx);
    }

    fn respond_now(
        &mut self,
        options: &ResponseOptions,
        response: &Response,
        cx: &mut Context<'_, impl Transport>,
    ) {
        if let Some(error) = &response.error {
            // The reader has counted it already if it refuses a publish.
            cx.observe_error(error, false);
        }
        let number = self.responses.reserve(None);
        self.respond(number, options, response, cx);
    }

    fn respond(
        &mut self,
        number: u64,
        options: &ResponseOptions,
        response: &Response,
        cx: &mut Context<'_, impl Transport>,
    ) {
        cx.shard.pacing.charge(response.body.len() / 2);
        self.send(number, cx, |out, date| options.write(out, response, date));
    }

    fn send(
        &mut self,
        number: u64,
        cx: &mut Context<'_, impl Transport>,
        write: impl FnOnce(&mut Vec<u8>, &str),
    ) {
        let date = cx.shard.date();
        self.responses.send(number, cx.conn.id, cx.transport, |out| write(out, date));
        if !self.responses.is_empty() {
            return;
        }
        if !self.reader.is_mid_request() {
            cx.restart_wait();
        }
        match self.pipeline {
            Pipeline::Closing => return cx.finish(),
            Pipeline::Exclusive => (self.pipeline, self.attachment) = (Pipeline::Open, None),
            Pipeline::Open | Pipeline::Queued(_) => {}
        }
        cx.shard.unblock(cx.conn);
    }
}

/// Refuses a feed that its user has no memory for, and a poll or stream for a `clientId` that is known
/// to be another user's.
fn admit(action: Action, cx: &mut Context<'_, impl Transport>, core: &Core) -> Action {
    if let Action::Feed { request, .. } = &action
        && let Err(error) = cx.admit_feed(request, core)
    {
        return Action::Respond(Response::of_error(error));
    }
    let (Action::Poll { client, .. } | Action::Stream { client, .. }) = &action else {
        return action;
    };
    match core.check_client(cx.caller(), client.clone()) {
        Ok(()) => action,
        Err(error) if matches!(action, Action::Poll { .. }) => Action::RefuseLater(error),
        Err(error) => Action::Respond(Response::of_error(error)),
    }
}

/// Sends the head that ends HTTP on the connection, and hands the connection to `session`.
fn switch_protocols(
    options: &ResponseOptions,
    upgrade: &Upgrade,
    (session, protocol): (AnySession, Protocol),
    cx: &mut Context<'_, impl Transport>,
) {
    let date = cx.shard.date();
    cx.transport.write(cx.conn.id, |out| {
        upgrade.finish_head(options.begin_head(out, upgrade.status(), date))
    });
    cx.upgrade(session, protocol);
}

fn switch_to_shared_memory(options: &ResponseOptions, cx: &mut Context<'_, impl Transport>) {
    let session = AnySession::multiplexed(Upgrade::Native.framing(), cx.config);
    switch_protocols(options, &Upgrade::Native, (session, Protocol::SharedMemory), cx);
    cx.transport.share_memory(cx.conn.id);
}
