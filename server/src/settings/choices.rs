//! The settings that take one of a few words, and conversions from other products' values.

/// Where events are kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Storage {
    /// In a log on disk.
    Wal,
    /// In memory, until the broker stops.
    Memory,
    /// In a backend, which the log mirrors.
    Backend(BackendKind),
}

/// A system that stores events, and how it is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum BackendKind {
    /// Apache Kafka.
    Kafka,
    /// RocketMQ, by pulling.
    RocketMq,
    /// RocketMQ 5, by POP.
    RocketMq5,
}

/// How shards do their I/O.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Driver {
    /// io_uring where the kernel allows it, else epoll.
    Auto,
    /// io_uring. The broker refuses to start without it.
    Uring,
    /// epoll.
    Epoll,
}

/// The form of log lines.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LogFormat {
    /// Plain text.
    Text,
    /// One JSON object per line.
    Json,
}

/// Solace does not count the first delivery. 0 is unlimited on both sides.
pub(super) fn redeliveries_to_attempts(text: &str) -> Option<String> {
    let redeliveries: u32 = text.parse().ok()?;
    (redeliveries > 0).then(|| redeliveries.saturating_add(1).to_string())
}

/// The levels of `java.util.logging` and Log4j that have another name here.
pub(super) fn java_log_level(text: &str) -> Option<String> {
    let level = match text.to_ascii_uppercase().as_str() {
        "FATAL" | "SEVERE" => "error",
        "WARNING" => "warn",
        "CONFIG" | "FINE" => "debug",
        "FINER" | "FINEST" | "ALL" => "trace",
        _ => return None,
    };
    Some(level.to_owned())
}
