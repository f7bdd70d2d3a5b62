//! Finds the groups of a lane whose watch lists have a subject.
//!
//! A long list takes many slices to index. Until that is done, its group is tried on every event.

use std::collections::{BTreeMap, BTreeSet};

use super::fanout_group::FanoutGroupId;
use crate::names::{ListEntry, ListFollower, PatternIndex, hash_of};
use crate::{LOOKUP_WORK, Slice, Stats, Step, SubjectList};

#[derive(Default)]
pub(super) struct ListIndex {
    by_hash: BTreeSet<(u64, FanoutGroupId)>,
    by_pattern: PatternIndex<BTreeSet<FanoutGroupId>>,
    lists: BTreeMap<FanoutGroupId, ListFollower>,
    /// The groups whose entries here are not those of their lists.
    unindexed: BTreeSet<FanoutGroupId>,
}

impl ListIndex {
    /// A group that is gone gets the empty list.
    pub(super) fn set(&mut self, group: FanoutGroupId, list: SubjectList) {
        self.lists.entry(group).or_default().follow(list);
        self.unindexed.insert(group);
    }

    pub(super) fn step(&mut self, slice: Slice, stats: &Stats) -> Step {
        let Self { by_hash, by_pattern, lists, unindexed } = self;
        while let Some(&group) = unindexed.first() {
            let list = lists.get_mut(&group).expect("a group is listed until it is indexed");
            let step = list.step(slice, stats, |entry, is_added| {
                stats.charge(2 * LOOKUP_WORK);
                match entry {
                    ListEntry::Subject(hash, _) => _ = set(by_hash, (hash, group), is_added),
                    ListEntry::Pattern(pattern) => {
                        by_pattern.update(pattern, |groups| set(groups, group, is_added))
                    }
                }
            });
            if step == Step::More {
                return step;
            }
            if list.is_empty() {
                lists.remove(&group);
            }
            unindexed.pop_first();
        }
        Step::Done
    }

    /// Adds to `found` the groups whose lists may match. A group may be added twice.
    pub(super) fn find(&self, subject: &str, found: &mut Vec<FanoutGroupId>) {
        let hash = hash_of(subject);
        let listed = self
            .by_hash
            .range((hash, FanoutGroupId::default())..)
            .take_while(|(other, _)| *other == hash);
        found.extend(listed.map(|(_, group)| group).chain(&self.unindexed));
        self.by_pattern.visit(subject, &mut |groups| found.extend(groups));
    }
}

/// Returns whether the set has any item afterwards.
fn set<T: Ord>(items: &mut BTreeSet<T>, item: T, is_present: bool) -> bool {
    match is_present {
        true => items.insert(item),
        false => items.remove(&item),
    };
    !items.is_empty()
}
