//! Why a log cannot be opened, read or appended to.

use std::io;

use crate::FORMAT_VERSION;

/// Corruption: bytes that were once synced no longer read back as they were written.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{file} is damaged at byte {at}: {problem}")]
pub struct Corruption {
    /// The path of the file.
    pub file: String,
    /// The byte of the file at which the corruption starts.
    pub at: usize,
    /// What was found there.
    pub problem: &'static str,
}

/// Why a log cannot be opened. Unless it is `Io`, nothing on disk was changed.
#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    /// Synced data is corrupt or missing.
    #[error(
        "{0}; `millrace wal verify` lists all damage, and `millrace wal salvage` keeps what is whole"
    )]
    Corrupt(Corruption),
    /// A later release wrote the log.
    #[error(
        "{file} is in format version {version}, but this build reads up to {FORMAT_VERSION}; run a newer Millrace"
    )]
    NewerFormat {
        /// The path of the file.
        file: String,
        /// The version found there.
        version: u8,
    },
    /// An I/O operation failed.
    #[error("cannot use {file}: {cause}")]
    Io {
        /// The path of the file.
        file: String,
        /// The operating system's error.
        cause: io::Error,
    },
}

/// Why an append cannot happen now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AppendError {
    /// Space is being allocated, or syncs or retention are behind. Retry after a compaction, or the next
    /// [`JobOutcome::Allocated`](crate::JobOutcome::Allocated) or [`JobOutcome::Synced`](crate::JobOutcome::Synced).
    WouldBlock,
    /// The disk has no more space, or a quota or limit allows no more.
    DiskFull,
    /// The log cannot grow for another reason, which this `errno` gives.
    CannotGrow(i32),
    /// The log has stopped: see [`Log::failure`](crate::Log::failure).
    Failed,
}

impl AppendError {
    pub(crate) fn from_io(error: &io::Error) -> Self {
        use io::ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};
        match error.kind() {
            StorageFull | QuotaExceeded | FileTooLarge => Self::DiskFull,
            _ => Self::CannotGrow(error.raw_os_error().unwrap_or(libc::EIO)),
        }
    }
}

impl From<Corruption> for OpenError {
    fn from(corruption: Corruption) -> Self {
        Self::Corrupt(corruption)
    }
}

impl OpenError {
    pub(crate) fn io(disk: &dyn crate::Disk, name: &str) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { file: disk.path(name), cause }
    }
}
