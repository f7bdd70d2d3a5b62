//! The walks of a pattern group over its topics, of which each step takes a slice.
//!
//! A group covers its new topics first. It then does what a subscribe, a seek, a change of options or
//! its removal has begun.

use millrace_wal::record::Record;

use super::Subscriptions;
use super::groups::first_position;
use super::patterns::{Placing, Refresh, Stage};
use super::rotation::after;
use super::slots::POSITION_BYTES;
use super::tasks::Priority;
use super::topic_groups::POSITION_WORK;
use crate::group::GroupId;
use crate::store::commit_log::CommitLog;
use crate::store::topics::{TopicCatalog, TopicId};
use crate::store::write_queue::WriteError;
use crate::{LOOKUP_WORK, Millis, Resource, Slice, Stats, Step, Topics};

/// How soon a walk tries again when the log has no room yet, or a compaction is in its way.
const WRITE_RETRY_MS: u64 = 1;
/// How soon a group looks again whether its account has room.
pub(super) const MEMORY_RETRY_MS: u64 = 100;

pub(crate) struct PatternWalker<'a> {
    pub(crate) subscriptions: &'a mut Subscriptions,
    pub(crate) topics: &'a mut TopicCatalog,
    pub(crate) log: &'a mut CommitLog,
    pub(crate) stats: &'a Stats,
}

impl PatternWalker<'_> {
    /// Takes a step. Returns the topics on which it has removed a group, or the pattern's own.
    pub(crate) fn step(&mut self, id: GroupId, slice: Slice, now: Millis) -> Vec<TopicId> {
        let mut left = Vec::new();
        let Some(entry) = self.subscriptions.groups.get(id).filter(|it| it.pattern.is_some())
        else {
            return left;
        };
        let was_busy = entry.is_busy();
        let result = self.walk(id, slice, now, &mut left);
        let Subscriptions { groups, ended_walks, .. } = self.subscriptions;
        let error = match result {
            Ok(Step::Done) => None,
            Ok(Step::More) => {
                groups.queue(id, Priority::Foreground);
                None
            }
            Err(WriteError::Wait(_)) => {
                groups.set_timer(id, now.after(WRITE_RETRY_MS));
                None
            }
            Err(WriteError::Refused(error)) => {
                groups.known(id).pattern_mut().placing = None;
                Some(error)
            }
        };
        if was_busy && !groups.get(id).is_some_and(|entry| entry.is_busy()) {
            ended_walks.push_back((id, error));
        }
        left
    }

    fn walk(
        &mut self,
        id: GroupId,
        slice: Slice,
        now: Millis,
        left: &mut Vec<TopicId>,
    ) -> Result<Step, WriteError> {
        loop {
            let mut topic_groups = self.subscriptions.topic_groups(self.topics);
            let has_new_topic = topic_groups.has_new_topic(id);
            let is_removed = topic_groups.pattern(id).stage == Stage::Removed;
            if has_new_topic && (is_removed || topic_groups.has_room(id)) {
                topic_groups.cover_next(id);
                self.stats.charge(POSITION_WORK);
            } else if is_removed {
                let Some(&topic) = topic_groups.pattern(id).topics.first() else {
                    left.push(self.subscriptions.changes(self.topics).remove_group(id));
                    return Ok(Step::Done);
                };
                self.remove_from(id, topic)?;
                left.push(topic);
            } else if let Some(refresh) = topic_groups.pattern(id).refresh {
                self.refresh_next(id, refresh);
            } else if topic_groups.pattern(id).placing.is_some() {
                self.place_next(id, has_new_topic)?;
            } else {
                if has_new_topic {
                    self.subscriptions.groups.set_timer(id, now.after(MEMORY_RETRY_MS));
                }
                return Ok(Step::Done);
            }
            if slice.is_over(self.stats) {
                return Ok(Step::More);
            }
        }
    }

    /// In a cluster, the meta store keeps the positions instead.
    fn store(&mut self, record: Record) -> Result<(), WriteError> {
        if self.subscriptions.groups.set.config.instance_id.is_none() {
            self.log.wal_mut().append_records(&[record])?;
        }
        Ok(())
    }

    /// Removes a group's position on a topic, which keeps its ack floor. Without that, a topic only sends
    /// its next subscriber older events, so a full disk does not stop the removal.
    fn remove_from(&mut self, id: GroupId, topic: TopicId) -> Result<(), WriteError> {
        let topic_group = self.subscriptions.topic_groups(self.topics).id_on(id, topic);
        let is_stored = self.subscriptions.groups.known(id).pattern_mut().was_stored;
        let floor =
            self.subscriptions.planner(self.topics, self.log.wal()).floor_record(topic_group);
        if let Some(record) = floor.filter(|_| is_stored) {
            if let Err(wait @ WriteError::Wait(_)) = self.store(Record::Topic(record.clone())) {
                return Err(wait);
            }
            self.topics.apply_topic(topic, &record);
        }
        self.subscriptions.topic_groups(self.topics).remove(topic_group);
        self.stats.charge(2 * POSITION_WORK);
        Ok(())
    }

    /// Queues one more per-topic group for the step in which it takes over a change.
    fn refresh_next(&mut self, id: GroupId, refresh: Refresh) {
        let mut topic_groups = self.subscriptions.topic_groups(self.topics);
        let pattern = topic_groups.pattern(id);
        let concerned = if refresh.is_of_members { &pattern.with_members } else { &pattern.topics };
        let next = concerned.range(after(refresh.after)).next().copied();
        pattern.refresh = next.map(|topic| Refresh { after: Some(topic), ..refresh });
        let Some(topic) = next else {
            return self.subscriptions.changes(self.topics).index_pattern_filter(id);
        };
        let topic_group = topic_groups.id_on(id, topic);
        // A parked group is unparked now, while the old filter still says how far it has come.
        if self.subscriptions.groups.slots[topic_group].is_parked || refresh.is_of_members {
            self.subscriptions.groups.mark_dirty(topic_group, self.topics);
        } else {
            self.subscriptions.groups.queue(topic_group, Priority::Background);
        }
        self.stats.charge(10 * LOOKUP_WORK);
    }

    /// Gives the group its position on one more topic, in place of any that it has there.
    fn place_next(&mut self, id: GroupId, is_out_of_room: bool) -> Result<(), WriteError> {
        let entry = &self.subscriptions.groups[id];
        let pattern = entry.pattern.as_ref().expect("it is a pattern group");
        let Placing { start, after } = pattern.placing.as_ref().expect("it is being placed");
        let selected = Topics::from_key(entry.group().topic().key());
        let Some((name, topic)) = self.topics.next_with_prefix_of(&selected, after.as_ref()) else {
            self.subscriptions.groups.known(id).pattern_mut().placing = None;
            return Ok(());
        };
        let (start, name, is_new) = (*start, name.clone(), !pattern.topics.contains(&topic));
        self.stats.charge(6 * LOOKUP_WORK);
        // A topic that was made during a subscribe is covered from its first event already.
        if selected.matches(name.key()) && (is_new || pattern.stage == Stage::Stored) {
            if is_new || is_out_of_room {
                entry.account().check(Resource::Memory, POSITION_BYTES as u64)?;
            }
            let position = self.subscriptions.planner(self.topics, self.log.wal()).start_position(
                Some(topic),
                start,
                entry.group().view(),
            )?;
            let topic_group = self.subscriptions.topic_groups(self.topics).id_on(id, topic);
            // A start gives a group the first position on each topic for which it finds no record.
            if !is_new || position != first_position(topic, self.topics) {
                self.store(Record::Progress(position.progress(topic_group)))?;
            }
            if !is_new {
                self.subscriptions.topic_groups(self.topics).remove(topic_group);
            }
            self.subscriptions.groups.insert_resting(id, topic, position, self.topics);
            self.stats.charge(POSITION_WORK);
        }
        self.subscriptions.groups.known(id).pattern_mut().placing =
            Some(Placing { start, after: Some(name) });
        Ok(())
    }
}
