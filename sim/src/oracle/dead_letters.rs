//! Checks dead letters: each has a cause, settles one task, and stays until it is replayed, too
//! old, or evicted and counted.

use std::collections::BTreeSet;

use millrace_core::{Name, Offset, StoredEvent};
use millrace_wal::{DeadLetter, Event, Value, record, stored_bytes_max};

use super::clock::Clock;
use super::groups::GroupModel;
use super::ids::GroupId;
use super::tasks::{Task, TaskId};
use super::topic_model::{CreatedBy, FrameEnd, TopicModel, integer};
use crate::coverage::{Case, Coverage};
use crate::plan::{self, Plan};

/// A request to list dead letters.
pub(crate) struct Browse {
    topic: Name,
    after: Offset,
    max: usize,
    /// Dead letters from before this time must be listed.
    stored_before_ms: u64,
}

/// The dead letters that retention has removed before their age.
#[derive(Default)]
pub(crate) struct Evictions {
    /// The broker's count in this run, and the sum of those in earlier runs.
    counted: u64,
    counted_earlier: u64,
    /// An upper bound on the size of all dead letters so far.
    stored_bytes: u64,
    /// The serials of the dead letters that a listing has lacked.
    missed: BTreeSet<u64>,
}

impl Evictions {
    pub(crate) fn count(&mut self, counted: u64) {
        self.counted = self.counted.max(counted);
    }

    pub(super) fn on_start(&mut self) {
        self.counted_earlier += std::mem::take(&mut self.counted);
    }

    /// Whether one more may be missing. None may while all fit in the room of groups that are gone.
    fn allow(&mut self, serial: u64, plan: &Plan) -> bool {
        self.missed.insert(serial);
        plan.configs().any(|config| self.stored_bytes > config.retention_bytes / 32)
            && self.missed.len() as u64 <= self.counted_earlier + self.counted
    }
}

/// The parts of the oracle that dead letters are checked against.
pub(crate) struct DeadLetterCheck<'a> {
    pub(super) group_model: &'a mut GroupModel,
    pub(super) topic_model: &'a mut TopicModel,
    pub(super) evictions: &'a mut Evictions,
    pub(super) plan: &'a Plan,
    pub(super) clock: &'a mut Clock,
    pub(super) coverage: &'a mut Coverage,
}

impl DeadLetterCheck<'_> {
    pub(super) fn on_stored(&mut self, event: &Event<'_>, dead_letter: DeadLetter) -> CreatedBy {
        let bytes = stored_bytes_max(event.topic.len(), event.content);
        self.evictions.stored_bytes += bytes as u64;
        let (now, groups) = (self.clock.moment(), &mut self.group_model.groups);
        let index = groups.iter().position(|group| group.stored_as == Some(dead_letter.group));
        let index = index.expect("a dead letter is from a group that exists");
        let (group, offset) = (&mut groups[index], Offset(dead_letter.offset));
        let (topic, dead_letters) = (&group.spec.topic, group.spec.topic.dead_letters());
        let original = self.topic_model.entry(topic, offset);
        let what = format_args!("the dead letter of event {offset} of {topic:?} in group {index}");
        let is_copy = event.json().starts_with(original.json.trim_end_matches('}'))
            || topic.as_str().ends_with("_DLQ");
        assert!(is_copy && event.topic == dead_letters.as_str(), "{what} is altered or misplaced");

        // The dead letter settles the original event. If that has a dead letter already, it settles
        // the replay of that one, and so on.
        let mut id = TaskId::original(offset);
        group.tasks.entry(id).or_insert_with(|| Task::new(original));
        while let Some((earlier, _)) = group.tasks[&id].dead_letter {
            id.dead_letter = Some(earlier);
            assert!(group.tasks.contains_key(&id), "{what} is its second");
        }
        let allowed = *group.limits.attempts.start()..=group.attempts_max();
        let task = group.tasks.get_mut(&id).expect("just found");
        assert!(task.acked.is_none(), "{what} follows an ack");
        task.dead_letter = Some((event.offset, now));

        let attempts = integer(event, "emdlqattempts").map(i32::cast_unsigned);
        let is_exhausted = attempts.is_some_and(|count| allowed.contains(&count));
        self.coverage.record(match event.attribute("emdlqreason") {
            Some(Value::Text("rejected")) if task.is_rejected => Case::Rejected,
            Some(Value::Text("max_attempts")) if is_exhausted => Case::Exhausted,
            reason => panic!("{what} has no cause: {reason:?} after {attempts:?} attempts"),
        });
        CreatedBy::DeadLetter { group: GroupId(index), offset, replayed: None }
    }

    /// The group must receive each dead letter again that the log records as replayed.
    pub(super) fn on_replayed(&mut self, record: &record::Topic, frame_end: FrameEnd) {
        for dead_letter in
            record.replayed.iter().flat_map(|span| span.first..=span.last).map(Offset)
        {
            let entry = self.topic_model.entry_mut(&plan::topic(&record.key), dead_letter);
            if let CreatedBy::DeadLetter { group, offset, replayed: replayed @ None } =
                &mut entry.created_by
            {
                *replayed = Some(frame_end);
                let (group, offset) = (&mut self.group_model.groups[group.0], *offset);
                group.add_task(TaskId { offset, dead_letter: Some(dead_letter) }, entry);
            }
        }
    }

    pub(crate) fn on_browse(&self, topic: &Name, after: Offset, max: usize) -> Browse {
        Browse {
            topic: topic.dead_letters(),
            after,
            max,
            stored_before_ms: self.clock.stored_before_ms,
        }
    }

    pub(crate) fn on_listed(&mut self, browse: &Browse, listed: &[StoredEvent]) {
        let Browse { topic, after, max, stored_before_ms } = browse;
        let offsets: Vec<_> = listed.iter().map(|dead_letter| dead_letter.offset()).collect();
        let is_as_asked = offsets.len() <= *max && offsets.first().is_none_or(|it| it > after);
        assert!(is_as_asked && offsets.is_sorted_by(|a, b| a < b), "a listing has {offsets:?}");
        for dead_letter in listed {
            assert_eq!(
                dead_letter.view().json(),
                self.topic_model.entry(topic, dead_letter.offset()).json
            );
            self.topic_model.on_confirmed(topic, dead_letter.offset(), "listed", self.clock.now.ms);
            self.coverage.record(Case::Browsed);
        }
        let last = offsets.get(max - 1).copied().unwrap_or(Offset(u64::MAX));
        for (offset, entry) in self.topic_model.entries(topic) {
            let is_due = matches!(entry.created_by, CreatedBy::DeadLetter { replayed: None, .. })
                && (after.next()..=last).contains(&offset)
                && entry.appended.ms < *stored_before_ms
                && entry.unix_ms + self.plan.config_of(topic).retention_ms
                    >= self.clock.unix_ms_max;
            assert!(
                !is_due
                    || offsets.contains(&offset)
                    || self.evictions.allow(entry.serial, self.plan),
                "dead letter {offset} of {topic:?} is gone"
            );
        }
    }
}
