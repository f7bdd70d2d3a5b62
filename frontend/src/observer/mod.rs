//! Reports what clients do: in audit lines, in spans and in metrics.
//!
//! With the audit and tracing off, a request costs a few counters and no allocation.

mod audit;
mod histogram;
mod metrics;
mod tracer;

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use millrace_core::{Answer, ApiError, Delivery, ErrorCode, EventRef, FeedRequest, Request};
use millrace_telemetry::Span;
use serde_json::json;

use self::audit::Line;
pub use self::audit::{Actor, AuditLog, Trail};
pub use self::histogram::Histogram;
pub use self::metrics::{Protocol, ShardMetrics, Traffic};
pub use self::tracer::Tracer;

/// A batch gets spans for at most so many of its events.
const SPANS_PER_REQUEST_MAX: usize = 128;

/// Reports each login, request, error and delivery on one thread.
pub struct Observer {
    audit: Arc<AuditLog>,
    metrics: Arc<ShardMetrics>,
    tracer: Tracer,
}

/// The audit lines and spans of a request, which are kept until its result is known.
#[derive(Default)]
pub struct RequestRecord {
    lines: Vec<Line>,
    spans: Vec<Span>,
}

impl RequestRecord {
    fn unless_empty(self) -> Option<Box<Self>> {
        (!self.lines.is_empty() || !self.spans.is_empty()).then(|| Box::new(self))
    }
}

impl Observer {
    /// Creates the observer of one thread, which must be the only writer of `metrics`.
    pub fn new(audit: Arc<AuditLog>, metrics: Arc<ShardMetrics>, tracer: Tracer) -> Self {
        Self { audit, metrics, tracer }
    }

    pub(crate) fn metrics(&self) -> &ShardMetrics {
        &self.metrics
    }

    pub(crate) fn tracer(&self) -> &Tracer {
        &self.tracer
    }

    /// Audits a login.
    pub fn on_login(&self, actor: Actor<'_>) {
        self.audit.write_line(actor, self.audit.line(Trail::Access, "login", || json!({})));
    }

    /// Counts an error that a client gets, and audits it if it is about access or a quota.
    pub fn on_error(&self, actor: Actor<'_>, error: &ApiError, is_publish: bool) {
        let (traffic, is_over_quota) =
            (&self.metrics.traffic, error.code == ErrorCode::QuotaExceeded);
        traffic.refused.add(1);
        traffic.publishes_refused.add(is_publish.into());
        traffic.denied.add(error.is_denial().into());
        traffic.over_quota.add(is_over_quota.into());
        if error.is_denial() || is_over_quota {
            let event = if is_over_quota { "quota" } else { "denied" };
            let fields = || json!({"code": error.code.name(), "reason": error.message});
            self.audit.write_line(actor, self.audit.line(Trail::Access, event, fields));
        }
    }

    /// Returns what is to be reported of a request when it ends, if anything.
    pub fn on_request(&self, actor: Actor<'_>, request: &Request) -> Option<Box<RequestRecord>> {
        let mut record = RequestRecord::default();
        if let Some(line) = self.audit.request_line(request) {
            record.lines.push(line);
        }
        if let Some((topic, events)) = request.events().filter(|_| self.tracer.is_on()) {
            let span = |event: EventRef<'_>| {
                tracer::span(actor.caller, "publish", topic, |name| event.attribute(name))
            };
            record.spans.extend(events.filter_map(span).take(SPANS_PER_REQUEST_MAX));
        }
        record.unless_empty()
    }

    pub(crate) fn on_feed(&self, request: &FeedRequest) -> Option<Box<RequestRecord>> {
        RequestRecord { lines: self.audit.feed_lines(request), spans: Vec::new() }.unless_empty()
    }

    /// Reports a request that has succeeded.
    pub fn on_success(&self, actor: Actor<'_>, record: RequestRecord) {
        for line in record.lines {
            self.audit.write_line(actor, Some(line));
        }
        self.end_spans(record.spans, None);
    }

    /// Reports a request with the core's answer to it.
    pub(crate) fn on_answer(
        &self,
        actor: Actor<'_>,
        mut record: RequestRecord,
        answer: &Result<Answer, ApiError>,
    ) {
        let detail = match answer {
            Ok(Answer::Accepted(receipt)) => Some(("offset", json!(receipt.offset().0))),
            Ok(Answer::Produced(backend)) => Some(("offset", json!(backend.offset))),
            Ok(Answer::Count(count)) => Some(("count", json!(count))),
            // The event of a request that got no reply was stored all the same.
            Ok(_) | Err(ApiError { code: ErrorCode::ReplyTimeout, .. }) => None,
            Err(error) => return self.end_spans(record.spans, Some(error)),
        };
        if let Some((name, value)) = detail {
            record.lines.iter_mut().for_each(|line| line.fields[name] = value.clone());
        }
        self.on_success(actor, record);
    }

    /// Times a publish that was read in the turn that `began`, and has just been accepted.
    pub(crate) fn on_published(&self, began: Instant) {
        self.metrics.publishes.observe(began.elapsed());
    }

    /// Reports deliveries that are handed to a client at `unix_ms`.
    pub fn on_deliveries(&self, actor: Actor<'_>, deliveries: &[Delivery], unix_ms: u64) {
        for delivery in deliveries {
            let event = delivery.event();
            let arrival_ms = delivery.stored().map_or(event.time_ms, |it| it.arrival_ms());
            if delivery.attempt == 1 {
                self.metrics
                    .deliveries
                    .observe(Duration::from_millis(unix_ms.saturating_sub(arrival_ms)));
            }
            self.audit.write_line(actor, self.audit.delivery_line(delivery));
            if self.tracer.is_on()
                && let Some(mut span) =
                    tracer::span(actor.caller, "deliver", &delivery.topic, |name| {
                        event.attribute(name)
                    })
            {
                span.attributes.push(("millrace.attempt", delivery.attempt.to_string()));
                let start = UNIX_EPOCH + Duration::from_millis(arrival_ms);
                self.export(Span { start, is_incoming: false, ..span });
            }
        }
    }

    pub(crate) fn on_resync(&self, actor: Actor<'_>, reason: &str) {
        self.audit.write_line(
            actor,
            self.audit.line(Trail::Cache, "resync", || json!({"reason": reason})),
        );
    }

    /// Handles the answer to the publish of [`Tracer::poll_publish`].
    pub(crate) fn on_spans_published(&self, are_stored: bool) {
        let count = self.tracer.end_publish();
        self.metrics.traffic.traces_dropped.add(if are_stored { 0 } else { count });
    }

    fn end_spans(&self, spans: Vec<Span>, error: Option<&ApiError>) {
        for span in spans {
            let error = error.map(|error| error.message.clone());
            self.export(Span { end: SystemTime::now(), error, ..span });
        }
    }

    fn export(&self, span: Span) {
        if !self.tracer.export(span) {
            self.metrics.traffic.traces_dropped.add(1);
        }
    }
}
