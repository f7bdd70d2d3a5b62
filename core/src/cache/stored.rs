//! How snapshots outlive a restart and retention.
//!
//! A checkpoint lists those that are older than itself; replaying the events after it gives the
//! rest, and as much history as those events are.

use millrace_wal::{Offset, Position, record};

use super::Cache;
use super::subjects::{Held, Subject};
use super::trail::Entry;

impl Cache {
    /// The subject whose snapshot an entry of `current` is.
    pub(super) fn snapshot_at(&self, Entry { position, subject }: Entry) -> Option<&Subject> {
        self.subjects.get(subject).filter(|subject| subject.snapshot.position == position)
    }

    /// Shows `visit` the snapshots among the next `steps` entries between `after` and `end`, with
    /// their topics. Returns where to go on, unless that was all.
    pub(crate) fn visit_snapshots(
        &self,
        (after, end): (Position, Position),
        steps: usize,
        mut visit: impl FnMut(usize, SnapshotOf<'_>),
    ) -> Option<Position> {
        let entries = self.current.all.after(after).take_while(|entry| { entry.position } <= end);
        let visited = entries.take(steps).inspect(|entry| {
            self.snapshot_at(*entry).into_iter().for_each(|it| visit(it.topic(), SnapshotOf(it)));
        });
        visited
            .enumerate()
            .last()
            .filter(|(index, _)| index + 1 == steps)
            .map(|(_, entry)| entry.position)
    }

    /// Takes in a snapshot from a checkpoint, unless replay has brought a later one.
    pub(crate) fn restore(&mut self, topic: usize, stored: &record::Snapshot) {
        let (position, offset) = (Position(stored.position), Offset(stored.offset));
        let held = Held { position, offset, time_ms: stored.time_ms };
        let id = self.subject(topic, &stored.subject);
        let subject = &mut self.subjects[id];
        if subject.snapshot.position >= position {
            return;
        }
        if !subject.newest.is_some() {
            subject.newest = held;
        }
        // It is older than the replay, so no history has it, even if that has met its subject.
        subject.history_from = position;
        self.current.push(topic, Entry { position, subject: id });
        self.set_snapshot(id, held, stored.json_len);
    }

    /// Ends a replay that began at `start`.
    pub(crate) fn finish_replay(&mut self, start: Position) {
        self.current.sort();
        (self.history_from, self.known_from) = (start, start);
    }
}

/// The snapshot of one subject.
#[derive(Clone, Copy)]
pub(crate) struct SnapshotOf<'a>(&'a Subject);

impl SnapshotOf<'_> {
    pub(crate) fn offset(self) -> Offset {
        self.0.snapshot.offset
    }

    pub(crate) fn record(self) -> record::Snapshot {
        let Held { position, offset, time_ms } = self.0.snapshot;
        record::Snapshot {
            subject: self.0.name.to_string(),
            offset: offset.0,
            position: position.0,
            time_ms,
            json_len: self.0.snapshot_json_len,
        }
    }
}
