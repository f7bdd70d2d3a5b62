//! What a store does by itself at the end of each turn: a slice of each kind of background work.

use super::Store;
use super::maintenance::{CheckpointSource, RetentionSource};
use super::removal::Remover;
use super::write_queue::WaitFor;
use crate::message::Context;
use crate::{Millis, Step, log_errors};

impl Store {
    /// Ends a turn with a slice of maintenance. Returns when the store next has something to do.
    pub(crate) fn maintain(&mut self, cx: &mut Context) -> Millis {
        let is_preparing = self.step_preparation(cx);
        self.step_long_append(cx);
        let due = if self.frozen_by().is_some() { None } else { Some(self.maintain_parts(cx)) };
        due.filter(|_| self.long_append.is_none() && !is_preparing).unwrap_or(cx.now.steady)
    }

    fn maintain_parts(&mut self, cx: &mut Context) -> Millis {
        let now = cx.now.steady;
        self.release_synced(cx);
        self.log.end_turn();
        self.control.end_turn();
        self.subscriptions.end_turn(cx);
        // Without room for the records, the next turn tries again.
        let _ = self.controller().set_clock(cx);
        self.subscriptions.clients_mut().announce_presence(cx);
        if self.set.broker.has_delivery_lease(now) {
            self.subscriptions.clients_mut().wake_awaiting_lease(cx);
        }
        let mut has_more = self.lites.step(&mut self.topics, &mut self.log, cx) == Step::More;
        let is_due = now >= self.maintenance.next_at();
        if is_due || self.log.is_closing() {
            self.begin_interval(cx);
        }
        has_more |= self.step_topics(is_due, cx);
        self.pass_on_definitions(cx);
        has_more |= self.wills.step(&mut self.log, cx) == Step::More;
        self.memory_definitions.save(&mut self.log, cx);
        self.mirrors.announce_changes(&self.topics, cx);
        has_more |= self.dedup.expire(is_due, cx.now, self.log.wal().corrections(), &cx.stats)
            == Step::More;
        has_more |= self.feeds.expire(is_due, &self.set, &self.topics, self.log.wal_mut(), cx);
        has_more |= self.step_retention(is_due, cx);
        has_more |= self.step_backlogs(is_due, cx);

        let Self { log, topics, subscriptions, feeds, mirrors, dedup, maintenance, .. } = self;
        let (snapshots, dedup) = (feeds.snapshots(), &*dedup);
        let memory_definitions = &self.memory_definitions;
        let source = CheckpointSource {
            topics,
            subscriptions,
            snapshots,
            mirrors,
            dedup,
            publishers: &self.publishers,
            memory_definitions,
            wills: &self.wills,
        };
        has_more |= maintenance.write_slice(source, log, &cx.stats);
        let sync_at = log.sync_if_due(now);

        if has_more
            || log.has_synced_actions()
            || subscriptions.has_work()
            || self.control.has_work()
        {
            return now;
        }
        let deadlines = [sync_at, self.lites.deadline(), subscriptions.groups().deadline()];
        deadlines.into_iter().flatten().fold(maintenance.next_at(), Millis::min)
    }

    fn begin_interval(&mut self, cx: &mut Context) {
        self.maintenance.begin_interval(cx.now.steady, self.subscriptions.groups());
        self.log.wal_mut().maintain(cx.now.unix_ms);
        let interval_ms = self.set.config.lite_save_interval_ms;
        self.lites.begin_interval(interval_ms, self.log.is_closing(), cx.now.steady);
        self.publishers.expire(cx.now.steady, &cx.stats);
        self.retry_writes(WaitFor::Maintenance, cx);
        self.feeds.announce_tail(self.log.wal().tail(), cx);
    }

    /// Stores what has changed about the topics, and removes unused ones. Returns whether more is due.
    fn step_topics(&mut self, is_due: bool, cx: &Context) -> bool {
        let Self { log, topics, subscriptions, feeds, dedup, mirrors, lites, .. } = self;
        // Without room, these wait for the job that makes some, or for the next interval.
        let _ = topics.record_new(log.wal_mut());
        let has_more = lites.save(topics, log, &cx.stats) == Ok(Step::More);
        let (snapshots, may_remove) = (feeds.snapshots_mut(), !log.is_closing());
        let mut remover = Remover { topics, subscriptions, snapshots, dedup, mirrors, lites };
        has_more | (may_remove && remover.step(is_due, log.wal_mut(), cx) == Step::More)
    }

    /// Counts the backlogs, and lists the topics that refuse publishes. Returns whether more is due.
    fn step_backlogs(&mut self, is_due: bool, cx: &Context) -> bool {
        let Self { log, topics, subscriptions, refusing, maintenance, set, .. } = self;
        let (wal, stats, budget) = (log.wal(), &*cx.stats, &mut refusing.budget);
        let has_more = (is_due || budget.is_count_due(wal.appended_bytes(), set)) && {
            let slice = maintenance.slice(wal, stats);
            budget.count(subscriptions, topics, set, wal.appended_bytes(), slice, stats)
                == Step::More
        };
        refusing.update_list(is_due, subscriptions.statuses(topics), topics, wal, stats);
        has_more
    }

    /// Returns whether more steps are due.
    fn step_retention(&mut self, is_due: bool, cx: &mut Context) -> bool {
        let report = self.log.wal_mut().end_compaction();
        if let Some(report) = &report {
            cx.stats.dead_letters_evicted.add(report.evicted_dead_letters);
            let backlogs = report.largest_backlogs.iter();
            let kept = backlogs.filter_map(|(key, bytes)| Some((self.topics.find(key)?, *bytes)));
            let groups = self.subscriptions.statuses(&self.topics);
            self.refusing.budget.on_compacted(kept, groups, &cx.stats);
            if report.has_retired {
                self.subscriptions.groups_mut().unload_retired();
            }
        }
        if self.log.wal().is_in_memory() && (is_due || report.is_some()) {
            self.retry_writes(WaitFor::Room, cx);
        }
        if !self.log.wal().is_compacting() {
            // These go before the next compaction, so that busy retention cannot starve them.
            self.retry_writes(WaitFor::Compaction, cx);
        } else if is_due
            && let Some(error) =
                self.log.wal().allocation_error().and_then(log_errors::for_append_error)
        {
            for (_, to) in self.writes.take(WaitFor::Compaction) {
                cx.answer(to, Err(error.clone()));
            }
        }
        let Self { log, topics, subscriptions, feeds, maintenance, .. } = self;
        if (is_due || log.wal().is_over_budget()) && !log.is_closing() {
            maintenance.plan_compaction(log.wal_mut(), cx.now.unix_ms);
        }
        let (cache, groups) = (feeds.snapshots().cache(), subscriptions.statuses(topics));
        let source = RetentionSource { cache, topics, groups };
        maintenance.step_retention(&source, log.wal_mut(), cx.now.unix_ms, &cx.stats)
    }
}
