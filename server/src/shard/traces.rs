//! Where spans go: to the collector, and as events to `millrace.traces.topic`.

use std::time::{SystemTime, UNIX_EPOCH};

use millrace_core::{Caller, EventBuf, Request, RequestId};
use millrace_telemetry::{Item, Span};
use serde_json::{Map, Value, json};

use super::connection::Connections;
use super::input::Input;

/// That of a batch of spans, which belongs to no connection.
pub(super) const TICKET: RequestId = RequestId(usize::MAX);

const WAITING_MAX: usize = 4096;

/// One batch is under way at a time, so a slow disk costs counted spans and no memory.
#[derive(Default)]
pub(super) struct Traces {
    waiting: Vec<Span>,
    under_way: usize,
}

impl Connections {
    pub(super) fn export(&mut self, span: Span) {
        if self.site.settings.traces_topic.is_some() {
            match self.traces.waiting.len() < WAITING_MAX {
                true => self.traces.waiting.push(span.clone()),
                false => self.figures.traffic.traces_dropped.add(1),
            }
        }
        if let Some(otlp) = &self.site.otlp {
            otlp.post(Item::Span(span));
        }
    }

    pub(super) fn on_traces_answered(&mut self, are_stored: bool) {
        let count = std::mem::take(&mut self.traces.under_way);
        self.figures.traffic.traces_dropped.add(if are_stored { 0 } else { count });
    }
}

impl Input<'_> {
    /// Returns whether it gave the core anything.
    pub(super) fn publish_traces(&mut self) -> bool {
        let Connections { site, traces, is_draining, .. } = &mut *self.connections;
        let is_due = traces.under_way == 0 && !traces.waiting.is_empty() && !*is_draining;
        let Some(topic) = site.settings.traces_topic.as_ref().filter(|_| is_due) else {
            return false;
        };
        let draft = |span| {
            let json = event(span, site.settings.namespace.as_deref()).to_string();
            self.parser
                .parse(json.as_bytes())
                .and_then(|json| EventBuf::new(json, usize::MAX))
                .expect("it is a CloudEvent")
        };
        let events: Vec<_> = traces.waiting.drain(..).map(draft).collect();
        traces.under_way = events.len();
        self.core.request(
            TICKET,
            &Caller::default(),
            Request::Publish { topic: topic.clone(), events },
        );
        true
    }
}

/// The data has the members of a trace message of JSON Streams, and the rest of the span.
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
    // A trace is no subject: each would leave a snapshot behind.
    json!({"specversion": "1.0", "id": span_id, "source": "/millrace", "type": "millrace.span", "partitionkey": trace_id, "data": data})
}
