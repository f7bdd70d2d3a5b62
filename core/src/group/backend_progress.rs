//! A group's progress in the backend's own offsets, from which another instance can take it over.

use std::collections::{BTreeMap, VecDeque};

use millrace_wal::Offset;

use crate::cluster::progress::{GroupProgress, Run};
use crate::{BackendOffset, PartitionOffsets};

pub(crate) struct BackendProgress {
    next: PartitionOffsets,
    /// How far the previous owner had read, in the partitions where this one is not yet as far.
    inherited: PartitionOffsets,
    /// The events that the previous owner left unsettled, with their attempts.
    inherited_unsettled: BTreeMap<BackendOffset, u32>,
    /// The events whose dead letters the backend may not have yet: the dead letter's offset, the
    /// event's, and its attempts. They are reported as unsettled until it does.
    dead_lettered: VecDeque<(Offset, BackendOffset, u32)>,
}

impl BackendProgress {
    /// Goes on from `progress`, for a group that reads the backend's events from `start` on.
    pub(crate) fn new(progress: &GroupProgress, start: &PartitionOffsets) -> Self {
        let each = |&Run(partition, first, count, attempts)| {
            (first..first + u64::from(count))
                .map(move |offset| (BackendOffset { partition, offset }, attempts))
        };
        let mut inherited = progress.next.clone();
        inherited.0.retain(|partition, next| *next > start.next_in(*partition));
        let inherited_unsettled = progress.unsettled.iter().flat_map(each).collect();
        Self {
            next: progress.next.clone(),
            inherited,
            inherited_unsettled,
            dead_lettered: VecDeque::new(),
        }
    }

    pub(super) fn is_inheriting(&self) -> bool {
        !self.inherited.0.is_empty()
    }

    /// Notes the next event that was read. Returns the attempts that it has had, unless it is settled.
    pub(super) fn on_event(&mut self, at: BackendOffset) -> Option<u32> {
        let (attempts, is_inherited) =
            (self.inherited_unsettled.remove(&at), self.inherited.has_passed(at));
        // The backend no longer has the unsettled events that lie before this one.
        self.inherited_unsettled
            .extract_if(BackendOffset { offset: 0, ..at }..at, |_, _| true)
            .for_each(drop);
        if self.inherited.next_in(at.partition) <= at.offset + 1 {
            self.inherited.0.remove(&at.partition);
        }
        if is_inherited {
            return attempts;
        }
        self.next.pass(at);
        attempts.or(Some(0))
    }

    pub(super) fn on_dead_lettered(
        &mut self,
        dead_letter: Offset,
        at: BackendOffset,
        attempts: u32,
    ) {
        self.dead_lettered.push_back((dead_letter, at, attempts));
    }

    pub(super) fn confirm_dead_letters(&mut self, through: Offset) -> bool {
        while self.dead_lettered.pop_front_if(|(offset, ..)| *offset <= through).is_some() {}
        !self.dead_lettered.is_empty()
    }

    /// `pending` are the events in the group's window, with their attempts.
    pub(super) fn report(
        &mut self,
        passed: Option<&PartitionOffsets>,
        pending: impl Iterator<Item = (BackendOffset, u32)>,
    ) -> GroupProgress {
        if let Some(passed) = passed {
            // This moves `next` backwards if the backend has lost its data.
            self.next.clone_from(passed);
            self.next.advance_to(&self.inherited);
            self.inherited_unsettled.retain(|at, _| !passed.has_passed(*at));
        }
        let mut unsettled = self.inherited_unsettled.clone();
        unsettled.extend(self.dead_lettered.iter().map(|(_, at, attempts)| (*at, *attempts)));
        unsettled.extend(pending);
        GroupProgress::new(self.next.clone(), unsettled)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::progress::RUNS_MAX;

    /// A new owner reads from anywhere before the floor, in another order of the partitions.
    #[test]
    fn a_new_owner_delivers_exactly_what_was_unsettled_or_unread() {
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let next =
                PartitionOffsets((0..3).map(|partition| (partition, rng.u64(0..30))).collect());
            let all = (0..3).flat_map(|partition| {
                (0..40).map(move |offset| BackendOffset { partition, offset })
            });
            let mut unsettled = BTreeMap::new();
            for at in all.clone().filter(|it| next.has_passed(*it)) {
                unsettled.extend((rng.u8(..4) == 0).then(|| (at, rng.u32(0..2))));
            }
            let progress = GroupProgress::new(next.clone(), unsettled.clone());
            let mut start = progress.floor();
            start.0.values_mut().for_each(|next| *next = rng.u64(0..=*next));

            let (mut tracker, mut position, mut taken) =
                (BackendProgress::new(&progress, &start), start, BTreeMap::new());
            while position.0.values().any(|next| *next < 40) {
                let partition = rng.u32(0..3);
                let at = BackendOffset { partition, offset: position.next_in(partition) };
                if at.offset < 40 {
                    position.pass(at);
                    taken.extend(tracker.on_event(at).map(|attempts| (at, attempts)));
                }
            }
            unsettled.extend(all.filter(|it| !next.has_passed(*it)).map(|at| (at, 0)));
            assert_eq!(taken, unsettled, "seed {seed}");
        }
    }

    #[test]
    fn progress_with_too_many_runs_repeats_events_and_skips_none() {
        let at = |offset| BackendOffset { partition: 0, offset };
        let every_other = (0..10_000).map(|it| (at(2 * it), 1)).collect();
        let progress = GroupProgress::new(PartitionOffsets([(0, 20_000)].into()), every_other);
        assert_eq!(progress.unsettled.len(), RUNS_MAX);
        let mut tracker = BackendProgress::new(&progress, &progress.floor());
        assert!((0..20_000).all(|it| tracker.on_event(at(it)).is_some() || it % 2 == 1));
    }
}
