//! What a store does unasked: syncs, saves progress, checkpoints and retention. Each comes in
//! slices, so that none holds up the shard.

use std::collections::VecDeque;
use std::ops::Bound;

use millrace_wal::record::{self, Joined, Record, Span};
use millrace_wal::{Needs, NoRoom, Offset};

use super::Store;
use super::catalog::{Catalog, TopicId};
use crate::group::GroupId;
use crate::message::Context;
use crate::{Millis, Refusal};

/// Also the longest that an ack stays unrecorded.
const INTERVAL_MS: u64 = 100;

/// How many topics, groups or remembered events are written in one turn.
const SLICE: usize = 512;

#[derive(Default)]
pub(super) struct Upkeep {
    next_at: Millis,
    /// When publishes that were answered without a sync get one.
    sync_at: Option<Millis>,
    /// Groups whose progress has changed since it was saved.
    pub(super) unsaved: VecDeque<GroupId>,
    /// How many of those are due.
    saving: usize,
    checkpoint: Option<Checkpoint>,
    is_closing: bool,
}

/// What a checkpoint writes next.
#[derive(Clone, Copy)]
enum Checkpoint {
    Topics(TopicId),
    /// The replayed letters of the dead-letter topics, from this topic and offset.
    Replayed(TopicId, u64),
    Groups(Bound<GroupId>),
    /// The events that deduplication remembers, by their numbers.
    Seen {
        from: u64,
        end: u64,
    },
}

impl Store {
    /// Ends a turn. Returns when the store next has something to do.
    pub(crate) fn upkeep(&mut self, cx: &mut Context) -> Millis {
        let now = cx.now.steady;
        self.announce_presence(cx);
        let is_due = now >= self.upkeep.next_at;
        if is_due || self.upkeep.is_closing {
            self.upkeep.next_at = Millis(now.0 + INTERVAL_MS);
            self.upkeep.saving = self.upkeep.unsaved.len();
            self.log.maintain(cx.now.unix_ms);
            self.dedup.iter_mut().for_each(|dedup| dedup.expire(cx.now));
        }
        self.retain(is_due, cx);
        // Without room, the rest waits for the job that makes some, or for the next interval.
        let has_more = self.save_progress().is_ok()
            && self.checkpoint().is_ok()
            && (self.upkeep.saving > 0 || self.upkeep.checkpoint.is_some());
        self.sync(now);

        if has_more || !self.catalog.dirty.is_empty() {
            return now;
        }
        let deadlines = [self.upkeep.sync_at, self.timers.first().map(|(at, _)| *at)];
        deadlines.into_iter().flatten().fold(self.upkeep.next_at, Millis::min)
    }

    fn sync(&mut self, now: Millis) {
        let is_clean =
            self.log.synced() == self.log.tail().position || self.log.failure().is_some();
        let may_wait = self.awaiting_sync.is_empty() && !self.upkeep.is_closing;
        match self.broker.config.sync_interval_ms.filter(|_| may_wait) {
            _ if is_clean => self.upkeep.sync_at = None,
            Some(interval_ms) => {
                if *self.upkeep.sync_at.get_or_insert(Millis(now.0 + interval_ms)) <= now {
                    self.upkeep.sync_at = Some(Millis(now.0 + interval_ms));
                    self.log.request_sync();
                }
            }
            None => {
                self.upkeep.sync_at = None;
                self.log.request_sync();
            }
        }
    }

    fn save_progress(&mut self) -> Result<(), NoRoom> {
        for _ in 0..self.upkeep.saving.min(SLICE) {
            if let Some(tracked) = self.catalog.groups.get_mut(&self.upkeep.unsaved[0]) {
                self.log.append_records(&[Record::Progress(tracked.group.progress())])?;
                (tracked.unsaved, tracked.group.changed) = (false, false);
            }
            self.upkeep.unsaved.pop_front();
            self.upkeep.saving -= 1;
        }
        Ok(())
    }

    fn checkpoint(&mut self) -> Result<(), NoRoom> {
        if self.upkeep.checkpoint.is_none()
            && !self.upkeep.is_closing
            && self.log.begin_checkpoint()
        {
            self.upkeep.checkpoint = Some(Checkpoint::Topics(0));
        }
        let mut written = 0;
        while let Some(stage) = self.upkeep.checkpoint.filter(|_| written < SLICE) {
            let (records, next) = self.checkpoint_slice(stage);
            if !records.is_empty() {
                self.log.append_records(&records)?;
            }
            written +=
                if matches!(stage, Checkpoint::Seen { .. }) { SLICE / 8 } else { records.len() };
            self.upkeep.checkpoint = next;
            if next.is_none() {
                self.log.end_checkpoint();
            }
        }
        Ok(())
    }

    fn checkpoint_slice(&self, stage: Checkpoint) -> (Vec<Record>, Option<Checkpoint>) {
        let catalog = &self.catalog;
        let then = |next| (Vec::new(), Some(next));
        match stage {
            Checkpoint::Topics(from) if from == catalog.topics.len() => {
                then(Checkpoint::Replayed(0, 0))
            }
            Checkpoint::Topics(from) => {
                let end = catalog.topics.len().min(from + SLICE / 8);
                (
                    (from..end).map(|id| Record::Topic(catalog.topic_record(id))).collect(),
                    Some(Checkpoint::Topics(end)),
                )
            }
            Checkpoint::Replayed(topic, from) => {
                let Some((&id, replayed)) = catalog.replayed.range(topic..).next() else {
                    return then(Checkpoint::Groups(Bound::Unbounded));
                };
                let spans = replayed.overlapping(from..=u64::MAX).take(SLICE);
                let spans: Vec<_> =
                    spans.map(|span| Span { first: *span.start(), last: *span.end() }).collect();
                let Some(last) = spans.last() else { return then(Checkpoint::Replayed(id + 1, 0)) };
                let next = Checkpoint::Replayed(id, last.last + 1);
                (
                    vec![Record::Topic(record::Topic {
                        replayed: spans,
                        ..catalog.topic_record(id)
                    })],
                    Some(next),
                )
            }
            Checkpoint::Groups(after) => {
                match catalog.groups.range((after, Bound::Unbounded)).next() {
                    Some((&id, _)) => {
                        (group_records(catalog, id), Some(Checkpoint::Groups(Bound::Excluded(id))))
                    }
                    None => then(Checkpoint::Seen {
                        from: 0,
                        end: self.dedup.as_ref().map_or(0, |dedup| dedup.end()),
                    }),
                }
            }
            Checkpoint::Seen { from, end } => {
                match self.dedup.as_ref().and_then(|dedup| dedup.slice(from, end, SLICE)) {
                    Some((seen, from)) => {
                        (vec![Record::Seen(seen)], Some(Checkpoint::Seen { from, end }))
                    }
                    None => (Vec::new(), None),
                }
            }
        }
    }

    fn retain(&mut self, is_due: bool, cx: &mut Context) {
        if self.log.end_trim() {
            let Catalog { groups, dirty, .. } = &mut self.catalog;
            for (id, tracked) in groups {
                if tracked.group.release_retired() && !std::mem::replace(&mut tracked.dirty, true) {
                    dirty.push_back(*id);
                }
            }
        }
        if !self.log.is_trimming() {
            // They go before the next trim, so that a busy retention cannot keep them waiting.
            let writes = std::mem::take(&mut self.awaiting_trim);
            self.retry(writes, cx);
        } else if is_due && self.log.is_disk_full() {
            for (_, to) in self.awaiting_trim.drain(..) {
                cx.answer(
                    to,
                    Err(Refusal::for_no_room(NoRoom::DiskFull).expect("a full disk refuses")),
                );
            }
        }
        if is_due && !self.upkeep.is_closing {
            let letters_since_ms = cx.now.unix_ms.saturating_sub(self.broker.config.retention_ms);
            self.log.begin_trim(cx.now.unix_ms, || needs(&self.catalog, letters_since_ms));
        }
    }

    /// Has everything saved, synced and stamped as soon as possible.
    pub(crate) fn close(&mut self) {
        self.upkeep.is_closing = true;
    }

    pub(crate) fn is_closed(&self) -> bool {
        let is_saved = self.upkeep.unsaved.is_empty()
            && self.catalog.dirty.is_empty()
            && self.awaiting_room.is_empty();
        let is_synced = self.log.synced() == self.log.tail().position;
        self.has_failed() || (is_synced && (is_saved || self.is_disk_full()))
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.log.failure().is_some()
    }

    pub(crate) fn is_disk_full(&self) -> bool {
        self.log.is_disk_full()
    }

    pub(crate) fn subscriptions(&self) -> usize {
        self.catalog.subscriptions
    }
}

fn group_records(catalog: &Catalog, id: GroupId) -> Vec<Record> {
    let group = &catalog.groups[&id].group;
    let members = group.members().map(|(_, member)| {
        Record::Joined(Joined {
            group: id.0,
            client: member.client.key().to_string(),
            subscription: member.subscription,
        })
    });
    [Record::Group(group.definition.clone()), Record::Progress(group.progress())]
        .into_iter()
        .chain(members)
        .collect()
}

/// Whatever a group has not settled, and the dead letters that are recent and not replayed.
fn needs(catalog: &Catalog, letters_since_ms: u64) -> Needs {
    let mut needs = Needs::default();
    catalog.groups.values().for_each(|tracked| tracked.group.add_needs(&mut needs));
    for (&topic, replayed) in &catalog.replayed {
        for gap in replayed.gaps(&(1..=u64::MAX)) {
            needs.keep(
                catalog.name_of(topic).key(),
                Offset(*gap.start())..=Offset(*gap.end()),
                letters_since_ms,
            );
        }
    }
    needs
}
