//! Where audit lines go: to standard error, or to a file. Like log lines they pass through a bounded
//! queue, and are dropped and counted when it is full.

use std::fs::OpenOptions;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Arc;

use anyhow::Context;
use millrace_frontend::{AuditLog, Trail};
use tracing_appender::non_blocking::{ErrorCounter, NonBlockingBuilder, WorkerGuard};

use crate::settings::Settings;

const QUEUED_LINES_MAX: usize = 32_768;

pub(crate) struct Audit {
    pub(crate) log: Arc<AuditLog>,
    /// Absent if all trails are off.
    dropped: Option<ErrorCounter>,
}

impl Audit {
    /// Dropping the guard flushes the queue.
    pub(crate) fn start(settings: &Settings) -> anyhow::Result<(Self, Option<WorkerGuard>)> {
        let trails = [
            (Trail::Access, settings.audit_access.unwrap_or(settings.access_file.is_some())),
            (Trail::Message, settings.audit_message),
            (Trail::Cache, settings.audit_cache),
            (Trail::Stats, settings.audit_stats),
        ];
        let trails =
            Vec::from_iter(trails.into_iter().filter_map(|(trail, is_on)| is_on.then_some(trail)));
        if trails.is_empty() {
            return Ok((Self { log: Arc::new(AuditLog::new(&[], |_| {})), dropped: None }, None));
        }
        let builder = NonBlockingBuilder::default()
            .buffered_lines_limit(QUEUED_LINES_MAX)
            .lossy(true)
            .thread_name("audit");
        let (queue, guard) = match &settings.audit_file {
            None => builder.finish(io::stderr()),
            Some(path) => {
                let file = OpenOptions::new().create(true).append(true).mode(0o640).open(path);
                builder.finish(file.with_context(|| {
                    format!("cannot open {} (millrace.audit.file)", path.display())
                })?)
            }
        };
        let dropped = Some(queue.error_counter());
        // A lossy queue never returns an error. It counts the line instead.
        let log = AuditLog::new(&trails, move |line| _ = queue.clone().write_all(line.as_bytes()));
        Ok((Self { log: Arc::new(log), dropped }, Some(guard)))
    }

    pub(crate) fn dropped_lines(&self) -> u64 {
        self.dropped.as_ref().map_or(0, |counter| counter.dropped_lines() as u64)
    }
}
