//! Checks that retention leaves a topic whole, until its age, while it has no more than a fair share.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use millrace_core::Name;
use millrace_wal::{Event, FaultyDisk, stored_bytes_max};

use super::Oracle;
use crate::coverage::Case;

/// An upper bound on all that each topic has ever had in its log, lost events included.
#[derive(Default)]
pub(super) struct TopicSizes(BTreeMap<Name, u64>);

impl TopicSizes {
    pub(super) fn add(&mut self, topic: &Name, event: &Event<'_>) {
        let bytes = stored_bytes_max(event.topic.len(), event.content);
        *self.0.entry(topic.clone()).or_default() += bytes as u64;
    }
}

impl Oracle {
    /// Topics share an eighth of the budget at the least, however much is needed.
    pub(crate) fn check_shares(&mut self, disks: &[Arc<FaultyDisk>]) {
        if self.active_faults.damaged_file.is_some() {
            return;
        }
        let (plan, sizes) = (&self.plan, &self.topic_sizes.0);
        // Only the topics of one policy share a budget.
        let share = |topic: &Name| {
            let peers = sizes.keys().filter(|it| plan.sets.set_of(it) == plan.sets.set_of(topic));
            plan.config_of(topic).retention_bytes / 8 / peers.count() as u64
        };
        let held = BTreeSet::from_iter(disks.iter().flat_map(|disk| disk.events()));
        let is_small =
            |(topic, bytes): &(&Name, &u64)| **bytes <= share(topic) && !topic.is_dead_letters();
        for (topic, _) in sizes.iter().filter(is_small) {
            for (offset, entry) in self.topic_model.entries(topic) {
                if entry.frame_end.end <= self.log_models[entry.frame_end.log].trimmed_to
                    && offset > self.deletions.through(topic)
                    && entry.unix_ms + plan.config_of(topic).retention_ms > self.clock.unix_ms_max
                {
                    let is_held = held.contains(&(topic.as_str().to_owned(), offset));
                    assert!(is_held, "event {offset} of the small topic {topic:?} is gone");
                    self.coverage.record(Case::FairShare);
                }
            }
        }
    }
}
