//! Dead letters: each has a cause, settles one task, and stays until it is replayed or too old.

use millrace_core::{Name, Offset, StoredEvent};
use millrace_wal::{ArchivedEvent, DeadLetter, Value, record};

use super::ledger::{Origin, Place, integer};
use super::tasks::{Task, TaskId};
use super::{GroupId, Oracle};
use crate::coverage::Seen;
use crate::plan;

/// A request to list dead letters.
pub(crate) struct Browse {
    topic: Name,
    after: Offset,
    max: usize,
    /// Letters from before this time are sure to be listed.
    stored_before_ms: u64,
}

impl Oracle {
    pub(super) fn on_letter(&mut self, event: &ArchivedEvent<'_>, letter: DeadLetter) -> Origin {
        let (now, groups) = (self.moment(), &mut self.roster.groups);
        let index = groups.iter().position(|group| group.stored_as == Some(letter.group));
        let index = index.expect("a dead letter is from a group that exists");
        let (group, offset) = (&mut groups[index], Offset(letter.offset));
        let (topic, letters) = (&group.terms.topic, group.terms.topic.dead_letters());
        let original = self.ledger.entry(topic, offset);
        let what = format_args!("the dead letter of event {offset} of {topic:?} in group {index}");
        let is_copy = event.json().starts_with(original.json.trim_end_matches('}'))
            || topic.as_str().ends_with("_DLQ");
        assert!(is_copy && event.topic() == letters.as_str(), "{what} is altered or misplaced");

        // It settles the original, or if that has a letter already, the replay of that, and so on.
        let mut id = TaskId::original(offset);
        group.tasks.entry(id).or_insert_with(|| Task::new(original));
        while let Some((earlier, _)) = group.tasks[&id].letter {
            id.letter = Some(earlier);
            assert!(group.tasks.contains_key(&id), "{what} is its second");
        }
        let allowed = *group.limits.attempts.start()..=group.attempts_max();
        let task = group.tasks.get_mut(&id).expect("just found");
        assert!(task.acked.is_none(), "{what} follows an ack");
        task.letter = Some((event.offset(), now));

        let attempts = integer(event, "emdlqattempts").map(i32::cast_unsigned);
        let is_exhausted = attempts.is_some_and(|count| allowed.contains(&count));
        self.coverage.note(match event.attribute("emdlqreason") {
            Some(Value::Text("rejected")) if task.is_rejected => Seen::Rejected,
            Some(Value::Text("max_attempts")) if is_exhausted => Seen::Exhausted,
            reason => panic!("{what} has no cause: {reason:?} after {attempts:?} attempts"),
        });
        Origin::DeadLetter { group: GroupId(index), offset, replayed: None }
    }

    /// Each letter that the log says is replayed is owed to its group again.
    pub(super) fn on_replayed(&mut self, record: &record::Topic, place: Place) {
        for letter in record.replayed.iter().flat_map(|span| span.first..=span.last).map(Offset) {
            let entry = self.ledger.entry_mut(&plan::topic(&record.key), letter);
            if let Origin::DeadLetter { group, offset, replayed: replayed @ None } =
                &mut entry.origin
            {
                *replayed = Some(place);
                let (group, offset) = (&mut self.roster.groups[group.0], *offset);
                group.owe(TaskId { offset, letter: Some(letter) }, entry);
            }
        }
    }

    pub(crate) fn on_browse(&self, topic: &Name, after: Offset, max: usize) -> Browse {
        Browse { topic: topic.dead_letters(), after, max, stored_before_ms: self.stored_before_ms }
    }

    pub(crate) fn on_letters(&mut self, browse: &Browse, listed: &[StoredEvent]) {
        let Browse { topic, after, max, stored_before_ms } = browse;
        let offsets: Vec<_> = listed.iter().map(|letter| letter.offset()).collect();
        let is_as_asked = offsets.len() <= *max && offsets.first().is_none_or(|it| it > after);
        assert!(is_as_asked && offsets.is_sorted_by(|a, b| a < b), "a listing has {offsets:?}");
        for letter in listed {
            assert_eq!(letter.json(), self.ledger.entry(topic, letter.offset()).json);
            self.promise(topic, letter.offset(), "listed");
            self.coverage.note(Seen::Browsed);
        }
        let last = offsets.get(max - 1).copied().unwrap_or(Offset(u64::MAX));
        for (offset, entry) in self.ledger.entries(topic) {
            let is_due = matches!(entry.origin, Origin::DeadLetter { replayed: None, .. })
                && (after.next()..=last).contains(&offset)
                && entry.appended.ms < *stored_before_ms
                && entry.unix_ms + self.plan.config.retention_ms >= self.unix_ms_max;
            assert!(!is_due || offsets.contains(&offset), "letter {offset} of {topic:?} is gone");
        }
    }
}
