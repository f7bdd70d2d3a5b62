//! The groups of one log, and the clients that are their members.
//!
//! This file changes who is a member of what, and keeps the two tables in agreement. Two kinds of
//! group follow from others or from the settings, so that only their progress is stored:
//!
//! - A subscription to a pattern is stored in every log as a *pattern group*, on a topic that has the
//!   pattern for its name and so never has an event. Each topic that the pattern selects has a
//!   *per-topic group* with the same options and members. A later topic needs no record to be covered.
//! - Each topic that the settings forward to a backend has a *forwarding group*, whose one member is
//!   the adapter. It is gone when the settings no longer select the topic.

mod client;
mod clients;
mod consumers;
mod dispatch;
mod entry;
mod groups;
mod planner;
pub(super) mod records;

use std::sync::Arc;

use millrace_wal::Log;
use millrace_wal::record::{
    self, GroupFilter, GroupRemoved, GroupView, MemberJoined, MemberLeft, Record,
};

pub(super) use self::clients::ClientTable;
use self::consumers::ConsumerCommands;
use self::dispatch::Dispatcher;
pub(super) use self::dispatch::{IdleMembers, WRITE_RETRY_MS};
use self::entry::DiskRead;
pub(super) use self::entry::{GroupEntry, MembershipKey, forwarding_group_id, topic_group_id};
pub(super) use self::groups::GroupTable;
pub(super) use self::planner::{Planner, SUBSCRIPTIONS_PER_CLIENT_MAX, check_limit};
use super::commit_log::CommitLog;
use super::topics::{TopicCatalog, TopicId, TopicListener};
use crate::access::View;
use crate::group::{Group, GroupId};
use crate::message::{Command, Context};
use crate::{ApiError, ErrorCode, Filter, LogId, LogSet, Millis, Mode, Name, Options};

/// A pattern counts once for each topic that it selects.
const SUBSCRIPTIONS_PER_LOG_MAX: usize = 1_000_000;

const FORWARDING_OPTIONS: Options = Options {
    exclusive: false,
    ordered: false,
    drop_oldest: false,
    respect_ttl: Some(false),
    // The adapter retries by itself, in order. A timeout here would only get in its way.
    ack_timeout_ms: Some(u32::MAX),
    attempts_max: Some(0),
    // With fewer, each receipt makes room for only a few events, and the requests to a replicated
    // topic stay small.
    inflight_max: Some(32_768),
    backlog_bytes_max: None,
};

pub(crate) struct Subscriptions {
    log: LogId,
    set: Arc<LogSet>,
    groups: GroupTable,
    clients: ClientTable,
    /// The subscriptions as clients made them. A pattern is in every log, and counts in the first.
    count: usize,
    /// The subscriptions in this log, plus one for each topic that a pattern covers.
    membership_count: usize,
}

impl TopicListener for Subscriptions {
    fn on_new_topic(&mut self, topic: TopicId, topics: &TopicCatalog) {
        let name = topics.name(topic);
        for pattern_group in self.groups.pattern_groups_for(name) {
            self.add_topic_group(pattern_group, topic, topics);
        }
        let mut forwarded = self.set.config.forwarded.iter();
        if !name.is_internal() && forwarded.any(|it| it.matches(name.as_str())) {
            let (id, client) = (forwarding_group_id(name), Name::forwarder());
            let definition = records::definition(id, name, Mode::Broadcast, "", FORWARDING_OPTIONS);
            self.add_group(definition, MembershipKey::forwarding(topic), topics);
            self.join(id, &client, [0; 16]);
            self.make_live(id, &client);
        }
    }
}

impl Subscriptions {
    pub(super) fn new(log: LogId, set: Arc<LogSet>) -> Self {
        let (groups, clients) = (GroupTable::default(), ClientTable::new(log));
        Self { log, set, groups, clients, count: 0, membership_count: 0 }
    }

    pub(super) fn reconfigure(&mut self, set: &Arc<LogSet>) {
        self.set = Arc::clone(set);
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

    pub(super) fn planner<'a>(&'a self, topics: &'a TopicCatalog, wal: &'a Log) -> Planner<'a> {
        Planner { subscriptions: self, topics, wal, config: &self.set.config }
    }

    pub(super) fn consumers<'a>(&'a mut self, topics: &'a TopicCatalog) -> ConsumerCommands<'a> {
        let Self { groups, clients, set, .. } = self;
        ConsumerCommands { groups, clients, topics, set }
    }

    pub(super) fn dispatcher<'a>(&'a mut self, topics: &'a TopicCatalog) -> Dispatcher<'a> {
        let Self { groups, clients, set, .. } = self;
        Dispatcher { groups, clients, topics, set }
    }

    pub(super) fn count(&self) -> usize {
        self.count
    }

    pub(super) fn membership_count(&self) -> usize {
        self.membership_count
    }

    /// Whether this log counts a subscription to `topic`. Only the first counts one to a pattern.
    pub(super) fn counts(&self, topic: &Name) -> bool {
        self.log.0 == 0 || !topic.is_pattern()
    }

    pub(super) fn check_room(&self, more: usize) -> Result<(), ApiError> {
        let count = self.membership_count.max(self.groups.len());
        check_limit(count + more, SUBSCRIPTIONS_PER_LOG_MAX, "subscriptions to topics in one log")
    }

    /// Checks that there is room for a new topic, and for the groups that it would get.
    pub(super) fn check_new_topic(&self, name: &Name) -> Result<(), ApiError> {
        if !self.groups.pattern_groups_for(name).is_empty() {
            self.check_room(1)?;
        }
        if self.set.broker.has_room_for_topic() {
            return Ok(());
        }
        let max = self.set.config.topics_max;
        let message = format!("the broker has millrace.topics.max topics, {max}");
        Err(ApiError::new(ErrorCode::TopicLimit, message))
    }

    /// The records of a group's filter, view and members.
    pub(super) fn member_records(&self, group: &Group) -> Vec<Record> {
        let id = group.id();
        let mut all = Vec::from_iter(group.filter().map(|it| records::filter_record(id, Some(it))));
        all.extend(group.view().map(|view| records::view_record(id, Some(view))));
        for (_, member) in group.members() {
            let client = member.client();
            all.push(records::join_record(id, client, member.subscription()));
            all.extend(self.clients[client].owner().map(|it| records::owner_record(client, it)));
        }
        all
    }

    /// Creates a group, or changes its options.
    pub(super) fn apply_group(
        &mut self,
        definition: record::Group,
        topic: TopicId,
        topics: &TopicCatalog,
    ) {
        let id = GroupId(definition.id);
        match self.groups.get(id) {
            Some(entry) if *entry.group().definition() == definition => {}
            Some(_) => {
                for id in self.groups.with_topic_groups(id) {
                    let entry = self.groups.mark_dirty(id, topics).expect("it was just listed");
                    let definition = record::Group { id: id.0, ..definition.clone() };
                    entry.group_mut().redefine(definition, &self.set.config);
                    entry.set_check_members_at(Millis(0));
                }
            }
            None => {
                self.add_group(definition, MembershipKey::direct(topic), topics);
                if let Some(pattern) = self.groups[id].pattern() {
                    for topic in topics.selected_by(&pattern) {
                        self.add_topic_group(id, topic, topics);
                    }
                }
            }
        }
    }

    pub(super) fn apply_group_filter(&mut self, record: &GroupFilter, topics: &TopicCatalog) {
        // Every build reads the filters of earlier ones. If one did not, too many events would be
        // better than none.
        let filter = Filter::parse(&record.source).ok();
        for id in self.groups.with_topic_groups(GroupId(record.group)) {
            self.groups.set_filter(id, filter.clone(), topics);
        }
    }

    pub(super) fn apply_group_view(&mut self, record: &GroupView, topics: &TopicCatalog) {
        let view = View::from_record(&record.rules);
        for id in self.groups.with_topic_groups(GroupId(record.group)) {
            let group = self.groups.mark_dirty(id, topics).expect("it was just listed").group_mut();
            group.set_view(view.clone());
            for (_, member) in group.members() {
                self.clients.of_member(member.client()).set_authorized(false);
            }
        }
    }

    pub(super) fn apply_member_joined(&mut self, record: &MemberJoined) {
        let client = Name::from_key(&record.client);
        for id in self.groups.with_topic_groups(GroupId(record.group)) {
            self.join(id, &client, record.subscription);
        }
    }

    pub(super) fn apply_member_left(&mut self, record: &MemberLeft, topics: &TopicCatalog) {
        let client = Name::from_key(&record.client);
        for id in self.groups.with_topic_groups(GroupId(record.group)) {
            self.leave(id, &client, topics);
        }
    }

    /// Removes a group and its per-topic groups. Returns the topics that they were on.
    pub(super) fn apply_group_removed(
        &mut self,
        record: &GroupRemoved,
        topics: &TopicCatalog,
    ) -> Vec<TopicId> {
        let ids = self.groups.with_topic_groups(GroupId(record.group));
        ids.into_iter().map(|id| self.remove_group(id, topics)).collect()
    }

    /// Ends what is under way for a group that is about to be removed, and for its per-topic groups.
    /// A replay has nothing under way, and does not call this.
    pub(super) fn before_removal(&mut self, id: GroupId, log: &mut CommitLog, cx: &mut Context) {
        for id in self.groups.with_topic_groups(id) {
            let entry = self.groups.get_mut(id).expect("it was just listed");
            entry.clear_gauges(&cx.stats);
            if let DiskRead::InProgress(fetches) = entry.disk_read_mut() {
                fetches.drain(..).for_each(|fetch| cx.command(self.log, Command::Fetch(fetch)));
                log.cancel_reads_of(id);
            }
        }
    }

    /// Has a new pattern group read one of its topics from a private mirror instead.
    pub(super) fn move_to_private_mirror(
        &mut self,
        id: GroupId,
        private: TopicId,
        topics: &TopicCatalog,
    ) {
        let on_shared = topic_group_id(id, &topics.name(private).to_shared());
        self.add_topic_group(id, private, topics);
        if self.groups.get(on_shared).is_some() {
            self.remove_group(on_shared, topics);
        }
        self.groups.topic_groups_mut(id).retain(|other| *other != on_shared);
    }

    fn add_group(&mut self, definition: record::Group, key: MembershipKey, topics: &TopicCatalog) {
        let topic = topics.name(key.topic);
        let tenant = topic.tenant().map(|name| self.set.broker.tenant(name));
        let group = Group::new(self.log, topic.clone(), definition, &self.set.config);
        self.groups.insert(GroupEntry::new(group, key, tenant));
    }

    /// The new group starts at the topic's first event, unless a progress record follows.
    fn add_topic_group(&mut self, pattern_group: GroupId, topic: TopicId, topics: &TopicCatalog) {
        let id = topic_group_id(pattern_group, topics.name(topic));
        self.groups.topic_groups_mut(pattern_group).push(id);
        let entry = &self.groups[pattern_group];
        let (group, key) = (entry.group(), MembershipKey { topic, via: entry.key().topic });
        let definition = record::Group { id: id.0, ..group.definition().clone() };
        let (filter, view) = (group.filter().cloned(), group.view().cloned());
        let members = group.scheduler().members();
        let all =
            Vec::from_iter(members.iter().map(|(_, it)| (it.client().clone(), it.subscription())));
        let live = Vec::from_iter(members.live().map(|member| members[member].client().clone()));

        self.add_group(definition, key, topics);
        self.groups.set_filter(id, filter, topics);
        let group = self.group_mut(id);
        group.set_view(view);
        group.scheduler_mut().start_rotation_at(topic);
        all.iter().for_each(|(client, subscription)| self.join(id, client, *subscription));
        live.iter().for_each(|client| self.make_live(id, client));
    }

    fn remove_group(&mut self, id: GroupId, topics: &TopicCatalog) -> TopicId {
        let (group, topic) = (self.groups[id].group(), self.groups[id].key().topic);
        for client in Vec::from_iter(group.members().map(|(_, member)| member.client().clone())) {
            self.leave(id, &client, topics);
        }
        self.groups.remove(id, topics);
        topic
    }

    fn group_mut(&mut self, id: GroupId) -> &mut Group {
        self.groups.get_mut(id).expect("the caller has found the group").group_mut()
    }

    fn join(&mut self, id: GroupId, name: &Name, subscription: [u8; 16]) {
        let entry = self.groups.get_mut(id).expect("only a known group is joined");
        let client = self.clients.get_or_insert(name);
        if !client.memberships().contains_key(&entry.key()) {
            let member = entry.group_mut().scheduler_mut().join(name.clone(), subscription);
            client.add_membership(entry.key(), id, member);
            self.count_membership(id, 1);
        }
    }

    /// Makes a new member live at once, since a client that waits for deliveries shows no further
    /// sign of life.
    fn make_live(&mut self, id: GroupId, client: &Name) {
        let membership = self.clients[client].memberships()[&self.groups[id].key()];
        self.group_mut(membership.group).scheduler_mut().set_live(membership.member, true);
    }

    fn leave(&mut self, id: GroupId, name: &Name, topics: &TopicCatalog) {
        let key = self.groups[id].key();
        let membership = self.clients.get(name).and_then(|it| it.memberships().get(&key)).copied();
        let Some(membership) = membership.filter(|it| it.group == id) else { return };
        let scheduler = self.group_mut(id).scheduler_mut();
        scheduler.leave(membership.member);
        let ended = scheduler.take_ended();
        self.clients.add_ended_attempts(ended);
        self.clients.of_member(name).remove_membership(key);
        self.clients.remove_if_unused(name);
        self.count_membership(id, -1);
        self.groups.mark_dirty(id, topics);
    }

    fn count_membership(&mut self, id: GroupId, change: isize) {
        let entry = &self.groups[id];
        if !entry.key().is_forwarding() {
            self.membership_count = self.membership_count.wrapping_add_signed(change);
        }
        if entry.key().is_direct() && self.counts(entry.group().topic()) {
            self.count = self.count.wrapping_add_signed(change);
            if let Some(tenant) = entry.tenant() {
                tenant.subscriptions.add(change as u64);
            }
        }
    }
}
