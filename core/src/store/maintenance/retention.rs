//! Finds what a compaction must keep, a slice in each turn.
//!
//! The log counts as compacting from the start of the scan, so nothing comes to need an old event
//! after the scan has passed it: a replay, or a subscription that starts in the past, waits.

use millrace_wal::{Offset, Position, RetainSet};

use crate::cache::Cache;
use crate::store::subscriptions::{GroupStatuses, RetainFrom};
use crate::store::topics::{TopicCatalog, TopicId};
use crate::work::{LOOKUP_WORK, Slice, Step};
use crate::{Name, Stats};

/// How many snapshots, or ranges of dead letters, one step takes.
const STEP_ITEMS: usize = 64;

/// The state that a retention scan reads.
pub(crate) struct RetentionSource<'a> {
    pub(crate) cache: &'a Cache,
    pub(crate) topics: &'a TopicCatalog,
    pub(crate) groups: GroupStatuses<'a>,
}

pub(super) struct RetentionScan {
    /// Where the compaction ends.
    pub(super) end: Position,
    pub(super) retained: RetainSet,
    stage: Stage,
}

/// What the scan looks at next. The stages come in this order.
#[derive(Clone)]
enum Stage {
    Snapshots {
        after: Position,
    },
    /// The removed topics, after this name.
    Removals(Option<Name>),
    Deletions(TopicId),
    /// The dead letters that were not replayed, from this topic and offset.
    DeadLetters(TopicId, u64),
    Groups(RetainFrom),
}

impl RetentionScan {
    pub(super) fn new(end: Position) -> Self {
        let stage = Stage::Snapshots { after: Position::default() };
        Self { end, retained: RetainSet::default(), stage }
    }

    pub(super) fn run(
        &mut self,
        source: &RetentionSource<'_>,
        slice: Slice,
        stats: &Stats,
    ) -> Step {
        while !slice.is_over(stats) {
            stats.charge(LOOKUP_WORK);
            let Some(stage) = self.step(source, slice, stats) else { return Step::Done };
            self.stage = stage;
        }
        Step::More
    }

    fn step(&mut self, source: &RetentionSource<'_>, slice: Slice, stats: &Stats) -> Option<Stage> {
        let (RetentionSource { cache, topics, groups }, retained) = (source, &mut self.retained);
        Some(match self.stage.clone() {
            Stage::Snapshots { after } => {
                stats.charge(STEP_ITEMS * LOOKUP_WORK);
                let reached = cache.visit_snapshots(after, self.end, STEP_ITEMS, |subject| {
                    let (topic, offset) = (subject.topic(), subject.snapshot_offset());
                    if offset > topics.deleted_through(topic) {
                        retained.add_event(topics.name(topic).key(), offset);
                    }
                });
                reached.map_or(Stage::Removals(None), |after| Stage::Snapshots { after })
            }
            Stage::Removals(after) => match topics.tombstones().beyond(after.as_ref()).next() {
                Some((topic, tombstone)) => {
                    retained.add_deleted(topic.key(), tombstone.through);
                    Stage::Removals(Some(topic.clone()))
                }
                None => Stage::Deletions(0),
            },
            Stage::Deletions(from) if from == topics.len() => Stage::DeadLetters(0, 1),
            Stage::Deletions(from) => {
                let end = topics.len().min(from + STEP_ITEMS);
                stats.charge((end - from) * LOOKUP_WORK / 4);
                for topic in (from..end).filter(|topic| topics.contains(*topic)) {
                    if let through @ Offset(1..) = topics.deleted_through(topic) {
                        retained.add_deleted(topics.name(topic).key(), through);
                    }
                }
                Stage::Deletions(end)
            }
            Stage::DeadLetters(from, offset) => match topics.dead_letter_topics(from).next() {
                Some(topic) => {
                    let offsets = if topic == from { offset } else { 1 }..=u64::MAX;
                    let mut last = u64::MAX;
                    for gap in topics.replayed(topic).gaps(&offsets).take(STEP_ITEMS) {
                        stats.charge(LOOKUP_WORK);
                        last = *gap.end();
                        let offsets = Offset(*gap.start())..=Offset(last);
                        retained.add_dead_letters(topics.name(topic).key(), offsets);
                    }
                    let more = last.checked_add(1).map(|next| Stage::DeadLetters(topic, next));
                    more.unwrap_or(Stage::DeadLetters(topic + 1, 1))
                }
                None => Stage::Groups(RetainFrom::START),
            },
            Stage::Groups(from) => {
                Stage::Groups(groups.add_retained(from, retained, slice, stats)?)
            }
        })
    }
}
