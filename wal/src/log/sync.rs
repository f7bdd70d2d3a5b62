//! Group commit: how far the log is synced, which syncs are in flight, and when a stamp is due.

use std::sync::Arc;

use crate::Position;
use crate::frame::Header;
use crate::job::Work;
use crate::record::kind;
use crate::segment::Segment;

/// One sync runs and one waits behind it, so that the disk is never idle between two commits.
const IN_FLIGHT_MAX: u32 = 2;

#[derive(Default)]
pub(super) struct SyncTracker {
    synced: Position,
    requested: Position,
    in_flight: u32,
    /// The end of this run's newest frame that is not a bare stamp.
    content_end: Position,
    /// The stamp in this run's newest frame.
    stamped: Position,
}

impl SyncTracker {
    pub(super) fn new(synced: Position) -> Self {
        Self { synced, requested: synced, ..Self::default() }
    }

    pub(super) fn synced(&self) -> Position {
        self.synced
    }

    /// Whether some synced content is not yet covered by the stamp of a later frame.
    pub(super) fn is_stamp_due(&self) -> bool {
        self.stamped < self.content_end.min(self.synced)
    }

    pub(super) fn on_appended(&mut self, header: Header, end: Position) {
        self.stamped = header.synced;
        if header.kind != kind::STAMP {
            self.content_end = end;
        }
    }

    /// Starts a sync up to `tail`, unless one is already requested or too many are in flight.
    pub(super) fn request(&mut self, active: &Arc<Segment>, tail: Position) -> Option<Work> {
        if self.requested >= tail || self.in_flight >= IN_FLIGHT_MAX {
            return None;
        }
        self.requested = tail;
        Some(self.start(Arc::clone(active)))
    }

    /// Starts a sync, however many are in flight.
    pub(super) fn start(&mut self, segment: Arc<Segment>) -> Work {
        self.in_flight += 1;
        Work::Sync(segment)
    }

    /// Counts everything up to `tail` as synced, for a log that has no disk.
    pub(super) fn skip_to(&mut self, tail: Position) {
        (self.synced, self.requested, self.stamped) = (tail, tail, tail);
    }

    /// Ends one sync. `reached` is `None` if the sync cannot be trusted.
    pub(super) fn on_finished(&mut self, reached: Option<Position>) {
        self.in_flight -= 1;
        if let Some(position) = reached {
            self.synced = self.synced.max(position);
            self.requested = self.requested.max(position);
        }
    }
}
