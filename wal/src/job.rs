//! The blocking work of a log, as values that any thread can run.

use std::io;
use std::sync::Arc;

use crate::compaction::{Compacted, Compaction};
use crate::file_id::FileId;
use crate::head::Head;
use crate::segment::{Segment, Writer};
use crate::{
    ClockCorrections, Corruption, Disk, Position, ReadRequest, ScanRequest, ScanResult, StoredEvent,
};

/// The queue that a job runs on. Jobs of one queue must run one after another, in order. Queues
/// must not wait for each other: a long compaction would delay a sync, and with it every publisher.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JobQueue {
    /// Group commit.
    Sync,
    /// Preallocating space ahead of the tail.
    Preallocate,
    /// Reading sealed segments, and evicting them from the page cache.
    Read,
    /// Indexes, the `head` file and retention.
    Maintenance,
}

impl JobQueue {
    /// Every queue, in the order of their discriminants.
    pub const ALL: [Self; 4] = [Self::Sync, Self::Preallocate, Self::Read, Self::Maintenance];
}

/// Work that may block. What it returns goes to [`Log::complete`](crate::Log::complete).
pub struct Job(pub(crate) Work);

/// The result of a [`Job`].
pub struct JobResult(pub(crate) WorkResult);

/// What a finished job means to the log's caller.
#[derive(Debug)]
pub enum JobOutcome {
    /// The caller has nothing to do.
    None,
    /// [`Log::synced`](crate::Log::synced) has moved, or the log has failed.
    Synced,
    /// An allocation has ended, so an append that had to wait can be retried.
    Allocated,
    /// The answer to [`Log::read`](crate::Log::read).
    Read {
        /// The token that the read was given.
        token: u64,
        /// The events, or why they cannot be read.
        found: Result<Vec<StoredEvent>, Corruption>,
    },
    /// The answer to [`Log::scan`](crate::Log::scan).
    Scanned {
        /// The token that the scan was given.
        token: u64,
        /// The events, or why they cannot be read.
        found: Result<ScanResult, Corruption>,
    },
}

pub(crate) type SealedSegments = Arc<Vec<Arc<Segment>>>;

pub(crate) enum Work {
    /// Syncs whatever is published by the time it runs, so a sync that waits behind another starts
    /// the next commit at once.
    Sync(Arc<Segment>),
    Create {
        disk: Arc<dyn Disk>,
        corrections: ClockCorrections,
        id: FileId,
        capacity: usize,
    },
    Grow {
        segment: Arc<Segment>,
        to: usize,
        reserve: usize,
    },
    Read {
        sealed: SealedSegments,
        query: ReadRequest,
        token: u64,
    },
    Scan {
        sealed: SealedSegments,
        request: ScanRequest,
        bytes_max: usize,
        token: u64,
    },
    /// Drops a sealed segment from the page cache. It shares a queue with the reads, so that none hands
    /// out an event of it meanwhile.
    Evict(Arc<Segment>),
    /// Truncates a sealed segment to its content, and writes its index.
    Finish(Arc<Segment>),
    WriteHead {
        disk: Arc<dyn Disk>,
        head: Head,
    },
    Compact(Box<Compaction>),
    Remove(Vec<Arc<Segment>>),
    /// Unmaps removed files here, so that no shard drops the last handle.
    Release(Vec<Arc<Segment>>),
}

pub(crate) enum WorkResult {
    Synced(io::Result<Position>),
    Created(io::Result<Box<Writer>>),
    Grown(io::Result<()>),
    Read {
        found: Result<Vec<StoredEvent>, Corruption>,
        query: ReadRequest,
        token: u64,
    },
    Scanned {
        found: Result<ScanResult, Corruption>,
        token: u64,
    },
    HeadWritten(io::Result<Head>),
    Compacted(Box<Compacted>),
    /// Removed files that stay mapped, because someone still holds an event of theirs.
    StillHeld(Vec<Arc<Segment>>),
    Nothing,
}

impl Job {
    /// The queue that the job must run on.
    pub fn queue(&self) -> JobQueue {
        match self.0 {
            Work::Sync(_) => JobQueue::Sync,
            Work::Create { .. } | Work::Grow { .. } => JobQueue::Preallocate,
            Work::Read { .. } | Work::Scan { .. } | Work::Evict(_) => JobQueue::Read,
            Work::Finish(_)
            | Work::WriteHead { .. }
            | Work::Compact(_)
            | Work::Remove(_)
            | Work::Release(_) => JobQueue::Maintenance,
        }
    }

    /// Runs the job on the calling thread.
    pub fn run(self) -> JobResult {
        JobResult(match self.0 {
            Work::Sync(segment) => WorkResult::Synced(segment.sync()),
            Work::Create { disk, corrections, id, capacity } => {
                WorkResult::Created(Writer::create(&disk, &corrections, id, capacity).map(Box::new))
            }
            Work::Grow { segment, to, reserve } => WorkResult::Grown(grow(&segment, to, reserve)),
            Work::Read { sealed, mut query, token } => {
                let found = query.read_sealed(&sealed);
                // If nothing was found, the search goes on after these segments.
                let last = sealed.last().map_or(0, |segment| segment.id.segment);
                query.hint = Position::new(last + 1, 0);
                WorkResult::Read { found, query, token }
            }
            Work::Scan { sealed, request, bytes_max, token } => {
                WorkResult::Scanned { found: request.read_sealed(&sealed, bytes_max), token }
            }
            Work::Evict(segment) => {
                evict(&segment);
                WorkResult::Nothing
            }
            Work::Finish(segment) => {
                finish(&segment);
                WorkResult::Nothing
            }
            Work::WriteHead { disk, head } => {
                WorkResult::HeadWritten(head.write(&*disk).map(|()| head))
            }
            Work::Compact(compaction) => WorkResult::Compacted(Box::new(compaction.run())),
            Work::Remove(files) => {
                files.iter().for_each(|file| remove(&*file.disk, file.id));
                release(files)
            }
            Work::Release(files) => release(files),
        })
    }
}

/// Grows in steps, so that the last free space of a disk is still put to use.
pub(crate) fn grow(segment: &Segment, to: usize, reserve: usize) -> io::Result<()> {
    let grow_by = |step| {
        (segment.mapping.backed()..to).step_by(step).try_for_each(|start| {
            let range = start..to.min(start + step);
            // The margin is there for acks, so a new segment may take its reserve out of it.
            if range.end > reserve {
                segment.disk.check_margin(range.len())?;
            }
            segment.disk.grow(&segment.name, &segment.mapping, range)
        })
    };
    // Falls back to single pages: a start on a full disk has only the space that its last segment
    // freed, and acks need it.
    grow_by(reserve)
        .or_else(|_| grow_by(reserve.min(256 << 10)))
        .or_else(|_| grow_by(segment.disk.page_bytes()))
}

/// A segment stays while anybody holds an event of it, since a shard would then wait for the disk.
fn evict(segment: &Arc<Segment>) {
    const THE_LOG_AND_THIS_JOB: usize = 2;
    if Arc::strong_count(segment) <= THE_LOG_AND_THIS_JOB
        && let Err(error) = segment.disk.evict(&segment.name, &segment.mapping)
    {
        tracing::debug!(file = segment.disk.path(&segment.name), %error, "stays in the page cache");
    }
}

fn finish(segment: &Segment) {
    segment.mapping.on_sealed();
    if let Err(error) =
        segment.disk.rewrite_and_truncate(&segment.name, segment.len()..segment.len())
    {
        tracing::warn!(file = segment.disk.path(&segment.name), %error, "cannot shorten a segment");
    }
    if let Err(corruption) = segment.index() {
        tracing::error!(%corruption, "cannot index a segment");
    }
}

fn remove(disk: &dyn Disk, id: FileId) {
    for name in [id.index_name(), id.name()] {
        if let Err(error) = disk.remove(&name) {
            tracing::warn!(file = disk.path(&name), %error, "cannot remove a file until the next start");
        }
    }
}

fn release(mut files: Vec<Arc<Segment>>) -> WorkResult {
    files.retain(|file| Arc::strong_count(file) > 1);
    WorkResult::StillHeld(files)
}
