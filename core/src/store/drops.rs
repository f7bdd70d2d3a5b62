//! Subjects that leave the snapshots without an event, and what readers are told of that.
//!
//! Each drop is a record in the log, so it has a position. A reader whose place lies before a deletion
//! or an expiry that concerns it must start over, whether it is open or comes back with a cursor. An
//! eviction leaves readers right in what they hold, but new snapshots of the topic are incomplete.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use millrace_wal::record::{Dropped, Record};
use millrace_wal::{NoRoom, Offset, Position};

use super::Store;
use super::catalog::{Catalog, TopicId};
use super::families::near;
use crate::cache::{Cache, Cause};
use crate::cursor::FeedPosition;
use crate::message::{Context, Interest, PageError, PageRequest};
use crate::{ApiError, ErrorCode, Millis, Name, Now, Resync};

/// Each expiry makes readers start over, so snapshots expire together, in so many steps of
/// `snapshot.expiry`, but at least once a minute.
const EXPIRY_STEPS: u64 = 16;
const EXPIRY_STEP_MS_MAX: u64 = 60_000;

/// A reader under a pattern that is behind more drops than this starts over, whatever their topics.
const SEARCH_MAX: usize = 4096;

const NO_ROOM: &str = "subjects were dropped from the snapshot for lack of millrace.snapshot.size";
const BEYOND_LOOK_BACK: &str = "the backend has records from before millrace.backend.lookback";

#[derive(Default)]
pub(super) struct Drops {
    /// Each topic's last drop for each cause: its position, and the offset up to which it went.
    last: BTreeMap<(TopicId, Cause), (Position, Offset)>,
    /// The same without the evictions, in the order of the log.
    by_position: BTreeSet<(Position, TopicId, Cause)>,
    /// At least the topics that lack snapshots, in the order of their names.
    incomplete: BTreeMap<Name, TopicId>,
    /// Deleted topics whose snapshots still take room, and how far their removal has come.
    deleting: VecDeque<(TopicId, Position)>,
    next_expiry_at: Millis,
}

impl Drops {
    /// Takes in a record that was just appended or is being replayed.
    pub(super) fn apply(&mut self, topic: TopicId, record: &Dropped, cache: &mut Cache) {
        let (cause, position) = (Cause::of(record.cause), Position(record.position));
        let last = self.last.entry((topic, cause)).or_default();
        if cause != Cause::Evicted {
            self.by_position.remove(&(last.0, topic, cause));
            self.by_position.insert((position, topic, cause));
            cache.evicted.forget(topic, Offset(record.through));
        }
        *last = (position, last.1.max(Offset(record.through)));
    }

    /// Drops again what a replay has brought back.
    pub(super) fn finish_replay(&mut self, catalog: &Catalog, cache: &mut Cache) {
        let deleted = catalog.deleted.iter().map(|(id, through)| ((*id, Cause::Deleted), *through));
        for (key, through) in deleted.chain(self.last.iter().map(|(key, last)| (*key, last.1))) {
            let mut after = Some(Position::default());
            while let Some(position) = after {
                after = cache.drop_through(key, position, through);
            }
        }
        let suspects = cache.evicted.topics().chain(catalog.mirrors.keys().copied());
        self.incomplete = suspects.map(|id| (catalog.name_of(id).clone(), id)).collect();
    }

    /// For a checkpoint, which lists the evicted subjects by themselves.
    pub(super) fn records_of(&self, id: TopicId, name: &Name) -> impl Iterator<Item = Record> {
        let all = self.last.range((id, Cause::Deleted)..=(id, Cause::Rebuilt));
        let told = all.filter(|((_, cause), _)| *cause != Cause::Evicted);
        told.map(|((_, cause), last)| Record::Dropped(dropped(name, *cause, *last)))
    }

    /// The offset up to which a topic's events are in no snapshot and no history.
    pub(super) fn void_through(&self, topic: TopicId, catalog: &Catalog) -> Offset {
        let rebuilt = self.last.get(&(topic, Cause::Rebuilt)).map(|(_, through)| *through);
        catalog.deleted_through(topic).max(rebuilt.unwrap_or_default())
    }

    /// Notes a topic whose snapshot may lack subjects.
    pub(super) fn suspect(&mut self, topic: TopicId, name: &Name) {
        self.incomplete.insert(name.clone(), topic);
    }

    fn is_after(&self, topic: TopicId, cause: Cause, place: Position) -> bool {
        self.last.get(&(topic, cause)).is_some_and(|(position, _)| *position > place)
    }
}

fn dropped(topic: &Name, cause: Cause, (position, through): (Position, Offset)) -> Dropped {
    Dropped {
        topic: topic.key().to_string(),
        cause: cause as u8,
        through: through.0,
        position: position.0,
    }
}

impl Store {
    /// Appends `records` in one batch with these drops, and has the topics' live readers look at them.
    pub(super) fn record_drops(
        &mut self,
        mut records: Vec<Record>,
        drops: &BTreeMap<(TopicId, Cause), Offset>,
        cx: &mut Context,
    ) -> Result<(), NoRoom> {
        // Any place that was handed out before lies below this, and any later one does not.
        let (tail, own) = (self.log.tail(), records.len());
        let position = Position(tail.position.0 + 1);
        let record = |(&(topic, cause), &through): (&(TopicId, Cause), &Offset)| {
            dropped(self.catalog.name_of(topic), cause, (position, through))
        };
        let stored = Vec::from_iter(drops.iter().map(record));
        records.extend(stored.iter().cloned().map(Record::Dropped));
        self.log.append_records(&records)?;
        for (&(topic, cause), record) in drops.keys().zip(&stored) {
            self.drops.apply(topic, record, &mut self.cache);
            let (name, offset) =
                (self.catalog.name_of(topic), self.catalog.topics[topic].extent.head);
            match cause {
                Cause::Evicted => self.drops.suspect(topic, name),
                _ => self.watchers.interrupt(name, FeedPosition { offset, mark: tail }, cx),
            }
            if let Cause::Deleted | Cause::Rebuilt = cause {
                self.drops.deleting.push_back((topic, Position::default()));
            }
        }
        records.truncate(own);
        self.enact(records, cx);
        Ok(())
    }

    /// Drops a slice of the snapshots that are due. Returns whether more are.
    pub(super) fn drop_snapshots(&mut self, cx: &mut Context) -> bool {
        // These go first, or others would be evicted for the room that they take.
        if let Some((topic, after)) = self.drops.deleting.pop_front() {
            let through = self.drops.void_through(topic, &self.catalog);
            let rest = self.cache.drop_through((topic, Cause::Deleted), after, through);
            self.drops.deleting.extend(rest.map(|after| (topic, after)));
            return true;
        }
        let expiry_ms = self.broker.config.snapshot_expiry_ms;
        let expiry_ms = expiry_ms.filter(|_| self.drops.next_expiry_at <= cx.now.steady);
        let bytes_max = self.cache.snapshot_allowance(&self.broker);
        let due =
            self.cache.due(expiry_ms.and_then(|ms| cx.now.unix_ms.checked_sub(ms)), bytes_max);
        // Without room for the records, the next turn finds the same ones.
        if !due.through.is_empty() && self.record_drops(Vec::new(), &due.through, cx).is_err() {
            return false;
        }
        self.cache.drop_due(&due);
        let expired = due.count(Cause::Expired);
        cx.stats.snapshots_expired.add(expired);
        cx.stats.snapshots_evicted.add(due.count(Cause::Evicted));
        if let Some(expiry_ms) = expiry_ms.filter(|_| expired > 0 && !due.has_more) {
            let step_ms = (expiry_ms / EXPIRY_STEPS).min(EXPIRY_STEP_MS_MAX);
            self.drops.next_expiry_at = cx.now.steady.after(step_ms);
        }
        due.has_more
    }

    /// Refuses a snapshot that may lack subjects.
    pub(super) fn check_snapshot(&mut self, interest: &Interest, now: Now) -> Result<(), ApiError> {
        let subject = interest.selection.subject.as_ref().and_then(|it| it.literal());
        let (cache, mut healed) = (&self.cache, Vec::new());
        let cause = |topic: TopicId, subject| match self.leaves_out_records(topic, now) {
            true => Some(BEYOND_LOOK_BACK),
            false => cache.evicted.lacks(topic, subject).then_some(NO_ROOM),
        };
        let lack = |topic: TopicId| {
            cause(topic, subject)
                .filter(|_| subject.is_none_or(|it| cache.snapshot_offset(topic, it).is_none()))
        };
        let found = match interest.topics.single() {
            Some(name) => self.drops.incomplete.get(name).and_then(|id| lack(*id)),
            None => near(&self.drops.incomplete, &interest.topics).find_map(|(name, id)| {
                healed.extend(cause(*id, None).is_none().then(|| name.clone()));
                lack(*id).filter(|_| interest.topics.matches(name.key()))
            }),
        };
        healed.iter().for_each(|name| _ = self.drops.incomplete.remove(name));
        let Some(cause) = found else { return Ok(()) };
        let message = format!("{cause}; pass partial=true to take what there is");
        Err(ApiError::new(ErrorCode::SnapshotIncomplete, message))
    }

    /// Stops a feed before its next page, if that would leave it with a wrong state.
    pub(super) fn check_state(&mut self, request: &PageRequest, now: Now) -> Result<(), PageError> {
        let PageRequest { interest, page_cursor, state, .. } = request;
        let (place, hears_expiry) = match (page_cursor.initial, page_cursor.end) {
            (None, _) => (page_cursor.at.position(), state.hears_expiry),
            // An expiry is found after the snapshot, so that a long one can come to an end.
            (Some(_), end) => (end.unwrap_or(self.head_of(&interest.topics)).position(), false),
        };
        if let Some(reason) = self.dropped_since(interest, place, hears_expiry) {
            return Err(PageError::Resync(reason));
        }
        match page_cursor.initial.is_some_and(|initial| initial.snapshot) && !state.is_partial {
            true => self.check_snapshot(interest, now).map_err(PageError::Refused),
            false => Ok(()),
        }
    }

    fn dropped_since(
        &self,
        interest: &Interest,
        place: Position,
        hears_expiry: bool,
    ) -> Option<Resync> {
        let mut later = self.drops.by_position.range((Position(place.0 + 1), 0, Cause::Deleted)..);
        later.clone().next()?;
        let subject = interest.selection.subject.as_ref().and_then(|it| it.literal());
        let reason = |topic, cause| match cause {
            Cause::Deleted => Some(Resync::TopicDeleted),
            Cause::Rebuilt => Some(Resync::OtherHistory),
            // A subject that has a snapshot did not expire, or has had an event since.
            _ if subject.is_some_and(|it| self.cache.snapshot_offset(topic, it).is_some()) => None,
            _ => hears_expiry.then_some(Resync::SubjectExpired),
        };
        if let Some(name) = interest.topics.single() {
            let topic = self.catalog.topics.get_index_of(name)?;
            let causes = [Cause::Deleted, Cause::Rebuilt, Cause::Expired].into_iter();
            let mut causes = causes.filter(|cause| self.drops.is_after(topic, *cause, place));
            return causes.find_map(|cause| reason(topic, cause));
        }
        let is_selected = |topic| interest.topics.matches(self.catalog.name_of(topic).key());
        let mut searched =
            later.by_ref().take(SEARCH_MAX).filter(|(_, topic, _)| is_selected(*topic));
        let found = searched.find_map(|(_, topic, cause)| reason(*topic, *cause));
        found.or_else(|| later.next().map(|_| Resync::Retention))
    }
}
