//! Finds a reader's next events in the cache. A reader keeps nothing but how far it has come.

use std::ops::Range;

use itertools::Itertools;
use millrace_wal::{Offset, Position};

use super::event_list::{Entry, EventLists};
use super::merged::MergedStates;
use super::subjects::{Location, Subject, SubjectId, Subjects};
use super::superseded::{Role, SupersededEvents};
use crate::{Selection, Slice, Stats};

/// The most events that one step returns.
const FOUND_MAX: usize = 256;
/// The snapshots of a list of up to so many subjects are looked up one by one.
const LOOKED_UP_MAX: usize = 512;
/// The work of looking at an entry, and of matching its topic and subject.
const ENTRY_WORK: usize = 50;

/// Which events of each subject a walk returns, as it was at the walk's end.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Depth {
    pub(crate) role: Option<Role>,
    /// How many of the subject's last events to return.
    pub(crate) history: usize,
}

/// A walk over the cached events beyond `after` and up to `end`, in the order of the log.
pub(crate) struct Walk<'a> {
    /// `None` walks over all topics for which `covers` returns true.
    pub(crate) topic: Option<usize>,
    pub(crate) covers: &'a dyn Fn(usize) -> bool,
    /// Only its subjects are used. The caller applies the filter.
    pub(crate) selection: &'a Selection,
    pub(crate) depth: Depth,
    pub(crate) after: Position,
    pub(crate) end: Position,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct FoundEvent {
    pub(crate) topic: usize,
    pub(crate) offset: Offset,
    pub(crate) position: Position,
}

impl FoundEvent {
    fn new(topic: usize, Location { offset, position, .. }: Location) -> Self {
        Self { topic, offset, position }
    }
}

pub(super) struct Walker<'a> {
    pub(super) walk: &'a Walk<'a>,
    pub(super) subjects: &'a Subjects,
    pub(super) superseded: &'a SupersededEvents,
    pub(super) states: &'a MergedStates,
}

impl Walker<'_> {
    pub(super) fn step(
        &self,
        current: &EventLists,
        history: &EventLists,
        stats: &Stats,
    ) -> (Vec<FoundEvent>, Position) {
        let Walk { topic, depth, after, end, selection, covers } = *self.walk;
        // A pass over recent changes goes through few entries, however many subjects it is for.
        let names_max = if depth.role == Some(Role::Snapshot) && depth.history == 0 {
            LOOKED_UP_MAX
        } else {
            1
        };
        if let (Some(topic), Some(names)) = (topic, selection.literal_subjects(names_max)) {
            let mut found = Vec::new();
            for name in names {
                stats.charge(ENTRY_WORK);
                self.find_in_subject(topic, name, &mut found);
            }
            found.sort_unstable_by_key(|event| event.position);
            found.dedup();
            found.truncate(FOUND_MAX);
            let reached = found.get(FOUND_MAX - 1).map_or(end, |last| last.position);
            return (found, reached);
        }
        let current = depth.role.iter().flat_map(|_| current.after(topic, after));
        let history = (depth.history > 0).then(|| history.after(topic, after));
        let entries = current
            .merge_by(history.into_iter().flatten(), |a, b| { a.position } <= { b.position })
            .dedup_by(|a, b| { a.position } == { b.position })
            .take_while(|entry| { entry.position } <= end);
        let (mut found, slice) = (Vec::new(), Slice::new(stats));
        for entry in entries {
            stats.charge(ENTRY_WORK);
            found.extend(self.select(entry).filter(|event| covers(event.topic)));
            if found.len() == FOUND_MAX || slice.is_over(stats) {
                return (found, entry.position);
            }
        }
        (found, end)
    }

    /// The subject is matched only to save reads. A superseded event's may be gone, and is not matched.
    fn select(&self, Entry { position, subject: id }: Entry) -> Option<FoundEvent> {
        let Walk { depth, selection, end, .. } = *self.walk;
        let selected = |subject: &Subject| {
            let mut in_role = self.roles(id).map(|role| in_role(subject, role));
            in_role.find(|event| event.position == position).or_else(|| {
                let is_in_history = depth.history > 0 && self.subjects.is_in_history(id, position);
                let index = is_in_history.then(|| subject.history_through(position) - 1)?;
                self.selected_history(subject).contains(&index).then(|| subject.history(index))
            })
        };
        if let Some(subject) = self.subjects.get(id)
            && let Some(event) = selected(subject)
        {
            let is_match = selection.matches_subject(subject.name());
            return is_match.then(|| FoundEvent::new(subject.topic(), event));
        }
        let mut superseded =
            self.roles(id).filter_map(|role| self.superseded.as_of(id, role, position));
        let event = superseded
            .find(|it| it.location.position == position && it.replaced_by.position > end)?;
        Some(FoundEvent::new(event.topic, event.location))
    }

    /// The roles in which the walk wants a subject's events. A newer event that is not retained does not
    /// stand for a merged state, so the snapshot is then wanted beside it.
    fn roles(&self, id: SubjectId) -> impl Iterator<Item = Role> {
        let role = self.walk.depth.role;
        let had_state = || {
            self.superseded
                .as_of(id, Role::Snapshot, self.walk.end)
                .is_some_and(|it| it.state.is_some())
        };
        let has_state = role == Some(Role::Newest)
            && !self.states.is_unused()
            && (self.states.get(id).is_some() || had_state());
        role.into_iter().chain(has_state.then_some(Role::Snapshot))
    }

    /// Adds the events of one subject, in any order, which needs no list.
    fn find_in_subject(&self, topic: usize, name: &str, found: &mut Vec<FoundEvent>) {
        let Walk { after, end, .. } = *self.walk;
        let Some(id) = self.subjects.find(topic, name) else { return };
        let subject = &self.subjects[id];
        let selected = self.selected_history(subject);
        let history = selected.start.max(subject.history_through(after))..selected.end;
        let in_role = self.roles(id).map(|role| {
            // The event may be of an earlier subject with this id. Within one topic, the reader
            // filters that out.
            let superseded = self.superseded.as_of(id, role, end).filter(|it| it.topic == topic);
            superseded.map_or(in_role(subject, role), |event| event.location)
        });
        let events = in_role
            .filter(|event| after < event.position && event.position <= end)
            .chain(history.take(FOUND_MAX).map(|index| subject.history(index)));
        found.extend(events.map(|event| FoundEvent::new(topic, event)));
    }

    /// The indexes in a subject's history of the events that the walk wants.
    fn selected_history(&self, subject: &Subject) -> Range<usize> {
        let end = subject.history_through(self.walk.end);
        end.saturating_sub(self.walk.depth.history)..end
    }
}

fn in_role(subject: &Subject, role: Role) -> Location {
    match role {
        Role::Newest => subject.newest(),
        Role::Snapshot => subject.snapshot(),
    }
}
