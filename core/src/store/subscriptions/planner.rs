//! Turns requests about subscriptions into records. It changes nothing: the caller commits them.
//!
//! A group has one view, within which it reads as if by a filter. When a member's rights give another
//! view, the group takes that on if all its members have the same. Otherwise the member is refused and
//! the group waits, so that nobody's events are skipped because of somebody else's rights.

use millrace_wal::record::{self, GroupRemoved, MemberLeft, Record};
use millrace_wal::{Log, Offset};
use uuid::Uuid;
use xxhash_rust::xxh3::xxh3_64;

use super::Subscriptions;
use super::client::{CLIENT_BYTES, MembershipKey};
use super::entry::{GROUP_BYTES, MEMBER_BYTES};
use super::groups::first_position;
use super::records::{definition, filter_record, join_record, view_record};
use super::status::GroupStatus;
use crate::access::{View, forbidden};
use crate::group::{Group, GroupId, Limits, ReadPosition, default_backlog_bytes_max, options_of};
use crate::message::Subscriber;
use crate::store::topics::{TopicCatalog, TopicId};
use crate::store::write_queue::{WaitFor, WriteError};
use crate::{
    Account, ApiError, Caller, Config, ErrorCode, Filter, Mode, Name, Resource, Start,
    Subscription, Topics,
};

const SUBSCRIPTIONS_PER_CLIENT_MAX: usize = 100_000;
const MEMBERS_MAX: usize = 10_000;

/// What a subscribe has to do next.
pub(crate) enum Plan {
    /// Commit these records, and answer with this id.
    Commit(Uuid, Vec<Record>),
    /// Have a new pattern group take its positions, and then plan again.
    Prepare(record::Group, Account),
    /// Plan again when this pattern group's walk has ended.
    Wait(GroupId),
}

/// The id of the group that a subscribe makes. It is the same each time that the subscribe is planned.
pub(crate) fn new_group_id(subscriber: &Subscriber) -> GroupId {
    GroupId(xxh3_64(subscriber.id.as_bytes()))
}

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

    /// The group through which a client subscribes to these topics.
    pub(crate) fn find_subscription(&self, client: &Name, topics: &Topics) -> Option<GroupId> {
        self.subscriptions
            .clients()
            .get(client)?
            .subscription_to(self.topics.find(topics.name().key())?)
    }

    /// The queue groups with this name on a topic or pattern, stored or being prepared.
    pub(crate) fn queue_groups(&self, topics: &Topics, name: &str) -> Vec<GroupId> {
        let topic = self.topics.find(topics.name().key());
        topic
            .into_iter()
            .flat_map(|topic| self.subscriptions.registry.queue_groups(topic, name))
            .collect()
    }

    /// Plans to create a subscription, or to change its options.
    pub(crate) fn subscribe(
        &self,
        request: &Subscription,
        subscriber: &Subscriber,
    ) -> Result<Plan, WriteError> {
        let Some(id) = self.find_subscription(&request.client, &request.topics) else {
            return self.join_or_create(request, subscriber);
        };
        let (entry, group) = (&self.subscriptions.groups()[id], self.group(id));
        if entry.is_busy() {
            return Ok(Plan::Wait(id));
        }
        if (group.definition().mode, &group.definition().name)
            != (request.mode as u8, &request.group)
        {
            let message = "clientId already subscribes to this topic with another mode or group; unsubscribe first";
            return Err(ApiError::new(ErrorCode::Conflict, message).into());
        }
        let records = self.redefine(group, request, subscriber, group.member_count() - 1)?;
        let key = MembershipKey { topic: entry.source().topic, group: id };
        let member =
            self.subscriptions.clients()[&request.client].member_in(key).expect("it subscribes");
        Ok(Plan::Commit(
            Uuid::from_bytes(group.scheduler().members()[member].subscription()),
            records,
        ))
    }

    fn join_or_create(
        &self,
        request: &Subscription,
        subscriber: &Subscriber,
    ) -> Result<Plan, WriteError> {
        let (groups, name, id) =
            (self.subscriptions.groups(), request.topics.name(), new_group_id(subscriber));
        let account = self.admit(request, subscriber)?;
        let join = |group| join_record(group, &request.client, subscriber.id.into_bytes());
        let mut others = self.queue_groups(&request.topics, &request.group);
        others.retain(|other| *other != id && request.mode == Mode::LoadBalance);
        if let Some(busy) =
            others.iter().find(|it| groups[**it].is_busy() || !groups[**it].is_stored())
        {
            return Ok(Plan::Wait(*busy));
        }
        let mut records = Vec::new();
        if let Some(group) = others.first().map(|id| self.group(*id)) {
            let members = group.member_count();
            // Workers are all started with the same `start`, and a late one must not move the others.
            if members > 0 || request.start.is_none() {
                check_limit(members + 1, MEMBERS_MAX, "members of one group")?;
                records = self.redefine(group, request, subscriber, members)?;
                records.push(join(group.id()));
                return Ok(Plan::Commit(subscriber.id, records));
            }
            records = self.replace_group(group, subscriber)?;
        }

        self.check_cap(request, &subscriber.caller)?;
        let (topic, view) = (self.topics.find(name.key()), subscriber.view.as_ref());
        let definition = definition(id, name, request.mode, &request.group, request.options);
        let definition = self.starting_at(definition, topic, request.start, view);
        if name.is_pattern() && groups.get(id).is_none() {
            return Ok(Plan::Prepare(definition, account));
        }
        records.push(Record::Group(definition));
        records.extend(request.filter.as_ref().map(|filter| filter_record(id, Some(filter))));
        records.extend(view.map(|view| view_record(id, Some(view))));
        if !name.is_pattern() {
            records.push(Record::Progress(
                self.start_position(topic, request.start, view)?.progress(id),
            ));
        }
        records.push(join(id));
        Ok(Plan::Commit(subscriber.id, records))
    }

    /// Checks the limits on a new subscription, and returns the account that is to pay for it.
    fn admit(&self, request: &Subscription, subscriber: &Subscriber) -> Result<Account, ApiError> {
        let (client, user) =
            (self.subscriptions.clients().get(&request.client), subscriber.caller.name());
        let of_client = client.map_or(0, |it| it.subscription_count());
        check_limit(
            of_client + 1,
            SUBSCRIPTIONS_PER_CLIENT_MAX,
            "subscriptions of one clientId in one log",
        )?;
        let account = match client.filter(|_| user.is_none()) {
            Some(client) => client.account().clone(),
            None => self.subscriptions.groups().set.broker.accounts.of(user),
        };
        if self.subscriptions.counts(request.topics.name()) {
            subscriber
                .caller
                .tenant()
                .iter()
                .try_for_each(|tenant| tenant.subscriptions.check())?;
            account.check(Resource::Subscriptions, 1)?;
        }
        let filter_bytes = request.filter.as_ref().map_or(0, Filter::memory_bytes);
        account.check(
            Resource::Memory,
            (GROUP_BYTES + CLIENT_BYTES + MEMBER_BYTES + filter_bytes) as u64,
        )?;
        Ok(account)
    }

    /// A cap that refuses publishes sooner than the default would is only for those who may publish.
    fn check_cap(&self, request: &Subscription, caller: &Caller) -> Result<(), ApiError> {
        let default = default_backlog_bytes_max(self.config);
        let is_lower = request.options.backlog_bytes_max.is_some_and(|cap| cap < default);
        if !is_lower || request.options.drop_oldest || caller.may_publish_to(&request.topics) {
            return Ok(());
        }
        let topic = request.topics.name();
        Err(forbidden(format!(
            "a maxBacklogBytes below {default} would refuse publishes to {topic:?}, and no rule lets you \
             publish there; leave it out, or add \"overflow\":\"drop-oldest\""
        )))
    }

    /// The records that remove an empty queue group, so that a subscriber can start it elsewhere.
    pub(crate) fn replace_group(
        &self,
        group: &Group,
        subscriber: &Subscriber,
    ) -> Result<Vec<Record>, ApiError> {
        if subscriber.view.is_some() && subscriber.view.as_ref() != group.view() {
            return Err(other_rights(group));
        }
        Ok(self.remove_group(group.id()))
    }

    /// A group with the offset and the time before which it skips events. Under a pattern the offset
    /// is 1, so that a later topic is covered from its first event.
    pub(crate) fn starting_at(
        &self,
        definition: record::Group,
        topic: Option<TopicId>,
        start: Option<Start>,
        view: Option<&View>,
    ) -> record::Group {
        let not_before_ms = if let Some(Start::Time(unix_ms)) = start { unix_ms } else { 0 };
        let is_pattern = Name::from_key(&definition.topic).is_pattern();
        let first = if is_pattern { 1 } else { self.first_offset(topic, start, view).0 };
        record::Group { first, not_before_ms, ..definition }
    }

    /// The position of a new group with this view, on a topic that may be new too.
    pub(crate) fn start_position(
        &self,
        topic: Option<TopicId>,
        start: Option<Start>,
        view: Option<&View>,
    ) -> Result<ReadPosition, WriteError> {
        let Some(id) = topic else { return Ok(ReadPosition::START) };
        let (first, extent) = (self.first_offset(topic, start, view), self.topics.extent(id));
        if first <= extent.head && self.wal.is_compacting() {
            return Err(WriteError::Wait(WaitFor::Compaction));
        }
        // Until retention has removed something, a topic's first event is known to be there.
        let is_whole = first == ReadPosition::START.next && self.wal.retention_floor().0 == 0;
        Ok(if is_whole {
            first_position(id, self.topics)
        } else {
            ReadPosition::before(first, extent)
        })
    }

    fn first_offset(
        &self,
        topic: Option<TopicId>,
        start: Option<Start>,
        view: Option<&View>,
    ) -> Offset {
        let oldest = topic.map(|id| self.topics.deleted_through(id)).unwrap_or_default().next();
        let topic = match (start, topic) {
            (Some(Start::Offset(offset)), _) => return offset.max(oldest),
            (Some(Start::Earliest | Start::Time(_)), _) | (_, None) => return oldest,
            (None | Some(Start::Latest), Some(topic)) => topic,
        };
        let latest = self.topics.extent(topic).head.next();
        if start.is_some() || self.subscriptions.groups().patterns.uncovered_by(topic).is_some() {
            return latest;
        }
        // As in EventMesh, what was published while nobody subscribed goes to whoever comes next. A group
        // that may see only a part of the topic counts only for those who may see the same part.
        let mut floor = self.topics.floor(topic);
        for other in self.subscriptions.statuses(self.topics).on_topic(topic) {
            let group = other.subscription.group();
            if !other.subscription.source().is_forwarding()
                && (self.sees_all(&other) || group.view() == view)
            {
                if group.member_count() > 0 {
                    return latest;
                }
                floor = floor.max(other.floor);
            }
        }
        floor.next().max(oldest)
    }

    fn sees_all(&self, status: &GroupStatus<'_>) -> bool {
        let view = status.subscription.group().view();
        view.is_none_or(|view| view.allows_all_of(self.topics.name(status.topic).as_str()))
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
        let limits = |options| Limits::new(options, topic, self.config);
        let old_options = options_of(group.definition());
        let (old, new) = (limits(&old_options), limits(&request.options));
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
        if (old.backlog_bytes_max, old.drop_oldest) != (new.backlog_bytes_max, new.drop_oldest) {
            self.check_cap(request, &subscriber.caller)?;
        }
        if let Some(filter) = request.filter.as_ref().filter(|_| has_new_filter) {
            self.subscriptions.groups()[id]
                .account()
                .check(Resource::Memory, filter.memory_bytes() as u64)?;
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
        if group.member_count() > 0 && group.members().all(|(_, it)| agrees(it.client())) {
            return Ok(Some(view_record(group.id(), view)));
        }
        Err(other_rights(group))
    }

    /// The record that gives one of a client's groups the view that follows from the caller's rights.
    pub(crate) fn authorize(
        &self,
        id: GroupId,
        client: &Name,
        caller: &Caller,
    ) -> Result<Option<Record>, ApiError> {
        let view = caller.view(&Topics::from_key(self.group(id).topic().shared()))?;
        self.change_view(self.group(id), client, view.as_ref())
    }

    /// The records that take a client out of a group. A queue group's position outlives its members.
    pub(crate) fn leave(&self, id: GroupId, client: &Name) -> Vec<Record> {
        if self.group(id).is_queue_group() {
            vec![Record::MemberLeft(MemberLeft { group: id.0, client: client.key().to_string() })]
        } else {
            self.remove_group(id)
        }
    }

    /// The records that remove a group. Its topic keeps its ack floor.
    pub(crate) fn remove_group(&self, id: GroupId) -> Vec<Record> {
        let floor = self.floor_record(id).map(Record::Topic);
        floor.into_iter().chain([Record::GroupRemoved(GroupRemoved { group: id.0 })]).collect()
    }

    /// The record that leaves a group's ack floor to its topic. A group that may not see all events has
    /// skipped some that the next subscriber may want, and leaves none.
    pub(super) fn floor_record(&self, id: GroupId) -> Option<record::Topic> {
        let status =
            self.subscriptions.statuses(self.topics).get(id).filter(|it| self.sees_all(it))?;
        let record = || record::Topic { floor: status.floor.0, ..self.topics.record(status.topic) };
        (status.floor > self.topics.floor(status.topic)).then(record)
    }

    /// The records that remove a group on one topic and create it again at `start`, with the same id and
    /// members.
    pub(crate) fn seek(&self, id: GroupId, start: Start) -> Result<Vec<Record>, WriteError> {
        let (group, topic) = (self.group(id), Some(self.subscriptions.groups()[id].source().topic));
        let mut records = self.remove_group(id);
        records.push(Record::Group(self.starting_at(
            group.definition().clone(),
            topic,
            Some(start),
            None,
        )));
        records.push(Record::Progress(self.start_position(topic, Some(start), None)?.progress(id)));
        records.extend(self.subscriptions.detail_records(group));
        Ok(records)
    }
}

fn other_rights(group: &Group) -> ApiError {
    let (topic, group) = (group.topic(), &group.definition().name);
    forbidden(format!(
        "your rights on {topic:?} differ from those that the members of group {group:?} last came with"
    ))
}

pub(crate) fn check_limit(count: usize, max: usize, what: &str) -> Result<(), ApiError> {
    if count <= max {
        Ok(())
    } else {
        Err(ApiError::new(ErrorCode::LimitReached, format!("there may be {max} {what}")))
    }
}
