//! Why the settings cannot be used. No error contains a secret.

use std::io;
use std::path::PathBuf;

use java_properties::PropertiesError;

use super::Origin;

/// An error that stops the broker from starting. Its message already includes the cause.
#[derive(Debug, thiserror::Error)]
pub(crate) enum SettingsError {
    #[error("cannot read {path}: {cause}")]
    Unreadable { path: PathBuf, cause: io::Error },
    #[error("{path} is not a properties file: {cause}")]
    Malformed { path: PathBuf, cause: PropertiesError },
    #[error("-D{key} must have the form -Dkey=value")]
    BadDefine { key: String },
    #[error("{key} (from {origin}): {value:?} is not allowed; expected {allowed}")]
    BadValue { key: String, origin: Origin, value: String, allowed: String },
    #[error("{key} (from {origin}): {problem}")]
    Unresolved { key: String, origin: Origin, problem: String },
    #[error("{key} (from {origin}) is unknown; the nearest key is {nearest}")]
    Unknown { key: String, origin: Origin, nearest: &'static str },
    #[error("{0}")]
    Conflict(String),
}
