//! A store's background work: it saves progress, writes checkpoints, and finds what retention must
//! keep. Each is done in slices, so that none holds up the shard.

mod checkpoint;
mod retention;

use millrace_wal::{AppendError, Log, Offset};

pub(super) use self::checkpoint::CheckpointSource;
use self::checkpoint::Stage;
use self::retention::RetentionScan;
pub(super) use self::retention::RetentionSource;
use super::commit_log::CommitLog;
use super::subscriptions::GroupTable;
use crate::work::{SLICE_WORK, Slice, Step};
use crate::{Millis, Stats};

/// How often the periodic work is done. It is also the longest that an ack stays unrecorded.
const INTERVAL_MS: u64 = 100;

/// The most that a slice grows to in order to keep up with a busy shard.
const SLICE_WORK_MAX: usize = 16 * SLICE_WORK;

/// The work of appending a batch of records, and of making and writing each of its bytes.
const BATCH_WORK: usize = 300;
const BYTE_WORK: usize = 4;

#[derive(Default)]
pub(super) struct Maintenance {
    next_at: Millis,
    /// How many of the unsaved groups are to be saved in this interval.
    saves_due: usize,
    checkpoint: Option<Stage>,
    retention_scan: Option<RetentionScan>,
    /// The shard's work and the log's bytes at the end of the last turn.
    last_work: u64,
    last_bytes: u64,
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

    /// A slice that grows with what the turn has done. Under full load there are few turns, and
    /// slices of the usual size would fall ever further behind.
    pub(super) fn slice(&self, wal: &Log, stats: &Stats) -> Slice {
        let done = (stats.work.get() - self.last_work) / 4 + wal.appended_bytes() - self.last_bytes;
        Slice::of(SLICE_WORK_MAX.min(SLICE_WORK + done as usize), stats)
    }

    /// Ends a turn with a slice of the groups' progress and one of the checkpoint. Returns whether
    /// more is due. Without room, the rest waits for the job that makes some, or for the next interval.
    pub(super) fn write_slice(
        &mut self,
        mut source: CheckpointSource<'_>,
        log: &mut CommitLog,
        stats: &Stats,
    ) -> bool {
        let written = self
            .save_progress(source.subscriptions.groups_mut(), log.wal_mut(), stats)
            .and_then(|()| self.write_checkpoint(&mut source, log, stats));
        (self.last_work, self.last_bytes) = (stats.work.get(), log.wal().appended_bytes());
        written.is_ok() && (self.saves_due > 0 || self.checkpoint.is_some())
    }

    fn save_progress(
        &mut self,
        groups: &mut GroupTable,
        wal: &mut Log,
        stats: &Stats,
    ) -> Result<(), AppendError> {
        let slice = self.slice(wal, stats);
        while self.saves_due > 0 && !slice.is_over(stats) {
            charged(wal, stats, |wal| groups.save_next(wal, stats))?;
            self.saves_due -= 1;
        }
        Ok(())
    }

    fn write_checkpoint(
        &mut self,
        source: &mut CheckpointSource<'_>,
        log: &mut CommitLog,
        stats: &Stats,
    ) -> Result<(), AppendError> {
        let (is_closing, wal) = (log.is_closing(), log.wal_mut());
        if self.checkpoint.is_none() && !is_closing && wal.begin_checkpoint() {
            self.checkpoint = Some(Stage::first(wal.tail().position));
        }
        let slice = self.slice(wal, stats);
        while let Some(stage) = self.checkpoint.clone().filter(|_| !slice.is_over(stats)) {
            let (records, next) = source.read(stage);
            charged(wal, stats, |wal| match records.is_empty() {
                true => Ok(()),
                false => wal.append_records(&records),
            })?;
            // A part of a large window is much work, even if it makes a short record.
            let is_part = matches!(next, Some(Stage::Unsettled(_, Offset(1..))));
            stats.charge(if is_part { SLICE_WORK } else { 0 });
            self.checkpoint = next;
            if self.checkpoint.is_none() {
                wal.end_checkpoint();
            }
        }
        Ok(())
    }

    /// Begins a retention scan, if a compaction is due.
    pub(super) fn plan_compaction(&mut self, wal: &mut Log, now_ms: u64) {
        if let Some(end) = wal.plan_compaction(now_ms) {
            self.retention_scan = Some(RetentionScan::new(end));
        }
    }

    /// Takes a slice of the retention scan, and after the last begins the compaction. Returns whether
    /// more is due.
    pub(super) fn step_retention(
        &mut self,
        source: &RetentionSource<'_>,
        wal: &mut Log,
        now_ms: u64,
        stats: &Stats,
    ) -> bool {
        let slice = self.slice(wal, stats);
        let is_done = |scan: &mut RetentionScan| scan.run(source, slice, stats) == Step::Done;
        if let Some(RetentionScan { end, retained, .. }) = self.retention_scan.take_if(is_done) {
            wal.begin_compaction(end, retained, now_ms);
        }
        self.retention_scan.is_some()
    }
}

/// Charges an append of records by the bytes that it writes.
fn charged<T>(wal: &mut Log, stats: &Stats, append: impl FnOnce(&mut Log) -> T) -> T {
    let before = wal.appended_bytes();
    let result = append(wal);
    stats.charge(BATCH_WORK + BYTE_WORK * (wal.appended_bytes() - before) as usize);
    result
}
