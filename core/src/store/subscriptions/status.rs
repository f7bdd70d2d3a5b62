//! Answers questions about the groups of a log, whether they are active, resting or parked.

use std::ops::RangeBounds;

use millrace_wal::record::Record;

use millrace_wal::{Offset, RetainSet};

use xxhash_rust::xxh3::xxh3_64;

use super::entry::{GroupEntry, RUN_WORK};
use super::groups::GroupTable;
use super::slots::Slot;
use crate::group::{Group, GroupId, ReadPosition, default_backlog_bytes_max};
use crate::store::topics::{TopicCatalog, TopicId};
use crate::{LOOKUP_WORK, Name, Slice, Stats};

/// The groups of a log, borrowed for reading.
#[derive(Clone, Copy)]
pub(crate) struct GroupStatuses<'a> {
    pub(super) groups: &'a GroupTable,
    pub(super) topics: &'a TopicCatalog,
}

/// How far one group has come in one topic.
#[derive(Clone, Copy)]
pub(crate) struct GroupStatus<'a> {
    pub(crate) id: GroupId,
    pub(crate) topic: TopicId,
    /// What has the options and the members: the pattern group, or else the group itself.
    pub(crate) subscription: &'a GroupEntry,
    /// Absent while the group rests.
    pub(crate) active: Option<&'a Group>,
    pub(crate) is_parked: bool,
    /// Every event up to this one is settled.
    pub(crate) floor: Offset,
    /// How many events it has yet to settle, and their JSON bytes.
    pub(crate) lag: u64,
    pub(crate) backlog_bytes: u64,
}

/// Where the search for the events that groups need goes on.
#[derive(Clone, Copy)]
pub(crate) enum RetainFrom {
    Uncovered(TopicId),
    /// At this group, and in its window at this offset.
    Groups(GroupId, Offset),
}

impl RetainFrom {
    /// Uncovered topics come first, since one may get its group during the search.
    pub(crate) const START: Self = Self::Uncovered(0);
}

impl<'a> GroupStatuses<'a> {
    pub(crate) fn get(self, id: GroupId) -> Option<GroupStatus<'a>> {
        Some(self.status(id, self.groups.slots.get(id)?))
    }

    pub(crate) fn range(
        self,
        ids: impl RangeBounds<GroupId>,
    ) -> impl Iterator<Item = GroupStatus<'a>> {
        self.groups.slots.range(ids).map(move |(id, slot)| self.status(id, slot))
    }

    pub(crate) fn on_topic(self, topic: TopicId) -> impl Iterator<Item = GroupStatus<'a>> {
        self.groups.ids_on(topic).filter_map(move |id| self.get(id))
    }

    fn status(self, id: GroupId, slot: &'a Slot) -> GroupStatus<'a> {
        let (topic, is_parked) = (slot.topic, slot.is_parked);
        let (extent, position) = (self.topics.extent(topic), self.position(slot));
        let active = slot.entry.as_ref().map(|entry| entry.group());
        let (floor, lag, backlog_bytes) = match active.filter(|_| !is_parked) {
            Some(group) => (group.floor(), group.lag(extent), group.backlog_bytes(extent)),
            None => (
                position.next.previous(),
                extent.head.next().0.saturating_sub(position.next.0),
                extent.bytes.saturating_sub(position.taken_bytes),
            ),
        };
        let subscription = &self.groups[slot.subscription];
        GroupStatus { id, topic, subscription, active, is_parked, floor, lag, backlog_bytes }
    }

    fn position(self, slot: &Slot) -> ReadPosition {
        let own = slot.position();
        let parked = self.groups.by_topic.get(slot.topic).and_then(|index| index.parked.as_ref());
        let skipped_to = parked.filter(|_| slot.is_parked).map(|parked| parked.position());
        skipped_to.filter(|it| it.next > own.next).unwrap_or(own)
    }

    /// A part of a group's progress for a checkpoint, and the offset at which the next part begins.
    pub(crate) fn checkpoint_progress(self, id: GroupId, from: Offset) -> (Record, Option<Offset>) {
        let slot = &self.groups.slots[id];
        match slot.entry.as_ref().filter(|_| !slot.is_parked) {
            Some(entry) => entry.group().checkpoint_progress(from),
            None => (Record::Progress(self.position(slot).progress(id)), None),
        }
    }

    /// The largest backlog on a topic. That of an uncovered topic is all of it.
    pub(crate) fn largest_backlog(self, topic: TopicId) -> Option<GroupStatus<'a>> {
        let Some(pattern) = self.groups.patterns.uncovered_by(topic) else {
            return self.get(self.groups.by_topic.get(topic)?.backlogs.largest()?);
        };
        let subscription = self.groups.direct_of(pattern).next()?;
        let (id, extent, floor) = (
            subscription.group().id(),
            self.topics.extent(topic),
            self.topics.deleted_through(topic),
        );
        let (lag, backlog_bytes) = (extent.head.0 - floor.0, extent.bytes);
        Some(GroupStatus {
            id,
            topic,
            subscription,
            active: None,
            is_parked: false,
            floor,
            lag,
            backlog_bytes,
        })
    }

    /// A group that events of this size would take over its cap, and that cap.
    pub(crate) fn find_full(
        self,
        topic: TopicId,
        more_bytes: u64,
    ) -> Option<(GroupStatus<'a>, u64)> {
        let backlogs = &self.groups.by_topic.get(topic)?.backlogs;
        let default_cap = default_backlog_bytes_max(&self.groups.set.config);
        let (id, cap) =
            backlogs.find_full(self.topics.extent(topic).bytes, more_bytes, default_cap)?;
        Some((self.get(id).expect("an indexed group exists"), cap))
    }

    /// Adds a slice of the events that retention must keep for the groups. Returns where to go on,
    /// unless that was all. No group may be moved back until the compaction has ended.
    pub(crate) fn add_retained(
        self,
        from: RetainFrom,
        retained: &mut RetainSet,
        slice: Slice,
        stats: &Stats,
    ) -> Option<RetainFrom> {
        let keep_from = |retained: &mut RetainSet, topic, first| {
            retained.add_range(self.topics.name(topic).key(), first..=Offset(u64::MAX));
            stats.charge(3 * LOOKUP_WORK);
        };
        let (first, first_offset) = match from {
            RetainFrom::Uncovered(mut from) => {
                while let Some(topic) = self.groups.patterns.next_uncovered(from) {
                    keep_from(retained, topic, self.topics.deleted_through(topic).next());
                    from = topic + 1;
                    if slice.is_over(stats) {
                        return Some(RetainFrom::Uncovered(from));
                    }
                }
                (GroupId(0), Offset(0))
            }
            RetainFrom::Groups(first, offset) => (first, offset),
        };
        for (id, slot) in self.groups.slots.range(first..) {
            if id != first && slice.is_over(stats) {
                return Some(RetainFrom::Groups(id, Offset(0)));
            }
            keep_from(retained, slot.topic, self.position(slot).next);
            // Dead letters are shared out between users, or else between subscriptions.
            let user = self.groups[slot.subscription].account().user();
            retained.add_owner(
                id.0,
                user.map_or(slot.subscription.0, |it| xxh3_64(it.key().as_bytes())),
            );
            if let Some(entry) = &slot.entry {
                let (group, from) =
                    (entry.group(), if id == first { first_offset } else { Offset(0) });
                stats.charge(RUN_WORK * group.pending().min(group.limits().record_events_max));
                if let Some(next) = group.add_retained(from, retained) {
                    return Some(RetainFrom::Groups(id, next));
                }
            }
        }
        None
    }
}

impl GroupStatus<'_> {
    /// Names the subscription, for a message.
    pub(crate) fn describe(&self) -> String {
        let group = self.subscription.group();
        let mut whose = match group.members().next().map(|(_, member)| member.client()) {
            Some(client) if *client == Name::forwarder() => "forwarding to the backend".to_owned(),
            Some(client) => format!("clientId {client:?}"),
            None => "no member".to_owned(),
        };
        if group.is_queue_group() {
            whose = format!("group {:?} (with {whose})", group.definition().name);
        }
        if group.topic().is_pattern() {
            whose += &format!(" under the pattern {:?}", group.topic());
        }
        whose
    }
}
