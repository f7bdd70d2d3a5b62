//! What a subscription to a pattern has beyond a group, and the index that finds those of a topic.
//!
//! A new topic is not given to its pattern groups at once. It goes on one list for each pattern that
//! selects it, and each group works through that list in its own time, and while its account has room.
//! Until then the topic is *uncovered*: retention keeps all of it, and all of it is backlog.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use foldhash::HashMap;

use super::rotation::Rotation;
use crate::filter::FilterIndex;
use crate::group::GroupId;
use crate::names::TopicsMap;
use crate::store::topics::TopicId;
use crate::{Filter, Name, Start, Topics};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Stage {
    /// Its positions are being stored. Its own record comes last, so a crash leaves all or nothing.
    Preparing,
    #[default]
    Stored,
    /// It is gone from the log, and its positions are being freed.
    Removed,
}

/// A walk over the topics of a pattern, which gives the group a new position on each.
pub(super) struct Placing {
    pub(super) start: Option<Start>,
    pub(super) after: Option<Name>,
}

/// A walk that brings per-topic groups up to date with their pattern group.
#[derive(Clone, Copy)]
pub(super) struct Refresh {
    pub(super) after: Option<TopicId>,
    /// Only the members have changed, so only the groups that have members are concerned.
    pub(super) is_of_members: bool,
}

#[derive(Default)]
pub(super) struct PatternGroup {
    pub(super) stage: Stage,
    /// It has been a subscription, so its removal leaves its ack floors to the topics.
    pub(super) was_stored: bool,
    /// The topics on which it has a per-topic group.
    pub(super) topics: BTreeSet<TopicId>,
    /// Those of them whose group has the pattern group's members.
    pub(super) with_members: BTreeSet<TopicId>,
    /// Those of the others that may have something to fetch.
    pub(super) behind: Rotation<TopicId>,
    /// Counts the changes to the options, filter, view and members.
    pub(super) version: u64,
    pub(super) refresh: Option<Refresh>,
    pub(super) placing: Option<Placing>,
    /// The filter in [`Patterns::by_filter`]. The old one stays there until a change has unparked all.
    pub(super) indexed_filter: Option<Filter>,
    /// The number of the next new topic to cover, on its pattern's list.
    pub(super) next_new_topic: u64,
    /// How many times a per-topic group has been given the members.
    pub(super) joins: usize,
    /// The memory of its positions.
    pub(super) position_bytes: usize,
}

impl PatternGroup {
    /// Notes a change, which the per-topic groups take over at their next step.
    pub(super) fn on_change(&mut self, is_of_members: bool) {
        self.version += 1;
        let is_of_members = is_of_members && self.refresh.is_none_or(|it| it.is_of_members);
        if !is_of_members || !self.with_members.is_empty() {
            self.refresh = Some(Refresh { after: None, is_of_members });
        }
    }

    /// Whether a walk is under way that further changes have to wait for.
    pub(super) fn is_busy(&self) -> bool {
        self.placing.is_some()
            || self.stage == Stage::Removed
            || self.refresh.is_some_and(|it| !it.is_of_members)
    }
}

/// The topics that some group of one pattern has yet to cover.
#[derive(Default)]
struct NewTopics {
    groups: usize,
    /// The number of the first topic in `list`.
    first: u64,
    /// Each topic, unless it has been removed, and how many groups have yet to come to it.
    list: VecDeque<(Option<TopicId>, usize)>,
}

#[derive(Default)]
pub(super) struct Patterns {
    /// The patterns that have groups, by the id that each has in the catalog.
    by_topics: TopicsMap<Vec<TopicId>>,
    new_topics: HashMap<TopicId, NewTopics>,
    /// The uncovered topics, and the patterns on whose lists they are.
    uncovered: BTreeMap<TopicId, Vec<TopicId>>,
    /// The filters of all pattern groups, so that each is indexed once for all its topics.
    pub(super) by_filter: FilterIndex<GroupId>,
}

impl Patterns {
    /// Counts a new group of a pattern. Returns the number of the first new topic that concerns it.
    pub(super) fn add_group(&mut self, pattern: TopicId, topics: &Topics) -> u64 {
        let new_topics = self.new_topics.entry(pattern).or_insert_with(|| {
            self.by_topics.update(topics, |patterns| patterns.push(pattern));
            NewTopics::default()
        });
        new_topics.groups += 1;
        new_topics.first + new_topics.list.len() as u64
    }

    /// The group must have taken all its new topics.
    pub(super) fn remove_group(&mut self, pattern: TopicId, topics: &Topics) {
        let new_topics = self.new_topics.get_mut(&pattern).expect("the group was counted");
        new_topics.groups -= 1;
        if new_topics.groups == 0 {
            self.new_topics.remove(&pattern);
            self.by_topics.update(topics, |patterns| patterns.retain(|other| *other != pattern));
        }
    }

    /// Puts a topic on the list of each pattern that selects it, and returns those patterns.
    pub(super) fn add_topic(&mut self, topic: TopicId, name: &Name) -> Vec<TopicId> {
        let mut patterns = Vec::new();
        if !name.is_internal() {
            self.by_topics.visit(name.key(), |pattern| patterns.push(*pattern));
        }
        for pattern in &patterns {
            let new_topics =
                self.new_topics.get_mut(pattern).expect("an indexed pattern has groups");
            new_topics.list.push_back((Some(topic), new_topics.groups));
            self.uncovered.entry(topic).or_default().push(*pattern);
        }
        patterns
    }

    /// Takes a topic that is being removed off the lists, since its id will be used again.
    pub(super) fn remove_topic(&mut self, topic: TopicId) {
        for pattern in self.uncovered.remove(&topic).unwrap_or_default() {
            let list = &mut self.new_topics.get_mut(&pattern).expect("it has a list").list;
            list.iter_mut().for_each(|(other, _)| _ = other.take_if(|other| *other == topic));
        }
    }

    pub(super) fn has_new_topic(&self, pattern: TopicId, number: u64) -> bool {
        let new_topics = &self.new_topics[&pattern];
        number < new_topics.first + new_topics.list.len() as u64
    }

    /// Takes the new topic with this number for one group. Returns it, unless it has been removed.
    pub(super) fn take_new_topic(&mut self, pattern: TopicId, number: u64) -> Option<TopicId> {
        let new_topics = self.new_topics.get_mut(&pattern).expect("the group was counted");
        let (topic, groups_left) = &mut new_topics.list[(number - new_topics.first) as usize];
        let topic = *topic;
        *groups_left -= 1;
        // Every group takes the topics in order, so only the first can be done.
        if *groups_left == 0 {
            new_topics.list.pop_front();
            new_topics.first += 1;
            let patterns = self.uncovered.get_mut(&topic?).expect("a listed topic is uncovered");
            patterns.retain(|other| *other != pattern);
            if patterns.is_empty() {
                self.uncovered.remove(&topic?);
            }
        }
        topic
    }

    /// A pattern that has a group which may have yet to cover the topic.
    pub(super) fn uncovered_by(&self, topic: TopicId) -> Option<TopicId> {
        self.uncovered.get(&topic)?.first().copied()
    }

    pub(super) fn next_uncovered(&self, from: TopicId) -> Option<TopicId> {
        self.uncovered.range(from..).next().map(|(topic, _)| *topic)
    }
}
