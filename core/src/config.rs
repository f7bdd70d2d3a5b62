//! The settings of the core.

use crate::ids::InstanceId;
use crate::{Mirroring, Topics};

/// The settings that the core depends on. `docs/configuration.md` explains each.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "the fields repeat the settings")]
pub struct Config {
    pub logs: usize,
    /// With `None`, a log syncs before each answer.
    pub sync_interval_ms: Option<u64>,
    /// The logs touch no disk, and are empty after a restart.
    pub is_in_memory: bool,
    pub segment_bytes: u64,
    /// This limit applies to each log.
    pub page_cache_bytes: u64,
    pub retention_bytes: u64,
    pub retention_ms: u64,
    /// The part of `memory.max` that is left for subscriptions, topics, feeds and connections.
    pub client_memory_bytes: u64,
    pub topics_max: usize,
    pub subscriptions_max: usize,
    pub event_bytes_max: usize,
    pub dedup_window_ms: Option<u64>,
    pub dedup_bytes: u64,
    pub ack_timeout_ms: u32,
    /// Zero means unlimited.
    pub attempts_max: u32,
    pub inflight_max: u32,
    pub idle_expiry_ms: u64,
    pub respect_ttl: bool,
    /// This limit applies to each subject.
    pub cache_events_max: usize,
    pub cache_expiry_ms: u64,
    pub cache_bytes: u64,
    pub snapshot_mode: SnapshotMode,
    pub snapshot_expiry_ms: Option<u64>,
    /// The JSON of all snapshots, which stays in the log.
    pub snapshot_bytes: u64,
    /// The heap that the subjects of all these logs may take together, apart from their history.
    pub subjects_memory_bytes: u64,
    /// How long after a start the publishers have to come back before their wills are published.
    pub will_grace_ms: u64,
    /// With `None`, the positions of lite topics are saved only at shutdown.
    pub lite_save_interval_ms: Option<u64>,
    /// How far back a new mirror begins.
    pub look_back_ms: u64,
    /// Set if a backend holds the events, and the logs mirror it.
    pub mirroring: Option<Mirroring>,
    /// The topics that are copied to a backend.
    pub forwarded: Vec<Topics>,
    /// Set in a cluster.
    pub instance_id: Option<InstanceId>,
}

/// What is kept of each subject.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SnapshotMode {
    /// Nothing.
    None,
    /// Its last event.
    Last,
    /// Its last event, and the state that the data of its events add up to as merge patches.
    Merge,
}

impl SnapshotMode {
    /// Each mode, with its word in the policy file.
    pub const WORDS: [(&str, Self); 3] =
        [("last", Self::Last), ("merge", Self::Merge), ("none", Self::None)];

    pub(crate) fn word(self) -> &'static str {
        Self::WORDS.iter().find(|(_, mode)| *mode == self).expect("every mode is listed").0
    }
}

impl Config {
    /// One log with ample limits, for tests and benches.
    #[doc(hidden)]
    pub fn example() -> Self {
        Self {
            logs: 1,
            sync_interval_ms: None,
            segment_bytes: 16 << 20,
            page_cache_bytes: 256 << 20,
            retention_bytes: 256 << 20,
            retention_ms: 3_600_000,
            client_memory_bytes: 1 << 30,
            topics_max: 1000,
            subscriptions_max: 1_000_000,
            snapshot_mode: SnapshotMode::Last,
            is_in_memory: false,
            event_bytes_max: 1 << 20,
            dedup_window_ms: None,
            dedup_bytes: 0,
            ack_timeout_ms: 30_000,
            attempts_max: 6,
            inflight_max: 1000,
            idle_expiry_ms: 3_600_000,
            respect_ttl: true,
            cache_events_max: 1000,
            cache_expiry_ms: 180_000,
            cache_bytes: 256 << 20,
            snapshot_expiry_ms: None,
            snapshot_bytes: 16 << 20,
            subjects_memory_bytes: 1 << 30,
            will_grace_ms: 15_000,
            lite_save_interval_ms: Some(0),
            look_back_ms: 180_000,
            mirroring: None,
            forwarded: Vec::new(),
            instance_id: None,
        }
    }

    /// The most JSON that one batch may have.
    pub fn batch_bytes_max(&self) -> usize {
        16 * self.event_bytes_max
    }
}
