//! Models the limits of a group.

use std::ops::RangeInclusive;

use millrace_core::Config;

use crate::plan::GroupSpec;

/// The loosest of all the limits that a group has asked for, since any of them may have been in
/// force.
pub(super) struct Limits {
    pub(super) attempts: RangeInclusive<u32>,
    pub(super) ack_timeout_ms: u64,
    pub(super) inflight_max: usize,
}

impl Limits {
    pub(super) fn new(GroupSpec { topic, options, .. }: &GroupSpec, config: &Config) -> Self {
        let attempts = match options.attempts_max.unwrap_or(config.attempts_max) {
            max if max == 0 || topic.as_str().ends_with("_DLQ") => u32::MAX,
            max => max,
        };
        Self {
            attempts: attempts..=attempts,
            ack_timeout_ms: options.ack_timeout_ms.unwrap_or(config.ack_timeout_ms).into(),
            inflight_max: options.inflight_max.unwrap_or(config.inflight_max) as usize,
        }
    }

    pub(super) fn loosen(&mut self, other: Self) {
        let ((least, most), (other_least, other_most)) =
            (self.attempts.clone().into_inner(), other.attempts.into_inner());
        self.attempts = least.min(other_least)..=most.max(other_most);
        self.ack_timeout_ms = self.ack_timeout_ms.min(other.ack_timeout_ms);
        self.inflight_max = self.inflight_max.max(other.inflight_max);
    }
}
