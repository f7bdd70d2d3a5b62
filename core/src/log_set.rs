//! The logs that have one policy, and the budgets that they share.

use std::sync::Arc;

use millrace_wal::{SharedSizes, SizeBudget};

use crate::budget::Budget;
use crate::{BATCH_EVENTS_MAX, Broker, Config, Scope};

/// What the stores of one policy have in common. The topics that no table of the policy file matches
/// are in one set, and each table has a set of its own. Sets share no file, sync or cache.
#[derive(Debug)]
pub struct LogSet {
    /// The broker that the logs belong to.
    pub broker: Arc<Broker>,
    /// The table that the set belongs to, or `None` for the topics that no table matches.
    pub scope: Option<Scope>,
    /// The broker's settings, with the policy's values in place of those that it overrides.
    pub config: Config,
    pub(crate) size_budget: Arc<SizeBudget>,
    /// The stored bytes of each topic's largest backlog.
    pub(crate) backlogs: Arc<SharedSizes>,
    pub(crate) history: Arc<Budget>,
    pub(crate) snapshots: Arc<Budget>,
    pub(crate) subjects: Arc<Budget>,
    pub(crate) dedup: Arc<Budget>,
}

/// How much a set needs of each size in its [`Config`] to keep what it has now.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "the fields repeat the sizes")]
pub struct SetUsage {
    pub log_bytes: u64,
    pub history_bytes: u64,
    pub snapshot_bytes: u64,
    pub subjects_bytes: u64,
    pub dedup_bytes: u64,
}

/// The rest of the memory for subjects is for the evicted hashes and the superseded events.
fn subjects_bytes(config: &Config) -> u64 {
    config.subjects_memory_bytes / 8 * 6
}

impl LogSet {
    /// Creates a set of `config.logs` logs.
    pub fn new(broker: &Arc<Broker>, scope: Option<Scope>, config: Config) -> Arc<Self> {
        let size_budget = SizeBudget::new(config.retention_bytes, config.logs);
        let size_budget = Arc::new(size_budget.in_memory(config.is_in_memory));
        broker.size_budgets().push(Arc::clone(&size_budget));
        let history = Arc::new(Budget::new(config.cache_bytes, config.logs));
        let snapshots = Arc::new(Budget::new(config.snapshot_bytes, config.logs));
        let subjects = Arc::new(Budget::new(subjects_bytes(&config), config.logs));
        let dedup = Arc::new(Budget::new(config.dedup_bytes, config.logs));
        Arc::new(Self {
            broker: Arc::clone(broker),
            scope,
            config,
            size_budget,
            backlogs: Arc::default(),
            history,
            snapshots,
            subjects,
            dedup,
        })
    }

    /// Creates the set for the topics that have no policy of their own.
    pub fn default_of(broker: &Arc<Broker>) -> Arc<Self> {
        Self::new(broker, None, broker.config.clone())
    }

    /// The same logs and the same use of their budgets, under new settings. Each of the set's stores
    /// must then be given the result.
    pub fn reconfigured(&self, config: Config) -> Arc<Self> {
        self.size_budget.set_bytes(config.retention_bytes);
        self.history.set_bytes(config.cache_bytes);
        self.snapshots.set_bytes(config.snapshot_bytes);
        self.subjects.set_bytes(subjects_bytes(&config));
        self.dedup.set_bytes(config.dedup_bytes);
        Arc::new(Self {
            broker: Arc::clone(&self.broker),
            scope: self.scope.clone(),
            config,
            size_budget: Arc::clone(&self.size_budget),
            backlogs: Arc::clone(&self.backlogs),
            history: Arc::clone(&self.history),
            snapshots: Arc::clone(&self.snapshots),
            subjects: Arc::clone(&self.subjects),
            dedup: Arc::clone(&self.dedup),
        })
    }

    /// What the set's logs have last reported.
    pub fn usage(&self) -> SetUsage {
        SetUsage {
            log_bytes: self.size_budget.total(),
            history_bytes: self.history.used(),
            snapshot_bytes: self.snapshots.used(),
            subjects_bytes: self.subjects.used().div_ceil(6) * 8,
            dedup_bytes: self.dedup.used(),
        }
    }

    pub(crate) fn log_config(&self) -> millrace_wal::Config {
        const EVENT_OVERHEAD_MAX: usize = 1024;
        const RECORDS_BYTES_MAX: usize = 32 << 20;
        millrace_wal::Config {
            segment_bytes: self.config.segment_bytes as usize,
            // Attribute tables and unescaped values can add three times the JSON.
            batch_bytes_max: 4 * self.config.batch_bytes_max()
                + BATCH_EVENTS_MAX * EVENT_OVERHEAD_MAX
                + RECORDS_BYTES_MAX,
            page_cache_bytes: self.config.page_cache_bytes,
            retention_ms: self.config.retention_ms,
            size_budget: Arc::clone(&self.size_budget),
        }
    }
}
