//! A list of events in the order of the log, which is cheap to add to and to remove from anywhere.
//!
//! A removal is only counted, and leaves a *dead* entry. When half are dead, a sweep closes the gaps,
//! a few entries for each further removal, so nothing ever stalls and no event pays for a search.

use std::ops::Range;

use millrace_wal::Position;

use super::subjects::SubjectId;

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
    entries: Vec<Entry>,
    /// What lies between the entries that a sweep has kept and those that it has yet to see.
    gap: Range<u32>,
    dead: u32,
}

impl EventList {
    fn push(&mut self, entry: Entry) {
        // Of a million topics, most have a single entry.
        self.entries.reserve_exact(self.entries.is_empty().into());
        self.entries.push(entry);
    }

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
            self.entries.shrink_to(4 * self.entries.len());
        }
    }

    /// The entries beyond `position`, including dead ones.
    fn after(&self, position: Position) -> impl Iterator<Item = Entry> {
        let (start, end) = (self.gap.start as usize, self.gap.end as usize);
        let parts = [&self.entries[..start], &self.entries[end..]].into_iter();
        parts
            .flat_map(move |part| &part[part.partition_point(|it| { it.position } <= position)..])
            .copied()
    }

    /// Restores the order after entries were pushed out of it.
    fn sort(&mut self) {
        let gap = std::mem::take(&mut self.gap);
        self.entries.drain(gap.start as usize..gap.end as usize);
        self.entries.sort_by_key(|entry| entry.position);
    }
}

/// One list of events for the whole log and one for each topic, so that a walk over either meets
/// nothing else.
#[derive(Default)]
pub(super) struct EventLists {
    all: EventList,
    by_topic: Vec<EventList>,
}

impl EventLists {
    pub(super) fn push(&mut self, topic: usize, entry: Entry) {
        self.by_topic.resize_with(self.by_topic.len().max(topic + 1), EventList::default);
        self.by_topic[topic].push(entry);
        self.all.push(entry);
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
        static EMPTY: EventList = EventList { entries: Vec::new(), gap: 0..0, dead: 0 };
        let list = topic.map_or(&self.all, |topic| self.by_topic.get(topic).unwrap_or(&EMPTY));
        list.after(position)
    }

    #[cfg(test)]
    pub(super) fn len(&self) -> usize {
        self.all.entries.len()
    }

    pub(super) fn sort(&mut self) {
        self.by_topic.iter_mut().chain([&mut self.all]).for_each(EventList::sort);
    }
}
