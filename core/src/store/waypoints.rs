//! Finds a place in the log from a place in the backend.
//!
//! In a cluster, each mirror remembers at a few places where the backend's topic stood. They thin out
//! with age, so the way from one to any later place is a fraction of the way from there to the head.

use millrace_wal::Position;

use super::Store;
use super::catalog::TopicId;
use crate::cursor::FeedPosition;
use crate::message::Context;
use crate::partition_offsets::TopicOffsets;
use crate::{Millis, Name, PartitionOffsets, Resync, Topics};

const WAYPOINTS_MAX: usize = 24;
const APART_MS_MIN: u64 = 250;

#[derive(Default)]
pub(super) struct Waypoints(Vec<Waypoint>);

struct Waypoint {
    at: Millis,
    place: FeedPosition,
    partition_offsets: PartitionOffsets,
}

impl Waypoints {
    /// The log is whole from `whole_from` on, and nobody can go on from before that.
    pub(super) fn note(
        &mut self,
        place: FeedPosition,
        partition_offsets: &PartitionOffsets,
        now: Millis,
        whole_from: Position,
    ) {
        let all = &mut self.0;
        if all.last().is_some_and(|last| now.0 < last.at.0 + APART_MS_MIN) {
            return;
        }
        all.retain(|waypoint| waypoint.place.position() >= whole_from);
        all.push(Waypoint { at: now, place, partition_offsets: partition_offsets.clone() });
        if all.len() > WAYPOINTS_MAX {
            let gap_for_its_age = |index: &usize| {
                let (before, after) = (all[index - 1].at.0, all[index + 1].at.0);
                (after - before) * 1024 / (now.0 - before)
            };
            let spare = (1..WAYPOINTS_MAX).min_by_key(gap_for_its_age).expect("there are several");
            all.remove(spare);
        }
    }
}

impl Store {
    /// The places in a mirror whose frontiers are known, from the oldest to its head. There are none
    /// before the backend has said where the topic stands.
    pub(super) fn waypoints(
        &self,
        topic: TopicId,
    ) -> impl DoubleEndedIterator<Item = (FeedPosition, &PartitionOffsets)> {
        let head =
            FeedPosition { offset: self.catalog.topics[topic].extent.head, mark: self.log.tail() };
        let mirror = self.catalog.mirrors.get(&topic).filter(|mirror| mirror.is_surveyed);
        mirror.into_iter().flat_map(move |mirror| {
            let earlier = mirror.waypoints.0.iter().map(|it| (it.place, &it.partition_offsets));
            let earlier = earlier.filter(|(place, _)| place.position() >= self.log.whole_from());
            earlier.chain([(head, &mirror.next)])
        })
    }

    /// The latest of them from which everything beyond `partition_offsets` follows.
    pub(super) fn waypoint_before(
        &self,
        topic: TopicId,
        partition_offsets: &PartitionOffsets,
    ) -> Option<(FeedPosition, &PartitionOffsets)> {
        self.waypoints(topic).rfind(|(_, there)| partition_offsets.has_reached(there))
    }

    pub(super) fn mirrors_of(&self, topics: &Topics) -> impl Iterator<Item = (TopicId, &Name)> {
        let ids = match topics.single().map(|topic| self.catalog.topics.get_index_of(topic)) {
            Some(id) => id.map_or(0..0, |id| id..id + 1),
            None => 0..TopicId::MAX,
        };
        let mirrors =
            self.catalog.mirrors.range(ids).map(|(id, _)| (*id, self.catalog.name_of(*id)));
        mirrors.filter(|(_, name)| !name.is_internal() && topics.covers(name))
    }

    /// In a cluster: where the head is in the backend.
    pub(super) fn head_bearings(&self, topics: &Topics) -> Option<TopicOffsets> {
        self.is_in_cluster().then(|| {
            let mut topic_offsets = TopicOffsets::default();
            for (id, name) in self.mirrors_of(topics) {
                topic_offsets
                    .change(name.key(), |it| it.clone_from(&self.catalog.mirrors[&id].next));
            }
            topic_offsets
        })
    }

    /// A place from which everything beyond `topic_offsets` follows.
    pub(super) fn place_before(
        &self,
        topics: &Topics,
        topic_offsets: &TopicOffsets,
        cx: &Context,
    ) -> Result<FeedPosition, Resync> {
        let mut own =
            topic_offsets.iter().filter(|(topic, _)| cx.placement.log_of(topic) == self.id);
        let is_unknown = |topic: &Name| {
            self.catalog
                .topics
                .get_index_of(topic)
                .is_none_or(|id| self.waypoints(id).next().is_none())
        };
        if topics.name().is_dead_letters() || own.any(|(topic, _)| is_unknown(topic)) {
            return Err(Resync::OtherHistory);
        }
        let (mut earliest, unread) = (self.head_of(topics), PartitionOffsets::default());
        for (id, name) in self.mirrors_of(topics) {
            let partition_offsets = topic_offsets.of(name.key()).unwrap_or(&unread);
            let (place, _) =
                self.waypoint_before(id, partition_offsets).ok_or(Resync::Retention)?;
            if place.position() < earliest.position() {
                earliest = if topics.single().is_some() {
                    place
                } else {
                    FeedPosition { mark: place.mark, ..earliest }
                };
            }
        }
        Ok(earliest)
    }
}
