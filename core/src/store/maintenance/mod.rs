//! A store's background work: it saves progress, writes checkpoints, and finds what retention must
//! keep. Each is done in slices, so that none holds up the shard.

mod checkpoint;

use millrace_wal::{AppendError, Log, Offset, Position, RetainSet};

pub(super) use self::checkpoint::CheckpointSource;
use self::checkpoint::Stage;
use super::commit_log::CommitLog;
use super::subscriptions::GroupTable;
use super::topics::TopicCatalog;
use crate::Millis;
use crate::cache::Cache;

/// How often the periodic work is done. It is also the longest that an ack stays unrecorded.
const INTERVAL_MS: u64 = 100;

/// How many topics, groups or remembered events are written in one turn.
pub(super) const SLICE: usize = 512;

/// How many entries of the cache a retention scan looks at in one turn.
const SCAN_STEPS: usize = 4096;

#[derive(Default)]
pub(super) struct Maintenance {
    next_at: Millis,
    /// How many of the unsaved groups are to be saved in this interval.
    saves_due: usize,
    checkpoint: Option<Stage>,
    retention_scan: Option<RetentionScan>,
}

/// The search for the snapshots that a compaction up to `end` must keep. It may take many turns,
/// since no event becomes a snapshot once it is old.
struct RetentionScan {
    at: Position,
    end: Position,
    retained: RetainSet,
}

impl Maintenance {
    /// When the next interval begins.
    pub(super) fn next_at(&self) -> Millis {
        self.next_at
    }

    pub(super) fn begin_interval(&mut self, now: Millis, groups: &GroupTable) {
        self.next_at = Millis(now.0 + INTERVAL_MS);
        self.saves_due = groups.unsaved_count();
    }

    /// Writes a slice of the groups' progress and of the checkpoint. Returns whether more is due.
    pub(super) fn write_slice(
        &mut self,
        mut source: CheckpointSource<'_>,
        log: &mut CommitLog,
    ) -> Result<bool, AppendError> {
        let (is_closing, wal) = (log.is_closing(), log.wal_mut());
        for _ in 0..self.saves_due.min(SLICE) {
            source.subscriptions.groups_mut().save_next(wal)?;
            self.saves_due -= 1;
        }
        if self.checkpoint.is_none() && !is_closing && wal.begin_checkpoint() {
            self.checkpoint = Some(Stage::first(wal.tail().position));
        }
        let mut written = 0;
        while let Some(stage) = self.checkpoint.filter(|_| written < SLICE) {
            let (records, next) = source.read(stage);
            if !records.is_empty() {
                wal.append_records(&records)?;
            }
            written += stage.cost(&records);
            self.checkpoint = next;
            if next.is_none() {
                wal.end_checkpoint();
            }
        }
        Ok(self.saves_due > 0 || self.checkpoint.is_some())
    }

    /// Begins a retention scan, if none is running and a compaction is due.
    pub(super) fn plan_compaction(&mut self, wal: &mut Log, now_ms: u64) {
        if self.retention_scan.is_none()
            && let Some(end) = wal.plan_compaction(now_ms)
        {
            let (at, retained) = Default::default();
            self.retention_scan = Some(RetentionScan { at, end, retained });
        }
    }

    /// Takes a step of the retention scan, and after the last begins the compaction. That keeps the
    /// snapshots, whatever a group has not settled, and the dead letters that are recent and were not
    /// replayed. Returns whether more steps are due.
    pub(super) fn step_retention(
        &mut self,
        cache: &Cache,
        topics: &TopicCatalog,
        groups: &GroupTable,
        wal: &mut Log,
        retention_ms: u64,
        now_ms: u64,
    ) -> bool {
        let Some(RetentionScan { at, end, mut retained }) = self.retention_scan.take() else {
            return false;
        };
        let reached = cache.visit_snapshots(at, end, SCAN_STEPS, |subject| {
            if subject.snapshot_offset() > topics.deleted_through(subject.topic()) {
                retained.add_event(topics.name(subject.topic()).key(), subject.snapshot_offset());
            }
        });
        if let Some(at) = reached {
            self.retention_scan = Some(RetentionScan { at, end, retained });
            return true;
        }
        groups.add_retained(&mut retained);
        let since_ms = now_ms.saturating_sub(retention_ms);
        for topic in topics.dead_letter_topics(0) {
            for gap in topics.replayed(topic).gaps(&(1..=u64::MAX)) {
                let offsets = Offset(*gap.start())..=Offset(*gap.end());
                retained.add_range(topics.name(topic).key(), offsets, since_ms);
            }
        }
        wal.begin_compaction(end, retained, now_ms);
        false
    }
}
