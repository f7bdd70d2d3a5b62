//! One forwarded HTTP request and its response.
//!
//! A streamed response has one part on its way to the shard at a time, so a slow client holds up only
//! its own handler.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use millrace_core::{ApiError, ErrorCode, Fields, Parser};
use millrace_frontend::{HttpRequest, Principal, ReplyAddress, Response, ResponsePart, Signal};
use tokio::sync::{Notify, watch};

use crate::context::Context;

/// A request that a handler is given, and the way to stream a response to it.
pub struct Exchange {
    /// The request.
    pub request: HttpRequest,
    principal: RefCell<Principal>,
    from: ReplyAddress,
    cx: Rc<Context>,
    is_streaming: Cell<bool>,
    is_gone: watch::Sender<bool>,
    room: Notify,
}

impl Exchange {
    pub(crate) fn new(
        cx: &Rc<Context>,
        from: ReplyAddress,
        principal: Principal,
        request: HttpRequest,
    ) -> Self {
        let (is_streaming, is_gone, room) = Default::default();
        let (principal, cx) = (RefCell::new(principal), Rc::clone(cx));
        Self { request, principal, from, cx, is_streaming, is_gone, room }
    }

    /// The client, with the rights that it has now.
    pub fn principal(&self) -> Principal {
        self.principal.borrow().clone()
    }

    /// The variable segment of the path with this index.
    pub fn param(&self, index: usize) -> &str {
        &self.request.params[index]
    }

    /// The value of the first header with this name, in any letter case.
    pub fn header(&self, name: &str) -> Option<&str> {
        let mut headers = self.request.headers.iter();
        headers.find(|(found, _)| found.eq_ignore_ascii_case(name)).map(|(_, value)| &**value)
    }

    /// The fields of the query.
    pub fn query(&self) -> Fields<'_> {
        Fields::of_query(&self.request.query)
    }

    /// Parses the body as a JSON object.
    pub fn fields<'a>(&'a self, parser: &'a mut Parser) -> Result<Fields<'a>, ApiError> {
        Fields::of_body(parser, &self.request.body)
    }

    pub(crate) fn on_signal(&self, signal: Signal) {
        match signal {
            Signal::HasRoom => self.room.notify_one(),
            Signal::RightsChanged(caller) => self.principal.borrow_mut().caller = caller,
            Signal::Closed => _ = self.is_gone.send_replace(true),
        }
    }

    /// Waits for a future, but fails as soon as the client has gone or the broker is stopping.
    pub async fn while_connected<T>(&self, wait: impl Future<Output = T>) -> Result<T, ApiError> {
        let mut is_gone = self.is_gone.subscribe();
        tokio::select! {
            biased;
            _ = is_gone.wait_for(|is_gone| *is_gone) => {
                Err(ApiError::new(ErrorCode::RequestTimeout, "the client has gone"))
            }
            result = self.cx.unless_draining(wait) => result,
        }
    }

    /// Begins to respond with server-sent events. The response that the handler returns is then
    /// ignored.
    pub fn open_stream(&self) {
        self.is_streaming.set(true);
        self.cx.respond(self.from, ResponsePart::StreamHead);
    }

    /// Sends events, if there are any, and returns when the client has room for more.
    pub async fn send(&self, events: String) -> Result<(), ApiError> {
        if events.is_empty() {
            return Ok(());
        }
        self.send_last(events);
        self.while_connected(self.room.notified()).await
    }

    /// Sends the last events of a stream, without waiting for room.
    pub fn send_last(&self, events: String) {
        self.cx.respond(self.from, ResponsePart::Events(events.into()));
    }

    pub(crate) fn finish(&self, response: Response) {
        let is_streaming = self.is_streaming.get();
        let last = if is_streaming {
            ResponsePart::StreamEnd
        } else {
            ResponsePart::Whole(Box::new(response))
        };
        self.cx.respond(self.from, last);
    }
}

/// Encodes a server-sent event, whose JSON must be on one line.
pub fn data_line(json: impl std::fmt::Display) -> String {
    format!("data: {json}\n\n")
}
