//! Every operation that a log needs from the operating system, behind one trait, so that it can
//! also run in memory or on a simulated disk that loses power.

#[cfg(feature = "testing")]
mod faulty;
mod file;
mod mapping;
mod memory;
mod sigbus;
mod tail;

use std::io;
use std::ops::Range;

#[cfg(feature = "testing")]
pub use faulty::FaultyDisk;
pub use file::FileDisk;
pub(crate) use mapping::{Appender, Mapping};
pub use memory::MemoryDisk;
pub(crate) use tail::{TailField, TailFile};

/// The folder of one log. Any method may block. Its result is durable when it returns, except
/// where it says otherwise.
///
/// The methods use private types, so only this crate can implement the trait.
#[expect(private_interfaces, reason = "only this crate may hand out mappings")]
pub trait Disk: Send + Sync {
    /// The path of a file, for use in messages.
    fn path(&self, name: &str) -> String;

    /// Files grow in multiples of this.
    fn page_bytes(&self) -> usize {
        mapping::system_page_bytes()
    }

    /// The names of all files.
    fn list(&self) -> io::Result<Vec<String>>;

    /// Maps the whole of an existing file.
    fn open(&self, name: &str) -> io::Result<Mapping>;

    /// Creates an empty file, replacing any of that name, and maps it so that it can grow to
    /// `capacity`.
    fn create(&self, name: &str, capacity: usize) -> io::Result<Mapping>;

    /// Fails as a full disk does if allocating `bytes` would leave too little free for writes to
    /// the space that the logs have already allocated.
    fn check_margin(&self, _bytes: usize) -> io::Result<()> {
        Ok(())
    }

    /// Extends a created file over `range`, so that writing there does not wait, and can fail only
    /// on copy-on-write storage. Not durable.
    fn grow(&self, name: &str, mapping: &Mapping, range: Range<usize>) -> io::Result<()>;

    /// Syncs `range` of a created file.
    fn sync(&self, name: &str, mapping: &Mapping, range: Range<usize>) -> io::Result<()>;

    /// Drops a synced file from the page cache. Its mapping then reads it from the disk.
    fn evict(&self, _name: &str, _mapping: &Mapping) -> io::Result<()> {
        Ok(())
    }

    /// Writes the range `rewrite` of a file again, truncates the file at its end, and syncs. After
    /// a failed sync Linux marks pages as clean that never reached the disk, so syncing alone would
    /// not do.
    fn rewrite_and_truncate(&self, name: &str, rewrite: Range<usize>) -> io::Result<()>;

    /// Replaces the content of a small file in place, so that an existing one needs no new space.
    fn overwrite(&self, name: &str, bytes: &[u8]) -> io::Result<()>;

    /// Writes a file, replacing any of that name. Not durable.
    fn write_unsynced(&self, name: &str, bytes: &[u8]) -> io::Result<()>;

    /// Opens the `tail` file, or makes one of zeros.
    fn tail_file(&self) -> io::Result<Box<dyn TailFile>>;

    /// Removes a file, if it is there.
    fn remove(&self, name: &str) -> io::Result<()>;

    /// Syncs the folder's entries.
    fn sync_folder(&self) -> io::Result<()>;
}
