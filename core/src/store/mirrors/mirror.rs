//! One mirror: how far it has read the backend's topic, and the records that store that.

use std::collections::BTreeMap;

use millrace_wal::record::{self, Record};
use millrace_wal::{AppendError, Log, Offset, Position};

use super::coverage::CoverageState;
use super::waypoints::Waypoints;
use crate::backend::MirrorBatch;
use crate::feed::FeedPosition;
use crate::message::Watcher;
use crate::{
    ApiError, BackendOffset, Check, Config, Millis, Mirroring, Name, PartitionOffsets, Start,
    TailFrom,
};

/// How long after a start an empty mirror waits for what the last run may have published.
const RESTORED_KEEP_MS: u64 = 180_000;

#[derive(Default)]
pub(crate) struct Mirror {
    coverage: CoverageState,
    next: PartitionOffsets,
    checks: BTreeMap<u32, Check>,
    /// A position by which the log has a record of the mirror. It is absent while there is none.
    stored_at: Option<Position>,
    /// A batch has come in this run, so it is known which partitions the topic has.
    has_had_batch: bool,
    waypoints: Waypoints,
    /// How many records the backend has beyond `next`.
    lag: u64,
    pub(super) uses: Uses,
}

/// What needs a mirror in this run, apart from its events and its groups.
#[derive(Default)]
pub(super) struct Uses {
    /// A publish has gone to the backend, or the adapter follows the topic for a reason of its own.
    pub(super) is_pinned: bool,
    /// How many commands wait for the mirror to catch up.
    pub(super) deferred: usize,
    pub(super) watchers: Vec<Watcher>,
    /// When the last poll of a lite topic ends. A poll is no group and no watcher.
    pub(super) polled_until: Millis,
    /// The mirror began in this run.
    is_new: bool,
}

impl Mirror {
    pub(super) fn begin(&mut self, since_ms: u64, tail: Position) {
        (self.coverage.since_ms, self.coverage.whole_after) = (since_ms, Some(tail));
        self.uses.is_new = true;
    }

    pub(super) fn coverage(&self) -> CoverageState {
        self.coverage
    }

    pub(crate) fn is_partial(&self) -> bool {
        !self.coverage.is_whole()
    }

    /// A mirror of an earlier run may stand for that run's publishes, so it must first read all there is.
    /// A carrier's entries are in other topics, and only its offsets keep them from being read again.
    pub(crate) fn is_unused(&self, internal_topic: &Name, now: Millis) -> bool {
        let Uses { is_pinned, deferred, watchers, polled_until, is_new } = &self.uses;
        let has_readers =
            *is_pinned || *deferred > 0 || !watchers.is_empty() || now < *polled_until;
        let is_current = *is_new || (self.has_had_batch && now >= Millis(RESTORED_KEEP_MS));
        let has_entries = internal_topic.is_lite() && self.next.0.values().any(|next| *next > 0);
        !has_readers && is_current && !has_entries && self.lag == 0
    }

    pub(crate) fn since_ms(&self) -> u64 {
        self.coverage.since_ms
    }

    pub(crate) fn next(&self) -> &PartitionOffsets {
        &self.next
    }

    pub(crate) fn lag(&self) -> u64 {
        self.lag
    }

    pub(crate) fn has_had_batch(&self) -> bool {
        self.has_had_batch
    }

    pub(super) fn tail_from(&self) -> TailFrom {
        if self.next.0.is_empty() {
            return TailFrom::Time(self.coverage.since_ms);
        }
        TailFrom::Records(all_of(&self.next).collect(), self.checks.values().copied().collect())
    }

    /// Appends the mirror's record unless the log has one, so that a restart goes on with it. Returns
    /// up to where the log must be synced for that.
    pub(crate) fn store(
        &mut self,
        internal_topic: &Name,
        wal: &mut Log,
    ) -> Result<Position, AppendError> {
        if self.stored_at.is_none() {
            let record = offsets_record(internal_topic, self.coverage, all_of(&self.next));
            wal.append_records(&[Record::MirrorPosition(record)])?;
        }
        Ok(*self.stored_at.get_or_insert(wal.tail().position))
    }

    pub(crate) fn checkpoint_records(&self, internal_topic: &Name) -> Vec<Record> {
        vec![
            Record::MirrorPosition(offsets_record(
                internal_topic,
                self.coverage,
                all_of(&self.next),
            )),
            Record::MirrorChecks(checks_record(
                internal_topic,
                self.coverage,
                self.checks.values(),
            )),
        ]
    }

    /// The records that go with a batch, and the room to reserve for them. `head` is the mirror's.
    pub(crate) fn batch_records(
        &self,
        batch: &MirrorBatch,
        head: Offset,
        config: &Config,
        now_ms: u64,
    ) -> (Vec<Record>, usize) {
        let internal_topic = &batch.internal_topic;
        let is_by_ack = config.mirroring == Some(Mirroring::ByAck) && !internal_topic.is_lite();
        let is_new_by_ack = is_by_ack && !internal_topic.is_private() && head == Offset(0);
        let coverage = self.coverage.after(batch, !self.next.0.is_empty(), is_new_by_ack, now_ms);
        let offsets = offsets_record(internal_topic, coverage, batch.next.iter().copied());
        let checks = checks_record(internal_topic, coverage, batch.checks.iter());
        let bytes = offsets.stored_bytes_max() + checks.stored_bytes_max();
        let mut records = vec![Record::MirrorPosition(offsets)];
        if !batch.checks.is_empty() || coverage.is_rebuilding != self.coverage.is_rebuilding {
            records.push(Record::MirrorChecks(checks));
        }
        (records, bytes)
    }

    /// Notes that a batch and its records have been appended, up to `tail`.
    pub(crate) fn on_batch_appended(&mut self, lag: u64, tail: Position) {
        self.stored_at.get_or_insert(tail);
        (self.has_had_batch, self.lag) = (true, lag);
    }

    pub(super) fn apply_mirror_position(&mut self, record: &record::MirrorPosition) {
        self.coverage.since_ms = record.since_ms;
        self.coverage.whole_after = record.whole_after.map(Position);
        self.next.0.extend(record.next.iter().map(|next| (next.partition, next.offset)));
        self.stored_at.get_or_insert_default();
    }

    pub(crate) fn apply_mirror_checks(&mut self, record: &record::MirrorChecks) {
        self.coverage.is_rebuilding = record.is_rebuilding;
        self.checks.extend(record.checks.iter().map(|check| (check.partition, *check)));
    }

    /// Notes that the backend's topic stands at `offsets`, while the mirror's head is `head`.
    pub(crate) fn add_waypoint(
        &mut self,
        head: Offset,
        offsets: &PartitionOffsets,
        wal: &Log,
        now: Millis,
    ) {
        let position = FeedPosition { offset: head, mark: wal.tail() };
        self.waypoints.add(position, offsets, now, wal.retention_floor());
    }

    /// The positions whose backend offsets are known, from the oldest to the head. There are none
    /// before the first batch of this run.
    pub(super) fn waypoints(
        &self,
        head: FeedPosition,
        retention_floor: Position,
    ) -> impl DoubleEndedIterator<Item = (FeedPosition, &PartitionOffsets)> {
        let all = self.waypoints.since(retention_floor).chain([(head, &self.next)]);
        all.filter(|_| self.has_had_batch)
    }

    /// Where a subscription's private mirror starts, if this shared one does not reach back to `start`.
    pub(crate) fn private_start(
        &self,
        start: Option<Start>,
        config: &Config,
        wal: &Log,
    ) -> Result<Option<(u64, Vec<BackendOffset>)>, ApiError> {
        let is_known = self.has_had_batch && config.mirroring == Some(Mirroring::ByPosition);
        let is_whole =
            self.coverage.whole_after.is_some_and(|after| after >= wal.retention_floor());
        Ok(match start {
            None | Some(Start::Latest) => None,
            Some(Start::Earliest) if is_known && is_whole => None,
            Some(Start::Earliest) => Some((0, Vec::new())),
            Some(Start::Time(unix_ms)) => Some((unix_ms, Vec::new())),
            Some(Start::Offset(offset)) => {
                let next = in_only_partition(is_known.then_some(&self.next), offset)?;
                Some((0, all_of(&next).collect()))
            }
        })
    }
}

/// Takes a `start` offset to be one of the only partition. `head` is absent if that is not known.
pub(crate) fn in_only_partition(
    head: Option<&PartitionOffsets>,
    offset: Offset,
) -> Result<PartitionOffsets, ApiError> {
    let message = "start may be an offset only on a topic that is known to have one partition";
    let head = head.filter(|it| it.0.len() <= 1).ok_or_else(|| ApiError::parameter(message))?;
    Ok(PartitionOffsets([(head.0.keys().next().copied().unwrap_or(0), offset.0)].into()))
}

/// The offset of each partition, also where that is 0.
fn all_of(offsets: &PartitionOffsets) -> impl Iterator<Item = BackendOffset> {
    offsets.0.iter().map(|(&partition, &offset)| BackendOffset { partition, offset })
}

pub(super) fn offsets_record(
    internal_topic: &Name,
    coverage: CoverageState,
    next: impl Iterator<Item = BackendOffset>,
) -> record::MirrorPosition {
    record::MirrorPosition {
        topic: internal_topic.key().to_string(),
        since_ms: coverage.since_ms,
        whole_after: coverage.whole_after.map(|position| position.0),
        next: next
            .map(|it| record::NextOffset { partition: it.partition, offset: it.offset })
            .collect(),
    }
}

fn checks_record<'a>(
    internal_topic: &Name,
    coverage: CoverageState,
    checks: impl Iterator<Item = &'a Check>,
) -> record::MirrorChecks {
    let (topic, checks) = (internal_topic.key().to_string(), checks.copied().collect());
    record::MirrorChecks { topic, is_rebuilding: coverage.is_rebuilding, checks }
}
