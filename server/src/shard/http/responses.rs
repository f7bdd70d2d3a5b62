//! Writes responses in the order of their requests, whatever the order in which they come.

use millrace_io::{Net, SocketId};
use millrace_proto_http::Response;

use super::{Flow, Manner};
use crate::api::{Reply, Transport};
use crate::figures::Wire;
use crate::shard::connection::{Connections, Protocol};
use crate::shard::websocket::{Purpose, WebSocket};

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
        if reply.status == 204 {
            response.finish();
        } else if self.is_head {
            response.head_only(reply.content_type, reply.body.len());
        } else {
            response.body(reply.content_type, &reply.body);
        }
    }
}

impl Connections {
    pub(in crate::shard) fn respond(
        &mut self,
        net: &mut Net,
        id: SocketId,
        number: u64,
        manner: &Manner,
        reply: &Reply,
    ) {
        self.send_in_order(net, id, number, |out, date| manner.write(out, reply, date));
    }

    pub(super) fn send_in_order(
        &mut self,
        net: &mut Net,
        id: SocketId,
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
    pub(in crate::shard) fn open_stream(
        &mut self,
        net: &mut Net,
        id: SocketId,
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
