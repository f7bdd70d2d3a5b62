//! The `tail` file: five numbers that are changed in memory, without a system call.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};

use memmap2::MmapOptions;

use super::{Appender, Mapping};

/// The fields of the file. Each is a little-endian `u64`, in this order.
#[derive(Clone, Copy)]
pub(crate) enum TailField {
    /// The [`TailFile::cache_id`] of the run that wrote the others.
    Cache,
    /// The end of the last complete batch.
    End,
    /// 1 once the run has stopped cleanly.
    IsFinal,
    /// Readers below this position may have seen events that were then lost.
    UncertainBelow,
    /// A random number that is drawn anew whenever events may have been lost.
    History,
}

pub(super) const FIELDS: usize = 5;
const BYTES: usize = FIELDS * 8;

pub(crate) trait TailFile: Send {
    /// Identifies the page cache that holds the file, and is never zero. Two runs have the same id
    /// only if the second can read everything that the first wrote.
    fn cache_id(&self) -> u64;
    /// Tells the file from a copy of it, also after a reboot.
    fn file_id(&self) -> u32 {
        0
    }
    /// Whether another program has put the file in place since the last run, as a restore does.
    fn is_restored(&self) -> bool {
        false
    }
    fn get(&mut self, field: TailField) -> u64;
    fn set(&mut self, field: TailField, value: u64);
    fn sync(&self) -> io::Result<()>;
}

/// A log in memory has no earlier run.
impl TailFile for [u64; FIELDS] {
    fn cache_id(&self) -> u64 {
        1
    }

    fn get(&mut self, field: TailField) -> u64 {
        self[field as usize]
    }

    fn set(&mut self, field: TailField, value: u64) {
        self[field as usize] = value;
    }

    fn sync(&self) -> io::Result<()> {
        Ok(())
    }
}

/// The mapped file. No part of it is ever published, so its bytes can be overwritten.
pub(super) struct MappedTail {
    bytes: Appender,
    cache_id: u64,
    file_id: u32,
    is_restored: bool,
}

impl MappedTail {
    /// `created` is a file that no run changes. A backup that is copied over the directory shows in that
    /// file's time of change, or else in the time of modification that it has given back to this one.
    pub(super) fn new(file: &File, created: &File) -> io::Result<Self> {
        let (metadata, created) = (file.metadata()?, created.metadata()?);
        let is_restored =
            (metadata.mtime(), metadata.mtime_nsec()) != (metadata.ctime(), metadata.ctime_nsec());
        if metadata.len() < BYTES as u64 {
            file.write_all_at(&[0; BYTES][metadata.len() as usize..], metadata.len())?;
        }
        // A reboot changes the first of these, and a copy of the directory the others.
        let boot = fs::read("/proc/sys/kernel/random/boot_id")?;
        let [seconds, nanoseconds] =
            [created.ctime(), created.ctime_nsec()].map(i64::cast_unsigned);
        let numbers = [metadata.dev(), metadata.ino(), seconds, nanoseconds];
        let numbers = numbers.map(u64::to_le_bytes);
        // A device may get another number at a reboot.
        let [boot, identity, file_id] =
            [&boot, numbers.as_flattened(), numbers[1..].as_flattened()].map(crc_fast::crc32_iscsi);
        let bytes =
            Appender::new(Mapping::of_file(MmapOptions::new().len(BYTES).map_raw(file)?, 0));
        bytes.mapping().set_backed(BYTES);
        let cache_id = (u64::from(boot) << 32 | u64::from(identity)).max(1);
        Ok(Self { bytes, cache_id, file_id, is_restored })
    }
}

impl TailFile for MappedTail {
    fn cache_id(&self) -> u64 {
        self.cache_id
    }

    fn file_id(&self) -> u32 {
        self.file_id
    }

    fn is_restored(&self) -> bool {
        self.is_restored
    }

    fn get(&mut self, field: TailField) -> u64 {
        self.bytes.write(|bytes| u64::from_le_bytes(bytes.as_chunks().0[field as usize]))
    }

    fn set(&mut self, field: TailField, value: u64) {
        self.bytes.write(|bytes| bytes.as_chunks_mut().0[field as usize] = value.to_le_bytes());
    }

    fn sync(&self) -> io::Result<()> {
        self.bytes.mapping().check().and_then(|()| self.bytes.mapping().raw().flush())
    }
}

/// If another log makes the start fail, nothing was sent to readers, so this counts as a clean
/// stop.
impl Drop for MappedTail {
    fn drop(&mut self) {
        self.set(TailField::IsFinal, 1);
    }
}
