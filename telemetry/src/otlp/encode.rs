//! Encodes metrics, spans and log lines as OTLP's messages.

use std::time::{SystemTime, UNIX_EPOCH};

use opentelemetry_proto::tonic::collector::logs::v1::ExportLogsServiceRequest;
use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::common::v1::{AnyValue, InstrumentationScope, KeyValue, any_value};
use opentelemetry_proto::tonic::logs::v1::{self as logs, SeverityNumber};
use opentelemetry_proto::tonic::metrics::v1::{self as metrics, metric::Data, number_data_point};
use opentelemetry_proto::tonic::resource::v1::Resource;
use opentelemetry_proto::tonic::trace::v1::{self as trace, span::SpanKind, status::StatusCode};
use tracing::Level;

use super::transport::ExportRequest;
use crate::{Attributes, Line, Metric, Samples, Span};

pub(super) struct Encoder {
    resource: Option<Resource>,
    scope: Option<InstrumentationScope>,
    started: SystemTime,
}

fn nanos(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as u64
}

fn text(text: String) -> Option<AnyValue> {
    Some(AnyValue { value: Some(any_value::Value::StringValue(text)) })
}

fn key_values(attributes: Attributes) -> Vec<KeyValue> {
    let pair = |(key, value): (&str, _)| KeyValue {
        key: key.into(),
        value: text(value),
        ..Default::default()
    };
    attributes.into_iter().map(pair).collect()
}

impl Encoder {
    pub(super) fn new(resource: Attributes, started: SystemTime) -> Self {
        Self {
            resource: Some(Resource { attributes: key_values(resource), ..Default::default() }),
            scope: Some(InstrumentationScope { name: "millrace".into(), ..Default::default() }),
            started,
        }
    }

    pub(super) fn metrics(&self, all: Vec<Metric>) -> ExportRequest {
        let metric = |Metric { name, help, samples }| metrics::Metric {
            name: name.into(),
            description: help.into(),
            data: Some(self.data(samples)),
            ..Default::default()
        };
        let (scope, metrics) = (self.scope.clone(), all.into_iter().map(metric).collect());
        let scope_metrics = vec![metrics::ScopeMetrics { scope, metrics, ..Default::default() }];
        let batch = metrics::ResourceMetrics {
            resource: self.resource.clone(),
            scope_metrics,
            ..Default::default()
        };
        ExportRequest::Metrics(ExportMetricsServiceRequest { resource_metrics: vec![batch] })
    }

    fn data(&self, samples: Samples) -> Data {
        let (start_time_unix_nano, time_unix_nano) =
            (nanos(self.started), nanos(SystemTime::now()));
        let aggregation_temporality = metrics::AggregationTemporality::Cumulative.into();
        let point = |(labels, value)| metrics::NumberDataPoint {
            attributes: key_values(labels),
            start_time_unix_nano,
            time_unix_nano,
            value: Some(number_data_point::Value::AsDouble(value)),
            ..Default::default()
        };
        match samples {
            Samples::Gauge(all) => {
                Data::Gauge(metrics::Gauge { data_points: all.into_iter().map(point).collect() })
            }
            Samples::Counter(all) => Data::Sum(metrics::Sum {
                data_points: all.into_iter().map(point).collect(),
                aggregation_temporality,
                is_monotonic: true,
            }),
            Samples::Histogram { bounds, counts, sum } => {
                let point = metrics::HistogramDataPoint {
                    start_time_unix_nano,
                    time_unix_nano,
                    count: counts.iter().sum(),
                    sum: Some(sum),
                    bucket_counts: counts,
                    explicit_bounds: bounds,
                    ..Default::default()
                };
                Data::Histogram(metrics::Histogram {
                    data_points: vec![point],
                    aggregation_temporality,
                })
            }
        }
    }

    pub(super) fn spans(&self, all: Vec<Span>) -> ExportRequest {
        let span = |span: Span| trace::Span {
            trace_id: span.trace_id.into(),
            span_id: span.span_id.into(),
            parent_span_id: span.parent_id.into(),
            name: span.name,
            kind: if span.is_incoming { SpanKind::Server } else { SpanKind::Producer }.into(),
            start_time_unix_nano: nanos(span.start),
            end_time_unix_nano: nanos(span.end),
            attributes: key_values(span.attributes),
            status: span
                .error
                .map(|message| trace::Status { message, code: StatusCode::Error.into() }),
            ..Default::default()
        };
        let (scope, spans) = (self.scope.clone(), all.into_iter().map(span).collect());
        let scope_spans = vec![trace::ScopeSpans { scope, spans, ..Default::default() }];
        let batch = trace::ResourceSpans {
            resource: self.resource.clone(),
            scope_spans,
            ..Default::default()
        };
        ExportRequest::Spans(ExportTraceServiceRequest { resource_spans: vec![batch] })
    }

    pub(super) fn lines(&self, all: Vec<Line>) -> ExportRequest {
        let record = |line: Line| logs::LogRecord {
            time_unix_nano: nanos(line.time),
            observed_time_unix_nano: nanos(line.time),
            severity_number: severity(line.level).into(),
            severity_text: line.level.to_string(),
            body: text(line.message),
            attributes: key_values(line.attributes),
            ..Default::default()
        };
        let (scope, log_records) = (self.scope.clone(), all.into_iter().map(record).collect());
        let scope_logs = vec![logs::ScopeLogs { scope, log_records, ..Default::default() }];
        let batch = logs::ResourceLogs {
            resource: self.resource.clone(),
            scope_logs,
            ..Default::default()
        };
        ExportRequest::Lines(ExportLogsServiceRequest { resource_logs: vec![batch] })
    }
}

fn severity(level: Level) -> SeverityNumber {
    match level {
        Level::ERROR => SeverityNumber::Error,
        Level::WARN => SeverityNumber::Warn,
        Level::INFO => SeverityNumber::Info,
        Level::DEBUG => SeverityNumber::Debug,
        Level::TRACE => SeverityNumber::Trace,
    }
}
