//! Runs the groups' tasks, and the phases of a group's *step*: check its members, handle its timeouts,
//! assign events, read more, and wake the consumers that have something to fetch.
//!
//! Between the phases, the store writes what they call for: the removal of idle members, and dead
//! letters. No phase takes more than a slice. A group with more to do is queued again.

use millrace_wal::{Position, ReadRequest, StoredEvent};

use super::client::MembershipKey;
use super::client_tasks::ClientTasks;
use super::clients::ClientTable;
use super::consumers::ConsumerCommands;
use super::entry::{DiskRead, GroupEntry, topic_group_id};
use super::groups::GroupTable;
use super::parked::Matching;
use super::pattern_walks::MEMORY_RETRY_MS;
use super::rotation::after;
use super::tasks::{Priority, Task, Wake};
use super::topic_groups::TopicGroups;
use crate::group::{
    Group, GroupId, GroupRead, MemberId, READ_EVENTS_MAX, READ_EVENTS_MIN, STATE_CHANGE_WORK,
};
use crate::message::Context;
use crate::store::commit_log::{CommitLog, Reader};
use crate::store::topics::{TopicCatalog, TopicId};
use crate::{ApiError, LOOKUP_WORK, Millis, Name, Resource, SLICE_WORK, Slice, Stats, Step};

/// The work of a step that finds nothing to do.
const STEP_WORK: usize = 8 * LOOKUP_WORK;
/// A walk over a topic's groups lets the other lanes have their turn after this much work.
const WALK_WORK: usize = SLICE_WORK / 4;
const READ_BYTES_MAX: usize = 1 << 20;
const FAILED_READ_RETRY_MS: u64 = 5000;

/// How soon to try again to write a dead letter or a removal, when the log had no room.
pub(crate) const WRITE_RETRY_MS: u64 = 10;

pub(crate) struct Dispatcher<'a> {
    pub(super) groups: &'a mut GroupTable,
    pub(super) clients: &'a mut ClientTable,
    pub(super) client_tasks: &'a mut ClientTasks,
    pub(super) topics: &'a TopicCatalog,
}

impl Dispatcher<'_> {
    pub(super) fn topic_groups(&mut self) -> TopicGroups<'_> {
        TopicGroups { groups: self.groups, clients: self.clients, topics: self.topics }
    }

    pub(super) fn consumers(&mut self) -> ConsumerCommands<'_> {
        let Self { groups, clients, client_tasks, topics } = self;
        ConsumerCommands { groups, clients, client_tasks, topics }
    }

    /// Runs tasks until one is a group's step, which is the caller's to take, or the slice is over.
    pub(crate) fn next_step(&mut self, slice: Slice, cx: &mut Context) -> Option<GroupId> {
        while !slice.is_over(&cx.stats) {
            cx.stats.charge(LOOKUP_WORK);
            let own = Slice::of(WALK_WORK, &cx.stats);
            let unfinished = match self.groups.pop_task(cx.now.steady)? {
                Task::Step(id) => {
                    match self.groups.slots.get_mut(id).and_then(|it| it.queued.take()) {
                        Some(_) => return Some(id),
                        None => None,
                    }
                }
                Task::Wake(wake) => self.wake(wake, own, &cx.stats),
                Task::Match(topic) => self.match_events(topic, own, &cx.stats),
                Task::Unload(last) => self.unload_retired(last, own, &cx.stats),
                Task::Discard(entry) => self.discard(entry, own, cx),
            };
            unfinished.into_iter().for_each(|task| self.groups.tasks.push(task));
        }
        None
    }

    fn wake(&mut self, mut wake: Box<Wake>, slice: Slice, stats: &Stats) -> Option<Task> {
        while !slice.is_over(stats) {
            self.groups.wake(wake.groups.next()?, wake.priority);
            stats.charge(4 * LOOKUP_WORK);
        }
        Some(Task::Wake(wake))
    }

    /// Unparks the groups that want one of a topic's new events.
    fn match_events(&mut self, topic: TopicId, slice: Slice, stats: &Stats) -> Option<Task> {
        while !slice.is_over(stats) {
            stats.charge(LOOKUP_WORK);
            let GroupTable { by_topic, patterns, slots, .. } = self.groups;
            let parked = by_topic.get_mut(topic)?.parked.as_mut()?;
            let id = match parked.next_matching() {
                Matching::Done => return None,
                Matching::Unpark(id) => id,
                Matching::LookUp(event) => {
                    let mut candidates = Vec::new();
                    parked.by_filter.gather(event.view().attributes(), &mut candidates);
                    patterns.by_filter.gather(event.view().attributes(), &mut candidates);
                    stats.charge(2 * LOOKUP_WORK + 4 * candidates.len());
                    parked.set_candidates(candidates);
                    continue;
                }
                Matching::Evaluate(subscription, event) => {
                    let Some(entry) = slots.get(subscription).and_then(|it| it.entry.as_ref())
                    else {
                        continue;
                    };
                    let (id, filter) = match &entry.pattern {
                        Some(it) => (
                            topic_group_id(subscription, self.topics.name(topic)),
                            it.indexed_filter.as_ref(),
                        ),
                        None => (subscription, entry.group().filter()),
                    };
                    let is_wanted = parked.groups().contains(&id)
                        && filter.is_none_or(|it| it.matches(|name| event.attribute(name), stats));
                    if !is_wanted {
                        continue;
                    }
                    id
                }
            };
            self.groups.mark_dirty(id, self.topics);
            stats.charge(4 * LOOKUP_WORK);
        }
        Some(Task::Match(topic))
    }

    fn unload_retired(
        &mut self,
        mut last: Option<GroupId>,
        slice: Slice,
        stats: &Stats,
    ) -> Option<Task> {
        while !slice.is_over(stats) {
            let (id, slot) = self.groups.slots.range(after(last)).next()?;
            if slot.entry.as_ref().is_some_and(|entry| entry.group().pending() > 0) {
                self.groups.mark_dirty(id, self.topics)?.group_mut().unload_retired();
            }
            last = Some(id);
            stats.charge(2 * LOOKUP_WORK);
        }
        Some(Task::Unload(last))
    }

    fn discard(
        &mut self,
        mut entry: Box<GroupEntry>,
        slice: Slice,
        cx: &mut Context,
    ) -> Option<Task> {
        if !std::mem::replace(&mut entry.is_discarded, true) {
            entry.update_gauges(None, &cx.stats);
            self.resume_fetches(std::mem::take(&mut entry.disk_read));
            cx.stats.charge(STEP_WORK + LOOKUP_WORK * entry.group().member_count());
        }
        let step = entry.group_mut().discard(slice, &cx.stats);
        self.clients.add_ended_attempts(entry.group_mut().scheduler_mut().take_ended());
        self.clients.wake_unblocked(cx);
        (step == Step::More).then_some(Task::Discard(entry))
    }

    fn resume_fetches(&mut self, read: DiskRead) {
        if let DiskRead::InProgress(_, fetches) = read {
            fetches
                .into_iter()
                .for_each(|(fetch, waits)| self.consumers().queue_fetch(fetch, waits));
        }
    }

    /// Activates a group, brings it up to date, and ends a slice of the leases and delays that are due.
    /// Returns its entry, unless it is gone. [`Self::end_step`] must follow.
    pub(crate) fn begin_step(
        &mut self,
        id: GroupId,
        is_fetched: bool,
        cx: &Context,
    ) -> Option<&GroupEntry> {
        let (now, slice) = (cx.now.steady, Slice::new(&cx.stats));
        self.groups.activate(id, self.topics)?;
        self.topic_groups().refresh(id, is_fetched, now, &cx.stats);
        cx.stats.charge(STEP_WORK);
        let slot = self.groups.slots.known(id);
        slot.queued = None;
        let deleted_through = self.topics.deleted_through(slot.topic);
        let entry = slot.entry_mut();
        entry.group_mut().apply_caps(&self.groups.set.config, self.groups.backlog_share);
        // What a topic had accepted is still forwarded.
        if !entry.source().is_forwarding() {
            entry.group_mut().skip_deleted(deleted_through);
        }
        let scheduler = entry.group_mut().scheduler_mut();
        while let Some((offset, client)) = scheduler.first_due(now)
            && !slice.is_over(&cx.stats)
        {
            let client = client.and_then(|name| self.clients.get_mut(name));
            scheduler.on_timeout(offset, client.map(|client| client.leases_mut()), now);
            cx.stats.charge(3 * STATE_CHANGE_WORK);
        }
        Some(entry)
    }

    /// Assigns a slice of the waiting events, and wakes the members that got some. It waits for the
    /// timeouts that are due, so that retries keep their order.
    pub(super) fn assign(&mut self, id: GroupId, slice: Slice, cx: &mut Context) -> Step {
        let entry = self.groups.known(id);
        let topic = entry.source().topic;
        let group = entry.group_mut();
        let step = match group.scheduler().first_due(cx.now.steady) {
            Some(_) => Step::More,
            None => group.assign(self.topics.extent(topic), cx.now, slice, &cx.stats),
        };
        self.clients.add_ended_attempts(group.scheduler_mut().take_ended());
        for member in group.scheduler_mut().take_woken() {
            self.wake_member(id, member, cx);
        }
        step
    }

    fn wake_member(&mut self, id: GroupId, member: MemberId, cx: &mut Context) {
        let entry = &self.groups[id];
        let client = self.clients.of_member(entry.group().scheduler().members()[member].client());
        client.mark_ready(MembershipKey { topic: entry.source().topic, group: id });
        client.wake(self.groups.log, cx);
        cx.stats.charge(2 * LOOKUP_WORK);
    }

    fn wake_all_wanting(&mut self, id: GroupId, cx: &mut Context) {
        while let Some(member) =
            self.groups.known(id).group_mut().scheduler_mut().members_mut().pop_wanting()
        {
            self.wake_member(id, member, cx);
        }
    }

    /// How many events a waiting poll or stream has room for, or zero if none is waiting. A member whose
    /// client has none open is left to its next fetch.
    fn wanted(&mut self, id: GroupId, cx: &mut Context) -> usize {
        loop {
            let members = self.groups.known(id).group_mut().scheduler_mut().members_mut();
            let Some((member, events)) = members.first_wanting() else { return 0 };
            if self.clients[members[member].client()].has_consumers() {
                return events;
            }
            members.pop_wanting();
            self.wake_member(id, member, cx);
        }
    }

    /// Assigns events, reads more, and ends the step. With `must_retry`, dead letters could not be
    /// written. Returns whether the group can go on at once.
    pub(crate) fn end_step(
        &mut self,
        id: GroupId,
        must_retry: bool,
        log: &mut CommitLog,
        cx: &mut Context,
    ) -> Step {
        let now = cx.now.steady;
        let mut retry_at = must_retry.then(|| now.after(WRITE_RETRY_MS));
        let mut step = self.assign(id, Slice::new(&cx.stats), cx);
        if step == Step::Done && !log.is_closing() {
            step = self.read(id, &mut retry_at, log, cx);
        }
        let entry = &self.groups[id];
        let has_dead_letters = entry.group().scheduler().has_due_dead_letters() && !must_retry;
        let is_in_use = entry.group().pending() > 0;
        if entry.pattern.as_ref().is_some_and(|pattern| !pattern.behind.is_empty()) {
            self.wake_all_wanting(id, cx);
        }
        let is_wanted = self.wanted(id, cx) > 0;
        if step == Step::More || has_dead_letters {
            self.groups.queue(
                id,
                if is_wanted || is_in_use { Priority::Foreground } else { Priority::Background },
            );
        }
        let release_at = self.topic_groups().release_members(id, now, &cx.stats);
        let retry_at = retry_at.into_iter().chain(release_at).min();
        self.groups.end_step(id, is_wanted, retry_at, self.topics, &cx.stats);
        if self.groups[id].group().must_save_now() && !log.is_closing() {
            // Without room, the group's next step tries again.
            let _ = self.groups.known(id).save(log.wal_mut(), &cx.stats);
        }
        self.topic_groups().rest_if_possible(id);
        self.clients.wake_unblocked(cx);
        step
    }

    fn read(
        &mut self,
        id: GroupId,
        retry_at: &mut Option<Millis>,
        log: &mut CommitLog,
        cx: &mut Context,
    ) -> Step {
        let Some(read) = self.next_read(id, retry_at, cx) else { return Step::Done };
        let entry = self.groups.known(id);
        let query = query_for(entry.group(), read);
        cx.stats.charge(3 * LOOKUP_WORK);
        let Some((read, events)) =
            log.read(query, entry.lane(), read, |read| Reader::Group(id, read))
        else {
            entry.disk_read = DiskRead::InProgress(read, Vec::new());
            return Step::Done;
        };
        let extent = self.topics.extent(entry.source().topic);
        cx.stats.charge(20 * events.len());
        entry.group_mut().on_read(read, events, extent, Slice::new(&cx.stats), &cx.stats);
        match self.assign(id, Slice::new(&cx.stats), cx) {
            Step::Done if self.next_read(id, retry_at, cx).is_none() => Step::Done,
            _ => Step::More,
        }
    }

    /// A group whose account has no room goes on with a small window, and looks again at `retry_at`.
    fn next_read(
        &mut self,
        id: GroupId,
        retry_at: &mut Option<Millis>,
        cx: &mut Context,
    ) -> Option<GroupRead> {
        let (wanted, now) = (self.wanted(id, cx), cx.now.steady);
        let entry = self.groups.known(id);
        match entry.disk_read {
            DiskRead::Failed { retry_at, .. } if retry_at <= now => {
                entry.disk_read = DiskRead::Idle
            }
            DiskRead::Idle => {}
            DiskRead::Failed { .. } | DiskRead::InProgress(..) => return None,
        }
        let (group, extent) = (entry.group(), self.topics.extent(entry.source().topic));
        let read = group.next_read(extent, wanted)?;
        if !matches!(read, GroupRead::Next { count: 1.., .. })
            || entry.account().has_room(Resource::Memory, 1)
        {
            return Some(read);
        }
        retry_at.get_or_insert(now.after(MEMORY_RETRY_MS));
        group.next_read(extent, usize::from(group.pending() < READ_EVENTS_MIN))
    }

    /// Takes in a read from the disk, and queues the fetches that waited for it.
    pub(crate) fn on_read(
        &mut self,
        id: GroupId,
        read: GroupRead,
        found: Result<Vec<StoredEvent>, ApiError>,
        cx: &mut Context,
    ) {
        // The group may have been removed or moved meanwhile.
        let is_awaited =
            |it: &GroupEntry| matches!(it.disk_read, DiskRead::InProgress(own, _) if own == read);
        if !self.groups.get(id).is_some_and(is_awaited) {
            return;
        }
        let entry = self.groups.mark_dirty(id, self.topics).expect("it was just found");
        let ended = std::mem::take(&mut entry.disk_read);
        match found {
            // Retention has replaced the file meanwhile, so the next step reads again.
            Ok(events) if events.iter().any(StoredEvent::is_retired) => {}
            Ok(events) => {
                let (extent, slice) = (
                    self.topics.extent(entry.source().topic),
                    Slice::of(2 * SLICE_WORK, &cx.stats),
                );
                entry.group_mut().on_read(read, events, extent, slice, &cx.stats);
            }
            Err(error) => {
                let retry_at = cx.now.steady.after(FAILED_READ_RETRY_MS);
                entry.disk_read = DiskRead::Failed { error, retry_at };
                self.wake_all_wanting(id, cx);
            }
        }
        self.resume_fetches(ended);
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
        GroupRead::Next { from, count, hint, not_before_ms } => {
            let may_skip = group.is_selective() || group.limits().drop_oldest;
            let events_max = if may_skip { READ_EVENTS_MAX } else { count.max(1) };
            ReadRequest { not_before_ms, hint, events_max, ..query(group.topic(), from) }
        }
        GroupRead::Reload { offset, dead_letter: None } => query(group.topic(), offset),
        GroupRead::Reload { dead_letter: Some(offset), .. } => {
            query(&group.topic().dead_letters(), offset)
        }
    }
}
