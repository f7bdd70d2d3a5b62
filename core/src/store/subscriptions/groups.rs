//! The groups of one log, and the indexes that have to agree with them.
//!
//! Every change to where a group is listed goes through this table: when it is added or removed, when
//! it is parked or rests, and at the end of each step.

use std::collections::BTreeSet;
use std::ops::Index;
use std::sync::Arc;

use millrace_wal::{AppendError, Log, Offset, StoredEvent, record};

use super::backlogs::Cap;
use super::by_topic::{ByTopic, INDEX_BYTES, TopicIndex};
use super::entry::{GroupEntry, GroupSource, PatternLink, topic_group_id};
use super::patterns::Patterns;
use super::slots::{POSITION_BYTES, Slot, Slots};
use super::tasks::{Priority, Task, Tasks, Wake};
use crate::group::{Group, GroupId, Lookahead, ReadPosition};
use crate::store::topics::{TopicCatalog, TopicId};
use crate::timers::Timers;
use crate::{LogId, LogSet, Millis, Stats};

pub(crate) struct GroupTable {
    pub(super) log: LogId,
    pub(super) set: Arc<LogSet>,
    pub(super) slots: Slots,
    pub(super) by_topic: ByTopic,
    pub(super) patterns: Patterns,
    pub(super) tasks: Tasks,
    timers: Timers<GroupId>,
    /// The topics whose largest backlog may have changed since they were last taken from here.
    changed_backlogs: BTreeSet<TopicId>,
    /// The stored bytes down to which a group that drops its oldest events does so, whatever its cap.
    pub(super) backlog_share: u64,
    /// How many per-topic groups are not resting.
    active_topic_groups: usize,
}

/// Only for a group that is known not to rest.
impl Index<GroupId> for GroupTable {
    type Output = GroupEntry;

    fn index(&self, id: GroupId) -> &GroupEntry {
        self.get(id).expect("the caller has found the group")
    }
}

impl GroupTable {
    pub(super) fn new(log: LogId, set: Arc<LogSet>) -> Self {
        let (slots, by_topic, patterns, tasks, timers, changed_backlogs) = Default::default();
        Self {
            log,
            set,
            slots,
            by_topic,
            patterns,
            tasks,
            timers,
            changed_backlogs,
            backlog_share: u64::MAX,
            active_topic_groups: 0,
        }
    }

    /// A group's entry, unless it is unknown or resting.
    pub(crate) fn get(&self, id: GroupId) -> Option<&GroupEntry> {
        self.slots.get(id)?.entry.as_deref()
    }

    /// A change that needs a step must go through [`Self::mark_dirty`] instead.
    pub(crate) fn get_mut(&mut self, id: GroupId) -> Option<&mut GroupEntry> {
        self.slots.get_mut(id)?.entry.as_deref_mut()
    }

    pub(super) fn known(&mut self, id: GroupId) -> &mut GroupEntry {
        self.slots.known(id).entry_mut()
    }

    /// Finds a group, resting or not, and queues it for a step once the caller has changed it.
    pub(crate) fn mark_dirty(
        &mut self,
        id: GroupId,
        topics: &TopicCatalog,
    ) -> Option<&mut GroupEntry> {
        self.activate(id, topics)?;
        let slot = self.slots.known(id);
        slot.queue(id, Priority::Foreground, &mut self.tasks);
        Some(slot.entry_mut())
    }

    /// Queues a group for a step without changing it. It goes on resting until then.
    pub(super) fn queue(&mut self, id: GroupId, priority: Priority) {
        if let Some(slot) = self.slots.get_mut(id) {
            slot.queue(id, priority, &mut self.tasks);
        }
    }

    /// The groups that were subscribed to this topic or pattern itself.
    pub(crate) fn direct_of(&self, topic: TopicId) -> impl Iterator<Item = &GroupEntry> {
        self.by_topic.get(topic).into_iter().flat_map(|index| &index.direct).map(|id| &self[*id])
    }

    /// All groups that read a topic.
    pub(crate) fn ids_on(&self, topic: TopicId) -> impl Iterator<Item = GroupId> {
        self.by_topic.get(topic).into_iter().flat_map(TopicIndex::groups)
    }

    /// The last event of a topic that any group has read.
    pub(crate) fn last_read(&self, topic: TopicId) -> Option<Offset> {
        self.ids_on(topic).map(|id| self.slots[id].position().next.previous()).max()
    }

    /// The groups that the log has a record of. This walks over all groups.
    pub(crate) fn stored(&self) -> impl Iterator<Item = &Group> {
        let entries = self.slots.range(..).filter_map(|(_, slot)| slot.entry.as_deref());
        entries.filter(|entry| entry.is_stored()).map(GroupEntry::group)
    }

    /// A group and then its per-topic groups.
    pub(crate) fn with_topic_groups(&self, id: GroupId, topics: &TopicCatalog) -> Vec<GroupId> {
        let covered = self[id].pattern.iter().flat_map(|pattern| &pattern.topics);
        [id].into_iter()
            .chain(covered.map(|topic| topic_group_id(id, topics.name(*topic))))
            .collect()
    }

    /// Whether a topic was deleted, and has not been used since.
    pub(crate) fn is_topic_gone(&self, topic: TopicId, topics: &TopicCatalog) -> bool {
        topics.is_deleted(topic) && self.direct_of(topic).next().is_none()
    }

    pub(super) fn active_topic_groups(&self) -> usize {
        self.active_topic_groups
    }

    /// Adds a group that never rests. It starts at the topic's first event.
    pub(super) fn insert(&mut self, mut entry: Box<GroupEntry>, topics: &TopicCatalog) {
        let (id, source) = (entry.group().id(), entry.source());
        let position = first_position(source.topic, topics);
        entry.group_mut().set_position(position);
        let mut slot = Slot::new(source.topic, id, position);
        slot.entry = Some(entry);
        slot.queue(id, Priority::Foreground, &mut self.tasks);
        self.insert_slot(id, slot, Cap::Never, topics);
        if source.is_direct() {
            self.by_topic.of_group(source.topic).direct.insert(id);
        }
    }

    /// Gives a pattern group a resting group on a topic, and returns its id.
    pub(super) fn insert_resting(
        &mut self,
        pattern_group: GroupId,
        topic: TopicId,
        position: ReadPosition,
        topics: &TopicCatalog,
    ) -> GroupId {
        let id = topic_group_id(pattern_group, topics.name(topic));
        let mut slot = Slot::new(topic, pattern_group, position);
        slot.has_created_index = self.by_topic.get(topic).is_none();
        let entry = self.slots.known(pattern_group).entry_mut();
        let cap = entry.cap(entry.group().is_selective(), &self.set.config);
        entry.pattern_mut().topics.insert(topic);
        entry.pattern_mut().position_bytes += position_bytes(&slot);
        entry.update_charge();
        self.insert_slot(id, slot, cap, topics);
        if position.next > topics.extent(topic).head {
            self.wait_for_event(id, Priority::Background);
        } else {
            self.on_event_for_resting(id);
        }
        id
    }

    fn insert_slot(&mut self, id: GroupId, slot: Slot, cap: Cap, topics: &TopicCatalog) {
        let topic = slot.topic;
        let tenant = || topics.name(topic).tenant().map(|name| self.set.broker.tenant(name));
        let index = self.by_topic.slot(topic).get_or_insert_with(|| TopicIndex::new(tenant()));
        index.backlogs.insert(id, slot.position.taken_bytes, cap);
        self.slots.insert(id, slot);
        self.on_backlog_changed(topic, topics);
    }

    /// Removes a group that no client is a member of any more. A task frees what it holds.
    pub(super) fn remove(&mut self, id: GroupId, topics: &TopicCatalog) {
        let slot = self.slots.remove(id);
        let (topic, index) = (slot.topic, self.by_topic.of_group(slot.topic));
        match index.parked.as_mut().filter(|_| slot.is_parked) {
            Some(parked) => parked.remove(id),
            None => index.backlogs.remove(id, slot.position.taken_bytes),
        }
        index.direct.remove(&id);
        index.waiting_mut(Priority::Background).remove(&id);
        index.waiting_mut(Priority::Foreground).remove(&id);
        self.on_backlog_changed(topic, topics);
        self.by_topic.slot(topic).take_if(|index| index.groups().next().is_none());
        if slot.subscription != id {
            let entry = self.known(slot.subscription);
            let pattern = entry.pattern_mut();
            pattern.topics.remove(&topic);
            pattern.with_members.remove(&topic);
            pattern.behind.remove(topic);
            pattern.position_bytes -= position_bytes(&slot);
            entry.update_charge();
        }
        if let Some(entry) = slot.entry {
            self.on_entry_removed(&entry);
            self.tasks.push(Task::Discard(entry));
        }
    }

    fn on_entry_removed(&mut self, entry: &GroupEntry) {
        self.active_topic_groups -= usize::from(entry.link.is_some());
        if let Some(at) = entry.timer {
            self.timers.remove(at, entry.group().id());
        }
    }

    /// Gives a resting group its entry, and unparks a parked one. A step must follow.
    pub(super) fn activate(&mut self, id: GroupId, topics: &TopicCatalog) -> Option<()> {
        let Slot { topic, subscription, position, is_parked, ref entry, .. } =
            *self.slots.get(id)?;
        if entry.is_none() {
            let parent = &self[subscription];
            let definition = record::Group { id: id.0, ..parent.group().definition().clone() };
            let mut group =
                Group::new(self.log, topics.name(topic).clone(), definition, &self.set.config);
            group.replace_filter(parent.group().filter().cloned());
            group.set_view(parent.group().view().cloned());
            group.set_position(position);
            let source = GroupSource { topic, via: parent.source().topic };
            let mut entry = GroupEntry::new(group, source, parent.account());
            entry.link = Some(PatternLink {
                pattern_group: subscription,
                version: 0,
                has_members: false,
                used_at: Millis(0),
            });
            self.slots.known(id).entry = Some(entry);
            self.active_topic_groups += 1;
        }
        if is_parked {
            let (slot, index) = (self.slots.known(id), self.by_topic.of_group(topic));
            let parked = index.parked.as_mut().expect("the group is parked");
            slot.entry_mut().group_mut().skip_to(parked.position());
            parked.remove(id);
            (slot.position, slot.is_parked) = (slot.position(), false);
            index.backlogs.insert(id, slot.position.taken_bytes, Cap::Never);
        }
        Some(())
    }

    /// Reduces a per-topic group that has no members and no unsettled events to its position.
    pub(super) fn rest(&mut self, id: GroupId) {
        let slot = self.slots.known(id);
        slot.position = slot.position();
        let entry = slot.entry.take().expect("the group was not resting");
        self.on_entry_removed(&entry);
    }

    /// Lists a group as its step has left it, sets its timer, and parks it if it can be. With
    /// `is_wanted`, a fetch is waiting for its next event.
    pub(super) fn end_step(
        &mut self,
        id: GroupId,
        is_wanted: bool,
        retry_at: Option<Millis>,
        topics: &TopicCatalog,
        stats: &Stats,
    ) {
        let slot = self.slots.known(id);
        let (topic, extent) = (slot.topic, topics.extent(slot.topic));
        let entry = slot.entry.as_mut().expect("the group was just stepped");
        entry.update_gauges(Some(extent), stats);
        entry.update_charge();
        let deadline = retry_at.into_iter().fold(entry.deadline(), Millis::min);
        self.timers.set_no_later_than(deadline, id, &mut entry.timer);

        let (group, index) = (entry.group(), self.by_topic.of_group(topic));
        index.backlogs.remove(id, slot.position.taken_bytes);
        slot.position.taken_bytes = group.settled_bytes();
        slot.is_parked = entry.may_park
            && entry.pattern.is_none()
            && slot.queued.is_none()
            && group.lag(extent) == 0
            && index.parked.get_or_insert_default().insert(id);
        if !slot.is_parked {
            index.backlogs.insert(
                id,
                group.settled_bytes(),
                entry.cap(group.is_searching(), &self.set.config),
            );
        }

        // Otherwise the group needs no step until a fetch comes to it.
        let is_at_end = group.next() > extent.deliverable;
        let lacks_members = entry.link.is_some_and(|link| !link.has_members);
        let follows_every_event = group.limits().drop_oldest || entry.source().is_forwarding();
        let follows_next_event = group.is_selective() || lacks_members || entry.pattern.is_some();
        let priority = match slot.is_parked {
            true => None,
            false if is_wanted && is_at_end => Some(Priority::Foreground),
            false => (follows_every_event || is_at_end && follows_next_event)
                .then_some(Priority::Background),
        };
        let is_behind = lacks_members && !is_at_end && !group.is_searching();
        let (has_changed, is_reported) = (group.has_changed(), group.has_backend_progress());
        if has_changed {
            self.slots.mark_unsaved(id);
        }
        if has_changed && is_reported {
            self.mark_unreported(id);
        }
        if is_behind {
            self.mark_behind(id);
        }
        priority.into_iter().for_each(|priority| self.wait_for_event(id, priority));
        self.on_backlog_changed(topic, topics);
    }

    fn wait_for_event(&mut self, id: GroupId, priority: Priority) {
        let slot = self.slots.known(id);
        if !std::mem::replace(&mut slot.is_waiting[priority as usize], true) {
            self.by_topic.of_group(slot.topic).waiting_mut(priority).insert(id);
        }
    }

    /// Tells its pattern group that a per-topic group without members may have something to fetch.
    pub(super) fn mark_behind(&mut self, id: GroupId) {
        let Slot { topic, subscription, .. } = self.slots[id];
        let slot = self.slots.known(subscription);
        slot.entry_mut().pattern_mut().behind.insert(topic);
        if slot.entry_mut().group().scheduler().members().first_wanting().is_some() {
            slot.queue(subscription, Priority::Foreground, &mut self.tasks);
        }
    }

    /// A resting group needs a step of its own only if it has to look at the event.
    fn on_event_for_resting(&mut self, id: GroupId) {
        self.mark_behind(id);
        let Slot { subscription, position, .. } = self.slots[id];
        let group = self[subscription].group();
        if group.is_selective()
            || group.limits().drop_oldest
            || position.lookahead == Lookahead::Due
        {
            self.queue(id, Priority::Background);
        }
    }

    /// Handles one group of a [`Wake`].
    pub(super) fn wake(&mut self, id: GroupId, priority: Priority) {
        let Some(slot) = self.slots.get_mut(id) else { return };
        slot.is_waiting[priority as usize] = false;
        match &slot.entry {
            _ if slot.is_parked => {}
            Some(entry) if entry.group().scheduler().members().first_wanting().is_some() => {
                slot.queue(id, Priority::Foreground, &mut self.tasks);
            }
            Some(_) => slot.queue(id, priority, &mut self.tasks),
            None => self.on_event_for_resting(id),
        }
    }

    /// Notes a topic's new events for its parked groups. Returns whether the topic has any group.
    pub(super) fn on_appended<'a>(
        &mut self,
        topic: TopicId,
        events: impl Iterator<Item = &'a StoredEvent>,
    ) -> bool {
        let Some(index) = self.by_topic.get_mut(topic) else { return false };
        if let Some(parked) = &mut index.parked {
            for _ in events.filter(|event| parked.add_event(event)) {
                self.tasks.push(Task::Match(topic));
            }
        }
        true
    }

    /// Has the groups woken that wait for a topic's next deliverable event.
    pub(crate) fn on_deliverable(&mut self, topic: TopicId, topics: &TopicCatalog) {
        let Some(index) = self.by_topic.get_mut(topic) else {
            return self.changed_backlogs.extend(self.patterns.uncovered_by(topic).map(|_| topic));
        };
        for priority in [Priority::Foreground, Priority::Background] {
            if !index.waiting_mut(priority).is_empty() {
                let groups = std::mem::take(index.waiting_mut(priority)).into_iter();
                self.tasks.push(Task::Wake(Box::new(Wake { topic, priority, groups })));
            }
        }
        self.on_backlog_changed(topic, topics);
    }

    fn on_backlog_changed(&mut self, topic: TopicId, topics: &TopicCatalog) {
        self.by_topic.of_group(topic).report_backlog(topics.extent(topic).bytes);
        self.changed_backlogs.insert(topic);
    }

    /// Has every group let go of the events whose files retention has just replaced.
    pub(crate) fn unload_retired(&mut self) {
        self.tasks.push(Task::Unload(None));
    }

    /// When the first group's timer is due.
    pub(crate) fn deadline(&self) -> Option<Millis> {
        self.timers.deadline()
    }

    /// Has a group stepped again no later than `at`.
    pub(super) fn set_timer(&mut self, id: GroupId, at: Millis) {
        self.timers.set_no_later_than(at, id, &mut self.slots.known(id).entry_mut().timer);
    }

    /// The next task. Each call also queues one group whose timer is due.
    pub(super) fn pop_task(&mut self, now: Millis) -> Option<Task> {
        if let Some(id) = self.timers.pop_due(now) {
            self.known(id).timer = None;
            self.queue(id, Priority::Foreground);
        }
        self.tasks.pop()
    }

    pub(crate) fn unsaved_count(&self) -> usize {
        self.slots.unsaved_count()
    }

    /// Appends the progress of the group that has been unsaved for longest, and charges for that.
    pub(crate) fn save_next(&mut self, wal: &mut Log, stats: &Stats) -> Result<(), AppendError> {
        self.slots.save_next(wal, stats)
    }

    pub(crate) fn mark_unreported(&mut self, id: GroupId) {
        self.slots.set_unreported(id, true);
    }

    pub(crate) fn mark_reported(&mut self, id: GroupId) {
        self.slots.set_unreported(id, false);
    }

    /// Takes up to `max` groups out of the queue for reports. Also returns how many are left.
    pub(crate) fn take_unreported(&mut self, max: usize) -> (Vec<GroupId>, usize) {
        self.slots.take_unreported(max)
    }

    /// The topics whose largest backlog may have changed since the last call.
    pub(crate) fn take_changed_backlogs(&mut self) -> BTreeSet<TopicId> {
        std::mem::take(&mut self.changed_backlogs)
    }

    pub(crate) fn set_backlog_share(&mut self, stored_bytes: u64) {
        self.backlog_share = stored_bytes;
    }
}

fn position_bytes(slot: &Slot) -> usize {
    POSITION_BYTES + if slot.has_created_index { INDEX_BYTES } else { 0 }
}

/// The position before the first event that a topic has had since it was last deleted.
pub(super) fn first_position(topic: TopicId, topics: &TopicCatalog) -> ReadPosition {
    match topics.deleted_through(topic).next() {
        first if first == ReadPosition::START.next => ReadPosition::START,
        first => ReadPosition::before(first, topics.extent(topic)),
    }
}
