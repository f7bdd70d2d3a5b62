//! A limit in bytes that all logs share.

use std::sync::atomic::{AtomicU64, Ordering};

#[derive(Debug)]
pub(crate) struct Budget {
    bytes: AtomicU64,
    logs: u64,
    used: AtomicU64,
}

impl Budget {
    pub(crate) fn new(bytes: u64, logs: usize) -> Self {
        Self { bytes: bytes.into(), logs: logs as u64, used: AtomicU64::new(0) }
    }

    pub(crate) fn set_bytes(&self, bytes: u64) {
        self.bytes.store(bytes, Ordering::Relaxed);
    }

    /// Notes that a log now uses `own` bytes, where it last `reported` another number. Returns how
    /// many it may use: what the other logs leave, and at least an equal share.
    pub(crate) fn allowance(&self, own: u64, reported: &mut u64) -> u64 {
        if own != *reported {
            self.used
                .fetch_add(own.wrapping_sub(std::mem::replace(reported, own)), Ordering::Relaxed);
        }
        let others = self.used.load(Ordering::Relaxed).saturating_sub(own);
        let bytes = self.bytes.load(Ordering::Relaxed);
        bytes.saturating_sub(others).max(bytes / self.logs)
    }
}
