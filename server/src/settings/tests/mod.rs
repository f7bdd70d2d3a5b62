//! Tests of the settings, all through `load`, as an operator would use them.

mod backend;
mod cluster;
mod docs;
mod lint;
mod references;
mod sources;
mod values;
mod warnings;

use super::{LoadedSettings, Settings, SettingsError, load};

/// Loads from all three sources. The file is written to a temporary directory.
fn load_all(
    defines: &[&str],
    env: &[(&str, &str)],
    file: &str,
) -> Result<LoadedSettings, SettingsError> {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("test.properties");
    std::fs::write(&path, file).unwrap();
    let defines: Vec<_> = defines.iter().map(ToString::to_string).collect();
    load(
        Some(&path),
        &defines,
        env.iter().map(|&(name, value)| (name.into(), value.into())).collect(),
    )
}

fn define(assignment: &str) -> Result<LoadedSettings, SettingsError> {
    load(None, &[assignment.to_owned()], [].into())
}

fn defaults() -> Settings {
    load(None, &[], [].into()).unwrap().settings
}

#[track_caller]
fn settings_with(assignment: &str) -> Settings {
    let loaded = define(assignment).unwrap();
    assert!(loaded.warnings.is_empty(), "{:?}", loaded.warnings);
    loaded.settings
}

#[track_caller]
fn error_for(assignment: &str) -> String {
    define(assignment).expect_err(assignment).to_string()
}
