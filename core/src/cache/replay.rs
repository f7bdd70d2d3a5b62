//! Rebuilds the cache at a start, within the memory that the run before it had.
//!
//! A checkpoint's snapshots lie between newer events, so they come out of order, and nothing can be
//! dropped by offset until the lists are sorted again.

use millrace_wal::{ClockCorrections, Event, Offset, Position, record};

use super::Cache;
use super::event_list::Entry;
use super::subjects::Location;
use crate::{Slice, Stats};

/// The lists are sorted at most once for each event in this many subjects.
const SUBJECTS_PER_EVENT: usize = 8;

#[derive(Default)]
pub(super) struct Replay {
    start: Position,
    first_event: Option<Position>,
    /// While the lists are out of order, how many events have been replayed since they were sorted.
    events_unsorted: Option<usize>,
}

impl Replay {
    /// The cache knows nothing but snapshots from before this position.
    pub(super) fn start(&self) -> Position {
        self.start
    }
}

impl Cache {
    /// Adds a replayed event. No other log can make room yet, so the history keeps to an equal share.
    pub(crate) fn replay(
        &mut self,
        topic: usize,
        event: &Event<'_>,
        position: Position,
        stats: &Stats,
    ) {
        self.replay.first_event.get_or_insert(position);
        self.replay.events_unsorted.iter_mut().for_each(|count| *count += 1);
        self.add(topic, event, position, stats);
        while let Some(excess) = self.history_usage.excess_over(self.history_usage.share()) {
            let bytes_max = self.history_usage.of(excess.topic) - excess.bytes;
            let _ = self.shrink_history(excess.topic, bytes_max, Slice::new(stats), stats);
        }
        let _ = self.evicted.free_discarded(Slice::new(stats), stats);
    }

    /// Adds a snapshot from a checkpoint, unless the replay has brought that event or a later one.
    pub(crate) fn restore(&mut self, topic: usize, stored: &record::Snapshot) {
        let (position, offset) = (Position(stored.position), Offset(stored.offset));
        if self.replay.first_event.is_some_and(|first| first <= position) {
            return;
        }
        let snapshot = Location { position, offset, time_ms: stored.time_ms };
        let id = self.find_or_add_subject(topic, &stored.subject);
        if self.subjects[id].snapshot().position < position {
            self.subjects[id].start_after(snapshot);
            self.current.push(topic, Entry { position, subject: id });
            self.set_snapshot(id, snapshot, stored.json_len);
            self.topics[topic].snapshots_from = Position::default();
            self.replay.events_unsorted.get_or_insert(0);
        }
    }

    /// Whether snapshots can be dropped now. It sorts the lists if enough has been replayed to pay for that.
    pub(crate) fn try_sort(&mut self) -> bool {
        let is_due = |events: &mut usize| *events * SUBJECTS_PER_EVENT >= self.subjects.len();
        if self.replay.events_unsorted.take_if(is_due).is_some() {
            self.current.sort();
        }
        self.replay.events_unsorted.is_none()
    }

    /// Ends a replay that began at `start`.
    pub(crate) fn finish_replay(&mut self, start: Position, corrections: &ClockCorrections) {
        self.current.sort();
        self.replay = Replay { start, ..Replay::default() };
        (self.history_from, self.known_from) = (start, start.max(self.known_from));
        self.corrections = corrections.clone();
        self.owed_work = 0;
    }
}
