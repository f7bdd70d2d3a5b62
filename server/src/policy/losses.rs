//! Refuses a reload that would make topics keep less than they do, unless it asks for that.
//!
//! Writing a lower value asks for it. Two things do not:
//!
//! - Removing a key, so that a lower value takes over from the settings or from the defaults.
//! - A size that is worked out from others, and shrinks because of a change elsewhere. That is
//!   refused only if more is in use than would fit, or no table could ever be added.

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use millrace_core::PolicyValue::{self, Bytes, Count, Millis, Word};
use millrace_core::{Config, Scope, SetUsage, SnapshotMode};

use super::{Plan, SetPlan};

const MORE_MEMORY: &str = "raise millrace.memory.max";

/// Something that decides how much topics keep.
struct Limit {
    /// Its key in a table, if it has one there.
    key: Option<&'static str>,
    setting: &'static str,
    value: fn(&Config) -> PolicyValue,
}

#[rustfmt::skip]
const LIMITS: [Limit; 10] = [
    Limit { key: Some("sync"),           setting: "millrace.wal.sync",           value: |it| it.sync_interval_ms.map_or(Word("always"), Millis) },
    Limit { key: Some("retention_size"), setting: "millrace.wal.retention.size", value: |it| Bytes(it.retention_bytes) },
    Limit { key: Some("retention_age"),  setting: "millrace.wal.retention.age",  value: |it| Millis(it.retention_ms) },
    Limit { key: Some("snapshot_size"),  setting: "millrace.snapshot.size",      value: |it| Bytes(it.snapshot_bytes) },
    Limit { key: Some("history"),        setting: "millrace.cache.messages.max", value: |it| Count(it.cache_events_max as u64) },
    Limit { key: Some("dedup_window"),   setting: "millrace.dedup.window",       value: |it| Millis(it.dedup_window_ms.unwrap_or(0)) },
    Limit { key: None,                   setting: "millrace.snapshot.expiry",    value: |it| it.snapshot_expiry_ms.map_or(Word("never"), Millis) },
    Limit { key: None,                   setting: "millrace.cache.expiry",       value: |it| Millis(it.cache_expiry_ms) },
    Limit { key: None,                   setting: "millrace.cache.size",         value: |it| Bytes(it.cache_bytes) },
    Limit { key: None,                   setting: "millrace.dedup.size",         value: |it| Bytes(it.dedup_bytes) },
];

/// Where a value is written. A later one overrides an earlier one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Source {
    Default,
    Setting,
    Table,
}

/// One set of logs before and after the reload.
struct Change<'a> {
    old_plan: &'a Plan,
    new_plan: &'a Plan,
    old: &'a SetPlan,
    new: &'a SetPlan,
}

/// Compares the sets that both plans have. Whether a topic may change its set is for the storage to
/// say.
pub(crate) fn check_losses(
    old_plan: &Plan,
    new_plan: &Plan,
    usage_of: impl Fn(Option<&Scope>) -> SetUsage,
) -> Result<()> {
    for new in &new_plan.sets {
        let old = old_plan.set_like(new);
        if let Some(old) = old.filter(|old| old.config.is_in_memory == new.config.is_in_memory) {
            let change = Change { old_plan, new_plan, old, new };
            LIMITS.iter().try_for_each(|limit| change.check_removal(limit))?;
            change.check_room(&usage_of(new.scope()))?;
        }
    }
    Ok(())
}

impl Limit {
    fn source(&self, plan: &Plan, set: &SetPlan) -> Source {
        if set.table.iter().flat_map(|table| &table.keys).any(|key| Some(*key) == self.key) {
            Source::Table
        } else if plan.loaded.is_set(self.setting) {
            Source::Setting
        } else {
            Source::Default
        }
    }

    /// Grows with what is kept.
    fn strength(&self, config: &Config) -> u64 {
        match (self.value)(config) {
            Word(_) => u64::MAX,
            // The longer a sync waits, the more a power cut loses.
            Millis(ms) if self.key == Some("sync") => u64::MAX - ms,
            Bytes(amount) | Millis(amount) | Count(amount) => amount,
        }
    }
}

impl Change<'_> {
    fn check_removal(&self, limit: &Limit) -> Result<()> {
        let Self { old_plan, new_plan, old, new } = self;
        let source = limit.source(old_plan, old);
        let removed = limit.key.filter(|_| source == Source::Table).unwrap_or(limit.setting);
        let (before, after) = ((limit.value)(&old.config), (limit.value)(&new.config));
        // A cache that has been turned off needs no room.
        let is_off = limit.key.is_none() && after == Bytes(0);
        ensure!(
            source <= limit.source(new_plan, new)
                || limit.strength(&new.config) >= limit.strength(&old.config)
                || is_off,
            "without {removed}, {} would go from {before} to {after}, and could lose data. If that \
             is meant, set {removed} to {after} and reload, before you remove it",
            new.name(),
        );
        Ok(())
    }

    fn check_room(&self, usage: &SetUsage) -> Result<()> {
        let (old, new) = (&self.old.config, &self.new.config);
        let is_written = |setting: &str| {
            let limit = LIMITS.iter().find(|limit| limit.setting == setting);
            limit.is_some_and(|limit| limit.source(self.new_plan, self.new) > Source::Default)
        };
        let [before, after] = [self.old_plan, self.new_plan].map(|plan| &plan.loaded.settings);
        let has_less_memory = after.memory_max.is_some_and(|max| max < self.old_plan.memory.max);
        // Only a log in memory that has no size of its own shrinks with its share.
        let is_log_asked = !new.is_in_memory
            || self.new.demand(&self.new_plan.loaded).log.set_by.is_some()
            || after.wal_retention_size < before.wal_retention_size;
        #[rustfmt::skip]
        let sizes = [
            ("events",    usage.log_bytes,      old.retention_bytes,       new.retention_bytes,       has_less_memory || is_log_asked, "give it a retention size, or raise millrace.memory.max"),
            ("snapshots", usage.snapshot_bytes, old.snapshot_bytes,        new.snapshot_bytes,        new.snapshot_mode == SnapshotMode::None || is_written("millrace.snapshot.size"), "give it a snapshot size"),
            ("history",   usage.history_bytes,  old.cache_bytes,           new.cache_bytes,           has_less_memory || new.cache_bytes == 0 || is_written("millrace.cache.size"), MORE_MEMORY),
            ("subjects",  usage.subjects_bytes, old.subjects_memory_bytes, new.subjects_memory_bytes, has_less_memory, MORE_MEMORY),
            ("repeats",   usage.dedup_bytes,    old.dedup_bytes,           new.dedup_bytes,           has_less_memory || new.dedup_bytes == 0 || is_written("millrace.dedup.size"), MORE_MEMORY),
        ];
        for (what, used, before, after, is_asked, remedy) in sizes {
            ensure!(
                is_asked || after >= before.min(used),
                "{} has {} of {what}, and this change leaves it room for only {}; {remedy}",
                self.new.name(),
                ByteSize(used),
                ByteSize(after),
            );
        }
        Ok(())
    }
}
