//! A connection while it speaks HTTP: requests in, and their responses out in the same order.

use std::collections::VecDeque;
use std::task::Poll;

use millrace_core::{Name, Refusal, Request};
use millrace_io::{ConnId, Net};
use millrace_proto_http::{Body, Head, HeaderSlots, Response};

use super::connection::{AnswerAs, Attachment, Connections, Protocol, key};
use super::input::{Input, Stop};
use super::websocket::{Purpose, WebSocket};
use crate::api::{self, Action, Failure, Reply, Shape, Target, Transport};
use crate::figures::Wire;

const SLOW_REFUSAL_MS: u64 = 250;

/// Responses that are ready and wait behind an earlier one, beyond which no more requests are read.
const OWED_MAX: usize = 1024;

pub(super) struct Http {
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
        let response = reply
            .header
            .iter()
            .fold(response, |response, (name, value)| response.header(name, value));
        if self.is_head {
            response.head_only(reply.content_type, reply.body.len());
        } else {
            response.body(reply.content_type, &reply.body);
        }
    }
}

impl Http {
    pub(super) fn new() -> Self {
        Self {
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
        let wire = match transport {
            Transport::Sse { .. } => Wire::Sse,
            Transport::WebSocket { .. } => Wire::WebSocket,
            Transport::Document { .. } => Wire::Http,
        };
        self.figures.by_wire[Wire::Http as usize].subtract(1);
        self.figures.by_wire[wire as usize].add(1);
        let (now, connection) = (self.now, self.connection(id));
        (connection.protocol, connection.wire, connection.since) = (protocol, wire, now);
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
                        Ok(None) => {}
                        Ok(Some(stop)) => break stop,
                        Err(failure) => {
                            self.connections.figures.traffic.closed_invalid.add(1);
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

    /// Starts the next request, or says why it cannot.
    fn next_request(&mut self, id: ConnId, input: &mut &[u8]) -> Result<Option<Stop>, Failure> {
        let port = self.connections.connection(id).port;
        if let Some(mut incoming) =
            self.connections.http(id).expect("the caller found it").incoming.take()
        {
            let Some(body) =
                incoming.body.decode(input).map_err(|error| explain(error, incoming.limit_name))?
            else {
                self.await_more(id, Some(incoming));
                return Ok(Some(Stop::Starved));
            };
            let mut slots = HeaderSlots::new();
            let head =
                Head::parse(&mut &incoming.head[..], &mut slots)?.expect("it was whole before");
            // Only a head that passed the gate gets to send its body.
            self.handle(id, Target::of(&self.connections.site, port, &head), Ok(()), Some(&body));
            return Ok(None);
        }
        if input.is_empty() {
            return Ok(Some(Stop::Starved));
        }
        let (start, mut slots) = (*input, HeaderSlots::new());
        let Some(head) = Head::parse(input, &mut slots)? else {
            self.await_more(id, None);
            return Ok(Some(Stop::Starved));
        };
        let (head_bytes, target) =
            (&start[..start.len() - input.len()], Target::of(&self.connections.site, port, &head));
        let Poll::Ready(verdict) = self.connections.authenticate(self.net, id, target) else {
            *input = start;
            return Ok(Some(Stop::Held));
        };
        let (bytes_max, limit_name) = target.body_bytes_max(&self.connections.site);
        let too_large = |error| {
            self.connections.figures.traffic.publishes_refused.add(target.is_publish().into());
            explain(error, limit_name)
        };
        let mut decoder = Body::new(head.framing, bytes_max).map_err(too_large)?;
        let body = decoder.decode(input).map_err(too_large)?;
        if body.is_some() || verdict.is_err() {
            self.handle(id, target, verdict, body.as_deref());
            return Ok(None);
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
        Ok(Some(Stop::Starved))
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

    /// A request that is refused before its body has come is the connection's last.
    fn handle(
        &mut self,
        id: ConnId,
        target: Target<'_>,
        verdict: Result<(), Failure>,
        body: Option<&[u8]>,
    ) {
        let (Connections { site, figures, is_draining, .. }, Target { port, head, .. }) =
            (&*self.connections, target);
        let (is_last, body) =
            (*is_draining || !head.keep_alive || body.is_none(), body.unwrap_or_default());
        figures.traffic.requests.add(1);
        let manner = Manner {
            connection: if is_last { CLOSE } else { head.http10.then_some("keep-alive") },
            is_head: head.method == "HEAD",
            origin: api::allowed_origin(site, port, head).map(Box::from),
        };
        let action = match is_draining {
            true => Action::Refuse(Refusal::draining().into()),
            false => api::route(site, target, verdict, body, self.parser),
        };
        figures
            .traffic
            .publishes_refused
            .add((target.is_publish() && matches!(action, Action::Refuse(_))).into());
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
        let mut check_client = |client: &Name| {
            self.core.check_client(&connections.connection(id).caller(), client.clone())
        };
        let action = match &action {
            Action::Poll { client, .. } => {
                check_client(client).err().map(|it| Action::RefuseSlowly(it.into()))
            }
            Action::Stream { client, .. } => {
                check_client(client).err().map(|it| Action::Refuse(it.into()))
            }
            _ => None,
        }
        .unwrap_or(action);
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
            Action::Refuse(failure) => {
                connections.witness_refusal(id, &failure);
                return connections.respond(self.net, id, number, &manner, &failure.into());
            }
            Action::Request(request, shape) => {
                return self.submit(id, bytes, AnswerAs::Http { number, manner, shape }, request);
            }
            Action::RefuseSlowly(failure) => {
                let ticket = connections.issue(
                    id,
                    0,
                    AnswerAs::Http { number, manner, shape: Shape::Plain },
                    None,
                );
                let due = connections.now.after(SLOW_REFUSAL_MS);
                return connections.slow_refusals.push_back((due, ticket, failure));
            }
            Action::Census { from, max } => {
                let ticket = connections.issue(
                    id,
                    0,
                    AnswerAs::Http { number, manner, shape: Shape::Plain },
                    None,
                );
                return self.start_census(ticket, from, max);
            }
            Action::Poll { client, max, timeout_ms } => {
                self.net.shape(id, false);
                let ticket = connections.issue(
                    id,
                    0,
                    AnswerAs::Http { number, manner, shape: Shape::Poll },
                    None,
                );
                let caller = connections.connection(id).caller();
                Attachment::Consumer(self.core.poll(ticket, conn, &caller, client, max, timeout_ms))
            }
            Action::Stream { client, transport } => {
                connections.open_stream(self.net, id, &manner, &transport, Purpose::Stream);
                let caller = connections.connection(id).caller();
                Attachment::Consumer(self.core.open_stream(
                    conn,
                    transport.format(),
                    &caller,
                    client,
                ))
            }
            Action::Feed { request, transport } => {
                let (format, topics) = (transport.format(), request.topics.clone());
                let answer_as = AnswerAs::Opening { number, manner, transport, topics };
                Attachment::Feed(self.open_feed(id, 0, answer_as, format, *request))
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
                Action::Refuse(failure),
                Manner { connection: CLOSE, ..Manner::default() },
                0,
            );
        }
    }
}

fn runs_alone(action: &Action) -> bool {
    match action {
        Action::Respond(_) | Action::Refuse(_) => false,
        Action::Request(request, _) => {
            matches!(
                request,
                Request::Ask { .. } | Request::BrowseLetters { .. } | Request::List(_)
            )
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
