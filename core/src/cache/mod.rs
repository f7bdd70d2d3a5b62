//! The newest event, the snapshot and the recent history of each subject of one log.
//!
//! `current` lists, in the order of the log, every event that is some subject's newest or snapshot,
//! or is kept as a superseded one. `history` lists every event that is in some subject's history. A
//! subject is kept while it has a snapshot or a history. Age takes the log's oldest first. When a budget
//! runs out, the topic that holds the most of it loses its oldest.
//!
//! Snapshots outlive a restart: a checkpoint lists those that are older than itself, and replaying
//! the events after it gives the rest, and as much history as those events make.

mod drops;
mod event_list;
mod evicted;
mod history;
mod merged;
mod replay;
mod state;
mod subjects;
mod superseded;
#[cfg(test)]
mod tests;
mod walk;

use millrace_protocol::patch::Change;
use millrace_wal::{ClockCorrections, Event, Merge, Position};

use self::drops::DROP_WORK;
pub(crate) use self::drops::{DropCause, DueDrops};
use self::event_list::{Entry, EventLists};
use self::evicted::Evicted;
use self::merged::MergedStates;
pub(crate) use self::merged::{Base, LIVE_STATE_BYTES_MAX};
use self::replay::Replay;
pub(crate) use self::state::{MergedState, PATCH_BYTE_WORK};
use self::subjects::{DELETED, Location, Subject, SubjectId, Subjects};
pub(crate) use self::superseded::Role;
use self::superseded::{SupersededEvent, SupersededEvents};
use self::walk::Walker;
pub(crate) use self::walk::{Depth, FoundEvent, Walk};
use crate::budget::Usage;
use crate::event::flag;
use crate::tables::ChunkedVec;
use crate::{LOOKUP_WORK, LogSet, Parser, SLICE_WORK, SnapshotMode, Stats, backend};

/// About what an event takes in its subject's history and in two lists, with the slack of each.
const HISTORY_EVENT_BYTES: u64 = 96;

/// The work of adding an event.
pub(crate) const ADD_WORK: usize = LOOKUP_WORK;

/// The drops that a burst of events may cause are spread over about this many turns.
const CATCH_UP_TURNS: usize = 16;

/// What an event does to its subject's snapshot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Effect {
    Replace { json_len: u32 },
    Keep,
    Delete,
}

/// The positions of the same names in [`Cache`], for one topic.
#[derive(Default)]
struct TopicPositions {
    history_from: Position,
    snapshots_from: Position,
    known_from: Position,
}

pub(crate) struct Cache {
    /// The most events in one subject's history.
    history_max: usize,
    mode: SnapshotMode,
    subjects: Subjects,
    states: MergedStates,
    /// Finds the data of patches.
    parser: Parser,
    current: EventLists,
    history: EventLists,
    superseded: SupersededEvents,
    evicted: Evicted,
    /// No history has an event at or before this position.
    history_from: Position,
    /// No snapshot lies at or before this position.
    snapshots_from: Position,
    /// Every subject that has had an event beyond this position is in `subjects`.
    known_from: Position,
    topics: ChunkedVec<TopicPositions>,
    /// The memory of the history, and of the subjects that have no snapshot.
    history_usage: Usage,
    /// The memory of the subjects that have a snapshot.
    subject_usage: Usage,
    /// What the snapshots take in the log.
    snapshot_usage: Usage,
    /// The work of making room for the events that have come, as far as no turn has been given it.
    owed_work: usize,
    replay: Replay,
    /// The log's corrections, without which a stored time may be from a wrong clock.
    corrections: ClockCorrections,
}

impl Cache {
    pub(crate) fn new(set: &LogSet) -> Self {
        let (subjects, current, history, superseded, evicted) = Default::default();
        let (history_from, snapshots_from, known_from, topics) = Default::default();
        let mut cache = Self {
            history_max: 0,
            mode: SnapshotMode::Last,
            subjects,
            states: MergedStates::default(),
            parser: Parser::default(),
            current,
            history,
            superseded,
            evicted,
            history_from,
            snapshots_from,
            known_from,
            topics,
            history_usage: Usage::new(&set.history),
            subject_usage: Usage::new(&set.subjects),
            snapshot_usage: Usage::new(&set.snapshots),
            owed_work: 0,
            replay: Replay::default(),
            corrections: ClockCorrections::default(),
        };
        cache.reconfigure(set);
        cache
    }

    /// What is now over a limit goes in the following turns.
    pub(crate) fn reconfigure(&mut self, set: &LogSet) {
        self.history_max = set.config.cache_events_max;
        self.mode = set.config.snapshot_mode;
        self.evicted.set_bytes_max(self.side_table_bytes());
    }

    /// The memory that the evicted hashes and the superseded events each have for themselves. It is an
    /// eighth of the memory for subjects, of which the subjects' own budget is the other six.
    fn side_table_bytes(&self) -> u64 {
        self.subject_usage.share() / 6
    }

    pub(crate) fn keeps_snapshots(&self) -> bool {
        self.mode != SnapshotMode::None
    }

    pub(crate) fn merges(&self) -> bool {
        self.mode == SnapshotMode::Merge
    }

    pub(crate) fn history_max(&self) -> usize {
        self.history_max
    }

    pub(crate) fn subject_count(&self) -> usize {
        self.subjects.len()
    }

    pub(crate) fn evicted(&self) -> &Evicted {
        &self.evicted
    }

    pub(crate) fn evicted_mut(&mut self) -> &mut Evicted {
        &mut self.evicted
    }

    /// Adds the log's next event, whose frame ends at `position`. Returns true if that makes its topic's
    /// snapshot incomplete.
    pub(crate) fn add(
        &mut self,
        topic: usize,
        event: &Event<'_>,
        position: Position,
        stats: &Stats,
    ) -> bool {
        let merge = event.flags.merge;
        let patch =
            matches!(merge, Merge::Start | Merge::Patch).then(|| event.object(&mut self.parser));
        let effect = match (merge, patch) {
            (Merge::Lost, _) => Effect::Delete,
            // A backend's record that is no object could not be refused, and is passed over.
            (_, Some(None)) => Effect::Keep,
            (_, Some(Some(_))) => Effect::Replace { json_len: event.json_len as u32 },
            (_, None) => self.effect_of(event),
        };
        let location = Location { position, offset: event.offset, time_ms: event.time_ms };
        let is_left_out = !self.keeps_snapshots() && matches!(effect, Effect::Replace { .. });
        let effect = if is_left_out { Effect::Delete } else { effect };
        let id = self.insert(topic, event.subject(), location, effect);
        match (effect, patch.flatten()) {
            (Effect::Keep, _) => {}
            (Effect::Replace { .. }, Some(data)) => self.apply_patch(id, merge, data, stats),
            _ => self.remove_state(id),
        }
        if merge == Merge::Lost {
            self.evicted.add(topic, event.subject(), location);
            return true;
        }
        is_left_out && self.evicted.add_unnamed(topic, location)
    }

    /// The effect of an event that is no patch.
    #[inline]
    fn effect_of(&self, event: &Event<'_>) -> Effect {
        match (flag(event, "emdelete"), flag(event, "emretain")) {
            // A snapshot would keep a dead letter beyond the retention age.
            _ if event.dead_letter.is_some() => Effect::Keep,
            _ if backend::is_late(event) => Effect::Keep,
            _ if self.merges() && Change::of(|name| event.attribute(name)) == Change::Nothing => {
                Effect::Keep
            }
            (Some(true), _) => Effect::Delete,
            (_, Some(false)) => Effect::Keep,
            _ => Effect::Replace { json_len: event.json_len as u32 },
        }
    }

    fn insert(&mut self, topic: usize, name: &str, new: Location, effect: Effect) -> SubjectId {
        let id = self.find_or_add_subject(topic, name);
        let previous = self.subjects[id].push(new);
        let entry = Entry { position: new.position, subject: id };
        self.current.push(topic, entry);
        self.history.push(topic, entry);
        self.owed_work += 2 * DROP_WORK;
        // The newest event always stays, since it is what keeps a subject that has no snapshot. After the
        // limit was lowered, each event takes two old ones with it.
        let surplus =
            self.subjects[id].history_len().saturating_sub(self.history_max.max(1)).min(2);
        (0..surplus).for_each(|_| self.shorten_history(id));
        self.history_usage.change(topic, surplus as u64 * HISTORY_EVENT_BYTES, HISTORY_EVENT_BYTES);

        let superseded = |location| SupersededEvent {
            location,
            subject: id,
            topic,
            replaced_by: new,
            state: None,
        };
        self.superseded.insert_if_needed(Role::Newest, superseded(previous), None);
        let snapshot = self.subjects[id].snapshot();
        if effect != Effect::Keep {
            self.superseded.insert_if_needed(
                Role::Snapshot,
                superseded(snapshot),
                self.states.get(id),
            );
            if !snapshot.is_some() {
                if self.subjects[id].has_hidden_deletion() {
                    self.superseded.note_lost(new.position);
                }
                self.evicted.remove(topic, name);
            }
        }
        // The old newest is released before the snapshot changes, because a sweep of the list must
        // not meet a dead entry that has not been counted.
        self.release(id, topic, previous);
        match effect {
            Effect::Replace { json_len } => self.set_snapshot(id, new, json_len),
            Effect::Delete => self.set_snapshot(id, Location::default(), DELETED),
            Effect::Keep => self.subjects[id].hide_deletion(),
        }
        id
    }

    fn find_or_add_subject(&mut self, topic: usize, name: &str) -> SubjectId {
        self.subjects.find(topic, name).unwrap_or_else(|| {
            let id = self.subjects.insert(topic, name, self.history_from.max(self.known_from));
            self.topics.get_or_default(topic);
            self.history_usage.change(topic, 0, self.subjects[id].memory_bytes());
            id
        })
    }

    fn remove_if_empty(&mut self, id: SubjectId) {
        if !self.subjects[id].snapshot().is_some() && self.subjects[id].history_len() == 0 {
            let subject = self.subjects.remove(id);
            let (topic, newest) = (subject.topic(), subject.newest());
            for known_from in [&mut self.known_from, &mut self.topics[topic].known_from] {
                *known_from = newest.position.max(*known_from);
            }
            self.history_usage.change(topic, subject.memory_bytes(), 0);
            self.release(id, topic, newest);
        }
    }

    fn set_snapshot(&mut self, id: SubjectId, new: Location, json_len: u32) {
        let subject = &mut self.subjects[id];
        let (topic, old_bytes) = (subject.topic(), subject.snapshot_bytes());
        let replaced = subject.replace_snapshot(new, json_len);
        self.snapshot_usage.change(topic, old_bytes, subject.snapshot_bytes());
        if replaced.is_some() != new.is_some() {
            let memory = |event: Location| u64::from(event.is_some()) * subject.memory_bytes();
            self.subject_usage.change(topic, memory(replaced), memory(new));
            self.history_usage.change(topic, memory(new), memory(replaced));
        }
        self.release(id, topic, replaced);
    }

    /// Takes an event that has lost a role out of `current`, unless it still has another.
    fn release(&mut self, subject: SubjectId, topic: usize, event: Location) {
        let is_alive = |Entry { position, subject }| {
            self.subjects.get(subject).is_some_and(|subject| subject.is_current(position))
                || self.superseded.contains(subject, position)
        };
        if event.is_some() && !is_alive(Entry { position: event.position, subject }) {
            self.current.note_dead(topic, is_alive);
        }
    }

    fn shorten_history(&mut self, id: SubjectId) {
        let subject = &mut self.subjects[id];
        subject.pop_oldest();
        let topic = subject.topic();
        self.history.note_dead(topic, |it| self.subjects.is_in_history(it.subject, it.position));
    }

    /// The work that each kind of expiry may do in this turn. It grows with the recent events, so that expiry keeps
    /// up with any load.
    pub(crate) fn expiry_work(&mut self) -> usize {
        let owed = self.owed_work.div_ceil(CATCH_UP_TURNS);
        self.owed_work -= owed;
        SLICE_WORK / 2 + owed
    }

    /// Takes one step of a walk. Returns its events, in the order of the log, and how far it came.
    pub(crate) fn walk(&self, walk: &Walk<'_>, stats: &Stats) -> (Vec<FoundEvent>, Position) {
        let Self { subjects, superseded, current, history, states, .. } = self;
        Walker { walk, subjects, superseded, states }.step(current, history, stats)
    }

    /// Keeps what a walk to `end` should see, because that walk takes more than one step.
    pub(crate) fn keep_for_walk(&mut self, end: Position) {
        self.superseded.keep_through(end);
    }

    /// Whether a walk to `end` may have missed an event that was replaced meanwhile, or with `of_state`
    /// one that had a merged state.
    pub(crate) fn may_have_missed(&self, end: Position, of_state: bool) -> bool {
        self.superseded.lost_through(of_state) > end
    }

    /// Whether the newest event is known of every subject that has had one beyond `position`, in one
    /// topic or in all.
    pub(crate) fn knows_newest_after(&self, topic: Option<usize>, position: Position) -> bool {
        let own = topic.and_then(|topic| self.topics.get(topic));
        position >= own.map_or(self.known_from, |it| it.known_from.max(self.replay.start()))
    }

    /// Whether every event of a subject beyond `position` is in its history.
    pub(crate) fn has_history_after(&self, topic: usize, name: &str, position: Position) -> bool {
        let subject = self.subjects.find(topic, name).map(|id| &self.subjects[id]);
        position >= subject.map_or(self.known_from, Subject::history_from).max(self.history_from)
    }

    /// Whether the event's subject is known to have a later event.
    pub(crate) fn is_outdated(&self, topic: usize, event: &Event<'_>) -> bool {
        let id = self.subjects.find(topic, event.subject());
        id.is_some_and(|id| self.subjects[id].newest().offset > event.offset)
    }

    pub(crate) fn has_snapshot(&self, topic: usize, name: &str) -> bool {
        self.subjects.find(topic, name).is_some_and(|id| self.subjects[id].snapshot().is_some())
    }

    pub(crate) fn is_snapshot(&self, topic: usize, event: &Event<'_>) -> bool {
        let id = self.subjects.find(topic, event.subject());
        id.is_some_and(|id| self.subjects[id].snapshot_offset() == event.offset)
    }

    /// Whether anything in the cache still refers to a topic.
    pub(crate) fn has_topic(&self, topic: usize) -> bool {
        self.current.has_entries_of(topic)
    }

    /// Visits the subjects whose snapshots are among the next `steps` entries between `after` and
    /// `end`. Returns where to go on, unless that was all.
    pub(crate) fn visit_snapshots(
        &self,
        after: Position,
        end: Position,
        steps: usize,
        mut visit: impl FnMut(&Subject),
    ) -> Option<Position> {
        let entries = self.current.after(None, after).take_while(|it| { it.position } <= end);
        for (step, entry) in (1..).zip(entries) {
            self.subjects
                .with_snapshot_at(entry.subject, entry.position)
                .into_iter()
                .for_each(&mut visit);
            if step == steps {
                return Some(entry.position);
            }
        }
        None
    }
}
