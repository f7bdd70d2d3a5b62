//! What a store owes the cluster for the groups that it holds: their charters, their progress, and to
//! leave them alone without a mandate.

use std::collections::VecDeque;

use foldhash::HashSet;
use millrace_wal::record::{Disbanded, Left, Record, Viewed};
use uuid::Uuid;

use super::catalog::{Catalog, Tracked};
use super::families::child_id;
use super::{Setback, Store};
use crate::cluster::{
    GroupConfig, GroupKey, GroupMember, GroupName, GroupPosition, GroupQuery, GroupReport, Lag,
};
use crate::group::{GroupId, options_of};
use crate::message::{Context, ReturnTo, Subscriber};
use crate::{Answer, ApiError, ErrorCode, Mode, Name, Start, Subscription, Topics};

/// How many groups one report is about.
const REPORT_GROUPS_MAX: usize = 512;

#[derive(Default)]
pub(super) struct Custody {
    unreported: VecDeque<GroupId>,
    amended: HashSet<GroupKey>,
    /// Clients that were told to wait for the mandate.
    waiting: HashSet<Name>,
}

impl Custody {
    /// Has a group of a cluster reported, if it has moved on.
    pub(super) fn note_change(&mut self, tracked: &mut Tracked) {
        if tracked.group.changed && tracked.group.has_course() {
            self.note_progress(tracked);
        }
    }

    pub(super) fn note_progress(&mut self, tracked: &mut Tracked) {
        if !std::mem::replace(&mut tracked.unreported, true) {
            self.unreported.push_back(tracked.group.id());
        }
    }
}

pub(super) fn no_mandate() -> ApiError {
    ApiError::new(
        ErrorCode::ClusterUnavailable,
        "the instance that owns the subscription cannot record its progress",
    )
}

impl Catalog {
    /// After a start, the meta store says which groups and limits there are.
    pub(super) fn disown(&mut self) {
        let groups = self.groups.iter().filter(|(_, tracked)| tracked.seat.is_direct());
        for group in groups.map(|(id, _)| id.0).collect::<Vec<_>>() {
            self.apply(Record::Disbanded(Disbanded { group }));
        }
        self.buckets.clear();
    }

    pub(super) fn chartered(&self, key: &GroupKey) -> Option<GroupId> {
        let is_it = |it: &&Tracked| {
            it.seat.is_direct() && *it.group.topic.shared() == **key.topics.name().key()
        };
        let found = match &key.name {
            GroupName::Queue(name) => self
                .readers_of(key.topics.name())
                .find(|it| it.group.is_pool() && it.group.definition.name == *name),
            GroupName::Client(client) => {
                let groups = self
                    .clients
                    .get(client)?
                    .memberships
                    .values()
                    .map(|it| &*self.groups[&it.group]);
                groups.filter(is_it).find(|it| !it.group.is_pool())
            }
        };
        found.map(|tracked| tracked.group.id())
    }

    fn key_of(&self, id: GroupId) -> Option<GroupKey> {
        let Tracked { group, seat, .. } =
            &**self.groups.get(&id).filter(|it| !it.seat.is_forwarding())?;
        let name = match group.is_pool() {
            true => GroupName::Queue(group.definition.name.clone()),
            false => GroupName::Client(group.members().next()?.1.client.clone()),
        };
        Some(GroupKey { topics: Topics::from_key(self.name_of(seat.via).shared()), name })
    }

    fn charter_of(&self, id: GroupId) -> GroupConfig {
        let group = &self.groups[&id].group;
        let seats = group.members().map(|(_, member)| GroupMember {
            client: member.client.clone(),
            subscription: Uuid::from_bytes(member.subscription),
            user: self.clients[&member.client].owner.clone(),
        });
        GroupConfig {
            id: id.0,
            topics: Topics::from_key(group.topic.shared()),
            mode: Mode::of(group.definition.mode),
            group: group.definition.name.clone(),
            options: options_of(&group.definition),
            filter: group.filter().cloned(),
            view: group.view().cloned(),
            members: seats.collect(),
        }
    }
}

impl Store {
    pub(super) fn is_in_cluster(&self) -> bool {
        self.broker.config.instance_id.is_some()
    }

    /// Where a new group begins is left to the adoption that follows.
    pub(super) fn subscribe_in_cluster(
        &mut self,
        wanted: &Subscription,
        subscriber: &Subscriber,
        cx: &mut Context,
    ) -> Result<Answer, Setback> {
        let stream = self
            .catalog
            .chartered(&GroupKey::of(wanted))
            .map(|id| &self.catalog.groups[&id].group.topic);
        let (topics, start) = match stream {
            Some(stream) => (Topics::from_key(stream.key()), None),
            None => (wanted.topics.clone(), Some(Start::Latest)),
        };
        self.subscribe(
            &Subscription { topics, start, ..wanted.clone() },
            subscriber,
            Vec::new(),
            cx,
        )
    }

    pub(super) fn perform(&mut self, group_query: GroupQuery, to: ReturnTo, cx: &mut Context) {
        // An ack that has been answered must be in the report.
        self.dispatch(cx);
        let mut report = GroupReport::default();
        match group_query {
            GroupQuery::Describe(key) => {
                report.group_config =
                    self.catalog.chartered(&key).map(|id| self.catalog.charter_of(id))
            }
            GroupQuery::Release(key) => {
                if let Some(id) = self.catalog.chartered(&key) {
                    report.group_positions.extend(
                        self.catalog.family(id).into_iter().filter_map(|id| self.stand_of(id)),
                    );
                    self.enact(vec![Record::Disbanded(Disbanded { group: id.0 })], cx);
                }
            }
            GroupQuery::Report => {
                let count = self.custody.unreported.len().min(REPORT_GROUPS_MAX);
                let due: Vec<_> = self.custody.unreported.drain(..count).collect();
                report.reports_left = self.custody.unreported.len().div_ceil(REPORT_GROUPS_MAX);
                report.group_positions.extend(due.into_iter().filter_map(|id| self.stand_of(id)));
                report.amended.extend(self.custody.amended.drain());
            }
            GroupQuery::Lags => {
                report.lags.extend(self.catalog.groups.keys().filter_map(|id| self.lag_of(*id)))
            }
        }
        cx.answer(to, Ok(Answer::GroupReport(Box::new(report))));
    }

    fn stand_of(&mut self, id: GroupId) -> Option<(GroupKey, Name, GroupPosition)> {
        let key = self.catalog.key_of(id)?;
        let Catalog { groups, topics, mirrors, .. } = &mut self.catalog;
        let forwarding = child_id(GroupId(0), &groups[&id].group.topic.dead_letters());
        let forwarded = groups.get(&forwarding).map(|it| it.group.floor()).unwrap_or_default();
        let tracked = groups.get_mut(&id)?;
        tracked.unreported = false;
        if tracked.group.confirm_letters(forwarded) {
            self.custody.note_progress(tracked);
        }
        let mirror = mirrors.get(&tracked.seat.topic)?;
        let has_passed_all =
            tracked.is_dozing || tracked.group.next() > topics[tracked.seat.topic].extent.head;
        let standing = tracked.group.standing(Some(&mirror.next).filter(|_| has_passed_all));
        let group_position =
            standing.map_or(GroupPosition::Start(Start::Time(mirror.since_ms)), GroupPosition::At);
        Some((key, tracked.group.topic.to_shared(), group_position))
    }

    fn lag_of(&self, id: GroupId) -> Option<Lag> {
        let Tracked { group, seat, is_dozing, .. } = &*self.catalog.groups[&id];
        let mirror = self.catalog.mirrors.get(&seat.topic).filter(|_| !is_dozing)?;
        let events = Some(group.unsettled(self.catalog.topics[seat.topic].extent) + mirror.lag)
            .filter(|it| *it > 0)?;
        Some(Lag {
            key: self.catalog.key_of(id)?,
            topic: group.topic.to_shared(),
            events,
            partitions: mirror.next.0.len(),
        })
    }

    /// A store changes charters by itself when members expire, or come with other rights.
    pub(super) fn note_amendment(&mut self, record: &Record) {
        if let Record::Left(Left { group, .. })
        | Record::Disbanded(Disbanded { group })
        | Record::Viewed(Viewed { group, .. }) = record
            && self.is_in_cluster()
        {
            self.custody.amended.extend(self.catalog.key_of(GroupId(*group)));
        }
    }

    /// Forwarding is this instance's own business, and needs no mandate.
    pub(super) fn takes_settling_from(&self, by: ReturnTo, cx: &Context) -> bool {
        self.broker.has_delivery_lease(cx.now.steady)
            || matches!(by, ReturnTo::ClientRouter(shard, _) if Some(shard) == cx.placement.adapter())
    }

    /// If so, the client is woken when there is one again.
    pub(super) fn must_wait_for_mandate(&mut self, client: &Name, cx: &Context) -> bool {
        let must_wait =
            !self.broker.has_delivery_lease(cx.now.steady) && *client != Name::forwarder();
        if must_wait && self.catalog.clients.contains_key(client) {
            self.custody.waiting.insert(client.clone());
        }
        must_wait
    }

    pub(super) fn resume_under_mandate(&mut self, cx: &mut Context) {
        if !self.custody.waiting.is_empty() && self.broker.has_delivery_lease(cx.now.steady) {
            for client in std::mem::take(&mut self.custody.waiting) {
                if self.catalog.clients.contains_key(&client) {
                    self.wake(&client, cx);
                }
            }
        }
    }
}
