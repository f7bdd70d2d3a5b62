//! Refuses events for which a topic has no room, and keeps the broker's list of such topics true.
//!
//! A topic is listed from its first refusal until it would take what it refused.

use std::collections::BTreeMap;

use millrace_wal::{AppendError, Log};

use super::backlog_budget::BacklogBudget;
use super::subscriptions::{GroupStatus, GroupStatuses};
use super::topics::{TopicCatalog, TopicId};
use crate::refusals::LogRefusals;
use crate::{ApiError, Broker, ErrorCode, LOOKUP_WORK, Name, Refusal, Stats};

/// The most topics of one log that are listed.
const TOPICS_MAX: usize = 32;

/// The size of some events.
#[derive(Clone, Copy, Default)]
pub(super) struct BatchSize {
    /// What counts against a subscription's `maxBacklogBytes`. `None` if that does not apply.
    pub(super) json_bytes: Option<u64>,
    pub(super) stored_bytes: u64,
}

pub(super) struct Refusing {
    pub(super) budget: BacklogBudget,
    /// The last batch that each listed topic refused.
    topics: BTreeMap<Name, BatchSize>,
    has_new_topic: bool,
    listed: LogRefusals,
}

impl Refusing {
    pub(super) fn new(broker: &Broker) -> Self {
        let (budget, topics, has_new_topic) = Default::default();
        Self { budget, topics, has_new_topic, listed: broker.refusals.add_log() }
    }

    /// Refuses events that a backlog has no room for.
    pub(super) fn check(
        &mut self,
        topic: TopicId,
        size: BatchSize,
        groups: GroupStatuses<'_>,
        topics: &TopicCatalog,
        stats: &Stats,
    ) -> Result<(), ApiError> {
        let Some((group, cap)) = self.find_cause(topic, size, groups) else { return Ok(()) };
        let name = topics.name(topic);
        self.on_refused(name, size);
        stats.backlog_refusals.add(1);
        stats.publishes_failed.add(cap.is_none().into());
        let backlog = format!("the backlog of {} on topic {name:?}", group.describe());
        Err(match cap {
            Some(cap) => ApiError::new(
                ErrorCode::BacklogFull,
                format!("{backlog} is at its maxBacklogBytes, {cap}"),
            ),
            None => ApiError::new(
                ErrorCode::RetentionFull,
                format!(
                    "backlogs fill their part of millrace.wal.retention.size, and {backlog} is among the largest"
                ),
            ),
        })
    }

    /// Whether the broker's own events for a topic must wait: its dead letters, or its mirror's.
    pub(super) fn must_wait(
        &mut self,
        name: &Name,
        groups: GroupStatuses<'_>,
        topics: &TopicCatalog,
    ) -> bool {
        let cause = topics.find(name.key()).and_then(|it| self.budget.find_over(it, 0, groups));
        cause.inspect(|_| self.on_refused(name, BatchSize::default())).is_some()
    }

    /// The group that has no room, and its own cap if that is the reason.
    fn find_cause<'a>(
        &self,
        topic: TopicId,
        size: BatchSize,
        groups: GroupStatuses<'a>,
    ) -> Option<(GroupStatus<'a>, Option<u64>)> {
        match size.json_bytes.and_then(|bytes| groups.find_full(topic, bytes)) {
            Some((group, cap)) => Some((group, Some(cap))),
            None => Some((self.budget.find_over(topic, size.stored_bytes, groups)?, None)),
        }
    }

    /// Lists a topic at the end of the turn, if a backlog or a full disk is then still the reason.
    pub(super) fn on_refused(&mut self, topic: &Name, size: BatchSize) {
        if self.topics.len() < TOPICS_MAX || self.topics.contains_key(topic) {
            self.has_new_topic |= self.topics.insert(topic.clone(), size).is_none();
        }
    }

    /// Asks each listed topic again, if `is_due` or the list has grown.
    pub(super) fn update_list(
        &mut self,
        is_due: bool,
        groups: GroupStatuses<'_>,
        topics: &TopicCatalog,
        wal: &Log,
        stats: &Stats,
    ) {
        if self.topics.is_empty() || !(std::mem::take(&mut self.has_new_topic) || is_due) {
            return;
        }
        let is_disk_full = wal.allocation_error() == Some(AppendError::DiskFull);
        let mut refusals = Vec::new();
        for (topic, size) in std::mem::take(&mut self.topics) {
            stats.charge(8 * LOOKUP_WORK);
            let cause = topics.find(topic.key()).and_then(|id| self.find_cause(id, size, groups));
            let code = match cause {
                Some((_, Some(_))) => ErrorCode::BacklogFull,
                Some((_, None)) => ErrorCode::RetentionFull,
                None if is_disk_full => ErrorCode::DiskFull,
                None => continue,
            };
            let subscription = cause.map(|(group, _)| group.describe());
            refusals.push(Refusal { topic: topic.to_shared(), code, subscription });
            self.topics.insert(topic, size);
        }
        self.listed.set(refusals);
    }
}
