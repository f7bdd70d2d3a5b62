//! The handlers of the traffic port's routes.

use millrace_core::{ApiError, Fields, Name, Parser, Request, missing};
use millrace_proto_http::Head;

use super::known::Known;
use super::requests::{self, Parsed};
use super::{Action, Failure, Reply, Shape, Site, Transport};

const POLL_EVENTS_MAX: i64 = 10_000;
const POLL_TIMEOUT_MS_MAX: i64 = 10 * 60 * 1000;

/// A request that has passed the gate.
pub(super) struct Call<'a> {
    pub(super) site: &'a Site,
    pub(super) head: &'a Head<'a>,
    /// It has been checked against `known`, and the body has not.
    pub(super) query: Fields<'a>,
    pub(super) known: &'static Known,
    pub(super) body: &'a [u8],
    pub(super) parser: &'a mut Parser,
}

pub(super) fn act(parsed: Parsed) -> Result<Action, Failure> {
    let (request, shape) = parsed?;
    Ok(Action::Request(request, shape))
}

impl Call<'_> {
    pub(super) fn control(self, parse: fn(&Fields<'_>) -> Parsed) -> Result<Action, Failure> {
        let body = Fields::of_body(self.parser, self.body)?;
        self.known.check_body(&body)?;
        act(parse(&body))
    }

    /// An operator's fields may be in the query or in the body, but the gate has taken the tenant from the query.
    pub(super) fn command(
        self,
        handle: fn(&Fields<'_>) -> Result<Action, Failure>,
    ) -> Result<Action, Failure> {
        let body = Fields::of_body(self.parser, self.body)?;
        if body.has("tenant") {
            return Err(ApiError::parameter("tenant must be in the query, not in the body").into());
        }
        self.known.check_body(&body)?;
        let fields = self.query.followed_by(body);
        self.known.check_repeats(&fields)?;
        handle(&fields)
    }

    /// `HEAD` must take nothing, so it is answered as a poll that found nothing.
    pub(super) fn unless_head(&self, poll: Action) -> Action {
        if self.head.method == "HEAD" {
            Action::Respond(Reply::json(200, b"[]".into()))
        } else {
            poll
        }
    }

    /// How much a poll takes, and how long it waits.
    pub(super) fn poll_limits(&self) -> Result<(usize, u64), ApiError> {
        let max = self.query.clamped("max", 1..=POLL_EVENTS_MAX, 100)? as usize;
        Ok((max, self.query.clamped("timeoutMs", 0..=POLL_TIMEOUT_MS_MAX, 1000)?))
    }
}

pub(super) fn poll(call: Call<'_>) -> Result<Action, Failure> {
    let (client, (max, timeout_ms)) = (call.query.name("clientId")?, call.poll_limits()?);
    Ok(call.unless_head(Action::Poll { client, max, timeout_ms }))
}

pub(super) fn stream(call: Call<'_>) -> Result<Action, Failure> {
    Ok(Action::Stream {
        client: call.query.name("clientId")?,
        transport: Transport::of(call.head, None)?,
    })
}

pub(super) fn request(mut call: Call<'_>) -> Result<Action, Failure> {
    let event = call.event()?;
    act(requests::ask(&call.query, event))
}

/// Takes EventMesh's envelope, or a bare event that carries its `emcorrelationid`.
pub(super) fn reply(mut call: Call<'_>) -> Result<Action, Failure> {
    if !call.is_binary_mode() {
        let fields = Fields::of_body(call.parser, call.body)?;
        if !fields.has("specversion") {
            return act(requests::reply(&fields, call.site.broker.config.event_bytes_max));
        }
    }
    let event = call.event()?;
    let id = event.text_attribute("emcorrelationid").ok_or_else(|| missing("emcorrelationid"))?;
    let correlation = Name::new("emcorrelationid", id)?;
    Ok(Action::Request(Request::Reply { correlation, event }, Shape::Reply { status: 202 }))
}

pub(super) fn feed(call: Call<'_>) -> Result<Action, Failure> {
    Ok(Action::Feed {
        request: Box::new(super::feed::of_request(&call)?),
        transport: Transport::of(call.head, Some("cloudevents.json"))?,
    })
}

/// A feed for an operator, which is never a WebSocket, and so never publishes.
pub(super) fn tail(call: Call<'_>) -> Result<Action, Failure> {
    Ok(Action::Feed {
        request: Box::new(super::feed::of_request(&call)?),
        transport: Transport::Sse { chunked: !call.head.http10 },
    })
}

pub(super) fn snapshot(call: Call<'_>) -> Result<Action, Failure> {
    Ok(Action::Feed {
        request: Box::new(super::feed::snapshot(&call.query)?),
        transport: Transport::Document { chunked: !call.head.http10 },
    })
}

pub(super) fn multiplex(call: Call<'_>) -> Result<Action, Failure> {
    Ok(Action::Multiplex(Transport::websocket(call.head, None)?))
}
