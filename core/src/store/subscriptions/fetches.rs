//! Carries out the tasks of clients, above all their fetches.
//!
//! A fetch visits its client's ready memberships in turn. It takes what is queued for the member, and
//! then has the group read and assign more. That is the only way by which events enter a window, apart
//! from new ones for a fetch that is still waiting.

use super::client::MembershipKey;
use super::client_tasks::{ClientTask, PendingFetch, Recheck};
use super::dispatch::Dispatcher;
use super::entry::{DiskRead, GROUP_BYTES};
use super::pattern_walks::MEMORY_RETRY_MS;
use super::slots::POSITION_BYTES;
use super::topic_groups::POSITION_WORK;
use crate::group::{GroupId, MemberId};
use crate::message::{Consumer, Context};
use crate::store::commit_log::CommitLog;
use crate::store::topics::TopicId;
use crate::{LOOKUP_WORK, Name, Resource, SLICE_WORK, Slice, Step};

/// The work of one client's turn. It is enough to read, assign and hand out what one send carries.
pub(super) const CLIENT_SLICE_WORK: usize = 3 * SLICE_WORK;
/// A fetch is answered with what it has after this much work, so that a poll keeps its timeout even
/// while a filter searches a long backlog.
const FETCH_WORK_MAX: u64 = 50_000_000;
/// A fetch may have to wait for a read that only looks for an event, and then for its own.
const WAITS_MAX: u8 = 2;

pub(super) struct Fetcher<'a> {
    pub(super) dispatcher: Dispatcher<'a>,
    pub(super) log: &'a mut CommitLog,
}

impl Fetcher<'_> {
    /// Gives clients their turns until the slice is over.
    pub(super) fn run(&mut self, slice: Slice, cx: &mut Context) {
        while !slice.is_over(&cx.stats)
            && let Some((lane, name, task)) = self.dispatcher.client_tasks.begin_turn()
        {
            cx.stats.charge(5 * LOOKUP_WORK);
            let own = Slice::of(CLIENT_SLICE_WORK, &cx.stats);
            let unfinished = match task {
                ClientTask::Activate => {
                    (self.activate(&name, own, cx) == Step::More).then_some(task)
                }
                ClientTask::Deactivate { hung_up, after } => {
                    self.deactivate(&name, hung_up, after, own, cx)
                }
                ClientTask::Fetch(pending) => self.fetch(pending, own, cx).map(ClientTask::Fetch),
            };
            self.dispatcher.client_tasks.end_turn(lane, name, unfinished);
        }
    }

    fn activate(&mut self, name: &Name, slice: Slice, cx: &Context) -> Step {
        let Dispatcher { groups, clients, topics, .. } = &mut self.dispatcher;
        let Some(client) = clients.get_mut(name) else { return Step::Done };
        while let Some((key, member)) = client.pop_inactive() {
            let entry = groups.mark_dirty(key.group, topics).expect("a member's group exists");
            entry.group_mut().scheduler_mut().set_live(member, true);
            let silent_at = cx.now.steady.after(entry.group().limits().ack_timeout_ms);
            entry.set_check_members_at(entry.check_members_at().min(silent_at));
            cx.stats.charge(4 * LOOKUP_WORK);
            if slice.is_over(&cx.stats) {
                return Step::More;
            }
        }
        Step::Done
    }

    fn deactivate(
        &mut self,
        name: &Name,
        hung_up: Option<Consumer>,
        mut after: Option<MembershipKey>,
        slice: Slice,
        cx: &Context,
    ) -> Option<ClientTask> {
        let Dispatcher { groups, clients, topics, .. } = &mut self.dispatcher;
        let client = clients.get_mut(name)?;
        while !slice.is_over(&cx.stats) {
            let (key, member) = client.next_membership(after)?;
            let group =
                groups.mark_dirty(key.group, topics).expect("a member's group exists").group_mut();
            hung_up.into_iter().for_each(|consumer| group.hang_up(member, consumer));
            if !client.has_consumers() {
                group.scheduler_mut().set_live(member, false);
                client.mark_inactive(key);
            }
            after = Some(key);
            cx.stats.charge(5 * LOOKUP_WORK);
        }
        Some(ClientTask::Deactivate { hung_up, after })
    }

    /// Returns the fetch if it needs another turn.
    fn fetch(
        &mut self,
        mut pending: Box<PendingFetch>,
        slice: Slice,
        cx: &mut Context,
    ) -> Option<Box<PendingFetch>> {
        let began = cx.stats.work.get();
        let step = self.fill(&mut pending, slice, cx);
        pending.work += cx.stats.work.get() - began;
        let PendingFetch { batch, reading, waits, work, .. } = &*pending;
        // A stream sends what it has, and fetches again.
        if step == Step::More
            && *work < FETCH_WORK_MAX
            && (batch.is_empty() || !batch.is_for_stream())
        {
            return Some(pending);
        }
        let reading = reading.filter(|_| batch.is_empty() && *waits < WAITS_MAX);
        let PendingFetch { fetch, batch, waits, error, work, .. } = *pending;
        if let Some(entry) = reading.and_then(|id| self.dispatcher.groups.get_mut(id))
            && let DiskRead::InProgress(_, fetches) = &mut entry.disk_read
        {
            fetches.push((fetch, waits + 1));
            return None;
        }
        // Having nothing because of an error is that error, never an empty answer.
        let result = error.filter(|_| batch.is_empty()).map_or(Ok(batch), Err);
        self.dispatcher.consumers().reply(&fetch, result, work >= FETCH_WORK_MAX, cx);
        None
    }

    fn fill(&mut self, pending: &mut PendingFetch, slice: Slice, cx: &mut Context) -> Step {
        let name = pending.fetch.client.clone();
        if self.activate(&name, slice, cx) == Step::More {
            return Step::More;
        }
        if self.dispatcher.consumers().await_lease(&name, cx) {
            return Step::Done;
        }
        if let Recheck::NotBegun = pending.recheck {
            let groups = &self.dispatcher.groups;
            let has_work =
                !groups.tasks.is_empty() || groups.deadline().is_some_and(|at| at <= cx.now.steady);
            let may_miss = !pending.batch.is_for_stream() && (has_work || self.log.has_reads());
            let is_needed = may_miss || cx.stats.damaged_reads.get() > 0;
            pending.recheck = if is_needed { Recheck::After(None, 0) } else { Recheck::Done };
        }
        while let Some(client) = self.dispatcher.clients.get_mut(&name)
            && !client.leases_mut().has_suspect()
            && pending.batch.room() > 0
        {
            if slice.is_over(&cx.stats) {
                return Step::More;
            }
            cx.stats.charge(3 * LOOKUP_WORK);
            match (client.next_ready(), pending.recheck) {
                (Some(key), _) => self.visit(key, pending, slice, cx),
                (None, Recheck::After(after, from)) if pending.batch.is_empty() => {
                    pending.recheck = self.recheck(&name, after, from, cx);
                }
                (None, _) => break,
            }
        }
        Step::Done
    }

    /// Makes one more membership ready, if its group may have something that it has not announced.
    fn recheck(
        &mut self,
        name: &Name,
        after: Option<MembershipKey>,
        from: TopicId,
        cx: &Context,
    ) -> Recheck {
        let Some((key, _)) = self.dispatcher.clients[name].next_membership(after) else {
            return Recheck::Done;
        };
        let (groups, entry) = (&self.dispatcher.groups, &self.dispatcher.groups[key.group]);
        if let Some(pattern) = &entry.pattern
            && let Some(topic) = groups.tasks.next_unannounced(from)
        {
            if pattern.topics.contains(&topic) && !pattern.with_members.contains(&topic) {
                self.dispatcher.topic_groups().pattern(key.group).behind.insert(topic);
            }
            return Recheck::After(after, topic + 1);
        }
        let is_unsure = entry.pattern.is_some()
            || groups.slots[key.group].queued.is_some()
            || groups.tasks.next_unannounced(key.topic) == Some(key.topic)
            || entry.deadline() <= cx.now.steady
            || !matches!(entry.disk_read, DiskRead::Idle);
        if is_unsure {
            self.dispatcher.clients.of_member(name).mark_ready(key);
        }
        Recheck::After(Some(key), 0)
    }

    fn visit(
        &mut self,
        key: MembershipKey,
        pending: &mut PendingFetch,
        slice: Slice,
        cx: &mut Context,
    ) {
        let (id, name) = (key.group, &pending.fetch.client.clone());
        if self.dispatcher.groups[id].pattern.is_some() {
            return self.visit_pattern(key, pending, slice, cx);
        }
        // The group's last changes come first, such as an ack that made room, or a narrower view.
        self.dispatcher.begin_step(id, true, cx);
        let is_assigned = self.dispatcher.assign(id, slice, cx) == Step::Done;
        let member = self.dispatcher.clients.get(name).and_then(|client| client.member_in(key));
        let is_drained = member
            .filter(|_| is_assigned)
            .is_some_and(|it| self.take_queued(key, it, pending, slice, cx));
        let has_more = self.dispatcher.end_step(id, false, self.log, cx) == Step::More;
        if !is_drained {
            return;
        }
        if let Some(client) =
            self.dispatcher.clients.get_mut(name).filter(|it| it.member_in(key).is_some())
            && has_more
        {
            client.mark_ready(key);
        }
        match self.dispatcher.groups.get(id).map(|entry| &entry.disk_read) {
            Some(DiskRead::InProgress(..)) => pending.reading = Some(id),
            Some(DiskRead::Failed { error, .. }) => pending.error = Some(error.clone()),
            Some(DiskRead::Idle) | None => {}
        }
    }

    /// Moves what is queued for a member into the batch. Returns true if that has room for more, which
    /// the group then knows.
    fn take_queued(
        &mut self,
        key: MembershipKey,
        member: MemberId,
        pending: &mut PendingFetch,
        slice: Slice,
        cx: &Context,
    ) -> bool {
        let client = self.dispatcher.clients.of_member(&pending.fetch.client);
        let (group, batch) =
            (self.dispatcher.groups.known(key.group).group_mut(), &mut pending.batch);
        let step = group.fetch(member, batch, client.leases_mut(), cx.now, slice, &cx.stats);
        let is_drained = step == Step::Done && batch.room() > 0;
        if is_drained {
            group.scheduler_mut().members_mut().set_wanting(member, batch.room());
            client.mark_drained(key);
        }
        is_drained
    }

    /// Covers one new topic of a pattern, or fetches from one topic that has no members yet.
    fn visit_pattern(
        &mut self,
        key: MembershipKey,
        pending: &mut PendingFetch,
        slice: Slice,
        cx: &mut Context,
    ) {
        let (id, mut topic_groups) = (key.group, self.dispatcher.topic_groups());
        let account = topic_groups.groups[id].account().clone();
        let has_new_topic = topic_groups.has_new_topic(id);
        if has_new_topic && topic_groups.has_room(id) {
            cx.stats.charge(POSITION_WORK);
            return topic_groups.cover_next(id);
        }
        let pattern = topic_groups.pattern(id);
        // An account without room gets one topic at a time.
        let has_room = pattern.with_members.is_empty()
            || account.has_room(Resource::Memory, GROUP_BYTES as u64);
        let is_held_back = !has_room && !pattern.behind.is_empty();
        if let Some(topic) = pattern.behind.advance().filter(|_| has_room) {
            pattern.behind.remove(topic);
            let group = topic_groups.id_on(id, topic);
            return self.visit_topic(group, topic, pending, slice, cx);
        }
        if has_new_topic && pattern.with_members.is_empty() {
            pending.error = account.check(Resource::Memory, POSITION_BYTES as u64).err();
        }
        if is_held_back {
            self.dispatcher.groups.set_timer(id, cx.now.steady.after(MEMORY_RETRY_MS));
        }
        let client = self.dispatcher.clients.of_member(&pending.fetch.client);
        let member = client.member_in(key).expect("a ready membership exists");
        client.mark_drained(key);
        self.dispatcher
            .groups
            .known(id)
            .group_mut()
            .scheduler_mut()
            .members_mut()
            .set_wanting(member, 1);
    }

    fn visit_topic(
        &mut self,
        group: GroupId,
        topic: TopicId,
        pending: &mut PendingFetch,
        slice: Slice,
        cx: &mut Context,
    ) {
        self.dispatcher.groups.activate(group, self.dispatcher.topics);
        cx.stats.charge(POSITION_WORK);
        self.visit(MembershipKey { topic, group }, pending, slice, cx);
    }
}
