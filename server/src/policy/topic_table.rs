//! A `[[topic]]` table of the policy file.

use std::time::Duration;

use anyhow::{Context, Error, Result, ensure};
use millrace_core::{Scope, SnapshotMode};

use super::entry::Entry;
use crate::settings::{lint, one_of, shared};

pub(super) const KEYS: [&str; 10] = [
    "match",
    "tenant",
    "storage",
    "sync",
    "retention_size",
    "retention_age",
    "snapshot",
    "snapshot_size",
    "history",
    "dedup_window",
];

/// One `[[topic]]` table, as it is written. A key that is left out is `None`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Table {
    pub(super) scope: Scope,
    /// The file and the line of its header.
    pub(super) place: String,
    /// The keys that it has.
    pub(super) keys: Vec<&'static str>,
    pub(super) is_in_memory: Option<bool>,
    pub(super) sync: Option<Option<Duration>>,
    pub(super) retention_size: Option<u64>,
    pub(super) retention_age: Option<Duration>,
    pub(super) snapshot_mode: Option<SnapshotMode>,
    pub(super) snapshot_size: Option<u64>,
    pub(super) history: Option<usize>,
    pub(super) dedup_window: Option<Option<Duration>>,
}

impl Table {
    pub(super) fn read(entry: &Entry<'_>) -> Result<Self> {
        let (pattern, tenant, place) =
            (entry.read("match", pattern)?, entry.tenant()?, &entry.place);
        let pattern = pattern.with_context(|| format!("{place}: this table needs a match"))?;
        Ok(Self {
            scope: Scope::parse(&pattern, tenant.as_deref()).with_context(|| place.clone())?,
            place: place.clone(),
            keys: entry.keys(),
            is_in_memory: entry
                .parse("storage", one_of(&[("disk", false), ("wal", false), ("memory", true)]))?,
            sync: entry.parse("sync", shared::sync())?,
            retention_size: entry.parse("retention_size", shared::retention_size())?,
            retention_age: entry.parse("retention_age", shared::retention_age())?,
            snapshot_mode: entry.parse("snapshot", one_of(&SnapshotMode::WORDS))?,
            snapshot_size: entry.parse("snapshot_size", shared::snapshot_size())?,
            history: entry.parse("history", shared::history())?,
            dedup_window: entry.parse("dedup_window", shared::dedup_window())?,
        })
    }
}

/// A table that matches nothing is as easily overlooked as a rule that denies nothing, so its pattern
/// gets the same lints.
fn pattern(text: &str) -> Result<String> {
    ensure!(!text.contains(char::REPLACEMENT_CHARACTER), "match is not text in UTF-8");
    lint::check_denied("match", text).map_err(Error::msg)?;
    lint::parse_subjects("match", text).map_err(Error::msg)?;
    Ok(text.to_owned())
}
