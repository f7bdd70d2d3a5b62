//! Events that were replaced while a walk that should see them was under way.
//!
//! A walk shows each subject as it was when the walk began. Without these events, a subject that
//! changes faster than a slow reader walks would always have moved on, and that reader would never
//! see it. Walks are not tracked, so a superseded event simply stays for a while. Losing one early is
//! safe, since the event that replaced it reaches the reader after the walk, unless that is a patch or the
//! reader wants whole batches. Such readers ask whether any was lost.

use std::collections::BTreeMap;

use millrace_wal::{ClockCorrections, Position};

use super::state::MergedState;
use super::subjects::{Location, SubjectId};

/// How long a superseded event stays: about as long as a reader may stall.
const KEEP_MS: u64 = 60_000;

/// About what a superseded event takes in the two maps and in the lists, with the slack of each.
const EVENT_BYTES: u64 = 256;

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
    /// The merged state that it was the snapshot of.
    pub(super) state: Option<Box<MergedState>>,
}

impl SupersededEvent {
    fn memory_bytes(&self) -> u64 {
        EVENT_BYTES + self.state.as_ref().map_or(0, |state| state.memory_bytes())
    }
}

/// In this order, a subject's events in one role lie together, the oldest first.
type Key = (SubjectId, Role, Position);

#[derive(Default)]
pub(super) struct SupersededEvents {
    /// The latest end of a walk that took more than one step.
    needed_through: Position,
    all: BTreeMap<Key, SupersededEvent>,
    /// The keys, in the order in which their events were replaced.
    order: BTreeMap<(Position, Role), Key>,
    bytes: u64,
    /// The latest position at which an event was replaced that is no longer kept, and one with a state.
    lost_through: [Position; 2],
}

impl SupersededEvents {
    pub(super) fn keep_through(&mut self, end: Position) {
        self.needed_through = self.needed_through.max(end);
    }

    /// Keeps a replaced event, if a walk may want it.
    pub(super) fn insert_if_needed(
        &mut self,
        role: Role,
        mut event: SupersededEvent,
        state: Option<&MergedState>,
    ) {
        if event.location.is_some() && event.location.position <= self.needed_through {
            event.state = state.cloned().map(Box::new);
            self.bytes += event.memory_bytes();
            let key = (event.subject, role, event.location.position);
            self.order.insert((event.replaced_by.position, role), key);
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

    /// Removes the oldest event if its time is over, or if all take more than `bytes_max`.
    pub(super) fn pop_expired(
        &mut self,
        bytes_max: impl FnOnce() -> u64,
        now_ms: u64,
        corrections: &ClockCorrections,
    ) -> Option<SupersededEvent> {
        let oldest = self.order.first_entry()?;
        let Location { position, time_ms, .. } = self.all[oldest.get()].replaced_by;
        let is_due = corrections.arrival_ms(position, time_ms) + KEEP_MS <= now_ms
            || self.bytes > bytes_max();
        let event = is_due.then(|| self.all.remove(&oldest.remove()))??;
        self.bytes -= event.memory_bytes();
        let lost = &mut self.lost_through[..=usize::from(event.state.is_some())];
        lost.iter_mut().for_each(|through| *through = position.max(*through));
        Some(event)
    }

    /// Notes that the event at `position` has replaced something that no walk will learn of.
    pub(super) fn note_lost(&mut self, position: Position) {
        self.lost_through[0] = position;
    }

    pub(super) fn lost_through(&self, of_state: bool) -> Position {
        self.lost_through[usize::from(of_state)]
    }
}
