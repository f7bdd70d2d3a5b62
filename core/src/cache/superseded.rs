//! Events that were replaced while a walk that should see them was under way.
//!
//! A walk shows each subject as it was when the walk began. Without these events, a subject that
//! changes faster than a slow reader walks would always have moved on, and that reader would never
//! see it. Walks are not tracked, so a superseded event simply stays for a while. Losing one early is
//! safe: the event that replaced it reaches the reader after the walk.

use std::collections::{BTreeMap, VecDeque};

use millrace_wal::{ClockCorrections, Position};

use super::subjects::{Location, SubjectId};

/// How long a superseded event stays: about as long as a reader may stall.
const KEEP_MS: u64 = 60_000;

/// There may be this many, and one more for each subject.
const EVENTS_MAX: usize = 65_536;

/// What an event was to its subject.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Role {
    Newest,
    Snapshot,
}

pub(super) struct SupersededEvent {
    pub(super) location: Location,
    pub(super) subject: SubjectId,
    pub(super) topic: usize,
    pub(super) replaced_by: Location,
}

/// In this order, a subject's events in one role lie together, the oldest first.
type Key = (SubjectId, Role, Position);

#[derive(Default)]
pub(super) struct SupersededEvents {
    /// The latest end of a walk that took more than one step.
    needed_through: Position,
    all: BTreeMap<Key, SupersededEvent>,
    /// The keys, in the order in which their events were replaced.
    order: VecDeque<Key>,
}

impl SupersededEvents {
    pub(super) fn keep_through(&mut self, end: Position) {
        self.needed_through = self.needed_through.max(end);
    }

    /// Keeps a replaced event, if a walk may want it.
    pub(super) fn insert_if_needed(&mut self, role: Role, event: SupersededEvent) {
        if event.location.is_some() && event.location.position <= self.needed_through {
            let key = (event.subject, role, event.location.position);
            self.order.push_back(key);
            self.all.insert(key, event);
        }
    }

    /// The event that had this role when the log ended at `end`.
    pub(super) fn as_of(
        &self,
        subject: SubjectId,
        role: Role,
        end: Position,
    ) -> Option<&SupersededEvent> {
        let mut earlier = self.all.range((subject, role, Position(0))..=(subject, role, end));
        earlier.next_back().map(|(_, event)| event).filter(|it| it.replaced_by.position > end)
    }

    pub(super) fn contains(&self, subject: SubjectId, position: Position) -> bool {
        position <= self.needed_through
            && [Role::Newest, Role::Snapshot]
                .into_iter()
                .any(|role| self.all.contains_key(&(subject, role, position)))
    }

    pub(super) fn pop_expired(
        &mut self,
        subjects: usize,
        now_ms: u64,
        corrections: &ClockCorrections,
    ) -> Option<SupersededEvent> {
        let is_full = self.order.len() > EVENTS_MAX + subjects;
        let key = self.order.pop_front_if(|key| {
            let Location { position, time_ms, .. } = self.all[key].replaced_by;
            is_full || corrections.arrival_ms(position, time_ms) + KEEP_MS <= now_ms
        })?;
        self.all.remove(&key)
    }
}
