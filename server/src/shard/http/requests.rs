//! Reads requests off a connection, and has each judged and routed.

use std::borrow::Cow;
use std::task::Poll;

use millrace_bridges::eventmesh::Dialect;
use millrace_core::ApiError;
use millrace_io::SocketId;
use millrace_proto_http::{Body, Coding, Head, HeaderSlots, Response, Unpacker};

use super::actions::runs_alone;
use super::{CLOSE, Flow, Incoming, Manner, Unpacking};
use crate::api::{self, Action, Failure, Target};
use crate::shard::connection::{Connections, Protocol};
use crate::shard::input::{Input, Stop};

/// Responses that are ready and wait behind an earlier one, beyond which no more requests are read.
const OWED_MAX: usize = 1024;

impl Input<'_> {
    /// Returns how many bytes it used.
    pub(in crate::shard) fn parse_http(&mut self, id: SocketId, bytes: &[u8]) -> (usize, Stop) {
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
    fn next_request(&mut self, id: SocketId, input: &mut &[u8]) -> Result<Option<Stop>, Failure> {
        let port = self.connections.connection(id).port;
        let http = self.connections.http(id).expect("the caller found it");
        if let Some(request) = http.unpacking.take() {
            return Ok(self.unpack(id, request));
        }
        if let Some(mut incoming) = http.incoming.take() {
            let Some(body) = incoming
                .body
                .decode(input)
                .map_err(|error| explain(error, incoming.limit_name, incoming.dialect))?
            else {
                self.await_more(id, Some(incoming));
                return Ok(Some(Stop::Starved));
            };
            let mut slots = HeaderSlots::new();
            let head =
                Head::parse(&mut &incoming.head[..], &mut slots)?.expect("it was whole before");
            // Only a head that passed the gate gets to send its body.
            let target = Target::of(&self.connections.site, port, &head);
            self.accept(id, target, (&incoming.head, head.coding()?), body);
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
            explain(error, limit_name, target.dialect())
        };
        let mut decoder = Body::new(head.framing, bytes_max).map_err(too_large)?;
        let body = decoder.decode(input).map_err(too_large)?;
        match (verdict.and_then(|()| Ok(head.coding()?)), body) {
            (Ok(_), None) => {}
            (Ok(coding), Some(body)) => {
                self.accept(id, target, (head_bytes, coding), body);
                return Ok(None);
            }
            (Err(failure), body) => {
                self.handle(id, target, Err(failure), body.as_deref());
                return Ok(None);
            }
        }
        self.await_more(
            id,
            Some(Box::new(Incoming {
                head: head_bytes.to_vec(),
                body: decoder,
                limit_name,
                dialect: target.dialect(),
            })),
        );
        if head.expects_continue {
            let number = self.connections.http(id).expect("the caller found it").owe();
            self.connections
                .send_in_order(self.net, id, number, |out, _| Response::new(out, 100).finish());
        }
        Ok(Some(Stop::Starved))
    }

    fn await_more(&mut self, id: SocketId, incoming: Option<Box<Incoming>>) {
        let now = self.connections.now;
        let Some(connection) = self.connections.get(id) else { return };
        let Protocol::Http(http) = &mut connection.protocol else { return };
        http.incoming = incoming;
        if !std::mem::replace(&mut http.is_mid_request, true) {
            connection.since = now;
        }
    }

    /// Takes a request that has passed the gate and has arrived whole.
    fn accept(
        &mut self,
        id: SocketId,
        target: Target<'_>,
        (head, coding): (&[u8], Option<Coding>),
        body: Cow<'_, [u8]>,
    ) {
        let Some(coding) = coding.filter(|_| !body.is_empty()) else {
            return self.handle(id, target, Ok(()), Some(&body));
        };
        let (bytes_max, _) = target.body_bytes_max(&self.connections.site);
        let body = Unpacker::new(coding, body.into_owned(), bytes_max);
        let http = self.connections.http(id).expect("the caller found it");
        http.unpacking = Some(Box::new(Unpacking { head: head.to_vec(), body }));
        // The client has done its part, so the request's timeout no longer runs.
        http.is_mid_request = false;
    }

    /// A request that is refused before its body has come is the connection's last.
    pub(super) fn handle(
        &mut self,
        id: SocketId,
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
            true => {
                Action::Refuse(Failure::from(ApiError::draining()).in_dialect(target.dialect()))
            }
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

    /// Answers a request that cannot be read to its end, after which nothing on the connection can.
    pub(in crate::shard) fn fail_http(&mut self, id: SocketId, failure: Failure) {
        if let Some(http) =
            self.connections.http(id).filter(|http| !matches!(http.flow, Flow::Last))
        {
            (http.incoming, http.unpacking, http.is_mid_request) = (None, None, false);
            self.start(
                id,
                Action::Refuse(failure),
                Manner { connection: CLOSE, ..Manner::default() },
                0,
            );
        }
    }
}

pub(super) fn explain(
    error: millrace_proto_http::Error,
    limit_name: &str,
    dialect: Dialect,
) -> Failure {
    let mut failure = Failure::from(error).in_dialect(dialect);
    if failure.status == 413 {
        failure.message = format!("{} ({limit_name})", failure.message);
    }
    failure
}
