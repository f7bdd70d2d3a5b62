//! Exports metrics, logs and spans to an OpenTelemetry collector.
//!
//! What a collector does not take is dropped and counted, never kept: metrics are cumulative, so the
//! next reading makes up for a lost one.

mod encode;
mod transport;

use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use self::encode::Encoder;
pub use self::transport::TIMEOUT;
use self::transport::{ExportRequest, Transport};
use crate::{Attributes, ExportReceiver, Item, Metric};

/// How often the queued spans and log lines are exported.
const FLUSH_INTERVAL: Duration = Duration::from_millis(500);
/// The most spans and log lines in one call.
const BATCH_MAX: usize = 1024;

/// The longest that a stop waits for the last export.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(2);

/// Where and how to export.
pub struct Config {
    /// A collector's gRPC endpoint.
    pub grpc: Option<http::Uri>,
    /// A collector's HTTP endpoint, below which are `/v1/traces` and the like.
    pub http: Option<http::Uri>,
    /// Makes the calls to that endpoint.
    pub agent: ureq::Agent,
    /// Sent with each call.
    pub headers: http::HeaderMap,
    /// The time between two readings of the metrics.
    pub interval: Duration,
    /// The attributes that identify this broker.
    pub resource: Attributes,
}

/// The handle of the export thread. Dropping it exports what is left.
pub struct Exporter {
    stop: Sender<()>,
    stopped: Receiver<()>,
}

struct Worker {
    encoder: Encoder,
    /// Each transport, and whether its last call failed.
    transports: Vec<(Transport, bool)>,
    inbox: ExportReceiver,
}

impl Exporter {
    /// Starts a thread, and does not wait for the collector.
    pub fn start(
        config: Config,
        inbox: ExportReceiver,
        read_metrics: impl Fn() -> Vec<Metric> + Send + 'static,
    ) -> anyhow::Result<Self> {
        let grpc =
            config.grpc.map(|url| Transport::grpc(url, config.headers.clone())).transpose()?;
        let http = config.http.map(|url| Transport::http(config.agent, &url, config.headers));
        let transports = grpc.into_iter().chain(http).map(|transport| (transport, false)).collect();
        let encoder = Encoder::new(config.resource, SystemTime::now());
        let mut worker = Worker { encoder, transports, inbox };
        let ((stop, stopping), (done, stopped)) = (mpsc::channel(), mpsc::channel());
        thread::Builder::new().name("otlp".into()).spawn(move || {
            let (mut read_at, mut is_last) = (Instant::now(), false);
            while !is_last {
                is_last = stopping.recv_timeout(FLUSH_INTERVAL) != Err(RecvTimeoutError::Timeout);
                if is_last || read_at.elapsed() >= config.interval {
                    read_at = Instant::now();
                    worker.send(worker.encoder.metrics(read_metrics()), 1);
                }
                worker.send_queued();
            }
            drop::<Sender<()>>(done);
        })?;
        Ok(Self { stop, stopped })
    }
}

impl Drop for Exporter {
    fn drop(&mut self) {
        // Either fails only if the thread has ended.
        let _ = (self.stop.send(()), self.stopped.recv_timeout(SHUTDOWN_TIMEOUT));
    }
}

impl Worker {
    fn send_queued(&mut self) {
        let (mut spans, mut lines) = (Vec::new(), Vec::new());
        let until = Instant::now() + FLUSH_INTERVAL;
        loop {
            for item in self.inbox.queue.try_iter().take(BATCH_MAX) {
                match item {
                    Item::Span(span) => spans.push(span),
                    Item::Line(line) => lines.push(line),
                }
            }
            let counts = (spans.len(), lines.len());
            self.send(self.encoder.spans(std::mem::take(&mut spans)), counts.0);
            self.send(self.encoder.lines(std::mem::take(&mut lines)), counts.1);
            if counts.0 + counts.1 < BATCH_MAX || Instant::now() >= until {
                return;
            }
        }
    }

    fn send(&mut self, request: ExportRequest, count: usize) {
        for (transport, has_failed) in self.transports.iter_mut().filter(|_| count > 0) {
            let result = transport.send(request.clone());
            if let Err(error) = &result {
                self.inbox.dropped.fetch_add(count as u64, Ordering::Relaxed);
                if !*has_failed {
                    tracing::warn!(error = ?format!("{error:#}"), "cannot export telemetry");
                }
            }
            *has_failed = result.is_err();
        }
    }
}
