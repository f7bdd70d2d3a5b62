//! The work that the groups of one log have to do, and whose turn it is.

use std::collections::{BTreeMap, btree_set};

use super::entry::GroupEntry;
use crate::fair_queue::FairQueue;
use crate::group::GroupId;
use crate::store::topics::TopicId;
use crate::{Account, SLICE_WORK, Slice, Stats};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Priority {
    /// No client is waiting for the result.
    Background,
    Foreground,
}

/// Work is shared out evenly between lanes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Lane {
    /// All that one user has subscribed to. The number tells users apart, and means nothing else.
    User(usize),
    /// Without users, all subscriptions to one topic or pattern.
    Topic(TopicId),
    /// The walks over one topic's groups.
    Walk(TopicId, u8),
    Background,
}

impl Lane {
    pub(super) fn of(account: &Account, subscribed_to: TopicId) -> Self {
        account.user().map_or(Self::Topic(subscribed_to), |it| Self::User(it.key().as_ptr().addr()))
    }
}

pub(super) enum Task {
    Step(GroupId),
    Wake(Box<Wake>),
    /// Match a topic's new events to its parked groups.
    Match(TopicId),
    /// Have the groups after this one let go of the events that retention has moved.
    Unload(Option<GroupId>),
    /// Free a group that has been removed.
    Discard(Box<GroupEntry>),
}

/// The groups that were waiting for an event of a topic which has now had one.
pub(super) struct Wake {
    pub(super) topic: TopicId,
    pub(super) priority: Priority,
    pub(super) groups: btree_set::IntoIter<GroupId>,
}

#[derive(Default)]
pub(super) struct Tasks {
    queue: FairQueue<Lane, Task>,
    /// The topics whose groups may not know of an event yet, and how many tasks are to tell them.
    unannounced: BTreeMap<TopicId, usize>,
}

impl Task {
    /// The topic and the lane of a walk over one topic's groups.
    fn walk(&self) -> Option<(TopicId, u8)> {
        match self {
            Self::Wake(wake) => Some((wake.topic, wake.priority as u8)),
            Self::Match(topic) => Some((*topic, u8::MAX)),
            Self::Step(_) | Self::Unload(_) | Self::Discard(_) => None,
        }
    }
}

impl Tasks {
    pub(super) fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub(super) fn push_step(&mut self, lane: Lane, id: GroupId) {
        self.queue.push(lane, Task::Step(id));
    }

    pub(super) fn push(&mut self, task: Task) {
        let Some((topic, kind)) = task.walk() else {
            return self.queue.push(Lane::Background, task);
        };
        *self.unannounced.entry(topic).or_default() += 1;
        self.queue.push(Lane::Walk(topic, kind), task);
    }

    pub(super) fn pop(&mut self) -> Option<Task> {
        let task = self.queue.pop()?;
        if let Some((topic, _)) = task.walk() {
            let count = self.unannounced.get_mut(&topic).expect("a walk is counted");
            *count -= 1;
            if *count == 0 {
                self.unannounced.remove(&topic);
            }
        }
        Some(task)
    }

    /// The first topic from this one on whose groups may not know of all its events.
    pub(super) fn next_unannounced(&self, from: TopicId) -> Option<TopicId> {
        self.unannounced.range(from..).next().map(|(topic, _)| *topic)
    }
}

/// How much of one kind of work is left for this turn. The turn's input adds to it, so that the work
/// keeps up with the clients that cause it, while an occasional request waits for little.
pub(crate) struct Allowance {
    /// It is negative once a task has run over, so the turn's later input has to pay that first.
    left: isize,
}

impl Default for Allowance {
    fn default() -> Self {
        Self { left: SLICE_WORK as isize }
    }
}

impl Allowance {
    const MAX: usize = 25 * SLICE_WORK;

    pub(crate) fn begin_turn(&mut self, work: usize) {
        self.left = work.min(Self::MAX) as isize;
    }

    pub(crate) fn grant(&mut self, work: usize) {
        self.left = (self.left + work as isize).min(Self::MAX as isize);
    }

    /// What is left, as a slice that begins now.
    pub(crate) fn slice(&self, stats: &Stats) -> Slice {
        Slice::of(self.left.max(0) as usize, stats)
    }

    /// Keeps what the work has left of that slice.
    pub(crate) fn keep_rest(&mut self, slice: Slice, stats: &Stats) {
        self.left = self.left.min(0) + slice.balance(stats);
    }
}
