//! What can be wrong with a log on disk.

use std::io;

use crate::FORMAT_VERSION;

/// Bytes that were once synced no longer read back as they were written.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{file} is damaged at byte {at}: {problem}")]
pub struct Damage {
    /// The path of the file.
    pub file: String,
    /// Where in it the damage starts.
    pub at: usize,
    /// What was found there.
    pub problem: &'static str,
}

/// Why a log cannot be opened. Unless it is `Io`, nothing on disk was changed.
#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    /// Synced data is damaged or missing.
    #[error(
        "{0}; `millrace wal verify` lists all damage, and `millrace wal salvage` keeps what is whole"
    )]
    Damaged(Damage),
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
    /// The operating system refused.
    #[error("cannot use {file}: {cause}")]
    Io {
        /// The path of the file.
        file: String,
        /// Its answer.
        cause: io::Error,
    },
}

impl From<Damage> for OpenError {
    fn from(damage: Damage) -> Self {
        Self::Damaged(damage)
    }
}

impl OpenError {
    pub(crate) fn io(disk: &dyn crate::Disk, name: &str) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { file: disk.path(name), cause }
    }
}
