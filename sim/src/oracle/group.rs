//! Models one group: where it starts, which events it must receive, and its limits.

use std::collections::BTreeMap;

use millrace_core::{Config, Mode, Offset, Start, Topics};

use super::ids::MemberId;
use super::leases::{Key, Leases};
use super::limits::Limits;
use super::tasks::{Task, TaskId};
use super::topic_model::{Entry, TopicModel};
use crate::coverage::Coverage;
use crate::plan::GroupSpec;

/// Selects exactly the topics of [`Plan::topics`](crate::plan::Plan::topics).
const PATTERN: &str = "t*";

/// How many events a group reads at a time when it is dropping its oldest.
const DROP_READ_EVENTS: usize = 256;

/// A queue group, or the private group of a single subscriber.
pub(super) struct Group {
    pub(super) spec: GroupSpec,
    pub(super) limits: Limits,
    /// The member whose subscribe sets the start. Others join once the group is confirmed.
    pub(super) creator: Option<MemberId>,
    /// The group's id in the log.
    pub(super) stored_as: Option<u64>,
    /// A subscribe was answered, so no crash may lose the group.
    pub(super) is_confirmed: bool,
    /// The group's only member has asked to leave.
    pub(super) is_ending: bool,
    pub(super) has_ended: bool,
    /// The group must get no event below this offset.
    pub(super) first: Offset,
    pub(super) tasks: BTreeMap<TaskId, Task>,
    pub(super) leases: Leases,
}

impl Group {
    pub(super) fn new(spec: GroupSpec, config: &Config) -> Self {
        Self {
            limits: Limits::new(&spec, config),
            spec,
            creator: None,
            stored_as: None,
            is_confirmed: false,
            is_ending: false,
            has_ended: false,
            first: Offset(1),
            tasks: BTreeMap::new(),
            leases: Leases::default(),
        }
    }

    pub(super) fn is_queue_group(&self) -> bool {
        self.spec.mode == Mode::LoadBalance
    }

    pub(super) fn topics(&self) -> Topics {
        if self.spec.is_under_pattern {
            Topics::parse(PATTERN).expect("it is valid")
        } else {
            self.spec.topic.clone().into()
        }
    }

    /// Whether the event lies at or after the group's start, and passes its filter.
    pub(super) fn covers(&self, offset: Offset, entry: &Entry) -> bool {
        let is_early = matches!(self.spec.start, Some(Start::Time(ms)) if entry.unix_ms < ms);
        offset >= self.first && !is_early && self.spec.filter.passes(&entry.colour)
    }

    /// When the group may skip the event, if ever.
    pub(super) fn expiry_of(&self, entry: &Entry) -> Option<u64> {
        let ttl_ms = entry.ttl_ms.filter(|_| self.spec.options.respect_ttl != Some(false));
        ttl_ms.map(|ttl_ms| entry.unix_ms + ttl_ms)
    }

    pub(super) fn add_task(&mut self, id: TaskId, entry: &Entry) {
        let may_skip = self.spec.options.drop_oldest || self.expiry_of(entry).is_some();
        self.tasks.entry(id).or_insert_with(|| Task::new(entry)).must_settle = !may_skip;
    }

    /// The tasks that nothing can have settled yet.
    pub(super) fn open_tasks(&self) -> impl Iterator<Item = TaskId> {
        let tasks = self.tasks.iter().filter(|_| self.is_confirmed && !self.is_ending);
        tasks.filter(|(_, task)| task.is_open()).map(|(id, _)| *id)
    }

    pub(super) fn recover(
        &mut self,
        topic_model: &TopicModel,
        stored_before_ms: u64,
        coverage: &mut Coverage,
    ) {
        self.leases.recover();
        let topics = (&self.spec.topic, &self.spec.topic.dead_letters());
        self.tasks
            .retain(|id, task| task.recover(*id, topics, topic_model, stored_before_ms, coverage));
    }

    /// Each restart and each unsubscribe may add one attempt, unless the limit is a single attempt.
    pub(super) fn attempts_max(&self) -> u32 {
        match *self.limits.attempts.end() {
            1 => 1,
            max => max.saturating_add(self.leases.interruptions),
        }
    }

    pub(super) fn key_of(&self, event: &Entry) -> Option<Key> {
        match (self.is_queue_group() || self.spec.options.ordered) && !self.spec.options.exclusive {
            true => event.key.map(Key::Partition),
            false => Some(Key::Everything),
        }
    }

    /// The most events that the group may hold in memory: those that are delivered and not settled,
    /// and a few more. The rest of its backlog must stay on disk.
    pub(super) fn window_max(&self, topic_model: &TopicModel) -> usize {
        let unsettled =
            self.tasks.iter().filter(|(_, it)| it.acked.is_none() && it.dead_letter.is_none());
        let out = unsettled.filter(|(id, task)| task.id.is_some() || id.dead_letter.is_some());
        // Events wait for their key, up to a limit that no run comes near.
        let has_keys = self.is_queue_group() || self.spec.options.ordered;
        let waiting = if has_keys { topic_model.head(&self.spec.topic).0 as usize } else { 0 };
        // Allow for a member's free capacity, a read in progress, and a batch that never arrived.
        let ahead = 3 * self.limits.inflight_max;
        let dropping = if self.spec.options.drop_oldest { DROP_READ_EVENTS } else { 0 };
        out.count() + waiting + ahead + dropping
    }
}
