//! Applies the records that change who is a member of what, and keeps groups and clients in agreement.
//!
//! A change to a pattern group is made only to that group here. Its per-topic groups follow later.

use std::collections::{BTreeMap, BTreeSet};

use millrace_wal::record::{
    self, ClientOwner, GroupFilter, GroupView, MemberJoined, MemberLeft, Progress, ProgressChange,
};

use super::client::{Authorization, MembershipKey};
use super::clients::ClientTable;
use super::entry::{GroupEntry, GroupSource, forwarding_group_id, topic_group_id};
use super::groups::GroupTable;
use super::patterns::{PatternGroup, Placing, Stage};
use super::records;
use super::tasks::Priority;
use super::topic_groups::TopicGroups;
use crate::access::View;
use crate::group::{Group, GroupId, ReadPosition, StoredProgress};
use crate::store::topics::{TopicCatalog, TopicId};
use crate::{Account, Filter, LogId, Millis, Mode, Name, Options, Start, Topics};

/// A new topic gets its positions at once under a pattern that has at most this many groups.
const COVERED_AT_ONCE_MAX: usize = 8;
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

/// What is known of the groups that clients subscribed to themselves.
#[derive(Default)]
pub(super) struct Registry {
    /// The queue groups, by topic and name.
    queue_groups: BTreeSet<(TopicId, String, GroupId)>,
    /// The groups that are not per-topic groups.
    pub(super) groups: usize,
    pub(super) memberships: usize,
    /// Those memberships that this log counts.
    pub(super) counted: usize,
}

impl Registry {
    /// There are two only while one is being prepared to replace the other.
    pub(super) fn queue_groups(
        &self,
        topic: TopicId,
        name: &str,
    ) -> impl Iterator<Item = GroupId> + use<'_> {
        let bound = |id| (topic, name.to_owned(), GroupId(id));
        self.queue_groups.range(bound(0)..=bound(u64::MAX)).map(|(.., id)| *id)
    }
}

/// A subscription to a pattern is in every log, and counts in the first.
pub(super) fn is_counted(log: LogId, topic: &Name) -> bool {
    log.0 == 0 || !topic.is_pattern()
}

pub(crate) struct Changes<'a> {
    pub(super) groups: &'a mut GroupTable,
    pub(super) clients: &'a mut ClientTable,
    pub(super) registry: &'a mut Registry,
    pub(super) replayed: Option<&'a mut BTreeMap<u64, StoredProgress>>,
    pub(super) topics: &'a TopicCatalog,
}

impl Changes<'_> {
    fn topic_groups(&mut self) -> TopicGroups<'_> {
        TopicGroups { groups: self.groups, clients: self.clients, topics: self.topics }
    }

    /// Finds a group that clients subscribed to themselves, and queues it for a step.
    fn direct(&mut self, id: GroupId) -> Option<&mut GroupEntry> {
        self.groups.get(id).filter(|entry| entry.source().is_direct())?;
        self.groups.mark_dirty(id, self.topics)
    }

    pub(super) fn on_new_topic(&mut self, topic: TopicId) {
        let name = self.topics.name(topic);
        let mut forwarded = self.groups.set.config.forwarded.iter();
        if !name.is_internal() && forwarded.any(|it| it.matches(name.as_str())) {
            let id = forwarding_group_id(name);
            let definition = records::definition(id, name, Mode::Broadcast, "", FORWARDING_OPTIONS);
            self.add_group(definition, GroupSource::forwarding(topic), None);
            self.join(id, &Name::forwarder(), [0; 16]);
        }
        if self.replayed.is_some() {
            return;
        }
        let max = if self.groups.set.config.instance_id.is_some() {
            usize::MAX
        } else {
            COVERED_AT_ONCE_MAX
        };
        for pattern in self.groups.patterns.add_topic(topic, name) {
            let groups = &self.groups.by_topic.of_group(pattern).direct;
            for id in Vec::from_iter(groups.iter().copied().take(if groups.len() <= max {
                max
            } else {
                0
            })) {
                if self.topic_groups().has_new_topic(id) && self.topic_groups().has_room(id) {
                    self.topic_groups().cover_next(id);
                }
            }
            if self.groups.patterns.uncovered_by(topic).is_some() {
                self.groups.on_deliverable(pattern, self.topics);
            }
        }
    }

    /// Removes the groups of a topic, which must still have its name.
    pub(crate) fn on_topic_removed(&mut self, topic: TopicId) {
        self.groups.patterns.remove_topic(topic);
        for id in Vec::from_iter(self.groups.ids_on(topic)) {
            self.replayed.iter_mut().for_each(|progress| _ = progress.remove(&id.0));
            match self.groups.slots[id].subscription == id {
                true => _ = self.remove_now(id),
                false => self.topic_groups().remove(id),
            }
        }
    }

    /// Has the pattern groups of a topic that was deleted give up its events.
    pub(crate) fn on_topic_deleted(&mut self, topic: TopicId) {
        for id in Vec::from_iter(self.groups.ids_on(topic)) {
            self.groups.queue(id, Priority::Background);
        }
    }

    fn add_group(
        &mut self,
        definition: record::Group,
        source: GroupSource,
        payer: Option<&Account>,
    ) {
        let (id, name, set) =
            (GroupId(definition.id), self.topics.name(source.topic), &self.groups.set);
        let group = Group::new(self.groups.log, name.clone(), definition, &set.config);
        if source.is_direct() && group.is_queue_group() {
            self.registry.queue_groups.insert((source.topic, group.definition().name.clone(), id));
        }
        let account = payer.cloned().unwrap_or_else(|| set.broker.accounts.of(None));
        let mut entry = GroupEntry::new(group, source, &account);
        if name.is_pattern() {
            let next_new_topic =
                self.groups.patterns.add_group(source.topic, &Topics::from_key(name.key()));
            entry.pattern =
                Some(Box::new(PatternGroup { next_new_topic, ..PatternGroup::default() }));
        }
        self.groups.insert(entry, self.topics);
        self.registry.groups += 1;
    }

    /// Makes a pattern group that is not stored yet, and has it take a position on each topic.
    pub(crate) fn prepare_pattern(
        &mut self,
        definition: record::Group,
        topic: TopicId,
        account: &Account,
        start: Option<Start>,
    ) {
        let id = GroupId(definition.id);
        self.add_group(definition, GroupSource::direct(topic), Some(account));
        self.topic_groups().pattern(id).stage = Stage::Preparing;
        self.move_pattern(id, start);
    }

    /// Has a pattern group take a new position on each topic.
    pub(crate) fn move_pattern(&mut self, id: GroupId, start: Option<Start>) {
        self.topic_groups().pattern(id).placing = Some(Placing { start, after: None });
        self.groups.queue(id, Priority::Foreground);
    }

    /// Removes a pattern group that was prepared for a subscribe which has not used it.
    pub(crate) fn abandon_if_unstored(&mut self, id: GroupId) {
        if self
            .groups
            .get(id)
            .and_then(|it| it.pattern.as_ref())
            .is_some_and(|it| it.stage == Stage::Preparing)
        {
            self.apply_group_removed(id);
        }
    }

    /// Creates a group, or changes its options.
    pub(crate) fn apply_group(&mut self, definition: record::Group, topic: TopicId) {
        let (id, set) = (GroupId(definition.id), self.groups.set.clone());
        let Some(entry) = self.direct(id) else {
            self.add_group(definition, GroupSource::direct(topic), None);
            return self.cover_existing_topics(id);
        };
        let has_changed = *entry.group().definition() != definition;
        if has_changed {
            entry.group_mut().redefine(definition, &set.config);
            entry.set_check_members_at(Millis(0));
        }
        if let Some(pattern) = &mut entry.pattern {
            (pattern.stage, pattern.was_stored) = (Stage::Stored, true);
            if has_changed {
                pattern.on_change(false);
            }
        }
    }

    /// Gives a pattern group that comes from another log or instance the first position on each topic.
    fn cover_existing_topics(&mut self, id: GroupId) {
        let entry = self.groups.known(id);
        let Some(pattern) = &mut entry.pattern else { return };
        pattern.was_stored = true;
        if self.replayed.is_none() {
            for topic in self.topics.selected_by(&Topics::from_key(entry.group().topic().key())) {
                self.topic_groups().add(id, topic);
            }
        }
    }

    pub(crate) fn apply_group_filter(&mut self, record: &GroupFilter) {
        let id = GroupId(record.group);
        let is_same =
            |it: &mut GroupEntry| it.group().filter().map_or("", Filter::source) == record.source;
        if !self.direct(id).is_none_or(is_same) {
            // Every build reads the filters of earlier ones. If one did not, too many events would be
            // better than none.
            self.set_filter(id, Filter::parse(&record.source).ok());
        }
    }

    pub(crate) fn set_filter(&mut self, id: GroupId, filter: Option<Filter>) {
        let Some(entry) = self.direct(id).filter(|entry| entry.group().filter() != filter.as_ref())
        else {
            return;
        };
        let indexed = filter
            .clone()
            .filter(|it| it.index_keys().is_some() && !entry.group().topic().is_private());
        let was_indexed = std::mem::replace(&mut entry.may_park, indexed.is_some());
        let old = entry.group_mut().replace_filter(filter).filter(|_| was_indexed);
        entry.update_charge();
        let topic = entry.source().topic;
        if let Some(pattern) = &mut entry.pattern {
            pattern.on_change(false);
        } else if old.is_some() || indexed.is_some() {
            let index =
                &mut self.groups.by_topic.of_group(topic).parked.get_or_insert_default().by_filter;
            old.iter().for_each(|old| index.set(Some(old), id, false));
            indexed.iter().for_each(|new| index.set(Some(new), id, true));
        }
    }

    /// Puts a pattern group's present filter in the index. None of its per-topic groups may be parked
    /// under another.
    pub(super) fn index_pattern_filter(&mut self, id: GroupId) {
        let entry = self.groups.known(id);
        let new = entry.group().filter().filter(|_| entry.may_park).cloned();
        let old = std::mem::replace(&mut entry.pattern_mut().indexed_filter, new.clone());
        if old != new {
            old.iter().for_each(|old| self.groups.patterns.by_filter.set(Some(old), id, false));
            new.iter().for_each(|new| self.groups.patterns.by_filter.set(Some(new), id, true));
        }
    }

    pub(crate) fn apply_group_view(&mut self, record: &GroupView) {
        self.set_view(GroupId(record.group), View::from_record(&record.rules));
    }

    pub(crate) fn set_view(&mut self, id: GroupId, view: Option<View>) {
        let Some(entry) = self.direct(id).filter(|entry| entry.group().view() != view.as_ref())
        else {
            return;
        };
        entry.group_mut().set_view(view);
        entry.pattern.iter_mut().for_each(|pattern| pattern.on_change(false));
        for (_, member) in self.groups[id].group().members() {
            self.clients.set_authorization(member.client(), Authorization::Through(None));
        }
    }

    pub(crate) fn apply_member_joined(&mut self, record: &MemberJoined) {
        if self.direct(GroupId(record.group)).is_some() {
            self.join(GroupId(record.group), &Name::from_key(&record.client), record.subscription);
        }
    }

    pub(crate) fn apply_member_left(&mut self, record: &MemberLeft) {
        if self.direct(GroupId(record.group)).is_some() {
            self.leave(GroupId(record.group), &Name::from_key(&record.client));
        }
    }

    /// The user also pays for the client's groups that no other user does.
    pub(crate) fn apply_client_owner(&mut self, record: &ClientOwner) {
        let accounts = &self.groups.set.broker.accounts;
        let Some(client) = self.clients.apply_client_owner(record, accounts) else { return };
        for (_, id) in client.subscriptions(None) {
            if self.groups[id].account().user().is_none() {
                self.groups.known(id).set_account(client.account());
            }
        }
    }

    /// Gives a new group its progress.
    pub(crate) fn apply_progress(&mut self, progress: Progress) {
        let id = GroupId(progress.group);
        if let Some(replayed) = &mut self.replayed {
            replayed.insert(id.0, StoredProgress::new(progress));
        } else if let Some(entry) = self.groups.mark_dirty(id, self.topics) {
            let extent = self.topics.extent(entry.source().topic);
            entry.group_mut().restore(&progress, extent);
        }
    }

    /// A replay that begins at a checkpoint may find a change first. The checkpoint then adds the rest.
    pub(crate) fn apply_progress_change(&mut self, change: ProgressChange) {
        let replayed = self.replayed.as_mut().expect("only a replay applies these");
        let empty = || StoredProgress::new(Progress { unsettled: Vec::new(), ..change.progress });
        replayed.entry(change.progress.group).or_insert_with(empty).apply(change);
    }

    /// Removes a group, and returns the topics that have lost one. A pattern group only begins to free
    /// its positions, unless another group with its id may follow at once.
    pub(crate) fn apply_group_removed(&mut self, id: GroupId) -> Vec<TopicId> {
        let is_urgent = self.replayed.is_some() || self.groups.set.config.instance_id.is_some();
        match self.direct(id) {
            None => Vec::new(),
            Some(entry) if is_urgent || entry.pattern.is_none() => self.remove_now(id),
            Some(_) => {
                self.disband(id);
                Vec::new()
            }
        }
    }

    fn remove_now(&mut self, id: GroupId) -> Vec<TopicId> {
        self.disband(id);
        let mut topics = Vec::new();
        if let Some(pattern) = &self.groups[id].pattern {
            topics.extend(&pattern.topics);
            let mut topic_groups = self.topic_groups();
            while topic_groups.has_new_topic(id) {
                topic_groups.cover_next(id);
            }
            topics.iter().for_each(|topic| topic_groups.remove(topic_groups.id_on(id, *topic)));
        }
        topics.push(self.remove_group(id));
        topics
    }

    /// Takes a group's members and its name from it.
    fn disband(&mut self, id: GroupId) {
        let entry = &self.groups[id];
        self.registry.queue_groups.remove(&(
            entry.source().topic,
            entry.group().definition().name.clone(),
            id,
        ));
        for client in
            Vec::from_iter(entry.group().members().map(|(_, member)| member.client().clone()))
        {
            self.leave(id, &client);
        }
        if let Some(pattern) = &mut self.groups.known(id).pattern {
            (pattern.stage, pattern.placing, pattern.refresh) = (Stage::Removed, None, None);
        }
    }

    /// Removes a group that has no members and no per-topic groups. Returns its topic.
    pub(super) fn remove_group(&mut self, id: GroupId) -> TopicId {
        self.set_filter(id, None);
        let (topic, name) =
            (self.groups[id].source().topic, self.groups[id].group().topic().clone());
        if name.is_pattern() {
            self.index_pattern_filter(id);
            self.groups.patterns.remove_group(topic, &Topics::from_key(name.key()));
        }
        self.groups.remove(id, self.topics);
        self.registry.groups -= 1;
        topic
    }

    /// Has a new pattern group read one of its topics from a private mirror instead.
    pub(crate) fn move_to_private_mirror(&mut self, id: GroupId, private: TopicId) {
        let on_shared = topic_group_id(id, &self.topics.name(private).to_shared());
        self.topic_groups().add(id, private);
        if self.groups.slots.get(on_shared).is_some() {
            self.topic_groups().remove(on_shared);
        }
    }

    /// The member is not live until its client's next sign of life. A group without an owner is paid for
    /// by its first member.
    fn join(&mut self, id: GroupId, name: &Name, subscription: [u8; 16]) {
        let set = self.groups.set.clone();
        let entry = self.groups.known(id);
        let (source, is_first) = (entry.source(), entry.group().member_count() == 0);
        let client = self.clients.get_or_insert(name, || set.broker.accounts.of(None));
        if source.is_direct() && client.subscription_to(source.topic).is_some() {
            return;
        }
        if is_first && entry.account().user().is_none() {
            entry.set_account(client.account());
        }
        let (key, is_live) =
            (MembershipKey { topic: source.topic, group: id }, source.is_forwarding());
        let scheduler = entry.group_mut().scheduler_mut();
        let member = scheduler.join(name.clone(), subscription);
        scheduler.set_live(member, is_live);
        self.clients.add_membership(name, key, member, is_live);
        self.on_membership_changed(key, name, true);
    }

    fn leave(&mut self, id: GroupId, name: &Name) {
        let key = MembershipKey { topic: self.groups[id].source().topic, group: id };
        let Some(member) = self.clients.get(name).and_then(|client| client.member_in(key)) else {
            return;
        };
        self.groups.known(id).group_mut().leave(member);
        self.on_membership_changed(key, name, false);
        self.clients.remove_membership(name, key);
    }

    fn on_membership_changed(&mut self, key: MembershipKey, name: &Name, is_member: bool) {
        let (log, set) = (self.groups.log, self.groups.set.clone());
        let entry = self.groups.known(key.group);
        if !entry.source().is_direct() {
            return;
        }
        entry.pattern.iter_mut().for_each(|pattern| pattern.on_change(true));
        let (topic, change) = (entry.group().topic(), if is_member { 1 } else { -1 });
        self.clients.of_member(name).set_subscribed(key, is_member, is_counted(log, topic));
        self.registry.memberships = self.registry.memberships.wrapping_add_signed(change);
        if is_counted(log, topic) {
            self.registry.counted = self.registry.counted.wrapping_add_signed(change);
            if let Some(tenant) = topic.tenant() {
                set.broker.tenant(tenant).subscriptions.add(change as u64);
            }
        }
    }

    /// Gives each group its stored progress, and each pattern group its positions. Those that were never
    /// stored are made only while there is memory for them, as they were before the restart.
    pub(super) fn finish_replay(&mut self, mut progress: BTreeMap<u64, StoredProgress>) {
        let mut patterns = BTreeMap::<TopicId, Vec<GroupId>>::new();
        for id in Vec::from_iter(self.groups.slots.range(..).map(|(id, _)| id)) {
            progress
                .remove(&id.0)
                .into_iter()
                .for_each(|it| self.apply_progress(it.into_progress()));
            let entry = self.groups.known(id);
            if let Some(pattern) = &mut entry.pattern {
                pattern.refresh = None;
                patterns.entry(entry.source().topic).or_default().push(id);
                self.index_pattern_filter(id);
            }
        }
        for topic in
            (0..self.topics.len()).filter(|id| !patterns.is_empty() && self.topics.contains(*id))
        {
            for pattern in self.groups.patterns.add_topic(topic, self.topics.name(topic)) {
                for id in
                    patterns[&pattern].iter().take(if progress.is_empty() { 0 } else { usize::MAX })
                {
                    let stored = progress
                        .remove(&topic_group_id(*id, self.topics.name(topic)).0)
                        .map(StoredProgress::into_progress);
                    // Up to there, it may be from an earlier topic of this name.
                    let stored =
                        stored.filter(|it| it.next > self.topics.deleted_through(topic).next().0);
                    stored.into_iter().for_each(|stored| self.restore_position(*id, topic, stored));
                }
            }
        }
        patterns
            .into_values()
            .flatten()
            .for_each(|id| self.topic_groups().cover_while_there_is_room(id));
    }

    fn restore_position(&mut self, id: GroupId, topic: TopicId, stored: Progress) {
        let position = ReadPosition::of(&stored, self.topics.extent(topic));
        self.groups.insert_resting(id, topic, position, self.topics);
        if !stored.unsettled.is_empty() {
            self.apply_progress(stored);
        }
    }
}
