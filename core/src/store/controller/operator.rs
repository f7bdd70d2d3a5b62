//! The writes that only an operator makes.

use super::{Controller, Outcome, REMOVALS_MAX};
use crate::cache::DropCause;
use crate::cluster::GroupKey;
use crate::message::Context;
use crate::store::feeds::FeedSource;
use crate::store::topics::rate_limit_record;
use crate::store::write_queue::WriteError;
use crate::{Answer, ApiError, ErrorCode, Name, RateLimit, Start, Topics};
use millrace_wal::record::Record;

/// How far an operator's clock may be ahead of the broker's.
const SKEW_MS: u64 = 1000;

impl Controller<'_> {
    /// Removes a group with its backlog, whether or not it has members.
    pub(super) fn remove_group(
        &mut self,
        key: &GroupKey,
        cx: &mut Context,
    ) -> Result<Outcome, WriteError> {
        let Some(id) = self.find_group(key) else { return Ok(Outcome::Done(Answer::Count(0))) };
        if self.is_busy(id) {
            return Ok(Outcome::Blocked(id));
        }
        let (planner, group) = (self.planner(), self.subscriptions.groups()[id].group());
        if group.member_count() > REMOVALS_MAX {
            let members = group.members().take(REMOVALS_MAX);
            self.commit(members.flat_map(|(_, it)| planner.leave(id, it.client())).collect(), cx)?;
            return Ok(Outcome::Again);
        }
        self.commit(planner.remove_group(id), cx)?;
        Ok(self.after_walk(Some(id), Answer::Count(1)))
    }

    /// Moves a client's group, with all its members. It keeps its id, by which dead letters find it.
    pub(super) fn seek(
        &mut self,
        client: &Name,
        selected: &Topics,
        start: Start,
        cx: &mut Context,
    ) -> Result<Outcome, WriteError> {
        if self.mirrors.is_enabled() && start != Start::Latest {
            let message =
                "with a backend, start must be latest; to go back, subscribe anew with a start";
            return Err(ApiError::new(ErrorCode::Unsupported, message).into());
        }
        let Some(id) = self.planner().find_subscription(client, selected) else {
            return Ok(Outcome::Done(Answer::Count(0)));
        };
        if self.is_busy(id) {
            return Ok(Outcome::Blocked(id));
        }
        let next = self.topics.feed_head(selected, self.log.wal()).offset.next();
        let beyond =
            |why| Err(ApiError::parameter(format!("start is beyond the head: {why}")).into());
        match start {
            Start::Offset(offset) if offset > next => {
                return beyond(format!("the next offset is {next}"));
            }
            Start::Time(unix_ms) if unix_ms > cx.now.unix_ms + SKEW_MS => {
                return beyond("it is in the future".to_owned());
            }
            _ => {}
        }
        if selected.single().is_some() {
            self.commit(self.planner().seek(id, start)?, cx)?;
            self.subscriptions.consumers(self.topics).touch_attached(id, cx.now.steady);
        } else {
            let definition = self.subscriptions.groups()[id].group().definition().clone();
            self.commit(
                vec![Record::Group(self.planner().starting_at(
                    definition,
                    None,
                    Some(start),
                    None,
                ))],
                cx,
            )?;
            self.subscriptions.changes(self.topics).move_pattern(id, Some(start));
        }
        Ok(self.after_walk(Some(id), Answer::Count(1)))
    }

    /// Sets or removes a topic's rate limit. The answer is a count of one if it had a limit.
    pub(in crate::store) fn set_rate_limit(
        &mut self,
        name: &Name,
        limit: Option<RateLimit>,
        cx: &mut Context,
    ) -> Result<Answer, WriteError> {
        let topic = self.topics.find(name.key());
        let had_one = topic.is_some_and(|id| self.topics.rate_limit(id).is_some());
        if limit.is_some() {
            self.admit(name, None)?;
        }
        if had_one || limit.is_some() {
            self.commit(vec![rate_limit_record(name, limit)], cx)?;
        }
        Ok(Answer::Count(had_one.into()))
    }

    /// Ends a topic's subscriptions, rate limit, snapshots and events.
    pub(super) fn delete_topic(
        &mut self,
        name: &Name,
        feeds: &mut FeedSource,
        cx: &mut Context,
    ) -> Result<Outcome, WriteError> {
        if self.mirrors.is_mirrored(name) {
            let message = "the backend has this topic, and it must be deleted there";
            return Err(ApiError::new(ErrorCode::Unsupported, message).into());
        }
        let (topics, groups) = (&*self.topics, self.subscriptions.groups());
        let Some(id) = topics.find(name.key()).filter(|id| !groups.is_topic_gone(*id, topics))
        else {
            return Ok(Outcome::Done(Answer::Count(0)));
        };
        let direct = groups.direct_of(id).take(REMOVALS_MAX);
        let mut records =
            Vec::from_iter(direct.flat_map(|it| self.planner().remove_group(it.group().id())));
        if groups.direct_of(id).nth(REMOVALS_MAX).is_some() {
            self.commit(records, cx)?;
            return Ok(Outcome::Again);
        }
        records.extend(topics.deletion_records(id));
        let head = topics.extent(id).head;
        let drop = (head > topics.deleted_through(id)).then_some(((id, DropCause::Deleted), head));
        let drops = drop.into_iter().collect();
        feeds.append_drops(&records, &drops, topics, self.log.wal_mut(), cx)?;
        self.apply_records(records, cx);
        self.subscriptions.changes(self.topics).on_topic_deleted(id);
        Ok(Outcome::Done(Answer::Count(1)))
    }
}
