//! A connection while it speaks HTTP: requests in, and their responses out in the same order.

use std::collections::VecDeque;

use millrace_core::{Millis, Refusal, Request};
use millrace_io::{ConnId, Net};
use millrace_proto_http::{Body, Head, HeaderSlots, Response};

use super::connection::{AnswerAs, Attachment, Connections, Protocol, key};
use super::input::{Input, Stop};
use super::websocket::{Purpose, WebSocket};
use crate::api::{self, Action, Failure, Port, Reply, Shape, Transport};

const SLOW_REFUSAL_MS: u64 = 250;

/// Responses that are ready and wait behind an earlier one, beyond which no more requests are read.
const OWED_MAX: usize = 1024;

pub(super) struct Http {
    port: Port,
    incoming: Option<Box<Incoming>>,
    /// The responses that are owed, in order. Those that are ready wait here for the ones before.
    owed: VecDeque<Option<Vec<u8>>>,
    /// The number of the first of them.
    first_owed: u64,
    flow: Flow,
    /// Part of a request has arrived, and `Connection::since` is when it began to.
    pub(super) is_mid_request: bool,
}

/// A request whose body is still arriving.
struct Incoming {
    head: Vec<u8>,
    body: Body,
    limit_name: &'static str,
}

/// Requests run side by side, except those that wait long or answer at length: such a one starts
/// when all before it are answered, and the next when it is.
enum Flow {
    Open,
    Queued(Box<(Action, Manner, usize)>),
    Alone,
    /// The last response that is owed ends the connection.
    Last,
}

/// What a request's head says about how to respond.
#[derive(Default)]
pub(super) struct Manner {
    /// The value of the `Connection` header, where one is needed.
    connection: Option<&'static str>,
    is_head: bool,
    origin: Option<Box<str>>,
}

const CLOSE: Option<&str> = Some("close");

impl Manner {
    fn start<'a>(&self, out: &'a mut Vec<u8>, status: u16, date: &str) -> Response<'a> {
        let response = Response::new(out, status).header("Date", date);
        match &self.origin {
            Some(origin) => {
                response.header("Access-Control-Allow-Origin", origin).header("Vary", "Origin")
            }
            None => response,
        }
    }

    fn write(&self, out: &mut Vec<u8>, reply: &Reply, date: &str) {
        let headers =
            reply.headers.iter().copied().chain(self.connection.map(|value| ("Connection", value)));
        let response = headers
            .fold(self.start(out, reply.status, date), |response, (name, value)| {
                response.header(name, value)
            });
        let response = match reply.next_after {
            Some(offset) => response.header("Next-After", itoa::Buffer::new().format(offset)),
            None => response,
        };
        if self.is_head {
            response.head_only(reply.content_type, reply.body.len());
        } else {
            response.body(reply.content_type, &reply.body);
        }
    }
}

impl Http {
    pub(super) fn new(port: Port) -> Self {
        Self {
            port,
            incoming: None,
            owed: VecDeque::new(),
            first_owed: 0,
            flow: Flow::Open,
            is_mid_request: false,
        }
    }

    pub(super) fn buffered(&self) -> usize {
        self.incoming.as_ref().map_or(0, |incoming| incoming.head.len() + incoming.body.buffered())
    }

    pub(super) fn owes_answers(&self) -> bool {
        !self.owed.is_empty() || matches!(self.flow, Flow::Queued(_))
    }

    fn owe(&mut self) -> u64 {
        self.owed.push_back(None);
        self.first_owed + self.owed.len() as u64 - 1
    }
}

impl Connections {
    fn http(&mut self, id: ConnId) -> Option<&mut Http> {
        match &mut self.get(id)?.protocol {
            Protocol::Http(http) => Some(http),
            _ => None,
        }
    }

    pub(super) fn respond(
        &mut self,
        net: &mut Net,
        id: ConnId,
        number: u64,
        manner: &Manner,
        reply: &Reply,
    ) {
        self.traffic.refused.add((reply.status >= 400).into());
        self.send_in_order(net, id, number, |out, date| manner.write(out, reply, date));
    }

    fn send_in_order(
        &mut self,
        net: &mut Net,
        id: ConnId,
        number: u64,
        write: impl FnOnce(&mut Vec<u8>, &str),
    ) {
        let Some(place) = self.http(id).map(|http| (number - http.first_owed) as usize) else {
            return;
        };
        let mut early = Vec::new();
        match place {
            0 => net.write(id, |out| write(out, self.date())),
            _ => write(&mut early, self.date()),
        }
        let now = self.now;
        let connection = self.get(id).expect("just found");
        let Protocol::Http(http) = &mut connection.protocol else { return };
        http.owed[place] = Some(early);
        while let Some(Some(bytes)) = http.owed.pop_front_if(|response| response.is_some()) {
            net.write(id, |out| out.extend_from_slice(&bytes));
            http.first_owed += 1;
        }
        if !http.owed.is_empty() {
            return;
        }
        if !http.is_mid_request {
            connection.since = now;
        }
        match http.flow {
            Flow::Last => self.finish(net, id),
            Flow::Alone => {
                (http.flow, connection.attachment) = (Flow::Open, None);
                self.nudge(id);
            }
            Flow::Open | Flow::Queued(_) => self.nudge(id),
        }
    }

    /// Sends the head of a stream, and leaves HTTP behind.
    pub(super) fn open_stream(
        &mut self,
        net: &mut Net,
        id: ConnId,
        manner: &Manner,
        transport: &Transport,
        purpose: Purpose,
    ) {
        if self.http(id).is_none() {
            return;
        }
        net.write(id, |out| transport.finish(manner.start(out, transport.status(), self.date())));
        // `/ws` becomes a reader only with its first feed or subscription.
        if !matches!(purpose, Purpose::Multiplexed(_)) {
            net.shape(id, true);
            net.hurry(id);
        }
        let protocol = match *transport {
            Transport::Sse { .. } | Transport::Document { .. } => {
                Protocol::Streaming(transport.format())
            }
            Transport::WebSocket { .. } => Protocol::WebSocket(WebSocket::new(
                purpose,
                self.site.broker.config.event_bytes_max,
            )),
        };
        let now = self.now;
        let connection = self.get(id).expect("just found");
        (connection.protocol, connection.since) = (protocol, now);
        self.nudge(id);
    }
}

impl Input<'_> {
    /// Returns how many bytes it used.
    pub(super) fn parse_http(&mut self, id: ConnId, bytes: &[u8]) -> (usize, Stop) {
        let mut rest = bytes;
        let stop = loop {
            let has_credit = self.connections.has_credit(self.net, id);
            let Some(http) = self.connections.http(id) else { break Stop::Switched };
            match std::mem::replace(&mut http.flow, Flow::Open) {
                Flow::Queued(queued) if http.owed.is_empty() => {
                    self.start(id, queued.0, queued.1, queued.2)
                }
                Flow::Open if has_credit && http.owed.len() < OWED_MAX => {
                    match self.next_request(id, &mut rest) {
                        Ok(true) => {}
                        Ok(false) => break Stop::Starved,
                        Err(failure) => {
                            self.connections.traffic.closed_invalid.add(1);
                            self.fail_http(id, failure);
                        }
                    }
                }
                // Nothing after the last request counts, but the client may be stuck sending it.
                Flow::Last => {
                    (http.flow, rest) = (Flow::Last, &[]);
                    break Stop::Starved;
                }
                flow => {
                    // The client is not to blame for the time that passes here.
                    (http.flow, http.is_mid_request) = (flow, false);
                    break Stop::Held;
                }
            }
        };
        (bytes.len() - rest.len(), stop)
    }

    /// Returns whether a whole request has arrived, and been started.
    fn next_request(&mut self, id: ConnId, input: &mut &[u8]) -> Result<bool, Failure> {
        let http = self.connections.http(id).expect("the caller found it");
        let port = http.port;
        if let Some(mut incoming) = http.incoming.take() {
            let Some(body) =
                incoming.body.decode(input).map_err(|error| explain(error, incoming.limit_name))?
            else {
                self.await_more(id, Some(incoming));
                return Ok(false);
            };
            let mut slots = HeaderSlots::new();
            let head =
                Head::parse(&mut &incoming.head[..], &mut slots)?.expect("it was whole before");
            self.handle(id, port, &head, &body);
            return Ok(true);
        }
        if input.is_empty() {
            return Ok(false);
        }
        let (start, mut slots) = (*input, HeaderSlots::new());
        let Some(head) = Head::parse(input, &mut slots)? else {
            self.await_more(id, None);
            return Ok(false);
        };
        let head_bytes = &start[..start.len() - input.len()];
        let (bytes_max, limit_name) = api::body_bytes_max(&self.connections.site, port, &head);
        let mut decoder =
            Body::new(head.framing, bytes_max).map_err(|error| explain(error, limit_name))?;
        if let Some(body) = decoder.decode(input).map_err(|error| explain(error, limit_name))? {
            self.handle(id, port, &head, &body);
            return Ok(true);
        }
        self.await_more(
            id,
            Some(Box::new(Incoming { head: head_bytes.to_vec(), body: decoder, limit_name })),
        );
        if head.expects_continue {
            let number = self.connections.http(id).expect("the caller found it").owe();
            self.connections
                .send_in_order(self.net, id, number, |out, _| Response::new(out, 100).finish());
        }
        Ok(false)
    }

    fn await_more(&mut self, id: ConnId, incoming: Option<Box<Incoming>>) {
        let now = self.connections.now;
        let Some(connection) = self.connections.get(id) else { return };
        let Protocol::Http(http) = &mut connection.protocol else { return };
        http.incoming = incoming;
        if !std::mem::replace(&mut http.is_mid_request, true) {
            connection.since = now;
        }
    }

    fn handle(&mut self, id: ConnId, port: Port, head: &Head<'_>, body: &[u8]) {
        let Connections { site, traffic, is_draining, .. } = &*self.connections;
        traffic.requests.add(1);
        let manner = Manner {
            connection: if *is_draining || !head.keep_alive {
                CLOSE
            } else {
                head.http10.then_some("keep-alive")
            },
            is_head: head.method == "HEAD",
            origin: api::allowed_origin(site, port, head).map(Box::from),
        };
        let action = match is_draining {
            true => Action::Respond(Failure::from(Refusal::draining()).into()),
            false => api::route(site, port, head, body, self.parser),
        };
        let http = self.connections.http(id).expect("the caller found it");
        http.is_mid_request = false;
        if runs_alone(&action) && !http.owed.is_empty() {
            http.flow = Flow::Queued(Box::new((action, manner, body.len())));
        } else {
            self.start(id, action, manner, body.len());
        }
    }

    fn start(&mut self, id: ConnId, action: Action, manner: Manner, bytes: usize) {
        let (connections, conn) = (&mut *self.connections, key(id));
        let http = connections.http(id).expect("the caller found it");
        http.flow = match manner.connection {
            CLOSE => Flow::Last,
            _ if runs_alone(&action) => Flow::Alone,
            _ => Flow::Open,
        };
        let number = http.owe();
        let attachment = match action {
            Action::Respond(reply) => {
                return connections.respond(self.net, id, number, &manner, &reply);
            }
            Action::Request(request, shape) => {
                return self.core.request(
                    connections.issue(id, bytes, AnswerAs::Http { number, manner, shape }),
                    request,
                );
            }
            Action::RefuseSlowly(failure) => {
                let ticket = connections.issue(
                    id,
                    0,
                    AnswerAs::Http { number, manner, shape: Shape::Plain },
                );
                return connections.slow_refusals.push_back((
                    Millis(connections.now.0 + SLOW_REFUSAL_MS),
                    ticket,
                    failure,
                ));
            }
            Action::Poll { client, max, timeout_ms } => {
                self.net.shape(id, false);
                let ticket =
                    connections.issue(id, 0, AnswerAs::Http { number, manner, shape: Shape::Poll });
                Attachment::Consumer(self.core.poll(ticket, conn, client, max, timeout_ms))
            }
            Action::Stream { client, transport } => {
                connections.open_stream(self.net, id, &manner, &transport, Purpose::Stream);
                Attachment::Consumer(self.core.open_stream(conn, transport.format(), client))
            }
            Action::Feed { request, transport } => {
                let (format, topics) = (transport.format(), request.topics.clone());
                let ticket =
                    connections.issue(id, 0, AnswerAs::Opening { manner, transport, topics });
                Attachment::Feed(self.open_feed(id, ticket, format, *request))
            }
            Action::Multiplex(transport) => {
                return connections.open_stream(
                    self.net,
                    id,
                    &manner,
                    &transport,
                    Purpose::Multiplexed(Box::default()),
                );
            }
        };
        self.connections.get(id).expect("the caller found it").attachment = Some(attachment);
    }

    /// Answers a request that cannot be read to its end, after which nothing on the connection can.
    pub(super) fn fail_http(&mut self, id: ConnId, failure: Failure) {
        if let Some(http) =
            self.connections.http(id).filter(|http| !matches!(http.flow, Flow::Last))
        {
            (http.incoming, http.is_mid_request) = (None, false);
            self.start(
                id,
                Action::Respond(failure.into()),
                Manner { connection: CLOSE, ..Manner::default() },
                0,
            );
        }
    }
}

fn runs_alone(action: &Action) -> bool {
    match action {
        Action::Respond(_) => false,
        Action::Request(request, _) => {
            matches!(request, Request::Ask { .. } | Request::BrowseLetters { .. })
        }
        _ => true,
    }
}

fn explain(error: millrace_proto_http::Error, limit_name: &str) -> Failure {
    let mut failure = Failure::from(error);
    if failure.status == 413 {
        failure.message = format!("{} ({limit_name})", failure.message);
    }
    failure
}
