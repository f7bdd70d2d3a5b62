//! One HTTP request while the bridge has it.
//!
//! Its shard waits for exactly one [`Utterance::Respond`] or [`Utterance::Open`], also when the client
//! has gone. A stream then has one piece on its way at a time, so a slow client holds only its own.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use millrace_core::{ApiError, Caller, ConnectionId, Fields, Parser, RequestId, ShardId};
use tokio::sync::{Notify, watch};

use super::common::Common;
use super::{Endpoint, Failure, Response, Visitor};

/// What a request says. Not `Debug`.
pub struct Inquiry {
    /// Its route.
    pub endpoint: Endpoint,
    /// The variable parts of its path, decoded.
    pub params: Vec<String>,
    /// Still encoded.
    pub query: String,
    /// Those of its headers that are text.
    pub headers: Vec<(String, String)>,
    /// Its body.
    pub body: Vec<u8>,
    /// It came to the admin port.
    pub is_from_operator: bool,
}

/// Where a visit's utterances go.
#[derive(Clone, Copy, Debug)]
pub struct ReturnAddress {
    /// The shard.
    pub shard: ShardId,
    /// Its connection there, which has one visit at a time.
    pub conn: ConnectionId,
    /// What the first utterance answers.
    pub request_id: RequestId,
}

/// From the bridge to a shard.
pub enum Utterance {
    /// The whole answer.
    Respond(Box<Response>),
    /// The head of a stream of server-sent events.
    Open,
    /// Some of those. [`Signal::Room`] asks for more.
    More(Vec<u8>),
    /// The end of the stream.
    End,
}

/// From a shard to the bridge.
pub enum Signal {
    /// The client has taken enough of what it was sent.
    Room,
    /// The visitor's rights are now these.
    Rights(Caller),
    /// The client has gone.
    HangUp,
}

pub(super) struct Visit {
    pub(super) inquiry: Inquiry,
    visitor: RefCell<Visitor>,
    from: ReturnAddress,
    common: Rc<Common>,
    is_streaming: Cell<bool>,
    is_gone: watch::Sender<bool>,
    room: Notify,
}

impl Visit {
    pub(super) fn new(
        common: &Rc<Common>,
        from: ReturnAddress,
        visitor: Visitor,
        inquiry: Inquiry,
    ) -> Self {
        let (is_streaming, is_gone, room) = Default::default();
        let (visitor, common) = (RefCell::new(visitor), Rc::clone(common));
        Self { inquiry, visitor, from, common, is_streaming, is_gone, room }
    }

    /// With the rights that they have now.
    pub(super) fn visitor(&self) -> Visitor {
        self.visitor.borrow().clone()
    }

    pub(super) fn param(&self, place: usize) -> &str {
        &self.inquiry.params[place]
    }

    pub(super) fn header(&self, name: &str) -> Option<&str> {
        let mut headers = self.inquiry.headers.iter();
        headers.find(|(found, _)| found.eq_ignore_ascii_case(name)).map(|(_, value)| &**value)
    }

    pub(super) fn query(&self) -> Fields<'_> {
        Fields::of_query(&self.inquiry.query)
    }

    /// The members of its body.
    pub(super) fn fields<'a>(&'a self, parser: &'a mut Parser) -> Result<Fields<'a>, ApiError> {
        Fields::of_body(parser, &self.inquiry.body)
    }

    pub(super) fn hear(&self, signal: Signal) {
        match signal {
            Signal::Room => self.room.notify_one(),
            Signal::Rights(caller) => self.visitor.borrow_mut().caller = caller,
            Signal::HangUp => _ = self.is_gone.send_replace(true),
        }
    }

    /// For a wait that is pointless once the client or the broker is leaving.
    pub(super) async fn while_wanted<T>(
        &self,
        wait: impl Future<Output = T>,
    ) -> Result<T, Failure> {
        let mut is_gone = self.is_gone.subscribe();
        tokio::select! {
            biased;
            _ = is_gone.wait_for(|is_gone| *is_gone) => {
                Err(Failure::new(408, "request_timeout", "the client has gone"))
            }
            outcome = self.common.unless_draining(wait) => Ok(outcome?),
        }
    }

    pub(super) fn open_stream(&self) {
        self.is_streaming.set(true);
        self.common.utter(self.from, Utterance::Open);
    }

    /// Sends events, if there are any, and returns when the client has room for more.
    pub(super) async fn send(&self, events: String) -> Result<(), Failure> {
        if events.is_empty() {
            return Ok(());
        }
        self.send_last(events);
        self.while_wanted(self.room.notified()).await
    }

    /// Sends the events that end a stream, which need no room.
    pub(super) fn send_last(&self, events: String) {
        self.common.utter(self.from, Utterance::More(events.into()));
    }

    pub(super) fn finish(&self, response: Response) {
        let is_streaming = self.is_streaming.get();
        let last =
            if is_streaming { Utterance::End } else { Utterance::Respond(Box::new(response)) };
        self.common.utter(self.from, last);
    }
}

/// A server-sent event, whose JSON must be on one line.
pub(super) fn data_line(json: impl std::fmt::Display) -> String {
    format!("data: {json}\n\n")
}
