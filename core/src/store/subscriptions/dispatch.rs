//! The phases of a group's *step*: check its members, handle its timeouts, and then assign events,
//! read more and wake the consumers that have something to fetch.
//!
//! Between the phases, the store writes what they call for: the removal of idle members, and dead
//! letters.

use millrace_wal::{Position, ReadRequest, StoredEvent};

use super::clients::ClientTable;
use super::entry::{DiskRead, GroupEntry};
use super::groups::GroupTable;
use crate::group::{Group, GroupId, GroupRead, READ_EVENTS_MAX};
use crate::message::{Context, Fetch};
use crate::store::commit_log::{CommitLog, Reader};
use crate::store::topics::TopicCatalog;
use crate::{ApiError, LogSet, Millis, Name};

const READ_BYTES_MAX: usize = 1 << 20;
/// A group that may skip events reads at least this many, however few it has room for.
const SELECTIVE_READ_EVENTS_MIN: usize = 32;
const FAILED_READ_RETRY_MS: u64 = 5000;

/// How soon to try again to write a dead letter or a removal, when the log had no room.
pub(crate) const WRITE_RETRY_MS: u64 = 10;

/// After the shard's thread was paused, every client looks idle, so none expires for this long.
const RESUME_GRACE_MS: u64 = 60_000;

/// What has been idle for longer than `subscription.idle.expiry`.
pub(crate) struct IdleMembers {
    pub(crate) clients: Vec<Name>,
    /// The whole group is to be removed.
    pub(crate) is_group_idle: bool,
}

pub(crate) struct Dispatcher<'a> {
    pub(super) groups: &'a mut GroupTable,
    pub(super) clients: &'a mut ClientTable,
    pub(super) topics: &'a TopicCatalog,
    pub(super) set: &'a LogSet,
}

impl Dispatcher<'_> {
    /// When a check is due, takes silent members out of the rotation and returns the idle ones.
    pub(crate) fn check_members(&mut self, id: GroupId, cx: &Context) -> Option<IdleMembers> {
        let now = cx.now.steady;
        let entry = self.groups.get_mut(id).filter(|entry| entry.check_members_at() <= now)?;
        // A per-topic group is removed only with its pattern group.
        let idle_ms =
            if entry.key().is_direct() { self.set.config.idle_expiry_ms } else { u64::MAX };
        let ack_timeout_ms = entry.group().limits().ack_timeout_ms;
        let grace_until = cx.resumed_at.after(idle_ms.min(RESUME_GRACE_MS));
        let idle_after = |active_at: Millis| active_at.after(idle_ms).max(grace_until);
        let mut group_idle_at = idle_after(entry.emptied_at());
        let (mut next_at, mut silent, mut idle) = (Millis(u64::MAX), Vec::new(), Vec::new());
        for (member_id, member) in entry.group().members() {
            let client = self.clients.of_member(member.client());
            let active_at = client.active_at(now);
            let (silent_at, idle_at) = (active_at.after(ack_timeout_ms), idle_after(active_at));
            if member.is_live() && silent_at <= now {
                client.mark_inactive(entry.key());
                silent.push(member_id);
            } else if member.is_live() {
                next_at = next_at.min(silent_at);
            }
            if idle_at <= now {
                idle.push(member.client().clone());
            } else {
                next_at = next_at.min(idle_at);
            }
            group_idle_at = group_idle_at.max(idle_at);
        }
        for member in silent {
            entry.group_mut().scheduler_mut().set_live(member, false);
        }
        // Members fall silent one by one and each check walks over all of them, so checks are spaced.
        let soonest = now.after((ack_timeout_ms.min(idle_ms) / 16).max(1));
        entry.set_check_members_at(next_at.min(group_idle_at).max(soonest));

        let is_group_idle =
            group_idle_at <= now || (!entry.group().is_queue_group() && !idle.is_empty());
        (is_group_idle || !idle.is_empty()).then_some(IdleMembers { clients: idle, is_group_idle })
    }

    /// Ends the leases and delays that are due. Returns the group's entry, unless it is gone.
    pub(crate) fn handle_timeouts(&mut self, id: GroupId, now: Millis) -> Option<&GroupEntry> {
        let entry = self.groups.begin_step(id, self.topics)?;
        let scheduler = entry.group_mut().scheduler_mut();
        while let Some((offset, client)) = scheduler.first_due(now) {
            let client = client.and_then(|name| self.clients.get_mut(name));
            scheduler.on_timeout(offset, client.map(|client| client.leases_mut()), now);
        }
        Some(entry)
    }

    /// Assigns events, reads more, and ends the step. With `must_retry`, dead letters are still due.
    pub(crate) fn deliver(
        &mut self,
        id: GroupId,
        must_retry: bool,
        log: &mut CommitLog,
        cx: &mut Context,
    ) {
        let now = cx.now.steady;
        let entry = self.groups.get_mut(id).expect("the group is being stepped");
        let extent = self.topics.extent(entry.key().topic);
        entry.group_mut().assign(extent, cx.now, &cx.stats);
        if matches!(entry.disk_read(), DiskRead::Failed { retry_at, .. } if *retry_at <= now) {
            *entry.disk_read_mut() = DiskRead::Idle;
        }
        if let DiskRead::Idle = entry.disk_read()
            && let Some(read) = entry.group().next_read(extent)
        {
            match log.read(query_for(entry.group(), read), read, |read| Reader::Group(id, read)) {
                Some((read, events)) => {
                    let group = entry.group_mut();
                    group.on_read(read, events, extent, &cx.stats);
                    group.assign(extent, cx.now, &cx.stats);
                    if group.next_read(extent).is_some() || group.scheduler().has_due_dead_letters()
                    {
                        self.groups.mark_dirty(id, self.topics);
                    }
                }
                None => *entry.disk_read_mut() = DiskRead::InProgress(Vec::new()),
            }
        }

        let retry_at = must_retry.then(|| now.after(WRITE_RETRY_MS));
        let entry = self.groups.end_step(id, retry_at, self.topics, &cx.stats);
        let (key, scheduler) = (entry.key(), entry.group_mut().scheduler_mut());
        self.clients.add_ended_attempts(scheduler.take_ended());
        for member in scheduler.take_woken() {
            let client = self.clients.of_member(scheduler.members()[member].client());
            client.mark_ready(key);
            client.wake(log.id(), cx);
        }
        self.clients.end_attempts(cx);
    }

    /// Takes in a read from the disk. Returns the fetches that waited for it, which the caller
    /// answers after a step.
    pub(crate) fn on_read(
        &mut self,
        id: GroupId,
        read: GroupRead,
        found: Result<Vec<StoredEvent>, ApiError>,
        cx: &mut Context,
    ) -> Vec<Fetch> {
        let Some(entry) = self.groups.get_mut(id) else { return Vec::new() };
        let DiskRead::InProgress(fetches) = std::mem::take(entry.disk_read_mut()) else {
            panic!("a group has one read at a time");
        };
        match found {
            // Retention has replaced the file meanwhile, so the next step reads again.
            Ok(events) if events.iter().any(StoredEvent::is_retired) => {}
            Ok(events) => {
                let extent = self.topics.extent(entry.key().topic);
                entry.group_mut().on_read(read, events, extent, &cx.stats);
            }
            Err(error) => {
                let retry_at = cx.now.steady.after(FAILED_READ_RETRY_MS);
                *entry.disk_read_mut() = DiskRead::Failed { error, retry_at };
                let log = self.clients.log();
                for (_, member) in entry.group().members() {
                    self.clients.of_member(member.client()).wake(log, cx);
                }
            }
        }
        fetches
    }
}

fn query_for(group: &Group, read: GroupRead) -> ReadRequest {
    let query = |topic: &Name, from| ReadRequest {
        topic: topic.key().clone(),
        from,
        not_before_ms: 0,
        hint: Position::default(),
        events_max: READ_EVENTS_MAX,
        bytes_max: READ_BYTES_MAX,
    };
    match read {
        GroupRead::Next { from, count, hint } => {
            let events_min = if group.is_selective() { SELECTIVE_READ_EVENTS_MIN } else { 0 };
            let (not_before_ms, events_max) =
                (group.definition().not_before_ms, count.max(events_min));
            ReadRequest { not_before_ms, hint, events_max, ..query(group.topic(), from) }
        }
        GroupRead::Reload { offset, dead_letter: None } => query(group.topic(), offset),
        GroupRead::Reload { dead_letter: Some(offset), .. } => {
            query(&group.topic().dead_letters(), offset)
        }
    }
}
