//! Checks that a topic is removed once it is deleted, and never while it holds events.

use std::collections::BTreeMap;

use millrace_core::{Name, Offset};
use millrace_wal::Position;
use millrace_wal::record::{TopicDeleted, TopicRemoved};

use super::topic_model::{FrameEnd, TopicModel};
use crate::plan;

struct Deletion {
    through: Offset,
    recorded_at: FrameEnd,
    removed_at: Option<FrameEnd>,
}

/// The deletions of each topic, oldest first.
#[derive(Default)]
pub(crate) struct Deletions(BTreeMap<Name, Vec<Deletion>>);

impl Deletions {
    /// The last event that a topic's deletions cover.
    pub(crate) fn through(&self, topic: &Name) -> Offset {
        self.0.get(topic).and_then(|all| all.last()).map_or(Offset(0), |last| last.through)
    }

    /// A checkpoint repeats the last deletion, and so does a topic that is made again.
    pub(super) fn on_deleted(&mut self, record: &TopicDeleted, recorded_at: FrameEnd) {
        let (topic, through) = (plan::topic(&record.topic), Offset(record.through));
        assert!(through >= self.through(&topic), "a deletion of {topic:?} is taken back");
        if through > self.through(&topic) {
            self.0.entry(topic).or_default().push(Deletion {
                through,
                recorded_at,
                removed_at: None,
            });
        }
    }

    pub(super) fn on_removed(&mut self, record: &TopicRemoved, at: FrameEnd, topics: &TopicModel) {
        // A pattern is removed like a topic.
        let Ok(topic) = Name::topic(&record.topic) else { return };
        assert_eq!(
            topics.head(&topic),
            self.through(&topic),
            "{topic:?} is removed with its events"
        );
        if let Some(last) = self.0.get_mut(&topic).and_then(|all| all.last_mut()) {
            last.removed_at.get_or_insert(at);
        }
    }

    /// Forgets what lay beyond the ends that the logs have recovered.
    pub(super) fn recover(&mut self, ends: &[Position]) {
        let is_lost = |at: FrameEnd| at.end > ends[at.log];
        for all in self.0.values_mut() {
            all.retain(|deletion| !is_lost(deletion.recorded_at));
            all.iter_mut().for_each(|deletion| _ = deletion.removed_at.take_if(|at| is_lost(*at)));
        }
    }

    /// A topic that has had no event since its deletion, and still takes a place.
    pub(super) fn unremoved(&self, topics: &TopicModel) -> Option<&Name> {
        self.0.iter().find_map(|(topic, all)| {
            let last = all.last()?;
            (last.removed_at.is_none() && topics.head(topic) == last.through).then_some(topic)
        })
    }
}
