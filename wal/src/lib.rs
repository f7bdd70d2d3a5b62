//! Millrace's log: checksummed frames in memory-mapped segments.
//!
//! A [`Log`] never blocks once it is open. It appends through a mapping and hands everything slow
//! to its caller as a [`Job`]: syncing, growing files, reading old segments, retention. The broker
//! runs jobs on helper threads; the simulator runs them in whatever order its seed picks.
//!
//! `docs/storage.md` has the byte layout.

mod continuity;
mod corrections;
mod directory;
mod disk;
mod error;
mod event;
mod files;
mod frame;
mod head;
mod index;
mod job;
mod log;
mod loose;
mod position;
mod read;
pub mod record;
mod recovery;
pub mod repair;
mod segment;
mod stretch;
mod trim;

pub use corrections::Corrections;
pub use directory::{Directory, DirectoryError};
#[cfg(feature = "testing")]
pub use disk::FaultyDisk;
pub use disk::{Disk, FileDisk, MemoryDisk};
pub use error::{Damage, OpenError};
pub use event::{ArchivedEvent, Attribute, DeadLetter, Event, Value};
#[cfg(feature = "testing")]
pub use frame::fuzz as fuzz_frame;
pub use job::{Done, Job, Lane};
pub use log::{CLOCK_TOLERANCE_MS, Config, Log, NoRoom, Outcome, Usage};
pub use loose::LooseEvent;
pub use position::{Epoch, Mark, Offset, Position};
pub use read::Query;
pub use recovery::Replayed;
pub use segment::StoredEvent;
pub use stretch::{Address, Route, Stretch};
pub use trim::Needs;

/// The version of the data format that this build writes, and the newest that it reads.
pub const FORMAT_VERSION: u8 = 1;
