//! Writes a log that takes the place of others, from copies of their events. Every call blocks.
//!
//! The new log begins beyond the end of all its predecessors, and inherits their epochs. To it, one
//! of their marks is therefore valid, but past retention. A reader that knows its offset in a topic
//! can go on from there, and one that knows only a position has to start over.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use super::{Config, Log};
use crate::record::{Record, kind};
use crate::recovery::Recovered;
use crate::segment::Segment;
use crate::{
    AppendError, Corruption, DeadLetter, Disk, Event, Mark, Position, StoredEvent, stored_bytes_max,
};

/// A log that is being written. It can be opened only after [`Self::finish`].
pub struct Successor(Log);

impl Successor {
    /// Begins a log on an empty disk. Its epoch is derived from `random`.
    pub fn new(disk: Arc<dyn Disk>, config: Config, random: u32, predecessors: &[&Log]) -> Self {
        let last = predecessors.iter().map(|log| log.tail.position.segment()).max().unwrap_or(0);
        // The list is cut at its front, so the newest runs of every predecessor come last.
        let epochs = predecessors.iter().flat_map(|log| log.epochs.earlier().iter().rev().zip(0..));
        let mut epochs = Vec::from_iter(epochs);
        epochs.sort_by_key(|(_, age): &(_, usize)| std::cmp::Reverse(*age));
        let recovered = Recovered {
            files: Vec::new(),
            first_uncompacted: last + 1,
            retention_floor: Position::new(last + 1, 0),
            times_ms: VecDeque::new(),
            epochs: epochs.into_iter().map(|(epoch, _)| *epoch).collect(),
            tail: Mark { position: Position::new(last, 0), ..Mark::default() },
            head: Default::default(),
            replayed_from: Position::default(),
            replayed_bytes: 0,
            time_ms: 0,
            corrections: Default::default(),
            freed_bytes: 0,
        };
        Self(Log::resume(disk, config, random, recovered))
    }

    /// Appends a copy of an event, with `dead_letter` in place of its own. The events must come in
    /// the order of their arrival.
    pub fn copy(
        &mut self,
        event: &StoredEvent,
        dead_letter: Option<DeadLetter>,
    ) -> io::Result<StoredEvent> {
        let time_ms = event.arrival_ms().max(self.0.time_ms());
        self.0
            .retry_blocking(|log| log.append_copy(&Event { time_ms, dead_letter, ..event.view() }))
    }

    /// Writes all state as a checkpoint, and syncs and closes the log.
    pub fn finish(self, state: impl IntoIterator<Item = Record>) -> io::Result<()> {
        let Self(mut log) = self;
        let start = log.retry_blocking(|log| {
            let files = log.retention.file_list(&log.segments);
            log.append_layout(files)
        })?;
        log.checkpoints.begin(start);
        for record in state {
            log.retry_blocking(|log| log.append_records(std::slice::from_ref(&record)))?;
        }
        log.end_checkpoint();
        log.sync_blocking()?;
        log.close();
        log.sync_blocking()?;
        // Without the `head` file, a start would replay the events before their state.
        if log.checkpoints.replay_start() != start {
            return Err(io::Error::other("cannot write the head file"));
        }
        log.disk.sync_folder()
    }
}

impl Log {
    /// Every event that the log held when it was opened, in order. Reading them blocks.
    pub fn stored_events(&self) -> impl Iterator<Item = Result<StoredEvent, Corruption>> {
        self.segments.sealed().iter().flat_map(events_of)
    }

    /// Appends batches of records, and waits until they are synced. This blocks.
    pub fn store_blocking<'a>(
        &mut self,
        batches: impl Iterator<Item = &'a [Record]>,
    ) -> io::Result<()> {
        for records in batches {
            self.retry_blocking(|log| log.append_records(records))?;
        }
        self.sync_blocking()
    }

    pub(crate) fn append_copy(&mut self, event: &Event<'_>) -> Result<StoredEvent, AppendError> {
        self.reserve(stored_bytes_max(event.topic.len(), event.content))?;
        Ok(self.append_event(event, false))
    }

    /// Runs the log's jobs on this thread until an append finds room.
    pub(crate) fn retry_blocking<T>(
        &mut self,
        mut append: impl FnMut(&mut Self) -> Result<T, AppendError>,
    ) -> io::Result<T> {
        loop {
            match append(self) {
                Ok(appended) => return Ok(appended),
                Err(AppendError::WouldBlock) => drop(self.run_jobs()),
                Err(AppendError::Failed) => return Err(io::Error::other("a sync failed")),
                Err(AppendError::CannotGrow(errno)) => {
                    return Err(io::Error::from_raw_os_error(errno));
                }
                Err(AppendError::DiskFull) => {
                    return Err(io::ErrorKind::StorageFull.into());
                }
            }
        }
    }

    /// Syncs and stamps all that has been appended.
    pub(crate) fn sync_blocking(&mut self) -> io::Result<()> {
        self.run_jobs();
        self.stamp();
        self.run_jobs();
        self.failure().map_or(Ok(()), |error| Err(io::Error::other(error.to_string())))
    }
}

/// Ends after the first corruption.
fn events_of(segment: &Arc<Segment>) -> impl Iterator<Item = Result<StoredEvent, Corruption>> {
    let mut next = 0;
    std::iter::from_fn(move || {
        while next < segment.len() {
            let at = std::mem::replace(&mut next, segment.len());
            let frame = match segment.frame(at) {
                Ok(frame) => frame,
                Err(error) => return Some(Err(segment.corruption(at, error.problem()))),
            };
            next = at + frame.bytes().len();
            if kind::is_event(frame.header().kind) {
                return Some(segment.event(at));
            }
        }
        None
    })
}
