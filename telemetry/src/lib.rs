//! The broker's metrics, spans and log lines, independent of any export format, and the queue that
//! carries them to the exporter.

#![forbid(unsafe_code)]

#[cfg(feature = "otlp")]
pub mod otlp;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::SystemTime;

/// How many spans and log lines may wait to be exported.
const QUEUED_MAX: usize = 16_384;

/// Key-value pairs that describe a sample, a span or a log line.
pub type Attributes = Vec<(&'static str, String)>;

/// A metric, with a sample for each set of labels.
#[derive(Debug)]
pub struct Metric {
    /// The metric's name in Prometheus.
    pub name: &'static str,
    /// A description, in one sentence.
    pub help: &'static str,
    /// Its values.
    pub samples: Samples,
}

/// The values of one metric. Counters and histograms are cumulative since the start.
#[derive(Debug)]
pub enum Samples {
    /// A value that only rises.
    Counter(Vec<(Attributes, f64)>),
    /// A value that rises and falls.
    Gauge(Vec<(Attributes, f64)>),
    /// A distribution of durations, in seconds.
    Histogram {
        /// The upper bound of each bucket but the last, which has none.
        bounds: Vec<f64>,
        /// How many fell in each bucket and in no lower one.
        counts: Vec<u64>,
        /// The sum of all durations.
        sum: f64,
    },
}

/// The broker's span in a trace.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "the fields are OpenTelemetry's")]
pub struct Span {
    pub trace_id: [u8; 16],
    pub span_id: [u8; 8],
    pub parent_id: [u8; 8],
    pub name: String,
    /// Whether the span covers a publish. Otherwise it covers a delivery.
    pub is_incoming: bool,
    pub start: SystemTime,
    pub end: SystemTime,
    pub attributes: Attributes,
    pub error: Option<String>,
}

/// One line of the log.
#[derive(Debug)]
#[expect(missing_docs, reason = "the fields are OpenTelemetry's")]
pub struct Line {
    pub time: SystemTime,
    pub level: tracing::Level,
    pub message: String,
    pub attributes: Attributes,
}

/// Something to export.
#[derive(Debug)]
pub enum Item {
    /// A span.
    Span(Span),
    /// A log line.
    Line(Line),
}

/// The sending end of the export queue. Any thread may use it, and it never blocks.
#[derive(Clone, Debug)]
pub struct ExportSender {
    queue: SyncSender<Item>,
    dropped: Arc<AtomicU64>,
}

/// The exporter's end of an [`ExportSender`].
#[derive(Debug)]
pub struct ExportReceiver {
    /// What waits to be exported.
    pub queue: Receiver<Item>,
    /// Counts what was not exported.
    pub dropped: Arc<AtomicU64>,
}

impl ExportSender {
    /// Creates the queue, and returns both of its ends.
    pub fn new() -> (Self, ExportReceiver) {
        let ((sender, receiver), dropped) = (mpsc::sync_channel(QUEUED_MAX), Arc::default());
        (
            Self { queue: sender, dropped: Arc::clone(&dropped) },
            ExportReceiver { queue: receiver, dropped },
        )
    }

    /// Queues an item, or drops and counts it if the queue is full.
    pub fn post(&self, item: Item) {
        if self.queue.try_send(item).is_err() {
            self.dropped.fetch_add(1, Ordering::Relaxed);
        }
    }

    /// How many spans, lines and readings of the metrics were not exported.
    pub fn dropped(&self) -> u64 {
        self.dropped.load(Ordering::Relaxed)
    }
}
