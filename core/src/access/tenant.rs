//! What each tenant may use and does use, over all shards. Only tenants pay for these shared counters.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use foldhash::HashMap;

use crate::{ApiError, ErrorCode, Millis};

const SECOND_NS: u64 = 1_000_000_000;

/// A tenant's limits. `None` is unlimited.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Quota {
    /// Open connections.
    pub connections: Option<u64>,
    /// One to a pattern counts once.
    pub subscriptions: Option<u64>,
    /// A burst may be a second's worth, or one batch.
    pub events_per_second: Option<u64>,
    /// The JSON that all its subscriptions together have yet to settle.
    pub backlog_bytes: Option<u64>,
}

/// There is one for each name, so two are equal if their names are.
#[derive(Debug)]
pub struct Tenant {
    name: Box<str>,
    connections: Allowance,
    pub(crate) subscriptions: Allowance,
    pub(crate) backlog_bytes: Allowance,
    /// Its `used` is the time, in nanoseconds, up to which the rate is spent.
    rate: Allowance,
}

#[derive(Debug)]
pub(crate) struct Allowance {
    key: &'static str,
    limit: AtomicU64,
    used: AtomicU64,
}

/// One connection's share of a tenant's quota, which dropping it gives back.
#[derive(Debug)]
pub struct Admission(Arc<Tenant>);

impl Allowance {
    fn new(key: &'static str) -> Self {
        Self { key, limit: u64::MAX.into(), used: 0.into() }
    }

    /// Wraps, so that it can also subtract.
    pub(crate) fn add(&self, amount: u64) {
        self.used.fetch_add(amount, Relaxed);
    }

    pub(crate) fn check(&self) -> Result<(), ApiError> {
        if self.used.load(Relaxed) < self.limit.load(Relaxed) {
            Ok(())
        } else {
            Err(self.refusal())
        }
    }

    fn refusal(&self) -> ApiError {
        let (key, limit) = (self.key, self.limit.load(Relaxed));
        ApiError::new(
            ErrorCode::QuotaExceeded,
            format!("the tenant is at its quota of {key}, {limit}"),
        )
    }
}

impl Tenant {
    /// As the credentials give it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Applies to what comes from now on, and takes nothing away.
    pub fn set_quota(&self, quota: Quota) {
        for (allowance, limit) in [
            (&self.connections, quota.connections),
            (&self.subscriptions, quota.subscriptions),
            (&self.rate, quota.events_per_second),
            (&self.backlog_bytes, quota.backlog_bytes),
        ] {
            allowance.limit.store(limit.unwrap_or(u64::MAX), Relaxed);
        }
    }

    /// Counts a connection, unless there are as many as there may be.
    pub fn connect(self: &Arc<Self>) -> Result<Admission, ApiError> {
        let Allowance { limit, used, .. } = &self.connections;
        let one_more = |used| (used < limit.load(Relaxed)).then_some(used + 1);
        used.fetch_update(Relaxed, Relaxed, one_more).map_err(|_| self.connections.refusal())?;
        Ok(Admission(Arc::clone(self)))
    }

    pub(super) fn admit_events(&self, count: usize, now: Millis) -> Result<(), ApiError> {
        self.backlog_bytes.check()?;
        let (rate, now_ns) = (self.rate.limit.load(Relaxed), now.0 * 1_000_000);
        if rate == u64::MAX {
            return Ok(());
        }
        let spend = |until: u64| {
            let next = until.max(now_ns) + (count as u64 * SECOND_NS).checked_div(rate)?;
            (until <= now_ns || next <= now_ns + SECOND_NS).then_some(next)
        };
        self.rate
            .used
            .fetch_update(Relaxed, Relaxed, spend)
            .map(drop)
            .map_err(|_| self.rate.refusal())
    }
}

impl PartialEq for Tenant {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for Tenant {}

impl Drop for Admission {
    fn drop(&mut self) {
        self.0.connections.used.fetch_sub(1, Relaxed);
    }
}

/// The tenants that something refers to. No event takes this lock.
#[derive(Debug, Default)]
pub(crate) struct Tenants(Mutex<HashMap<Box<str>, Arc<Tenant>>>);

impl Tenants {
    pub(crate) fn get(&self, name: &str) -> Arc<Tenant> {
        let mut tenants = self.0.lock().expect("nothing panics under the lock");
        if tenants.len() == tenants.capacity() && !tenants.contains_key(name) {
            tenants.retain(|_, tenant| Arc::strong_count(tenant) > 1);
        }
        let new = || Tenant {
            name: name.into(),
            connections: Allowance::new("connections"),
            subscriptions: Allowance::new("subscriptions"),
            backlog_bytes: Allowance::new("backlog_bytes"),
            rate: Allowance::new("events_per_second"),
        };
        Arc::clone(tenants.entry(name.into()).or_insert_with(|| Arc::new(new())))
    }
}
