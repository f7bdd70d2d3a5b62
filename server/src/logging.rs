//! Writes log lines to standard error, and exports them to an OpenTelemetry collector.
//!
//! A shard must never wait for a slow terminal or a full pipe, so lines reach the writing thread
//! through a bounded queue. When that is full, a line is dropped and counted.

use std::fmt;
use std::io::{self, IsTerminal, Write};
use std::time::SystemTime;

use millrace_telemetry::{ExportSender, Item, Line};
use tracing::field::{Field, Visit};
use tracing::level_filters::LevelFilter;
use tracing::{Dispatch, Event, Subscriber};
use tracing_appender::non_blocking::{ErrorCounter, NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use crate::settings::LogFormat;

const QUEUED_LINES_MAX: usize = 8192;

/// Keeps the writing thread alive. Dropping it flushes the queue, waiting about a second at most.
#[must_use = "logging stops when the guard is dropped"]
#[derive(Debug)]
pub(crate) struct Guard {
    dropped_lines: DroppedLines,
    _writer: WorkerGuard,
}

impl Guard {
    /// Returns the counter of dropped lines, which any thread can read.
    pub(crate) fn dropped_lines(&self) -> DroppedLines {
        self.dropped_lines.clone()
    }
}

/// Counts the lines that were dropped because the queue was full.
#[derive(Clone, Debug)]
pub(crate) struct DroppedLines(ErrorCounter);

#[cfg(test)]
impl Default for DroppedLines {
    fn default() -> Self {
        Self(tracing_appender::non_blocking(std::io::sink()).0.error_counter())
    }
}

impl DroppedLines {
    pub(crate) fn count(&self) -> u64 {
        self.0.dropped_lines() as u64
    }
}

/// Sends the process's `tracing` events to standard error.
///
/// # Panics
/// If called twice.
pub(crate) fn init(level: LevelFilter, format: LogFormat, otlp: Option<ExportSender>) -> Guard {
    let (dispatch, guard) =
        build_dispatch(io::stderr(), level, format, io::stderr().is_terminal(), otlp);
    tracing::dispatcher::set_global_default(dispatch).expect("logging starts once");
    guard
}

fn build_dispatch(
    output: impl Write + Send + 'static,
    level: LevelFilter,
    format: LogFormat,
    colour: bool,
    otlp: Option<ExportSender>,
) -> (Dispatch, Guard) {
    let (queue, writer) = NonBlockingBuilder::default()
        .buffered_lines_limit(QUEUED_LINES_MAX)
        .lossy(true)
        .thread_name("millrace-log")
        .finish(output);
    let guard = Guard { dropped_lines: DroppedLines(queue.error_counter()), _writer: writer };
    let lines = tracing_subscriber::fmt::layer().with_writer(queue).with_target(false);
    let lines = match format {
        LogFormat::Text => lines.with_ansi(colour).boxed(),
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
    };
    // Other libraries are not logged: their lines may quote headers, and exporting the exporter's
    // own lines would loop for ever.
    let targets = Targets::new().with_targets([("millrace", level), ("librdkafka", level)]);
    (
        tracing_subscriber::registry().with(lines).with(otlp.map(OtlpLayer)).with(targets).into(),
        guard,
    )
}

struct OtlpLayer(ExportSender);

impl<S: Subscriber> Layer<S> for OtlpLayer {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut line = LineVisitor(Line {
            time: SystemTime::now(),
            level: *event.metadata().level(),
            message: String::new(),
            attributes: Vec::new(),
        });
        event.record(&mut line);
        self.0.post(Item::Line(line.0));
    }
}

struct LineVisitor(Line);

impl Visit for LineVisitor {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        match field.name() {
            "message" => self.0.message = format!("{value:?}"),
            name => self.0.attributes.push((name, format!("{value:?}"))),
        }
    }
}

#[cfg(test)]
mod tests {
    use tracing::dispatcher::with_default;

    use super::*;

    fn logged(format: LogFormat) -> String {
        let (reader, writer) = io::pipe().unwrap();
        let (dispatch, guard) = build_dispatch(writer, LevelFilter::INFO, format, false, None);
        with_default(&dispatch, || {
            tracing::debug!("too fine");
            tracing::info!(port = 10105, "ready");
        });
        drop(guard);
        io::read_to_string(reader).unwrap()
    }

    #[test]
    fn text_is_plain() {
        let text = logged(LogFormat::Text);
        assert_eq!(text.split_once(' ').unwrap().1, " INFO ready port=10105\n");
    }

    #[test]
    fn json_is_one_flat_object_per_line() {
        let line: serde_json::Value = serde_json::from_str(&logged(LogFormat::Json)).unwrap();
        assert_eq!(line["level"], "INFO");
        assert_eq!(line["message"], "ready");
        assert_eq!(line["port"], 10105);
    }

    #[test]
    fn a_blocked_output_drops_and_counts_lines_without_blocking() {
        let (reader, writer) = io::pipe().unwrap();
        let (dispatch, guard) =
            build_dispatch(writer, LevelFilter::INFO, LogFormat::Text, false, None);
        let sent = 4 * QUEUED_LINES_MAX;
        with_default(&dispatch, || (0..sent).for_each(|line| tracing::info!(line, "unread")));
        let dropped = guard.dropped_lines().count() as usize;
        assert!(dropped > 0);

        let drain = std::thread::spawn(|| io::read_to_string(reader).unwrap());
        drop((guard, dispatch));
        assert_eq!(drain.join().unwrap().lines().count() + dropped, sent);
    }
}
