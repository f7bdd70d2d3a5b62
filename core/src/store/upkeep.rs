//! What a store does unasked: syncs, saves progress, expiry, checkpoints and retention. Each comes
//! in slices, so that none holds up the shard.

use std::collections::VecDeque;

use millrace_wal::NoRoom;
use millrace_wal::record::{self, Record};

use super::checkpoint::Checkpoint;
use super::retain::Survey;
use super::{Setback, Store};
use crate::Millis;
use crate::group::GroupId;
use crate::message::Context;

/// Also the longest that an ack stays unrecorded.
const INTERVAL_MS: u64 = 100;

/// How many topics, groups or remembered events are written in one turn.
pub(super) const SLICE: usize = 512;

#[derive(Default)]
pub(super) struct Upkeep {
    next_at: Millis,
    /// When publishes that were answered without a sync get one.
    sync_at: Option<Millis>,
    /// Groups whose progress has changed since it was saved.
    pub(super) unsaved: VecDeque<GroupId>,
    /// How many of those are due.
    saving: usize,
    pub(super) checkpoint: Option<Checkpoint>,
    pub(super) survey: Option<Survey>,
    /// The cache had more to drop than one turn allows.
    is_expiring: bool,
    pub(super) is_closing: bool,
}

impl Store {
    /// Ends a turn. Returns when the store next has something to do.
    pub(crate) fn upkeep(&mut self, cx: &mut Context) -> Millis {
        let now = cx.now.steady;
        // Without room to store what that changes, the next turn tries again.
        let _ = self.follow_clock(cx);
        self.announce_presence(cx);
        self.announce_mirrors(cx);
        self.resume_under_mandate(cx);
        if self.lites.deadline().is_some() {
            self.end_lite_polls(cx);
        }
        let is_due = now >= self.upkeep.next_at;
        if is_due || self.upkeep.is_closing {
            self.upkeep.next_at = Millis(now.0 + INTERVAL_MS);
            self.upkeep.saving = self.upkeep.unsaved.len();
            self.log.maintain(cx.now.unix_ms);
            // Without room they stay unsaved, for the next interval.
            let _ = self.save_lites(now);
            self.dedup.iter_mut().for_each(|dedup| dedup.expire(cx.now, self.log.corrections()));
            let writes = std::mem::take(&mut self.awaiting_upkeep);
            self.retry(writes, cx);
            self.watchers.tell_tail(self.id, self.log.tail(), cx);
        }
        let now_ms = (is_due || self.upkeep.is_expiring).then_some(cx.now.unix_ms);
        self.upkeep.is_expiring =
            self.cache.expire(&self.broker, now_ms, self.log.whole_from(), &cx.stats);
        self.upkeep.is_expiring |= self.drop_snapshots(cx);
        self.retain(is_due, cx);
        // Without room, the rest waits for the job that makes some, or for the next interval.
        let has_more = self.save_progress().is_ok()
            && self.checkpoint().is_ok()
            && (self.upkeep.saving > 0 || self.upkeep.checkpoint.is_some());
        self.sync(now);

        if has_more
            || self.upkeep.is_expiring
            || self.upkeep.survey.is_some()
            || !self.catalog.dirty.is_empty()
        {
            return now;
        }
        let deadlines = [self.upkeep.sync_at, self.lites.deadline(), self.timers.deadline()];
        deadlines.into_iter().flatten().fold(self.upkeep.next_at, Millis::min)
    }

    /// A group whose start time the log has reached must not wait for it again when the clock is
    /// set back, so that time goes back too. It is stored first, since a crash may come between.
    fn follow_clock(&mut self, cx: &mut Context) -> Result<(), Setback> {
        let now_ms = cx.now.unix_ms;
        if self.log.is_ahead_of(now_ms) {
            let reached = now_ms + 1..=self.log.time_ms();
            let groups = self.catalog.groups.values().filter(|tracked| tracked.seat.is_direct());
            let started: Vec<_> = groups
                .map(|tracked| &tracked.group.definition)
                .filter(|definition| reached.contains(&definition.not_before_ms))
                .map(|definition| record::Group { not_before_ms: now_ms, ..definition.clone() })
                .collect();
            for definition in started {
                self.commit(vec![Record::Group(definition)], cx)?;
            }
        }
        self.log.set_clock(now_ms);
        Ok(())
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

    /// Has everything saved, synced and stamped as soon as possible.
    pub(crate) fn close(&mut self) {
        self.upkeep.is_closing = true;
        self.log.close();
    }

    pub(crate) fn is_closed(&self) -> bool {
        let is_saved = self.upkeep.unsaved.is_empty()
            && self.lites.is_saved()
            && self.catalog.dirty.is_empty()
            && self.awaiting_room.is_empty();
        self.has_failed() || (self.log.is_closed() && (is_saved || self.log.shortage().is_some()))
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.log.failure().is_some()
    }

    pub(crate) fn is_disk_full(&self) -> bool {
        self.log.shortage() == Some(NoRoom::DiskFull)
    }

    pub(crate) fn subjects(&self) -> usize {
        self.cache.subjects()
    }

    pub(crate) fn memberships(&self) -> usize {
        self.catalog.memberships
    }

    pub(crate) fn subscriptions(&self) -> usize {
        self.catalog.subscriptions
    }
}
