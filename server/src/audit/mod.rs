//! Audit lines: one JSON object each, on standard error or in a file. Like log lines, they pass through
//! a bounded queue, and are dropped and counted when it is full.

mod lines;

use std::fs::OpenOptions;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::time::SystemTime;

use anyhow::Context;
use serde_json::Value;
use tracing_appender::non_blocking::{NonBlocking, NonBlockingBuilder, WorkerGuard};

pub(crate) use self::lines::Line;
use crate::settings::Settings;

const QUEUED_LINES_MAX: usize = 32_768;

/// What a line is about. Each kind is turned on by itself.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Trail {
    Access,
    Message,
    Cache,
    Stats,
}

pub(crate) struct Audit {
    is_on: [bool; 4],
    /// Absent if all are off.
    queue: Option<NonBlocking>,
}

impl Audit {
    /// Dropping the guard flushes the queue.
    pub(crate) fn start(settings: &Settings) -> anyhow::Result<(Self, Option<WorkerGuard>)> {
        let access = settings.audit_access.unwrap_or(settings.access_file.is_some());
        let is_on = [access, settings.audit_message, settings.audit_cache, settings.audit_stats];
        let builder = NonBlockingBuilder::default()
            .buffered_lines_limit(QUEUED_LINES_MAX)
            .lossy(true)
            .thread_name("audit");
        let (queue, guard) = match &settings.audit_file {
            _ if !is_on.contains(&true) => None,
            None => Some(builder.finish(io::stderr())),
            Some(path) => {
                let file = OpenOptions::new().create(true).append(true).mode(0o640).open(path);
                Some(builder.finish(file.with_context(|| {
                    format!("cannot open {} (millrace.audit.file)", path.display())
                })?))
            }
        }
        .unzip();
        Ok((Self { is_on, queue }, guard))
    }

    pub(crate) fn is_on(&self, trail: Trail) -> bool {
        self.is_on[trail as usize]
    }

    /// `fields` makes an object with at least one member.
    pub(crate) fn write(&self, trail: Trail, event: &'static str, fields: impl FnOnce() -> Value) {
        let Some(queue) = self.queue.as_ref().filter(|_| self.is_on(trail)) else { return };
        let trail = ["access", "message", "cache", "stats"][trail as usize];
        let (time, fields) =
            (humantime::format_rfc3339_millis(SystemTime::now()), fields().to_string());
        let line = format!(
            "{{\"time\":\"{time}\",\"audit\":\"{trail}\",\"event\":\"{event}\",{}\n",
            &fields[1..]
        );
        // A lossy queue reports no error; it counts.
        let _ = queue.clone().write_all(line.as_bytes());
    }

    pub(crate) fn dropped_lines(&self) -> u64 {
        self.queue.as_ref().map_or(0, |queue| queue.error_counter().dropped_lines() as u64)
    }
}
