//! Publishes to each of its lanes in turn, and matches the answers to the events.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use slab::Slab;

use super::Client;
use crate::event::Stamp;
use crate::plan::Plan;
use crate::tally::Tally;
use crate::wire::http::{self, Response};
use crate::wire::multiplex::{self, Incoming, Op};
use crate::wire::websocket::WebSocket;

pub(crate) struct Publisher {
    transport: Transport,
    routes: Vec<Route>,
    next_route: usize,
    /// Keyed by request id. HTTP has none, but then never more than one entry.
    unanswered: Slab<Stamp>,
}

enum Transport {
    Http { response: Vec<u8> },
    Multiplex { socket: WebSocket, request: Vec<u8> },
}

struct Route {
    lane: u32,
    /// The bytes of a request that come before the event.
    head: String,
}

impl Publisher {
    pub(crate) fn new(plan: &Plan, index: u32, output: &mut Vec<u8>) -> Self {
        let (headers, lanes) = (&plan.endpoint.headers, plan.workload.lanes());
        let transport = if plan.workload.pipelined {
            let socket = WebSocket::open(headers, multiplex::PATH, output);
            Transport::Multiplex { socket, request: Vec::new() }
        } else {
            Transport::Http { response: Vec::new() }
        };
        let route = |lane| {
            let topic = plan.topic_name(lanes.topic(lane));
            let head = match transport {
                Transport::Http { .. } => {
                    http::publish_head(headers, &topic, plan.workload.event_bytes)
                }
                Transport::Multiplex { .. } => multiplex::publish_head(&topic),
            };
            Route { lane, head }
        };
        let routes = lanes.of_publisher(index).map(route).collect();
        Self { transport, routes, next_route: 0, unanswered: Slab::new() }
    }

    pub(crate) fn unanswered(&self) -> usize {
        self.unanswered.len()
    }

    pub(crate) fn publish(
        &mut self,
        output: &mut Vec<u8>,
        tally: &mut Tally,
        due: Duration,
        now: Duration,
    ) {
        let Route { lane, head } = &self.routes[self.next_route];
        self.next_route = (self.next_route + 1) % self.routes.len();
        match &mut self.transport {
            Transport::Http { .. } => {
                output.extend_from_slice(head.as_bytes());
                self.unanswered.insert(tally.issue(*lane, due, now, output));
            }
            Transport::Multiplex { socket, request } => {
                request.clear();
                request.extend_from_slice(head.as_bytes());
                let id = self.unanswered.insert(tally.issue(*lane, due, now, request));
                multiplex::write_publish_tail(id, request);
                socket.send(request, output);
            }
        }
    }
}

impl Client for Publisher {
    fn receive(
        &mut self,
        input: &mut [u8],
        output: &mut Vec<u8>,
        tally: &mut Tally,
        now: Duration,
    ) -> Result<()> {
        match &mut self.transport {
            Transport::Http { response: received } => {
                received.extend_from_slice(input);
                let Some(response) = Response::parse(received)? else { return Ok(()) };
                let unasked = || format!("the server answered no request with {response}");
                let stamp = self.unanswered.drain().next().with_context(unasked)?;
                ensure!(response.length == received.len(), "the server answered a request twice");
                match response.status {
                    202 => tally.accepted(stamp, now),
                    _ => tally.refused(stamp, response.to_string()),
                }
                received.clear();
                Ok(())
            }
            Transport::Multiplex { socket, .. } => socket.receive(input, output, |text| {
                let Incoming { op, id, .. } = Incoming::parse(text)?;
                let mut stamp = || {
                    id.and_then(|id| self.unanswered.try_remove(id))
                        .with_context(|| format!("the server answered no request with {text}"))
                };
                match op {
                    Op::Ok => tally.accepted(stamp()?, now),
                    Op::Error => tally.refused(stamp()?, text.to_owned()),
                    _ => {}
                }
                Ok(())
            }),
        }
    }

    fn is_waiting(&self) -> bool {
        matches!(&self.transport, Transport::Multiplex { socket, .. } if !socket.is_open())
    }

    fn close(&self, output: &mut Vec<u8>) {
        if let Transport::Multiplex { socket, .. } = &self.transport {
            socket.close(output);
        }
    }
}
