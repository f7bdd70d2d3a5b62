//! A cursor that a reader has saved, and how the broker must answer a resume from it.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use millrace_core::{FeedCursor, Resync};
use millrace_wal::Position;

use crate::oracle::Oracle;

#[derive(Clone)]
pub(super) struct SavedCursor {
    pub(super) cursor: FeedCursor,
    /// The position in each of the feed's logs. It is empty in the middle of a snapshot.
    pub(super) positions: Vec<(usize, Position)>,
    /// How many times the broker had restarted when it sent the cursor.
    restarts: usize,
}

/// How the broker must answer a resume from a cursor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ExpectedResume {
    Resync(Resync),
    SameRun,
    EarlierRun,
}

impl SavedCursor {
    /// Decodes a cursor by the layout in the core's `cursor.rs`. Real clients must treat cursors as
    /// opaque, but the oracle has to know exactly what one covers and whether a crash has
    /// invalidated it.
    pub(super) fn new(
        cursor: FeedCursor,
        logs: impl Iterator<Item = usize>,
        oracle: &Oracle,
    ) -> Self {
        const IN_SNAPSHOT: u8 = 2;
        const IN_LISTED_LOGS: u8 = 5;
        let bytes = URL_SAFE_NO_PAD.decode(cursor.to_string()).expect("a cursor is base64");
        let mark_bytes = if bytes[0] == IN_LISTED_LOGS { 14 } else { 12 };
        let marks = bytes[4..].chunks_exact(mark_bytes).filter(|_| bytes[0] != IN_SNAPSHOT);
        let positions =
            marks.flat_map(|mark| mark.last_chunk()).map(|it| Position(u64::from_be_bytes(*it)));
        Self { cursor, positions: logs.zip(positions).collect(), restarts: oracle.restarts() }
    }

    pub(super) fn is_in_snapshot(&self) -> bool {
        self.positions.is_empty()
    }

    pub(super) fn expected_resume(&self, logs: &[usize], oracle: &Oracle) -> ExpectedResume {
        if self.is_in_snapshot() {
            ExpectedResume::Resync(Resync::MidSnapshot)
        } else if self.is_invalid(logs, oracle) {
            ExpectedResume::Resync(Resync::OtherHistory)
        } else if self.restarts < oracle.restarts() {
            ExpectedResume::EarlierRun
        } else {
            ExpectedResume::SameRun
        }
    }

    /// Whether any later restart has truncated the log before `position`.
    fn is_truncated(&self, log: usize, position: Position, oracle: &Oracle) -> bool {
        oracle.log_models[log].recovered_ends[self.restarts..].iter().any(|end| *end < position)
    }

    /// Whether the cursor covers something that was lost in a crash, or refers to a log that the
    /// feed no longer reads. The latter happens when new pins move a topic that has no events.
    fn is_invalid(&self, logs: &[usize], oracle: &Oracle) -> bool {
        self.positions.iter().any(|(log, position)| {
            self.is_truncated(*log, *position, oracle)
                || (!logs.contains(log) && *position > Position::default())
        })
    }
}
