//! The reading of one topic.
//!
//! Each partition has a queue of its own in librdkafka, which stops fetching for a queue that is
//! full. A tail that is not drained therefore holds up no other.
//!
//! A key lies in two partitions once partitions are added, or if producers hash differently. So a report
//! merges the partitions by their timestamps, and ends where one is known to have a record on its way.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use millrace_core::{BackendOffset, Check, TailFrom};

use super::client::Fetcher;
use super::confirmed::Confirmed;
use super::partition::{Partition, Position, Source};
use super::survey::{Answer, Question, Span};
use crate::{Fetched, TailId, record};

/// A report is closed once it holds this much.
const REPORT_BYTES: usize = 1 << 20;
/// A tail is cut off when it has not heard the offsets of all its partitions for so long.
const CUT_OFF_AFTER: Duration = Duration::from_secs(3);
/// A topic is deleted when it has been unknown for so long. One broker may be a moment behind.
const DELETED_AFTER: Duration = Duration::from_secs(10);
/// How often a topic's cleanup policy is asked for. The account may not be allowed to know it.
const POLICY_QUESTIONS_MAX: u8 = 3;

pub(super) struct Tail {
    source: Source,
    from: TailFrom,
    stage: Stage,
    partitions: BTreeMap<u32, Entry>,
    /// 0 while it is not known.
    topic_id: u64,
    is_compacted: bool,
    policy_questions_left: u8,
    located_at: Instant,
    missing_since: Option<Instant>,
    /// Whether the last report said that the topic is compacted, and that the tail is cut off.
    reported: (bool, bool),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Locating,
    CatchingUp,
    CaughtUp,
}

struct Entry {
    partition: Partition,
    /// The server's oldest record, when fetching last started.
    start: u64,
    /// The end when the tail began, until that is reached.
    goal: Option<u64>,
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
            is_compacted: false,
            policy_questions_left: POLICY_QUESTIONS_MAX,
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

    pub(super) fn question(&self, tail: TailId) -> Question {
        let fetching = self.partitions().filter(|(_, partition)| partition.is_fetching());
        Question {
            tail,
            topic: self.source.topic.clone(),
            time: match self.from {
                TailFrom::Time(ms) if self.stage == Stage::Locating => Some(ms),
                _ => None,
            },
            known: fetching.count(),
            asks_policy: self.policy_questions_left > 0,
        }
    }

    pub(super) fn learn(&mut self, answer: &Answer) {
        let is_first = self.stage == Stage::Locating;
        let is_complete = answer.partitions.iter().all(|(_, span)| span.is_some());
        if (is_first && !is_complete) || !self.learn_identity(answer) {
            return;
        }
        if is_complete {
            self.located_at = Instant::now();
        }
        if let Some(is_compacted) = answer.is_compacted {
            (self.is_compacted, self.policy_questions_left) = (is_compacted, 0);
        } else if answer.topic_id.is_some() {
            self.policy_questions_left = self.policy_questions_left.saturating_sub(1);
        }
        for (id, span) in answer.partitions.iter().filter_map(|(id, span)| Some((*id, (*span)?))) {
            let entry = self.partitions.entry(id).or_insert_with(|| {
                Entry::new(Partition::new(id, first_position(&self.from, id, span)))
            });
            let partition = &mut entry.partition;
            // The offsets after its last record may be those of a transaction's markers.
            if !partition.is_at_end {
                partition.end = span.end;
            }
            if is_first {
                entry.goal = Some(span.end);
            }
            if !partition.is_fetching() && partition.first_time_ms().is_none() {
                entry.start = span.start;
                let outcome = partition.resume(span, &self.source);
                outcome.unwrap_or_else(|error| tracing::warn!("Kafka: {error}"));
            }
        }
        if is_first {
            self.stage = Stage::CatchingUp;
        }
    }

    /// Starts over if the topic has been deleted. Returns whether the rest of the answer holds.
    fn learn_identity(&mut self, answer: &Answer) -> bool {
        let Some(id) = answer.topic_id else {
            if !self.has_positions() {
                return true;
            }
            // Otherwise they would go on at their old offsets in a new topic of that name.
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

    /// Forgets positions that belong to a topic or a cluster which is no more.
    pub(super) fn start_over(&mut self) {
        if let (TailFrom::Records(origins, _), Stage::Locating) = (&self.from, self.stage) {
            for &BackendOffset { partition: id, offset: next } in origins {
                self.partitions
                    .insert(id, Entry::new(Partition::new(id, Position { next, epoch: None })));
            }
        }
        if self.stage != Stage::Locating || !self.partitions.is_empty() {
            self.from = TailFrom::Records(Vec::new(), Vec::new());
        }
        for (&id, Entry { partition, start, goal, .. }) in &mut self.partitions {
            partition.stop(&self.source);
            let gone = partition.gone + u64::from(partition.position.next > 0);
            (*partition, *start, *goal) = (Partition::new(id, Position::default()), 0, None);
            partition.gone = gone;
        }
        (self.topic_id, self.is_compacted, self.policy_questions_left) =
            (0, false, POLICY_QUESTIONS_MAX);
    }

    /// The next report, if there is anything to say, and whether a partition has just stopped fetching.
    pub(super) fn take(
        &mut self,
        records: &mut record::Reader,
        confirmed: &Confirmed,
    ) -> (Option<Fetched>, bool) {
        if self.stage == Stage::Locating {
            return (None, false);
        }
        let mut fetched = Fetched::default();
        let (mut has_moved, mut has_stopped) = (false, false);
        let share = (REPORT_BYTES / self.partitions.len().max(1)).max(1);
        for Entry { partition, .. } in self.partitions.values_mut() {
            let was_fetching = partition.is_fetching();
            has_moved |= partition.fill(share, records, &self.source);
            has_stopped |= was_fetching && !partition.is_fetching();
            fetched.gone += std::mem::take(&mut partition.gone);
        }
        fetched.starts_at_oldest =
            self.partitions.values().all(|it| it.partition.position.next <= it.start);
        // Only now: a write that was confirmed before any of these records was sent is then among them.
        self.merge(&confirmed.ends_of(&self.source.topic), &mut fetched);

        for (&id, Entry { partition, goal, reported, .. }) in &mut self.partitions {
            let (position, topic_id) = (partition.position, self.topic_id);
            if reported.replace((position, topic_id)) != Some((position, topic_id)) {
                fetched.next.push(BackendOffset { partition: id, offset: position.next });
                fetched.checks.push(Check { partition: id, topic_id, epoch: position.epoch });
            }
            goal.take_if(|goal| partition.has_reached(*goal));
            fetched.lag += partition.end.saturating_sub(position.next);
        }
        if self.stage == Stage::CatchingUp && self.partitions.values().all(|it| it.goal.is_none()) {
            (self.stage, fetched.is_caught_up) = (Stage::CaughtUp, true);
        }
        let said = (self.is_compacted, self.located_at.elapsed() >= CUT_OFF_AFTER);
        (fetched.is_compacted, fetched.is_cut_off) = said;
        let has_news = std::mem::replace(&mut self.reported, said) != said || fetched.gone > 0;
        let is_due = has_news || has_moved || fetched.is_caught_up || !fetched.next.is_empty();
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

impl Entry {
    fn new(partition: Partition) -> Self {
        Self { partition, start: 0, goal: None, reported: None }
    }
}

impl Drop for Tail {
    fn drop(&mut self) {
        self.partitions.values_mut().for_each(|entry| entry.partition.stop(&self.source));
    }
}

fn first_position(from: &TailFrom, id: u32, span: Span) -> Position {
    let (next, epoch) = match from {
        TailFrom::Time(_) => (span.at_time, None),
        TailFrom::Records(origins, checks) => (
            origins.iter().find(|it| it.partition == id).map(|it| it.offset),
            checks.iter().find(|it| it.partition == id).and_then(|it| it.epoch),
        ),
    };
    Position { next: next.unwrap_or(span.start), epoch }
}
