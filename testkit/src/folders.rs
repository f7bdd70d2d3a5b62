//! Copies data directories, for the tests of stored formats.

use std::path::Path;

use crate::{Launcher, command};

/// Makes `to` a copy of the folder `from`.
pub fn copy_folder(from: &Path, to: &Path) {
    assert!(!to.exists() && command("cp").arg("-r").args([from, to]).status().unwrap().success());
}

/// Keeps a data directory in the new folder that `MILLRACE_GOLDEN_OUT` names.
pub fn keep_if_asked(written: &Launcher) {
    if let Some(folder) = std::env::var_os("MILLRACE_GOLDEN_OUT") {
        copy_folder(&written.data_dir(), Path::new(&folder));
    }
}
