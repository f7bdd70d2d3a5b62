//! Makes and removes subscriptions.

use millrace_wal::Offset;
use millrace_wal::record::{self, Disbanded, Filtered, Joined, Left, Progress, Record};
use rand_chacha::rand_core::RngCore;
use uuid::Uuid;

use super::catalog::{Membership, Seat, TopicId, Tracked};
use super::families::child_id;
use super::rights::viewed;
use super::{Setback, Store};
use crate::group::{Group, GroupId, Limits};
use crate::message::{Context, Subscriber};
use crate::{
    Answer, ApiError, Caller, ErrorCode, Filter, Mode, Name, Options, Start, Subscription, Topics,
};

/// A pattern counts once for each topic that it selects, in this and the next.
const SUBSCRIPTIONS_PER_LOG_MAX: usize = 1_000_000;
pub(super) const SUBSCRIPTIONS_PER_CLIENT_MAX: usize = 100_000;
const MEMBERS_MAX: usize = 10_000;

impl Store {
    /// `first` are stored in one batch with it.
    pub(super) fn subscribe(
        &mut self,
        wanted: &Subscription,
        subscriber: &Subscriber,
        first: Vec<Record>,
        cx: &mut Context,
    ) -> Result<Answer, Setback> {
        let owned = self.catalog.present(&wanted.client, &subscriber.caller)?;
        let (id, records) = match self.membership(&wanted.client, &wanted.topics) {
            Some(Membership { group, member, .. }) => {
                let group = &self.catalog.groups[&group].group;
                if (group.definition.mode, &group.definition.name)
                    != (wanted.mode as u8, &wanted.group)
                {
                    let message = "clientId already subscribes to this topic with another mode or group; unsubscribe first";
                    return Err(ApiError::new(ErrorCode::Conflict, message).into());
                }
                let redefined =
                    self.redefine(group, wanted, subscriber, group.members().len() - 1)?;
                (Uuid::from_bytes(group.member(member).subscription), redefined)
            }
            None => {
                let (group, mut records) = self.find_group(wanted, subscriber, cx)?;
                let client = wanted.client.key().to_string();
                records.push(Record::Joined(Joined {
                    group: group.0,
                    client,
                    subscription: subscriber.id.into_bytes(),
                }));
                (subscriber.id, records)
            }
        };
        self.commit(first.into_iter().chain(records).chain(owned).collect(), cx)?;
        self.catalog.present(&wanted.client, &subscriber.caller)?;
        self.touch(&wanted.client, cx);
        Ok(Answer::Subscribed(id))
    }

    pub(super) fn membership(&self, client: &Name, topics: &Topics) -> Option<Membership> {
        let topic = self.catalog.topics.get_index_of(topics.name())?;
        self.catalog.clients.get(client)?.memberships.get(&Seat::direct(topic)).copied()
    }

    pub(super) fn check_room_for_subscriptions(&self, more: usize) -> Result<(), ApiError> {
        let count = self.catalog.memberships.max(self.catalog.groups.len());
        check_limit(count + more, SUBSCRIPTIONS_PER_LOG_MAX, "subscriptions to topics in one log")
    }

    /// The group that a new subscription joins, and the records that make it ready.
    fn find_group(
        &self,
        wanted: &Subscription,
        subscriber: &Subscriber,
        cx: &mut Context,
    ) -> Result<(GroupId, Vec<Record>), Setback> {
        let (catalog, name) = (&self.catalog, wanted.topics.name());
        let selected = match wanted.topics.single() {
            Some(_) => Vec::new(),
            None => catalog.selected_by(&wanted.topics),
        };
        let of_client =
            catalog.clients.get(&wanted.client).map_or(0, |client| client.memberships.len());
        let more = 1 + selected.len();
        check_limit(
            of_client + more,
            SUBSCRIPTIONS_PER_CLIENT_MAX,
            "subscriptions of one clientId to topics in one log",
        )?;
        self.check_room_for_subscriptions(more)?;
        if self.id.0 == 0 || wanted.topics.single().is_some() {
            subscriber
                .caller
                .tenant()
                .iter()
                .try_for_each(|tenant| tenant.subscriptions.check())?;
        }
        let topic = catalog.topics.get_index_of(name);
        if topic.is_none() {
            self.check_new_topic(name)?;
        }

        let mut records = Vec::new();
        if wanted.mode == Mode::LoadBalance
            && let Some(pool) = topic.and_then(|topic| catalog.pool(topic, &wanted.group))
        {
            let members = pool.group.members().len();
            // Workers are all started with the same `start`; a late one must not move the others.
            if members > 0 || wanted.start.is_none() {
                check_limit(members + 1, MEMBERS_MAX, "members of one group")?;
                return Ok((
                    pool.group.id(),
                    self.redefine(&pool.group, wanted, subscriber, members)?,
                ));
            }
            records = self.disbanding(pool);
        }

        let id = GroupId(cx.rng.next_u64());
        let (first, not_before_ms) = self.beginning(topic, wanted.start);
        records.push(Record::Group(definition(id.0, (first, not_before_ms), wanted.terms())));
        records.extend(wanted.filter.as_ref().map(|filter| filtered(id, Some(filter))));
        records.extend(subscriber.view.as_ref().map(|view| viewed(id, Some(view))));
        records.push(self.starting(id, topic, wanted.start)?);
        for topic in selected {
            let child = child_id(id, catalog.name_of(topic));
            records.push(self.starting(child, Some(topic), wanted.start)?);
        }
        Ok((id, records))
    }

    /// The offset and the time before which a new group skips events. Under a pattern the offset is 1,
    /// so that a later topic is covered from its first event.
    pub(super) fn beginning(&self, topic: Option<TopicId>, start: Option<Start>) -> (u64, u64) {
        let not_before_ms = if let Some(Start::Time(unix_ms)) = start { unix_ms } else { 0 };
        (self.first_of(topic, start).0, not_before_ms)
    }

    /// The progress of a new group, on a topic that may be new too.
    pub(super) fn starting(
        &self,
        group: GroupId,
        topic: Option<TopicId>,
        start: Option<Start>,
    ) -> Result<Record, Setback> {
        let extent = topic.map(|topic| self.catalog.topics[topic].extent).unwrap_or_default();
        let first = self.first_of(topic, start);
        if first <= extent.head && self.log.is_trimming() {
            return Err(Setback::AwaitTrim);
        }
        // What lies before the group is measured when it reads its first event, which is at once.
        let (next, taken_bytes) = (first.min(extent.head.next()).0, extent.bytes);
        Ok(Record::Progress(Progress { group: group.0, next, taken_bytes, unsettled: Vec::new() }))
    }

    /// The first offset of a new group.
    fn first_of(&self, id: Option<TopicId>, start: Option<Start>) -> Offset {
        let oldest = id.map(|id| self.catalog.deleted_through(id)).unwrap_or_default().next();
        let topic = match (start, id) {
            (Some(Start::Offset(offset)), _) => return offset.max(oldest),
            (Some(Start::Earliest | Start::Time(_)), _) | (_, None) => return oldest,
            (None | Some(Start::Latest), Some(id)) => &self.catalog.topics[id],
        };
        let tracked = || topic.all_groups().map(|id| &self.catalog.groups[id]);
        let groups = || tracked().filter(|it| !it.seat.is_forwarding()).map(|it| &it.group);
        // As in EventMesh, what was published while nobody subscribed goes to whoever comes next.
        match start.is_none() && groups().all(|group| group.members().len() == 0) {
            true => groups().map(Group::floor).fold(topic.floor, Offset::max).next().max(oldest),
            false => topic.extent.head.next(),
        }
    }

    fn redefine(
        &self,
        group: &Group,
        wanted: &Subscription,
        subscriber: &Subscriber,
        other_members: usize,
    ) -> Result<Vec<Record>, ApiError> {
        let viewed = self.catalog.adopt_view(group, &wanted.client, subscriber.view.as_ref())?;
        let (theirs, ours) =
            (group.limits, Limits::new(&wanted.options, wanted.topics.name(), &self.broker.config));
        let is_refiltered = group.filter() != wanted.filter.as_ref();
        let differences = [
            ("filter", is_refiltered),
            ("exclusive", theirs.exclusive != ours.exclusive),
            ("ordered", theirs.ordered != ours.ordered),
            ("ackTimeoutMs", theirs.ack_timeout_ms != ours.ack_timeout_ms),
            ("maxAttempts", theirs.attempts_max != ours.attempts_max),
            ("maxInFlight", theirs.inflight_max != ours.inflight_max),
            ("respectTtl", theirs.respect_ttl != ours.respect_ttl),
            ("maxBacklogBytes", theirs.backlog_bytes_max != ours.backlog_bytes_max),
            ("overflow", theirs.drop_oldest != ours.drop_oldest),
        ];
        if let Some((field, _)) =
            differences.iter().find(|(_, differs)| *differs && other_members > 0)
        {
            return Err(ApiError::new(
                ErrorCode::Conflict,
                format!(
                    "{field} differs from that of the group's other members; to change it, they must unsubscribe first"
                ),
            ));
        }
        let record::Group { id, first, not_before_ms, .. } = group.definition;
        let refiltered = is_refiltered.then(|| filtered(group.id(), wanted.filter.as_ref()));
        Ok([Record::Group(definition(id, (first, not_before_ms), wanted.terms()))]
            .into_iter()
            .chain(refiltered)
            .chain(viewed)
            .collect())
    }

    pub(super) fn unsubscribe(
        &mut self,
        client: &Name,
        topics: Option<&Topics>,
        caller: &Caller,
        cx: &mut Context,
    ) -> Result<Answer, Setback> {
        self.catalog.check_owner(client, caller)?;
        let mirrored =
            topics.and_then(Topics::single).filter(|_| self.broker.config.mirroring.is_some());
        let stream = mirrored.and_then(|topic| self.catalog.stream_of(client, topic));
        let groups: Vec<_> = match (stream.as_ref().or(topics), self.catalog.clients.get(client)) {
            (Some(topics), _) => {
                self.membership(client, topics).iter().map(|it| it.group).collect()
            }
            (None, Some(client)) => {
                let direct = client.memberships.iter().filter(|(seat, _)| seat.is_direct());
                direct.map(|(_, membership)| membership.group).collect()
            }
            (None, None) => Vec::new(),
        };
        let records =
            groups.iter().flat_map(|id| self.leaving(&self.catalog.groups[id], client)).collect();
        // Every log has a pattern's subscription, and the first counts it.
        let count = groups
            .iter()
            .filter(|id| self.id.0 == 0 || !self.catalog.groups[id].group.topic.is_pattern())
            .count();
        self.commit(records, cx)?;
        for id in &groups {
            if let Some(tracked) = self.catalog.groups.get_mut(id) {
                tracked.emptied_at = cx.now.steady;
            }
        }
        Ok(Answer::Count(count))
    }

    /// The records that take `client` out of a group. A pool's position outlives its members.
    pub(super) fn leaving(&self, tracked: &Tracked, client: &Name) -> Vec<Record> {
        if tracked.group.is_pool() {
            vec![Record::Left(Left {
                group: tracked.group.id().0,
                client: client.key().to_string(),
            })]
        } else {
            self.disbanding(tracked)
        }
    }

    /// The records that remove a group and its children, and leave their ack floors to their topics.
    pub(super) fn disbanding(&self, tracked: &Tracked) -> Vec<Record> {
        let floor_of = |id: GroupId| {
            let Tracked { group, seat, .. } = &*self.catalog.groups[&id];
            Record::Topic(record::Topic {
                floor: group.floor().0,
                ..self.catalog.topic_record(seat.topic)
            })
        };
        let id = tracked.group.id();
        let floors = self.catalog.family(id).into_iter().map(floor_of);
        floors.chain([Record::Disbanded(Disbanded { group: id.0 })]).collect()
    }
}

pub(super) fn check_limit(count: usize, max: usize, what: &str) -> Result<(), ApiError> {
    if count <= max {
        Ok(())
    } else {
        Err(ApiError::new(ErrorCode::LimitReached, format!("there may be {max} {what}")))
    }
}

pub(super) fn filtered(group: GroupId, filter: Option<&Filter>) -> Record {
    Record::Filtered(Filtered {
        group: group.0,
        source: filter.map_or("", Filter::source).to_owned(),
    })
}

impl Subscription {
    fn terms(&self) -> (&Name, Mode, &str, Options) {
        (self.topics.name(), self.mode, &self.group, self.options)
    }
}

pub(super) fn definition(
    id: u64,
    (first, not_before_ms): (u64, u64),
    (topic, mode, name, options): (&Name, Mode, &str, Options),
) -> record::Group {
    let Options {
        exclusive,
        ordered,
        drop_oldest,
        respect_ttl,
        ack_timeout_ms,
        attempts_max,
        inflight_max,
        backlog_bytes_max,
    } = options;
    record::Group {
        id,
        topic: topic.key().to_string(),
        name: name.to_owned(),
        mode: mode as u8,
        exclusive,
        ordered,
        drop_oldest,
        first,
        not_before_ms,
        respect_ttl,
        ack_timeout_ms,
        attempts_max,
        inflight_max,
        backlog_bytes_max,
    }
}
