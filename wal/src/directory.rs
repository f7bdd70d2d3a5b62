//! A data directory: its lock, its manifest, and a folder for each log.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use crate::{FORMAT_VERSION, FileDisk};

const LOCK: &str = "lock";
const MANIFEST: &str = "manifest";
/// Names the backend that the logs mirror. Without this file, the logs are the primary copy.
const BACKEND: &str = "backend";

/// The hash that places a topic in a log. Changing it would strand every stored topic.
const PLACEMENT: &str = "xxh3-64";

/// Why a data directory cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum DirectoryError {
    /// Another process holds the lock.
    #[error("{} is in use by process {holder}", path.display())]
    Locked {
        /// The directory.
        path: PathBuf,
        /// The id of that process.
        holder: String,
    },
    /// A later release wrote it.
    #[error("{} is in format version {version}, but this build reads up to {FORMAT_VERSION}; run a newer Millrace", path.display())]
    NewerFormat {
        /// The manifest.
        path: PathBuf,
        /// The version found there.
        version: u32,
    },
    /// The manifest or a log's folder is damaged or missing.
    #[error("{} is {problem}; nothing was changed, and `millrace wal salvage` repairs it", path.display())]
    Corrupt {
        /// The manifest or the folder.
        path: PathBuf,
        /// `"damaged"` or `"missing"`.
        problem: &'static str,
    },
    /// It was used with another storage type.
    #[error("{} was used with {used}, and cannot be with {configured}; choose another directory", path.display())]
    OtherStorage {
        /// The directory.
        path: PathBuf,
        /// The storage type that it was used with.
        used: String,
        /// The storage type that the settings ask for.
        configured: String,
    },
    /// There is no data directory there.
    #[error("{} is not a Millrace data directory", .0.display())]
    Absent(PathBuf),
    /// An I/O operation failed.
    #[error("cannot use {}: {cause}", path.display())]
    Io {
        /// The file or folder.
        path: PathBuf,
        /// The operating system's error.
        cause: io::Error,
    },
}

fn io_error(path: &Path) -> impl FnOnce(io::Error) -> DirectoryError {
    move |cause| DirectoryError::Io { path: path.to_owned(), cause }
}

/// A data directory, which stays locked for this process until the value is dropped.
#[derive(Debug)]
pub struct Directory {
    path: PathBuf,
    logs: usize,
    _lock: File,
}

impl Directory {
    /// Opens a data directory, or makes one with `logs` logs.
    pub fn open(path: &Path, logs: usize) -> Result<Self, DirectoryError> {
        fs::create_dir_all(path).map_err(io_error(path))?;
        let mut directory = Self::lock(path)?;
        if directory.is_blank()? {
            directory.write_manifest(logs)?;
        }
        directory.logs = directory.read_manifest()?;
        Ok(directory)
    }

    /// Locks an existing directory without trusting its manifest, and counts the logs by their folders.
    pub(crate) fn open_for_repair(path: &Path) -> Result<Self, DirectoryError> {
        if !path.join(MANIFEST).exists() && !path.join(folder_name(0)).exists() {
            return Err(DirectoryError::Absent(path.to_owned()));
        }
        let mut directory = Self::lock(path)?;
        directory.logs = directory.logs.max(directory.manifest_logs().unwrap_or(0));
        Ok(directory)
    }

    /// Binds an unused directory to a backend, or to none. A used directory must already be bound
    /// to the same.
    pub fn bind_backend(&self, backend: Option<&str>) -> Result<(), DirectoryError> {
        let path = self.path.join(BACKEND);
        let bind_backend = || {
            let used = path.try_exists()?.then(|| fs::read_to_string(&path)).transpose()?;
            let used = used.map(|text| text.trim().to_owned());
            match backend {
                _ if used.as_deref() == backend => return Ok(None),
                _ if self.is_used() => return Ok(Some(used)),
                Some(backend) => fs::write(&path, format!("{backend}\n"))
                    .and_then(|()| File::open(&path)?.sync_all())?,
                None => fs::remove_file(&path)?,
            }
            self.sync_folder().map(|()| None)
        };
        let Some(used) = bind_backend().map_err(io_error(&path))? else { return Ok(()) };
        let describe = |backend: Option<&str>| format!("storage type {}", backend.unwrap_or("wal"));
        Err(DirectoryError::OtherStorage {
            path: self.path.clone(),
            used: describe(used.as_deref()),
            configured: describe(backend),
        })
    }

    /// The number of logs, which is fixed when the directory is created.
    pub fn logs(&self) -> usize {
        self.logs
    }

    /// The files of one log.
    pub fn disk(&self, log: usize) -> FileDisk {
        FileDisk::new(self.folder(log))
    }

    pub(crate) fn folder(&self, log: usize) -> PathBuf {
        self.path.join(folder_name(log))
    }

    fn lock(path: &Path) -> Result<Self, DirectoryError> {
        let name = path.join(LOCK);
        let mut lock =
            File::options().append(true).create(true).open(&name).map_err(io_error(&name))?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::Error(cause)) => return Err(io_error(&name)(cause)),
            Err(TryLockError::WouldBlock) => {
                let holder = fs::read_to_string(&name).unwrap_or_default().trim().to_owned();
                return Err(DirectoryError::Locked { path: path.to_owned(), holder });
            }
        }
        // The id only improves the next process's error message, so a full disk is not an error
        // here.
        let _ = lock.set_len(0).and_then(|()| writeln!(lock, "{}", std::process::id()));

        let entries = fs::read_dir(path).map_err(io_error(path))?.flatten();
        let numbers = entries
            .filter_map(|entry| entry.file_name().to_str()?.strip_prefix("log-")?.parse().ok());
        let logs = numbers.max().map_or(0, |last: u16| usize::from(last) + 1);
        Ok(Self { path: path.to_owned(), logs, _lock: lock })
    }

    /// Whether nothing was ever stored here. A kill during creation leaves empty folders.
    fn is_blank(&self) -> Result<bool, DirectoryError> {
        let manifest = self.path.join(MANIFEST);
        Ok(!manifest.try_exists().map_err(io_error(&manifest))? && !self.is_used())
    }

    fn is_used(&self) -> bool {
        (0..self.logs)
            .any(|log| fs::read_dir(self.folder(log)).is_ok_and(|mut files| files.next().is_some()))
    }

    /// Creates the logs' folders first, since a manifest promises that they exist.
    pub(crate) fn write_manifest(&self, logs: usize) -> Result<(), DirectoryError> {
        let (staged, manifest) = (self.path.join("manifest.new"), self.path.join(MANIFEST));
        let write = || {
            (0..logs).try_for_each(|log| fs::create_dir_all(self.folder(log)))?;
            fs::write(&staged, manifest_text(logs))?;
            File::open(&staged)?.sync_all()?;
            self.sync_folder()?;
            fs::rename(&staged, &manifest)?;
            // The directory may be new too, and so may those above it.
            let path = self.path.canonicalize()?;
            for ancestor in path.ancestors().filter_map(|folder| File::open(folder).ok()).skip(1) {
                // Some belong to other file systems, which need not support this.
                let _ = ancestor.sync_all();
            }
            self.sync_folder()
        };
        write().map_err(io_error(&manifest))
    }

    pub(crate) fn sync_folder(&self) -> io::Result<()> {
        File::open(&self.path)?.sync_all()
    }

    /// Returns the number of logs, after checking that each one's folder exists.
    pub(crate) fn read_manifest(&self) -> Result<usize, DirectoryError> {
        let logs = self.manifest_logs()?;
        match (0..logs).map(|log| self.folder(log)).find(|folder| !folder.is_dir()) {
            Some(path) => Err(DirectoryError::Corrupt { path, problem: "missing" }),
            None => Ok(logs),
        }
    }

    fn manifest_logs(&self) -> Result<usize, DirectoryError> {
        let path = self.path.join(MANIFEST);
        let text = match fs::read(&path) {
            Ok(bytes) => String::from_utf8_lossy(&bytes).into_owned(),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return Err(DirectoryError::Corrupt { path, problem: "missing" });
            }
            Err(cause) => return Err(DirectoryError::Io { path, cause }),
        };
        let number =
            |key| text.lines().find_map(|line| line.strip_prefix(key)?.parse::<u32>().ok());
        match (number("format="), number("logs=")) {
            (Some(version), _) if version > FORMAT_VERSION.into() => {
                Err(DirectoryError::NewerFormat { path, version })
            }
            (_, Some(logs @ 1..)) if text == manifest_text(logs as usize) => Ok(logs as usize),
            _ => Err(DirectoryError::Corrupt { path, problem: "damaged" }),
        }
    }
}

fn folder_name(log: usize) -> String {
    format!("log-{log:04}")
}

fn manifest_text(logs: usize) -> String {
    let fields = format!("format={FORMAT_VERSION}\nlogs={logs}\nplacement={PLACEMENT}\n");
    format!("{fields}crc32c={:08x}\n", crc32c::crc32c(fields.as_bytes()))
}
