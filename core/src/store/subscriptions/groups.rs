//! The groups of one log, their indexes, and the queues of those that need a step, a save or a report.
//!
//! A group with a filter that has settled everything is *parked*: the topic's events pass it by, at
//! no cost and without becoming its backlog, until the filter index finds one that it wants. Its
//! position is stale meanwhile, so whatever needs that first moves it to the head.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::{Index, RangeBounds};

use millrace_wal::record::Record;
use millrace_wal::{AppendError, Log, RetainSet};

use super::entry::GroupEntry;
use crate::filter::FilterIndex;
use crate::group::{Group, GroupId};
use crate::names::TopicsMap;
use crate::store::topics::{TopicCatalog, TopicId};
use crate::timers::Timers;
use crate::{ApiError, ErrorCode, EventBuf, Filter, Millis, Name, Stats};

/// An entry, and which of the table's indexes and queues have it.
struct Slot {
    entry: GroupEntry,
    /// For a pattern group, its per-topic groups.
    topic_groups: Vec<GroupId>,
    is_parked: bool,
    is_dirty: bool,
    is_unsaved: bool,
    is_unreported: bool,
    timer: Option<Millis>,
}

#[derive(Default)]
struct TopicIndex {
    all: BTreeSet<GroupId>,
    unparked: BTreeSet<GroupId>,
    by_filter: FilterIndex<GroupId>,
}

/// Indexed by topic id. Most topics have no groups.
#[derive(Default)]
struct ByTopic(Vec<Option<Box<TopicIndex>>>);

impl ByTopic {
    fn get(&self, topic: TopicId) -> Option<&TopicIndex> {
        self.0.get(topic)?.as_deref()
    }

    fn get_or_insert(&mut self, topic: TopicId) -> &mut TopicIndex {
        self.0.resize_with(self.0.len().max(topic + 1), || None);
        self.0[topic].get_or_insert_default()
    }
}

impl Slot {
    fn catch_up(&mut self, topics: &TopicCatalog) {
        if self.is_parked {
            let extent = topics.extent(self.entry.key().topic);
            self.entry.group_mut().skip_to_head(extent);
        }
    }

    fn unpark(&mut self, by_topic: &mut ByTopic, topics: &TopicCatalog) {
        self.catch_up(topics);
        if std::mem::take(&mut self.is_parked) {
            by_topic.get_or_insert(self.entry.key().topic).unparked.insert(self.entry.group().id());
        }
    }

    fn has_progress_to_report(&self) -> bool {
        self.entry.group().has_changed() && self.entry.group().has_backend_progress()
    }
}

/// Adds a group to a queue, unless its flag says that it is there already.
fn enqueue(queue: &mut VecDeque<GroupId>, is_queued: &mut bool, id: GroupId) {
    if !std::mem::replace(is_queued, true) {
        queue.push_back(id);
    }
}

#[derive(Default)]
pub(crate) struct GroupTable {
    slots: BTreeMap<GroupId, Box<Slot>>,
    by_topic: ByTopic,
    /// The queue groups that were subscribed to directly, by topic and name.
    queue_groups: BTreeSet<(TopicId, String, GroupId)>,
    pattern_groups: TopicsMap<BTreeSet<GroupId>>,
    timers: Timers<GroupId>,
    /// The groups that need a step.
    dirty: VecDeque<GroupId>,
    /// The groups whose progress has changed since it was saved.
    unsaved: VecDeque<GroupId>,
    /// The groups whose progress has changed since it was reported to the cluster.
    unreported: VecDeque<GroupId>,
}

impl Index<GroupId> for GroupTable {
    type Output = GroupEntry;

    fn index(&self, id: GroupId) -> &GroupEntry {
        &self.slots[&id].entry
    }
}

impl GroupTable {
    pub(super) fn len(&self) -> usize {
        self.slots.len()
    }

    pub(crate) fn get(&self, id: GroupId) -> Option<&GroupEntry> {
        self.slots.get(&id).map(|slot| &slot.entry)
    }

    /// A change that needs a step must go through [`Self::mark_dirty`] instead.
    pub(crate) fn get_mut(&mut self, id: GroupId) -> Option<&mut GroupEntry> {
        self.slots.get_mut(&id).map(|slot| &mut slot.entry)
    }

    /// Finds a group, unparks it, and queues it for a step once the caller has changed it.
    pub(crate) fn mark_dirty(
        &mut self,
        id: GroupId,
        topics: &TopicCatalog,
    ) -> Option<&mut GroupEntry> {
        let slot = self.slots.get_mut(&id)?;
        slot.unpark(&mut self.by_topic, topics);
        enqueue(&mut self.dirty, &mut slot.is_dirty, id);
        Some(&mut slot.entry)
    }

    pub(crate) fn range(
        &self,
        ids: impl RangeBounds<GroupId>,
    ) -> impl Iterator<Item = &GroupEntry> {
        self.slots.range(ids).map(|(_, slot)| &slot.entry)
    }

    /// The groups that clients subscribed to themselves.
    pub(crate) fn direct(&self) -> impl Iterator<Item = &Group> {
        self.range(..).filter(|entry| entry.key().is_direct()).map(GroupEntry::group)
    }

    pub(crate) fn of_topic(&self, topic: TopicId) -> impl Iterator<Item = &GroupEntry> {
        self.by_topic.get(topic).into_iter().flat_map(|index| &index.all).map(|id| &self[*id])
    }

    /// Whether a topic was deleted, and has not been used since.
    pub(crate) fn is_topic_gone(&self, topic: TopicId, topics: &TopicCatalog) -> bool {
        topics.is_deleted(topic) && !self.of_topic(topic).any(|entry| entry.key().is_direct())
    }

    pub(super) fn find_queue_group(&self, topic: TopicId, name: &str) -> Option<&Group> {
        let bound = |id| (topic, name.to_owned(), GroupId(id));
        self.queue_groups.range(bound(0)..=bound(u64::MAX)).next().map(|(.., id)| self[*id].group())
    }

    /// The pattern groups that select a topic.
    pub(super) fn pattern_groups_for(&self, topic: &Name) -> Vec<GroupId> {
        let mut ids = Vec::new();
        if !topic.is_internal() {
            self.pattern_groups.visit(topic.key(), |id| ids.push(*id));
        }
        ids
    }

    pub(crate) fn has_topic_groups(&self, id: GroupId) -> bool {
        !self.slots[&id].topic_groups.is_empty()
    }

    /// A group and then its per-topic groups, or nothing if it is unknown.
    pub(crate) fn with_topic_groups(&self, id: GroupId) -> Vec<GroupId> {
        let Some(slot) = self.slots.get(&id) else { return Vec::new() };
        [id].into_iter().chain(slot.topic_groups.iter().copied()).collect()
    }

    pub(super) fn topic_groups_mut(&mut self, pattern_group: GroupId) -> &mut Vec<GroupId> {
        &mut self.slot_mut(pattern_group).topic_groups
    }

    fn slot_mut(&mut self, id: GroupId) -> &mut Slot {
        self.slots.get_mut(&id).expect("the caller has found the group")
    }

    pub(super) fn insert(&mut self, entry: GroupEntry) {
        let (group, key, id) = (entry.group(), entry.key(), entry.group().id());
        if key.is_direct() && group.is_queue_group() {
            self.queue_groups.insert((key.topic, group.definition().name.clone(), id));
        }
        if let Some(pattern) = entry.pattern() {
            self.pattern_groups.update(&pattern, |ids| _ = ids.insert(id));
        }
        let index = self.by_topic.get_or_insert(key.topic);
        index.all.insert(id);
        index.unparked.insert(id);
        self.dirty.push_back(id);
        let slot = Slot {
            entry,
            topic_groups: Vec::new(),
            is_parked: false,
            is_dirty: true,
            is_unsaved: false,
            is_unreported: false,
            timer: None,
        };
        self.slots.insert(id, Box::new(slot));
    }

    /// Removes a group that has no members. The queues skip its id when they come to it.
    pub(super) fn remove(&mut self, id: GroupId, topics: &TopicCatalog) {
        self.set_filter(id, None, topics);
        let Slot { entry, timer, .. } = *self.slots.remove(&id).expect("the group exists");
        let topic = entry.key().topic;
        if let Some(at) = timer {
            self.timers.remove(at, id);
        }
        self.queue_groups.remove(&(topic, entry.group().definition().name.clone(), id));
        if let Some(pattern) = entry.pattern() {
            self.pattern_groups.update(&pattern, |ids| _ = ids.remove(&id));
        }
        let index = self.by_topic.get_or_insert(topic);
        index.all.remove(&id);
        index.unparked.remove(&id);
        self.by_topic.0[topic].take_if(|index| index.all.is_empty());
    }

    pub(super) fn set_filter(
        &mut self,
        id: GroupId,
        filter: Option<Filter>,
        topics: &TopicCatalog,
    ) {
        let Some(entry) = self.mark_dirty(id, topics) else { return };
        if entry.group().filter() == filter.as_ref() {
            return;
        }
        let (old, topic) = (entry.group_mut().replace_filter(filter.clone()), entry.key().topic);
        let index = &mut self.by_topic.get_or_insert(topic).by_filter;
        old.iter().for_each(|old| index.set(Some(old), id, false));
        filter.iter().for_each(|new| index.set(Some(new), id, true));
    }

    pub(crate) fn is_parked(&self, id: GroupId) -> bool {
        self.slots[&id].is_parked
    }

    /// Unparks the groups that want an event which is about to be appended.
    pub(crate) fn unpark_for(
        &mut self,
        topic: TopicId,
        event: &EventBuf,
        topics: &TopicCatalog,
        stats: &Stats,
    ) {
        let Some(index) = self.by_topic.get(topic).filter(|it| it.unparked.len() < it.all.len())
        else {
            return;
        };
        let mut candidates = Vec::new();
        index.by_filter.gather(event.attributes(), &mut candidates);
        let is_match = |filter: &Filter| filter.matches(|name| event.attribute(name), stats);
        for id in candidates {
            let slot = self.slots.get_mut(&id).expect("an indexed group exists");
            if slot.is_parked && slot.entry.group().filter().is_some_and(is_match) {
                slot.unpark(&mut self.by_topic, topics);
            }
        }
    }

    /// Brings a parked group's progress up to date for a checkpoint. The group stays parked: a step
    /// would ask for another turn, which on a full disk would only end here again.
    pub(crate) fn catch_up(&mut self, id: GroupId, topics: &TopicCatalog) {
        let slot = self.slot_mut(id);
        slot.catch_up(topics);
        if slot.has_progress_to_report() {
            self.mark_unreported(id);
        }
    }

    /// Refuses events of this size if they would take a group's backlog over its cap.
    pub(crate) fn check_backlogs(
        &self,
        topic: TopicId,
        more_bytes: u64,
        topics: &TopicCatalog,
        stats: &Stats,
    ) -> Result<(), ApiError> {
        let Some(index) = self.by_topic.get(topic) else { return Ok(()) };
        let extent = topics.extent(topic);
        // An empty backlog takes anything, or a cap below one batch would refuse it for ever.
        let full = index.unparked.iter().map(|id| self[*id].group()).find(|group| {
            let (backlog, limits) = (group.backlog_bytes(extent), group.limits());
            !limits.drop_oldest && backlog > 0 && backlog + more_bytes > limits.backlog_bytes_max
        });
        let Some(group) = full else { return Ok(()) };
        stats.backlog_refusals.add(1);
        Err(backlog_full(group))
    }

    /// Queues a topic's groups for a step, because it has new deliverable events.
    pub(crate) fn on_deliverable(&mut self, topic: TopicId) {
        for id in self.by_topic.get(topic).into_iter().flat_map(|index| &index.unparked) {
            let slot = self.slots.get_mut(id).expect("an indexed group exists");
            enqueue(&mut self.dirty, &mut slot.is_dirty, *id);
        }
    }

    pub(crate) fn has_dirty(&self) -> bool {
        !self.dirty.is_empty()
    }

    /// When the first group's timer is due.
    pub(crate) fn deadline(&self) -> Option<Millis> {
        self.timers.deadline()
    }

    /// The next group that needs a step. Each call also queues one group whose timer is due.
    pub(crate) fn pop_dirty(&mut self, now: Millis, topics: &TopicCatalog) -> Option<GroupId> {
        if let Some(id) = self.timers.pop_due(now) {
            self.slot_mut(id).timer = None;
            self.mark_dirty(id, topics);
        }
        self.dirty.pop_front()
    }

    pub(super) fn begin_step(
        &mut self,
        id: GroupId,
        topics: &TopicCatalog,
    ) -> Option<&mut GroupEntry> {
        let slot = self.slots.get_mut(&id)?;
        slot.is_dirty = false;
        slot.unpark(&mut self.by_topic, topics);
        Some(&mut slot.entry)
    }

    /// Queues the group for what its step calls for, sets its timer, and parks it if it can be.
    pub(super) fn end_step(
        &mut self,
        id: GroupId,
        retry_at: Option<Millis>,
        topics: &TopicCatalog,
        stats: &Stats,
    ) -> &mut GroupEntry {
        let slot = self.slots.get_mut(&id).expect("the group was just stepped");
        let topic = slot.entry.key().topic;
        let extent = topics.extent(topic);
        slot.entry.update_gauges(extent, stats);
        if slot.entry.group().has_changed() {
            enqueue(&mut self.unsaved, &mut slot.is_unsaved, id);
        }
        if slot.has_progress_to_report() {
            enqueue(&mut self.unreported, &mut slot.is_unreported, id);
        }
        let deadline = retry_at.into_iter().fold(slot.entry.deadline(), Millis::min);
        self.timers.set_no_later_than(deadline, id, &mut slot.timer);

        let group = slot.entry.group();
        if group.filter().is_some() && !slot.is_dirty && group.lag(extent) == 0 {
            slot.is_parked = true;
            self.by_topic.get_or_insert(topic).unparked.remove(&id);
        }
        &mut slot.entry
    }

    pub(crate) fn unsaved_count(&self) -> usize {
        self.unsaved.len()
    }

    /// Appends the progress of the group that has been unsaved for longest.
    pub(crate) fn save_next(&mut self, wal: &mut Log) -> Result<(), AppendError> {
        if let Some(slot) = self.slots.get_mut(&self.unsaved[0]) {
            wal.append_records(&[Record::Progress(slot.entry.group().progress())])?;
            slot.entry.group_mut().mark_saved();
            slot.is_unsaved = false;
        }
        self.unsaved.pop_front();
        Ok(())
    }

    pub(crate) fn mark_unreported(&mut self, id: GroupId) {
        let slot = self.slots.get_mut(&id).expect("the caller has found the group");
        enqueue(&mut self.unreported, &mut slot.is_unreported, id);
    }

    pub(crate) fn mark_reported(&mut self, id: GroupId) {
        self.slot_mut(id).is_unreported = false;
    }

    /// Takes up to `max` groups out of the queue for reports. Also returns how many are left.
    pub(crate) fn take_unreported(&mut self, max: usize) -> (Vec<GroupId>, usize) {
        let ids = self.unreported.drain(..self.unreported.len().min(max)).collect();
        (ids, self.unreported.len())
    }

    /// Adds every unsettled event to what retention must keep.
    pub(crate) fn add_retained(&self, retained: &mut RetainSet) {
        for slot in self.slots.values().filter(|slot| !slot.is_parked) {
            slot.entry.group().add_retained(retained);
        }
    }

    /// Has the groups reload the events whose files retention has just replaced.
    pub(crate) fn unload_retired(&mut self) {
        for (id, slot) in &mut self.slots {
            if slot.entry.group_mut().scheduler_mut().unload_retired() {
                enqueue(&mut self.dirty, &mut slot.is_dirty, *id);
            }
        }
    }
}

fn backlog_full(group: &Group) -> ApiError {
    let mut whose = match group.members().next().map(|(_, member)| member.client()) {
        Some(client) if *client == Name::forwarder() => "forwarding to the backend".to_owned(),
        Some(client) => format!("clientId {client:?}"),
        None => "no member".to_owned(),
    };
    if group.is_queue_group() {
        whose = format!("group {:?} (with {whose})", group.definition().name);
    }
    let (topic, cap) = (group.topic(), group.limits().backlog_bytes_max);
    let message =
        format!("the backlog of {whose} on topic {topic:?} is at its maxBacklogBytes, {cap}");
    ApiError::new(ErrorCode::BacklogFull, message)
}
