//! The state that all shards of a broker share.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use millrace_wal::SizeBudget;

use crate::access::Tenants;
use crate::{Account, Accounts, Config, Millis, Refusals, Resource, Tenant};

/// The configuration, and the few budgets that hold across shards.
#[derive(Debug)]
pub struct Broker {
    /// The settings.
    pub config: Config,
    /// What each user holds.
    pub accounts: Accounts,
    /// The topics that refuse publishes.
    pub refusals: Refusals,
    /// The disk space that each set of logs uses.
    size_budgets: Mutex<Vec<Arc<SizeBudget>>>,
    /// It pays for the topics that no user has made.
    pub(crate) unowned: Account,
    /// The patterns of subscriptions. Each log keeps one as it would a topic, and counts it as one.
    pub(crate) patterns: AtomicUsize,
    pub(crate) tenants: Tenants,
    delivery_lease_until: AtomicU64,
}

impl Broker {
    /// Creates a broker with no topics.
    pub fn new(config: Config) -> Arc<Self> {
        let accounts = Accounts::default();
        accounts.set_limit(Resource::Memory, config.client_memory_bytes);
        accounts.set_limit(Resource::Topics, config.topics_max as u64);
        accounts.set_limit(Resource::Subscriptions, config.subscriptions_max as u64);
        let (size_budgets, tenants, delivery_lease_until) = Default::default();
        Arc::new(Self {
            config,
            unowned: accounts.of(None),
            accounts,
            refusals: Refusals::default(),
            patterns: AtomicUsize::new(0),
            size_budgets,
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

    /// How many topics there are. A pattern that is subscribed to counts as one in each log.
    pub fn topics(&self) -> usize {
        (self.accounts.used(Resource::Topics) as usize)
            .saturating_sub(self.patterns.load(Ordering::Relaxed))
    }

    /// The bytes in all logs.
    pub fn log_bytes(&self) -> u64 {
        self.size_budgets().iter().map(|budget| budget.total()).sum()
    }

    /// The part of [`Self::log_bytes`] that retention has kept of the segments that it removed.
    pub fn kept_bytes(&self) -> u64 {
        self.size_budgets().iter().map(|budget| budget.kept()).sum()
    }

    pub(crate) fn size_budgets(&self) -> MutexGuard<'_, Vec<Arc<SizeBudget>>> {
        self.size_budgets.lock().expect("nothing panics under the lock")
    }
}
