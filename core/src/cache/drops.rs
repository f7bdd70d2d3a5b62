//! Snapshots that leave the cache without an event. The store records each drop before it is made.

use std::collections::BTreeMap;

use millrace_wal::{Offset, Position};

use super::subjects::SubjectId;

/// Why snapshots are dropped. The numbers are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum DropCause {
    /// Their topic was deleted.
    Deleted = 0,
    /// They are older than `snapshot.expiry`.
    Expired = 1,
    /// There is no room for them. Their subjects are still part of the state, which is then incomplete.
    Evicted = 2,
    /// Their mirror reads them again from its backend.
    Rebuilt = 3,
}

impl DropCause {
    pub(crate) fn from_stored(number: u8) -> Self {
        let mut causes = [Self::Deleted, Self::Expired, Self::Rebuilt].into_iter();
        causes.find(|it| *it as u8 == number).unwrap_or(Self::Evicted)
    }
}

/// The result of a search for the snapshots to drop next.
#[derive(Default)]
pub(crate) struct DueDrops {
    /// The oldest go first, so one offset for each topic and cause describes them all.
    pub(crate) through: BTreeMap<(usize, DropCause), Offset>,
    pub(super) subjects: Vec<(SubjectId, DropCause)>,
    /// How far the search came.
    pub(super) reached: Position,
    /// The search stopped at its limit.
    pub(crate) has_more: bool,
}

impl DueDrops {
    pub(crate) fn count(&self, cause: DropCause) -> usize {
        self.subjects.iter().filter(|(_, other)| *other == cause).count()
    }

    pub(super) fn extend_through(&mut self, topic: usize, cause: DropCause, offset: Offset) {
        let through = self.through.entry((topic, cause)).or_default();
        *through = offset.max(*through);
    }
}
