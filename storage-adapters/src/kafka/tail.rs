//! Reads one topic.
//!
//! Each partition has its own queue in librdkafka, which stops fetching for a queue that is full. A
//! tail that is not drained therefore delays no other.
//!
//! A key can be in two partitions once partitions are added, or if producers hash differently. So a
//! report merges the partitions by timestamp, and ends where one of them is known to have a record
//! that is not yet fetched.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use millrace_core::{BackendOffset, Check, TailFrom};

use super::client::Fetcher;
use super::metadata::{TopicInfo, TopicQuery, Watermarks};
use super::partition::{Partition, Position, Source};
use super::recent_writes::RecentWrites;
use crate::{Fetched, TailId, record};

/// A report is closed once it holds this much.
const REPORT_BYTES: usize = 1 << 20;
/// A tail reports a partition as unreachable when it has not received all watermarks for this long.
const UNREACHABLE_AFTER: Duration = Duration::from_secs(3);
/// A topic counts as deleted when it has been unknown for this long. One broker may be a moment
/// behind the others.
const DELETED_AFTER: Duration = Duration::from_secs(10);
/// How many times a topic's cleanup policy is requested. The account may lack the right to read it.
const POLICY_QUERIES_MAX: u8 = 3;

pub(super) struct Tail {
    source: Source,
    from: TailFrom,
    stage: Stage,
    partitions: BTreeMap<u32, PartitionState>,
    /// 0 while it is not known.
    topic_id: u64,
    policy_queries_left: u8,
    /// The next query asks for the policy again. That is not repeated if it fails.
    must_refresh_policy: bool,
    located_at: Instant,
    missing_since: Option<Instant>,
    /// The `is_compacted` and `is_unreachable` of the last report.
    reported: (bool, bool),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Locating,
    CatchingUp,
    CaughtUp,
}

struct PartitionState {
    partition: Partition,
    /// The low watermark when fetching last started.
    start: u64,
    /// The high watermark when the tail started, until that is reached.
    catch_up_offset: Option<u64>,
    /// The position and topic id in the last report that named this partition.
    reported: Option<(Position, u64)>,
}

impl Tail {
    pub(super) fn new(source: Source, from: TailFrom) -> Self {
        let topic_id = match &from {
            TailFrom::Records(_, checks) => checks.first().map_or(0, |check| check.topic_id),
            TailFrom::Time(_) => 0,
        };
        Self {
            source,
            from,
            stage: Stage::Locating,
            partitions: BTreeMap::new(),
            topic_id,
            policy_queries_left: POLICY_QUERIES_MAX,
            must_refresh_policy: false,
            located_at: Instant::now(),
            missing_since: None,
            reported: (false, false),
        }
    }

    pub(super) fn fetcher(&self) -> &Arc<Fetcher> {
        &self.source.fetcher
    }

    fn partitions(&self) -> impl Iterator<Item = (u32, &Partition)> + Clone {
        self.partitions.iter().map(|(id, entry)| (*id, &entry.partition))
    }

    /// Has the policy requested again, unless this account has never been given it.
    pub(super) fn refresh_policy(&mut self) {
        self.must_refresh_policy = self.source.policy.is_some();
    }

    pub(super) fn query(&mut self, tail: TailId) -> TopicQuery {
        let needs_policy =
            std::mem::take(&mut self.must_refresh_policy) || self.policy_queries_left > 0;
        let fetching = self.partitions().filter(|(_, partition)| partition.is_fetching());
        TopicQuery {
            tail,
            topic: self.source.topic.clone(),
            time: match self.from {
                TailFrom::Time(ms) if self.stage == Stage::Locating => Some(ms),
                _ => None,
            },
            known_partitions: fetching.count(),
            needs_policy,
        }
    }

    pub(super) fn on_metadata(&mut self, info: &TopicInfo) {
        let is_first = self.stage == Stage::Locating;
        let is_complete = info.partitions.iter().all(|(_, watermarks)| watermarks.is_some());
        if (is_first && !is_complete) || !self.check_topic_id(info) {
            return;
        }
        if is_complete {
            self.located_at = Instant::now();
        }
        if info.policy.is_some() {
            (self.source.policy, self.policy_queries_left) = (info.policy, 0);
        } else if info.topic_id.is_some() {
            self.policy_queries_left = self.policy_queries_left.saturating_sub(1);
        }
        for (id, watermarks) in
            info.partitions.iter().filter_map(|(id, watermarks)| Some((*id, (*watermarks)?)))
        {
            let entry = self.partitions.entry(id).or_insert_with(|| {
                PartitionState::new(Partition::new(id, first_position(&self.from, id, watermarks)))
            });
            let partition = &mut entry.partition;
            // The offsets after its last record may be those of a transaction's markers.
            if !partition.is_at_end {
                partition.end = watermarks.high;
            }
            if is_first {
                entry.catch_up_offset = Some(watermarks.high);
            }
            if !partition.is_fetching() && partition.first_time_ms().is_none() {
                entry.start = watermarks.low;
                if let Err(error) = partition.resume(watermarks, &self.source) {
                    tracing::warn!("Kafka: {error}");
                }
            }
        }
        if is_first {
            self.stage = Stage::CatchingUp;
        }
    }

    /// Starts over if the topic has been deleted or replaced. Returns whether the rest of `info`
    /// applies.
    fn check_topic_id(&mut self, info: &TopicInfo) -> bool {
        let Some(id) = info.topic_id else {
            if !self.has_positions() {
                return true;
            }
            // Otherwise the partitions would continue at their old offsets in a new topic of that
            // name.
            self.partitions.values_mut().for_each(|entry| entry.partition.stop(&self.source));
            let is_deleted =
                self.missing_since.get_or_insert_with(Instant::now).elapsed() >= DELETED_AFTER;
            if is_deleted {
                self.start_over();
            }
            return is_deleted;
        };
        self.missing_since = None;
        if ![0, id].contains(&self.topic_id) && id != 0 {
            self.start_over();
        }
        self.topic_id = id;
        true
    }

    fn has_positions(&self) -> bool {
        let named =
            matches!(&self.from, TailFrom::Records(all, _) if all.iter().any(|it| it.offset > 0));
        (named && self.stage == Stage::Locating)
            || self.partitions().any(|(_, it)| it.position.next > 0)
    }

    /// Discards positions that belong to a topic or a cluster which no longer exists.
    pub(super) fn start_over(&mut self) {
        if let (TailFrom::Records(offsets, _), Stage::Locating) = (&self.from, self.stage) {
            for &BackendOffset { partition: id, offset: next } in offsets {
                self.partitions.insert(
                    id,
                    PartitionState::new(Partition::new(id, Position { next, epoch: None })),
                );
            }
        }
        if self.stage != Stage::Locating || !self.partitions.is_empty() {
            self.from = TailFrom::Records(Vec::new(), Vec::new());
        }
        for (&id, PartitionState { partition, start, catch_up_offset, .. }) in &mut self.partitions
        {
            partition.stop(&self.source);
            let lost = partition.lost + u64::from(partition.position.next > 0);
            (*partition, *start, *catch_up_offset) =
                (Partition::new(id, Position::default()), 0, None);
            partition.lost = lost;
        }
        (self.topic_id, self.source.policy, self.policy_queries_left) =
            (0, None, POLICY_QUERIES_MAX);
    }

    /// Returns the next report, if there is anything to report, and whether a partition has just
    /// stopped fetching.
    pub(super) fn poll_report(
        &mut self,
        records: &mut record::Reader,
        recent_writes: &RecentWrites,
    ) -> (Option<Fetched>, bool) {
        if self.stage == Stage::Locating {
            return (None, false);
        }
        let mut fetched = Fetched::default();
        let (mut has_moved, mut has_stopped) = (false, false);
        let is_unreachable = self.located_at.elapsed() >= UNREACHABLE_AFTER;
        let share = (REPORT_BYTES / self.partitions.len().max(1)).max(1);
        for PartitionState { partition, .. } in self.partitions.values_mut() {
            let was_fetching = partition.is_fetching();
            has_moved |= partition.fill(share, records, &self.source);
            has_stopped |= was_fetching && !partition.is_fetching();
            fetched.lost += std::mem::take(&mut partition.lost);
            fetched.may_miss_deletions |= std::mem::take(&mut partition.may_miss_deletions);
        }
        fetched.starts_at_oldest =
            self.partitions.values().all(|it| it.partition.position.next <= it.start);
        // Read the recent writes only after filling, so that they include every write that was
        // confirmed before any of these records was sent.
        self.merge(&recent_writes.ends_of(&self.source.topic), &mut fetched);

        for (&id, PartitionState { partition, catch_up_offset, reported, .. }) in
            &mut self.partitions
        {
            let (position, topic_id) = (partition.position, self.topic_id);
            if reported.replace((position, topic_id)) != Some((position, topic_id)) {
                fetched.next.push(BackendOffset { partition: id, offset: position.next });
                fetched.checks.push(Check { partition: id, topic_id, epoch: position.epoch });
            }
            let has_caught_up = catch_up_offset.take_if(|it| partition.has_reached(*it)).is_some();
            if has_caught_up || (partition.is_at_end && !is_unreachable) {
                partition.set_read_until_now();
            }
            fetched.lag += partition.end.saturating_sub(position.next);
        }
        if self.stage == Stage::CatchingUp
            && self.partitions.values().all(|it| it.catch_up_offset.is_none())
        {
            (self.stage, fetched.is_caught_up) = (Stage::CaughtUp, true);
        }
        let flags = (self.source.is_compacted(), is_unreachable);
        (fetched.is_compacted, fetched.is_unreachable) = flags;
        let has_changed = std::mem::replace(&mut self.reported, flags) != flags
            || fetched.lost > 0
            || fetched.may_miss_deletions;
        let is_due = has_changed || has_moved || fetched.is_caught_up || !fetched.next.is_empty();
        (is_due.then_some(fetched), has_stopped)
    }

    fn merge(&mut self, confirmed: &BTreeMap<u32, u64>, fetched: &mut Fetched) {
        let is_awaited = |id, partition: &Partition| {
            partition.first_time_ms().is_none()
                && partition.has_more(confirmed.get(&id).copied().unwrap_or(0))
        };
        if self.partitions().any(|(id, partition)| is_awaited(id, partition)) {
            return;
        }
        let first =
            |(id, partition): (u32, &Partition)| Some(Reverse((partition.first_time_ms()?, id)));
        let mut firsts: BinaryHeap<_> = self.partitions().filter_map(first).collect();
        let mut bytes = 0;
        while bytes < REPORT_BYTES
            && let Some(Reverse((_, id))) = firsts.pop()
        {
            let partition =
                &mut self.partitions.get_mut(&id).expect("it was just listed").partition;
            bytes += partition.report_first(fetched);
            if is_awaited(id, partition) {
                return;
            }
            firsts.extend(first((id, partition)));
        }
    }
}

impl PartitionState {
    fn new(partition: Partition) -> Self {
        Self { partition, start: 0, catch_up_offset: None, reported: None }
    }
}

impl Drop for Tail {
    fn drop(&mut self) {
        self.partitions.values_mut().for_each(|entry| entry.partition.stop(&self.source));
    }
}

fn first_position(from: &TailFrom, id: u32, watermarks: Watermarks) -> Position {
    let (next, epoch) = match from {
        TailFrom::Time(_) => (watermarks.at_time, None),
        TailFrom::Records(offsets, checks) => (
            offsets.iter().find(|it| it.partition == id).map(|it| it.offset),
            checks.iter().find(|it| it.partition == id).and_then(|it| it.epoch),
        ),
    };
    Position { next: next.unwrap_or(watermarks.low), epoch }
}
