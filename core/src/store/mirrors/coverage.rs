//! How much of the backend's topic a mirror's snapshots stand for. The adapter decides that, and
//! rebuilds snapshots that fall short.

use millrace_wal::Position;

use crate::backend::MirrorBatch;
use crate::{Config, Coverage, MirrorStep, SnapshotMode};

/// However short `cache.expiry` is, a mirror must reach back to the publish that began it, also by
/// the backend's clock.
const LOOK_BACK_MS_MIN: u64 = 5000;

/// A merged state depends on every patch, however old.
pub(super) fn look_back_ms(config: &Config) -> u64 {
    match config.snapshot_mode {
        SnapshotMode::Merge => u64::MAX,
        SnapshotMode::None | SnapshotMode::Last => config.look_back_ms.max(LOOK_BACK_MS_MIN),
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct CoverageState {
    /// The time from which the mirror has the backend's records. It is 0 if it has them all.
    pub(super) since_ms: u64,
    /// Where the log was when the mirror began, unless it left out some of the backend's records.
    pub(super) whole_after: Option<Position>,
    pub(super) is_rebuilding: bool,
}

impl CoverageState {
    /// Whether the snapshots stand for all of the topic, once the mirror has caught up.
    pub(super) fn is_whole(self) -> bool {
        self.since_ms == 0 || self.whole_after.is_some()
    }

    /// The state after a batch. `has_offsets` says that the mirror has had offsets of the backend, and
    /// `is_new_by_ack` that it has no event yet and that the backend keeps its position.
    pub(super) fn after(
        mut self,
        batch: &MirrorBatch,
        has_offsets: bool,
        is_new_by_ack: bool,
        now_ms: u64,
    ) -> Self {
        if batch.skips && !has_offsets {
            self.whole_after = None;
        }
        let since = |since_ms, is_rebuilding| Self { since_ms, whole_after: None, is_rebuilding };
        let (is_whole, is_rebuilding) = match batch.step {
            // A consumer group that has read nothing into this log is already past some records.
            MirrorStep::Advance { is_whole: false } if is_new_by_ack && batch.next.is_empty() => {
                return since(now_ms, false);
            }
            MirrorStep::BeginRebuild { since_ms } => return since(since_ms, true),
            MirrorStep::Advance { is_whole } => (is_whole && !batch.next.is_empty(), false),
            MirrorStep::Rebuild { is_whole, is_last } => (is_whole, !is_last),
        };
        Self { since_ms: if is_whole { 0 } else { self.since_ms }, is_rebuilding, ..self }
    }

    /// What the adapter is told when it starts the mirror's tail.
    pub(super) fn for_adapter(self, config: &Config, now_ms: u64) -> Coverage {
        let (is_whole, look_back_ms) = (self.is_whole(), look_back_ms(config));
        let wanted_ms = now_ms.saturating_sub(look_back_ms);
        let must_rebuild = self.is_rebuilding || (!is_whole && wanted_ms < self.since_ms);
        let rebuild_since_ms = must_rebuild.then_some(wanted_ms.min(self.since_ms));
        Coverage { is_whole, rebuild_since_ms, look_back_ms }
    }

    /// Whether the mirror has left out records that would still be in its snapshots.
    pub(super) fn lacks_records(self, config: &Config, now_ms: u64) -> bool {
        let have_expired = config.snapshot_expiry_ms.is_some_and(|ms| self.since_ms + ms <= now_ms);
        !self.is_whole() && !have_expired
    }
}
