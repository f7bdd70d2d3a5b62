//! What one log offers to feeds: live events, pages for those that are behind, and snapshots.

mod pager;
mod snapshots;
mod watchers;

use std::collections::BTreeMap;

use millrace_wal::record::Record;
use millrace_wal::{AppendError, Log, Mark, Offset, Position, StoredEvent};
use slab::Slab;

pub(super) use self::pager::PageSource;
use self::pager::{PageRead, Pager};
pub(super) use self::snapshots::Snapshots;
use self::snapshots::drop_record;
use self::watchers::Watchers;
use super::commit_log::CommitLog;
use super::mirrors::Mirrors;
use super::topics::{TopicCatalog, TopicId};
use crate::cache::{ADD_WORK, DropCause, DueDrops, LIVE_STATE_BYTES_MAX};
use crate::feed::FeedPosition;
use crate::message::{Context, Watcher};
use crate::{LogId, LogSet, Millis, Name, SLICE_WORK, ShardId, Slice, Step, Topics};

/// Each expiry makes readers start over, so snapshots expire together, in this many steps of
/// `snapshot.expiry`, but at least once a minute.
const EXPIRY_STEPS: u64 = 16;
const EXPIRY_STEP_MS_MAX: u64 = 60_000;

/// The most work that goes into the states of one batch. Readers that need the others fetch them.
const LIVE_STATES_WORK: usize = 8 * SLICE_WORK;

pub(super) struct FeedSource {
    snapshots: Snapshots,
    watchers: Watchers,
    /// The pages that wait for a scan of the disk.
    page_reads: Slab<PageRead>,
    next_expiry_at: Millis,
    /// True if the last turn left more to expire or to drop.
    is_expiring: bool,
}

impl FeedSource {
    pub(super) fn new(log: LogId, snapshots: Snapshots) -> Self {
        let (page_reads, next_expiry_at, is_expiring) = Default::default();
        Self { snapshots, watchers: Watchers::new(log), page_reads, next_expiry_at, is_expiring }
    }

    pub(super) fn snapshots(&self) -> &Snapshots {
        &self.snapshots
    }

    pub(super) fn snapshots_mut(&mut self) -> &mut Snapshots {
        &mut self.snapshots
    }

    pub(super) fn mark_maybe_incomplete(&mut self, topic: TopicId, name: &Name) {
        self.snapshots.mark_maybe_incomplete(topic, name);
    }

    pub(super) fn pager<'a>(
        &'a mut self,
        log: &'a mut CommitLog,
        topics: &'a TopicCatalog,
        mirrors: &'a Mirrors,
    ) -> Pager<'a> {
        let Self { snapshots, watchers, page_reads, .. } = self;
        Pager { snapshots, watchers, reads: page_reads, log, topics, mirrors }
    }

    /// Caches new events, and sends them to the live feeds.
    pub(super) fn on_appended<'a>(
        &mut self,
        topic: TopicId,
        name: &Name,
        events: impl Iterator<Item = &'a StoredEvent> + Clone,
        cx: &mut Context,
    ) {
        let wants_states = self.snapshots.cache().merges() && self.watchers.want_states(name);
        let (slice, mut with_states) = (Slice::of(LIVE_STATES_WORK, &cx.stats), Vec::new());
        for event in events.clone() {
            cx.stats.charge(ADD_WORK);
            if self.snapshots.cache_mut().add(
                topic,
                &event.view(),
                event.mark().position,
                &cx.stats,
            ) {
                self.snapshots.mark_maybe_incomplete(topic, name);
            }
            if wants_states && !slice.is_over(&cx.stats) {
                let cache = self.snapshots.cache_mut();
                let with_state = cache.with_state(topic, event, LIVE_STATE_BYTES_MAX, &cx.stats);
                with_states.push(with_state.unwrap_or_else(|| event.clone()));
            }
        }
        self.watchers.send(name, events, &with_states, cx);
    }

    pub(super) fn unwatch(&mut self, topics: &Topics, watcher: Watcher) {
        self.watchers.remove(topics, watcher);
    }

    pub(super) fn return_credit(&mut self, shard: ShardId, events: usize) {
        self.watchers.return_credit(shard, events);
    }

    pub(super) fn announce_tail(&mut self, tail: Mark, cx: &mut Context) {
        self.watchers.announce_tail(tail, cx);
    }

    /// Appends drops in one batch with `records`, which the caller then applies. The live readers of
    /// the topics are interrupted, so that each is checked against the drops.
    pub(super) fn append_drops(
        &mut self,
        records: &[Record],
        drops: &BTreeMap<(TopicId, DropCause), Offset>,
        topics: &TopicCatalog,
        wal: &mut Log,
        cx: &mut Context,
    ) -> Result<(), AppendError> {
        // Every feed position that was handed out before lies below this, and no later one does.
        let tail = wal.tail();
        let position = Position(tail.position.0 + 1);
        let stored = Vec::from_iter(drops.iter().map(|(&(topic, cause), &through)| {
            drop_record(topics.name(topic), cause, position, through)
        }));
        let batch =
            records.iter().cloned().chain(stored.iter().cloned().map(Record::SnapshotsDropped));
        wal.append_records(&Vec::from_iter(batch))?;
        for (&(topic, cause), record) in drops.keys().zip(&stored) {
            self.snapshots.apply_dropped(topic, record);
            let (name, offset) = (topics.name(topic), topics.extent(topic).head);
            match cause {
                DropCause::Evicted => self.snapshots.mark_maybe_incomplete(topic, name),
                _ => self.watchers.interrupt(name, FeedPosition { offset, mark: tail }, cx),
            }
            if let DropCause::Deleted | DropCause::Rebuilt = cause {
                self.snapshots.begin_removal(topic);
            }
        }
        Ok(())
    }

    /// Expires a slice of the history and of the snapshots. Sizes are checked in every turn, and the
    /// age of the history with `checks_age`. Returns whether more is due.
    pub(super) fn expire(
        &mut self,
        checks_age: bool,
        set: &LogSet,
        topics: &TopicCatalog,
        wal: &mut Log,
        cx: &mut Context,
    ) -> bool {
        let now_ms = (checks_age || self.is_expiring).then_some(cx.now.unix_ms);
        let (cache, stats) = (self.snapshots.cache_mut(), &*cx.stats);
        let (work, expiry_ms) = (cache.expiry_work(), set.config.cache_expiry_ms);
        let history =
            cache.expire(now_ms, expiry_ms, wal.retention_floor(), Slice::of(work, stats), stats);
        // Removals go first, or other snapshots would be evicted for the room that those take.
        let slice = Slice::of(work, stats);
        let snapshots = match self.snapshots.step_removals(topics, slice, stats) {
            Step::Done if topics.first_removed().is_none() => {
                self.drop_snapshots(set, slice, topics, wal, cx).unwrap_or_else(|_| {
                    // Without room for the records, the next turn finds the same drops.
                    if wal.failure().is_some() || wal.allocation_error().is_some() {
                        self.snapshots.cache_mut().stand_aside();
                    }
                    Step::Done
                })
            }
            _ => Step::More,
        };
        self.is_expiring = history == Step::More;
        self.is_expiring || snapshots == Step::More
    }

    fn drop_snapshots(
        &mut self,
        set: &LogSet,
        slice: Slice,
        topics: &TopicCatalog,
        wal: &mut Log,
        cx: &mut Context,
    ) -> Result<Step, AppendError> {
        let expiry_ms =
            set.config.snapshot_expiry_ms.filter(|_| self.next_expiry_at <= cx.now.steady);
        if let Some(expiry_ms) = expiry_ms
            && let Some(expired_ms) = cx.now.unix_ms.checked_sub(expiry_ms)
        {
            let due = self.snapshots.cache_mut().find_expired(expired_ms, slice, &cx.stats);
            self.drop_due(&due, topics, wal, cx)?;
            cx.stats.snapshots_expired.add(due.count());
            if due.step == Step::More {
                return Ok(Step::More);
            }
            if due.count() > 0 {
                let step_ms = (expiry_ms / EXPIRY_STEPS).min(EXPIRY_STEP_MS_MAX);
                self.next_expiry_at = cx.now.steady.after(step_ms);
            }
        }
        while let Some(due) = self.snapshots.cache_mut().find_evictions(slice, &cx.stats) {
            self.drop_due(&due, topics, wal, cx)?;
            cx.stats.snapshots_evicted.add(due.count());
            if slice.is_over(&cx.stats) {
                return Ok(Step::More);
            }
        }
        Ok(Step::Done)
    }

    fn drop_due(
        &mut self,
        due: &DueDrops,
        topics: &TopicCatalog,
        wal: &mut Log,
        cx: &mut Context,
    ) -> Result<(), AppendError> {
        if !due.through.is_empty() {
            let drops = due.through.iter().map(|(topic, through)| ((*topic, due.cause), *through));
            self.append_drops(&[], &drops.collect(), topics, wal, cx)?;
            self.snapshots.cache_mut().drop_due(due);
        }
        Ok(())
    }
}
