//! Brings an index into line with a [`SubjectList`] that changes, a slice at a time.

use super::subject_list::{ListEntry, SubjectList};
use crate::{Slice, Stats, Step};

/// The work of looking for an entry in another list.
const COMPARE_WORK: usize = 40;

#[derive(Default)]
pub(crate) struct ListFollower {
    /// What the index had before the step under way.
    applied: SubjectList,
    /// The list that it is on its way to, and how many parts of both have been compared.
    under_way: Option<(SubjectList, usize)>,
    /// The newest list, if that is yet another.
    next: Option<SubjectList>,
}

impl ListFollower {
    pub(crate) fn follow(&mut self, list: SubjectList) {
        self.next = Some(list);
    }

    /// Whether the index has nothing of this list, and is not going to.
    pub(crate) fn is_empty(&self) -> bool {
        self.applied.is_empty() && self.under_way.is_none() && self.next.is_none()
    }

    /// Passes on some of the entries that have been added, with true, and then of those that have been
    /// removed, with false. The caller charges for what it does with them.
    pub(crate) fn step(
        &mut self,
        slice: Slice,
        stats: &Stats,
        mut set: impl FnMut(ListEntry<'_>, bool),
    ) -> Step {
        loop {
            self.under_way = self.under_way.take().or_else(|| Some((self.next.take()?, 0)));
            let Some((new, part)) = &mut self.under_way else { return Step::Done };
            let old = &self.applied;
            while *part < new.part_count() + old.part_count() {
                if slice.is_over(stats) {
                    return Step::More;
                }
                let compared = match part.checked_sub(new.part_count()) {
                    None => new.visit_not_in(old, *part, |entry| set(entry, true)),
                    Some(part) => old.visit_not_in(new, part, |entry| set(entry, false)),
                };
                stats.charge(2 + COMPARE_WORK * compared);
                *part += 1;
            }
            self.applied = self.under_way.take().expect("it was just found").0;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::Pattern;

    #[test]
    fn an_index_ends_up_with_the_list_however_often_that_changes_under_it() {
        let (mut rng, stats) = (fastrand::Rng::with_seed(21), Stats::default());
        let (mut list, mut follower) = (SubjectList::default(), ListFollower::default());
        let (mut expected, mut index) = (BTreeSet::new(), BTreeSet::new());
        for round in 1..=60 {
            for _ in 0..rng.usize(..100) {
                let text = if rng.u8(..20) == 0 {
                    format!("p{}/*", rng.u8(..9))
                } else {
                    format!("s{}", rng.u16(..2000))
                };
                let entry = Pattern::parse("subject", &text).unwrap();
                match rng.u8(..3) {
                    0 => assert_eq!(list.remove(&entry), expected.remove(&text)),
                    _ => assert_eq!(list.insert(&entry), Ok(expected.insert(text))),
                }
            }
            follower.follow(list.clone());
            let slice =
                Slice::of(if round % 10 == 0 { 1 << 40 } else { rng.usize(..20_000) }, &stats);
            let step = follower.step(slice, &stats, |entry, is_added| {
                let text = match entry {
                    ListEntry::Subject(_, subject) => subject.to_string(),
                    ListEntry::Pattern(pattern) => pattern.to_string(),
                };
                assert!(if is_added { index.insert(text) } else { index.remove(&text) });
            });
            assert!(step == Step::More || index == expected, "round {round}");
        }
        assert!(index == expected && list.len() == expected.len() && list.len() > 512);
    }
}
