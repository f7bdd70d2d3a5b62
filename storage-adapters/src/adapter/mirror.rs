//! The state of one mirror: its position in the backend, and how each report of its tail becomes an
//! update for its store.

use std::collections::BTreeMap;
use std::num::NonZeroU64;

use millrace_core::{
    BackendOffset, Check, Coverage, EventBuf, MirrorStep, MirrorUpdate, Name, TailFrom, Value,
    mark_for_snapshot, mark_late,
};

use super::subject_times::{Stamp, SubjectTimes};
use crate::{Fetched, FetchedEvent};

pub(super) struct Mirror {
    internal_topic: Name,
    /// Identifies the mirror's snapshots in [`SubjectTimes`]. A rebuild changes it.
    snapshots_id: u64,
    /// Where the tail starts while no partition is known.
    start: TailFrom,
    /// For each partition, the first offset that has not been fetched.
    next: BTreeMap<u32, u64>,
    checks: BTreeMap<u32, Check>,
    coverage: Option<Coverage>,
    stage: Stage,
    is_caught_up: bool,
    /// The reports give positions, which they do not if the backend keeps those itself.
    has_positions: bool,
    /// The snapshots were empty at some time since the mirror was last caught up. A key whose
    /// tombstone has expired is then not in them, since its values were removed before that.
    is_filling: bool,
    /// The next report must come from a new tail, which starts at [`Self::tail_from`].
    must_restart: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// The tail starts at a time, and its first report will show whether that skips records.
    Locating,
    Following,
    /// The tail reads from `since_ms` up to `next`, to rebuild the snapshots. `is_whole` says
    /// whether that covers the whole topic, and is known after the first report.
    Rebuilding {
        since_ms: u64,
        is_whole: Option<bool>,
    },
}

impl Mirror {
    pub(super) fn new(internal_topic: Name, start: TailFrom, coverage: Option<Coverage>) -> Self {
        let (stage, next, checks) = match &start {
            TailFrom::Time(_) => (Stage::Locating, &[][..], &[][..]),
            TailFrom::Records(next, checks) => (Stage::Following, &next[..], &checks[..]),
        };
        let next = next.iter().map(|next| (next.partition, next.offset)).collect();
        let checks = checks.iter().map(|check| (check.partition, *check)).collect();
        Self {
            internal_topic,
            snapshots_id: fastrand::u64(..),
            start,
            next,
            checks,
            coverage,
            stage,
            is_caught_up: false,
            is_filling: stage == Stage::Locating,
            has_positions: coverage.is_some(),
            must_restart: false,
        }
    }

    pub(super) fn has_passed(&self, BackendOffset { partition, offset }: BackendOffset) -> bool {
        self.next.get(&partition) > Some(&offset)
    }

    /// Whether the mirror has everything that the backend held when its tail started.
    pub(super) fn is_caught_up(&self) -> bool {
        self.is_caught_up
    }

    /// Whether the snapshots lack older records, which a rebuild could fetch.
    pub(super) fn is_partial(&self) -> bool {
        self.coverage.is_some_and(|coverage| !coverage.is_whole)
    }

    pub(super) fn has_positions(&self) -> bool {
        self.has_positions
    }

    /// Makes the mirror catch up again, if its tail can be restarted safely. Returns whether it
    /// can.
    pub(super) fn request_restart(&mut self) -> bool {
        if self.coverage.is_some() {
            (self.is_caught_up, self.must_restart) = (false, true);
            // The outage may have outlasted a tombstone.
            self.is_filling &= self.stage != Stage::Following;
        }
        self.coverage.is_some()
    }

    /// Returns where a new tail must start, if the tail must be restarted.
    pub(super) fn take_restart(&mut self) -> Option<TailFrom> {
        std::mem::take(&mut self.must_restart).then(|| self.tail_from())
    }

    fn tail_from(&self) -> TailFrom {
        match self.stage {
            // A search by time would skip records that have no timestamp.
            Stage::Rebuilding { since_ms: 0, .. } => TailFrom::Records(Vec::new(), Vec::new()),
            Stage::Rebuilding { since_ms, .. } => TailFrom::Time(since_ms),
            _ if self.next.is_empty() => self.start.clone(),
            _ => TailFrom::Records(self.offsets(), self.checks.values().copied().collect()),
        }
    }

    fn offsets(&self) -> Vec<BackendOffset> {
        self.next.iter().map(|(&partition, &offset)| BackendOffset { partition, offset }).collect()
    }

    /// Turns a report into the update that the store appends.
    pub(super) fn apply_report(
        &mut self,
        mut fetched: Fetched,
        unix_ms: u64,
        is_in_cluster: bool,
        times: &mut SubjectTimes,
    ) -> MirrorUpdate {
        if let Stage::Rebuilding { since_ms, is_whole } = self.stage {
            return self.rebuild(fetched, since_ms, is_whole, times);
        }
        self.has_positions |= !fetched.next.is_empty();
        self.next.extend(next_offsets(&fetched));
        // Only the checks that have changed are worth a record in the log.
        fetched.checks.retain(|check| self.checks.insert(check.partition, *check) != Some(*check));
        let is_first = std::mem::replace(&mut self.stage, Stage::Following) == Stage::Locating;
        if let Some(coverage) = &mut self.coverage {
            if is_first {
                coverage.is_whole = starts_at_oldest(&fetched);
            }
            let requested_since_ms = coverage.rebuild_since_ms.take();
            // The lost records may include newer values or deletions of any subject.
            let has_lost = fetched.lost > 0 || (fetched.may_miss_deletions && !self.is_filling);
            let lost_since_ms = has_lost.then(|| unix_ms.saturating_sub(coverage.look_back_ms));
            let since_ms = requested_since_ms.into_iter().chain(lost_since_ms).min();
            let needs_all = fetched.is_compacted && (since_ms.is_some() || !coverage.is_whole);
            let has_all = fetched.lost > 0 && fetched.starts_at_oldest;
            if let Some(since_ms) = (needs_all || has_all).then_some(0).or(since_ms) {
                return self.begin_rebuild(&fetched, since_ms);
            }
        }
        self.is_caught_up |= fetched.is_caught_up;
        self.is_filling &= !fetched.is_caught_up;
        let Fetched { events, next, checks, lag, starts_at_oldest, .. } = fetched;
        // Where the backend keeps the position, only the store knows what came before this tail.
        let skips_nothing = next.is_empty() && (!is_first || starts_at_oldest);
        let is_whole = self.coverage.map_or(skips_nothing, |coverage| coverage.is_whole);
        let step = MirrorStep::Advance { is_whole };
        let partition_offsets = is_in_cluster.then(|| self.next.clone().into());
        MirrorUpdate {
            internal_topic: self.internal_topic.clone(),
            step,
            events: self.prepare(events, times),
            next,
            checks,
            partition_offsets,
            lag,
        }
    }

    /// Returns the events to store, each marked with what it is for.
    fn prepare(
        &self,
        events: Vec<FetchedEvent>,
        times: &mut SubjectTimes,
    ) -> Vec<(EventBuf, BackendOffset)> {
        let has_snapshots = !self.internal_topic.is_private() && !self.internal_topic.is_lite();
        let may_be_out_of_order = has_snapshots && (self.next.len() > 1 || !self.has_positions);
        let mark = |FetchedEvent { mut event, backend_offset, time_ms, is_placeholder }| {
            let stamp =
                Stamp { partition: backend_offset.partition, time_ms: NonZeroU64::new(time_ms) };
            if may_be_out_of_order
                && changes_snapshot(&event)
                && !times.advance(self.snapshots_id, event.subject(), stamp)
            {
                mark_late(&mut event);
            }
            if is_placeholder {
                mark_for_snapshot(&mut event);
            }
            (event, backend_offset)
        };
        events.into_iter().filter(|it| has_snapshots || !it.is_placeholder).map(mark).collect()
    }

    /// Starts a rebuild. The report's events are dropped, and the tail that follows the rebuild
    /// fetches them again.
    fn begin_rebuild(&mut self, fetched: &Fetched, since_ms: u64) -> MirrorUpdate {
        for BackendOffset { partition, offset } in offsets_of(fetched).rev() {
            self.next.insert(partition, offset);
            self.checks.entry(partition).and_modify(|check| check.epoch = None);
        }
        (self.snapshots_id, self.is_filling) = (fastrand::u64(..), true);
        self.stage = Stage::Rebuilding { since_ms, is_whole: (since_ms == 0).then_some(true) };
        (self.is_caught_up, self.must_restart) = (false, true);
        let (next, checks) = (self.offsets(), self.checks.values().copied().collect());
        MirrorUpdate {
            next,
            checks,
            ..self.empty_update(MirrorStep::BeginRebuild { since_ms }, fetched.lag)
        }
    }

    fn rebuild(
        &mut self,
        fetched: Fetched,
        since_ms: u64,
        is_whole: Option<bool>,
        times: &mut SubjectTimes,
    ) -> MirrorUpdate {
        let is_whole = is_whole.unwrap_or_else(|| starts_at_oldest(&fetched));
        self.stage = Stage::Rebuilding { since_ms, is_whole: Some(is_whole) };
        let Fetched { mut events, is_caught_up: is_last, lag, .. } = fetched;
        events.retain(|it| self.has_passed(it.backend_offset));
        let events = self.prepare(events, times);
        if is_last {
            (self.stage, self.must_restart) = (Stage::Following, true);
            self.coverage.iter_mut().for_each(|coverage| coverage.is_whole = is_whole);
        }
        MirrorUpdate { events, ..self.empty_update(MirrorStep::Rebuild { is_whole, is_last }, lag) }
    }

    fn empty_update(&self, step: MirrorStep, lag: u64) -> MirrorUpdate {
        let (events, next, checks) = Default::default();
        MirrorUpdate {
            internal_topic: self.internal_topic.clone(),
            step,
            events,
            next,
            checks,
            partition_offsets: None,
            lag,
        }
    }
}

fn changes_snapshot(event: &EventBuf) -> bool {
    let flag = |name| event.attribute(name).and_then(Value::to_bool);
    flag("emretain") != Some(false) || flag("emdelete") == Some(true)
}

fn offsets_of(fetched: &Fetched) -> impl DoubleEndedIterator<Item = BackendOffset> {
    fetched.events.iter().map(|it| it.backend_offset)
}

/// Returns the next offset of each partition in a report. A later entry overrides an earlier one.
fn next_offsets(fetched: &Fetched) -> impl Iterator<Item = (u32, u64)> {
    let after_events = offsets_of(fetched).map(|it| (it.partition, it.offset + 1));
    after_events.chain(fetched.next.iter().map(|next| (next.partition, next.offset)))
}

/// Whether a tail's first report starts at the oldest record. Even if the backend cannot tell,
/// nothing comes before offset 0.
fn starts_at_oldest(fetched: &Fetched) -> bool {
    let mut starts = BTreeMap::from_iter(next_offsets(fetched));
    starts.extend(offsets_of(fetched).rev().map(|it| (it.partition, it.offset)));
    fetched.starts_at_oldest || starts.values().all(|offset| *offset == 0)
}
