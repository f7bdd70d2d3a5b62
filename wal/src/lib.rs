//! Millrace's log: checksummed frames in memory-mapped segments.
//!
//! A [`Log`] never blocks once it is open. It appends through a mapping and hands everything slow
//! to its caller as a [`Job`]: syncing, growing files, reading old segments, retention. The broker
//! runs jobs on helper threads; the simulator runs them in whatever order its seed picks.
//!
//! Three terms recur:
//!
//! - A *frame* is one stored event or record, with its header.
//! - A *stamp* is the synced position that each frame's header carries. Recovery uses stamps to
//!   tell corruption from a torn tail.
//! - A *run* of a log lasts from one start to the next, and has its own [`Epoch`].
//!
//! `docs/storage.md` has the byte layout.

mod budget;
mod compaction;
mod corrections;
mod detached;
mod directory;
mod disk;
mod error;
mod event;
mod event_frames;
mod fair_share;
mod file_id;
mod frame;
mod head;
mod index;
mod job;
mod log;
mod manifest;
mod position;
mod read;
pub mod record;
mod recovery;
pub mod repair;
mod scan;
mod segment;
mod staging;
mod tail_tracker;

pub use budget::SizeBudget;
pub use compaction::{CompactionReport, RetainSet};
pub use corrections::ClockCorrections;
pub use detached::DetachedEvent;
pub use directory::{Directory, DirectoryError};
#[cfg(feature = "testing")]
pub use disk::FaultyDisk;
pub use disk::{Disk, FileDisk, MemoryDisk};
pub use error::{AppendError, Corruption, OpenError};
pub use event::{DeadLetter, Event, EventFlags, Merge};
pub use event_frames::{EVENT_OVERHEAD_MAX, stored_bytes_max};
pub use fair_share::{SharedSizes, Sizes};
#[cfg(feature = "testing")]
pub use frame::fuzz as fuzz_frame;
pub use job::{Job, JobOutcome, JobQueue, JobResult};
pub use log::{CLOCK_TOLERANCE_MS, Config, Log, Successor};
pub use manifest::SetOwner;
pub use millrace_event::{EventRef, Value};
pub use position::{Epoch, Mark, Offset, Position};
pub use read::ReadRequest;
pub use recovery::Replayed;
pub use scan::{EventAddress, ScanRequest, ScanResult};
pub use segment::StoredEvent;

/// The version of the data format that this build writes, and the newest that it reads.
pub const FORMAT_VERSION: u8 = 2;
