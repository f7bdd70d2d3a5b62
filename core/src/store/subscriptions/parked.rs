//! The groups of one topic that its events pass by, and the events that have yet to be matched to them.
//!
//! A group is *parked* when it has settled everything and the filter index can find its filter. The
//! topic's events then cost it nothing, and are no backlog, until the index finds one that it wants.
//! Its position is stale meanwhile. The true one is [`Parked::position`].

use std::collections::{BTreeSet, VecDeque};

use millrace_wal::StoredEvent;

use crate::filter::FilterIndex;
use crate::group::{GroupId, Lookahead, ReadPosition};

/// Beyond this many unmatched events, the groups are unparked and read the log for themselves.
const UNMATCHED_MAX: usize = 1 << 17;

pub(super) struct Parked {
    groups: BTreeSet<GroupId>,
    /// The filters of the topic's own groups, parked or not. Pattern groups share another index.
    pub(super) by_filter: FilterIndex<GroupId>,
    unmatched: VecDeque<StoredEvent>,
    /// The groups that may want the first unmatched event, once they have been looked up.
    candidates: Option<Vec<GroupId>>,
    /// The position after the last event that was added.
    end: ReadPosition,
    has_overflowed: bool,
}

/// The next piece of matching.
pub(super) enum Matching {
    /// Pass the groups that may want this event to [`Parked::set_candidates`].
    LookUp(StoredEvent),
    /// Unpark the group if it wants the event.
    Evaluate(GroupId, StoredEvent),
    Unpark(GroupId),
    Done,
}

impl Default for Parked {
    fn default() -> Self {
        let (groups, by_filter, unmatched, candidates, has_overflowed) = Default::default();
        Self { groups, by_filter, unmatched, candidates, end: ReadPosition::START, has_overflowed }
    }
}

impl Parked {
    pub(super) fn groups(&self) -> &BTreeSet<GroupId> {
        &self.groups
    }

    /// No parked group wants an event before this position.
    pub(super) fn position(&self) -> ReadPosition {
        self.unmatched.front().map_or(self.end, |event| ReadPosition {
            next: event.offset(),
            taken_bytes: event.view().bytes_through() - event.json_len() as u64,
            lookahead: Lookahead::None,
        })
    }

    /// Parks a group that has read the whole topic. Returns false if that is not possible now.
    pub(super) fn insert(&mut self, id: GroupId) -> bool {
        !self.has_overflowed && self.groups.insert(id)
    }

    pub(super) fn remove(&mut self, id: GroupId) {
        self.groups.remove(&id);
    }

    /// Adds the topic's next event. Returns true if matching has to be started for it.
    pub(super) fn add_event(&mut self, event: &StoredEvent) -> bool {
        let (next, taken_bytes) = (event.offset().next(), event.view().bytes_through());
        self.end = ReadPosition { next, taken_bytes, lookahead: Lookahead::None };
        self.has_overflowed |= self.unmatched.len() == UNMATCHED_MAX;
        if self.has_overflowed || self.groups.is_empty() && self.unmatched.is_empty() {
            return false;
        }
        self.unmatched.push_back(event.clone());
        self.unmatched.len() == 1
    }

    pub(super) fn set_candidates(&mut self, candidates: Vec<GroupId>) {
        self.candidates = Some(candidates);
    }

    pub(super) fn next_matching(&mut self) -> Matching {
        while let (Some(event), Some(first)) = (self.unmatched.front(), self.groups.first()) {
            match self.candidates.as_mut().map(Vec::pop) {
                _ if self.has_overflowed => return Matching::Unpark(*first),
                None => return Matching::LookUp(event.clone()),
                Some(Some(id)) => return Matching::Evaluate(id, event.clone()),
                Some(None) => (_, self.candidates) = (self.unmatched.pop_front(), None),
            }
        }
        self.unmatched.clear();
        self.unmatched.shrink_to(16);
        (self.candidates, self.has_overflowed) = (None, false);
        Matching::Done
    }
}
