//! The state that all shards of a broker share.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use millrace_wal::SizeBudget;

use crate::access::Tenants;
use crate::budget::Budget;
use crate::{BATCH_EVENTS_MAX, Config, Millis, Name, Tenant};

/// The configuration, and the few budgets that hold across shards.
#[derive(Debug)]
pub struct Broker {
    /// The settings.
    pub config: Config,
    /// The disk space that the logs use.
    pub size_budget: Arc<SizeBudget>,
    pub(crate) history: Budget,
    pub(crate) snapshots: Budget,
    topics: AtomicUsize,
    /// Each log keeps a subscription's pattern as it would a topic, so patterns count towards the
    /// topic limit too.
    patterns: AtomicUsize,
    pub(crate) tenants: Tenants,
    delivery_lease_until: AtomicU64,
}

impl Broker {
    /// Creates a broker with no topics.
    pub fn new(config: Config) -> Arc<Self> {
        let size_budget = Arc::new(SizeBudget::new(config.retention_bytes, config.logs));
        let history = Budget::new(config.cache_bytes, config.logs);
        let snapshots = Budget::new(config.snapshot_bytes, config.logs);
        let (topics, patterns, tenants, delivery_lease_until) = Default::default();
        Arc::new(Self {
            config,
            size_budget,
            history,
            snapshots,
            topics,
            patterns,
            tenants,
            delivery_lease_until,
        })
    }

    /// In a cluster, groups deliver, settle and dead-letter only until this time. An instance that
    /// is paused or cut off therefore stops by itself, before another can take over its groups.
    pub fn set_delivery_lease(&self, until: Millis) {
        self.delivery_lease_until.store(until.0, Ordering::Release);
    }

    /// Whether groups may deliver: the lease has not expired, or the broker is in no cluster.
    pub fn has_delivery_lease(&self, now: Millis) -> bool {
        self.config.instance_id.is_none()
            || now.0 < self.delivery_lease_until.load(Ordering::Acquire)
    }

    /// Finds or creates the tenant with this name, which must have no control character.
    pub fn tenant(&self, name: &str) -> Arc<Tenant> {
        self.tenants.get(name)
    }

    /// How many topics there are.
    pub fn topics(&self) -> usize {
        self.topics.load(Ordering::Relaxed)
    }

    /// Shards that create topics at the same instant can each exceed the limit by one.
    pub(crate) fn has_room_for_topic(&self) -> bool {
        self.topics() + self.patterns.load(Ordering::Relaxed) < self.config.topics_max
    }

    pub(crate) fn count_topic(&self, name: &Name) {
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
            size_budget: Arc::clone(&self.size_budget),
        }
    }
}
