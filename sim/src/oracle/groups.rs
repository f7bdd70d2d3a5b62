//! Models the groups and their members, and which events each group must receive.
//!
//! A subscription to a pattern is modelled as a group on each topic, all with the same single member.

use std::collections::BTreeMap;
use std::sync::Arc;

use millrace_core::{Name, Offset, Options, Request, Start, Subscription};
use millrace_wal::record::{MemberJoined, Progress, ProgressChange, Unsettled};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::clock::Moment;
use super::group::Group;
use super::ids::{GroupId, MemberId};
use super::limits::Limits;
use super::tasks::TaskId;
use super::topic_model::{Entry, TopicModel};
use crate::coverage::{Case, Coverage};
use crate::plan::{GroupSpec, Plan};

pub(crate) struct GroupModel {
    plan: Arc<Plan>,
    pub(super) groups: Vec<Group>,
    pub(super) members: Vec<Member>,
    /// What the records of each stored group add up to.
    stored: BTreeMap<u64, Progress>,
}

pub(super) struct Member {
    name: Name,
    pub(super) reconnects_early: bool,
    /// The memberships belong to one pattern subscription, and are added and removed together.
    is_under_pattern: bool,
    /// The id of that subscription's pattern group in each log.
    pattern_groups: BTreeMap<usize, u64>,
    pub(super) memberships: Vec<Membership>,
}

/// One member's subscription to one group.
pub(super) struct Membership {
    pub(super) group: GroupId,
    id: Option<u128>,
    pub(super) is_leaving: bool,
    pub(super) left: Option<Moment>,
}

impl GroupModel {
    pub(super) fn new(plan: Arc<Plan>) -> Self {
        Self { plan, groups: Vec::new(), members: Vec::new(), stored: BTreeMap::new() }
    }

    pub(super) fn on_event(&mut self, topic: &Name, offset: Offset, entry: &Entry) {
        if offset == Offset(1) {
            self.on_new_topic(topic, entry.frame_end.log);
        }
        for group in &mut self.groups {
            let is_active = group.stored_as.is_some() && !group.is_ending;
            if is_active && group.spec.topic == *topic && group.covers(offset, entry) {
                group.add_task(TaskId::original(offset), entry);
            }
        }
    }

    /// The memberships of a member in one group, or in all.
    fn memberships(
        &mut self,
        member: MemberId,
        only: Option<GroupId>,
    ) -> impl Iterator<Item = &mut Membership> {
        let member = &mut self.members[member.0];
        let only = only.filter(|_| !member.is_under_pattern);
        member
            .memberships
            .iter_mut()
            .filter(move |membership| only.is_none_or(|group| membership.group == group))
    }

    pub(crate) fn add_group(&mut self, spec: GroupSpec, now_ms: u64) -> GroupId {
        let id = GroupId(self.groups.len());
        tracing::debug!("{now_ms}: {id:?} has {spec:?}");
        self.groups.push(Group::new(spec, &self.plan.config));
        id
    }

    pub(crate) fn add_member(&mut self, groups: &[GroupId], reconnects_early: bool) -> MemberId {
        let id = MemberId(self.members.len());
        let name = Name::new("clientId", &format!("w{}", id.0)).expect("it is valid");
        let membership = |&group| Membership { group, id: None, is_leaving: false, left: None };
        self.members.push(Member {
            name,
            reconnects_early,
            is_under_pattern: groups.iter().any(|it| self.groups[it.0].spec.is_under_pattern),
            pattern_groups: BTreeMap::new(),
            memberships: groups.iter().map(membership).collect(),
        });
        id
    }

    pub(crate) fn name_of(&self, member: MemberId) -> &Name {
        &self.members[member.0].name
    }

    /// Returns the request to send, or `None` while another member is still creating the group.
    pub(crate) fn on_subscribe(&mut self, member: MemberId, group: GroupId) -> Option<Request> {
        let client = self.name_of(member).clone();
        let group = &mut self.groups[group.0];
        let is_creator = *group.creator.get_or_insert(member) == member;
        (is_creator || group.is_confirmed).then(|| {
            let topics = group.topics();
            let GroupSpec { filter, mode, group, start, options, .. } = group.spec.clone();
            let start = start.filter(|_| is_creator);
            Request::Subscribe(Box::new(Subscription {
                client,
                topics,
                filter: filter.to_filter(),
                mode,
                group,
                start,
                options,
            }))
        })
    }

    /// A subscription was appended to the log. If it creates its group, that fixes which events the
    /// group must receive.
    pub(super) fn on_joined(
        &mut self,
        joined: &MemberJoined,
        log: usize,
        topic_model: &TopicModel,
        coverage: &mut Coverage,
    ) {
        let Self { groups, members, .. } = self;
        if groups.iter().any(|group| group.stored_as == Some(joined.group)) {
            return;
        }
        let member = members.iter().position(|member| member.name.as_str() == joined.client);
        let member = MemberId(member.expect("only workers subscribe"));
        if members[member.0].is_under_pattern {
            return self.on_pattern_joined(member, log, joined.group, topic_model, coverage);
        }
        // A member subscribes to one topic after another, starting with its last membership.
        let membership =
            members[member.0].memberships.iter().rfind(|membership| membership.id.is_none());
        let id =
            membership.map(|membership| membership.group).filter(|id| !groups[id.0].is_confirmed);
        let id = id.unwrap_or_else(|| panic!("a group of {} was lost", joined.client));
        self.create_group(id, joined.group, topic_model, coverage);
    }

    fn create_group(
        &mut self,
        id: GroupId,
        stored_as: u64,
        topic_model: &TopicModel,
        coverage: &mut Coverage,
    ) {
        let groups = &mut self.groups;
        // Retention may have removed older events, but not those that another group still needs.
        let topic = groups[id.0].spec.topic.clone();
        let peers = groups.iter().filter(|group| group.spec.topic == topic);
        let needed: Vec<_> = peers.flat_map(Group::open_tasks).collect();
        let group = &mut groups[id.0];
        (group.stored_as, group.tasks) = (Some(stored_as), BTreeMap::new());
        group.first = match group.spec.start {
            Some(Start::Latest) => topic_model.head(&topic).next(),
            Some(Start::Offset(offset)) => offset,
            Some(Start::Earliest | Start::Time(_)) => Offset(1),
            None => return,
        };
        for (offset, entry) in topic_model.entries(&topic) {
            let task = TaskId::original(offset);
            if group.covers(offset, entry) && (!self.plan.trims(&topic) || needed.contains(&task)) {
                group.add_task(task, entry);
                coverage.add(Case::Inherited, self.plan.trims(&topic).into());
            }
        }
    }

    /// Checks that the log never records an open task as settled. The end of the run would show
    /// that too, but only for the groups that last until then.
    pub(super) fn on_progress(&mut self, progress: Progress) {
        let progress = &*self.stored.entry(progress.group).insert_entry(progress).into_mut();
        let mut groups = self.groups.iter().enumerate();
        let found = groups.find(|(_, group)| group.stored_as == Some(progress.group));
        let Some((id, group)) = found else { return };
        for task in group.open_tasks().take_while(|task| task.offset.0 < progress.next) {
            let holds_it = |run: &Unsettled| {
                (run.first..run.first + u64::from(run.count)).contains(&task.offset.0)
                    && run.dead_letter == task.dead_letter.unwrap_or_default().0
            };
            let topic = &group.spec.topic;
            assert!(
                progress.unsettled.iter().any(holds_it),
                "group {id} skips {task} of {topic:?}"
            );
        }
    }

    /// A crash may have lost the last records.
    pub(super) fn forget_stored_progress(&mut self) {
        self.stored.clear();
    }

    pub(super) fn on_progress_change(&mut self, change: ProgressChange) {
        let ProgressChange { mut progress, changed, previous_next } = change;
        let group = self.groups.iter().find(|group| group.stored_as == Some(progress.group));
        let run_of = |task: TaskId| Unsettled {
            first: task.offset.0,
            dead_letter: task.dead_letter.unwrap_or_default().0,
            count: 1,
            attempts: 0,
            epoch: 0,
            uncounted: 0,
        };
        // What a start has found is not known here, so it is taken to have been right. That includes
        // the tasks whose ack is on its way, since the ack may find that they were never delivered.
        let stored = self.stored.entry(progress.group).or_insert_with(|| {
            let tasks = group.into_iter().flat_map(|group| group.tasks.keys().copied());
            let unsettled =
                tasks.filter(|task| task.offset.0 < previous_next).map(run_of).collect();
            Progress { next: previous_next, unsettled, ..progress }
        });
        assert!(previous_next <= stored.next, "a change builds on a record that was never stored");
        for run in &stored.unsettled {
            let offsets = run.first..run.first + u64::from(run.count);
            let kept = offsets
                .filter(|it| changed.iter().all(|span| !(span.first..=span.last).contains(it)));
            progress.unsettled.extend(kept.map(|first| Unsettled { first, count: 1, ..*run }));
        }
        self.on_progress(progress);
    }

    pub(crate) fn on_subscribed(&mut self, member: MemberId, group: GroupId, id: u128) {
        let confirm = |membership: &mut Membership| {
            assert_eq!(*membership.id.get_or_insert(id), id, "{member:?} was lost from {group:?}");
            membership.group
        };
        for group in self.memberships(member, Some(group)).map(confirm).collect::<Vec<_>>() {
            self.groups[group.0].is_confirmed = true;
        }
    }

    /// Returns the request to send.
    pub(crate) fn on_unsubscribe(&mut self, member: MemberId, only: Option<GroupId>) -> Request {
        self.memberships(member, only).for_each(|membership| membership.is_leaving = true);
        let Self { groups, members, .. } = self;
        for membership in
            members[member.0].memberships.iter().filter(|membership| membership.is_leaving)
        {
            let group = &mut groups[membership.group.0];
            group.is_ending = !group.is_queue_group();
            group.leases.release_member(member);
            group.leases.interruptions += 1;
        }
        let topics = only.map(|group| groups[group.0].topics());
        Request::Unsubscribe { client: self.name_of(member).clone(), topics }
    }

    pub(crate) fn on_unsubscribed(&mut self, member: MemberId, only: Option<GroupId>, now: Moment) {
        self.memberships(member, only).for_each(|membership| membership.left = Some(now));
        let Self { groups, members, .. } = self;
        for membership in
            members[member.0].memberships.iter().filter(|membership| membership.left.is_some())
        {
            groups[membership.group.0].has_ended = groups[membership.group.0].is_ending;
        }
    }

    pub(crate) fn on_disconnect(&mut self, member: MemberId) {
        let Self { groups, members, .. } = self;
        let memberships = members[member.0].memberships.iter();
        memberships.for_each(|membership| groups[membership.group.0].leases.release_member(member));
    }

    pub(super) fn subscriptions(&self, per_pattern: usize) -> u64 {
        let count = |member: &Member| {
            let memberships = member
                .memberships
                .iter()
                .filter(|membership| membership.id.is_some() && membership.left.is_none());
            match memberships.count() {
                1.. if member.is_under_pattern => per_pattern,
                count => count,
            }
        };
        self.members.iter().map(count).sum::<usize>() as u64
    }

    /// Describes an event that its group has neither acked nor dead-lettered, if there is one.
    pub(crate) fn unsettled(&self) -> Option<String> {
        self.groups.iter().enumerate().find_map(|(id, group)| {
            let (task, topic) = (group.open_tasks().next()?, &group.spec.topic);
            Some(format!("{task} of {topic:?} is neither acked nor a dead letter in group {id}"))
        })
    }

    /// Every log stores the subscription separately, and creates a group for each topic that it
    /// has.
    fn on_pattern_joined(
        &mut self,
        id: MemberId,
        log: usize,
        pattern_group: u64,
        topic_model: &TopicModel,
        coverage: &mut Coverage,
    ) {
        let member = &mut self.members[id.0];
        if member.pattern_groups.insert(log, pattern_group) == Some(pattern_group) {
            return;
        }
        for id in member.memberships.iter().map(|membership| membership.group).collect::<Vec<_>>() {
            let group = &self.groups[id.0];
            assert!(!group.is_confirmed, "log {log} has lost the pattern of {id:?}");
            let topic = &group.spec.topic;
            if topic_model.get(topic, Offset(1)).is_some_and(|first| first.frame_end.log == log) {
                self.create_group(id, topic_group_id(pattern_group, topic), topic_model, coverage);
            }
        }
    }

    /// A topic's first event fixes its log. Each pattern group in that log covers the topic from
    /// this event on.
    fn on_new_topic(&mut self, topic: &Name, log: usize) {
        for member in self.members.iter().filter(|member| member.is_under_pattern) {
            for membership in &member.memberships {
                let group = &mut self.groups[membership.group.0];
                if group.spec.topic == *topic {
                    group.stored_as =
                        member.pattern_groups.get(&log).map(|it| topic_group_id(*it, topic));
                    group.first = Offset(1);
                }
            }
        }
    }

    /// The broker counts a pattern once in each log, and once for each topic that exists.
    pub(super) fn memberships_per_pattern(&self, topic_model: &TopicModel) -> usize {
        let groups = self.groups.iter();
        let direct = groups.filter(|group| group.is_confirmed && !group.spec.is_under_pattern);
        let exists = |topic: &&Name| {
            topic_model.head(topic) > Offset(0) || direct.clone().any(|it| it.spec.topic == **topic)
        };
        self.plan.log_configs().count() + self.plan.topics.iter().filter(exists).count()
    }

    /// Makes the next subscribe ask for the limits in `options`, unless the group is a queue group.
    pub(crate) fn change_limits(
        &mut self,
        group: GroupId,
        options: Options,
        coverage: &mut Coverage,
    ) {
        let group = &mut self.groups[group.0];
        if !group.is_queue_group() {
            let Options { ordered, drop_oldest, respect_ttl, .. } = group.spec.options;
            group.spec.options = Options { ordered, drop_oldest, respect_ttl, ..options };
            group.limits.loosen(Limits::new(&group.spec, &self.plan.config));
            coverage.record(Case::Redefined);
        }
    }

    /// `pending` is the broker's own count of the events that its groups hold in memory.
    pub(super) fn check_memory(&self, pending: u64, topic_model: &TopicModel) {
        let groups = self.groups.iter().filter(|group| !group.has_ended);
        let max: usize = groups.map(|group| group.window_max(topic_model)).sum();
        assert!(pending <= max as u64, "{pending} events are in memory, where {max} would do");
    }
}

/// The stored id of the per-topic group that a pattern group has on `topic`.
fn topic_group_id(pattern_group: u64, topic: &Name) -> u64 {
    xxh3_64_with_seed(topic.as_str().as_bytes(), pattern_group)
}
