//! The backlogs on one topic, in an order that lets a publish check them all at once.
//!
//! A group's backlog is the topic's bytes less those that the group has settled. Only the second
//! number is kept, so a publish changes nothing here.

use std::collections::{BTreeMap, BTreeSet};

use crate::group::GroupId;

/// At which size a backlog refuses publishes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Cap {
    /// At the broker's default, which can change.
    Default,
    Bytes(u64),
    Never,
}

/// Groups by their settled bytes, so the largest backlog comes first.
type BySettled = BTreeSet<(u64, GroupId)>;

#[derive(Default)]
pub(super) struct Backlogs {
    with_default_cap: BySettled,
    others: Option<Box<Others>>,
    /// The sum of all groups' settled bytes, which may wrap.
    settled_sum: u64,
}

#[derive(Default)]
struct Others {
    by_settled: BySettled,
    /// The groups with a cap of their own, by the topic's bytes at which they reach it. The value is
    /// the cap.
    by_limit: BTreeMap<(u64, GroupId), u64>,
    limits: BTreeMap<GroupId, u64>,
}

impl Backlogs {
    pub(super) fn len(&self) -> usize {
        self.with_default_cap.len() + self.others.as_ref().map_or(0, |it| it.by_settled.len())
    }

    pub(super) fn groups(&self) -> impl Iterator<Item = GroupId> {
        let others = self.others.iter().flat_map(|it| &it.by_settled);
        self.with_default_cap.iter().chain(others).map(|(_, id)| *id)
    }

    pub(super) fn insert(&mut self, id: GroupId, settled: u64, cap: Cap) {
        self.settled_sum = self.settled_sum.wrapping_add(settled);
        if cap == Cap::Default {
            self.with_default_cap.insert((settled, id));
            return;
        }
        let others = self.others.get_or_insert_default();
        others.by_settled.insert((settled, id));
        if let Cap::Bytes(cap) = cap {
            others.by_limit.insert((settled.saturating_add(cap), id), cap);
            others.limits.insert(id, settled.saturating_add(cap));
        }
    }

    /// `settled` is the number with which the group was inserted.
    pub(super) fn remove(&mut self, id: GroupId, settled: u64) {
        self.settled_sum = self.settled_sum.wrapping_sub(settled);
        if !self.with_default_cap.remove(&(settled, id)) {
            let others = self.others.as_mut().expect("the group was inserted");
            assert!(others.by_settled.remove(&(settled, id)), "the group was inserted");
            if let Some(limit) = others.limits.remove(&id) {
                others.by_limit.remove(&(limit, id));
            }
        }
    }

    /// The sum of all backlogs, on a topic that has had `bytes`.
    pub(super) fn sum(&self, bytes: u64) -> u64 {
        let sum = bytes.wrapping_mul(self.len() as u64).wrapping_sub(self.settled_sum);
        // After a salvage, a group may have settled more than the topic has.
        sum.cast_signed().max(0).cast_unsigned()
    }

    /// The group with the largest backlog.
    pub(super) fn largest(&self) -> Option<GroupId> {
        let other = self.others.as_ref().and_then(|it| it.by_settled.first());
        self.with_default_cap.first().into_iter().chain(other).min().map(|(_, id)| *id)
    }

    /// A group that `more` bytes would take over its cap, and that cap. An empty backlog takes
    /// anything, or a cap below one batch would refuse it for ever.
    pub(super) fn find_full(
        &self,
        bytes: u64,
        more: u64,
        default_cap: u64,
    ) -> Option<(GroupId, u64)> {
        let is_full = |settled: u64, cap: u64| settled < bytes && bytes + more - settled > cap;
        if let Some(&(settled, id)) = self.with_default_cap.first()
            && is_full(settled, default_cap)
        {
            return Some((id, default_cap));
        }
        let mut reached = self.others.as_ref()?.by_limit.range(..(bytes + more, GroupId(0)));
        reached
            .find(|((limit, _), cap)| is_full(limit - **cap, **cap))
            .map(|((_, id), cap)| (*id, *cap))
    }
}
