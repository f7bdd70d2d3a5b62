//! Checks which member may hold which event: the order within a key, and the leases that are
//! certainly running.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Arguments;

use millrace_core::Offset;

use super::ids::MemberId;
use super::tasks::TaskId;
use crate::coverage::{Case, Coverage};

/// Events of one key go to one member at a time, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Key {
    Everything,
    Partition(i32),
}

/// A task that has been delivered to a member.
#[derive(Clone, Copy, Debug)]
pub(super) struct Lease {
    pub(super) member: MemberId,
    pub(super) task: TaskId,
    pub(super) attempt: u32,
    pub(super) key: Option<Key>,
    /// The lease lasts at least until this time.
    pub(super) until_ms: u64,
}

/// The leases of one group. A restart ends them all, and resets every field but `interruptions`.
#[derive(Default)]
pub(super) struct Leases {
    pub(super) interruptions: u32,
    running: Vec<Lease>,
    received: BTreeMap<(Key, MemberId), BTreeSet<Offset>>,
    holders: BTreeMap<Key, MemberId>,
}

impl Leases {
    pub(super) fn leases_of(
        &mut self,
        task: TaskId,
        attempt: Option<u32>,
    ) -> impl Iterator<Item = &mut Lease> {
        let is_it =
            move |it: &&mut Lease| it.task == task && attempt.is_none_or(|n| n == it.attempt);
        self.running.iter_mut().filter(is_it)
    }

    pub(super) fn release_member(&mut self, member: MemberId) {
        self.running.retain(|other| other.member != member);
    }

    pub(super) fn recover(&mut self) {
        *self = Self { interruptions: self.interruptions + 1, ..Self::default() };
    }

    /// A member may get an event again at any time, but must get the events that are new to it in
    /// order.
    pub(super) fn check_order(
        &mut self,
        lease: Lease,
        what: Arguments<'_>,
        coverage: &mut Coverage,
    ) {
        let Some(key) = lease.key.filter(|_| lease.task.dead_letter.is_none()) else { return };
        let received = self.received.entry((key, lease.member)).or_default();
        let newest = received.last().copied().unwrap_or_default();
        let is_new = received.insert(lease.task.offset);
        assert!(
            !is_new || lease.task.offset > newest,
            "{what} comes after event {newest} of {key:?}"
        );
        coverage.record(Case::Ordered);
        if self.holders.insert(key, lease.member).is_some_and(|last| last != lease.member) {
            coverage.record(if key == Key::Everything { Case::Takeover } else { Case::KeyMoved });
        }
    }

    /// Adds a lease, which must not clash with one that is certainly still running.
    pub(super) fn add(
        &mut self,
        lease: Lease,
        now_ms: u64,
        is_ordered: bool,
        inflight_max: usize,
        what: Arguments<'_>,
        coverage: &mut Coverage,
    ) {
        if lease.until_ms <= now_ms {
            return;
        }
        let running = &mut self.running;
        running.retain(|other| other.until_ms > now_ms);
        for other in &*running {
            let shares_key = lease.key.is_some() && lease.key == other.key;
            let may_share = other.member == lease.member && !is_ordered;
            let clashes = other.task == lease.task || (shares_key && !may_share);
            assert!(!clashes, "{what} comes while {other:?} lasts");
        }
        coverage.add(Case::Leased, (!running.is_empty()).into());
        coverage.add(Case::KeyAlone, (is_ordered && lease.key.is_some()).into());
        running.push(lease);
        let held = running.iter().filter(|other| other.member == lease.member).count();
        assert!(held <= inflight_max, "{what} exceeds maxInFlight");
    }
}
