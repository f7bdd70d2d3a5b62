//! What the broker tells of itself, apart from any format.

#![forbid(unsafe_code)]

#[cfg(feature = "otlp")]
pub mod otlp;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::SystemTime;

/// How many spans and log lines may wait to be exported.
const QUEUED_MAX: usize = 16_384;

/// Names, each with a value.
pub type Attributes = Vec<(&'static str, String)>;

/// A metric, with a sample for each set of labels.
#[derive(Debug)]
pub struct Metric {
    /// As Prometheus has it.
    pub name: &'static str,
    /// One sentence.
    pub help: &'static str,
    /// Its values.
    pub samples: Samples,
}

/// The values of one metric. All but a gauge's have been added up since the start.
#[derive(Debug)]
pub enum Samples {
    /// Only ever rises.
    Counter(Vec<(Attributes, f64)>),
    /// Rises and falls.
    Gauge(Vec<(Attributes, f64)>),
    /// Of durations, in seconds.
    Histogram {
        /// The upper bound of each bucket but the last, which has none.
        bounds: Vec<f64>,
        /// How many fell in each bucket and in no lower one.
        counts: Vec<u64>,
        /// Of all of them.
        sum: f64,
    },
}

/// The broker's share of a trace.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "the fields are OpenTelemetry's")]
pub struct Span {
    pub trace_id: [u8; 16],
    pub span_id: [u8; 8],
    pub parent_id: [u8; 8],
    pub name: String,
    /// It takes an event in. Otherwise it hands one out.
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

/// The way to an exporter, from any thread. It never blocks.
#[derive(Clone, Debug)]
pub struct Outbox {
    queue: SyncSender<Item>,
    dropped: Arc<AtomicU64>,
}

/// The exporter's end of an [`Outbox`].
#[derive(Debug)]
pub struct Inbox {
    /// What waits to be exported.
    pub queue: Receiver<Item>,
    /// Counts what was not exported.
    pub dropped: Arc<AtomicU64>,
}

impl Outbox {
    /// Both ends.
    pub fn new() -> (Self, Inbox) {
        let ((sender, receiver), dropped) = (mpsc::sync_channel(QUEUED_MAX), Arc::default());
        (Self { queue: sender, dropped: Arc::clone(&dropped) }, Inbox { queue: receiver, dropped })
    }

    /// Drops and counts the item if the queue is full.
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
