//! The limits that SIGHUP can change, and that belong neither to the core nor to the front end.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use millrace_io::BandwidthCaps;

use crate::policy::Plan;

#[derive(Default)]
pub(crate) struct Limits {
    pub(crate) bandwidth: Arc<BandwidthCaps>,
    /// Zero if the setting is unset.
    connections_max: AtomicUsize,
    memory_max: AtomicU64,
}

impl Limits {
    pub(crate) fn of(plan: &Plan) -> Self {
        let limits = Self::default();
        limits.set(plan);
        limits
    }

    pub(crate) fn set(&self, plan: &Plan) {
        let settings = &plan.loaded.settings;
        self.bandwidth.set(settings.bandwidth_client_max, settings.bandwidth_max);
        self.connections_max.store(settings.connections_max.unwrap_or(0), Relaxed);
        self.memory_max.store(plan.memory.max, Relaxed);
    }

    pub(crate) fn connections_max(&self) -> Option<usize> {
        Some(self.connections_max.load(Relaxed)).filter(|max| *max > 0)
    }

    pub(crate) fn memory_max(&self) -> u64 {
        self.memory_max.load(Relaxed)
    }
}
