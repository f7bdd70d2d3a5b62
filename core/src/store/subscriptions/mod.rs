//! The groups of one log, and the clients that are their members.
//!
//! Two kinds of group follow from others or from the settings, so that only their progress is stored:
//!
//! - A subscription to a pattern is stored in every log as a *pattern group*, on a topic that has the
//!   pattern for its name and so never has an event. Each topic that the pattern selects has a
//!   *per-topic group* with the same options and members. A later topic needs no record to be covered.
//! - Each topic that the settings forward to a backend has a *forwarding group*, whose one member is
//!   the adapter. It is gone when the settings no longer select the topic.
//!
//! A command changes little by itself. It queues the groups or the client that it concerns, and each
//! turn works through a part of those queues.
//!
//! | File | Job |
//! |---|---|
//! | `groups`, `slots`, `by_topic`, `backlogs`, `parked`, `patterns` | the groups, and their indexes |
//! | `clients`, `client` | the clients, and their memberships |
//! | `planner`, `changes` | turn a request into records, and apply records |
//! | `consumers` | acks, nacks and the other commands of polls and streams |
//! | `tasks`, `dispatch`, `liveness`, `topic_groups`, `pattern_walks` | the work of groups |
//! | `client_tasks`, `fetches` | the work of clients |
//! | `status` | answers questions |

mod backlogs;
mod by_topic;
mod changes;
mod client;
mod client_tasks;
mod clients;
mod consumers;
mod dispatch;
mod entry;
mod fetches;
mod groups;
mod liveness;
mod parked;
mod pattern_walks;
mod patterns;
mod planner;
pub(super) mod records;
mod rotation;
mod slots;
mod status;
mod tasks;
mod topic_groups;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use millrace_wal::record::Record;
use millrace_wal::{Log, StoredEvent};

use self::changes::{Changes, Registry};
pub(super) use self::client::Authorization;
use self::client_tasks::ClientTasks;
pub(super) use self::clients::ClientTable;
use self::consumers::ConsumerCommands;
use self::dispatch::Dispatcher;
pub(super) use self::dispatch::WRITE_RETRY_MS;
pub(super) use self::entry::{GroupEntry, forwarding_group_id, topic_group_id};
use self::fetches::{CLIENT_SLICE_WORK, Fetcher};
pub(super) use self::groups::GroupTable;
pub(super) use self::liveness::IdleMembers;
pub(super) use self::pattern_walks::PatternWalker;
pub(super) use self::planner::{Plan, Planner, check_limit, new_group_id};
pub(super) use self::status::{GroupStatus, GroupStatuses, RetainFrom};
pub(super) use self::tasks::Allowance;
use self::topic_groups::TopicGroups;
use super::commit_log::CommitLog;
use super::topics::{TopicCatalog, TopicId, TopicListener};
use crate::group::{Group, GroupId, MemberId, StoredProgress};
use crate::message::{Context, Fetch};
use crate::{ApiError, LogId, LogSet, Name, Resource, SLICE_WORK, Slice};

/// What each new event or ack adds to a turn's allowances, and what each fetch adds. These are about
/// what it takes to handle what they cause.
const EVENT_WORK: usize = 1000;
const FETCH_WORK: usize = 20_000;

pub(crate) struct Subscriptions {
    groups: GroupTable,
    clients: ClientTable,
    client_tasks: ClientTasks,
    registry: Registry,
    /// The pattern groups whose walks have ended, and why if one has failed.
    ended_walks: VecDeque<(GroupId, Option<ApiError>)>,
    /// During a replay, each group's last progress. Only that counts, and only under its last options.
    replayed: Option<BTreeMap<u64, StoredProgress>>,
    group_allowance: Allowance,
    client_allowance: Allowance,
}

impl TopicListener for Subscriptions {
    fn on_new_topic(&mut self, topic: TopicId, topics: &TopicCatalog) {
        self.changes(topics).on_new_topic(topic);
    }
}

impl Subscriptions {
    /// Begins a replay, which [`Self::finish_replay`] ends.
    pub(super) fn new(log: LogId, set: Arc<LogSet>) -> Self {
        let (client_tasks, registry, ended_walks, group_allowance, client_allowance) =
            Default::default();
        let (groups, clients) = (GroupTable::new(log, set), ClientTable::new(log));
        let replayed = Some(BTreeMap::new());
        Self {
            groups,
            clients,
            client_tasks,
            registry,
            ended_walks,
            replayed,
            group_allowance,
            client_allowance,
        }
    }

    pub(super) fn finish_replay(&mut self, topics: &TopicCatalog) {
        let progress = self.replayed.take().expect("a replay ends once");
        self.changes(topics).finish_replay(progress);
    }

    pub(super) fn reconfigure(&mut self, set: &Arc<LogSet>) {
        self.groups.set = Arc::clone(set);
    }

    pub(super) fn groups(&self) -> &GroupTable {
        &self.groups
    }

    pub(super) fn groups_mut(&mut self) -> &mut GroupTable {
        &mut self.groups
    }

    pub(super) fn clients(&self) -> &ClientTable {
        &self.clients
    }

    pub(super) fn clients_mut(&mut self) -> &mut ClientTable {
        &mut self.clients
    }

    pub(super) fn statuses<'a>(&'a self, topics: &'a TopicCatalog) -> GroupStatuses<'a> {
        GroupStatuses { groups: &self.groups, topics }
    }

    pub(super) fn planner<'a>(&'a self, topics: &'a TopicCatalog, wal: &'a Log) -> Planner<'a> {
        Planner { subscriptions: self, topics, wal, config: &self.groups.set.config }
    }

    pub(super) fn changes<'a>(&'a mut self, topics: &'a TopicCatalog) -> Changes<'a> {
        let Self { groups, clients, registry, replayed, .. } = self;
        Changes { groups, clients, registry, replayed: replayed.as_mut(), topics }
    }

    pub(super) fn consumers<'a>(&'a mut self, topics: &'a TopicCatalog) -> ConsumerCommands<'a> {
        let Self { groups, clients, client_tasks, .. } = self;
        ConsumerCommands { groups, clients, client_tasks, topics }
    }

    pub(super) fn dispatcher<'a>(&'a mut self, topics: &'a TopicCatalog) -> Dispatcher<'a> {
        let Self { groups, clients, client_tasks, .. } = self;
        Dispatcher { groups, clients, client_tasks, topics }
    }

    fn topic_groups<'a>(&'a mut self, topics: &'a TopicCatalog) -> TopicGroups<'a> {
        TopicGroups { groups: &mut self.groups, clients: &mut self.clients, topics }
    }

    /// The subscriptions as clients made them.
    pub(super) fn count(&self) -> usize {
        self.registry.counted
    }

    /// The subscriptions in this log, plus one for each topic that a pattern group covers.
    pub(super) fn membership_count(&self) -> usize {
        self.registry.memberships + self.groups.slots.len() - self.registry.groups
    }

    /// Whether this log counts a subscription to `topic`. Only the first counts one to a pattern.
    pub(super) fn counts(&self, topic: &Name) -> bool {
        changes::is_counted(self.groups.log, topic)
    }

    /// Checks that the broker has the memory for so many more groups.
    pub(super) fn check_room(&self, groups: usize) -> Result<(), ApiError> {
        let account = self.groups.set.broker.accounts.of(None);
        account.check(Resource::Memory, (groups * entry::GROUP_BYTES) as u64)
    }

    /// Whether a topic has to stay for its groups, though it holds no event. A pattern group can do
    /// without its position there, unless a backend may still have events for it.
    pub(super) fn is_topic_in_use(&self, topic: TopicId, topics: &TopicCatalog) -> bool {
        let forwarding = self.statuses(topics).get(forwarding_group_id(topics.name(topic)));
        self.groups.direct_of(topic).next().is_some()
            || self.groups.patterns.uncovered_by(topic).is_some()
            || forwarding.is_some_and(|it| it.lag > 0)
            || self.groups.set.config.mirroring.is_some()
                && self.groups.ids_on(topic).next().is_some()
    }

    /// Notes a complete batch of new events. They are not deliverable yet.
    pub(super) fn on_appended<'a>(
        &mut self,
        topic: TopicId,
        events: impl Iterator<Item = &'a StoredEvent> + Clone,
    ) {
        if self.groups.on_appended(topic, events.clone()) {
            self.allow_for_events(events.count());
        }
    }

    /// Adds to this turn's allowances, for so many events that were published or settled.
    pub(super) fn allow_for_events(&mut self, count: usize) {
        self.group_allowance.grant(count * EVENT_WORK);
        self.client_allowance.grant(count * EVENT_WORK);
    }

    /// Queues a fetch, which [`Self::end_dispatch`] carries out.
    pub(super) fn queue_fetch(&mut self, fetch: Fetch, topics: &TopicCatalog) {
        self.client_allowance.grant(FETCH_WORK);
        self.consumers(topics).queue_fetch(fetch, 0);
    }

    /// Returns the slice in which the caller is to step the groups.
    pub(super) fn begin_dispatch(&mut self, cx: &mut Context) -> Slice {
        self.clients.send_reports(cx);
        self.clients.wake_unblocked(cx);
        self.group_allowance.slice(&cx.stats)
    }

    /// Gives the clients their turns. They come after the groups, so that a fetch finds what came
    /// before it, such as an ack that made room for an event.
    pub(super) fn end_dispatch(
        &mut self,
        slice: Slice,
        topics: &TopicCatalog,
        log: &mut CommitLog,
        cx: &mut Context,
    ) {
        self.group_allowance.keep_rest(slice, &cx.stats);
        let slice = self.client_allowance.slice(&cx.stats);
        Fetcher { dispatcher: self.dispatcher(topics), log }.run(slice, cx);
        self.client_allowance.keep_rest(slice, &cx.stats);
    }

    /// Renews the allowances for the next turn.
    pub(super) fn end_turn(&mut self, cx: &Context) {
        self.group_allowance.begin_turn(cx.background_work);
        self.client_allowance.begin_turn(cx.background_work - SLICE_WORK + CLIENT_SLICE_WORK / 2);
    }

    pub(super) fn has_work(&self) -> bool {
        !(self.groups.tasks.is_empty()
            && self.client_tasks.is_empty()
            && self.ended_walks.is_empty())
            || self.clients.has_unannounced()
    }

    /// Removes the pattern group that was prepared for a subscribe, unless that has stored it. Writes
    /// that wait for the group can go on in either case.
    pub(super) fn on_subscribe_answered(&mut self, prepared: GroupId, topics: &TopicCatalog) {
        self.changes(topics).abandon_if_unstored(prepared);
        self.ended_walks.push_back((prepared, None));
    }

    pub(super) fn pop_ended_walk(&mut self) -> Option<(GroupId, Option<ApiError>)> {
        self.ended_walks.pop_front()
    }

    /// The records of a stored group's filter, view and members.
    pub(super) fn detail_records(&self, group: &Group) -> impl Iterator<Item = Record> {
        let (members, _) = self.member_records(group.id(), MemberId::FIRST, usize::MAX);
        records::selection_records(group).chain(members)
    }

    /// The records of up to `max` members of a stored group, from this one on, and the next member.
    pub(super) fn member_records(
        &self,
        id: GroupId,
        from: MemberId,
        max: usize,
    ) -> (Vec<Record>, Option<MemberId>) {
        let entry = self.groups.get(id).filter(|entry| entry.is_stored());
        let mut members =
            entry.into_iter().flat_map(|it| it.group().scheduler().members().iter_from(from));
        let mut all = Vec::new();
        for (_, member) in members.by_ref().take(max) {
            let client = member.client();
            all.push(records::join_record(id, client, member.subscription()));
            all.extend(self.clients[client].owner().map(|it| records::owner_record(client, it)));
        }
        (all, members.next().map(|(next, _)| next))
    }
}
