//! Reads the events of an HTTP request in each of CloudEvents' content modes, and handles the
//! routes that publish them.

use std::borrow::Cow;

use encoding_rs::{Encoding, UTF_8};
use millrace_core::{ApiError, ErrorCode, EventBuf, Json, Request, is_json};
use millrace_proto_http::Head;

use super::call::{Call, to_action};
use super::{Action, AnswerKind, requests};
use crate::response::Response;
use crate::traceparent::TraceParent;

/// The prefixes of the content types of the structured and the batched mode.
const STRUCTURED: &str = "application/cloudevents";
const BATCHED: &str = "application/cloudevents-batch";
/// A later version of `traceparent` may be longer, and is then not propagated.
const TRACE_PARENT_BYTES: usize = 55;
/// W3C Trace Context allows a longer `tracestate` to be dropped.
const TRACE_STATE_BYTES_MAX: usize = 512;

impl Call<'_> {
    /// Copies the request's trace context into the events that have none of their own.
    fn propagate_trace(&mut self, events: &mut [EventBuf]) {
        let text = |name| self.head.header(name).and_then(|value| str::from_utf8(value).ok());
        let Some(parent) = text("traceparent")
            .filter(|it| TraceParent::parse(it).is_some() && it.len() == TRACE_PARENT_BYTES)
        else {
            return;
        };
        let is_fit = |state: &&str| {
            (1..=TRACE_STATE_BYTES_MAX).contains(&state.len()) && !state.contains(char::is_control)
        };
        let state = text("tracestate").filter(is_fit).map(|state| ("tracestate", state));
        let extensions: Vec<_> = [("traceparent", parent)].into_iter().chain(state).collect();
        for event in events.iter_mut().filter(|event| event.attribute("traceparent").is_none()) {
            event.extend(self.parser, &extensions);
        }
    }

    pub(super) fn event(&mut self) -> Result<EventBuf, ApiError> {
        let mut event =
            if self.is_binary_mode() { self.binary()? } else { self.structured(EventBuf::new)? };
        self.propagate_trace(std::slice::from_mut(&mut event));
        Ok(event)
    }

    /// In binary mode the content type is that of the data, and can be nearly anything. So the
    /// `ce-` headers decide.
    pub(super) fn is_binary_mode(&self) -> bool {
        attribute_headers(self.head).next().is_some() && !has_type(self.head, STRUCTURED)
    }

    fn binary(&mut self) -> Result<EventBuf, ApiError> {
        let content_type = self
            .head
            .header("content-type")
            .filter(|value| !value.is_empty())
            .map(String::from_utf8_lossy);
        EventBuf::from_binary(
            self.parser,
            attribute_headers(self.head),
            content_type.as_deref(),
            self.body,
        )
    }

    /// Parses the body as JSON in UTF-8. The content type is looked at only if that fails.
    fn structured<T>(
        &mut self,
        check: impl Fn(Json<'_>, usize) -> Result<T, ApiError>,
    ) -> Result<T, ApiError> {
        let bytes_max = self.config.event_bytes_max();
        let error = match self.parser.parse(self.body) {
            Ok(json) => return check(json, bytes_max),
            Err(error) => error,
        };
        let content_type = self.head.header("content-type").unwrap_or_default();
        let content_type = String::from_utf8_lossy(content_type).to_ascii_lowercase();
        if content_type.starts_with(STRUCTURED) && !is_json(&content_type) {
            let message = "the only event format is JSON: send application/cloudevents+json, \
                application/cloudevents-batch+json, or the binary mode";
            return Err(ApiError::new(ErrorCode::UnsupportedMediaType, message));
        }
        let text = decode(&content_type, self.body).ok_or(error)?;
        check(self.parser.parse(text.as_bytes())?, bytes_max)
    }

    /// Reads the events of a batch publish, which may also be a single event in either mode.
    fn events(&mut self) -> Result<Vec<EventBuf>, ApiError> {
        // Without this check, an event whose data is an array would be taken for a batch.
        if self.is_binary_mode() && self.head.header("ce-specversion").is_some() {
            return Ok(vec![self.event()?]);
        }
        let may_be_one = has_type(self.head, STRUCTURED) && !is_batch(self.head);
        let mut events = self.structured(|json, bytes_max| match json.members() {
            Some(_) if may_be_one => Ok(vec![EventBuf::new(json, bytes_max)?]),
            _ => EventBuf::batch(json, bytes_max),
        })?;
        self.propagate_trace(&mut events);
        Ok(events)
    }
}

fn has_type(head: &Head<'_>, prefix: &str) -> bool {
    let start = head.header("content-type").and_then(|value| value.get(..prefix.len()));
    start.is_some_and(|start| start.eq_ignore_ascii_case(prefix.as_bytes()))
}

/// Decodes a body whose content type, given in lower case, names another charset than UTF-8.
fn decode<'a>(content_type: &str, body: &'a [u8]) -> Option<Cow<'a, str>> {
    let label = content_type.split(';').find_map(|it| it.trim().strip_prefix("charset="))?;
    let encoding = Encoding::for_label(label.trim_matches('"').as_bytes())?;
    let (text, _, is_damaged) = (encoding != UTF_8).then(|| encoding.decode(body))?;
    (!is_damaged).then_some(text)
}

fn attribute_headers<'a>(head: &Head<'a>) -> impl Iterator<Item = (&'a str, &'a [u8])> {
    head.headers().filter_map(|(name, value)| {
        let (prefix, attribute) = name.split_at_checked(3)?;
        prefix.eq_ignore_ascii_case("ce-").then_some((attribute, value))
    })
}

/// Whether the content type is that of a batch. A sender such as Azure Event Grid has one URL for
/// single events and for batches.
pub(super) fn is_batch(head: &Head<'_>) -> bool {
    has_type(head, BATCHED)
}

/// Accepts the validation request of CloudEvents' webhook specification, if this is one. That
/// grants nothing: each delivery is authenticated like any other publish.
pub(super) fn validation(head: &Head<'_>) -> Option<Response> {
    let origin = str::from_utf8(head.header("webhook-request-origin")?).ok()?;
    (head.method == "OPTIONS").then(|| Response {
        headers: &[("WebHook-Allowed-Rate", "*"), ("Allow", "POST")],
        header: Some(("WebHook-Allowed-Origin", origin.into())),
        ..Response::json(200, b"{}".into())
    })
}

pub(super) fn publish(mut call: Call<'_>) -> Result<Action, ApiError> {
    if is_batch(call.head) {
        return publish_batch(call);
    }
    to_action(requests::publish(call.query.topic()?, call.event()?))
}

pub(super) fn publish_batch(mut call: Call<'_>) -> Result<Action, ApiError> {
    let (topic, events) = (call.query.topic()?, call.events()?);
    Ok(match events.len() {
        0 => Action::Respond(Response::json(202, br#"{"status":"accepted","count":0}"#.into())),
        count => Action::Request(Request::Publish { topic, events }, AnswerKind::Batch { count }),
    })
}
