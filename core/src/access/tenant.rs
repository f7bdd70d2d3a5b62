//! Each tenant's quotas and usage, across all shards. The default tenant has none, and so does not
//! pay for these shared counters.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use foldhash::HashMap;

use crate::{ApiError, ErrorCode, Millis};

const SECOND_NS: u64 = 1_000_000_000;

/// A tenant's limits. `None` is unlimited.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Quota {
    /// The most open connections.
    pub connections: Option<u64>,
    /// The most subscriptions. A subscription to a pattern counts once.
    pub subscriptions: Option<u64>,
    /// The publish rate. A burst may be one second's worth of events, or one batch.
    pub events_per_second: Option<u64>,
    /// The most JSON that all the tenant's subscriptions together may have unsettled.
    pub backlog_bytes: Option<u64>,
}

/// A tenant and its usage. A broker has one for each name, so two are equal if their names are.
#[derive(Debug)]
pub struct Tenant {
    name: Box<str>,
    connections: QuotaCounter,
    pub(crate) subscriptions: QuotaCounter,
    pub(crate) backlog_bytes: QuotaCounter,
    /// Here `used` is the time, in nanoseconds, up to which the rate has been spent.
    rate: QuotaCounter,
}

#[derive(Debug)]
pub(crate) struct QuotaCounter {
    key: &'static str,
    limit: AtomicU64,
    used: AtomicU64,
}

/// Counts one connection against its tenant's quota until it is dropped.
#[derive(Debug)]
pub struct ConnectionPermit(Arc<Tenant>);

impl QuotaCounter {
    fn new(key: &'static str) -> Self {
        Self { key, limit: u64::MAX.into(), used: 0.into() }
    }

    /// Adds with wrapping, so that a negated amount subtracts.
    pub(crate) fn add(&self, amount: u64) {
        self.used.fetch_add(amount, Relaxed);
    }

    pub(crate) fn check(&self) -> Result<(), ApiError> {
        if self.used.load(Relaxed) < self.limit.load(Relaxed) {
            Ok(())
        } else {
            Err(self.exceeded())
        }
    }

    fn exceeded(&self) -> ApiError {
        let (key, limit) = (self.key, self.limit.load(Relaxed));
        let message = format!("the tenant is at its quota of {key}, {limit}");
        ApiError::new(ErrorCode::QuotaExceeded, message)
    }
}

impl Tenant {
    /// The tenant's name, as the credentials give it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Sets the limits for future requests. Nothing that exists is removed.
    pub fn set_quota(&self, quota: Quota) {
        for (counter, limit) in [
            (&self.connections, quota.connections),
            (&self.subscriptions, quota.subscriptions),
            (&self.rate, quota.events_per_second),
            (&self.backlog_bytes, quota.backlog_bytes),
        ] {
            counter.limit.store(limit.unwrap_or(u64::MAX), Relaxed);
        }
    }

    /// Counts a new connection, or refuses it if the tenant is at its quota.
    pub fn connect(self: &Arc<Self>) -> Result<ConnectionPermit, ApiError> {
        let QuotaCounter { limit, used, .. } = &self.connections;
        let one_more = |used| (used < limit.load(Relaxed)).then_some(used + 1);
        used.fetch_update(Relaxed, Relaxed, one_more).map_err(|_| self.connections.exceeded())?;
        Ok(ConnectionPermit(Arc::clone(self)))
    }

    pub(super) fn charge_events(&self, count: usize, now: Millis) -> Result<(), ApiError> {
        self.backlog_bytes.check()?;
        let (rate, now_ns) = (self.rate.limit.load(Relaxed), now.0 * 1_000_000);
        if rate == u64::MAX {
            return Ok(());
        }
        let spend = |until: u64| {
            let next = until.max(now_ns) + (count as u64 * SECOND_NS).checked_div(rate)?;
            (until <= now_ns || next <= now_ns + SECOND_NS).then_some(next)
        };
        self.rate.used.fetch_update(Relaxed, Relaxed, spend).map_err(|_| self.rate.exceeded())?;
        Ok(())
    }
}

impl PartialEq for Tenant {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for Tenant {}

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        self.0.connections.used.fetch_sub(1, Relaxed);
    }
}

/// The tenants that are in use, by name. The lock is not on the path of an event.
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
            connections: QuotaCounter::new("connections"),
            subscriptions: QuotaCounter::new("subscriptions"),
            backlog_bytes: QuotaCounter::new("backlog_bytes"),
            rate: QuotaCounter::new("events_per_second"),
        };
        Arc::clone(tenants.entry(name.into()).or_insert_with(|| Arc::new(new())))
    }
}
