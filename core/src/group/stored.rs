//! A group's progress as the log stores it, and as a start puts it together again.
//!
//! Leases and delays are left out: after a restart, every unsettled event is due at once.

use std::collections::BTreeMap;

use millrace_wal::record::{Progress, ProgressChange, Record, Span, Unsettled};
use millrace_wal::{Offset, RetainSet};

use super::unsaved::Unsaved;
use super::{Extent, Group, Lookahead, ReadPosition};

const ALL: Span = Span { first: 0, last: u64::MAX };

/// How many events one change to a window can mark as unsaved.
const MARKS_PER_CHANGE: usize = 4;

impl Group {
    /// Whether [`Self::progress`] may differ from what was last saved.
    pub(crate) fn has_changed(&self) -> bool {
        self.has_advanced || self.scheduler.has_changed()
    }

    /// The changes, if they are what is to be stored.
    fn unsaved(&self) -> Option<&Unsaved> {
        let unsaved = self.scheduler.window().unsaved.as_deref();
        unsaved.filter(|it| self.pending() > it.count().max(self.limits().record_events_max))
    }

    /// How many events the next record is about.
    pub(crate) fn progress_len(&self) -> usize {
        self.unsaved().map_or(self.pending(), Unsaved::count)
    }

    /// Whether the next record would be a large one if it waited for its usual time.
    pub(crate) fn must_save_now(&self) -> bool {
        self.progress_len() > self.limits().record_events_max
    }

    /// The most that the next record takes in the log, after so many further changes.
    pub(crate) fn progress_bytes_max(&self, changes: usize) -> usize {
        let unsaved = self.scheduler.window().unsaved.as_ref();
        let whole = self.pending() + changes;
        ProgressChange::stored_bytes_max(unsaved.map_or(whole, |unsaved| {
            let changed = unsaved.count() + MARKS_PER_CHANGE * changes;
            whole.min(changed.max(self.limits().record_events_max))
        }))
    }

    /// The record that brings the stored progress up to date.
    pub(crate) fn progress(&self) -> Record {
        self.progress_with(None)
    }

    /// The same for a checkpoint, which also needs the events that have not changed. It has a part of
    /// those, from this offset on, and comes with the offset of the next part.
    pub(crate) fn checkpoint_progress(&self, from: Offset) -> (Record, Option<Offset>) {
        let (span, next) = self.part_from(from);
        (self.progress_with(Some(span)), next.filter(|_| self.unsaved().is_some()))
    }

    fn part_from(&self, from: Offset) -> (Span, Option<Offset>) {
        let mut entries = self.scheduler.window().entries_from(from);
        let next = entries.nth(self.limits().record_events_max).map(|(offset, _)| offset);
        (Span { first: from.0, last: next.map_or(u64::MAX, |it| it.previous().0) }, next)
    }

    fn progress_with(&self, unchanged: Option<Span>) -> Record {
        let within = |spans: &[Span]| Progress {
            unsettled: self.runs_within(spans),
            ..self.position.progress(self.id())
        };
        let Some(unsaved) = self.unsaved() else { return Record::Progress(within(&[ALL])) };
        let (changed, previous_next) = (unsaved.spans(unchanged), unsaved.saved_next.0);
        Record::ProgressChange(ProgressChange {
            progress: within(&changed),
            changed,
            previous_next,
        })
    }

    /// Unsettled events, in runs of neighbours that differ only in their offsets.
    fn runs_within(&self, spans: &[Span]) -> Vec<Unsettled> {
        let (window, mut runs) = (self.scheduler.window(), Vec::<Unsettled>::new());
        for span in spans {
            let entries = window.entries_from(Offset(span.first));
            for (offset, entry) in entries.take_while(|(offset, _)| offset.0 <= span.last) {
                let is_unstarted = window.is_unstarted(offset, entry, self.limits());
                let one = Unsettled {
                    first: offset.0,
                    dead_letter: entry.dead_letter.unwrap_or_default().0,
                    count: 1,
                    attempts: entry.attempts,
                    epoch: entry.epoch.0,
                    uncounted: entry.uncounted + u32::from(is_unstarted),
                };
                let continues =
                    |run: &Unsettled| Unsettled { first: end_of(run), count: 1, ..*run } == one;
                match runs.last_mut() {
                    Some(run) if one.dead_letter == 0 && continues(run) => run.count += 1,
                    _ => runs.push(one),
                }
            }
        }
        runs
    }

    /// Notes that [`Self::progress`] has been appended.
    pub(crate) fn mark_saved(&mut self) {
        self.has_advanced = false;
        self.scheduler.mark_saved();
        self.note_changes_if_large();
    }

    fn note_changes_if_large(&mut self) {
        let is_large = self.pending() > self.limits().record_events_max / 2;
        self.scheduler.window_mut().unsaved = is_large.then(|| Unsaved::new(self.position.next));
    }

    /// While the log has no room, the changes are noted only until they outnumber the events.
    pub(crate) fn on_save_failed(&mut self) {
        let count_max = self.pending();
        self.scheduler.window_mut().unsaved.take_if(|unsaved| unsaved.count() > count_max);
    }

    /// Gives a new group its stored progress.
    pub(crate) fn restore(&mut self, progress: &Progress, topic: Extent) {
        self.position = ReadPosition::of(progress, topic);
        let mean_bytes = progress.taken_bytes / self.next().previous().0.max(1);
        let mut runs = &progress.unsettled[..];
        // The last events go back to the log if they were never delivered, and then take no memory.
        while let [earlier @ .., last] = runs
            && (last.attempts, last.dead_letter) == (0, 0)
            && end_of(last) == self.next().0
            && self.backend_progress.is_none()
        {
            let taken_bytes =
                self.position.taken_bytes.saturating_sub(mean_bytes * u64::from(last.count));
            self.position =
                ReadPosition { next: Offset(last.first), taken_bytes, lookahead: Lookahead::Due };
            runs = earlier;
        }
        self.scheduler.restore(runs, mean_bytes as u32);
        self.note_changes_if_large();
        if let Some(unsaved) = &mut self.scheduler.window_mut().unsaved {
            unsaved.add_all_from(self.position.next);
        }
    }

    /// Adds a part of the unsettled events, from this offset on, to those that retention must keep.
    /// Returns the offset of the next part.
    pub(crate) fn add_retained(&self, from: Offset, retained: &mut RetainSet) -> Option<Offset> {
        let ((span, next), mut dead_letters) = (self.part_from(from), None);
        for run in self.runs_within(&[span]) {
            if run.dead_letter == 0 {
                retained.add_range(self.topic.key(), Offset(run.first)..=Offset(end_of(&run) - 1));
            } else {
                let topic = dead_letters.get_or_insert_with(|| self.topic.dead_letters());
                retained.add_range(topic.key(), Offset(run.dead_letter)..=Offset(run.dead_letter));
            }
        }
        next
    }
}

/// The offset after a run.
fn end_of(run: &Unsettled) -> u64 {
    run.first + u64::from(run.count)
}

/// What the records of one group add up to.
pub(crate) struct StoredProgress {
    /// Its unsettled events are in `runs` once there has been a change.
    progress: Progress,
    runs: BTreeMap<u64, Unsettled>,
}

impl StoredProgress {
    pub(crate) fn new(progress: Progress) -> Self {
        Self { progress, runs: BTreeMap::new() }
    }

    pub(crate) fn apply(&mut self, change: ProgressChange) {
        // Without the lost record, some events that the group had read would count as settled.
        if self.progress.next < change.previous_next {
            return;
        }
        let ProgressChange { mut progress, changed, .. } = change;
        self.runs.extend(self.progress.unsettled.drain(..).map(|run| (run.first, run)));
        for Span { first, last } in changed {
            self.split_at(first);
            self.split_at(last.saturating_add(1));
            self.runs.extract_if(first..=last, |_, _| true).for_each(drop);
        }
        self.runs.extend(progress.unsettled.drain(..).map(|run| (run.first, run)));
        self.progress = progress;
    }

    fn split_at(&mut self, offset: u64) {
        let before = self.runs.range_mut(..offset).next_back().map(|(_, run)| run);
        if let Some(run) = before.filter(|run| end_of(run) > offset) {
            let rest = Unsettled { first: offset, count: (end_of(run) - offset) as u32, ..*run };
            run.count -= rest.count;
            self.runs.insert(offset, rest);
        }
    }

    pub(crate) fn into_progress(mut self) -> Progress {
        self.progress.unsettled.extend(self.runs.into_values());
        self.progress
    }
}
