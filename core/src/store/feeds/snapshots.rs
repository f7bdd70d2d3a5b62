//! The subject cache of one log, and the record of the snapshots that were dropped from it.
//!
//! Each drop is a record in the log, so it has a position. A reader that is behind a deletion or an
//! expiry which concerns it must start over, whether it is open or comes back with a cursor. An
//! eviction leaves readers right in what they hold, but new snapshots of the topic are incomplete.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use millrace_wal::record::{Record, SnapshotsDropped};
use millrace_wal::{Log, Offset, Position};

use crate::cache::{Cache, DropCause};
use crate::message::Interest;
use crate::store::mirrors::Mirrors;
use crate::store::topics::{TopicCatalog, TopicId, with_prefix_of};
use crate::{ApiError, ErrorCode, Name, Resync};

/// A reader under a pattern that is behind more drops than this starts over, whatever their topics.
const SEARCH_MAX: usize = 4096;

const NO_ROOM: &str = "subjects were dropped from the snapshot for lack of millrace.snapshot.size";
const BEYOND_LOOK_BACK: &str = "the backend has records from before millrace.backend.lookback";

pub(crate) struct Snapshots {
    cache: Cache,
    /// Each topic's last drop for each cause: its position, and the offset up to which it went.
    last_drops: BTreeMap<(TopicId, DropCause), (Position, Offset)>,
    /// The same drops without the evictions, in the order of the log.
    drops_by_position: BTreeSet<(Position, TopicId, DropCause)>,
    /// Every topic that lacks snapshots, and perhaps others, in the order of their names.
    maybe_incomplete: BTreeMap<Name, TopicId>,
    /// The deleted or rebuilt topics whose snapshots still take room, and how far their removal is.
    removals: VecDeque<(TopicId, Position)>,
}

impl Snapshots {
    pub(crate) fn new(history_max: usize) -> Self {
        let (last_drops, drops_by_position, maybe_incomplete, removals) = Default::default();
        let cache = Cache::new(history_max);
        Self { cache, last_drops, drops_by_position, maybe_incomplete, removals }
    }

    pub(crate) fn cache(&self) -> &Cache {
        &self.cache
    }

    pub(crate) fn cache_mut(&mut self) -> &mut Cache {
        &mut self.cache
    }

    /// Takes in a record that was just appended or is being replayed.
    pub(crate) fn apply_dropped(&mut self, topic: TopicId, record: &SnapshotsDropped) {
        let (cause, position) = (DropCause::from_stored(record.cause), Position(record.position));
        let last = self.last_drops.entry((topic, cause)).or_default();
        if cause != DropCause::Evicted {
            self.drops_by_position.remove(&(last.0, topic, cause));
            self.drops_by_position.insert((position, topic, cause));
            self.cache.evicted_mut().remove_topic(topic, Offset(record.through));
        }
        *last = (position, last.1.max(Offset(record.through)));
    }

    /// Drops again what a replay has brought back.
    pub(crate) fn finish_replay(&mut self, topics: &TopicCatalog, mirrors: &Mirrors, wal: &Log) {
        self.cache.finish_replay(wal.replayed_from(), wal.corrections());
        let deleted = topics.deletions().map(|(id, through)| ((id, DropCause::Deleted), through));
        let dropped = self.last_drops.iter().map(|(key, (_, through))| (*key, *through));
        for ((topic, cause), through) in deleted.chain(dropped) {
            let mut after = Some(Position::default());
            while let Some(position) = after {
                after = self.cache.drop_through(topic, cause, position, through);
            }
        }
        let ids = self.cache.evicted().topics().chain(mirrors.iter_from(0).map(|(id, _)| id));
        self.maybe_incomplete = ids.map(|id| (topics.name(id).clone(), id)).collect();
    }

    /// A topic's drops, except evictions, whose subjects a checkpoint lists by themselves.
    pub(crate) fn checkpoint_records(
        &self,
        id: TopicId,
        name: &Name,
    ) -> impl Iterator<Item = Record> {
        let all = self.last_drops.range((id, DropCause::Deleted)..=(id, DropCause::Rebuilt));
        all.filter(|((_, cause), _)| *cause != DropCause::Evicted).map(|((_, cause), last)| {
            Record::SnapshotsDropped(drop_record(name, *cause, last.0, last.1))
        })
    }

    /// The offset up to which a topic's events are in no snapshot and no history.
    pub(super) fn discarded_through(&self, topic: TopicId, topics: &TopicCatalog) -> Offset {
        let rebuilt =
            self.last_drops.get(&(topic, DropCause::Rebuilt)).map(|(_, through)| *through);
        topics.deleted_through(topic).max(rebuilt.unwrap_or_default())
    }

    pub(super) fn begin_removal(&mut self, topic: TopicId) {
        self.removals.push_back((topic, Position::default()));
    }

    /// Removes a slice of a deleted or rebuilt topic's snapshots. Returns false if there is none.
    pub(super) fn step_removal(&mut self, topics: &TopicCatalog) -> bool {
        let Some((topic, after)) = self.removals.pop_front() else { return false };
        let through = self.discarded_through(topic, topics);
        let rest = self.cache.drop_through(topic, DropCause::Deleted, after, through);
        self.removals.extend(rest.map(|after| (topic, after)));
        true
    }

    pub(crate) fn mark_maybe_incomplete(&mut self, topic: TopicId, name: &Name) {
        self.maybe_incomplete.insert(name.clone(), topic);
    }

    /// Refuses a snapshot that may lack subjects.
    pub(super) fn check_complete(
        &mut self,
        interest: &Interest,
        topics: &TopicCatalog,
        mirrors: &Mirrors,
        now_ms: u64,
    ) -> Result<(), ApiError> {
        let (cache, subject, mut complete) = (&self.cache, literal_subject(interest), Vec::new());
        let why_incomplete = |topic, subject| match mirrors.lacks_records(topic, topics, now_ms) {
            true => Some(BEYOND_LOOK_BACK),
            false => cache.evicted().lacks(topic, subject).then_some(NO_ROOM),
        };
        let why_refused = |topic| {
            let has_subject = || subject.is_some_and(|it| cache.has_snapshot(topic, it));
            why_incomplete(topic, subject).filter(|_| !has_subject())
        };
        let reason = match interest.topics.single() {
            Some(name) => self.maybe_incomplete.get(name).and_then(|id| why_refused(*id)),
            None => {
                with_prefix_of(&self.maybe_incomplete, &interest.topics).find_map(|(name, id)| {
                    complete.extend(why_incomplete(*id, None).is_none().then(|| name.clone()));
                    why_refused(*id).filter(|_| interest.topics.matches(name.key()))
                })
            }
        };
        complete.iter().for_each(|name| _ = self.maybe_incomplete.remove(name));
        let Some(reason) = reason else { return Ok(()) };
        let message = format!("{reason}; pass partial=true to take what there is");
        Err(ApiError::new(ErrorCode::SnapshotIncomplete, message))
    }

    /// Why a reader at `position` must start over, if a later drop concerns it.
    pub(super) fn find_drop_after(
        &self,
        position: Position,
        interest: &Interest,
        resyncs_on_expiry: bool,
        topics: &TopicCatalog,
    ) -> Option<Resync> {
        let first = (Position(position.0 + 1), 0, DropCause::Deleted);
        let mut later = self.drops_by_position.range(first..);
        later.clone().next()?;
        let subject = literal_subject(interest);
        let reason = |topic, cause| match cause {
            DropCause::Deleted => Some(Resync::TopicDeleted),
            DropCause::Rebuilt => Some(Resync::OtherHistory),
            // A subject that has a snapshot did not expire, or has had an event since.
            _ if subject.is_some_and(|it| self.cache.has_snapshot(topic, it)) => None,
            _ => resyncs_on_expiry.then_some(Resync::SubjectExpired),
        };
        if let Some(name) = interest.topics.single() {
            let topic = topics.find(name.key())?;
            let is_later = |cause: &DropCause| {
                self.last_drops.get(&(topic, *cause)).is_some_and(|(at, _)| *at > position)
            };
            let causes = [DropCause::Deleted, DropCause::Rebuilt, DropCause::Expired].into_iter();
            return causes.filter(is_later).find_map(|cause| reason(topic, cause));
        }
        let is_selected = |topic| interest.topics.matches(topics.name(topic).key());
        let mut searched =
            later.by_ref().take(SEARCH_MAX).filter(|(_, topic, _)| is_selected(*topic));
        let found = searched.find_map(|(_, topic, cause)| reason(*topic, *cause));
        found.or_else(|| later.next().map(|_| Resync::Retention))
    }
}

/// The one subject that a feed wants, if it names one.
pub(super) fn literal_subject(interest: &Interest) -> Option<&str> {
    interest.selection.subject.as_ref()?.literal()
}

pub(super) fn drop_record(
    topic: &Name,
    cause: DropCause,
    position: Position,
    through: Offset,
) -> SnapshotsDropped {
    let topic = topic.key().to_string();
    SnapshotsDropped { topic, cause: cause as u8, through: through.0, position: position.0 }
}
