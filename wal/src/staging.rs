//! Replaces the files of several logs at once, so that a kill at any point leaves all of them old or
//! all of them new.
//!
//! The new files are written into a folder inside each log's own, which keeps them on that log's file
//! system. They count from the moment that the marker file exists. Each later step can be repeated,
//! and whoever next locks the directory finishes them.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

/// Exists from the commit until every log has its new files.
const MARKER: &str = "moving";
/// Holds a log's new files while the old ones are still there.
const STAGED: &str = "staged";
/// The same folder, once the old files are gone.
const READY: &str = "ready";

/// Makes an empty folder for the new files of the log in `folder`.
pub(crate) fn stage(folder: &Path) -> io::Result<PathBuf> {
    let staged = folder.join(STAGED);
    fs::create_dir(&staged)?;
    sync(folder)?;
    Ok(staged)
}

/// Makes all staged files count. They must be synced, and [`settle`] must follow.
pub(crate) fn commit(directory: &Path) -> io::Result<()> {
    File::create(directory.join(MARKER))?;
    sync(directory)
}

/// Puts the staged files in place if they were committed, and otherwise removes them.
pub(crate) fn settle(directory: &Path, folders: impl Iterator<Item = PathBuf>) -> io::Result<()> {
    let marker = directory.join(MARKER);
    let is_committed = marker.try_exists()?;
    if is_committed {
        // The process that made the marker may have died before its sync.
        sync(directory)?;
    }
    for folder in folders.filter(|folder| folder.is_dir()) {
        if is_committed {
            replace_files(&folder)?;
        } else if folder.join(STAGED).try_exists()? {
            fs::remove_dir_all(folder.join(STAGED))?;
            sync(&folder)?;
        }
    }
    if is_committed {
        fs::remove_file(marker)?;
        sync(directory)?;
    }
    Ok(())
}

fn replace_files(folder: &Path) -> io::Result<()> {
    let (staged, ready) = (folder.join(STAGED), folder.join(READY));
    if staged.try_exists()? {
        for entry in fs::read_dir(folder)? {
            let path = entry?.path();
            if path.is_file() {
                fs::remove_file(path)?;
            }
        }
        sync(folder)?;
        fs::rename(&staged, &ready)?;
    }
    if ready.try_exists()? {
        sync(folder)?;
        for entry in fs::read_dir(&ready)? {
            let entry = entry?;
            fs::rename(entry.path(), folder.join(entry.file_name()))?;
        }
        sync(folder)?;
        fs::remove_dir(ready)?;
    }
    sync(folder)
}

pub(crate) fn sync(folder: &Path) -> io::Result<()> {
    File::open(folder)?.sync_all()
}
