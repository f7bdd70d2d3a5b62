//! Writes HTTP responses in the order of their requests, whatever the order in which they are ready.

use std::collections::VecDeque;

use millrace_core::ConnectionId;
use millrace_proto_http::Head;

use crate::response::Response;
use crate::transport::Transport;

type HeadWriter<'a> = millrace_proto_http::Response<'a>;

/// The outstanding responses of one connection. `P` is what the session keeps of a pending request.
pub(super) struct ResponseQueue<P> {
    slots: VecDeque<Slot<P>>,
    /// The number of the response in the first slot.
    first: u64,
}

enum Slot<P> {
    Pending(Option<P>),
    /// An encoded response that waits for those before it.
    Ready(Vec<u8>),
}

impl<P> Default for ResponseQueue<P> {
    fn default() -> Self {
        Self { slots: VecDeque::new(), first: 0 }
    }
}

impl<P> ResponseQueue<P> {
    pub(super) fn len(&self) -> usize {
        self.slots.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    /// Reserves the next response, and returns its number.
    pub(super) fn reserve(&mut self, pending: Option<P>) -> u64 {
        self.slots.push_back(Slot::Pending(pending));
        self.first + self.slots.len() as u64 - 1
    }

    /// Takes back what a response was reserved with.
    pub(super) fn take(&mut self, number: u64) -> P {
        let pending = match &mut self.slots[(number - self.first) as usize] {
            Slot::Pending(pending) => pending.take(),
            Slot::Ready(_) => None,
        };
        pending.expect("a request is answered once")
    }

    /// Writes a response and those that waited for it, or keeps it until its turn.
    pub(super) fn send(
        &mut self,
        number: u64,
        conn: ConnectionId,
        transport: &mut impl Transport,
        write: impl FnOnce(&mut Vec<u8>),
    ) {
        if number > self.first {
            let mut bytes = Vec::new();
            write(&mut bytes);
            self.slots[(number - self.first) as usize] = Slot::Ready(bytes);
            return;
        }
        transport.write(conn, write);
        loop {
            self.slots.pop_front();
            self.first += 1;
            let Some(Slot::Ready(bytes)) = self.slots.front() else { return };
            transport.write(conn, |out| out.extend_from_slice(bytes));
        }
    }
}

/// What a request's head says about how to respond.
pub(super) struct ResponseOptions {
    connection: ConnectionHeader,
    pub(super) is_head: bool,
    /// The origin to allow, if the request came from a web page.
    origin: Option<Box<str>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum ConnectionHeader {
    Absent,
    /// HTTP/1.0 closes unless it is told otherwise.
    KeepAlive,
    Close,
}

impl ResponseOptions {
    pub(super) fn new(head: &Head<'_>, is_last: bool, origin: Option<&str>) -> Self {
        let connection = match (is_last, head.http10) {
            (true, _) => ConnectionHeader::Close,
            (false, true) => ConnectionHeader::KeepAlive,
            (false, false) => ConnectionHeader::Absent,
        };
        Self { connection, is_head: head.method == "HEAD", origin: origin.map(Box::from) }
    }

    /// The options for a last response whose request could not be read.
    pub(super) fn last() -> Self {
        Self { connection: ConnectionHeader::Close, is_head: false, origin: None }
    }

    pub(super) fn is_last(&self) -> bool {
        self.connection == ConnectionHeader::Close
    }

    pub(super) fn begin_head<'a>(
        &self,
        out: &'a mut Vec<u8>,
        status: u16,
        date: &str,
    ) -> HeadWriter<'a> {
        let head = HeadWriter::new(out, status).header("Date", date);
        match &self.origin {
            Some(origin) => {
                head.header("Access-Control-Allow-Origin", origin).header("Vary", "Origin")
            }
            None => head,
        }
    }

    /// Writes all headers but those that describe the body.
    pub(super) fn write_head<'a>(
        &self,
        out: &'a mut Vec<u8>,
        response: &Response,
        date: &str,
    ) -> HeadWriter<'a> {
        let mut head = self.begin_head(out, response.status, date);
        for (name, value) in response.headers {
            head = head.header(name, value);
        }
        head = match self.connection {
            ConnectionHeader::Absent => head,
            ConnectionHeader::KeepAlive => head.header("Connection", "keep-alive"),
            ConnectionHeader::Close => head.header("Connection", "close"),
        };
        if let Some((name, value)) = &response.header {
            head = head.header(name, value);
        }
        head
    }

    pub(super) fn write(&self, out: &mut Vec<u8>, response: &Response, date: &str) {
        let head = self.write_head(out, response, date);
        if response.status == 204 {
            head.finish();
        } else if self.is_head {
            head.head_only(response.content_type, response.body.len());
        } else {
            head.body(response.content_type, &response.body);
        }
    }
}
