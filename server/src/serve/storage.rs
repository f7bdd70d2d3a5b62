//! Opens the data directory and recovers its logs.

use std::sync::Arc;
use std::thread;

use anyhow::ensure;
use millrace_core::cluster::InstanceId;
use millrace_core::{Broker, Config, LogId, LogSet, Pattern, Store};
use millrace_wal::{Directory, Disk, MemoryDisk};

use crate::memory::MemoryShares;
use crate::settings::{Settings, Storage};
use crate::{configs, random};

pub(super) struct Opened {
    pub(super) broker: Arc<Broker>,
    pub(super) stores: Vec<Store>,
    pub(super) pins: Vec<(Pattern, LogId)>,
    /// Holds the lock on the data directory.
    pub(super) directory: Option<Directory>,
}

pub(super) fn open(
    settings: &Settings,
    memory: &MemoryShares,
    default_logs: usize,
    shard_cores: &[usize],
    instance_id: Option<InstanceId>,
) -> anyhow::Result<Opened> {
    let wanted = settings.wal_logs.unwrap_or(default_logs);
    let directory = match settings.storage {
        Storage::Wal | Storage::Backend(_) => Some(Directory::open(&settings.data_dir, wanted)?),
        Storage::Memory => None,
    };
    // Offsets in one namespace mean nothing in another.
    let namespace =
        settings.namespace.as_ref().map(|name| format!(" in namespace {name}")).unwrap_or_default();
    // An instance of a cluster drops the subscriptions that it finds in its logs, so it may not use
    // another broker's directory.
    let cluster = if instance_id.is_some() { " in a cluster" } else { "" };
    let backend =
        settings.storage_backend().map(|kind| format!("{}{namespace}{cluster}", kind.name()));
    directory.iter().try_for_each(|directory| directory.bind_backend(backend.as_deref()))?;
    let logs = directory.as_ref().map_or(wanted, Directory::logs);
    if settings.wal_logs.is_some_and(|wanted| wanted != logs) {
        tracing::warn!("millrace.wal.logs applies only to a new directory; this one has {logs}");
    }
    let pin = |(pattern, log): &(String, usize)| {
        ensure!(
            *log < logs,
            "millrace.topic.pins names log {log}, but the logs are 0 to {}",
            logs - 1
        );
        Ok((Pattern::parse("a pattern in millrace.topic.pins", pattern)?, LogId(*log as u16)))
    };
    let pins = settings.topic_pins.iter().map(pin).collect::<anyhow::Result<_>>()?;

    let broker = Broker::new(Config { instance_id, ..configs::core(settings, memory, logs) });
    let set = LogSet::default_of(&broker);
    let recover = |log: usize| {
        // This puts the log's memory on its shard's node. If the core is invalid, the shard reports
        // that.
        let _ = millrace_io::pin_to_cores(&[shard_cores[log % shard_cores.len()]]);
        let disk: Arc<dyn Disk> = match &directory {
            Some(directory) => Arc::new(directory.disk(log)),
            None => Arc::new(MemoryDisk),
        };
        Ok(Store::open(LogId(log as u16), disk, &set, random::number()?)?)
    };
    let stores = thread::scope(|scope| {
        let threads: Vec<_> = (0..logs).map(|log| scope.spawn(move || recover(log))).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().expect("recovery does not panic"))
            .collect::<anyhow::Result<_>>()
    })?;
    match &directory {
        Some(_) => {
            tracing::info!(path = %settings.data_dir.display(), bytes = broker.log_bytes(), "opened the data directory")
        }
        None => tracing::info!("events are kept in memory, and lost when the broker stops"),
    }
    Ok(Opened { broker, stores, pins, directory })
}
