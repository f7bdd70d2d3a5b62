//! The handlers for polls, streams, feeds, and request and reply.

use millrace_core::{ApiError, ErrorCode, Fields, Name, Request, missing};
use millrace_protocol::native;

use super::call::{Call, to_action};
use super::{Action, AnswerKind, Upgrade, requests};
use crate::Response;

pub(super) fn poll(call: Call<'_>) -> Result<Action, ApiError> {
    let (client, (max, timeout_ms)) = (call.query.name("clientId")?, call.poll_limits()?);
    Ok(call.unless_head(Action::Poll { client, max, timeout_ms }))
}

pub(super) fn stream(call: Call<'_>) -> Result<Action, ApiError> {
    Ok(Action::Stream { client: call.query.name("clientId")?, upgrade: Upgrade::of(&call, None)? })
}

pub(super) fn request(mut call: Call<'_>) -> Result<Action, ApiError> {
    let event = call.event()?;
    to_action(requests::request_reply(&call.query, event))
}

/// Takes EventMesh's envelope, or a bare event that carries its `emcorrelationid`.
pub(super) fn reply(mut call: Call<'_>) -> Result<Action, ApiError> {
    if !call.is_binary_mode() {
        let fields = Fields::of_body(call.parser, call.body)?;
        if !fields.has("specversion") {
            return to_action(requests::reply(&fields, || {
                requests::event(&fields, call.config.event_bytes_max())
            }));
        }
    }
    let event = call.event()?;
    let id = event.text_attribute("emcorrelationid").ok_or_else(|| missing("emcorrelationid"))?;
    let correlation = Name::new("emcorrelationid", id)?;
    Ok(Action::Request(Request::Reply { correlation, event }, AnswerKind::Reply { status: 202 }))
}

pub(super) fn feed(call: Call<'_>) -> Result<Action, ApiError> {
    Ok(Action::Feed {
        request: Box::new(super::feed::of_request(&call)?),
        upgrade: Upgrade::of(&call, Some("cloudevents.json"))?,
    })
}

/// Opens a feed for an operator. It is never a WebSocket, so it can never publish.
pub(super) fn tail(call: Call<'_>) -> Result<Action, ApiError> {
    Ok(Action::Feed {
        request: Box::new(super::feed::of_request(&call)?),
        upgrade: Upgrade::Sse { chunked: !call.head.http10 },
    })
}

pub(super) fn snapshot(call: Call<'_>) -> Result<Action, ApiError> {
    Ok(Action::Feed {
        request: Box::new(super::feed::snapshot(&call.query)?),
        upgrade: Upgrade::Document {
            chunked: !call.head.http10,
            is_gzip: call.head.accepts_gzip(),
        },
    })
}

pub(super) fn multiplex(call: Call<'_>) -> Result<Action, ApiError> {
    Ok(Action::Multiplex(Upgrade::websocket(&call, Some(native::WEBSOCKET_SUBPROTOCOL))?))
}

/// Upgrades to the native protocol. A refusal says what to ask for.
pub(super) fn native(Call { head, .. }: Call<'_>) -> Result<Action, ApiError> {
    if head.has_token("upgrade", native::UPGRADE)
        && head.has_token("connection", "upgrade")
        && !head.http10
    {
        return Ok(Action::Multiplex(Upgrade::Native));
    }
    let message = "this route needs HTTP/1.1, Upgrade: millrace and Connection: Upgrade";
    let refusal = Response::of_error(ApiError::new(ErrorCode::UpgradeRequired, message));
    Ok(Action::Respond(Response { headers: &[("Upgrade", native::UPGRADE)], ..refusal }))
}
