//! A list of events in the order of the log, which is cheap to add to and to remove from anywhere.
//!
//! A removal is only counted, and leaves a *dead* entry. When half are dead, a sweep closes the gaps,
//! a few entries for each further removal, so nothing ever stalls and no event pays for a search.

use std::ops::Range;

use millrace_wal::Position;

use super::subjects::SubjectId;
use crate::tables::ChunkedVec;

/// A sweep waits until it can take this many steps, whose cache misses then overlap.
const SWEEP_STEPS: u32 = 128;
const STEPS_PER_DEAD_ENTRY: u32 = 4;

#[derive(Clone, Copy)]
#[repr(C, packed(4))]
pub(super) struct Entry {
    pub(super) position: Position,
    pub(super) subject: SubjectId,
}

const _: () = assert!(size_of::<Entry>() == 12);

#[derive(Default)]
struct EventList {
    entries: ChunkedVec<Entry>,
    /// What lies between the entries that a sweep has kept and those that it has yet to see.
    gap: Range<u32>,
    dead: u32,
}

impl EventList {
    /// Counts one more entry as dead. `is_alive` must already be false for it.
    fn note_dead(&mut self, is_alive: impl Fn(Entry) -> bool) {
        self.dead += 1;
        let len = self.entries.len() as u32;
        let is_sweeping = self.gap.end > 0;
        let is_due = match is_sweeping {
            true => self.dead.is_multiple_of(SWEEP_STEPS / STEPS_PER_DEAD_ENTRY),
            false => self.dead > len / 2,
        };
        if self.dead == len - self.gap.len() as u32 {
            *self = Self::default();
        } else if is_due {
            self.sweep(len.min(self.gap.end + SWEEP_STEPS), is_alive);
        }
    }

    fn sweep(&mut self, end: u32, is_alive: impl Fn(Entry) -> bool) {
        for index in self.gap.end..end {
            let entry = self.entries[index as usize];
            let is_kept = is_alive(entry);
            self.entries[self.gap.start as usize] = entry;
            self.gap.start += u32::from(is_kept);
            self.dead -= u32::from(!is_kept);
        }
        self.gap.end = end;
        if end as usize == self.entries.len() {
            self.entries.truncate(std::mem::take(&mut self.gap).start as usize);
        }
    }

    /// The entries beyond `position`, including dead ones.
    fn after(&self, position: Position) -> impl Iterator<Item = Entry> {
        let (start, end) = (self.gap.start as usize, self.gap.end as usize);
        let parts = [0..start, end..self.entries.len()].into_iter();
        parts
            .flat_map(move |part| self.first_after(position, part.clone())..part.end)
            .map(|index| self.entries[index])
    }

    fn first_after(&self, position: Position, part: Range<usize>) -> usize {
        self.entries.partition_point(part, |entry| { entry.position } <= position)
    }

    /// Restores the order after entries were pushed out of it.
    fn sort(&mut self) {
        if !self.entries.iter().is_sorted_by_key(|entry| entry.position) {
            let gap = std::mem::take(&mut self.gap);
            let indexed = (0..).zip(self.entries.iter());
            let kept = indexed.filter(|(index, _)| !gap.contains(index)).map(|(_, entry)| *entry);
            let mut sorted = Vec::from_iter(kept);
            sorted.sort_unstable_by_key(|entry| entry.position);
            self.entries.truncate(sorted.len());
            (0..).zip(sorted).for_each(|(index, entry)| self.entries[index] = entry);
        }
    }
}

/// One list of events for the whole log and one for each topic, so that a walk over either meets
/// nothing else.
#[derive(Default)]
pub(super) struct EventLists {
    all: EventList,
    by_topic: ChunkedVec<EventList>,
}

impl EventLists {
    pub(super) fn push(&mut self, topic: usize, entry: Entry) {
        self.by_topic.get_or_default(topic).entries.push(entry);
        self.all.entries.push(entry);
    }

    pub(super) fn note_dead(&mut self, topic: usize, is_alive: impl Fn(Entry) -> bool) {
        self.by_topic[topic].note_dead(&is_alive);
        self.all.note_dead(&is_alive);
    }

    /// The entries of one topic, or of all, beyond `position`.
    pub(super) fn after(
        &self,
        topic: Option<usize>,
        position: Position,
    ) -> impl Iterator<Item = Entry> {
        let list = topic.map_or(Some(&self.all), |topic| self.by_topic.get(topic));
        list.into_iter().flat_map(move |list| list.after(position))
    }

    pub(super) fn has_entries_of(&self, topic: usize) -> bool {
        self.by_topic.get(topic).is_some_and(|list| list.entries.len() > 0)
    }

    #[cfg(test)]
    pub(super) fn len(&self) -> usize {
        self.all.entries.len()
    }

    pub(super) fn sort(&mut self) {
        (0..self.by_topic.len()).for_each(|topic| self.by_topic[topic].sort());
        self.all.sort();
    }
}
