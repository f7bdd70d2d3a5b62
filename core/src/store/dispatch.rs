//! Drives the groups: ends their timeouts, reads what they want, and wakes their consumers.

use millrace_wal::{Query, StoredEvent};

use super::catalog::{Reading, Tracked};
use super::{Reader, Store};
use crate::group::{GroupId, READ_EVENTS_MAX, Want};
use crate::message::{Context, Notice};
use crate::{ApiError, Millis, Name};

/// How many times a group is stepped in one call, for all groups together.
const STEPS_MAX: usize = 1024;
const READ_BYTES_MAX: usize = 1 << 20;
/// A group with a filter reads at least this many, however few it has room for.
const SIFT_EVENTS: usize = 32;
const FAILED_READ_RETRY_MS: u64 = 5000;

/// How soon to try again to write a dead letter or an expiry, when the log had no room.
const WRITE_RETRY_MS: u64 = 10;

/// After a pause, clients get this long to show that it was not they who were idle.
const RESUME_GRACE_MS: u64 = 60_000;

impl Store {
    pub(crate) fn dispatch(&mut self, cx: &mut Context) {
        self.report_answers(cx);
        self.end_attempts(cx);
        for _ in 0..STEPS_MAX {
            if let Some(id) = self.timers.pop_due(cx.now.steady) {
                self.catalog.mark_dirty(id).expect("a timer goes with its group").timer = None;
            }
            let Some(id) = self.catalog.dirty.pop_front() else { return };
            self.step(id, cx);
        }
    }

    fn step(&mut self, id: GroupId, cx: &mut Context) {
        if self.catalog.groups.get(&id).is_some_and(|tracked| tracked.review_at <= cx.now.steady) {
            self.review(id, cx);
        }
        let Some(tracked) = self.catalog.groups.get_mut(&id) else { return };
        tracked.dirty = false;
        tracked.rouse(&mut self.catalog.topics);
        while let Some(client) = tracked.group.due(cx.now.steady) {
            let client = client.and_then(|name| self.catalog.clients.get_mut(name));
            tracked.group.handle_timeout(client.map(|it| &mut it.leases), cx.now.steady);
        }
        let may_act = tracked.seat.is_forwarding() || self.broker.has_delivery_lease(cx.now.steady);
        let letters_wait = match may_act {
            true => self.write_dead_letters(id, cx).is_err(),
            false => tracked.group.doomed().next().is_some(),
        };

        let tracked = self.catalog.groups.get_mut(&id).expect("writing letters removes no group");
        let extent = self.catalog.topics[tracked.seat.topic].extent;
        tracked.group.assign(extent, cx.now, &cx.stats);
        if matches!(tracked.reading, Reading::Failed { retry_at, .. } if retry_at <= cx.now.steady)
        {
            tracked.reading = Reading::No;
        }
        if let Some(want) =
            tracked.group.wants(extent).filter(|_| matches!(tracked.reading, Reading::No))
        {
            let query = query_for(tracked, want);
            let found = self.read(query, Reader::Group(id, want));
            let tracked = self.catalog.groups.get_mut(&id).expect("reading removes no group");
            match found {
                Some((_, events)) => {
                    tracked.group.supply(want, events, extent, &cx.stats);
                    tracked.group.assign(extent, cx.now, &cx.stats);
                    if tracked.group.wants(extent).is_some()
                        || tracked.group.doomed().next().is_some()
                    {
                        self.catalog.mark_dirty(id);
                    }
                }
                None => tracked.reading = Reading::FromDisk(Vec::new()),
            }
        }
        self.conclude(id, letters_wait, cx);
        self.catalog.let_doze(id);
    }

    pub(super) fn on_group_read(
        &mut self,
        id: GroupId,
        want: Want,
        found: Result<Vec<StoredEvent>, ApiError>,
        cx: &mut Context,
    ) {
        let Some(tracked) = self.catalog.groups.get_mut(&id) else { return };
        let Reading::FromDisk(fetches) = std::mem::replace(&mut tracked.reading, Reading::No)
        else {
            panic!("a group has one read at a time");
        };
        match found {
            // Retention has replaced the file meanwhile, so the step below asks again.
            Ok(events) if events.iter().any(StoredEvent::is_retired) => {}
            Ok(events) => tracked.group.supply(
                want,
                events,
                self.catalog.topics[tracked.seat.topic].extent,
                &cx.stats,
            ),
            Err(refusal) => {
                tracked.reading = Reading::Failed {
                    refusal,
                    retry_at: cx.now.steady.after(FAILED_READ_RETRY_MS),
                };
                for client in tracked
                    .group
                    .members()
                    .map(|(_, member)| member.client.clone())
                    .collect::<Vec<_>>()
                {
                    self.wake(&client, cx);
                }
            }
        }
        self.step(id, cx);
        fetches.iter().for_each(|fetch| self.resume_fetch(fetch, cx));
    }

    /// Passes on what a step has changed: to consumers, the timers, the gauge and the next save.
    fn conclude(&mut self, id: GroupId, letters_wait: bool, cx: &mut Context) {
        let tracked = self.catalog.groups.get_mut(&id).expect("the group was just stepped");
        let (gauge, pending) = match tracked.seat.is_forwarding() {
            true => (
                &cx.stats.forward_lag,
                tracked.group.unsettled(self.catalog.topics[tracked.seat.topic].extent) as usize,
            ),
            false => (&cx.stats.pending, tracked.group.pending()),
        };
        gauge.add(pending.wrapping_sub(std::mem::replace(&mut tracked.reported_pending, pending)));
        if let Some((tenant, reported)) = &mut tracked.tenant {
            let bytes = tracked.group.backlog_bytes(self.catalog.topics[tracked.seat.topic].extent);
            tenant.backlog_bytes.add(bytes.wrapping_sub(std::mem::replace(reported, bytes)));
        }
        if tracked.group.changed && !std::mem::replace(&mut tracked.unsaved, true) {
            self.upkeep.unsaved.push_back(id);
        }
        self.custody.note_change(tracked);

        let read_retry = match tracked.reading {
            Reading::Failed { retry_at, .. } => Some(retry_at),
            Reading::No | Reading::FromDisk(_) => None,
        };
        let write_retry = letters_wait.then(|| cx.now.steady.after(WRITE_RETRY_MS));
        let deadlines = [tracked.group.deadline(), read_retry, write_retry];
        let deadline = deadlines.into_iter().flatten().fold(tracked.review_at, Millis::min);
        self.timers.set_no_later_than(deadline, id, &mut tracked.timer);

        self.catalog.ended.extend(tracked.group.take_ended());
        let seat = tracked.seat;
        for member in tracked.group.take_woken() {
            let name = self.catalog.groups[&id].group.member(member).client.clone();
            let client = self.catalog.clients.get_mut(&name).expect("a member's client exists");
            let membership =
                client.memberships.get_mut(&seat).expect("a member has its membership");
            if !std::mem::replace(&mut membership.ready, true) {
                client.ready.push_back(seat);
            }
            self.wake(&name, cx);
        }
        self.end_attempts(cx);
    }

    pub(super) fn wake(&mut self, client: &Name, cx: &mut Context) {
        let client = self.catalog.clients.get_mut(client).expect("a member's client exists");
        if client.leases.has_suspect() {
            return;
        }
        for (consumer, is_waiting) in &mut client.consumers {
            if std::mem::take(is_waiting) {
                cx.notify(consumer.shard, Notice::Ready(consumer.id, self.id));
            }
        }
    }

    /// Takes silent members out of the rotation, and removes what has been idle too long.
    fn review(&mut self, id: GroupId, cx: &mut Context) {
        let now = cx.now.steady;
        let tracked = self.catalog.groups.get_mut(&id).expect("the group is being stepped");
        // A child goes with its parent.
        let idle_ms =
            if tracked.seat.is_direct() { self.broker.config.idle_expiry_ms } else { u64::MAX };
        let ack_timeout_ms = tracked.group.limits.ack_timeout_ms;
        let spared_until = cx.resumed_at.after(idle_ms.min(RESUME_GRACE_MS));
        let idle_after = |active_at: Millis| active_at.after(idle_ms).max(spared_until);
        let mut group_idle_at = idle_after(tracked.emptied_at);
        let (mut review_at, mut silent, mut idle) = (Millis(u64::MAX), Vec::new(), Vec::new());
        for (member_id, member) in tracked.group.members() {
            let client =
                self.catalog.clients.get_mut(&member.client).expect("a member's client exists");
            let active_at = if client.consumers.is_empty() { client.active_at } else { now };
            let (silent_at, idle_at) = (active_at.after(ack_timeout_ms), idle_after(active_at));
            if member.is_live() && silent_at <= now {
                client.dormant.push(tracked.seat);
                silent.push(member_id);
            } else if member.is_live() {
                review_at = review_at.min(silent_at);
            }
            if idle_at <= now {
                idle.push(member.client.clone());
            } else {
                review_at = review_at.min(idle_at);
            }
            group_idle_at = group_idle_at.max(idle_at);
        }
        silent.into_iter().for_each(|member| _ = tracked.group.set_live(member, false));
        // Members fall silent one by one, and each review walks over all of them.
        let soonest = now.after(ack_timeout_ms.min(idle_ms) / 16);
        tracked.review_at =
            review_at.min(group_idle_at.max(soonest)).max(soonest).max(now.after(1));

        let tracked = &self.catalog.groups[&id];
        let (topic, group) = (tracked.group.topic.clone(), tracked.group.definition.name.clone());
        let is_idle = group_idle_at <= now || (!tracked.group.is_pool() && !idle.is_empty());
        let records = match is_idle {
            true => self.disbanding(tracked),
            false => {
                idle.iter().flat_map(|client| self.leaving(tracked, client)).collect::<Vec<_>>()
            }
        };
        if records.is_empty() {
            return;
        }
        if self.commit(records, cx).is_ok() {
            tracing::warn!(?topic, ?group, clients = ?idle, "removed for being idle past millrace.subscription.idle.expiry");
            cx.stats.subscriptions_expired.add(idle.len().max(1));
        } else if let Some(tracked) = self.catalog.groups.get_mut(&id) {
            tracked.review_at = now.after(WRITE_RETRY_MS);
        }
    }
}

fn query_for(tracked: &Tracked, want: Want) -> Query {
    let group = &tracked.group;
    let query = |topic: &Name, from| Query {
        topic: topic.key().clone(),
        from,
        not_before_ms: 0,
        hint: Default::default(),
        events_max: READ_EVENTS_MAX,
        bytes_max: READ_BYTES_MAX,
    };
    match want {
        Want::Next { from, count, hint } => Query {
            not_before_ms: group.definition.not_before_ms,
            hint,
            events_max: if group.is_selective() { count.max(SIFT_EVENTS) } else { count },
            ..query(&group.topic, from)
        },
        Want::Again { offset, letter: None } => query(&group.topic, offset),
        Want::Again { letter: Some(letter), .. } => query(&group.topic.dead_letters(), letter),
    }
}
