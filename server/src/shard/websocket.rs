//! A connection once it is a WebSocket.

use foldhash::{HashMap, HashSet};
use millrace_core::{Answer, ApiError, ConsumerId, ErrorCode, FeedId, Name, Request, Topics};
use millrace_io::SocketId;
use millrace_proto_ws::{Decoder, Message, Role, write_close, write_pong};

use super::connection::{AnswerAs, Attachment, Connections, FollowUp, Protocol, conn_of};
use super::input::{Input, Stop};
use crate::api::{self, Failure, Format, Op, Shape};

const CLIENT_IDS_MAX: usize = 1024;
const REQUESTS_WAITING_MAX: usize = 1024;

/// Close codes of RFC 6455.
const NORMAL: u16 = 1000;
const UNSUPPORTED_DATA: u16 = 1003;

pub(super) struct WebSocket {
    decoder: Decoder,
    purpose: Purpose,
}

pub(super) enum Purpose {
    /// `/feed`: messages are published to its topic.
    Feed(Topics),
    /// `/events/stream`: messages are acks.
    Stream,
    /// `/ws`.
    Multiplexed(Box<Multiplexed>),
}

#[derive(Default)]
pub(super) struct Multiplexed {
    pub(super) feeds: HashMap<i64, FeedId>,
    /// One for each `clientId` that has subscribed here.
    streams: HashMap<Name, ConsumerId>,
    /// Those whose first subscribe is under way.
    pub(super) joining: HashSet<Name>,
    /// Requests that wait for their reply.
    pub(super) asking: usize,
}

impl WebSocket {
    pub(super) fn new(purpose: Purpose, event_bytes_max: usize) -> Self {
        // Well above the limit for an event, so that one that is too large is refused by name.
        Self { decoder: Decoder::new(Role::Server, 2 * event_bytes_max.max(1 << 20)), purpose }
    }

    pub(super) fn buffered(&self) -> usize {
        self.decoder.buffered()
    }

    pub(super) fn attachments(&self) -> Vec<Attachment> {
        let Purpose::Multiplexed(state) = &self.purpose else { return Vec::new() };
        let feeds = state.feeds.values().copied().map(Attachment::Feed);
        feeds.chain(state.streams.values().copied().map(Attachment::Consumer)).collect()
    }

    pub(super) fn feeds(&self) -> usize {
        if let Purpose::Multiplexed(state) = &self.purpose { state.feeds.len() } else { 0 }
    }
}

impl Connections {
    fn websocket(&mut self, id: SocketId) -> Option<&mut WebSocket> {
        match &mut self.get(id)?.protocol {
            Protocol::WebSocket(websocket) => Some(websocket),
            _ => None,
        }
    }

    pub(super) fn multiplexed(&mut self, id: SocketId) -> Option<&mut Multiplexed> {
        match &mut self.websocket(id)?.purpose {
            Purpose::Multiplexed(state) => Some(state),
            Purpose::Feed(_) | Purpose::Stream => None,
        }
    }
}

impl Input<'_> {
    /// Returns how many bytes it used.
    pub(super) fn parse_websocket(&mut self, id: SocketId, mut bytes: &mut [u8]) -> (usize, Stop) {
        let len = bytes.len();
        self.review(id);
        let stop = loop {
            let may_go_on = bytes.is_empty()
                || (!self.connections.is_draining && self.connections.has_credit(self.net, id));
            let Some(websocket) = self.connections.websocket(id) else { break Stop::Switched };
            if !may_go_on {
                break Stop::Held;
            }
            match websocket.decoder.decode(&mut bytes) {
                Ok(None) => break Stop::Starved,
                Ok(Some(Message::Text(text))) => self.on_text(id, &text),
                Ok(Some(Message::Binary(_))) => self.on_binary(id),
                Ok(Some(Message::Ping(payload))) => {
                    self.net.write(id, |out| write_pong(out, &payload));
                    self.net.hurry(id);
                }
                Ok(Some(Message::Pong(_))) => {}
                Ok(Some(Message::Close { code, .. })) => {
                    self.close_websocket(id, code.unwrap_or(NORMAL), "")
                }
                Err(error) => {
                    self.connections.figures.traffic.closed_invalid.add(1);
                    self.close_websocket(id, error.close_code(), &error.to_string());
                }
            }
        };
        (len - bytes.len(), stop)
    }

    fn close_websocket(&mut self, id: SocketId, code: u16, reason: &str) {
        self.net.write(id, |out| write_close(out, code, reason));
        self.retire(id);
    }

    fn on_binary(&mut self, id: SocketId) {
        const PROBLEM: &str = "messages must be text, not binary";
        match self.connections.websocket(id).expect("the caller found it").purpose {
            Purpose::Feed(_) => self.close_websocket(id, UNSUPPORTED_DATA, PROBLEM),
            Purpose::Stream => self.connections.figures.traffic.ignored.add(1),
            Purpose::Multiplexed(_) => {
                self.answer_now(id, None, Err(ApiError::parameter(PROBLEM).into()))
            }
        }
    }

    fn on_text(&mut self, id: SocketId, text: &str) {
        self.connections.figures.traffic.requests.add(1);
        let event_bytes_max = self.connections.site.broker.config.event_bytes_max;
        let (request, answer_as) =
            match &self.connections.websocket(id).expect("the caller found it").purpose {
                Purpose::Feed(topic) => {
                    match api::feed_message(self.parser, text, topic, event_bytes_max) {
                        Ok((request, _)) => (request, AnswerAs::Published),
                        Err(refusal) => {
                            let failure = refusal.into();
                            self.connections.figures.traffic.publishes_refused.add(1);
                            self.connections.witness_refusal(id, &failure);
                            return self.fail(id, failure);
                        }
                    }
                }
                Purpose::Stream => match api::stream_message(self.parser, text) {
                    Ok(Some(request)) => (request, AnswerAs::Nothing),
                    Ok(None) => return self.connections.figures.traffic.ignored.add(1),
                    Err(refusal) => return self.fail(id, refusal.into()),
                },
                Purpose::Multiplexed(_) => {
                    let (request_id, op) =
                        api::multiplexed_message(self.parser, text, event_bytes_max);
                    let is_bad_event = matches!(
                        op,
                        Err(ApiError { code: ErrorCode::InvalidEvent | ErrorCode::TooLarge, .. })
                    );
                    self.connections.figures.traffic.publishes_refused.add(is_bad_event.into());
                    if let Err(failure) = op
                        .map_err(Failure::from)
                        .and_then(|op| self.on_op(id, request_id, op, text.len()))
                    {
                        self.answer_now(id, request_id, Err(failure));
                    }
                    return;
                }
            };
        self.submit(id, text.len(), answer_as, request);
    }

    fn on_op(
        &mut self,
        id: SocketId,
        request_id: Option<i64>,
        op: Op,
        bytes: usize,
    ) -> Result<(), Failure> {
        let feeds_max = self.connections.site.settings.connection_feeds_max;
        let state = self.connections.multiplexed(id).expect("the caller found it");
        match op {
            Op::Request(request, shape) => {
                let then = match &request {
                    Request::Subscribe(wanted) if !state.streams.contains_key(&wanted.client) => {
                        if !state.joining.contains(&wanted.client) {
                            check_limit(
                                state.streams.len() + state.joining.len(),
                                CLIENT_IDS_MAX,
                                "clientIds",
                            )?;
                            state.joining.insert(wanted.client.clone());
                        }
                        Some(FollowUp::OpenStream(wanted.client.clone()))
                    }
                    // An unsubscribe that is under way may be about to close it.
                    Request::Subscribe(wanted) => Some(FollowUp::OpenStream(wanted.client.clone())),
                    Request::Unsubscribe { client, topics: None } => {
                        Some(FollowUp::CloseStream(client.clone()))
                    }
                    Request::RequestReply { .. } => {
                        check_limit(
                            state.asking,
                            REQUESTS_WAITING_MAX,
                            "requests waiting for a reply",
                        )?;
                        state.asking += 1;
                        None
                    }
                    _ => None,
                };
                self.submit(
                    id,
                    bytes,
                    AnswerAs::Multiplexed { id: request_id, shape, then },
                    request,
                );
            }
            Op::Feed { id: feed, request } => {
                check_limit(state.feeds.len(), feeds_max, "feeds (millrace.connection.feeds.max)")?;
                if state.feeds.contains_key(&feed) {
                    return Err(ApiError::new(
                        ErrorCode::Conflict,
                        "id names a feed that is open; cancel that first",
                    )
                    .into());
                }
                let answer_as =
                    AnswerAs::Multiplexed { id: request_id, shape: Shape::Plain, then: None };
                let opened =
                    self.open_feed(id, bytes, answer_as, Format::Multiplexed { feed }, *request);
                self.net.shape(id, true);
                self.connections.multiplexed(id).expect("just found").feeds.insert(feed, opened);
            }
            Op::Auth { token } => {
                self.swap_token(id, &token)?;
                self.answer_now(id, request_id, Ok(Answer::Count(1)));
            }
            Op::Cancel { feed } => {
                let open = state.feeds.remove(&feed).ok_or_else(|| {
                    Failure::new(404, "unknown_feed", "feed names none that is open")
                })?;
                self.core.close_feed(open);
                self.answer_now(id, request_id, Ok(Answer::Count(1)));
            }
        }
        Ok(())
    }

    fn answer_now(
        &mut self,
        id: SocketId,
        request_id: Option<i64>,
        answer: Result<Answer, Failure>,
    ) {
        answer
            .as_ref()
            .err()
            .into_iter()
            .for_each(|failure| self.connections.witness_refusal(id, failure));
        self.net.write(id, |out| {
            api::ws_answer(out, &self.connections.site, request_id, &Shape::Plain, answer)
        });
        self.net.hurry(id);
    }

    pub(super) fn open_multiplexed_stream(&mut self, id: SocketId, client: Name) {
        let caller = self.connections.peek(id).map(|it| it.caller());
        if let Some((state, caller)) = self.connections.multiplexed(id).zip(caller) {
            // A delivery names no feed, so the number is never used.
            let open = |client: &Name| {
                self.core.open_stream(
                    conn_of(id),
                    Format::Multiplexed { feed: 0 },
                    &caller,
                    client.clone(),
                )
            };
            state.joining.remove(&client);
            state.streams.entry(client).or_insert_with_key(open);
            self.net.shape(id, true);
        }
    }

    pub(super) fn close_multiplexed_stream(&mut self, id: SocketId, client: &Name) {
        if let Some(stream) =
            self.connections.multiplexed(id).and_then(|state| state.streams.remove(client))
        {
            self.core.hang_up(stream);
        }
    }
}

fn check_limit(count: usize, max: usize, what: &str) -> Result<(), ApiError> {
    if count < max {
        Ok(())
    } else {
        Err(ApiError::new(ErrorCode::LimitReached, format!("a connection may have {max} {what}")))
    }
}
