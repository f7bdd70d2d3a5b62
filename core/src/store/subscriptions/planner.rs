//! Turns requests about subscriptions into records. It changes nothing: the caller commits them.
//!
//! A group has one view, within which it reads as if by a filter. When a member's rights give another
//! view, the group takes that on if all its members have the same. Otherwise the member is refused and
//! the group waits, so that nobody's events are skipped because of somebody else's rights.

use millrace_wal::record::{self, GroupRemoved, MemberLeft, Progress, Record};
use millrace_wal::{Log, Offset};
use rand_chacha::rand_core::RngCore;
use uuid::Uuid;

use super::client::Membership;
use super::records::{definition, filter_record, join_record, view_record};
use super::{MembershipKey, Subscriptions, topic_group_id};
use crate::access::{View, forbidden};
use crate::group::{Group, GroupId, Limits};
use crate::message::{Context, Subscriber};
use crate::store::topics::{TopicCatalog, TopicId};
use crate::store::write_queue::{WaitFor, WriteError};
use crate::{ApiError, Caller, Config, ErrorCode, Mode, Name, Start, Subscription, Topics};

/// A pattern counts once for each topic that it selects.
pub(crate) const SUBSCRIPTIONS_PER_CLIENT_MAX: usize = 100_000;
const MEMBERS_MAX: usize = 10_000;

pub(crate) struct Planner<'a> {
    pub(super) subscriptions: &'a Subscriptions,
    pub(super) topics: &'a TopicCatalog,
    pub(super) wal: &'a Log,
    pub(super) config: &'a Config,
}

impl<'a> Planner<'a> {
    fn group(&self, id: GroupId) -> &'a Group {
        self.subscriptions.groups()[id].group()
    }

    pub(crate) fn find_membership(&self, client: &Name, topics: &Topics) -> Option<Membership> {
        let key = MembershipKey::direct(self.topics.find(topics.name().key())?);
        self.subscriptions.clients().get(client)?.memberships().get(&key).copied()
    }

    /// The id of a subscription, and the records that create it or change its options.
    pub(crate) fn subscribe(
        &self,
        request: &Subscription,
        subscriber: &Subscriber,
        cx: &mut Context,
    ) -> Result<(Uuid, Vec<Record>), WriteError> {
        let Some(membership) = self.find_membership(&request.client, &request.topics) else {
            let (group, mut records) = self.find_or_create_group(request, subscriber, cx)?;
            records.push(join_record(group, &request.client, subscriber.id.into_bytes()));
            return Ok((subscriber.id, records));
        };
        let group = self.group(membership.group);
        if (group.definition().mode, &group.definition().name)
            != (request.mode as u8, &request.group)
        {
            let message = "clientId already subscribes to this topic with another mode or group; unsubscribe first";
            return Err(ApiError::new(ErrorCode::Conflict, message).into());
        }
        let records = self.redefine(group, request, subscriber, group.members().len() - 1)?;
        let id = group.scheduler().members()[membership.member].subscription();
        Ok((Uuid::from_bytes(id), records))
    }

    /// The group that a new subscription joins, and the records that make it ready.
    fn find_or_create_group(
        &self,
        request: &Subscription,
        subscriber: &Subscriber,
        cx: &mut Context,
    ) -> Result<(GroupId, Vec<Record>), WriteError> {
        let (subscriptions, name) = (self.subscriptions, request.topics.name());
        let selected = match request.topics.single() {
            Some(_) => Vec::new(),
            None => self.topics.selected_by(&request.topics),
        };
        let client = subscriptions.clients().get(&request.client);
        let (of_client, more) = (client.map_or(0, |it| it.memberships().len()), 1 + selected.len());
        let what = "subscriptions of one clientId to topics in one log";
        check_limit(of_client + more, SUBSCRIPTIONS_PER_CLIENT_MAX, what)?;
        subscriptions.check_room(more)?;
        if let Some(tenant) = subscriber.caller.tenant().filter(|_| subscriptions.counts(name)) {
            tenant.subscriptions.check()?;
        }
        let topic = self.topics.find(name.key());
        if topic.is_none() {
            subscriptions.check_new_topic(name)?;
        }

        let mut records = Vec::new();
        if request.mode == Mode::LoadBalance
            && let Some(topic) = topic
            && let Some(group) = subscriptions.groups().find_queue_group(topic, &request.group)
        {
            let members = group.members().len();
            // Workers are all started with the same `start`, and a late one must not move the others.
            if members > 0 || request.start.is_none() {
                check_limit(members + 1, MEMBERS_MAX, "members of one group")?;
                return Ok((group.id(), self.redefine(group, request, subscriber, members)?));
            }
            records = self.remove_group(group.id());
        }

        let id = GroupId(cx.rng.next_u64());
        let definition = definition(id, name, request.mode, &request.group, request.options);
        records.push(self.starting_at(definition, topic, request.start));
        records.extend(request.filter.as_ref().map(|filter| filter_record(id, Some(filter))));
        records.extend(subscriber.view.as_ref().map(|view| view_record(id, Some(view))));
        records.push(self.initial_progress(id, topic, request.start)?);
        for topic in selected {
            let topic_group = topic_group_id(id, self.topics.name(topic));
            records.push(self.initial_progress(topic_group, Some(topic), request.start)?);
        }
        Ok((id, records))
    }

    /// The record of a group, with the offset and the time before which it skips events. Under a
    /// pattern the offset is 1, so that a later topic is covered from its first event.
    fn starting_at(
        &self,
        definition: record::Group,
        topic: Option<TopicId>,
        start: Option<Start>,
    ) -> Record {
        let not_before_ms = if let Some(Start::Time(unix_ms)) = start { unix_ms } else { 0 };
        let first = self.first_offset(topic, start).0;
        Record::Group(record::Group { first, not_before_ms, ..definition })
    }

    /// The progress of a new group, on a topic that may be new too.
    pub(crate) fn initial_progress(
        &self,
        group: GroupId,
        topic: Option<TopicId>,
        start: Option<Start>,
    ) -> Result<Record, WriteError> {
        let extent = topic.map(|topic| self.topics.extent(topic)).unwrap_or_default();
        let first = self.first_offset(topic, start);
        if first <= extent.head && self.wal.is_compacting() {
            return Err(WriteError::Wait(WaitFor::Compaction));
        }
        // The group corrects `taken_bytes` when it reads its first event, which it does at once.
        let (next, taken_bytes) = (first.min(extent.head.next()).0, extent.bytes);
        Ok(Record::Progress(Progress { group: group.0, next, taken_bytes, unsettled: Vec::new() }))
    }

    fn first_offset(&self, topic: Option<TopicId>, start: Option<Start>) -> Offset {
        let oldest = topic.map(|id| self.topics.deleted_through(id)).unwrap_or_default().next();
        let topic = match (start, topic) {
            (Some(Start::Offset(offset)), _) => return offset.max(oldest),
            (Some(Start::Earliest | Start::Time(_)), _) | (_, None) => return oldest,
            (None | Some(Start::Latest), Some(topic)) => topic,
        };
        let entries = || self.subscriptions.groups().of_topic(topic);
        let groups = || entries().filter(|it| !it.key().is_forwarding()).map(|it| it.group());
        // As in EventMesh, what was published while nobody subscribed goes to whoever comes next.
        if start.is_none() && groups().all(|group| group.members().len() == 0) {
            let floor = groups().map(Group::floor).fold(self.topics.floor(topic), Offset::max);
            floor.next().max(oldest)
        } else {
            self.topics.extent(topic).head.next()
        }
    }

    /// The records that give a group the options, filter and view of a subscription.
    fn redefine(
        &self,
        group: &Group,
        request: &Subscription,
        subscriber: &Subscriber,
        other_members: usize,
    ) -> Result<Vec<Record>, ApiError> {
        let new_view = self.change_view(group, &request.client, subscriber.view.as_ref())?;
        let (id, topic) = (group.id(), request.topics.name());
        let (old, new) = (group.limits(), Limits::new(&request.options, topic, self.config));
        let has_new_filter = group.filter() != request.filter.as_ref();
        let differences = [
            ("filter", has_new_filter),
            ("exclusive", old.exclusive != new.exclusive),
            ("ordered", old.ordered != new.ordered),
            ("ackTimeoutMs", old.ack_timeout_ms != new.ack_timeout_ms),
            ("maxAttempts", old.attempts_max != new.attempts_max),
            ("maxInFlight", old.inflight_max != new.inflight_max),
            ("respectTtl", old.respect_ttl != new.respect_ttl),
            ("maxBacklogBytes", old.backlog_bytes_max != new.backlog_bytes_max),
            ("overflow", old.drop_oldest != new.drop_oldest),
        ];
        if other_members > 0
            && let Some((field, _)) = differences.iter().find(|(_, differs)| *differs)
        {
            let message = format!(
                "{field} differs from that of the group's other members; to change it, they must unsubscribe first"
            );
            return Err(ApiError::new(ErrorCode::Conflict, message));
        }
        let record::Group { first, not_before_ms, .. } = *group.definition();
        let definition = definition(id, topic, request.mode, &request.group, request.options);
        let mut records = vec![Record::Group(record::Group { first, not_before_ms, ..definition })];
        records.extend(has_new_filter.then(|| filter_record(id, request.filter.as_ref())));
        records.extend(new_view);
        Ok(records)
    }

    /// The record that gives a group the view of a present or future member, if it has another.
    fn change_view(
        &self,
        group: &Group,
        client: &Name,
        view: Option<&View>,
    ) -> Result<Option<Record>, ApiError> {
        if group.view() == view {
            return Ok(None);
        }
        let topics = Topics::from_key(group.topic().shared());
        let agrees = |other: &Name| {
            let theirs = self.subscriptions.clients()[other].caller().map(|it| it.view(&topics));
            other == client || theirs.is_some_and(|it| it.is_ok_and(|it| it.as_ref() == view))
        };
        // An empty group keeps its backlog for those who come back with the rights that it has.
        if group.members().len() > 0 && group.members().all(|(_, it)| agrees(it.client())) {
            return Ok(Some(view_record(group.id(), view)));
        }
        let (topic, group) = (group.topic(), &group.definition().name);
        Err(forbidden(format!(
            "your rights on {topic:?} differ from those that the members of group {group:?} last came with"
        )))
    }

    /// The records that give all groups of a client the views that follow from the caller's rights.
    pub(crate) fn change_views(
        &self,
        client: &Name,
        caller: &Caller,
    ) -> Result<Vec<Record>, ApiError> {
        let mut records = Vec::new();
        for group in self.subscriptions.clients()[client].direct_groups().map(|id| self.group(id)) {
            let view = caller.view(&Topics::from_key(group.topic().shared()))?;
            records.extend(self.change_view(group, client, view.as_ref())?);
        }
        Ok(records)
    }

    /// The records that take a client out of a group. A queue group's position outlives its members.
    pub(crate) fn leave(&self, id: GroupId, client: &Name) -> Vec<Record> {
        if self.group(id).is_queue_group() {
            vec![Record::MemberLeft(MemberLeft { group: id.0, client: client.key().to_string() })]
        } else {
            self.remove_group(id)
        }
    }

    /// The records that remove a group and its per-topic groups. Their topics keep their ack floors.
    pub(crate) fn remove_group(&self, id: GroupId) -> Vec<Record> {
        let groups = self.subscriptions.groups();
        let floors = groups.with_topic_groups(id).into_iter().map(|id| {
            let (floor, topic) = (groups[id].group().floor().0, groups[id].key().topic);
            Record::Topic(record::Topic { floor, ..self.topics.record(topic) })
        });
        floors.chain([Record::GroupRemoved(GroupRemoved { group: id.0 })]).collect()
    }

    /// The records that remove a group and create it again at `start`, with the same id and members.
    pub(crate) fn seek(&self, id: GroupId, start: Start) -> Result<Vec<Record>, WriteError> {
        let (groups, group, start) = (self.subscriptions.groups(), self.group(id), Some(start));
        let topic_of = |id: GroupId| Some(groups[id].key().topic);
        let mut records = self.remove_group(id);
        records.push(self.starting_at(group.definition().clone(), topic_of(id), start));
        for id in groups.with_topic_groups(id) {
            records.push(self.initial_progress(id, topic_of(id), start)?);
        }
        records.extend(self.subscriptions.member_records(group));
        Ok(records)
    }

    /// The records that end the subscriptions to a topic, and move those to a pattern to its head.
    pub(crate) fn clear_topic(&self, topic: TopicId) -> Result<Vec<Record>, WriteError> {
        let mut records = Vec::new();
        for entry in self.subscriptions.groups().of_topic(topic) {
            let id = entry.group().id();
            if entry.key().is_direct() {
                records.extend(self.remove_group(id));
            } else if !entry.key().is_forwarding() {
                records.push(self.initial_progress(id, Some(topic), Some(Start::Latest))?);
            }
        }
        Ok(records)
    }
}

pub(crate) fn check_limit(count: usize, max: usize, what: &str) -> Result<(), ApiError> {
    if count <= max {
        Ok(())
    } else {
        Err(ApiError::new(ErrorCode::LimitReached, format!("there may be {max} {what}")))
    }
}
