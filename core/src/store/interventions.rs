//! What only an operator does to stored state: moving a subscription, and deleting a topic.

use millrace_wal::Offset;
use millrace_wal::record::{self, Deleted, Record, Span};

use super::catalog::{Catalog, TopicId};
use super::{Setback, Store};
use crate::cache::Cause;
use crate::group::GroupId;
use crate::message::Context;
use crate::{Answer, ApiError, ErrorCode, Name, Start, Topics};

/// How far an operator's clock may be ahead of the broker's.
const SKEW_MS: u64 = 1000;

impl Catalog {
    /// The last event of a topic that its deletion covers. Retention takes the bytes in its own time.
    pub(super) fn deleted_through(&self, topic: TopicId) -> Offset {
        self.deleted.get(&topic).copied().unwrap_or_default()
    }

    /// Whether a topic was deleted, and has not been used since.
    pub(super) fn is_gone(&self, id: TopicId) -> bool {
        let topic = &self.topics[id];
        self.deleted.get(&id) == Some(&topic.extent.head)
            && !self.buckets.contains_key(&id)
            && !topic.all_groups().any(|id| self.groups[id].seat.is_direct())
    }
}

impl Store {
    /// Moves a client's group, with all its members. It keeps its id, by which dead letters find it.
    pub(super) fn seek(
        &mut self,
        client: &Name,
        topics: &Topics,
        start: Start,
        cx: &mut Context,
    ) -> Result<Answer, Setback> {
        if self.broker.config.mirroring.is_some() && start != Start::Latest {
            let message =
                "with a backend, start must be latest; to go back, subscribe anew with a start";
            return Err(ApiError::new(ErrorCode::Unsupported, message).into());
        }
        let Some(id) = self.membership(client, topics).map(|membership| membership.group) else {
            return Ok(Answer::Count(0));
        };
        let head = self.head_of(topics).offset;
        let beyond = match start {
            Start::Offset(offset) if offset > head.next() => {
                format!("the next offset is {}", head.next())
            }
            Start::Time(unix_ms) if unix_ms > cx.now.unix_ms + SKEW_MS => {
                "it is in the future".into()
            }
            _ => String::new(),
        };
        if !beyond.is_empty() {
            return Err(ApiError::parameter(format!("start is beyond the head: {beyond}")).into());
        }
        let records = self.founding_again(id, Some(start))?;
        self.commit(records, cx)?;
        self.enliven_attached(id, cx);
        Ok(Answer::Count(1))
    }

    /// The records that disband a group and found it anew at `start`.
    fn founding_again(&self, id: GroupId, start: Option<Start>) -> Result<Vec<Record>, Setback> {
        let (catalog, tracked) = (&self.catalog, &self.catalog.groups[&id]);
        let (first, not_before_ms) = self.beginning(Some(tracked.seat.topic), start);
        let definition = record::Group { first, not_before_ms, ..tracked.group.definition.clone() };
        let mut records = self.disbanding(tracked);
        records.push(Record::Group(definition));
        for id in catalog.family(id) {
            records.push(self.starting(id, Some(catalog.groups[&id].seat.topic), start)?);
        }
        records.extend(catalog.standing_of(&tracked.group));
        Ok(records)
    }

    /// Ends a topic's subscriptions, rate limit, snapshots and events. Its offsets go on where they were.
    pub(super) fn delete_topic(
        &mut self,
        name: &Name,
        cx: &mut Context,
    ) -> Result<Answer, Setback> {
        if self.is_mirrored(name) {
            let message = "the backend has this topic, and it must be deleted there";
            return Err(ApiError::new(ErrorCode::Unsupported, message).into());
        }
        let catalog = &self.catalog;
        let Some(id) = catalog.topics.get_index_of(name).filter(|id| !catalog.is_gone(*id)) else {
            return Ok(Answer::Count(0));
        };
        let (topic, mut records) = (&catalog.topics[id], Vec::new());
        for tracked in topic.all_groups().map(|id| &catalog.groups[id]) {
            if tracked.seat.is_direct() {
                records.extend(self.disbanding(tracked));
            } else if !tracked.seat.is_forwarding() {
                records.push(self.starting(tracked.group.id(), Some(id), Some(Start::Latest))?);
            }
        }
        let head = topic.extent.head.0;
        // Letters that count as replayed are neither listed nor kept.
        let replayed = Vec::from_iter((head > 0).then_some(Span { first: 1, last: head }));
        records.extend([
            Record::Topic(record::Topic { replayed, ..catalog.topic_record(id) }),
            super::buckets::limited(name, None),
            Record::Deleted(Deleted { topic: name.key().to_string(), through: head }),
        ]);
        let has_events = topic.extent.head > catalog.deleted_through(id);
        let drops = has_events.then_some(((id, Cause::Deleted), Offset(head)));
        self.record_drops(records, &drops.into_iter().collect(), cx)?;
        Ok(Answer::Count(1))
    }
}
