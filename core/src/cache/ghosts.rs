//! Events that were replaced while a walk that should see them was under way.
//!
//! A walk shows each subject as it was when the walk began. Without ghosts, a subject that changes
//! faster than a slow reader walks would always have moved on, and that reader would never see it.
//! Walks are not tracked, so a ghost simply stays for a while. Losing one early is safe: the event
//! that replaced it reaches the reader after the walk.

use std::collections::VecDeque;

use foldhash::HashMap;
use millrace_wal::Position;

use super::subjects::{Held, SubjectId};

/// How long a ghost stays: about as long as a reader may stall.
const GHOST_MS: u64 = 60_000;

/// There may be this many, and one more for each subject.
const GHOSTS_MAX: usize = 65_536;

/// What an event was to its subject.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Role {
    Newest,
    Snapshot,
}

pub(super) struct Ghost {
    pub(super) held: Held,
    pub(super) subject: SubjectId,
    pub(super) topic: usize,
    pub(super) replaced_by: Held,
}

#[derive(Default)]
pub(super) struct Ghosts {
    /// The latest end of a walk that took more than one step.
    pub(super) wanted_through: Position,
    all: HashMap<(Position, Role), Ghost>,
    /// In the order in which they were replaced.
    order: VecDeque<(Position, Role)>,
}

impl Ghosts {
    /// Keeps a replaced event, if a walk may want it.
    pub(super) fn offer(&mut self, role: Role, ghost: Ghost) {
        if ghost.held.is_some() && ghost.held.position <= self.wanted_through {
            self.order.push_back((ghost.held.position, role));
            self.all.insert((ghost.held.position, role), ghost);
        }
    }

    pub(super) fn get(&self, position: Position, role: Role) -> Option<&Ghost> {
        self.all.get(&(position, role))
    }

    pub(super) fn contains(&self, position: Position) -> bool {
        position <= self.wanted_through
            && [Role::Newest, Role::Snapshot]
                .into_iter()
                .any(|role| self.get(position, role).is_some())
    }

    pub(super) fn pop_expired(&mut self, subjects: usize, now_ms: u64) -> Option<Ghost> {
        let is_crowded = self.order.len() > GHOSTS_MAX + subjects;
        let key = self.order.pop_front_if(|key| {
            is_crowded || self.all[key].replaced_by.time_ms + GHOST_MS <= now_ms
        })?;
        self.all.remove(&key)
    }
}
