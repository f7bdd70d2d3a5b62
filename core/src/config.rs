//! What all shards of a broker share.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use millrace_wal::Usage;

use crate::access::Tenants;
use crate::cache::Budget;
use crate::cluster::Home;
use crate::event::BATCH_EVENTS_MAX;
use crate::{Millis, Mirroring, Tenant, Topics};

/// The settings that the logic depends on. `docs/configuration.md` explains each.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "the fields repeat the settings")]
pub struct Config {
    pub logs: usize,
    /// `None` syncs before each answer.
    pub sync_interval_ms: Option<u64>,
    pub segment_bytes: u64,
    pub retention_bytes: u64,
    pub retention_ms: u64,
    pub topics_max: usize,
    pub event_bytes_max: usize,
    pub dedup_window_ms: Option<u64>,
    pub dedup_bytes: u64,
    pub ack_timeout_ms: u32,
    /// Zero is unlimited.
    pub attempts_max: u32,
    pub inflight_max: u32,
    pub idle_expiry_ms: u64,
    pub respect_ttl: bool,
    /// For each subject.
    pub cache_events_max: usize,
    pub cache_expiry_ms: u64,
    pub cache_bytes: u64,
    pub snapshot_expiry_ms: Option<u64>,
    pub snapshot_bytes: u64,
    /// `None` saves the positions of lite topics only at a stop.
    pub lite_save_interval_ms: Option<u64>,
    /// How far back a new mirror begins.
    pub look_back_ms: u64,
    /// Present where a backend is the store.
    pub mirroring: Option<Mirroring>,
    /// The topics that are copied to a backend.
    pub forwarded: Vec<Topics>,
    /// Present in a cluster.
    pub home: Option<Home>,
}

impl Config {
    /// One log with ample limits, for tests and benches.
    #[doc(hidden)]
    pub fn example() -> Self {
        Self {
            logs: 1,
            sync_interval_ms: None,
            segment_bytes: 16 << 20,
            retention_bytes: 256 << 20,
            retention_ms: 3_600_000,
            topics_max: 1000,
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
            lite_save_interval_ms: Some(0),
            look_back_ms: 180_000,
            mirroring: None,
            forwarded: Vec::new(),
            home: None,
        }
    }

    /// The most JSON that one batch may have.
    pub fn batch_bytes_max(&self) -> usize {
        16 * self.event_bytes_max
    }
}

/// The configuration, and the few budgets that hold across shards.
#[derive(Debug)]
pub struct Broker {
    /// The settings.
    pub config: Config,
    /// What the logs take up.
    pub usage: Arc<Usage>,
    pub(crate) history: Budget,
    pub(crate) snapshots: Budget,
    topics: AtomicUsize,
    /// Each log keeps a subscription's pattern as it would a topic, so these count towards the limit too.
    patterns: AtomicUsize,
    tenants: Tenants,
    mandate_until: AtomicU64,
}

impl Broker {
    /// A broker with no topics yet.
    pub fn new(config: Config) -> Arc<Self> {
        let usage = Arc::new(Usage::new(config.retention_bytes, config.logs));
        let history = Budget::new(config.cache_bytes, config.logs);
        let snapshots = Budget::new(config.snapshot_bytes, config.logs);
        let (topics, patterns, tenants, mandate_until) = Default::default();
        Arc::new(Self {
            config,
            usage,
            history,
            snapshots,
            topics,
            patterns,
            tenants,
            mandate_until,
        })
    }

    /// In a cluster, groups deliver, settle and dead-letter only until this time. An instance that was
    /// paused or cut off thus stops by itself, before any other can own them.
    pub fn set_mandate(&self, until: Millis) {
        self.mandate_until.store(until.0, Ordering::Release);
    }

    /// Whether that time is yet to come, or there is no cluster.
    pub fn has_mandate(&self, now: Millis) -> bool {
        self.config.home.is_none() || now.0 < self.mandate_until.load(Ordering::Acquire)
    }

    /// The tenant of this name, which has no control character.
    pub fn tenant(&self, name: &str) -> Arc<Tenant> {
        self.tenants.get(name)
    }

    /// How many topics there are.
    pub fn topics(&self) -> usize {
        self.topics.load(Ordering::Relaxed)
    }

    /// Shards that create topics at the same instant can pass the limit by one each.
    pub(crate) fn has_room_for_topic(&self) -> bool {
        self.topics() + self.patterns.load(Ordering::Relaxed) < self.config.topics_max
    }

    pub(crate) fn count_topic(&self, name: &crate::Name) {
        let count = if name.is_pattern() { &self.patterns } else { &self.topics };
        count.fetch_add(1, Ordering::Relaxed);
    }

    pub(crate) fn log_config(&self) -> millrace_wal::Config {
        const EVENT_OVERHEAD_MAX: usize = 1024;
        const RECORDS_BYTES_MAX: usize = 32 << 20;
        let Config { logs, segment_bytes, retention_bytes, retention_ms, .. } = self.config;
        // Retention frees whole segments, so each log's share of the budget must hold several.
        let segment_bytes_max = (retention_bytes / logs as u64 / 4).max(4096);
        millrace_wal::Config {
            segment_bytes: segment_bytes.min(segment_bytes_max) as usize,
            // Attribute tables and unescaped values can add three times the JSON.
            batch_bytes_max: 4 * self.config.batch_bytes_max()
                + BATCH_EVENTS_MAX * EVENT_OVERHEAD_MAX
                + RECORDS_BYTES_MAX,
            retention_ms,
            usage: Arc::clone(&self.usage),
        }
    }
}
