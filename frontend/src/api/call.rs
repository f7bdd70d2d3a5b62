//! An HTTP request as a route's handler sees it.

use millrace_core::{ApiError, Fields, Parser};
use millrace_proto_http::Head;

use super::known_fields::KnownFields;
use super::requests::Parsed;
use super::{Action, RouteTable};
use crate::config::{Config, Port};
use crate::response::Response;

const POLL_EVENTS_MAX: i64 = 10_000;
const POLL_TIMEOUT_MS_MAX: i64 = 10 * 60 * 1000;

/// An authenticated request.
pub(super) struct Call<'a> {
    pub(super) config: &'a Config,
    pub(super) routes: &'a RouteTable,
    pub(super) port: Port,
    pub(super) head: &'a Head<'a>,
    /// The path without `millrace.context.path`.
    pub(super) path: &'a str,
    /// The query has been checked against `known`. The body has not.
    pub(super) query: Fields<'a>,
    pub(super) known: &'a KnownFields,
    pub(super) body: &'a [u8],
    pub(super) parser: &'a mut Parser,
}

pub(super) fn to_action(parsed: Parsed) -> Result<Action, ApiError> {
    let (request, kind) = parsed?;
    Ok(Action::Request(request, kind))
}

impl Call<'_> {
    /// Handles a request whose fields are in its body.
    pub(super) fn control(self, parse: fn(&Fields<'_>) -> Parsed) -> Result<Action, ApiError> {
        let body = Fields::of_body(self.parser, self.body)?;
        self.known.check_body(&body)?;
        to_action(parse(&body))
    }

    /// Handles an operator's request, whose fields may be in the query or in the body. The tenant
    /// is the exception, because authentication has already taken it from the query.
    pub(super) fn command(
        self,
        handle: fn(&Fields<'_>) -> Result<Action, ApiError>,
    ) -> Result<Action, ApiError> {
        let body = Fields::of_body(self.parser, self.body)?;
        if body.has("tenant") {
            return Err(ApiError::parameter("tenant must be in the query, not in the body"));
        }
        self.known.check_body(&body)?;
        let fields = self.query.followed_by(body);
        self.known.check_repeats(&fields)?;
        handle(&fields)
    }

    /// `HEAD` must not consume anything, so it is answered like a poll that found nothing.
    pub(super) fn unless_head(&self, poll: Action) -> Action {
        if self.head.method == "HEAD" {
            Action::Respond(Response::json(200, b"[]".into()))
        } else {
            poll
        }
    }

    /// Returns the most events that a poll takes, and its timeout in milliseconds.
    pub(super) fn poll_limits(&self) -> Result<(usize, u64), ApiError> {
        let max = self.query.clamped("max", 1..=POLL_EVENTS_MAX, 100)? as usize;
        Ok((max, self.query.clamped("timeoutMs", 0..=POLL_TIMEOUT_MS_MAX, 1000)?))
    }
}
