//! Detects at a start whether the last run may have appended more than the log now holds.
//!
//! Feeds see an event before it is synced, and a power cut may then leave no trace of it. So each
//! append also records the log's end in the `tail` file, which is not synced either. That value is
//! exact while the page cache is the same, as after a kill, and after any clean stop.

use crate::disk::{TailField, TailFile};
use crate::{Disk, Position};

pub(crate) struct TailTracker {
    file: Option<Box<dyn TailFile>>,
    /// A position below this belongs to a run whose end may be lost, or to an earlier run.
    uncertain_below: Position,
    history: u32,
}

impl TailTracker {
    /// `end` is where the recovered log ends. A new history is derived from `random`.
    pub(crate) fn open(disk: &dyn Disk, end: Position, random: u32) -> Self {
        let beyond_end = end.0 + 1;
        let open = || {
            let mut file = disk.tail_file()?;
            let (cache, recorded_cache) = (file.cache_id(), file.get(TailField::Cache));
            // A new file is all zeros, and means that nothing was lost.
            let is_exact = recorded_cache == 0
                || (recorded_cache == cache && !file.is_restored())
                || file.get(TailField::IsFinal) == 1;
            let is_whole = is_exact && file.get(TailField::End) <= end.0;
            let uncertain_below = match is_whole {
                true => file.get(TailField::UncertainBelow).min(beyond_end),
                false => beyond_end,
            };
            let history = match file.get(TailField::History) as u32 {
                kept @ 1.. if is_whole && !file.is_restored() => kept,
                earlier => earlier.wrapping_add(random.max(1)),
            };
            // In this order, a kill between two of the writes cannot hide a possible loss.
            file.set(TailField::History, history.into());
            file.set(TailField::UncertainBelow, uncertain_below);
            file.set(TailField::IsFinal, 0);
            file.set(TailField::End, end.0);
            file.set(TailField::Cache, cache);
            file.sync()?;
            let history = history ^ file.file_id();
            Ok(Self { file: Some(file), uncertain_below: Position(uncertain_below), history })
        };
        open().unwrap_or_else(|error: std::io::Error| {
            let file = disk.path(crate::file_id::TAIL);
            tracing::warn!(file, %error, "cannot be written, so feeds on a pattern start over");
            Self { file: None, uncertain_below: Position(beyond_end), history: random }
        })
    }

    /// Whether events after `position` may have been appended and then lost.
    pub(crate) fn is_uncertain(&self, position: Position) -> bool {
        position < self.uncertain_below
    }

    pub(crate) fn history(&self) -> u32 {
        self.history
    }

    pub(crate) fn record_end(&mut self, end: Position) {
        self.file.iter_mut().for_each(|file| file.set(TailField::End, end.0));
    }

    /// Marks the stop as clean. No reader is sent anything afterwards, so any version of the file
    /// that reaches the disk with this flag covers all that readers have seen.
    pub(crate) fn close(&mut self) {
        self.file.iter_mut().for_each(|file| file.set(TailField::IsFinal, 1));
    }
}
