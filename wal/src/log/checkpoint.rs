//! Decides when the caller should write its state into the log again, and keeps the `head` file,
//! which tells the next start where that checkpoint is.
//!
//! A checkpoint counts once the `head` file names it. Only then may retention remove what precedes
//! it.

use std::io;

use crate::head::Head;
use crate::record::kind;
use crate::{Disk, Position};

/// The usual distance between checkpoints, and so about what a start replays.
const INTERVAL_BYTES: usize = 16 << 20;

/// Checkpoints are at least this many times their own size apart, which bounds what they cost.
const INTERVAL_SIZES: usize = 4;

pub(super) struct Checkpoints {
    stage: Stage,
    /// The start of the newest checkpoint that is complete and synced.
    complete: Position,
    /// The size of the newest checkpoint.
    size_bytes: usize,
    /// What has been appended since the newest checkpoint began.
    bytes_since: usize,
    has_events_since: bool,
    /// Whether retention is waiting for a checkpoint.
    is_requested: bool,
    /// What the `head` file holds.
    head: Head,
    head_write: HeadWrite,
    /// While the log is closing, the `head` file is rewritten after every sync.
    is_closing: bool,
}

#[derive(Clone, Copy)]
enum Stage {
    Idle,
    Writing { start: Position },
    Syncing { start: Position, end: Position },
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum HeadWrite {
    Idle,
    InFlight,
    Failed,
}

impl Checkpoints {
    pub(super) fn new(head: Head, bytes_since: usize) -> Self {
        Self {
            stage: Stage::Idle,
            complete: head.checkpoint,
            size_bytes: 0,
            bytes_since,
            has_events_since: true,
            is_requested: false,
            // This forces a rewrite, whose stamp covers the tail that recovery has just synced.
            head: Head { synced: Position::default(), ..head },
            head_write: HeadWrite::Idle,
            is_closing: false,
        }
    }

    /// Where the next start would begin its replay. It reads nothing before this.
    pub(super) fn replay_start(&self) -> Position {
        self.head.checkpoint
    }

    /// Asks for a checkpoint, because retention cannot go on without a newer one. The request is
    /// granted only if that frees more than it takes, or removes expired events. Otherwise each
    /// checkpoint would cause the next.
    pub(super) fn request(&mut self, is_for_age: bool) {
        self.is_requested |=
            self.bytes_since >= 2 * self.size_bytes || (is_for_age && self.has_events_since);
    }

    pub(super) fn is_due(&self, segment_bytes: usize) -> bool {
        let interval_bytes =
            INTERVAL_BYTES.min(8 * segment_bytes).max(INTERVAL_SIZES * self.size_bytes);
        let is_idle = matches!(self.stage, Stage::Idle) && self.complete == self.head.checkpoint;
        is_idle && (self.is_requested || self.bytes_since >= interval_bytes)
    }

    pub(super) fn begin(&mut self, start: Position) {
        self.stage = Stage::Writing { start };
        self.size_bytes = 0;
        self.bytes_since = 0;
        self.has_events_since = false;
    }

    pub(super) fn end(&mut self, end: Position) {
        let Stage::Writing { start } = self.stage else {
            panic!("a checkpoint ends after it begins");
        };
        self.stage = Stage::Syncing { start, end };
    }

    pub(super) fn on_appended(&mut self, kind: u8, bytes: usize) {
        self.has_events_since |= kind::is_event(kind);
        self.bytes_since += bytes;
        if !kind::is_event(kind) && matches!(self.stage, Stage::Writing { .. }) {
            self.size_bytes += bytes;
        }
    }

    /// Returns what to write to the `head` file, if it is out of date and no write is in flight.
    pub(super) fn poll_head(&mut self, synced: Position) -> Option<Head> {
        if let Stage::Syncing { start, end } = self.stage
            && end <= synced
        {
            self.stage = Stage::Idle;
            self.complete = start;
            self.is_requested = false;
        }
        let head = Head { checkpoint: self.complete, synced };
        let is_stale = head.checkpoint != self.head.checkpoint
            || head.synced.segment() != self.head.synced.segment()
            || (self.is_closing && head != self.head);
        if !is_stale || self.head_write != HeadWrite::Idle {
            return None;
        }
        self.head_write = HeadWrite::InFlight;
        Some(head)
    }

    pub(super) fn on_head_written(&mut self, result: io::Result<Head>, disk: &dyn Disk) {
        match result {
            Ok(head) => {
                self.head = head;
                self.head_write = HeadWrite::Idle;
            }
            Err(error) => {
                tracing::debug!(log = disk.path(""), %error, "cannot write the head file yet");
                self.head_write = HeadWrite::Failed;
            }
        }
    }

    /// Allows another write of the `head` file after a failed one. A closing log tries only once,
    /// or a disk that refuses the file would keep it open for ever.
    pub(super) fn retry(&mut self) {
        if self.head_write == HeadWrite::Failed && !self.is_closing {
            self.head_write = HeadWrite::Idle;
        }
    }

    pub(super) fn close(&mut self) {
        self.retry();
        self.is_closing = true;
    }

    /// Whether the `head` file covers `synced`, or cannot be made to.
    pub(super) fn is_closed(&self, synced: Position) -> bool {
        self.head.synced == synced || self.head_write == HeadWrite::Failed
    }
}
