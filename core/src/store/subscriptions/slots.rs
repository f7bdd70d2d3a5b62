//! Every group of one log by its id, and the queues of those that need a step, a save or a report.
//!
//! A per-topic group with nothing in flight *rests*: it is then only a position, and has no entry.

use std::collections::{BTreeMap, VecDeque};
use std::ops::{Index, RangeBounds};

use millrace_wal::record::Record;
use millrace_wal::{AppendError, Log};

use super::entry::GroupEntry;
use super::tasks::{Lane, Priority, Tasks};
use crate::group::{GroupId, ReadPosition};
use crate::store::topics::TopicId;
use crate::{LOOKUP_WORK, Stats};

/// About what a resting group takes in this table and in the indexes.
pub(super) const POSITION_BYTES: usize = 200;

pub(super) struct Slot {
    pub(super) topic: TopicId,
    /// The group that has the options and the members: the pattern group, or else this one.
    pub(super) subscription: GroupId,
    pub(super) entry: Option<Box<GroupEntry>>,
    /// The position of a resting group. For any group that is not parked, the topic's backlogs have it
    /// under these `taken_bytes`.
    pub(super) position: ReadPosition,
    pub(super) is_parked: bool,
    /// The group has created its topic's index, and its pattern group pays for that.
    pub(super) has_created_index: bool,
    /// For each [`Priority`], whether the group is among those that its topic will wake.
    pub(super) is_waiting: [bool; 2],
    /// The priority with which it is queued for a step.
    pub(super) queued: Option<Priority>,
    is_unsaved: bool,
    is_unreported: bool,
}

impl Slot {
    pub(super) fn new(topic: TopicId, subscription: GroupId, position: ReadPosition) -> Self {
        let (entry, is_parked, has_created_index, is_waiting) = Default::default();
        let (queued, is_unsaved, is_unreported) = Default::default();
        Self {
            topic,
            subscription,
            entry,
            position,
            is_parked,
            has_created_index,
            is_waiting,
            queued,
            is_unsaved,
            is_unreported,
        }
    }

    pub(super) fn entry_mut(&mut self) -> &mut GroupEntry {
        self.entry.as_mut().expect("the group is not resting")
    }

    pub(super) fn position(&self) -> ReadPosition {
        self.entry.as_ref().map_or(self.position, |entry| entry.group().position())
    }

    /// Queues the group for a step, unless it is queued with this priority already.
    pub(super) fn queue(&mut self, id: GroupId, priority: Priority, tasks: &mut Tasks) {
        if self.queued < Some(priority) {
            self.queued = Some(priority);
            let entry = self.entry.as_ref().filter(|_| priority == Priority::Foreground);
            tasks.push_step(entry.map_or(Lane::Background, |entry| entry.lane()), id);
        }
    }
}

#[derive(Default)]
pub(super) struct Slots {
    all: BTreeMap<GroupId, Slot>,
    /// The groups whose progress has changed since it was saved.
    unsaved: VecDeque<GroupId>,
    /// The groups whose progress has changed since it was reported to the cluster.
    unreported: VecDeque<GroupId>,
}

impl Index<GroupId> for Slots {
    type Output = Slot;

    fn index(&self, id: GroupId) -> &Slot {
        &self.all[&id]
    }
}

impl Slots {
    pub(super) fn len(&self) -> usize {
        self.all.len()
    }

    pub(super) fn get(&self, id: GroupId) -> Option<&Slot> {
        self.all.get(&id)
    }

    pub(super) fn get_mut(&mut self, id: GroupId) -> Option<&mut Slot> {
        self.all.get_mut(&id)
    }

    pub(super) fn known(&mut self, id: GroupId) -> &mut Slot {
        self.get_mut(id).expect("the caller has found the group")
    }

    pub(super) fn range(
        &self,
        ids: impl RangeBounds<GroupId>,
    ) -> impl Iterator<Item = (GroupId, &Slot)> {
        self.all.range(ids).map(|(id, slot)| (*id, slot))
    }

    pub(super) fn insert(&mut self, id: GroupId, slot: Slot) {
        self.all.insert(id, slot);
    }

    /// The queues skip the id when they come to it.
    pub(super) fn remove(&mut self, id: GroupId) -> Slot {
        self.all.remove(&id).expect("the caller has found the group")
    }

    pub(super) fn mark_unsaved(&mut self, id: GroupId) {
        if !std::mem::replace(&mut self.known(id).is_unsaved, true) {
            self.unsaved.push_back(id);
        }
    }

    pub(super) fn unsaved_count(&self) -> usize {
        self.unsaved.len()
    }

    /// Appends the progress of the group that has been unsaved for longest.
    pub(super) fn save_next(&mut self, wal: &mut Log, stats: &Stats) -> Result<(), AppendError> {
        let id = self.unsaved[0];
        stats.charge(LOOKUP_WORK);
        if let Some(slot) = self.all.get_mut(&id) {
            match &mut slot.entry {
                Some(entry) => entry.save(wal, stats)?,
                None => wal.append_records(&[Record::Progress(slot.position.progress(id))])?,
            }
            slot.is_unsaved = false;
        }
        self.unsaved.pop_front();
        Ok(())
    }

    pub(super) fn set_unreported(&mut self, id: GroupId, is_unreported: bool) {
        if !std::mem::replace(&mut self.known(id).is_unreported, is_unreported) && is_unreported {
            self.unreported.push_back(id);
        }
    }

    /// Takes up to `max` groups out of the queue for reports. Also returns how many are left.
    pub(super) fn take_unreported(&mut self, max: usize) -> (Vec<GroupId>, usize) {
        let ids = self.unreported.drain(..self.unreported.len().min(max)).collect();
        (ids, self.unreported.len())
    }
}
