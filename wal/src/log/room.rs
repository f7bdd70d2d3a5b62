//! Keeps room ahead of the tail, and moves on to the next segment.
//!
//! Events may not use the last of the room. That reserve lets acks and retention go on being
//! recorded when the disk is full.

use std::io;
use std::sync::Arc;

use super::{Config, Log};
use crate::disk::PAGE_BYTES;
use crate::files::FileId;
use crate::job::Work;
use crate::record::{self, Begin, kind};
use crate::segment::{Segment, Writer};
use crate::{Job, frame};

const BEGIN_BYTES: usize = frame::bytes_for(size_of::<record::ArchivedBegin>());

/// Where answers do not wait for the sync, this is what slows publishers to the disk's pace.
const UNSYNCED_SEGMENTS_MAX: u32 = 3;

/// Why an append cannot happen now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NoRoom {
    /// Try again after the next [`Outcome::Room`](super::Outcome::Room) or `Synced`.
    Wait,
    /// The disk would not give more.
    DiskFull,
    /// Events that are still needed fill the retention budget.
    BudgetFull,
    /// See [`Log::failure`].
    Failed,
}

pub(super) struct Room {
    /// How much room to keep for events.
    ahead: usize,
    reserve: usize,
    /// The next segment, made before it is needed.
    spare: Option<Writer>,
    /// The largest append that is waiting.
    wanted: usize,
    /// The segment that a job is making room in.
    growing: Option<FileId>,
    supply: Supply,
    /// Retention wants the newest segment sealed, however short it is.
    pub(super) roll_wanted: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Supply {
    Ample,
    Refused,
    /// Refused the last time, and due for another try.
    Retrying,
}

impl Room {
    pub(super) fn new(config: &Config) -> Self {
        let share = (config.segment_bytes / 16).next_multiple_of(PAGE_BYTES);
        Self {
            ahead: share.min(2 << 20),
            reserve: share.min(1 << 20),
            spare: None,
            wanted: 0,
            growing: None,
            supply: Supply::Ample,
            roll_wanted: false,
        }
    }

    pub(super) fn is_growing(&self, segment: &Segment) -> bool {
        self.growing == Some(segment.id)
    }

    pub(super) fn retry(&mut self) {
        if self.supply == Supply::Refused {
            self.supply = Supply::Retrying;
        }
    }
}

impl Log {
    /// Grants room for a batch of events that takes at most `bytes`.
    pub fn reserve(&mut self, bytes: usize) -> Result<(), NoRoom> {
        if self.config.usage.is_full() {
            return Err(NoRoom::BudgetFull);
        }
        self.reserve_in_exchange(bytes)
    }

    /// Grants room for events that let older ones go, which a full budget must not prevent.
    pub fn reserve_in_exchange(&mut self, bytes: usize) -> Result<(), NoRoom> {
        let unsynced_segments = self.tail.position.segment() - self.synced.segment();
        if unsynced_segments > UNSYNCED_SEGMENTS_MAX && self.failure.is_none() {
            return Err(NoRoom::Wait);
        }
        self.find_room(bytes, self.room.reserve)
    }

    /// Whether the disk refused the last request for room.
    pub fn is_disk_full(&self) -> bool {
        self.room.supply != Supply::Ample
    }

    /// Grants room for records, out of the reserve if need be.
    pub fn claim(&mut self, bytes: usize) -> Result<(), NoRoom> {
        self.find_room(bytes, 0)
    }

    fn find_room(&mut self, bytes: usize, held_back: usize) -> Result<(), NoRoom> {
        if self.failure.is_some() {
            return Err(NoRoom::Failed);
        }
        assert!(bytes <= self.config.batch_bytes_max, "the user bounds its batches");
        let needed = bytes + held_back;
        if self.is_newest_full() {
            self.roll_if_ready(needed);
        }
        let may_overrun = held_back == 0;
        if self.newest.as_ref().is_some_and(|writer| writer.room() >= needed)
            && (may_overrun || !self.is_newest_full())
        {
            return Ok(());
        }
        if self.is_disk_full() {
            return Err(NoRoom::DiskFull);
        }
        self.room.wanted = self.room.wanted.max(bytes);
        Err(NoRoom::Wait)
    }

    fn is_newest_full(&self) -> bool {
        self.newest.as_ref().is_none_or(|writer| writer.len() >= self.config.segment_bytes)
    }

    pub(super) fn roll_if_ready(&mut self, needed: usize) {
        let is_ready = |spare: &mut Writer| spare.room() >= BEGIN_BYTES + needed;
        let Some(spare) = self.room.spare.take_if(is_ready) else { return };
        if let Some(full) = self.newest.replace(spare) {
            let segment = full.seal();
            self.queue_sync(Arc::clone(&segment));
            self.unfinished.push_back(Arc::clone(&segment));
            Arc::make_mut(&mut self.sealed).push(segment);
            self.retention.note_sealed(self.time_ms);
        }
        self.room.roll_wanted = false;
        let begin = Begin { previous_end: self.tail.position.0, time_ms: self.time_ms };
        self.append(kind::BEGIN, &record::encode(&begin), false);
    }

    pub(super) fn plan_room(&mut self) {
        if self.room.growing.is_some() || self.room.supply == Supply::Refused {
            return;
        }
        let Room { ahead, reserve, wanted, .. } = self.room;
        let segment_bytes = self.config.segment_bytes;
        let filling = self.newest.as_ref().filter(|writer| writer.len() < segment_bytes);
        // Topping up at half spares a job for every few pages.
        let top_up = |writer: &Writer, lead: usize| {
            let least = reserve + wanted.max(lead.min(ahead / 2));
            let to = (writer.len() + reserve + wanted.max(lead) + BEGIN_BYTES)
                .next_multiple_of(PAGE_BYTES);
            let (segment, step) = (Arc::clone(writer.segment()), reserve.min(256 << 10));
            (writer.room() < least + BEGIN_BYTES)
                .then_some((segment.id, Work::Grow { segment, to, step }))
        };
        let needs_spare = match &self.newest {
            Some(writer) => self.room.roll_wanted || writer.len() + ahead >= segment_bytes,
            // A log that was never used gets no segment until it is.
            None => wanted > 0 || !self.sealed.is_empty(),
        };
        let plan = filling
            .and_then(|writer| top_up(writer, ahead.min(segment_bytes - writer.len())))
            .or_else(|| match &self.room.spare {
                _ if !needs_spare => None,
                Some(spare) => top_up(spare, ahead),
                None => {
                    let id = FileId::whole(self.tail.position.segment() + 1);
                    let slack = 2 * (ahead + reserve + PAGE_BYTES);
                    let capacity = segment_bytes + self.config.batch_bytes_max + slack;
                    Some((id, Work::Create { disk: Arc::clone(&self.disk), id, capacity }))
                }
            });
        match plan {
            Some((id, work)) => {
                self.room.growing = Some(id);
                self.jobs.push_back(Job(work));
            }
            // The usual room is there, so whatever was refused is worth asking for again.
            None => self.room.supply = Supply::Ample,
        }
    }

    pub(super) fn on_created(&mut self, result: io::Result<Box<Writer>>) {
        match result {
            Ok(spare) => {
                self.room.growing = None;
                self.room.spare = Some(*spare);
            }
            Err(error) => self.on_grown(Err(error)),
        }
    }

    pub(super) fn on_grown(&mut self, result: io::Result<()>) {
        self.room.growing = None;
        // Whoever still waits will say so again.
        self.room.wanted = 0;
        let log = || self.disk.path("");
        self.room.supply = match (result, self.room.supply) {
            (Ok(()), Supply::Ample) => Supply::Ample,
            (Ok(()), _) => {
                tracing::info!(log = log(), "the disk has room again");
                Supply::Ample
            }
            (Err(error), Supply::Ample) => {
                tracing::error!(log = log(), %error, "cannot grow the log; publishes are refused until there is space");
                Supply::Refused
            }
            (Err(_), _) => Supply::Refused,
        };
    }
}
