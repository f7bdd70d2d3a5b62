//! A group's way through the backend's topic, which another instance can take over.

use std::collections::{BTreeMap, VecDeque};

use millrace_wal::Offset;

use super::Group;
use crate::cluster::progress::{GroupProgress, Run};
use crate::{BackendOffset, PartitionOffsets};

pub(crate) struct Course {
    next: PartitionOffsets,
    /// What an earlier owner had taken up, in the partitions where this one has yet to pass that.
    inherited: PartitionOffsets,
    /// Those of them that were unsettled, with their attempts.
    owed: BTreeMap<BackendOffset, u32>,
    /// Events whose dead letters the backend may not have yet, each after its letter's offset.
    lettered: VecDeque<(Offset, BackendOffset, u32)>,
}

impl Course {
    /// For a group that is handed the events from `start` on.
    pub(crate) fn new(standing: &GroupProgress, start: &PartitionOffsets) -> Self {
        let each = |&Run(partition, first, count, attempts)| {
            (first..first + u64::from(count))
                .map(move |offset| (BackendOffset { partition, offset }, attempts))
        };
        let mut inherited = standing.next.clone();
        inherited.0.retain(|partition, next| *next > start.next_in(*partition));
        let owed = standing.unsettled.iter().flat_map(each).collect();
        Self { next: standing.next.clone(), inherited, owed, lettered: VecDeque::new() }
    }

    pub(super) fn is_inheriting(&self) -> bool {
        !self.inherited.0.is_empty()
    }

    /// Notes the next event of the log. Returns the attempts that it has had, unless it is settled.
    pub(super) fn meet(&mut self, origin: BackendOffset) -> Option<u32> {
        let (attempts, is_inherited) =
            (self.owed.remove(&origin), self.inherited.has_passed(origin));
        // The backend no longer has those before it.
        self.owed
            .extract_if(BackendOffset { offset: 0, ..origin }..origin, |_, _| true)
            .for_each(drop);
        if self.inherited.next_in(origin.partition) <= origin.offset + 1 {
            self.inherited.0.remove(&origin.partition);
        }
        if is_inherited {
            return attempts;
        }
        self.next.pass(origin);
        attempts.or(Some(0))
    }
}

impl Group {
    pub(crate) fn has_course(&self) -> bool {
        self.course.is_some()
    }

    pub(crate) fn set_course(&mut self, course: Course) {
        self.course = Some(Box::new(course));
    }

    /// Settles an event whose dead letter has been appended.
    pub(crate) fn settle_by_letter(&mut self, offset: Offset, letter: Offset) {
        let entry = self.settle(offset);
        if let Some((course, origin)) = self.course.as_mut().zip(entry.origin) {
            course.lettered.push_back((letter, origin, entry.attempts));
        }
    }

    /// Notes that the backend has the letters up to `through`. Returns whether any others wait.
    pub(crate) fn confirm_letters(&mut self, through: Offset) -> bool {
        let Some(Course { lettered, .. }) = self.course.as_deref_mut() else { return false };
        while lettered.pop_front_if(|(letter, ..)| *letter <= through).is_some() {}
        !lettered.is_empty()
    }

    /// `passed` is the mirror's frontier, if the group has passed all its events, perhaps without a look.
    pub(crate) fn standing(&mut self, passed: Option<&PartitionOffsets>) -> Option<GroupProgress> {
        let Course { next, inherited, owed, lettered } = self.course.as_deref_mut()?;
        if let Some(passed) = passed {
            // That is backwards if the backend has lost its data.
            next.clone_from(passed);
            next.advance_to(inherited);
            owed.retain(|origin, _| !passed.has_passed(*origin));
        }
        let mut unsettled = owed.clone();
        unsettled.extend(lettered.iter().map(|(_, origin, attempts)| (*origin, *attempts)));
        unsettled
            .extend(self.window.entries().filter_map(|(_, it)| Some((it.origin?, it.attempts))));
        Some(GroupProgress::new(next.clone(), unsettled))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::progress::RUNS_MAX;

    /// An heir reads from anywhere before the floor, in another order of the partitions.
    #[test]
    fn an_heir_takes_up_exactly_what_was_unsettled_or_not_reached() {
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let next =
                PartitionOffsets((0..3).map(|partition| (partition, rng.u64(0..30))).collect());
            let all = (0..3).flat_map(|partition| {
                (0..40).map(move |offset| BackendOffset { partition, offset })
            });
            let mut unsettled = BTreeMap::new();
            for origin in all.clone().filter(|it| next.has_passed(*it)) {
                unsettled.extend((rng.u8(..4) == 0).then(|| (origin, rng.u32(0..2))));
            }
            let standing = GroupProgress::new(next.clone(), unsettled.clone());
            let mut start = standing.floor();
            start.0.values_mut().for_each(|next| *next = rng.u64(0..=*next));

            let (mut course, mut at, mut taken) =
                (Course::new(&standing, &start), start, BTreeMap::new());
            while at.0.values().any(|next| *next < 40) {
                let partition = rng.u32(0..3);
                let origin = BackendOffset { partition, offset: at.next_in(partition) };
                if origin.offset < 40 {
                    at.pass(origin);
                    taken.extend(course.meet(origin).map(|attempts| (origin, attempts)));
                }
            }
            unsettled.extend(all.filter(|it| !next.has_passed(*it)).map(|origin| (origin, 0)));
            assert_eq!(taken, unsettled, "seed {seed}");
        }
    }

    #[test]
    fn a_standing_with_too_many_runs_repeats_and_never_skips() {
        let origin = |offset| BackendOffset { partition: 0, offset };
        let every_other = (0..10_000).map(|it| (origin(2 * it), 1)).collect();
        let standing = GroupProgress::new(PartitionOffsets([(0, 20_000)].into()), every_other);
        assert_eq!(standing.unsettled.len(), RUNS_MAX);
        let mut course = Course::new(&standing, &standing.floor());
        assert!((0..20_000).all(|it| course.meet(origin(it)).is_some() || it % 2 == 1));
    }
}
