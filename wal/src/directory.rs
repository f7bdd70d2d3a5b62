//! A data directory: its lock, its manifest, and a folder for each log.
//!
//! The logs come in sets of equal size. The first set is in the directory itself, and each further
//! one has a folder.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use crate::manifest::{Manifest, ManifestError, SetOwner};
use crate::{FORMAT_VERSION, FileDisk, staging};

const LOCK: &str = "lock";
const MANIFEST: &str = "manifest";
/// Names the backend that the logs mirror. Without this file, the logs are the primary copy.
const BACKEND: &str = "backend";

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
    manifest: Manifest,
    _lock: File,
}

impl Directory {
    /// Opens a data directory, or makes one with `logs` logs.
    pub fn open(path: &Path, logs: usize) -> Result<Self, DirectoryError> {
        fs::create_dir_all(path).map_err(io_error(path))?;
        let mut directory = Self::lock(path)?;
        if directory.is_blank()? {
            directory.write_manifest(Manifest::new(logs, BTreeMap::new()))?;
        }
        directory.manifest = directory.read_manifest()?;
        directory.settle_staged()?;
        directory.upgrade()?;
        Ok(directory)
    }

    /// Keeps older builds out of the directory, before anything is written that they cannot read.
    fn upgrade(&mut self) -> Result<(), DirectoryError> {
        let current = Manifest::new(self.manifest.logs, self.manifest.sets.clone());
        if current == self.manifest { Ok(()) } else { self.write_manifest(current) }
    }

    /// Locks an existing directory without trusting its manifest, and counts the logs by their folders.
    pub(crate) fn open_for_repair(path: &Path) -> Result<Self, DirectoryError> {
        if !path.join(MANIFEST).exists() && !path.join(folder_name(0)).exists() {
            return Err(DirectoryError::Absent(path.to_owned()));
        }
        let mut directory = Self::lock(path)?;
        match directory.parse_manifest() {
            Ok(found) => {
                directory.manifest = Manifest { logs: found.logs.max(directory.logs()), ..found };
            }
            Err(error @ DirectoryError::NewerFormat { .. }) => return Err(error),
            Err(_) => {}
        }
        // Halfway through a move, the logs would look damaged.
        directory.settle_staged()?;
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

    /// The number of logs in each set, which is fixed when the directory is created.
    pub fn logs(&self) -> usize {
        self.manifest.logs
    }

    /// The sets after the first, by their numbers. Set `k` has the logs from `k * logs()` on.
    pub fn sets(&self) -> &BTreeMap<u16, SetOwner> {
        &self.manifest.sets
    }

    /// Adds a set of empty logs, under a number that no set has.
    pub fn add_set(&mut self, number: u16, owner: SetOwner) -> Result<(), DirectoryError> {
        let mut manifest = self.manifest.clone();
        manifest.sets.insert(number, owner);
        self.write_manifest(manifest)
    }

    /// Removes a set with all that its logs hold. None of them may be open.
    pub fn remove_set(&mut self, number: u16) -> Result<(), DirectoryError> {
        let logs = self.manifest.logs_of(number);
        // The files go first, so that a kill cannot leave any for a later set of this number.
        logs.clone().try_for_each(|log| self.stage(log).map(drop))?;
        self.commit_staged()?;
        let mut manifest = self.manifest.clone();
        manifest.sets.remove(&number);
        self.write_manifest(manifest)?;
        for folder in logs.map(|log| self.folder(log)).chain([self.set_folder(number.into())]) {
            // A mount point stays, and so does a folder with the originals of a salvage.
            let _ = fs::remove_dir(folder);
        }
        Ok(())
    }

    /// The files of one log.
    pub fn disk(&self, log: usize) -> FileDisk {
        FileDisk::new(self.folder(log))
    }

    /// An empty place for the files that are to replace those of a log.
    pub fn stage(&self, log: usize) -> Result<FileDisk, DirectoryError> {
        let folder = self.folder(log);
        staging::stage(&folder).map(FileDisk::new).map_err(io_error(&folder))
    }

    /// Replaces the files of all staged logs, atomically even across a kill. The new files must be
    /// synced, and the old ones no longer written to.
    pub fn commit_staged(&self) -> Result<(), DirectoryError> {
        staging::commit(&self.path).map_err(io_error(&self.path))?;
        self.settle_staged()
    }

    /// Finishes a commit that was interrupted, or else removes what has been staged.
    pub fn settle_staged(&self) -> Result<(), DirectoryError> {
        let folders = self.manifest.all_logs().map(|log| self.folder(log));
        staging::settle(&self.path, folders).map_err(io_error(&self.path))
    }

    pub(crate) fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    pub(crate) fn folder(&self, log: usize) -> PathBuf {
        self.set_folder(log / self.logs()).join(folder_name(log % self.logs()))
    }

    fn set_folder(&self, set: usize) -> PathBuf {
        if set == 0 { self.path.clone() } else { self.path.join(format!("set-{set:02}")) }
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

        let entries = Vec::from_iter(fs::read_dir(path).map_err(io_error(path))?.flatten());
        let numbers = |prefix: &'static str| {
            entries.iter().filter_map(move |entry| {
                entry.file_name().to_str()?.strip_prefix(prefix)?.parse::<u16>().ok()
            })
        };
        let logs = numbers("log-").max().map_or(1, |last| usize::from(last) + 1);
        let sets = numbers("set-").filter(|set| *set > 0).map(|set| (set, SetOwner::default()));
        let manifest = Manifest::new(logs, sets.collect());
        Ok(Self { path: path.to_owned(), manifest, _lock: lock })
    }

    /// Whether nothing was ever stored here. A kill during creation leaves empty folders.
    fn is_blank(&self) -> Result<bool, DirectoryError> {
        let manifest = self.path.join(MANIFEST);
        Ok(!manifest.try_exists().map_err(io_error(&manifest))? && !self.is_used())
    }

    fn is_used(&self) -> bool {
        self.manifest
            .all_logs()
            .any(|log| fs::read_dir(self.folder(log)).is_ok_and(|mut files| files.next().is_some()))
    }

    /// Creates the logs' folders first, since a manifest promises that they exist.
    pub(crate) fn write_manifest(&mut self, new: Manifest) -> Result<(), DirectoryError> {
        let old = std::mem::replace(&mut self.manifest, new);
        let (staged, manifest) = (self.path.join("manifest.new"), self.path.join(MANIFEST));
        let write = || {
            self.manifest.all_logs().try_for_each(|log| fs::create_dir_all(self.folder(log)))?;
            for set in self.sets().keys() {
                staging::sync(&self.set_folder((*set).into()))?;
            }
            fs::write(&staged, self.manifest.text())?;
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
        write().map_err(io_error(&manifest)).inspect_err(|_| self.manifest = old)
    }

    pub(crate) fn sync_folder(&self) -> io::Result<()> {
        staging::sync(&self.path)
    }

    /// Returns the manifest, after checking that each log's folder exists.
    pub(crate) fn read_manifest(&self) -> Result<Manifest, DirectoryError> {
        let manifest = self.parse_manifest()?;
        let sets = [0].into_iter().chain(manifest.sets.keys().copied());
        let missing = sets
            .flat_map(|set| (0..manifest.logs).map(move |index| (set, index)))
            .map(|(set, index)| self.set_folder(set.into()).join(folder_name(index)))
            .find(|folder| !folder.is_dir());
        match missing {
            Some(path) => Err(DirectoryError::Corrupt { path, problem: "missing" }),
            None => Ok(manifest),
        }
    }

    fn parse_manifest(&self) -> Result<Manifest, DirectoryError> {
        let path = self.path.join(MANIFEST);
        let text = match fs::read(&path) {
            Ok(bytes) => String::from_utf8_lossy(&bytes).into_owned(),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return Err(DirectoryError::Corrupt { path, problem: "missing" });
            }
            Err(cause) => return Err(DirectoryError::Io { path, cause }),
        };
        Manifest::parse(&text).map_err(|error| match error {
            ManifestError::NewerFormat(version) => DirectoryError::NewerFormat { path, version },
            ManifestError::Damaged => DirectoryError::Corrupt { path, problem: "damaged" },
        })
    }
}

fn folder_name(index: usize) -> String {
    format!("log-{index:04}")
}
