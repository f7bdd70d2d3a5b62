//! The merged states of a log's subjects, which are all in memory.
//!
//! A state belongs to its subject's snapshot, and goes when that does. The log has the patches as they were
//! published, and each checkpoint has every state, so retention need keep no patch but the last.

use millrace_protocol::patch::{self, Change, REPLACE};
use millrace_wal::{Event, Merge, Offset, Position, StoredEvent, record};

use super::Cache;
use super::state::MergedState;
use super::subjects::SubjectId;
use super::superseded::Role;
use crate::tables::ChunkedVec;
use crate::{Data, Encoding, EventBuf, LOOKUP_WORK, Stats, Value};

/// A state up to this size is sent live to the readers that want states. A larger one would make each
/// small patch costly, so its readers fetch it at their own pace.
pub(crate) const LIVE_STATE_BYTES_MAX: usize = 4096;

/// A checkpoint's record ends with the state that brings it to this size.
const RECORD_BYTES: usize = 8 << 10;

/// The buffer for folding keeps no more memory than this.
const SCRATCH_BYTES_MAX: usize = 64 << 10;

/// The states by their subjects' ids. In a log that has never had a patch, it is empty.
#[derive(Default)]
pub(super) struct MergedStates {
    by_subject: ChunkedVec<Option<MergedState>>,
    scratch: Vec<u8>,
}

impl MergedStates {
    #[inline]
    pub(super) fn get(&self, id: SubjectId) -> Option<&MergedState> {
        self.by_subject.get(id.index())?.as_ref()
    }

    pub(super) fn is_unused(&self) -> bool {
        self.by_subject.len() == 0
    }

    /// What a subject's state takes in memory, and in the log.
    pub(super) fn bytes_of(&self, id: SubjectId) -> (u64, u64) {
        self.get(id).map_or((0, 0), |state| (state.memory_bytes(), state.folded_bytes()))
    }
}

/// What a subject's next patch would be applied to.
pub(crate) enum Base<'a> {
    /// The subject has no state.
    Empty,
    State(&'a MergedState),
    /// Its snapshot is from before its topic merged, and has to be read.
    Unread {
        offset: Offset,
        position: Position,
    },
    /// It had a state, which was dropped.
    Unknown,
}

impl Cache {
    /// The base of a subject whose topic has discarded its events up to an offset.
    #[inline]
    pub(crate) fn base(&self, topic: usize, name: &str, discarded_through: Offset) -> Base<'_> {
        let id = self.subjects.find(topic, name);
        match id.map(|id| (self.subjects[id].snapshot(), self.states.get(id))) {
            Some((snapshot, state)) if snapshot.offset > discarded_through => state.map_or(
                Base::Unread { offset: snapshot.offset, position: snapshot.position },
                Base::State,
            ),
            _ if self.evicted.lacks(topic, Some(name)) => Base::Unknown,
            _ => Base::Empty,
        }
    }

    /// Whether any subject has ever had a state.
    pub(crate) fn has_states(&self) -> bool {
        !self.states.is_unused()
    }

    /// Changes a subject's state, and counts what that then takes.
    #[inline]
    fn change_state<T>(
        &mut self,
        id: SubjectId,
        change: impl FnOnce(&mut Option<MergedState>, &mut Vec<u8>) -> T,
    ) -> T {
        let (before, MergedStates { by_subject, scratch }) =
            (self.states.bytes_of(id), &mut self.states);
        let result = change(by_subject.get_or_default(id.index()), scratch);
        if scratch.capacity() > SCRATCH_BYTES_MAX {
            *scratch = Vec::new();
        }
        let after = self.states.bytes_of(id);
        if after != before {
            let topic = self.subjects[id].topic();
            self.subject_usage.change(topic, before.0, after.0);
            self.snapshot_usage.change(topic, before.1, after.1);
        }
        result
    }

    /// In a replay, a subject's first patches may come before its state, which then replaces their result.
    pub(super) fn apply_patch(&mut self, id: SubjectId, merge: Merge, data: &[u8], stats: &Stats) {
        self.change_state(id, |state, scratch| {
            state.take_if(|_| merge == Merge::Start);
            state.get_or_insert_with(|| MergedState::new(patch::EMPTY)).apply(data, scratch, stats);
        });
    }

    #[inline]
    pub(super) fn remove_state(&mut self, id: SubjectId) {
        if self.states.get(id).is_some() {
            self.change_state(id, |state, _| *state = None);
        }
    }

    /// Sets a state, if it belongs to its subject's snapshot.
    pub(crate) fn set_state(&mut self, topic: usize, stored: &record::MergedState) {
        let is_current = |id: &SubjectId| self.subjects[*id].snapshot_offset().0 == stored.offset;
        if let Some(id) = self.subjects.find(topic, &stored.subject).filter(is_current) {
            self.change_state(id, |state, _| *state = Some(MergedState::new(&stored.data)));
        }
    }

    /// Whether the event may be the last that has changed its subject's state.
    pub(crate) fn is_last_of_state(&self, topic: usize, event: &Event<'_>) -> bool {
        if event.flags.merge != Merge::None {
            return self.is_snapshot(topic, event);
        }
        self.merges()
            && Change::of(|name| event.attribute(name)) == Change::Delete
            && !self.has_snapshot(topic, event.subject())
    }

    /// An event that is not retained can be the newest of a subject whose state was deleted before it. A reader
    /// that is spared the deletion then gets this one with `emdelete`.
    pub(crate) fn with_deletion(
        &mut self,
        topic: usize,
        event: &StoredEvent,
    ) -> Option<StoredEvent> {
        let (position, view, mut buffer) = (event.mark().position, event.view(), Vec::new());
        (self.merges() && Change::of(|name| view.attribute(name)) == Change::Nothing)
            .then_some(())?;
        let id = self
            .subjects
            .find(topic, view.subject())
            .filter(|id| self.subjects[*id].has_hidden_deletion())?;
        self.superseded.as_of(id, Role::Snapshot, position).is_none().then_some(())?;
        let (changes, data) = (
            [("emdelete", Some(Value::Boolean(true))), ("emlate", None)],
            view.data(&mut self.parser, &mut buffer),
        );
        Some(event.with_content(EventBuf::derived(view.content, &changes, data)))
    }

    /// A patch with its subject's state in place of its data, if the state as it was then is still known,
    /// and has about `bytes_max` at most.
    pub(crate) fn with_state(
        &mut self,
        topic: usize,
        event: &StoredEvent,
        bytes_max: usize,
        stats: &Stats,
    ) -> Option<StoredEvent> {
        let (position, view) = (event.mark().position, event.view());
        let id = self
            .subjects
            .find(topic, view.subject())
            .filter(|_| view.flags.merge != Merge::None)?;
        let build = |state: &mut MergedState, scratch: &mut Vec<u8>| {
            (state.folded_bytes() as usize + event.json_len() <= bytes_max).then_some(())?;
            let data = Data { encoding: Encoding::Json, bytes: state.fold(scratch, stats) };
            stats.charge(3 * LOOKUP_WORK + data.bytes.len() / 8);
            let changes = [(REPLACE, Some(Value::Boolean(true)))];
            Some(event.with_content(EventBuf::derived(view.content, &changes, data)))
        };
        if self.subjects[id].snapshot().position == position {
            return self.change_state(id, |state, scratch| build(state.as_mut()?, scratch));
        }
        let old = self.superseded.as_of(id, Role::Snapshot, position)?;
        let state = old.state.as_deref().filter(|_| old.location.position == position)?;
        build(&mut state.clone(), &mut Vec::new())
    }

    /// The next states for a checkpoint, from the subject with this id on, each with its topic. Also returns
    /// where to go on, unless that was all.
    pub(crate) fn checkpoint_states(
        &self,
        from: usize,
        count: usize,
    ) -> (Vec<(usize, record::MergedState)>, Option<usize>) {
        let (mut found, mut bytes, mut next) = (Vec::new(), 0, from);
        let end = self.states.by_subject.len();
        while next < end.min(from + count) && bytes < RECORD_BYTES {
            let id = SubjectId::at(next);
            if let Some(state) = self.states.get(id) {
                let (subject, mut data) = (&self.subjects[id], Vec::new());
                state.write(&[], &mut data);
                bytes += data.len();
                let (name, offset) = (subject.name().to_owned(), subject.snapshot_offset().0);
                found.push((subject.topic(), record::MergedState { subject: name, offset, data }));
            }
            next += 1;
        }
        (found, (next < end).then_some(next))
    }
}
