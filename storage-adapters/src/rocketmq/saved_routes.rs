//! The queues that each topic had when it was last used, kept across restarts.
//!
//! A key's queue follows from the list of a topic's queues, and a name server lists only the brokers
//! that are up. Without this record, a process that starts while a broker is down would move keys to
//! other queues at once, and so break their order. It would also take the other brokers'
//! messages for the whole topic.
//!
//! Each topic has a file under RocketMQ's name for it. It holds a JSON object that gives the number
//! of writable queues on each broker.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, ErrorKind, Write};
use std::path::Path;

use tempfile::NamedTempFile;

/// The number of a topic's writable queues, by the broker's name.
pub(super) type QueueCounts = BTreeMap<String, u32>;

/// Returns what was saved for a topic, which is nothing before its first use.
pub(super) fn load(folder: &Path, topic: &str) -> io::Result<QueueCounts> {
    match fs::read(folder.join(topic)) {
        Ok(json) => Ok(serde_json::from_slice(&json)?),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(QueueCounts::new()),
        Err(error) => Err(error),
    }
}

pub(super) fn save(folder: &Path, topic: &str, counts: &QueueCounts) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    let mut file = NamedTempFile::new_in(folder)?;
    file.write_all(&serde_json::to_vec(counts)?)?;
    file.as_file().sync_data()?;
    file.persist(folder.join(topic))?;
    Ok(())
}
