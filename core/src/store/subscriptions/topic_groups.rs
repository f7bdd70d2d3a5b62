//! Derives per-topic groups from their pattern group, and keeps them in step with it.
//!
//! A per-topic group has the members only while it has something to deliver. A change to the pattern
//! group raises its version, and each per-topic group takes the change over before its next step. A
//! join or a leave therefore costs the same under a million topics as under one.

use millrace_wal::record;

use super::client::MembershipKey;
use super::clients::ClientTable;
use super::entry::{DiskRead, PatternLink, topic_group_id};
use super::groups::{GroupTable, first_position};
use super::patterns::{PatternGroup, Stage};
use super::slots::POSITION_BYTES;
use crate::group::{GroupId, MemberId};
use crate::store::topics::{TopicCatalog, TopicId};
use crate::{LOOKUP_WORK, Millis, Name, Resource, Stats};

/// The work of giving a pattern group a position on one topic, or of removing that.
pub(super) const POSITION_WORK: usize = 15 * LOOKUP_WORK;
const MEMBER_WORK: usize = 4 * LOOKUP_WORK;
/// A per-topic group keeps its members for this long after its last use, so that a busy topic does not
/// have to be given them for each event.
const LINGER_MS: u64 = 1000;
/// With more active per-topic groups in a log, one rests as soon as it has settled everything.
const LINGERING_MAX: usize = 4096;

pub(super) struct TopicGroups<'a> {
    pub(super) groups: &'a mut GroupTable,
    pub(super) clients: &'a mut ClientTable,
    pub(super) topics: &'a TopicCatalog,
}

impl TopicGroups<'_> {
    pub(super) fn pattern(&mut self, id: GroupId) -> &mut PatternGroup {
        self.groups.known(id).pattern_mut()
    }

    pub(super) fn id_on(&self, pattern_group: GroupId, topic: TopicId) -> GroupId {
        topic_group_id(pattern_group, self.topics.name(topic))
    }

    pub(super) fn has_new_topic(&mut self, id: GroupId) -> bool {
        let (pattern, number) = (self.groups[id].source().topic, self.pattern(id).next_new_topic);
        self.groups.patterns.has_new_topic(pattern, number)
    }

    /// Whether a pattern group's account can pay for one more position. In a cluster a position is
    /// never left for later, since it has to be there when the mirror says where it begins.
    pub(super) fn has_room(&self, id: GroupId) -> bool {
        self.groups.set.config.instance_id.is_some()
            || self.groups[id].account().has_room(Resource::Memory, POSITION_BYTES as u64)
    }

    /// Covers a pattern group's next new topic from its first event, unless the group is being removed.
    pub(super) fn cover_next(&mut self, id: GroupId) {
        let (name, pattern) = (self.groups[id].source().topic, self.pattern(id));
        let (number, is_removed) = (pattern.next_new_topic, pattern.stage == Stage::Removed);
        pattern.next_new_topic += 1;
        if let Some(topic) = self.groups.patterns.take_new_topic(name, number)
            && !is_removed
            && !self.pattern(id).topics.contains(&topic)
        {
            self.add(id, topic);
        }
    }

    pub(super) fn cover_while_there_is_room(&mut self, id: GroupId) {
        while self.has_new_topic(id) && self.has_room(id) {
            self.cover_next(id);
        }
    }

    /// Gives a pattern group a position at the start of a topic. In a cluster it never rests.
    pub(super) fn add(&mut self, id: GroupId, topic: TopicId) {
        let added =
            self.groups.insert_resting(id, topic, first_position(topic, self.topics), self.topics);
        if self.groups.set.config.instance_id.is_some() {
            self.groups.mark_dirty(added, self.topics);
        }
    }

    /// Removes any group, and its members from their clients.
    pub(super) fn remove(&mut self, id: GroupId) {
        let topic = self.groups.slots[id].topic;
        for (_, member) in self.groups.get(id).into_iter().flat_map(|it| it.group().members()) {
            self.clients.remove_membership(member.client(), MembershipKey { topic, group: id });
        }
        self.groups.remove(id, self.topics);
    }

    /// Has a per-topic group take over the changes to its pattern group. It gets the members if it has
    /// unsettled events, or with `is_fetched`.
    pub(super) fn refresh(&mut self, id: GroupId, is_fetched: bool, now: Millis, stats: &Stats) {
        let entry = self.groups.known(id);
        let Some(mut link) = entry.link else { return };
        let (had_members, topic) = (link.has_members, entry.source().topic);
        if is_fetched || entry.group().pending() > 0 {
            (link.has_members, link.used_at) = (true, now);
        }
        let parent = &self.groups[link.pattern_group];
        let pattern = parent.pattern.as_ref().expect("it is a pattern group");
        let is_stale = std::mem::replace(&mut link.version, pattern.version) != pattern.version;
        let may_park =
            parent.may_park && !pattern.is_busy() && !self.topics.name(topic).is_private();
        if is_stale {
            self.copy_options(id, link.pattern_group);
        }
        if link.has_members && (is_stale || !had_members) {
            self.copy_members(id, link.pattern_group, stats);
        }
        let entry = self.groups.known(id);
        (entry.link, entry.may_park) = (Some(link), may_park);
    }

    fn copy_options(&mut self, id: GroupId, pattern_group: GroupId) {
        let parent = self.groups[pattern_group].group();
        let definition = record::Group { id: id.0, ..parent.definition().clone() };
        let (filter, view, set) =
            (parent.filter().cloned(), parent.view().cloned(), self.groups.set.clone());
        let entry = self.groups.known(id);
        entry.set_check_members_at(Millis(0));
        let group = entry.group_mut();
        if *group.definition() != definition {
            group.redefine(definition, &set.config);
        }
        if group.filter() != filter.as_ref() {
            group.replace_filter(filter);
        }
        if group.view() != view.as_ref() {
            group.set_view(view);
        }
    }

    fn copy_members(&mut self, id: GroupId, pattern_group: GroupId, stats: &Stats) {
        let (entry, parent) = (&self.groups[id], &self.groups[pattern_group]);
        let key = MembershipKey { topic: entry.source().topic, group: id };
        let parent_key = MembershipKey { topic: parent.source().topic, group: pattern_group };
        let members = parent.group().scheduler().members();
        stats.charge(MEMBER_WORK * (entry.group().member_count() + members.len()));
        let gone = entry.group().members().filter(|(_, it)| {
            let in_parent = self.clients[it.client()].member_in(parent_key);
            in_parent.is_none_or(|member| members[member].subscription() != it.subscription())
        });
        let gone = Vec::from_iter(gone.map(|(member, it)| (member, it.client().clone())));
        // The live ones go first and in their order, which decides where each key goes.
        let not_live = members.iter().filter(|(_, it)| !it.is_live()).map(|(member, _)| member);
        let all = members.live().chain(not_live).map(|member| &members[member]);
        let all =
            Vec::from_iter(all.map(|it| (it.client().clone(), it.subscription(), it.is_live())));
        let is_first = entry.group().member_count() == 0;

        self.leave_all(key, gone);
        let pattern = self.pattern(pattern_group);
        pattern.with_members.insert(key.topic);
        pattern.behind.remove(key.topic);
        pattern.joins += usize::from(is_first);
        let turn = pattern.joins;
        let entry = self.groups.known(id);
        entry.set_check_members_at(Millis(0));
        let scheduler = entry.group_mut().scheduler_mut();
        if is_first {
            scheduler.start_rotation_at(turn);
        }
        for (name, subscription, is_live) in all {
            if self.clients[&name].member_in(key).is_none() {
                let member = scheduler.join(name.clone(), subscription);
                scheduler.set_live(member, is_live);
                self.clients.add_membership(&name, key, member, is_live);
            }
        }
    }

    fn leave_all(&mut self, key: MembershipKey, members: Vec<(MemberId, Name)>) {
        for (member, client) in members {
            self.groups.known(key.group).group_mut().leave(member);
            self.clients.remove_membership(&client, key);
        }
    }

    /// Takes the members from a per-topic group that has had no use for them. Returns when to ask
    /// again, if it is too early.
    pub(super) fn release_members(
        &mut self,
        id: GroupId,
        now: Millis,
        stats: &Stats,
    ) -> Option<Millis> {
        let entry = &self.groups[id];
        let (group, topic) = (entry.group(), entry.source().topic);
        let link = entry.link.filter(|link| link.has_members && self.is_at_rest(id))?;
        let is_crowded = self.groups.active_topic_groups() > LINGERING_MAX || !self.has_room(id);
        let release_at = link.used_at.after(LINGER_MS);
        if now < release_at && !(is_crowded && group.lag(self.topics.extent(topic)) == 0) {
            return Some(release_at);
        }
        let members = Vec::from_iter(group.members().map(|(id, it)| (id, it.client().clone())));
        stats.charge(MEMBER_WORK * members.len());
        self.leave_all(MembershipKey { topic, group: id }, members);
        self.groups.known(id).link = Some(PatternLink { has_members: false, ..link });
        self.pattern(link.pattern_group).with_members.remove(&topic);
        None
    }

    /// Lets a per-topic group rest, if it has no members and nothing under way.
    pub(super) fn rest_if_possible(&mut self, id: GroupId) {
        if self.groups[id].link.is_some_and(|link| !link.has_members)
            && self.is_at_rest(id)
            && self.groups.set.config.instance_id.is_none()
        {
            self.groups.rest(id);
        }
    }

    fn is_at_rest(&self, id: GroupId) -> bool {
        let entry = &self.groups[id];
        entry.group().pending() == 0
            && matches!(entry.disk_read, DiskRead::Idle)
            && self.groups.slots[id].queued.is_none()
    }
}
