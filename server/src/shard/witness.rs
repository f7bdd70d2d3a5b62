//! What is told of requests and deliveries: counters, audit lines and spans.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use millrace_core::{Answer, Delivery, EventBuf, FeedRequest, InitialState, Name, Request};
use millrace_io::SocketId;
use millrace_telemetry::{Attributes, Span};
use millrace_wal::Value as Attribute;
use serde_json::{Value, json};

use super::connection::{Connections, Pending};
use crate::api::Failure;
use crate::audit::{Line, Trail};
use crate::traceparent::TraceParent;

/// A batch gets spans for so many of its events.
const SPANS_PER_REQUEST_MAX: usize = 128;

/// What is kept of a request until its outcome is known.
#[derive(Default)]
pub(super) struct Note {
    lines: Vec<Line>,
    spans: Vec<Span>,
}

impl Connections {
    /// Writes an audit line, with who is at the other end.
    pub(super) fn audit(
        &self,
        trail: Trail,
        id: SocketId,
        event: &'static str,
        fields: impl FnOnce() -> Value,
    ) {
        self.write_line(id, self.site.audit.is_on(trail).then(|| (trail, event, fields())));
    }

    fn write_line(&self, id: SocketId, line: Option<Line>) {
        if let Some(line) = line {
            let connection = self.peek(id);
            let caller = connection.map(|it| it.caller()).unwrap_or_default();
            self.site.audit.write_about(line, &caller, connection.map(|it| it.peer));
        }
    }

    pub(super) fn witness_login(&self, id: SocketId) {
        self.audit(Trail::Access, id, "login", || json!({}));
    }

    pub(super) fn witness_refusal(&self, id: SocketId, failure: &Failure) {
        let traffic = &self.figures.traffic;
        traffic.refused.add(1);
        traffic.denied.add(matches!(failure.status, 401 | 403).into());
        traffic.over_quota.add((failure.code == "quota_exceeded").into());
        self.write_line(
            id,
            self.site.audit.line_of_refusal(failure.status, failure.code, &failure.message),
        );
    }

    pub(super) fn note_request(&self, id: SocketId, request: &Request) -> Option<Box<Note>> {
        let mut note = Note::default();
        if let Some(line) = self.site.audit.line_of(request) {
            note.lines.push(line);
        }
        if let Some((topic, events)) = request.events().filter(|_| self.site.is_tracing()) {
            let span =
                |event: &EventBuf| self.span(id, "publish", topic, |name| event.attribute(name));
            note.spans.extend(events.iter().filter_map(span).take(SPANS_PER_REQUEST_MAX));
        }
        note.boxed()
    }

    pub(super) fn note_feed(&self, request: &FeedRequest) -> Option<Box<Note>> {
        let FeedRequest { topics, selection, initial, after, .. } = request;
        let uses_cache = *initial != InitialState::default() || after.is_some();
        let trails = [Trail::Access].into_iter().chain(uses_cache.then_some(Trail::Cache));
        let line = |trail| {
            let subject = selection.subject.as_ref().map(ToString::to_string);
            let InitialState { snapshot, history } = initial;
            (
                trail,
                "feed",
                json!({"topic": topics.name().as_str(), "subject": subject, "snapshot": snapshot, "history": history, "resumes": after.is_some()}),
            )
        };
        Note {
            lines: trails.filter(|it| self.site.audit.is_on(*it)).map(line).collect(),
            ..Note::default()
        }
        .boxed()
    }

    pub(super) fn witness_answer(
        &mut self,
        pending: &mut Pending,
        answer: &Result<Answer, Failure>,
    ) {
        let (id, figures) = (pending.id, &self.figures);
        match answer {
            Ok(Answer::Accepted(_) | Answer::Relayed(_)) => {
                figures.publishes.observe(pending.began.elapsed())
            }
            Ok(Answer::Deliveries(deliveries)) => self.witness_deliveries(id, deliveries),
            Ok(_) => {}
            Err(failure) => {
                figures.traffic.publishes_refused.add(pending.answer_as.is_for_publish().into());
                self.witness_refusal(id, failure);
            }
        }
        let Some(note) = pending.note.take() else { return };
        // The event of a request that timed out was stored all the same.
        let failure = answer.as_ref().err().filter(|failure| failure.status != 408);
        for (trail, event, mut fields) in note.lines.into_iter().filter(|_| failure.is_none()) {
            match answer {
                Ok(Answer::Accepted(receipt)) => fields["offset"] = receipt.offset().0.into(),
                Ok(Answer::Relayed(origin)) => fields["offset"] = origin.offset.into(),
                Ok(Answer::Count(count)) => fields["count"] = (*count).into(),
                _ => {}
            }
            self.audit(trail, id, event, || fields);
        }
        for span in note.spans {
            self.export(Span {
                end: SystemTime::now(),
                error: failure.map(|it| it.message.clone()),
                ..span
            });
        }
    }

    pub(super) fn witness_deliveries(&mut self, id: SocketId, deliveries: &[Delivery]) {
        for delivery in deliveries {
            let event = delivery.event();
            let arrival_ms = delivery.stored().map_or(event.time_ms(), |it| it.arrival_ms());
            if delivery.attempt == 1 {
                self.figures
                    .deliveries
                    .observe(Duration::from_millis(self.unix_ms.saturating_sub(arrival_ms)));
            }
            self.write_line(id, self.site.audit.line_of_delivery(delivery));
            if self.site.is_tracing()
                && let Some(mut span) =
                    self.span(id, "deliver", &delivery.topic, |name| event.attribute(name))
            {
                span.attributes.push(("millrace.attempt", delivery.attempt.to_string()));
                self.export(Span {
                    start: UNIX_EPOCH + Duration::from_millis(arrival_ms),
                    is_incoming: false,
                    ..span
                });
            }
        }
    }

    /// A span that begins and ends now, if the event is part of a trace that is sampled.
    fn span<'a>(
        &self,
        id: SocketId,
        operation: &'static str,
        topic: &Name,
        attribute: impl Fn(&str) -> Option<Attribute<'a>>,
    ) -> Option<Span> {
        let parent =
            TraceParent::parse(&attribute("traceparent")?.to_text()).filter(|it| it.is_sampled)?;
        let caller = self.peek(id).map(|connection| connection.caller()).unwrap_or_default();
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
}

impl Note {
    fn boxed(self) -> Option<Box<Self>> {
        (!self.lines.is_empty() || !self.spans.is_empty()).then(|| Box::new(self))
    }
}
