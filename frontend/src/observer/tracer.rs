//! Makes spans, and sends them to the collector and, as events, to `millrace.traces.topic`.

use std::cell::{Cell, RefCell};
use std::time::{SystemTime, UNIX_EPOCH};

use millrace_core::{Caller, EventBuf, Name, Parser, Request, RequestId};
use millrace_telemetry::{Attributes, ExportSender, Item, Span};
use millrace_wal::Value as Attribute;
use serde_json::{Map, Value, json};

use crate::traceparent::TraceParent;

const WAITING_MAX: usize = 4096;

/// Exports the spans of one thread. The default exports none.
///
/// One batch is published at a time, so a slow disk costs spans, which are counted, and no memory.
#[derive(Default)]
pub struct Tracer {
    collector: Option<ExportSender>,
    topic: Option<Name>,
    namespace: Option<String>,
    waiting: RefCell<Vec<Span>>,
    /// How many spans are in the publish that has not been answered yet.
    in_flight: Cell<usize>,
}

impl Tracer {
    /// The id of a publish of spans, which belongs to no connection.
    pub(crate) const REQUEST_ID: RequestId = RequestId(usize::MAX);

    /// Creates a tracer that exports to a collector, to a topic, or to both.
    pub fn new(
        collector: Option<ExportSender>,
        topic: Option<Name>,
        namespace: Option<String>,
    ) -> Self {
        Self { collector, topic, namespace, ..Self::default() }
    }

    pub(super) fn is_on(&self) -> bool {
        self.collector.is_some() || self.topic.is_some()
    }

    /// Returns false if the span was meant for the topic, and too many are waiting.
    pub(super) fn export(&self, span: Span) -> bool {
        let mut waiting = self.waiting.borrow_mut();
        let has_room = waiting.len() < WAITING_MAX;
        if self.topic.is_some() && has_room {
            waiting.push(span.clone());
        }
        if let Some(collector) = &self.collector {
            collector.post(Item::Span(span));
        }
        has_room
    }

    /// Returns a publish of the waiting spans, unless the previous one is still in flight.
    pub(crate) fn poll_publish(&self, parser: &mut Parser) -> Option<Request> {
        let (topic, mut waiting) = (self.topic.as_ref()?, self.waiting.borrow_mut());
        if self.in_flight.get() > 0 || waiting.is_empty() {
            return None;
        }
        self.in_flight.set(waiting.len());
        let encode = |span| {
            let json = event(span, self.namespace.as_deref()).to_string();
            let event =
                parser.parse(json.as_bytes()).and_then(|json| EventBuf::new(json, usize::MAX));
            event.expect("it is a CloudEvent")
        };
        Some(Request::Publish {
            topic: topic.clone(),
            events: waiting.drain(..).map(encode).collect(),
        })
    }

    /// Returns how many spans were in the publish that has ended.
    pub(super) fn end_publish(&self) -> usize {
        self.in_flight.take()
    }
}

/// Makes a span that begins and ends now, if the event is part of a trace that is sampled.
pub(super) fn span<'a>(
    caller: &Caller,
    operation: &'static str,
    topic: &Name,
    attribute: impl Fn(&str) -> Option<Attribute<'a>>,
) -> Option<Span> {
    let parent =
        TraceParent::parse(&attribute("traceparent")?.to_text()).filter(|it| it.is_sampled)?;
    let mut attributes: Attributes = vec![
        ("messaging.system", "millrace".into()),
        ("messaging.operation.name", operation.into()),
        ("messaging.destination.name", topic.as_str().into()),
    ];
    attributes.extend(attribute("id").map(|id| ("messaging.message.id", id.to_text().into())));
    attributes.extend(caller.name().map(|user| ("user.name", user.as_str().into())));
    attributes.extend(caller.tenant().map(|tenant| ("millrace.tenant", tenant.name().into())));
    let now = SystemTime::now();
    Some(Span {
        trace_id: parent.trace_id,
        span_id: fastrand::u64(1..).to_be_bytes(),
        parent_id: parent.parent_id,
        name: format!("{operation} {}", topic.as_str()),
        is_incoming: true,
        start: now,
        end: now,
        attributes,
        error: None,
    })
}

/// Encodes a span as a CloudEvent. Its data has the members of a trace message of JSON Streams, and
/// the rest of the span.
fn event(span: Span, namespace: Option<&str>) -> Value {
    let nanos =
        |time: SystemTime| time.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as u64;
    let (trace_id, span_id) = (const_hex::encode(span.trace_id), const_hex::encode(span.span_id));
    let attributes: Map<_, _> =
        span.attributes.into_iter().map(|(name, value)| (name.into(), value.into())).collect();
    let data = json!({
        "traceId": trace_id,
        "spanId": span_id,
        "parentSpanId": const_hex::encode(span.parent_id),
        "name": span.name,
        "timestampNanos": nanos(span.start),
        "durationNanos": nanos(span.end).saturating_sub(nanos(span.start)),
        "serviceName": "millrace",
        "serviceNamespace": namespace,
        "serviceVersion": env!("CARGO_PKG_VERSION"),
        "username": attributes.get("user.name"),
        "error": span.error,
        "attributes": attributes,
    });
    // The trace id is not the subject, because each trace would then leave a snapshot behind.
    json!({"specversion": "1.0", "id": span_id, "source": "/millrace", "type": "millrace.span", "partitionkey": trace_id, "data": data})
}
