//! Reads the events of an HTTP request in each of CloudEvents' content modes, and handles the
//! routes that publish them.

use std::borrow::Cow;

use encoding_rs::{Encoding, UTF_8};
use millrace_core::{
    ApiError, BatchReader, ErrorCode, EventBuf, EventRef, EventRefs, Events, Json, Name, Parser,
    Request, is_json,
};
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

/// A larger batch is read over several turns.
const SMALL_BATCH_BYTES_MAX: usize = 16 << 10;

/// A batch that is being read.
pub(crate) struct LargeBatch {
    topic: Name,
    reader: BatchReader,
    trace: TraceContext,
    events: Events,
}

impl LargeBatch {
    /// Reads one more event from the request's body, and returns it. Returns `None` after the last.
    pub(crate) fn read(
        &mut self,
        body: &[u8],
        parser: &mut Parser,
    ) -> Result<Option<EventRefs<'_>>, ApiError> {
        if !self.reader.read(body, parser, &mut self.events)? {
            return Ok(None);
        }
        if self.events.last().is_some_and(|event| self.trace.is_missing_from(event)) {
            self.events.change_last(|event| self.trace.propagate(event, parser));
        }
        Ok(Some(self.events.part(self.events.len() - 1..self.events.len())))
    }

    pub(crate) fn into_action(self) -> Action {
        batch_action(self.topic, self.events, Action::PublishChecked)
    }
}

/// A request's trace context, as extensions. It is empty if the request has none.
struct TraceContext(Vec<(&'static str, String)>);

impl TraceContext {
    fn of(head: &Head<'_>) -> Self {
        let text = |name| head.header(name).and_then(|value| str::from_utf8(value).ok());
        let Some(parent) = text("traceparent")
            .filter(|it| TraceParent::parse(it).is_some() && it.len() == TRACE_PARENT_BYTES)
        else {
            return Self(Vec::new());
        };
        let is_fit = |state: &&str| {
            (1..=TRACE_STATE_BYTES_MAX).contains(&state.len()) && !state.contains(char::is_control)
        };
        let state = text("tracestate").filter(is_fit).map(|state| ("tracestate", state.to_owned()));
        Self([("traceparent", parent.to_owned())].into_iter().chain(state).collect())
    }

    fn is_missing_from(&self, event: EventRef<'_>) -> bool {
        !self.0.is_empty() && event.attribute("traceparent").is_none()
    }

    /// Copies the context into an event that has none of its own.
    fn propagate(&self, event: &mut EventBuf, parser: &mut Parser) {
        if self.is_missing_from(event.view()) {
            let extensions = Vec::from_iter(self.0.iter().map(|(name, it)| (*name, it.as_str())));
            event.extend(parser, &extensions);
        }
    }
}

impl Call<'_> {
    /// Like [`Self::event`], but without a copy in the usual case.
    fn one_event(&mut self) -> Result<Events, ApiError> {
        if self.is_binary_mode() || self.head.header("traceparent").is_some() {
            return self.event().map(Events::from);
        }
        self.structured(Events::of_event)
    }

    pub(super) fn event(&mut self) -> Result<EventBuf, ApiError> {
        let mut event =
            if self.is_binary_mode() { self.binary()? } else { self.structured(EventBuf::new)? };
        TraceContext::of(self.head).propagate(&mut event, self.parser);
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
    fn events(&mut self) -> Result<Events, ApiError> {
        if self.is_binary_event() {
            return self.one_event();
        }
        let may_be_one = has_type(self.head, STRUCTURED) && !is_batch(self.head);
        let events = self.structured(|json, bytes_max| match json.members() {
            Some(_) if may_be_one => Events::of_event(json, bytes_max),
            _ => Events::of_array(json, bytes_max),
        })?;
        let trace = TraceContext::of(self.head);
        if trace.0.is_empty() {
            return Ok(events);
        }
        let mut traced = Events::with_capacity(events.json_bytes());
        for mut event in events.to_owned_events() {
            trace.propagate(&mut event, self.parser);
            traced.push(&event);
        }
        Ok(traced)
    }

    /// Without this check, an event whose data is an array would be taken for a batch.
    fn is_binary_event(&self) -> bool {
        self.is_binary_mode() && self.head.header("ce-specversion").is_some()
    }

    /// Returns a reader if the body is a large array in UTF-8. Anything else is parsed at once, so
    /// it may not be much larger than one event.
    fn large_batch(&self) -> Result<Option<BatchReader>, ApiError> {
        if self.body.len() <= SMALL_BATCH_BYTES_MAX {
            return Ok(None);
        }
        let content_type = self.head.header("content-type").unwrap_or_default();
        let content_type = String::from_utf8_lossy(content_type).to_ascii_lowercase();
        if foreign_charset(&content_type).is_some() {
            return Ok(None);
        }
        let bytes_max = self.config.event_bytes_max();
        let reader = BatchReader::new(self.body, bytes_max).filter(|_| !self.is_binary_event());
        if reader.is_none() && self.body.len() > BatchReader::text_bytes_max(bytes_max) {
            let message = format!(
                "the body is no JSON array, and larger than millrace.message.size.max, {bytes_max} bytes"
            );
            return Err(ApiError::new(ErrorCode::TooLarge, message));
        }
        Ok(reader)
    }
}

fn has_type(head: &Head<'_>, prefix: &str) -> bool {
    let start = head.header("content-type").and_then(|value| value.get(..prefix.len()));
    start.is_some_and(|start| start.eq_ignore_ascii_case(prefix.as_bytes()))
}

/// The charset that a content type, given in lower case, names, unless that is UTF-8.
fn foreign_charset(content_type: &str) -> Option<&'static Encoding> {
    let label = content_type.split(';').find_map(|it| it.trim().strip_prefix("charset="))?;
    Encoding::for_label(label.trim_matches('"').as_bytes()).filter(|it| *it != UTF_8)
}

/// Decodes a body that is in another charset than UTF-8.
fn decode<'a>(content_type: &str, body: &'a [u8]) -> Option<Cow<'a, str>> {
    let (text, _, is_damaged) = foreign_charset(content_type)?.decode(body);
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
    to_action(requests::publish(call.query.topic()?, call.one_event()?))
}

pub(super) fn publish_batch(mut call: Call<'_>) -> Result<Action, ApiError> {
    let topic = call.query.topic()?;
    Ok(match call.large_batch()? {
        Some(reader) => {
            let trace = TraceContext::of(call.head);
            let events = Events::with_capacity(call.body.len());
            Action::ReadBatch(Box::new(LargeBatch { topic, reader, trace, events }))
        }
        None => batch_action(topic, call.events()?, Action::Request),
    })
}

fn batch_action(topic: Name, events: Events, start: fn(Request, AnswerKind) -> Action) -> Action {
    match events.len() {
        0 => Action::Respond(Response::json(202, br#"{"status":"accepted","count":0}"#.into())),
        count => start(Request::Publish { topic, events }, AnswerKind::Batch { count }),
    }
}
