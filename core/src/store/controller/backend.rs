//! The writes that concern a backend or a cluster: following a topic, and taking over a group.

use super::Controller;
use crate::cluster::{GroupQuery, GroupReport, OwnedGroup};
use crate::message::{Context, Subscriber};
use crate::store::mirrors::new_private_mirror;
use crate::store::ownership::{self, Takeover};
use crate::store::refusing::{BatchSize, Refusing};
use crate::store::topics::TopicId;
use crate::store::write_queue::WriteError;
use crate::{Answer, ApiError, Events, Mode, Name, Start, Subscription, Topics};
use millrace_wal::Position;
use millrace_wal::record::{GroupRemoved, Record};

impl Controller<'_> {
    /// The mirror through which to subscribe to a topic of the backend, and the start within that.
    /// Adds to `records` what has to be stored with the subscription.
    pub(super) fn choose_mirror(
        &mut self,
        topic: &Name,
        request: &Subscription,
        subscriber: &Subscriber,
        records: &mut Vec<Record>,
        cx: &mut Context,
    ) -> Result<(Topics, Option<Start>), WriteError> {
        if let Some(mirror) =
            self.mirrors.internal_topic_of(&request.client, topic, self.topics, self.subscriptions)
        {
            return Ok((mirror, None));
        }
        let (shared, _) = self.follow_durably(topic, cx)?;
        let groups = self.subscriptions.groups();
        let existing = self.mirrors.find_queue_group(topic, &request.group, self.topics, groups);
        let existing = existing.filter(|_| request.mode == Mode::LoadBalance);
        if let Some(group) = existing.filter(|it| it.member_count() > 0 || request.start.is_none())
        {
            return Ok((group.topic().clone().into(), None));
        }
        let shared = self.mirrors.get(shared).expect("it was just followed");
        let start = shared.private_start(request.start, self.config, self.log.wal())?;
        // A subscribe replaces an empty queue group by itself only within the shared mirror.
        if let Some(group) = existing.filter(|it| start.is_some() || it.topic().is_private()) {
            records.extend(self.planner().replace_group(group, subscriber)?);
        }
        let Some((since_ms, next)) = start else {
            return Ok((request.topics.clone(), request.start));
        };
        self.mirrors.check_room_for_private(1, false)?;
        let (mirror, record) = new_private_mirror(topic, since_ms, next, cx);
        records.push(record);
        Ok((mirror.into(), Some(Start::Earliest)))
    }

    /// Begins a topic's mirror, if the backend holds that topic. Returns whether it does.
    pub(in crate::store) fn follow(
        &mut self,
        name: &Name,
        cx: &mut Context,
    ) -> Result<bool, ApiError> {
        let is_mirrored = self.mirrors.is_mirrored(name);
        if is_mirrored {
            self.mirrors.follow(name, self.topics, self.subscriptions, self.log.wal(), cx)?;
        }
        Ok(is_mirrored)
    }

    /// Begins a topic's mirror and stores it. Also returns by which position it is stored.
    pub(super) fn follow_durably(
        &mut self,
        name: &Name,
        cx: &mut Context,
    ) -> Result<(TopicId, Position), WriteError> {
        let wal = self.log.wal_mut();
        let (topic, mirror) =
            self.mirrors.follow(name, self.topics, self.subscriptions, wal, cx)?;
        Ok((topic, mirror.store(name, wal)?))
    }

    /// Checks a publish that goes to the backend. Returns up to where the log must be synced first, so
    /// that the mirror which will bring the events back survives a crash.
    pub(in crate::store) fn prepare_produce(
        &mut self,
        name: &Name,
        events: &Events,
        refusing: &mut Refusing,
        cx: &mut Context,
    ) -> Result<Position, WriteError> {
        if name.is_dead_letters() {
            let message = "with a backend, topic must not end in _DLQ: those are the broker's own";
            return Err(ApiError::parameter(message).into());
        }
        let (topic, stored_at) = self.follow_durably(name, cx)?;
        let bytes = events.json_bytes() as u64;
        let size = BatchSize { json_bytes: Some(bytes), stored_bytes: bytes };
        refusing.check(
            topic,
            size,
            self.subscriptions.statuses(self.topics),
            self.topics,
            &cx.stats,
        )?;
        self.topics.check_rate(topic, events.len(), cx)?;
        self.topics.spend_rate(topic, events.len());
        Ok(stored_at)
    }

    pub(in crate::store) fn take_ownership(
        &mut self,
        owned: &OwnedGroup,
        cx: &mut Context,
    ) -> Result<Answer, WriteError> {
        // To go on without one of the group's topics would lose its position in that.
        for topic in owned.group_positions.keys() {
            if cx.placement.log_of(topic) == self.log.id() {
                self.follow(topic, cx)?;
            }
        }
        let wal = self.log.wal();
        let (takeover, records) =
            Takeover::plan(owned, self.subscriptions, self.topics, self.mirrors, wal, cx)?;
        self.apply_records(records, cx);
        takeover.finish(self.subscriptions, self.topics, cx.now.steady);
        Ok(Answer::Count(1))
    }

    pub(in crate::store) fn query_groups(
        &mut self,
        query: GroupQuery,
        cx: &mut Context,
    ) -> GroupReport {
        match query {
            GroupQuery::Describe(key) => {
                let group_config =
                    self.find_group(&key).map(|id| ownership::config_of(id, self.subscriptions));
                GroupReport { group_config, ..GroupReport::default() }
            }
            GroupQuery::Release(key) => {
                let Some(id) = self.find_group(&key) else { return GroupReport::default() };
                let ids = self.subscriptions.groups().with_topic_groups(id, self.topics);
                let report =
                    ownership::report_positions(ids, self.subscriptions, self.topics, self.mirrors);
                self.apply_records(vec![Record::GroupRemoved(GroupRemoved { group: id.0 })], cx);
                report
            }
            GroupQuery::Report => {
                self.ownership.report(self.subscriptions, self.topics, self.mirrors)
            }
            GroupQuery::Lags => {
                ownership::report_lags(self.subscriptions, self.topics, self.mirrors)
            }
        }
    }
}
